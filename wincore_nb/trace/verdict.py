"""Identifies the bottleneck of the traced steps, with the classifier and advice of a watched run."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from wincore_nb.diagnostics.rules import recommendations
from wincore_nb.diagnostics.rules.bottleneck_classifier import (
    COMPUTE,
    MIN_CONTENTION_PERCENT,
    classify_bottleneck,
    describe_secondary_overhead,
)
from wincore_nb.diagnostics.rules.gpu_contention import CONTENTION_ADVICE, append_contention_warning
from wincore_nb.record import Record
from wincore_nb.results.formatting import format_count, format_precise_duration
from wincore_nb.trace import tables
from wincore_nb.trace.call_tree import CallTree
from wincore_nb.trace.event_names import is_host_device_copy
from wincore_nb.trace.events import EventKind, SlowSteps, sum_by_key
from wincore_nb.trace.lost_time import LostTime, measure_lost_time
from wincore_nb.trace.steps import StepBreakdown

_MIN_SLOW_STEP_FRACTION = 0.15
_GPU_OPERATOR_PATTERN = re.compile(r"aten::_?(cudnn|miopen)_|efficient_attention|^nccl:")
_QUEUE_RECOMMENDATION = recommendations.Recommendation("Another process may be using it; %vram lists them.")
_MISSING_EVENTS_RECOMMENDATION = recommendations.Recommendation(
    "%%watch does not use the profiler, and can classify this loop."
)
_READBACK_RECOMMENDATION = recommendations.Recommendation(
    "Keep the value on the GPU, and read it every 100 steps or so."
)
_SYNC_RECOMMENDATIONS = {
    "aten::to": recommendations.Recommendation(
        "Copy from or to pinned memory with non_blocking=True, or less often."
    )
}
_WORKER_RECOMMENDATION = recommendations.Recommendation(
    "Increase the DataLoader's num_workers, or do the per-sample work once, before training."
)


class TraceVerdict(NamedTuple):
    """The bottleneck of a trace.

    Attributes:
        name: The verdict, such as "input-bound", or "unknown".
        reason: The measurement that supports it.
        fraction: The fraction of step time that the bottleneck takes.
        line: The line of the user's code that contributes most.
        advice: The recommended change.
    """

    name: str
    reason: str
    fraction: float | None = None
    line: str | None = None
    advice: recommendations.Recommendation = recommendations.NO_RECOMMENDATION

    def format_sentence(self) -> str:
        prefix = "No verdict" if self.name == "unknown" else self.name.capitalize()
        return f"{prefix}: {self.reason} {self.advice.text}".strip()


def _recommend_for_input(
    call_tree: CallTree, context: Record, fraction: float
) -> recommendations.Recommendation:
    events = call_tree.events
    if "loader" not in context.facts and events.match_names(lambda name: "_MultiProcessing" in name).any():
        return _WORKER_RECOMMENDATION
    return recommendations.recommend_for_input(context, fraction)


def _find_top_launch_line(call_tree: CallTree) -> str | None:
    """Return the source line with the most kernel launches, forward and backward."""
    lines = call_tree.line_id[np.unique(call_tree.parent[call_tree.device_indices].clip(0))]
    launch_counts = sum_by_key(lines[lines >= 0] % len(call_tree.events.names), np.ones((lines >= 0).sum()))
    return call_tree.format_line(launch_counts[0][0]) if launch_counts else None


def _recommend_for_activity(activity: str, context: Record) -> recommendations.Recommendation:
    if activity == tables.PYTHON_ACTIVITY:
        return recommendations.recommend_for_other_code(context)
    if re.search("Malloc|Free|Alloc", activity):
        return recommendations.Recommendation(
            "Keep shapes the same from step to step, and do not call empty_cache in the loop."
        )
    return recommendations.Recommendation(
        "Move that work to the GPU or into a DataLoader's workers, or do it less often."
    )


def has_missing_gpu_events(call_tree: CallTree) -> bool:
    """Return whether the code ran on a GPU although the trace holds no device event."""
    events = call_tree.events
    return not len(call_tree.device_indices) and bool(
        events.metadata.accelerator
        or (events.match_kinds(EventKind.RUNTIME) & events.match_names(lambda name: "Launch" in name)).any()
        or events.match_names(_GPU_OPERATOR_PATTERN.search).any()
    )


def get_slow_step_fraction(call_tree: CallTree, steps: StepBreakdown) -> float:
    """Get the fraction of the unrecorded steps' time lost in occasional slow steps; 0 if it is small."""
    slow_steps = call_tree.events.metadata.slow_steps
    if slow_steps is None or slow_steps.total_s <= 0:
        return 0.0
    # A host that runs ahead waits for the GPU's backlog at its next sync, which is not lost time.
    gpu_step_s = (
        call_tree.get_intervals(call_tree.device_indices).measure_overlap(*steps.window).sum()
        / len(steps)
        / 1e9
    )
    lost_s = min(slow_steps.excess_s, slow_steps.total_s - slow_steps.step_count * gpu_step_s)
    fraction = float(lost_s / slow_steps.total_s)
    return fraction if fraction >= _MIN_SLOW_STEP_FRACTION else 0.0


