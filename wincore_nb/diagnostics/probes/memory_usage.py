"""Records host and GPU memory usage at the end of some steps."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter

import torch
from torch.optim import Optimizer

from wincore_nb import hardware
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext

# A leak grows per step, however fast steps are, so readings are scheduled by step count.
_BASE_INTERVAL_STEPS = 10
_INTERVAL_DIVISOR = 10  # the interval grows to the step count divided by this
_MIN_GROWTH_BYTES = 2 * 2**20  # between two readings, for the next to follow at the base interval
# In a slow loop or a long run, a sampled step is also measured once both of these intervals have passed.
_MIN_INTERVAL_S = 1.0
_MIN_INTERVAL_STEPS = 5


@dataclass(slots=True)
class _Schedule:
    """The last memory reading of one optimizer, and when the next is due."""

    last_step: int = 0
    last_s: float = 0.0
    last_bytes: int = 0
    due_step: int = 0


class MemoryUsageProbe(Probe):
    """Sets the `ram_bytes` and `vram_bytes` columns."""

    name = "memory"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._schedules: defaultdict[OptimizerInfo, _Schedule] = defaultdict(_Schedule)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        context, schedule, step = self.context, self._schedules[info], info.step_count
        is_due = step >= schedule.due_step or (
            context.phases.is_sampled
            and step - schedule.last_step >= _MIN_INTERVAL_STEPS
            and perf_counter() - schedule.last_s > _MIN_INTERVAL_S
        )
        # Read at the same point of every round, so that only memory that outlives a round shows as growth.
        if is_due and not context.optimizers.is_mid_round():
            used_bytes = self._record_usage(info.gpus)
            is_growing = used_bytes - schedule.last_bytes >= _MIN_GROWTH_BYTES
            interval = max(_BASE_INTERVAL_STEPS, 0 if is_growing else step // _INTERVAL_DIVISOR)
            schedule.last_step, schedule.last_s, schedule.last_bytes = step, perf_counter(), used_bytes
            schedule.due_step = step + interval

    def _record_usage(self, gpus: tuple[int, ...]) -> int:
        """Set this step's columns, and return their sum."""
        ram_bytes, vram_bytes = hardware.get_process_bytes(), 0
        self.context.set_column("ram_bytes", ram_bytes)
        if gpus:
            stats = map(torch.cuda.memory_stats_as_nested_dict, gpus)
            vram_bytes = sum(each["allocated_bytes"]["all"]["current"] for each in stats)
            self.context.set_column("vram_bytes", vram_bytes)
        return ram_bytes + vram_bytes

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        step_count = self._schedules[info].due_step - info.step_count
        return step_count if step_count >= 0 else None  # an optimizer that steps mid-round is never measured
