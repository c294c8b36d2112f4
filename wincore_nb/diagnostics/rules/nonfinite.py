"""Detects NaN or infinite losses and gradients."""

from __future__ import annotations

from dataclasses import dataclass
from math import isnan, nan

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.nan_origin import NAN_ORIGIN_CODES
from wincore_nb.diagnostics.rules.objective import get_nonstationary_loss_limit
from wincore_nb.diagnostics.rules.rule import (
    MAX_INCIDENT_GAP_STEPS,
    MAX_INCIDENTS,
    IssueType,
    Rule,
    RuleContext,
    RuleScope,
)
from wincore_nb.record import Rows
from wincore_nb.results.formatting import format_count, format_number, nan_to_none

# Each can follow the same code, found for another optimizer.
LOSS_NAN_OR_INF = IssueType(
    "loss_nan_or_inf",
    "critical",
    label="a NaN loss",
    caused_by=(*NAN_ORIGIN_CODES, "grad_nan_or_inf", "loss_nan_or_inf"),
    keeps_severity=True,
    lists_nearby_metrics=True,
    reporting_rank="nan_origin",
)
GRAD_NAN_OR_INF = IssueType(
    "grad_nan_or_inf",
    "critical",
    label="NaN gradients",
    caused_by=(*NAN_ORIGIN_CODES, "loss_nan_or_inf", "grad_nan_or_inf"),
    keeps_severity=True,
    lists_nearby_metrics=True,
    reporting_rank="nan_origin",
)

# In a log that does not record skipped steps, fewer overflows than this may be a GradScaler's normal ones.
_MIN_ABNORMAL_OVERFLOWS = 30
# Training has diverged if the last finite loss is this multiple of the first one.
_MIN_DIVERGENCE_FACTOR = 20.0
# A learning rate this high can overflow within the first steps, before any loss shows the growth.
_MIN_OVERFLOWING_LR = 10.0
_MAX_IMMEDIATE_OVERFLOW_STEP = 3


@dataclass
class _NonFiniteIncident:
    """A period with non-finite values. `value`, `lr` and `is_skip_unknown` describe its first step."""

    first_step: int
    last_step: int
    value: float
    last_finite_value: float | None
    last_finite_step: float | None
    lr: float | None
    is_skip_unknown: bool  # the log does not say whether a GradScaler skipped the step
    initial_loss: float  # the run's first finite loss, or NaN
    preceding_loss: float  # the last finite loss up to the first step, or NaN
    affected_count: int = 0
    skipped_count: int = 0

    def describe_value(self) -> str:
        return "NaN" if isnan(self.value) else "infinite"

    def describe_extent(self) -> str:
        """Return the end of a sentence, which says how many steps were affected and skipped."""
        is_plural = self.affected_count > 1
        text = "."
        if is_plural:
            text = f" ({format_count(self.affected_count, 'step')} affected, up to step {self.last_step:,})."
        if self.skipped_count >= self.affected_count:
            text += " These steps were skipped." if is_plural else " The step was skipped."
        elif self.skipped_count:
            text += f" Skipped steps: {self.skipped_count:,}."
        return text

    def describe_divergence(self, context: RuleContext) -> tuple[str, str] | None:
        """Return the evidence and the advice if the values overflowed because training diverged."""
        initial_magnitude, lr = abs(self.initial_loss), self.lr or 0.0
        min_loss = _MIN_DIVERGENCE_FACTOR * initial_magnitude
        if context.is_nonstationary:
            min_loss = get_nonstationary_loss_limit(self.initial_loss)
        if self.preceding_loss > min_loss > 0:
            evidence = (
                f"Training had diverged: the loss grew from {format_number(self.initial_loss)} to "
                f"{format_number(self.preceding_loss)}."
            )
        elif lr >= _MIN_OVERFLOWING_LR and 0 < self.first_step <= _MAX_IMMEDIATE_OVERFLOW_STEP:
            evidence = "Training diverged in its first updates."
        else:
            return None
        advice = "The learning rate is probably too high: divide it by 10"
        advice += f" from {format_number(lr)}" if lr else ""
        return evidence, f"{advice}, and check that the inputs and targets are normalized."

    def build_data(self) -> dict[str, object]:
        return {
            "value": str(self.value),
            "last_step": self.last_step,
            "count": self.affected_count,
            "skipped": self.skipped_count,
        }


