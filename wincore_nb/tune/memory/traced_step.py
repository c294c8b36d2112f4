"""The allocations and layer calls of one traced step, with each size as a function of the batch size."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from wincore_nb.tune.memory.allocation_trace import Allocation, LayerCall, MemoryKind, StepAllocationTrace

_MAX_SCALAR_BYTES = 8


class _LinearSize(NamedTuple):
    fixed_bytes: float
    sample_bytes: float


def _fit_sizes(
    trace: StepAllocationTrace, count: float, other_trace: StepAllocationTrace, other_count: float
) -> dict[Allocation, _LinearSize]:
    """Return the size of each allocation of `trace` as a function of the sample count."""
    other_sizes = {each.key: each.size_bytes for each in other_trace.allocations}
    other_outputs = {(each.operator, each.size_bytes) for each in other_trace.allocations}
    sizes = {}
    for each in trace.allocations:
        proportional_bytes, other_bytes = each.size_bytes / count, other_sizes.get(each.key, 0)
        sample_bytes = min(max(0, each.size_bytes - other_bytes), proportional_bytes)
        # The traces may differ in their operators, and then a key can match an unrelated allocation.
        is_proportional = math.isclose(other_bytes, proportional_bytes * other_count, rel_tol=0.01)
        is_fixed = not is_proportional and (each.operator, each.size_bytes) in other_outputs
        if is_fixed or each.key == ("untracked",) or each.kind is MemoryKind.GRADIENTS:
            sample_bytes = 0
        sizes[each] = _LinearSize(each.size_bytes - count * sample_bytes, sample_bytes)
    return sizes


def _infer_sizes(trace: StepAllocationTrace, count: float) -> dict[Allocation, _LinearSize]:
    """Return the same from one trace of `count` samples, judging each allocation by its origin."""
    sizes = {}
    for each in trace.allocations:
        is_batched = each.kind in (MemoryKind.ACTIVATIONS, MemoryKind.INPUTS_AND_LOSS) or (
            each.kind is MemoryKind.TEMPORARY and each.is_made_in_backward
        )
        sample_bytes = each.size_bytes / count if is_batched and not each.is_weight_copy else 0
        sizes[each] = _LinearSize(each.size_bytes - count * sample_bytes, sample_bytes)
    return sizes


def _is_outside_models(allocation: Allocation, layer_backward_start: float) -> bool:
    """Return whether `allocation` is an input, a repeated output of a model, or a part of the loss."""
    if allocation.is_made_in_backward:
        return allocation.kind is MemoryKind.TEMPORARY and allocation.start < layer_backward_start < math.inf
    return _is_repeated_output(allocation) or allocation.kind is MemoryKind.INPUTS_AND_LOSS


def _is_repeated_output(allocation: Allocation) -> bool:
    return allocation.operator == "index_select" and "." not in allocation.layer


class TracedStep:
    """The last step of some traces of one recipe.

    Args:
        traces: By sample count, the traces at two consecutive counts or, less exactly, a single trace.
        outer_batch_size: The batch size outside the models, if only they skipped samples.

    Attributes:
        start: The time of the step's first operator.
        end: That of its last one.
        allocations: Those that exist during the step, in order of creation.
        calls: The calls of layers and models.
        model_calls: Those of the outermost models.
    """

    def __init__(
        self, traces: Mapping[float, StepAllocationTrace], outer_batch_size: int | None = None
    ) -> None:
        count, other_count = max(traces), min(traces)
        trace = traces[count]
        self.start, self.end = trace.step_start, trace.time
        self.allocations = sorted(
            (x for x in trace.allocations if x.end >= self.start), key=lambda x: x.start
        )
        self.calls = [call for call in trace.calls if call.start >= self.start]
        self.model_calls = [call for call in self.calls if "." not in call.layer]
        self._sizes = (
            _fit_sizes(trace, count, traces[other_count], other_count)
            if len(traces) > 1
            else _infer_sizes(trace, count)
        )
        if outer_batch_size:
            self._rescale_outer_sizes(outer_batch_size, is_inferred=len(traces) == 1)

    def _rescale_outer_sizes(self, batch_size: int, is_inferred: bool) -> None:
        """Correct the allocations outside the models, which were made for `batch_size` samples."""
        layer_backward_start = min((x.backward_start for x in self.calls if "." in x.layer), default=0)
        is_loss_whole = any(_is_repeated_output(each) for each in self.allocations)
        for each, size in self._sizes.items():
            is_whole = (is_loss_whole or not each.depends_on_model) if is_inferred else not size.sample_bytes
            if is_whole and _is_outside_models(each, layer_backward_start):
                self._sizes[each] = _LinearSize(0, each.size_bytes / batch_size)

    def compute_size(self, allocation: Allocation, sample_count: float) -> float:
        fixed_bytes, sample_bytes = self._sizes.get(allocation) or (allocation.size_bytes, 0)
        return fixed_bytes + sample_bytes * sample_count

    def is_batched(self, allocation: Allocation) -> bool:
        """Return whether `allocation` grows with the batch."""
        return allocation.size_bytes > _MAX_SCALAR_BYTES and bool(self._sizes[allocation].sample_bytes)

    def list_allocations(self, start: float, end: float) -> list[Allocation]:
        """Return the allocations that were made from `start` to `end`, inclusive."""
        first = bisect_left(self.allocations, start, key=lambda each: each.start)
        return self.allocations[first : bisect_right(self.allocations, end, key=lambda each: each.start)]

    def list_stored(self, call: LayerCall) -> list[Allocation]:
        """Return what `call` made and only the backward pass released."""
        made = self.list_allocations(call.start, call.end)
        return [each for each in made if each.is_freed_in_backward and each not in call.outputs]

    def find_layer_backward(self, call: LayerCall) -> float:
        """Return when the backward pass of the first layer inside `call` starts."""
        layers = (each for each in self.calls if call.start <= each.start <= call.end and each is not call)
        return min((each.backward_start for each in layers), default=math.inf)

    def find_backward_period(self, call: LayerCall) -> tuple[float, float] | None:
        """Return when the backward pass of `call` runs, or None if it stores nothing."""
        ends = [each.end for each in self.list_stored(call)]
        return (min(call.backward_start, *ends), max(ends)) if ends else None

    def find_backward_end(self, call: LayerCall) -> float:
        return max(call.end, (self.find_backward_period(call) or [self.end])[-1])
