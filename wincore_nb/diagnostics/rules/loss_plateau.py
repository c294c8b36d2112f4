"""Detects a flat loss: a warning if it never decreased, and information if it has converged."""

from __future__ import annotations

from itertools import pairwise
from math import inf, sqrt
from statistics import fmean
from typing import NamedTuple

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.blocks import BLOCK_SIZE, BlockSplitter
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.objective import describe_nonstationary_objective
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.trained_model import is_already_trained
from wincore_nb.record import Rows
from wincore_nb.results.formatting import format_number, nan_to_none

LOSS_PLATEAU = IssueType(
    "loss_plateau",
    "warning",
    label="a flat loss",
    caused_by=(
        "grad_norm_vanishing",
        "loss_diverging",
        "loss_spike",
        "grad_norm_explosion",
    ),
    suppressed_by=("loss_diverging",),
    follows_later_causes=True,
)

_MIN_STEPS = 100
_MIN_CONVERGED_DECREASE_FRACTION = 0.05  # of the initial loss
_MIN_CONVERGED_STEPS = 200
_MIN_SEGMENTS = 6
_MAX_SEGMENTS = 64
_MAX_FLAT_CHANGE_FRACTION = 0.01  # of the loss
# The noise must be low enough to rule out a decrease by this fraction. A short run may only be slow to
# start, so it has a stricter limit.
_MAX_UNDETECTED_FRACTION = 0.05
_MAX_UNDETECTED_FRACTION_IN_SHORT_RUN = 0.008
_SHORT_RUN_STEPS = 600
_NEAR_ZERO_LOSS = 1e-4
_MIN_EFFECTIVE_LR = 1e-7  # below this, a plateau is reported despite noise or a warm-up


class _LossSegment(NamedTuple):
    """The mean loss over a range of steps, and the learning rate at its end."""

    first_step: float
    last_step: float
    mean: float
    lr: float


class LossPlateauRule(Rule):
    """Reports `loss_plateau`. It summarizes the whole run in at most `_MAX_SEGMENTS` equal segments."""

    scope = RuleScope.OPTIMIZER
    issue_types = (LOSS_PLATEAU,)

    def __init__(self) -> None:
        self._splitter = BlockSplitter("loss")
        self._segments: list[_LossSegment] = []
        self._blocks_per_segment = 1
        # The blocks of the incomplete segment: their count, the sum of their means, and their first step.
        self._pending_count, self._pending_sum, self._pending_first_step = 0, 0.0, 0.0

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        values, lrs, steps = self._splitter.split_into_arrays(rows)
        start = 0
        while start < len(values):
            stop = min(len(values), start + self._blocks_per_segment - self._pending_count)
            if not self._pending_count:
                self._pending_first_step = float(steps[start, 0])
                self._pending_sum = 0.0
            self._pending_sum += float(values[start:stop].sum()) / BLOCK_SIZE
            self._pending_count, start = self._pending_count + stop - start, stop
            if self._pending_count == self._blocks_per_segment:
                self._end_segment(float(steps[stop - 1, -1]), float(lrs[stop - 1, -1]))

    def _end_segment(self, last_step: float, lr: float) -> None:
        """Store the pending blocks as a segment, and merge adjacent segments at `_MAX_SEGMENTS`."""
        mean = self._pending_sum / self._pending_count
        self._segments.append(_LossSegment(self._pending_first_step, last_step, mean, lr))
        self._pending_count = 0
        if len(self._segments) == _MAX_SEGMENTS:
            self._segments = [
                _LossSegment(left.first_step, right.last_step, (left.mean + right.mean) / 2, right.lr)
                for left, right in zip(self._segments[::2], self._segments[1::2], strict=True)
            ]
            self._blocks_per_segment *= 2

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        if reason := describe_nonstationary_objective(context.record):
            return CheckResult(code, "skipped", reason)
        measurement = RequiredMeasurement("losses", ("loss",), _MIN_STEPS)
        return assess_measurement(code, context.record, measurement, "The loss was not flat")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        segments = self._segments
        if context.is_nonstationary or len(segments) < _MIN_SEGMENTS:
            return []
        first = segments[0]
        last = segments[-1]
        second_half = segments[len(segments) // 2 :]
        loss = fmean(segment.mean for segment in second_half)
        data = {"last_step": int(last.last_step), "level": loss}
        step_count = last.last_step - first.first_step + 1
        is_lr_negligible = all(segment.lr < _MIN_EFFECTIVE_LR for segment in segments)
        if is_lr_negligible:
            max_undetected_fraction = inf
        elif step_count < _SHORT_RUN_STEPS:
            max_undetected_fraction = _MAX_UNDETECTED_FRACTION_IN_SHORT_RUN
        else:
            max_undetected_fraction = _MAX_UNDETECTED_FRACTION

        if step_count >= _MIN_STEPS and _is_flat(segments, max_undetected_fraction):
            if last.lr > 1.05 * second_half[0].lr and not is_lr_negligible:
                return []  # the learning rate is still warming up
            step, lr = int(first.first_step), nan_to_none(last.lr)
            message = f"The loss has stayed at {format_number(loss)} for all {step_count:,.0f} steps."
            if is_already_trained(context, loss) or abs(loss) < _NEAR_ZERO_LOSS:
                message += " It may have converged."
                return [LOSS_PLATEAU.create_issue(step, message, {**data, "lr": lr}, "info")]
            current_lr = "" if lr is None else f" (now {format_number(lr)})"
            advice = (
                f"Unless the model was already trained, try another learning rate{current_lr}, and check "
                "that it can overfit one batch."
            )
            return [LOSS_PLATEAU.create_issue(step, message, {**data, "lr": lr}, advice=advice)]

        if (
            last.last_step - second_half[0].first_step >= _MIN_CONVERGED_STEPS
            and _is_flat(second_half, _MAX_UNDETECTED_FRACTION)
            and loss < first.mean
        ):
            step = int(second_half[0].first_step)
            message = f"The loss has been constant at {format_number(loss)} since step {step:,}."
            advice = "Lower the learning rate, or stop training." if last.lr != 0 else ""
            if advice and first.mean - loss < _MIN_CONVERGED_DECREASE_FRACTION * abs(first.mean):
                message = (
                    f"The loss has barely fallen, from {format_number(first.mean)} to {format_number(loss)}."
                )
                advice = "Unless the model was already trained, try another learning rate."
            return [LOSS_PLATEAU.create_issue(step, message, data, "info", advice)]
        return []


def _is_flat(segments: list[_LossSegment], max_undetected_fraction: float) -> bool:
    """Return whether the loss is constant, with noise low enough to show a change of the given fraction."""
    means = [segment.mean for segment in segments]
    third = len(segments) // 3
    magnitude = abs(fmean(means))
    first_third_mean = fmean(means[:third])
    decrease = first_third_mean - fmean(means[-third:])
    decrease_to_middle = first_third_mean - fmean(means[third:-third])
    noise = sqrt(fmean((left - right) ** 2 for left, right in pairwise(means)) / 2)
    standard_error = noise * sqrt(2 / third)
    tolerance = _MAX_FLAT_CHANGE_FRACTION * magnitude
    starts_flat = means[0] - fmean(means) <= 3 * noise + tolerance
    stays_flat = max(abs(decrease), abs(decrease_to_middle) / 1.5) <= max(tolerance, 2 * standard_error)
    is_too_noisy = abs(decrease) + 2 * standard_error > max_undetected_fraction * magnitude
    return starts_flat and stays_flat and not is_too_noisy
