"""`Checkpointer`: saves training state in the background and restores it exactly."""

from __future__ import annotations

import math
import operator
import os
import secrets
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, SupportsFloat, SupportsIndex

from wincore_nb._torch import rng_state
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.io.checkpoints import async_writer, training_position
from wincore_nb.io.checkpoints.directory import Checkpoint, LineageHistory, list_checkpoints
from wincore_nb.io.checkpoints.file_format import METADATA_KEY, CheckpointSnapshot
from wincore_nb.io.checkpoints.lineage import KeepOption, LineageWriter
from wincore_nb.io.checkpoints.model_identity import ModelIdentity
from wincore_nb.io.checkpoints.presentation import SaveStats, build_checkpointer_view
from wincore_nb.io.checkpoints.rank_coordination import RankCoordinator
from wincore_nb.io.checkpoints.rank_state import decode_rank_state, encode_rank_state
from wincore_nb.io.checkpoints.restore import TargetBackup, apply_or_roll_back, check_restorable, plan_restore
from wincore_nb.io.checkpoints.selection import CheckpointSelector, CheckpointSpecifier
from wincore_nb.io.checkpoints.snapshot_buffers import SnapshotBuffers
from wincore_nb.io.checkpoints.state_encoder import StateEncoder
from wincore_nb.io.checkpoints.type_codecs import decode_types
from wincore_nb.io.errors import create_write_error
from wincore_nb.results.result import Result, ResultView


