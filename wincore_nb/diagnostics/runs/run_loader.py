"""Loads saved runs and other tools' logs, and evaluates them with the same rules as live runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from wincore_nb.diagnostics.runs.distributed_run import DistributedRun
from wincore_nb.diagnostics.runs.run import Run
from wincore_nb.diagnostics.runs.run_cache import CachedRun, load_run_cache, save_run_cache
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.diagnostics.runs.status import Status, build_status, infer_unclosed_state
from wincore_nb.record import Entry, Event, Record, RunFileError, importers, run_directory
from wincore_nb.record.format import read_boundary_events
from wincore_nb.record.reader import RunFileReader
from wincore_nb.record.step_index import FileStepIndex
from wincore_nb.results.progress import create_progress_bar

_MIB = 2**20
_MIN_PROGRESS_BAR_BYTES = 64 * _MIB


def _read_run_file(file: Path) -> CachedRun:
    """Read all of `file`, evaluate the rules on it, and cache the result if the run is long."""
    reader = RunFileReader(file)
    step_index = FileStepIndex(reader)
    data, size_bytes = RunData(), file.stat().st_size
    record = data.record
    try:
        is_large = size_bytes > _MIN_PROGRESS_BAR_BYTES
        with create_progress_bar("Opening", size_bytes // _MIB, "MiB", is_large) as bar:
            for entry in reader.read_new_entries(lambda read_bytes: bar.update(read_bytes // _MIB - bar.n)):
                data.add_entry(entry)
        if not record.start:
            raise RunFileError(f"The first block of {file} is damaged, so the run cannot be read.")
        # The end event has its own block, which may be intact after a damaged one.
        if reader.unread_bytes and (end := dict(read_boundary_events(file)).get("end")):
            record.add(Event("end", end))
        state = record.end["state"] if record.end else infer_unclosed_state(record.start, file)
        if reader.unread_bytes and state != "running":  # a live writer may be in the middle of a block
            text = f"The file's last {reader.unread_bytes:,} bytes are damaged and were ignored."
            record.add(Event("note", {"topic": "damage", "text": text}))
        status = build_status(data, state)
    except (KeyError, TypeError, IndexError) as error:
        raise RunFileError(f"{file} has valid checksums but does not hold a run: {error!r}.") from error
    save_run_cache(file, record, status, step_index)
    return CachedRun(record, status, step_index)


class SavedRun(Run):
    """A snapshot of one run file. Load the file again to see entries that were appended later.

    Raises:
        RunFileError: `file` is not a readable run file.
    """

    def __init__(self, file: Path) -> None:
        self.path, self.source_paths = file.parent, (file,)
        self._record, self._status, self.step_index = opened = load_run_cache(file) or _read_run_file(file)
        self._reader = opened.step_index.reader

    def lock_record(self) -> AbstractContextManager[tuple[Record, Status]]:
        return nullcontext((self._record, self._status))

    def _read_entries(self) -> Iterator[Entry]:
        return self._reader.replay_entries()


class ImportedRun(Run):
    """A run converted from another tool's log.

    Args:
        files: The log's files.
        loss: The column that is the training loss, or None to detect it.
    """

    def __init__(self, files: list[Path], loss: str | None) -> None:
        self.path, self.source_paths = files[0].parent, tuple(files)
        self._iterate_entries = importers.read_log(files, loss)
        data = RunData()
        for entry in self._iterate_entries():
            data.add_entry(entry)
        self._record = data.record
        self._status = build_status(data, "imported")

    def lock_record(self) -> AbstractContextManager[tuple[Record, Status]]:
        return nullcontext((self._record, self._status))

    def _read_entries(self) -> Iterator[Entry]:
        return self._iterate_entries()


def load_run(path: str | os.PathLike[str], loss: str | None = None, *, rank: int | None = None) -> Run:
    """Open a saved run, even while it is being written, or import another tool's log.

    Args:
        path: A run's directory, file, ID or name. Alternatively, a `trainer_state.json`, a metrics CSV, a
            TensorBoard event file, an `nvidia-smi` CSV, or a directory that contains one.
        loss: For another tool's log, the column that is the training loss. It is needed only if several
            columns could be.
        rank: The one rank to open. By default, the ranks of a distributed job open as one run.

    Returns:
        A snapshot of the run.

    Raises:
        FileNotFoundError: No run or log matches `path`.
        RunFileError: The file is not a readable run or log. This is a subclass of ValueError.
    """
    try:
        file = run_directory.find_run(path, rank)
    except FileNotFoundError:
        if os.path.isdir(path) and (log_files := importers.find_logs(Path(path).absolute())):
            return ImportedRun(log_files, loss)
        raise
    if importers.is_log(file):
        return ImportedRun([file], loss)
    is_job = rank is None and not os.path.isfile(path) and len(run_directory.list_rank_files(file.parent)) > 1
    return DistributedRun(file.parent) if is_job else SavedRun(file)
