"""`Run`, the interface that live, saved, imported and distributed runs share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from wincore_nb.diagnostics.checks import CheckList
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules import BottleneckReport
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.diagnostics.runs.run_summary import get_trial_state
from wincore_nb.diagnostics.runs.status import RunState, Status, build_status
from wincore_nb.diagnostics.runs.trial_data import TrialEntries, create_trial_data, split_entries
from wincore_nb.record import Entry, Record
from wincore_nb.record.best_metric import get_best
from wincore_nb.record.metric_extremes import MetricPoint
from wincore_nb.record.metric_names import MetricMode
from wincore_nb.record.run_config import get_config
from wincore_nb.record.step_index import StepIndex, create_step_index

if TYPE_CHECKING:
    import pandas as pd


class LiveView(Protocol):
    """Displays a run while it is being recorded."""

    def refresh(self) -> None:
        """Draw the run's current state."""

    def close(self) -> None:
        """Draw the run's final state, and release the view's resources."""


class Run(ABC):
    """One training run. In its DataFrames, a value that was not measured is NaN.

    Attributes:
        path: The run directory, or None if the run is not saved.
        source_paths: The files that the run was loaded from.
    """

    path: Path | None
    source_paths: tuple[Path, ...] = ()

    @abstractmethod
    def lock_record(self) -> AbstractContextManager[tuple[Record, Status]]:
        """Lock the run's record against updates, for reading.

        Returns:
            A context manager that yields the record and the corresponding status.
        """

    @abstractmethod
    def _read_entries(self) -> Iterator[Entry]:
        """Return all entries at full resolution. The record holds only downsampled rows."""

    def status(self) -> Status:
        """Summarize the run's current state.

        Returns:
            The key figures, the correctness and speed lines, and the issues, checks and notes.
        """
        with self.lock_record() as (_, status):
            return status

    @property
    def name(self) -> str:
        """The name of the run, or its ID if it has no name."""
        return self.status().name

    @property
    def state(self) -> RunState:
        """Whether the run is running or paused, or how it ended."""
        return self.status().state

    @property
    def issues(self) -> list[Issue]:
        """The issues that the rules have found."""
        return self.status().issues

    @property
    def checks(self) -> CheckList:
        """A `CheckResult` for every check: whether it passed, failed or was skipped, and why."""
        return self.status().checks

    @property
    def notes(self) -> list[str]:
        """What was not recorded, and why."""
        return self.status().notes

    @property
    def optimizers(self) -> list[str]:
        """The label of each optimizer's series, in order of first step."""
        with self.lock_record() as (record, _):
            return list(record.tables["steps"])

    @property
    def config(self) -> dict[str, Any]:
        """The keys of the `config` option, followed by the detected settings, such as "optimizer.lr"."""
        with self.lock_record() as (record, _):
            return get_config(record)

    @cached_property
    def step_index(self) -> StepIndex:
        """The index through which zoomed charts read a range of steps."""
        return create_step_index(None if self.state == "imported" else self.path, self._read_entries)

    @property
    def trials(self) -> list[Run]:
        """A snapshot of each model's training in a sweep or cross-validation, or [] for a single model."""
        with self.lock_record() as (record, status):
            trials = record.trials.list_trials()
            all_data = create_trial_data(record, trials)
        for index, rows in split_entries(self._read_entries(), trials) if trials else ():
            all_data[index].add_entry(rows)
        states = (get_trial_state(trial, trials, status.state) for trial in trials)
        run_states = ["stopped" if state == "pruned" else cast(RunState, state) for state in states]
        entries = TrialEntries(self._read_entries, trials)
        return [
            TrialRun(self, partial(entries.read_trial, index), data, run_states[index])
            for index, data in enumerate(all_data)
        ]

    def get_best(self, metric: str = "val_loss", mode: MetricMode | None = None) -> MetricPoint:
        """Find the best value of a metric.

        Args:
            metric: A name in `metric_frame()`. "val_loss" also finds a framework's name, such as "eval_loss".
            mode: "min" or "max". By default it is inferred from the name.

        Returns:
            The first best finite `value`, with its `step` and `epoch`.

        Raises:
            KeyError: The run has no such metric.
            ValueError: `mode` is invalid or cannot be inferred, or the metric has no finite value.
        """
        with self.lock_record() as (record, _):
            return get_best(record, metric, mode)

    def bottleneck_report(self) -> BottleneckReport:
        """Analyze where the step time goes.

        Returns:
            The breakdown of step time, with a verdict and recommendations.
        """
        return self.status().bottleneck

    def to_frame(self, optimizer: str | None = None) -> pd.DataFrame:
        """Convert the recorded steps to a DataFrame.

        Args:
            optimizer: One of `optimizers`. By default, all are included.

        Returns:
            A row per optimizer step.

        Raises:
            KeyError: The run has no such optimizer.
        """
        from wincore_nb.diagnostics.runs.dataframes import build_step_frame

        self._check_optimizer(optimizer)
        return build_step_frame(self._read_entries(), optimizer)

    def layer_frame(self, optimizer: str | None = None) -> pd.DataFrame:
        """Convert the per-layer gradient norms to a DataFrame.

        Args:
            optimizer: One of `optimizers`. Defaults to the first.

        Returns:
            A row per sampled step and a column per layer.

        Raises:
            KeyError: The run has no such optimizer.
        """
        from wincore_nb.diagnostics.runs.dataframes import build_layer_frame

        self._check_optimizer(optimizer)
        return build_layer_frame(self._read_entries(), optimizer or next(iter(self.optimizers), None))

    def hardware_frame(self) -> pd.DataFrame:
        """Convert the hardware samples to a DataFrame.

        Returns:
            A row per sample and device. `time` has the same origin as in `to_frame`.
        """
        from wincore_nb.diagnostics.runs.dataframes import build_hardware_frame

        entries = self._read_entries()
        with self.lock_record() as (record, _):
            devices = record.facts.get("devices", {})
        return build_hardware_frame(entries, {key: device["label"] for key, device in devices.items()})

    def metric_frame(self) -> pd.DataFrame:
        """Convert the logged metrics to a DataFrame.

        Returns:
            A row per value, with the columns `step`, `time`, `name` and `value`.
        """
        from wincore_nb.diagnostics.runs.dataframes import build_metric_frame

        return build_metric_frame(self._read_entries())

    def _check_optimizer(self, optimizer: str | None) -> None:
        if optimizer is not None and optimizer not in self.optimizers:
            raise KeyError(f"optimizer must be one of {self.optimizers}, got {optimizer!r}.")

    def __repr__(self) -> str:
        return str(self.status())


class TrialRun(Run):
    """One of `Run.trials`. It has the trial's steps, layers and metrics, and no hardware samples."""

    def __init__(
        self, parent: Run, read_entries: Callable[[], Iterator[Entry]], data: RunData, state: RunState
    ) -> None:
        self.path, self.source_paths = None, parent.source_paths
        self._read_trial = read_entries
        self._record = data.record
        self._status = build_status(data, state)

    def lock_record(self) -> AbstractContextManager[tuple[Record, Status]]:
        return nullcontext((self._record, self._status))

    def _read_entries(self) -> Iterator[Entry]:
        return self._read_trial()
