"""Finds the best value of a metric."""

from __future__ import annotations

from wincore_nb.record.metric_extremes import MetricExtremes, MetricPoint
from wincore_nb.record.metric_names import VALIDATION_LOSS, MetricMode, find_validation_loss, infer_mode
from wincore_nb.record.record import Record

_MAX_LISTED_NAMES = 20


def find_best(
    record: Record, metric: str = VALIDATION_LOSS, mode: MetricMode | None = None
) -> MetricPoint | None:
    """Return the first best finite value of `metric`, or None if it has none or its mode is unknown.

    Args:
        record: The run.
        metric: The name. "val_loss" also stands for a framework's name for it, such as "eval_loss".
        mode: Whether the lowest or the highest value is best. By default it is inferred from the name.
    """
    extremes = _find_extremes(record, metric)
    mode = mode or infer_mode(metric)
    return extremes.get_best(mode) if extremes and mode else None


def get_best(record: Record, metric: str, mode: MetricMode | None) -> MetricPoint:
    """Return the result of `find_best`.

    Raises:
        KeyError: The run has no such metric.
        ValueError: `mode` is invalid or cannot be inferred, or the metric has no finite value.
    """
    if mode not in (None, "min", "max"):
        raise ValueError(f'mode must be "min", "max" or None, got {mode!r}.')
    if not _find_extremes(record, metric):
        names = list(record.metric_extremes)[:_MAX_LISTED_NAMES]
        raise KeyError(
            f"This run has no metric {metric!r}; it has {names or 'none'}. "
            f"Record it with run.log({{{metric!r}: value}})."
        )
    if not (mode or infer_mode(metric)):
        raise ValueError(
            f'The mode of {metric!r} cannot be inferred from its name. Pass mode="min" or "max".'
        )
    if (best := find_best(record, metric, mode)) is None:
        raise ValueError(f"The metric {metric!r} has no finite value.")
    return best


def _find_extremes(record: Record, metric: str) -> MetricExtremes | None:
    if metric == VALIDATION_LOSS:
        metric = find_validation_loss(record.metric_extremes) or metric
    return record.metric_extremes.get(metric)
