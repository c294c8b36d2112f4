"""Decides which steps of a loop are profiled, and which time range of the recording is exported."""

from __future__ import annotations

from itertools import pairwise
from math import ceil
from statistics import median
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from wincore_nb.results.formatting import format_count
from wincore_nb.trace.recording import TraceWindow

_DEFAULT_WARM_UP_STEPS, _DEFAULT_STEP_COUNT = 3, 5
# A cost unit is one module call or one parameter update. Each can cost the profiler 100 kB and 0.5 ms.
_TARGET_COST_UNITS = 10_000


class ProfiledStep(NamedTuple):
    """An optimizer step that the profiler recorded. Times are from `perf_counter_ns`."""

    number: int
    start_ns: int
    end_ns: int
    tick_count: int


class CapturePlan:
    """The range of steps to record, adapted to the size of a step and to the DataLoader's workers.

    See `profile` for the arguments.

    Attributes:
        first_step: The number of the first step after the warm-up.
        step_cost_units: The number of module calls and parameter updates in one step.
    """

    def __init__(self, steps: int | None, warm_up: int | None) -> None:
        for name, value, minimum in (("steps", steps, 1), ("warm_up", warm_up, 0)):
            if value is not None and not (isinstance(value, int) and value >= minimum):
                raise ValueError(f"{name} must be an int of at least {minimum}, got {value!r}.")
        self._requested_steps, self._requested_warm_up = steps, warm_up
        self.first_step = _DEFAULT_WARM_UP_STEPS if warm_up is None else warm_up
        self._batches_per_burst = 1  # DataLoader workers deliver one batch each at about the same time
        self.step_cost_units = 0

    @property
    def has_large_steps(self) -> bool:
        return _DEFAULT_STEP_COUNT * self.step_cost_units > _TARGET_COST_UNITS

    @property
    def target_step_count(self) -> int:
        """The number of steps to record: by default a multiple of the DataLoader's worker count."""
        affordable = (
            max(1, _TARGET_COST_UNITS // self.step_cost_units)
            if self.has_large_steps
            else _DEFAULT_STEP_COUNT
        )
        return self._requested_steps or self._batches_per_burst * ceil(affordable / self._batches_per_burst)

    def adapt_to_loader(self, loader: DataLoader[Any]) -> None:
        """Extend the warm-up and the recorded steps to cover the prefetching of `loader`."""
        if workers := loader.num_workers:
            # Batches accumulate during the slow first step, and then arrive in bursts of one per worker.
            self._batches_per_burst = workers
            if self._requested_warm_up is None:
                self.first_step = max(_DEFAULT_WARM_UP_STEPS, 1 + workers * (loader.prefetch_factor or 2))

    def select_step_window(self, recorded_steps: list[ProfiledStep], notes: list[str]) -> TraceWindow | None:
        """Return the time range of the last optimizer steps, if any. Caveats are appended to `notes`."""
        if not (recorded := _get_contiguous_suffix(recorded_steps)):
            return None
        steps = [step for step in recorded if step.number or not self.first_step] or recorded
        steps = steps[-self.target_step_count :]
        if steps[0].number < self.first_step:
            notes.append(
                f"Only {format_count(steps[-1].number + 1, 'step')} could be recorded, so these "
                "may include warm-up."
            )
        elif self.target_step_count < _DEFAULT_STEP_COUNT and not self._requested_steps:
            notes.append(
                f"A step has {self.step_cost_units:,} module calls and parameter tensors, so fewer "
                "steps were recorded, to save memory. --steps N records more."
            )
        return TraceWindow([steps[0].start_ns, *(step.end_ns for step in steps)], steps[0].number)

    def select_batch_window(
        self, fetch_times_ns: list[int], block_ns: int, notes: list[str]
    ) -> TraceWindow | None:
        """Return a time range in which each batch is a step, if the batches span most of `block_ns`."""
        if (
            len(fetch_times_ns) <= self.first_step + 2
            or fetch_times_ns[-1] - fetch_times_ns[0] <= block_ns / 2
        ):
            return None
        notes.append("No optimizer stepped, so each of the DataLoader's batches counts as a step.")
        bounds_ns = fetch_times_ns[self.first_step :]
        durations_ns = [end - start for start, end in pairwise(bounds_ns)]
        # All the batches are recorded already, so an occasional slow one is kept.
        has_slow_batch = max(durations_ns[self.target_step_count :], default=0) > 2 * median(durations_ns)
        keep_all = has_slow_batch and not self._requested_steps
        return TraceWindow(
            bounds_ns if keep_all else bounds_ns[: self.target_step_count + 1], self.first_step
        )


def _get_contiguous_suffix(steps: list[ProfiledStep]) -> list[ProfiledStep]:
    """Return the longest suffix of `steps` whose numbers are consecutive."""
    return [
        step
        for position, step in enumerate(steps, 1)
        if steps[-1].number - step.number == len(steps) - position
    ]
