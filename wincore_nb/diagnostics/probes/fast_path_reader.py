"""Converts the steps of a `FastPathBuffer` to columns, off the training thread, while it is still filling."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import islice, pairwise
from math import isfinite, nan
from typing import Any

from wincore_nb.diagnostics.probes.backward_results import BackwardAccumulator
from wincore_nb.diagnostics.probes.fast_path import FastPathBuffer, FastSteps
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.step_tracker import StepTracker

# The cost of the fast path's hooks, as multiples of the time in `FastPathBuffer.end_step`.
_STEP_COST_RATIO, _LOSS_COST_RATIO = 3.5, 1.5


class FastPathReader:
    """Reads one buffer incrementally.

    Attributes:
        step_count: The number of steps that have been read.
    """

    def __init__(self, buffer: FastPathBuffer, tracker: StepTracker, backward: BackwardAccumulator) -> None:
        self.step_count = self._loss_count = 0
        self._buffer, self._backward = buffer, backward
        self._readback, self._queue, self._boundary = tracker.readback, tracker.scalars, tracker.boundary
        self._end_step_s = 0.0

    def read_columns(self, wait: bool) -> tuple[list[OptimizerInfo], dict[str, list[Any]]]:
        """Return the optimizer and the columns of each new step that the GPU has finished.

        The "time" column holds `perf_counter()` values, and an unknown value is None.
        """
        buffer = self._buffer
        steps = buffer.get_steps(self.step_count, buffer.step_count)
        if steps.infos and buffer.clock:
            steps = buffer.get_steps(self.step_count, self.step_count + self._count_ready_steps(steps, wait))
        if not (count := len(steps.infos)):
            return [], {}
        losses, scales = self._read_losses(steps)
        previous_end_step_s, self._end_step_s = self._end_step_s, buffer.end_step_s
        cost_ratio = _STEP_COST_RATIO + _LOSS_COST_RATIO * sum(steps.loss_counts) / count
        columns: dict[str, list[Any]] = {
            "time": steps.end_times_s,
            "step_s": self._measure_durations(steps),
            "loss": losses,
            "loss_nonfinite": [loss is not None and not isfinite(loss) for loss in losses],
            "loss_scale": scales,
            "lr": self._read_values(steps.lrs),
            "skipped": list(map(bool, self._read_values(steps.skipped))),
            "samples": [sample_count or nan for sample_count in steps.sample_counts],
            "overhead_s": [cost_ratio * (self._end_step_s - previous_end_step_s) / count] * count,
        }
        self.step_count += count
        return steps.infos, columns

    def _count_ready_steps(self, steps: FastSteps, wait: bool) -> int:
        queue = self._queue
        if steps.queued_counts[-1] > queue.readable_count:
            queue.read_scalars(wait, self._boundary.thread_id)
        count = bisect_right(steps.queued_counts, queue.readable_count)
        if self._buffer.start_event is None:
            return count
        are_complete = self._readback.are_events_complete
        return bisect_left(steps.end_events, True, hi=count, key=lambda end: not are_complete([end], wait))

    def _read_losses(self, steps: FastSteps) -> tuple[list[float | None], list[float | None]]:
        """Return the loss and the loss scale of each step."""
        backward, read_value = self._backward, self._read_value
        # A step's only loss is its result, if unscaled. The last result may be shared with the next step.
        is_plain = set(steps.loss_counts) == {1} and set(steps.scales) == {None}
        plain_count, first_index = len(steps.infos) - 1 if is_plain else 0, self._loss_count
        losses = self._read_values(self._buffer.get_loss_values(first_index, first_index + plain_count))
        scales: list[float | None] = [None] * plain_count
        pass_losses = self._buffer.iter_losses(first_index + plain_count)
        fields = steps.infos, steps.loss_counts, self._read_values(steps.scales)
        for info, loss_count, scale in zip(*(field[plain_count:] for field in fields), strict=True):
            if loss_count:
                backward.add_losses(islice(pass_losses, loss_count), scale, read_value)
            result = backward.consume_result(info)
            losses.append(result.loss)
            scales.append(result.scale)
        self._loss_count += sum(steps.loss_counts)
        return losses, scales

    def _measure_durations(self, steps: FastSteps) -> list[float]:
        start_s, start_event = self._buffer.get_step_start(self.step_count)
        if start_event is None or (clock := self._buffer.clock) is None:
            return [end_s - start_s for start_s, end_s in pairwise([start_s, *steps.end_times_s])]
        events = [start_event, *steps.end_events]
        durations_s = [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]
        clock.free_events += events[:-1]
        return durations_s

    def _read_value(self, value: Any) -> Any:
        return self._queue.pop_value(value) if type(value) is int else value

    def _read_values(self, values: list[Any]) -> list[Any]:
        return list(map(self._read_value, values)) if int in map(type, values) else values
