"""Builds the charts of a run's optimizer steps: loss, gradients, step time, layers and metrics."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from math import ceil

import numpy as np

from wincore_nb.diagnostics import Issue
from wincore_nb.record import Buckets, DownsampledSeries, Record
from wincore_nb.record.best_metric import find_best
from wincore_nb.record.metric_names import find_validation_loss, is_validation_loss, is_validation_metric
from wincore_nb.record.run_config import get_loss_label
from wincore_nb.record.schema import PHASE_COLUMNS, Array
from wincore_nb.record.step_index import CHARTED_COLUMNS
from wincore_nb.results.formatting import format_number, sanitize_text
from wincore_nb.views.panel import (
    BLUE,
    GREY,
    PHASE_COLORS,
    RED,
    SERIES_COLORS,
    Axis,
    EpochScale,
    Panel,
    PanelSeries,
    SeriesSource,
    compute_finite_range,
    select_value_axis,
)

# If the mean step is this many times as long as the timed ones, their phases do not explain it.
_MAX_UNTIMED_SLOWDOWN = 2
_MAX_OPTIMIZERS = 4
_MAX_VALIDATION_LOSSES = 2
_MAX_EPOCH_KNOTS = 64
_MIN_METRIC_POINTS = 24
_MAX_SHARED_AXIS_RATIO = 5
_MAX_LAYER_ROWS = 24
_MAX_NAME_LENGTH = 36


def compute_step_positions(buckets: Buckets) -> Array:
    """Return each bucket's step number, or a running count if step numbers restart, as in each epoch."""
    return buckets.mean_steps if buckets.are_steps_ascending else np.cumsum(buckets.count("step")) - 1


def _get_source(buckets: Buckets, column: str, scale: float = 1.0) -> SeriesSource | None:
    """Return the source of the detail of `column`, or None if its x positions are not step numbers."""
    table = buckets.table
    return SeriesSource(table.kind, table.key, column, scale) if buckets.are_steps_ascending else None


def build_epoch_scale(record: Record) -> EpochScale | None:
    """Return the epochs of the newest optimizer, or None if it has not finished one."""
    series = next(iter(record.get_current_optimizers()), None)
    if series is None or "epoch" not in series.table.index or not series.count_values("epoch"):
        return None
    buckets = series.get_buckets(2048)
    low = buckets.min("epoch")
    high = buckets.max("epoch")
    mean = buckets.mean("epoch")
    steps, epochs = buckets.mean_steps, mean
    if not buckets.are_steps_ascending:
        return None
    if not (np.nan_to_num(high) % 1).any():  # whole numbers: find the last step of each bucket's first epoch
        row_count, span = buckets.count("epoch"), high - low
        first_epoch_rows = np.where(span == 1, row_count * (high - mean), row_count / (span + 1))
        ends_epoch = (span > 0) | (np.diff(low, append=np.nan) > 0)
        end_steps = np.where(span > 0, buckets.min("step") + first_epoch_rows - 1, buckets.max("step"))
        steps = np.array([series.get_first("step") - 1, *end_steps[ends_epoch]])
        epochs = np.array([series.get_first("epoch") - 1, *low[ends_epoch]])
    is_ascending = epochs > np.fmax.accumulate(np.array([-np.inf, *epochs[:-1]]))
    indices = np.flatnonzero(is_ascending & np.isfinite(epochs))
    if len(indices) < 2:
        return None
    indices = np.unique([*indices[:: ceil(len(indices) / _MAX_EPOCH_KNOTS)], indices[-1]])
    steps, epochs = steps[indices], epochs[indices]
    # One more point covers the epoch in progress, on the assumption that it is as long as the last.
    extension = 1 + (series.get_last("step") - steps[-1]) / (steps[-1] - steps[-2])
    return EpochScale(*(np.append(v, v[-1] + extension * (v[-1] - v[-2])) for v in (steps, epochs)))


def list_metrics(record: Record) -> list[DownsampledSeries]:
    """Return the run's metrics: the validation loss, then other validation metrics, then the rest."""
    metrics = record.tables["metrics"]
    main_name = find_validation_loss(metrics)
    names = sorted(metrics, key=lambda name: (name != main_name, not is_validation_metric(name)))
    return [metrics[name] for name in names]


