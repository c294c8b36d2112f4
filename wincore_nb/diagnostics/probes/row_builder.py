"""Converts closed step buffers to rows, off the training thread, once the GPU has finished with them."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import compress
from math import isfinite, isnan, nan, sqrt
from operator import itemgetter
from typing import Any

from wincore_nb.diagnostics.probes.backward_results import BackwardAccumulator, BackwardResult
from wincore_nb.diagnostics.probes.fast_path import FastPathBuffer
from wincore_nb.diagnostics.probes.fast_path_reader import FastPathReader
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.pending_rows import PendingRows
from wincore_nb.diagnostics.probes.probe_host import ProbeHost
from wincore_nb.diagnostics.probes.step_buffer import (
    CHECKPOINT,
    DATA,
    FORWARD,
    GRAPH,
    H2D,
    LOADER_START,
    NO_GRAD,
    PHASE_CODES,
    PROBE,
    UNSPLIT,
    VALIDATION,
    StepBuffer,
)
from wincore_nb.diagnostics.probes.step_tracker import StepTracker
from wincore_nb.record import TableSchema
from wincore_nb.record.schema import PHASE_COLUMNS, PHASES

# The GPU's lag as a fraction of the step time: up to the first, the host's clock can time steps, and from the
# second, the host has idle time.
_MAX_HOST_BOUND_LAG_FRACTION, _MIN_HOST_LEAD_FRACTION = 0.15, 0.4
_EXPOSED_FRACTION_AFTER_SYNC = 0.4  # of the probes' host time: the GPU's queue is empty at first
_MIN_HOST_BOUND_SAMPLES = 3  # consecutive ones, before the fast path stops recording an event a step
_SAMPLE_GPU_COST_S = 30e-6  # the GPU time of a sampled step's events and small copies
_select_phase_seconds = itemgetter(*(PHASE_CODES[name] for name in PHASES))


class RowBuilder:
    """Builds the rows of one thread. A buffer that no optimizer step closed is added to the next row.

    Attributes:
        is_host_ahead: Whether the host runs ahead of the GPU, so that its time in probes delays nothing.
    """

    def __init__(
        self, steps: StepTracker, host: ProbeHost, pending: defaultdict[TableSchema, PendingRows]
    ) -> None:
        self.closed_buffers = steps.phases.closed_buffers
        self.is_host_ahead = False
        self._readback, self._schedule, self._scalars = steps.readback, steps.schedule, steps.scalars
        self._steps, self._host_bound_sample_count = steps, 0
        self._host, self._pending = host, pending
        self._backward = BackwardAccumulator()
        self._epochs: dict[OptimizerInfo, float] = {}  # the column is set only in the step that changes it
        self._fast_path_reader: FastPathReader | None = None  # of the first buffer
        self._reset_totals()

    def get_next_time_s(self) -> float:
        """Return the host time by which the next buffer is ordered among those of other threads."""
        buffer = self.closed_buffers[0]
        return buffer.start_s if isinstance(buffer, FastPathBuffer) else buffer.end_s

    def get_trailing_seconds(self) -> dict[str, float]:
        """Return the validation and checkpoint time after the last step, which no row contains."""
        seconds = self._seconds
        return {"validation": seconds[VALIDATION] + seconds[NO_GRAD], "checkpoint": seconds[CHECKPOINT]}

    def consume_buffers(self, count: int, wait: bool) -> bool:
        """Convert the next `count` buffers. Return False at the first that is not ready."""
        for _ in range(count):
            buffer = self.closed_buffers[0]
            if isinstance(buffer, FastPathBuffer):
                if not self._consume_fast_path(buffer, wait):
                    return False
            elif self._is_buffer_ready(buffer, wait):
                self._consume_buffer(buffer)
            else:
                return False
            self.closed_buffers.popleft()
        return True

    def _reset_totals(self) -> None:
        """Start the totals of a new row."""
        self._seconds = [0.0] * len(PHASE_CODES)
        self._probe_columns: dict[str, float] = {}
        self._sample_count = self._backward_count = 0
        self._overhead_s = 0.0

    def _consume_fast_path(self, buffer: FastPathBuffer, wait: bool) -> bool:
        """Add rows for the buffer's new steps, and return whether it is closed and fully consumed."""
        is_closed = buffer.is_closed  # read first, because the training thread may still append steps
        step_count = buffer.step_count
        reader = self._fast_path_reader or FastPathReader(buffer, self._steps, self._backward)
        self._add_fast_path_rows(*reader.read_columns(wait))
        is_consumed = is_closed and reader.step_count == step_count
        self._fast_path_reader = None if is_consumed else reader
        return is_consumed

    def _add_fast_path_rows(self, infos: list[OptimizerInfo], columns: dict[str, list[Any]]) -> None:
        if not infos:
            return
        columns["time"] = [time_s - self._host.started_s for time_s in columns["time"]]
        if self.is_host_ahead:
            columns["overhead_s"] = [0.0] * len(infos)
        for info, count in Counter(infos).items():
            pending = self._pending[info.table].fast_columns
            is_own = None if count == len(infos) else [each is info for each in infos]
            for name, column in columns.items():
                pending[name] += compress(column, is_own) if is_own else column
            pending["step"] += range(info.row_count, info.row_count + count)
            pending["epoch"] += [self._epochs.get(info, nan)] * count
            info.row_count += count

    def _is_buffer_ready(self, buffer: StepBuffer, wait: bool) -> bool:
        events = [*buffer.events, buffer.end_event] if buffer.clock else buffer.events
        if events and not self._readback.are_events_complete(events, wait):
            return False
        if buffer.queued_count > self._scalars.readable_count:
            self._scalars.read_scalars(wait, self._steps.boundary.thread_id)
        return buffer.queued_count <= self._scalars.readable_count

    def _consume_buffer(self, buffer: StepBuffer) -> None:
        read_value = self._readback.read_value
        gpu_lag_s = buffer.add_durations(self._seconds)
        self._overhead_s += buffer.overhead_s
        self._sample_count += buffer.loader_samples
        for name, handle in buffer.columns.items():
            self._probe_columns[name] = read_value(handle)
        scale = None if buffer.scale is None else read_value(buffer.scale)
        if buffer.backward_count:
            self._add_backward_passes(buffer, scale)
        if buffer.optimizer_info:
            self._add_row(buffer, buffer.optimizer_info, gpu_lag_s)

    def _add_backward_passes(self, buffer: StepBuffer, scale: float | None) -> None:
        """Add the buffer's losses to the current result, and replace its gradient norms."""
        self._backward.add_losses(buffer.losses, scale, self._readback.read_value)
        self._backward_count += buffer.backward_count
        if buffer.gradients:
            parameter_ids, handles = buffer.gradients
            norms: list[float] = []
            for vector in map(self._readback.read_value, handles):
                norms += vector if type(vector) is list else [vector]
            self._backward.result.norms = parameter_ids, norms

    def _add_row(self, buffer: StepBuffer, info: OptimizerInfo, gpu_lag_s: float) -> None:
        backward, read_value = self._backward.consume_result(info), self._readback.read_value
        step = info.row_count
        info.row_count = step + 1
        loss, norm = backward.loss, self._add_layer_row(info, step, backward)
        row = {
            "step": step,
            "time": buffer.end_s - self._host.started_s,
            "loss": nan if loss is None else loss,
            "loss_nonfinite": loss is not None and not isfinite(loss),
            "grad_norm": nan if norm is None else norm,
            "grad_nonfinite": norm is not None and not isfinite(norm),
            "lr": nan if buffer.lr is None else read_value(buffer.lr),
            "loss_scale": nan if backward.scale is None else backward.scale,
            "skipped": bool(read_value(buffer.skipped)),
            "samples": self._sample_count or buffer.module_samples or nan,
            "compiled": False,
        }
        row |= self._compute_time_columns(buffer, info)
        # While the GPU lags behind the host, only the probes' kernels delay training.
        gpu_cost_s = self._seconds[PROBE] + _EXPOSED_FRACTION_AFTER_SYNC * self._overhead_s * bool(
            buffer.sync_s
        )
        if not isnan(gpu_lag_s):
            row |= {"gpu_lag_s": gpu_lag_s, "sync_s": self._estimate_sync_seconds(buffer, gpu_lag_s)}
            self._update_schedule(gpu_lag_s, row["step_s"], gpu_cost_s)
        row["overhead_s"] = gpu_cost_s if self.is_host_ahead and buffer.clock else self._overhead_s
        row |= self._probe_columns
        self._epochs[info] = row.setdefault("epoch", self._epochs.get(info, nan))
        self._pending[info.table].dicts.append(row)
        self._reset_totals()

    def _estimate_sync_seconds(self, buffer: StepBuffer, gpu_lag_s: float) -> float:
        """Estimate the host's wait without probes, whose time shortens a wait for queued kernels."""
        hidden_s = (1 - _EXPOSED_FRACTION_AFTER_SYNC) * self._overhead_s
        kernel_wait_s = buffer.sync_s - self._seconds[H2D]
        return buffer.sync_s + (hidden_s if min(kernel_wait_s, gpu_lag_s) > hidden_s else 0.0)

    def _update_schedule(self, gpu_lag_s: float, step_s: float, gpu_cost_s: float) -> None:
        """Tell the sampling schedule whether the host or the GPU set the pace of a sampled step."""
        self.is_host_ahead = gpu_lag_s > _MIN_HOST_LEAD_FRACTION * step_s
        self._schedule.gpu_cost_s = gpu_cost_s + _SAMPLE_GPU_COST_S if self.is_host_ahead else None
        has_lag = gpu_lag_s > _MAX_HOST_BOUND_LAG_FRACTION * step_s
        self._host_bound_sample_count = 0 if has_lag else self._host_bound_sample_count + 1
        self._schedule.is_host_bound = self._host_bound_sample_count >= _MIN_HOST_BOUND_SAMPLES

    def _compute_time_columns(self, buffer: StepBuffer, info: OptimizerInfo) -> dict[str, float]:
        """Return the row's durations. A phase that could not be measured is omitted or NaN."""
        seconds = self._seconds
        # A forward pass without gradients that recurs at each step, such as a teacher's, is part of the step.
        seconds[FORWARD if info.had_no_grad_pass else VALIDATION] += seconds[NO_GRAD]
        info.had_no_grad_pass = seconds[NO_GRAD] > 0 or info.row_count == info.first_step + 1
        seconds[DATA] += seconds[LOADER_START]
        phase_seconds = _select_phase_seconds(seconds)
        columns = {
            "step_s": sum(phase_seconds) + seconds[GRAPH] + seconds[UNSPLIT],
            "loader_start_s": seconds[LOADER_START],
            "validation_s": seconds[VALIDATION],
            "checkpoint_s": seconds[CHECKPOINT],
        }
        if seconds[UNSPLIT] or not buffer.has_phases:
            return columns
        if info.untimed_device:  # the host clock would time only the kernel launches
            return columns | {"data_s": seconds[DATA]}
        columns.update(zip(PHASE_COLUMNS, phase_seconds, strict=True))
        if not self._host.is_distributed:
            columns["communication_s"] = nan
        if seconds[GRAPH]:
            columns.update(forward_s=nan, backward_s=nan, optimizer_s=columns["optimizer_s"] or nan)
        elif not self._backward_count and len(self._backward.result.consumers) == 1:
            # The gradients came from autograd.grad, or from a CUDA graph captured before the watch.
            columns.update(forward_s=nan, backward_s=nan, other_s=nan)
        return columns

    def _add_layer_row(self, info: OptimizerInfo, step: int, backward: BackwardResult) -> float | None:
        """Add a row of per-layer gradient norms and return the total norm, or None if none was measured."""
        if backward.norms is None or info.layers is None:
            return None
        table, column_by_id = info.layers
        squares: dict[int, float] = {}  # by column index
        for parameter_id, norm in zip(*backward.norms, strict=True):
            if (column := column_by_id.get(parameter_id)) is not None:
                squares[column] = squares.get(column, 0.0) + norm * norm
        if not squares:
            return None
        # By index and not by name, because a layer may itself be named "step".
        scale, row = backward.scale or 1.0, [step] + [nan] * (len(table.columns) - 1)
        for column, square in squares.items():
            row[column] = sqrt(square) / scale
        self._pending[table].lists.append(row)
        return sqrt(sum(squares.values())) / scale
