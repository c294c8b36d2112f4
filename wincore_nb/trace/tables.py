"""Aggregates a trace by kernel, operator, source line, GPU gap, sync, copy and attention backend.

Each table is sorted by descending time. The `Trace` methods that return them document their parameters.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from wincore_nb.trace import flop_counts
from wincore_nb.trace.call_tree import CallTree, take_or_default
from wincore_nb.trace.event_names import (
    get_attention_backend,
    is_host_device_copy,
    strip_profiler_wrapping,
    uses_tensor_cores,
)
from wincore_nb.trace.events import BoolArray, EventKind, IntArray, sum_by_key
from wincore_nb.trace.intervals import IntervalSet
from wincore_nb.trace.steps import StepBreakdown

PYTHON_ACTIVITY = "Python, outside torch"
_BLOCKING_CALL_PATTERN = re.compile(
    r"(cuda|cu|hip)((Stream|Device|Event|Ctx)Synchronize|Memcpy(2D|3D|WithStream|[DH]to[DH])?)(_|$)"
)


@dataclass(frozen=True)
class KernelStats:
    """Totals of all launches of one kernel, with the operator and line that account for most of its time."""

    name: str
    calls: int
    seconds: float
    tensor_cores: bool
    operator: str | None
    line: str | None


@dataclass(frozen=True)
class OperatorStats:
    """Totals of one operator and dtype.

    `seconds` is device time, or self CPU time in a CPU trace. `flops` and `moved_bytes` are estimated
    from the input shapes, and are None if unknown.
    """

    name: str
    calls: int
    seconds: float
    flops: float | None
    moved_bytes: float | None
    dtype: str | None
    line: str | None = None
    tensor_cores: bool = False


@dataclass(frozen=True)
class LineStats:
    """Totals of one source line. `device_s` is the device work that it launched, forward and backward."""

    line: str
    host_s: float
    device_s: float | None


@dataclass(frozen=True)
class GpuGap:
    """An interval in which the GPU was idle. `host` is the host's main activity during it."""

    start_s: float
    seconds: float
    host: str
    line: str | None


@dataclass(frozen=True)
class SyncStats:
    """Totals of one synchronizing call on one line.

    From `find_syncs`, `call` is the likely cause and `seconds` is None.
    """

    call: str
    calls: int
    seconds: float | None
    line: str | None


@dataclass(frozen=True)
class TransferStats:
    """Totals of one kind of memory copy, such as "HtoD (Pageable -> Device)"."""

    name: str
    calls: int
    seconds: float
    moved_bytes: int | None
    bytes_per_s: float | None
    line: str | None


def _group_by_key(
    keys: IntArray, index: IntArray, amounts: IntArray, max_count: int | None
) -> list[tuple[int, IntArray]]:
    """Group the events at `index` by `keys`, and return the `max_count` groups with the largest `amounts`."""
    order = np.argsort(keys, kind="stable")
    keys, index = keys[order], index[order]
    ranked_keys = [key for key, *_ in sum_by_key(keys, amounts[index])[:max_count]]
    ends = zip(np.searchsorted(keys, ranked_keys), np.searchsorted(keys, ranked_keys, "right"), strict=True)
    return [(key, index[low:high]) for key, (low, high) in zip(ranked_keys, ends, strict=True)]


def _find_top_name(call_tree: CallTree, index: IntArray, amounts: IntArray) -> str | None:
    """Return the name with the largest sum of `amounts` among the events at `index`, ignoring -1."""
    is_known = index >= 0
    totals_by_name = sum_by_key(call_tree.events.name[index[is_known]], amounts[is_known])
    return call_tree.events.names[totals_by_name[0][0]] if totals_by_name else None


def _find_owning_operators(call_tree: CallTree) -> IntArray:
    """Return the operator to which each event's time is attributed."""
    events = call_tree.events
    inclusive_operator = call_tree.find_outermost(
        events.match_kinds(EventKind.OPERATOR) & events.match_names(flop_counts.is_inclusive_operator)
    )
    is_new = take_or_default(events.name, call_tree.parent) != events.name  # one overload may call another
    return np.where(
        inclusive_operator >= 0,
        inclusive_operator,
        call_tree.find_nearest(events.match_kinds(EventKind.OPERATOR) & is_new),
    )


def compute_kernel_stats(call_tree: CallTree, max_count: int | None = None) -> list[KernelStats]:
    """Aggregate kernels and collectives by name."""
    events = call_tree.events
    duration_ns = call_tree.duration_ns
    owner = _find_owning_operators(call_tree)
    index = np.flatnonzero(events.match_kinds(EventKind.KERNEL, EventKind.COLLECTIVE))
    return [
        KernelStats(
            events.names[name],
            len(calls),
            int(duration_ns[calls].sum()) / 1e9,
            uses_tensor_cores(events.names[name]),
            _find_top_name(call_tree, owner[calls], duration_ns[calls]),
            call_tree.find_top_line(calls, duration_ns[calls] + 1),
        )
        for name, calls in _group_by_key(events.name[index], index, duration_ns, max_count)
    ]


