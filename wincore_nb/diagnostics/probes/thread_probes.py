"""Everything that records one training thread in one watch."""

from __future__ import annotations

from collections.abc import Callable
from threading import Thread, get_ident
from time import perf_counter
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from wincore_nb.compile import CompileReport
from wincore_nb.diagnostics.probes.backward_tracker import BackwardTracker
from wincore_nb.diagnostics.probes.call_observer import CallObserver
from wincore_nb.diagnostics.probes.error_boundary import ProbeErrorBoundary
from wincore_nb.diagnostics.probes.graphs import CapturedGraphs, CudaGraphTracker
from wincore_nb.diagnostics.probes.step_buffer import IDLE, OTHER
from wincore_nb.diagnostics.probes.step_tracker import MANUAL_UPDATE_PROBE_NAME, StepTracker
from wincore_nb.diagnostics.probes.transfers import TransferTracker


class ThreadProbes:
    """A thread's trackers, and the callbacks that the torch hooks call, each wrapped by `boundary`.

    Attributes:
        is_active: Whether the thread is being recorded.
        reported_module_ids: Submodules already passed to `Probe.on_module_call`, which are not passed again.
    """

    def __init__(
        self,
        thread: Thread,
        steps: StepTracker,
        boundary: ProbeErrorBoundary,
        captured_graphs: CapturedGraphs,
    ) -> None:
        self.thread, self.steps, self.boundary = thread, steps, boundary
        self.phases, self.hooks = steps.phases, steps.hooks
        self.backward = BackwardTracker(steps)
        self.graphs = CudaGraphTracker(steps, captured_graphs)
        self.transfers = TransferTracker(steps, boundary)
        self.calls = CallObserver(steps)
        self.is_active = False
        self.reported_module_ids: set[int] = set()

        forward, backward, graphs = steps.forward, self.backward, self.graphs
        self.begin_fetch = boundary("data", forward.begin_fetch)
        self.end_fetch = boundary("data", forward.end_fetch)
        self.record_module_call = boundary("forward", forward.record_module_call)
        self.notify_module_call: Callable[[nn.Module], Any] | None = (
            boundary("module call", self._notify_module_call) if self.hooks.on_module_call else None
        )
        self.record_module_return = boundary("model output", self.calls.record_module_return)
        self.record_loss_return = boundary("loss call", self.calls.record_loss_return)
        self.record_scaled_loss = boundary("loss scale", steps.losses.record_scaled_loss)
        self.begin_backward = boundary("loss", backward.begin_backward)
        self.end_backward = boundary("loss", backward.end_backward)
        self.record_functional_pass = boundary(MANUAL_UPDATE_PROBE_NAME, backward.record_functional_pass)
        self.begin_step = boundary("step", self._begin_step)
        self.end_step = boundary("step", steps.end_step)
        self.begin_closure = boundary("step", steps.begin_closure)
        self.end_closure = boundary("step", steps.end_closure)
        self.begin_save = boundary("checkpoint", steps.begin_save)
        self.end_save = boundary("checkpoint", steps.phases.mark_phase)
        self.record_captured_backward = boundary("CUDA graph", graphs.record_captured_backward)
        self.record_captured_step = boundary("CUDA graph", graphs.record_captured_step)
        self.begin_replay = boundary("CUDA graph", graphs.begin_replay)
        self.end_replay = boundary("CUDA graph", graphs.end_replay)
        # These are also called on an autograd thread.
        self.begin_capture = boundary("CUDA graph", graphs.begin_capture, any_thread=True)
        self.end_capture = boundary("CUDA graph", graphs.end_capture, any_thread=True)
        self.notify_compile_report = boundary("compile", self._notify_compile_report, any_thread=True)
        self.record_step_in_backward = boundary("step", backward.record_optimizer_step, any_thread=True)

    def resume(self) -> None:
        """Start recording the calling thread."""
        if not self.is_active:
            self.is_active = True
            self.boundary.thread_id = get_ident()
            self.reported_module_ids.clear()
            self.steps.forward.is_fetching = False
            self.end_idle_time()
            if notify := self.hooks.on_resume:
                notify()

    def suspend(self) -> None:
        """Stop recording. The time until `resume` belongs to no step."""
        self.boundary("step", self.steps.finish_manual_step, any_thread=True)()
        self.boundary("forward", self.steps.forward.validation.end_pass, any_thread=True)()
        if notify := self.hooks.on_suspend:
            notify()
        if self.is_active:
            self.is_active = False
            self.boundary("step", self.begin_idle_time, any_thread=True)()
            self.boundary.thread_id = None

    def begin_idle_time(self) -> None:
        """Exclude the time until `end_idle_time` from every step."""
        self.steps.fast_path_switch.end_fast_path()
        self.steps.close_buffer(IDLE, self.phases.gpus)
        self.phases.enable_timing()

    def end_idle_time(self) -> None:
        if self.phases.phase == IDLE:
            self.steps.schedule.exclude_time(perf_counter() - self.phases.buffer.marks[-1][1])
        self.boundary("step", self.phases.mark_phase)(OTHER)

    def reassign_thread(self, thread: Thread) -> None:
        """Reuse these probes for `thread`, after their own thread has exited."""
        self.steps.fast_path_switch.end_fast_path()
        self.phases.set_mark_phase(-1, IDLE)  # the exit time is unknown
        self.suspend()
        self.thread, self.steps.is_training_thread = thread, False

    def _begin_step(
        self, optimizer: Optimizer, frame: FrameType, scaler: Any, has_closure: bool = False
    ) -> bool:
        if self.steps.is_in_backward:
            self.backward.record_optimizer_step(optimizer)
            return False
        return self.steps.begin_step(optimizer, frame, scaler, has_closure)

    def _notify_module_call(self, module: nn.Module) -> None:
        if self.steps.optimizers.is_trained(module):  # report every call, since any may hold the bad batch
            self.reported_module_ids.discard(id(module))
        else:
            self.reported_module_ids.add(id(module))
        if notify := self.hooks.on_module_call:
            notify(module)

    def _notify_compile_report(self, report: CompileReport, has_compiled: bool) -> None:
        if notify := self.hooks.on_compile_report:
            notify(report, has_compiled)
