"""Converts a log's named series to the entries of a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wincore_nb.record.format import RunFileError
from wincore_nb.record.importers import column_names
from wincore_nb.record.metric_names import (
    VALIDATION_LOSS,
    VALIDATION_METRICS_FACT,
    infer_mode,
    is_validation_loss,
    is_validation_metric,
)
from wincore_nb.record.schema import METRIC_COLUMNS, STEP_COLUMNS, Array, Entry, Event, Rows, TableSchema
from wincore_nb.record.trials import TRIAL_FACT_PREFIX

MAX_METRICS = 64
_CHUNK_ROWS = 4096
_COMPACT_COLUMNS = (
    "step", "time", "loss", "loss_nonfinite", "grad_norm", "grad_nonfinite", "lr", "step_s", "epoch",
)  # fmt: skip


class LogSeries(NamedTuple):
    """The values that a log has under one name. A time or an epoch is NaN where it is unknown."""

    steps: Array
    values: Array
    times: Array
    epochs: Array

    def select_rows(self, indices: np.ndarray) -> LogSeries:
        return LogSeries(*(column[indices] for column in self))


@dataclass
class TrainingLog:
    """The series of each run in a log, by run name and then by series name. Most logs have one run, ""."""

    runs: dict[str, dict[str, LogSeries]]
    notes: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)


def create_notes(texts: list[str]) -> list[Entry]:
    return [Event("note", {"topic": f"import {i}", "text": t}) for i, t in enumerate(dict.fromkeys(texts))]


def find_surviving_points(steps: Array, restarts: np.ndarray) -> np.ndarray:
    """Apply TensorBoard's rule for resumed runs: a restart replaces the earlier points from its step on.

    Args:
        steps: The step of each point, in the order of writing.
        restarts: The ascending indices of the points that are the first after a restart.

    Returns:
        A mask of the points to keep.
    """
    limits = np.full(len(steps) + 1, np.inf)
    limits[restarts] = steps[restarts]
    return np.asarray(steps < np.minimum.accumulate(limits[::-1])[::-1][1:])


def align_to_steps(series: LogSeries, steps: Array, forward_fill: bool) -> tuple[Array, np.ndarray]:
    """Return the value at each of `steps`, and a mask of those that have one.

    With `forward_fill`, a value also applies to later steps.
    """
    if np.array_equal(series.steps, steps):
        return series.values, np.ones(len(steps), dtype=bool)
    order = np.argsort(series.steps, kind="stable")
    indices = np.searchsorted(series.steps[order], steps, side="right") - 1
    has_value = (indices >= 0) & (forward_fill | (series.steps[order][indices] == steps))
    return np.where(has_value, series.values[order][indices], np.nan), has_value


def split_into_chunks(table: TableSchema, values: Array) -> Iterator[Rows]:
    return (Rows(table, values[i : i + _CHUNK_ROWS]) for i in range(0, len(values), _CHUNK_ROWS))


def expand_step_columns(entries: list[Entry]) -> Iterator[Entry]:
    """Add the missing step columns to compact rows. Storing them for a whole log would triple its memory."""
    tables: dict[str, TableSchema] = {}
    for entry in entries:
        if not isinstance(entry, Rows) or entry.table.kind != "steps":
            yield entry
            continue
        table = tables.setdefault(entry.table.key, TableSchema("steps", entry.table.key, STEP_COLUMNS))
        # Column-major, unlike Rows.from_columns, because the rules and the downsampling read whole columns.
        rows = Rows(table, np.full((len(entry), len(STEP_COLUMNS)), np.nan, order="F"))
        for column in _COMPACT_COLUMNS:
            rows[column][:] = entry[column]
        yield rows


def build_training_entries(log: TrainingLog, requested_loss: str | None) -> list[Entry]:
    """Build a steps table and up to `MAX_METRICS` metric tables for each run. Several runs become trials.

    Raises:
        RunFileError: The training loss is missing or ambiguous.
    """
    notes = list(log.notes)
    entries = list[Entry]()
    trials = list[dict[str, Any]]()
    for name, series in log.runs.items():
        prefix = f"{name} - " if len(log.runs) > 1 else ""
        try:
            entries += _build_run_rows(name if prefix else "log", prefix, series, requested_loss, notes)
        except RunFileError as error:
            if not trials and name == next(reversed(log.runs)):
                raise
            notes.append(f"The run {name!r:.60} was skipped: {error}")
        else:
            trials.append({"name": name, "optimizers": [name], "metric_prefix": prefix})
    facts: dict[str, Any] = {"user_config": log.config} if log.config else {}
    all_names = dict.fromkeys(name for series in log.runs.values() for name in series)
    if any(map(is_validation_loss, all_names)) and (
        names := column_names.list_implied_validation_names(all_names)
    ):
        facts[VALIDATION_METRICS_FACT] = names[:MAX_METRICS]
        notes.append(f"These metrics name no split, and are taken as validation's: {_format_names(names)}.")
    if len(trials) > 1:
        facts |= {f"{TRIAL_FACT_PREFIX}{index}": trial for index, trial in enumerate(trials)}
    return [Event("fact", facts), *create_notes(notes), *entries]


def _build_run_rows(
    key: str, metric_prefix: str, series: dict[str, LogSeries], requested_loss: str | None, notes: list[str]
) -> list[Rows]:
    """Return one run's rows, as chunks that are interleaved as in a live run."""
    series = dict(series)
    if (parts := _add_total_losses(series)) and not requested_loss:
        notes.append(f"The training loss is the sum of {', '.join(parts)}.")
    loss_name = _choose_loss_name(series, requested_loss)
    times = series[loss_name or next(iter(series))].times
    known_times = times[np.isfinite(times)]
    # A small first time is already relative to the start of the run.
    start_s = known_times[0] if len(known_times) and known_times[0] > 1e8 else 0.0
    chunks = []
    if loss_name is not None:
        loss = series.pop(loss_name)._replace(times=times - start_s)
        norm, learning_rate = (
            series.pop(min(sorted(filter(predicate, series)), key=len, default=""), None)
            for predicate in (column_names.is_gradient_norm, column_names.is_learning_rate)
        )
        chunks += _split_with_positions(_build_step_rows(key, loss, norm, learning_rate))
    names = sorted(series, key=_rank_metric)
    if len(names) > MAX_METRICS:
        notes.append(f"Only {MAX_METRICS} of the log's {len(names):,} metrics were imported.")
    for name in names[:MAX_METRICS]:
        steps, values, times, epochs = series[name]
        columns = {"step": steps, "time": times - start_s, "value": values, "epoch": epochs}
        table = TableSchema("metrics", metric_prefix + name, METRIC_COLUMNS)
        chunks += _split_with_positions(
            Rows.from_columns(table, len(steps), columns | {"nonfinite": ~np.isfinite(values)})
        )
    return [chunk_rows for _, chunk_rows in sorted(chunks, key=lambda chunk: chunk[0])]


