"""Combines the files of a distributed job's ranks into one run, which can be refreshed while they grow."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wincore_nb.diagnostics.rules.rank_merge import merge_rank_issues
from wincore_nb.diagnostics.rules.stragglers import get_straggler_rank
from wincore_nb.diagnostics.rules.time_breakdown import WARM_UP_STEPS
from wincore_nb.diagnostics.runs.run import Run
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.diagnostics.runs.status import RunState, Status, build_status, infer_unclosed_state
from wincore_nb.record import Entry, Event, Record, RunFileError, run_directory
from wincore_nb.record.format import SIGNATURE
from wincore_nb.record.ranks import RANK_PHASES, WAIT_INDEX, RankTimes, compute_own_seconds
from wincore_nb.record.reader import RunFileReader
from wincore_nb.record.step_index import FileStepIndex
from wincore_nb.results.formatting import format_list

if TYPE_CHECKING:
    import pandas as pd

STOP_DIRECTORY_NAME = "stop"

_MAX_EAGER_WORLD_SIZE = 8  # in a job up to this size, the rules evaluate every rank
_MAX_EVALUATED_RANKS = 16
_MAX_WORLD_SIZE = 2**16
_MAX_NOTES_PER_KIND = 3
# The job's state is the first of these that any rank has.
_STATE_PRECEDENCE: tuple[RunState, ...] = (
    "running",
    "failed",
    "unfinished",
    "interrupted",
    "stopped",
    "finished",
)


def write_stop_request(directory: Path) -> None:
    """Ask the ranks that record into `directory` to stop. recording/distributed_stop.py has the protocol."""
    (directory / STOP_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)


class _RankFile:
    """What has been read from one rank's file. `data` is None unless the rules evaluate this rank."""

    def __init__(self, file: Path) -> None:
        self.reader = RunFileReader(file)
        self.first_events: dict[str, dict[str, Any]] = {}  # by kind
        self.data: RunData | None = None

    def get_state(self) -> RunState:
        end: Any = self.first_events.get("end")
        return end["state"] if end else infer_unclosed_state(self.first_events["start"], self.reader.file)


