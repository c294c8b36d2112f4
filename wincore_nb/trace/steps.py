"""Finds the steps in a trace and divides their time among `STEP_PARTS`."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from wincore_nb.trace.call_tree import CallTree, take_or_default
from wincore_nb.trace.events import EventKind, IntArray
from wincore_nb.trace.intervals import IntervalSet

STEP_PARTS = ("kernel", "communication", "copy", "runtime", "loader", "CPU", "idle")


def _find_host_step_bounds(call_tree: CallTree) -> tuple[IntArray, IntArray] | None:
    """Return the start and end of each step on the host, or None if the trace has no steps.

    The profiler's step markers take precedence, then optimizer steps, then DataLoader fetches.
    """
    events = call_tree.events
    is_main_lane = events.lane == call_tree.main_lane
    if len(markers := np.flatnonzero(events.match_kinds(EventKind.STEP) & is_main_lane)):
        # A loop that ends with `profiler.step()` leaves an empty last step.
        is_in_last_step = events.start_ns >= events.start_ns[markers[-1]]
        if len(markers) > 1 and not (events.match_kinds(EventKind.OPERATOR) & is_in_last_step).any():
            markers = markers[:-1]
        return events.start_ns[markers], events.end_ns[markers]
    updates = np.flatnonzero(
        events.match_names(lambda name: name.startswith("Optimizer.step#")) & is_main_lane
    )
    updates = updates[events.name[updates] == events.name[updates[:1]]]
    if len(updates) > 2:
        return events.end_ns[updates[:-1]], events.end_ns[updates[1:]]
    fetches = np.flatnonzero(events.match_kinds(EventKind.LOADER) & is_main_lane)
    if len(fetches) > 2 and 2 * np.ptp(events.start_ns[fetches]) > events.end_ns.max():
        return events.start_ns[fetches[:-1]], events.start_ns[fetches[1:]]
    return None


class StepBreakdown:
    """The time of each step, by part.

    A step ends when the device finishes the work that it launched, and starts no earlier than the
    previous step ends. Each instant is attributed to the first part that is active in it.

    Attributes:
        has_steps: Whether steps were found. Otherwise the whole trace counts as one step.
        window: The time that the steps cover.
        host_intervals: The same on the host, without waiting for the device.
        busy_until_ns: When the device finished the work of steps that precede the trace.
    """

    def __init__(self, call_tree: CallTree) -> None:
        self._call_tree, events = call_tree, call_tree.events
        bounds = _find_host_step_bounds(call_tree)
        self.has_steps = bounds is not None
        start, end = bounds or (events.start_ns[:1], events.end_ns.max(keepdims=True))
        device = call_tree.device_indices
        launch_ns = take_or_default(events.start_ns, call_tree.parent[device], events.start_ns[device])
        busy_until_us = events.metadata.busy_until_us
        backlog_end_ns = 0 if busy_until_us is None else (busy_until_us - events.origin_us) * 1000
        self.busy_until_ns = int(np.clip(backlog_end_ns, 0, events.end_ns.max()))
        ends = np.insert(end, 0, max(self.busy_until_ns, start[0]))
        is_in_steps = launch_ns <= end[-1]
        np.maximum.at(
            ends, np.searchsorted(start, launch_ns[is_in_steps], "right"), events.end_ns[device[is_in_steps]]
        )
        ends = np.maximum.accumulate(ends)
        self.end_ns = ends[1:]
        self.host_intervals = IntervalSet.from_bounds(start, end)
        # Consecutive steps share a boundary. Steps from separate profiling cycles do not.
        follows_previous = np.append(True, start[1:] - end[:-1] < (end - start)[1:])
        self.start_ns = np.where(follows_previous, ends[:-1], np.maximum(start, ends[:-1]))
        self.window = IntervalSet.from_bounds(self.start_ns, self.end_ns)
        self.total_ns = self.window.sum_lengths()

    def __len__(self) -> int:
        return len(self.start_ns)

    @cached_property
    def active_intervals(self) -> dict[str, IntervalSet]:
        """When each part is active, in order of precedence. Parts may overlap."""
        call_tree, events = self._call_tree, self._call_tree.events
        masks = {
            "kernel": events.match_kinds(EventKind.KERNEL),
            "communication": events.match_kinds(EventKind.COLLECTIVE),
            "copy": events.match_kinds(EventKind.COPY, EventKind.MEMSET),
            "runtime": events.match_kinds(EventKind.RUNTIME),
            "loader": events.match_kinds(EventKind.LOADER),
            "CPU": events.match_kinds(EventKind.OPERATOR) | events.match_optimizer_calls(),
        }
        if not masks["communication"].any():  # gloo runs on other threads, so it has the lowest precedence
            del masks["communication"]
            masks["communication"] = events.match_kinds(EventKind.GLOO)
        return {part: call_tree.get_intervals(mask) for part, mask in masks.items()}

    @cached_property
    def exclusive_intervals(self) -> dict[str, IntervalSet]:
        """The time attributed to each part. Together they partition `window`."""
        unassigned, exclusive = self.window, {}
        for part, intervals in self.active_intervals.items():
            remainder = unassigned.subtract(intervals)
            unassigned, exclusive[part] = remainder, unassigned.subtract(remainder)
        return {part: exclusive.get(part, unassigned) for part in STEP_PARTS}

    def compute_part_times_ns(self) -> dict[str, IntArray]:
        """Return, for each part, its time in each step."""
        return {
            part: intervals.measure_overlap(self.start_ns, self.end_ns)
            for part, intervals in self.exclusive_intervals.items()
        }
