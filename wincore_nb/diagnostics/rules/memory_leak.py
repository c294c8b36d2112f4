"""Detects steadily growing memory usage, and estimates when the memory will run out."""

from __future__ import annotations

import math
from collections import deque
from itertools import pairwise
from typing import Literal

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.check_coverage import RequiredMeasurement, assess_measurement
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.record import DownsampledSeries, Rows
from wincore_nb.record.schema import Array
from wincore_nb.results.formatting import format_duration, format_size, nan_to_none

MEMORY_LEAK = IssueType("memory_leak", "warning")

# A position is a step, or a time in seconds in a hardware log.
_MIN_POSITION = 20  # memory grows legitimately during the first steps
_MIN_SPAN = 50
_MAX_REMAINING_FOR_WARNING = 200_000
_MIN_GROWTH_BYTES = 32 * 2**20
_MIN_QUARTER_RATE_FRACTION = 0.4  # each quarter of the span must grow at this fraction of the mean rate
_MIN_SAMPLES = 5
_MAX_RECENT_SAMPLES = 52
_MAX_HISTORY_SAMPLES = 64
_FULL_RATE_SAMPLES = 2048  # the sampling rate halves at this count, and each time that the count doubles

_Sample = tuple[float, float]  # (position, used bytes)


class _LeakDetector:
    """Finds a fast leak in the newest samples, and a slow one in a subsample of the whole run."""

    def __init__(self, memory_name: str, unit: Literal["step", "second"]) -> None:
        self._memory_name, self._unit = memory_name, unit
        self._recent: deque[_Sample] = deque(maxlen=_MAX_RECENT_SAMPLES)
        self._history: list[_Sample] = []
        self._history_stride = 1
        self._received_count = self._processed_count = 0
        self._first_position: float | None = None  # of the leak
        self._last_position = self._bytes_per_unit = 0.0
        self._is_growing = False

    def add_samples(self, positions: Array, used_bytes: Array) -> None:
        indices = np.flatnonzero(np.isfinite(used_bytes) & (positions >= _MIN_POSITION))
        if not len(indices):
            return
        ordinals = self._received_count + np.arange(len(indices))
        self._received_count += len(indices)
        strides = 2 ** np.frexp(ordinals // _FULL_RATE_SAMPLES)[1]
        indices = indices[ordinals % strides == 0]
        for sample in zip(positions[indices].tolist(), used_bytes[indices].tolist(), strict=True):
            self._add_sample(sample)

    def _add_sample(self, sample: _Sample) -> None:
        self._recent.append(sample)
        if self._processed_count % self._history_stride == 0:
            self._history.append(sample)
            if len(self._history) > _MAX_HISTORY_SAMPLES:
                self._history, self._history_stride = self._history[::2], 2 * self._history_stride
        self._processed_count += 1
        position = sample[0]
        history = self._history
        recent = list(self._recent)
        start_indices = range(len(recent) - _MIN_SAMPLES, -1, -1)
        shortest_start = next((i for i in start_indices if position - recent[i][0] >= _MIN_SPAN), 0)
        windows = (history, history[len(history) // 2 :], recent, recent[shortest_start:])
        window = next(filter(_is_growing_steadily, windows), None)
        self._is_growing = window is not None
        if window:
            if self._first_position is None:
                self._first_position = window[0][0]
            self._last_position = position
            self._bytes_per_unit = (window[-1][1] - window[0][1]) / (window[-1][0] - window[0][0])

    def build_issues(self, device_samples: DownsampledSeries | None) -> list[Issue]:
        """Return the leak, if any. `device_samples` is the hardware table that gives the free memory."""
        if self._first_position is None:
            return []
        unit = self._unit
        rate = self._bytes_per_unit
        free_bytes = _get_free_bytes(device_samples)
        remaining = int(free_bytes / rate) if free_bytes is not None and self._is_growing else None
        rate_text = format_size(rate) if rate >= 2**20 else f"{rate / 1024:.0f} KiB"
        message = (
            f"{self._memory_name} grew by {rate_text} per {unit} from {unit} {self._first_position:,.0f}"
        )
        if self._is_growing:
            if remaining is not None:
                remaining_text = f"{remaining:,} steps" if unit == "step" else format_duration(remaining)
                message += f", and will run out in about {remaining_text}"
            message += (
                ". Check for tensors that are retained from each step: store loss.item() or "
                "output.detach().cpu() instead, or nothing."
            )
        else:
            message += f" to {self._last_position:,.0f}, and has stopped growing."
        data = {
            "memory": self._memory_name,
            f"bytes_per_{unit}": rate,
            f"{unit}s_left": remaining,
            "last_step": int(self._last_position),
        }
        is_urgent = self._is_growing and (remaining or 0) < _MAX_REMAINING_FOR_WARNING
        step = int(self._first_position)
        return [MEMORY_LEAK.create_issue(step, message, data, "warning" if is_urgent else "info")]


class MemoryLeakRule(Rule):
    """Reports `memory_leak` for the process's RAM and VRAM, or for each GPU in an nvidia-smi log."""

    scope = RuleScope.RUN
    issue_types = (MEMORY_LEAK,)
    table_kinds = ("steps", "hardware")

    def __init__(self) -> None:
        self._ram_detector = _LeakDetector("RAM", "step")
        self._vram_detector = _LeakDetector("VRAM", "step")
        self._log_detectors: dict[str, _LeakDetector] = {}  # by GPU key

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        record, key = context.record, rows.table.key
        if rows.table.kind == "steps":
            if key == record.get_current_optimizers()[0].table.key:  # all optimizers share the memory
                self._ram_detector.add_samples(rows["step"], rows["ram_bytes"])
                self._vram_detector.add_samples(rows["step"], rows["vram_bytes"])
        elif key != "cpu" and record.start.get("source") == "nvidia-smi":
            if key not in self._log_detectors:
                self._log_detectors[key] = _LeakDetector(f"VRAM of {key}", "second")
            self._log_detectors[key].add_samples(rows["time"], rows["used_bytes"])

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        measurement = RequiredMeasurement("memory samples", ("ram_bytes", "vram_bytes"), _MIN_SAMPLES)
        if context.record.start.get("source") == "nvidia-smi":
            measurement = RequiredMeasurement("VRAM samples", ("used_bytes",), _MIN_SAMPLES, "hardware")
        elif all(
            series.get_last("step") < _MIN_POSITION + _MIN_SPAN
            for series in context.record.tables["steps"].values()
        ):
            return CheckResult(code, "skipped", f"It needs {_MIN_POSITION + _MIN_SPAN} steps.")
        return assess_measurement(code, context.record, measurement, "Memory use did not grow steadily")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        hardware = context.record.tables["hardware"]
        ram_issues = self._ram_detector.build_issues(hardware.get("cpu"))
        vram_issues = self._vram_detector.build_issues(
            context.record.get_device_series(context.get_fact("gpu"))
        )
        is_side_effect = ram_issues and vram_issues and _is_side_effect(ram_issues[0], vram_issues[0])
        issues = vram_issues if is_side_effect else ram_issues + vram_issues
        for key, detector in self._log_detectors.items():
            issues += detector.build_issues(hardware.get(key))
        return issues


def _is_side_effect(ram_leak: Issue, vram_leak: Issue) -> bool:
    """Return whether the RAM growth is the slower and less urgent one: retained GPU tensors also use RAM."""
    ram, vram = ram_leak.data, vram_leak.data
    is_less_urgent = ram["steps_left"] is None or ram["steps_left"] >= (
        math.inf if vram["steps_left"] is None else vram["steps_left"]
    )
    return bool(is_less_urgent and ram["bytes_per_step"] < vram["bytes_per_step"])


def _is_growing_steadily(samples: list[_Sample]) -> bool:
    if len(samples) < _MIN_SAMPLES:
        return False
    span, growth_bytes = samples[-1][0] - samples[0][0], samples[-1][1] - samples[0][1]
    if span < _MIN_SPAN or growth_bytes < _MIN_GROWTH_BYTES:
        return False
    min_rate = _MIN_QUARTER_RATE_FRACTION * growth_bytes / span
    quarters = pairwise(samples[round(i * (len(samples) - 1) / 4)] for i in range(5))
    return all(end[1] - start[1] >= min_rate * (end[0] - start[0]) for start, end in quarters)


def _get_free_bytes(samples: DownsampledSeries | None) -> float | None:
    """Return the device's latest free memory, including torch's unused cache."""
    if samples is None:
        return None
    cached_bytes = nan_to_none(samples.get_last("reserved_bytes") - samples.get_last("process_bytes")) or 0.0
    return nan_to_none(samples.get_last("total_bytes") - samples.get_last("used_bytes") + cached_bytes)
