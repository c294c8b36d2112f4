"""Counts epochs, and continues the step and epoch numbers of the run that a checkpoint came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from weakref import WeakSet

from torch.optim import Optimizer

from wincore_nb._torch.patches import Patches
from wincore_nb.diagnostics.probes.capture.trainers import find_trainer
from wincore_nb.diagnostics.probes.loaders import LoaderEpoch
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.io.checkpoints import training_position
from wincore_nb.io.checkpoints.training_position import TrainingPosition


@dataclass(slots=True)
class _LoaderPass:
    """The pass over a DataLoader that is one optimizer's current epoch.

    Attributes:
        first_step: The optimizer's step count when the pass began.
        batch_count: The number of batches fetched when the optimizer last stepped outside the fast path.
    """

    loader: LoaderEpoch
    first_step: int
    batch_count: int

    def has_batches_left(self) -> bool:
        iterator = self.loader.iterator()
        total = self.loader.batch_count
        return iterator is not None and (total is None or iterator._num_yielded < total)


class ProgressProbe(Probe):
    """Sets `OptimizerInfo.first_step`, `OptimizerInfo.epoch` and the `epoch` column.

    The first and the last batch of a pass never take the fast path, so no epoch is missed.
    """

    name = "epoch"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._passes: dict[OptimizerInfo, _LoaderPass] = {}
        self._secondary_loaders: WeakSet[LoaderEpoch] = WeakSet()  # those that alternate with the first
        self._patches = Patches()

    def on_resume(self) -> None:
        training_position.position_sources.append(self._get_position)
        self._patches.add_undo_callback(
            partial(training_position.position_sources.remove, self._get_position)
        )

    def on_suspend(self) -> None:
        self._patches.undo()

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        previous_epoch = info.epoch
        loader = self.context.get_training_pass()
        # Also removed after a rollback within the run, so that it cannot apply to a later watch.
        restored = training_position.pop_restored_position(optimizer)
        if not info.step_count:
            trainer = find_trainer()
            self._start_numbering(info, trainer.position if trainer else restored, loader)
        if loader:
            self._count_epochs(info, loader)
        if info.epoch is not None and info.epoch != previous_epoch:
            self.context.set_column("epoch", info.epoch)

    def _start_numbering(
        self, info: OptimizerInfo, position: TrainingPosition | None, loader: LoaderEpoch | None
    ) -> None:
        if position is None:
            return
        info.first_step = info.row_count = position.step_count
        if position.epoch is not None:
            info.epoch = position.epoch
        elif loader and loader.batch_count:
            batches_per_step = max(1, self.context.phases.buffer.backward_count)
            info.epoch = position.step_count * batches_per_step // loader.batch_count

    def _count_epochs(self, info: OptimizerInfo, loader: LoaderEpoch) -> None:
        current, iterator = self._passes.get(info), loader.iterator()
        batch_count = iterator._num_yielded if iterator is not None else current.batch_count if current else 0
        if current is None:
            info.epoch = info.epoch or 0
        elif loader is current.loader and batch_count >= current.batch_count:  # persistent workers reset it
            current.batch_count = batch_count
            return
        elif loader in self._secondary_loaders or (
            loader.loader_id != current.loader.loader_id and current.has_batches_left()
        ):
            self._secondary_loaders.add(loader)
            return
        elif info.step_count - current.first_step > 1 or (loader.batch_count or 0) <= info.backward_count:
            info.epoch = (info.epoch or 0) + 1  # unlike `next(iter(loader))` at each step
        self._passes[info] = _LoaderPass(loader, info.step_count, batch_count)

    def _get_position(self, saved_objects: Iterable[object]) -> TrainingPosition | None:
        """Return the progress of the saved optimizer, or else of the latest, if this thread is saving."""
        optimizers = self.context.optimizers
        if get_ident() != self.context.boundary.thread_id or optimizers.latest is None:
            return None
        saved_ids = set(map(id, saved_objects))
        info = next(
            (each for each in optimizers.recent if id(each.optimizer()) in saved_ids), optimizers.latest
        )
        epoch, current = info.epoch, self._passes.get(info)
        if epoch is not None and current and not current.has_batches_left():
            epoch += 1
        return TrainingPosition(info.first_step + info.step_count, epoch)
