"""`Trace`, the result of profiling one process."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from math import inf
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from wincore_nb.record import Record
from wincore_nb.results.progress import create_progress_bar
from wincore_nb.results.result import Result
from wincore_nb.trace import chrome, overlaps, reader, stream, tables
from wincore_nb.trace.call_tree import CallTree
from wincore_nb.trace.event_names import uses_tensor_cores
from wincore_nb.trace.events import EventKind, EventTable, SlowSteps, sum_by_key
from wincore_nb.trace.steps import StepBreakdown
from wincore_nb.trace.timeline import Timeline, build_timeline
from wincore_nb.trace.verdict import TraceVerdict, compute_verdict, get_slow_step_fraction

FileOpener = Callable[[], IO[bytes]]
_CHUNKS_BEFORE_PROGRESS = 400


def _read_with_progress(file: IO[bytes], label: str, max_bytes: float) -> Generator[bytes, None, None]:
    """Yield the decompressed chunks of `file`, with a progress bar if it is large."""
    file_bytes = file.seek(0, 2)
    chunks = stream.read_chunks(file, label, max_bytes)
    yield from islice(chunks, _CHUNKS_BEFORE_PROGRESS)
    if file.tell() < 0.7 * file_bytes:
        with create_progress_bar("Opening", file_bytes // 2**20, "MiB") as bar:
            for chunk in chunks:
                bar.update(file.tell() // 2**20 - bar.n)
                yield chunk
    yield from chunks


class Trace(Result):
    """A profile of one process, from `wc.trace.profile` or `wc.trace.load`.

    Its tables are lists of dataclasses, sorted by descending time. `to_frame()` has one row per step.

    Args:
        events: The parsed events.
        opener: Opens the original JSON, which an export reads again.
        name: The file's name, or "" for a recorded trace.
        context: Facts about the loader and the machine, from which recommendations are built.
    """

    def __init__(self, events: EventTable, opener: FileOpener, name: str, context: Record) -> None:
        self.name, self.rank = name, events.rank
        self.source_path: Path | None = None  # of a trace that was loaded from a file
        self._events, self._opener, self._context = events, opener, context
        self._call_tree = CallTree(events)
        self._steps = StepBreakdown(self._call_tree)
        context.facts["gpu"] = 0 if self.on_gpu else None

    @classmethod
    def read(cls, opener: FileOpener, name: str, max_bytes: float, context: Record | None = None) -> Trace:
        """Parse a trace. Users call `wc.trace.load` instead.

        Args:
            opener: Opens the JSON, which may be gzipped.
            name: The file's name, or "" for a recorded trace.
            max_bytes: The maximum uncompressed size.
            context: Facts about the loader and the machine, if known.

        Returns:
            The trace.

        Raises:
            TraceError: If the data is not a valid trace or is too large.
        """
        label = name or "The trace"
        with opener() as file, closing(_read_with_progress(file, label, max_bytes)) as chunks:
            events = reader.read_events(chunks, label)
        return cls(events, opener, name, context or Record())

    @property
    def on_gpu(self) -> bool:
        """Whether the trace contains any device event."""
        return len(self._call_tree.device_indices) > 0

    @property
    def notes(self) -> list[str]:
        """Caveats about how the trace was recorded."""
        return list(self._events.metadata.notes)

    @cached_property
    def verdict(self) -> TraceVerdict:
        """The bottleneck of the traced steps, with its source line and a recommendation."""
        return compute_verdict(self._call_tree, self._steps, self._context)

    def _update_slow_steps(self, slow_steps: SlowSteps | None) -> bool:
        """Replace the findings about unrecorded steps, and return whether the reported lines changed."""

        def get_finding() -> tuple[str | None, ...]:
            current = self._events.metadata.slow_steps
            is_reported = current and get_slow_step_fraction(self._call_tree, self._steps)
            return self.verdict.name, self.verdict.line, current.line if current and is_reported else None

        if slow_steps == self._events.metadata.slow_steps:
            return False
        previous = get_finding()
        self._events.metadata.slow_steps = slow_steps
        del self.verdict
        return get_finding() != previous

    def summary(self) -> dict[str, Any]:
        """Compute the verdict and the main figures.

        Returns:
            A dict with the keys listed in docs/trace.md. A value that the trace does not determine is
            None.
        """
        events, call_tree, steps = self._events, self._call_tree, self._steps
        index = np.flatnonzero(events.match_kinds(EventKind.KERNEL, EventKind.COLLECTIVE))
        by_name = sum_by_key(events.name[index], call_tree.duration_ns[index])
        kernel_ns = sum(ns for *_, ns in by_name)
        busy = call_tree.get_intervals(call_tree.device_indices)
        tensor_core_ns = sum(ns for name, _, ns in by_name if uses_tensor_cores(events.names[name]))
        compute = steps.active_intervals["kernel" if self.on_gpu else "CPU"]
        communication = steps.active_intervals["communication"]
        span_ns = int(busy.end[-1] - busy.start[0]) if self.on_gpu else 0
        parts = {part: intervals.sum_lengths() for part, intervals in steps.exclusive_intervals.items()}
        devices = {events.lanes[lane][0] for lane in np.unique(events.lane[call_tree.device_indices])}

        def to_gpu_us(nanoseconds: int) -> float | None:
            return nanoseconds / 1000 if self.on_gpu else None

        def compute_fraction(part: Any, total: Any) -> float | None:
            return float(part / total) if total else None

        return {
            "verdict": self.verdict.name,
            "reason": self.verdict.reason,
            "advice": self.verdict.advice.text,
            "line": self.verdict.line,
            "gpu": ", ".join(sorted({events.gpu_names[key] for key in devices & events.gpu_names.keys()}))
            or None,
            "steps": len(steps) if steps.has_steps else None,
            "step_us": steps.total_ns / len(steps) / 1000,
            "plain_step_us": events.metadata.plain_step_us,
            "parts_us": {part: ns / len(steps) / 1000 for part, ns in parts.items()},
            "kernel_count": len(index),
            "kernel_time_us": kernel_ns / 1000,
            "span_us": to_gpu_us(span_ns),
            "idle_us": to_gpu_us(span_ns - busy.sum_lengths()),
            "compute_us": compute.sum_lengths() / 1000,
            "communication_us": communication.sum_lengths() / 1000,
            "gpu_busy_fraction": compute_fraction(
                busy.measure_overlap(*steps.window).sum(), steps.total_ns * self.on_gpu
            ),
            "data_fraction": compute_fraction(
                parts["loader"], steps.total_ns * events.match_kinds(EventKind.LOADER).any()
            ),
            "overlap_fraction": compute_fraction(
                compute.measure_overlap(*communication).sum(), communication.sum_lengths()
            ),
            "tensor_core_fraction": compute_fraction(tensor_core_ns, kernel_ns),
            "attention": list(self.attention()),
            "sync_count": sum(sync.calls for sync in self.syncs()) if self.on_gpu else None,
        }

    def kernels(self, most: int | None = None) -> list[tables.KernelStats]:
        """List the GPU kernels, grouped by name.

        Args:
            most: The maximum number of rows, or None for all.

        Returns:
            The rows, sorted by descending total time.
        """
        return tables.compute_kernel_stats(self._call_tree, most)

    def operators(self, most: int | None = None) -> list[tables.OperatorStats]:
        """List the operators, grouped by name and dtype. Nested operators are not counted twice.

        Args:
            most: The maximum number of rows, or None for all.

        Returns:
            The rows, sorted by descending total time.
        """
        return tables.compute_operator_stats(self._call_tree, most)

    def lines(self) -> list[tables.LineStats]:
        """List the lines of the user's code with their host and device time.

        Returns:
            The rows, sorted in descending order by the larger of the two times.
        """
        return tables.compute_line_stats(self._call_tree, self._steps)

    def gaps(self, most: int = 20) -> list[tables.GpuGap]:
        """List the intervals in which the GPU was idle.

        Args:
            most: The maximum number of rows.

        Returns:
            The rows, longest first. A CPU trace has none.
        """
        return tables.find_gpu_gaps(self._call_tree, self._steps, most)

    def syncs(self) -> list[tables.SyncStats]:
        """List the calls in which the host waited for the GPU, grouped by source line and call.

        Returns:
            The rows, sorted by descending total time.
        """
        return tables.compute_sync_stats(self._call_tree, self._steps)

    def transfers(self) -> list[tables.TransferStats]:
        """List the memory copies, grouped by direction and memory type.

        Returns:
            The rows, sorted by descending total time.
        """
        return tables.compute_transfer_stats(self._call_tree)

    def attention(self) -> dict[str, tuple[float, str | None]]:
        """Find the attention backends that ran.

        Returns:
            The total seconds and the source line of each backend, by name.
        """
        return tables.compute_attention_stats(self._call_tree)

    def timeline(self, start_s: float = 0.0, end_s: float = inf) -> Timeline:
        """Build a timeline of the events by stream and thread.

        Args:
            start_s: The start of the time range, relative to the first event.
            end_s: The end of the time range.

        Returns:
            The events that overlap the range.

        Raises:
            ValueError: If the range is outside the trace.
        """
        return build_timeline([("", self._call_tree, self._steps.busy_until_ns)]).select_interval(
            start_s, end_s
        )

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write a trace for Perfetto.

        Args:
            path: The output file, which is gzipped if its name ends in .gz. It may be the file that this
                trace was loaded from, because the output has all of that file's events.

        Returns:
            The path that was written.

        Raises:
            TraceError: If the file that this trace was loaded from has changed.
        """
        header: dict[str, msgspec.Raw] = {}

        def read_batches() -> chrome.EventBatches:
            yield from self._read_batches(msgspec.Raw, header)
            if "wincore" in header:  # later steps may have revised it since the events were stored
                header["wincore"] = msgspec.Raw(msgspec.json.encode(self._events.metadata))

        return chrome.write_trace(read_batches(), header, path, input_paths=())

    def _read_batches(self, event_type: Any, header: dict[str, msgspec.Raw]) -> chrome.EventBatches:
        """Yield the original events, with invalid JSON repaired and overlapping kernels on extra tracks."""
        tracks = overlaps.assign_overlap_tracks(self._events)
        with self._opener() as file:
            chunks = stream.read_chunks(file, self.name, inf)
            batches = stream.decode_batches(chunks, self.name, dict if tracks else event_type, header)
            yield from (
                overlaps.move_to_overlap_tracks(batches, tracks, self._events.origin_us)
                if tracks
                else batches
            )

    def _get_frame_rows(self) -> Sequence[Any]:
        steps, parts = self._steps, self._steps.compute_part_times_ns()
        return [
            {
                "start_s": steps.start_ns[step] / 1e9,
                "step_s": (steps.end_ns[step] - steps.start_ns[step]) / 1e9,
                **{f"{part.lower()}_s": times[step] / 1e9 for part, times in parts.items()},
            }
            for step in range(len(steps))
        ]
