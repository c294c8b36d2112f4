"""Saves a model that the training code reaches only through a library's object or closure."""

from __future__ import annotations

from weakref import WeakSet, WeakValueDictionary

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wincore_nb._torch.mutable_state_walker import MutableStateWalker
from wincore_nb._utils.instances import find_instances
from wincore_nb.experiment.snapshot import StateSnapshot


class HiddenModelSaver:
    """Adds each module that predates the experiment, and its optimizers, to `snapshot` at its first call.

    Args:
        walker: The walker whose objects `snapshot` has saved.
        snapshot: The state before the experiment.
    """

    def __init__(self, walker: MutableStateWalker, snapshot: StateSnapshot) -> None:
        self._walker, self._snapshot = walker, snapshot
        may_be_incomplete = walker.unrestorable_objects or walker.is_missing_optimizer_or_scheduler()
        instances = find_instances(nn.Module, Optimizer, LRScheduler) if may_be_incomplete else []
        # Weak references, because the loop may replace a model and expect its memory to be freed.
        self._modules_by_id = WeakValueDictionary(
            {id(each): each for each in instances if isinstance(each, nn.Module)}
        )
        self._optimization_objects = WeakSet(each for each in instances if not isinstance(each, nn.Module))

    def save_module(self, module: nn.Module) -> None:
        """Save `module`, which is about to be called, unless the loop has built it or called it before."""
        if id(module) not in self._modules_by_id:
            return
        for layer in module.modules():
            self._modules_by_id.pop(id(layer), None)
        weights = set(module.parameters())
        roots = [each for each in self._optimization_objects if _updates_weights(each, weights)]
        self._snapshot.save_state(MutableStateWalker(previous=self._walker).visit_roots([module, *roots]))


def _updates_weights(value: Optimizer | LRScheduler, weights: set[nn.Parameter]) -> bool:
    groups = getattr(getattr(value, "optimizer", value), "param_groups", ())
    return any(not weights.isdisjoint(group["params"]) for group in groups)
