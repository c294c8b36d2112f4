"""Converts the rows of a CSV or JSON log to series: it separates runs, and gives each row a step."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wincore_nb.record.format import RunFileError
from wincore_nb.record.importers import column_names
from wincore_nb.record.importers.series import (
    LogSeries,
    TrainingLog,
    find_surviving_points,
    match_requested_loss,
)
from wincore_nb.record.importers.timestamps import scale_unix_times
from wincore_nb.record.metric_names import is_validation_metric
from wincore_nb.record.schema import Array
from wincore_nb.results.formatting import format_count

MAX_COLUMNS = 2000
MAX_RUNS = 1000
_MAX_STEP = 2**53
_MAX_RESTARTS = 20  # steps that go back more often are not those of a resumed run
_WANDB_RANGE_SUFFIX = re.compile(r"__(MIN|MAX)$", re.I)


class LogColumn(NamedTuple):
    """The cells of one column that have a value: their ascending row indices, and their numbers or texts."""

    rows: np.ndarray
    values: np.ndarray

    def select_rows(self, mask: np.ndarray) -> LogColumn:
        return LogColumn(self.rows[mask], self.values[mask])

    def get_values_at(self, rows: np.ndarray) -> Array:
        """Return the number in each of `rows`, or NaN."""
        indices = _find_indices(self.rows, rows).clip(max=len(self.rows) - 1)
        return np.asarray(np.where(self.rows[indices] == rows, self.values[indices], np.nan), dtype=float)

    def group_rows(self) -> dict[str, np.ndarray]:
        """Return the rows of each distinct text, in order of appearance."""
        groups = pd.Series(self.rows).groupby(self.values, sort=False)
        if groups.ngroups > MAX_COLUMNS:
            raise RunFileError(f"the rows have {groups.ngroups:,} labels, and the limit is {MAX_COLUMNS:,}.")
        return {str(label): rows.to_numpy() for label, rows in groups}


type LogColumns = dict[str, LogColumn]


@dataclass
class LogTable:
    """A log's numeric columns, and the text columns for which `column_names.is_label` is true."""

    columns: LogColumns
    labels: LogColumns = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def convert_table(table: LogTable, requested_loss: str | None) -> TrainingLog:
    """Convert `table` to the series of each of its runs.

    Raises:
        RunFileError: A step is not an integer, or the table has more than `MAX_RUNS` runs.
    """
    notes = list(table.notes)
    columns = _separate_validation_rows(_pivot_tags(table), table.labels)
    runs = _split_wandb_runs(columns, requested_loss) or _split_labeled_runs(columns, table.labels)
    return TrainingLog({name: _build_series(run, requested_loss, notes) for name, run in runs.items()}, notes)


def _select_rows(columns: LogColumns, rows: np.ndarray) -> LogColumns:
    """Return the cells in the ascending `rows`, without the columns that have none."""
    selected = {}
    for name, column in columns.items():
        indices = _find_indices(column.rows, rows).clip(max=len(column.rows) - 1)
        if len(indices := indices[column.rows[indices] == rows]):
            selected[name] = column.select_rows(indices)
    return selected


def _list_axis_names(columns: LogColumns) -> list[str]:
    """Return the columns that locate a row, as opposed to those that it measures."""
    return [*column_names.list_step_names(columns), *column_names.list_epoch_names(columns)]


def _pivot_tags(table: LogTable) -> LogColumns:
    """Give each tag of a long table, such as "step,tag,value", its own column."""
    columns = dict(table.columns)
    value_names = match_requested_loss(list(columns), "value")
    for tag_name in column_names.list_tag_names(table.labels)[: len(value_names)]:
        values = {"value": columns.pop(value_names[0])}
        for tag, rows in table.labels[tag_name].group_rows().items():
            if selected := _select_rows(values, rows):
                columns[tag] = selected["value"]
    return columns


def _separate_validation_rows(columns: LogColumns, labels: LogColumns) -> LogColumns:
    """Move the values of rows marked as validation, as in "epoch,phase,loss", to their own columns."""
    columns = dict(columns)
    shared_names = {*_list_axis_names(columns), *column_names.list_time_names(columns)}
    measured_names = [name for name in columns if name not in shared_names]
    for label_name in column_names.list_split_names(labels)[:1]:
        for split, rows in labels[label_name].group_rows().items():
            if not (column_names.is_split_name(split) and is_validation_metric(split)):
                continue
            for name in filter(columns.__contains__, measured_names):
                is_in_split = np.isin(columns[name].rows, rows)
                if is_in_split.any() and not is_validation_metric(name):
                    column = columns.pop(name)
                    columns[f"{split.lower()}_{name}"] = column.select_rows(is_in_split)
                    if not is_in_split.all():
                        columns[name] = column.select_rows(~is_in_split)
    return columns


