"""Measures how much the guard lengthens each step, which the dashboard adds to its overhead figure."""

from __future__ import annotations

from time import perf_counter


class OverheadMeter:
    """Totals one thread's times from the end of one step to the end of the next.

    If the host is the bottleneck, all of the guard's host time counts. If the GPU is, the checks are
    deferred, and only their kernels count, along with the guard's host time before the GPU has work again.

    Attributes:
        guard_s: The host time spent in the guard, including its checks.
        started_s: The time at which the thread last entered the guard.
        is_host_ahead: Whether the step's check has been deferred.
    """

    def __init__(self) -> None:
        self.guard_s = self.started_s = self._check_s = self._launch_s = self._gpu_s = self._idle_s = 0.0
        self.is_host_ahead = False
        self._check_end_s: float | None = None

    def add_check(self, started_s: float) -> None:
        """Record a check that began at `started_s`, and has waited for the GPU."""
        self._check_end_s = perf_counter()
        self._check_s += self._check_end_s - started_s

    def add_deferred_checks(self, started_s: float, gpu_s: float, was_gpu_idle: bool) -> None:
        """Record that checks which took `gpu_s` on the GPU were read from `started_s` until now.

        The wait costs nothing, since the optimizer's kernels are queued behind the checks. `was_gpu_idle`
        means that the loop had already waited for the GPU itself.
        """
        if was_gpu_idle:
            self._idle_s = self.guard_s + started_s - self.started_s
        self._gpu_s += gpu_s
        self.guard_s -= perf_counter() - started_s

    def end_launch(self) -> None:
        """Record that kernels have been launched again since the last check."""
        if self._check_end_s is not None:
            self._launch_s, self._check_end_s = perf_counter() - self._check_end_s, None

    def finish_step(self) -> float:
        """Return the time added to the current step, and start the next."""
        self.end_launch()
        previous_s, self.started_s = self.started_s, perf_counter()
        self.guard_s += self.started_s - previous_s
        if self.is_host_ahead:
            overhead_s = self._gpu_s + self._idle_s
        else:
            overhead_s = compute_host_overhead_s(self.guard_s - self._check_s, self._check_s, self._launch_s)
        self.guard_s = self._check_s = self._launch_s = self._gpu_s = self._idle_s = 0.0
        self.is_host_ahead = False
        return overhead_s


def compute_host_overhead_s(recording_s: float, check_s: float, launch_s: float) -> float:
    """Return the time that the guard adds to a step whose check was not deferred.

    A short check counts in full. A long one waits for kernels that the step needs anyway. Its cost is then
    the GPU's idle time after it, while the host launches the optimizer's kernels and starts the next step.

    Args:
        recording_s: The time spent recording the step's calls.
        check_s: The duration of the checks.
        launch_s: The time from the last check until the optimizer has launched its kernels.
    """
    return recording_s + min(check_s, max(recording_s, launch_s))
