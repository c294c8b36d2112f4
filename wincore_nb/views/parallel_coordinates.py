"""Draws a sweep as parallel coordinates: a line for each run, across its hyperparameters and its metric."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from math import isfinite, log10
from typing import Any, NamedTuple

from wincore_nb.diagnostics.runs import run_table
from wincore_nb.diagnostics.runs.run_summary import RunListing, rank_listings
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.views.assets import load_macros
from wincore_nb.views.overlay_panels import get_run_color, select_charted_runs

_MIN_RUNS = 3
_MAX_AXES = 8
_MAX_TICKS = 8
_MIN_LOG_RATIO = 20
# In pixels. The plot is never scaled down, so that its text stays readable in a narrow window.
_HEIGHT, _TOP, _BOTTOM = 210, 34, 196
_LEFT_MARGIN, _RIGHT_MARGIN, _AXIS_SPACING, _MIN_SPAN = 90, 150, 150, 260


class _ParallelAxis(NamedTuple):
    """An axis's title, each run's height on it, and the heights and labels of its ticks, in pixels."""

    title: str
    heights: list[float]
    ticks: list[tuple[float, str]]


def _build_axis(title: str, values: Sequence[Any]) -> _ParallelAxis:
    """Scale numbers linearly or, if they span a wide range, logarithmically. Space other values evenly."""
    distinct = list(dict.fromkeys(values))
    if all(type(value) in (int, float) and isfinite(value) for value in distinct):
        distinct.sort()
        is_log = distinct[0] > 0 and distinct[-1] >= _MIN_LOG_RATIO * distinct[0]
        positions = [log10(value) if is_log else value for value in distinct]
        title += " (log)" * is_log
    else:
        distinct.sort(key=lambda value: (0, value, "") if type(value) in (int, float) else (1, 0, str(value)))
        positions = list(range(len(distinct)))
    span = positions[-1] - positions[0]
    heights = {
        value: round(_BOTTOM + (_TOP - _BOTTOM) * ((position - positions[0]) / span if span else 0.5), 1)
        for value, position in zip(distinct, positions, strict=True)
    }
    min_gap = (_BOTTOM - _TOP) / (_MAX_TICKS + 2)
    ticks = list[tuple[float, str]]()
    for value, height in heights.items():
        if height == _TOP or (height - _TOP >= min_gap and (not ticks or ticks[-1][0] - height >= min_gap)):
            ticks.append((height, run_table.format_config_value(value)))
    return _ParallelAxis(title, [heights[value] for value in values], ticks)


def render_parallel_coordinates(listings: Sequence[RunListing], metric: str) -> str:
    """Return the plot as an HTML image, or "" unless several runs differ in a hyperparameter."""
    ranking = rank_listings(listings, metric)
    charted = select_charted_runs(len(listings), ranking)
    ranking = [index for index in ranking if index in charted]
    ranked = [listings[index] for index in ranking]
    columns = list(run_table.select_config_columns(ranked).items())[: _MAX_AXES - 1]
    if len(ranked) < _MIN_RUNS or not columns:
        return ""
    best_values = [best.value for listing in ranked if (best := listing.find_best(metric))]
    axes = [_build_axis(sanitize_text(key, 22), values) for key, values in columns]
    axes.append(_build_axis(sanitize_text(run_table.describe_metric(metric), 26), best_values))
    span = max(_MIN_SPAN, _AXIS_SPACING * (len(axes) - 1))
    offsets = [round(_LEFT_MARGIN + span * i / (len(axes) - 1), 1) for i in range(len(axes))]
    lines = [
        (
            " ".join(f"{x:g},{axis.heights[rank]:g}" for x, axis in zip(offsets, axes, strict=True)),
            get_run_color(index),
        )
        for rank, index in enumerate(ranking)
    ]
    winner = axes[-1].heights[0], sanitize_text(ranked[0].name or ranked[0].id, 16)
    macros = load_macros("comparison.html")
    svg = macros.render_parallel_coordinates(
        (_LEFT_MARGIN + span + _RIGHT_MARGIN, _HEIGHT, _TOP, _BOTTOM),
        list(zip(offsets, axes, strict=True)),
        lines,
        winner,
    )
    return str(macros.render_plot_image(b64encode(str(svg).encode(errors="replace")).decode()))