def _split_wandb_runs(columns: LogColumns, requested_loss: str | None) -> dict[str, LogColumns]:
    """Separate the runs of a W&B chart export, whose columns are the x axis and then "RUN - METRIC"."""
    runs: defaultdict[str, LogColumns] = defaultdict(dict)
    shared = {}
    for name, column in columns.items():
        run, _, metric = name.rpartition(" - ")
        if not run or column_names.is_split_name(run):
            shared[name] = column
        elif not _WANDB_RANGE_SUFFIX.search(metric):
            runs[run][metric] = column
    if len(shared) > 1 or any(map(column_names.is_loss, shared)):
        return {}
    if requested_loss in columns:  # a full column name selects its run
        run, _, metric = requested_loss.rpartition(" - ")
        if metric in runs.get(run, {}):
            runs[run][requested_loss] = runs[run].pop(metric)
            return {run: runs[run] | shared}
    return {name: run | shared for name, run in runs.items()}


def _split_labeled_runs(columns: LogColumns, labels: LogColumns) -> dict[str, LogColumns]:
    for label_name in column_names.list_run_names(labels):
        if len(groups := labels[label_name].group_rows()) > MAX_RUNS:
            raise RunFileError(f"{label_name!r} has {len(groups):,} values, and the limit is {MAX_RUNS:,}.")
        if len(groups) > 1:
            return {
                f"{label_name} {label}" if label.isdecimal() else label: _select_rows(columns, rows)
                for label, rows in groups.items()
            }
    return {"": columns}


def _build_series(columns: LogColumns, requested_loss: str | None, notes: list[str]) -> dict[str, LogSeries]:
    """Convert the columns of one run."""
    axis_names = _list_axis_names(columns)
    measured = {name: column for name, column in columns.items() if name not in axis_names}
    if not measured:
        return {}
    rows = np.flatnonzero(np.bincount(np.concatenate([column.rows for column in measured.values()])))
    loss_names = match_requested_loss(list(measured), requested_loss) if requested_loss else []
    has_loss = np.zeros(len(rows), dtype=bool)
    for name in loss_names or filter(column_names.is_training_loss, measured):
        has_loss[_find_indices(rows, measured[name].rows)] = True
    has_loss |= not has_loss.any()  # in a log of validation only, every row counts

    epochs = np.full(len(rows), np.nan)
    for name in column_names.list_epoch_names(columns)[:1]:
        epochs = _fill_forward(columns[name].get_values_at(rows))
    steps = _find_steps(columns, rows, has_loss, epochs, notes)
    if "data_time" in measured and "time" in measured:  # OpenMMLab
        steps = _fill_forward(np.where(has_loss, steps, np.nan))  # a validation row's "step" is its epoch
        durations = {name: measured.pop(name) for name in ("time", "data_time")}
        measured |= _select_rows(durations, rows[has_loss])
        times = np.full(len(rows), np.nan)
    else:
        times = _pop_times(measured, rows, steps)
    positions = _order_rows(steps, has_loss, epochs, notes)

    series = {}
    for name, column in measured.items():
        indices = _find_indices(rows, column.rows)
        order = np.argsort(positions[indices], kind="stable")
        if len(order := order[positions[indices[order]] >= 0]):
            kept = indices[order]
            series[name] = LogSeries(steps[kept], column.values[order], times[kept], epochs[kept])
    return series


def _find_indices(sorted_rows: np.ndarray, rows: np.ndarray) -> Any:
    """Call `np.searchsorted`. The result is `Any` because mypy takes minutes to check indexing with it."""
    return np.searchsorted(sorted_rows, rows)


def _fill_forward(values: Array) -> Array:
    return np.array(pd.Series(np.where(np.isfinite(values), values, np.nan)).ffill(), dtype=np.float64)


def _iterate_step_columns(
    columns: LogColumns, rows: np.ndarray, has_loss: np.ndarray
) -> Iterator[tuple[str, Array]]:
    """Yield the step columns that locate at least half of the losses."""
    for name in column_names.list_step_names(columns):
        steps = columns[name].get_values_at(rows)
        if 2 * np.isfinite(steps[has_loss]).sum() >= has_loss.sum():
            yield name, steps


