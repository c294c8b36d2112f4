"""Selects and records a few steady-state steps of an unmodified training loop.

Recording starts at once, because the number of steps is unknown, and pauses if the warm-up is long.
After the recorded steps, as many again are timed with the profiler off to measure its overhead, and
`SlowStepDetector` observes the remainder of the loop.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from math import inf
from threading import get_ident
from time import perf_counter_ns
from types import TracebackType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from wincore_nb import hardware
from wincore_nb._torch import private_api
from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb._torch.used_devices import synchronize_used_devices
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.diagnostics.probes import loaders
from wincore_nb.diagnostics.probes.error_boundary import ProbeErrorBoundary
from wincore_nb.diagnostics.recording.watch_session import last_run, suspend_watch
from wincore_nb.record import Record
from wincore_nb.trace.capture_plan import CapturePlan
from wincore_nb.trace.result import Trace
from wincore_nb.trace.slow_steps import SlowStepDetector
from wincore_nb.trace.step_capture import StepCapture

_SLOW_STEP_NS = 0.5e9  # the profiler's overhead is negligible in a longer step
_FIRST_REVISION_STEP = 16  # counted after the recorded steps; later revisions are at each doubling


class Profile:
    """The context manager that `profile` returns. It can be entered once.

    Entering it raises ValueError if another torch profiler is running. See `profile` for the arguments.
    """

    def __init__(
        self, steps: int | None, warm_up: int | None, on_ready: Callable[[Trace], object] | None
    ) -> None:
        self._plan = CapturePlan(steps, warm_up)
        self._on_ready = on_ready
        self._patches, self._error_boundary = Patches(), ProbeErrorBoundary(self._handle_probe_error)
        self._capture = StepCapture(self._plan, self._error_boundary, self._publish_unless_watched)
        self._session, self._metadata, self._context = self._capture.session, self._capture.metadata, Record()
        self._trace: Trace | None = None
        self._optimizer_id: int | None = None  # the first optimizer to step, which delimits the steps
        self._step_call_depth = self._loader_start_ns = 0
        self._unprofiled_start: tuple[int, int] | None = None  # step count and time when the profiler stopped
        self._epoch: loaders.LoaderEpoch | None = None  # supplies the loader's settings for recommendations
        self._detector: SlowStepDetector | None = None

    @property
    def trace(self) -> Trace:
        """The recorded trace, available once the steps are recorded or the block has ended.

        Raises:
            RuntimeError: If it is not available yet.
        """
        if self._trace is None:
            raise RuntimeError("There is no trace yet. Read profile.trace after the `with` block.")
        return self._trace

    def __enter__(self) -> Profile:
        if self._capture.start_ns:
            raise RuntimeError("A Profile can be entered only once. Call wc.trace.profile() again.")
        if private_api.is_profiler_enabled():
            raise ValueError("Another profiler is running, and torch allows one at a time. Stop it first.")
        error_boundary, patches = self._error_boundary, self._patches
        try:
            for register, action in (
                (register_optimizer_step_pre_hook, self._on_before_optimizer_step),
                (register_optimizer_step_post_hook, self._on_after_optimizer_step),
            ):
                patches.add_undo_callback(
                    register(_create_optimizer_hook(error_boundary("trace", action))).remove
                )
            loaders.add_loader_listener(
                loaders.LoaderListener(
                    error_boundary("trace", self._on_fetch_start), error_boundary("trace", self._on_fetch_end)
                ),
                patches,
            )
            patches.add_undo_callback(self._session.disable_in_forked_child)
            self._session.line_tracer.suspend_during_compilation(error_boundary, patches)
            self._session.block_other_profilers(patches)
            self._capture.start()
        except BaseException:
            self._tear_down()
            raise
        return self

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._tear_down()
            # After an exception, a trace is useful only if it contains a complete step.
            should_publish = (
                error is None or self._capture.recorded_steps or isinstance(error, KeyboardInterrupt)
            )
            if should_publish and not self._error_boundary.is_disabled("trace"):
                with suspend_watch():
                    if self._trace is None:
                        self._publish_trace()
                    else:
                        self._revise_trace(self._trace)
        except Exception:
            if error is None:  # otherwise CUDA has failed, and the user's exception is more informative
                raise

    def _tear_down(self) -> None:
        with defer_interrupts():
            try:
                self._capture.stop()
            finally:
                self._patches.undo()

    def _handle_probe_error(self, probe: str, error: Exception) -> None:
        with suppress(Exception):  # report the original error, not one from stopping
            self._capture.stop()
        warnings.warn(f"Tracing failed, and the code continues without it: {error!r}", stacklevel=1)

    def _on_fetch_start(self, source: object) -> bool:
        """Record the start of `iter(loader)` or of a batch fetch, and return whether to report its end."""
        self._loader_start_ns = perf_counter_ns()
        if not isinstance(source, DataLoader):
            self._capture.record_fetch(self._loader_start_ns)
        if self._detector and isinstance(source, DataLoader):
            self._detector.begins_epoch = True
        return self._session.is_open or self._detector is not None

    def _on_fetch_end(self, loader: object, iterator: Any) -> None:
        """Record the creation of a loader's iterator, and adapt the warm-up to its workers."""
        if not isinstance(loader, DataLoader):  # a batch, which only the loader's usage meter measures
            return
        if self._session.is_collecting:
            self._session.loader_starts.append((self._loader_start_ns, perf_counter_ns()))
        if self._capture.completed_steps or not hasattr(iterator, "_index_sampler"):
            return
        self._epoch = loaders.LoaderEpoch(iterator)
        self._context.start.update(
            cores=hardware.count_usable_cores(), spawns_workers=hardware.get_start_method() != "fork"
        )
        self._plan.adapt_to_loader(loader)

    def _on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._capture.updated_tensor_count += sum(len(group["params"]) for group in optimizer.param_groups)
        if self._optimizer_id is None:
            devices = (each.device.type for group in optimizer.param_groups for each in group["params"])
            self._metadata.accelerator = next((name for name in devices if name not in ("cpu", "meta")), None)
        self._optimizer_id = self._optimizer_id or id(optimizer)
        # A subclass's step may call its parent's.
        self._step_call_depth += id(optimizer) == self._optimizer_id

    def _on_after_optimizer_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) != self._optimizer_id:
            return
        self._step_call_depth -= 1
        if self._step_call_depth:
            return
        self._capture.completed_steps += 1
        if self._session.is_open:
            self._end_recorded_step()
        elif self._detector:
            self._end_unrecorded_step(self._detector)
        if not self._session.is_open and self._detector is None:
            self._start_detector()

    def _start_detector(self) -> None:
        steps = self._capture.recorded_steps[-self._plan.target_step_count :]
        start_ns = steps[0].start_ns if steps else 0
        lines = {
            line for time_ns, line in self._session.line_tracer.line_changes if line and time_ns >= start_ns
        }
        self._detector = SlowStepDetector([(step.end_ns - step.start_ns) / 1e9 for step in steps], lines)
        self._patches.add_undo_callback(self._detector.stop)
        self._detector.start()
        if self._unprofiled_start:  # exclude the time of this method
            self._unprofiled_start = self._capture.completed_steps, perf_counter_ns()

    def _end_unrecorded_step(self, detector: SlowStepDetector) -> None:
        """Time a step that ran with the profiler off, and publish or revise the trace when it is due."""
        if (
            self._unprofiled_start
            and self._capture.completed_steps == self._unprofiled_start[0] + self._plan.target_step_count
        ):
            synchronize_used_devices()
            self._metadata.plain_step_us = (
                (perf_counter_ns() - self._unprofiled_start[1]) / self._plan.target_step_count / 1000
            )
            detector.end_step()
            self._publish_unless_watched()
        else:
            detector.end_step()
            if (
                self._trace
                and detector.step_count >= _FIRST_REVISION_STEP
                and detector.step_count.bit_count() == 1
            ):
                self._revise_trace(self._trace)
        detector.begin_step()

    def _end_recorded_step(self) -> None:
        """Store the step. After the last one, publish the trace or start timing unprofiled steps."""
        self._capture.end_step()
        if self._session.is_open:
            return
        last_step = self._capture.recorded_steps[-1]
        if last_step.end_ns - last_step.start_ns > _SLOW_STEP_NS:
            self._publish_unless_watched()
        else:
            self._unprofiled_start = self._capture.completed_steps, perf_counter_ns()

    def _publish_unless_watched(self) -> None:
        if not _is_watched():  # a watch would count the time of publishing as part of a step
            self._publish_trace()

    def _publish_trace(self) -> None:
        """Build the trace from the recording and pass it to `on_ready`."""
        if _is_watched():
            self._metadata.notes.append("A watch was active, so the trace includes its probes.")
        self._update_loader_fact()
        self._metadata.slow_steps = self._detector.get_slow_steps() if self._detector else None
        gzipped_trace = self._session.export_window(self._capture.select_window(), self._metadata)
        self._trace = Trace.read(lambda: io.BytesIO(gzipped_trace), "", inf, self._context)
        if self._on_ready:
            self._on_ready(self._trace)

    def _update_loader_fact(self) -> None:
        if self._epoch:
            self._context.facts["loader"] = self._epoch.settings

    def _revise_trace(self, trace: Trace) -> None:
        """Add the steps since `trace` was published, and call `on_ready` again if they change its finding."""
        self._update_loader_fact()
        if self._detector and trace._update_slow_steps(self._detector.get_slow_steps()) and self._on_ready:
            self._on_ready(trace)


