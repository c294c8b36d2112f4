"""Decides when a thread enters the fast path, and hands its state back when it leaves."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

from torch.optim import LBFGS

from wincore_nb.diagnostics.probes.fast_path import FastPathBuffer
from wincore_nb.diagnostics.probes.step_buffer import OTHER, StepBuffer

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
    from wincore_nb.diagnostics.probes.step_tracker import StepTracker


class FastPathSwitch:
    """Starts and ends the fast path of one `StepTracker`."""

    def __init__(self, tracker: StepTracker) -> None:
        self._tracker, self._boundary = tracker, tracker.boundary

    def begin_fast_path(self, info: OptimizerInfo) -> None:
        """Start the fast path after a step of `info`, if the schedule, the loop and every probe allow it."""
        tracker, phases = self._tracker, self._tracker.phases
        # The step before the next sampled one must end in `finish_step`, which enables sampling.
        max_steps = tracker.schedule.steps_until_sample - 2
        # On a GPU, a step that is not sampled has no phase times to lose.
        if max_steps <= 0 or not (tracker.schedule.is_fast or phases.gpus) or len(phases.gpus) > 1:
            return
        if tracker.hooks.needs_every_step or tracker.control.has_request:
            return
        end_steps: dict[OptimizerInfo, int] = {}
        while info not in end_steps:  # the optimizers that alternate with this one
            step_count = tracker.hooks.get_max_fast_path_steps(info, max_steps)
            # A shared optimizer's rows interleave with other threads'.
            if step_count <= 0 or info.is_shared or info.untimed_device or info.gpus != phases.gpus:
                return
            if isinstance(info.optimizer(), LBFGS):  # any step may begin a line search
                return
            end_steps[info] = info.step_count + step_count
            info = info.successor
        tracker.scalars.clock = phases.buffer.clock
        phases.fast_path = FastPathBuffer(tracker, end_steps, max_steps)
        phases.closed_buffers.append(phases.fast_path)
        self._boundary.before_call = self.end_fast_path

    def end_fast_path(self) -> None:
        """Leave the fast path, and copy its partially recorded step into a new step buffer."""
        tracker, phases = self._tracker, self._tracker.phases
        fast_path, phases.fast_path, self._boundary.before_call = phases.fast_path, None, None
        if fast_path is None:
            return
        step_count, clock = fast_path.step_count, fast_path.clock
        tracker.schedule.steps_until_sample -= step_count
        tracker.total_step_count += step_count
        start_s, start_event = fast_path.get_step_start(step_count)
        buffer = phases.buffer = StepBuffer((OTHER, start_s, start_event), clock)
        buffer.has_phases = False
        buffer.loader_samples = fast_path.sample_count
        if loss_count := fast_path.loss_count:
            losses = fast_path.iter_losses(-loss_count)
            buffer.losses += [(self._convert_to_handle(loss), is_root) for loss, is_root in losses]
        buffer.scale, buffer.skipped = map(self._convert_to_handle, (fast_path.scale, fast_path.skipped))
        tracker.losses.backward_count = buffer.backward_count = loss_count
        tracker.losses.scaled_loss, fast_path.scaled_loss = fast_path.scaled_loss, None
        tracker.step_frame, fast_path.frame = fast_path.frame, None
        fast_path.is_closed = True
        if clock and start_event is None:
            now_s = perf_counter()
            buffer.untimed_s, buffer.marks[0] = now_s - start_s, (OTHER, now_s, clock.record_event())
        if not fast_path.is_at_limit:  # a compilation or a capture may be about to free the losses
            tracker.scalars.flush()
        buffer.queued_count = tracker.scalars.added_count

    def _convert_to_handle(self, value: object) -> object:
        """Convert a value of a `FastPathBuffer` to a handle for `AsyncReadback.read_value`."""
        return (self._tracker.scalars, value) if type(value) is int else value
