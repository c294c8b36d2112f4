"""Builds the `%gpu` dashboard, which charts every GPU and the host."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np

from wincore_nb.diagnostics.recording.hardware_monitor import HardwareMonitor, HardwareState
from wincore_nb.record import DownsampledSeries
from wincore_nb.record.schema import Array
from wincore_nb.views.assets import load_macros
from wincore_nb.views.dashboard import Dashboard
from wincore_nb.views.hardware_panels import GIB, build_line_traces, build_memory_chart, build_throttle_spans
from wincore_nb.views.panel import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    SERIES_COLORS,
    Axis,
    Panel,
    PanelSeries,
)

_MAX_POINTS = 300
_PERCENT_AXIS = Axis("%", low=0, high=105)


def _build_threshold_line(
    x: Array, value: float | None, name: str, color: str, axis: int = 0
) -> list[PanelSeries]:
    """Return a horizontal dotted line at `value`, or no trace if `value` is unknown."""
    return [PanelSeries("dotted", name, color, x[[0, -1]], np.full(2, value), axis=axis)] if value else []


def _build_temperature_axis(slowdown_c: float | None) -> Axis:
    return Axis("°C", low=20, high=max(100, (slowdown_c or 0) + 5))


def _build_gpu_panels(
    state: HardwareState, key: str, samples: DownsampledSeries, points: int
) -> Iterator[Panel]:
    """Yield the temperature, memory, utilization, power and clock charts of the GPU `key`."""
    device = state.devices[key]
    buckets = samples.get_buckets(points)
    x, spans = buckets.mean("time"), build_throttle_spans(samples)

    def create_panel(name: str, title: str, traces: list[PanelSeries], *axes: Axis) -> Panel:
        return Panel(f"{name}-{key}", title, "second", traces, list(axes))

    if temperature := build_line_traces(buckets, x, "temperature_c", "Temperature", ORANGE):
        limit = _build_threshold_line(x, device["slowdown_c"], f"throttles at {device['slowdown_c']} °C", RED)
        yield create_panel(
            "heat", "Temperature", temperature + limit, _build_temperature_axis(device["slowdown_c"])
        )
    used, reserved, allocated = (
        np.fmax(buckets.max(f"{n}_bytes"), 0) / GIB for n in ("used", "reserved", "process")
    )
    parts = {
        "tensors": (BLUE, allocated),
        "allocator cache": (PURPLE, reserved - allocated),
        "other": (GREY, used - reserved),
    }
    if areas := [
        PanelSeries("area", name, color, x, y.clip(0)) for name, (color, y) in parts.items() if (y > 0).any()
    ]:
        total = np.fmax(samples.get_last("total_bytes") / GIB, reserved.max())
        title = "Unified memory" if device["unified"] else "VRAM"
        yield create_panel(
            "vram", title, areas, Axis("GiB", low=0, high=float(max(total, used.max())) * 1.02)
        )
    if utilization := build_line_traces(buckets, x, "utilization", "Utilization", GREEN):
        yield create_panel("load", "Utilization", utilization, _PERCENT_AXIS)
    if power := build_line_traces(buckets, x, "power_w", "Power", ORANGE):
        limit = _build_threshold_line(
            x, device["power_limit_w"], f"limit {device['power_limit_w'] or 0:.0f} W", RED
        )
        yield create_panel("power", "Power", power + limit, Axis("W", low=0))
    clocks = build_line_traces(buckets, x, "clock_mhz", "SM", BLUE) + build_line_traces(
        buckets, x, "memory_clock_mhz", "memory", PURPLE
    )
    if clocks or spans:
        yield create_panel("clocks", "Clocks and throttling", clocks + spans, Axis("MHz", low=0))


def _build_overview_panels(
    state: HardwareState, series_by_device: dict[str, DownsampledSeries], points: int
) -> Iterator[Panel]:
    """Yield four charts that each have one line per GPU."""
    slowdown_c = min(filter(None, (state.devices[key]["slowdown_c"] for key in state.gpu_keys)), default=None)
    charts = {
        "temperature_c": ("Temperature", _build_temperature_axis(slowdown_c)),
        "used_bytes": ("VRAM", Axis("GiB", low=0)),
        "utilization": ("Utilization", _PERCENT_AXIS),
        "power_w": ("Power", Axis("W", low=0)),
    }
    for column, (title, axis) in charts.items():
        traces = []
        for color, key in zip(cycle(SERIES_COLORS), state.gpu_keys):
            buckets = series_by_device[key].get_buckets(points)
            name = state.devices[key]["label"].removeprefix("cuda:")  # so that eight fit in the legend
            traces += build_line_traces(buckets, buckets.mean("time"), column, name, color)
        if traces and column == "temperature_c":
            traces += _build_threshold_line(traces[0].x, slowdown_c, "slowdown", RED)
        yield Panel(column, title, "second", traces, [axis])


def build_hardware_dashboard(monitor: HardwareMonitor, points: int) -> Dashboard:
    """Build the dashboard of `monitor`, with at most about `points` points per chart.

    A single GPU's charts are in the main grid. With several GPUs, the main grid has overview charts,
    and each GPU has a tab.
    """
    state = monitor.get_state()
    macros = load_macros("components.html")
    series_by_device = {key: DownsampledSeries(rows.table, 1024) for key, rows in state.samples.items()}
    for key, series in series_by_device.items():
        series.append(state.samples[key].values)
    is_multi_gpu = len(state.gpu_keys) > 1
    points = max(20, min(points // 2, _MAX_POINTS) // max(1, len(state.gpu_keys) // 3))
    panels = list(_build_overview_panels(state, series_by_device, points)) if is_multi_gpu else []
    tabs = {"Devices": str(macros.render_table(state.build_device_table()))}
    if (processes := state.build_process_table()).rows:
        tabs["Processes"] = str(macros.render_table(processes))
    with np.errstate(all="ignore"):
        for key in state.gpu_keys:
            tab = state.devices[key]["label"] if is_multi_gpu else None
            panels += [
                replace(panel, tab=tab)
                for panel in _build_gpu_panels(state, key, series_by_device[key], points)
            ]
            tabs |= {tab: ""} if tab else {}
    if host := series_by_device.get("cpu"):
        buckets = host.get_buckets(points)
        title, traces, axes = build_memory_chart(buckets, buckets.mean("time"), False)
        traces += build_line_traces(buckets, buckets.mean("time"), "used_bytes", "system RAM in use", GREY)
        panels.append(Panel("host", title, "second", traces, axes, "Devices" if is_multi_gpu else None))
    message = state.build_message()
    header_html = macros.render_hardware_header(
        "running" if state.is_running else "stopped", state.build_figures(), message.level, message.text
    )
    footer_html = tabs["Devices"] + tabs.get("Processes", "")
    visible_panels = [panel for panel in panels if panel.traces]
    return Dashboard(
        str(header_html + macros.render_notes(state.notes)),
        visible_panels,
        tabs,
        footer_html,
        lambda: str(state),
    )
