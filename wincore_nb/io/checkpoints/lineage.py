"""Selects the lineage of each new checkpoint, writes it, and prunes only that lineage.

A lineage is one continuous training history. A save that does not continue the previous one starts a
new lineage, so that it never overwrites or prunes the files of another run.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from wincore_nb.io.checkpoints import file_format
from wincore_nb.io.checkpoints.directory import (
    Checkpoint,
    LineageHistory,
    create_checkpoint,
    create_lineage_id,
    filter_by_lineage,
    list_checkpoints,
    prune_checkpoints,
    rank_by_metric,
)
from wincore_nb.io.checkpoints.file_format import CheckpointSnapshot, LineageSettings
from wincore_nb.io.checkpoints.model_identity import ModelIdentity, ModelRelation
from wincore_nb.io.errors import despite_locks

KeepOption = int | None | Literal["inherit"]
_DEFAULT_KEEP = 3


@dataclass(frozen=True)
class _SavePoint:
    """The checkpoint that the state in memory was last saved to or restored from."""

    checkpoint: Checkpoint | None  # None for a file that is not in the directory
    step: int
    settings: LineageSettings
    names: frozenset[str]
    models: ModelIdentity


def _infer_settings(checkpoints: list[Checkpoint]) -> LineageSettings:
    """Return settings for a lineage whose files store none. Its `keep` is unknown, so all are protected."""
    best = rank_by_metric(checkpoints)[:1]
    exceeds_default = any(entry not in best for entry in checkpoints[:-_DEFAULT_KEEP])
    return LineageSettings(
        keep=None if exceeds_default else _DEFAULT_KEEP,
        mode=(best[0].mode if best else None) or "min",
        protected_step=max((entry.step for entry in checkpoints), default=-1),
    )


@contextmanager
def _try_lock_lineage(lineage: str) -> Iterator[bool]:
    """Yield False if another process on this machine is appending to `lineage`."""
    is_available = True
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(Path(tempfile.gettempdir(), f"wincore-{lineage}.lock"), timeout=0))
        except Timeout:
            is_available = False
        except (OSError, NotImplementedError):  # a file system without locks must not prevent the save
            pass
        yield is_available


class LineageWriter:
    """Tracks one Checkpointer's position in the lineages of `directory`, and writes its checkpoints.

    `keep` and `mode` are the Checkpointer's arguments, where "inherit" and None select the stored
    value.
    """

    def __init__(self, directory: Path, keep: KeepOption, mode: str | None) -> None:
        self.directory, self.keep, self.mode = directory, keep, mode
        self.head: Checkpoint | None = None  # the origin, if saves may be appended to its lineage
        self.history: LineageHistory | None = None  # what "last" and "best" select from
        self.used_lineages: set[str] = set()  # every lineage that this saver has saved to or restored from
        self.has_saved = False  # also true if the write failed
        self.damaged: list[Checkpoint] = []  # skipped by the last restore
        self.reason = "Nothing has been saved or restored yet."
        self._origin: _SavePoint | None = None

    def set_history(self, history: LineageHistory) -> None:
        self.history = history
        self.used_lineages |= {history.lineage, *history.ancestors}

    def record_restore(
        self, path: Path, snapshot: CheckpointSnapshot, damaged: list[Checkpoint], models: ModelIdentity
    ) -> None:
        """Make the restored file the origin of later saves, and decide whether they append to its lineage."""
        existing = list_checkpoints(self.directory)
        checkpoint = next((entry for entry in existing if entry.path == path), None)
        siblings = filter_by_lineage(existing, checkpoint.lineage) if checkpoint else []
        settings = snapshot.settings or _infer_settings(siblings)
        self._origin = _SavePoint(checkpoint, snapshot.step, settings, frozenset(snapshot.entries), models)
        self.damaged = damaged
        if checkpoint is None:
            self.head = None
            self.reason = (
                f"The next save starts a lineage, because {path} is not in the directory's lineages."
            )
            return
        # After restoring an ancestor, "last" and "best" still select from the lineage that was being written.
        if not (self.history and self.history.contains_checkpoint(checkpoint)):
            self.set_history(LineageHistory(checkpoint.lineage, settings.ancestors))
        is_last = [checkpoint] == [entry for entry in siblings if entry not in damaged][-1:]
        is_appendable = is_last and (checkpoint == self.head or checkpoint.lineage == existing[-1].lineage)
        self.head = checkpoint if is_appendable else None
        self.reason = f"Step {checkpoint.step:,} of lineage {checkpoint.lineage} was restored. " + (
            "Saves continue that lineage."
            if is_appendable
            else "It is not the directory's newest checkpoint, so the next save starts a lineage."
        )

    def compare_models(self, models: ModelIdentity) -> ModelRelation:
        return models.compare_with_previous(self._origin.models) if self._origin else "unrelated"

    def add_snapshot(
        self, snapshot: CheckpointSnapshot, models: ModelIdentity, relation: ModelRelation
    ) -> Checkpoint:
        """Write `snapshot` to the current lineage, or to a new one if it does not continue that lineage."""
        self.has_saved = True
        # Two resumes of one checkpoint could otherwise both append, and overwrite each other's files.
        with _try_lock_lineage(self.head.lineage) if self.head else nullcontext(True) as is_available:
            fork_reason, parent = self._find_parent(snapshot, relation)
            if not (fork_reason or is_available):
                fork_reason = "another process was writing to the lineage that it continues"
            return self._write_checkpoint(snapshot, models, fork_reason, parent)

    def _write_checkpoint(
        self,
        snapshot: CheckpointSnapshot,
        models: ModelIdentity,
        fork_reason: str | None,
        parent: _SavePoint | None,
    ) -> Checkpoint:
        """Write the file, in a new lineage if `fork_reason` is set, and then prune the lineage."""
        existing, head = list_checkpoints(self.directory), self.head
        settings = self._resolve_settings(parent, is_new_lineage=bool(fork_reason))
        lineage = create_lineage_id(existing)
        metric = snapshot.metric
        mode = settings.mode
        replaced = None
        if head and not fork_reason:
            lineage = head.lineage
            replaced = head if head.step == snapshot.step else None
            if replaced and metric is None:
                metric, mode = head.metric, head.mode or mode
            # Keep damaged files for repair, under names that the repeated steps do not overwrite.
            for entry in filter_by_lineage(self.damaged, lineage):
                with suppress(FileNotFoundError):
                    despite_locks(lambda: entry.path.replace(f"{entry.path}.damaged"))  # noqa: B023
        checkpoint = create_checkpoint(self.directory, lineage, snapshot.step, metric, mode)
        file_format.write_snapshot(snapshot, checkpoint, settings)
        self.head, self.damaged = checkpoint, []
        self._origin = _SavePoint(checkpoint, checkpoint.step, settings, frozenset(snapshot.entries), models)
        self.set_history(LineageHistory(lineage, settings.ancestors))
        if fork_reason:
            self.reason = f"Lineage {lineage} began at step {checkpoint.step:,}, because {fork_reason}."
        if replaced and replaced != checkpoint:
            with suppress(OSError):
                despite_locks(replaced.path.unlink)
        if settings.keep:
            older = [
                entry
                for entry in filter_by_lineage(list_checkpoints(self.directory), lineage)
                if entry.step < checkpoint.step
            ]
            prune_checkpoints([*older, checkpoint], settings.keep, settings.protected_step)
        return checkpoint

    def _find_parent(
        self, snapshot: CheckpointSnapshot, relation: ModelRelation
    ) -> tuple[str | None, _SavePoint | None]:
        """Return why `snapshot` starts a lineage, if it does, and the origin, if it descends from that."""
        origin = self._origin
        head = self.head
        existing = list_checkpoints(self.directory)
        if origin is None:
            return "nothing was restored first" if existing else "the directory had no checkpoint", None
        source = f"step {origin.step:,}"
        source += f" of lineage {origin.checkpoint.lineage}" if origin.checkpoint else " of the restored file"
        # The same weights again, as when an epoch ends on a step that was just saved.
        is_repeat = (
            snapshot.step == origin.step
            and origin.checkpoint is not None
            and file_format.contains_tensors(origin.checkpoint.path, snapshot.weights)
        )
        if not is_repeat:
            if snapshot.step <= origin.step:
                return f"that step does not follow {source}", None
            if relation != "same":
                return f"{source} holds another model", origin if relation == "copy" else None
        if head is None:
            return f"{source} was not the directory's newest checkpoint", origin
        members = [entry for entry in filter_by_lineage(existing, head.lineage) if entry not in self.damaged]
        if not members or members[-1].step > head.step:
            return f"lineage {head.lineage} was modified by another writer", origin
        if is_repeat and not origin.names <= snapshot.entries.keys():
            return f"it has fewer entries than {source}", origin
        return None, origin

    def _resolve_settings(self, parent: _SavePoint | None, is_new_lineage: bool) -> LineageSettings:
        """Return the settings to store: those of `parent`, overridden by the Checkpointer's arguments."""
        inherited = parent.settings if parent else LineageSettings(_DEFAULT_KEEP, "min")
        keep = inherited.keep if self.keep == "inherit" else self.keep
        settings = replace(inherited, keep=keep, mode=self.mode or inherited.mode)
        if parent is None:
            return settings
        if is_new_lineage:
            fork = {parent.checkpoint.lineage: parent.step} if parent.checkpoint else {}
            return replace(settings, ancestors=inherited.ancestors | fork, protected_step=-1)
        is_stricter = keep is not None and (inherited.keep is None or keep < inherited.keep)
        return replace(settings, protected_step=parent.step) if is_stricter else settings
