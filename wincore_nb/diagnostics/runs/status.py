"""The summary of a run that every view shows first: its key figures, summary lines, issues and notes."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from wincore_nb import hardware
from wincore_nb.diagnostics.checks import CheckList
from wincore_nb.diagnostics.issue import Issue, sort_root_causes
from wincore_nb.diagnostics.rules import BottleneckReport
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.diagnostics.runs.summary_lines import summarize_correctness, summarize_speed
from wincore_nb.record import Record
from wincore_nb.record.metric_extremes import MetricPoint
from wincore_nb.record.metric_names import find_validation_loss
from wincore_nb.record.ranks import RankTimes
from wincore_nb.results.formatting import format_duration, format_number, nan_to_none, sanitize_text
from wincore_nb.results.result import Level, Message

RunState = Literal[
    "running", "paused", "finished", "stopped", "interrupted", "failed", "unfinished", "imported"
]
_MAX_STEADY_OVERHEAD = 0.05
_MAX_ONE_TIME_OVERHEAD_S = 2.0
_STALE_FILE_AGE_S = 60  # a run on another machine counts as dead once its file is this old
_RECENT_STEP_COUNT = 100
_MAX_PRINTED_ISSUES = 10


@dataclass(frozen=True)
class Status:
    """A snapshot of a run's progress and diagnosis. A figure that is unknown is None.

    Attributes:
        name: The name of the run, or its ID if it has no name.
        state: Whether the run is running or paused, or how it ended.
        steps: The number of steps. Optimizers that alternate count once per round.
        loss: The latest loss.
        step_s: The mean step time: of the last 100 steps while the run is live, otherwise of the whole
            run.
        samples_per_s: The throughput over the same steps.
        elapsed_s: The time since the start of the run.
        eta: The formatted remaining time and its label, "left" or "left in epoch".
        overhead: The fraction of the run's time that was spent on recording.
        overhead_s: The duration of that time.
        correctness: The most severe correctness issue, how the run failed, or how many checks passed.
        speed: The most severe speed issue, or else the bottleneck verdict.
        checks: The outcome of every check.
        issues: All issues.
        bottleneck: The breakdown of step time.
        notes: What was not recorded, and why.
        ranks: The world size, for a `DistributedRun`.
        epoch: The epoch of the latest step.
        val_loss: The latest validation loss.
        best_val_loss: The lowest validation loss.
        trial: In a sweep, the name of the latest trial, which `epoch` and the losses describe.
    """

    name: str
    state: RunState
    steps: int
    loss: float | None
    step_s: float | None
    samples_per_s: float | None
    elapsed_s: float
    eta: tuple[str, str] | None
    overhead: float | None
    overhead_s: float
    correctness: Message
    speed: Message
    checks: CheckList
    issues: list[Issue]
    bottleneck: BottleneckReport
    notes: list[str]
    ranks: int | None = None
    epoch: float | None = None
    val_loss: MetricPoint | None = None
    best_val_loss: MetricPoint | None = None
    trial: str | None = None

    @property
    def level(self) -> Level:
        """The severity of `headline`."""
        return self._select_headline().level

    @property
    def headline(self) -> str:
        """The text of `correctness`, or of `speed` if only that reports a problem."""
        return self._select_headline().text

    def _select_headline(self) -> Message:
        lines = (self.correctness, self.speed)
        return next((line for line in lines if line.level in ("warning", "critical")), self.correctness)

    def build_figures(self) -> list[tuple[str, str]]:
        """Return each known figure as a (formatted value, label) pair."""
        figures = [
            (self.trial and sanitize_text(self.trial, 40), "(latest)"),
            (None if self.epoch is None else f"{int(self.epoch):,}", "epoch"),
            (f"{self.steps:,}" if self.steps else None, "step" if self.steps == 1 else "steps"),
            (f"{self.ranks:,}" if (self.ranks or 0) > 1 else None, "ranks"),
            (None if self.loss is None else format_number(self.loss), "loss"),
            self._build_validation_figure(),
            (self.step_s and format_duration(self.step_s), "per step"),
            (self.samples_per_s and format_number(self.samples_per_s), "samples/s"),
            (self.elapsed_s and format_duration(self.elapsed_s), "elapsed"),
            self.eta or (None, ""),
            (self._format_overhead(), "overhead"),
        ]
        return [(value, label) for value, label in figures if value]

    def _format_overhead(self) -> str | None:
        """Return a percentage, or a duration for a short run in which the one-time checks dominate."""
        if self.overhead is None:
            return None
        is_one_time = self.overhead > _MAX_STEADY_OVERHEAD and self.overhead_s < _MAX_ONE_TIME_OVERHEAD_S
        return format_duration(self.overhead_s) if is_one_time else f"{self.overhead:.1%}"

    def _build_validation_figure(self) -> tuple[str | None, str]:
        latest, best = self.val_loss, self.best_val_loss
        if latest is None:
            return None, ""
        label = sanitize_text(latest.name, 40)
        if best and best.step != latest.step:
            label += f" (best {format_number(best.value)}, {best.format_position(latest)})"
        return format_number(latest.value), label

    def worst_first(self) -> list[Issue]:
        """Sort the root-cause issues by severity.

        Returns:
            The issues that are not consequences of another, most severe first.
        """
        return sort_root_causes(self.issues)

    def format_line(self) -> str:
        """Return the name, state and figures on one line."""
        figures = [
            f"{label} {value}" if label == "epoch" else f"{value} {label}"
            for value, label in self.build_figures()
        ]
        return " | ".join([sanitize_text(self.name, 80), self.state, *figures])

    def __str__(self) -> str:
        lines = [
            self.format_line(),
            _format_summary_line("Correctness", self.correctness),
            _format_summary_line("Speed", self.speed),
        ]
        if self.bottleneck.verdict != "unknown" and (phase_times_s := self.bottleneck.get_time_breakdown()):
            total_s = sum(phase_times_s.values())
            fractions = (f"{phase} {time_s / total_s:.0%}" for phase, time_s in phase_times_s.items())
            lines.append(f"Time: {', '.join(fractions)}")
        other_issues = [
            issue
            for issue in self.worst_first()
            if not (self.correctness.text.endswith(issue.message) or issue.message == self.speed.text)
        ]
        lines += [f"- {issue}" for issue in other_issues[:_MAX_PRINTED_ISSUES]]
        if len(other_issues) > _MAX_PRINTED_ISSUES:
            lines.append(f"- {len(other_issues) - _MAX_PRINTED_ISSUES} more in run.issues")
        lines += [f"Note: {sanitize_text(note)}" for note in self.notes]
        return "\n".join(lines)


def _format_summary_line(title: str, line: Message) -> str:
    severity = f" ({line.level})" if line.level in ("warning", "critical") else ""
    return sanitize_text(f"{title}{severity}: {line.text}")


def infer_unclosed_state(start: dict[str, Any], file: Path) -> RunState:
    """Return "running" or "unfinished" for a run file that has the start event `start` and no end event."""
    is_running = hardware.is_process_running(start["process"])
    if is_running is None:
        is_running = time.time() - file.stat().st_mtime < _STALE_FILE_AGE_S
    return "running" if is_running else "unfinished"


def build_status(
    data: RunData,
    state: RunState,
    remaining_samples: int | None = None,
    issues_and_report: tuple[list[Issue], BottleneckReport] | None = None,
    rank_times: RankTimes | None = None,
) -> Status:
    """Build the status of a run.

    Args:
        data: The run's record and rule engine.
        state: The run's state.
        remaining_samples: The samples left in the epoch, for the ETA of a run with no planned step count.
        issues_and_report: Results to use instead of the rule engine's, as for a distributed job.
        rank_times: The phase times of all ranks of a distributed job.
    """
    record, engine = data.record, data.rule_engine
    issues, report = issues_and_report or (engine.get_issues(), engine.build_bottleneck_report())
    is_live = state in ("running", "paused")
    step_s = samples_per_s = loss = eta = epoch = None
    if optimizers := record.get_current_optimizers():
        primary = optimizers[0]
        loss = primary.get_last("loss")
        loss = loss if primary.get_last("loss_nonfinite") else nan_to_none(loss)
        epoch = nan_to_none(primary.get_last("epoch")) if "epoch" in primary.table.index else None
        step_s, samples_per_s = _compute_speed(record, _RECENT_STEP_COUNT if is_live else primary.row_count)
    step_count = _count_steps(record)
    if is_live and step_s and (planned_steps := record.start.get("planned_steps")):
        eta = format_duration(max(0, planned_steps - step_count) * step_s), "left"
    elif is_live and samples_per_s and remaining_samples:
        eta = format_duration(remaining_samples / samples_per_s), "left in epoch"
    trial = next(reversed(record.trials.list_trials()), None)
    extremes = (
        {name: each.extremes for name, each in trial.metrics.items()} if trial else record.metric_extremes
    )
    validation_loss = extremes.get(find_validation_loss(extremes) or "")
    checks = engine.get_checks(issues, rank_times)
    correctness = summarize_correctness(issues, checks, record, state)
    overhead, overhead_s = _measure_overhead(record)
    return Status(
        name=record.start.get("name") or record.start["id"],
        state=state,
        steps=step_count,
        loss=loss,
        step_s=step_s,
        samples_per_s=samples_per_s,
        elapsed_s=record.elapsed_s,
        eta=eta,
        overhead=overhead,
        overhead_s=overhead_s,
        correctness=correctness,
        speed=summarize_speed(issues, report, correctness),
        checks=checks,
        issues=issues,
        bottleneck=report,
        notes=[*_describe_abnormal_end(record, state), *record.notes.values()],
        epoch=epoch,
        val_loss=validation_loss.last if validation_loss else None,
        best_val_loss=validation_loss.min if validation_loss else None,
        trial=trial.name if trial else None,
    )


def _count_steps(record: Record) -> int:
    """Count the run's steps. Optimizers that alternate count once, and consecutive ones are summed."""
    all_series = record.tables["steps"].values()
    if record.start.get("source"):  # an imported log may have a row only every few steps
        return max((int(series.get_buckets(1).max("step")[0]) for series in all_series), default=0)
    step_count, counted_until_s = 0, -1.0
    for series in all_series:
        if series.get_first("time") > counted_until_s:
            step_count += series.row_count
            counted_until_s = series.get_last("time")
    return step_count