class _NonFiniteDetector:
    """Groups the non-finite values of one column into incidents."""

    def __init__(self, column: str) -> None:
        self.incidents: list[_NonFiniteIncident] = []
        self._column = column
        self._last_finite = nan, nan  # (value, step) in earlier rows
        self._initial_loss = self._last_loss = nan  # finite ones, in earlier rows

    def add_rows(self, rows: Rows, is_nonfinite: np.ndarray) -> None:
        values, losses = rows[self._column], rows["loss"]
        is_finite, is_loss_finite = np.isfinite(values), np.isfinite(losses)
        if isnan(self._initial_loss) and is_loss_finite.any():
            self._initial_loss = float(losses[is_loss_finite.argmax()])
        if is_nonfinite.any():
            self._update_incidents(rows, np.flatnonzero(is_nonfinite))
        if (index := _find_last_true(is_loss_finite)) is not None:
            self._last_loss = float(losses[index])
        if (index := _find_last_true(is_finite)) is not None:
            self._last_finite = values[index], rows["step"][index]

    def _update_incidents(self, rows: Rows, nonfinite_indices: np.ndarray) -> None:
        values, losses, steps, skipped = rows[self._column], rows["loss"], rows["step"], rows["skipped"]
        finite_indices = np.flatnonzero(np.isfinite(values))
        loss_indices = np.flatnonzero(np.isfinite(losses))
        # A run can stay NaN for a million steps, so nearby rows are processed as one array.
        has_gap = np.abs(np.diff(steps[nonfinite_indices])) > MAX_INCIDENT_GAP_STEPS
        for indices in np.split(nonfinite_indices, 1 + np.flatnonzero(has_gap)):
            first_index, incident = indices[0], self.incidents[-1] if self.incidents else None
            step = int(steps[first_index])
            if incident and step == incident.last_step:  # already counted by preview_row
                indices = indices[1:]
            if not incident or (
                abs(step - incident.last_step) > MAX_INCIDENT_GAP_STEPS
                and len(self.incidents) < MAX_INCIDENTS
            ):
                finite_value, finite_step = self._last_finite
                if finite_count := np.searchsorted(finite_indices, first_index):
                    finite_index = finite_indices[finite_count - 1]
                    finite_value, finite_step = values[finite_index], steps[finite_index]
                loss_count = np.searchsorted(loss_indices, first_index, "right")
                incident = _NonFiniteIncident(
                    first_step=step,
                    last_step=step,
                    value=float(values[first_index]),
                    last_finite_value=nan_to_none(finite_value),
                    last_finite_step=nan_to_none(finite_step),
                    lr=nan_to_none(rows["lr"][first_index]),
                    is_skip_unknown=isnan(skipped[first_index]),
                    initial_loss=self._initial_loss,
                    preceding_loss=float(losses[loss_indices[loss_count - 1]])
                    if loss_count
                    else self._last_loss,
                )
                self.incidents.append(incident)
            if len(indices):
                incident.affected_count += len(indices)
                incident.skipped_count += int((skipped[indices] > 0).sum())
                incident.last_step = int(steps[indices[-1]])


def _find_last_true(mask: np.ndarray) -> int | None:
    index = mask.tobytes().rfind(1)  # NumPy would copy the mask in reverse, or list every index
    return None if index < 0 else index


class NonFiniteRule(Rule):
    """Reports `loss_nan_or_inf`, and `grad_nan_or_inf` where the loss was finite."""

    scope = RuleScope.OPTIMIZER
    issue_types = (LOSS_NAN_OR_INF, GRAD_NAN_OR_INF)

    def __init__(self) -> None:
        self._loss_detector = _NonFiniteDetector("loss")
        self._gradient_detector = _NonFiniteDetector("grad_norm")

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        self._add_rows(rows)

    def preview_row(self, row: Rows) -> None:
        self._add_rows(row)

    def _add_rows(self, rows: Rows) -> None:
        self._loss_detector.add_rows(rows, rows["loss_nonfinite"] > 0)
        is_scaler_skip = ~np.isnan(rows["loss_scale"]) & (rows["skipped"] > 0)
        self._gradient_detector.add_rows(rows, (rows["grad_nonfinite"] > 0) & ~is_scaler_skip)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        noun, column = ("losses", "loss") if code == LOSS_NAN_OR_INF.code else ("gradient norms", "grad_norm")
        return assess_measurement(
            code, context.record, RequiredMeasurement(noun, (column,)), "Every applied step was finite"
        )

    def evaluate(self, context: RuleContext) -> list[Issue]:
        loss_incidents, gradient_incidents = self._loss_detector.incidents, self._gradient_detector.incidents
        issues = [_build_loss_issue(incident, gradient_incidents, context) for incident in loss_incidents]
        for incident in gradient_incidents:
            if not any(
                loss.first_step <= incident.first_step <= loss.last_step + MAX_INCIDENT_GAP_STEPS
                for loss in loss_incidents
            ):
                issues.append(_build_gradient_issue(incident, context))
        return issues


