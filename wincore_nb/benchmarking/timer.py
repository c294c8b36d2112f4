"""The benchmark timer: warm-up, then the median of repeated calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np
import torch

from wincore_nb._torch import private_api
from wincore_nb._torch.used_devices import list_used_device_indices

_MIN_CALLS, _MAX_CALLS = 5, 1000
_EVENT_RESOLUTION_S = 0.5e-6  # the resolution of CUDA events
_CYCLES_PER_S = 3e9  # an upper bound on any GPU's clock rate
_MAX_GPU_DELAY_S = 0.02
_MIN_DEGREES_OF_FREEDOM_TO_CLAMP = 6


@dataclass(frozen=True)
class Timing:
    """Statistics of the duration of one call. `low_s` and `high_s` are the first and third quartiles."""

    median_s: float
    low_s: float
    high_s: float
    call_count: int
    p99_s: float

    @classmethod
    def from_samples(cls, samples_s: list[float]) -> Timing:
        """Summarize the measured durations of single calls."""
        low, median, high, p99 = map(float, np.percentile(samples_s, [25, 50, 75, 99]))
        return cls(median, low, high, len(samples_s), p99)

    def _compute_relative_standard_error(self) -> float:
        """Estimate the median's relative standard error from the interquartile range."""
        # The interquartile range is 1.349 standard deviations, and less in a small sample.
        spread = np.log(self.high_s / self.low_s) / max(0.5, 1.349 - 1.5 / self.call_count)
        # The standard error of a median is 1.253 times that of a mean.
        return float(1.253 * spread / self.call_count**0.5)


@dataclass(frozen=True)
class Speedup:
    """The ratio of the time before a change to the time after it, with a 95% interval."""

    ratio: float
    low: float
    high: float

    @classmethod
    def from_timings(cls, before: Sequence[Timing], after: Sequence[Timing]) -> Speedup:
        """Compute the speed-up from interleaved rounds.

        A machine's speed drifts, so the interval is widened to contain each round's own ratio.

        Args:
            before: One timing for each round without the change.
            after: One for each round with it. The lengths are equal, or one side has a single timing,
                taken between the other side's two.
        """
        log_ratios = np.log([t.median_s for t in before]) - np.log([t.median_s for t in after])
        error = np.hypot.reduce(
            [t._compute_relative_standard_error() / len(side) for side in (before, after) for t in side]
        )
        degrees_of_freedom = max(1, sum(t.call_count - 1 for t in (*before, *after)))
        # An approximation of the 97.5% quantile of Student's t distribution.
        t_quantile = 1.96 + 2.4 / degrees_of_freedom + 3 / degrees_of_freedom**2
        mean = log_ratios.mean()
        half_width = max(t_quantile * error, np.abs(log_ratios - mean).max())
        ratio, low, high = map(float, np.exp([mean, mean - half_width, mean + half_width]))
        # A few stalls can widen the interval beyond the ratio of any two calls.
        if degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM_TO_CLAMP:
            (before_min, before_max), (after_min, after_max) = (
                _estimate_extremes(before),
                _estimate_extremes(after),
            )
            low, high = max(low, before_min / after_max), min(high, before_max / after_min)
        return cls(ratio, low, high)


def _estimate_extremes(timings: Sequence[Timing]) -> tuple[float, float]:
    """Estimate the durations of the shortest and the longest call."""
    return min(t.low_s**2 / t.median_s for t in timings), max(t.p99_s for t in timings)


def measure_device_time(
    function: Callable[[], object], device: torch.device, budget_s: float = 0.05
) -> Timing:
    """Measure the GPU time of the kernels that `function` launches, with a cold L2 cache.

    Args:
        function: Launches the work. Its time on the host is not counted.
        device: The CUDA device on which the work runs.
        budget_s: The approximate duration of the measurement.
    """
    with torch.cuda.device(device):
        cache_flush_buffer = torch.empty(
            3 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.int8, device=device
        )
        for _ in range(3):
            torch.cuda.synchronize(device)
            start_s = perf_counter()
            cache_flush_buffer.zero_()
            function()
            host_s = perf_counter() - start_s
        torch.cuda.synchronize(device)
        gpu_delay_s = min(_MAX_GPU_DELAY_S, 2 * host_s + 100e-6)
        events = []
        for _ in range(_compute_call_count(budget_s, perf_counter() - start_s + gpu_delay_s)):
            before, start, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
            # Lets the host queue all the work before the GPU starts.
            private_api.sleep_on_gpu(int(gpu_delay_s * _CYCLES_PER_S))
            cache_flush_buffer.zero_()
            before.record()
            start.record()
            function()
            end.record()
            events.append((before, start, end))
        torch.cuda.synchronize(device)
    # Two consecutive events are microseconds apart. Subtract that overhead of the timer.
    event_overhead_ms = float(np.median([before.elapsed_time(start) for before, start, _ in events]))
    return Timing.from_samples(
        [
            max(_EVENT_RESOLUTION_S, (start.elapsed_time(end) - event_overhead_ms) / 1000)
            for _, start, end in events
        ]
    )


def measure_wall_time(
    function: Callable[[], object],
    device: torch.device,
    budget_s: float = 0.05,
    calls_per_round: int | None = None,
    rounds: int | None = None,
) -> Timing:
    """Measure the wall time per call of back-to-back calls, including launch overhead.

    Given both `calls_per_round` and `rounds`, the number of calls does not depend on their duration.

    Args:
        function: The call to time.
        device: The device to synchronize around each round.
        budget_s: The approximate duration of the measurement.
        calls_per_round: The number of calls between synchronizations. By default, derived from
            `budget_s`.
        rounds: The number of timed rounds. By default, derived from `budget_s`.
    """
    time_calls = partial(time_consecutive_calls, function, device)
    time_calls(2)
    single_call_s = time_calls(1)
    calls_per_round = calls_per_round or max(1, min(_MAX_CALLS, round(budget_s / 20 / single_call_s)))
    return Timing.from_samples(
        [
            time_calls(calls_per_round)
            for _ in range(rounds or _compute_call_count(budget_s, calls_per_round * single_call_s))
        ]
    )


def time_consecutive_calls(function: Callable[[], object], device: torch.device, count: int) -> float:
    """Return the mean wall time in seconds of `count` calls, with no warm-up."""
    devices = _list_devices_in_use(device)
    for used_device in devices:
        synchronize_device(used_device)
    start_s = perf_counter()
    for _ in range(count):
        function()
    for used_device in devices:
        synchronize_device(used_device)
    return (perf_counter() - start_s) / count


def select_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a context manager that makes `device` current, for calls that take no device argument."""
    return getattr(torch, device.type).device(device) if device.type in ("cuda", "xpu") else nullcontext()


def synchronize_device(device: torch.device) -> None:
    """Wait for the work queued on `device`, which need not be the current device."""
    backend = getattr(torch, device.type)
    if device.type == "mps":  # there is one device, and the function takes no argument
        backend.synchronize()
    else:
        backend.synchronize(device)


def _list_devices_in_use(device: torch.device) -> list[torch.device]:
    """Return `device` and the other GPUs in use, since a model may span several."""
    indices = [index for index in list_used_device_indices(device.type) if index != device.index]
    return [device, *(torch.device(device.type, index) for index in indices)]


def _compute_call_count(budget_s: float, call_s: float) -> int:
    """Return how many calls of `call_s` seconds fit in `budget_s`, within fixed bounds."""
    return max(_MIN_CALLS, min(_MAX_CALLS, round(budget_s / call_s)))
