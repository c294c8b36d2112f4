"""Detects a total gradient norm that leaves its normal range, suddenly or gradually.

Thresholds are relative to the *baseline*, which is the recent median norm, and to the *ceiling*, which is the
largest norm in the history before the last `_RAMP_STEPS`. A gradual rise therefore cannot raise the ceiling.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.blocks import (
    BLOCK_SIZE,
    HEAVY_TAIL_RATIO,
    HISTORY_BLOCKS,
    BlockArrays,
    BlockSplitter,
    SeriesBlock,
    compute_median,
)
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.issue_correlation import MAX_SYMPTOM_DELAY_STEPS
from wincore_nb.diagnostics.rules.loss_spike import LossSpikeRule
from wincore_nb.diagnostics.rules.rule import (
    MAX_INCIDENT_GAP_STEPS,
    MAX_INCIDENTS,
    IssueType,
    Rule,
    RuleContext,
    RuleScope,
)
from wincore_nb.record import Rows
from wincore_nb.results.formatting import format_number, sanitize_text

GRAD_NORM_EXPLOSION = IssueType(
    "grad_norm_explosion",
    "warning",
    label="exploding gradients",
    caused_by=("loss_spike", "loss_diverging"),
    cause_start="earlier",
    lists_nearby_metrics=True,
)

# The threshold is the largest of these multiples.
_BASELINE_FACTOR = 20.0
_CEILING_FACTOR = 4.0
_INITIAL_NORM_FACTOR = 0.1
# For a warning, the peak must exceed the threshold by these factors.
_TRANSIENT_FACTOR = 5.0  # for each benign explanation of a transient peak, up to two
_LEVEL_SHIFT_FACTOR = 4.0  # for a sustained rise while the loss decreases
# For a warning in a GAN or in reinforcement learning, the peak must exceed the baseline by this factor.
_NONSTATIONARY_BASELINE_FACTOR = 1e4

_RAMP_STEPS = 100
_MAX_NORMAL_BASELINE_FACTOR = 3.0  # a median above this multiple of the baseline starts a gradual rise
_MAX_BLOCK_WEIGHT = 10
_MIN_SUSTAINED_STEPS = 5
_MIN_LEVEL_SHIFT_STEPS = 50
_MIN_LAYER_SURGE_FACTOR = 10.0  # of the layer's geometric mean
_MAX_LAYER_SURGES = 500
# This many normal blocks replace the detector's whole history, and outlast a gradual rise that stays within
# `_BASELINE_FACTOR`.
_SETTLING_BLOCKS = 2 * HISTORY_BLOCKS + 100


@dataclass
class _NormIncident:
    """A period of elevated gradient norm. The fields without defaults describe its start."""

    first_step: int
    baseline: float
    threshold: float
    is_heavy_tailed: bool
    last_step: int = 0
    peak: float = 0.0
    peak_step: int = 0
    elevated_sample_count: int = 0
    is_sustained: bool = False
    is_ongoing: bool = True
    is_level_shift: bool = False  # the norm stabilized, and became the new baseline
    level_shift_blocks: list[SeriesBlock] = field(default_factory=list)


class _NormIncidentDetector:
    """Estimates the baseline and ceiling from normal blocks, and tracks the incidents in the others."""

    def __init__(self) -> None:
        self.threshold = inf
        self.incidents: list[_NormIncident] = []
        self._medians: deque[float] = deque(maxlen=HISTORY_BLOCKS)
        self._old_maxima: deque[float] = deque(maxlen=HISTORY_BLOCKS)  # their maximum is the ceiling
        self._recent_maxima: deque[tuple[float, float]] = deque(maxlen=HISTORY_BLOCKS)  # (step, norm)
        self._initial_norm = self._baseline = 0.0
        self._rise_start_step: int | None = None
        self._previous_block: SeriesBlock | None = None

    def add_block(self, block: SeriesBlock) -> None:
        previous_block, self._previous_block = self._previous_block or block, block
        if self.incidents and self.incidents[-1].is_ongoing:
            self._update_incident(self.incidents[-1], previous_block, block)
        elif block.max <= self.threshold:
            self._update_baseline(block)
        else:
            self._update_incident(self._start_incident(block), previous_block, block)

    def add_normal_blocks(self, blocks: BlockArrays) -> int:
        """Skip the leading blocks that are below any possible threshold, except for the last of them."""
        if (self.incidents and self.incidents[-1].is_ongoing) or len(self._medians) < HISTORY_BLOCKS:
            return 0
        if len(blocks) <= _SETTLING_BLOCKS:
            return 0
        min_baselines = np.minimum.accumulate(np.minimum(blocks.median, min(self._medians)))
        is_abnormal = (np.maximum.accumulate(blocks.max) > _BASELINE_FACTOR * min_baselines) | (
            blocks.min <= 0
        )
        is_abnormal[0] |= blocks.max[0] > self.threshold
        is_abnormal[1:] |= np.diff(blocks.steps[:, -1]) < BLOCK_SIZE  # the step numbers restart
        count = int(is_abnormal.argmax()) if is_abnormal.any() else len(blocks)
        if count <= _SETTLING_BLOCKS:
            return 0
        for block in blocks[count - _SETTLING_BLOCKS : count].list_blocks():
            self._previous_block = block
            self._update_baseline(block)
        return count

    def _start_incident(self, block: SeriesBlock) -> _NormIncident:
        """Start an incident, or return the previous one if it is recent."""
        step = self._rise_start_step
        if step is None:
            step = block.find_first_step_above(self.threshold)
        if self.incidents:
            previous = self.incidents[-1]
            is_recent = abs(step - previous.last_step) <= MAX_INCIDENT_GAP_STEPS
            if (is_recent and not previous.is_level_shift) or len(self.incidents) >= MAX_INCIDENTS:
                return previous
        is_heavy_tailed = max(self._old_maxima) > HEAVY_TAIL_RATIO * self._baseline
        self.incidents.append(_NormIncident(step, self._baseline, self.threshold, is_heavy_tailed))
        return self.incidents[-1]

    def _update_incident(
        self, incident: _NormIncident, previous_block: SeriesBlock, block: SeriesBlock
    ) -> None:
        if block.max > incident.peak:
            incident.peak, incident.peak_step = block.max, block.max_step
        if elevated_count := block.count_values_above(self.threshold):
            incident.elevated_sample_count += elevated_count
            incident.last_step = int(block.steps[-1])
        recovery_norm = self.threshold / _CEILING_FACTOR
        incident.is_sustained |= (
            elevated_count >= 3
            or _count_trailing_steps_above(recovery_norm, previous_block, block) >= _MIN_SUSTAINED_STEPS
        )
        incident.is_ongoing = max(block.median, block.values[-1]) > recovery_norm
        self._rise_start_step = None
        self._detect_level_shift(incident, block)

    def _detect_level_shift(self, incident: _NormIncident, block: SeriesBlock) -> None:
        """Make the norm the new baseline if it has long stayed only slightly above the threshold."""
        blocks = incident.level_shift_blocks
        if incident.peak > _LEVEL_SHIFT_FACTOR * incident.threshold:
            blocks.clear()
            return
        blocks.append(block)
        if len(blocks) > 2 and block.steps[-1] - blocks[0].steps[0] >= _MIN_LEVEL_SHIFT_STEPS:
            self._initial_norm = compute_median([shifted.median for shifted in blocks])
            self._medians.clear()
            self._medians.append(self._initial_norm)
            self._old_maxima.append(incident.peak)
            incident.is_level_shift, incident.is_ongoing = True, False
            blocks.clear()
            self._update_baseline(block)

    def _update_baseline(self, block: SeriesBlock) -> None:
        """Update the estimates and `threshold` from a normal block, and note where a gradual rise starts."""
        if not block.median:  # a baseline of zero would make every norm an explosion
            return
        if not self._medians:
            self._initial_norm = block.median
            self._old_maxima.append(block.max)
        # A low block is weighted by its sampling interval. Otherwise the densely sampled first steps, whose
        # norms are high, would determine the baseline for a long time.
        is_low = block.median < self._baseline
        interval_steps = abs(block.steps[-1] - block.steps[0]) // (BLOCK_SIZE - 1) if is_low else 1
        self._medians.extend([block.median] * int(min(interval_steps or 1, _MAX_BLOCK_WEIGHT)))
        self._recent_maxima.append((block.steps[-1], block.max))
        while abs(block.steps[-1] - self._recent_maxima[0][0]) > _RAMP_STEPS:
            self._old_maxima.append(self._recent_maxima.popleft()[1])
        baseline = compute_median(self._medians)
        if len(self._medians) <= 20:  # a gradual rise would dominate so short a history
            baseline = min(baseline, self._initial_norm * _MAX_NORMAL_BASELINE_FACTOR)
        self._baseline = baseline
        self.threshold = max(
            _BASELINE_FACTOR * baseline,
            _CEILING_FACTOR * max(self._old_maxima),
            _INITIAL_NORM_FACTOR * self._initial_norm,
        )
        if block.median <= _MAX_NORMAL_BASELINE_FACTOR * baseline:
            self._rise_start_step = None
        elif self._rise_start_step is None:
            self._rise_start_step = block.find_first_step_above(_MAX_NORMAL_BASELINE_FACTOR * baseline)


def _count_trailing_steps_above(threshold: float, *blocks: SeriesBlock) -> float:
    """Count the steps, sampled or not, that the newest consecutive samples above `threshold` span."""
    samples = [sample for block in blocks for sample in zip(block.steps, block.values, strict=True)]
    steps = [step for step, _ in takewhile(lambda sample: sample[1] > threshold, reversed(samples))]
    return max(steps) - min(steps) if steps else 0


class _LayerSurgeTracker:
    """Records which layer's gradient norm grew most, each time that one far exceeds its geometric mean."""

    def __init__(self) -> None:
        self._columns: tuple[str, ...] = ()
        self._surges: list[tuple[float, str]] = []  # (step, layer)

    def add_rows(self, rows: Rows) -> None:
        if rows.table.columns != self._columns:
            self._columns = rows.table.columns
            self._log_sums, self._counts = np.zeros((2, len(self._columns) - 1))
            self._was_surging = False
        layers, steps, norms = self._columns[1:], rows.values[:, 0], rows.values[:, 1:]
        with np.errstate(all="ignore"):
            log_norms = np.log(norms)
            is_valid = np.isfinite(log_norms)
            log_sums = self._log_sums + np.cumsum(np.where(is_valid, log_norms, 0), axis=0)
            counts = self._counts + np.cumsum(is_valid, axis=0)
            log_growth = np.where(is_valid, log_norms - log_sums / counts, 0)
        self._log_sums, self._counts = log_sums[-1], counts[-1]
        is_surging = log_growth.max(axis=1) > np.log(_MIN_LAYER_SURGE_FACTOR)
        is_onset = is_surging & ~np.append(self._was_surging, is_surging[:-1])
        self._was_surging = bool(is_surging[-1])
        for index in np.flatnonzero(is_onset)[: _MAX_LAYER_SURGES - len(self._surges)].tolist():
            self._surges.append((steps[index], layers[log_growth[index].argmax()]))

    def describe_layer(self, incident: _NormIncident) -> str | None:
        """Return "layer NAME" for the first surge during or just before `incident`, or None."""
        for step, layer in self._surges:
            if incident.first_step - MAX_SYMPTOM_DELAY_STEPS <= step <= incident.last_step:
                return f"layer {sanitize_text(layer, 80)}"
        return None


