"""Attributes the time in which the traced steps do not compute to its causes."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from wincore_nb.trace import tables
from wincore_nb.trace.call_tree import CallTree
from wincore_nb.trace.event_names import is_host_device_copy
from wincore_nb.trace.events import EventKind
from wincore_nb.trace.intervals import IntervalSet
from wincore_nb.trace.steps import StepBreakdown

_MAX_LAUNCH_NS = 1_000_000  # a longer pause is not kernel launch overhead
_MAX_WAKE_UP_NS = 200_000  # the latency with which a waiting host notices that the GPU has finished


class LostTime(NamedTuple):
    """The time that the steps lose, by cause. The "sync" cause overlaps "launch" and "other"."""

    intervals: dict[str, IntervalSet]
    durations_ns: dict[str, float]
    fractions: dict[str, float]  # of the step time without the profiler's overhead

    @property
    def overhead_fractions(self) -> dict[str, float]:
        """The fractions of the causes that do not overlap."""
        return {cause: fraction for cause, fraction in self.fractions.items() if cause != "sync"}


def measure_lost_time(call_tree: CallTree, steps: StepBreakdown) -> LostTime:
    """Attribute the time in which the GPU (or in a CPU trace, an operator) is not computing to causes."""
    exclusive = steps.exclusive_intervals
    on_gpu = len(call_tree.device_indices) > 0
    waits = {"input": exclusive["loader"], "communication": exclusive["communication"]}
    transfer_waits = waits["transfer"] = _find_transfer_waits(call_tree, steps)
    host_waits = exclusive["idle"]
    if on_gpu:
        host_waits = (host_waits | exclusive["CPU"] | exclusive["runtime"]).subtract(transfer_waits)
    blocked = call_tree.get_intervals(tables.match_blocking_calls(call_tree, steps)).subtract(transfer_waits)
    # If the host waits for a GPU that runs none of this process's work, another process is using it.
    not_launching = blocked | steps.host_intervals.find_gaps(0, int(steps.end_ns[-1]))
    waits["queue"] = (host_waits & not_launching).select_longer_than(_MAX_WAKE_UP_NS)
    host_waits = host_waits.subtract(waits["queue"])
    if on_gpu:
        waits["other"] = host_waits & _find_non_launch_intervals(call_tree, steps)
    else:
        waits["other"] = host_waits.select_longer_than(_MAX_LAUNCH_NS)
    waits["launch"] = host_waits.subtract(waits["other"])
    lost_ns = {cause: float(intervals.sum_lengths()) for cause, intervals in waits.items()}
    # The profiler's overhead appears as launch time, so subtract it from that.
    unprofiled_ns = (call_tree.events.metadata.plain_step_us or inf) * 1000 * len(steps)
    profiler_overhead_ns = min(max(steps.total_ns - unprofiled_ns, 0), lost_ns["launch"]) * on_gpu
    lost_ns["launch"] = (lost_ns["launch"] - profiler_overhead_ns) * on_gpu
    # Without syncs the host and the GPU would work concurrently, which saves the shorter of their two waits.
    blocked_ns = (blocked & steps.window).subtract(waits["queue"]).sum_lengths()
    lost_ns["sync"] = min(float(blocked_ns), lost_ns["launch"] + lost_ns["other"])
    total_ns = max(1.0, steps.total_ns - profiler_overhead_ns)
    return LostTime(waits, lost_ns, {cause: ns / total_ns for cause, ns in lost_ns.items()})


def _find_transfer_waits(call_tree: CallTree, steps: StepBreakdown) -> IntervalSet:
    """Return the time spent only on host-device copies, including the staging of pageable memory."""
    events = call_tree.events
    copies = events.match_kinds(EventKind.COPY) & events.match_names(is_host_device_copy)
    launches = call_tree.parent[copies & (events.moved_bytes > 2**16)]
    active = call_tree.get_intervals(copies) | call_tree.get_intervals(launches[launches >= 0])
    exclusive = steps.exclusive_intervals["copy"] | steps.exclusive_intervals["runtime"]
    return exclusive & active


def _find_non_launch_intervals(call_tree: CallTree, steps: StepBreakdown) -> IntervalSet:
    """Return the long intervals in which the host neither launches kernels nor prepares launches.

    Time in the optimizer, and in operators that launch kernels, counts as preparation.
    """
    events, launches = call_tree.events, call_tree.parent[call_tree.device_indices]
    long_pauses = steps.window.subtract(call_tree.get_intervals(launches[launches >= 0])).select_longer_than(
        _MAX_LAUNCH_NS
    )
    callers = call_tree.find_outermost(events.match_kinds(EventKind.OPERATOR))[
        events.match_kinds(EventKind.KERNEL)
    ]
    is_long = call_tree.duration_ns > _MAX_LAUNCH_NS
    optimizing = call_tree.get_intervals(events.match_optimizer_calls()).subtract(
        call_tree.get_intervals(is_long & events.match_kinds(EventKind.OPERATOR))
    )
    preparing = optimizing | call_tree.get_intervals(callers[callers >= 0])
    return long_pauses.subtract(
        preparing.subtract(call_tree.get_intervals(is_long & events.match_kinds(EventKind.RUNTIME)))
    )