def _compute_self_times_ns(call_tree: CallTree) -> IntArray:
    """Return the duration of each device event, or in a CPU trace, the self time of each operator."""
    if len(call_tree.device_indices):
        return np.where(call_tree.events.match_device_events(), call_tree.duration_ns, 0)
    return call_tree.subtract_children(
        call_tree.duration_ns,
        call_tree.events.match_kinds(EventKind.OPERATOR, EventKind.LOADER, EventKind.ANNOTATION),
    )


def compute_operator_stats(call_tree: CallTree, max_count: int | None = None) -> list[OperatorStats]:
    """Aggregate operators by name and dtype, with their estimated FLOPs and memory traffic."""
    events = call_tree.events
    owner = _find_owning_operators(call_tree)
    self_ns = _compute_self_times_ns(call_tree)
    is_counted = (owner >= 0) & (events.match_device_events() | events.match_kinds(EventKind.OPERATOR))
    operator_ns = np.bincount(owner[is_counted], self_ns[is_counted], len(events)).astype(np.int64)
    index = np.flatnonzero(operator_ns)
    input_list_count = len(events.input_lists)
    # Estimate the cost once per distinct pair of name and inputs, which is packed into one integer key.
    unique_keys, key_indices = np.unique(
        events.name[index].astype(np.int64) * input_list_count + events.inputs[index], return_inverse=True
    )
    costs = [
        flop_counts.estimate_operator_cost(
            events.names[key // input_list_count], events.input_lists[key % input_list_count]
        )
        for key in unique_keys.tolist()
    ]
    rows: dict[tuple[int, str | None], int] = {}
    row_indices = [
        rows.setdefault((key // input_list_count, cost.dtype), len(rows))
        for key, cost in zip(unique_keys.tolist(), costs, strict=True)
    ]
    amounts = np.array([cost[:2] for cost in costs], float).reshape(-1, 2)[key_indices]  # None becomes NaN
    # Bytes read plus bytes written would overstate the traffic of a copy to or from the host.
    is_host_copy = events.match_kinds(EventKind.COPY) & events.match_names(is_host_device_copy)
    amounts[np.isin(index, owner[is_host_copy])] = np.nan
    has_tensor_core_kernel = np.isin(
        index, owner[events.match_kinds(EventKind.KERNEL) & events.match_names(uses_tensor_cores)]
    )
    row_keys, stats = list(rows), []
    for key, calls in _group_by_key(np.array(row_indices, int)[key_indices], index, operator_ns, max_count):
        positions = np.searchsorted(index, calls)
        (name, dtype) = row_keys[key]
        flops, moved_bytes = (
            None if np.isnan(value) else float(value) for value in amounts[positions].sum(axis=0)
        )
        seconds = int(operator_ns[calls].sum()) / 1e9
        line = call_tree.find_top_line(calls, operator_ns[calls])
        tensor_cores = bool(has_tensor_core_kernel[positions].any())
        stats.append(
            OperatorStats(
                events.names[name], len(calls), seconds, flops, moved_bytes, dtype, line, tensor_cores
            )
        )
    return stats


def compute_line_stats(call_tree: CallTree, steps: StepBreakdown) -> list[LineStats]:
    """Aggregate host time and launched device time by source line."""
    index, self_ns = call_tree.compute_self_times_ns(steps.host_intervals, call_tree.main_line_mask)
    device = call_tree.device_indices
    name_count = len(call_tree.events.names)
    line_ids = call_tree.line_id[np.append(index, device)]
    host_times_ns = np.append(self_ns, 0 * device)
    device_times_ns = np.append(0 * index, call_tree.duration_ns[device])
    is_known = line_ids >= 0
    # The modulo merges a backward line with its forward line; see `CallTree.line_id`.
    rows = sum_by_key(line_ids[is_known] % name_count, host_times_ns[is_known], device_times_ns[is_known])
    return [
        LineStats(call_tree.events.names[name], host_ns / 1e9, device_ns / 1e9 if len(device) else None)
        for name, _, host_ns, device_ns in sorted(rows, key=lambda row: -max(row[2:]))
    ]


def describe_host_activity(call_tree: CallTree, steps: StepBreakdown, intervals: IntervalSet) -> str:
    """Return the name of what the host did for most of `intervals`."""
    events, total_ns = call_tree.events, intervals.sum_lengths()
    if 2 * steps.active_intervals["loader"].measure_overlap(*intervals).sum() > total_ns:
        return "DataLoader"
    is_call = events.match_kinds(EventKind.OPERATOR, EventKind.RUNTIME) | events.match_optimizer_calls()
    calls = np.flatnonzero(
        is_call & (events.start_ns < intervals.end[-1]) & (events.end_ns > intervals.start[0])
    )
    runtime = calls[events.kind[calls] == EventKind.RUNTIME]
    for name, _, top_ns in sum_by_key(
        events.name[runtime], intervals.measure_overlap(events.start_ns[runtime], events.end_ns[runtime])
    )[:1]:
        if 2 * top_ns > total_ns:
            return events.names[name]
    outer = calls[take_or_default(call_tree.find_nearest(is_call), call_tree.parent[calls]) < 0]
    amounts = intervals.measure_overlap(events.start_ns[outer], events.end_ns[outer])
    if 2 * amounts.sum() < total_ns:
        return PYTHON_ACTIVITY
    (name, _, top_ns), *others = sum_by_key(events.name[outer], amounts)
    title = strip_profiler_wrapping(events.names[name])
    return title if 2 * top_ns > total_ns else f"{title} and {len(others)} more"


def find_gpu_gaps(call_tree: CallTree, steps: StepBreakdown, max_count: int) -> list[GpuGap]:
    """Return the `max_count` longest intervals within the steps in which no device event ran."""
    if not len(call_tree.device_indices):
        return []
    idle = steps.window.subtract(call_tree.get_intervals(call_tree.device_indices))
    gaps = []
    for index in np.argsort(idle.start - idle.end, kind="stable")[:max_count]:
        gap = IntervalSet(idle.start[index : index + 1], idle.end[index : index + 1])
        host = describe_host_activity(call_tree, steps, gap)
        line = call_tree.find_top_line_during(gap)
        gaps.append(GpuGap(int(gap.start[0]) / 1e9, gap.sum_lengths() / 1e9, host, line))
    return gaps


def match_blocking_calls(call_tree: CallTree, steps: StepBreakdown) -> BoolArray:
    """Return a mask of the runtime calls that wait for the device, including copies to pageable memory."""
    events = call_tree.events
    is_blocking = events.match_kinds(EventKind.RUNTIME) & events.match_names(_BLOCKING_CALL_PATTERN.match)
    launches = call_tree.parent[
        events.match_kinds(EventKind.COPY) & events.match_names(lambda name: "-> Pageable" in name)
    ]
    is_blocking[launches[launches >= 0]] = True
    # Exclude the profiler's own synchronization, which follows the last step.
    return np.asarray(is_blocking & (events.start_ns < steps.host_intervals.end[-1]))


def compute_sync_stats(call_tree: CallTree, steps: StepBreakdown) -> list[SyncStats]:
    """Aggregate the blocking runtime calls by source line and outermost ATen operator."""
    events = call_tree.events
    index = np.flatnonzero(match_blocking_calls(call_tree, steps))
    is_aten = events.match_kinds(EventKind.OPERATOR) & events.match_names(
        lambda name: name.startswith("aten::")
    )
    outer = call_tree.find_outermost(is_aten)
    caller = np.where(outer >= 0, outer, np.arange(len(events)))
    # One operator may block more than once, and still counts as one call.
    call_ids = np.where(call_tree.nearest_operator >= 0, call_tree.nearest_operator, np.arange(len(events)))
    # Group by source line and caller name, packed into one integer key.
    keys = (call_tree.line_id[index].astype(np.int64) + 1) * len(events.names) + events.name[caller[index]]
    return [
        SyncStats(
            events.get_name(caller[calls[0]]),
            len(np.unique(call_ids[calls])),
            int(call_tree.duration_ns[calls].sum()) / 1e9,
            call_tree.format_line(call_tree.line_id[calls[0]]),
        )
        for _, calls in _group_by_key(keys, index, call_tree.duration_ns, None)
    ]


def compute_transfer_stats(call_tree: CallTree) -> list[TransferStats]:
    """Aggregate memory copies by name, which gives their direction and memory type."""
    events, duration_ns, stats = call_tree.events, call_tree.duration_ns, []
    index = np.flatnonzero(events.match_kinds(EventKind.COPY))
    for name, calls in _group_by_key(events.name[index], index, duration_ns, None):
        moved_bytes = int(events.moved_bytes[calls].sum()) if (events.moved_bytes[calls] >= 0).all() else None
        seconds = int(duration_ns[calls].sum()) / 1e9
        line = call_tree.find_top_line(calls, duration_ns[calls] + 1)
        rate = moved_bytes / seconds if moved_bytes is not None and seconds else None
        stats.append(
            TransferStats(
                events.names[name].removeprefix("Memcpy "), len(calls), seconds, moved_bytes, rate, line
            )
        )
    return stats


def compute_attention_stats(call_tree: CallTree) -> dict[str, tuple[float, str | None]]:
    """Return the seconds and the source line of each attention backend.

    The backward pass of the math backend consists of generic operators, and is not included.
    """
    events = call_tree.events
    backends = [get_attention_backend(name) for name in events.names]
    if not any(backends):
        return {}
    is_attention = np.array([bool(backend) for backend in backends])[events.name]
    top = call_tree.find_outermost(is_attention & events.match_kinds(EventKind.OPERATOR, EventKind.KERNEL))
    self_ns, stats = _compute_self_times_ns(call_tree), {}
    for backend in dict.fromkeys(filter(None, backends)):
        index = np.flatnonzero(
            take_or_default(np.array([each == backend for each in backends])[events.name], top, False)
        )
        if len(index):
            forward = index[call_tree.line_id[index] < len(events.names)]
            stats[backend] = (
                int(self_ns[index].sum()) / 1e9,
                call_tree.find_top_line(forward, self_ns[forward] + 1),
            )
    return dict(sorted(stats.items(), key=lambda item: -item[1][0]))
