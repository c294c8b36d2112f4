"""Pauses training while a GPU is too hot. It never changes clocks, fan speeds or power limits."""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from wincore_nb import hardware
from wincore_nb.diagnostics.recording.training_monitor import TrainingMonitor
from wincore_nb.diagnostics.recording.watch_session import WatchSession, suspend_watch
from wincore_nb.hardware.sample import DEFAULT_PAUSE_THRESHOLD_C
from wincore_nb.results.formatting import format_duration, format_number
from wincore_nb.results.result import Message, Result, ResultView

_METRIC_NAME = "gpu_temperature_c"
_POLL_INTERVAL_S = 0.25
_DEFAULT_HYSTERESIS_C = 5.0
_MAX_THRESHOLD_C = 120


@dataclass(frozen=True)
class ThermalCheck(Result):
    """The result of one `ThermalGuard.check`.

    Attributes:
        temperature_c: The temperature before any pause, or None if no sensor can be read.
        paused_s: How long the check paused.
        reason: Why it did or did not pause.
    """

    temperature_c: float | None
    paused_s: float
    reason: str

    def build_view(self) -> ResultView:
        figures = [
            (format_number(self.temperature_c, " °C"), "GPU"),
            (format_duration(self.paused_s), "paused"),
        ]
        return ResultView(
            "Temperature", figures, [Message("warning" if self.paused_s else "neutral", self.reason)]
        )


def _emit_warning(topic: str, text: str) -> None:
    warnings.warn(text, stacklevel=5)  # the caller of `ThermalGuard.check`


