"""Reports a loss that rises above its baseline: a spike if it recovers, and divergence if it does not."""

from __future__ import annotations

from math import inf
from typing import Any

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue, Severity
from wincore_nb.diagnostics.rules.blocks import BLOCK_SIZE, BlockSplitter
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.loss_incidents import (
    SIGNIFICANT_SCALE_FRACTION,
    LossIncident,
    LossIncidentDetector,
)
from wincore_nb.diagnostics.rules.objective import (
    describe_nonstationary_objective,
    get_nonstationary_loss_limit,
)
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.record import Rows
from wincore_nb.results.formatting import format_number, nan_to_none

LOSS_SPIKE = IssueType(
    "loss_spike", "warning", label="a loss spike", cause_start="any", lists_nearby_metrics=True
)
LOSS_DIVERGING = IssueType(
    "loss_diverging",
    "warning",
    label="a rising loss",
    caused_by=("grad_norm_explosion",),
    lists_nearby_metrics=True,
)

_ISOLATED_SPIKE_NOISE_FACTOR = 10.0  # for a spike of one or two values to be a warning
_MAX_OUTLIER_BATCH_FACTOR = 20.0  # of the maximum loss so far, for a heavy-tailed loss
_MAX_TRANSIENT_START_STEP, _MAX_TRANSIENT_END_STEP = 30, 60
_MIN_DIVERGING_ROWS = 15
_MIN_SLOW_RECOVERY_ROWS = 100  # for a loss that is halfway back to count as diverging
_CONVERGED_LOSS_FRACTION = 0.05  # of the initial loss


class LossSpikeRule(Rule):
    """Reports `loss_spike` and `loss_diverging`, and tells other rules how far the loss has decreased."""

    scope = RuleScope.OPTIMIZER
    issue_types = (LOSS_SPIKE, LOSS_DIVERGING)

    def __init__(self) -> None:
        self._splitter = BlockSplitter("loss")
        self._detector = LossIncidentDetector()

    @property
    def has_loss_decreased(self) -> bool:
        """Whether the baseline is significantly below the initial loss."""
        initial_loss = self._detector.initial_loss
        return self._detector.baseline < initial_loss - SIGNIFICANT_SCALE_FRACTION * abs(initial_loss)

    @property
    def is_loss_near_zero(self) -> bool:
        """Whether the baseline is a small fraction of a positive initial loss."""
        initial_loss = self._detector.initial_loss
        return initial_loss > 0 and self._detector.baseline < _CONVERGED_LOSS_FRACTION * initial_loss

    def has_incident_between(self, first_step: int, last_step: int) -> bool:
        """Return whether the loss was elevated at any step of this inclusive range."""
        incidents = self._splitter.apply_partial_block(self._detector).incidents
        return any(each.first_step <= last_step and first_step <= each.last_step for each in incidents)

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        self._splitter.apply_rows(rows, self._detector)
        context.alert_thresholds["loss"] = self._detector.threshold

    def preview_row(self, row: Rows) -> None:
        self._splitter.preview_row(row)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        if reason := describe_nonstationary_objective(context.record):
            return CheckResult(code, "skipped", reason)
        conclusion = "The loss had no spike" if code == LOSS_SPIKE.code else "The loss had no lasting rise"
        measurement = RequiredMeasurement("losses", ("loss",), 2 * BLOCK_SIZE)
        return assess_measurement(code, context.record, measurement, conclusion)

    def evaluate(self, context: RuleContext) -> list[Issue]:
        detector = self._splitter.apply_partial_block(self._detector)
        min_loss = get_nonstationary_loss_limit(detector.initial_loss) if context.is_nonstationary else -inf
        return [
            _build_issue(incident, detector.initial_loss)
            for incident in detector.incidents
            if incident.max_median > min_loss
        ]