def describe_slow_steps(slow_steps: SlowSteps, fraction: float) -> str:
    """Describe `slow_steps`, which lose `fraction` of the time, as the end of a sentence."""
    cause = {
        "input": "waiting for data",
        "loader_start": "starting an epoch",
        "communication": "waiting on collectives",
        "other": "code outside the usual step",
    }[slow_steps.category]
    return (
        f"{cause} slows {slow_steps.slow_step_count:,} of the "
        f"{format_count(slow_steps.step_count, 'step')} after the recorded ones, "
        f"and takes {fraction:.0%} of their time."
    )


def _build_slow_step_verdict(slow_steps: SlowSteps, fraction: float, context: Record) -> TraceVerdict:
    name = slow_steps.category
    if slow_steps.category == "input":
        recommendation = recommendations.recommend_for_input(context, fraction)
    elif slow_steps.category == "loader_start":
        name = "input"
        recommendation = recommendations.recommend_for_loader_start(context, fraction)
    elif slow_steps.category == "communication":
        recommendation = recommendations.COMMUNICATION_RECOMMENDATION
    else:
        recommendation = recommendations.Recommendation(
            "Run that line less often, or move its work out of the training loop."
        )
    return TraceVerdict(
        f"{name}-bound", describe_slow_steps(slow_steps, fraction), fraction, slow_steps.line, recommendation
    )


def compute_verdict(call_tree: CallTree, steps: StepBreakdown, context: Record) -> TraceVerdict:
    """Classify the steps, and qualify the verdict if other processes were using the GPU."""
    verdict = _classify_steps(call_tree, steps, context)
    other_utilization = call_tree.events.metadata.other_utilization or 0.0
    if verdict.name != "unknown" and other_utilization >= MIN_CONTENTION_PERCENT:
        reason = append_contention_warning(verdict.reason, other_utilization)
        recommendation = verdict.advice._replace(text=f"{CONTENTION_ADVICE} {verdict.advice.text}".strip())
        return verdict._replace(reason=reason, advice=recommendation)
    return verdict


def _classify_steps(call_tree: CallTree, steps: StepBreakdown, context: Record) -> TraceVerdict:
    """Select the bottleneck from the recorded steps and from any occasional slow steps after them."""
    events = call_tree.events
    on_gpu = len(call_tree.device_indices) > 0
    if not steps.total_ns or not (on_gpu or events.match_kinds(EventKind.OPERATOR, EventKind.LOADER).any()):
        return TraceVerdict("unknown", "no operator or kernel ran.")
    if has_missing_gpu_events(call_tree):
        source = "CUPTI" if events.metadata.accelerator in (None, "cuda") else events.metadata.accelerator
        reason = f"the code ran on a GPU, but the profiler recorded none of its kernels ({source})."
        return TraceVerdict("unknown", reason, advice=_MISSING_EVENTS_RECOMMENDATION)
    lost_time = measure_lost_time(call_tree, steps)
    overheads, sync_fraction = lost_time.overhead_fractions, lost_time.fractions["sync"]
    cause = classify_bottleneck(overheads, sync_fraction)
    slow_steps = events.metadata.slow_steps
    slow_fraction = get_slow_step_fraction(call_tree, steps)
    if slow_steps and slow_fraction:
        combined = {category: fraction * (1 - slow_fraction) for category, fraction in overheads.items()}
        recorded_fraction = combined.get(slow_steps.category, 0.0)
        combined[slow_steps.category] = recorded_fraction + slow_fraction
        combined_cause = classify_bottleneck(combined, sync_fraction * (1 - slow_fraction))
        if combined_cause == slow_steps.category and (
            cause != combined_cause or slow_fraction > recorded_fraction
        ):
            return _build_slow_step_verdict(slow_steps, slow_fraction, context)
        cause = combined_cause if cause == COMPUTE else cause
    if cause == COMPUTE:
        return _build_compute_verdict(call_tree, steps, 1 - sum(overheads.values()))
    return _build_wait_verdict(call_tree, steps, context, lost_time, cause)


