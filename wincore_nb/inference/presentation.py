"""Builds the text, table and chart of an `InferenceComparison`."""

from __future__ import annotations

import math
from operator import attrgetter

from wincore_nb.inference.results import MIN_CALLS_FOR_P99, BackendTrial, InferenceComparison
from wincore_nb.results.formatting import (
    format_duration,
    format_list,
    format_number,
    format_precise_duration,
    format_size,
)
from wincore_nb.results.result import (
    Bar,
    BarChart,
    Cell,
    Message,
    ResultView,
    Table,
    create_cell,
    register_view,
)

_MIN_CLEAR_SPEEDUP = 1.05  # a smaller ratio may be timing noise
_MIN_THROUGHPUT_RATIO = 1.2  # for naming a backend that beats the winner at the largest batch size
_MAX_CHARTED_SLOWDOWN = 4  # the bar of a much slower backend would make the other bars unreadable
_get_latency = attrgetter("latency_s")


@register_view(InferenceComparison)
def build_comparison_view(result: InferenceComparison) -> ResultView:
    """Build the view of `result`, with the backends sorted by latency."""
    winner, reference = result.winner, result.trials[0]
    ranked = sorted(result.trials, key=_get_latency)
    timed = [trial for trial in ranked if trial.p50_s]
    figures = [
        (_format_label(winner), "wins"),
        (format_precise_duration(winner.p50_s), f"at batch {result.batch_size:,}"),
    ]
    if winner is not reference:
        figures.append((f"{result.speedup:.1f}×", f"as fast as {_format_reference(result)}"))
    header = ["Backend", "Runs on", "Ready in", "p50", "p99", "Peak", "Error"]
    browser_header = ["Backend", "Runs on", "Download", "Load", "First call", "p50", "p99", "Error"]
    batch_header = [f"Batch {size:,}" for size in result.batch_sizes]
    rows = [_build_row(result, trial, len(header)) for trial in ranked if not trial.is_in_browser]
    tables = [Table(header + batch_header, rows)]
    if rows := [_build_row(result, trial, len(browser_header)) for trial in ranked if trial.is_in_browser]:
        tables.append(Table(browser_header + batch_header, rows, "In this browser (measurements only)"))
    bars = [
        _build_bar(trial, trial is winner)
        for trial in timed
        if not trial.is_in_browser and trial.latency_s < _MAX_CHARTED_SLOWDOWN * reference.latency_s
    ]
    return ResultView(
        f"Inference: {result.model} on {result.device}",
        figures,
        _build_messages(result),
        tables,
        _build_notes(result, timed),
        bar_charts=[BarChart("Latency, p50", bars)] if len(bars) > 1 else [],
    )


def _explain_winner(result: InferenceComparison) -> str:
    """Name the winner, and any backend that is faster but inexact or faster at the largest batch size."""
    winner = result.winner
    reference_name = _format_reference(result)
    tolerance = _format_relative_error(result.tolerance)
    candidates = [trial for trial in result.trials if not trial.is_in_browser]
    if len(candidates) == 1 < len(result.trials):
        return f"The result runs {reference_name}, because a browser backend cannot be the winner."
    if winner is result.trials[0]:
        scope = " outside the browser and" if len(candidates) < len(result.trials) else ""
        text = f"No backend{scope} within tolerance {tolerance} is faster than {reference_name}."
    else:
        text = f"{_format_label(winner)} is the fastest within {tolerance} of {reference_name}"
        text += ", but the difference may be timing noise." if result.speedup < _MIN_CLEAR_SPEEDUP else "."
    inexact = [
        trial
        for trial in candidates
        if trial.status == "inexact" and not trial.reason and math.isfinite(trial.error or 0)
    ]
    faster = min(inexact, key=_get_latency, default=None)
    if faster and _MIN_CLEAR_SPEEDUP * faster.latency_s < winner.latency_s:
        text += f" {_format_label(faster)} is {winner.latency_s / faster.latency_s:.1f} times as fast"
        text += f", with an error of {_format_relative_error(faster.error)}."
    largest_size = result.batch_sizes[-1]
    throughputs = {
        _format_label(trial): trial.throughput.get(largest_size, 0)
        for trial in candidates
        if trial.status == "right"
    }
    leader = max(throughputs, key=throughputs.__getitem__)
    threshold = _MIN_THROUGHPUT_RATIO * throughputs[_format_label(winner)]
    if largest_size > result.batch_size and 0 < threshold < throughputs[leader]:
        text += f" At batch size {largest_size:,}, {leader} has the highest throughput."
    return text


def _build_bar(trial: BackendTrial, is_winner: bool) -> Bar:
    label = _format_label(trial) + _format_inexact_suffix(trial)
    return Bar(label, trial.latency_s, format_precise_duration(trial.p50_s), is_winner)


