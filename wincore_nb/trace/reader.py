"""Parses the Chrome traces that Kineto has written since 2020 into an `EventTable`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import msgspec
import numpy as np

from wincore_nb.trace import overlaps, stream
from wincore_nb.trace.events import (
    LINE_CATEGORY,
    LINE_TRACK,
    LOADER_PREFIX,
    STEP_PREFIX,
    STEP_TRACK,
    CaptureMetadata,
    EventKind,
    EventTable,
    IntArray,
)
from wincore_nb.trace.json_repair import decode_json
from wincore_nb.trace.source_labels import format_user_frame

_EMPTY_JSON = msgspec.Raw(b"")
_SKIPPED = -1
_MAX_DURATION_US = 1e15
_COLLECTIVE_PATTERN = re.compile(r"^(void )?[nr]ccl|oneRankReduce", re.I)
_KINDS_BY_CATEGORY = {
    "kernel": EventKind.KERNEL,
    **dict.fromkeys(("memcpy", "gpu_memcpy"), EventKind.COPY),
    **dict.fromkeys(("memset", "gpu_memset"), EventKind.MEMSET),
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver", "xpu_runtime"), EventKind.RUNTIME),
    **dict.fromkeys(("operator", "cpu_op"), EventKind.OPERATOR),
    "user_annotation": EventKind.ANNOTATION,
    LINE_CATEGORY: EventKind.LINE,
}
_KINDS_BY_PREFIX = {
    STEP_PREFIX: EventKind.STEP,
    LOADER_PREFIX: EventKind.LOADER,
    "enumerate(DataPipe)#": EventKind.LOADER,
    "gloo:": EventKind.GLOO,
    "Optimizer.": EventKind.ANNOTATION,
}


class _EventArguments(msgspec.Struct, gc=False, frozen=True):
    """The `args` of an event. Values that are costly to parse stay raw JSON."""

    correlation: int = -1
    bytes: int = -1
    sequence: int = msgspec.field(default=-1, name="Sequence number")
    shapes: msgspec.Raw = msgspec.field(default=_EMPTY_JSON, name="Input Dims")
    old_shapes: msgspec.Raw = msgspec.field(default=_EMPTY_JSON, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=_EMPTY_JSON, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_EMPTY_JSON, name="Concrete Inputs")
    stack: msgspec.Raw = msgspec.field(default=_EMPTY_JSON, name="Call stack")


class ChromeEvent(msgspec.Struct, gc=False):
    """One event, with the field names of the Chrome trace format. `ts` and `dur` are in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: _EventArguments = _EventArguments()


class _DeviceProperties(msgspec.Struct):
    """One element of the file's "deviceProperties"."""

    id: int
    name: str


class _DistributedInfo(msgspec.Struct):
    """The file's "distributedInfo"."""

    rank: int | None = None


class _InternTables(NamedTuple):
    """Assigns an index to each distinct value, so that it is parsed once however many events have it."""

    titles: dict[tuple[str, str], int]  # by category and name
    lanes: dict[tuple[Any, Any], int]
    inputs: dict[tuple[bytes, bytes, bytes], int]
    stacks: dict[bytes, int]


def _classify_event(category: str, name: str) -> tuple[int, str]:
    """Return the `EventKind` (or `_SKIPPED`) and the display name of an event."""
    if category == "python_function":
        frame = format_user_frame(name)
        return (EventKind.LINE, frame) if frame else (_SKIPPED, "")
    kind: int = _KINDS_BY_CATEGORY.get(category.lower(), _SKIPPED)
    if kind == EventKind.KERNEL and _COLLECTIVE_PATTERN.search(name):
        kind = EventKind.COLLECTIVE
    if kind in (EventKind.OPERATOR, EventKind.ANNOTATION):
        kind = next(
            (prefix_kind for prefix, prefix_kind in _KINDS_BY_PREFIX.items() if name.startswith(prefix)), kind
        )
    return kind, name


def _find_innermost_user_frame(stack: bytes) -> str | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        frames = msgspec.json.decode(stack, type=str).split(";")
        return next(filter(None, map(format_user_frame, frames)), None)
    return None


def _convert_to_columns(batch: list[ChromeEvent], interned: _InternTables) -> list[Any]:
    """Return arrays of start, duration, title, lane, link id, bytes, inputs and stack for `batch`."""
    titles, lanes, inputs, stacks = interned
    events = [event for event in batch if event.ph == "X"]
    arguments = [event.args for event in events]
    return [
        np.array([event.ts for event in events], float),
        np.array([event.dur for event in events], float),
        np.array([titles[event.cat, event.name] for event in events], np.int32),
        np.array([lanes[event.pid, event.tid] for event in events], np.int32),
        np.array([a.sequence if a.correlation < 0 else a.correlation for a in arguments], np.int64),
        np.array([a.bytes for a in arguments], np.int64),
        np.array(
            [inputs[bytes(a.shapes or a.old_shapes), bytes(a.types), bytes(a.values)] for a in arguments],
            np.int32,
        ),
        np.array([stacks[bytes(a.stack)] if a.stack else -1 for a in arguments], np.int32),
    ]


