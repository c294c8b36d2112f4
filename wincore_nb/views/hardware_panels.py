"""Builds the charts and the table of a run's hardware samples."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle

import numpy as np

from wincore_nb.diagnostics.recording.hardware_monitor import build_device_table
from wincore_nb.diagnostics.rules.gpu_throttling import MIN_BUSY_PERCENT
from wincore_nb.hardware import describe_throttle_reasons
from wincore_nb.record import Buckets, DownsampledSeries, Record
from wincore_nb.record.schema import Array
from wincore_nb.results.result import Table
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

GIB = 2**30
_MIN_GAP_S = 5.0
_THROTTLE_COLORS = {"thermal": RED, "power cap": GREY}


def _select_main_gpu(record: Record) -> DownsampledSeries | None:
    """Return the samples of the training GPU, or None if the run trained without one.

    If the run does not name a device, return the first GPU, preferring one that is visible to CUDA.
    """
    samples = record.tables["hardware"]
    gpu = record.facts.get("gpu")
    if gpu is None and record.tables["steps"] and "gpu" in record.facts:
        return None
    keys_by_label = {
        device["label"]: key for key, device in record.facts.get("devices", {}).items() if key != "cpu"
    }
    visible_keys = (key for label, key in keys_by_label.items() if label.startswith("cuda:"))
    return samples.get(
        keys_by_label.get(f"cuda:{gpu}") or next(visible_keys, None) or next(iter(keys_by_label.values()), "")
    )


def build_line_traces(
    buckets: Buckets, x: Array, column: str, name: str, color: str, axis: int = 0
) -> list[PanelSeries]:
    """Return a line of `column`, or no trace if it has no values.

    Byte columns give each bucket's maximum in GiB, and other columns give its mean. The line is broken
    where sampling was paused.
    """
    is_bytes = column.endswith("_bytes")
    y = buckets.max(column) / GIB if is_bytes else buckets.mean(column)
    is_finite = np.isfinite(x) & np.isfinite(y)
    if not is_finite.any():
        return []
    x, y = x[is_finite], y[is_finite]
    intervals_s = buckets.min("time")[is_finite][1:] - buckets.max("time")[is_finite][:-1]
    if len(intervals_s) and intervals_s.max() > _MIN_GAP_S:  # a log may have a long regular interval
        gaps = np.flatnonzero(intervals_s > max(_MIN_GAP_S, 4 * np.median(intervals_s))) + 1
        x, y = np.insert(x, gaps, x[gaps]), np.insert(y, gaps, np.nan)
    return [PanelSeries("line" if len(x) > 1 else "points", name, color, x, y, axis=axis)]


def build_throttle_spans(samples: DownsampledSeries) -> list[PanelSeries]:
    """Return the intervals when clocks were throttled, with one trace per most severe reason.

    Throttle flags are ignored while the GPU is idle, when they do not affect performance.
    """
    buckets = samples.get_buckets(512)
    bits = np.where(
        buckets.max("utilization") < MIN_BUSY_PERCENT, 0, np.fmax(buckets.max("throttle_bits"), 0)
    )
    ends = buckets.max("time")
    edges, traces = np.append(buckets.min("time")[:1], ends), []
    reasons = {value: next(iter(describe_throttle_reasons(int(value))), "") for value in np.unique(bits)}
    for reason in sorted(set(reasons.values()) - {""}):
        is_throttled = np.isin(
            bits, [value for value, value_reason in reasons.items() if value_reason == reason]
        )
        changes = np.flatnonzero(np.diff(is_throttled, prepend=False, append=False))
        traces.append(PanelSeries("spans", reason, _THROTTLE_COLORS.get(reason, ORANGE), edges[changes]))
    return traces


def build_memory_chart(buckets: Buckets, x: Array, is_gpu: bool) -> tuple[str, list[PanelSeries], list[Axis]]:
    """Return the title, traces and axes for VRAM and temperature, or for RAM and CPU utilization."""
    if is_gpu:
        traces = build_line_traces(buckets, x, "used_bytes", "GPU total", PURPLE)
        traces += build_line_traces(buckets, x, "process_bytes", "tensors", BLUE)
        temperature = build_line_traces(buckets, x, "temperature_c", "temperature", ORANGE, axis=1)
        axes = [Axis("GiB", low=0), Axis("°C", low=20, high=100)]
        return "VRAM and temperature" if temperature else "VRAM", traces + temperature, axes
    traces = build_line_traces(buckets, x, "process_bytes", "process RAM", PURPLE)
    traces += build_line_traces(buckets, x, "utilization", "CPU", GREEN, axis=1)
    # Steady RAM is drawn at the top of the chart, where a CPU at 100% would cover it.
    return "RAM and CPU", traces, [Axis("GiB", low=0), Axis("%", low=0, high=125)]


def build_memory_panels(record: Record, points: int) -> Iterator[Panel]:
    """Yield the memory chart of the device that trains, by step, if the run has steps and samples."""
    optimizers = record.get_current_optimizers()
    gpu = _select_main_gpu(record)
    if optimizers and (main_device := gpu or record.tables["hardware"].get("cpu")):
        buckets = main_device.get_buckets(points // 3)
        steps = optimizers[0].get_buckets(points // 3)
        times, step_numbers = (
            np.concatenate([[optimizers[0].get_first(column)], steps.max(column)])
            for column in ("time", "step")
        )
        x = np.interp(buckets.mean("time"), times, step_numbers, np.nan)
        title, traces, axes = build_memory_chart(buckets, x, gpu is not None)
        yield Panel("memory", title, "step", traces, axes)


def build_hardware_panels(record: Record, points: int) -> Iterator[Panel]:
    """Yield the hardware charts by time. If the run has steps, they go in the Hardware tab."""
    gpu = _select_main_gpu(record)
    host = record.tables["hardware"].get("cpu")
    optimizers = record.get_current_optimizers()
    tab = "Hardware" if optimizers else None
    points //= 3
    if gpu:
        buckets = gpu.get_buckets(points)
        x = buckets.mean("time")
        if not optimizers:
            title, traces, axes = build_memory_chart(buckets, x, True)
            yield Panel("vram", title, "second", traces, axes)
        traces = build_line_traces(buckets, x, "utilization", "utilization", GREEN)
        traces += build_line_traces(buckets, x, "power_w", "power", ORANGE, axis=1)
        traces += build_throttle_spans(gpu) if traces else []
        yield Panel("load", "GPU load", "second", traces, [Axis("%", low=0, high=105), Axis("W", low=0)], tab)
    if not optimizers and (
        other_gpus := [s for key, s in record.tables["hardware"].items() if key != "cpu" and s is not gpu]
    ):
        traces = []
        for color, samples in zip(cycle(SERIES_COLORS), other_gpus[:7]):
            buckets = samples.get_buckets(points)
            traces += build_line_traces(
                buckets, buckets.mean("time"), "utilization", samples.table.key, color
            )
        yield Panel("others", "Utilization of other GPUs", "second", traces, [Axis("%", low=0, high=105)])
    if host and (gpu or not optimizers):
        buckets = host.get_buckets(points)
        title, traces, axes = build_memory_chart(buckets, buckets.mean("time"), False)
        yield Panel("host", title, "second", traces, axes, tab)


def build_hardware_table(record: Record, max_rows: int) -> Table:
    """Build a table of the latest sample of each device."""
    devices = record.facts.get("devices", {})
    tables = record.tables["hardware"]
    return build_device_table(
        [(devices[key], samples.get_last) for key, samples in tables.items() if key in devices][:max_rows]
    )
