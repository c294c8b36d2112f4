"""Chooses the layers of each part so that the simulated step is as short as possible."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, combinations, pairwise

from wincore_nb.multigpu.pipeline.costs import PartCost, sum_costs
from wincore_nb.multigpu.pipeline.simulation import PipelinePlan, simulate_step

# The limits count operations, not seconds, so that the result is reproducible.
MAX_ENUMERATED_CUTS = 20_000
MAX_SIMULATED_PASSES = 400_000
MAX_SCORED_PARTS = 1_000_000
_MIN_SIMULATIONS = 4  # the starting cuts, however large the schedule is
_TOLERANCE = 1e-9

# The index of each part's first layer, and then the number of layers.
type Cut = tuple[int, ...]


def _find_min_max_cut(layers: Sequence[PartCost], part_count: int) -> Cut:
    """Return the cut that minimizes the time of the slowest part, by bisection on that time."""
    times = [layer.total for layer in layers]

    def find_part_starts(max_time: float) -> list[int]:
        starts, part_time = [0], times[0]
        for index in range(1, len(times)):
            part_time += times[index]
            # The second condition leaves at least one layer for each remaining part.
            if part_time > max_time or len(times) - index <= part_count - len(starts):
                starts.append(index)
                part_time = times[index]
        return starts

    low, high = max(times), 2 * sum(times)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if len(find_part_starts(middle)) <= part_count else (middle, high)
    return (*find_part_starts(high), len(layers))


def partition_layers(layers: Sequence[PartCost], part_count: int) -> list[PartCost]:
    """Merge consecutive layers into `part_count` parts, minimizing the time of the slowest part."""
    return [sum_costs(layers[start:end]) for start, end in pairwise(_find_min_max_cut(layers, part_count))]


def _iterate_neighbors(cut: Cut) -> Iterator[Cut]:
    """Yield each cut in which one part has one layer fewer and another has one more, nearest parts first."""
    for width in range(1, len(cut) - 1):
        for first in range(1, len(cut) - width):
            end = first + width
            for shift in (-1, 1):
                if cut[first - 1] < cut[first] + shift and cut[end - 1] + shift < cut[end]:
                    yield (*cut[:first], *(index + shift for index in cut[first:end]), *cut[end:])


class _CutSearch:
    """Searches the cuts of `layers` for the shortest simulated step, within the operation limits."""

    def __init__(self, plan: PipelinePlan, layers: Sequence[PartCost]) -> None:
        self._plan, self._layers = plan, layers
        work = (layer.total + plan.checkpointing * layer.forward for layer in layers)
        self._work_sums = [0.0, *accumulate(work)]
        # Stage s starts after the parts before it. Their backward passes follow its last one, unless that
        # is split, in which case its last pass is for the weights and nothing depends on it.
        forward_sums = [0.0, *accumulate(layer.forward for layer in layers)]
        self._delay_sums = forward_sums if plan.spec.splits_backward else self._work_sums
        self._pass_count = len(plan.parts) * plan.microbatches * (2 + plan.spec.splits_backward)
        self._remaining_passes, self._remaining_parts = MAX_SIMULATED_PASSES, MAX_SCORED_PARTS
        self._step_times: dict[Cut, float] = {}

    def create_plan(self, cut: Cut) -> PipelinePlan:
        return replace(self._plan, parts=tuple(sum_costs(self._layers[i:j]) for i, j in pairwise(cut)))

    def get_best_cut(self) -> Cut:
        """Return the first of the simulated cuts that have the shortest step."""
        limit = min(self._step_times.values()) * (1 + _TOLERANCE)
        return next(cut for cut, step_time in self._step_times.items() if step_time <= limit)

    def create_proportional_cut(self) -> Cut:
        """Return the cut whose boundaries are nearest to equal fractions of the work."""
        sums = self._work_sums
        part_count = len(self._plan.parts)
        cut = [0]
        for part in range(1, part_count):
            target = sums[-1] * part / part_count
            index = bisect_left(sums, target)
            index -= target - sums[index - 1] < sums[index] - target
            cut.append(min(max(index, cut[-1] + 1), len(self._layers) - (part_count - part)))
        return (*cut, len(self._layers))

    def _get_score(self, cut: Cut) -> tuple[float, float]:
        """Return a lower bound of the step time, and the sum of squared stage loads to break ties."""
        plan, sums = self._plan, self._work_sums
        self._remaining_parts -= len(cut)
        work = [sums[end] - sums[start] for start, end in pairwise(cut)]
        loads = [sum(work[stage :: plan.stages]) for stage in range(plan.stages)]
        bound = max(self._delay_sums[cut[s]] + plan.microbatches * load for s, load in enumerate(loads))
        return bound, sum(load * load for load in loads)

    def _score_cuts(self, cuts: Iterable[Cut]) -> list[tuple[tuple[float, float], Cut]]:
        scored = []
        for cut in cuts:
            if self._remaining_parts <= 0:
                break
            scored.append((self._get_score(cut), cut))
        return sorted(scored)

    def get_step_time(self, cut: Cut) -> float:
        """Simulate `cut` once. Return infinity if `MAX_SIMULATED_PASSES` is used up."""
        if cut not in self._step_times:
            if self._remaining_passes <= 0 and len(self._step_times) >= _MIN_SIMULATIONS:
                return math.inf
            self._remaining_passes -= self._pass_count
            self._step_times[cut] = max(actions[-1].end for actions in simulate_step(self.create_plan(cut)))
        return self._step_times[cut]

    def balance_stages(self, cut: Cut) -> Cut:
        """Improve the lower bound by local search, which needs no simulation."""
        score = self._get_score(cut)
        while (scored := self._score_cuts(_iterate_neighbors(cut))) and scored[0][0] < score:
            score, cut = scored[0]
        return cut

    def search_locally(self, cut: Cut) -> None:
        """Move to the first neighbor with a shorter step, or with more even stages, until there is none."""
        current = self.get_step_time(cut), self._get_score(cut)[1]
        while self._remaining_passes > 0:
            for (bound, imbalance), neighbor in self._score_cuts(_iterate_neighbors(cut)):
                if bound <= current[0] and (candidate := (self.get_step_time(neighbor), imbalance)) < current:
                    cut, current = neighbor, candidate
                    break
            else:
                return

    def enumerate_cuts(self) -> None:
        """Simulate every cut that the lower bound does not exclude, the most promising first."""
        layer_count = len(self._layers)
        best_time = min(self._step_times.values())
        boundaries = combinations(range(1, layer_count), len(self._plan.parts) - 1)
        for (bound, _), cut in self._score_cuts((0, *inner, layer_count) for inner in boundaries):
            if bound >= best_time:
                return
            best_time = min(best_time, self.get_step_time(cut))


def optimize_partition(plan: PipelinePlan, layers: Sequence[PartCost]) -> PipelinePlan:
    """Return `plan` with the cut of `layers` that has the shortest step that the search finds.

    The slowest part alone does not decide the step: a stage runs several chunks, and its position matters.

    Args:
        plan: The schedule. Its parts are replaced.
        layers: The cost of each layer, at least one for each part.

    Returns:
        A plan that is no slower than the cut that minimizes the slowest part.
    """
    search, part_count = _CutSearch(plan, layers), len(plan.parts)
    seeds = [_find_min_max_cut(layers, part_count), search.create_proportional_cut()]
    seeds += [search.balance_stages(cut) for cut in reversed(seeds)]
    for cut in sorted(dict.fromkeys(seeds), key=search.get_step_time):
        search.search_locally(cut)
    if math.comb(len(layers) - 1, part_count - 1) <= MAX_ENUMERATED_CUTS:
        search.enumerate_cuts()
    return search.create_plan(search.get_best_cut())
