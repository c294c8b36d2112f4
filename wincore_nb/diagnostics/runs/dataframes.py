"""Converts a run's entries to DataFrames."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd

from wincore_nb.hardware import describe_throttle_reasons
from wincore_nb.record import Entry, Rows, TableSchema
from wincore_nb.record.schema import (
    HARDWARE_COLUMNS,
    METRIC_COLUMNS,
    PHASE_COLUMNS,
    STEP_COLUMNS,
    Array,
    TableKind,
)

_LEADING_COLUMNS = ["step", "loss", "grad_norm", "lr", "step_s", *PHASE_COLUMNS]


def _concatenate_tables(
    entries: Iterable[Entry], kind: TableKind, key: str | None = None
) -> dict[TableSchema, Array]:
    """Return the rows of each table of `kind`, or only of those with `key`."""
    chunks = defaultdict(list)
    for entry in entries:
        if isinstance(entry, Rows) and entry.table.kind == kind and key in (None, entry.table.key):
            chunks[entry.table].append(entry.values)
    return {table: np.concatenate(values) for table, values in chunks.items()}


def _merge_tables(
    tables: dict[TableSchema, Array], key_column: str, columns: tuple[str, ...]
) -> pd.DataFrame:
    """Merge `tables` in time order, with each row's table key in `key_column`.

    `columns` are those of the result if it is empty.
    """
    frames = [
        pd.DataFrame(values, columns=list(table.columns), copy=False).assign(**{key_column: table.key})
        for table, values in tables.items()
    ]
    if not frames:
        return pd.DataFrame(columns=list(columns), dtype=float).assign(**{key_column: ""})
    if len(frames) == 1:
        return frames[0]
    return pd.concat(frames).sort_values("time", kind="stable", ignore_index=True)


def build_step_frame(entries: Iterable[Entry], optimizer: str | None) -> pd.DataFrame:
    """Return a row per step of `optimizer`, or of all optimizers if it is None."""
    frame = _merge_tables(_concatenate_tables(entries, "steps", optimizer), "optimizer", STEP_COLUMNS)
    frame = frame.fillna({"skipped": 0, "compiled": 0}).astype(
        {"step": "int64", "loss_nonfinite": bool, "grad_nonfinite": bool, "skipped": bool, "compiled": bool}
    )
    if "epoch" not in frame:  # absent from older files
        frame["epoch"] = np.nan
    frame["samples_per_s"] = frame["samples"] / frame["step_s"]
    return frame[[*_LEADING_COLUMNS, *frame.columns.drop(_LEADING_COLUMNS)]]


def build_layer_frame(entries: Iterable[Entry], optimizer: str | None) -> pd.DataFrame:
    """Return the gradient norms of `optimizer`, indexed by step, with a column per layer."""
    frames = [
        pd.DataFrame(
            values[:, 1:], pd.Index(values[:, 0].astype("int64"), name="step"), list(table.columns[1:])
        )
        for table, values in _concatenate_tables(entries, "layers", optimizer).items()
    ]
    return pd.concat(frames) if frames else pd.DataFrame(index=pd.Index([], dtype="int64", name="step"))


def build_hardware_frame(entries: Iterable[Entry], labels: dict[str, str]) -> pd.DataFrame:
    """Return a row per sample and device. `labels` maps device keys to the names to show."""
    frame = _merge_tables(_concatenate_tables(entries, "hardware"), "device", HARDWARE_COLUMNS)
    frame.insert(1, "device", frame.pop("device").replace(labels))
    bits = frame.pop("throttle_bits")
    frame["throttle_reasons"] = bits.map(
        {mask: ", ".join(describe_throttle_reasons(int(mask))) for mask in bits.dropna().unique()}
    )
    return frame


def build_metric_frame(entries: Iterable[Entry]) -> pd.DataFrame:
    """Return a row per logged value."""
    frame = _merge_tables(_concatenate_tables(entries, "metrics"), "name", METRIC_COLUMNS)
    return frame[["step", "time", "name", "value"]].astype({"step": "int64"})
