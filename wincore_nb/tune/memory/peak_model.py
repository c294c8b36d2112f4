"""Predicts a step's peak memory at any batch size, with any checkpointed layers and micro-batch size.

The step is traced at two small batch sizes. Each allocation's size is extrapolated linearly, and its lifetime
is edited as checkpointing or micro-batches would change it. The peak is the largest sum at any time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wincore_nb.tune.memory.allocation_trace import MemoryKind
from wincore_nb.tune.memory.split_simulation import (
    BatchLossSimulation,
    Lifetimes,
    MemoryInterval,
    SampleLossSimulation,
)
from wincore_nb.tune.memory.traced_step import TracedStep


@dataclass(frozen=True)
class PeakBreakdown:
    """The tensors that exist at the peak of a step.

    Attributes:
        total_bytes: The peak.
        bytes_by_kind: Its parts: "weights", "gradients", "optimizer state", "activations", "inputs and loss",
            "temporary" and "other tensors".
        bytes_by_layer: The activations, by the innermost module that made them.
    """

    total_bytes: int
    bytes_by_kind: dict[str, int]
    bytes_by_layer: dict[str, int]


class MemoryPlan(NamedTuple):
    """The changes whose effect on memory is simulated.

    Attributes:
        checkpointed_layers: The names of the layers whose activations are recomputed.
        micro_batch_size: The number of samples that `split_models` compute at once, or None for all.
        split_models: The names of the models that run on micro-batches.
        allows_mixing: Whether they do so even if that changes their gradient.
    """

    checkpointed_layers: tuple[str, ...] = ()
    micro_batch_size: int | None = None
    split_models: tuple[str, ...] = ()
    allows_mixing: bool = False


def is_within_layer(name: str, layer: str) -> bool:
    return name == layer or name.startswith(f"{layer}.")


class PeakModel:
    """The memory of one recipe, whose traces are in `step`.

    Args:
        sample_weights: If the samples differ in size, that of each, relative to their mean.

    Attributes:
        has_sample_loss: Whether `split_batches` computes the loss for one micro-batch at a time. It is None
            until the caller has found out, unless the models return their losses.
    """

    def __init__(self, step: TracedStep, sample_weights: Sequence[float] = ()) -> None:
        self._step, self._sample_weights = step, sample_weights
        self.has_sample_loss: bool | None = all(call.returns_loss for call in step.model_calls) or None

    def list_called_layers(self) -> set[str]:
        return {call.layer for call in self._step.calls}

    def count_output_bytes(self, batch_size: int) -> float:
        """Return the size of the models' outputs, or of the factors of their deferred logits."""
        outputs = {each for call in self._step.model_calls for each in (*call.outputs, *call.logit_factors)}
        return sum(self._step.compute_size(each, batch_size) for each in outputs)

    def compute_stored_bytes(self, batch_size: int, operator: str | None = None) -> Counter[str]:
        """Return what each layer stores for the backward pass, optionally only the outputs of `operator`."""
        stored_bytes: Counter[str] = Counter()
        for each in self._step.allocations:
            is_stored = each.is_freed_in_backward and not each.is_made_in_backward
            if is_stored and (each.operator == operator if operator else each.layer):
                stored_bytes[each.layer] += int(self._step.compute_size(each, batch_size))
        return stored_bytes

    def predict_peak(self, batch_size: int, plan: MemoryPlan = MemoryPlan()) -> PeakBreakdown:  # noqa: B008
        intervals = list(self._iter_intervals(batch_size, plan))
        sizes, starts, ends = np.array([each[1:] for each in intervals], dtype=float).reshape(-1, 3).T
        changes = np.zeros(self._step.end + 2)
        np.add.at(changes, np.minimum(starts, self._step.end + 1).astype(int), sizes)
        np.add.at(changes, np.minimum(ends, self._step.end).astype(int) + 1, -sizes)
        peak_time = self._step.start + int(changes.cumsum()[self._step.start : self._step.end + 1].argmax())
        by_kind, by_layer = dict.fromkeys(map(str, MemoryKind), 0), Counter[str]()
        for allocation, size_bytes, start, end in intervals:
            if start <= peak_time <= end:
                by_kind[allocation.kind] += int(size_bytes)
                if allocation.kind is MemoryKind.ACTIVATIONS:
                    by_layer[allocation.layer] += int(size_bytes)
        return PeakBreakdown(sum(by_kind.values()), by_kind, dict(by_layer))

    def _iter_intervals(self, batch_size: int, plan: MemoryPlan) -> Iterator[MemoryInterval]:
        step, size = self._step, plan.micro_batch_size or batch_size
        lifetimes = _simulate_checkpointing(step, set(plan.checkpointed_layers))
        calls = [each for each in step.calls if each.layer in plan.split_models and size < batch_size]
        weights = self._sample_weights or [1.0] * (batch_size if calls else 0)
        counts = [sum(weights[start : start + size]) for start in range(0, len(weights), size)]
        simulation_type = SampleLossSimulation if calls and self.has_sample_loss else BatchLossSimulation
        return simulation_type(step, calls, batch_size, counts or [batch_size]).iter_intervals(lifetimes)


def _simulate_checkpointing(step: TracedStep, layers: set[str]) -> Lifetimes:
    """Return the new lifetimes of the allocations that checkpointing `layers` affects."""
    lifetimes: Lifetimes = {}
    for call in (each for each in step.calls if each.layer in layers):
        if not (period := step.find_backward_period(call)):
            continue
        model_end = max(each.end for each in step.calls if each.start <= call.start <= each.end)
        for each in step.list_stored(call):
            is_cached = each.operator == "_to_copy" and not step.is_batched(each)  # by autocast
            lifetimes[each] = [(each.start, model_end if is_cached else call.end), (period[0], each.end)]
        for each in call.inputs:
            end = max(period[1], lifetimes[each][-1][1] if each in lifetimes else each.end)
            lifetimes[each] = [(each.start, end)]
    return lifetimes