def _build_issue(incident: LossIncident, initial_loss: float) -> Issue:
    baseline, row_count = incident.baseline, incident.elevated_row_count
    data = {
        "last_step": incident.last_step,
        "level": baseline,
        "peak": incident.peak,
        "peak_step": incident.peak_step,
        "recovered": not incident.is_ongoing,
        "count": incident.occurrence_count,
    }
    is_above_initial = incident.median > initial_loss + SIGNIFICANT_SCALE_FRACTION * incident.scale
    is_restart_effect = (
        incident.is_lr_restart and not is_above_initial and row_count < 3 * _MIN_SLOW_RECOVERY_ROWS
    )
    is_harmless = is_restart_effect or _is_negligible(incident, initial_loss)

    highest_loss = incident.max_median if is_above_initial or not incident.is_sudden else incident.peak
    is_still_high = incident.median - baseline > 0.5 * (highest_loss - baseline)
    is_persistent = row_count >= (_MIN_DIVERGING_ROWS if is_still_high else _MIN_SLOW_RECOVERY_ROWS)
    if incident.is_ongoing and (is_persistent or not incident.is_sudden):
        is_critical = (
            row_count >= 2 * _MIN_DIVERGING_ROWS and incident.median > initial_loss + 2 * incident.scale
        )
        severity: Severity = "info" if is_harmless else "critical" if is_critical else "warning"
        message = (
            f"The loss has risen from {format_number(baseline)} to {format_number(incident.median)} since "
            f"step {incident.first_step:,}, and is not recovering."
        )
        advice = f"Restore an earlier checkpoint, and {_format_lr_advice(incident)}."
        if incident.lr == 0:
            advice = "The learning rate is 0, so the weights are not the cause: check the order of the data."
        return LOSS_DIVERGING.create_issue(incident.first_step, message, data, severity, advice)

    return _build_spike_issue(incident, data, is_harmless)


def _format_lr_advice(incident: LossIncident) -> str:
    return "lower the learning rate" + (
        f" from {format_number(incident.lr)}" if nan_to_none(incident.lr) else ""
    )


def _build_spike_issue(incident: LossIncident, data: dict[str, Any], is_harmless: bool) -> Issue:
    is_harmless = is_harmless or not incident.is_sudden or _is_outlier_batch(incident)
    is_harmless = is_harmless or _is_initial_transient(incident)
    message = (
        f"The loss spiked from {format_number(incident.baseline)} to {format_number(incident.peak)} at step "
        f"{incident.peak_step:,}"
    )
    if incident.occurrence_count > 1:
        message += f" ({incident.occurrence_count} times up to step {incident.last_step:,})"
    message += "." if incident.is_ongoing else ", and recovered."
    if incident.is_lr_restart:
        message += " The learning rate had just increased to an earlier value."
    if is_harmless:
        return LOSS_SPIKE.create_issue(incident.first_step, message, data, "info")
    advice = "Inspect the batches at that step"
    advice += "." if incident.lr == 0 else f"; if it recurs, clip gradients or {_format_lr_advice(incident)}."
    return LOSS_SPIKE.create_issue(incident.first_step, message, data, advice=advice)


def _is_outlier_batch(incident: LossIncident) -> bool:
    """Return whether the incident is one or two values that the loss's distribution can explain."""
    is_small = incident.peak - incident.baseline < _ISOLATED_SPIKE_NOISE_FACTOR * incident.noise
    is_in_tail = incident.peak < _MAX_OUTLIER_BATCH_FACTOR * abs(incident.previous_max)
    return incident.elevated_row_count <= 2 and (is_small or (incident.is_heavy_tailed and is_in_tail))


def _is_initial_transient(incident: LossIncident) -> bool:
    """Return whether the incident is the overshoot that momentum and Adam cause in the first steps."""
    is_early = (
        incident.first_step < _MAX_TRANSIENT_START_STEP and incident.last_step < _MAX_TRANSIENT_END_STEP
    )
    return is_early and incident.peak < _MAX_OUTLIER_BATCH_FACTOR * abs(incident.previous_max)


def _is_negligible(incident: LossIncident, initial_loss: float) -> bool:
    """Return whether a near-zero loss rose by a large factor, but kept at least half of its progress."""
    progress = initial_loss - incident.baseline
    rise = (incident.peak if incident.is_sudden else incident.max_median) - incident.baseline
    return abs(incident.baseline) < 0.1 * progress and rise <= 0.5 * progress
