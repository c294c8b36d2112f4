"""Detects a model that fits its training data, yet has never done better on validation than untrained."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.objective import describe_nonstationary_objective
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.source_location import format_location
from wincore_nb.diagnostics.rules.validation.batch_norm_statistics import (
    BATCH_NORM_MOMENTUM_FACT,
    has_stale_statistics,
)
from wincore_nb.diagnostics.rules.validation.curves import ModelCurves, TrainingCurve, ValidationCurves
from wincore_nb.diagnostics.rules.validation.model_rule import ModelCurvesRule
from wincore_nb.record.metric_names import find_validation_loss
from wincore_nb.record.schema import Array
from wincore_nb.record.trials import Trial
from wincore_nb.results.formatting import format_number, sanitize_text

TRAIN_EVAL_GAP = IssueType(
    "train_eval_gap",
    "warning",
    label="a validation loss far above the training loss",
    suppressed_by=("overfitting",),
)

_MIN_VALIDATIONS = 2
_MIN_LOSS_RATIO = 2.0  # of the validation loss to the training loss, at every validation
_MIN_FRACTION_OF_INITIAL_LOSS = 0.75
# A validation loss that falls in proportion is on another scale, such as a sum over batches.
_MAX_PROPORTIONAL_SPREAD = 1.5


class TrainEvalGapRule(ModelCurvesRule):
    """Reports `train_eval_gap`."""

    issue_types = (TRAIN_EVAL_GAP,)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        curves, training_steps = context.get_observer(ValidationCurves).get_current_curves(context.record)
        name = find_validation_loss(curves)
        if (count := len(curves[name].get_points()[0]) if name else 0) < _MIN_VALIDATIONS:
            reason = f"It needs {_MIN_VALIDATIONS} validation losses, and the run has {count}."
            return CheckResult(code, "skipped", reason)
        if objective := describe_nonstationary_objective(context.record):
            return CheckResult(code, "skipped", objective)
        if not TrainingCurve(training_steps).initial_loss > 0:
            return CheckResult(code, "skipped", "It needs a positive training loss.")
        return CheckResult(
            code, "passed", "The validation loss was not far above the training loss throughout."
        )

    def check_model(self, context: RuleContext, model: ModelCurves, trial: Trial | None) -> Issue | None:
        if (name := find_validation_loss(model.validation)) is None:
            return None
        curve = model.validation[name]
        steps, values = curve.get_points()
        if has_stale_statistics(context.record, curve, model.steps):
            description = _describe_momentum(float(values[-1]), context)
        elif training_loss := _find_lower_training_loss(steps, values, TrainingCurve(model.steps)):
            description = _describe_gap(float(values[-1]), training_loss)
        else:
            return None
        subject = f"In {sanitize_text(trial.name, 80)}, " if trial else ""
        message = f"{subject}{sanitize_text(name, 80)} {description.predicate}"
        data = {"metric": name, "validation_loss": float(values[-1]), **description.data}
        data |= {"trial": trial.name} if trial else {}
        return TRAIN_EVAL_GAP.create_issue(int(steps[0]), message, data, advice=description.advice)


class _GapDescription(NamedTuple):
    predicate: str
    advice: str
    data: dict[str, Any]


def _find_lower_training_loss(steps: Array, values: Array, training: TrainingCurve) -> float | None:
    """Return the latest training loss if it has fallen, and was far below each validation loss."""
    if (
        len(steps) < _MIN_VALIDATIONS
        or not values.min() > _MIN_FRACTION_OF_INITIAL_LOSS * training.initial_loss > 0
    ):
        return None
    window = float(np.median(np.diff(steps))) / 2
    losses = np.array([training.get_loss_before(step, window) for step in steps])
    if not (losses > 0).all():
        return None
    ratios = values / losses
    has_learned = losses[-1] * _MIN_LOSS_RATIO < training.initial_loss
    is_proportional = ratios.max() < _MAX_PROPORTIONAL_SPREAD * ratios.min() and values[-1] < values[0]
    return (
        float(losses[-1]) if ratios.min() >= _MIN_LOSS_RATIO and has_learned and not is_proportional else None
    )


def _describe_gap(validation_loss: float, training_loss: float) -> _GapDescription:
    return _GapDescription(
        "has been far above the training loss since the first validation: "
        f"it is {format_number(validation_loss)}, against {format_number(training_loss)}.",
        "Check that validation uses the same preprocessing, labels and loss, and that batch norm has "
        "up-to-date statistics (a larger momentum or batch).",
        {"training_loss": training_loss},
    )


def _describe_momentum(validation_loss: float, context: RuleContext) -> _GapDescription:
    momentum = context.get_fact(BATCH_NORM_MOMENTUM_FACT)
    fix = "momentum=0.1"
    data = {"momentum": momentum, "fix": fix}
    if source := context.get_fact("batch_norm_momentum_source"):
        data["source"] = source
    return _GapDescription(
        f"is {format_number(validation_loss)}, far above the training loss. With momentum={momentum:g}"
        f"{format_location(data)}, batch norm's running statistics, which eval mode uses, have barely moved "
        "from their initial values.",
        f"In torch, momentum is the weight of the new batch. Use the default, {fix}.",
        data,
    )
