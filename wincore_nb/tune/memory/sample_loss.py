"""Evaluates a recorded loss on one micro-batch at a time, so that its large tensors never exist whole.

That is possible if every call between a model's outputs and a sum or mean treats each sample alone.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from wincore_nb.tune.memory.deferred_tensor import TensorCall, create_meta_tensor
from wincore_nb.tune.memory.loss_reductions import (
    CLASS_LOSS_NAMES,
    Denominator,
    MicroBatchTerm,
    compute_denominator,
)
from wincore_nb.tune.memory.loss_tape import OutputGetter, TapeValue, list_dependencies

_RESHAPE_NAMES = ("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_LOSS_NAMES = (
    *CLASS_LOSS_NAMES,
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_DIMENSION_NAMES = ("softmax", "log_softmax", "normalize", "gather", "index_select")


class _MixedSamplesError(Exception):
    """A call may combine samples, other than by a sum or mean."""


class _SampleCall(NamedTuple):
    """The call of `value`. `is_sliced` tells for each of `inputs` whether it has rows for each sample."""

    value: TapeValue
    inputs: list[TapeValue | Tensor]
    is_sliced: list[bool]
    name: str


class SampleLoss:
    """The calls of a recorded loss that have rows for each sample. Use `analyze_loss` to create one.

    Attributes:
        reductions: The values at which those calls end, each a sum or mean over samples.
        totals: The denominator of each for the whole batch, or None if it is a sum or is not yet known.
    """

    def __init__(self, batch_size: int) -> None:
        self.reductions: list[TapeValue] = []
        self.totals: list[Denominator] = []
        self._batch_size = batch_size
        self._output_indices: dict[TapeValue, int] = {}
        self._calls: list[_SampleCall] = []
        self._batched_values: set[TapeValue] = set()

    def add_output(self, value: TapeValue, index: int) -> None:
        self._output_indices[value] = index
        self._batched_values.add(value)

    def add_call(self, value: TapeValue) -> None:
        """Add a value whose inputs have been added, unless it depends on samples only through reductions."""
        batched = [
            each for each in value.inputs if isinstance(each, TapeValue) and each in self._batched_values
        ]
        if not batched:
            return
        metas = [each.meta if isinstance(each, TapeValue) else each for each in value.inputs]
        call = value.build_call(metas)
        name, row_count = call.name.strip("_"), len(batched[0].meta)
        is_sliced = _find_sliced_inputs(call, metas, row_count)
        if not call.args or not all(map(self._can_select_input, value.inputs, is_sliced)):
            raise _MixedSamplesError
        self._calls.append(_SampleCall(value, value.inputs, is_sliced, name))
        if name in _RESHAPE_NAMES:
            keeps_samples = value.meta.ndim > 0 and len(value.meta) % self._batch_size == 0
            if not (keeps_samples and metas[0].is_meta and value.meta.dtype == metas[0].dtype):
                raise _MixedSamplesError
        elif _is_reduction(value, call, metas, is_sliced):
            self.reductions.append(value)
            has_labels = name not in _LOSS_NAMES or not any(each.is_meta for each in metas[1:])
            self.totals.append(compute_denominator(call) if has_labels else None)
            return
        self._batched_values.add(value)

    def _can_select_input(self, source: TapeValue | Tensor, is_sliced: bool) -> bool:
        if isinstance(source, TapeValue):
            return is_sliced and source in self._batched_values
        return not source.requires_grad  # its graph would be backpropagated once for each micro-batch

    def compute_terms(self, get_output: OutputGetter, samples: range) -> list[MicroBatchTerm]:
        """Return each of `reductions` for `samples`, given their outputs."""

        def select_input(source: TapeValue | Tensor, is_sliced: bool) -> Tensor:
            if isinstance(source, TapeValue):
                return values[source]
            if not is_sliced:
                return source
            sample_rows = len(source) // self._batch_size
            return source.narrow(0, samples.start * sample_rows, len(samples) * sample_rows)

        with torch.enable_grad():
            values, terms = {each: get_output(index) for each, index in self._output_indices.items()}, []
        last_uses = {x: call.value for call in self._calls for x in call.inputs if isinstance(x, TapeValue)}
        for value, sources, is_sliced, name in self._calls:
            value.check_inputs(sources)
            inputs = list(map(select_input, sources, is_sliced))
            with value.context.restore_modes():
                call = value.build_call(inputs)
                if name in _RESHAPE_NAMES:
                    values[value] = inputs[0].reshape(-1, *value.meta.shape[1:])
                elif value in self._batched_values:
                    values[value] = call.run_function()
                else:
                    terms.append(MicroBatchTerm(call.run_function(), compute_denominator(call)))
            values = {key: tensor for key, tensor in values.items() if last_uses.get(key) is not value}
        return terms


def analyze_loss(loss: TapeValue, batch_size: int, batch_first_outputs: Collection[int]) -> SampleLoss | None:
    """Return the per-sample part of `loss`, or None if it needs the model's outputs for the whole batch.

    Args:
        batch_first_outputs: The indices of the outputs whose dimension 0 is the batch.
    """
    sample_loss = SampleLoss(batch_size)
    with suppress(_MixedSamplesError):
        for value in list_dependencies([loss]):
            if value.output_index is None:
                sample_loss.add_call(value)
            elif value.output_index in batch_first_outputs:
                sample_loss.add_output(value, value.output_index)
            elif value.meta.ndim:
                return None
        return sample_loss
    return None


def _find_sliced_inputs(call: TensorCall, inputs: list[Tensor], row_count: int) -> list[bool]:
    """Return whether each input has the `row_count` rows of the batch, and is not broadcast over them."""
    name, max_ndim = call.name.strip("_"), max(each.ndim for each in inputs)
    if name in _RESHAPE_NAMES:
        return [True, *(each.is_meta for each in inputs[1:])]
    is_sliced = [each.ndim == max_ndim and len(each) == row_count for each in inputs]
    if name in CLASS_LOSS_NAMES:  # its further inputs are class weights
        return [is_sliced[0] and max_ndim > 1, True, *[False] * len(inputs[2:])]
    return is_sliced


def _is_reduction(value: TapeValue, call: TensorCall, inputs: list[Tensor], is_sliced: list[bool]) -> bool:
    """Return True for a sum or mean over samples, and False for a call that treats each sample alone.

    The call is repeated on meta tensors with twice the rows, which shows how its result depends on them.
    """
    name, row_count = call.name.strip("_"), len(inputs[is_sliced.index(True)])
    if _may_move_samples(name, call, inputs):
        raise _MixedSamplesError
    doubled_inputs = [
        create_meta_tensor((2 * len(each), *each.shape[1:]), each.dtype, False) if sliced else each
        for each, sliced in zip(inputs, is_sliced, strict=True)
    ]
    result, shape = value.build_call(doubled_inputs).infer_result(value.device), value.meta.shape
    if result is not None and shape[:1] == (row_count,) and result.shape == (2 * row_count, *shape[1:]):
        return False
    is_loss = name in _LOSS_NAMES and all(is_sliced[:2]) and call.kwargs.get("reduce") is None
    if result is not None and result.shape == shape and (is_loss or name in ("sum", "mean")):
        return True
    raise _MixedSamplesError


def _may_move_samples(name: str, call: TensorCall, inputs: list[Tensor]) -> bool:
    """Return whether `call` works along dimension 0 in a way that its result's shape may not show."""
    if name in _DIMENSION_NAMES:
        dims = [each for each in (call.kwargs.get("dim"), *call.args[1:2]) if type(each) is int]
        return not dims or dims[0] % inputs[0].ndim == 0
    if name == "pad":
        return len(call.kwargs.get("pad") or call.args[1]) == 2 * inputs[0].ndim
    if name == "getitem":
        first = call.args[1][0] if isinstance(call.args[1], tuple) and call.args[1] else call.args[1]
        return len(inputs) > 1 or not (first is ... or first == slice(None))
    return False
