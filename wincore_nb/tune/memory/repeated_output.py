"""Gives a loop outputs of its whole batch's shape, although the model has computed only its first samples."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wincore_nb.tune.memory.batch_splitting import OutputLayout, list_output_parts
from wincore_nb.tune.memory.deferred_tensor import (
    GradientContext,
    LazyValue,
    TensorCall,
    create_meta_tensor,
    get_pending_value,
)
from wincore_nb.tune.memory.loss_tape import LossTape, OutputGetter, TapeValue
from wincore_nb.tune.memory.sample_loss import analyze_loss


class RepeatedOutput:
    """A model's `output` for `count` samples, repeated to `batch_size`. It implements `PendingForward`."""

    def __init__(self, output: Any, count: int, batch_size: int, dim: int | None) -> None:
        self._output, self._count, self._batch_size = output, count, batch_size
        self._layout, self._parts = OutputLayout(output, count, dim), list_output_parts(output)

    def build_output(self, reduces_loss: bool) -> Any:
        """Return the output. With `reduces_loss`, a loss of single samples is computed only for the first."""
        if self._layout.is_sample_list:
            return [self._output[index % self._count] for index in range(self._batch_size)]
        tape, tensors = LossTape(self), []
        for index, part in enumerate(self._parts):
            is_recorded = reduces_loss and part.ndim and torch.is_grad_enabled()
            tensors.append(self._record_output(index, tape) if is_recorded else self._get_output(index))
        return self._layout.build_output(tensors)

    def compute_outputs(self) -> OutputGetter:
        return self._get_output

    def run_backward(self, tensor: Tensor, loss: TapeValue, tape: LossTape) -> bool:
        __tracebackhide__ = True
        if (
            sample_loss := analyze_loss(loss, self._batch_size, self._layout.list_batch_first_outputs())
        ) is None:
            return False
        terms = sample_loss.compute_terms(self._get_part, range(self._count))
        tape.resolve_held_values(
            self._get_output, {x: y.value for x, y in zip(sample_loss.reductions, terms, strict=True)}
        )
        del sample_loss  # the outputs must be freed when they would be without this class
        self._output, self._parts = None, []
        torch.autograd.backward(tensor)
        return True

    def _get_part(self, index: int) -> Tensor:
        return self._layout.wrap_part(index, self._parts[index])

    def _get_output(self, index: int) -> Tensor:
        """Return the repeated output, which takes no memory unless it is read."""
        resize = partial(self._layout.resize_output, index, old_count=self._count, new_count=self._batch_size)
        if index in self._layout.logit_factors or not (part := self._parts[index]).ndim:
            return resize(self._parts[index])
        return _ResizedValue(part, resize).create_tensor()

    def _record_output(self, index: int, tape: LossTape) -> Tensor:
        part = self._parts[index]
        meta = create_meta_tensor(part.shape, part.dtype, part.requires_grad)
        value = _RecordedValue(
            tape, self._layout.resize_output(index, meta, self._count, self._batch_size), part.device, index
        )
        value.part = self._get_part(index)
        return value.create_tensor()


class _RecordedValue(TapeValue):
    part: Tensor


class _ResizedValue(LazyValue):
    """The value of `resize(part)`. A loop often ignores large outputs, such as a KV cache."""

    def __init__(self, part: Tensor, resize: Callable[[Tensor], Tensor]) -> None:
        super().__init__(resize(create_meta_tensor(part.shape, part.dtype, part.requires_grad)), part.device)
        self.part, self._resize = part, resize

    def compute_value(self) -> Tensor:
        with GradientContext(self.meta.requires_grad, self.device.type, None).restore_modes():
            self.part = self._resize(self.part)
        return self.part

    def intercept_call(self, call: TensorCall) -> Any:
        return NotImplemented


def get_computed_part(output: Tensor) -> Tensor:
    """Return the samples that `output` repeats, or `output` itself if it is not such a tensor."""
    value = get_pending_value(output)
    return value.part if isinstance(value, _RecordedValue | _ResizedValue) else output
