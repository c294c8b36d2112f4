"""The validation and training curves of each model that a run trains."""

from __future__ import annotations

from math import nan
from typing import NamedTuple

import numpy as np

from wincore_nb.diagnostics.rules.rule import RecordObserver, RuleContext
from wincore_nb.record import DownsampledSeries, Record, Rows
from wincore_nb.record.metric_extremes import MetricExtremes
from wincore_nb.record.metric_names import VALIDATION_METRICS_FACT, infer_mode, is_validation_metric
from wincore_nb.record.schema import Array
from wincore_nb.record.trials import Trial, TrialMetric

_MAX_POINTS = 512
_MAX_TRAINING_BUCKETS = 2048


class ValidationCurve:
    """One validation metric of one model, as at most `_MAX_POINTS` evenly spaced finite values.

    Attributes:
        extremes: The exact best and latest values.
    """

    def __init__(self, rows: Rows) -> None:
        self.extremes = MetricExtremes(rows)
        self._points: Array = np.empty((0, 2))  # step, value
        self._count, self._stride = 0, 1

    def add_rows(self, rows: Rows) -> None:
        self.extremes.add_rows(rows)
        points = np.column_stack([rows["step"], rows["value"]])[np.isfinite(rows["value"])]
        self._points = np.concatenate([self._points, points[-self._count % self._stride :: self._stride]])
        self._count += len(points)
        while len(self._points) > _MAX_POINTS:
            self._points, self._stride = self._points[::2], self._stride * 2

    def get_points(self) -> tuple[Array, Array]:
        """Return the steps and the values. Values of one step, such as one for each batch, are averaged."""
        steps, indices, counts = np.unique(self._points[:, 0], return_inverse=True, return_counts=True)
        return steps, np.bincount(indices, self._points[:, 1], len(steps)) / counts


class ModelCurves(NamedTuple):
    """The curves of one model.

    Attributes:
        validation: Its validation metrics, by name.
        steps: The steps of its optimizer, or None if there are none yet.
    """

    validation: dict[str, ValidationCurve]
    steps: DownsampledSeries | None


def _is_checked(name: str, record: Record) -> bool:
    is_validation = is_validation_metric(name) or name in record.facts.get(VALIDATION_METRICS_FACT, ())
    return is_validation and infer_mode(name) is not None


def _build_trial_curve(metric: TrialMetric) -> ValidationCurve:
    """Convert a trial's downsampled metric. If its steps restart, use only the last stage."""
    table = metric.series.table
    buckets = metric.series.get_buckets(_MAX_POINTS)
    values = np.column_stack([buckets.mean(column) for column in table.columns])
    start = max(np.flatnonzero(np.diff(buckets.mean("step")) < 0) + 1, default=0)
    curve = ValidationCurve(rows := Rows(table, values[start:]))
    curve.add_rows(rows)
    if not start:
        curve.extremes = metric.extremes
    return curve


def build_trial_curves(record: Record, trial: Trial) -> ModelCurves:
    """Return the curves of one trial of a sweep."""
    validation = {
        name: _build_trial_curve(each) for name, each in trial.metrics.items() if _is_checked(name, record)
    }
    optimizers = [record.tables["steps"][key] for key in trial.optimizers if key in record.tables["steps"]]
    last_start_s = optimizers[-1].get_first("time") if optimizers else nan
    # As in `Record.get_current_optimizers`, the first of those that alternate with the last.
    steps = next((each for each in optimizers if not each.get_last("time") < last_start_s), None)
    return ModelCurves(validation, steps)


class ValidationCurves(RecordObserver):
    """Keeps a curve for each validation metric. A step that goes back, as in a sweep, starts it again."""

    table_kinds = ("metrics",)

    def __init__(self) -> None:
        self._curves: dict[str, ValidationCurve] = {}

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        name = rows.table.key
        if not _is_checked(name, context.record):
            return
        curve = self._curves.get(name)
        restarts = np.flatnonzero(
            np.diff(rows["step"], prepend=curve.extremes.last.step if curve else nan) < 0
        )
        if len(restarts):
            rows = Rows(rows.table, rows.values[restarts[-1] :])
        if curve is None or len(restarts):
            curve = self._curves[name] = ValidationCurve(rows)
        curve.add_rows(rows)

    def get_current_curves(self, record: Record) -> ModelCurves:
        """Return the curves of the latest model, without those that ended before its optimizers began."""
        if trials := record.trials.list_trials():
            return build_trial_curves(record, trials[-1])
        optimizers = record.get_current_optimizers()
        start_s = optimizers[0].get_first("time") if len(optimizers) < len(record.tables["steps"]) else nan
        validation = {
            name: each
            for name, each in self._curves.items()
            if not (each.extremes.last.time or nan) < start_s
        }
        return ModelCurves(validation, next(iter(optimizers), None))


class TrainingCurve:
    """The training loss of one optimizer.

    Attributes:
        initial_loss: The first finite loss, or NaN if there is none.
    """

    def __init__(self, steps: DownsampledSeries | None) -> None:
        self._steps: Array = np.empty(0)
        self._losses: Array = np.empty(0)
        if steps is not None:
            buckets = steps.get_buckets(_MAX_TRAINING_BUCKETS)
            has_loss = buckets.count("loss") > 0
            self._steps = buckets.mean("step")[has_loss]
            self._losses = buckets.mean("loss")[has_loss]
        self.initial_loss = float(self._losses[0]) if len(self._losses) else nan

    def get_loss_before(self, step: float, step_count: float) -> float:
        """Return the mean loss of the `step_count` steps up to `step`, else the nearest loss, else NaN."""
        end = max(1, int(np.searchsorted(self._steps, step, side="right")))
        start = min(end - 1, int(np.searchsorted(self._steps, step - step_count, side="right")))
        return float(self._losses[start:end].mean()) if len(self._losses) else nan
