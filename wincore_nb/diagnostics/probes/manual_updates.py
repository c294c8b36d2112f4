"""Recognizes the steps of a loop that updates its weights by hand, without an `Optimizer`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._utils.instances import find_instances
from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.optimizers import iter_parameters
from wincore_nb.diagnostics.probes.tensor_samples import can_sample_tensor, get_leading_rows, select_tensors

_MAX_SAMPLED_TENSORS = 4
_MAX_COMPARED_PASSES = 256  # after these, a change that bypasses the version counter is no longer looked for
# Methods such as SAM modify an optimizer's weights between its steps, so one change proves nothing.
_MIN_UPDATES_BESIDE_OPTIMIZER = 8


class ManualUpdate(Optimizer):
    """Represents a hand-written update to the probes and in the record. It is never stepped."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        # `Optimizer.__init__` would keep the parameters alive.
        self.defaults, self.state = {}, {}  # type: ignore[assignment]
        self.set_parameters(parameters)

    def set_parameters(self, parameters: Iterable[Tensor]) -> None:
        self._references = [weakref.ref(parameter) for parameter in parameters]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [{"params": [tensor for ref in self._references if (tensor := ref()) is not None]}]


def select_weights(leaves: Iterable[Tensor], has_model: bool) -> list[Tensor]:
    """Return the `leaves` that may be weights. Beside a model, a plain tensor is an input instead."""
    leaves = list(leaves)
    parameters: list[Tensor] = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
    return parameters if parameters or has_model else leaves


