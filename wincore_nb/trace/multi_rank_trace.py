"""Combines the traces of the ranks of a distributed job."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from wincore_nb.results.formatting import sanitize_text
from wincore_nb.results.result import Result
from wincore_nb.trace import chrome
from wincore_nb.trace.events import CaptureMetadata, compute_start_offsets_ns
from wincore_nb.trace.result import Trace
from wincore_nb.trace.tables import OperatorStats
from wincore_nb.trace.timeline import Timeline, build_timeline

_SUMMED_KEYS = (
    "kernel_count",
    "kernel_time_us",
    "idle_us",
    "span_us",
    "compute_us",
    "communication_us",
    "sync_count",
)
# The summary keys that are averaged over ranks -> the key of the weight, or "" for equal weights.
_WEIGHT_KEYS = {
    "step_us": "",
    "data_fraction": "step_us",
    "gpu_busy_fraction": "step_us",
    "overlap_fraction": "communication_us",
    "tensor_core_fraction": "kernel_time_us",
}


@dataclass(frozen=True, eq=False)
class TraceGroup(Result):
    """The traces in one directory. `to_frame()` has one row with the summary of each.

    Attributes:
        name: The directory's name.
        traces: The traces, sorted by rank.
        skipped: The names of the JSON files that are not traces.
        damaged: Why each other file could not be read, by name.
    """

    name: str
    traces: list[Trace]
    skipped: list[str]
    damaged: dict[str, str] = field(default_factory=dict)

    def _list_labels(self) -> list[str]:
        """Label each trace by its rank, and number those of a rank that has several, as with `repeat`."""
        totals = Counter(trace.rank for trace in self.traces)
        counts = Counter[int]()
        labels = []
        for trace in self.traces:
            if trace.rank is None:
                labels.append(sanitize_text(trace.name.split(".json")[0], 28))
            else:
                counts[trace.rank] += 1
                suffix = f" (file {counts[trace.rank]})" if totals[trace.rank] > 1 else ""
                labels.append(f"Rank {trace.rank}{suffix}")
        return labels

    def _find_deciding_index(self, summaries: list[dict[str, Any]]) -> int:
        """Return the index of the trace whose verdict applies to the whole job.

        That is the rank that waits least in collectives, since the others wait for it. If a rank has no
        communication, it is the rank with the longest step.
        """
        waits_us = [summary["parts_us"]["communication"] for summary in summaries]
        if not all(summary["communication_us"] for summary in summaries):
            return max(range(len(waits_us)), key=lambda index: summaries[index]["step_us"])
        return waits_us.index(min(waits_us))

    def summary(self) -> dict[str, Any]:
        """Combine the summaries of all ranks.

        Returns:
            The keys of `Trace.summary`, plus `ranks` and `deciding_rank`. Counts and total times are
            sums, step times and fractions are means, and the other values are those of the deciding
            rank.
        """
        summaries = [trace.summary() for trace in self.traces]
        deciding_index = self._find_deciding_index(summaries)
        combined = {
            **summaries[deciding_index],
            "ranks": len({trace.name if trace.rank is None else trace.rank for trace in self.traces}),
            "deciding_rank": self.traces[deciding_index].rank,
        }
        for key in _SUMMED_KEYS:
            values = [summary[key] for summary in summaries if summary[key] is not None]
            combined[key] = sum(values) if values else None
        for key, weight_key in _WEIGHT_KEYS.items():
            pairs = [
                (summary[key], summary.get(weight_key, 1))
                for summary in summaries
                if summary[key] is not None
            ]
            total = sum(weight for _, weight in pairs)
            combined[key] = sum(value * weight for value, weight in pairs) / total if total else None
        combined["parts_us"] = {
            part: sum(s["parts_us"][part] for s in summaries) / len(summaries)
            for part in combined["parts_us"]
        }
        return combined

    def operators(self, most: int | None = None) -> list[OperatorStats]:
        """List the operators of the rank that decides the verdict.

        Args:
            most: The maximum number of rows, or None for all.

        Returns:
            The rows of `Trace.operators`.
        """
        deciding_index = self._find_deciding_index([trace.summary() for trace in self.traces])
        return self.traces[deciding_index].operators(most)

    def timeline(self, start_s: float = 0.0, end_s: float = inf) -> Timeline:
        """Build one timeline with the GPU streams of every rank.

        Args:
            start_s: The start of the time range, relative to the first event.
            end_s: The end of the time range.

        Returns:
            The events that overlap the range.

        Raises:
            ValueError: If the range is outside the traces.
        """
        prefixed = zip(self._list_labels(), self.traces, strict=True)
        return build_timeline(
            [(f"{label} ", trace._call_tree, trace._steps.busy_until_ns) for label, trace in prefixed]
        ).select_interval(start_s, end_s)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write all ranks to one file for Perfetto.

        Args:
            path: The output file, which is gzipped if its name ends in .gz.

        Returns:
            The path that was written.

        Raises:
            ValueError: If `path` is one of the loaded files.
            TraceError: If a loaded file has changed.
        """
        events = [trace._events for trace in self.traces]
        origin_us = max(each.origin_us for each in events)
        shifts_us = (
            origin_us - each.origin_us + ns / 1000
            for each, ns in zip(events, compute_start_offsets_ns(events), strict=True)
        )
        batches = (trace._read_batches(dict, {}) for trace in self.traces)
        merged = chrome.merge_traces(zip(self._list_labels(), batches, shifts_us, strict=True))
        return chrome.write_trace(
            merged,
            {"displayTimeUnit": "ms", "wincore": CaptureMetadata(merged=True)},
            path,
            [trace.source_path for trace in self.traces],
        )

    def _get_frame_rows(self) -> Sequence[Any]:
        return [{"rank": trace.rank, "file": trace.name, **trace.summary()} for trace in self.traces]
