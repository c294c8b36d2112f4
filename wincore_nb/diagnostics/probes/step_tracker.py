"""Follows one thread's optimizer steps, and closes a step buffer after each."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes.fast_path import is_on_stack
from wincore_nb.diagnostics.probes.fast_path_switch import FastPathSwitch
from wincore_nb.diagnostics.probes.forward_tracker import ForwardTracker
from wincore_nb.diagnostics.probes.loss_recorder import LossRecorder
from wincore_nb.diagnostics.probes.manual_steps import ManualStepTracker
from wincore_nb.diagnostics.probes.manual_updates import ManualUpdate
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.probe_hooks import ProbeHooks
from wincore_nb.diagnostics.probes.sampling_schedule import SamplingSchedule
from wincore_nb.diagnostics.probes.scalar_queue import ScalarQueue
from wincore_nb.diagnostics.probes.step_buffer import CHECKPOINT, IDLE, OPTIMIZER, OTHER, StepBuffer

if TYPE_CHECKING:
    from wincore_nb.diagnostics.training_control import TrainingControl

_MAX_MARKS = 2048  # per buffer, which bounds memory in a loop that never steps
_DISCOVERY_STEPS = 4
_DEVICE_CHECK_STEPS = 8
_SAMPLE_COST_RATIO = 2  # of all the probes' time in a sampled step to that of its gradient norms
MANUAL_UPDATE_PROBE_NAME = "manual update"


class StepTracker:
    """Records each step in a `StepBuffer` and calls the probes' hooks.

    It runs on the training thread, so it only stores raw values. `RowBuilder` does the arithmetic.

    Attributes:
        is_training_thread: Whether the thread opened the watch or has run a backward pass.
        is_resumed: Whether the first optimizer already had state at its first observed step.
        allows_fast_path: False in a distributed job, and once the loop has used a line search, a CUDA graph
            that contains a step, or a backward pass that contains a step or another pass.
        closure_count: The number of evaluations of the current step's closure.
        step_frame: The frame of the outermost optimizer step in progress.
        gradient_cost_s: The host time of the latest gradient norms.
        has_optimizer: Whether an `Optimizer` has stepped, as opposed to a hand-written update.
    """

    def __init__(
        self, context: ProbeContext, hooks: ProbeHooks, control: TrainingControl, every: int | None
    ) -> None:
        self.phases, self.readback, self.optimizers = context.phases, context.readback, context.optimizers
        self.hooks, self.control = hooks, control
        self.schedule = SamplingSchedule(every)
        self.forward = ForwardTracker(self.phases, self.optimizers, hooks, self.handle_boundary)
        self.boundary = context.boundary
        self.losses, self.manual = LossRecorder(context, hooks), ManualStepTracker(context)
        self.scalars, self.fast_path_switch = ScalarQueue(self.readback), FastPathSwitch(self)
        self.is_training_thread = self.is_resumed = self.is_in_backward = self.has_optimizer = False
        self.allows_fast_path = not context.host.is_distributed
        self.total_step_count = self.closure_count = self.remaining_discovery_steps = 0
        self.step_frame: FrameType | None = None
        self.gradient_cost_s = self._charged_overhead_s = 0.0
        self._on_discovery_end: Callable[[], None] = lambda: None

    def begin_discovery(self, on_end: Callable[[], None]) -> None:
        """Search the autograd graph for parameters during the next few steps, then call `on_end`."""
        self.remaining_discovery_steps, self._on_discovery_end = _DISCOVERY_STEPS, on_end

    def handle_boundary(self) -> None:
        """Handle pause and stop requests as work on a batch begins. A run pauses or stops nowhere else."""
        phases, control = self.phases, self.control
        self.finish_manual_step()
        if len(phases.buffer.marks) > _MAX_MARKS:
            self.close_buffer(phases.phase, phases.gpus)
        if (
            control.has_request
            and self.is_training_thread
            and not self.losses.backward_count
            and not self.optimizers.is_mid_round()
        ):
            phase = phases.phase
            phases.enable_timing()
            phases.mark_phase(IDLE)
            control.run_pending_callbacks()
            started_s = perf_counter()
            try:
                control.handle_requests()
            finally:
                self.boundary.overhead_s -= perf_counter() - started_s  # a pause is not overhead
                phases.mark_phase(phase)

    def close_buffer(self, phase: int, gpus: tuple[int, ...]) -> float:
        """Queue the open buffer, open the next, and return the time that probes spent in the closed one."""
        overhead_s = self.phases.buffer.overhead_s = self.boundary.overhead_s - self._charged_overhead_s
        self._charged_overhead_s += overhead_s
        if (clock := self.scalars.clock) and (gpus != self.phases.gpus or not clock.is_stream_current()):
            self.scalars.flush()  # on the stream that computed them
        self.phases.close_buffer(phase, gpus)
        self.forward.reset_step()
        return overhead_s

    def finish_manual_step(self, has_phases: bool = True) -> None:
        """Finish the step if the loop has updated the weights by hand since the last backward pass."""
        if self.manual.detector is None or self.is_in_backward or self.readback.capture_count:
            return
        if step := self.call_manual_tracker(self.manual.detect_step, has_phases):
            update, self.losses.backward_count = step
            self.finish_step(update)

    def call_manual_tracker(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call `method`, so that an error disables only the recording of manual updates."""
        try:
            return None if self.boundary.is_disabled(MANUAL_UPDATE_PROBE_NAME) else method(*args)
        except Exception as error:
            self.boundary.disable_probe(MANUAL_UPDATE_PROBE_NAME, error)
            return None

    def begin_step(
        self, optimizer: Optimizer, frame: FrameType, scaler: Any, has_closure: bool = False
    ) -> bool:
        """Record the start of an optimizer step, and return whether it is the outermost one.

        The step of a scaler, a wrapper or a subclass may enclose others. `frame` identifies this one.
        """
        buffer = self.phases.buffer
        if self.step_frame is not None and is_on_stack(self.step_frame):
            if buffer.skipped is True:  # the scaler ran the optimizer; a fused kernel may still skip the step
                found_inf = getattr(optimizer, "found_inf", None)
                buffer.skipped = self._start_copy(found_inf) if isinstance(found_inf, Tensor) else 0.0
                if notify := self.hooks.on_before_optimizer_step:
                    notify(optimizer, False)
            return False
        self.phases.mark_phase(OPTIMIZER)
        self.step_frame, self.closure_count = frame, 0
        buffer.skipped = True if scaler else 0.0
        if scaler:
            self.losses.record_scale(scaler)
        if not self.total_step_count:
            self.is_resumed = bool(optimizer.state)
        if (notify := self.hooks.on_before_optimizer_step) and not has_closure:
            notify(optimizer, buffer.scale is not None)
        return True

    def begin_closure(self) -> None:
        self.closure_count += 1
        if self.closure_count > 1:
            self.allows_fast_path = False
        self.phases.mark_phase(OTHER)

    def end_closure(self, optimizer: Optimizer) -> None:
        self.phases.mark_phase(OPTIMIZER)
        if notify := self.hooks.on_after_closure:
            notify(optimizer)

    def begin_save(self) -> bool:
        """Start the checkpoint phase unless another phase is in progress. Return whether it started."""
        if self.phases.phase != OTHER:
            return False
        self.phases.enable_timing()
        self.phases.mark_phase(CHECKPOINT)
        return True

    def end_step(self, optimizer: Optimizer, frame: FrameType) -> None:
        """Finish the step if `frame` is that of the outermost one."""
        if frame is self.step_frame:
            self.step_frame = None
            self.finish_step(optimizer)

    def finish_step(self, optimizer: Optimizer) -> None:
        """Close the step's buffer, and decide whether the next step is sampled or takes the fast path."""
        phases, optimizers, hooks, schedule = self.phases, self.optimizers, self.hooks, self.schedule
        buffer = phases.buffer
        info = buffer.optimizer_info = optimizers.get_info(optimizer)
        self._update_optimizer_info(info, optimizer)
        lr = optimizer.param_groups[0].get("lr")
        buffer.lr = lr if type(lr) is float or lr is None else self._start_copy(lr)
        if notify := hooks.on_after_optimizer_step:
            notify(optimizer, info)
        is_inspected, has_backward = hooks.inspection.is_step_inspected, bool(buffer.backward_count)
        optimizers.record_step(info, self.losses.backward_count)
        if notify := hooks.on_step_end:
            notify()
        self.total_step_count += 1
        self.closure_count = 0
        self.losses.reset_step()
        overhead_s = self.close_buffer(OTHER, info.gpus)
        if is_inspected and not hooks.needs_every_step:  # inspections are rare, and have their own budget
            overhead_s = min(overhead_s, _SAMPLE_COST_RATIO * self.gradient_cost_s)
        is_sampled = schedule.advance_step(overhead_s, hooks.needs_every_step)
        # An inspection distorts the phase times of its step, which would stand for a whole interval.
        if is_sampled and hooks.inspection.is_step_inspected and schedule.postpone_sample():
            is_sampled = False
        phases.is_timing = phases.is_sampled = is_sampled
        if self.remaining_discovery_steps:
            self.remaining_discovery_steps -= 1
            if not self.remaining_discovery_steps:
                self._on_discovery_end()
        # Without a backward pass, the optimizer must share another's, or else the batches are unclassified.
        elif (
            self.allows_fast_path
            and not self.manual.detector
            and (has_backward or info.successor is not info)
        ):
            self.fast_path_switch.begin_fast_path(info)

    def _update_optimizer_info(self, info: OptimizerInfo, optimizer: Optimizer) -> None:
        optimizers, buffer = self.optimizers, self.phases.buffer
        if not isinstance(optimizer, ManualUpdate):
            self.has_optimizer = True
            self.manual.reset_detection()
        if not info.step_count and optimizers.latest and optimizers.latest.step_count > 1:
            self.forward.forget_earlier_loaders()
        if info.step_count == 1:
            info.steps_per_epoch = self._estimate_steps_per_epoch()
        if buffer.gradients or not self.losses.backward_count:
            optimizers.name_layers(info, optimizer)
            if buffer.gradients and not info.step_count and _has_unmeasured_gradient(optimizer, buffer):
                buffer.gradients = None
        if info.step_count < 2 or (self.phases.is_sampled and info.step_count >= info.next_device_check_step):
            self._update_devices(info, optimizer)

    def _estimate_steps_per_epoch(self) -> int | None:
        epoch = self.forward.epoch
        if epoch is None or not epoch.batch_count or not (batch_size := epoch.settings["batch_size"]):
            return None
        batches_per_step = round(self.phases.buffer.loader_samples / batch_size)
        return ceil(epoch.batch_count / max(1, batches_per_step))

    def _start_copy(self, value: Any) -> Any:
        buffer = self.phases.buffer
        return self.readback.start_copy(value, buffer.events, buffer.clock)

    def _update_devices(self, info: OptimizerInfo, optimizer: Optimizer) -> None:
        info.update_devices(optimizer)
        info.next_device_check_step = info.step_count + _DEVICE_CHECK_STEPS
        # Optimizers that alternate share one clock, which must cover the devices of both.
        previous = self.optimizers.latest
        if previous and info.step_count and previous.gpus != info.gpus:
            previous.gpus = info.gpus = tuple(dict.fromkeys(previous.gpus + info.gpus))


def _has_unmeasured_gradient(optimizer: Optimizer, buffer: StepBuffer) -> bool:
    """Return whether the norms in `buffer`, taken before `optimizer` was known, omit any of its gradients."""
    measured_ids = set(buffer.gradients[0] if buffer.gradients else ())
    return any(p.grad is not None and id(p) not in measured_ids for p in iter_parameters(optimizer))
