"""Renders a panel as an SVG image, which needs no script or kernel and suits any theme."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from math import ceil, floor, log10

import numpy as np

from wincore_nb.record.schema import Array
from wincore_nb.views.assets import load_macros
from wincore_nb.views.panel import Axis, EpochScale, Panel, PanelSeries, compute_finite_range

# Margins and text metrics, in pixels.
_LEFT, _TOP = 54, 8
_CHARACTER_WIDTH, _LINE_HEIGHT = 5.8, 11
_TITLE_CHARACTER_WIDTH, _CAPTION_LINE_HEIGHT, _LEGEND_KEY_WIDTH = 7.6, 17, 24
_STAR_PATH = "m0,-7 2,4.5 4.7,.4 -3.6,3.1 1.1,4.7 -4.2,-2.5 -4.2,2.5 1.1,-4.7 -3.6,-3.1 4.7,-.4z"


def _round_spacing(min_spacing: float) -> float:
    """Round `min_spacing` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** floor(log10(min_spacing))
    return power * next(factor for factor in (1, 2, 5, 10) if factor * power >= min_spacing * 0.999)


class _AxisScale:
    """Maps data values to pixel coordinates between `start` and `end`.

    Where `axis` has no limit, the range of `arrays` is used, padded by the fraction `margin`.
    """

    def __init__(self, axis: Axis, arrays: list[Array], start: int, end: int, margin: float) -> None:
        self._axis, self._start, self._end = axis, start, end
        low, high = compute_finite_range([self._apply_transform(array) for array in arrays]) or (0.0, 1.0)
        padding = (high - low) * margin or abs(high) * 0.1 or 1.0
        self._low = low - padding if axis.low is None else axis.low
        self._high = max(high + padding if axis.high is None else axis.high, np.nextafter(self._low, np.inf))

    def _apply_transform(self, values: Array) -> Array:
        values = np.clip(values, -1e300, 1e300)
        return np.log10(values) if self._axis.log else values

    def __call__(self, values: Array) -> Array:
        fraction = np.clip((self._apply_transform(values) - self._low) / (self._high - self._low), 0, 1)
        return np.asarray(self._start + fraction * (self._end - self._start)).round(1)

    def compute_ticks(self, count: int) -> list[tuple[float, str]]:
        """Return the pixel position and label of about `count` ticks at round values."""
        spacing = _round_spacing(max((self._high - self._low) / count, 1e-300))
        spacing = max(spacing, 1) if self._axis.log else spacing
        is_narrow_log_range = self._axis.log and self._high - self._low < 2.5
        values = (
            spacing
            * np.arange(ceil(self._low / spacing), floor(self._high / spacing) + 1, dtype=float)[: 2 * count]
        )
        values = 10.0**values if self._axis.log else values
        if is_narrow_log_range:  # too few powers of ten, so also use their multiples of 2 and 5
            values = np.outer(10.0 ** np.arange(floor(self._low), ceil(self._high)), (1, 2, 5)).ravel()
            values = values[(np.log10(values) >= self._low) & (np.log10(values) <= self._high)]
        texts = [f"{v:,.0f}" if 1000 <= abs(v) < 1e8 else f"{v:.4g}" for v in values]
        return [
            (position, f"{text} {self._axis.unit}")
            for position, text in zip(self(values).tolist(), texts, strict=True)
        ]


def _format_points(x: Array, y: Array) -> str:
    """Format coordinates for an SVG path, omitting points whose y is NaN."""
    return " ".join(f"{a:g},{b:g}" for a, b in zip(x.tolist(), y.tolist(), strict=True) if b == b)


def _format_markers(x: Array, y: Array, marker_path: str) -> str:
    """Return SVG path data that repeats the relative `marker_path` at each finite point."""
    points = zip(x.tolist(), y.tolist(), strict=True)
    return "".join(f"M{a:g},{b:g}{marker_path}" for a, b in points if a == a and b == b)


def _format_vertical_lines(x: Array, start: Array, end: Array) -> str:
    lines = zip(x.tolist(), start.tolist(), end.tolist(), strict=True)
    return "".join(f"M{position:g},{low:g}V{high:g}" for position, low, high in lines if low != high)


def _format_path(trace: PanelSeries, x: Array, scale: _AxisScale, base: Array | None, bottom: int) -> str:
    """Return the SVG path data of `trace`. `base` is the top of the traces that it is stacked on."""
    if trace.kind == "spans":
        return "".join(f"M{a:g},{_TOP}H{b:g}V{bottom}H{a:g}Z" for a, b in x.reshape(-1, 2).tolist())
    if trace.y is None:
        return "".join(f"M{position:g},{_TOP}V{bottom}" for position in x.tolist())
    if base is not None and trace.kind == "area":
        return f"M{_format_points(x, scale(base + trace.y))} {_format_points(x[::-1], scale(base[::-1]))}Z"
    if base is not None:
        return _format_vertical_lines(x, scale(base), scale(base + trace.y))
    if trace.kind in ("dots", "best"):
        return _format_markers(x, scale(trace.y), _STAR_PATH if trace.kind == "best" else "h0")
    y = scale(trace.y)
    if trace.top is not None and trace.has_gaps:  # a fill would cover steps that were not measured
        return _format_vertical_lines(x, y, scale(trace.top))
    if trace.top is not None:
        return f"M{_format_points(x, y)} {_format_points(x[::-1], scale(trace.top[::-1]))}Z"
    breaks = np.flatnonzero(np.isnan(y))
    segments = filter(None, map(_format_points, np.split(x, breaks), np.split(y, breaks)))
    return "".join(f"M{segment}{'' if ' ' in segment else 'h0'}" for segment in segments)


