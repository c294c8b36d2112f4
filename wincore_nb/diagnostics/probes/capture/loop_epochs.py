"""Counts the iterations of the user's loop over epochs, for training that has no DataLoader."""

from __future__ import annotations

from collections import deque
from sys import monitoring
from types import CodeType, FrameType

import numpy as np
from torch.optim import Optimizer

from wincore_nb._utils.epoch_variable import EpochLoop, find_epoch_loop, list_epoch_loops, read_epoch
from wincore_nb.diagnostics.probes.listening_probe import ListeningProbe
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.record import Rows

_MAX_COUNTED_OPTIMIZERS = 8


class LoopEpochProbe(ListeningProbe):
    """Sets `OptimizerInfo.epoch` and the `epoch` column from the start of each iteration.

    That costs nothing in other steps, and does not end the fast path, so an epoch may be a single step.
    """

    name = "loop epoch"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._codes: set[CodeType] = set()  # those with a listener
        self._optimizers: deque[OptimizerInfo] = deque(maxlen=_MAX_COUNTED_OPTIMIZERS)
        # By table key: the first step and the number of each epoch that may have steps without rows.
        self._epoch_starts: dict[str, list[tuple[int, int]]] = {}

    def on_suspend(self) -> None:
        super().on_suspend()
        self._codes.clear()

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        is_counted = info in self._optimizers
        if self.context.get_training_pass():  # `ProgressProbe` counts its passes
            if is_counted:
                self._optimizers.remove(info)
                del self._epoch_starts[info.table.key]
            return
        if not (info.table.key and (is_counted or self.context.inspection.is_step_inspected)):
            return
        if not (found := find_epoch_loop()):
            return
        frame, loop = found
        if not is_counted:
            self._optimizers.append(info)
            self._begin_epoch(info, read_epoch(frame, loop) or info.epoch or 0)
        if (code := frame.f_code) not in self._codes:
            if is_counted:  # a later stage of training, in another function or cell
                self._count_iteration(frame, 0, None)
            self._codes.add(code)
            offsets = {each.count_offset for each in _list_innermost_loops(code)}
            self.add_instruction_listener(code, monitoring.events.INSTRUCTION, offsets, self._count_iteration)

    def _count_iteration(self, frame: FrameType, offset: int, argument: None) -> None:
        for info in self._optimizers:
            if info.epoch is not None:
                self._begin_epoch(info, info.epoch + 1)

    def _begin_epoch(self, info: OptimizerInfo, epoch: int) -> None:
        starts = self._epoch_starts.setdefault(info.table.key, [])
        step = info.first_step + info.step_count
        info.epoch = epoch
        if starts and starts[-1][0] == step:  # the optimizer did not step in the previous epoch
            starts[-1] = step, epoch
        else:
            starts.append((step, epoch))

    def on_rows_built(self, rows: Rows) -> None:
        if rows.table.kind != "steps" or not (starts := self._epoch_starts.get(rows.table.key)):
            return
        first_steps, epochs = np.array(starts[:]).T  # a copy, since the training thread appends to it
        indices: np.ndarray = np.searchsorted(first_steps, rows["step"], side="right") - 1
        rows["epoch"][indices >= 0] = epochs[indices[indices >= 0]]
        del starts[: max(0, indices[-1])]


def _list_innermost_loops(code: CodeType) -> list[EpochLoop]:
    """Return the loops over epochs that enclose no other, unlike `for epochs in epoch_counts`."""
    loops = list_epoch_loops(code)
    return [loop for loop in loops if not any(each.offsets.start in loop.offsets[1:] for each in loops)]