def build_result_panels(
    record: Record, issues: list[Issue], points: int, max_metrics: int
) -> Iterator[Panel]:
    """Yield the loss chart and up to `max_metrics` metric charts, with at most about `points` points each."""
    metrics = list_metrics(record)
    if optimizers := list(record.tables["steps"].values())[-_MAX_OPTIMIZERS:]:
        losses = [metric for metric in metrics if is_validation_loss(metric.table.key)][
            :_MAX_VALIDATION_LOSSES
        ]
        metrics = [metric for metric in metrics if metric not in losses]
        panel = _build_loss_panel(record, optimizers, losses, points)
        yield _add_issue_markers(panel, issues, ("loss_spike", "loss_diverging"))
    metrics = metrics[:max_metrics]
    metric_points = max(_MIN_METRIC_POINTS, points // max(5, len(metrics)))
    for (i, metric), color in zip(enumerate(metrics), cycle(SERIES_COLORS), strict=False):
        traces = _build_metric_traces(metric, color, metric_points)
        title = sanitize_text(metric.table.key, _MAX_NAME_LENGTH)
        if is_validation_metric(metric.table.key):
            traces += _build_best_marker(record, metric.table.key, color)
        yield Panel(f"metric{i}", title, "step", traces, [select_value_axis(traces)], tab="Metrics")


def build_optimizer_panels(
    record: Record, optimizers: list[DownsampledSeries], issues: list[Issue], points: int
) -> Iterator[Panel]:
    """Yield the gradient chart of the newest `optimizers`, and the chart of step time."""
    if not (optimizers := optimizers[-_MAX_OPTIMIZERS:]):
        return
    panel = _build_gradient_panel([series.get_buckets(points // len(optimizers)) for series in optimizers])
    yield _add_issue_markers(panel, issues, ("grad_norm_explosion", "grad_norm_vanishing"))
    yield _build_step_time_panel(record.get_current_optimizers(), min(points // 4, 120))


def build_layer_panels(record: Record, points: int) -> Iterator[Panel]:
    """Yield the heat map of the current optimizer's layers, if their gradient norms were recorded."""
    for series in record.get_current_optimizers()[:1]:
        if layers := record.tables["layers"].get(series.table.key):
            yield _build_layer_panel(layers, 16 if points < 400 else 64)


def build_band_traces(
    buckets: Buckets, x: Array, column: str, name: str, color: str, smooth: bool
) -> list[PanelSeries]:
    """Return a min-max band of `column`, which preserves spikes, and a line through its mean.

    Return no traces if the column has no values. `smooth` applies a Hann window to the line.
    """
    count = buckets.count(column)
    has_values = count > 0
    if not has_values.any():
        return []
    total, low, high = buckets.sum(column), buckets.min(column), buckets.max(column)
    has_gaps = False
    if not has_values.all():
        x, count, total, low, high = (array[has_values] for array in (x, count, total, low, high))
        has_gaps = bool((np.diff(np.flatnonzero(has_values)) > 1).any())
    if is_smoothed := smooth and len(x) > 20:
        weights = np.hanning(2 * ceil(len(x) / 50) + 3)
        total, count = np.convolve(total, weights, "same"), np.convolve(count, weights, "same")
    source = _get_source(buckets, column) if column in CHARTED_COLUMNS[buckets.table.kind] else None
    line = PanelSeries(
        "line" if len(x) > 1 else "points",
        name,
        color,
        x,
        total / count,
        source=source,
        is_smoothed=is_smoothed,
        has_gaps=has_gaps,
    )
    return [replace(line, kind="band", y=low, top=high), line]


def _build_markers(
    x: Array, flagged: Array, name: str, color: str, source: SeriesSource | None = None
) -> list[PanelSeries]:
    return [PanelSeries("marks", name, color, x[flagged > 0], source=source)] if (flagged > 0).any() else []


def _add_issue_markers(panel: Panel, issues: list[Issue], codes: tuple[str, ...]) -> Panel:
    """Mark the steps of warnings and critical issues with one of `codes` on `panel`, and return it."""
    if steps := [float(issue.step) for issue in issues if issue.code in codes and issue.severity != "info"]:
        panel.traces.append(PanelSeries("marks", "issue", PHASE_COLORS["data"], np.array(steps)))
    return panel


def _build_best_marker(record: Record, metric_name: str, color: str) -> list[PanelSeries]:
    if (best := find_best(record, metric_name)) is None:
        return []
    position = best.format_position(record.metric_extremes[best.name].last)
    name = f"best {format_number(best.value)}, {position}"
    return [PanelSeries("best", name, color, np.array([float(best.step)]), np.array([best.value]))]


def _build_loss_panel(
    record: Record, optimizers: list[DownsampledSeries], metrics: list[DownsampledSeries], points: int
) -> Panel:
    """Build the chart of the training loss of `optimizers` and the validation losses `metrics`."""
    traces: list[PanelSeries] = []
    marks: list[PanelSeries] = []
    for color, series in zip(SERIES_COLORS, optimizers, strict=False):
        buckets = series.get_buckets(points // len(optimizers))
        key = series.table.key
        x = compute_step_positions(buckets)
        name = sanitize_text(key, _MAX_NAME_LENGTH) if len(optimizers) > 1 else get_loss_label(record, key)
        traces += build_band_traces(buckets, x, "loss", name, color, smooth=True)
        source = _get_source(buckets, "loss_nonfinite")
        marks += _build_markers(x, buckets.sum("loss_nonfinite"), "" if marks else "NaN or Inf", RED, source)
    validation_traces: list[PanelSeries] = []
    for color, metric in zip(SERIES_COLORS[len(optimizers) :], metrics, strict=False):
        validation_traces += _build_metric_traces(metric, color, points // 5)
        validation_traces += (
            _build_best_marker(record, metric.table.key, color) if metric is metrics[0] else []
        )
    axes = _select_loss_axes(traces, validation_traces)
    for trace in validation_traces if len(axes) > 1 else ():
        trace.axis = 1
        trace.name += " (right axis)" if trace.kind in ("line", "points") else ""
    title = "Training and validation loss" if metrics else "Loss"
    return Panel("loss", title, "step", traces + validation_traces + marks, axes)


def _select_loss_axes(training: list[PanelSeries], validation: list[PanelSeries]) -> list[Axis]:
    """Return a shared axis that suits the validation loss, or one axis each if sharing would flatten it."""
    if not validation:
        return [select_value_axis(training)]
    training_range, validation_range = (
        compute_finite_range([array for t in traces for array in (t.y, t.top) if array is not None])
        for traces in (training, validation)
    )
    if not (training_range and validation_range):
        return [select_value_axis(training + validation)]
    validation_axis = select_value_axis(validation)
    training_size, validation_size = (max(map(abs, limits)) for limits in (training_range, validation_range))
    if validation_axis.log:
        return [select_value_axis(training + validation)]
    if validation_size / _MAX_SHARED_AXIS_RATIO <= training_size <= validation_size * _MAX_SHARED_AXIS_RATIO:
        return [validation_axis]
    return [select_value_axis(training), validation_axis]


def _build_metric_traces(metric: DownsampledSeries, color: str, points: int) -> list[PanelSeries]:
    buckets = metric.get_buckets(points)
    name = sanitize_text(metric.table.key, _MAX_NAME_LENGTH)
    x, source = buckets.mean_steps, _get_source(buckets, "value")
    line = PanelSeries(
        "points" if len(x) < 30 else "line", name, color, x, buckets.mean("value"), source=source
    )
    band = replace(line, kind="band", y=buckets.min("value"), top=buckets.max("value"))
    marks = _build_markers(x, buckets.sum("nonfinite"), "", RED, _get_source(buckets, "nonfinite"))
    return [band, line, *marks] if len(x) < metric.row_count else [line, *marks]


def _build_gradient_panel(optimizer_buckets: list[Buckets]) -> Panel:
    traces: list[PanelSeries] = []
    marks: list[PanelSeries] = []
    for color, buckets in zip(SERIES_COLORS, optimizer_buckets, strict=False):
        x = compute_step_positions(buckets)
        name = (
            sanitize_text(buckets.table.key, _MAX_NAME_LENGTH)
            if len(optimizer_buckets) > 1
            else "Gradient norm"
        )
        traces += build_band_traces(buckets, x, "grad_norm", name, color, smooth=False)
        # A GradScaler is expected to overflow occasionally and skip that step, so it is not marked as NaN.
        nonfinite, skipped = buckets.sum("grad_nonfinite"), buckets.sum("skipped")
        marks += _build_markers(
            x, nonfinite - skipped * (buckets.count("loss_scale") > 0), "NaN or Inf", RED
        ) + _build_markers(x, skipped, "skipped", GREY)
    for i, trace in enumerate(marks):
        trace.name = "" if any(earlier.name == trace.name for earlier in marks[:i]) else trace.name
    title = "Gradient norm" if traces else "Learning rate"
    axes = [select_value_axis(traces)]
    buckets = optimizer_buckets[0]
    if buckets.count("lr").any():
        name, axis = ("learning rate", 1) if traces else (title, 0)
        x = compute_step_positions(buckets)
        source = _get_source(buckets, "lr")
        traces.append(PanelSeries("dotted", name, GREY, x, buckets.mean("lr"), axis=axis, source=source))
        axes += [Axis(low=0)] * axis
    return Panel("gradients", title, "step", traces + marks, axes)


def _compute_phase_seconds(buckets: Buckets) -> Array:
    """Return the total seconds by phase (rows) and bucket (columns), extrapolated from timed steps.

    An extra last row holds the time that cannot be attributed to a phase.
    """
    step_s = buckets.sum("step_s")
    seconds = np.array([*(buckets.sum(column) for column in PHASE_COLUMNS), np.zeros(len(buckets))])
    with np.errstate(divide="ignore", invalid="ignore"):
        count_ratio = buckets.count("step") / buckets.count("data_s")
        time_ratio = step_s / seconds.sum(axis=0)
        is_split = (buckets.count("forward_s") > 0) & ~(time_ratio > _MAX_UNTIMED_SLOWDOWN * count_ratio)
        ratio = np.where(is_split, time_ratio, count_ratio)
        seconds *= np.where(np.isfinite(ratio), ratio, 0)
    seconds[-1] = np.where(is_split, 0, np.maximum(0, step_s - seconds.sum(axis=0)))
    return seconds


def _build_step_time_panel(optimizers: list[DownsampledSeries], bar_count: int) -> Panel:
    """Build stacked bars of the mean step time by phase.

    If optimizers alternate, a bar covers one step of the first optimizer and the others' steps in
    between.
    """
    main_buckets = optimizers[0].get_buckets(bar_count)
    seconds = _compute_phase_seconds(main_buckets)
    ends = main_buckets.max("time")
    for series in optimizers[1:_MAX_OPTIMIZERS]:
        buckets = series.get_buckets(bar_count)
        times = [series.get_first("time") - series.get_first("step_s"), *buckets.max("time")]
        for total, optimizer_seconds in zip(seconds, _compute_phase_seconds(buckets), strict=True):
            total += np.diff(np.interp(ends, times, [0, *np.cumsum(optimizer_seconds)]), prepend=0)
    seconds /= main_buckets.count("step")
    totals = np.sort(seconds.sum(axis=0))
    p90_s = totals[int(0.9 * (len(totals) - 1))]
    scale, unit = (1.0, "s") if p90_s >= 1 else (1e3, "ms")
    x = compute_step_positions(main_buckets)
    # The last trace, "not split", is kept even if it is empty: a zoomed chart fills it for untimed steps.
    traces = [
        PanelSeries(
            "bar",
            name,
            color,
            x,
            values * scale,
            source=_get_source(main_buckets, column, scale) if len(optimizers) == 1 else None,
        )
        for (name, color), column, values in zip(
            PHASE_COLORS.items(), (*PHASE_COLUMNS, "step_s"), seconds, strict=True
        )
        if values.any() or (column == "step_s" and len(optimizers) == 1 and seconds.any())
    ]
    # A warm-up step can take 100 times longer than the rest, so its bar is clipped. Hovering shows its value.
    return Panel(
        "time",
        "Step time",
        "step",
        traces,
        [Axis(unit, low=0, high=1.08 * scale * min(totals[-1], 2 * p90_s))],
    )


def _build_layer_panel(layers: DownsampledSeries, column_count: int) -> Panel:
    """Build a heat map of gradient norms, grouping adjacent layers to fit `_MAX_LAYER_ROWS` rows."""
    buckets = layers.get_buckets(column_count)
    names = layers.table.columns[1:]
    starts = np.arange(0, len(names), ceil(len(names) / _MAX_LAYER_ROWS))
    norms = np.fmax.reduceat(buckets.max(slice(1, None)), starts)
    sizes = np.diff(starts, append=len(names))
    labels = [
        sanitize_text(names[start], _MAX_NAME_LENGTH) + (f" +{size - 1}" if size > 1 else "")
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
    ]
    title = "Gradient norm by layer" + (" (largest of each group)" if sizes[0] > 1 else "")
    heatmap = PanelSeries("heat", "", BLUE, buckets.mean(slice(0, 1))[0], norms, labels=labels)
    return Panel("layers", title, "step", [heatmap], tab="Layers")