def _rank_metric(name: str) -> tuple[bool, bool, bool]:
    """Return a sort key that puts first the metrics that measure a model's quality."""
    return infer_mode(name) is None, not is_validation_metric(name), not column_names.is_loss(name)


def _split_with_positions(rows: Rows) -> list[tuple[float, Rows]]:
    """Split rows into chunks, each with its relative position in the table."""
    chunks = split_into_chunks(rows.table, rows.values)
    return [(i * _CHUNK_ROWS / len(rows), chunk) for i, chunk in enumerate(chunks)]


def _build_step_rows(
    key: str, loss: LogSeries, norm: LogSeries | None, learning_rate: LogSeries | None
) -> Rows:
    steps = loss.steps
    table = TableSchema("steps", key, _COMPACT_COLUMNS)
    rows = Rows(table, np.full((len(steps), len(_COMPACT_COLUMNS)), np.nan, order="F"))
    for column, values in zip(("step", "loss", "time", "epoch"), loss, strict=True):
        rows[column][:] = values
    rows["loss_nonfinite"][:] = ~np.isfinite(loss.values)
    rows["grad_nonfinite"][:] = 0
    is_forward = (np.diff(steps) > 0) & (np.diff(loss.times) > 0)
    rows["step_s"][1:] = np.diff(loss.times) / np.where(is_forward, np.diff(steps), np.nan)
    if norm:
        rows["grad_norm"][:], has_norm = align_to_steps(norm, steps, forward_fill=False)
        rows["grad_nonfinite"][:] = has_norm & ~np.isfinite(rows["grad_norm"])
    if learning_rate:
        rows["lr"][:] = align_to_steps(learning_rate, steps, forward_fill=True)[0]
    return rows


def _add_total_losses(series: dict[str, LogSeries]) -> list[str]:
    """Add "loss" and "val_loss" to a log that has only their terms. Return the training loss's terms."""
    if any(column_names.is_training_loss(name) and column_names.is_total_loss(name) for name in series):
        return []
    for split, total_name in (("train", "loss"), ("val", VALIDATION_LOSS)):
        if parts := [series[name] for name in column_names.list_loss_parts(series, split)]:
            values, masks = zip(*(align_to_steps(part, parts[0].steps, False) for part in parts), strict=True)
            with np.errstate(all="ignore"):
                summed: Array = np.sum(values, axis=0, dtype=np.float64)
                total = parts[0]._replace(values=summed).select_rows(np.all(masks, axis=0))
            if len(total.steps):
                series.setdefault(total_name, total)
    return column_names.list_loss_parts(series, "train")


def match_requested_loss(names: list[str], requested_name: str) -> list[str]:
    """Return `requested_name` if it is one of `names`, or else the names that have the same words."""
    words = column_names.split_words(requested_name)
    return [name for name in names if name == requested_name] or [
        name for name in names if column_names.split_words(name) == words
    ]


def _choose_loss_name(series: dict[str, LogSeries], requested_name: str | None) -> str | None:
    """Return the series that matches `requested_name`, or else the only plausible training loss.

    Returns None for a log that has validation metrics and no training loss.

    Raises:
        RunFileError: No series qualifies, or several do.
    """
    if requested_name is not None:
        if len(candidates := match_requested_loss(list(series), requested_name)) != 1:
            raise RunFileError(
                f"loss={requested_name!r} must match one numeric column. "
                f"The log has {_format_names(list(series))}."
            )
        return candidates[0]
    candidates = list(filter(column_names.is_training_loss, series))
    candidates = list(filter(column_names.is_total_loss, candidates)) or candidates
    # Trainer writes its final average as train/train_loss, beside train/loss.
    candidates = [name for name in candidates if len(series[name].steps) > 1] or candidates
    for words in ({"epoch"}, {"avg", "average", "mean"}):  # prefer the loss of each step to its averages
        candidates = [n for n in candidates if words.isdisjoint(column_names.split_words(n))] or candidates
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise RunFileError(
            f"{_format_names(candidates)} could each be the training loss. "
            f"Choose one, as in loss={candidates[0]!r}."
        )
    if any(map(is_validation_metric, series)):
        return None
    if not series:
        raise RunFileError("the log has no numeric column besides its steps, epochs and times.")
    raise RunFileError(
        f"no training loss was found among {_format_names(list(series))}. Pass its column name as loss=."
    )


def _format_names(names: list[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:12]) + (" and more" if len(names) > 12 else "")
