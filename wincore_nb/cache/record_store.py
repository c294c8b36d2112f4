"""Stores checksummed records by key in a directory shared by threads and processes.

A storage error causes a warning and cache misses. It raises only when the directory cannot be used at
all.
"""

from __future__ import annotations

import os
import re
import sqlite3
import threading
import warnings
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from xxhash import xxh3_64, xxh3_64_intdigest

from wincore_nb.cache import entry_index as indexes
from wincore_nb.cache.codec import BytesLike
from wincore_nb.cache.entry_index import EntryIndex
from wincore_nb.cache.shared_counters import (
    BUDGET_WORD,
    CLOCK_WORD,
    COUNTER_NAMES,
    DAMAGED,
    FAILED_WRITES,
    GENERATION_WORD,
    HITS,
    MISSES,
    SharedCounters,
)

FORMAT_VERSION = 1
_MAX_INLINE_BYTES = 32 * 1024
_CHUNK_BYTES = 256 * 1024  # hashed while it is still in the CPU's cache
_LOCK_TIMEOUT_S = 60.0
_INT64_OFFSET = 2**63  # maps unsigned 64-bit hashes to SQLite's signed integers
# A damaged index may return a value of any type, or no row.
_STORAGE_ERRORS = (OSError, sqlite3.Error, TypeError, ValueError, IndexError, OverflowError)
_TRANSIENT_ERROR_PATTERN = re.compile(
    "disk is full|disk I/O|is locked|unable to open|locking protocol|readonly"
)


class RecordStore:
    """The records of one cache directory.

    A key has 128 bits: the low half is the index key, and the high half seeds the record's checksum.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory, self._max_bytes = directory / f"wincore-cache-{FORMAT_VERSION}", max_bytes
        self.lock = threading.RLock()
        self._counters: SharedCounters | None = None
        self._index: EntryIndex | None = None
        self._generation = -1
        self._has_warned = False
        with _stores_lock:
            _stores.add(self)

    def open_store(self) -> None:
        """Open the cache, and make `max_bytes` the budget of every process that uses it."""
        for path in self.directory.parent.glob("wincore-cache-*"):
            if (version := path.name.rpartition("-")[2]).isdecimal() and int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"{path} is a cache of format {version}, and this release reads format {FORMAT_VERSION}. "
                    "Upgrade wincore-nb, or choose another directory."
                )
        with self.lock:
            try:
                index, counters = self._open_index()
                counters.words[BUDGET_WORD] = self._max_bytes
                index.trim_to_budget(self._max_bytes)
            except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError):
                raise  # the path is unusable, so every later call would fail too
            except _STORAGE_ERRORS as error:
                self._handle_error(error)

    def read_record(self, key: int) -> memoryview | None:
        """Return a writable copy of the record, or None if it is missing or damaged, and count the lookup."""
        index_key, seed = key % 2**64 - _INT64_OFFSET, key >> 64
        with self.lock:
            try:
                index, counters = self._open_index()
                query = "SELECT slot, size, checksum, record FROM entries WHERE key = ?"
                rows = index.execute(query, (index_key,)).fetchall()
                if not rows:
                    counters.count_event(MISSES)
                    return None
                slot, size_bytes, checksum, record = rows[0]
                word = counters.get_slot_word(slot)
                counters.words[word] = counters.words[CLOCK_WORD]
                if record is not None:
                    actual_checksum = xxh3_64_intdigest(record, seed) - _INT64_OFFSET
                    return self._count_lookup(
                        memoryview(bytearray(record)), actual_checksum == checksum, counters
                    )
                size_bytes = min(int(size_bytes), self._max_bytes)
            except _STORAGE_ERRORS as error:
                self._handle_error(error)
                self.count_event(MISSES)
                return None
        # The lock is released, so that threads read files concurrently.
        record, actual_checksum = _read_entry_file(index.get_entry_path(index_key), size_bytes, seed)
        with self.lock:
            return self._count_lookup(record, record is None or actual_checksum == checksum, counters)

    @staticmethod
    def _count_lookup(
        record: memoryview | None, is_intact: bool, counters: SharedCounters
    ) -> memoryview | None:
        """Count a hit or a miss, and return `record` if it is intact."""
        counters.count_event(HITS if is_intact and record is not None else MISSES)
        if is_intact:
            return record
        counters.count_event(DAMAGED)
        return None

    def write_record(self, key: int, parts: list[BytesLike]) -> None:
        """Store the concatenation of `parts` under `key`, if the eviction policy admits it."""
        index_key = key % 2**64 - _INT64_OFFSET
        hasher = xxh3_64(seed=key >> 64)
        size_bytes = sum(map(len, parts))
        for part in parts:
            hasher.update(part)
        record = b"".join(parts) if size_bytes <= _MAX_INLINE_BYTES else None
        with self.lock:
            try:
                index, counters = self._open_index()
                file = index.add_entry(
                    index_key,
                    size_bytes,
                    hasher.intdigest() - _INT64_OFFSET,
                    record,
                    self._get_budget_bytes(counters),
                )
            except _STORAGE_ERRORS as error:
                self._handle_error(error)
                self.count_event(FAILED_WRITES)
                return
        try:
            if file:
                with file:
                    file.writelines(parts)
        except OSError as error:
            with self.lock:
                with suppress(OSError):  # first, because updating the index may need disk space
                    os.unlink(file.name if file else "")
                with suppress(*_STORAGE_ERRORS):
                    self._open_index()[0].discard_entry(index_key)
                self.count_event(FAILED_WRITES)
                self._handle_error(error)

    def reject_hit(self, is_damaged: bool) -> None:
        """Count the latest hit as a miss, because its record is stale or could not be decoded."""
        with self.lock:
            if counters := self._counters:
                counters.increment_word(counters.row_offset + HITS, -1)
                self._count_lookup(None, not is_damaged, counters)

    def count_event(self, event: int) -> None:
        with self.lock:
            if self._counters:
                self._counters.count_event(event)

    def get_statistics(self) -> tuple[int, int | None, int | None, list[int]]:
        """Return the budget in bytes, the entry count, the used bytes, and the values of `COUNTER_NAMES`.

        The entry count and the used bytes are None if the index cannot be read.
        """
        with self.lock:
            try:
                index, counters = self._open_index()
                return self._get_budget_bytes(counters), *index.get_totals()[:2], counters.get_counts()
            except _STORAGE_ERRORS as error:
                self._handle_error(error)
                return (
                    self._max_bytes,
                    None,
                    None,
                    self._counters.get_counts() if self._counters else [0] * len(COUNTER_NAMES),
                )

    def clear(self) -> None:
        """Start a new, empty generation, which every process switches to at its next access."""
        with self.lock:
            self._counters = self._counters or self._open_index()[1]
            self._counters.increment_word(GENERATION_WORD)
            self._open_index()

    def close_index(self) -> None:
        if self._index:
            self._index.close()
        self._index = None

    def close(self) -> None:
        with self.lock:
            self.close_index()
            self._counters = None

    def _get_budget_bytes(self, counters: SharedCounters) -> int:
        return min(self._max_bytes, counters.words[BUDGET_WORD] or self._max_bytes)

    def _open_index(self) -> tuple[EntryIndex, SharedCounters]:
        """Return the current generation's index and the counters. Opening them deletes older generations."""
        index, counters = self._index, self._counters
        if index and counters and counters.words[GENERATION_WORD] == self._generation:
            return index, counters
        self.close_index()
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / "lock", _LOCK_TIMEOUT_S):
            self._counters = counters = counters or SharedCounters(self.directory / "board")
            self._generation = counters.words[GENERATION_WORD]
            current_directory = self.directory / f"generation-{self._generation}"
            for directory in self.directory.glob("generation-*"):
                if (
                    directory != current_directory
                    and directory.name.rpartition("-")[2].isdecimal()
                    and not directory.is_symlink()
                ):
                    indexes.delete_generation(directory)
            self._index = index = EntryIndex(current_directory, counters)
        return index, counters

    def _handle_error(self, error: Exception) -> None:
        """Warn about `error`, and reset the cache if it was deleted or its index is damaged."""
        is_deleted = isinstance(error, FileNotFoundError) or not self.directory.exists()
        if is_deleted and self._counters:
            self.close()
            self._warn_once("was deleted while in use, and is now empty.")
        elif (
            self._counters
            and not isinstance(error, OSError)
            and not _TRANSIENT_ERROR_PATTERN.search(str(error))
        ):
            # Other processes may have the index open, so start a new generation instead of repairing it.
            self._counters.count_event(DAMAGED)
            if self._counters.words[GENERATION_WORD] == self._generation:
                self._counters.increment_word(GENERATION_WORD)
            self._warn_once(f"has a damaged index ({error}), and is now empty.")
        else:
            remedy = "Values are still returned. Free disk space, or lower max_bytes."
            self._warn_once(f"cannot be written ({error}). {remedy}")

    def _warn_once(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"The cache in {self.directory.parent} {text}", RuntimeWarning, stacklevel=5)