def _compute_speed(record: Record, max_rounds: int) -> tuple[float | None, float | None]:
    """Return the seconds per round and the samples per second over the last `max_rounds` rounds.

    A round is one step of the primary optimizer, with the steps that the other current optimizers take in
    between. The first two rounds are excluded as warm-up.
    """
    optimizers = record.get_current_optimizers()
    primary = optimizers[0]
    round_count = max(1, min(max_rounds, primary.row_count - 2))
    round_s = sample_count = 0.0
    for series in optimizers:
        steps_per_round = series.row_count / primary.row_count
        recent = series.get_recent_bucket(max(1, round(round_count * steps_per_round)))
        round_s += (nan_to_none(recent.mean("step_s")[0]) or 0.0) * steps_per_round
        sample_count += (nan_to_none(recent.mean("samples")[0]) or 0.0) * steps_per_round
    return round_s or None, sample_count / round_s if sample_count and round_s else None


def _measure_overhead(record: Record) -> tuple[float | None, float]:
    """Return the time that recording added, as a fraction of the run's time without it and in seconds."""
    all_series = record.tables["steps"].values()
    overhead_s = sum(series.sum_values("overhead_s") for series in all_series)
    run_s = sum(series.sum_values("step_s") + series.sum_values("validation_s") for series in all_series)
    fraction = overhead_s / max(run_s - overhead_s, 0.1 * run_s) if overhead_s and run_s else None
    return fraction, overhead_s


def _describe_abnormal_end(record: Record, state: RunState) -> list[str]:
    if state == "unfinished":
        return ["This run did not finish: its process ended without closing it."]
    return [f"The run ended with {record.end['error']}"] if record.end and record.end.get("error") else []
