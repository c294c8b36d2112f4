"""The interface through which probes reach the watch that owns them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wincore_nb.diagnostics.recording.metrics import MetricSource


@dataclass(frozen=True, kw_only=True)
class ProbeHost:
    """What a `ProbeManager` needs from its watch. Any thread may call the callbacks.

    Attributes:
        started_s: The `perf_counter()` value at the start of the run.
        is_distributed: Whether this process is one of several ranks.
        add_note: Adds a note to the run, once per topic. Takes the topic and the text.
        report_error: Reports that a probe was disabled. Takes the probe's name and the exception.
        get_background_cpu_s: Returns the CPU time used so far by the watch's background threads.
        on_bad_batch: Receives the batch of each step that `on_nan` skips.
        metrics: Receives the metrics that probes capture.
        guard_overheads_s: The time that the NaN guard added to each step, until it is added to a row.
    """

    started_s: float
    is_distributed: bool
    add_note: Callable[[str, str], None]
    report_error: Callable[[str, Exception], None]
    get_background_cpu_s: Callable[[], float]
    on_bad_batch: Callable[[Any], None]
    metrics: MetricSource
    guard_overheads_s: deque[float] = field(default_factory=deque)