def _decode_header_entry(header: dict[str, msgspec.Raw], key: str, target_type: Any, default: Any) -> Any:
    """Decode the top-level entry `key`, or return `default` if it is missing or invalid."""
    with suppress(KeyError, msgspec.DecodeError, UnicodeDecodeError):
        return decode_json(header[key], target_type)
    return default


def _select_events(kind: Any, start_us: Any, duration_us: Any, label: str) -> IntArray:
    """Return the indices of the usable events, sorted by start time and then by descending duration."""
    # Kineto writes timestamp 0 for a kernel whose timing it lost.
    has_timestamp = start_us != 0 if start_us.max(initial=0) > 1e11 else True
    selected: IntArray = np.flatnonzero((kind != _SKIPPED) & (duration_us >= 0) & has_timestamp)
    if not len(selected):
        raise stream.create_not_a_trace_error(label, "it has no operators or kernels")
    if not (start_us + duration_us)[selected].max() - start_us[selected].min() < _MAX_DURATION_US:
        raise stream.create_not_a_trace_error(label, "its times are not microseconds")
    order: IntArray = np.lexsort((-duration_us[selected], start_us[selected]))
    return selected[order]


def _merge_extra_tracks(
    lane: IntArray, lane_indices: dict[tuple[Any, Any], int], metadata: CaptureMetadata
) -> IntArray:
    """Return `lane` with the tracks that an export added mapped back to their stream or thread."""
    merged: IntArray = np.array(overlaps.map_tracks_to_streams(lane_indices), lane.dtype)[lane]
    if metadata.thread:
        tracks = [lane_indices[metadata.thread[0], track] for track in (LINE_TRACK, STEP_TRACK)]
        merged[np.isin(merged, tracks)] = lane_indices[metadata.thread]
    return merged


def read_events(chunks: Iterator[bytes], label: str) -> EventTable:
    """Parse the JSON text in `chunks`. `label` names the file in a `TraceError`."""
    header: dict[str, msgspec.Raw] = {}
    interned = _InternTables(*(defaultdict(count().__next__) for _ in range(4)))
    try:
        column_batches = [
            _convert_to_columns(batch, interned)
            for batch in stream.decode_batches(chunks, label, ChromeEvent, header)
        ]
    except OverflowError:
        raise stream.create_not_a_trace_error(label, "a number in it is too large") from None
    start_us, duration_us, title, *other_columns = (
        np.concatenate(column) for column in zip(*column_batches, strict=True)
    )
    del column_batches
    names: dict[str, int] = defaultdict(count().__next__)
    titles = [_classify_event(*key) for key in interned.titles]
    kind = np.array([kind for kind, _ in titles], np.int8)[title]
    selected = _select_events(kind, start_us, duration_us, label)
    origin_us = float(start_us[selected[0]])
    start = np.rint((start_us[selected] - origin_us) * 1000).astype(np.int64)
    lane, link_id, moved_bytes, inputs, stack = (column[selected] for column in other_columns)
    frames = [names[frame] if frame else -1 for frame in map(_find_innermost_user_frame, interned.stacks)]
    name = np.array([names[name] for _, name in titles], np.int32)[title[selected]]
    metadata = _decode_header_entry(header, "wincore", CaptureMetadata, CaptureMetadata())
    if metadata.merged:
        raise stream.NotATraceError(
            f"{label} is a multi-rank export for Perfetto. Load the directory of the original traces."
        )
    lane = _merge_extra_tracks(lane, interned.lanes, metadata)
    return EventTable(
        kind=kind[selected],
        start_ns=start,
        end_ns=start + np.rint(duration_us[selected] * 1000).astype(np.int64),
        name=name,
        lane=lane,
        link_id=link_id,
        moved_bytes=moved_bytes,
        inputs=inputs,
        stack=np.array([*frames, -1], np.int32)[stack],
        names=list(names),
        lanes=list(interned.lanes),
        input_lists=list(interned.inputs),
        origin_us=origin_us,
        epoch_us=origin_us + _decode_header_entry(header, "baseTimeNanoseconds", int, 0) / 1000,
        gpu_names={
            gpu.id: gpu.name
            for gpu in _decode_header_entry(header, "deviceProperties", list[_DeviceProperties], [])
        },
        rank=_decode_header_entry(header, "distributedInfo", _DistributedInfo, _DistributedInfo()).rank,
        metadata=metadata,
    )
