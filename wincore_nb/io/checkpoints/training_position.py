"""Carries a run's step and epoch numbers through a checkpoint, so that a resumed run can continue them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer


class TrainingPosition(NamedTuple):
    """The number of completed steps, and the zero-based epoch of the next step, or None if it is unknown."""

    step_count: int
    epoch: int | None


# Each open watch adds a function that takes the objects being saved, and returns its position or None.
position_sources: list[Callable[[Iterable[object]], TrainingPosition | None]] = []
# A watch may begin only in a later cell than the restore.
_restored_positions: weakref.WeakKeyDictionary[Optimizer | nn.Module, TrainingPosition]
_restored_positions = weakref.WeakKeyDictionary()


def find_current_position(saved_objects: Collection[object]) -> TrainingPosition | None:
    """Return the position of the watch that records the calling thread, or None."""
    return next(filter(None, (source(saved_objects) for source in list(position_sources))), None)


def store_restored_position(targets: Collection[object], position: TrainingPosition, is_latest: bool) -> None:
    """Store `position` for the next step of the restored optimizers.

    Args:
        targets: The restored objects.
        position: The checkpoint's position.
        is_latest: Whether the checkpoint was requested as "last". Only then does a model without its
            optimizer count as resumed, since an earlier checkpoint is usually the start of fine-tuning.
    """
    optimizers = [getattr(each, "optimizer", each) for each in targets if isinstance(each, Optimizer)]
    models = [each for each in targets if isinstance(each, nn.Module) and is_latest]
    for target in optimizers or models:
        _restored_positions[target] = position


def pop_restored_position(optimizer: Optimizer) -> TrainingPosition | None:
    """Remove and return the position stored for `optimizer`, or for the model that it trains."""
    if not _restored_positions:
        return None
    first_parameters = optimizer.param_groups[0]["params"][:1]
    for target in list(_restored_positions):
        if target is optimizer or (
            isinstance(target, nn.Module)
            and any(each is first for first in first_parameters for each in target.parameters())
        ):
            return _restored_positions.pop(target)
    return None
