"""Restates the speed-up of each kept change for the full loop, so that they multiply to the headline.

A change to the step is judged on batches in memory, where a timing is less noisy. The loop gains less than
that while it waits for data.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from wincore_nb.benchmarking.timer import Speedup, Timing
from wincore_nb.tune.deadline import DeadlineExceeded
from wincore_nb.tune.final_timer import FinalTimer
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.report import TuneTrial
from wincore_nb.tune.timing_rounds import pool_timings
from wincore_nb.tune.trial_evaluator import TrialEvaluator

_MAX_TIMING_FRACTION = 0.15  # of the remaining budget
_TOLERANCE_RATIO, _MAX_EXCESS_RATIO = 1.1, 1.2


class LoopGainTracker:
    """Times the full loop between the kept changes. `final_timer` times it before and after all of them."""

    def __init__(self, evaluator: TrialEvaluator, final_timer: FinalTimer) -> None:
        self._evaluator, self._final_timer = evaluator, final_timer
        self._recipes_by_label: dict[str, tuple[Recipe, Recipe]] = {}  # without and with the change

    def record_change(self, trial: TuneTrial, baseline: Recipe, candidate: Recipe) -> None:
        """Time the full loop under both recipes of the kept `trial`, as far as the budget allows."""
        self._recipes_by_label[trial.label] = baseline, candidate
        with suppress(Exception, DeadlineExceeded):  # the final timing reports a failure of the full loop
            for remeasure in (False, True):
                self._time_loops(baseline, candidate, remeasure=remeasure)
                if self._compute_loop_gain(trial):
                    break

    def restate_trial(self, trial: TuneTrial) -> TuneTrial:
        """Return `trial` with the speed-up and step time of the full loop, if those were measured."""
        if trial.speedup is None or not (gain := self._compute_loop_gain(trial)):
            return trial
        speedup, step_s = gain
        has_loader = self._evaluator.runner.loop.loader is not None
        context = "without data loading" if has_loader and not trial.with_loading else "in its trial"
        is_notable = trial.speedup.ratio > _TOLERANCE_RATIO * speedup.ratio or speedup.low < 1
        reason = trial.reason or (f"{trial.speedup.ratio:.2f}× {context}" if is_notable else "")
        return replace(trial, speedup=speedup, step_s=step_s, with_loading=True, reason=reason)

    def _time_loops(self, *recipes: Recipe, remeasure: bool) -> None:
        evaluator = self._evaluator
        for recipe in recipes:
            cost_s = evaluator.estimate_timing_cost_s(recipe, with_loading=True)
            if cost_s <= _MAX_TIMING_FRACTION * evaluator.deadline.get_remaining_s():
                evaluator.time_recipe(recipe, True, remeasure)

    def _get_loop_timing(self, recipe: Recipe) -> Timing | None:
        final = self._final_timer
        if final.after and recipe in (Recipe(), final.recipe):
            return pool_timings(final.after if recipe == final.recipe else final.before)
        return self._evaluator.get_pooled_timing(recipe, with_loading=True)

    def _compute_loop_gain(self, trial: TuneTrial) -> tuple[Speedup, float] | None:
        """Return the loop's speed-up and step time, or None if a timing is missing or was disturbed."""
        recipes, final = self._recipes_by_label.get(trial.label), self._final_timer
        if not recipes or trial.outcome not in ("kept", "replaced"):
            return None
        before, after = map(self._get_loop_timing, recipes)
        if not (before and after and trial.speedup):
            return None
        if final.after and recipes == (Recipe(), final.recipe):
            return Speedup.from_timings(final.before, final.after), after.median_s
        speedup = Speedup.from_timings([before], [after])
        # A kept change cannot slow the loop down, or gain much more there than in its trial.
        # The final timing of the baseline is more reliable than the trial's, so it needs no upper bound.
        is_final_baseline = final.after and recipes[0] == Recipe()
        max_ratio = math.inf if is_final_baseline else _MAX_EXCESS_RATIO * trial.speedup.high
        is_plausible = 1 / _TOLERANCE_RATIO <= speedup.ratio <= max_ratio
        return (speedup, after.median_s) if is_plausible else None
