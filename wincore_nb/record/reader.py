"""Reads a run file incrementally, while another process may still be appending to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from wincore_nb._utils.parallel_map import iterate_in_thread
from wincore_nb.record.format import SIGNATURE, BlockDecoder, check_signature
from wincore_nb.record.schema import Array, Entry, Event, Rows, TableSchema

_BATCH_BYTES = 16 * 2**20
_MIN_THREADED_BYTES = 16 * 2**20  # a longer range is decoded while the caller processes earlier entries
_PREFETCHED_ENTRIES = 4

type RowsCallback = Callable[[Rows, Array], None]


class RunFileReader:
    """Reads one rank's file, and remembers the offset so that each call returns only new entries.

    Args:
        file: The run file.
        read_bytes: The offset at which an earlier reader stopped.
        tables: The result of that reader's `list_tables`.

    Attributes:
        on_rows: Called with all new rows, and the offset of the block that holds each.
    """

    def __init__(self, file: Path, read_bytes: int = 0, tables: Iterable[TableSchema] = ()) -> None:
        self.file = file
        self.read_bytes = read_bytes
        self.on_rows: RowsCallback = _ignore_rows
        self._decoder = BlockDecoder(tables)

    def list_tables(self) -> list[TableSchema]:
        """Return the tables that the file has defined so far, in the order of their numbers."""
        return [table for _, table in sorted(self._decoder.tables.items())]

    def accept_block(self, size_bytes: int, entries: list[Entry], tables: Iterable[TableSchema]) -> None:
        """Count a block that this process is appending as read. `tables` are all those defined so far."""
        offset = self.read_bytes or len(SIGNATURE)
        self._decoder.tables = dict(enumerate(tables))
        self.read_bytes = offset + size_bytes
        for entry in entries:
            if isinstance(entry, Rows):
                self.on_rows(entry, np.full(len(entry), float(offset)))

    @property
    def unread_bytes(self) -> int:
        """The bytes after the last valid block, which are corrupt or still being written."""
        return self._decoder.unread_bytes

    def read_new_entries(self, on_read: Callable[[int], object] = lambda read_bytes: None) -> Iterator[Entry]:
        """Yield the entries appended since the previous call, passing each file offset to `on_read`."""
        size_bytes = self.file.stat().st_size
        if self.read_bytes and size_bytes <= self.read_bytes:
            return
        with self.file.open("rb") as file:
            if self.read_bytes:
                file.seek(self.read_bytes)
            else:
                check_signature(file, self.file)
            is_long = size_bytes - file.tell() > _MIN_THREADED_BYTES
            entries = _concatenate_chunks(self._decoder.read_blocks(file, size_bytes), self.on_rows)
            for entry in iterate_in_thread(entries, _PREFETCHED_ENTRIES) if is_long else entries:
                on_read(file.tell())
                yield entry
        self.read_bytes = size_bytes - self.unread_bytes

    def replay_blocks(self, first_offset: int, last_offset: int) -> Iterator[Entry]:
        """Yield again the entries of the blocks that start at `first_offset` up to `last_offset`."""
        decoder = BlockDecoder(self.list_tables())
        size_bytes = self.file.stat().st_size
        with self.file.open("rb") as file:
            file.seek(first_offset)
            while file.tell() <= last_offset:
                if (entries := decoder.read_block(file, size_bytes - file.tell())) is None:
                    return
                yield from entries

    def replay_entries(self) -> Iterator[Entry]:
        """Yield again all entries that have been read so far."""
        with self.file.open("rb") as file:
            check_signature(file, self.file)
            yield from _concatenate_chunks(BlockDecoder().read_blocks(file, self.read_bytes), _ignore_rows)


def _ignore_rows(rows: Rows, offsets: Array) -> None:
    pass


def _concatenate_chunks(blocks: Iterable[tuple[int, list[Entry]]], on_rows: RowsCallback) -> Iterator[Entry]:
    """Join each table's small chunks of rows, of which a one-day run has about 100,000."""
    chunks: defaultdict[TableSchema, list[tuple[int, Array]]] = defaultdict(list)
    pending_bytes = 0
    for offset, entries in blocks:
        for entry in entries:
            if isinstance(entry, Event):
                yield entry
                continue
            chunks[entry.table].append((offset, entry.values))
            pending_bytes += entry.values.nbytes
            if pending_bytes > _BATCH_BYTES:
                yield from _drain_chunks(chunks, on_rows)
                pending_bytes = 0
    yield from _drain_chunks(chunks, on_rows)


def _drain_chunks(
    chunks: dict[TableSchema, list[tuple[int, Array]]], on_rows: RowsCallback
) -> Iterator[Rows]:
    """Remove each table's offsets and values from `chunks`, and yield them joined."""
    for table in list(chunks):
        offsets, values = zip(*chunks.pop(table), strict=True)
        rows = Rows(table, np.concatenate(values))
        on_rows(rows, np.repeat(np.array(offsets, float), list(map(len, values))))
        yield rows
