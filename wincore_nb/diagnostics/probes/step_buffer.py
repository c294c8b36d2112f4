"""The raw measurements of one step, and the codes of the phases that it passes through."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from math import isnan, nan
from typing import TYPE_CHECKING, Any

from wincore_nb.record.schema import PHASES

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.async_readback import CudaClock
    from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo

# A code for each phase in the schema, and for the states that are not phases of a step. They are plain ints
# because every module call compares them. Only in codes up to VALIDATION can a forward pass start.
_STATES = ("loader_start", "graph", "probe", "idle", "checkpoint", "unsplit")
PHASE_CODES = {
    name: code
    for code, name in enumerate(dict.fromkeys(("other", "no_grad", "validation", *PHASES, *_STATES)))
}
OTHER = PHASE_CODES["other"]
NO_GRAD = PHASE_CODES["no_grad"]  # a forward pass without gradients: forward if it recurs, else validation
VALIDATION = PHASE_CODES["validation"]
DATA = PHASE_CODES["data"]
H2D = PHASE_CODES["h2d"]
FORWARD = PHASE_CODES["forward"]
BACKWARD = PHASE_CODES["backward"]
COMMUNICATION = PHASE_CODES["communication"]
OPTIMIZER = PHASE_CODES["optimizer"]
LOADER_START = PHASE_CODES["loader_start"]  # `iter(loader)`, its first batch, and each spawned worker's first
GRAPH = PHASE_CODES["graph"]  # a CUDA graph replay, whose phases cannot be separated
PROBE = PHASE_CODES["probe"]  # computing gradient norms
IDLE = PHASE_CODES["idle"]  # paused, or between cells
CHECKPOINT = PHASE_CODES["checkpoint"]
UNSPLIT = PHASE_CODES["unsplit"]  # GPU time between two events that span several phases

# States whose time is accounted separately even when no CUDA events delimit them.
_SEPARATE_STATES = (NO_GRAD, VALIDATION, LOADER_START, PROBE, IDLE, CHECKPOINT)

# The start of a phase: (phase code, host time, CUDA event or None). A named tuple would cost the training
# thread several times as much to create.
type Mark = tuple[int, float, Any]


class StepBuffer:
    """What the training thread records between two optimizer steps, for `RowBuilder` to convert to a row.

    A "handle" comes from `AsyncReadback`, and is readable once `events` and `end_event` have completed.

    Attributes:
        marks: The start of each phase. In a closed buffer, the last mark is the end.
        clock: The source of CUDA events, or None if the host clock times the step.
        events: Events of copies from devices that `clock` does not cover.
        queued_count: The `ScalarQueue.readable_count` that its handles from the fast path need.
        losses: For each loss, its handle and whether it may include the loss scale.
        optimizer_info: The optimizer whose step closed the buffer. If None, the buffer's measurements carry
            over to the next row.
        has_phases: False if marks are missing, or another device's clock timed them.
        backlog_s: The time from the buffer's start to the end of its backward pass, if the GPU had not
            reached the buffer's first event by then.
        loader_samples: The number of samples fetched from DataLoaders.
        module_samples: The number of samples passed to the model, for loops without a DataLoader.
        gradients: Parameter ids, and the handles of vectors that hold their gradient norms in that order.
        lr: The learning rate's handle.
        scale: The loss scale's handle.
        skipped: The handle of a skipped-step flag. It is True until a `GradScaler` runs the optimizer.
        columns: The handles of values that probes have set, by column name.
        overhead_s: The time spent in probes.
        sync_s: The time that the host was blocked on the GPU.
        untimed_s: The step's host time before the first mark, if it began on the fast path without an event.
    """

    # Defaults are class attributes, so that creating a buffer assigns as little as possible.
    optimizer_info: OptimizerInfo | None = None
    has_phases = True
    backlog_s = overhead_s = sync_s = untimed_s = 0.0
    backward_count = loader_samples = queued_count = 0
    module_samples: int | None = None
    gradients: tuple[list[int], list[Any]] | None = None
    lr: Any = None
    scale: Any = None
    skipped: Any = 0.0
    columns: Mapping[str, Any] = {}

    def __init__(self, first_mark: Mark, clock: CudaClock | None) -> None:
        self.marks = [first_mark]
        self.clock = clock
        self.events: list[Any] = []
        self.losses: list[tuple[Any, bool]] = []

    @property
    def end_s(self) -> float:
        """The host time at which the buffer was closed."""
        return self.marks[-1][1]

    @property
    def end_event(self) -> Any:
        """The CUDA event recorded when the buffer was closed."""
        return self.marks[-1][2]

    def add_durations(self, seconds: list[float]) -> float:
        """Add the buffer's durations to `seconds`, by phase code. On a GPU, `end_event` must have completed.

        Returns:
            A lower bound on how far the GPU lagged behind the host, or NaN unless every mark has an event.
        """
        marks = self.marks
        if self.clock is None:
            for (phase, start_s, _), (_, end_s, _) in pairwise(marks):
                seconds[phase] += end_s - start_s
            return nan
        seconds[UNSPLIT] += self.untimed_s
        lag_s, min_lag_s, max_lag_s = 0.0, 0.0, self.backlog_s
        timed_indices = [index for index, (_, _, event) in enumerate(marks) if event is not None]
        for first, last in pairwise(timed_indices):
            (phase, start_s, start_event), (_, end_s, end_event) = marks[first], marks[last]
            gpu_s = max(0.0, start_event.elapsed_time(end_event) / 1000)
            self.clock.free_events.append(start_event)  # not the last event, which starts the next buffer
            if last == first + 1:
                seconds[phase] += gpu_s
                lag_s += gpu_s - (end_s - start_s)
                min_lag_s = min(min_lag_s, lag_s)
                max_lag_s = max(max_lag_s, lag_s - min_lag_s)
                continue
            lag_s = nan
            for (phase, start_s, _), (_, end_s, _) in pairwise(marks[first : last + 1]):
                if phase in _SEPARATE_STATES:  # it began before timing was enabled, so use the host's time
                    separate_s = min(gpu_s, end_s - start_s)
                    seconds[phase] += separate_s
                    gpu_s -= separate_s
            seconds[UNSPLIT] += max(gpu_s, 1e-12)  # nonzero, since it also flags the step as not split
        return max_lag_s if self.has_phases and len(marks) > 2 and not isnan(lag_s) else nan
