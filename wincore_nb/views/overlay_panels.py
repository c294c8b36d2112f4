"""Builds charts that overlay several runs or trials: one for each metric."""

from __future__ import annotations

import colorsys
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from wincore_nb.record import DownsampledSeries
from wincore_nb.record.metric_names import VALIDATION_LOSS, find_validation_loss, infer_mode
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.views.panel import SERIES_COLORS, Axis, Panel, PanelSeries, select_value_axis
from wincore_nb.views.training_panels import build_band_traces, compute_step_positions

MAX_LEGEND_ENTRIES = 12
_MAX_CHARTED_RUNS = 100
_MIN_POINTS_PER_RUN = 12
MAX_LABEL_LENGTH = 28
_GOLDEN_ANGLE_TURNS = 0.381966
# Hugging Face Trainer's timers and counters, whose seven charts would repeat that of the step time.
_TRAINER_COUNTER = re.compile(r".+[_/](runtime|(samples|steps)_per_second)|(train/)?total_flos")
# The title, scale and unit of each charted column of the steps table.
_STEP_CHARTS = {
    "loss": ("Training loss", 1.0, ""),
    "grad_norm": ("Gradient norm", 1.0, ""),
    "step_s": ("Step time", 1e3, "ms"),
    "vram_bytes": ("VRAM between steps", 2**-30, "GiB"),
    "ram_bytes": ("RAM", 2**-30, "GiB"),
}


class ChartedRun(NamedTuple):
    """The series of one run or trial. `label` is "" for a run that has no legend entry."""

    label: str
    color: str
    steps: DownsampledSeries | None
    metrics: Mapping[str, DownsampledSeries]


def get_run_color(index: int) -> str:
    """Return the color of the run at `index`, which is the same in all of its charts."""
    if index < len(SERIES_COLORS):
        return SERIES_COLORS[index]
    lightness = 0.52 if index % 2 else 0.7
    channels = colorsys.hls_to_rgb((0.26 + index * _GOLDEN_ANGLE_TURNS) % 1, lightness, 0.6)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def select_charted_runs(run_count: int, ranking: Sequence[int]) -> dict[int, bool]:
    """Return the indices of the runs to draw, each with whether it is in the legend. The best come first."""
    order = list(dict.fromkeys([*ranking, *reversed(range(run_count))]))[:_MAX_CHARTED_RUNS]
    return {index: index in order[:MAX_LEGEND_ENTRIES] for index in sorted(order)}


def build_run_traces(
    run: ChartedRun, points: int, columns: Sequence[str], is_zoomable: bool = False
) -> dict[str, list[PanelSeries]]:
    """Return a line for each of the step `columns` and each metric, by column or by "metric:NAME".

    `is_zoomable` says that the dashboard's step index has the run's steps table, as it has a trial's.
    """
    loss_name = find_validation_loss(run.metrics)  # frameworks differ in its name
    sources = {column: (run.steps, column) for column in columns if run.steps} | {
        f"metric:{VALIDATION_LOSS if name == loss_name else name}": (series, "value")
        for name, series in run.metrics.items()
    }
    traces = {}
    for key, (series, column) in sources.items():
        buckets = series.get_buckets(max(_MIN_POINTS_PER_RUN, points))
        label = sanitize_text(run.label, MAX_LABEL_LENGTH)
        is_noisy = column in ("loss", "step_s")
        lines = build_band_traces(
            buckets, compute_step_positions(buckets), column, label, run.color, is_noisy
        )
        scale = _STEP_CHARTS[column][1] if column in _STEP_CHARTS else 1.0
        traces[key] = [
            replace(line, y=line.y * scale, source=line.source if is_zoomable and column == "loss" else None)
            for line in lines[1:]
            if line.y is not None
        ]
    return traces


def _select_axis(lines: list[PanelSeries], unit: str) -> Axis:
    """Return an axis from zero for a quantity with a `unit`, unless a warm-up step requires a log axis."""
    axis = select_value_axis(lines)
    return replace(axis, unit=unit, low=0 if unit and not axis.log else None)


def build_overlay_panels(
    traces_by_run: Sequence[Mapping[str, list[PanelSeries]]], ranking_metric: str, max_metric_count: int
) -> list[Panel]:
    """Build the chart of the training loss, those of the metrics, and those of the other step columns."""
    merged: dict[str, list[PanelSeries]] = {}
    for traces in traces_by_run:
        for key, lines in traces.items():
            merged.setdefault(key, []).extend(lines)
    metric_names = [key.removeprefix("metric:") for key in merged if key not in _STEP_CHARTS and merged[key]]
    metric_names = [
        name for name in metric_names if name == ranking_metric or not _TRAINER_COUNTER.fullmatch(name)
    ]
    metric_names.sort(
        key=lambda name: (name != ranking_metric, name != VALIDATION_LOSS, not infer_mode(name))
    )
    step_panels = [
        Panel(column, title, "step", lines, [_select_axis(lines, unit)])
        for column, (title, _, unit) in _STEP_CHARTS.items()
        if (lines := merged.get(column, []))
    ]
    metric_panels = []
    for index, name in enumerate(metric_names[:max_metric_count]):
        lines = merged[f"metric:{name}"]
        title = sanitize_text(name, 48)
        metric_panels.append(Panel(f"metric{index}", title, "step", lines, [select_value_axis(lines)]))
    return [*step_panels[:1], *metric_panels, *step_panels[1:]]
