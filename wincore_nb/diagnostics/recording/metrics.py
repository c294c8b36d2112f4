"""Scalars that the user or a framework logs. A GPU tensor is read asynchronously, without synchronizing."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from math import isfinite, isnan, nan
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wincore_nb.record import Entry, Rows, TableSchema
from wincore_nb.record.metric_names import VALIDATION_LOSS, is_validation_loss
from wincore_nb.record.schema import METRIC_COLUMNS
from wincore_nb.record.trials import OPTIMIZER_COLUMN

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.async_readback import AsyncReadback

MAX_METRIC_NAMES = 1000
_MAX_CAPTURED_NAME_LENGTH = 200


class ScalarReader:
    """Converts Python, NumPy and torch scalars to floats. It imports torch only when given a tensor.

    A read has two stages. `start_read` returns a handle, and appends any pending device events to a list.
    Once `is_ready` is true for that list, `finish_read` converts the handle to its value.
    """

    def __init__(self) -> None:
        self._readback: AsyncReadback | None = None

    def set_readback(self, readback: AsyncReadback) -> None:
        """Use the probes' `readback`, which knows when a CUDA graph capture forbids querying events."""
        self._readback = readback

    def start_read(self, name: str, value: object, events: list[Any]) -> Any:
        """Return a handle for `value`. `name` is used only in the error message.

        Raises:
            TypeError: `value` is not one real number.
        """
        if type(value) is float:
            return value
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            if value.numel() == 1 and not value.is_complex():
                return self.start_tensor_read(value, events)
        elif isinstance(value, (Real, np.bool_)):
            return float(value)
        elif isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
            return float(value.item())
        shape_text = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(f"{name!r} must be one real number, got {type(value).__name__}{shape_text}.")

    def start_tensor_read(self, tensor: Any, events: list[Any]) -> Any:
        """Return a handle for a scalar or vector `tensor`, without validating it."""
        if self._readback is None:
            from wincore_nb.diagnostics.probes.async_readback import AsyncReadback

            self._readback = AsyncReadback()
        return self._readback.start_copy(tensor, events)

    def is_ready(self, events: list[Any], block: bool) -> bool:
        """Return whether all `events` have completed. With `block`, wait for them."""
        return not events or self._readback is None or self._readback.are_events_complete(events, block)

    def finish_read(self, handle: Any) -> Any:
        """Return the value of `handle`. The handle of a GPU tensor can be read only once."""
        return self._readback.read_value(handle) if self._readback else handle


class _PendingMetric(NamedTuple):
    """A logged value that has not been added to the record."""

    table: TableSchema
    position: MetricPosition
    handle: Any
    events: list[Any]


class MetricPosition(NamedTuple):
    """When a value was measured. `time_s` is from the start of the run, and `epoch` is NaN if unknown.

    `optimizer_index` is NaN unless the value belongs to a trial other than the one that started last.
    """

    step: int
    epoch: float
    time_s: float
    optimizer_index: float = nan


class MetricSource:
    """The entry source for logged and captured values, with one table per metric name.

    Args:
        scalar_reader: Reads the values.
        get_position: Returns the current position of the calling thread.
        add_note: Adds a note to the run. Takes the topic and the text.

    Attributes:
        has_logged_validation_loss: Whether the user or a framework has logged a validation loss.
        replaces_validation_loss: Whether that loss takes the place of the one that the watch computes.
        nonfinite_names: The metrics that have been NaN or infinite, in order.
        find_resumed_optimizer: Returns the current `MetricPosition.optimizer_index`.
    """

    def __init__(
        self,
        scalar_reader: ScalarReader,
        get_position: Callable[[], MetricPosition],
        add_note: Callable[[str, str], None],
    ) -> None:
        self.has_logged_validation_loss = self.replaces_validation_loss = False
        self.nonfinite_names: dict[str, None] = {}
        self.find_resumed_optimizer: Callable[[], float] = lambda: nan
        self._get_position = get_position
        self._scalar_reader, self._add_note = scalar_reader, add_note
        self._tables: dict[str, TableSchema] = {}
        self._user_names: set[str] = set()
        self._pending: deque[_PendingMetric] = deque()

    def get_position(self) -> MetricPosition:
        """Return the current position of the calling thread."""
        position, index = self._get_position(), self.find_resumed_optimizer()
        return position if isnan(index) else position._replace(optimizer_index=index)

    def add_logged_value(self, name: str, value: object, step: int | None) -> None:
        """Queue a value from `run.log`. If `step` is None, use the latest step.

        Raises:
            TypeError: `value` is not one real number.
        """
        position = self.get_position()
        if self.add_value(name, value, position if step is None else position._replace(step=step)):
            self._user_names.add(name)
        self._register_logged_name(name, is_from_trainer=False)

    def add_captured_value(self, name: str, value: object, is_from_trainer: bool = False) -> None:
        """Queue a value that another logger received, unless it is no scalar or `run.log` has that name."""
        if name not in self._user_names:
            with suppress(TypeError):
                self.add_value(name[:_MAX_CAPTURED_NAME_LENGTH], value, self.get_position())
                self._register_logged_name(name, is_from_trainer)

    def add_value(self, name: str, value: object, position: MetricPosition) -> bool:
        """Queue `value`. Return False, and drop it, if a new `name` would exceed `MAX_METRIC_NAMES`.

        Raises:
            TypeError: `value` is not one real number.
        """
        events: list[Any] = []
        handle = self._scalar_reader.start_read(name, value, events)
        if name not in self._tables:
            if len(self._tables) >= MAX_METRIC_NAMES:
                text = f"A run stores at most {MAX_METRIC_NAMES:,} metric names; others are dropped."
                self._add_note("metric names", text)
                return False
            self._tables[name] = TableSchema("metrics", name, (*METRIC_COLUMNS, OPTIMIZER_COLUMN))
        self._pending.append(_PendingMetric(self._tables[name], position, handle, events))
        return True

    def collect(self, final: bool) -> list[Entry]:
        """Return rows for the queued values, up to the first that is still being copied from a GPU."""
        rows_by_table = defaultdict(list)
        for _ in range(len(self._pending)):
            if not self._scalar_reader.is_ready(self._pending[0].events, block=final):
                break
            table, (step, epoch, time_s, optimizer_index), handle, _ = self._pending.popleft()
            value = self._scalar_reader.finish_read(handle)
            if not isfinite(value):
                self.nonfinite_names[table.key] = None
            rows_by_table[table].append(
                {
                    "step": step,
                    "epoch": epoch,
                    "time": time_s,
                    "value": value,
                    "nonfinite": not isfinite(value),
                    OPTIMIZER_COLUMN: optimizer_index,
                }
            )
        return [Rows.from_dicts(table, rows) for table, rows in rows_by_table.items()]

    def _register_logged_name(self, name: str, is_from_trainer: bool) -> None:
        if is_validation_loss(name):
            self.has_logged_validation_loss = True
            self.replaces_validation_loss |= is_from_trainer or name == VALIDATION_LOSS
