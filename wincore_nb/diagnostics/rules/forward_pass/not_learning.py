"""Detects a loss that stays at the level of a model that ignores its input, or is identically zero."""

from __future__ import annotations

from math import inf, sqrt
from typing import Any

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue, Severity
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.objective import describe_nonstationary_objective, is_nonstationary
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.source_location import format_location
from wincore_nb.record.downsampling import DownsampledSeries
from wincore_nb.results.formatting import format_number

NOT_LEARNING = IssueType(
    "not_learning",
    "warning",
    label="a loss that does not improve",
    caused_by=("parameters_not_updated", "loss_diverging", "grad_norm_vanishing"),
    follows_later_causes=True,
)

_MIN_STEPS = 100
_MIN_WARNING_SAMPLES = 3000  # small batches need more steps to leave the initial plateau
_MAX_SMALL_UPDATE_RATIO = 3e-4
_MIN_ZERO_STEPS = 8
_BUCKET_COUNT = 24
_MIN_CHANCE_FRACTION = 0.98
_MAX_FLAT_DECREASE_FRACTION = 0.005  # of the loss, within the second half of the run
_MAX_WARM_UP_GROWTH = 1.05
_MAX_CONSTANT_VARIATION = 0.01
_MIN_VARIATION_STEP = 64


class NotLearningRule(Rule):
    """Reports `not_learning` from the second half of the run, so it disappears once the loss falls."""

    scope = RuleScope.OPTIMIZER
    issue_types = (NOT_LEARNING,)
    table_kinds = ()

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        record = context.record
        if reason := describe_nonstationary_objective(record):
            return CheckResult(code, "skipped", reason)
        if not record.facts.get("chance_level"):
            return CheckResult(code, "skipped", "The chance level is known only for a single standard loss.")
        measurement = RequiredMeasurement("losses", ("loss",), _MIN_STEPS)
        return assess_measurement(code, record, measurement, "The loss did not stay at chance level")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        chance = context.get_fact("chance_level", {}).get(context.key)
        series = context.record.tables["steps"].get(context.key)
        if series is None or is_nonstationary(context.record):
            return []
        updates = context.get_fact("weight_updates", {}).get(context.key, {}).get("samples", ())
        update_ratio = max((sample["ratio"] for sample in updates), default=None)
        source = context.get_fact("separate_shuffle_source")
        issue = _detect_zero_loss(series) or (
            chance and _detect_chance_loss(series, chance, update_ratio, source)
        )
        return [issue] if issue else []


def _detect_zero_loss(series: DownsampledSeries) -> Issue | None:
    if 0 < abs(series.get_last("loss")) < inf:
        return None
    totals, count = series.get_buckets(1), series.count_values("loss")
    if count < _MIN_ZERO_STEPS or totals.min("loss")[0] != 0 or totals.max("loss")[0] != 0:
        return None
    if totals.max("grad_norm")[0] > 0:  # a surrogate loss, as in GRPO, is 0 and still has a gradient
        return None
    message = f"The loss is exactly 0 in all {count:,} steps, so there is no gradient."
    advice = (
        "Check that the loss compares the output with the labels, and that no mask or weight removes them."
    )
    return NOT_LEARNING.create_issue(int(series.get_first("step")), message, {"level": 0.0}, advice=advice)


def _detect_chance_loss(
    series: DownsampledSeries, chance: dict[str, Any], update_ratio: float | None, shuffle_source: str | None
) -> Issue | None:
    buckets = series.get_buckets(_BUCKET_COUNT)
    counts = buckets.count("loss")
    if counts.sum() < _MIN_STEPS:
        return None
    is_complete = counts >= counts.max() / 2
    means = buckets.mean("loss")[is_complete]
    lrs = buckets.mean("lr")[is_complete]
    second_half = means[len(means) // 2 :]
    if len(second_half) < 4 or lrs[-1] > _MAX_WARM_UP_GROWTH * lrs[len(lrs) // 2]:
        return None
    level = float(second_half.mean())
    quarter = len(second_half) // 2
    decrease = second_half[:quarter].mean() - second_half[-quarter:].mean()
    standard_error = sqrt(float(np.mean(np.diff(second_half) ** 2)) / quarter)
    margin = max(_MAX_FLAT_DECREASE_FRACTION * abs(level), 2 * standard_error)
    if decrease > margin:
        return None

    message = f"After {int(counts.sum()):,} steps, the loss is {format_number(level)} and is not decreasing."
    variation = chance["variation"] if chance["step"] >= _MIN_VARIATION_STEP else None
    latest_loss = second_half[-quarter:].mean()
    # A loss that is significantly below chance level is leaving the initial plateau.
    is_at_chance = chance["level"] and latest_loss >= max(
        _MIN_CHANCE_FRACTION * chance["level"], chance["level"] - margin
    )
    # The scale of a hand-written loss is unknown, so only an equal level is evidence.
    if is_at_chance and (chance["loss"] or _MIN_CHANCE_FRACTION * latest_loss <= chance["level"]):
        message += (
            f" Guessing among {chance['class_count']:,} classes gives {format_number(chance['level'])}."
        )
    elif variation is not None and variation < _MAX_CONSTANT_VARIATION and level > 0.1 * means[0]:
        message += " The model predicts nearly the same value for every sample."
    else:
        return None
    advice = "Check that the inputs and labels are aligned, and try another learning rate."
    if update_ratio and update_ratio < _MAX_SMALL_UPDATE_RATIO:
        advice = (
            f"A step changes the weights by only {format_number(update_ratio)} of their size, so raise the "
            "learning rate or train for longer."
        )
    data = {"level": level, "chance_level": chance["level"]}
    if shuffle_source:
        data["source"] = shuffle_source
        advice = (
            f"The inputs and the labels are not shuffled together{format_location(data)}: index both with "
            "one permutation."
        )
    is_early = counts.sum() * chance.get("row_count", _MIN_WARNING_SAMPLES) < _MIN_WARNING_SAMPLES
    severity: Severity | None = "info" if is_early else None
    return NOT_LEARNING.create_issue(int(series.get_first("step")), message, data, severity, advice)
