"""Times consecutive steps of a loop at the pace that a long run would have."""

from __future__ import annotations

import math
from contextlib import suppress
from itertools import batched, pairwise
from statistics import fmean, median
from time import perf_counter

import torch

from wincore_nb.experiment.loop_driver import LoopDriver

_MIN_STEPS, _MAX_STEPS, _MIN_WORKER_ROUNDS = 3, 12, 3


class StepTimer:
    """Times the steps of a started loop whose model is on `device`.

    A CUDA GPU is not synchronized between steps, since data loading overlaps with its work.

    Attributes:
        epoch_step_count: The number of steps in one pass over the loader, or None if that is unknown.
    """

    def __init__(self, driver: LoopDriver, device: torch.device) -> None:
        self._driver, self._device = driver, device
        loader, batch_count = driver.feed.loader, driver.first_steps[1].batch_count
        self._loader_length = self.epoch_step_count = None
        self._round_size, self._prefetched_count = 1, 0  # in steps
        if loader is not None and batch_count:
            # Workers deliver a batch each at about the same time, and have loaded some in advance.
            self._round_size = math.ceil(loader.num_workers / batch_count) or 1
            self._prefetched_count = math.ceil(
                loader.num_workers * (loader.prefetch_factor or 0) / batch_count
            )
            with suppress(TypeError):  # an iterable dataset has no length
                self._loader_length = len(loader)
                self.epoch_step_count = math.ceil(len(loader) / batch_count)
        self._host_times_s: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self._epoch_indices: list[int] = []

    def measure_step_time(self, budget_s: float, notes: list[str]) -> float | None:
        """Return the typical duration of a step, or None if the loop ends first, as `notes` may explain."""
        __tracebackhide__ = True
        max_count = self._prefetched_count + max(_MAX_STEPS, _MIN_WORKER_ROUNDS * self._round_size)

        def record_and_continue() -> bool:
            self._record_boundary()
            count, elapsed_s = len(self._host_times_s) - 1, self._host_times_s[-1] - self._host_times_s[0]
            is_in_round = max(0, count - self._prefetched_count) % self._round_size > 0
            return count < _MIN_STEPS or is_in_round or (count < max_count and elapsed_s < budget_s)

        self._record_boundary()
        with self._driver.stop_at_loop_end(notes), self._driver.ignore_losses():
            self._driver.run_steps_while(record_and_continue)
        durations_s = self._list_durations()
        # The first step of an epoch includes the validation pass before it.
        is_plain = [first == second for first, second in pairwise(self._epoch_indices)]
        first_index = self._prefetched_count if any(is_plain[self._prefetched_count :]) else 0
        pairs = list(zip(durations_s, is_plain, strict=True))[first_index:]
        durations_s = [each for each, is_kept in pairs if is_kept] or durations_s
        if not durations_s:
            return None
        size = min(self._round_size, len(durations_s))
        return median(fmean(each) for each in batched(durations_s, size) if len(each) == size)

    def _record_boundary(self) -> None:
        if self._device.type == "cuda":
            self._events.append(event := torch.cuda.Event(enable_timing=True))
            event.record(torch.cuda.current_stream(self._device))
        elif self._device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self._device)
        self._host_times_s.append(perf_counter())
        self._epoch_indices.append((self._driver.feed.fetch_count - 1) // (self._loader_length or 2**62))

    def _list_durations(self) -> list[float]:
        if not self._events:
            return [end_s - start_s for start_s, end_s in pairwise(self._host_times_s)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._events)]