def _build_row(result: InferenceComparison, trial: BackendTrial, fixed_column_count: int) -> list[str | Cell]:
    name = Cell(_format_label(trial), level="good" if trial is result.winner else None)
    if trial.p50_s is None:
        status = Cell(trial.status, level="warning" if trial.status == "failed" else None)
        unknown_count = fixed_column_count - 2 + len(result.batch_sizes)
        return [name, status, *[create_cell(None, trial.reason)] * unknown_count]
    rates = {size: format_number(rate, "/s") for size, rate in trial.throughput.items()}
    error = _format_relative_error(trial.error) + _format_inexact_suffix(trial)
    return [
        name,
        str(trial.ran_on),
        *(_build_browser_cells(trial) if trial.is_in_browser else _build_local_cells(trial)),
        Cell(error, level="warning" if trial.status == "inexact" else None),
        *(create_cell(rates.get(size), trial.skipped_batch_sizes.get(size)) for size in result.batch_sizes),
    ]


def _build_local_cells(trial: BackendTrial) -> list[str | Cell]:
    peak = format_size(trial.peak_bytes) if trial.peak_bytes else None
    return [
        format_duration(trial.prepare_s) + (", cached" if trial.warm_cache else ""),
        format_precise_duration(trial.p50_s),
        format_precise_duration(trial.p99_s),
        create_cell(peak, "this backend or device does not report its memory usage"),
    ]


def _build_browser_cells(trial: BackendTrial) -> list[str | Cell]:
    p99 = None if trial.p99_s is None else format_precise_duration(trial.p99_s)
    return [
        format_size(trial.download_bytes),
        format_duration(trial.load_s),
        format_duration(trial.first_call_s),
        format_precise_duration(trial.p50_s),
        create_cell(p99, "one call is too short for the browser's timer, so p50 is from groups of calls"),
    ]


def _build_messages(result: InferenceComparison) -> list[Message]:
    """Build the messages, merging the backends that report the same problem."""
    messages = [Message("good", _explain_winner(result))]  # `InferenceComparison.reason` reads the first
    if result.contention_warning:
        messages.append(Message("warning", result.contention_warning))
    if result.not_run:
        messages.append(Message("warning", f"Interrupted before {format_list('backend', result.not_run)}."))
    if result.repeat_error > result.tolerance:
        text = (
            f"Two calls of {_format_reference(result)} on the same input differ by "
            f"{_format_relative_error(result.repeat_error)}. The model is random or stateful, so no backend "
            "can be checked against it."
        )
        messages.append(Message("warning", text))
    backends_by_message: dict[Message, list[str]] = {}
    for trial in result.trials:
        if trial.reason:
            message = Message("info" if trial.install else "warning", trial.reason, trial.install or "")
            backends_by_message.setdefault(message, []).append(trial.backend)
        for note in trial.notes if trial.instead_of else ():
            backends_by_message.setdefault(Message("warning", note), []).append(trial.backend)
    return messages + [
        message._replace(text=f"{', '.join(names)}: {message.text}")
        for message, names in backends_by_message.items()
    ]


def _build_notes(result: InferenceComparison, timed: list[BackendTrial]) -> list[str]:
    notes = ["Error is max |output - reference| / max |reference|. Batch columns are in samples per second."]
    if result.trials[0].backend != "eager":
        notes.append(
            "The reference is the unoptimized ONNX file on the CPU. Pass the model to check against eager."
        )
    if names := [trial.backend for trial in timed if trial.p99_s and trial.calls < MIN_CALLS_FOR_P99]:
        notes.append(
            f"{', '.join(names)}: p99 is from fewer than {MIN_CALLS_FOR_P99} calls, so it is near the "
            "maximum."
        )
    if any(trial.is_in_browser for trial in timed):
        notes.append("Download is before compression. Load excludes the time to download.")
    if any(trial.warm_cache for trial in timed):
        notes.append("Cached: torch.compile used its disk cache, and takes longer on a new machine.")
    notes += [f"{trial.backend}: {note}" for trial in timed if not trial.instead_of for note in trial.notes]
    skipped_by_reason: dict[str, list[str]] = {}
    for trial in timed:
        for size, reason in list(trial.skipped_batch_sizes.items())[:1]:
            skipped_by_reason.setdefault(reason, []).append(f"{trial.backend} at batch {size:,}")
    notes += [f"{', '.join(labels)}: {reason}" for reason, labels in skipped_by_reason.items()]
    return notes + result.notes


def _format_label(trial: BackendTrial) -> str:
    """Return the backend's name, or a label such as "onnx-cpu (not cuda)" after a provider fallback."""
    if trial.instead_of and trial.ran_on and not trial.is_in_browser:
        return f"onnx-{trial.ran_on.partition(',')[0]} (not {trial.instead_of})"
    return trial.backend


def _format_reference(result: InferenceComparison) -> str:
    return "eager" if result.trials[0].backend == "eager" else "the reference"


def _format_relative_error(error: float | None) -> str:
    return format_number(error) if not error or not math.isfinite(error) else f"{error:.2g}"


def _format_inexact_suffix(trial: BackendTrial) -> str:
    return " (inexact)" if trial.status == "inexact" else ""