def _position_labels(points: list[tuple[float, float, str]], right: int) -> list[tuple[float, float, str]]:
    """Position each label beside its point without overlaps, and omit labels that do not fit."""
    occupied_boxes = [(x - 3, x + 3, y + 3.5) for x, y, _ in points]
    labels = []
    for x, y, text in (point for point in points if point[2]):
        width = len(text) * _CHARACTER_WIDTH
        for baseline, left in product((y + 3.5, y - 8, y + 15), (x + 7, x - 7 - width)):
            is_free = all(
                left > box_right or left + width < box_left or abs(baseline - box_baseline) >= _LINE_HEIGHT
                for box_left, box_right, box_baseline in occupied_boxes
            )
            if is_free and left >= _LEFT and left + width <= right and baseline >= _TOP:
                occupied_boxes.append((left, left + width, baseline))
                labels.append((round(left, 1), baseline, text))
                break
    return labels


def _position_legend(
    title: str, traces: list[PanelSeries], width: int
) -> list[tuple[float, int, PanelSeries]]:
    """Return the left edge and baseline of each legend entry, which follow the title and wrap at `width`."""
    left = 28 + len(title) * _TITLE_CHARACTER_WIDTH
    baseline = _CAPTION_LINE_HEIGHT - 4
    entries = []
    for trace in traces:
        entry_width = _LEGEND_KEY_WIDTH + len(trace.name) * _CHARACTER_WIDTH
        if left + entry_width > width:
            left, baseline = 6, baseline + _CAPTION_LINE_HEIGHT
        entries.append((round(left, 1), baseline, trace))
        left += entry_width
    return entries


def _compute_epoch_ticks(
    epoch_scale: EpochScale, x_scale: _AxisScale, step_range: tuple[float, float]
) -> list[tuple[float, str]]:
    """Return the pixel position and label of a few whole epochs that ended within `step_range`."""
    steps, epochs = epoch_scale.steps, epoch_scale.epochs
    low, high = np.interp(np.add(step_range, (-0.5, 0.5)), steps, epochs)
    first, last = max(0, ceil(low)), floor(high)
    spacing = _round_spacing(max(1, (last + 1 - first) / 6))
    values = np.arange(ceil(first / spacing) * spacing, last + 1, spacing)
    positions = x_scale(np.interp(values, epochs, steps)).tolist()
    return [(position, f"epoch {value:,.0f}") for position, value in zip(positions, values, strict=True)]


def render_svg(
    panel: Panel, x_axis: Axis | None = None, wide: bool = False, epoch_scale: EpochScale | None = None
) -> str:
    """Render `panel` as an SVG document, with its title and legend, which an untrusted notebook then keeps.

    Args:
        panel: The chart.
        x_axis: An axis that replaces `panel.x`. The image is then taller, with the axis unit as a title
            below.
        wide: Whether to use the full width of the card instead of half.
        epoch_scale: Labels a step axis with a second row of ticks, in epochs.
    """
    panel = replace(panel, traces=[t for t in panel.traces if t.kind != "bar" or np.any(t.y)] or panel.traces)
    width, height = (1040, 330) if wide else (520, 280) if x_axis else (520, 170)
    right, bottom = (width - 24, height - 38) if x_axis else (width - 54, height - 22)
    horizontal_axis = Axis(log=x_axis.log) if x_axis else Axis("s" if panel.x == "second" else "")
    with np.errstate(all="ignore"):
        x_scale = _AxisScale(horizontal_axis, [trace.x for trace in panel.traces], _LEFT, right, 0.02)
        scales = {}
        for i, axis in enumerate(panel.axes):
            if traces := [trace for trace in panel.traces if trace.axis == i]:
                arrays = [array for trace in traces for array in (trace.y, trace.top) if array is not None]
                scales[i] = _AxisScale(axis, arrays, bottom, _TOP, 0.06)
        shapes: list[tuple[str, str, str, float, bool]] = []
        stack_top, points = None, list[tuple[float, float, str]]()
        for trace in panel.traces:
            x, base, scale = x_scale(trace.x), None, scales[trace.axis]
            if trace.kind in ("bar", "area") and trace.y is not None:
                base = np.zeros(len(x)) if stack_top is None else stack_top
                stack_top = base + trace.y
            if trace.labels and trace.y is not None:
                points += zip(x.tolist(), scale(trace.y).tolist(), trace.labels, strict=False)
            bar_width = round(min(24.0, 0.8 * (right - _LEFT) / len(x)), 1)
            path = _format_path(trace, x, scale, base, bottom)
            shapes.append((trace.kind, trace.color, path, bar_width, trace.has_gaps))
            if trace.y is not None and trace.kind != "band" and (trace.has_gaps or trace.kind == "points"):
                shapes.append(("markers", trace.color, _format_markers(x, scale(trace.y), "h0"), 0, False))
        y_ticks = {i: scale.compute_ticks(6 if x_axis else 4) for i, scale in scales.items()}
        x_ticks = [x_scale.compute_ticks(6)]
        x_label = x_axis.unit if x_axis else ""
        if epoch_scale and panel.x == "step" and (span := compute_finite_range([t.x for t in panel.traces])):
            x_ticks.append(_compute_epoch_ticks(epoch_scale, x_scale, span))
            height += _LINE_HEIGHT + 2
        legend = _position_legend(panel.title, panel.list_legend_traces(), width)
        caption = panel.title, legend, legend[-1][1] + 4 if legend else _CAPTION_LINE_HEIGHT
        box = (width, height, _LEFT, right, bottom)
        labels = _position_labels(points, width)
        return str(
            load_macros("chart.svg").render_chart(box, caption, x_ticks, y_ticks, shapes, labels, x_label)
        )
