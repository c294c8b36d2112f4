"""Exports a watched run as a Chrome trace."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from math import isfinite
from pathlib import Path
from typing import Any

from wincore_nb.diagnostics import DistributedRun, Issue, Run
from wincore_nb.diagnostics.runs.run_loader import SavedRun
from wincore_nb.record import run_directory
from wincore_nb.record.schema import PHASES
from wincore_nb.trace import chrome

_MAX_STEPS = 500_000  # about 400 MB, which Perfetto must load into a browser tab
_STEP_COUNTERS = ("loss", "grad_norm", "lr")
_HARDWARE_COUNTERS = ("utilization", "temperature_c", "used_bytes", "power_w")


def _iter_shifted_rows(frame: Any, offset_s: float) -> Iterator[Any]:
    """Yield the rows of `frame` that have a time, with `offset_s` added to it."""
    yield from frame.assign(time=frame.time + offset_s).dropna(subset="time").itertuples()


def _get_start_time_s(run: Run) -> float:
    with run.lock_record() as (record, _):
        return float(record.start.get("started", 0))


def _build_counter_events(
    row: Any, columns: Iterable[str], track_prefix: str, pid: int
) -> list[dict[str, Any]]:
    # Perfetto adds the argument's name to the track's.
    return [
        {"ph": "C", "name": f"{track_prefix} {column}", "pid": pid, "ts": row.time * 1e6, "args": {"": value}}
        for column in columns
        if isfinite(value := getattr(row, column))
    ]


def _build_step_events(row: Any, start_ns: int, end_ns: int, **lane: int) -> list[dict[str, Any]]:
    """Build the events of one step, with consecutive phases, since their start times are not recorded."""
    spans, phase_start_ns = [("step", f"step {row.step}", start_ns, end_ns)], start_ns
    for phase in PHASES:
        if (seconds := getattr(row, f"{phase}_s")) > 0 and phase_start_ns < end_ns:
            phase_end_ns = min(end_ns, phase_start_ns + round(seconds * 1e9))
            spans.append(("phase", phase, phase_start_ns, phase_end_ns))
            phase_start_ns = phase_end_ns
    return [
        {"ph": "X", "cat": kind, "name": name, **lane, "ts": start / 1e3, "dur": (end - start) / 1e3}
        for kind, name, start, end in spans
    ]


def _build_process_events(
    run: Run, title: str, pid: int, issues: Sequence[Issue], offset_s: float = 0.0
) -> chrome.EventBatches:
    """Yield the steps, counters and issues of one process, with one thread per optimizer."""
    ends_ns: dict[int, int] = {}
    for tid, optimizer in enumerate(run.optimizers, 2):
        yield [chrome.create_name_event(optimizer, pid, tid)]
        end = 0
        for row in _iter_shifted_rows(run.to_frame(optimizer), offset_s):
            if isfinite(row.step_s):
                start = max(end, round((row.time - row.step_s) * 1e9))
                end = max(start, round(row.time * 1e9))
                ends_ns.setdefault(row.step, end)
                yield [
                    *_build_step_events(row, start, end, pid=pid, tid=tid),
                    *_build_counter_events(row, _STEP_COUNTERS, optimizer, pid),
                ]
    for row in _iter_shifted_rows(run.hardware_frame(), offset_s):
        yield _build_counter_events(row, _HARDWARE_COUNTERS, row.device, pid)
    last_ns = max(ends_ns.values(), default=0)  # for a step that never ended
    yield [chrome.create_name_event(title, pid), chrome.create_name_event("Issues", pid, 1)]
    for issue in issues:
        instant_event = {"ph": "i", "cat": "issue", "name": issue.code, "pid": pid, "tid": 1}
        details = {"step": issue.step, "severity": issue.severity, "message": issue.message}
        yield [{**instant_event, "ts": ends_ns.get(issue.step, last_ns) / 1e3, "args": details}]


def _build_rank_events(job: DistributedRun) -> chrome.EventBatches:
    """Yield one process per rank, aligned by their start times. The job's issues go on the first rank."""
    ranks = {rank: SavedRun(file) for rank, file in run_directory.list_rank_files(job.path).items()}
    first_s = min(filter(None, map(_get_start_time_s, ranks.values())), default=0)
    for rank, run in ranks.items():
        issues = job.issues if rank == min(ranks) else []
        yield from _build_process_events(
            run, f"Rank {rank}", rank + 1, issues, max(0, _get_start_time_s(run) - first_s)
        )


def export_run(run: Run, path: str | os.PathLike[str]) -> Path:
    """Write `run` to `path`, and return the path. See `wc.trace.export`."""
    status = run.status()
    if (steps := status.steps * (status.ranks or 1)) > _MAX_STEPS:
        raise ValueError(
            f"{run.name} has {steps:,} steps across all ranks, and the export limit is {_MAX_STEPS:,}. "
            "Use run.to_frame() instead."
        )

    def build_batches() -> chrome.EventBatches:
        has_timed_events = False
        for batch in (
            _build_rank_events(run)
            if isinstance(run, DistributedRun)
            else _build_process_events(run, run.name, 1, run.issues)
        ):
            has_timed_events = has_timed_events or any(event["ph"] in ("X", "C") for event in batch)
            yield batch
        if not has_timed_events:
            raise ValueError(
                f"{run.name} has no timestamps, which a trace requires. Use run.to_frame() instead."
            )

    input_paths = [*run.source_paths, *(run_directory.list_rank_files(run.path).values() if run.path else ())]
    return chrome.write_trace(build_batches(), {"displayTimeUnit": "ms"}, path, input_paths)
