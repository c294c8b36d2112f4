"""Builds the dashboard of a run, and encodes dashboards as binary frames for the browser."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np

from wincore_nb.diagnostics import DistributedRun, Issue, Run
from wincore_nb.diagnostics.rules.stragglers import get_straggler_rank
from wincore_nb.diagnostics.runs.status import Status
from wincore_nb.record import DownsampledSeries, Record
from wincore_nb.record.run_config import get_config
from wincore_nb.record.schema import Array
from wincore_nb.record.step_index import StepIndex
from wincore_nb.results.formatting import format_number, nan_to_none, sanitize_text
from wincore_nb.results.result import Table
from wincore_nb.views.assets import load_macros
from wincore_nb.views.hardware_panels import build_hardware_panels, build_hardware_table, build_memory_panels
from wincore_nb.views.panel import EpochScale, Panel
from wincore_nb.views.rank_panels import build_rank_panels, build_rank_table
from wincore_nb.views.sweep_views import build_sweep_content
from wincore_nb.views.training_panels import (
    build_epoch_scale,
    build_layer_panels,
    build_optimizer_panels,
    build_result_panels,
    list_metrics,
)

# The number of points per chart. A frame of `LIVE_POINTS` is compact: it omits most of the tabs' content.
LIVE_POINTS = 200
EXPANDED_POINTS = 240
FINAL_POINTS = 800
_MAX_METRIC_CHARTS = 64
_MAX_TABLE_ROWS = 200
_FLOAT32_MAX = 3e38


@dataclass
class Dashboard:
    """The content of a dashboard at one moment.

    Attributes:
        header_html: The title, headline figures and verdict.
        panels: The charts.
        tabs: The HTML body of each tab, by tab name.
        footer_html: What a static rendering shows instead of the tabs.
        format_text: Returns the plain-text form.
        tab_counts: The count in a tab's label, by tab name.
        can_pause: Whether training has started, so that the Pause and Stop buttons apply.
        is_paused: Whether the Pause button reads Resume.
        epoch_scale: The epochs of the step axis, or None if they are unknown.
        get_step_index: Returns the index that serves the `source` of each trace, or is None.
    """

    header_html: str
    panels: list[Panel]
    tabs: dict[str, str]
    footer_html: str = ""
    format_text: Callable[[], str] = str
    tab_counts: dict[str, int] = field(default_factory=dict)
    can_pause: bool = False
    is_paused: bool = False
    epoch_scale: EpochScale | None = None
    get_step_index: Callable[[], StepIndex] | None = None

    def encode_frame(self) -> bytes:
        """Encode this dashboard for static/dashboard.js.

        The frame is a uint32 header length, a JSON header, and float32 values. In the header, each
        array is an `[offset, length]` slice of those values.
        """
        arrays: list[Array] = []
        slices_by_id: dict[int, tuple[int, int]] = {}
        value_count = 0

        def encode_value(value: Any) -> Any:
            nonlocal value_count
            if not isinstance(value, np.ndarray):
                return {
                    name: item for name, item in vars(value).items() if item is not None and item is not False
                }
            if id(value) not in slices_by_id:
                slices_by_id[id(value)] = value_count, value.size
                arrays.append(value.ravel())
                value_count += value.size
            return slices_by_id[id(value)]

        header = {
            "head": self.header_html,
            "tabs": self.tabs,
            "counts": self.tab_counts,
            "epochScale": self.epoch_scale,
            "panels": [
                {
                    **vars(panel),
                    "legend": [(trace.name, trace.color, trace.kind) for trace in panel.list_legend_traces()],
                }
                for panel in self.panels
            ],
        }
        header_bytes = json.dumps(
            header, default=encode_value, separators=(",", ":"), ensure_ascii=False
        ).encode(errors="replace")
        header_bytes += b" " * (-len(header_bytes) % 4)
        values = (
            np.concatenate(arrays).clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype("<f4").tobytes()
            if arrays
            else b""
        )
        return struct.pack("<I", len(header_bytes)) + header_bytes + values


def build_dashboard(run: Run, points: int) -> Dashboard:
    """Build the dashboard of `run`, with at most about `points` points per chart."""
    macros = load_macros("components.html")
    is_compact = points <= LIVE_POINTS
    max_lines = 4 if is_compact else 12  # limits issues, notes and table rows, to bound the frame size
    if isinstance(run, DistributedRun) and run.world_size > 1:  # reserve frame bytes for the Ranks tab
        points, max_lines = points // 2, max_lines // 2
    with run.lock_record() as (record, status), np.errstate(all="ignore"):
        issues = status.worst_first()
        lines = [("Correctness", *status.correctness[:2]), ("Speed", *status.speed[:2])]
        tabs = {"Issues": str(macros.render_issues(issues[:max_lines], len(issues) - max_lines))}
        if record.trials.is_sweep:
            sweep = build_sweep_content(record, status, points)
            lines.append((sweep.title, "info", sweep.summary))
            tabs = {"Trials": sweep.trials_html, **tabs}
            panels = _arrange_sweep_panels(sweep.panels, record, issues, points)
        else:
            panels = [
                *build_result_panels(record, issues, points, 0 if is_compact else _MAX_METRIC_CHARTS),
                *build_optimizer_panels(record, list(record.tables["steps"].values()), issues, points),
                *build_memory_panels(record, points),
            ]
        if not (is_compact and status.steps):
            panels += _build_tab_panels(record, points)
        tabs |= _render_detail_tabs(record, status, is_compact)
        if is_compact and record.tables["hardware"]:
            tabs["Hardware"] = ""
        elif (hardware_table := build_hardware_table(record, 1 + 2 * max_lines)).rows:
            tabs["Hardware"] = str(macros.render_table(hardware_table))
        if isinstance(run, DistributedRun) and run.rank_times and run.world_size > 1:
            straggler_rank = get_straggler_rank(issues)
            panels += build_rank_panels(run.rank_times, straggler_rank)
            if (rank_table := build_rank_table(run.rank_times, straggler_rank)).rows:
                tabs["Ranks"] = str(macros.render_table(rank_table))
        epoch_scale = build_epoch_scale(record)
        title = _format_title(record, status)
    header_html = macros.render_run_header(
        status,
        title,
        [(label, level, sanitize_text(text)) for label, level, text in lines],
    )
    tab_counts = {"Issues": len(issues), "Checks": len(status.checks)}
    return Dashboard(
        str(header_html + macros.render_notes(status.notes[:max_lines])),
        [panel for panel in panels if panel.traces],
        tabs,
        _render_footer(tabs, tab_counts),
        status.__str__,
        tab_counts,
        can_pause=status.steps > 0,
        is_paused=status.state == "paused",
        epoch_scale=epoch_scale,
        get_step_index=(lambda: run.step_index) if status.steps else None,
    )


def _format_title(record: Record, status: Status) -> str:
    """Return the run's name, or else its start time, which is easier to read than its ID."""
    is_unnamed = status.name == record.start.get("id") and not record.start.get("source")
    if is_unnamed and (started_s := record.start.get("started")):
        return f"Run of {datetime.fromtimestamp(started_s):%Y-%m-%d %H:%M:%S}"
    return sanitize_text(status.name, 80)


