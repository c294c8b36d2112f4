"""The fast path: between two sampled steps of a fast loop, record only the essential values."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes.async_readback import read_item
from wincore_nb.diagnostics.probes.loaders import NO_BATCH

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
    from wincore_nb.diagnostics.probes.step_tracker import StepTracker


class FastSteps(NamedTuple):
    """Consecutive steps, by field. A value is a float, or an int that is its handle in the `ScalarQueue`.

    Attributes:
        infos: The optimizers that stepped.
        loss_counts: The number of backward passes in each step.
        scales, skipped, lrs, sample_counts: As in `StepBuffer`.
        end_times_s: The host time at the end of each step.
        end_events: The CUDA event at the end of each step, or None.
        queued_counts: `ScalarQueue.added_count` at the end of each step.
    """

    infos: list[OptimizerInfo]
    loss_counts: list[int]
    scales: list[Any]
    skipped: list[Any]
    lrs: list[Any]
    sample_counts: list[int]
    end_times_s: list[float]
    end_events: list[Any]
    queued_counts: list[int]


_FIELD_COUNT = len(FastSteps._fields)


class FastPathBuffer:
    """Records consecutive steps of known optimizers, without phase times and without calling probes.

    Each recording method returns whether it handled the call. If not, the hook passes the call to
    `ThreadProbes`, which first ends the fast path. An error is left for that second attempt to report.

    Steps are stored in flat lists. A container for each step would trigger garbage collections, and a full
    collection in a process that has imported torch takes over 100 ms.

    Args:
        tracker: The thread's tracker, whose buffer has just been opened.
        end_steps: For each optimizer that may step, the step count at which it leaves the fast path.
        max_steps: The limit on the steps of all optimizers together.

    Attributes:
        step_count: The number of completed steps.
        is_closed: Whether the fast path has ended, so that `step_count` is final.
        is_at_limit: Whether it is ending as scheduled, and not because the loop has done something else.
        end_step_s: The total time spent in `end_step`. Timing the other methods too would add a sixth.
        start_event: The CUDA event at `start_s`, or None if the host clock times the steps.
        is_counting_samples: Whether the batch that is being fetched must be passed to `record_batch`.
        frame: The frame of the outermost optimizer step in progress.
        loss_count, scale, skipped, sample_count: Of the step in progress.
        scaled_loss: As in `LossRecorder`.
    """

    def __init__(self, tracker: StepTracker, end_steps: dict[OptimizerInfo, int], max_steps: int) -> None:
        buffer = tracker.phases.buffer
        self.clock = buffer.clock
        _, self.start_s, start_event = buffer.marks[0]
        self.start_event = None if tracker.schedule.is_host_bound else start_event
        self.step_count = self.loss_count = self.sample_count = 0
        self.is_closed = self.is_at_limit = self.is_counting_samples = False
        self.end_step_s = 0.0
        self.frame: FrameType | None = None
        self.scale: Any = None
        self.skipped: Any = 0.0
        self.scaled_loss: tuple[ref[Tensor], Tensor] | None = None
        self._step_fields: list[Any] = []  # those of `FastSteps`, step after step
        self._losses: list[Any] = []  # values, each followed by whether it may include the loss scale
        self._tracker, self._readback, self._queue = tracker, tracker.readback, tracker.scalars
        self._epoch, self._control = tracker.forward.epoch, tracker.control
        self._min_stall_s = tracker.schedule.min_stall_s
        self._step_start_s = self.start_s
        self._end_steps, self._max_steps = end_steps, max_steps
        # Of the latest optimizer that began a step.
        self._info, self._end_step = next(iter(end_steps.items()))
        # One pass more may be a manual update, which only `StepTracker` detects.
        self._max_backward_count = max(info.backward_count for info in end_steps)
        self._has_unused_batch = False

    def get_steps(self, start: int, stop: int) -> FastSteps:
        """Return the completed steps from index `start` up to `stop`."""
        fields = self._step_fields[start * _FIELD_COUNT : stop * _FIELD_COUNT]
        return FastSteps(*(fields[offset::_FIELD_COUNT] for offset in range(_FIELD_COUNT)))

    def get_loss_values(self, start: int, stop: int) -> list[Any]:
        """Return the values of the losses from index `start` up to `stop`."""
        return self._losses[2 * start : 2 * stop : 2]

    def iter_losses(self, start: int) -> Iterator[tuple[Any, bool]]:
        """Iterate over the losses from index `start`, which may be negative, as in `StepBuffer.losses`."""
        items = self._losses[2 * start :]
        return zip(items[::2], items[1::2], strict=True)

    def get_step_start(self, index: int) -> tuple[float, Any]:
        """Return the host time and CUDA event at which step `index` of this buffer began."""
        if not index:
            return self.start_s, self.start_event
        previous = self.get_steps(index - 1, index)
        return previous.end_times_s[0], previous.end_events[0]

    def record_fetch(self, source: Any) -> bool:
        epoch = self._epoch
        if epoch is None or self._has_unused_batch or epoch.iterator() is not source:
            return False
        batch_size = epoch.predict_batch_size(source._num_yielded)
        if batch_size == 0:
            return False
        self.sample_count += batch_size or 0
        self._has_unused_batch, self.is_counting_samples = True, batch_size is None
        return True

    def record_batch(self, source: Any, batch: Any) -> None:
        """Count the samples of a batch whose size could not be predicted."""
        self.is_counting_samples = False
        with suppress(Exception):  # the next sampled step reports it
            if self._epoch and batch is not NO_BATCH:
                self.sample_count += self._epoch.count_samples(batch, source._num_yielded)

    def record_scaled_loss(self, scaler: Any, loss: Any, scaled_loss: Any) -> bool:
        try:
            if type(loss) is not Tensor or not self._can_read(loss):
                return False
            if self.scale is None:
                self.scale = self._start_read(scaler._scale)
            self.scaled_loss = ref(scaled_loss), loss.detach()
        except Exception:
            return False
        return True

    def record_loss(self, root: Any) -> bool:
        if type(root) is not Tensor or self.loss_count >= self._max_backward_count:
            return False
        scaled_loss = self.scaled_loss
        loss = scaled_loss[1] if scaled_loss and scaled_loss[0]() is root else root
        try:
            if self.clock is None and loss.is_cpu:
                value: float = float(read_item(loss))
            elif self._can_read(loss):
                value = self._queue.add_loss(loss.detach().reshape(()) if loss.ndim else loss.detach())
            else:
                return False
        except Exception:  # such as for a root with several elements
            return False
        self._losses += value, loss is root
        self.loss_count += 1
        self._has_unused_batch = False
        return True

    def begin_step(self, optimizer: Optimizer, frame: FrameType, scaler: Any = None) -> bool:
        """Record the start of a step, as `StepTracker.begin_step` does."""
        try:
            if self.frame is None:
                if self._info.optimizer() is not optimizer:
                    info = self._tracker.optimizers.find_info(optimizer)
                    if info is None or info not in self._end_steps:
                        return False
                    self._info, self._end_step = info, self._end_steps[info]
                if scaler and self.loss_count and self.scale is None:
                    self.scale = self._start_read(scaler._scale)
                self.frame, self.skipped = frame, True if scaler else 0.0
            elif not is_on_stack(self.frame):
                return False
            elif self.skipped is True:
                self.skipped = self._start_read(getattr(optimizer, "found_inf", 0.0), is_constant=True)
        except Exception:
            return False
        return True

    def end_step(self, optimizer: Optimizer, frame: FrameType) -> bool:
        """Append the step. After a stall or at a limit, leave it to `StepTracker` and its step-end hooks."""
        started_s = perf_counter()
        if frame is not self.frame:
            return self.frame is not None  # the end of a nested step
        if (step_s := started_s - self._step_start_s) > self._min_stall_s:  # it may have compiled
            self._tracker.schedule.untimed_stall_s += step_s
            return False
        info = self._info
        if info.step_count >= self._end_step or self.step_count >= self._max_steps:
            self.is_at_limit = True
            return False
        if info.is_shared or self._control.has_request:
            return False
        event = None
        try:
            if type(lr := optimizer.param_groups[0].get("lr")) is not float and lr is not None:
                lr = self._start_read(lr)
            if self.start_event and (clock := self.clock):
                if self._readback.capture_count:
                    return False
                event = clock.record_event()
        except Exception:
            return False
        loss_count = self.loss_count
        self._step_fields += (
            info,
            loss_count,
            self.scale,
            self.skipped,
            lr,
            self.sample_count,
            started_s,
            event,
            self._queue.added_count,
        )
        self.step_count += 1
        if len(self._end_steps) == 1 and loss_count == info.backward_count:  # saves a Python call
            info.step_count += 1
        else:
            self._tracker.optimizers.record_step(info, loss_count)
        self._step_start_s = started_s
        self.loss_count, self.sample_count, self.skipped = 0, 0, 0.0
        self.frame = self.scale = self.scaled_loss = None
        self.end_step_s += perf_counter() - started_s
        return True

    def _can_read(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is on the device and the stream that this buffer records."""
        clock = self.clock
        if clock is None:
            return tensor.is_cpu
        return (
            tensor.get_device() == clock.index
            and clock.is_stream_current()
            and not self._readback.capture_count
        )

    def _start_read(self, value: Any, is_constant: bool = False) -> Any:
        """Return the current value of a number or a one-element tensor, or its handle in the queue."""
        if not isinstance(value, Tensor):
            return float(value)
        if value.is_cpu:
            return float(read_item(value))
        if not self._can_read(value):
            raise ValueError(f"value is on {value.device}, outside the stream that the fast path records")
        scalar = value.detach().reshape(()) if value.ndim or value.requires_grad else value
        return self._queue.add_constant(scalar if is_constant else scalar.clone())


def is_on_stack(target: FrameType) -> bool:
    """Return whether `target` is still executing. It is not after a step that raised and ran no post-hook."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not target:
        frame = frame.f_back
    return frame is not None
