"""Decides whether tensors that no name identifies hold training samples, are held out, or neither is known.

That no evaluated sample equals a training input shows nothing, since training may augment its inputs. So the
inputs of both are located in a table: a variable that holds the samples, or the output of a graph's nodes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import NamedTuple

import numpy as np

from wincore_nb._utils.integers import ceil_div
from wincore_nb.diagnostics.probes.data.host_copies import Array
from wincore_nb.diagnostics.probes.validation.sample_hashes import (
    HashedBatch,
    concatenate_hashes,
    measure_overlap,
)

_MIN_EXPECTED_COLLISIONS = 8
_MIN_SHARED_FRACTION = 0.02  # public datasets have a few duplicates across their splits
_MAX_HELD_OUT_FRACTION = 0.25  # a smaller overlap is a leak, which `train_eval_overlap` reports
_MIN_LOCATED_FRACTION = 0.75


class RowSelection(NamedTuple):
    """The rows of a model's `output` that a mask has selected as a loss's `prediction`."""

    output: HashedBatch
    prediction: HashedBatch

    def locate_rows(self) -> Array | None:
        return _locate_rows(self.prediction.hashes[0], self.output.hashes[0])


@dataclass(eq=False)
class TrainingHashes:
    """The hashes of one model's inspected steps.

    Attributes:
        inputs: The first input of each step, by step.
        selections: Likewise, if the loss is on some rows of the output.
        is_complete: Whether a comparison should no longer wait for further steps.
    """

    inputs: dict[int, HashedBatch] = field(default_factory=dict)
    selections: dict[int, RowSelection] = field(default_factory=dict)
    is_complete: bool = False


@dataclass(eq=False)
class InputComparison:
    """The first pass of one evaluation, and the training of its model.

    Attributes:
        step_count: The number of steps before that pass.
        tables: The user's tensors and arrays whose rows have the shape of an input sample.
        source_lengths: The lengths of the tensors of which the evaluated targets are slices.
        selection: Set instead of `evaluated`, if the loss is on some rows of the output.
        is_shared: Whether the evaluated samples are training samples, or None if that is unknown.
    """

    training: TrainingHashes
    step_count: int
    tables: Sequence[HashedBatch] = ()
    evaluated: list[HashedBatch] = field(default_factory=list)
    source_lengths: set[int] = field(default_factory=set)
    selection: RowSelection | None = None
    is_shared: bool | None = None
    _has_first_verdict: bool = False
    _is_decided: bool = False

    def read_hashes(self, wait: bool) -> bool:
        """Return whether `is_shared` is final. With `wait`, block until it is."""
        if self._is_decided:
            return True
        if not all(each.read_hashes(wait) for each in self._iter_batches()):
            return False
        if not self._has_first_verdict:
            self.is_shared, self._has_first_verdict = self._compare() or None, True
        # Later steps cannot refute a match, but they may show that training augments its inputs.
        if self.is_shared or wait or self.training.is_complete:
            self.is_shared, self._is_decided, self.tables = self.is_shared or self._compare(), True, ()
        return self._is_decided

    def _iter_batches(self) -> Iterator[HashedBatch]:
        yield from (*self.training.inputs.values(), *self.tables, *self.evaluated, *(self.selection or ()))
        for selection in self.training.selections.values():
            yield from selection

    def _compare_selection(self, selection: RowSelection) -> bool | None:
        length = selection.output.batch_size
        selections = self.training.selections.items()
        rows = {step: each.locate_rows() for step, each in selections if each.output.batch_size == length}
        return self._compare_rows(rows, selection.locate_rows(), length)

    def _compare(self) -> bool | None:
        return self._compare_selection(self.selection) if self.selection else self._compare_inputs()

    def _compare_inputs(self) -> bool | None:
        if not (self.training.inputs and self.evaluated):
            return None
        inputs = {step: each.hashes[0] for step, each in self.training.inputs.items()}
        evaluated = concatenate_hashes(self.evaluated)
        if _has_excess_matches(evaluated, list(inputs.values())):
            return True
        if (table := self._find_training_table(inputs)) is None:
            return None
        if any(np.isin(each.hashes[0], table).mean() > _MAX_HELD_OUT_FRACTION for each in self.evaluated):
            rows = {step: _locate_rows(each, table) for step, each in inputs.items()}
            return self._compare_rows(rows, _locate_rows(evaluated, table), len(table))
        sources = [each.hashes[0] for each in self.tables if np.isin(evaluated, each.hashes[0]).all()]
        if any(np.isin(table, each).all() for each in sources):
            return False
        # Another source of the same length may hold the training samples with other preprocessing.
        lengths = {len(evaluated), *self.source_lengths, *map(len, sources)}
        return None if len(table) in lengths else False

    def _find_training_table(self, inputs: dict[int, Array]) -> Array | None:
        """Return the smallest table that has every hashed training input, and so probably all of them."""
        if len(inputs) < 2:  # the variable of an augmented batch would qualify
            return None
        if (epoch := _join_first_epoch(inputs)) is not None:
            truncated = (each for each in self.training.inputs.values() if each.row_count < each.batch_size)
            return None if any(truncated) else epoch
        hashes = np.concatenate(list(inputs.values()))
        tables = (each.hashes[0] for each in self.tables)
        return min((each for each in tables if np.isin(hashes, each).all()), key=len, default=None)

    def _compare_rows(
        self, located: dict[int, Array | None], evaluated: Array | None, row_count: int
    ) -> bool | None:
        """Compare the indices of the training rows, by step, with those of `evaluated`, in one table."""
        rows = {step: each for step, each in located.items() if each is not None}
        if evaluated is None or not rows:
            return None
        trained = np.unique(np.concatenate(list(rows.values())))
        is_whole_epoch = _join_first_epoch(rows) is not None
        coverage = 1 if is_whole_epoch else len(trained) / row_count
        is_copy = measure_overlap(evaluated, trained).is_copy(coverage)
        if is_copy or is_whole_epoch or not _are_consecutive_slices(rows):
            return is_copy
        return False if _is_outside_slices(evaluated, rows, self.step_count) else None


def _has_excess_matches(evaluated: Array, batches: list[Array]) -> bool:
    """Return whether samples match beyond chance. The fraction of training that was hashed is unknown."""
    overlap = measure_overlap(evaluated, np.concatenate(batches))
    # Rows that repeat only across batches are those of a small training set, not discrete data.
    collision_count = sum(len(each) ** 2 for each in batches) / (2 * overlap.distinct_count)
    is_distinct = all(len(np.unique(each)) == len(each) for each in batches)
    if is_distinct and collision_count >= _MIN_EXPECTED_COLLISIONS:
        overlap = overlap._replace(chance_rate=0.0)
    min_count = _MIN_SHARED_FRACTION * min(overlap.compared_count, overlap.distinct_count)
    return overlap.exceeds_chance and overlap.match_count > min_count


def _locate_rows(hashes: Array, table: Array) -> Array | None:
    """Return the indices in `table` of those `hashes` that it has once, or None if too few are."""
    distinct, indices, counts = np.unique(table, return_index=True, return_counts=True)
    positions: Array = np.searchsorted(distinct, hashes[np.isin(hashes, distinct[counts == 1])])
    return indices.take(positions) if len(positions) >= _MIN_LOCATED_FRACTION * len(hashes) else None


def _join_first_epoch(batches: dict[int, Array]) -> Array | None:
    """Return the rows of the first steps, if the first batch recurs after them and no step has other rows."""
    first_step = step = min(batches)
    while (step := step + 1) in batches:
        if set(batches[step].tolist()) == set(batches[first_step].tolist()):
            rows = np.concatenate([batches[each] for each in range(first_step, step)])
            return rows if all(np.isin(each, rows).all() for each in batches.values()) else None
    return None


def _are_consecutive_slices(rows: dict[int, Array]) -> bool:
    """Return whether each step takes the next rows, so that the inspected steps are no random sample."""
    return 0 in rows and 1 in rows and bool(np.all(np.diff(np.concatenate([rows[0], rows[1][:1]])) > 0))


def _is_outside_slices(evaluated: Array, rows: dict[int, Array], step_count: int) -> bool:
    """Return whether an epoch of slices excludes the rows that are `evaluated` after `step_count` steps."""
    start, stride = int(rows[0][0]), int(rows[1][0] - rows[0][0])
    later_rows = evaluated[evaluated >= start]
    if not len(later_rows):
        return True
    preceding_step_count = ceil_div(int(later_rows.min()) - start, stride)
    # A step that lags behind its number is in a later epoch, so the lag is a multiple of the epoch's length.
    epoch_steps = gcd(*(step - round((int(each[0]) - start) / stride) for step, each in rows.items()))
    if 0 < epoch_steps <= preceding_step_count:
        return True
    # Otherwise the first epoch has ended at the first evaluated row, unless a later step has passed that.
    return step_count == preceding_step_count and all(each.max() < later_rows.min() for each in rows.values())