class Checkpointer(Result):
    """Saves checkpoints to `folder`, keeping the last `keep` and the one with the best `metric`.

    Args:
        folder: The checkpoint directory, created at the first save.
        keep: How many recent checkpoints to keep, or None for all. By default, the value stored with the
            restored lineage, or 3 for a new run.
        mode: Whether the minimum or the maximum metric is best. By default, the value stored with the
            restored lineage, or "min" for a new run.

    Attributes:
        folder: The absolute path of the checkpoint directory.
        state: The entries of the last restored checkpoint for which no target was passed.
        stats: The number of saves, and the timings of the last one.

    Raises:
        ValueError: `keep` or `mode` is invalid.
        NotADirectoryError: `folder` is a file.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: KeepOption = "inherit",
        *,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        if keep is not None and keep != "inherit":
            if isinstance(keep, bool) or not hasattr(keep, "__index__") or keep < 1:
                raise ValueError(
                    f"keep is {keep!r}, but must be a positive integer, or None to keep every checkpoint."
                )
            keep = operator.index(keep)  # weights-only loading rejects a NumPy integer
        if mode not in ("min", "max", None):
            raise ValueError(f'mode is {mode!r}, but must be "min" or "max".')
        self.folder = Path(os.path.realpath(Path(folder).expanduser()))
        if self.folder.is_file():
            raise NotADirectoryError(f"folder {self.folder} is a file, but must be a directory.")
        self.state: dict[str, Any] = {}
        self.stats = SaveStats()
        self._lineage = LineageWriter(self.folder, keep, mode and str(mode))
        self._buffers = SnapshotBuffers()
        self._saver_id = secrets.token_hex(8)
        self._writer_id: str | None = None  # on other ranks: the `_saver_id` of rank 0's counterpart
        self._last_save: RankCoordinator | None = None
        self._lock = threading.RLock()

    def save(self, step: SupportsIndex, *, metric: SupportsFloat | None = None, **state: Any) -> None:
        """Copy `state` and the global RNG states to host memory, then write them in the background.

        It first waits for the previous write. If that failed, this checkpoint is written synchronously,
        and the previous failure is then raised.

        Args:
            step: The training step, a non-negative integer.
            metric: The score that selects the best checkpoint. NaN and infinity count as no metric.
            **state: The objects to save, by name, such as `model=model`.

        Raises:
            AtomicWriteError: The previous write failed.
            TypeError: `state` contains an unsupported type.
            ValueError: `step` or `metric` is invalid, or `state` is empty, uses the name "wincore" or
                contains itself.
        """
        start_s = perf_counter()
        step = _validate_step(step)
        metric_value = _validate_metric(metric)
        if not state or METADATA_KEY in state:
            raise ValueError(
                "save() needs at least one named object, as in save(step, model=model). "
                f"The name {METADATA_KEY!r} is reserved."
            )
        with self._lock:
            coordinator = RankCoordinator(self.folder)
            rank_state = encode_rank_state(state)
            if coordinator.rank:
                coordinator.begin_save(step, rank_state)
                self._last_save = coordinator
                return
            failure = async_writer.wait_for_writes(self.folder)
            waited_s = perf_counter() - start_s
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._start_write(*self._take_snapshot(step, metric_value, state, rank_state), coordinator)
            except Exception as error:
                if failure:
                    raise failure from error
                raise
            self.stats.record_save(perf_counter() - start_s, waited_s)
            if failure:
                second_failure = async_writer.wait_for_writes(self.folder)
                outcome = second_failure or f"The checkpoint of step {step:,} is saved."
                raise create_write_error(f"{failure} {outcome}", failure.errno, failure.kept)

    def wait(self) -> Path | None:
        """Wait until every saved checkpoint is flushed to disk.

        Returns:
            The last file of the lineage that this Checkpointer appends to, or None if there is none.

        Raises:
            AtomicWriteError: A write failed.
            TimeoutError: On another rank, rank 0 did not write the checkpoint within the store's
                timeout.
        """
        with self._lock:
            last_save, self._last_save = self._last_save, None
            remote_failure, reports = RankCoordinator(self.folder).wait_for_writer(last_save)
            self._adopt_writer_lineage(reports)
            if remote_failure:
                raise create_write_error(f"On rank 0: {remote_failure}")
            if failure := async_writer.wait_for_writes(self.folder):
                raise failure
            return self._lineage.head.path if self._lineage.head else None

    def restore(self, which: CheckpointSpecifier = "last", /, **targets: Any) -> int | None:
        """Load a checkpoint into the targets and the global RNGs. Other entries are left in `.state`.

        Args:
            which: "last", "best", a step, a file or a `Checkpoint`. "last" and "best" select from this
                saver's lineage and its ancestors, or from the newest lineage if it has none yet.
            **targets: The objects to load in place, by the names that they were saved under.

        Returns:
            The checkpoint's step, or None for "last" in a directory with no checkpoint.

        Raises:
            CheckpointError: The checkpoint is missing, ambiguous or damaged, or does not match the targets.
            AtomicWriteError: A pending write failed.
            FileNotFoundError: `which` names a file that does not exist.
            TypeError: `which` has an unsupported type, or a target cannot be modified in place.
        """
        for name, target in targets.items():
            check_restorable(name, target)
        present_targets = {name: target for name, target in targets.items() if target is not None}
        with self._lock:
            self.wait()
            selection = CheckpointSelector(self._lineage)
            selected = selection.read_checkpoint(which)
            if selected is None:
                self.state = {}
                return None
            path, snapshot = selected
            caller = sys._getframe(1)
            for message in selection.warnings:  # with no registry, so that a rerun of the cell shows it again
                warnings.warn_explicit(message, RuntimeWarning, caller.f_code.co_filename, caller.f_lineno)
            rank_state = decode_rank_state(snapshot, RankCoordinator(self.folder), path)
            entries = decode_types(snapshot.entries, snapshot.types) | (
                rank_state["entries"] if rank_state else {}
            )
            loader = plan_restore(present_targets, entries, snapshot.types, path)
            self._buffers.release_memory()  # so that the backup does not add to the peak of host memory
            backup = TargetBackup(present_targets)
            with defer_interrupts(math.inf):
                apply_or_roll_back(loader, backup, path)
                if rank_state:
                    rng_state.set_global_rng_state(rank_state["random"])
                self.state = {name: value for name, value in entries.items() if name not in present_targets}
                if selection.history:
                    self._lineage.set_history(selection.history)
                models = ModelIdentity(entries, loader.modules, is_restored=True)
                self._lineage.record_restore(path, snapshot, selection.get_damaged(), models)
                position = (rank_state or {}).get("position") or (snapshot.step, None)
                training_position.store_restored_position(
                    present_targets.values(), training_position.TrainingPosition(*position), which == "last"
                )
            return snapshot.step

    def checkpoints(self) -> list[Checkpoint]:
        """Wait for pending writes, and list the checkpoints in the directory.

        Returns:
            The checkpoints of every lineage, oldest first.

        Raises:
            AtomicWriteError: A pending write failed.
        """
        self.wait()
        return list_checkpoints(self.folder)

    def close(self) -> None:
        """Wait for pending writes, then free the snapshot's host memory until the next `save`.

        Raises:
            AtomicWriteError: A pending write failed.
        """
        with self._lock:
            try:
                self.wait()
            finally:
                if not self.writing:
                    self._buffers.release_memory()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def writing(self) -> bool:
        """Whether a background write to the directory is in progress, which `save` would wait for."""
        return async_writer.is_writing(self.folder)

    @property
    def reason(self) -> str:
        """A sentence that explains which lineage checkpoints are saved to."""
        return self._lineage.reason

    def build_view(self) -> ResultView:
        return build_checkpointer_view(self._lineage, self._buffers, self.stats, self.writing)

    def _get_frame_rows(self) -> list[Checkpoint]:
        return self.checkpoints()

    def _take_snapshot(
        self, step: int, metric: float | None, state: dict[str, Any], rank_state: Any
    ) -> tuple[CheckpointSnapshot, ModelIdentity]:
        encoder = StateEncoder(self._buffers)
        try:
            entries = {name: encoder(value, (name,)) for name, value in state.items()}
            self._buffers.copy_reserved()
        finally:
            self._buffers.clear_reservations()
        snapshot = CheckpointSnapshot(
            step, metric, entries, encoder.types, encoder.weights or encoder.tensors, [rank_state]
        )
        return snapshot, ModelIdentity(entries, encoder.modules)

    def _start_write(
        self, snapshot: CheckpointSnapshot, models: ModelIdentity, coordinator: RankCoordinator
    ) -> None:
        relation = self._lineage.compare_models(models)  # now, while the caller holds the modules

        def write_snapshot() -> None:
            snapshot.rank_states += coordinator.collect_rank_states()
            start_s = perf_counter()
            self._lineage.add_snapshot(snapshot, models, relation)
            self.stats.write_s = perf_counter() - start_s

        def publish_outcome(failure: str) -> None:
            history = self._lineage.history
            coordinator.end_save(
                failure, {"saver_id": self._saver_id, "history": history and asdict(history)}
            )

        coordinator.begin_save(snapshot.step, {})
        async_writer.start_write(self.folder, snapshot.step, write_snapshot, publish_outcome)

    def _adopt_writer_lineage(self, reports: list[dict[str, Any]]) -> None:
        """Adopt the lineage that rank 0 wrote to, so that every rank restores the same checkpoint."""
        for report in reports:
            history = report["history"] and LineageHistory(**report["history"])
            if (
                history
                and self._writer_id in (None, report["saver_id"])
                and history.filter_checkpoints(list_checkpoints(self.folder))
            ):
                self._writer_id, self._lineage.has_saved = report["saver_id"], True
                self._lineage.set_history(history)


def _validate_step(step: SupportsIndex) -> int:
    with suppress(TypeError):
        if 0 <= (value := operator.index(step)) < 2**63:
            return int(value)
    raise ValueError(
        f"step is {step!r:.60}, but must be a non-negative integer, as in save(step, model=model)."
    )


def _validate_metric(metric: Any) -> float | None:
    """Return `metric` as a float, or None if it is missing or not finite, and so can never be the best."""
    try:
        value = math.nan if metric is None else float(metric.item() if hasattr(metric, "item") else metric)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"metric is {metric!r:.60}, but must be one number, such as a validation loss."
        ) from None
    return value if math.isfinite(value) else None
