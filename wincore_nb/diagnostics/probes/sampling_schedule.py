"""Chooses the sampled steps, which get gradient norms and, on a GPU or in a fast loop, phase times."""

from __future__ import annotations

import random
from collections import deque
from time import perf_counter

_TARGET_FRACTION = 0.002  # of the step time, for sampling
_MIN_BUDGET_S = 4e-6  # per step, so that very short steps are still sampled often enough for the rules
_MAX_INTERVAL = 600  # steps, since a preempted thread overestimates the cost of a sample
_INITIAL_BUDGET_S = 0.02  # spent on sampling every step at the start, where runs most often fail
_ROW_COST_S = 40e-6  # converting a sample to rows, on the background thread
_MAX_FAST_STEP_S = 0.02  # below this, marking every phase and calling every probe costs over 1%
_MIN_STALL_RATIO = 4  # to the typical step
_MAX_STALL_FRACTION = 0.2  # of the run's time. Beyond it, a verdict needs the phases of the stalls.


class SamplingSchedule:
    """Spaces sampled steps so that their cost stays within a budget, or by a fixed interval `every`.

    Attributes:
        steps_until_sample: The number of steps up to and including the next sampled one.
        is_fast: Whether steps on the CPU are short and regular enough for the fast path.
        min_stall_s: The duration from which a step is a stall.
        untimed_stall_s: The total duration of the stalls on the fast path.
        is_host_bound: Whether the GPU kept up with the host in the latest samples, so that the host's clock
            can time the steps between them.
        gpu_cost_s: A sample's GPU time while the host is ahead of the GPU, which hides the host's cost.
    """

    def __init__(self, every: int | None) -> None:
        self.steps_until_sample = 1
        self.is_fast = self.is_host_bound = False
        self.gpu_cost_s: float | None = None
        self.min_stall_s, self.untimed_stall_s = _MAX_FAST_STEP_S, 0.0
        self.every = every
        self._initial_budget_s = _INITIAL_BUDGET_S
        self._costs_s: deque[float] = deque(maxlen=5)
        self._step_times_s: deque[float] = deque(maxlen=3)
        self._random = random.Random(0)  # the global generator belongs to the user
        self._started_s = self._last_sample_s = perf_counter()
        self._interval = 1
        self._transition_cost_s = 0.0  # of the step before a sample, which leaves the fast path

    def advance_step(self, overhead_s: float, is_host_busy: bool) -> bool:
        """Return whether to sample the next step.

        Args:
            overhead_s: The time that probes took in the step that just ended.
            is_host_busy: Whether probes load the host at every step, so that `gpu_cost_s` does not apply.
        """
        if self.steps_until_sample > 1:
            self.steps_until_sample -= 1
            self._transition_cost_s = overhead_s
        else:
            now_s = perf_counter()
            self._step_times_s.append((now_s - self._last_sample_s) / self._interval)
            # An interval may include validation or a pause.
            step_s, self._last_sample_s = min(self._step_times_s), now_s
            self.min_stall_s = max(_MAX_FAST_STEP_S, _MIN_STALL_RATIO * step_s)
            has_stalls = self.untimed_stall_s > _MAX_STALL_FRACTION * (now_s - self._started_s)
            self.is_fast = step_s < _MAX_FAST_STEP_S and not has_stalls
            self.steps_until_sample = self._interval = self.every or self._choose_interval(
                (not is_host_busy and self.gpu_cost_s) or overhead_s + self._transition_cost_s + _ROW_COST_S,
                step_s,
            )
        return self.steps_until_sample == 1

    def postpone_sample(self) -> bool:
        """Sample the step after the next instead, and return True, unless the interval is 1 or fixed."""
        if self.every or self._interval == 1:
            return False
        self.steps_until_sample += 1
        self._interval += 1
        return True

    def exclude_time(self, idle_s: float) -> None:
        """Leave time in which the thread was not recorded out of the step time."""
        self._last_sample_s += idle_s

    def _choose_interval(self, cost_s: float, step_s: float) -> int:
        costs_s = self._costs_s
        costs_s.append(cost_s)
        median_cost_s = sorted(costs_s)[(len(costs_s) - 1) // 2]
        if len(costs_s) > 3:  # the first samples also load kernels and name the layers
            self._initial_budget_s -= median_cost_s
        interval = min(_MAX_INTERVAL, median_cost_s / max(_MIN_BUDGET_S, _TARGET_FRACTION * step_s))
        if self._initial_budget_s > 0 or interval <= 1:
            return 1
        # Jitter keeps samples from aliasing with a stall that recurs every N batches.
        return max(1, round(interval * self._random.uniform(0.5, 1.5)))
