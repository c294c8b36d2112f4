"""Moves the entries of a run from their sources to its record, its rules and its file."""

from __future__ import annotations

import logging
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from wincore_nb import __version__, hardware
from wincore_nb._utils.epoch_variable import find_loop_epoch
from wincore_nb._utils.periodic_thread import PeriodicThread, run_callbacks
from wincore_nb.diagnostics.recording import rank_info
from wincore_nb.diagnostics.recording.hardware_sampler import HardwareSampler
from wincore_nb.diagnostics.recording.metrics import MetricPosition, MetricSource, ScalarReader
from wincore_nb.diagnostics.runs.run_cache import save_run_cache
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.diagnostics.runs.run_summary import summarize_run
from wincore_nb.diagnostics.runs.status import RunState, Status, build_status
from wincore_nb.record import Entry, Event, Record, Rows, run_directory
from wincore_nb.record.redaction import describe_exception, redact_event
from wincore_nb.record.writer import RunFileWriter
from wincore_nb.results.formatting import sanitize_text

_TICK_INTERVAL_S = 1.0
_INITIAL_TICK_INTERVALS_S = (0.0, 0.5, 0.75)  # shorter, so that the first chart appears early
_FIRST_STEPS_POLL_S, _MAX_FIRST_STEPS_POLLS = 0.025, 10
# Python sets the pace of a fast loop, so each tick and hardware sample delays it by holding the GIL.
_MIN_FAST_STEPS_PER_S, _FAST_LOOP_INTERVAL_FACTOR = 20, 2
_MIN_FAST_LOOP_TICKS = 4  # the first verdicts need the early samples
_MAX_IDLE_TICKS = 4  # after this many, tick callbacks are skipped until training resumes
_MAX_NOTE_LENGTH = 400


class EntrySource(Protocol):
    """Produces entries for a run."""

    def collect(self, final: bool) -> list[Entry]:
        """Return the entries that are new since the last call. Only the `final` call may wait for a GPU."""


class TrainingProgress(Protocol):
    """What a `RunWriter` needs to know about the training loop. Any thread may call these methods."""

    def is_active(self) -> bool:
        """Return whether training may be running. If not, hardware sampling and view updates pause."""

    def get_last_step(self) -> int:
        """Return the default step for logged metrics."""

    def get_last_epoch(self) -> int | None:
        """Return the epoch of that step, or None if it is unknown."""

    def count_remaining_samples(self) -> int | None:
        """Return the number of samples left in the epoch, or None if it is unknown."""


