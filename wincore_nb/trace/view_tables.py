"""Builds the tables in the view of one trace."""

from __future__ import annotations

from typing import Any, NamedTuple

from wincore_nb.results.formatting import format_number, format_precise_duration, format_size, sanitize_text
from wincore_nb.results.result import Cell, Table, create_cell
from wincore_nb.trace.event_names import shorten_kernel_name
from wincore_nb.trace.result import Trace

_MAX_ROWS, _MAX_SHORT_TABLE_ROWS, _MAX_LINE_WIDTH = 6, 4, 40
MIN_COMPUTE_FLOPS_PER_BYTE = 8  # below this arithmetic intensity, an operator counts as memory-bound
_NO_LINE = "the trace has no source line for it"


class _StepScale(NamedTuple):
    """Converts the totals of a trace to values per step."""

    step_count: int
    total_s: float

    def create_time_cell(self, seconds: float | None) -> Cell:
        seconds = seconds or 0
        return Cell(
            format_precise_duration(seconds / self.step_count), fraction=min(1, seconds / self.total_s)
        )

    def format_calls(self, count: int) -> str:
        return format_number(count / self.step_count)


def build_trace_tables(trace: Trace, summary: dict[str, Any]) -> list[Table]:
    """Return the tables of lines, kernels, operators, GPU gaps, syncs and transfers, with values per step."""
    step_count = summary["steps"] or 1
    scale = _StepScale(step_count, max(summary["step_us"] * step_count / 1e6, 1e-9))
    return [
        _build_line_table(trace, scale),
        _build_kernel_table(trace, scale),
        _build_operator_table(trace, scale),
        _build_gap_table(trace, scale),
        _build_sync_table(trace, scale),
        _build_transfer_table(trace, scale),
    ]


def _build_line_table(trace: Trace, scale: _StepScale) -> Table:
    lines = [
        line
        for line in trace.lines()[:_MAX_ROWS]
        if max(line.host_s, line.device_s or 0) > 0.01 * scale.total_s
    ]
    return Table(
        ["Line", "Host time", "GPU time, including backward"] if trace.on_gpu else ["Line", "Time"],
        [
            [
                sanitize_text(line.line, 100),
                scale.create_time_cell(line.host_s),
                *[scale.create_time_cell(line.device_s)] * trace.on_gpu,
            ]
            for line in lines
        ],
        "Your code",
    )


def _build_kernel_table(trace: Trace, scale: _StepScale) -> Table:
    kernels = trace.kernels(_MAX_ROWS)
    return _build_table_with_lines(
        "Kernels",
        ["Name", "Time", "Calls", "Operator"],
        [
            [
                Cell(shorten_kernel_name(each.name, 41), sanitize_text(each.name, 600)),
                scale.create_time_cell(each.seconds),
                scale.format_calls(each.calls),
                create_cell(
                    each.operator and sanitize_text(each.operator.removeprefix("aten::"), 25),
                    "no operator launched it",
                ),
            ]
            for each in kernels
        ],
        [each.line for each in kernels],
    )


def _build_operator_table(trace: Trace, scale: _StepScale) -> Table:
    operators = trace.operators(_MAX_ROWS)
    return _build_table_with_lines(
        "Operators",
        ["Name", "GPU time" if trace.on_gpu else "Self time", "Calls", "Dtype", "Throughput"],
        [
            [
                sanitize_text(each.name, 41),
                scale.create_time_cell(each.seconds),
                scale.format_calls(each.calls),
                create_cell(each.dtype, "no input types were recorded"),
                create_cell(
                    _format_rate(each.flops, each.moved_bytes, each.seconds),
                    "its cost cannot be derived from its shapes",
                ),
            ]
            for each in operators
        ],
        [each.line for each in operators],
    )


def _build_gap_table(trace: Trace, scale: _StepScale) -> Table:
    gaps = [
        gap
        for gap in trace.gaps(_MAX_SHORT_TABLE_ROWS)
        if gap.seconds > 0.002 * scale.total_s / scale.step_count
    ]
    return _build_table_with_lines(
        "Longest GPU gaps",
        ["Duration", "Start", "Host activity"],
        [
            [
                format_precise_duration(gap.seconds),
                format_precise_duration(gap.start_s),
                sanitize_text(gap.host, 48),
            ]
            for gap in gaps
        ],
        [gap.line for gap in gaps],
    )


def _build_sync_table(trace: Trace, scale: _StepScale) -> Table:
    syncs = trace.syncs()[:_MAX_SHORT_TABLE_ROWS] if trace.on_gpu else []
    return _build_table_with_lines(
        "Syncs",
        ["Call", "Host wait", "Calls"],
        [
            [
                sanitize_text(sync.call, 48),
                scale.create_time_cell(sync.seconds),
                scale.format_calls(sync.calls),
            ]
            for sync in syncs
        ],
        [sync.line for sync in syncs],
    )


def _build_transfer_table(trace: Trace, scale: _StepScale) -> Table:
    copies = trace.transfers()[:_MAX_SHORT_TABLE_ROWS]
    return _build_table_with_lines(
        "Transfers",
        ["Kind", "Time", "Calls", "Size", "Bandwidth"],
        [
            [
                sanitize_text(copy.name, 48),
                scale.create_time_cell(copy.seconds),
                scale.format_calls(copy.calls),
                create_cell(
                    None if copy.moved_bytes is None else format_size(copy.moved_bytes / scale.step_count),
                    "not recorded",
                ),
                create_cell(_format_rate(None, copy.moved_bytes, copy.seconds), "not recorded"),
            ]
            for copy in copies
        ],
        [copy.line for copy in copies],
    )


def _build_table_with_lines(
    title: str, header: list[str], rows: list[list[str | Cell]], lines: list[str | None]
) -> Table:
    """Build a table, with a last column of source lines if any row has one."""
    if not any(lines):
        return Table(header, rows, title)
    return Table(
        [*header, "Line"],
        [[*row, _create_line_cell(line)] for row, line in zip(rows, lines, strict=True)],
        title,
    )


def _create_line_cell(line: str | None) -> Cell:
    """Return a cell for `line`, truncated and with the full text as its tooltip if it is long."""
    if line is None:
        return create_cell(None, _NO_LINE)
    text = sanitize_text(line, 300)
    return Cell(text) if len(text) <= _MAX_LINE_WIDTH else Cell(f"{text[: _MAX_LINE_WIDTH - 3]}...", text)


def _format_rate(flops: float | None, moved_bytes: float | None, seconds: float) -> str | None:
    """Format a throughput: FLOP/s at high arithmetic intensity, and otherwise bytes per second."""
    if not moved_bytes or not seconds:
        return None
    amount, unit = (
        (flops, "FLOP/s")
        if flops and flops > MIN_COMPUTE_FLOPS_PER_BYTE * moved_bytes
        else (moved_bytes, "B/s")
    )
    scale, prefix = next(((s, p) for s, p in ((1e12, "T"), (1e9, "G")) if amount / seconds >= s), (1e6, "M"))
    return format_number(amount / seconds / scale, f" {prefix}{unit}")
