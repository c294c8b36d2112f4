"""Moves kernels that overlap on one stream to extra tracks for an export, and back when it is loaded.

A kernel may start before its predecessor on the stream ends, and Perfetto drops events that do not
nest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from wincore_nb.trace.chrome import EventBatches
from wincore_nb.trace.events import EventTable

Lane = tuple[Any, Any]
OverlapTracks = dict[tuple[Any, Any, int], str]  # track names by device, stream and start in ns
_OVERLAP_INFIX, _MAX_OVERLAP_TRACKS = " overlap ", 32


def assign_overlap_tracks(events: EventTable) -> OverlapTracks:
    """Assign an extra track to each device event that overlaps an earlier one on its stream."""
    track_ends_ns: dict[int, list[int]] = defaultdict(list)
    index = np.flatnonzero(events.match_device_events())
    tracks = {}
    columns = (column[index].tolist() for column in (events.lane, events.start_ns, events.end_ns))
    for lane, start, end in zip(*columns, strict=True):
        ends = track_ends_ns[lane]
        free_levels = (level for level, track_end in enumerate(ends) if track_end <= start)
        level = next(free_levels, min(len(ends), _MAX_OVERLAP_TRACKS))
        ends[level : level + 1] = [end]
        if level:
            device, stream = events.lanes[lane]
            tracks[device, stream, start] = f"{stream}{_OVERLAP_INFIX}{level}"
    return tracks


def move_to_overlap_tracks(batches: EventBatches, tracks: OverlapTracks, origin_us: float) -> EventBatches:
    """Move events to their `tracks`. A flow event ends at its kernel's start, and so moves with it."""
    for batch in batches:
        for event in batch:
            if event.get("ph") in ("X", "f") and event.get("cat") != "gpu_user_annotation":
                start = round((float(event.get("ts", 0)) - origin_us) * 1000)
                if track := tracks.get((event.get("pid"), event.get("tid"), start)):
                    event["tid"] = track
        yield batch


def map_tracks_to_streams(lanes: Mapping[Lane, int]) -> list[int]:
    """Return the index of each lane, or for an overlap track, the index of its stream's lane."""
    by_name = {(pid, str(tid)): number for (pid, tid), number in lanes.items()}
    return [
        by_name.get((pid, tid.partition(_OVERLAP_INFIX)[0]), number) if isinstance(tid, str) else number
        for (pid, tid), number in lanes.items()
    ]
