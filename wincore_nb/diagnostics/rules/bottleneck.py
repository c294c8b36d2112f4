"""The bottleneck report of a run, and the rule that reports a costly wait as an issue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.gpu_slowdown import GpuSlowdown
from wincore_nb.diagnostics.rules.gpu_throttling import GpuThrottlingRule
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.run_verdict import choose_verdict, compute_gpu_busy_fraction
from wincore_nb.diagnostics.rules.time_breakdown import (
    MIN_WARNING_WAIT_PER_STEP_S,
    MIN_WARNING_WAIT_S,
    TimeBreakdown,
)
from wincore_nb.diagnostics.rules.vram_spill import VramSpillRule
from wincore_nb.record import Event, Record, Rows
from wincore_nb.record.schema import PHASES, STEP_PHASES
from wincore_nb.results.formatting import format_duration

if TYPE_CHECKING:
    import pandas as pd

DATALOADER_BOTTLENECK = IssueType(
    "dataloader_bottleneck", "warning", caused_by=("rank_straggler",), reporting_rank="pacing"
)
GPU_LAUNCH_STALL = IssueType(
    "gpu_launch_stall", "warning", caused_by=("rank_straggler",), reporting_rank="pacing"
)

# If the data waits other than the longest add up to less than this, the machine may just have stalled.
_MIN_REPEATED_DATA_WAIT_S = 0.1
_ISSUE_TYPES_BY_VERDICT = {
    "input-bound": DATALOADER_BOTTLENECK,
    "launch-bound": GPU_LAUNCH_STALL,
    "sync-bound": GPU_LAUNCH_STALL,
}
_ISSUE_DATA_KEYS = (
    "verdict",
    "lost_seconds",
    "data_fraction",
    "data_seconds",
    "compute_seconds",
    "gpu_busy_fraction",
)
_VERDICT_TITLES = {"unknown": "No verdict", "vram-spill": "VRAM spill"}


@dataclass(frozen=True, eq=False, repr=False)
class BottleneckReport(Mapping[str, Any]):
    """What limits a run's speed. Each field is both an attribute and a key, and is None if not measured.

    Durations cover the steady steps, which exclude the time in `apart_seconds`.

    Attributes:
        verdict: The bottleneck, such as "input-bound", or "unknown". docs/bottleneck.md lists the values.
        reason: The evidence for the verdict.
        advice: The change to make.
        code: Python code that makes the change, or "".
        lost_seconds: The most time that removing the bottleneck would save.
        best_speedup: The speedup that saving `lost_seconds` would give.
        data_fraction: The fraction of the time spent waiting for data.
        data_seconds: The time spent waiting for data.
        compute_seconds: The time spent in the model and optimizer.
        phase_seconds: The time of each phase.
        total_seconds: The duration of the steady steps.
        apart_seconds: The time of warm-up, compilation, each epoch's first batch, code between epochs,
            validation and checkpoints.
        gpu_busy_fraction: The fraction of the time in which a kernel ran.
        gpu_busy_seconds: The time in which a kernel ran.
        gpu_idle_seconds: The time in which no kernel ran.
        sync_seconds: The time for which the host waited for the GPU.
        sync_lines: The source lines that waited longest for the GPU.
        steps: The number of steady steps.
        timed_steps: The number of steady steps whose phases were timed.
    """

    verdict: str
    reason: str
    advice: str
    code: str
    lost_seconds: float | None
    best_speedup: float | None
    data_fraction: float | None
    data_seconds: float | None
    compute_seconds: float | None
    phase_seconds: dict[str, float | None]
    total_seconds: float
    apart_seconds: dict[str, float]
    gpu_busy_fraction: float | None
    gpu_busy_seconds: float | None
    gpu_idle_seconds: float | None
    sync_seconds: float | None
    sync_lines: list[dict[str, Any]]
    steps: int
    timed_steps: int

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def format_summary(self) -> str:
        """Format the report as one paragraph.

        Returns:
            The verdict, its reason and the advice.
        """
        title = _VERDICT_TITLES.get(self.verdict) or self.verdict.capitalize()
        return f"{title}: {self.reason} {self.advice}".strip()

    def get_time_breakdown(self) -> dict[str, float]:
        """Get the phases that took any time.

        Returns:
            Seconds by phase. "not split" is compute time that was not divided into forward and backward.
        """
        breakdown = {phase: seconds for phase, seconds in self.phase_seconds.items() if seconds}
        if self.compute_seconds and self.phase_seconds["forward"] is None:
            breakdown["not split"] = self.compute_seconds - breakdown.get("optimizer", 0)
        return breakdown

    def __repr__(self) -> str:
        lines = [self.format_summary(), *(f"    {line}" for line in self.code.splitlines())]
        if self.best_speedup and self.lost_seconds:
            lines.append(f"Without that wait, training would be up to {self.best_speedup:.1f} times as fast.")
        excluded = {
            name.replace("_", " "): seconds for name, seconds in self.apart_seconds.items() if seconds
        }
        for title, durations in (("Steady steps", self.get_time_breakdown()), ("Excluded", excluded)):
            if durations:
                items = (f"{name} {format_duration(seconds)}" for name, seconds in durations.items())
                lines.append(f"{title}: {', '.join(items)}")
        return "\n".join(lines)

    def to_frame(self) -> pd.DataFrame:
        """Convert the phase times to a table.

        Returns:
            One row per phase, with the columns `phase`, `seconds` and `fraction` of the steady steps.
        """
        import pandas as pd

        frame = pd.DataFrame({"seconds": pd.Series(self.phase_seconds, dtype=float).rename_axis("phase")})
        return frame.assign(fraction=frame["seconds"] / self.total_seconds).reset_index()


class BottleneckRule(Rule):
    """Builds the `BottleneckReport`, and reports `dataloader_bottleneck` or `gpu_launch_stall` from it."""

    scope = RuleScope.RUN
    issue_types = (DATALOADER_BOTTLENECK, GPU_LAUNCH_STALL)
    table_kinds = ("steps", "hardware")
    requires = (TimeBreakdown,)

    def __init__(self) -> None:
        self._cached_report: BottleneckReport | None = None  # a status needs both the report and the issues

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        self._cached_report = None

    def observe_event(self, event: Event) -> None:
        self._cached_report = None

    def get_report(self, context: RuleContext) -> BottleneckReport:
        if self._cached_report is None:
            slowdowns = [
                slowdown
                for gpu in context.gpu_contexts.values()
                for rule in (gpu.get_observer(VramSpillRule), gpu.get_observer(GpuThrottlingRule))
                if (slowdown := rule.find_slowdown(gpu))
            ]
            self._cached_report = _build_report(
                context.get_observer(TimeBreakdown), slowdowns, context.record
            )
        return self._cached_report

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        report = context.get_observer(cls).get_report(context)
        if report.verdict == "unknown":
            return CheckResult(code, "skipped", report.format_summary())
        if code == GPU_LAUNCH_STALL.code and context.get_fact("gpu") is None:
            return CheckResult(code, "skipped", "The run did not use a GPU.")
        return CheckResult(code, "passed", report.format_summary())

    def evaluate(self, context: RuleContext) -> list[Issue]:
        report, breakdown = self.get_report(context), context.get_observer(TimeBreakdown)
        issue_type, lost_s = _ISSUE_TYPES_BY_VERDICT.get(report.verdict), report.lost_seconds
        if issue_type is None or lost_s is None:
            return []
        if issue_type is DATALOADER_BOTTLENECK and lost_s - breakdown.max_data_s < _MIN_REPEATED_DATA_WAIT_S:
            return []
        step_count = breakdown.step_count + breakdown.epoch_start_count
        is_warning = lost_s >= min(MIN_WARNING_WAIT_S, MIN_WARNING_WAIT_PER_STEP_S * step_count)
        data = {key: report[key] for key in _ISSUE_DATA_KEYS} | {"loader": context.get_fact("loader")}
        step = breakdown.first_step or 0
        return [
            issue_type.create_issue(step, report.format_summary(), data, "warning" if is_warning else "info")
        ]


def _build_report(breakdown: TimeBreakdown, slowdowns: list[GpuSlowdown], record: Record) -> BottleneckReport:
    total_s, excluded_s = breakdown.total_s, breakdown.get_excluded_seconds(record)
    busy_fraction = compute_gpu_busy_fraction(breakdown, record)
    verdict = choose_verdict(breakdown, busy_fraction, slowdowns, record)
    extrapolation_factor = total_s / breakdown.measured_s if breakdown.measured_s else 0.0
    seconds = {
        name: None if value is None else value * extrapolation_factor
        for name, value in breakdown.estimate_seconds().items()
    }
    data_s, data_fraction, compute_s = seconds["data"], None, None
    if data_s is not None:
        data_fraction = data_s / total_s
        other_waits = (phase.name for phase in STEP_PHASES if not phase.is_compute and phase.name != "data")
        compute_s = total_s - data_s - sum(seconds[name] or 0 for name in other_waits)
    elif breakdown.epoch_start_s:  # every step begins an epoch
        data_s = excluded_s["loader_start"]
        data_fraction = data_s / breakdown.epoch_start_s
    run_s, lost_s = breakdown.get_recurring_seconds(record), verdict.lost_s
    gpu_span_s = record.facts["gpu_timer"]["span_s"] if "gpu_timer" in record.facts else total_s
    return BottleneckReport(
        verdict=verdict.name,
        reason=verdict.reason,
        advice=verdict.recommendation.text,
        code=verdict.recommendation.code,
        lost_seconds=lost_s,
        best_speedup=run_s / (run_s - lost_s) if lost_s is not None and lost_s < run_s else None,
        data_fraction=data_fraction,
        data_seconds=data_s,
        compute_seconds=compute_s,
        phase_seconds={phase: seconds[phase] for phase in PHASES},
        total_seconds=total_s,
        apart_seconds=excluded_s,
        gpu_busy_fraction=busy_fraction,
        gpu_busy_seconds=None if busy_fraction is None else busy_fraction * gpu_span_s,
        gpu_idle_seconds=None if busy_fraction is None else (1 - busy_fraction) * gpu_span_s,
        sync_seconds=seconds["sync"],
        sync_lines=record.facts.get("syncs", []),
        steps=breakdown.step_count,
        timed_steps=breakdown.timed_step_count,
    )