def _find_steps(
    columns: LogColumns, rows: np.ndarray, has_loss: np.ndarray, epochs: Array, notes: list[str]
) -> Array:
    """Return the step of each row, or NaN for a row that must be skipped."""
    for name, steps in _iterate_step_columns(columns, rows, has_loss):
        is_valid = np.abs(steps) <= _MAX_STEP
        for step in steps[is_valid][steps[is_valid] % 1 != 0][:1]:
            raise RunFileError(
                f"the {name!r} column has the value {step:g}, and steps must be integers. "
                "Rename the column to 'epoch' if it counts epochs."
            )
        if skipped_count := int((has_loss & ~is_valid).sum()):
            notes.append(
                f"Skipped {format_count(skipped_count, 'row')} whose {name!r} is not a finite number."
            )
        # A validation row with no step follows the last step above it.
        filled_steps = np.nan_to_num(_fill_forward(np.where(is_valid, steps, np.nan)))
        return np.where(has_loss & ~is_valid, np.nan, filled_steps)
    loss_epochs = epochs[has_loss]
    is_whole = (np.abs(loss_epochs) <= _MAX_STEP).all() and not (loss_epochs % 1).any()
    if is_whole and 2 * (np.diff(loss_epochs) == 0).sum() < len(loss_epochs):
        return np.nan_to_num(epochs.clip(-_MAX_STEP, _MAX_STEP).round())
    if np.isfinite(epochs).any():
        notes.append("The log has no step column and no row per epoch, so each loss counts as a step.")
    return np.asarray(np.maximum(np.cumsum(has_loss) - 1, 0), dtype=np.float64)


def _pop_times(measured: LogColumns, rows: np.ndarray, steps: Array) -> Array:
    """Remove and return the column that is a clock. One that does not advance is a duration, and stays."""
    for name in column_names.list_time_names(measured):
        times = scale_unix_times(measured[name].get_values_at(rows))
        known_times = times[np.isfinite(times)]
        if not len(known_times):
            continue
        # An elapsed time grows with the steps. The duration of each epoch does not.
        by_step = times[np.lexsort((times, steps))]
        by_step = by_step[np.isfinite(by_step)]
        is_elapsed = (np.diff(by_step) >= 0).mean() >= 0.9 if len(by_step) > 1 else False
        if known_times.min() > 1e8 or (is_elapsed and by_step[-1] > 1.5 * by_step[0]):
            del measured[name]
            return times
    return np.full(len(rows), np.nan)


def _order_rows(steps: Array, has_loss: np.ndarray, epochs: Array, notes: list[str]) -> np.ndarray:
    """Return the position of each row in the run, or -1 for a row to drop.

    `steps` is changed in place if it restarts in each epoch.
    """
    is_kept = np.isfinite(steps)
    loss_indices = np.flatnonzero(has_loss & is_kept)
    loss_steps = steps[loss_indices]
    positions = np.arange(len(steps))
    goes_back = np.diff(loss_steps) < 0
    restarts = loss_indices[1:][goes_back]
    if not len(restarts):
        pass
    elif (np.diff(epochs[loss_indices])[goes_back] > 0).all():
        ends = loss_steps[:-1][goes_back] + (steps[restarts] == 0)
        offsets = np.zeros(len(steps))
        offsets[restarts] = ends
        steps += np.cumsum(offsets)
        notes.append("The log's step restarts in each epoch, so the steps of all epochs were added up.")
    elif (np.diff(loss_steps) <= 0).all():  # sorted newest first
        positions = positions[::-1]
    elif len(np.unique(loss_steps)) == len(loss_steps):  # sorted by another column
        positions = np.argsort(np.argsort(steps, kind="stable"))
    elif len(restarts) <= _MAX_RESTARTS and (steps[restarts] > loss_steps[0]).all():
        is_surviving = find_surviving_points(steps, restarts)
        notes.append(describe_resume(steps[restarts[0]], int((~is_surviving[loss_indices]).sum())))
        is_kept &= is_surviving
    else:
        notes.append(f"The log's step goes back {format_count(len(restarts), 'time')}. All rows were kept.")
    return np.where(is_kept, positions, -1)


def describe_resume(step: float, replaced_count: int) -> str:
    return (
        f"The run was restarted at step {step:,.0f}. As in TensorBoard, what it logged afterwards replaces "
        f"{format_count(replaced_count, 'earlier value')}."
    )