def _is_watched() -> bool:
    return (run := last_run()) is not None and run.state in ("running", "paused")


def _create_optimizer_hook(action: Callable[[Optimizer], None]) -> Callable[..., None]:
    """Return an optimizer hook that calls `action` on the current thread only, and not while compiling."""
    thread_id = get_ident()  # the profiler records only this thread, and must be stopped from it

    @skip_dynamo
    def call_action(optimizer: Optimizer, *_: object) -> None:
        if not is_dynamo_compiling() and get_ident() == thread_id:
            action(optimizer)

    return call_action


def profile(
    steps: int | None = None, warm_up: int | None = None, on_ready: Callable[[Trace], object] | None = None
) -> Profile:
    """Profile a few optimizer steps of a `with` block. The remaining steps run without the profiler.

    If no optimizer steps, each DataLoader batch counts as a step. With no loader either, the block is
    traced as a whole.

    Args:
        steps: The number of steps to record. The default is 5, rounded up to a multiple of the
            DataLoader's workers, and fewer if the steps are very large.
        warm_up: The number of steps to skip first. The default is 3, or enough to drain the prefetch
            queue of a DataLoader with workers.
        on_ready: Called with the trace as soon as it is available, and again if occasional slow steps
            later in the block change its finding.

    Returns:
        A context manager whose `trace` attribute holds the result.

    Raises:
        ValueError: If `steps` is not an int of at least 1, or `warm_up` is not an int of at least 0.
    """
    return Profile(steps, warm_up, on_ready)