def _read_entry_file(path: str, size_bytes: int, seed: int) -> tuple[memoryview | None, int]:
    """Return the record at `path` and its checksum. The file is read, never memory-mapped.

    The record is None if the file was just evicted, is locked, or is still being written.
    """
    hasher = xxh3_64(seed=seed)
    try:
        with open(path, "rb", buffering=0) as file:
            record = np.empty(max(size_bytes, 0), np.uint8).data
            for start in range(0, size_bytes, _CHUNK_BYTES):
                chunk = record[start : start + _CHUNK_BYTES]
                if file.readinto(chunk) != len(chunk):
                    return None, 0
                hasher.update(chunk)
    except OSError:
        return None, 0
    return record, hasher.intdigest() - _INT64_OFFSET


_stores: weakref.WeakSet[RecordStore] = weakref.WeakSet()
_stores_lock = threading.RLock()
_locked_stores: list[RecordStore] = []


def _lock_stores_before_fork() -> None:
    """Lock every store and close its index: an inherited SQLite connection assumes the parent's locks."""
    _stores_lock.acquire()
    for store in list(_stores):
        store.lock.acquire()
        _locked_stores.append(store)
        store.close_index()


def _unlock_stores_after_fork(in_child: bool) -> None:
    while _locked_stores:
        store = _locked_stores.pop()
        if in_child:
            store.close()  # so that the child gets its own counter row
        store.lock.release()
    _stores_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock_stores_before_fork,
        after_in_parent=lambda: _unlock_stores_after_fork(False),
        after_in_child=lambda: _unlock_stores_after_fork(True),
    )