class DistributedRun(Run):
    """The run of all ranks of a job.

    Charts and DataFrames show the lowest rank. Issues, the bottleneck report and `rank_frame` cover all
    ranks. With more than eight ranks, each is timed and checked for NaN, but the other rules evaluate only
    the lowest rank, a straggler and the origin of a NaN.

    Args:
        directory: The run directory, which need not exist yet.
        world_size: The number of ranks, if it is known before any has written its file.
        name: The name to show until a rank has written its file.

    Attributes:
        times: The phase times of every rank, or None until a rank has written its file.
    """

    path: Path

    def __init__(self, directory: Path, world_size: int = 0, name: str | None = None) -> None:
        self.path, self.world_size = directory, world_size
        self.rank_times: RankTimes | None = None
        self._name = name
        self._rank_files: dict[int, _RankFile] = {}
        self._read_errors: dict[int, str] = {}  # by rank
        self._lock = threading.RLock()
        self._state_override: RunState | None = None
        self.refresh()

    def stop(self) -> None:
        """Ask all ranks to end their watched code at the same step.

        Raises:
            OSError: The run directory is not writable.
        """
        write_stop_request(self.path)

    def mark_ended(self, state: RunState | None) -> None:
        """Set the job's end state. The launcher calls this, because a killed rank writes no end event.

        Args:
            state: The end state. With None, it comes from the rank files, or is "finished" if there are none.
        """
        if state is None and not (self._rank_files or run_directory.list_rank_files(self.path)):
            state = "finished"
        self._state_override = state
        self.refresh()

    def refresh(self) -> None:
        """Read what the ranks have written since the last call, and evaluate the rules again."""
        with self._lock, np.errstate(all="ignore"):
            for rank, file in run_directory.list_rank_files(self.path).items():
                rank_file = self._rank_files.get(rank) or _RankFile(file)
                if not rank and rank not in self._rank_files:  # indexed as it is read, so that no zoom waits
                    self.step_index = FileStepIndex(rank_file.reader)
                try:
                    if "end" not in rank_file.first_events and rank not in self._read_errors:
                        self._read_new_entries(rank, rank_file)
                except (RunFileError, KeyError, TypeError, IndexError) as error:
                    self._read_errors[rank] = str(error)
            self._record_and_status = self._evaluate_job()

    def _read_new_entries(self, rank: int, rank_file: _RankFile) -> None:
        reader = rank_file.reader
        if not reader.read_bytes and reader.file.stat().st_size <= len(SIGNATURE):
            return  # the rank is still opening its file
        for entry in reader.read_new_entries():
            if isinstance(entry, Event):
                rank_file.first_events.setdefault(entry.kind, entry.data)
                if entry.kind == "start":
                    self._register_rank(rank, rank_file, entry.data.get("world_size", 1))
                elif entry.kind == "fact" and self.rank_times:
                    self.rank_times.add_facts(rank, entry.data)
            elif entry.table.kind == "steps" and self.rank_times:
                self.rank_times.add_rows(rank, entry)
            if rank_file.data:
                rank_file.data.add_entry(entry)

    def _register_rank(self, rank: int, rank_file: _RankFile, world_size: int) -> None:
        if self.rank_times is None:
            highest_rank = max(run_directory.list_rank_files(self.path))
            self.world_size = min(_MAX_WORLD_SIZE, max(self.world_size, world_size, highest_rank + 1))
            self.rank_times = RankTimes(self.world_size, WARM_UP_STEPS)
        if rank >= self.world_size:
            raise RunFileError(
                f"{rank_file.reader.file} belongs to rank {rank}, but the world size is {self.world_size}."
            )
        self._rank_files[rank] = rank_file
        rank_file.data = RunData() if self.world_size <= _MAX_EAGER_WORLD_SIZE else None

    def _get_data_by_rank(self) -> dict[int, RunData]:
        """Return the data of the ranks that the rules evaluate."""
        return {rank: rank_file.data for rank, rank_file in self._rank_files.items() if rank_file.data}

    def _load_rank_data(self, rank: int) -> RunData | None:
        """Start evaluating the rules on `rank`. Return None if that would exceed `_MAX_EVALUATED_RANKS`."""
        rank_file = self._rank_files[rank]
        if rank_file.data is None and len(self._get_data_by_rank()) < _MAX_EVALUATED_RANKS:
            rank_file.data = RunData()
            for entry in rank_file.reader.replay_entries():
                rank_file.data.add_entry(entry)
        return rank_file.data

    def _find_nan_origin_ranks(self, times: RankTimes) -> list[int]:
        """Return the ranks that had the earliest NaN, or an empty list if all or none did."""
        first_steps = times.first_nan_loss_steps.copy()
        for rank, rank_file in self._rank_files.items():
            finding_step = rank_file.first_events.get("finding", {}).get("step", np.inf)
            first_steps[rank] = min(first_steps[rank], finding_step)
        ranks = np.flatnonzero(first_steps == first_steps.min()).tolist()
        return ranks if np.isfinite(first_steps.min()) and len(ranks) < len(self._rank_files) else []

    def _evaluate_job(self) -> tuple[Record, Status]:
        """Return the lowest rank's record, and the status of the whole job."""
        times = self.rank_times
        lowest_data = self._load_rank_data(min(self._rank_files)) if self._rank_files else None
        notes = [f"Rank {rank} is excluded. {message}" for rank, message in self._read_errors.items()]
        del notes[_MAX_NOTES_PER_KIND:]
        if lowest_data is None or times is None:
            empty_data = RunData()
            empty_data.add_entry(Event("start", {"id": self.path.name, "name": self._name}))
            status = build_status(empty_data, self._state_override or "running")
            return empty_data.record, replace(status, notes=notes)

        job_issues = lowest_data.rule_engine.evaluate_job(times)
        straggler_rank = get_straggler_rank(job_issues)
        nan_ranks = self._find_nan_origin_ranks(times)
        for rank in (*nan_ranks[:1], straggler_rank):
            if rank is not None:
                self._load_rank_data(rank)
        data_by_rank = self._get_data_by_rank()
        if straggler_rank is not None and straggler_rank in data_by_rank:
            pacing_rank = straggler_rank
        else:  # the rank that waits least is the slowest, so its wait is the communication time itself
            waits_s = np.nan_to_num(times.get_overall_means()[:, WAIT_INDEX], nan=np.inf)
            pacing_rank = min(data_by_rank, key=waits_s.__getitem__)
        issues_by_rank = {rank: data.rule_engine.get_issues() for rank, data in data_by_rank.items()}
        issues = merge_rank_issues(issues_by_rank, job_issues, nan_ranks, pacing_rank, self.world_size)
        report = data_by_rank[pacing_rank].rule_engine.build_bottleneck_report()

        rank_states = {rank: rank_file.get_state() for rank, rank_file in self._rank_files.items()}
        state = self._state_override or min(rank_states.values(), key=_STATE_PRECEDENCE.index)
        status = build_status(lowest_data, state, issues_and_report=(issues, report), rank_times=times)
        notes_by_topic = {
            topic: text for data in data_by_rank.values() for topic, text in data.record.notes.items()
        }
        return lowest_data.record, replace(
            status,
            samples_per_s=status.samples_per_s and status.samples_per_s * self.world_size,
            ranks=self.world_size,
            notes=[*self._describe_rank_failures(rank_states, state), *notes, *notes_by_topic.values()],
        )

    def _describe_rank_failures(self, rank_states: dict[int, RunState], job_state: RunState) -> list[str]:
        """Return notes on the ranks that failed, were killed, or wrote no file."""
        notes = [
            f"Rank {rank} ended with {error}"
            for rank, rank_file in sorted(self._rank_files.items())
            if (error := rank_file.first_events.get("end", {}).get("error"))
        ][:_MAX_NOTES_PER_KIND]
        killed_ranks = sorted(rank for rank, state in rank_states.items() if state == "unfinished")
        if killed_ranks and not self._state_override:
            notes.append(f"{format_list('Rank', killed_ranks)} ended without closing the run.")
        missing_ranks = sorted({*range(self.world_size)} - {*rank_states, *self._read_errors})
        if missing_ranks and job_state != "running":
            notes.append(
                f"The run directory has no file of {format_list('rank', missing_ranks)}. "
                "Check that all machines share the directory."
            )
        return notes

    @contextmanager
    def lock_record(self) -> Iterator[tuple[Record, Status]]:
        with self._lock:
            yield self._record_and_status

    def _read_entries(self) -> Iterator[Entry]:
        return (
            self._rank_files[min(self._rank_files)].reader.replay_entries() if self._rank_files else iter(())
        )

    def rank_frame(self) -> pd.DataFrame:
        """Convert the per-rank timings to a DataFrame.

        Returns:
            A row per rank, with its mean seconds per step in each phase, `own_s` (the step time excluding the
            wait for other ranks), its latest step and its memory use.
        """
        import pandas as pd

        with self._lock:
            times = self.rank_times or RankTimes(0, 0)
            means_s = times.get_overall_means()
            frame = pd.DataFrame(means_s, columns=[f"{phase}_s" for phase in RANK_PHASES]).rename_axis("rank")
            return frame.assign(own_s=compute_own_seconds(means_s), **times.latest).reset_index()
