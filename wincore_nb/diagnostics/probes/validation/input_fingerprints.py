"""Hashes a model's inputs and their possible sources, if training or evaluation has no DataLoader."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

import numpy as np
import torch
from torch import Tensor

from wincore_nb._utils.frame_variables import iter_user_variables
from wincore_nb._utils.integers import ceil_div
from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor
from wincore_nb.diagnostics.probes.validation.input_comparisons import (
    InputComparison,
    RowSelection,
    TrainingHashes,
)
from wincore_nb.diagnostics.probes.validation.sample_hashes import HashedBatch

_MAX_BATCHES_PER_SET = 16
_MAX_TRAINING_BATCHES = 64  # in a watch
_MAX_HASHED_PASSES = 8  # likewise
_MAX_TABLES = 8
_MAX_ROWS = 2**17
_MAX_ROW_ELEMENTS = 32
_MAX_ELEMENTS = 2**21
_ARRAY_DTYPES = (np.float32, np.float64, np.int32, np.int64, np.uint8)
_LAST_COMPARED_STEP = 64  # late enough to show an augmentation that is repeated for each short epoch


class InputFingerprints:
    """Hashes the inputs of inspected training steps, and of the first pass of each evaluation."""

    def __init__(self, readback: AsyncReadback) -> None:
        self._readback = readback
        self._training = TrainingHashes()
        self._output: HashedBatch | None = None  # of the model's latest call, if a mask may select its rows
        self._inputs: list[HashedBatch] = []  # of the calls that the next loss may be on
        self._sample_shape: tuple[int, ...] = ()
        self._comparisons: dict[Hashable, InputComparison] = {}
        self._open_keys: set[Hashable] = set()  # those whose first pass is in progress
        self._origins: set[Hashable] = set()  # of the hashed passes
        self._unclassified: tuple[int, HashedBatch] | None = None  # with the number of steps before it
        self._training_count = self._remaining_count = self._step_count = self._unclassified_count = 0

    @property
    def needs_unclassified_calls(self) -> bool:
        return self._unclassified_count < _MAX_HASHED_PASSES

    def begin_model(self) -> None:
        """Begin the hashes of a new fold or trial. Call it after the model's first step."""
        if len(self._training.inputs) > 1:
            previous, self._training = self._training, TrainingHashes()
            previous.is_complete = True

    def add_training_call(self, step: int, inputs: Tensor, output: object) -> None:
        """Hash the first call of the model in `step`."""
        training, self._output = self._training, None
        training.is_complete |= step >= _LAST_COMPARED_STEP
        is_full = (
            self._training_count >= _MAX_TRAINING_BATCHES or len(training.inputs) >= _MAX_BATCHES_PER_SET
        )
        if not is_full and step not in training.inputs and _is_data(inputs):
            self._training_count += 1
            training.inputs[step] = self._hash_rows(inputs)
            if len(training.inputs) == 1 or training.selections:
                self._output = self._hash_output(output)

    def add_training_prediction(self, step: int, prediction: Tensor) -> None:
        """Hash the `prediction` of a loss in `step`, if it has only some rows of the model's output."""
        if step not in self._training.selections and (selection := self._hash_selection(prediction)):
            self._training.selections[step] = selection

    def add_unclassified_call(self, step_count: int, inputs: Tensor) -> None:
        """Hash an input without gradients. If the model is in training mode, only its loss begins a pass."""
        if self.needs_unclassified_calls and _is_data(inputs):
            self._unclassified_count += 1
            self._unclassified = step_count, self._hash_rows(inputs)
            self._sample_shape = inputs.shape[1:]

    def begin_pass(self, origin: Hashable, step_count: int) -> None:
        """Begin a pass, whose inputs are hashed unless an earlier one began at the same calls, `origin`."""
        self._inputs, self._output, self._remaining_count, self._step_count = [], None, 0, step_count
        self._training.is_complete |= step_count > _LAST_COMPARED_STEP
        self._open_keys.clear()
        if origin not in self._origins and len(self._origins) < _MAX_HASHED_PASSES:
            self._origins.add(origin)
            self._remaining_count = _MAX_BATCHES_PER_SET
            if self._unclassified and self._unclassified[0] == step_count:
                self._inputs.append(self._unclassified[1])
        self._unclassified = None

    def add_evaluated_call(self, inputs: Tensor, output: object) -> None:
        self._output = None
        if self._remaining_count and _is_data(inputs):
            self._remaining_count -= 1
            self._inputs.append(self._hash_rows(inputs))
            self._sample_shape = inputs.shape[1:]
            self._output = self._hash_output(output) if self._training.selections else None

    def discard_inputs(self) -> None:
        """Record that a loss has consumed the latest inputs."""
        self._inputs = []

    def assign_inputs(self, key: Hashable, target: Tensor | None = None) -> InputComparison | None:
        """Attribute the latest inputs to the evaluation `key`, and return its comparison if it has one."""
        if self._inputs and key not in self._comparisons:
            self._comparisons[key] = InputComparison(self._training, self._step_count, self._hash_tables())
            self._open_keys.add(key)
        comparison = self._comparisons.get(key)
        if comparison and key in self._open_keys:
            comparison.evaluated += [each for each in self._inputs if each not in comparison.evaluated]
            if is_batch_tensor(target) and is_batch_tensor(target._base):
                comparison.source_lengths.add(len(target._base))
        return comparison

    def assign_selection(self, key: Hashable, prediction: Tensor) -> InputComparison | None:
        """Like `assign_inputs`, for a loss whose `prediction` has only some rows of the model's output."""
        if key not in self._comparisons and (selection := self._hash_selection(prediction)):
            self._comparisons[key] = InputComparison(self._training, self._step_count, selection=selection)
        return self._comparisons.get(key)

    def _hash_output(self, output: object) -> HashedBatch | None:
        return self._hash_rows(output) if is_batch_tensor(output) else None

    def _hash_selection(self, prediction: Tensor) -> RowSelection | None:
        if self._output and is_batch_tensor(prediction) and len(prediction) < self._output.batch_size:
            return RowSelection(self._output, self._hash_rows(prediction))
        return None

    def _hash_tables(self) -> list[HashedBatch]:
        """Hash the user's longest tensors and arrays of samples."""
        values = {id(each): each for _, each in iter_user_variables() if _is_table(each, self._sample_shape)}
        return [self._hash_rows(each) for each in sorted(values.values(), key=len)[-_MAX_TABLES:]]

    def _hash_rows(self, rows: Tensor | np.ndarray) -> HashedBatch:
        """Hash a few elements of each row, whatever its shape, so that a whole table can be hashed."""
        row_size = prod(rows.shape[1:])
        rows = rows.detach() if isinstance(rows, Tensor) else rows
        view = rows[: _count_hashed_rows(row_size)].reshape(-1, row_size)
        stride = ceil_div(row_size, _MAX_ROW_ELEMENTS) | 1  # odd, so as not to follow an image's edge
        view = view[:, ::stride]
        tensor = view if isinstance(view, Tensor) else torch.from_numpy(view.copy())
        return HashedBatch([tensor], self._readback, batch_size=len(rows))


def _count_hashed_rows(row_size: int) -> int:
    return min(_MAX_ROWS, _MAX_ELEMENTS // min(row_size, _MAX_ROW_ELEMENTS))


def _is_data(tensor: Tensor) -> bool:
    return is_batch_tensor(tensor) and tensor.grad_fn is None


def _is_table(value: object, sample_shape: tuple[int, ...]) -> bool:
    """Return whether `value` has rows like a sample, and can be hashed whole at little cost."""
    if type(value) is np.ndarray and value.dtype in _ARRAY_DTYPES and value.ndim and value.size:
        is_contiguous = value.flags.c_contiguous
    elif is_batch_tensor(value) and value.grad_fn is None:
        is_contiguous = value.is_contiguous()
    else:
        return False
    row_size = prod(value.shape[1:])
    is_cheap = is_contiguous or len(value) * row_size <= _MAX_ELEMENTS  # `reshape` copies any other
    return is_cheap and row_size == prod(sample_shape) and len(value) <= _count_hashed_rows(row_size)
