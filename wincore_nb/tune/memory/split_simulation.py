"""Edits the sizes and lifetimes of a traced step's allocations, as `split_batches` would change them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wincore_nb.tune.memory.allocation_trace import Allocation, LayerCall, MemoryKind
from wincore_nb.tune.memory.traced_step import TracedStep

type Lifetimes = dict[Allocation, list[tuple[float, float]]]


class MemoryInterval(NamedTuple):
    """`allocation` takes `size_bytes` from `start` to `end`, inclusive."""

    allocation: Allocation
    size_bytes: float
    start: float
    end: float


class SplitSimulation(ABC):
    """A step in which `calls`, if any, run on micro-batches that have `counts` samples."""

    def __init__(
        self, step: TracedStep, calls: list[LayerCall], batch_size: int, counts: Sequence[float]
    ) -> None:
        self._step, self._calls, self._batch_size = step, calls, batch_size
        self._max_count, self._last_count = max(counts), counts[-1]
        self._backward_starts = {x: min(x.backward_start, step.find_layer_backward(x)) for x in calls}
        self._backward_start = self._accumulation_start = min(
            self._backward_starts.values(), default=math.inf
        )

    def iter_intervals(self, lifetimes: Lifetimes) -> Iterator[MemoryInterval]:
        """Yield the memory of the step. `lifetimes` replaces that of some allocations."""
        for each in self._step.allocations:
            if each.kind is MemoryKind.GRADIENTS and each.end >= self._accumulation_start:
                if each.end == math.inf:
                    yield MemoryInterval(
                        each, each.size_bytes, min(each.start, self._accumulation_start), math.inf
                    )
                if each.start >= self._backward_start:  # each micro-batch's gradient is added to it
                    yield MemoryInterval(each, each.size_bytes, each.start, each.start)
                continue
            call = next((x for x in self._calls if x.start <= each.start <= x.end), None)
            for start, end in lifetimes.get(each) or [(each.start, each.end)]:
                yield from self._iter_allocation(each, call, start, end)
        for call in self._calls:
            yield from self._iter_outputs(call)

    @abstractmethod
    def _iter_allocation(
        self, allocation: Allocation, call: LayerCall | None, start: float, end: float
    ) -> Iterator[MemoryInterval]:
        """Yield the memory of `allocation` in one of its lifetimes. `call` is the split call that made it."""

    @abstractmethod
    def _iter_outputs(self, call: LayerCall) -> Iterator[MemoryInterval]:
        """Yield what `call` keeps in addition to the traced allocations."""

    def _create_interval(
        self, allocation: Allocation, count: float, start: float, end: float
    ) -> MemoryInterval:
        return MemoryInterval(allocation, self._step.compute_size(allocation, count), start, end)

    def _list_batched_outputs(self, call: LayerCall) -> list[Allocation]:
        return [each for each in {*call.outputs, *call.logit_factors} if self._step.is_batched(each)]


class BatchLossSimulation(SplitSimulation):
    """The loss needs the whole output, so every micro-batch but the last is checkpointed."""

    def _iter_allocation(
        self, allocation: Allocation, call: LayerCall | None, start: float, end: float
    ) -> Iterator[MemoryInterval]:
        if call is None:
            is_split = allocation.is_made_in_backward and allocation.start >= self._backward_start
            yield self._create_interval(
                allocation, self._max_count if is_split else self._batch_size, start, end
            )
        elif allocation in call.outputs or allocation in call.logit_factors:
            yield self._create_interval(allocation, self._batch_size, start, end)
        else:
            yield (interval := self._create_interval(allocation, self._max_count, start, end))
            # Until its backward pass, a call stores only its last micro-batch, which may be smaller.
            waiting_end = min(end, self._backward_starts[call] - 1)
            if start <= call.end < waiting_end:
                saved_bytes = interval.size_bytes - self._step.compute_size(allocation, self._last_count)
                yield MemoryInterval(allocation, -saved_bytes, call.end + 1, waiting_end)

    def _iter_outputs(self, call: LayerCall) -> Iterator[MemoryInterval]:
        for each in self._list_batched_outputs(call):
            yield self._create_interval(each, self._batch_size - self._max_count, call.start, call.end)
        # The gradient of the whole output stays until the last micro-batch has used its part.
        start, end = self._backward_starts[call], self._step.find_backward_end(call)
        for each in self._step.list_allocations(call.end + 1, start - 1):
            if each.is_made_in_backward and self._step.is_batched(each) and start <= each.end < end:
                yield self._create_interval(each, self._batch_size, each.end + 1, end)


class SampleLossSimulation(SplitSimulation):
    """Each micro-batch has its own loss and backward pass."""

    def __init__(
        self, step: TracedStep, calls: list[LayerCall], batch_size: int, counts: Sequence[float]
    ) -> None:
        super().__init__(step, calls, batch_size, counts)
        self._accumulation_start = step.start
        self._split_allocations: set[Allocation] = set()
        self._held_allocations: dict[Allocation, LayerCall] = {}  # those that the loop's variables keep
        self._periods = {call: self._find_backward_period(call) for call in calls}
        for call, (start, end) in self._periods.items():
            later = step.list_allocations(call.end + 1, end)
            derived = [each for each in later if each.depends_on_model and each.start < start]
            self._split_allocations.update(derived, (each for each in later if each.is_made_in_backward))
            for each in (*self._list_batched_outputs(call), *derived):
                if each.end >= end and not each.is_freed_in_backward and step.is_batched(each):
                    self._held_allocations[each] = call

    def _find_backward_period(self, call: LayerCall) -> tuple[float, float]:
        """Return when the backward pass runs that reaches `call`, from that of the loss."""
        later = self._step.list_allocations(call.end + 1, end := self._step.find_backward_end(call))
        return next((each.start for each in later if each.is_made_in_backward), end), end

    def _iter_allocation(
        self, allocation: Allocation, call: LayerCall | None, start: float, end: float
    ) -> Iterator[MemoryInterval]:
        is_split = call or allocation in self._split_allocations
        if holder := self._held_allocations.get(allocation):
            backward_end = self._periods[holder][1]
            yield self._create_interval(allocation, self._batch_size, backward_end + 1, end)
            end = min(max(allocation.last_use, start), backward_end)
        yield self._create_interval(allocation, self._max_count if is_split else self._batch_size, start, end)

    def _iter_outputs(self, call: LayerCall) -> Iterator[MemoryInterval]:
        start, end = self._periods[call]
        for each in self._list_batched_outputs(call) if call in self._held_allocations.values() else ():
            yield self._create_interval(each, self._batch_size, start, end)
        for each in call.logit_factors:  # the first micro-batch's copy of the weights stays for the others
            if not self._step.is_batched(each):
                yield MemoryInterval(each, each.size_bytes, call.start, end)
