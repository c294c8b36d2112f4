"""Compares timings with and without data loading, to find out how long a loop waits for its batches."""

from __future__ import annotations

from wincore_nb.diagnostics.rules.bottleneck_classifier import INPUT_BOUND_FRACTION
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.trial_evaluator import TrialEvaluator

_MIN_WAIT_FRACTION = 0.02
_MAX_CONFIRMATION_FRACTION = 0.03  # of the remaining budget


def classify_bottleneck(evaluator: TrialEvaluator) -> str:
    """Return the verdict on the unmodified loop."""
    if _measure_wait_fraction(evaluator, Recipe()) > INPUT_BOUND_FRACTION:
        _repeat_timing(evaluator, Recipe(), with_loading=True)
    is_input_bound = _measure_wait_fraction(evaluator, Recipe()) > INPUT_BOUND_FRACTION
    return "input-bound" if is_input_bound else "compute-bound"


def waits_for_data(evaluator: TrialEvaluator, recipe: Recipe) -> bool:
    """Return whether faster loading could speed up the loop under `recipe`."""
    if _measure_wait_fraction(evaluator, recipe) < _MIN_WAIT_FRACTION:
        _repeat_timing(evaluator, recipe, with_loading=False)
    return _measure_wait_fraction(evaluator, recipe) >= _MIN_WAIT_FRACTION


def _repeat_timing(evaluator: TrialEvaluator, recipe: Recipe, with_loading: bool) -> None:
    """Time `recipe` again if that is cheap, in case a disturbance made its timing too slow."""
    max_cost_s = _MAX_CONFIRMATION_FRACTION * evaluator.deadline.get_remaining_s()
    if evaluator.estimate_timing_cost_s(recipe, with_loading) <= max_cost_s:
        evaluator.time_recipe(recipe, with_loading)


def _measure_wait_fraction(evaluator: TrialEvaluator, recipe: Recipe) -> float:
    loop_timing, step_timing = (evaluator.measure_pooled_timing(recipe, each) for each in (True, False))
    return 1 - step_timing.median_s / loop_timing.median_s
