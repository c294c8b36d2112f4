"""Times a step in blocks of consecutive calls, sized so that their median matches a long training run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from wincore_nb.benchmarking.timer import Timing, time_consecutive_calls
from wincore_nb.tune import batches
from wincore_nb.tune.resident_loader import ResidentLoader

_MIN_BLOCKS, _MAX_BLOCKS = 3, 6
_MAX_CALLS_PER_BLOCK = 64


@dataclass(frozen=True)
class BlockTimer:
    """Measures the time per call of a step.

    Attributes:
        device: The model's first device. The timer also synchronizes the other GPUs in use.
        calls_per_update: Every block is a multiple of this, so that it holds complete optimizer
            updates.
        duration_s: The approximate total time of all blocks in one measurement.
        batches_per_call: The number of batches that each call consumes.
        get_excluded_s: Returns the total time that calls have spent on work other than training.
    """

    device: torch.device
    calls_per_update: int
    duration_s: float
    batches_per_call: int = 1
    get_excluded_s: Callable[[], float] = lambda: 0.0

    def time_step(self, step: Callable[[], object]) -> Timing:
        """Time `step` without data loading."""
        run_steps = partial(_repeat_call, step)
        call_s = self._time_calls(run_steps, self.calls_per_update)
        return Timing.from_samples(
            self._time_blocks(run_steps, self._choose_block_size(self.calls_per_update, call_s), call_s)
        )

    def time_loop(
        self,
        run_steps: Callable[[Iterator[Any], int], object],
        run_sample_step: Callable[[], object],
        loader: Any,
    ) -> Timing:
        """Time `run_steps` on batches from `loader`, amortizing the start-up of an epoch over its steps.

        `run_sample_step` warms the step up before the loader starts. Otherwise the prefetch queue would
        fill during warm-up and hide the wait for data.
        """
        step_s = self._time_calls(partial(_repeat_call, run_sample_step), self.calls_per_update)
        data_loader, length = batches.get_data_loader(loader), batches.get_length(loader)
        length = length and math.ceil(length / self.batches_per_call)
        worker_count = 0 if data_loader is None else data_loader.num_workers
        has_start_up = bool(worker_count) or isinstance(loader, ResidentLoader)
        has_unstarted_workers = (
            data_loader is not None and data_loader.persistent_workers and data_loader._iterator is None
        )
        with closing(batches.RepeatingBatchIterator(loader)) as batch_iterator:
            run_loop_steps = partial(run_steps, batch_iterator)

            def restart_and_run_steps(count: int) -> None:
                batch_iterator.restart_epoch()
                run_loop_steps(count)

            start_s = self._time_calls(run_loop_steps, 1)
            # Workers that are slower than the step deliver in bursts of one batch per worker.
            in_bursts = 0 < worker_count * step_s < max(2 * start_s, self.duration_s)
            group_size = math.lcm(self.calls_per_update, worker_count if in_bursts else 1)
            call_s = self._time_calls(run_loop_steps, group_size)
            block_size = self._choose_block_size(group_size, call_s)
            epoch_size = math.lcm(length or 0, self.calls_per_update)  # short epochs are timed whole
            if (
                0 < epoch_size <= (_MIN_BLOCKS + 1) * block_size
                and (epoch_size - group_size) * call_s <= 2 * self.duration_s
            ):
                block_size, has_start_up = self._choose_block_size(epoch_size, call_s), False
            samples_s = self._time_blocks(run_loop_steps, block_size, call_s)
            batch_iterator.finish_epoch()  # busy workers would delay a restart, and disturb the next timing
            if has_start_up and has_unstarted_workers:  # persistent workers start only once
                start_s = self._time_calls(restart_and_run_steps, 1)
                batch_iterator.finish_epoch()
        amortized_start_s = (
            max(0.0, start_s - Timing.from_samples(samples_s).median_s) / length
            if length and has_start_up
            else 0.0
        )
        return Timing.from_samples([each_s + amortized_start_s for each_s in samples_s])

    def _time_calls(self, run_steps: Callable[[int], object], count: int) -> float:
        excluded_before_s = self.get_excluded_s()
        total_s = time_consecutive_calls(partial(run_steps, count), self.device, 1)
        return (total_s - (self.get_excluded_s() - excluded_before_s)) / count

    def _choose_block_size(self, group_size: int, call_s: float) -> int:
        """Return the number of calls per block, a multiple of `group_size`."""
        return group_size * max(
            1, round(min(self.duration_s / _MAX_BLOCKS / call_s, _MAX_CALLS_PER_BLOCK) / group_size)
        )

    def _time_blocks(self, run_steps: Callable[[int], object], block_size: int, call_s: float) -> list[float]:
        """Return the seconds per call in each of several blocks."""
        count = max(_MIN_BLOCKS, min(_MAX_BLOCKS, round(self.duration_s / block_size / call_s)))
        samples_s = [call_s] if call_s > self.duration_s else []  # a slow step's estimate is a whole block
        return samples_s + [self._time_calls(run_steps, block_size) for _ in range(count - len(samples_s))]


def _repeat_call(function: Callable[[], object], count: int) -> None:
    for _ in range(count):
        function()
