"""Lists the metrics that changed around the first step of an issue. They are correlations, not causes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.record import Event, Rows
from wincore_nb.record.schema import Array
from wincore_nb.results.formatting import format_number, sanitize_text

DEFAULT_SIGNAL_WINDOW = 3  # steps before and after the first step of an issue
_MAX_RECENT_ROWS = 1024  # an incident is detected within this many steps of its start
_MAX_OPTIMIZERS = 4  # a sweep has hundreds, and only the newest can have a new issue
_MAX_METRICS_IN_MESSAGE = 4
_MAX_TEMPERATURE_OFFSET_S = 2.0
_MIN_LR_CHANGE_FRACTION = 0.25
# A value has changed if it differs from the median of the preceding ones by their range and by a fraction.
_BASELINE_VALUE_COUNT = 20
_MIN_CHANGE_FRACTION = 0.15
_MIN_CHANGE_RANGE_FACTOR = 2.0
_LR_CHANGE_NAME = "learning rate changed to"
# Copies of the issue's own curves.
_REDUNDANT_NAME = re.compile(r"(train(ing)?[/_])?(loss|grad_norm)(_step)?")

# By table kind: the column that distances are measured in, the value, and any other column needed.
_COLUMNS = {
    "steps": ("step", "lr", "time"),
    "metrics": ("step", "value"),
    "hardware": ("time", "temperature_c"),
}


class _NearbyValue(NamedTuple):
    """A metric's value near an issue. `changed_from` is its earlier level, or None if it is unchanged."""

    distance: float
    value: float
    changed_from: float | None


_NearestValues = dict[str, _NearbyValue]  # by metric name


class NearbyMetricTracker:
    """Keeps the recent logged metrics, learning rates and GPU temperatures, to attach them to issues."""

    def __init__(self) -> None:
        self._window_steps = DEFAULT_SIGNAL_WINDOW
        self._recent_columns: dict[tuple[str, str], Array] = {}  # by table kind and key
        self._nearest_by_step: dict[int, _NearestValues] = {}

    def observe_event(self, event: Event) -> None:
        if event.kind == "start":
            self._window_steps = event.data.get("signal_window", DEFAULT_SIGNAL_WINDOW)

    def observe_rows(self, rows: Rows) -> None:
        kind = rows.table.kind
        table_id = (kind, rows.table.key)
        if kind not in _COLUMNS or table_id == ("hardware", "cpu"):
            return
        columns = np.array([rows[column] for column in _COLUMNS[kind]])
        if table_id in self._recent_columns:
            columns = np.hstack([self._recent_columns[table_id][:, -_MAX_RECENT_ROWS:], columns])
        elif kind == "steps":
            optimizer_ids = [other for other in self._recent_columns if other[0] == "steps"]
            for old_id in optimizer_ids[: 1 - _MAX_OPTIMIZERS]:
                del self._recent_columns[old_id]
        self._recent_columns[table_id] = columns

    def capture_steps(self, steps: Iterable[int]) -> None:
        """Save the values nearest to each of `steps`, before newer rows replace them."""
        window = self._window_steps
        for step in steps:
            nearest = self._nearest_by_step.setdefault(step, {})
            for (kind, name), columns in self._recent_columns.items():
                if kind != "hardware" and columns[0].min() - window <= step <= columns[0].max() + window:
                    if kind == "metrics":
                        _update_nearest(nearest, name, columns, step, window)
                    else:
                        self._capture_lr_and_temperatures(nearest, columns, step)

    def _capture_lr_and_temperatures(self, nearest: _NearestValues, step_columns: Array, step: int) -> None:
        steps, lrs, times_s = step_columns
        with np.errstate(invalid="ignore"):  # an infinite rate
            is_changed = np.abs(np.diff(lrs)) > _MIN_LR_CHANGE_FRACTION * np.abs(lrs[:-1])
        lr_changes = step_columns[:2, np.flatnonzero(is_changed) + 1]
        _update_nearest(nearest, _LR_CHANGE_NAME, lr_changes, step, self._window_steps)
        for time_s in times_s[steps == step][:1]:
            for (kind, device), columns in self._recent_columns.items():
                if kind == "hardware":
                    samples = columns[:, ~np.isnan(columns[1])]
                    _update_nearest(
                        nearest, f"{device} temperature", samples, time_s, _MAX_TEMPERATURE_OFFSET_S
                    )

    def annotate_issue(self, issue: Issue) -> Issue:
        """Return `issue` with the nearby values in `data["signals"]`, and the changed ones in its message."""
        nearest = self._nearest_by_step.get(issue.step)
        if not nearest:
            return issue
        signals, changes = {}, []
        for name, (_, value, changed_from) in sorted(nearest.items()):
            signals[name] = value
            if name == _LR_CHANGE_NAME:
                changes.append(f"{name} {format_number(value)}")
            elif changed_from is not None and not _REDUNDANT_NAME.fullmatch(name):
                change = f"from {format_number(changed_from)} to {format_number(value)}"
                changes.append(f"{sanitize_text(name, 40)} went {change}")
        message = issue.message
        if changes:
            listing = ", ".join(changes[:_MAX_METRICS_IN_MESSAGE])
            message += f" Around that step, though not necessarily the cause: {listing}."
        return replace(issue, message=message, data={**issue.data, "signals": signals})


def _update_nearest(
    nearest: _NearestValues, name: str, columns: Array, target: float, max_distance: float
) -> None:
    """Store the value in `columns[1]` whose position in `columns[0]` is the nearest to `target` so far."""
    if columns.size:
        distances = np.abs(columns[0] - target)
        index = distances.argmin()
        if distances[index] <= max_distance and (
            name not in nearest or distances[index] < nearest[name].distance
        ):
            value = float(columns[1, index])
            earlier_values = columns[1, columns[0] < target - max_distance][-_BASELINE_VALUE_COUNT:]
            nearest[name] = _NearbyValue(
                float(distances[index]), value, _find_changed_level(earlier_values, value)
            )


def _find_changed_level(earlier_values: Array, value: float) -> float | None:
    """Return the median of `earlier_values` if `value` is clearly different from them, and otherwise None."""
    earlier_values = earlier_values[np.isfinite(earlier_values)]
    if not len(earlier_values):
        return None
    level = float(np.median(earlier_values))
    min_change = max(
        _MIN_CHANGE_FRACTION * abs(level), _MIN_CHANGE_RANGE_FACTOR * float(np.ptp(earlier_values))
    )
    return None if abs(value - level) <= min_change else level
