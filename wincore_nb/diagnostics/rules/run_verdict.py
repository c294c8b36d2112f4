"""Chooses the bottleneck verdict of a run from its time breakdown and hardware samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from wincore_nb.diagnostics.rules import recommendations
from wincore_nb.diagnostics.rules.bottleneck_classifier import (
    COMPUTE,
    COMPUTE_BOUND_FRACTION,
    LAUNCH_BOUND_FRACTION,
    SYNC_BOUND_FRACTION,
    classify_bottleneck,
    describe_secondary_overhead,
)
from wincore_nb.diagnostics.rules.gpu_contention import append_contention_warning, find_contention
from wincore_nb.diagnostics.rules.gpu_slowdown import MIN_VERDICT_FRACTION, GpuSlowdown
from wincore_nb.diagnostics.rules.recommendations import Recommendation
from wincore_nb.diagnostics.rules.time_breakdown import MIN_TIMED_STEPS, TimeBreakdown
from wincore_nb.record import Record
from wincore_nb.record.schema import STEP_PHASES
from wincore_nb.results.formatting import format_count, format_duration

_MIN_MEASURED_FRACTION = 0.5  # of the steady steps' time
_MIN_BACKLOG_TIME_FRACTION = 0.5  # for the GPU to count as never short of queued kernels
_MIN_LAUNCH_BOUND_STEPS = 50  # without utilization; in the first steps, the checks slow down the host
_UTILIZATION_WINDOW_S = 1.0  # NVML averages over up to this long before each sample


class RunVerdict(NamedTuple):
    """What limits a run, the evidence, the change to make, and the most time that the change can save."""

    name: str
    reason: str
    recommendation: Recommendation = recommendations.NO_RECOMMENDATION
    lost_s: float | None = None


_UNSAMPLED_VERDICT = RunVerdict(
    "unknown",
    "much of the time was spent in a few long steps that were not sampled.",
    Recommendation("Watch with --every 1 to time every step."),
)


def choose_verdict(
    breakdown: TimeBreakdown, busy_fraction: float | None, slowdowns: list[GpuSlowdown], record: Record
) -> RunVerdict:
    """Choose the verdict, and qualify it if other processes shared the GPU for much of the run.

    Args:
        breakdown: The run's step times.
        busy_fraction: The result of `compute_gpu_busy_fraction`.
        slowdowns: The conditions that slowed the run's GPUs.
        record: The run.
    """
    verdict = _classify_timing(breakdown, busy_fraction, record)
    # A slowed GPU looks compute-bound, so a slowdown takes precedence unless a wait costs more.
    for slowdown in slowdowns:
        lost_s = None
        if slowdown.lost_fraction is not None and breakdown.total_s:
            lost_s = slowdown.lost_fraction * breakdown.total_s
        if slowdown.affected_fraction >= MIN_VERDICT_FRACTION and (lost_s or 0) >= (verdict.lost_s or 0):
            verdict = RunVerdict(slowdown.verdict, slowdown.reason, Recommendation(slowdown.advice), lost_s)
            break
    for contention in find_contention(record):
        if contention.affects_verdict and verdict.name != "unknown":
            return verdict._replace(reason=append_contention_warning(verdict.reason, contention.utilization))
    return verdict


def compute_gpu_busy_fraction(breakdown: TimeBreakdown, record: Record) -> float | None:
    """Return the fraction of the steady steps' time in which a kernel ran, or None if it is unknown.

    CUDA events around a phase also span the gaps between its kernels, so this comes from the driver, or from
    the profiler in `TrainingMonitor.gpu_timer`.
    """
    if gpu_timer := record.facts.get("gpu_timer"):
        return float(gpu_timer["busy_s"] / gpu_timer["span_s"])
    # Each GPU of a split model is idle while another computes, so their busy times add up.
    fractions = [
        _get_median_utilization(breakdown, record, gpu)
        for gpu in record.facts.get("gpus") or [record.facts.get("gpu")]
    ]
    return None if None in fractions else min(1.0, sum(filter(None, fractions)))


def _get_median_utilization(breakdown: TimeBreakdown, record: Record, gpu: int | None) -> float | None:
    samples = record.get_device_series(gpu)
    if samples is None:
        return None
    buckets = samples.get_buckets(128)
    times_s, percents = buckets.mean("time"), buckets.mean("utilization")
    is_steady = (times_s > breakdown.first_time_s + _UTILIZATION_WINDOW_S) & (
        times_s <= breakdown.last_time_s
    )
    percents = percents[is_steady & ~np.isnan(percents)]
    return float(np.median(percents)) / 100 if len(percents) >= 2 else None


def _classify_timing(breakdown: TimeBreakdown, busy_fraction: float | None, record: Record) -> RunVerdict:
    """Find the dominant overhead, first outside the steady steps and then within them."""
    if breakdown.timed_step_count < MIN_TIMED_STEPS:
        return _classify_without_timed_steps(breakdown, busy_fraction, record)
    seconds = breakdown.estimate_seconds()
    fractions = {name: (value or 0.0) / breakdown.measured_s for name, value in seconds.items()}
    step_overheads, sync_fraction = _get_step_overheads(fractions, busy_fraction, record)
    excluded_overheads = _get_excluded_overheads(breakdown, record)
    is_sampled = breakdown.measured_s >= _MIN_MEASURED_FRACTION * breakdown.total_s
    steady_weight = breakdown.total_s / breakdown.get_recurring_seconds(record) if is_sampled else 0.0
    weighted_overheads = {name: fraction * steady_weight for name, fraction in step_overheads.items()}
    run_category = classify_bottleneck(weighted_overheads | excluded_overheads)
    if run_category in excluded_overheads:
        return _build_excluded_time_verdict(run_category, breakdown, record)
    if not is_sampled:
        return _UNSAMPLED_VERDICT
    category = classify_bottleneck(step_overheads, sync_fraction)
    if category == COMPUTE:  # compute must dominate the whole run as well as its steps
        category = run_category
    if category != COMPUTE:
        fraction = sync_fraction if category == "sync" else step_overheads[category]
        verdict = _build_step_verdict(category, fraction, breakdown.total_s, record)
        return verdict._replace(reason=verdict.reason + describe_secondary_overhead(step_overheads, category))

    compute_fraction = 1 - sum(fractions[phase.name] for phase in STEP_PHASES if not phase.is_compute)
    if compute_fraction * breakdown.measured_s <= COMPUTE_BOUND_FRACTION * breakdown.total_s:
        return _UNSAMPLED_VERDICT
    if seconds["other"] is None and busy_fraction is None:
        return RunVerdict(
            "unknown",
            f"data loading takes {fractions['data']:.0%} of each step, and the rest could not be split into "
            "compute and other code.",
        )
    reason = f"the model and optimizer take {compute_fraction:.0%} of each step."
    # A blocking copy waits for its own transfer. During any other wait, the GPU runs kernels.
    kernel_wait_fraction = fractions["sync"] - fractions["h2d"]
    is_sync_harmless = fractions["sync"] < SYNC_BOUND_FRACTION or (
        kernel_wait_fraction > COMPUTE_BOUND_FRACTION and 1 - compute_fraction < SYNC_BOUND_FRACTION
    )
    has_backlog = fractions["backlog"] >= _MIN_BACKLOG_TIME_FRACTION and is_sync_harmless
    if seconds["backlog"] is None or busy_fraction is not None or has_backlog:
        return RunVerdict("compute-bound", reason, recommendations.recommend_for_compute(record), 0.0)
    # The driver has yet to report utilization.
    if (
        breakdown.step_count >= _MIN_LAUNCH_BOUND_STEPS
        and fractions["backlog"] < _MIN_BACKLOG_TIME_FRACTION
        and kernel_wait_fraction < SYNC_BOUND_FRACTION
    ):
        reason = "the GPU finishes each phase's kernels as fast as Python launches them."
        return RunVerdict("launch-bound", reason, recommendations.recommend_for_launch(record))
    return RunVerdict("unknown", f"{reason} Measuring the GPU's utilization takes a few seconds of training.")


def _classify_without_timed_steps(
    breakdown: TimeBreakdown, busy_fraction: float | None, record: Record
) -> RunVerdict:
    """Choose a verdict for a run with fewer than `MIN_TIMED_STEPS` timed steady steps."""
    if breakdown.epoch_start_count >= MIN_TIMED_STEPS:  # nearly every step begins an epoch
        category = classify_bottleneck(_get_excluded_overheads(breakdown, record))
        data_s = breakdown.estimate_seconds()["data"] or 0
        if category != COMPUTE and breakdown.get_excluded_seconds(record)[category] > data_s:
            return _build_excluded_time_verdict(category, breakdown, record)
    if (
        busy_fraction is not None
        and "gpu_timer" in record.facts
        and 1 - busy_fraction >= LAUNCH_BOUND_FRACTION
    ):
        idle_s = (1 - busy_fraction) * record.facts["gpu_timer"]["span_s"]
        reason = (
            f"the GPU is idle between kernels for {1 - busy_fraction:.0%} of the timed blocks "
            f"({format_duration(idle_s)} in total)."
        )
        return RunVerdict("launch-bound", reason, recommendations.recommend_for_launch(record), idle_s)
    if record.start.get("source"):
        return RunVerdict("unknown", "this log has no timing of each step's phases.")
    timed_steps = format_count(breakdown.timed_step_count, "timed step")
    return RunVerdict("unknown", f"{timed_steps} after warm-up, and a verdict needs {MIN_TIMED_STEPS}.")


def _get_excluded_overheads(breakdown: TimeBreakdown, record: Record) -> dict[str, float]:
    """Return the recurring overheads outside the steady steps, as fractions of the run."""
    excluded_s, run_s = breakdown.get_excluded_seconds(record), breakdown.get_recurring_seconds(record) or 1.0
    names = ("loader_start", "validation", "checkpoint", "between_epochs")
    return {name: excluded_s[name] / run_s for name in names if name in excluded_s}


def _get_step_overheads(
    fractions: dict[str, float], busy_fraction: float | None, record: Record
) -> tuple[dict[str, float], float]:
    """Convert phase fractions of the steady steps into the arguments of `classify_bottleneck`."""
    data, h2d, other, sync = fractions["data"], fractions["h2d"], fractions["other"], fractions["sync"]
    if busy_fraction is None:
        idle = launch = 0.0
    elif "gpu_timer" in record.facts:  # its blocks contain only the computation
        idle = launch = (1 - busy_fraction) * (1 - data - other)
    else:
        idle = max(0.0, 1 - busy_fraction - data - h2d)
        launch = max(0.0, idle - other)
        if launch > other:  # the short gaps between phases are launch overhead too
            launch, other = idle, 0.0
    if fractions["backlog"] >= _MIN_BACKLOG_TIME_FRACTION + sync:  # the GPU did not wait for launches
        launch, other = 0.0, fractions["other"]
    overheads = {
        "input": data,
        "transfer": h2d,
        "communication": fractions["communication"],
        "other": other,
        "launch": launch,
    }
    # Without syncs the host and the GPU could work concurrently, which saves the shorter of their waits.
    return overheads, min(sync - h2d, idle) if record.facts.get("syncs") else 0.0


def _build_step_verdict(category: str, fraction: float, total_s: float, record: Record) -> RunVerdict:
    if category == "input":
        cause = f"{_describe_data_consumer(record)} waits for data"
        recommendation = recommendations.recommend_for_input(record, fraction)
    elif category == "transfer":
        cause = "copying batches to the GPU takes"
        recommendation = recommendations.recommend_for_transfer(record)
    elif category == "communication":
        cause = "waiting on collectives takes"
        recommendation = recommendations.COMMUNICATION_RECOMMENDATION
    elif category == "sync":
        cause = "synchronizing with the host leaves the GPU idle for"
        recommendation = recommendations.recommend_for_sync(record)
    elif category == "other":
        cause = "code outside the model and optimizer takes"
        recommendation = recommendations.recommend_for_other_code(record)
    else:
        cause = "the GPU waits for Python to launch kernels"
        recommendation = recommendations.recommend_for_launch(record)
    lost_s = fraction * total_s
    reason = f"{cause} {fraction:.0%} of each step ({format_duration(lost_s)} in total)."
    return RunVerdict(f"{category}-bound", reason, recommendation, lost_s)


def _build_excluded_time_verdict(category: str, breakdown: TimeBreakdown, record: Record) -> RunVerdict:
    lost_s = breakdown.get_excluded_seconds(record)[category]
    fraction = lost_s / breakdown.get_recurring_seconds(record)
    if category == "validation":
        name, cause = "validation-bound", "validation takes"
        recommendation = recommendations.recommend_for_validation(record)
    elif category == "checkpoint":
        name, cause = "checkpoint-bound", "saving checkpoints takes"
        recommendation = recommendations.CHECKPOINT_RECOMMENDATION
    elif category == "between_epochs":
        name, cause = "other-bound", "code between epochs takes"
        recommendation = recommendations.BETWEEN_EPOCHS_RECOMMENDATION
    else:
        name, cause = "input-bound", f"{_describe_data_consumer(record)} waits for each epoch's first batch"
        recommendation = recommendations.recommend_for_loader_start(record, fraction)
    reason = f"{cause} {fraction:.0%} of the time ({format_duration(lost_s)} in total)."
    return RunVerdict(name, reason, recommendation, lost_s)


def _describe_data_consumer(record: Record) -> str:
    return "the loop" if record.facts.get("gpu") is None else "the GPU"
