"""Derives the parent, the enclosing operator and the source line of each event in a trace."""

from __future__ import annotations

from array import array
from functools import cached_property
from typing import Any

import numpy as np

from wincore_nb.trace.events import BoolArray, EventKind, EventTable, IntArray
from wincore_nb.trace.intervals import IntervalSet

_BACKWARD_PREFIX = "autograd::engine::evaluate_function"
CALL_KINDS = (EventKind.RUNTIME, EventKind.OPERATOR, EventKind.ANNOTATION, EventKind.LOADER, EventKind.GLOO)


def take_or_default(values: Any, index: Any, default: Any = -1) -> Any:
    """Return `values[index]`, with `default` where `index` is -1."""
    return np.where(index >= 0, values[index], default)


def _find_by_link_id(keys: IntArray, candidates: IntArray, link_ids: IntArray) -> IntArray:
    """For each link id in `keys`, return the last event in `candidates` that has it, or -1."""
    candidates = candidates[link_ids[candidates] >= 0]
    if not len(candidates):
        return np.full(len(keys), -1)
    candidates = candidates[np.argsort(link_ids[candidates], kind="stable")]
    matches = candidates[np.searchsorted(link_ids[candidates], keys, "right") - 1]
    return np.where(link_ids[matches] == keys, matches, -1)


