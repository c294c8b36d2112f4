"""Runs torch's profiler together with the line tracer, and exports both as one Chrome trace.

The two use different clocks. An anchor is a profiler event that also records `perf_counter_ns`, and
times are converted by interpolating between anchors.
"""

from __future__ import annotations

import gzip
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain, pairwise
from math import inf
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from wincore_nb import hardware
from wincore_nb._torch import private_api
from wincore_nb._torch.patches import Patches
from wincore_nb._torch.private_api import RecordFunctionFast
from wincore_nb._torch.used_devices import synchronize_used_devices
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.trace import chrome, stream
from wincore_nb.trace.events import (
    LINE_CATEGORY,
    LINE_TRACK,
    LOADER_PREFIX,
    STEP_PREFIX,
    STEP_TRACK,
    CaptureMetadata,
)
from wincore_nb.trace.json_repair import decode_json
from wincore_nb.trace.line_tracer import LineTracer
from wincore_nb.trace.reader import ChromeEvent
from wincore_nb.trace.source_labels import format_source_line
from wincore_nb.trace.stderr_capture import capture_stderr_lines

_ANCHOR_PREFIX = "wincore clock "
_ANCHOR_ATTEMPTS = 3  # the shortest is used, because the thread may be preempted during any one
_FILE_LABEL = "The profiler's file"
_ANNOTATION_CATEGORY = "user_annotation"
_HOST_CATEGORIES = ("cpu_op", _ANNOTATION_CATEGORY, "fwdbwd")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "xpu_runtime")
_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")


class TraceWindow(NamedTuple):
    """The time range to export, on the `perf_counter_ns` clock.

    If `first_step` is not None, `bounds_ns` are the boundaries of consecutive steps from that number
    on.
    """

    bounds_ns: list[int]
    first_step: int | None


class _ClockAlignment(NamedTuple):
    """The offset of the profiler's clock at each anchor, and the process and thread id of the anchors."""

    counter_ns: Any
    offsets_us: Any
    thread: tuple[int | str, int | str]

    def convert_to_profiler_us(self, times_ns: Any) -> list[float]:
        times_us = np.asarray(times_ns) / 1000 + np.interp(times_ns, self.counter_ns, self.offsets_us)
        return list(times_us.round(3).tolist())


class _FlowEvent(ChromeEvent):
    """An event with the `id` by which a flow event (an arrow in Perfetto) refers to a launch."""

    id: int | str = -1


@contextmanager
def _guard_profiler_call() -> Iterator[None]:
    """Defer interrupts, which would leave the profiler in an inconsistent state, and filter its logging."""
    stderr_filter = capture_stderr_lines(b"USDT:", b"STAGE:", b"Toggling ", b"gpuGetDeviceCount")
    with defer_interrupts(), stderr_filter, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        yield


def _clip_event(raw: msgspec.Raw, event: ChromeEvent, high_us: float) -> object:
    """End a host event at `high_us`, since an open one, like the optimizer's, would outlast the window."""
    if event.cat not in _HOST_CATEGORIES or event.ts + event.dur <= high_us:
        return raw
    return {**decode_json(raw, dict), "dur": round(high_us - event.ts, 3)}


