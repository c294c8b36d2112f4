"""The two lines that summarize a run: one on its correctness, and one on its speed."""

from __future__ import annotations

from collections.abc import Sequence

from wincore_nb.diagnostics.checks import CheckList
from wincore_nb.diagnostics.issue import SPEED_CODES, Issue, sort_root_causes
from wincore_nb.diagnostics.rules import BottleneckReport
from wincore_nb.record import Record
from wincore_nb.results.formatting import format_count
from wincore_nb.results.result import Message

_MAX_SKIPPED_FRACTION = 0.5
_MIN_LIVE_STEPS = 30  # a GradScaler skips the first steps, while it searches for a scale


def summarize_correctness(issues: Sequence[Issue], checks: CheckList, record: Record, state: str) -> Message:
    """Return the worst correctness issue or abnormal end. The level is "good" only if checks have passed."""
    root_causes = [issue for issue in sort_root_causes(issues) if issue.code not in SPEED_CODES]
    is_live = state in ("running", "paused")
    worst_issue = next((issue for issue in root_causes if issue.severity != "info"), None)
    if state == "failed" and not (worst_issue and worst_issue.severity == "critical"):
        error = (record.end or {}).get("error")
        text = f"The run crashed with {error}." if error else "The run crashed."
        return Message("critical", f"{text} {worst_issue.message}" if worst_issue else text)
    step_count, skipped_count = _count_skipped_steps(record)
    skip_text = ""
    if skipped_count > _MAX_SKIPPED_FRACTION * step_count:
        skip_text = f"{skipped_count:,} of {format_count(step_count, 'step')} did not update the weights."
    if worst_issue:
        return Message(worst_issue.severity, f"{skip_text} {worst_issue.message}".lstrip())
    if state == "unfinished":
        return Message("warning", "The process ended before the run did: it crashed or was killed.")
    if not record.tables["steps"]:
        return Message("neutral", _describe_empty_run(record, is_live))
    if skip_text:
        return Message(
            "info" if is_live and step_count < _MIN_LIVE_STEPS else "warning",
            f"{skip_text} They were skipped because their loss or gradients were not finite.",
        )
    for issue in root_causes:
        if issue.code == "memory_leak":
            return Message("info", issue.message)
    if not any(check.code not in SPEED_CODES for check in checks.select_status("passed")):
        return Message("neutral", "No check could run yet." if is_live else "No check could run.")
    return Message("good", f"No problem found{' so far' if is_live else ''}. {_count_checks(checks)}")


def _count_checks(checks: CheckList) -> str:
    """Return a sentence that accounts for every check, when only those of speed have failed."""
    passed, skipped, failed = (len(checks.select_status(each)) for each in ("passed", "skipped", "failed"))
    text = f"Of {format_count(len(checks), 'check')}, {passed} passed"
    text += f", {failed} failed on speed" if failed else ""
    return text + (f" and {skipped} did not run." if skipped else ".")


def summarize_speed(issues: Sequence[Issue], report: BottleneckReport, correctness: Message) -> Message:
    """Return the worst speed issue, or else the bottleneck verdict. It is "good" only if `correctness` is."""
    for issue in sort_root_causes(issues):
        if issue.code in SPEED_CODES and issue.severity != "info":
            return Message(issue.severity, issue.message)
    if report.verdict == "compute-bound":
        return Message("good" if correctness.level == "good" else "neutral", report.format_summary())
    is_informative = report.advice or report.verdict != "unknown"
    return Message("info" if is_informative else "neutral", report.format_summary())


def _count_skipped_steps(record: Record) -> tuple[int, int]:
    """Return the number of steps of all optimizers, and how many of them were skipped."""
    all_series = record.tables["steps"].values()
    skipped_count = sum(int(series.sum_values("skipped")) for series in all_series)
    return sum(series.row_count for series in all_series), skipped_count


def _describe_empty_run(record: Record, is_live: bool) -> str:
    if record.start.get("source"):
        return (
            "This log has no training loss."
            if record.tables["metrics"]
            else "This log has hardware readings only."
        )
    return "Waiting for the first training step." if is_live else "No training ran: no step was recorded."