class CallTree:
    """The nesting of a trace's events.

    On each thread, calls form one tree and source lines form another. The parent of a device event is
    the runtime call that launched it. Arrays have one element per event, and -1 means no such event.

    Attributes:
        parent: The index of each event's parent.
        depth: The number of ancestors of each host event.
        device_indices: The indices of the events that ran on a device.
    """

    def __init__(self, events: EventTable) -> None:
        self.events, self.duration_ns = events, events.end_ns - events.start_ns
        self.parent = np.full(len(events), -1)
        self.depth = np.zeros(len(events), np.int32)
        self._assign_parents(events.match_kinds(*CALL_KINDS))
        self._assign_parents(events.match_kinds(EventKind.LINE))
        self.device_indices = np.flatnonzero(events.match_device_events())
        launches = np.flatnonzero(events.match_kinds(EventKind.RUNTIME))
        self.parent[self.device_indices] = _find_by_link_id(
            events.link_id[self.device_indices], launches, events.link_id
        )

    def _assign_parents(self, mask: BoolArray) -> None:
        """Set `parent` and `depth` of the events in `mask` from how their time ranges nest."""
        index = np.flatnonzero(mask)
        index = index[np.argsort(self.events.lane[index], kind="stable")]
        columns = (index, self.events.lane[index], self.events.start_ns[index], self.events.end_ns[index])
        parents, depths = array("q"), array("q")
        open_events: list[int] = []
        open_ends_ns: list[int] = []
        current_lane = -1
        for event, lane, start, end in zip(*(column.data for column in columns), strict=True):
            if lane != current_lane:
                current_lane, open_events, open_ends_ns = lane, [-1], [2**63]
            while open_ends_ns[-1] <= start:
                open_ends_ns.pop()
                open_events.pop()
            parents.append(open_events[-1])
            depths.append(len(open_ends_ns) - 1)
            open_events.append(event)
            open_ends_ns.append(min(end, open_ends_ns[-1]))
        self.parent[index], self.depth[index] = parents, depths

    def find_nearest(self, mask: BoolArray) -> IntArray:
        """For each event, return itself if it is in `mask`, and otherwise its closest ancestor in `mask`."""
        ancestors = np.where(mask, np.arange(len(mask)), self.parent)
        while len(unresolved := np.flatnonzero((ancestors >= 0) & ~mask[ancestors])):
            ancestors[unresolved] = ancestors[ancestors[unresolved]]
        return ancestors

    def find_outermost(self, mask: BoolArray) -> IntArray:
        """For each event, return the outermost event in `mask` among itself and its ancestors."""
        return self.find_nearest(mask & (take_or_default(self.find_nearest(mask), self.parent) < 0))

    def subtract_children(self, amounts: IntArray, mask: BoolArray) -> IntArray:
        """For each event in `mask`, return its amount minus those of its closest descendants in `mask`."""
        ancestors = take_or_default(self.find_nearest(mask), self.parent)
        is_nested = mask & (ancestors >= 0)
        child_amounts = np.bincount(ancestors[is_nested], amounts[is_nested], len(amounts)).astype(np.int64)
        return np.where(mask, np.maximum(amounts - child_amounts, 0), 0)

    def get_intervals(self, selection: Any) -> IntervalSet:
        """Return the time covered by the events in `selection`, a mask or an array of indices."""
        return IntervalSet.from_bounds(self.events.start_ns[selection], self.events.end_ns[selection])

    @cached_property
    def nearest_operator(self) -> IntArray:
        """The innermost operator that contains each event."""
        return self.find_nearest(self.events.match_kinds(EventKind.OPERATOR))

    @cached_property
    def main_lane(self) -> int:
        """The lane of the thread that runs the training loop."""
        for kinds in ((EventKind.STEP,), (EventKind.LOADER,), CALL_KINDS, (EventKind.LINE,)):
            if len(lanes := self.events.lane[self.events.match_kinds(*kinds)]):
                return int(np.bincount(lanes).argmax())
        return -1

    def _find_lines_at(self, lane: int, times_ns: IntArray) -> IntArray:
        """Return the name index of the innermost line that was running in `lane` at each time."""
        events = self.events
        lines = np.flatnonzero(events.match_kinds(EventKind.LINE) & (events.lane == lane))
        if not len(lines):
            return np.full(len(times_ns), -1)
        matches = take_or_default(lines, np.searchsorted(events.start_ns[lines], times_ns, "right") - 1)
        while len(ended := np.flatnonzero((matches >= 0) & (events.end_ns[matches] < times_ns))):
            matches[ended] = self.parent[matches[ended]]
        return np.asarray(take_or_default(events.name, matches))

    @cached_property
    def line_id(self) -> IntArray:
        """The source line of each event, as an id that `format_line` accepts.

        An id is an index into `events.names`. A backward operator has the id of its forward operator
        plus `len(events.names)`.
        """
        events = self.events
        is_line = self.events.match_kinds(EventKind.LINE)
        line_id = np.where(
            is_line, events.name, take_or_default(events.stack, self.find_nearest(events.stack >= 0))
        )
        if is_line.any():
            midpoint_ns = (events.start_ns + events.end_ns) // 2
            is_call = events.match_kinds(*CALL_KINDS)
            for lane in np.unique(events.lane[is_line]).tolist():
                is_in_lane = is_call & (events.lane == lane)
                line_id[is_in_lane] = self._find_lines_at(lane, midpoint_ns[is_in_lane])
            is_unassigned = is_call & (line_id < 0)  # autograd's threads get the line that called backward
            line_id[is_unassigned] = self._find_lines_at(self.main_lane, midpoint_ns[is_unassigned])
        elif not (line_id >= 0).any():
            return line_id
        is_operator = events.match_kinds(EventKind.OPERATOR)
        is_node = events.match_names(lambda name: name.startswith(_BACKWARD_PREFIX) or "Backward" in name)
        node = self.find_outermost(is_operator & is_node & (events.link_id >= 0))
        forward = _find_by_link_id(
            take_or_default(events.link_id, node), np.flatnonzero(is_operator & (node < 0)), events.link_id
        )
        forward_line_id = take_or_default(line_id, forward)
        line_id = np.where(forward_line_id >= 0, forward_line_id + len(events.names), line_id)
        line_id[self.device_indices] = take_or_default(line_id, self.parent[self.device_indices])
        return line_id

    def format_line(self, line_id: Any) -> str | None:
        """Return the label of `line_id`, or None if it is -1."""
        is_backward, name = divmod(int(line_id), len(self.events.names))
        return None if line_id < 0 else "backward of " * is_backward + self.events.names[name]

    def find_top_line(self, index: IntArray, amounts: IntArray) -> str | None:
        """Return the source line with the largest sum of `amounts` among the events at `index`."""
        line_ids = self.line_id[index]
        is_known = (line_ids >= 0) & (amounts > 0)
        return (
            self.format_line(np.bincount(line_ids[is_known], amounts[is_known]).argmax())
            if is_known.any()
            else None
        )

    @cached_property
    def main_line_mask(self) -> BoolArray:
        """The main thread's line events, or its calls if the trace has no line events."""
        events = self.events
        is_line = events.match_kinds(EventKind.LINE)
        return np.asarray(
            (is_line if is_line.any() else events.match_kinds(*CALL_KINDS)) & (events.lane == self.main_lane)
        )

    def compute_self_times_ns(self, intervals: IntervalSet, mask: BoolArray) -> tuple[IntArray, IntArray]:
        """Return the indices in `mask`, and the time within `intervals` for which each was innermost."""
        index = np.flatnonzero(mask)
        overlap_ns = np.zeros(len(mask), np.int64)
        overlap_ns[index] = intervals.measure_overlap(self.events.start_ns[index], self.events.end_ns[index])
        return index, self.subtract_children(overlap_ns, mask)[index]

    def find_top_line_during(self, intervals: IntervalSet) -> str | None:
        """Return the source line on which the main thread spent most of `intervals`."""
        return self.find_top_line(*self.compute_self_times_ns(intervals, self.main_line_mask))
