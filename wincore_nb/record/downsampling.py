"""Summarizes a table of any length in bounded memory, preserving each column's minimum and maximum."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import ceil

import numpy as np

from wincore_nb.record.schema import Array, TableSchema

_MIN, _MAX, _SUM, _COUNT = range(4)
_REDUCERS = (np.fmin, np.fmax, np.add, np.add)
_MAX_SMALL_CHUNK_VALUES = 1024  # up to this size, the number of NumPy calls determines the time
_MAX_GROUP_VALUES = 2**16  # a group of columns is read several times, so it should fit into the CPU's cache


def _merge_buckets(stats: Array, starts: np.ndarray) -> Array:
    """Merge the buckets from each index in `starts` to the next. Axes are statistic, column, bucket."""
    merged = np.empty((4, len(stats[0]), len(starts)))
    with np.errstate(over="ignore", invalid="ignore"):
        for reducer, source, target in zip(_REDUCERS, stats, merged, strict=True):
            reducer.reduceat(source, starts, axis=1, out=target)
    return merged


def _summarize_rows(columns: Array | Sequence[Array], starts: np.ndarray) -> Array:
    """Return the statistics of the finite values in the rows from each index in `starts` to the next."""
    row_count = len(columns[0])
    if len(starts) == row_count:
        return _create_row_buckets(np.asarray(columns))
    if len(columns) * row_count <= _MAX_SMALL_CHUNK_VALUES:
        return _merge_buckets(_create_row_buckets(np.asarray(columns)), starts)
    stats = np.zeros((4, len(columns), len(starts)))
    stats[_MIN] = stats[_MAX] = np.nan
    row_counts = np.diff(starts, append=row_count)
    group_size = max(1, _MAX_GROUP_VALUES // row_count)
    with np.errstate(over="ignore", invalid="ignore"):
        for first in range(0, len(columns), group_size):
            group = slice(first, first + group_size)
            _summarize_columns(np.ascontiguousarray(columns[group]), starts, row_counts, stats[:, group])
    return stats


def _create_row_buckets(columns: Array) -> Array:
    """Return the statistics of one bucket for each row."""
    is_finite = np.isfinite(columns)
    finite_values = np.where(is_finite, columns, np.nan)
    return np.array([finite_values, finite_values, np.where(is_finite, columns, 0), is_finite])


def _summarize_columns(columns: Array, starts: np.ndarray, row_counts: np.ndarray, stats: Array) -> None:
    """Write the statistics of `columns` into `stats`, which holds those of empty buckets."""
    is_finite = np.isfinite(columns)
    finite_count = np.count_nonzero(is_finite)
    if finite_count == columns.size:
        stats[_COUNT] = row_counts
        for statistic in (_MIN, _MAX, _SUM):
            _REDUCERS[statistic].reduceat(columns, starts, axis=1, out=stats[statistic])
    elif finite_count:  # most columns are sampled or unused, so the finite values are gathered first
        indices = np.flatnonzero(is_finite)
        flat_starts = np.arange(0, columns.size, columns.shape[1])[:, None] + starts
        bounds: np.ndarray = np.searchsorted(indices, flat_starts)
        stats[_COUNT] = np.diff(bounds.ravel(), append=finite_count).reshape(bounds.shape)
        has_values = stats[_COUNT] > 0
        finite_values, value_starts = columns.ravel()[indices], bounds[has_values]
        for statistic in (_MIN, _MAX, _SUM):
            stats[statistic][has_values] = _REDUCERS[statistic].reduceat(finite_values, value_starts)


def _copy_row(columns: Array | Sequence[Array], index: int) -> Array:
    return np.array(
        columns[:, index] if isinstance(columns, np.ndarray) else [each[index] for each in columns]
    )


class Buckets:
    """The minimum, maximum, sum and count of each column's finite values, per group of consecutive rows.

    Each method takes a column name, or a slice of columns, and returns one value per bucket.
    """

    def __init__(self, table: TableSchema, stats: Array, group_size: int = 1) -> None:
        self.table = table
        self._stats = stats
        self._starts = np.arange(0, stats.shape[2], group_size)

    def __len__(self) -> int:
        return len(self._starts)

    @cached_property
    def mean_steps(self) -> Array:
        """The mean of the "step" column. Traces share this array, so it must not be modified."""
        return self.mean("step")

    @cached_property
    def are_steps_ascending(self) -> bool:
        """Whether `mean_steps` increases throughout, which it does not if step numbers restart."""
        return bool((self.mean_steps[1:] > self.mean_steps[:-1]).all())

    def _reduce_statistic(self, statistic: int, column: str | slice) -> Array:
        # Merged on demand: a chart reads only a few of the columns.
        values = self._stats[statistic, self.table.index[column] if isinstance(column, str) else column]
        if len(self._starts) == values.shape[-1]:
            return values.copy()
        merged: Array = _REDUCERS[statistic].reduceat(values, self._starts, axis=-1)
        return merged

    def min(self, column: str | slice) -> Array:
        return self._reduce_statistic(_MIN, column)

    def max(self, column: str | slice) -> Array:
        return self._reduce_statistic(_MAX, column)

    def sum(self, column: str | slice) -> Array:
        return self._reduce_statistic(_SUM, column)

    def count(self, column: str | slice) -> Array:
        return self._reduce_statistic(_COUNT, column)

    def mean(self, column: str | slice) -> Array:
        """Return the means, with NaN for a bucket that has no finite value."""
        count = self.count(column)
        return self.sum(column) / np.where(count > 0, count, np.nan)


class DownsampledSeries:
    """A table in at most `capacity` buckets. When they are full, adjacent buckets merge in pairs."""

    def __init__(self, table: TableSchema, capacity: int) -> None:
        self.table = table
        self.row_count = 0
        self._capacity = capacity
        self._rows_per_bucket = 1
        self._bucket_count = 0
        self._stats: Array = np.empty((4, len(table.columns), 0))
        self._first_row = self._last_row = np.full(len(table.columns), np.nan)

    def append(self, values: Array) -> None:
        """Add rows, given as an array of shape (rows, columns)."""
        self.append_columns(values.T)

    def append_columns(self, columns: Array | Sequence[Array]) -> None:
        """Add rows, given as one array for each column."""
        previous_count, new_count = self.row_count, len(columns[0])
        self.row_count += new_count
        self._last_row = _copy_row(columns, -1)
        if not previous_count:
            self._first_row = _copy_row(columns, 0)
        self._merge_to_capacity()

        bucket_index, partial_row_count = divmod(previous_count, self._rows_per_bucket)
        starts = np.arange(-partial_row_count, new_count, self._rows_per_bucket)
        starts[0] = 0
        stats = _summarize_rows(columns, starts)
        if partial_row_count:  # the first new rows belong to the last, partial bucket
            with np.errstate(over="ignore", invalid="ignore"):
                for reducer, old, new in zip(_REDUCERS, self._stats, stats, strict=True):
                    reducer(old[:, bucket_index], new[:, 0], out=new[:, 0])
        self._bucket_count = bucket_index + len(starts)
        if self._bucket_count > self._stats.shape[2]:
            # Not np.empty: a run's cache stores the whole array, which must not expose freed memory.
            resized = np.zeros((*stats.shape[:2], min(self._capacity, 2 * self._bucket_count)))
            resized[:, :, :bucket_index] = self._stats[:, :, :bucket_index]
            self._stats = resized
        self._stats[:, :, bucket_index : self._bucket_count] = stats

    def reduce_capacity(self, capacity: int) -> None:
        """Merge buckets until there are at most `capacity`, to save memory."""
        self._capacity = min(capacity, self._capacity)
        self._merge_to_capacity()

    def _merge_to_capacity(self) -> None:
        factor = 1
        while self.row_count > self._capacity * self._rows_per_bucket * factor:
            factor *= 2
        self._rows_per_bucket *= factor
        if factor > 1 and self._bucket_count:
            self._stats = _merge_buckets(
                self._stats[:, :, : self._bucket_count], np.arange(0, self._bucket_count, factor)
            )
            self._bucket_count = self._stats.shape[2]

    def get_first(self, column: str) -> float:
        return float(self._first_row[self.table.index[column]])

    def get_last(self, column: str) -> float:
        return float(self._last_row[self.table.index[column]])

    def count_values(self, column: str) -> int:
        """Return the number of finite values in `column`."""
        return int(self._sum_statistic(_COUNT, column))

    def sum_values(self, column: str) -> float:
        """Return the sum of the finite values in `column`."""
        return self._sum_statistic(_SUM, column)

    def _sum_statistic(self, statistic: int, column: str) -> float:
        return float(np.add.reduce(self._stats[statistic, self.table.index[column], : self._bucket_count]))

    def get_buckets(self, max_count: int) -> Buckets:
        """Return all rows in at most `max_count` buckets."""
        return Buckets(
            self.table, self._stats[:, :, : self._bucket_count], ceil(self._bucket_count / max_count)
        )

    def get_bucket_range(self, start: int, stop: int, max_count: int) -> Buckets:
        """Return the stored buckets from index `start` to `stop`, merged into at most `max_count`."""
        stats = self._stats[:, :, start : min(stop, self._bucket_count)]
        return Buckets(self.table, stats, ceil(stats.shape[2] / max_count))

    def get_recent_bucket(self, row_count: int) -> Buckets:
        """Return one bucket that covers at most the last `row_count` rows, or else the last bucket."""
        bucket_count = max(
            1, self._bucket_count - ceil(max(0, self.row_count - row_count) / self._rows_per_bucket)
        )
        return Buckets(
            self.table,
            self._stats[:, :, self._bucket_count - bucket_count : self._bucket_count],
            bucket_count,
        )
