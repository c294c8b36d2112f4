"""Chooses the checkpointed layers and the micro-batch size from predicted peaks, without running anything."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from wincore_nb.tune.memory.peak_model import MemoryPlan, PeakBreakdown, PeakModel

type Strategy = Literal["checkpointing", "micro_batches", "both"]
_STRATEGIES: tuple[Strategy, ...] = ("micro_batches", "checkpointing", "both")
_MAX_BATCH_SIZE = 2**24
_BISECTION_TOLERANCE = 0.01  # of the limit
_RECOMPUTATION_COST, _MICRO_BATCH_COST = 1 / 3, 0.1  # rough fractions of the step time, to order the trials


@dataclass(frozen=True)
class MemoryPlanner:
    """Plans for one recipe's `peak_model`.

    Attributes:
        blocks: The composite layers, with the bytes that each stores.
        can_checkpoint: Whether `blocks` may be checkpointed.
        split_models: The models that may run on micro-batches.
    """

    peak_model: PeakModel
    batch_size: int
    blocks: Mapping[str, int]
    can_checkpoint: bool
    split_models: tuple[str, ...]

    def predict_peak(self, plan: MemoryPlan) -> PeakBreakdown:
        return self.peak_model.predict_peak(self.batch_size, plan)

    def count_stored_bytes(self, operator: str) -> int:
        """Return the size of the outputs of `operator` that the step stores for its backward pass."""
        return self.peak_model.compute_stored_bytes(self.batch_size, operator).total()

    def create_smallest_plan(self) -> MemoryPlan:
        """Return the plan with the lowest peak. Micro-batches keep the gradients longer, and so may lose."""
        plans = [self._create_plan(len(self.blocks), size) for size in (self.batch_size, 1)]
        return min(plans, key=lambda plan: self.predict_peak(plan).total_bytes)

    def rank_strategies(self, max_bytes: float) -> list[Strategy]:
        """Return the strategies that have a plan, the likely fastest first, in case the budget runs out."""
        costs = {}
        for strategy in _STRATEGIES:
            if plan := self.find_plan(strategy, max_bytes):
                block_fraction = len(plan.checkpointed_layers) / max(1, len(self.blocks))
                count = math.ceil(self.batch_size / (plan.micro_batch_size or self.batch_size))
                costs[strategy] = _RECOMPUTATION_COST * block_fraction + _MICRO_BATCH_COST * count
        return sorted(costs, key=costs.__getitem__)

    def find_plan(self, strategy: Strategy, max_bytes: float) -> MemoryPlan | None:
        """Return the cheapest plan of `strategy` whose peak is at most `max_bytes`, if there is one."""

        def is_within_limit(block_count: int, size: int) -> bool:
            return self.predict_peak(self._create_plan(block_count, size)).total_bytes <= max_bytes

        if is_within_limit(0, self.batch_size):
            return MemoryPlan()
        max_count, size = 0 if strategy == "micro_batches" else len(self.blocks), self.batch_size
        if strategy != "checkpointing" and not is_within_limit(max_count, size):
            size = find_last_true(lambda x: is_within_limit(max_count, self._equalize_size(x)), size - 1)
            if not size:
                return None
            size = self._equalize_size(size)
        count = bisect_left(range(max_count + 1), True, key=lambda each: is_within_limit(each, size))
        return self._create_plan(count, size) if count <= max_count else None

    def _equalize_size(self, size: int) -> int:
        """Return the smallest micro-batch size that gives as many micro-batches as `size` does."""
        return math.ceil(self.batch_size / math.ceil(self.batch_size / size))

    def _create_plan(self, block_count: int, size: int) -> MemoryPlan:
        """Checkpoint the blocks that store most. Of equal ones, the earliest are stored for longest."""
        max_bytes = max(self.blocks.values(), default=1)
        ranked = sorted(self.blocks, key=lambda name: -round(10 * self.blocks[name] / max_bytes))
        is_split = size < self.batch_size and self.split_models
        return MemoryPlan(
            tuple(ranked[: block_count * self.can_checkpoint]),
            *((size, self.split_models) if is_split else ()),
        )


class PlanBisection:
    """Proposes plans of one strategy: the cheapest within `max_bytes`, and others if that one fails.

    A trial may need more than its predicted peak, mostly through fragmentation. Each later plan has a
    predicted peak midway between the highest that fitted and the lowest that failed.
    """

    def __init__(self, planner: MemoryPlanner, strategy: Strategy, max_bytes: float) -> None:
        self._planner, self._strategy, self._max_bytes = planner, strategy, max_bytes
        self._lower_bytes = self._upper_bytes = 0.0
        self._tried_plans: set[MemoryPlan] = set()

    def propose_plan(self) -> MemoryPlan | None:
        """Return the plan to try next, or None if no other is worth a trial."""
        if not self._tried_plans:
            return self._planner.find_plan(self._strategy, self._max_bytes)
        while self._upper_bytes - self._lower_bytes > _BISECTION_TOLERANCE * self._max_bytes:
            target_bytes = (self._lower_bytes + self._upper_bytes) / 2
            plan = self._planner.find_plan(self._strategy, target_bytes)
            if plan is not None and plan not in self._tried_plans:
                return plan
            self._lower_bytes = target_bytes
        return None

    def record_fit(self, plan: MemoryPlan) -> None:
        self._tried_plans.add(plan)
        self._lower_bytes = max(self._lower_bytes, self._planner.predict_peak(plan).total_bytes)

    def record_failure(self, plan: MemoryPlan, excess_bytes: int) -> None:
        """`excess_bytes` is the amount by which the measured peak exceeded the limit, or 0 if unknown."""
        if not self._tried_plans:
            self._lower_bytes = self._planner.predict_peak(self._planner.create_smallest_plan()).total_bytes
        self._tried_plans.add(plan)
        self._upper_bytes = self._planner.predict_peak(plan).total_bytes - excess_bytes


def find_last_true(predicate: Callable[[int], bool], max_value: int = _MAX_BATCH_SIZE) -> int:
    """Return the largest value from 1 to `max_value` for which a decreasing `predicate` holds, or 0."""
    upper = 1
    while upper <= max_value and predicate(upper):
        upper *= 2
    values = range(upper // 2 + 1, min(upper, max_value + 1))
    return upper // 2 + bisect_left(values, True, key=lambda each: not predicate(each))
