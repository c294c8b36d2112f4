"""Arranges the events of a trace in timeline rows, by GPU stream and host thread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from wincore_nb.results.formatting import format_count
from wincore_nb.results.result import Result
from wincore_nb.trace.call_tree import CALL_KINDS, CallTree, take_or_default
from wincore_nb.trace.events import EventKind, IntArray, compute_start_offsets_ns
from wincore_nb.trace.intervals import IntervalSet

_MAX_CALL_DEPTH = 3
_MAX_ROWS = 48
_SHADES = " .:=#"


class TimelineRow(NamedTuple):
    """One row of blocks, as parallel arrays. A block is one event, or several merged ones.

    Attributes:
        label: The row's title. An empty label continues the row above.
        start: The start of each block in nanoseconds, like `end`.
        name: An index into `Timeline.names`. A merged block has the name of its longest event.
        line: The source line, as an index into `Timeline.names`, or -1.
        event_count: The number of events in each block.
        busy_ns: Their total duration.
    """

    label: str
    on_device: bool
    start: IntArray
    end: IntArray
    kind: IntArray
    name: IntArray
    line: IntArray
    event_count: IntArray
    busy_ns: IntArray

    def select_blocks(self, selection: Any) -> TimelineRow:
        return TimelineRow(self.label, self.on_device, *(column[selection] for column in self[2:]))

    def merge_short_events(self, bucket_ns: int) -> TimelineRow:
        """Merge consecutive events that are no longer than `bucket_ns` and start in the same bucket."""
        if not len(self.start):
            return self
        is_long = self.end - self.start > bucket_ns
        starts_block = np.append(True, (np.diff(self.start // bucket_ns) > 0) | is_long[1:] | is_long[:-1])
        first = np.flatnonzero(starts_block)
        block = np.cumsum(starts_block) - 1
        is_longest = self.busy_ns == np.maximum.reduceat(self.busy_ns, first)[block]
        longest = np.maximum.reduceat(np.where(is_longest, np.arange(len(block)), 0), first)
        return self.select_blocks(longest)._replace(
            start=self.start[first],
            end=np.maximum.reduceat(self.end, first),
            event_count=np.add.reduceat(self.event_count, first),
            busy_ns=np.add.reduceat(self.busy_ns, first),
        )


@dataclass(frozen=True, eq=False)
class Timeline(Result):
    """The events of a trace by stream and thread. `to_frame()` has one row per event.

    `start` and `end` are nanoseconds since the first event of the trace.
    """

    rows: list[TimelineRow]
    names: list[str]
    start: int
    end: int
    omitted_row_count: int = 0

    def __len__(self) -> int:
        return sum(len(row.start) for row in self.rows)

    def select_interval(self, start_s: float, end_s: float) -> Timeline:
        """Select a time range.

        Args:
            start_s: The start of the range, relative to the first event.
            end_s: The end of the range.

        Returns:
            A timeline of the events that overlap the range.

        Raises:
            ValueError: If the range is outside this timeline.
        """
        low = max(self.start, start_s * 1e9)
        high = min(self.end, end_s * 1e9)
        if not low <= high:
            raise ValueError(
                f"start_s={start_s} and end_s={end_s} select no time: the trace spans "
                f"{self.start / 1e9:g} s to {self.end / 1e9:g} s."
            )
        rows = [row.select_blocks((row.end >= low) & (row.start <= high)) for row in self.rows]
        return replace(self, rows=rows, start=round(low), end=round(high))

    def downsample(self, max_blocks: int) -> Timeline:
        """Merge short events to limit the number of blocks. Host rows are merged before device rows.

        Args:
            max_blocks: The maximum number of blocks.

        Returns:
            A timeline with the same total event count and busy time.
        """
        device_block_count = sum(len(row.start) for row in self.rows if row.on_device)
        timeline = self
        bucket_ns = max(1, (self.end - self.start) // max_blocks)
        while len(timeline) > max_blocks and bucket_ns <= 2 * (self.end - self.start):
            rows = [
                row
                if row.on_device and 3 * device_block_count < 2 * max_blocks
                else row.merge_short_events(bucket_ns)
                for row in timeline.rows
            ]
            timeline, bucket_ns = replace(self, rows=rows), 2 * bucket_ns
        return timeline

    def format_strips(self, columns: int = 72) -> list[tuple[str, str]]:
        """Draw each labelled row as text, with denser characters where it is busier.

        Args:
            columns: The number of characters per row.

        Returns:
            Pairs of label and text.
        """
        edges = np.linspace(self.start, self.end, columns + 1)
        strips = []
        for row in self.rows:
            if row.label and len(row.start) and row.kind[-1] not in (EventKind.STEP, EventKind.LINE):
                busy = IntervalSet.from_bounds(row.start, row.end).measure_overlap(edges[:-1], edges[1:])
                shades = np.ceil(busy / np.maximum(np.diff(edges), 1) * (len(_SHADES) - 1) - 1e-6).astype(int)
                strips.append((row.label, "".join(_SHADES[shade] for shade in shades)))
        return strips

    def list_notes(self) -> list[str]:
        """Return a note about the omitted rows, if there are any."""
        if not self.omitted_row_count:
            return []
        return [f"The timeline omits the {format_count(self.omitted_row_count, 'least active row')}."]

    def _get_frame_rows(self) -> Sequence[Any]:
        label, records = "", []
        for row in self.rows:
            label = row.label or label
            records += [
                {
                    "lane": label,
                    "kind": EventKind(kind).name.lower(),
                    "name": self.names[name],
                    "start_s": start / 1e9,
                    "seconds": (end - start) / 1e9,
                    "line": self.names[line] if line >= 0 else None,
                }
                for start, end, kind, name, line in zip(
                    *(column.tolist() for column in row[2:7]), strict=True
                )
            ]
        return records


def _list_row_events(call_tree: CallTree, is_compact: bool) -> list[tuple[str, IntArray]]:
    """Return the label and the event indices of each row: steps, then streams, then threads.

    With `is_compact`, return only the streams, or for a CPU trace each thread's outermost and runtime
    calls.
    """
    events, rows = call_tree.events, []

    def group_by_lane(*kinds: EventKind) -> list[tuple[int, IntArray]]:
        index = np.flatnonzero(events.match_kinds(*kinds))
        index = index[np.argsort(events.lane[index], kind="stable")]
        groups = np.split(index, np.flatnonzero(np.diff(events.lane[index])) + 1) if len(index) else []
        return [(int(events.lane[group[0]]), group) for group in groups]

    rows += [
        ("Steps", index)
        for lane, index in group_by_lane(EventKind.STEP)
        if lane == call_tree.main_lane and not is_compact
    ]
    streams = [
        (*events.lanes[lane], index)
        for lane, index in group_by_lane(
            EventKind.KERNEL, EventKind.COLLECTIVE, EventKind.COPY, EventKind.MEMSET
        )
    ]
    for gpu, stream, index in sorted(streams, key=lambda each: (str(each[0]), -len(each[2]))):
        rows.append((f"GPU {gpu} stream {str(stream).removeprefix('stream ')}", index))
    if is_compact and streams:
        return rows
    depth = call_tree.depth
    rows += [
        ("" if level else "Your code", index[depth[index] == level])
        for lane, index in group_by_lane(EventKind.LINE)
        for level in range(_MAX_CALL_DEPTH)
        if lane == call_tree.main_lane and not is_compact
    ]
    backward = events.match_names(lambda name: "Backward" in name)
    for lane, index in sorted(group_by_lane(*CALL_KINDS), key=lambda each: each[0] != call_tree.main_lane):
        name = "Backward thread" if backward[index].any() else f"Thread {events.lanes[lane][1]}"
        name = "Main thread" if lane == call_tree.main_lane else name
        runtime = events.kind[index] == EventKind.RUNTIME
        levels = [
            index[~runtime & (depth[index] == level)] for level in range(1 if is_compact else _MAX_CALL_DEPTH)
        ]
        levels = [each for each in (*levels, index[runtime]) if len(each)]
        rows += [("" if position else name, each) for position, each in enumerate(levels)]
    return [(label, index) for label, index in rows if len(index)]


def build_timeline(traces: Sequence[tuple[str, CallTree, int]]) -> Timeline:
    """Build the timeline of `traces`, each given as a label prefix, a call tree and its `busy_until_ns`.

    Several traces get compact rows.
    """
    names = ["Work of earlier steps"]
    rows: list[TimelineRow] = []
    end = 0
    offsets_ns = compute_start_offsets_ns([call_tree.events for _, call_tree, _ in traces])
    for (prefix, call_tree, busy_until_ns), offset_ns in zip(traces, offsets_ns, strict=True):
        events = call_tree.events
        name_count = len(call_tree.events.names)
        first_row = len(rows)
        lines = np.unique(call_tree.line_id[call_tree.line_id >= 0])
        line_ids = np.full(2 * name_count, -1)
        line_ids[lines] = len(names) + name_count + np.arange(len(lines))
        for label, index in _list_row_events(call_tree, len(traces) > 1):
            kind = events.kind[index].astype(np.int64)
            rows.append(
                TimelineRow(
                    label and prefix + label,
                    bool(kind[0] <= EventKind.MEMSET),
                    events.start_ns[index] + offset_ns,
                    events.end_ns[index] + offset_ns,
                    kind,
                    events.name[index] + len(names),
                    take_or_default(line_ids, np.where(kind >= EventKind.LINE, -1, call_tree.line_id[index])),
                    np.ones(len(index), np.int64),
                    call_tree.duration_ns[index],
                )
            )
        streams = [position for position in range(first_row, len(rows)) if rows[position].on_device]
        if (
            streams
            and (backlog_end_ns := min(busy_until_ns + offset_ns, rows[streams[0]].start[0])) > offset_ns
        ):
            row = rows[streams[0]]
            backlog_block = (offset_ns, backlog_end_ns, EventKind.STEP, 0, -1, 1, backlog_end_ns - offset_ns)
            columns = (
                np.insert(column, 0, value) for value, column in zip(backlog_block, row[2:], strict=True)
            )
            rows[streams[0]] = TimelineRow(row.label, True, *columns)
        names += [*events.names, *(call_tree.format_line(line) or "" for line in lines)]
        end = max(end, int(events.end_ns.max()) + offset_ns)
    selected = sorted(sorted(range(len(rows)), key=lambda i: -int(rows[i].busy_ns.sum()))[:_MAX_ROWS])
    return Timeline([rows[i] for i in selected], names, 0, end, len(rows) - len(selected))
