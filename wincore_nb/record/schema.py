"""The schema of a run record: step phases, table columns, rows and events.

docs/run-format.md gives the meaning of each column and event.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import nan
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
TableKind = Literal["steps", "layers", "hardware", "metrics"]


class StepPhase(NamedTuple):
    """One part of a training step. The durations of a step's phases add up to `step_s`.

    Attributes:
        name: The key in reports and chart legends.
        label: A noun phrase for messages, as in "most of the delay is in {label}".
        is_compute: Whether the phase is the model's own computation, as opposed to waiting or other code.
        color: The phase's color in every chart.
    """

    name: str
    label: str
    is_compute: bool
    color: str

    @property
    def column(self) -> str:
        """The column of the steps table that stores the phase's duration."""
        return f"{self.name}_s"


# To add a phase, add a line here and mark it in a probe (see diagnostics/probes/step_buffer.py).
STEP_PHASES = (
    StepPhase("data", "loading data", False, "#f59e0b"),
    StepPhase("h2d", "copying batches to the GPU", False, "#ec4899"),
    StepPhase("forward", "the forward pass", True, "#38bdf8"),
    StepPhase("backward", "the backward pass", True, "#6366f1"),
    StepPhase("communication", "waiting for other ranks", False, "#c084fc"),
    StepPhase("optimizer", "the optimizer", True, "#10b981"),
    StepPhase("other", "code outside the model", False, "#94a3b8"),
)
PHASES = tuple(phase.name for phase in STEP_PHASES)
PHASE_COLUMNS = tuple(phase.column for phase in STEP_PHASES)

STEP_COLUMNS = (
    "step",
    "time",
    "loss",
    "loss_nonfinite",
    "grad_norm",
    "grad_nonfinite",
    "lr",
    "loss_scale",
    "skipped",
    "samples",
    "step_s",
    *PHASE_COLUMNS,
    "loader_start_s",
    "validation_s",
    "checkpoint_s",
    "sync_s",
    "gpu_lag_s",
    "compiled",
    "ram_bytes",
    "vram_bytes",
    "overhead_s",
    "epoch",
)
HARDWARE_COLUMNS = (
    "time",
    "temperature_c",
    "used_bytes",
    "total_bytes",
    "process_bytes",
    "reserved_bytes",
    "utilization",
    "power_w",
    "clock_mhz",
    "memory_clock_mhz",
    "throttle_bits",
    "other_utilization",
)
METRIC_COLUMNS = ("step", "time", "value", "nonfinite", "epoch")
CHECKPOINTS_FACT = "checkpoints"


def get_optimizer_fact_name(label: str) -> str:
    """Return the name of the fact that holds the configuration of the optimizer `label`."""
    return f"config:{label}"


@dataclass(frozen=True, eq=False)
class TableSchema:
    """The identity and columns of one table. `key` names its optimizer, device or metric."""

    kind: TableKind
    key: str
    columns: tuple[str, ...]

    @cached_property
    def index(self) -> dict[str, int]:
        """The index of each column, by name."""
        return {name: i for i, name in enumerate(self.columns)}


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a table. NaN means "not measured" unless the row's `nonfinite` flag is set.

    Build them by column name, with `from_dicts` or `from_columns`, so that no caller depends on column order.
    """

    table: TableSchema
    values: Array

    @classmethod
    def from_dicts(cls, table: TableSchema, rows: Iterable[Mapping[str, float]]) -> Rows:
        """Build rows from one mapping of column names to values per row. Omitted columns are NaN.

        Raises:
            KeyError: A name is not a column of `table`.
        """
        defaults = dict.fromkeys(table.columns, nan)
        values = list[float]()
        for row in rows:
            full_row = {**defaults, **row}
            if len(full_row) != len(defaults):
                raise _create_column_error(table, row)
            values += full_row.values()
        return cls(table, np.array(values, dtype=np.float64).reshape(-1, len(table.columns)))

    @classmethod
    def from_columns(cls, table: TableSchema, row_count: int, columns: Mapping[str, ArrayLike]) -> Rows:
        """Build `row_count` rows from a sequence or a constant per column. Omitted columns are NaN.

        Raises:
            KeyError: A name is not a column of `table`.
        """
        if not columns.keys() <= table.index.keys():
            raise _create_column_error(table, columns)
        values = np.full((row_count, len(table.columns)), nan, order="F")
        for name, column in columns.items():
            values[:, table.index[name]] = column
        return cls(table, values)

    def __getitem__(self, column: str) -> Array:
        return self.values[:, self.table.index[column]]

    def __len__(self) -> int:
        return len(self.values)


def _create_column_error(table: TableSchema, names: Iterable[str]) -> KeyError:
    unknown = [name for name in names if name not in table.index]
    return KeyError(f"Unknown columns {unknown} for the {table.kind} table: expected {list(table.columns)}.")


class Event(NamedTuple):
    """A JSON entry of a run: its start or end, updated facts, a NaN guard's finding, or a note."""

    kind: Literal["start", "fact", "finding", "note", "end"]
    data: dict[str, Any]


Entry = Rows | Event