def _build_loss_issue(
    incident: _NonFiniteIncident, gradient_incidents: list[_NonFiniteIncident], context: RuleContext
) -> Issue:
    # Gradients are sampled, so they may have become NaN at any step after their last finite sample.
    last_finite_steps = (
        gradient.last_finite_step
        for gradient in gradient_incidents
        if gradient.first_step >= incident.first_step and gradient.last_finite_step is not None
    )
    unsampled_step = next(
        (int(step) + 1 for step in last_finite_steps if step + 1 < incident.first_step), None
    )
    message = f"The loss became {incident.describe_value()} at step {incident.first_step:,}"
    if incident.last_finite_value is not None:
        message += f", from {format_number(incident.last_finite_value)}"
    message += incident.describe_extent()
    data = incident.build_data() | {
        "before": incident.last_finite_value,
        "lr": incident.lr,
        "gradients_unseen_from": unsampled_step,
    }
    if divergence := incident.describe_divergence(context):
        return _build_divergence_issue(LOSS_NAN_OR_INF, incident.first_step, message, data, divergence)
    if unsampled_step is not None:
        message += f" Gradients were not sampled from step {unsampled_step:,}, and may have failed first."
    if context.record.start.get("guard"):
        advice = "Check the inputs, the targets and each term of the loss."
    else:
        advice = _recommend_guard(incident)
    return LOSS_NAN_OR_INF.create_issue(incident.first_step, message, data, advice=advice)


def _recommend_guard(incident: _NonFiniteIncident) -> str:
    advice = "with %%watch --guard to find the sample, operator and line that cause it."
    if incident.skipped_count >= incident.affected_count:
        return f"Rerun {advice}"
    return f"Rebuild the model and the optimizer first, since they may now contain NaN. Then rerun {advice}"


def _build_divergence_issue(
    issue_type: IssueType, step: int, message: str, data: dict[str, object], divergence: tuple[str, str]
) -> Issue:
    evidence, advice = divergence
    return issue_type.create_issue(step, f"{message} {evidence}", {**data, "diverged": True}, advice=advice)


def _build_gradient_issue(incident: _NonFiniteIncident, context: RuleContext) -> Issue:
    earliest_step = sampled_step = incident.first_step
    if incident.last_finite_step is not None:
        earliest_step = min(sampled_step, int(incident.last_finite_step) + 1)
    if earliest_step == sampled_step:
        onset = f"at step {sampled_step:,}"
    else:
        onset = f"between steps {earliest_step:,} and {sampled_step:,}"
    message = (
        f"The gradients became {incident.describe_value()} {onset}, while the loss was finite"
        f"{incident.describe_extent()}"
    )
    data = {**incident.build_data(), "seen_at": sampled_step}
    if divergence := incident.describe_divergence(context):
        return _build_divergence_issue(GRAD_NAN_OR_INF, earliest_step, message, data, divergence)
    is_occasional = (
        incident.affected_count < _MIN_ABNORMAL_OVERFLOWS
        or 2 * incident.affected_count < incident.last_step - sampled_step
    )
    if incident.is_skip_unknown and is_occasional:
        message += " This is normal with float16 loss scaling."
        return GRAD_NAN_OR_INF.create_issue(earliest_step, message, data, "info")
    advice = "Check for sqrt, norm or pow at zero, and torch.where over a NaN."
    if not context.record.start.get("guard"):
        advice += f" {_recommend_guard(incident)}"
    return GRAD_NAN_OR_INF.create_issue(earliest_step, message, data, advice=advice)