class ThermalGuard:
    """Pauses a training loop in `check` while the GPU is too hot.

    It reads the hottest GPU on which this process has allocated memory or, until there is one, the hottest
    visible GPU. The duration of a pause is excluded from the step times of a watch or of `monitor`.

    Args:
        threshold_c: The temperature at which a pause starts. Defaults to 83. For a GPU with only a junction
            sensor, which reads higher, it defaults to 5 degrees below that GPU's throttling temperature.
        monitor: A monitor that records each reading as the metric `gpu_temperature_c`.
        resume_c: The temperature at which a pause ends. Defaults to 5 degrees below `threshold_c`.
        max_pause_s: The timeout of a pause. After a timeout, no pause starts for the same duration.

    Attributes:
        pauses: The number of pauses so far.
        paused_s: Their total duration.

    Raises:
        ValueError: `threshold_c` is not above 0 and at most 120, `resume_c` is not below it, or `max_pause_s`
            is not positive and finite.
    """

    def __init__(
        self,
        threshold_c: float | None = None,
        monitor: TrainingMonitor | None = None,
        *,
        resume_c: float | None = None,
        max_pause_s: float = 120.0,
    ) -> None:
        self._uses_default_threshold, self._uses_default_resume = threshold_c is None, resume_c is None
        threshold_c = DEFAULT_PAUSE_THRESHOLD_C if threshold_c is None else threshold_c
        self.threshold_c, self.max_pause_s, self._monitor = threshold_c, max_pause_s, monitor
        self.resume_c = threshold_c - _DEFAULT_HYSTERESIS_C if resume_c is None else resume_c
        if not 0 < threshold_c <= _MAX_THRESHOLD_C:
            raise ValueError(
                f"threshold_c (max_temp of a watch) must be above 0 and at most {_MAX_THRESHOLD_C} degrees "
                f"Celsius, not {threshold_c}."
            )
        if not self.resume_c < threshold_c:
            raise ValueError(f"resume_c must be below threshold_c ({threshold_c}), not {self.resume_c}.")
        if not 0 < max_pause_s < math.inf:
            raise ValueError(f"max_pause_s must be positive and finite, not {max_pause_s}.")
        self.pauses, self.paused_s = 0, 0.0
        self._pause_start_s: float | None = None  # None while not paused
        self._next_pause_allowed_s = -math.inf
        self._visible_gpus: list[hardware.GpuEntry] = []
        self._used_gpus: list[hardware.GpuEntry] = []
        self._initialized_backends: tuple[bool, bool] | None = None  # (CUDA, XPU)
        self._reason = self._no_gpus_reason = ""
        self._warned_topics: set[str] = set()
        self._warn: Callable[[str, str], None] = _emit_warning

    def check(self, step: int | None = None) -> ThermalCheck:
        """Read the temperature, and block while the GPU is too hot.

        Args:
            step: The step at which `monitor` records the reading. Defaults to its latest step.

        Returns:
            The temperature, the duration of the pause and the reason.
        """
        self._pause_start_s = None  # a KeyboardInterrupt may have aborted the previous pause
        temperature_c = self._read_temperature()
        previous_paused_s = self.paused_s
        if self._monitor and temperature_c is not None:
            self._monitor.run.log({_METRIC_NAME: temperature_c}, step=step)
        if self._update_pause_state(temperature_c):
            with suspend_watch(), self._monitor.paused() if self._monitor else nullcontext():
                time.sleep(_POLL_INTERVAL_S)
                while self._update_pause_state(self._read_temperature()):
                    time.sleep(_POLL_INTERVAL_S)
        return ThermalCheck(temperature_c, self.paused_s - previous_paused_s, self._reason)

    def attach_to_session(self, session: WatchSession) -> None:
        """Pause a watched loop between steps, without calls to `check`. This implements `max_temp`.

        The sensor is read on the session's flush thread, and warnings become notes of the run.

        Args:
            session: The watch to pause.
        """
        self._warn = session.add_note

        def update_session() -> None:
            is_cooling = self._update_pause_state(self._read_temperature())
            if is_cooling:
                session.add_note(
                    "cooling",
                    f"Training pauses while the GPU cools from {self.threshold_c:g} to {self.resume_c:g} °C.",
                )
            session.set_cooling(is_cooling)

        session.add_tick_callback(update_session)

    def _warn_once(self, topic: str, text: str) -> None:
        self._reason = text
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self._warn(topic, text)

    def _refresh_gpus(self) -> None:
        """List the visible GPUs, and update the default thresholds, which depend on their sensors."""
        entries, self._no_gpus_reason = hardware.list_gpus()
        self._visible_gpus = [entry for entry in entries if entry.device]
        self._used_gpus = []
        if self._uses_default_threshold and self._visible_gpus:
            self.threshold_c = min(entry.gpu.get_pause_threshold_c() for entry in self._visible_gpus)
            if self._uses_default_resume:
                self.resume_c = self.threshold_c - _DEFAULT_HYSTERESIS_C

    def _read_temperature(self) -> float | None:
        """Return the highest temperature of the relevant GPUs, or None if none can be read."""
        is_xpu_initialized = getattr(sys.modules.get("torch.xpu"), "_initialized", False)
        backends = bool(hardware.get_initialized_cuda()), is_xpu_initialized
        if backends != self._initialized_backends:
            self._initialized_backends = backends
            self._refresh_gpus()
        self._used_gpus += [
            entry
            for entry in self._visible_gpus
            if entry not in self._used_gpus and entry.get_allocator_stats()
        ]
        readings = [entry.gpu.read_temperature() for entry in self._used_gpus or self._visible_gpus]
        if temperatures_c := [value for value, _ in readings if value is not None]:
            return float(max(temperatures_c))
        cause = readings[0][1] if readings else self._no_gpus_reason or "no GPU is visible to torch"
        self._warn_once("no sensor", f"No GPU temperature can be read, so training will not pause: {cause}.")
        return None

    def _update_pause_state(self, temperature_c: float | None) -> bool:
        """Start or end a pause according to `temperature_c`, and return whether training must wait."""
        now_s, start_s = time.monotonic(), self._pause_start_s
        if start_s is None:
            if temperature_c is None:
                return False
            if temperature_c < self.threshold_c:
                self._reason = f"Below {self.threshold_c:g} °C."
            elif now_s < self._next_pause_allowed_s:
                self._reason = "The previous pause timed out without cooling the GPU."
            else:
                self._pause_start_s = now_s
                self.pauses += 1
        elif temperature_c is None or temperature_c <= self.resume_c or now_s - start_s >= self.max_pause_s:
            self._pause_start_s = None
            self.paused_s += now_s - start_s
            if temperature_c is not None and temperature_c > self.resume_c:
                self._next_pause_allowed_s = now_s + self.max_pause_s
                self._warn_once(
                    "still hot",
                    f"The GPU is still at {temperature_c:.0f} °C after a pause of "
                    f"{format_duration(self.max_pause_s)}, so training continues. Check for other load "
                    "on the GPU, or raise the threshold.",
                )
            elif temperature_c is not None:
                self._reason = f"Paused until the GPU had cooled to {temperature_c:.0f} °C."
        return self._pause_start_s is not None
