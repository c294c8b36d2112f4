"""Detects a validation metric that has worsened for good while the training loss fell."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.objective import describe_nonstationary_objective
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.validation.batch_norm_statistics import has_stale_statistics
from wincore_nb.diagnostics.rules.validation.curves import (
    ModelCurves,
    TrainingCurve,
    ValidationCurve,
    ValidationCurves,
)
from wincore_nb.diagnostics.rules.validation.model_rule import ModelCurvesRule
from wincore_nb.record import Record
from wincore_nb.record.metric_extremes import MetricPoint
from wincore_nb.record.metric_names import find_primary_metric, infer_mode, is_validation_loss
from wincore_nb.record.schema import CHECKPOINTS_FACT, Array
from wincore_nb.record.trials import Trial
from wincore_nb.results.formatting import format_duration, format_number, sanitize_text

OVERFITTING = IssueType("overfitting", "warning", label="overfitting")

_MIN_VALIDATIONS = 3
_MIN_LATER_VALIDATIONS = 2
_MIN_WORSENING_FRACTION = 0.05  # of the best value
_MIN_LOST_PROGRESS_FRACTION = 0.01  # of the improvement up to the best value, for a loss that is near zero
_MIN_NOISE_MULTIPLE = 2.0
_MIN_POINTS_FOR_NOISE = 6
_MIN_TRAINING_DECREASE_FRACTION = 0.02
_MIN_TASK_IMPROVEMENT_FRACTION = 0.005
_MIN_RETAINED_GAIN_FRACTION = 0.6
_MAX_NAME_LENGTH = 80


class OverfittingRule(ModelCurvesRule):
    """Reports `overfitting` for the validation loss, or for another validation metric if there is none."""

    issue_types = (OVERFITTING,)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        curves, training_steps = context.get_observer(ValidationCurves).get_current_curves(context.record)
        if (name := find_primary_metric(curves)) is None:
            return CheckResult(code, "skipped", "The run has no validation metric.")
        if reason := describe_nonstationary_objective(context.record):
            return CheckResult(code, "skipped", reason)
        if (count := len(curves[name].get_points()[0])) < _MIN_VALIDATIONS:
            return CheckResult(
                code, "skipped", f"It needs {_MIN_VALIDATIONS} validations, and the run has {count}."
            )
        if np.isnan(TrainingCurve(training_steps).initial_loss):
            return CheckResult(code, "skipped", "The run has no training loss.")
        return CheckResult(code, "passed", f"{_format_name(name)} did not worsen as the training loss fell.")

    def check_model(self, context: RuleContext, model: ModelCurves, trial: Trial | None) -> Issue | None:
        return _find_overfitting(context, model, trial)


def _find_overfitting(context: RuleContext, model: ModelCurves, trial: Trial | None) -> Issue | None:
    curves = model.validation
    if (name := find_primary_metric(curves)) is None:
        return None
    curve, mode = curves[name], infer_mode(name) or "min"
    if is_validation_loss(name) and has_stale_statistics(context.record, curve, model.steps):
        return None  # that is `train_eval_gap`
    steps, values = _get_oriented_points(name, curve)
    best, last = curve.extremes.get_best(mode), curve.extremes.last
    if best is None or not np.isfinite(last.value) or not _has_worsened(values):
        return None
    training = TrainingCurve(model.steps)
    window = max(np.median(np.diff(steps)), (last.step - best.step) / 4)
    loss_at_best = training.get_loss_before(best.step, min(window, max(steps[1] - steps[0], best.step / 4)))
    latest_loss = training.get_loss_before(last.step, window)
    if not latest_loss < loss_at_best - _MIN_TRAINING_DECREASE_FRACTION * abs(loss_at_best):
        return None

    elapsed_s = None if best.time is None or last.time is None else last.time - best.time
    data = {
        "metric": name,
        "best_value": best.value,
        "best_step": best.step,
        "best_epoch": best.epoch,
        "last_value": last.value,
        "seconds_since_best": elapsed_s,
        **({"trial": trial.name} if trial else {}),
    }
    message = (
        f"{_format_name(name)} was best at {_format_position(best)}, {format_number(best.value)}, "
        f"and is now {format_number(last.value)}, while the training loss fell from "
        f"{format_number(loss_at_best)} to {format_number(latest_loss)}."
    )
    if task_metric := _find_improving_metric(curves, best.step):
        message += (
            f" {_format_name(task_metric)} has improved since, so choose the checkpoint by that metric."
        )
        subject = f"In {_format_name(trial.name)}, " if trial else ""
        return OVERFITTING.create_issue(
            best.step, subject + message, data | {"improving": task_metric}, "info"
        )
    duration = f" ({format_duration(elapsed_s)})" if elapsed_s else ""
    subject = f"The model of {_format_name(trial.name)}" if trial else "The model"
    message = (
        f"{subject} is overfitting: {message} "
        f"Training has gone on for {last.step - best.step:,} steps{duration} since."
    )
    checkpoint = _choose_checkpoint(context, model, steps, values)
    advice = f"{_describe_checkpoint(checkpoint)} Stop earlier, or add regularization or data."
    if zero_term := _find_zero_loss_term(context.record):
        advice = (
            f"{_format_name(zero_term)} is 0 throughout, so check that the training set's labels are found."
        )
    return OVERFITTING.create_issue(best.step, message, data | {"checkpoint": checkpoint}, advice=advice)


def _find_zero_loss_term(record: Record) -> str | None:
    """Return a training loss term, such as "train/box_loss", that is always 0 unlike that of validation."""
    all_extremes = record.metric_extremes
    for name, extremes in all_extremes.items():
        counterpart = all_extremes.get(name.replace("train", "val")) if "train" in name else None
        is_zero = extremes.min and extremes.max and extremes.min.value == extremes.max.value == 0
        if is_zero and counterpart and counterpart.last.value and is_validation_loss(counterpart.last.name):
            return name
    return None


def _get_oriented_points(name: str, curve: ValidationCurve) -> tuple[Array, Array]:
    """Return the curve's steps and values, negated if necessary so that lower is better."""
    steps, values = curve.get_points()
    return steps, -values if infer_mode(name) == "max" else values


