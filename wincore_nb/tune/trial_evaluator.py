"""Compares two recipes in interleaved timing rounds, and decides the outcome of a trial."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from wincore_nb.benchmarking.selection import MIN_SPEEDUP, MIN_SPEEDUP_LOWER_BOUND, is_significant_speedup
from wincore_nb.benchmarking.timer import Speedup, Timing
from wincore_nb.compile import CompileFallbackWarning
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.tune.deadline import DeadlineExceeded
from wincore_nb.tune.drift_checker import DriftChecker
from wincore_nb.tune.graphs import GraphFallbackWarning
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_runner import IneffectiveChangeError, RecipeRunner
from wincore_nb.tune.report import TuneTrial
from wincore_nb.tune.timing_rounds import (
    MIN_PAIRED_ROUNDS,
    compute_speedup,
    is_conclusive,
    is_steady,
    pool_timings,
)

# The fractions of the remaining budget that another round may take: to resolve a small difference, and to
# replace a disturbed timing.
_MAX_EXTRA_ROUND_FRACTION, _MAX_REPEAT_FRACTION = 0.06, 0.3
_MAX_NOISY_TRIAL_FRACTION = 0.2  # for all the rounds of a trial that is still undecided after four


class TrialEvaluator:
    """Checks and times recipes with a `RecipeRunner`, and caches the measurements."""

    def __init__(self, runner: RecipeRunner) -> None:
        self.runner, self.deadline = runner, runner.deadline
        self.drift_checker = DriftChecker(runner)
        self._timings: dict[tuple[str, bool], list[Timing]] = {}
        self._timing_costs_s: dict[tuple[str, bool], float] = {}
        self._peak_bytes: dict[str, int | None] = {}

    def time_recipe(self, recipe: Recipe, with_loading: bool, remeasure: bool = True) -> Timing:
        """Return the time per step of `recipe`. If `remeasure` is false, a cached timing is acceptable."""
        if (key := self._build_key(recipe, with_loading)) not in self._timings or remeasure:
            started_s = self.deadline.get_elapsed_s()
            timing = self.runner.time_recipe(recipe, key[1])
            self._timings.setdefault(key, []).append(timing)
            self._timing_costs_s[key] = self.deadline.get_elapsed_s() - started_s
        return self._timings[key][-1]

    def get_pooled_timing(self, recipe: Recipe, with_loading: bool) -> Timing | None:
        """Return the combination of the undisturbed timings of `recipe`, or None if it has no timing."""
        timings = self._timings.get(self._build_key(recipe, with_loading))
        return pool_timings(timings) if timings else None

    def measure_pooled_timing(self, recipe: Recipe, with_loading: bool) -> Timing:
        """Return the result of `get_pooled_timing`, after timing `recipe` if it has no timing."""
        return self.get_pooled_timing(recipe, with_loading) or self.time_recipe(recipe, with_loading)

    def _build_key(self, recipe: Recipe, with_loading: bool) -> tuple[str, bool]:
        return recipe.build_template(), with_loading and self.runner.loop.loader is not None

    def measure_peak_bytes(self, recipe: Recipe) -> int | None:
        if (key := recipe.build_template()) not in self._peak_bytes:
            self._peak_bytes[key] = self.runner.measure_peak_bytes(recipe)
        return self._peak_bytes[key]

    def estimate_timing_cost_s(self, recipe: Recipe, with_loading: bool) -> float:
        """Return how long timing `recipe` took, or else the last recipe with the same `with_loading`."""
        key = self._build_key(recipe, with_loading)
        similar_costs_s = [cost_s for other, cost_s in self._timing_costs_s.items() if other[1] == key[1]]
        return self._timing_costs_s.get(key, similar_costs_s[-1] if similar_costs_s else 0.0)

    def evaluate_trial(self, trial: TuneTrial, baseline: Recipe, candidate: Recipe) -> TuneTrial:
        """Return `trial` with the measurements and outcome of `candidate` against `baseline`."""
        trial = replace(trial, code=self.runner.formatter.render_code(candidate))
        try:
            if "cudnn" in candidate and "cudnn" not in baseline:
                self.runner.select_cudnn_algorithms(candidate)
            if "batch" not in candidate:
                drift, rounding_drift, drift_error = self.drift_checker.measure_drift(candidate)
                trial = replace(trial, drift=drift, rounding_drift=rounding_drift)
                if drift_error:
                    return replace(trial, outcome="wrong", reason=drift_error)
            trial = replace(trial, peak_bytes=self.measure_peak_bytes(candidate))
            speedup, step_s = self._time_interleaved(baseline, candidate, trial.with_loading)
        except (Exception, DeadlineExceeded) as error:  # a change may break the user's step in any way
            return self.record_failure(trial, error)
        trial = replace(trial, speedup=speedup, step_s=step_s)
        if is_significant_speedup(speedup):
            return replace(trial, outcome="kept")
        is_slower = speedup.ratio < 1 / MIN_SPEEDUP and speedup.high < 1 / MIN_SPEEDUP_LOWER_BOUND
        return replace(trial, outcome="slower" if is_slower else "within noise")

    def _time_interleaved(
        self, baseline: Recipe, candidate: Recipe, with_loading: bool
    ) -> tuple[Speedup, float]:
        """Return the speed-up and the step time of `candidate`.

        `baseline` is timed both before and after it, to cancel drift in the machine's speed.
        """
        time_recipe = partial(self.time_recipe, with_loading=with_loading)
        started_s = self.deadline.get_elapsed_s()
        if with_loading and self.runner.starts_workers(candidate):
            time_recipe(candidate)  # after a fork, the first write to each page is slow in every process
        before, after = [time_recipe(baseline, remeasure=False)], [time_recipe(candidate)]
        before.append(time_recipe(baseline))
        while not is_conclusive(before, after):
            is_disturbed = not (is_steady(before) and is_steady(after))
            times_baseline = len(after) > 1 or is_disturbed
            round_s = self.estimate_timing_cost_s(candidate, with_loading)
            round_s += self.estimate_timing_cost_s(baseline, with_loading) if times_baseline else 0.0
            if round_s > self._compute_round_limit_s(before, after, started_s):
                break
            # Longer blocks average out the noise that left two steady rounds inconclusive.
            with self.runner.extend_timings() if len(after) > 1 and not is_disturbed else nullcontext():
                before += [time_recipe(baseline)] if times_baseline else []
                after.append(time_recipe(candidate))
        return compute_speedup(before, after), pool_timings(after).median_s

    def _compute_round_limit_s(self, before: list[Timing], after: list[Timing], started_s: float) -> float:
        """Return the time that another round may take, in a comparison that began at `started_s`."""
        remaining_s = self.deadline.get_remaining_s()
        if len(after) >= MIN_PAIRED_ROUNDS:
            return _MAX_NOISY_TRIAL_FRACTION * remaining_s - (self.deadline.get_elapsed_s() - started_s)
        if not (is_steady(before) and is_steady(after)):
            return _MAX_REPEAT_FRACTION * remaining_s
        needs_confirmation = len(after) == 1 and compute_speedup(before, after).ratio >= MIN_SPEEDUP
        return remaining_s if needs_confirmation else _MAX_EXTRA_ROUND_FRACTION * remaining_s

    def record_failure(self, trial: TuneTrial, error: BaseException) -> TuneTrial:
        """Return `trial` with the outcome and reason that correspond to `error`."""
        if isinstance(error, DeadlineExceeded):
            return replace(trial, outcome="no time", reason="the budget ran out before it was measured")
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError):
            reason = "it ran out of memory"
        elif isinstance(error, CompileFallbackWarning | GraphFallbackWarning):
            reason = reason.partition(": ")[2]
        elif not isinstance(error, IneffectiveChangeError):
            reason = f"{type(error).__name__}: {reason}"
        return replace(trial, outcome="failed", reason=sanitize_text(reason.rstrip("."), 300))
