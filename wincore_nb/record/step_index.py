"""Reads any range of steps of a run in bounded time, so that a zoomed chart can show full detail."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from wincore_nb.record import run_directory
from wincore_nb.record.downsampling import Buckets, DownsampledSeries
from wincore_nb.record.reader import RunFileReader
from wincore_nb.record.schema import PHASE_COLUMNS, Array, Entry, Rows, TableKind, TableSchema

# The columns that charts draw, by table kind.
CHARTED_COLUMNS: dict[TableKind, tuple[str, ...]] = {
    "steps": ("loss", "loss_nonfinite", "grad_norm", "lr", "step_s", *PHASE_COLUMNS),
    "metrics": ("value", "nonfinite"),
}
_CAPACITY = 2**13
_MAX_BUCKETS_PER_KIND = 2**17  # tables share these, so that memory is bounded for any number of tables
# A range that covers fewer stored buckets than this is read from the blocks instead.
_MIN_RANGE_BUCKETS = 100
_BATCH_BYTES = 2**20  # of pending rows; summarizing them takes several times as much memory
_CHUNK_OVERHEAD_BYTES = 1024  # of the Python objects of one pending array

type TableId = tuple[TableKind, str]


class StepIndex(ABC):
    """A fine summary of a run's charted columns. Each bucket also holds the offsets of its blocks.

    Any thread may call the methods.
    """

    def __init__(self) -> None:
        self._series: dict[TableId, DownsampledSeries] = {}
        self._pending: defaultdict[TableSchema, list[tuple[Array, Array]]] = defaultdict(list)
        self._pending_bytes = 0
        self._offset_range: tuple[int, int] | None = None
        self._lock = threading.RLock()
        # A separate lock, since a reader may call `add_rows` on another thread.
        self._update_lock = threading.Lock()

    @abstractmethod
    def _index_new_blocks(self) -> None:
        """Pass the blocks that have not been indexed yet to `add_rows`."""

    @abstractmethod
    def _replay_blocks(self, first_offset: int, last_offset: int) -> Iterable[Entry]:
        """Return the entries of the blocks from `first_offset` up to and including `last_offset`."""

    def add_rows(self, rows: Rows, offsets: Array) -> None:
        """Index `rows` if their table is charted. `offsets` has the offset of each row's block."""
        if not _is_charted(rows):
            return
        with self._lock:
            bounds = (*(self._offset_range or ()), int(offsets[0]), int(offsets[-1]))
            self._offset_range = min(bounds), max(bounds)
            self._pending[rows.table].append((offsets, rows.values))
            self._pending_bytes += rows.values.nbytes + _CHUNK_OVERHEAD_BYTES
            if self._pending_bytes > _BATCH_BYTES:
                self._flush_pending_rows()

    def update(self) -> None:
        """Index what has been written since the last call."""
        with self._update_lock:
            self._index_new_blocks()
        with self._lock:
            self._flush_pending_rows()

    def _flush_pending_rows(self) -> None:
        for table, chunks in self._pending.items():
            offsets, values = (_join_arrays(arrays) for arrays in zip(*chunks, strict=True))
            series = self._get_series(table)
            columns = [
                values[:, table.index[name]] if name in table.index else np.full(len(values), np.nan)
                for name in series.table.columns[:-1]  # an older file lacks some
            ]
            series.append_columns([*columns, offsets])
        self._pending.clear()
        self._pending_bytes = 0

    def _get_series(self, table: TableSchema) -> DownsampledSeries:
        """Return the summary of `table`. A new one reduces the capacity of the others of its kind."""
        if (table.kind, table.key) not in self._series:
            columns = ("step", *CHARTED_COLUMNS[table.kind], "offset")
            schema = TableSchema(table.kind, table.key, columns)
            self._series[table.kind, table.key] = DownsampledSeries(schema, _CAPACITY)
            siblings = [series for (kind, _), series in self._series.items() if kind == table.kind]
            for series in siblings:
                series.reduce_capacity(_MAX_BUCKETS_PER_KIND // len(siblings))
        return self._series[table.kind, table.key]

    def list_summaries(self, table_ids: Iterable[TableId]) -> list[DownsampledSeries]:
        """Return the summary of each of `table_ids` that the run has."""
        self.update()
        with self._lock:
            return [self._series[table_id] for table_id in table_ids if table_id in self._series]

    def iterate_rows(self) -> Iterator[tuple[TableId, Array]]:
        """Yield every indexed row in chunks, whose first axis is "step" and then the `CHARTED_COLUMNS`."""
        if self._offset_range:
            for rows in _select_charted_rows(self._replay_blocks(*self._offset_range)):
                yield (rows.table.kind, rows.table.key), _select_columns(rows)

    def read_range(
        self, table_ids: Iterable[TableId], low: float, high: float, max_count: int
    ) -> dict[TableId, Buckets]:
        """Return the steps from `low` to `high` of each table, in at most `max_count` buckets.

        The nearest row on each side is included, so that lines reach the edges of a chart. A table is omitted
        if its steps do not ascend.
        """
        buckets_by_table: dict[TableId, Buckets] = {}
        chunks_by_table: dict[TableId, list[Array]] = {}
        offset_ranges: list[tuple[int, int]] = []
        summaries = self.list_summaries(table_ids)
        with self._lock:
            for series in summaries:
                table_id = (series.table.kind, series.table.key)
                stored = series.get_buckets(_CAPACITY)
                first_steps = stored.min("step")
                last_steps = stored.max("step")
                if not (first_steps[1:] >= last_steps[:-1]).all():
                    continue
                start = max(0, int(np.searchsorted(last_steps, low)) - 1)
                stop = int(np.searchsorted(first_steps, high, "right")) + 1
                if stop - start >= _MIN_RANGE_BUCKETS or len(stored) == series.row_count:
                    buckets_by_table[table_id] = series.get_bucket_range(start, stop, max_count)
                else:
                    whole = series.get_bucket_range(start, stop, 1)
                    offset_ranges.append((int(whole.min("offset")[0]), int(whole.max("offset")[0])))
                    chunks_by_table[table_id] = []
            for offset_range in _merge_ranges(offset_ranges):
                for rows in _select_charted_rows(self._replay_blocks(*offset_range)):
                    if (chunks := chunks_by_table.get((rows.table.kind, rows.table.key))) is not None:
                        chunks.append(_select_columns(rows))
        for table_id, chunks in chunks_by_table.items():
            if chunks:
                columns = np.concatenate(chunks, axis=1)
                buckets_by_table[table_id] = _downsample_range(table_id, columns, low, high, max_count)
        return buckets_by_table


class FileStepIndex(StepIndex):
    """Indexes the blocks that pass through `reader`. With `follows_file`, `update` makes it read new ones."""

    def __init__(self, reader: RunFileReader, follows_file: bool = False) -> None:
        super().__init__()
        self.reader, self._follows_file = reader, follows_file
        reader.on_rows = self.add_rows

    def export_state(self) -> tuple[Any, ...]:
        """Bring the index up to date, and return the plain data from which `import_state` rebuilds it."""
        self.update()
        with self._lock:
            return self._series, self._offset_range, self.reader.read_bytes, self.reader.list_tables()

    @classmethod
    def import_state(cls, file: Path, state: tuple[Any, ...]) -> FileStepIndex:
        """Return the index of `file` that exported `state`, with a reader at the same position."""
        series, offset_range, read_bytes, tables = state
        index = cls(RunFileReader(file, read_bytes, tables))
        index._series, index._offset_range = series, offset_range
        return index

    def _index_new_blocks(self) -> None:
        for _ in self.reader.read_new_entries() if self._follows_file else ():
            pass

    def _replay_blocks(self, first_offset: int, last_offset: int) -> Iterable[Entry]:
        return self.reader.replay_blocks(first_offset, last_offset)


class _ReplayStepIndex(StepIndex):
    """Indexes a run that has no file, such as an imported log. Each entry counts as a block."""

    def __init__(self, read_entries: Callable[[], Iterable[Entry]]) -> None:
        super().__init__()
        self._read_entries = read_entries

    def _index_new_blocks(self) -> None:
        if not self._offset_range:
            for offset, entry in enumerate(self._read_entries()):
                if isinstance(entry, Rows):
                    self.add_rows(entry, np.full(len(entry), float(offset)))

    def _replay_blocks(self, first_offset: int, last_offset: int) -> Iterable[Entry]:
        return islice(self._read_entries(), first_offset, last_offset + 1)


def create_step_index(directory: Path | None, read_entries: Callable[[], Iterable[Entry]]) -> StepIndex:
    """Return an index of the lowest rank's file in the run `directory`, or else of `read_entries`."""
    if directory and (files := run_directory.list_rank_files(directory)):
        return FileStepIndex(RunFileReader(files[min(files)]), follows_file=True)
    return _ReplayStepIndex(read_entries)


def _join_arrays(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _is_charted(rows: Rows) -> bool:
    return rows.table.kind in CHARTED_COLUMNS and len(rows) > 0


def _select_charted_rows(entries: Iterable[Entry]) -> Iterator[Rows]:
    return (entry for entry in entries if isinstance(entry, Rows) and _is_charted(entry))


def _select_columns(rows: Rows) -> Array:
    """Return "step" and the `CHARTED_COLUMNS` along the first axis. One that an old file lacks is NaN."""
    index, names = rows.table.index, ("step", *CHARTED_COLUMNS[rows.table.kind])
    columns: Array = rows.values.T[[index.get(name, 0) for name in names]]
    columns[[name not in index for name in names]] = np.nan
    return columns


def _merge_ranges(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge the inclusive `ranges` that overlap."""
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged


def _downsample_range(table_id: TableId, columns: Array, low: float, high: float, max_count: int) -> Buckets:
    start = max(0, int(np.searchsorted(columns[0], low)) - 1)
    stop = int(np.searchsorted(columns[0], high, "right")) + 1
    series = DownsampledSeries(TableSchema(*table_id, ("step", *CHARTED_COLUMNS[table_id[0]])), max_count)
    series.append_columns(columns[:, start:stop])
    return series.get_buckets(max_count)
