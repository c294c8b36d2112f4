"""Runs the search for speed on an inspected loop, and assembles its report."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace

import torch

from wincore_nb.benchmarking.selection import is_significant_speedup
from wincore_nb.benchmarking.timer import Speedup, Timing
from wincore_nb.diagnostics import Run, last_run
from wincore_nb.tune.data_wait import classify_bottleneck
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.errors import TuneError
from wincore_nb.tune.live_recipe import LiveRecipe, get_loader_signature
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_formatter import CodeSection, RecipeFormatter
from wincore_nb.tune.recipe_runner import RecipeRunner
from wincore_nb.tune.report import TuneReport
from wincore_nb.tune.training_loop import TrainingLoop
from wincore_nb.tune.trial_evaluator import TrialEvaluator
from wincore_nb.tune.tuner import RecipeTuner

_MAX_LOOP_TO_STEP_RATIO = 2  # above this, data loading takes most of the time
_MIN_OVERALL_SPEEDUP = 1.05


def search_for_speed(
    loop: TrainingLoop,
    formatter: RecipeFormatter,
    deadline: SearchDeadline,
    kinds: Collection[str],
    run: Run | None,
    report_status: Callable[[str], object],
) -> TuneReport:
    """Try the `kinds` of change, in the order that the bottleneck verdict of `run` or a timing suggests."""
    evaluator = TrialEvaluator(runner := RecipeRunner(loop, deadline, formatter))
    update = evaluator.drift_checker.get_baseline_update(not loop.inspection.is_compiled)["update"]
    if not loop.inspection.optimizers and not (update is not None and update.any()):
        raise TuneError("step does not train the model. It must call backward() and optimizer.step().")
    tuner = RecipeTuner(evaluator, kinds, report_status)
    with closing(runner), closing(tuner.compiler):
        peak_bytes = evaluator.measure_peak_bytes(tuner.baseline)
        tuner.start_background_compiler()
        # Time the step first: CPU contention can be detected only while no loader worker is running.
        evaluator.time_recipe(tuner.baseline, with_loading=False)
        verdict = classify_bottleneck(evaluator)
        verdict_source = "a first timing"
        if run is None and verdict != "input-bound":  # the last run may have had another loader
            run = last_run()
        if run and (run_verdict := run.bottleneck_report().verdict) != "unknown":
            verdict, verdict_source = run_verdict, f'the run "{run.name}"'
        tuner.search_recipes(verdict)
    loop_timing, step_timing = (evaluator.measure_pooled_timing(Recipe(), each) for each in (True, False))
    before, after = tuner.final_timer.before, tuner.final_timer.after
    trials = list(map(tuner.loop_gains.restate_trial, tuner.trials.values()))
    code, notes = formatter.render_code(tuner.best), []
    speedup = Speedup.from_timings(before, after) if after else None
    if speedup and not is_significant_speedup(speedup, _MIN_OVERALL_SPEEDUP):
        code, reason = "", f"the full loop ran {speedup.ratio:.2f}× as fast"
        trials = [
            replace(t, outcome="within noise", reason=reason) if t.outcome == "kept" else t for t in trials
        ]
    loop_to_step_ratio = _compute_geometric_mean_s(after or [loop_timing]) / step_timing.median_s
    if loop.loader is not None and loop_to_step_ratio > _MAX_LOOP_TO_STEP_RATIO:
        notes.append(
            "Data loading still takes most of the loop's time, so a faster step or a larger batch gains less "
            "than the table shows. Cache per-sample preprocessing, for example with wc.cache.DiskCache."
        )
    return TuneReport(
        " + ".join(map(_get_device_name, loop.devices)),
        code,
        speedup,
        _compute_geometric_mean_s(before or [loop_timing]),
        _compute_geometric_mean_s(after) if after else None,
        peak_bytes,
        trials,
        verdict,
        verdict_source,
        deadline.get_elapsed_s(),
        deadline.budget_s,
        notes,
        runner.contention_monitor.warning,
        _build_sections(formatter, tuner.best, loop) if code else (),
    )


def _build_sections(formatter: RecipeFormatter, recipe: Recipe, loop: TrainingLoop) -> list[CodeSection]:
    """Return the parts of the code, with a live recipe if some of them cannot be inserted as they are."""
    sections, optimizer_count = formatter.build_sections(recipe), len(loop.inspection.optimizers)
    if all(section.point for section in sections) or not optimizer_count:
        return sections
    live_recipe = LiveRecipe(recipe, optimizer_count, get_loader_signature(loop.loader))
    return [replace(section, live_recipe=live_recipe) for section in sections]


def _get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def _compute_geometric_mean_s(timings: list[Timing]) -> float:
    return float(math.prod(timing.median_s for timing in timings) ** (1 / len(timings)))