class ProfilerSession:
    """One run of torch's profiler.

    It can pause but never restarts, because a range that outlives its profiler session writes to freed
    memory.

    Args:
        on_ticks: Passed to the `LineTracer`.

    Attributes:
        is_open: The profiler has started and has not stopped.
        is_collecting: The session is open and not paused.
        loader_starts: The start and end of each `iter(loader)` call, which the profiler does not
            record.
    """

    def __init__(self, on_ticks: Callable[[], None]) -> None:
        self.line_tracer = LineTracer(on_ticks)
        self.loader_starts: list[tuple[int, int]] = []
        self.is_collecting = self.is_open = self.was_paused = False
        self._anchor_times_ns: list[int] = []
        self._pid = os.getpid()
        self._activities = list(torch.profiler.supported_activities())
        if not torch.cuda.is_available() and torch.profiler.ProfilerActivity.CUDA in self._activities:
            self._activities.remove(torch.profiler.ProfilerActivity.CUDA)
        self._profiler = torch.profiler.profile(activities=self._activities, record_shapes=True)

    def mark_time_ns(self) -> int:
        """Record an anchor, and return its `perf_counter_ns` time."""
        for _ in range(_ANCHOR_ATTEMPTS):
            with RecordFunctionFast(f"{_ANCHOR_PREFIX}{len(self._anchor_times_ns)}"):
                self._anchor_times_ns.append(perf_counter_ns())
        return self._anchor_times_ns[-1]

    def start(self) -> None:
        with _guard_profiler_call():
            self._profiler.start()
            self.is_open = self.is_collecting = True
        self.mark_time_ns()
        self.line_tracer.start()

    def block_other_profilers(self, patches: Patches) -> None:
        """Make starting a second profiler raise. torch would let it replace this one, and then crash."""
        prepare = private_api.prepare_trace

        def prepare_unless_open(profiler: Any) -> None:
            if self.is_open:
                raise RuntimeError(
                    "This code starts a profiler, and torch allows one at a time. Remove it to trace."
                )
            prepare(profiler)

        patches.set_attribute(torch.autograd.profiler.profile, "_prepare_trace", prepare_unless_open)

    def set_collecting(self, is_collecting: bool) -> None:
        """Pause or resume the profiler and the line tracer."""
        if is_collecting != self.is_collecting:
            self.line_tracer.stop()
            self.mark_time_ns()
            with _guard_profiler_call():
                synchronize_used_devices()  # otherwise queued kernels would not be recorded
                self._profiler.toggle_collection_dynamic(is_collecting, self._activities)
                self.is_collecting, self.was_paused = is_collecting, True
            if is_collecting:
                self.mark_time_ns()
                self.line_tracer.start()

    def disable_in_forked_child(self) -> None:
        """Stop recording in a forked DataLoader worker, which would otherwise record until it exits."""
        if os.getpid() != self._pid:
            self.line_tracer.stop()
            private_api.enable_record_function(False)

    def stop(self) -> None:
        self.line_tracer.stop()
        if not self.is_open:
            return
        self.mark_time_ns()
        with _guard_profiler_call():
            try:
                if not self.is_collecting:
                    self._profiler.toggle_collection_dynamic(True, self._activities)
                self.is_open = self.is_collecting = False
                synchronize_used_devices()  # the profiler itself waits only for the current device
                self._profiler.stop()
            finally:
                if private_api.is_profiler_enabled():  # after a CUDA error, torch's stop() raises too early
                    private_api.disable_profiler()
                    private_api.run_on_profiler_stop()

    def export_window(self, window: TraceWindow, metadata: CaptureMetadata) -> bytes:
        """Return a gzipped Chrome trace of the host events in `window` and the work they launched."""
        with hardware.create_ascii_temp_directory() as directory:
            path = Path(directory, "trace.json")
            with _guard_profiler_call():
                self._profiler.export_chrome_trace(str(path))
            self._profiler.profiler = None  # breaks a reference cycle that retains kilobytes per event
            return self._filter_trace_file(path, window, metadata)

    def _filter_trace_file(self, path: Path, window: TraceWindow, metadata: CaptureMetadata) -> bytes:
        """Read the file twice: to align the clocks, and then to copy the events in `window`."""
        header: dict[str, Any] = {}

        def read_batches(event_type: Any) -> Iterator[list[Any]]:
            with path.open("rb") as file:
                yield from stream.decode_batches(
                    stream.read_chunks(file, _FILE_LABEL, inf), _FILE_LABEL, event_type, header
                )

        clock, launch_times_us = self._align_clocks(read_batches(ChromeEvent))
        metadata.thread = clock.thread
        low, *_, high = clock.convert_to_profiler_us(window.bounds_ns)

        def is_in_window(event: _FlowEvent) -> bool:
            if event.ph == "M":
                return True
            if event.cat in _HOST_CATEGORIES:
                return low <= event.ts <= high and not event.name.startswith((_ANCHOR_PREFIX, STEP_PREFIX))
            # Device events and their flow events ("ac2g") are selected by the time of their launch.
            launch_us = launch_times_us.get(
                event.id if event.cat == "ac2g" else event.args.correlation, event.ts
            )
            if launch_us < low and event.cat in _DEVICE_CATEGORIES:
                metadata.busy_until_us = max(metadata.busy_until_us or low, event.ts + event.dur)
            return low <= launch_us <= high and event.cat != "Trace"

        def filter_batches() -> chrome.EventBatches:
            yield self._build_extra_events(window, clock)
            for batch in read_batches(msgspec.Raw):
                events = zip(batch, decode_json(msgspec.json.encode(batch), list[_FlowEvent]), strict=True)
                yield [_clip_event(raw, event, high) for raw, event in events if is_in_window(event)]
            header.pop("traceName", None)
            header["wincore"] = metadata

        buffer = io.BytesIO()
        with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1) as file:
            file.writelines(chrome.encode_trace(filter_batches(), header))
        return buffer.getvalue()

    def _align_clocks(self, batches: Iterator[list[ChromeEvent]]) -> tuple[_ClockAlignment, dict[Any, float]]:
        """Return the alignment that the anchors give, and the time of each launch by its correlation id."""
        attempts: dict[int, list[tuple[float, int, float]]] = {}
        launch_times_us = {}
        thread: tuple[int | str, int | str] = self._pid, 0
        for event in chain.from_iterable(batches):
            if event.name.startswith(_ANCHOR_PREFIX):
                number = int(event.name.removeprefix(_ANCHOR_PREFIX))
                attempt = event.dur, self._anchor_times_ns[number], event.ts + event.dur / 2
                attempts.setdefault(number // _ANCHOR_ATTEMPTS, []).append(attempt)
                thread = event.pid, event.tid
            elif event.cat in _LAUNCH_CATEGORIES:
                launch_times_us[event.args.correlation] = event.ts
        # Each anchor's shortest attempt gives one pair of simultaneous readings of the two clocks.
        counter_ns, profiler_us = np.array(sorted(min(each)[1:] for each in attempts.values())).T
        return _ClockAlignment(counter_ns, profiler_us - counter_ns / 1000, thread), launch_times_us

    def _build_extra_events(self, window: TraceWindow, clock: _ClockAlignment) -> list[Any]:
        """Build the events that torch does not record: steps, source lines and `iter(loader)` calls."""
        pid, tid = clock.thread
        low = window.bounds_ns[0]
        high = window.bounds_ns[-1]
        format_line = cache(format_source_line)
        # Each span is a category, a track, a name, a start and an end.
        spans: list[tuple[str, int | str, str, int, int]] = [
            (LINE_CATEGORY, LINE_TRACK, format_line(*source_line), max(start, low), min(end, high))
            for (start, source_line), (end, _) in pairwise(self.line_tracer.line_changes)
            if source_line and end > low and start < high
        ]
        spans += [
            (_ANNOTATION_CATEGORY, tid, f"{LOADER_PREFIX}__iter__", start, end)
            for start, end in self.loader_starts
            if low <= start < high
        ]
        if window.first_step is not None:
            steps = enumerate(pairwise(window.bounds_ns), window.first_step)
            spans += [
                (_ANNOTATION_CATEGORY, STEP_TRACK, f"{STEP_PREFIX}{step}", *bounds) for step, bounds in steps
            ]
        spans = spans or [(_ANNOTATION_CATEGORY, STEP_TRACK, "traced", low, high)]
        starts, ends = (clock.convert_to_profiler_us([span[column] for span in spans]) for column in (3, 4))
        return [
            {
                "ph": "X",
                "cat": cat,
                "name": name,
                "pid": pid,
                "tid": track,
                "ts": ts,
                "dur": round(end - ts, 3),
            }
            for (cat, track, name, *_), ts, end in zip(spans, starts, ends, strict=True)
        ]
