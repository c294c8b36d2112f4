"""Detects a GPU whose memory Windows pages into RAM instead of raising an out-of-memory error."""

from __future__ import annotations

from typing import Any

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.gpu_slowdown import (
    GpuSampleStats,
    GpuSlowdown,
    create_slowdown_issue,
    get_device_info,
    is_gpu_in_use,
)
from wincore_nb.diagnostics.rules.gpu_throttling import GpuThrottlingRule, get_throttle_bits
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.time_breakdown import MIN_TIMED_STEPS
from wincore_nb.record import Record, Rows
from wincore_nb.results.formatting import format_size, nan_to_none, sanitize_text

VRAM_SPILL = IssueType("vram_spill", "warning")

FULL_MEMORY_FRACTION = 0.95
_MIN_UTILIZATION_PERCENT = 90
_MIN_STEP_TIME_RATIO = 2.0  # to infer paging from slower steps
_MIN_REPORTED_STEP_TIME_RATIO = 1.2
_MAX_STALLED_POWER_FRACTION = 0.4  # of the power limit
_MAX_STALLED_TEMPERATURE_C = 60
_ADVICE = (
    "Use a smaller batch, or close other programs that use the GPU. wc.memory.limit_vram(0.9) turns paging "
    "into an out-of-memory error."
)


class VramSpillRule(Rule):
    """Reports `vram_spill`.

    Paging is certain if torch has reserved more than the GPU's total memory. It is probable if the GPU is
    full and busy, and steps are slower than before or, with no earlier steps, the GPU draws little power.
    """

    scope = RuleScope.GPU
    issue_types = (VRAM_SPILL,)
    table_kinds = ("hardware",)
    requires = (GpuThrottlingRule,)

    def __init__(self) -> None:
        self._full, self._overcommitted = GpuSampleStats(), GpuSampleStats()

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        is_full = rows["used_bytes"] >= FULL_MEMORY_FRACTION * rows["total_bytes"]
        is_busy = rows["utilization"] >= _MIN_UTILIZATION_PERCENT
        self._full.add_samples(rows, is_full & is_busy & (get_throttle_bits(rows) == 0))
        self._overcommitted.add_samples(rows, rows["reserved_bytes"] > rows["total_bytes"])

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        measurement = RequiredMeasurement("VRAM samples", ("used_bytes",), table_kind="hardware")
        return assess_measurement(code, context.record, measurement, "VRAM was not paged to RAM")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        return [slowdown.issue] if (slowdown := self.find_slowdown(context)) else []

    def find_slowdown(self, context: RuleContext) -> GpuSlowdown | None:
        device = get_device_info(context)
        is_certain = self._overcommitted.is_sustained
        is_possible = is_certain or (self._full.is_sustained and device.get("can_spill", True))
        if device.get("unified") or not (is_possible and is_gpu_in_use(context)):
            return None
        stats = self._overcommitted if is_certain else self._full
        ratio = _compute_step_time_ratio(context.record, stats)
        is_stalled = self._is_stalled(device)
        if not is_certain and not (is_stalled if ratio is None else ratio >= _MIN_STEP_TIME_RATIO):
            return None
        label = sanitize_text(device["label"], 40)
        total = format_size(
            nan_to_none(context.record.tables["hardware"][context.key].get_last("total_bytes"))
        )
        if is_certain:
            reason = (
                f"torch has reserved more than the {total} of {label}, so Windows is paging VRAM into RAM"
            )
        else:
            state = "busy but cool" if is_stalled else "busy"
            reason = (
                f"all {total} of {label} are in use and it is {state}, so Windows is probably paging VRAM "
                "into RAM"
            )
        affected_fraction = context.get_observer(GpuThrottlingRule).get_busy_time_fraction(stats.duration_s)
        lost_fraction = None
        if ratio is not None and ratio > _MIN_REPORTED_STEP_TIME_RATIO:
            reason += f", and steps take {ratio:.1f} times as long as before"
            lost_fraction = affected_fraction * (1 - 1 / ratio)
        reason += "."
        evidence = {"certain": is_certain, "slowdown": ratio}
        issue = create_slowdown_issue(VRAM_SPILL, context, stats, f"VRAM spill: {reason} {_ADVICE}", evidence)
        return GpuSlowdown("vram-spill", reason, _ADVICE, affected_fraction, lost_fraction, issue)

    def _is_stalled(self, device: dict[str, Any]) -> bool:
        """Return whether the busy GPU draws little power, as it does while kernels wait for PCIe."""
        power_w, temperature_c = self._full.get_mean("power_w"), self._full.get_mean("temperature_c")
        if power_w and device.get("power_limit_w"):
            return bool(power_w < _MAX_STALLED_POWER_FRACTION * device["power_limit_w"])
        return temperature_c is not None and temperature_c < _MAX_STALLED_TEMPERATURE_C


def _compute_step_time_ratio(record: Record, stats: GpuSampleStats) -> float | None:
    """Divide the median step time during `stats` by that before it. Return None with too few steps."""
    optimizers = record.get_current_optimizers()
    if not optimizers:
        return None
    buckets = optimizers[0].get_buckets(512)
    times_s, step_s = buckets.mean("time"), buckets.mean("step_s")
    before_s = step_s[(times_s < stats.first_time_s) & (step_s > 0)]
    during_s = step_s[(times_s >= stats.first_time_s) & (times_s <= stats.last_time_s) & (step_s > 0)]
    if len(before_s) < MIN_TIMED_STEPS or not len(during_s):
        return None
    return float(np.median(during_s) / np.median(before_s))
