"""Groups a column into blocks of a few values, which detectors process one by one or in bulk."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple, Protocol

import numpy as np

from wincore_nb.record import Rows
from wincore_nb.record.schema import Array

BLOCK_SIZE = 5
HISTORY_BLOCKS = 60  # a block is compared with this many preceding ones
# A distribution is heavy-tailed if its maximum is this many times its typical value. For Gaussian noise
# the ratio is about 3.
HEAVY_TAIL_RATIO = 5.0
_MAX_MAGNITUDE = 1e150  # so that squares and sums cannot overflow
MIN_BULK_BLOCKS = 64  # fewer are processed faster one by one
_MIN_RETRY_BLOCKS = 512  # that are offered in bulk after a block that may start an incident
_SINGLE_BLOCKS = 32  # that are processed one by one after a block that may start an incident


class SeriesBlock(NamedTuple):
    """Consecutive finite values of one column, with their steps and the learning rate at the last."""

    median: float
    max: float
    min: float
    lr: float
    steps: list[float]
    values: list[float]

    @property
    def max_step(self) -> int:
        """The step of the largest value."""
        return int(self.steps[self.values.index(self.max)])

    def find_first_step_above(self, threshold: float) -> int:
        """Return the first step whose value exceeds `threshold`, or else the block's first step."""
        steps = (step for step, value in zip(self.steps, self.values, strict=True) if value > threshold)
        return int(next(steps, self.steps[0]))

    def count_values_above(self, threshold: float) -> int:
        return sum(value > threshold for value in self.values)


class BlockArrays:
    """Consecutive blocks. Each attribute is as in `SeriesBlock`, with one item or row for each block."""

    def __init__(self, median: Array, max: Array, min: Array, lr: Array, steps: Array, values: Array) -> None:
        self.median, self.max, self.min = median, max, min
        self.lr, self.steps, self.values = lr, steps, values

    def __len__(self) -> int:
        return len(self.median)

    def __getitem__(self, blocks: slice) -> BlockArrays:
        return BlockArrays(*(field[blocks] for field in vars(self).values()))

    def list_blocks(self) -> list[SeriesBlock]:
        return list(map(SeriesBlock, *(field.tolist() for field in vars(self).values())))


class BlockDetector(Protocol):
    """A state machine that processes blocks, and starts an incident at a value above `threshold`."""

    threshold: float

    def add_block(self, block: SeriesBlock) -> None: ...

    def add_normal_blocks(self, blocks: BlockArrays) -> int:
        """Process some leading `blocks` that start no incident, as `add_block` would. Return their count."""


class BlockSplitter:
    """Splits the finite values of one column into blocks, independently of how the rows are chunked."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._remainder: Array = np.empty((3, 0))  # the values, learning rates and steps of a partial block
        self._previewed_row: Rows | None = None

    def split_into_arrays(self, rows: Rows) -> Array:
        """Return the blocks that `rows` completes as (values, lrs, steps), each (blocks, BLOCK_SIZE)."""
        columns = self._append_to_remainder(rows)
        complete_count = columns.shape[1] // BLOCK_SIZE * BLOCK_SIZE
        self._remainder = columns[:, complete_count:].copy()
        self._previewed_row = None
        return columns[:, :complete_count].reshape(3, -1, BLOCK_SIZE)

    def apply_rows(self, rows: Rows, detector: BlockDetector) -> None:
        """Pass the blocks that `rows` completes to `detector`, in bulk where they are normal."""
        blocks = _build_blocks(self.split_into_arrays(rows))
        bulk_count = None
        while len(blocks):
            normal_count = 0
            if len(candidates := blocks[:bulk_count]) >= MIN_BULK_BLOCKS:
                normal_count = detector.add_normal_blocks(candidates)
            single_count = 0 if normal_count == len(candidates) else _SINGLE_BLOCKS
            if len(candidates) < MIN_BULK_BLOCKS:
                single_count = len(candidates)
            for block in blocks[normal_count : normal_count + single_count].list_blocks():
                detector.add_block(block)
            # Where incidents are frequent, the work on blocks after the next one is wasted.
            blocks = blocks[normal_count + single_count :]
            bulk_count = max(_MIN_RETRY_BLOCKS, 4 * normal_count)

    def preview_row(self, row: Rows) -> None:
        """Count `row` as part of the partial block until the next rows are split."""
        self._previewed_row = row

    def apply_partial_block[Detector: BlockDetector](self, detector: Detector) -> Detector:
        """Return a copy of `detector` that has processed the partial block, if that exceeds its threshold.

        A spike is then reported before its block is complete. Otherwise `detector` itself is returned.
        """
        row = self._previewed_row
        columns = self._remainder if row is None else self._append_to_remainder(row)
        if columns.size and columns[0].max() > detector.threshold:
            detector = deepcopy(detector)
            detector.add_block(*_build_blocks(columns[:, None, :]).list_blocks())
        return detector

    def _append_to_remainder(self, rows: Rows) -> Array:
        columns = [rows[self._column], rows["lr"], rows["step"]]
        if not (is_finite := np.abs(columns[0]) < _MAX_MAGNITUDE).all():
            columns = [column[is_finite] for column in columns]
        return np.hstack([self._remainder, columns])


def _build_blocks(arrays: Array) -> BlockArrays:
    values, lrs, steps = arrays
    ordered = sort_elementwise(list(values.T))
    return BlockArrays(ordered[(len(ordered) - 1) // 2], ordered[-1], ordered[0], lrs[:, -1], steps, values)


def sort_elementwise(arrays: list[Array]) -> list[Array]:
    """Return the smallest of a few `arrays` at each index, then the next. `np.sort` is slow on short rows."""
    arrays = list(arrays)
    for end in range(1, len(arrays)):
        for index in range(end, 0, -1):
            pair = arrays[index - 1], arrays[index]
            arrays[index - 1], arrays[index] = np.minimum(*pair), np.maximum(*pair)
    return arrays


def reduce_windows(reducer: np.ufunc, history: Sequence[float], values: Array) -> Array:
    """Reduce the `len(history)` values that end at each of `values`, which follow `history`."""
    width = len(history)
    series = np.concatenate([history, values])[1:]
    result, covered, span = None, 0, 1  # `series` reduces `span` values, and `result` reduces `covered`
    while span <= width:
        if width & span:
            part = series[covered : covered + len(values)]
            result = part if result is None else reducer(result, part)
            covered += span
        series, span = reducer(series[:-span], series[span:]), 2 * span
    assert result is not None
    return result


def compute_median(values: Sequence[float]) -> float:
    """Return the upper median. This runs for every block, and is faster than `statistics.median_high`."""
    return sorted(values)[len(values) // 2]
