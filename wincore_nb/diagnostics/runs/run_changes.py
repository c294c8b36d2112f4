"""Compares two runs, and tests each difference against the variation within the runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from wincore_nb.diagnostics.rules.time_breakdown import WARM_UP_STEPS
from wincore_nb.diagnostics.runs.run import Run
from wincore_nb.record import Record
from wincore_nb.record.schema import STEP_PHASES, Array
from wincore_nb.results.formatting import DASH, format_duration, format_number, format_size

# Consecutive steps are correlated, so the statistics use the means of a few long segments as their samples.
_SEGMENT_COUNT = 8
_MIN_SEGMENT_COUNT = 4
_FINAL_LOSS_FRACTION = 0.2  # the loss is compared over this last fraction of the steps that both runs have
_MIN_RELATIVE_CHANGE = 0.01  # a smaller change in time or memory counts as noise
_MAX_BUCKETS = 2048
CHANGES_HEADER = ("", "A", "B", "Change", "99% interval", "B is")


@dataclass(frozen=True)
class MetricChange:
    """The difference in one quantity between run A and run B.

    Attributes:
        quantity: What was compared, such as "step time", a phase or "loss".
        unit: "s", "bytes", or an empty string for the loss.
        a: The mean in run A.
        b: The mean in run B.
        change: `b - a`.
        low: The lower bound of the 99% confidence interval of `change`, or None with too few steps.
        high: The upper bound, or None with too few steps.
        within_noise: Whether the change is insignificant, or None with too few steps.
    """

    quantity: str
    unit: str
    a: float
    b: float
    change: float
    low: float | None
    high: float | None
    within_noise: bool | None

    def format_cells(self) -> list[str]:
        """Return a table row that matches `CHANGES_HEADER`."""
        format_value = {"s": format_duration, "bytes": format_size, "": format_number}[self.unit]

        def format_change(value: float) -> str:
            if self.unit and self.a > 0:
                return f"{max(-1, value / self.a):+.1%}"
            return ("-" if value < 0 else "+") + format_value(abs(value))

        interval = DASH
        if self.low is not None and self.high is not None:
            interval = f"{format_change(self.low)} to {format_change(self.high)}"
        direction = "higher" if self.change > 0 else "lower"
        conclusion = {None: "too few steps", True: "within noise", False: direction}[self.within_noise]
        means = format_value(self.a), format_value(self.b)
        return [self.quantity, *means, format_change(self.change), interval, conclusion]


def describe_change(change: MetricChange, quantity: str, difference: str) -> str:
    if change.within_noise is None:
        return f"There are too few steps to compare the {quantity}."
    return f"The difference in {quantity} is within noise." if change.within_noise else f"{difference}."


def _compute_segment_means(sums: Array, counts: Array) -> Array:
    """Split the non-empty buckets into up to `_SEGMENT_COUNT` segments, and return each segment's mean."""
    sums, counts = sums[counts > 0], counts[counts > 0]
    starts = np.unique(np.linspace(0, len(sums), _SEGMENT_COUNT, endpoint=False).astype(int))
    return np.add.reduceat(sums, starts) / np.add.reduceat(counts, starts) if len(sums) else sums


def _iterate_quantities(
    record: Record, loss_steps: tuple[int, int] | None
) -> Iterator[tuple[str, str, Array]]:
    """Yield the name, unit and segment means of each quantity."""
    optimizers = record.get_current_optimizers()
    if not optimizers:
        return
    all_buckets = [series.get_buckets(_MAX_BUCKETS) for series in optimizers]
    for name, column in (("step time", "step_s"), *((phase.name, phase.column) for phase in STEP_PHASES)):
        means = []
        for series, buckets in zip(optimizers, all_buckets, strict=True):
            # Alternating optimizers add up to one round.
            steps_per_round = series.row_count / optimizers[0].row_count
            preceding_steps = np.cumsum(buckets.count("step")) - buckets.count("step")
            is_steady = (preceding_steps >= WARM_UP_STEPS) & (buckets.sum("compiled") == 0)
            sums = buckets.sum(column)[is_steady]
            counts = buckets.count(column)[is_steady]
            means.append(steps_per_round * _compute_segment_means(sums, counts))
        segment_count = min(map(len, means))
        yield name, "s", np.sum([mean[:segment_count] for mean in means], axis=0)
    buckets = all_buckets[0]
    for name, column in (("VRAM between steps", "vram_bytes"), ("RAM", "ram_bytes")):
        yield name, "bytes", _compute_segment_means(buckets.sum(column), buckets.count(column))
    if loss_steps:
        is_final = (buckets.max("step") >= loss_steps[0]) & (buckets.min("step") <= loss_steps[1])
        yield (
            "loss",
            "",
            _compute_segment_means(buckets.sum("loss")[is_final], buckets.count("loss")[is_final]),
        )


def _compute_change(quantity: str, unit: str, means_a: Array, means_b: Array) -> MetricChange:
    """Compare two sets of segment means with a Welch confidence interval."""
    mean_a, mean_b = float(means_a.mean()), float(means_b.mean())
    change = mean_b - mean_a
    segment_count = min(len(means_a), len(means_b))
    if segment_count < _MIN_SEGMENT_COUNT:
        return MetricChange(quantity, unit, mean_a, mean_b, change, None, None, None)
    degrees_of_freedom = segment_count - 1
    # This approximates the two-sided 99% quantile of Student's t distribution.
    t_quantile = 2.576 + 4.9 / degrees_of_freedom + 15 / degrees_of_freedom**2
    margin = t_quantile * sqrt(means_a.var(ddof=1) / len(means_a) + means_b.var(ddof=1) / len(means_b))
    within_noise = abs(change) <= max(margin, _MIN_RELATIVE_CHANGE * abs(mean_a) if unit else 0)
    return MetricChange(
        quantity, unit, mean_a, mean_b, change, change - margin, change + margin, within_noise
    )


def _get_step_range(run: Run) -> tuple[float, float]:
    """Return the primary optimizer's first and last step, or an empty range if there are no steps."""
    with run.lock_record() as (record, _):
        primary = next(iter(record.get_current_optimizers()), None)
        return (primary.get_first("step"), primary.get_last("step")) if primary else (np.inf, -np.inf)


def compute_changes(runs: Sequence[Run]) -> tuple[dict[str, MetricChange], tuple[int, int] | None]:
    """Return the change in each quantity from the first of two runs to the second.

    Also returns the steps over which the loss is compared, or None if the runs share no steps.
    """
    first_steps, last_steps = zip(*map(_get_step_range, runs), strict=True)
    first_step, last_step = max(first_steps), min(last_steps)
    loss_steps = None
    if first_step <= last_step:
        loss_steps = int(last_step - _FINAL_LOSS_FRACTION * (last_step - first_step)), int(last_step)
    means_by_run = []
    for run in runs:
        with run.lock_record() as (record, _):
            quantities = _iterate_quantities(record, loss_steps)
            means_by_run.append({(name, unit): means for name, unit, means in quantities if len(means)})
    changes = {}
    for (name, unit), means_a in means_by_run[0].items():
        means_b = means_by_run[1].get((name, unit))
        if means_b is not None and (name == "loss" or means_a.any() or means_b.any()):
            changes[name] = _compute_change(name, unit, means_a, means_b)
    return changes, loss_steps
