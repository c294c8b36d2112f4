"""Set operations on time intervals."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from wincore_nb.trace.events import IntArray


class IntervalSet(NamedTuple):
    """Sorted, disjoint intervals. `|` is the union of two sets and `&` is their intersection."""

    start: IntArray
    end: IntArray

    @classmethod
    def from_bounds(cls, start: IntArray, end: IntArray) -> IntervalSet:
        """Return the union of intervals that may be unsorted and may overlap."""
        if not len(start):
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start = start[order]
        max_end = np.maximum.accumulate(end[order])
        is_disjoint = start[1:] > max_end[:-1]
        return cls(start[np.append(True, is_disjoint)], max_end[np.append(is_disjoint, True)])

    def __or__(self, other: IntervalSet) -> IntervalSet:
        return IntervalSet.from_bounds(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: IntervalSet) -> IntervalSet:
        return self.subtract(self.subtract(other))

    def find_gaps(self, low: int, high: int) -> IntervalSet:
        """Return the complement of this set between `low` and `high`."""
        start = np.append(low, self.end).clip(low, high)
        end = np.append(self.start, high).clip(low, high)
        return IntervalSet(start[end > start], end[end > start])

    def subtract(self, other: IntervalSet) -> IntervalSet:
        if not len(self.start):
            return self
        low, high = int(self.start[0]), int(self.end[-1])
        return (self.find_gaps(low, high) | other).find_gaps(low, high)

    def select_longer_than(self, length: float) -> IntervalSet:
        keep = self.end - self.start > length
        return IntervalSet(self.start[keep], self.end[keep])

    def sum_lengths(self) -> int:
        return int((self.end - self.start).sum())

    def measure_overlap(self, low: Any, high: Any) -> IntArray:
        """Return the length of this set's intersection with each interval from `low[i]` to `high[i]`."""
        if not len(self.start):
            return np.zeros(np.shape(low), np.int64)
        lengths = self.end - self.start
        preceding_lengths = np.cumsum(lengths) - lengths

        def measure_until(times: Any) -> Any:
            last = np.maximum(np.searchsorted(self.start, times, "right") - 1, 0)
            return preceding_lengths[last] + np.clip(times - self.start[last], 0, lengths[last])

        return np.asarray(measure_until(high) - measure_until(low))
