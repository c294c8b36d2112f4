"""Builds the text and tables of a `TuneReport`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from wincore_nb.benchmarking.timer import Speedup
from wincore_nb.results.formatting import (
    DASH,
    format_count,
    format_duration,
    format_precise_duration,
    format_size,
)
from wincore_nb.results.result import Cell, Level, Message, ResultView, Table, create_cell, register_view
from wincore_nb.tune.report import TuneReport, TuneTrial
from wincore_nb.tune.timing_rounds import may_be_much_faster
from wincore_nb.tune.update_error import is_direction_unverifiable

_OUTCOME_LEVELS: dict[str, Level] = {"kept": "good", "wrong": "warning", "failed": "warning"}
_SKIPPED_OUTCOMES = ("no time", "in use", "not tried")  # in display order
_MIN_NOTABLE_DRIFT = 0.1
_MAX_INTERVAL_RATIO = 1.4  # upper over lower bound of a speed-up; a wider median interval indicates noise
_NOT_MEASURED = "not measured"


@register_view(TuneReport)
def build_report_view(report: TuneReport) -> ResultView:
    """Build the headline figures, messages, tables and notes of `report`."""
    figures = [(format_precise_duration(report.before_s), "per step, baseline")]
    if report.code and report.speedup:
        figures += [
            (format_precise_duration(report.after_s), "tuned"),
            (f"{report.speedup.ratio:.2f}×", "speed-up"),
        ]
    figures += [(format_duration(report.seconds), "search time")]
    evaluated = [trial for trial in report.trials if trial.outcome not in (*_SKIPPED_OUTCOMES, "apart")]
    legend = (
        f"The trial order follows the verdict of {report.verdict_source}: {report.verdict}. "
        "Speed-ups have 95% confidence intervals. "
        "* Includes data loading, so it is not comparable with a time that has no asterisk."
    )
    return ResultView(
        f"Tuning on {'the CPU' if report.device == 'cpu' else report.device}",
        figures,
        [_build_summary(report, evaluated), *_build_warnings(report, evaluated)],
        _build_tables(report, evaluated),
        [*([legend] if evaluated else []), *_build_drift_notes(evaluated), *report.notes],
    )


def _build_summary(report: TuneReport, evaluated: list[TuneTrial]) -> Message:
    if report.code and report.speedup:
        text = f"This code gives a {_format_speedup(report.speedup)} speed-up. "
        text += "Its comments say where it goes." if report.sections else "Run it once, before the loop."
        return Message("good", text, report.code)
    if report.code:
        text = "Each of these changes was faster, but the budget ran out before the full loop was timed."
        return Message("warning", text, report.code)
    has_timeouts = any(trial.outcome == "no time" for trial in report.trials)
    if labels := _list_undecided_labels(evaluated):
        return Message("warning", f"No speed-up was proven: timings were too noisy to decide on {labels}.")
    if evaluated:
        scope = f" from the {format_count(len(evaluated), 'change')} tried" if has_timeouts else ""
        return Message("good", f"Nothing to gain{scope}: no change makes this loop significantly faster.")
    return Message(
        "neutral", "No change was tried." if has_timeouts else "Nothing to gain: no change applies."
    )


def _list_undecided_labels(evaluated: list[TuneTrial]) -> str:
    """Return the labels of the rejected trials that may nevertheless be much faster."""
    return ", ".join(
        trial.label
        for trial in evaluated
        if trial.outcome == "within noise" and trial.speedup and may_be_much_faster(trial.speedup)
    )


def _build_warnings(report: TuneReport, evaluated: list[TuneTrial]) -> list[Message]:
    """Return messages about timing noise and about trials that the budget did not cover."""
    messages = []
    interval_ratios = sorted(trial.speedup.high / trial.speedup.low for trial in evaluated if trial.speedup)
    if report.disturbance:
        messages.append(Message("warning", report.disturbance))
    elif interval_ratios and interval_ratios[(len(interval_ratios) - 1) // 2] > _MAX_INTERVAL_RATIO:
        text = "Timings were noisy, so speed-ups may have been missed. Check for other load on this machine."
        messages.append(Message("warning", text))
    if labels := ", ".join(trial.label for trial in report.trials if trial.outcome == "no time"):
        text = f"There was no time for {labels}. Try --budget {3 * report.budget_s:.0f}."
        messages.append(Message("info", text))
    return messages


def _build_drift_notes(evaluated: list[TuneTrial]) -> list[str]:
    """Return a note that explains a large gradient drift in trials that passed the numerical check."""
    passed = [trial for trial in evaluated if trial.outcome != "wrong"]
    rounding_drift = max((trial.rounding_drift or 0 for trial in passed), default=0)
    note = (
        "The gradient is sensitive: a different seed and rounding of the weights alone change it by "
        f"{rounding_drift:.0%}."
    )
    if is_direction_unverifiable(rounding_drift):
        return [f"{note} Its norm is checked, but not its direction, except in the last layer."]
    is_notable = any((trial.drift.gradient or 0) > _MIN_NOTABLE_DRIFT for trial in passed if trial.drift)
    return [note] if is_notable else []


def _build_tables(report: TuneReport, evaluated: list[TuneTrial]) -> list[Table]:
    memory_header = "Peak RAM" if report.device == "cpu" else "Peak VRAM"
    baseline_row: list[str | Cell] = [
        "Baseline",
        "",
        f"{format_precise_duration(report.before_s)}*",
        _create_memory_cell(report.peak_bytes),
        *[""] * 4,
    ]
    return [
        Table(
            ["Change", "Speed-up", "Step", memory_header, "Loss drift", "Gradient drift", "Outcome", ""],
            [baseline_row, *map(_build_trial_row, evaluated)] if evaluated else [],
            "Each change is applied on top of those kept above it",
        ),
        Table(
            ["Change", "Speed-up", memory_header, "Effect", "Line to add"],
            [_build_tradeoff_row(trial) for trial in report.trials if trial.outcome == "apart"],
            "Optional trade-offs, measured without CUDA graphs and safe_compile",
        ),
        Table(["Not tried", "Reason"], _build_skipped_rows(report.trials)),
    ]


def _build_trial_row(trial: TuneTrial) -> list[str | Cell]:
    step_time = format_precise_duration(trial.step_s) + "*" * trial.with_loading
    drift_cells = [create_cell(None, _NOT_MEASURED)] * 2
    if trial.drift:
        drift_cells = [
            _create_drift_cell(trial.drift.loss, "the step does not return its loss"),
            _create_drift_cell(trial.drift.gradient, "the step has no optimizer"),
        ]
    return [
        trial.label,
        create_cell(_format_speedup(trial.speedup) if trial.speedup else None, _NOT_MEASURED),
        create_cell(step_time if trial.step_s else None, _NOT_MEASURED),
        _create_memory_cell(trial.peak_bytes),
        *drift_cells,
        Cell(trial.outcome, level=_OUTCOME_LEVELS.get(trial.outcome)),
        trial.reason,
    ]


def _build_tradeoff_row(trial: TuneTrial) -> list[str | Cell]:
    effect = "Same results: activations are recomputed instead of stored."
    if trial.batch_size:
        effect = f"Different results: retune the learning rate. The speed-up is per sample; {trial.reason}."
    peaks = f"{format_size(trial.peak_bytes)}, from {format_size(trial.peak_before_bytes)}"
    return [trial.label, _format_speedup(trial.speedup) if trial.speedup else DASH, peaks, effect, trial.line]


def _build_skipped_rows(trials: Sequence[TuneTrial]) -> list[list[str]]:
    """Return one row per reason, listing the changes that were skipped for it."""
    skipped = [trial for trial in trials if trial.outcome in _SKIPPED_OUTCOMES]
    skipped.sort(key=lambda trial: (_SKIPPED_OUTCOMES.index(trial.outcome), trial.reason))
    return [
        [", ".join(trial.label for trial in group), reason]
        for reason, group in groupby(skipped, lambda trial: trial.reason)
    ]


def _format_speedup(speedup: Speedup) -> str:
    return f"{speedup.ratio:.2f}× ({speedup.low:.2f}–{speedup.high:.2f})"


def _create_memory_cell(peak_bytes: int | None) -> Cell:
    return create_cell(None if peak_bytes is None else format_size(peak_bytes), _NOT_MEASURED)


def _create_drift_cell(drift: float | None, missing_reason: str) -> Cell:
    if drift is None:
        return create_cell(None, missing_reason)
    if drift < 1e-4:
        return Cell("<0.01%" if drift else "0")
    return Cell(f"{drift:.0%}" if drift >= 0.1 else f"{100 * drift:.2g}%")
