"""Finds a `ReduceLROnPlateau` whose metric only ever moves in the direction that its `mode` calls worse."""

from __future__ import annotations

from math import isfinite
from types import FrameType
from weakref import WeakKeyDictionary

from torch.optim.lr_scheduler import ReduceLROnPlateau

from wincore_nb._utils.user_code import SourceLine, find_user_line
from wincore_nb.diagnostics.probes.optimization.observation import OptimizationProbe
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.searches import find_creation_line

_CODE = "scheduler_misconfigured"
_MIN_VALUES = 4
_MAX_VALUES = 64  # per scheduler
_MAX_CALLS = 1024  # observed per run


class PlateauModeProbe(OptimizationProbe):
    """Publishes the values of such a metric. `SchedulerRule` compares them with the run's losses."""

    name = "plateau mode"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._values: WeakKeyDictionary[ReduceLROnPlateau, list[float]] = WeakKeyDictionary()
        self._lines: WeakKeyDictionary[ReduceLROnPlateau, SourceLine | None] = WeakKeyDictionary()
        self._call_count = 0
        self._creation = self.create_listener([ReduceLROnPlateau.__init__], self._record_creation)
        self._stepping = self.create_listener([ReduceLROnPlateau.step], self._record_step)

    def on_resume(self) -> None:
        self._creation.set_enabled(True)
        self._stepping.set_enabled(self._call_count < _MAX_CALLS)

    def _record_creation(self, frame: FrameType) -> None:
        self._lines[frame.f_locals["self"]] = find_user_line(frame)

    def _record_step(self, frame: FrameType) -> None:
        self._call_count += 1
        self._stepping.set_enabled(self._call_count < _MAX_CALLS)
        # `current` is the metric as a float. Converting the argument again would synchronize with a GPU.
        scheduler = frame.f_locals["self"]
        value = frame.f_locals.get("current")
        values = self._values.setdefault(scheduler, [])
        if not isinstance(value, float) or not isfinite(value) or len(values) == _MAX_VALUES:
            return
        values.append(value)
        if len(values) < _MIN_VALUES:
            return
        if scheduler not in self._lines:
            self._lines[scheduler] = find_creation_line(scheduler) or find_user_line(frame)
        line = self._lines[scheduler]
        select_best = min if scheduler.mode == "min" else max
        key = f"{line} mode"
        if select_best(values) == values[0]:
            evidence = {"scheduler": type(scheduler).__name__, "mode": scheduler.mode, "values": values}
            self.context.checks.report_finding(_CODE, 0, line, key, cause="wrong_mode", **evidence)
        else:
            self.context.checks.retract_finding(_CODE, key)
