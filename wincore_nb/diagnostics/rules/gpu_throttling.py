"""Detects a GPU whose clock is reduced by temperature or by a hardware slowdown.

A busy GPU normally runs at its power limit, so that is not reported.
"""

from __future__ import annotations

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
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.hardware.nvidia import HARDWARE_BITS, THERMAL_BITS, describe_throttle_reasons
from wincore_nb.record import Rows
from wincore_nb.results.formatting import format_duration, sanitize_text

THERMAL_THROTTLE = IssueType("thermal_throttle", "warning")

MIN_BUSY_PERCENT = 30  # an idle laptop GPU also sets the thermal bit
_MIN_WARNING_LOST_FRACTION = 0.05


class GpuThrottlingRule(Rule):
    """Reports `thermal_throttle`, and measures the time for which the GPU was busy."""

    scope = RuleScope.GPU
    issue_types = (THERMAL_THROTTLE,)
    table_kinds = ("hardware",)

    def __init__(self) -> None:
        self._throttled, self._unthrottled = GpuSampleStats(), GpuSampleStats()
        self._reason_bits = 0

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        is_busy = ~(rows["utilization"] < MIN_BUSY_PERCENT)  # unknown utilization counts as busy
        bits = get_throttle_bits(rows)
        self._throttled.add_samples(rows, is_busy & (bits > 0))
        self._unthrottled.add_samples(rows, is_busy & (bits == 0))
        self._reason_bits |= int(np.bitwise_or.reduce(bits[is_busy]))

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        measurement = RequiredMeasurement(
            "samples of GPU throttle reasons", ("throttle_bits",), table_kind="hardware"
        )
        return assess_measurement(code, context.record, measurement, "No GPU was throttled")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        return [slowdown.issue] if (slowdown := self.find_slowdown(context)) else []

    def get_busy_time_fraction(self, duration_s: float) -> float:
        """Return `duration_s` as a fraction of the GPU's busy time, at most 1."""
        return duration_s / max(duration_s, self._unthrottled.duration_s + self._throttled.duration_s)

    def find_slowdown(self, context: RuleContext) -> GpuSlowdown | None:
        throttled = self._throttled
        if not (throttled.is_sustained and is_gpu_in_use(context)):
            return None
        device = get_device_info(context)
        reasons = describe_throttle_reasons(self._reason_bits)
        clock_mhz, temperature_c = throttled.get_mean("clock_mhz"), throttled.get_mean("temperature_c")
        normal_clock_mhz = (
            self._unthrottled.get_mean("clock_mhz")
            if self._unthrottled.is_sustained
            else device.get("max_clock_mhz")
        )
        clock_drop = max(0.0, 1 - clock_mhz / normal_clock_mhz) if clock_mhz and normal_clock_mhz else None
        reason = (
            f"{sanitize_text(device['label'], 40)} reduced its clock ({', '.join(reasons)}) for "
            f"{format_duration(throttled.duration_s)}"
        )
        reason += f" at {temperature_c:.0f} °C" if temperature_c else ""
        reason += (
            f", running at {clock_mhz:,.0f} MHz instead of {normal_clock_mhz:,.0f}." if clock_drop else "."
        )
        advice = (
            "Improve its cooling: clear the vents, raise a laptop off the desk, or increase the fan speed."
            if self._reason_bits & THERMAL_BITS
            else "Check its power supply, power cables and cooling."
        )
        affected_fraction = self.get_busy_time_fraction(throttled.duration_s)
        lost_fraction = None if clock_drop is None else clock_drop * affected_fraction
        is_negligible = lost_fraction is not None and lost_fraction < _MIN_WARNING_LOST_FRACTION
        evidence = {
            "reasons": reasons,
            "temperature_c": temperature_c,
            "clock_mhz": clock_mhz,
            "usual_clock_mhz": normal_clock_mhz,
        }
        message = f"Throttled: {reason} {advice}"
        issue = create_slowdown_issue(
            THERMAL_THROTTLE, context, throttled, message, evidence, "info" if is_negligible else "warning"
        )
        return GpuSlowdown(
            "throttled", reason, advice, 0.0 if is_negligible else affected_fraction, lost_fraction, issue
        )


def get_throttle_bits(rows: Rows) -> np.ndarray:
    """Return NVML's thermal and hardware slowdown bits for each sample, or 0 where they are unknown."""
    bits: np.ndarray = np.fmod(np.fmax(rows["throttle_bits"], 0), 2**32).astype(np.int64)
    return bits & (THERMAL_BITS | HARDWARE_BITS)
