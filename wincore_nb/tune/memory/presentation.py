"""Builds the text and tables of a `MemoryFitReport`."""

from __future__ import annotations

from collections import Counter

from wincore_nb.results.formatting import (
    format_count,
    format_duration,
    format_precise_duration,
    format_size,
    sanitize_text,
)
from wincore_nb.results.result import Cell, Level, Message, ResultView, Table, create_cell, register_view
from wincore_nb.tune.memory.allocation_trace import MemoryKind
from wincore_nb.tune.memory.report import MemoryFitReport, MemoryTrial

_OUTCOME_LEVELS: dict[str, Level] = {"kept": "good", "wrong": "warning", "failed": "warning"}
_MAX_LAYER_ROWS = 12
_NOT_MEASURED = "not measured"
_LEGEND = (
    "Peaks count tensors, without the few hundred MiB of the CUDA context or the process. Most gradients do "
    "not exist yet when activations peak. Step times exclude data loading. The largest batch is that of the "
    "unmodified code."
)


@register_view(MemoryFitReport)
def build_memory_view(report: MemoryFitReport) -> ResultView:
    """Build the headline figures, messages, tables and notes of `report`."""
    figures = [(format_size(report.peak_bytes), "predicted peak, unmodified")] if report.peak_bytes else []
    if report.best and report.code:
        figures += [
            (format_size(report.best.peak_bytes), "measured peak, tuned"),
            (format_precise_duration(report.after_s), "per step"),
        ]
    messages = [_build_summary(report), *(Message("warning", each) for each in report.advice)]
    messages += [Message("warning", report.disturbance)] if report.disturbance else []
    device = "the CPU" if report.device == "cpu" else report.device
    return ResultView(
        f"Fitting in {format_size(report.limit_bytes)} on {device}",
        [*figures, (format_duration(report.seconds), "search time")],
        messages,
        [*_build_peak_tables(report), *_build_trial_tables(report), _build_capacity_table(report)],
        [_LEGEND, *report.notes],
    )


def _build_summary(report: MemoryFitReport) -> Message:
    best, limit = report.best, format_size(report.limit_bytes)
    if best is None:
        text = f"Nothing fits in {limit} with the same mathematics"
        if report.shortfall_bytes:
            needed = format_size(report.limit_bytes + report.shortfall_bytes)
            text += (
                f": the smallest recipe needs {needed}, which is {format_size(report.shortfall_bytes)} more"
            )
        elif any(each.outcome != "apart" for each in report.trials):
            text += ": no recipe passed its trial, for the reasons below"
        return Message("critical", f"{text}.")
    if not report.code:
        return Message("good", f"The code fits in {limit} as it is, and no change here makes it faster.")
    text = f"This code fits in {limit} with the same batch"
    text += f", and gives a {report.speedup.ratio:.2f}× speed-up. " if report.speedup else ". "
    if best.drift and best.drift.gradient is not None:
        samples = f"{best.verified_samples} of the {report.batch_size} samples"
        scope = "the whole batch" if best.verified_samples == report.batch_size else samples
        text += f"On {scope}, its gradient is within {max(best.drift.gradient, 1e-4):.2%} of the original"
        text += (
            f", and rounding alone explains {best.rounding_drift:.1%}. "
            if best.drift.gradient > 0.05
            else ". "
        )
    text += "The comments say where to put the code." if report.sections else "Run it once, before the loop."
    return Message("good", text, report.code)


def _build_peak_tables(report: MemoryFitReport) -> list[Table]:
    columns = {"Unmodified": report.baseline_peak}
    if report.code or not report.best:
        columns["With the recipe" if report.best else "Smallest recipe"] = report.recipe_peak
    peaks = {title: peak for title, peak in columns.items() if peak}
    max_bytes = max([1, *(peak.total_bytes for peak in peaks.values())])  # one scale for both columns

    def build_row(label: str, sizes: list[int]) -> list[str | Cell]:
        return [label, *(Cell(format_size(each), fraction=each / max_bytes) for each in sizes)]

    kind_rows = [
        build_row(kind.capitalize(), [x.bytes_by_kind[kind] for x in peaks.values()]) for kind in MemoryKind
    ]
    kind_rows.append(["Total", *(format_size(peak.total_bytes) for peak in peaks.values())])
    totals = sum((Counter(peak.bytes_by_layer) for peak in peaks.values()), Counter[str]())
    layers = [name for name, _ in totals.most_common()]
    groups = {sanitize_text(name, 60): [name] for name in layers[:_MAX_LAYER_ROWS]}
    groups |= {f"{len(rest)} more": rest} if (rest := layers[_MAX_LAYER_ROWS:]) else {}
    layer_rows = [
        build_row(label, [sum(peak.bytes_by_layer.get(name, 0) for name in names) for peak in peaks.values()])
        for label, names in groups.items()
    ]
    return [
        Table(["Tensors", *peaks], kind_rows, "Predicted memory at the peak of a step"),
        Table(["Layer", *peaks], layer_rows, "Activations by layer"),
    ]


def _build_trial_tables(report: MemoryFitReport) -> list[Table]:
    trials = [each for each in report.trials if isinstance(each, MemoryTrial)]
    trial_rows: list[list[str | Cell]] = [
        [
            trial.label,
            Cell(trial.outcome, level=_OUTCOME_LEVELS.get(trial.outcome)),
            create_cell(
                format_size(trial.predicted_bytes) if trial.predicted_bytes else None, "not predicted"
            ),
            create_cell(format_size(trial.peak_bytes) if trial.peak_bytes else None, _NOT_MEASURED),
            create_cell(format_precise_duration(trial.step_s) if trial.step_s else None, _NOT_MEASURED),
            trial.reason,
        ]
        for trial in trials
        if trial.outcome != "apart"
    ]
    tradeoff_rows = [
        [each.label, format_size(each.predicted_bytes), each.reason, each.line]
        for each in trials
        if each.outcome == "apart"
    ]
    return [
        Table(
            ["Recipe", "Outcome", "Predicted", "Measured", "Step", ""], trial_rows, "Recipes and their peaks"
        ),
        Table(
            ["Change", "Peak", "Effect", "Code"],
            tradeoff_rows,
            "Changes that alter the mathematics",
        ),
    ]


def _build_capacity_table(report: MemoryFitReport) -> Table:
    rows: list[list[str | Cell]] = [
        [
            format_size(each.memory_bytes),
            create_cell(
                None if each.max_batch_size is None else format_count(each.max_batch_size, "sample"),
                "not predicted",
            ),
            each.requirement,
        ]
        for each in report.capacities
    ]
    header = ["Memory", "Largest batch", "The current batch needs"]
    return Table(header, rows, "What another device would hold")