def _describe_period(steps: StepBreakdown) -> str:
    return "of each step" if steps.has_steps else "of the time"


def _build_compute_verdict(call_tree: CallTree, steps: StepBreakdown, busy_fraction: float) -> TraceVerdict:
    """Build a compute-bound verdict that names the most expensive operator."""
    subject = "the GPU computes" if len(call_tree.device_indices) else "operators and their dispatch take"
    reason = f"{subject} {busy_fraction:.0%} {_describe_period(steps)}"
    if not (operators := tables.compute_operator_stats(call_tree)):
        return TraceVerdict("compute-bound", f"{reason}.", busy_fraction)
    top = operators[0]
    device_s = float(call_tree.duration_ns[call_tree.device_indices].sum()) / 1e9
    top_fraction = top.seconds / (device_s or sum(operator.seconds for operator in operators))
    reason += f", and {top.name} takes {top_fraction:.0%} of that."
    return TraceVerdict("compute-bound", reason, busy_fraction, top.line)


def _build_wait_verdict(
    call_tree: CallTree, steps: StepBreakdown, context: Record, lost_time: LostTime, cause: str
) -> TraceVerdict:
    """Build the verdict for `cause`, a key of `lost_time.fractions`."""
    subject = "the GPU" if len(call_tree.device_indices) else "the loop"
    waits, fraction = lost_time.intervals, lost_time.fractions[cause]
    line = call_tree.find_top_line_during(waits[cause]) if cause in waits else None
    if cause == "input":
        description = f"{subject} waits for data"
        recommendation = _recommend_for_input(call_tree, context, fraction)
    elif cause == "transfer":
        description = "copies between host and GPU take"
        recommendation = recommendations.recommend_for_transfer(context)
        transfers = tables.compute_transfer_stats(call_tree)
        line = next(copy.line for copy in transfers if is_host_device_copy(copy.name))
    elif cause == "communication":
        description = "collectives that do not overlap computation take"
        recommendation = recommendations.COMMUNICATION_RECOMMENDATION
    elif cause == "launch":
        description = "the GPU waits for Python to launch kernels"
        recommendation = recommendations.recommend_for_launch(context)
        line = _find_top_launch_line(call_tree)
    elif cause == "queue":
        description = "kernels that are already launched wait for the GPU"
        recommendation, line = _QUEUE_RECOMMENDATION, None
    elif cause == "other":
        activity = tables.describe_host_activity(call_tree, steps, waits[cause])
        host_work = "code outside torch" if activity == tables.PYTHON_ACTIVITY else f"{activity} on the host"
        description = f"{subject} waits for {host_work}"
        recommendation = _recommend_for_activity(activity, context)
    else:
        description = "synchronization leaves the GPU idle for"
        top_sync = tables.compute_sync_stats(call_tree, steps)[0]
        line = top_sync.line
        recommendation = _SYNC_RECOMMENDATIONS.get(top_sync.call, _READBACK_RECOMMENDATION)
    duration = format_precise_duration(lost_time.durations_ns[cause] / len(steps) / 1e9)
    reason = f"{description} {fraction:.0%} {_describe_period(steps)} ({duration})."
    reason += describe_secondary_overhead(lost_time.overhead_fractions, cause)
    name = "other-bound" if cause == "queue" else f"{cause}-bound"
    return TraceVerdict(name, reason, fraction, line, recommendation)
