"""Starts, pauses and stops the profiler at step boundaries, within limits on its memory use."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import NamedTuple

import torch

from wincore_nb import hardware
from wincore_nb._torch.used_devices import list_used_device_indices
from wincore_nb.diagnostics.probes.error_boundary import ProbeErrorBoundary
from wincore_nb.results.formatting import format_duration
from wincore_nb.trace.capture_plan import CapturePlan, ProfiledStep
from wincore_nb.trace.events import CaptureMetadata
from wincore_nb.trace.recording import ProfilerSession, TraceWindow

# These limit the profiler's memory use. A tick is one executed line of the user's code or one module call.
_MAX_WARM_UP_TICKS, _MAX_TICKS = 20_000, 500_000
_MAX_COST_UNITS = 100_000  # module calls and parameter updates
_MAX_WARM_UP_STEP_NS = 20e9


class _WorkCount(NamedTuple):
    """Counts of executed work, which predict the profiler's memory use."""

    tick_count: int
    cost_units: int


_ZERO_WORK = _WorkCount(0, 0)


class StepCapture:
    """Records the steps that `plan` selects.

    Args:
        plan: Selects the steps. It is updated with their measured size.
        error_boundary: Catches the exceptions of the check that runs while the user's lines execute.
        on_size_limit: Called after a size limit has stopped the profiler.

    Attributes:
        completed_steps: The number of optimizer steps so far, recorded or not. The caller increments it.
        updated_tensor_count: The number of parameter updates so far. The caller increments it.
    """

    def __init__(
        self, plan: CapturePlan, error_boundary: ProbeErrorBoundary, on_size_limit: Callable[[], None]
    ) -> None:
        self._plan, self._on_size_limit = plan, on_size_limit
        self.session = ProfilerSession(error_boundary("trace", self._enforce_size_limits))
        self.metadata = CaptureMetadata()
        self.completed_steps = self.updated_tensor_count = self.start_ns = 0
        self.recorded_steps: list[ProfiledStep] = []
        self._work_at_resume = self._work_at_step_start = _ZERO_WORK
        self._fetch_times_ns: list[int] = []
        self._step_start_ns: int | None = None
        self._first_pause_ns: int | None = None  # when recording first paused or stopped
        self._initial_allocation_count = 0  # an increase reveals CUDA use even if no kernel is recorded

    def start(self) -> None:
        self._initial_allocation_count = _count_cuda_allocations()
        self.session.start()
        self.start_ns = self._step_start_ns = self.session.mark_time_ns()

    def stop(self) -> None:
        if self.session.is_collecting:
            self._first_pause_ns = self._first_pause_ns or self.session.mark_time_ns()
        was_open = self.session.is_open
        self.session.stop()
        if was_open:
            self.metadata.other_utilization = _read_other_utilization()
            if _count_cuda_allocations() > self._initial_allocation_count:
                self.metadata.accelerator = "cuda"

    def record_fetch(self, start_ns: int) -> None:
        """Record the start of a batch fetch, unless recording has already paused or stopped."""
        if self._first_pause_ns is None:
            self._fetch_times_ns.append(start_ns)

    def end_step(self) -> None:
        """Store the step that just ended, and resume, pause or stop the profiler as needed."""
        session = self.session
        if not session.is_collecting:
            if self.completed_steps < self._plan.first_step - 1:
                return
            self._plan.first_step = max(self._plan.first_step, self.completed_steps + 1)
            self._work_at_resume = self._count_work_since(_ZERO_WORK)
            session.set_collecting(True)
        now_ns = session.mark_time_ns()
        step_work = self._count_work_since(self._work_at_step_start)
        if self._step_start_ns:
            self.recorded_steps.append(
                ProfiledStep(self.completed_steps - 1, self._step_start_ns, now_ns, step_work.tick_count)
            )
            if self.completed_steps <= max(1, self._plan.first_step):
                self._plan.step_cost_units = step_work.cost_units
        self._step_start_ns, self._work_at_step_start = now_ns, self._count_work_since(_ZERO_WORK)
        if self._plan.has_large_steps and self.completed_steps < self._plan.first_step - 1:
            self._pause_session()
        elif self.completed_steps >= self._plan.first_step + self._plan.target_step_count:
            self.stop()

    def select_window(self) -> TraceWindow:
        """Select the time range to export: optimizer steps, else DataLoader batches, else the whole block."""
        plan, notes, end_ns = self._plan, self.metadata.notes, self._first_pause_ns or self.start_ns
        window = plan.select_step_window(self.recorded_steps, notes) or plan.select_batch_window(
            self._fetch_times_ns, end_ns - self.start_ns, notes
        )
        if window:
            return window
        if self.session.was_paused:
            notes.append(
                f"Only the first {format_duration((end_ns - self.start_ns) / 1e9)} are traced, because "
                "no step ended in that time. Move any setup to a separate cell, or shorten the loop."
            )
        return TraceWindow([self.start_ns, end_ns], None)

    def _count_work_since(self, baseline: _WorkCount) -> _WorkCount:
        tracer = self.session.line_tracer
        return _WorkCount(
            tracer.tick_count - baseline.tick_count,
            tracer.module_call_count + self.updated_tensor_count - baseline.cost_units,
        )

    def _pause_session(self) -> None:
        self._first_pause_ns = self._first_pause_ns or self.session.mark_time_ns()
        self._step_start_ns = None
        self.session.set_collecting(False)

    def _enforce_size_limits(self) -> None:
        """Pause the profiler during warm-up, or stop it afterwards, if it has recorded too much."""
        total_work = self._count_work_since(self._work_at_resume)
        step_work = self._count_work_since(self._work_at_step_start)
        if self.completed_steps >= max(1, self._plan.first_step - 1):
            # A step that is far longer than the previous one is taken to be the code after the loop.
            is_after_loop = self.recorded_steps and step_work.tick_count > max(
                _MAX_WARM_UP_TICKS, 4 * self.recorded_steps[-1].tick_count
            )
            if is_after_loop or total_work.tick_count > _MAX_TICKS or total_work.cost_units > _MAX_COST_UNITS:
                self.stop()
                self._on_size_limit()
        elif (
            total_work.tick_count > _MAX_WARM_UP_TICKS
            or perf_counter_ns() - (self._step_start_ns or 0) > _MAX_WARM_UP_STEP_NS
        ):
            self._pause_session()


def _count_cuda_allocations() -> int:
    try:
        statistics = [torch.cuda.memory_stats(index) for index in list_used_device_indices("cuda")]
    except RuntimeError:  # a pluggable allocator has no statistics
        return 0
    return sum(each.get("allocation.all.allocated", 0) for each in statistics)


def _read_other_utilization() -> float | None:
    """Read how busy other processes keep the most contended of the GPUs in use."""
    if not torch.cuda.is_initialized():
        return None
    readings = (
        hardware.read_other_utilization(entry.gpu)
        for entry in hardware.list_gpus()[0]
        if entry.get_allocator_stats()
    )
    return max((reading for reading in readings if reading is not None), default=None)