class ManualUpdateDetector:
    """Tells when the weights that receive gradients have been modified.

    In-place operations advance a version counter. Writes through `.data` do not, so the first one is found
    by comparing a sample of the values, which on a GPU is read a few passes late. Later updates are then
    assumed to follow the same number of backward passes. So are those of a loop that replaces its weights
    with new tensors.

    Attributes:
        update: The stand-in optimizer of the weights.
        has_updated: Whether an update has been reported.
        replaces_weights: Whether each update creates new tensors.
        pass_count: The number of backward passes that the next update consumes.
    """

    def __init__(self, weights: Sequence[Tensor], readback: AsyncReadback) -> None:
        self.update = ManualUpdate(weights)
        self.has_updated = self.replaces_weights = False
        self.pass_count = 0
        self._readback = readback
        self._shapes = [weight.shape for weight in weights]
        self._set_weights(weights)
        self._pass_ids = self._weight_ids  # of the weights in the latest backward pass
        self._recorded_ids: list[int] = []  # of the weights at the first reported update
        self._versions: list[int] = []
        self._values: list[Tensor] | None = None
        self._compared_pass_count = 0
        self._comparisons: list[tuple[int, Any, list[Any]]] = []  # pass count, handle and events
        self._passes_per_update: int | None = None  # set only if the version counters do not advance
        self._unreported_update_count: int | None = None

    def has_live_weights(self) -> bool:
        return bool(self._get_sample())

    def has_same_weights(self, weights: Sequence[Tensor]) -> bool:
        return self.has_live_weights() and set(self._weight_ids) == set(map(id, weights))

    def may_have_new_weights(self) -> bool:
        """Return whether the loop is known to replace its weights, or has freed them before any update."""
        if self.replaces_weights:
            return True
        return not self.has_updated and self.pass_count > 0 and all(ref() is None for ref in self._sample)

    def adopt_weights(self, weights: Sequence[Tensor]) -> None:
        """Follow `weights` instead of the current ones, if they have the same shapes."""
        if [weight.shape for weight in weights] != self._shapes:
            return
        if not self.replaces_weights:
            self.replaces_weights, self._passes_per_update, self._values = True, self.pass_count, None
        self.update.set_parameters(weights)
        self._set_weights(weights)

    def translate_ids(self, ids: Iterable[int]) -> list[int]:
        """Map the ids of the latest pass's weights to those by which the record identifies their layers."""
        recorded_ids = dict(zip(self._pass_ids, self._recorded_ids, strict=True))
        return [recorded_ids.get(key, key) for key in ids]

    def get_gradient_state(self) -> list[tuple[int, int] | None]:
        """Return a value that differs before and after a backward pass that reaches the weights."""
        return [None if (g := each.grad) is None else (id(g), g._version) for each in self._get_sample()]

    def record_pass(self) -> None:
        """Record that a backward pass has just computed the weights' gradients."""
        sample = self._get_sample()
        self.pass_count += 1
        self._pass_ids = self._weight_ids
        self._versions = [tensor._version for tensor in sample]
        is_undecided = self._values is None and not (self.has_updated or self._passes_per_update)
        if is_undecided and all(map(can_sample_tensor, sample)):
            self._values = [get_leading_rows(tensor).clone() for tensor in sample]

    def detect_update(self) -> bool:
        """Return whether the weights were updated after the last pass. The caller resets `pass_count`."""
        sample = self._get_sample()
        if not (self.pass_count and sample):
            # Weights that were freed with their function's locals are assumed to have had their last update.
            return self.has_updated and self.pass_count > 0
        if not self._passes_per_update:
            # An embedding with `max_norm` modifies itself, so one tensor among several is not enough.
            changed_count = sum(
                each._version != old for each, old in zip(sample, self._versions, strict=True)
            )
            if changed_count >= _get_quorum(sample):
                self._values = None
                return self._confirm_update()
            self._compare_values(sample)
        if not self._passes_per_update or self.pass_count < self._passes_per_update:
            return False
        self.pass_count = self._passes_per_update
        return self._confirm_update()

    def _set_weights(self, weights: Sequence[Tensor]) -> None:
        self._weight_ids = list(map(id, weights))
        self._sample = [weakref.ref(tensor) for tensor in select_tensors(weights, _MAX_SAMPLED_TENSORS)]

    def _get_sample(self) -> list[Tensor]:
        sample = [tensor for reference in self._sample if (tensor := reference()) is not None]
        return sample if len(sample) == len(self._sample) else []

    def _compare_values(self, sample: list[Tensor]) -> None:
        """Start one comparison per pass, and set `_passes_per_update` once one has shown a change."""
        if self._values is None:
            return
        is_due = self._compared_pass_count < self.pass_count <= _MAX_COMPARED_PASSES
        if is_due and all(map(can_sample_tensor, sample)):
            pairs = list(zip(map(get_leading_rows, sample), self._values, strict=True))
            if any((new.shape, new.device) != (old.shape, old.device) for new, old in pairs):
                return
            events: list[Any] = []
            changed_count = torch.stack([((new != old) & (old == old)).any() for new, old in pairs]).sum()
            handle = self._readback.start_copy(changed_count, events)
            self._comparisons.append((self.pass_count, handle, events))
            # A host comparison is repeated, because the update may come later in the same iteration.
            self._compared_pass_count = self.pass_count if events else 0
        while self._comparisons and self._readback.are_events_complete(self._comparisons[0][2], wait=False):
            pass_count, handle, _ = self._comparisons.pop(0)
            if self._readback.read_value(handle) >= _get_quorum(sample):
                self._passes_per_update, self._values = pass_count, None
                return

    def _confirm_update(self) -> bool:
        if self._unreported_update_count is None:
            is_owned = _is_in_any_optimizer(set(self._weight_ids))
            self._unreported_update_count = _MIN_UPDATES_BESIDE_OPTIMIZER if is_owned else 0
        if self._unreported_update_count:
            self._unreported_update_count -= 1
            self.pass_count = 0
            return False
        self.has_updated, self._recorded_ids = True, self._recorded_ids or self._weight_ids
        return True


def _get_quorum(sample: list[Tensor]) -> int:
    return 1 if len(sample) < 3 else 2


def _is_in_any_optimizer(weight_ids: set[int]) -> bool:
    return any(
        not weight_ids.isdisjoint(map(id, iter_parameters(optimizer)))
        for optimizer in find_instances(Optimizer)
        if "param_groups" in vars(optimizer)
    )
