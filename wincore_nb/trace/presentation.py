"""Builds the text, tables and charts of every result in this package."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from wincore_nb.results.formatting import format_count, format_list, format_precise_duration, sanitize_text
from wincore_nb.results.result import (
    Cell,
    Level,
    Message,
    ResultView,
    StackedBar,
    Table,
    create_cell,
    register_view,
)
from wincore_nb.trace.multi_rank_trace import TraceGroup
from wincore_nb.trace.reports import BlockingRunReport, SyncReport
from wincore_nb.trace.result import Trace
from wincore_nb.trace.timeline import Timeline
from wincore_nb.trace.verdict import (
    TraceVerdict,
    describe_slow_steps,
    get_slow_step_fraction,
    has_missing_gpu_events,
)
from wincore_nb.trace.view_tables import MIN_COMPUTE_FLOPS_PER_BYTE, build_trace_tables

_MAX_RANK_ROWS, _MAX_RANK_BARS, _MAX_SYNC_ROWS, _MAX_CALLER_ROWS = 32, 4, 40, 5
_UNFUSED_ADAM_OPERATORS = ("aten::_foreach_addcdiv_", "aten::addcdiv_")
_MIN_REPORTED_SLOWDOWN = 1.1


def _format_percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{fraction:.0%}"


def _build_verdict_message(verdict: TraceVerdict) -> Message:
    # A compute-bound verdict has advice only if other processes shared the GPU.
    levels: dict[str, Level] = {
        "compute-bound": "warning" if verdict.advice.text else "good",
        "unknown": "neutral",
    }
    location = f" Mostly at {sanitize_text(verdict.line, 140)}." if verdict.line else ""
    text = verdict._replace(reason=verdict.reason + location).format_sentence()
    return Message(levels.get(verdict.name, "warning"), text, verdict.advice.code)


def _build_figures(summary: dict[str, Any]) -> list[tuple[str, str]]:
    steps, kernels = summary["steps"], summary["kernel_count"]
    pairs = [
        (format_precise_duration(summary["step_us"] / 1e6), "per step" if steps else "in total"),
        (steps and f"{steps:,}", "step" if steps == 1 else "steps"),
        (_format_percent(summary["gpu_busy_fraction"]), "GPU busy"),
        (kernels and f"{kernels / (steps or 1):,.0f}", "kernels per step" if steps else "kernels"),
        (_format_percent(summary["tensor_core_fraction"]), "on Tensor Cores"),
        (_format_percent(summary["overlap_fraction"]), "of communication overlapped"),
        (" and ".join(summary["attention"]), "attention"),
    ]
    return [(value, label) for value, label in pairs if value]


def _build_messages(trace: Trace, summary: dict[str, Any]) -> Iterator[Message]:
    """Yield the verdict, then any findings about slow steps, attention, Tensor Cores and fusion."""
    yield _build_verdict_message(trace.verdict)
    slow_steps = trace._events.metadata.slow_steps
    if slow_steps and (fraction := get_slow_step_fraction(trace._call_tree, trace._steps)):
        description = describe_slow_steps(slow_steps, fraction)
        if not trace.verdict.reason.startswith(description):
            location = f" Mostly at {sanitize_text(slow_steps.line, 140)}." if slow_steps.line else ""
            yield Message("warning", f"Also, {description}{location}")
    if not trace.on_gpu:
        return
    if "math" in summary["attention"]:
        line = trace.attention()["math"][1]
        location = f" at {sanitize_text(line, 140)}" if line else ""
        yield Message(
            "info",
            f"Attention ran on the math backend{location}, which stores "
            "the full score matrix. The fused backends require 4D inputs in float32, float16 or bfloat16.",
        )
    if trace.verdict.name == "compute-bound" and summary["kernel_time_us"]:
        matmuls = [
            each
            for each in trace.operators()
            if (each.flops or 0) > MIN_COMPUTE_FLOPS_PER_BYTE * (each.moved_bytes or 0)
        ]
        float32_fraction = (
            sum(each.seconds for each in matmuls if each.dtype == "float32") * 1e6 / summary["kernel_time_us"]
        )
        if float32_fraction - summary["tensor_core_fraction"] > 0.25:
            text = f"float32 matmuls take {float32_fraction:.0%} of kernel time, mostly without Tensor Cores."
            yield Message("info", f"{text} %%tune tries TF32 and mixed precision.")
        if any(each.name in _UNFUSED_ADAM_OPERATORS for each in trace.operators()):
            yield Message("info", "The optimizer is not fused. %%tune measures the speed-up of fusing it.")


@register_view(Trace)
def build_trace_view(trace: Trace) -> ResultView:
    """Build the view of one trace: its verdict, step breakdown and tables."""
    summary = trace.summary()
    steps, plain_us, notes = summary["steps"], summary["plain_step_us"], trace.notes
    if plain_us and summary["step_us"] > _MIN_REPORTED_SLOWDOWN * plain_us:
        correction = ", which the verdict accounts for" * trace.on_gpu
        notes.append(
            f"With the profiler off, a step took {format_precise_duration(plain_us / 1e6)}{correction}."
        )
    if not trace.lines():
        notes.append("This trace has no source lines. Record with %%trace, or with_stack=True.")
    if steps and steps > 1:
        notes.append(f"Times, calls and sizes are for one step, the mean of {format_count(steps, 'step')}.")
    location = summary["gpu"] or (
        "a GPU" if trace.on_gpu or has_missing_gpu_events(trace._call_tree) else "the CPU"
    )
    parts = [(part, us / 1e6) for part, us in summary["parts_us"].items()]
    return ResultView(
        sanitize_text(f"{trace.name or 'Trace'} on {location}", 160),
        _build_figures(summary),
        list(_build_messages(trace, summary)),
        build_trace_tables(trace, summary),
        notes,
        stacked_bars=[StackedBar("Step time" if steps else "Total time", parts)],
    )


def _build_rank_table(labels: list[str], summaries: list[dict[str, Any]]) -> Table:
    rows: list[list[str | Cell]] = [
        [
            label,
            summary["verdict"],
            format_precise_duration(summary["step_us"] / 1e6),
            create_cell(_format_percent(summary["gpu_busy_fraction"]), "no GPU work"),
            create_cell(_format_percent(summary["data_fraction"]), "no DataLoader"),
            format_precise_duration(summary["parts_us"]["communication"] / 1e6),
            create_cell(_format_percent(summary["overlap_fraction"]), "no communication"),
        ]
        for label, summary in zip(labels, summaries, strict=True)
    ]
    header = ["", "Verdict", "Step time", "GPU busy", "Loader", "Exposed communication", "Overlapped"]
    return Table(header, rows[:_MAX_RANK_ROWS], "Ranks")


def _list_omitted_row_notes(row_count: int, max_rows: int) -> list[str]:
    if row_count <= max_rows:
        return []
    return [f"{format_count(row_count - max_rows, 'more row')} not shown; see .to_frame()."]


@register_view(TraceGroup)
def build_group_view(group: TraceGroup) -> ResultView:
    """Build the view of the rank that decides the verdict, with a table that compares all ranks."""
    summaries = [trace.summary() for trace in group.traces]
    labels = group._list_labels()
    deciding_index = group._find_deciding_index(summaries)
    rank_view = group.traces[deciding_index].build_view()
    has_communication = all(summary["communication_us"] for summary in summaries)
    reason = "waits least for the other ranks" if has_communication else "has the longest step"
    notes = [f"The verdict and the other tables are those of {labels[deciding_index]}, which {reason}."]
    notes += _list_omitted_row_notes(len(summaries), _MAX_RANK_ROWS)
    if group.skipped:
        notes.append(f"Skipped, because they are not traces: {format_list('file', group.skipped)}.")
    messages = list(rank_view.messages)
    if group.damaged:
        reason = sanitize_text(next(iter(group.damaged.values())))
        text = f"Skipped {format_list('file', list(group.damaged))}, so a rank may be missing. {reason}"
        messages.append(Message("warning", text))
    bar_indices = range(len(summaries)) if len(summaries) <= _MAX_RANK_BARS else [deciding_index]
    return ResultView(
        sanitize_text(f"{group.name}: {format_count(len(summaries), 'trace')}", 160),
        rank_view.figures,
        messages,
        [_build_rank_table(labels, summaries), *rank_view.tables],
        [*notes, *rank_view.notes],
        stacked_bars=[
            StackedBar(labels[index], [(part, us / 1e6) for part, us in summaries[index]["parts_us"].items()])
            for index in bar_indices
        ],
    )


@register_view(Timeline)
def build_timeline_view(timeline: Timeline) -> ResultView:
    """Build the text form of `timeline`. `views.timeline` draws the interactive one."""
    figures = [
        (format_precise_duration((timeline.end - timeline.start) / 1e9), "long"),
        (f"{len(timeline):,}", "events"),
    ]
    rows = [[label, f"|{strip}|"] for label, strip in timeline.format_strips()]
    return ResultView("Timeline", figures, tables=[Table((), rows)], notes=timeline.list_notes())


@register_view(SyncReport)
def build_sync_view(report: SyncReport) -> ResultView:
    """Build the table of the lines that synchronized with the GPU."""
    title = "Lines that wait for the GPU"
    if not report.has_cuda:
        text = "torch has no CUDA GPU, so there are no synchronizations to count."
        return ResultView(title, (), [Message("neutral", text)])
    if not report.syncs:
        return ResultView(title, (), [Message("good", "No line synchronized the host with the GPU.")])
    line_count = len({sync.line for sync in report.syncs})
    call_count = sum(sync.calls for sync in report.syncs)
    text = (
        f"The host synchronized with the GPU {format_count(call_count, 'time')}, on "
        f"{format_count(line_count, 'line')}. It launches no kernels while it waits. Use %%trace to measure "
        "the cost."
    )
    rows: list[list[str | Cell]] = [
        [
            create_cell(sync.line and sanitize_text(sync.line, 120), "its thread runs none of your code"),
            f"{sync.calls:,}",
            create_cell(sync.call or None, "not evident from the source line"),
        ]
        for sync in report.syncs[:_MAX_SYNC_ROWS]
    ]
    table = Table(["Line", "Count", "Likely cause"], rows)
    notes = _list_omitted_row_notes(len(report.syncs), _MAX_SYNC_ROWS)
    return ResultView(title, (), [Message("warning", text)], [table], notes)


@register_view(BlockingRunReport)
def build_blocking_run_view(report: BlockingRunReport) -> ResultView:
    """Build the view of the failing line, its error and its callers."""
    title = "Blocking run"
    notes = ["The code ran in a subprocess, on copies of your variables. This process is unchanged."]
    if report.stand_ins:
        notes.insert(
            0,
            f"CUDA had already failed in this process, so placeholders (random floats, or zeros) replaced "
            f"{format_count(report.stand_ins, 'GPU tensor')}. To use the real values, restart the kernel and "
            "run the preceding cells.",
        )
    if report.error is None:
        return ResultView(title, (), [Message("good", "The code completed with no error.")], notes=notes)
    details = [
        ("Error", report.error),
        ("Device assertion", report.assertion),
        ("Forward line", report.forward_line),
        *(("Called from", line) for line in report.stack[-2::-1][:_MAX_CALLER_ROWS]),
    ]
    message = Message("critical", "This line fails:" if report.line else "The code fails.", report.line or "")
    rows = [[label, sanitize_text(text, 400)] for label, text in details if text]
    return ResultView(title, (), [message], [Table((), rows)], notes)