class GradientExplosionRule(Rule):
    """Reports `grad_norm_explosion`, with the layer whose gradient grew most."""

    scope = RuleScope.OPTIMIZER
    issue_types = (GRAD_NORM_EXPLOSION,)
    table_kinds = ("steps", "layers")
    requires = (LossSpikeRule,)

    def __init__(self) -> None:
        self._splitter = BlockSplitter("grad_norm")
        self._detector = _NormIncidentDetector()
        self._layer_surges = _LayerSurgeTracker()

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        if rows.table.kind == "layers":
            self._layer_surges.add_rows(rows)
            return
        self._splitter.apply_rows(rows, self._detector)
        context.alert_thresholds["grad_norm"] = self._detector.threshold

    def preview_row(self, row: Rows) -> None:
        self._splitter.preview_row(row)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        measurement = RequiredMeasurement("gradient norms", ("grad_norm",), 2 * BLOCK_SIZE)
        return assess_measurement(code, context.record, measurement, "The norm stayed in its range")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        losses = context.get_observer(LossSpikeRule)
        return [
            _build_issue(
                incident, self._layer_surges.describe_layer(incident), context.is_nonstationary, losses
            )
            for incident in self._splitter.apply_partial_block(self._detector).incidents
        ]


def _build_issue(
    incident: _NormIncident, layer: str | None, is_nonstationary: bool, losses: LossSpikeRule
) -> Issue:
    is_learning = is_nonstationary or losses.has_loss_decreased
    # In a healthy run, gradients grow as the model leaves its initial plateau, and have transient peaks once
    # the loss is near zero.
    if incident.is_sustained and incident.is_ongoing:
        tolerance = _LEVEL_SHIFT_FACTOR if is_learning else 1
    else:
        explanation_count = (incident.elevated_sample_count == 1) + is_learning + incident.is_heavy_tailed
        tolerance = _TRANSIENT_FACTOR ** min(explanation_count, 2)
    is_warning = incident.peak > tolerance * incident.threshold and not incident.is_level_shift
    if is_nonstationary:  # the norm grows with the episodes, or with the opponent's strength
        is_warning &= incident.peak > _NONSTATIONARY_BASELINE_FACTOR * incident.baseline
    if is_warning and is_learning and not (incident.is_ongoing or incident.is_sustained):
        # A brief peak that left the loss unaffected did no harm.
        last_step = incident.last_step + MAX_SYMPTOM_DELAY_STEPS
        is_warning = losses.has_incident_between(incident.first_step, last_step)
    message = (
        f"The gradient norm grew from about {format_number(incident.baseline)} to "
        f"{format_number(incident.peak)} by step {incident.peak_step:,}"
    )
    if layer:
        message += f", most strongly in {layer}"
    if not incident.is_ongoing:
        message += ", and stabilized there" if incident.is_level_shift else ", and recovered"
    message += "."
    advice = ""
    if is_warning:
        max_norm = format_number(3 * incident.baseline).replace(",", "")
        advice = f"Clip it with clip_grad_norm_(model.parameters(), {max_norm}), or lower the learning rate."
    data = {
        "last_step": incident.last_step,
        "usual": incident.baseline,
        "peak": incident.peak,
        "layer": layer,
        "recovered": not incident.is_ongoing,
    }
    return GRAD_NORM_EXPLOSION.create_issue(
        incident.first_step, message, data, "warning" if is_warning else "info", advice
    )
