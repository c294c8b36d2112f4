"""`DiskCache`, the public interface of the cache."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_intdigest

from wincore_nb.cache import codec
from wincore_nb.cache.dependencies import EntryDependencies, RecordedComputation
from wincore_nb.cache.fingerprints import Fingerprint, Fingerprinter
from wincore_nb.cache.input_recorder import STATE_REASON, UnverifiableError
from wincore_nb.cache.library_settings import library_settings
from wincore_nb.cache.record_store import RecordStore
from wincore_nb.cache.recording import get_enclosing_recordings
from wincore_nb.cache.shared_counters import COUNTER_NAMES, UNVERIFIABLE
from wincore_nb.cache.stats import CacheStats
from wincore_nb.cache.value_hasher import encode_key

# Records under prefix 0 list no dependencies and are never looked up, so eviction reclaims them.
_VERSION_PREFIX, _FINGERPRINT_PREFIX = 1, 2
_MIN_STATE_CHANGES_TO_WARN = 8  # lazy initialization changes state only a few times
_MISSING = object()


def _hash_entry_key(prefix: int, origin_digest: bytes, key: bytes) -> int:
    """Return the 128-bit store key for a user's `key` and the fingerprint or version in `origin_digest`."""
    return xxh3_128_intdigest(b"%d %d:%b%b" % (prefix, len(origin_digest), origin_digest, key))


class DiskCache:
    """A size-limited disk cache of computed values, shared by threads and processes.

    An entry is identified by its key and by the code, configuration and files that computed it.

    Args:
        directory: The cache directory, created if it is missing.
        max_bytes: The size limit of all records, for all threads and processes together.
        version: If given, identifies entries in place of their code, configuration and files.

    Raises:
        ValueError: If `max_bytes` is not a positive number, or `directory` has a cache in a newer
            format.
        TypeError: If `version` cannot be compared by value.
        OSError: If `directory` cannot be created or accessed.
    """

    def __init__(self, directory: str | os.PathLike[str], max_bytes: float, version: object = None) -> None:
        if isinstance(max_bytes, bool) or not isinstance(max_bytes, Real) or not 1 <= max_bytes < 2**62:
            raise ValueError(
                f"max_bytes is {max_bytes!r}, but must be a positive number, such as 20 * 2**30."
            )
        encode_key(version)  # raises for an unsupported type
        self.__setstate__((Path(directory).expanduser().resolve(), int(max_bytes), version, []))
        self._store.open_store()
        self._baseline_counts: list[int] = self._store.get_statistics()[3]

    def __getstate__(self) -> tuple[Any, ...]:
        settings = library_settings.find_paths() if self.version is None else []
        return self.directory, self.max_bytes, self.version, self._baseline_counts, *settings

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.directory: Path = state[0]
        self.max_bytes: int = state[1]
        self.version, self._baseline_counts, *settings = state[2:]
        library_settings.add_paths(settings)
        self._store = RecordStore(self.directory, self.max_bytes)
        self._fingerprinter = Fingerprinter()
        self._reason_counts = Counter[str]()

    def get_or_compute[Value](self, key: object, fn: Callable[[], Value], version: object = None) -> Value:
        """Return the stored value if it is current, or else `fn()`.

        A computed value is stored if the budget allows, and if a later hit can verify it.

        Args:
            key: Identifies the sample, by value.
            fn: Computes the sample, without arguments.
            version: Replaces every check of `fn` and its inputs. Defaults to the cache's `version`.

        Returns:
            The value.

        Raises:
            TypeError: If `fn` is not callable, or `key` or `version` cannot be compared by value.
            UncacheableError: If the value contains an unsupported type.
        """
        __tracebackhide__ = True
        if not callable(fn):
            raise TypeError(f"fn is a {type(fn).__name__}, but must be a function, such as lambda: load(i).")
        version = self.version if version is None else version
        encoded_key = encode_key(key)
        if version is not None:
            EntryDependencies([], [], []).propagate_inputs()
            digest = _hash_entry_key(_VERSION_PREFIX, encode_key(version), encoded_key)
            if (value := self._load_value(digest, None)) is _MISSING:
                value = fn()
                self._store.write_record(digest, codec.encode_value(value))
            return value  # type: ignore[no-any-return]
        origin_digest, fingerprint, scalars = self._fingerprinter.fingerprint_call(fn)
        value = self._load_value(
            _hash_entry_key(_FINGERPRINT_PREFIX, origin_digest, encoded_key), fingerprint
        )
        if value is not _MISSING:
            return value  # type: ignore[no-any-return]
        if not fingerprint.is_current():  # the lookup found that a large value has changed
            origin_digest, fingerprint, scalars = self._fingerprinter.fingerprint_call(fn)
        computation = RecordedComputation(fingerprint, scalars)
        value = computation.run(fn)
        parts = codec.encode_value(value)
        try:
            dependencies = computation.collect_dependencies()
        except UnverifiableError as error:
            if not fingerprint.is_current():
                self._fingerprinter.register_handles(fn, fingerprint.digest, computation.recording.signatures)
            self._report_unverifiable(str(error))
        else:
            dependencies.propagate_inputs()
            self._store.write_record(
                _hash_entry_key(_FINGERPRINT_PREFIX, origin_digest, encoded_key),
                [dependencies.encode(), *parts],
            )
        return value

    def _load_value(self, digest: int, fingerprint: Fingerprint | None) -> Any:
        """Return the entry's value, or `_MISSING` if it is absent, stale or damaged."""
        if (record := self._store.read_record(digest)) is None:
            return _MISSING
        try:
            if fingerprint is not None:
                dependencies, record = EntryDependencies.decode(record)
                if not dependencies.is_current(fingerprint):
                    self._store.reject_hit(is_damaged=False)
                    return _MISSING
                dependencies.propagate_inputs()
            return codec.decode_value(record)
        except (ValueError, TypeError, LookupError, RuntimeError):  # valid checksum, invalid contents
            self._store.reject_hit(is_damaged=True)
            return _MISSING

    def _report_unverifiable(self, reason: str) -> None:
        """Count a value that was not stored, and warn once for each `reason`."""
        for recording in get_enclosing_recordings():
            recording.unverifiable_reason = reason
        self._store.count_event(UNVERIFIABLE)
        self._reason_counts[reason] += 1
        if self._reason_counts[reason] == (_MIN_STATE_CHANGES_TO_WARN if reason == STATE_REASON else 1):
            warnings.warn(
                f"DiskCache did not store the value of fn, because {reason}. "
                "To store it without any checks, pass version=.",
                RuntimeWarning,
                stacklevel=3,
            )

    @property
    def stats(self) -> CacheStats:
        """The cache's size, and its counters since this object was created or cleared."""
        budget_bytes, entry_count, used_bytes, counts = self._store.get_statistics()
        counts_by_name = {
            name: max(0, count - baseline)
            for name, count, baseline in zip(COUNTER_NAMES, counts, self._baseline_counts, strict=True)
        }
        return CacheStats(str(self.directory), budget_bytes, entry_count, used_bytes, **counts_by_name)

    def clear(self) -> None:
        """Delete every entry, for all processes. Other files in the directory are not modified."""
        self._store.clear()
        self._baseline_counts = self._store.get_statistics()[3]

    def close(self) -> None:
        """Close the cache's files, so that Windows can delete the directory. The next use reopens them."""
        self._store.close()
        self._fingerprinter = Fingerprinter()  # releases the objects that fingerprints monitor

    def __enter__(self) -> DiskCache:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"DiskCache({str(self.directory)!r}, max_bytes={self.max_bytes:_})"