def _has_worsened(values: Array) -> bool:
    """Return whether the recent values are above the lowest sustained level, by more than their noise."""
    if len(values) < _MIN_VALIDATIONS:
        return False
    width = max(1, len(values) // 10)
    levels = np.median(sliding_window_view(values, width), axis=1)
    best_index = int(levels.argmin())
    later = values[best_index + width :]
    if len(later) < _MIN_LATER_VALIDATIONS:
        return False
    recent = later[-max(_MIN_LATER_VALIDATIONS, len(later) // 4) :]
    level = levels[best_index]
    noise = _estimate_noise(values)
    threshold = max(
        _MIN_WORSENING_FRACTION * abs(level),
        _MIN_LOST_PROGRESS_FRACTION * (values[0] - level),
        _MIN_NOISE_MULTIPLE * noise,
    )
    # The lower quartile ignores a spike, and the last value must not have recovered.
    return bool(min(np.quantile(recent, 0.25), values[-1] + noise) - level > threshold)


def _estimate_noise(values: Array) -> float:
    """Return the standard deviation around the trend, from second differences, or 0 for a short curve."""
    return 0.6 * float(np.median(np.abs(np.diff(values, 2)))) if len(values) >= _MIN_POINTS_FOR_NOISE else 0.0


def _find_improving_metric(curves: dict[str, ValidationCurve], best_step: int) -> str | None:
    """Return a task metric that still improves, if at least half do. Among many, one would by chance."""
    names = [
        name
        for name, curve in curves.items()
        if not is_validation_loss(name) and len(np.unique(curve.get_points()[1])) > 1
    ]
    improving = [
        name for name in names if _is_improving(*_get_oriented_points(name, curves[name]), best_step)
    ]
    return min(improving, key=len) if improving and 2 * len(improving) >= len(names) else None


def _is_improving(steps: Array, values: Array, best_step: int) -> bool:
    """Return whether the recent values beat all those up to `best_step`, and have not fallen back since."""
    earlier, later = values[steps <= best_step], values[steps > best_step]
    if not len(earlier) or not len(later):
        return False
    width = max(1, len(later) // 4)
    levels = np.median(sliding_window_view(later, width), axis=1)
    gain = earlier.min() - levels[-1]
    largest_gain = earlier.min() - levels.min()
    min_gain = max(_MIN_TASK_IMPROVEMENT_FRACTION * abs(earlier.min()), _estimate_noise(values))
    return bool(gain > min_gain and gain > _MIN_RETAINED_GAIN_FRACTION * largest_gain)


def _choose_checkpoint(
    context: RuleContext, model: ModelCurves, steps: Array, values: Array
) -> dict[str, Any] | None:
    """Return the saved checkpoint with the best validation, unless it is nearer to the last than the best."""
    assert model.steps is not None
    start_s = model.steps.get_first("time")
    last_s = model.steps.get_last("time")
    starts_s = [series.get_first("time") for series in context.record.tables["steps"].values()]
    end_s = min((each for each in starts_s if each > last_s), default=np.inf)
    # A file may be overwritten, even by a later trial.
    saves = {each.get("file", each["step"]): each for each in context.get_fact(CHECKPOINTS_FACT, [])}
    surviving = [each for each in saves.values() if start_s <= each["time"] < end_s]

    def estimate_value(checkpoint: dict[str, Any]) -> float:
        return float(np.interp(checkpoint["step"], steps, values, left=np.inf))

    checkpoint = min(surviving, key=estimate_value, default=None)
    return checkpoint if checkpoint and estimate_value(checkpoint) < (values.min() + values[-1]) / 2 else None


def _describe_checkpoint(checkpoint: dict[str, Any] | None) -> str:
    if checkpoint is None:
        return "Keep a checkpoint from that point, by saving one whenever validation improves."
    name = (
        _format_name(checkpoint["file"])
        if "file" in checkpoint
        else f"that restore({checkpoint['restore_step']}) loads"
    )
    return f"Keep the checkpoint {name}, saved after step {checkpoint['step']:,}."


def _format_position(point: MetricPoint) -> str:
    step = f"step {point.step:,}"
    return step if point.epoch is None else f"epoch {round(point.epoch, 2):g} ({step})"


def _format_name(name: str) -> str:
    return sanitize_text(name, _MAX_NAME_LENGTH)
