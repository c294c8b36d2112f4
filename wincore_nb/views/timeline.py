"""Renders a trace with an interactive timeline, which zooms without a kernel or a plotting library."""

from __future__ import annotations

import json
import secrets
import zlib
from base64 import b64encode
from dataclasses import replace
from importlib import import_module

import numpy as np

from wincore_nb.results.formatting import sanitize_text
from wincore_nb.results.result import ResultView
from wincore_nb.trace import Timeline, Trace, TraceGroup
from wincore_nb.trace.event_names import shorten_kernel_name, strip_profiler_wrapping
from wincore_nb.trace.events import EventKind
from wincore_nb.views import frontend, result_views
from wincore_nb.views.assets import load_macros, read_static_file
from wincore_nb.views.panel import SEGMENT_COLORS

MAX_BLOCKS = 50_000
_MAX_NAME_CHARACTERS = 1_000_000
_BYTES_PER_VALUE = 6  # 48 bits hold three days in nanoseconds
_LEGEND_NAMES = {
    EventKind.KERNEL: "kernel",
    EventKind.COLLECTIVE: "communication",
    EventKind.COPY: "copy",
    EventKind.MEMSET: "copy",
    EventKind.RUNTIME: "runtime",
    EventKind.OPERATOR: "CPU",
    EventKind.ANNOTATION: "CPU",
    EventKind.LOADER: "loader",
    EventKind.GLOO: "communication",
}
_COLORS = [SEGMENT_COLORS[_LEGEND_NAMES.get(kind, "idle")] for kind in EventKind]


def _format_short_name(name: str, is_kernel: bool, max_length: int) -> str:
    """Return the label to draw on a block, or "" if it equals `name`."""
    label = (
        shorten_kernel_name(name, max_length)
        if is_kernel
        else sanitize_text(strip_profiler_wrapping(name).removeprefix("aten::"), 4 * max_length)
    )
    return "" if label == name else label


def encode_timeline(timeline: Timeline) -> bytes:
    """Encode at most `MAX_BLOCKS` blocks of `timeline` for static/timeline.js.

    The result is zlib-compressed: a uint32 header length, a JSON header, and the integer columns. Each
    column is split into byte planes, which compress better.
    """
    downsampled = timeline.downsample(MAX_BLOCKS)
    start, end, kind, name, line, event_count, busy = (
        np.concatenate([np.zeros(0, np.int64), *(row[column] for row in downsampled.rows)])
        for column in range(2, 9)
    )
    name_indices = np.unique(np.append(name, line[line >= 0]))
    kernel_names = set(name[kind <= EventKind.COLLECTIVE].tolist())
    max_length = min(600, _MAX_NAME_CHARACTERS // (len(name_indices) + 1))
    header = {
        "start": downsampled.start,
        "end": downsampled.end,
        "isComplete": len(downsampled) == len(timeline),
        "rows": [(sanitize_text(row.label, 46), row.on_device, len(row.start)) for row in downsampled.rows],
        "names": [sanitize_text(downsampled.names[index], max_length) for index in name_indices],
        "short": [
            _format_short_name(downsampled.names[index], index in kernel_names, min(64, max_length))
            for index in name_indices
        ],
        "colors": _COLORS,
    }
    start_deltas = np.concatenate(
        [np.zeros(0, np.int64), *(np.diff(row.start, prepend=0) for row in downsampled.rows)]
    )
    lines = np.where(line >= 0, np.searchsorted(name_indices, line) + 1, 0)
    idle = np.maximum(end - start - busy, 0)
    columns = np.array(
        [start_deltas, end - start, kind, np.searchsorted(name_indices, name), lines, event_count, idle],
        "<u8",
    )
    planes = (
        columns.view(np.uint8)
        .reshape(len(columns), len(start), 8)[:, :, :_BYTES_PER_VALUE]
        .transpose(0, 2, 1)
    )
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    return zlib.compress(len(header_bytes).to_bytes(4, "little") + header_bytes + planes.tobytes())


def _render_timeline_card(timeline: Timeline, above: ResultView, below: ResultView) -> str:
    """Render `timeline` between two views. If it must be downsampled, also serve detail on zoom."""
    token = secrets.token_hex(6)
    if len(timeline) > MAX_BLOCKS and frontend.get_page_id():
        import_module("wincore_nb.views.timeline_detail").serve_timeline_detail(
            token, lambda start_s, end_s: encode_timeline(timeline.select_interval(start_s, end_s))
        )
    present_kinds = {EventKind(kind) for row in timeline.rows for kind in np.unique(row.kind).tolist()}
    kinds = sorted(present_kinds & _LEGEND_NAMES.keys())
    strips = [(sanitize_text(label, 46), strip) for label, strip in timeline.format_strips()]
    width = max((len(label) for label, _ in strips), default=0)
    return str(
        load_macros("timeline.html").render_timeline_card(
            above,
            list(map(result_views.compute_bar_segments, above.stacked_bars)),
            below,
            {_LEGEND_NAMES[kind]: _COLORS[kind] for kind in kinds},
            "\n".join(f"{label.ljust(width)} |{strip}|" for label, strip in strips),
            read_static_file("components.css") + read_static_file("timeline.css"),
            read_static_file("timeline.js"),
            token,
            b64encode(encode_timeline(timeline)).decode(),
        )
    )


def render_trace(result: Trace | TraceGroup | Timeline) -> str:
    """Render the summary, timeline and tables of `result` as HTML."""
    view = result.build_view()
    timeline, tables = (result, ()) if isinstance(result, Timeline) else (result.timeline(), view.tables)
    notes = dict.fromkeys([*timeline.list_notes(), *view.notes])
    return _render_timeline_card(
        timeline, replace(view, tables=(), notes=()), ResultView("", tables=tables, notes=list(notes))
    )
