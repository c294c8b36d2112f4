"""The events of a trace as NumPy columns, and the metadata that wincore_nb adds to a trace file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
LOADER_PREFIX = "enumerate(DataLoader)#"
STEP_PREFIX = "ProfilerStep#"
LINE_CATEGORY = "python_line"
# Lines and steps partially overlap operators, and Perfetto drops events that do not nest, so each kind is
# written to a separate track.
LINE_TRACK, STEP_TRACK = "Your code", "Steps"


class EventKind(IntEnum):
    """The category of an event. The first four run on a device, and the others on the host."""

    KERNEL = 0
    COLLECTIVE = 1
    COPY = 2
    MEMSET = 3
    RUNTIME = 4
    OPERATOR = 5
    ANNOTATION = 6
    LOADER = 7
    GLOO = 8
    LINE = 9  # a line of the user's code, or a function if torch's Python tracer recorded it
    STEP = 10


class SlowSteps(msgspec.Struct):
    """Occasional slow steps among the steps that ran after the recorded ones.

    Attributes:
        category: What the training thread was doing at `line`.
        line: The source line that added the most time.
        excess_s: The time that all lines of `category` added beyond the median step time.
        slow_step_count: The number of steps that `line` slowed.
        step_count: The number of steps after the recorded ones.
        total_s: The duration of those steps.
    """

    category: Literal["input", "loader_start", "communication", "other"]
    line: str | None
    excess_s: float
    slow_step_count: int
    step_count: int
    total_s: float


class CaptureMetadata(msgspec.Struct):
    """The value of the "wincore" key in the trace files that this package writes."""

    busy_until_us: float | None = None  # when the GPU finished the work of steps before the trace
    plain_step_us: float | None = None  # the step time with the profiler off
    notes: list[str] = []
    thread: tuple[int | str, int | str] | None = None  # pid and tid that own the line and step tracks
    merged: bool = False  # the file contains several ranks
    accelerator: str | None = None  # the device type that the code used, if not the CPU
    other_utilization: float | None = None  # percentage of the GPU that other processes used
    slow_steps: SlowSteps | None = None


@dataclass
class EventTable:
    """One row per event, sorted by start time and then by descending duration.

    Times are relative to the first event, and -1 marks a missing integer. `name` and `stack` (the
    innermost frame of the user's code) index `names`, `lane` indexes `lanes`, and `inputs` indexes
    `input_lists`.
    """

    kind: NDArray[np.int8]
    start_ns: IntArray
    end_ns: IntArray
    name: IntArray
    lane: IntArray
    link_id: IntArray  # shared by a launch and its kernel, or by a forward operator and its backward
    moved_bytes: IntArray
    inputs: IntArray
    stack: IntArray
    names: list[str]
    lanes: list[tuple[Any, Any]]  # process and thread, or device and stream
    input_lists: list[tuple[bytes, bytes, bytes]]  # JSON of shapes, dtypes and scalar values
    origin_us: float  # the start of the first event, on the file's clock
    epoch_us: float  # the same instant as Unix time
    gpu_names: dict[int, str]
    rank: int | None
    metadata: CaptureMetadata

    def __len__(self) -> int:
        return len(self.kind)

    def match_kinds(self, *kinds: EventKind) -> BoolArray:
        """Return a mask of the events that have one of `kinds`."""
        is_requested = np.zeros(len(EventKind), bool)
        is_requested[list(kinds)] = True
        return is_requested[self.kind]

    def match_device_events(self) -> BoolArray:
        """Return a mask of the kernels, collectives, copies and memsets."""
        return self.kind <= EventKind.MEMSET

    def match_names(self, predicate: Any) -> BoolArray:
        """Return a mask of the events for which `predicate(name)` is true."""
        is_match: BoolArray = np.array([bool(predicate(name)) for name in self.names], bool)
        return is_match[self.name]

    def match_optimizer_calls(self) -> BoolArray:
        """Return a mask of the optimizer's annotations.

        A call that contains a backward pass is excluded: it runs a closure, as in Lightning, and so
        spans the whole step.
        """
        is_optimizer_call = self.match_kinds(EventKind.ANNOTATION) & self.match_names(
            lambda name: name.startswith("Optimizer.")
        )
        backward_starts_ns = self.start_ns[self.match_names(lambda name: "Backward" in name)]
        count_at_start, count_at_end = (
            np.searchsorted(backward_starts_ns, times_ns[is_optimizer_call])
            for times_ns in (self.start_ns, self.end_ns)
        )
        is_optimizer_call[is_optimizer_call] = count_at_start == count_at_end
        return is_optimizer_call

    def get_name(self, index: Any) -> str:
        return self.names[int(self.name[index])]


def compute_start_offsets_ns(traces: Sequence[EventTable]) -> list[int]:
    """Return the start of each trace relative to the earliest one.

    A trace that starts much later is assumed to use a different clock, and gets offset 0.
    """
    first_us = min(each.epoch_us for each in traces)
    max_duration_ns = max(each.end_ns.max() for each in traces)
    offsets_ns = (round((each.epoch_us - first_us) * 1000) for each in traces)
    return [offset if offset < 2 * max_duration_ns else 0 for offset in offsets_ns]


def sum_by_key(keys: IntArray, *weights: Any) -> list[tuple[int, ...]]:
    """Return `(key, count, *weight_sums)` for each distinct key, sorted by descending first sum."""
    unique_keys, group_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    sums = [np.bincount(group_indices, weight, len(unique_keys)).astype(np.int64) for weight in weights]
    table = np.column_stack([unique_keys, counts, *sums])
    return list(map(tuple, table[np.argsort(-sums[0], kind="stable")].tolist()))
