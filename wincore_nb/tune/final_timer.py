"""Times the full loop with and without the best recipe, because the best of many timings is biased."""

from __future__ import annotations

import statistics
from contextlib import suppress

from wincore_nb.benchmarking.timer import Speedup, Timing
from wincore_nb.tune.deadline import DeadlineExceeded
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_runner import LONG_TIMING_FACTOR
from wincore_nb.tune.timing_rounds import select_undisturbed
from wincore_nb.tune.trial_evaluator import TrialEvaluator

_COST_MARGIN = 1.2  # a timing starts only if this multiple of its estimated cost remains
_MIN_ROUNDS, _RESERVED_BUDGET_FRACTION = 2, 0.03
# Further rounds run while the bounds of the interval are further apart than this, within two limits.
_MAX_INTERVAL_RATIO, _MAX_ROUNDS, _MAX_BUDGET_FRACTION = 1.06, 6, 0.15


class FinalTimer:
    """Measures the headline speed-up, and reserves the time for that.

    Attributes:
        recipe: The recipe that was timed last.
        before: The timings of the full loop without changes.
        after: The timings of the full loop with `recipe`.
    """

    def __init__(self, evaluator: TrialEvaluator) -> None:
        self.recipe = Recipe()
        self.before: list[Timing] = []
        self.after: list[Timing] = []
        self._evaluator, self._deadline = evaluator, evaluator.deadline

    def reserve_time(self, recipe: Recipe) -> None:
        """Keep trials from using the time that `time_recipe(recipe)` would need."""
        round_s, budget_s = self._estimate_round_s(recipe), self._deadline.budget_s
        if not self.after:  # the estimate comes from short timings, and the final ones are extended
            round_s += 2 * (LONG_TIMING_FACTOR - 1) * self._evaluator.runner.timing_duration_s
        final_s = min(budget_s / 3, _MIN_ROUNDS * round_s)
        self._deadline.reserved_s = final_s + _RESERVED_BUDGET_FRACTION * budget_s

    def release_time(self) -> None:
        """Reserve only the time to restore the user's state."""
        self._deadline.reserved_s = _RESERVED_BUDGET_FRACTION * self._deadline.budget_s / 2

    def time_recipe(self, recipe: Recipe) -> None:
        """Set `before` and `after` from interleaved rounds, without those that were disturbed."""
        evaluator, deadline, self.recipe = self._evaluator, self._deadline, recipe
        self.release_time()
        rounds: list[tuple[Timing, Timing]] = []
        self.before, self.after = [], []
        end_s = deadline.get_elapsed_s() + _MAX_BUDGET_FRACTION * deadline.budget_s
        with suppress(DeadlineExceeded), evaluator.runner.extend_timings():
            while len(rounds) < _MAX_ROUNDS:
                timing = evaluator.time_recipe(recipe, with_loading=True)
                baseline_cost_s = evaluator.estimate_timing_cost_s(Recipe(), with_loading=True)
                remeasure = deadline.get_remaining_s() > _COST_MARGIN * baseline_cost_s
                rounds.append((evaluator.time_recipe(Recipe(), True, remeasure), timing))
                self.before, self.after = _select_undisturbed_rounds(rounds)
                if deadline.get_remaining_s() < _COST_MARGIN * self._estimate_round_s(recipe):
                    break
                if len(self.after) >= _MIN_ROUNDS and (
                    self._is_precise() or deadline.get_elapsed_s() > end_s
                ):
                    break

    def _is_precise(self) -> bool:
        speedup = Speedup.from_timings(self.before, self.after)
        return speedup.high <= _MAX_INTERVAL_RATIO * speedup.low

    def _estimate_round_s(self, recipe: Recipe) -> float:
        """Return the cost of timing the full loop once with and once without `recipe`."""
        return sum(
            self._evaluator.estimate_timing_cost_s(each, with_loading=True) for each in (Recipe(), recipe)
        )


def _select_undisturbed_rounds(rounds: list[tuple[Timing, Timing]]) -> tuple[list[Timing], list[Timing]]:
    """Return the two sides of the undisturbed `rounds`, or of all of them if each one was disturbed."""
    for get_reference_s in (statistics.median_low, min):  # if most are disturbed, the median may be too
        before, after = (select_undisturbed(side, get_reference_s) for side in zip(*rounds, strict=True))
        pairs = [pair for pair in rounds if pair[0] in before and pair[1] in after]
        if 2 * len(pairs) >= len(rounds):
            break
    pairs = pairs or rounds
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
