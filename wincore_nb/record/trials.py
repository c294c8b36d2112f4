"""Divides a run that trains several models, such as a sweep or a cross-validation, into trials.

Each trial is one fact, whose key is `TRIAL_FACT_PREFIX` and a number. Its steps are those of its optimizers,
and its metric values are those logged between its start and the next trial's, unless their
`OPTIMIZER_COLUMN` names an optimizer of another trial, as when folds take turns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from math import inf
from typing import Any

import numpy as np

from wincore_nb.record.downsampling import DownsampledSeries
from wincore_nb.record.metric_extremes import MetricExtremes
from wincore_nb.record.schema import Entry, Event, Rows, TableSchema

TRIAL_FACT_PREFIX = "trial "
OPTIMIZER_COLUMN = "optimizer"
_METRIC_CAPACITY = 64
_MAX_PENDING_CHUNKS = 256


class TrialMetric:
    """The values of one metric in one trial: its downsampled `series` and its exact `extremes`."""

    def __init__(self, rows: Rows) -> None:
        self.series = DownsampledSeries(rows.table, _METRIC_CAPACITY)
        self.series.append(rows.values)
        self.extremes = MetricExtremes(rows)

    def append(self, rows: Rows) -> None:
        self.series.append(rows.values)
        self.extremes.add_rows(rows)


@dataclass
class Trial:
    """The training of one model.

    Attributes:
        optimizers: The keys of its steps tables.
        first_optimizer_index: The index of the first of them among the run's optimizers.
        name: Such as "trial 3". Like Optuna's, the numbers start at 0.
        start_s: The time of the model's first forward pass, from the start of the run.
        config: The hyperparameters that Optuna suggested.
        metric_prefix: In an imported log, the start of the names of its metrics.
        state: How Optuna ended it, "pruned" or "failed", or else None.
        objective: The `value` that it returned to Optuna and the study's `mode`, "min" or "max", or None.
        thread: The index of the thread that trained it.
        is_concurrent: Whether it ran beside other trials, so that logged values cannot be attributed to it.
        metrics: Its metrics, by name.
    """

    optimizers: list[str]
    first_optimizer_index: int = 0
    name: str = ""
    start_s: float = 0.0
    config: dict[str, Any] = field(default_factory=dict)
    metric_prefix: str = ""
    state: str | None = None
    objective: dict[str, Any] | None = None
    thread: int = 0
    is_concurrent: bool = False
    metrics: dict[str, TrialMetric] = field(default_factory=dict)


def split_metric_rows(rows: Rows, trials: Sequence[Trial]) -> Iterator[tuple[int, Rows]]:
    """Yield the index of each trial that logged some of `rows`, with those rows."""
    if trials and trials[0].metric_prefix:
        indices = [i for i, trial in enumerate(trials) if rows.table.key.startswith(trial.metric_prefix)]
        for index in sorted(indices, key=lambda i: len(trials[i].metric_prefix))[-1:]:
            name = rows.table.key.removeprefix(trials[index].metric_prefix)
            yield index, Rows(TableSchema("metrics", name, rows.table.columns), rows.values)
        return
    row_indices = np.searchsorted([trial.start_s for trial in trials[1:]], rows["time"], side="right")
    if OPTIMIZER_COLUMN in rows.table.index and (is_assigned := ~np.isnan(rows[OPTIMIZER_COLUMN])).any():
        first_indices = [trial.first_optimizer_index for trial in trials[1:]]
        row_indices = np.where(is_assigned, np.digitize(rows[OPTIMIZER_COLUMN], first_indices), row_indices)
    for index in np.unique(row_indices).tolist():
        yield index, Rows(rows.table, rows.values[row_indices == index])


def _add_rows(metrics: dict[str, TrialMetric], rows: Rows) -> None:
    if rows.table.key in metrics:
        metrics[rows.table.key].append(rows)
    else:
        metrics[rows.table.key] = TrialMetric(rows)


class TrialTracker:
    """Assigns the metric rows of a run to its trials, in bounded memory for each trial.

    A trial becomes known at its first optimizer step, after it may have logged a baseline validation. So
    a row stays pending until a later step has been recorded.
    """

    def __init__(self) -> None:
        self._trials: dict[int, Trial] = {}
        self._metrics: defaultdict[int, dict[str, TrialMetric]] = defaultdict(dict)
        self._pending: list[Rows] = []
        self._last_step_time_s = -inf

    @property
    def is_sweep(self) -> bool:
        """Whether the run has several trials."""
        return len(self._trials) > 1

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Event):
            for key, fact in entry.data.items() if entry.kind == "fact" else ():
                if key.startswith(TRIAL_FACT_PREFIX):
                    self._update_trial(int(key.removeprefix(TRIAL_FACT_PREFIX)), fact)
        elif entry.table.kind == "steps":
            self._last_step_time_s = max(self._last_step_time_s, entry["time"][-1])
        elif entry.table.kind == "metrics":
            self._pending.append(entry)
            if len(self._pending) > _MAX_PENDING_CHUNKS:
                self._commit_rows(self._last_step_time_s)
                if len(self._pending) > _MAX_PENDING_CHUNKS // 2:  # no steps are being recorded
                    self._commit_rows(inf)

    def _update_trial(self, number: int, fact: dict[str, Any] | None) -> None:
        if fact is None:  # its optimizer has turned out to alternate with an earlier one
            self._trials.pop(number, None)
            self._metrics.pop(number, None)
        else:
            values = {f.name: fact[f.name] for f in fields(Trial) if f.name in fact}
            self._trials[number] = replace(Trial(**values), first_optimizer_index=number)

    def is_in_last_trial(self, optimizer: str) -> bool:
        """Return False if the steps table `optimizer` belongs to a trial that started before another."""
        last = self._trials[max(self._trials)] if self.is_sweep else None
        if last is None or optimizer in last.optimizers:
            return True
        return not any(optimizer in trial.optimizers for trial in self._trials.values())

    def list_trials(self) -> list[Trial]:
        """Return a snapshot of the trials in order of start, or [] if the run has fewer than two."""
        if not self.is_sweep:
            return []
        self._commit_rows(self._last_step_time_s)
        metrics = defaultdict(dict, {number: dict(by_name) for number, by_name in self._metrics.items()})
        for number, rows in self._split_rows(self._pending):
            if (name := rows.table.key) in metrics[number]:
                metrics[number][name] = deepcopy(metrics[number][name])
            _add_rows(metrics[number], rows)
        is_concurrent = len({trial.thread for trial in self._trials.values()}) > 1
        return [
            replace(
                trial,
                name=trial.name or f"trial {index}",
                is_concurrent=is_concurrent,
                metrics={} if is_concurrent else metrics[number],
            )
            for index, (number, trial) in enumerate(sorted(self._trials.items()))
        ]

    def _split_rows(self, chunks: list[Rows]) -> Iterator[tuple[int, Rows]]:
        """Yield the rows of `chunks` with the number of their trial, which is 0 before any is known."""
        numbers = sorted(self._trials)
        trials = [self._trials[number] for number in numbers]
        values_by_table = defaultdict(list)
        for rows in chunks:
            values_by_table[rows.table].append(rows.values)
        for table, values in values_by_table.items():
            for index, rows in split_metric_rows(Rows(table, np.concatenate(values)), trials):
                yield numbers[index] if numbers else 0, rows

    def _commit_rows(self, until_s: float) -> None:
        """Assign for good the pending chunks that end no later than `until_s`."""
        ready = [rows for rows in self._pending if not rows["time"][-1] > until_s]
        self._pending = [rows for rows in self._pending if rows["time"][-1] > until_s]
        for number, rows in self._split_rows(ready):
            _add_rows(self._metrics[number], rows)