class RunWriter:
    """Owns the record, the file and the background threads of a run that is being recorded.

    Every 1 to 2 s, the flush thread collects entries from the sources, flushes the file and runs the tick
    callbacks. The constructor creates the file and writes the start event.

    Args:
        name: The name of the run.
        save: Whether to write a run file.
        **settings: Additional keys of the start event.

    Attributes:
        started_s: The `perf_counter()` value at the start of the run.
        lock: Guards the record, the rules and `file_writer`.
        bad_batch: The first batch whose step `on_nan` skipped.
    """

    def __init__(self, name: str | None, save: bool = True, **settings: object) -> None:
        self.started_s = time.perf_counter()
        self.lock = threading.RLock()
        self.rank_info = rank_info.get_rank_info()
        self.file_writer = RunFileWriter(self._report_disk_error)
        self.scalar_reader = ScalarReader()
        self.state: RunState = "running"
        self.bad_batch: object = None
        self._data = RunData()
        self._progress: TrainingProgress | None = None
        self.metrics = MetricSource(self.scalar_reader, self._get_metric_position, self.add_note)
        self._sampler = HardwareSampler(self.started_s, self._is_active, self.report_probe_error)
        self._sources: dict[str, EntrySource] = {"hardware": self._sampler, "metrics": self.metrics}
        self._tick_callbacks: list[Callable[[], None]] = []
        self._callback_thread_id: int | None = None  # of the flush thread, while it runs the tick callbacks
        self._idle_tick_count = self._training_tick_count = self._last_tick_step = 0
        self._pending_notes: deque[Event] = deque()
        self._note_topics: set[str] = set()
        self._pid = os.getpid()
        self._flush_thread = PeriodicThread(
            "wincore-flush",
            self._run_tick,
            _TICK_INTERVAL_S,
            initial_intervals_s=_INITIAL_TICK_INTERVALS_S,
            on_start=self._wait_for_first_steps,
        )
        self._write_start_event(name, save, settings)

    def _write_start_event(self, name: str | None, save: bool, settings: dict[str, object]) -> None:
        run_id = rank_info.resolve_run_id(name, self.rank_info) if save else run_directory.create_run_id(name)
        if run_id is None:
            run_id = run_directory.create_run_id(name)
            self.add_note(
                "ranks",
                "Each rank is recording a separate run. To combine them, set WINCORE_RUN_ID to the same "
                "value on all ranks.",
            )
        start_data = {
            "id": run_id,
            "name": name,
            **self.rank_info._asdict(),
            "started": time.time(),
            "version": __version__,
            "process": hardware.get_process_identity(),
            "cores": hardware.count_usable_cores(),
            "spawns_workers": hardware.get_start_method() != "fork",
            **settings,
        }
        if save:
            self.file_writer.open(lambda: run_directory.create_run_file(run_id, self.rank_info.rank))
        self.add_entry(Event("start", start_data))
        self.file_writer.flush()

    @property
    def directory(self) -> Path | None:
        """The run directory, or None if the run is not saved."""
        return self.file_writer.path and self.file_writer.path.parent

    @property
    def is_closed(self) -> bool:
        """Whether the end event has been written."""
        return self._data.record.end is not None

    def start(self, progress: TrainingProgress | None = None) -> None:
        """Start the sampler and flush threads. Without `progress`, training counts as always active."""
        self._progress = progress
        self._sampler.start()
        self._flush_thread.start()

    def add_source(self, name: str, source: EntrySource) -> None:
        """Collect entries from `source` until it raises. `name` identifies it in the resulting note."""
        self._sources[name] = source

    def add_tick_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` on the flush thread after each flush, until it raises."""
        self._tick_callbacks.append(callback)

    def add_note(self, topic: str, text: str) -> None:
        """Show `text` in every view of the run, once per `topic`. Any thread may call this."""
        if topic not in self._note_topics:
            self._note_topics.add(topic)
            note = Event("note", {"topic": topic, "text": sanitize_text(text, _MAX_NOTE_LENGTH)})
            self._pending_notes.append(note)

    def report_probe_error(self, probe_name: str, error: Exception) -> None:
        """Add a note that `error` disabled a probe, and log the traceback at level DEBUG."""
        logging.getLogger("wincore_nb").debug("The %s probe failed.", probe_name, exc_info=error)
        if isinstance(error, NotImplementedError):  # a known limit; record/redaction.py matches this wording
            text = f"The {probe_name} is not recorded: {error}."
        else:
            text = f"The {probe_name} probe was disabled by {describe_exception(error)}. Training continues."
        self.add_note(probe_name, text)

    def _report_disk_error(self, error: OSError) -> None:
        self.add_note(
            "disk",
            f"This run is not being saved: {error.strerror or error}. Training continues, and the latest "
            "steps stay in memory. Free disk space, or set WINCORE_RUNS to a writable directory.",
        )

    def set_paused(self, is_paused: bool) -> None:
        """Set the state that views show. This does not pause training; `TrainingControl` does."""
        with self.lock:
            if not self.is_closed:
                self.state = "paused" if is_paused else "running"

    def store_bad_batch(self, batch: object) -> None:
        """Store `batch` if it is the first bad batch. Later ones may only be consequences of the first."""
        if self.bad_batch is None:
            self.bad_batch = batch

    def log_metric(self, name: str, value: object, step: int | None) -> None:
        """Queue a value of the metric `name`. If `step` is None, use the latest step."""
        self.metrics.add_logged_value(name, value, step)

    def _get_metric_position(self) -> MetricPosition:
        progress = self._progress
        step, epoch = (progress.get_last_step(), progress.get_last_epoch()) if progress else (0, None)
        if epoch is None:
            epoch = find_loop_epoch()
        return MetricPosition(
            step, math.nan if epoch is None else epoch, time.perf_counter() - self.started_s
        )

    def collect_entries(self, final: bool = False) -> None:
        """Add every entry that is ready to the record. With `final`, also wait for pending GPU values."""
        with self.lock:
            for name, source in list(self._sources.items()):
                try:
                    for entry in source.collect(final):
                        self.add_entry(entry)
                except Exception as error:
                    del self._sources[name]
                    self.report_probe_error(name, error)
            while self._pending_notes:
                self.add_entry(self._pending_notes.popleft())

    def add_entry(self, entry: Entry) -> None:
        """Append `entry` to the file and the record. After `start`, the caller must hold `lock`."""
        if isinstance(entry, Event):
            entry = redact_event(entry)
        self.file_writer.append(entry)
        self._data.add_entry(entry)

    @contextmanager
    def lock_record(self) -> Iterator[Record]:
        """Bring the record up to date, and yield it while holding `lock`."""
        with self.lock:
            # A tick has just collected, and the few steps since would run every rule a second time.
            if threading.get_ident() != self._callback_thread_id:
                self.collect_entries()
            yield self._data.record

    def preview_row(self, row: Rows) -> None:
        """Evaluate the rules on an incomplete step row, without recording it. Call inside `lock_record`."""
        self._data.rule_engine.preview_row(row)

    def get_alert_threshold(self, table_key: str, column: Literal["loss", "grad_norm"]) -> float:
        """Return the value of `column` above which a rule may report an issue. This needs no lock."""
        return self._data.rule_engine.get_alert_threshold(table_key, column)

    def get_background_cpu_s(self) -> float:
        """Return the CPU time that the flush and sampler threads have used."""
        return self._flush_thread.cpu_time_s + self._sampler.cpu_time_s

    def get_status(self) -> Status:
        """Return the status of the entries collected so far."""
        with self.lock:
            remaining_samples = self._progress.count_remaining_samples() if self._progress else None
            return build_status(self._data, self.state, remaining_samples)

    def read_entries(self) -> Iterator[Entry]:
        """Return a snapshot of all entries, at full resolution."""
        with self.lock_record():
            return self.file_writer.read_entries()

    def _is_active(self) -> bool:
        return (progress := self._progress) is None or progress.is_active()

    def _wait_for_first_steps(self) -> None:
        """Delay the first tick until a chart has a line to draw, for at most 0.25 s."""
        for _ in range(_MAX_FIRST_STEPS_POLLS):
            is_stopped, progress = self._flush_thread.wait_for_stop(_FIRST_STEPS_POLL_S), self._progress
            if is_stopped or (progress and progress.get_last_step() > 1):
                return

    def _run_tick(self) -> None:
        with self.lock_record():
            self.file_writer.flush()
        self._idle_tick_count = 0 if self._is_active() else self._idle_tick_count + 1
        if self._idle_tick_count < _MAX_IDLE_TICKS:
            self._callback_thread_id = threading.get_ident()
            run_callbacks(self._tick_callbacks, partial(self.report_probe_error, "live view"))
            self._callback_thread_id = None
        self._update_intervals()

    def _update_intervals(self) -> None:
        step = progress.get_last_step() if (progress := self._progress) else 0
        previous_step, self._last_tick_step = self._last_tick_step, step
        is_fast = step - previous_step > _MIN_FAST_STEPS_PER_S * self._flush_thread.interval_s
        self._training_tick_count += step != previous_step  # a cell may spend seconds before its first step
        is_past_start = self._training_tick_count >= _MIN_FAST_LOOP_TICKS
        factor = _FAST_LOOP_INTERVAL_FACTOR if is_fast and is_past_start else 1
        self._flush_thread.interval_s = factor * _TICK_INTERVAL_S
        self._sampler.scale_interval(factor)

    def close(self, state: RunState, error: BaseException | None = None) -> None:
        """Stop the threads, collect the remaining entries, and write the end event with `state` and `error`.

        This does nothing if the writer is closed, in a forked child, or during interpreter shutdown.
        """
        if self.is_closed or os.getpid() != self._pid or sys.is_finalizing():
            return
        self._flush_thread.stop()
        self._sampler.stop()
        self._flush_thread.join()
        with self.lock:
            self.collect_entries(final=True)
            self._sources.clear()
            self._tick_callbacks.clear()
            self.state, self._progress = state, None
            status = self.get_status()
            end_data = {
                "state": state,
                "time": time.perf_counter() - self.started_s,
                "error": None if error is None else describe_exception(error),
                "summary": summarize_run(self._data.record, status),
            }
            self.file_writer.flush()  # puts the end event in its own block, which `list_runs` reads quickly
            self.add_entry(Event("end", end_data))
            self.file_writer.close()
            self.collect_entries()  # closing the file may have added a note
            if self.rank_info.world_size == 1 and (step_index := self.file_writer.step_index):
                save_run_cache(step_index.reader.file, self._data.record, self.get_status(), step_index)