def _arrange_sweep_panels(
    overlays: list[Panel], record: Record, issues: list[Issue], points: int
) -> list[Panel]:
    """Return the charts of a sweep. The first two `overlays` are the loss and the ranking metric."""
    latest_panels = build_optimizer_panels(record, record.get_current_optimizers(), issues, points)
    return [
        *overlays[:2],
        *(replace(panel, tab="Metrics") for panel in overlays[2:]),
        *(replace(panel, title=f"{panel.title}, latest trial") for panel in latest_panels),
        *(replace(panel, tab="Hardware") for panel in build_memory_panels(record, points)),
    ]


def _build_tab_panels(record: Record, points: int) -> list[Panel]:
    """Return the charts of the Layers and Hardware tabs."""
    suffix = ", latest trial" * record.trials.is_sweep
    return [
        *(replace(panel, title=panel.title + suffix) for panel in build_layer_panels(record, points)),
        *build_hardware_panels(record, points),
    ]


def _render_detail_tabs(record: Record, status: Status, is_compact: bool) -> dict[str, str]:
    """Return the Checks, Metrics, Layers and Config tabs that have data. Compact ones have empty bodies."""
    macros = load_macros("components.html")
    metrics = list_metrics(record)
    config = get_config(record)
    has_layers = any(
        series.table.key in record.tables["layers"] for series in record.get_current_optimizers()[:1]
    )
    contents = {"Checks": status.checks, "Metrics": metrics, "Layers": has_layers, "Config": config}
    tabs = {name: "" for name, content in contents.items() if content}
    if is_compact:
        return tabs
    metric_rows = [_format_metric_row(metric) for metric in metrics[:_MAX_TABLE_ROWS]]
    config_rows = [
        [sanitize_text(str(key), 80), sanitize_text(str(value), 200)]
        for key, value in list(config.items())[:_MAX_TABLE_ROWS]
    ]
    tables = {
        "Checks": status.checks.build_table(),
        "Metrics": Table(("Metric", "Latest", "At step", "Min", "Max"), metric_rows),
        "Config": Table((), config_rows),
    }
    for name in tabs.keys() & tables.keys():
        tabs[name] = str(macros.render_table(tables[name]))
    for name, count, limit, location in (
        ("Metrics", len(metrics), _MAX_METRIC_CHARTS, "run.metric_frame()"),
        ("Config", len(config), _MAX_TABLE_ROWS, "run.config"),
    ):
        if count > limit:
            tabs[name] += str(
                macros.render_notes([f"Only the first {limit} are shown. {location} has all {count:,}."])
            )
    return tabs


def _render_footer(tabs: dict[str, str], tab_counts: dict[str, int]) -> str:
    """Return what a static rendering shows of `tabs`. The longer tables are collapsed."""
    footer = tabs.get("Trials", "") + (tabs["Issues"] if tab_counts["Issues"] else "") + tabs.get("Ranks", "")
    for name in ("Checks", "Config"):
        if tabs.get(name):
            summary = f"{name} ({tab_counts[name]})" if name in tab_counts else name
            footer += str(load_macros("components.html").render_details(summary, tabs[name]))
    return footer


def _format_metric_row(metric: DownsampledSeries) -> list[str]:
    overall = metric.get_buckets(1)
    latest = (
        sanitize_text(metric.table.key, 60),
        format_number(metric.get_last("value")),
        f"{metric.get_last('step'):,.0f}",
    )
    extremes = (
        format_number(nan_to_none(overall.min("value")[0])),
        format_number(nan_to_none(overall.max("value")[0])),
    )
    return [*latest, *extremes]
