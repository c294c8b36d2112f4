"""Decides when interleaved timings of two recipes are sufficient, and computes their speed-up."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from wincore_nb.benchmarking.selection import is_significant_speedup
from wincore_nb.benchmarking.timer import Speedup, Timing

_MAX_STEADY_RATIO = 1.2  # between two timings of one recipe; above it, the slower one was disturbed
_MIN_PROMISING_SPEEDUP = 1.06  # a ratio above this that is not yet significant gets more rounds
_MIN_DECISIVE_SPEEDUP = 1.15  # a lower bound above this needs only one round
MIN_PAIRED_ROUNDS, _MAX_ROUNDS = 4, 12


def is_steady(timings: Sequence[Timing]) -> bool:
    """Return whether the last two `timings` of a recipe agree."""
    medians_s = [timing.median_s for timing in timings[-2:]]
    return max(medians_s) <= _MAX_STEADY_RATIO * min(medians_s)


def may_be_much_faster(speedup: Speedup) -> bool:
    """Return whether the interval of `speedup` includes a large gain."""
    return speedup.high > _MIN_DECISIVE_SPEEDUP


def is_conclusive(before: Sequence[Timing], after: Sequence[Timing]) -> bool:
    """Return whether to stop timing. A rejection needs two rounds, because a disturbance can cause one."""
    speedup = compute_speedup(before, after)
    if len(after) >= MIN_PAIRED_ROUNDS:
        return len(after) >= _MAX_ROUNDS or is_significant_speedup(speedup) or not may_be_much_faster(speedup)
    if not (is_steady(before) and is_steady(after)):
        return False
    if len(after) == 1:
        return speedup.low > _MIN_DECISIVE_SPEEDUP
    return speedup.ratio < _MIN_PROMISING_SPEEDUP or is_significant_speedup(speedup)


def compute_speedup(before: Sequence[Timing], after: Sequence[Timing]) -> Speedup:
    """Return the median speed-up of four or more rounds, or else the speed-up in the last two.

    If those two disagree, the ratio compares the fastest timing of each side, because a disturbance only adds
    time. The interval then also covers the two rounds.
    """
    if len(after) >= MIN_PAIRED_ROUNDS:
        ratios = [a.median_s / b.median_s for a, b in zip(before[-len(after) :], after, strict=True)]
        return Speedup.from_timings([Timing.from_samples(ratios)], [Timing.from_samples([1.0])])
    latest = Speedup.from_timings(before[-2:], after[-2:])
    if is_steady(before) and is_steady(after):
        return latest
    fastest = Speedup.from_timings(*([min(side, key=lambda each: each.median_s)] for side in (before, after)))
    return Speedup(fastest.ratio, min(fastest.low, latest.low), max(fastest.high, latest.high))


def select_undisturbed(
    timings: Sequence[Timing], get_reference_s: Callable[[list[float]], float] = statistics.median_low
) -> list[Timing]:
    """Return the `timings` of one recipe that are not much slower than a reference among them."""
    max_s = _MAX_STEADY_RATIO * get_reference_s([timing.median_s for timing in timings])
    return [timing for timing in timings if timing.median_s <= max_s]


def pool_timings(timings: Sequence[Timing]) -> Timing:
    """Combine the undisturbed `timings` of one recipe. The quartiles include the variation between them."""
    timings = select_undisturbed(timings)
    return Timing(
        statistics.geometric_mean(timing.median_s for timing in timings),
        min(timing.low_s for timing in timings),
        max(timing.high_s for timing in timings),
        sum(timing.call_count for timing in timings),
        max(timing.p99_s for timing in timings),
    )
