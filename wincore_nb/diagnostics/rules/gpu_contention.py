"""Detects other processes that run kernels on a GPU while this run trains on it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.bottleneck_classifier import MIN_CONTENTION_PERCENT
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.gpu_slowdown import MIN_SLOWDOWN_SAMPLES, MIN_VERDICT_FRACTION
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.record import Record
from wincore_nb.results.formatting import sanitize_text

GPU_CONTENTION = IssueType("gpu_contention", "warning")

CONTENTION_ADVICE = "Stop them or use another GPU, then measure again; %vram lists them."
_COLUMN = "other_utilization"


class GpuContention(NamedTuple):
    """The use of one GPU by other processes.

    Attributes:
        device: The GPU's label.
        utilization: The other processes' mean utilization in the contended samples, in percent.
        sample_fraction: The fraction of the run's samples that were contended.
        first_step: The step at the first contended sample.
        last_step: The step at the last contended sample.
    """

    device: str
    utilization: float
    sample_fraction: float
    first_step: int
    last_step: int

    @property
    def affects_verdict(self) -> bool:
        return self.sample_fraction >= MIN_VERDICT_FRACTION


class GpuContentionRule(Rule):
    """Reports `gpu_contention` for each contended GPU, the most contended first."""

    scope = RuleScope.RUN
    issue_types = (GPU_CONTENTION,)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        measurement = RequiredMeasurement(
            "samples of per-process GPU utilization", (_COLUMN,), table_kind="hardware"
        )
        return assess_measurement(code, context.record, measurement, "No other process kept a GPU busy")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        return [_build_issue(contention) for contention in find_contention(context.record)]


def _build_issue(contention: GpuContention) -> Issue:
    message = (
        f"Other processes kept {sanitize_text(contention.device, 40)} {contention.utilization:.0f}% busy "
        f"during {contention.sample_fraction:.0%} of this run, which slows its steps and distorts their "
        f"timing. {CONTENTION_ADVICE}"
    )
    data = {
        "device": contention.device,
        _COLUMN: contention.utilization,
        "sample_fraction": contention.sample_fraction,
        "last_step": contention.last_step,
    }
    return GPU_CONTENTION.create_issue(
        contention.first_step, message, data, "warning" if contention.affects_verdict else "info"
    )


def append_contention_warning(reason: str, other_utilization: float) -> str:
    """Append to a verdict's `reason` that other processes used `other_utilization` percent of the GPU."""
    return (
        f"{reason} Other processes kept the GPU {other_utilization:.0f}% busy, and time spent waiting for "
        "them is counted as this run's, so this verdict is unreliable."
    )


def find_contention(record: Record) -> list[GpuContention]:
    """Find the GPUs that other processes used while this run had tensors on them.

    Args:
        record: A run. One that has no `other_utilization` column gives no result.

    Returns:
        One entry for each contended GPU, the most contended first.
    """
    contentions = []
    for key, samples in record.tables["hardware"].items():
        if _COLUMN not in samples.table.index or samples.sum_values(_COLUMN) < MIN_CONTENTION_PERCENT:
            continue
        buckets = samples.get_buckets(512)
        percents = buckets.mean(_COLUMN)
        counts = buckets.count(_COLUMN)
        is_contended = percents >= MIN_CONTENTION_PERCENT
        if counts[is_contended].sum() < MIN_SLOWDOWN_SAMPLES:
            continue
        times_s = buckets.mean("time")[is_contended]
        contentions.append(
            GpuContention(
                device=record.facts.get("devices", {}).get(key, {}).get("label", key),
                utilization=float(np.average(percents[is_contended], weights=counts[is_contended])),
                sample_fraction=float(counts[is_contended].sum() / counts.sum()),
                first_step=record.get_step_at(times_s[0]),
                last_step=record.get_step_at(times_s[-1]),
            )
        )
    return sorted(contentions, key=lambda contention: -contention.utilization * contention.sample_fraction)
