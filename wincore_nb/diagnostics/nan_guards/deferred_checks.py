"""Checks gradients without waiting for them, so that the GPU is not idle while Python launches the optimizer.

The weights are copied on the GPU before the optimizer updates them, so a later replay can still use them.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._torch import private_api
from wincore_nb.diagnostics.nan_guards.finite_checks import DeferredMaximum, queue_finite_check
from wincore_nb.diagnostics.nan_guards.guarded_calls import GuardedPass
from wincore_nb.diagnostics.nan_guards.module_state import SavedState, read_global_scalars
from wincore_nb.diagnostics.probes.optimizers import iter_parameters

_MIN_GPU_LAG_S = 1e-3  # a shorter wait costs less than launching the copy
# Of the GPU's memory. Copying this much takes about 1 ms on any GPU, which is about what a wait costs.
_MAX_COPIED_FRACTION = 1 / 64


class GuardedStep(NamedTuple):
    """The subject of a check.

    Attributes:
        optimizer: None if it is not known.
        is_scaled: Whether a GradScaler has scaled the gradients.
    """

    optimizer: Optimizer | None
    passes: list[GuardedPass]
    is_scaled: bool


class DeferredCheck:
    """Queues a copy of `weights`, and then a test of `gradients`.

    Attributes:
        step_index: The index of `step`.
        maximum: It is finite if the gradients are.
    """

    def __init__(
        self, step: GuardedStep, step_index: int, weights: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> None:
        self.step, self.step_index, self._weights = step, step_index, weights
        self._start_event = _record_timing_event(weights[0])
        with torch.no_grad():
            # One tensor, because freeing a copy of each would delay the next forward pass.
            flat_weights = private_api.flatten_dense_tensors(weights)
            self.flat_copy = flat_weights if len(weights) > 1 else flat_weights.clone()
            result = queue_finite_check(gradients)
        self._end_event = _record_timing_event(weights[0])
        self.maximum = DeferredMaximum([result])
        self.global_scalars = read_global_scalars()

    def list_weight_copies(self) -> list[tuple[Tensor, Tensor]]:
        """Return each weight with its value from before the step."""
        parts = self.flat_copy.split([weight.numel() for weight in self._weights])
        return [(weight, part.view(weight.shape)) for weight, part in zip(self._weights, parts, strict=True)]

    def has_started(self) -> bool:
        """Return whether the GPU has finished all the work that was queued before this check."""
        return bool(self._start_event and self._start_event.query())

    def measure_gpu_time_s(self) -> float:
        """Return the time that the GPU spent on this check. Call it after reading `maximum`."""
        return float(self._start_event.elapsed_time(self._end_event)) / 1000 if self._start_event else 0.0


class DeferredCheckQueue:
    """Defers the checks of each optimizer whose step begins while the GPU lags behind the host.

    Attributes:
        checks: Those that have not been read. No forward pass has started since the first one.
        is_active: Whether any optimizer's next check may be deferred.
    """

    def __init__(self, is_enabled: bool) -> None:
        self.checks: list[DeferredCheck] = []
        self.is_active = False
        self._is_enabled = is_enabled
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def record_gpu_lag(self, optimizer: Optimizer, gradient: Tensor, lag_s: float) -> None:
        """Decide on the optimizer's next check, from the time that this one has waited for `gradient`."""
        should_defer = self._is_enabled and is_gpu_lagging(gradient, lag_s)
        if should_defer or self.is_active:
            self._set_deferral(optimizer, should_defer)

    def _set_deferral(self, optimizer: Optimizer, should_defer: bool) -> None:
        (self._optimizers.add if should_defer else self._optimizers.discard)(optimizer)
        self.is_active = bool(self._optimizers)

    def can_defer(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers and all(
            check.step.optimizer is not optimizer for check in self.checks
        )

    def add_check(self, step: GuardedStep, step_index: int, optimizer: Optimizer) -> bool:
        """Queue the check of the step that `optimizer` is about to take. Return whether that was possible."""
        weights = [each for each in iter_parameters(optimizer) if each.grad is not None]
        gradients: list[Any] = [each.grad for each in weights]
        if not _can_copy_weights(weights) or any(each.is_sparse for each in gradients):
            return False
        try:
            check = DeferredCheck(step, step_index, weights, gradients)
        except RuntimeError:  # out of memory, or the tensors are on several devices
            self._is_enabled = False
            return False
        self.checks.append(check)
        if check.has_started():
            self._set_deferral(optimizer, False)
        return True


def build_step_state(checks: Sequence[DeferredCheck]) -> SavedState:
    """Return the state from before all `checks`. The first copy of a shared weight is loaded last."""
    pairs = [pair for check in reversed(checks) for pair in check.list_weight_copies()]
    return SavedState(tensors=pairs, global_scalars=checks[0].global_scalars)


def is_gpu_lagging(gradient: Tensor, lag_s: float) -> bool:
    return lag_s > _MIN_GPU_LAG_S and gradient.is_cuda


def _can_copy_weights(weights: Sequence[Tensor]) -> bool:
    if not weights or not {Tensor, nn.Parameter}.issuperset(map(type, weights)):
        return False
    return sum([each.nbytes for each in weights]) <= _get_max_copy_bytes(weights[0].device)


@cache
def _get_max_copy_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return inf
    return float(_MAX_COPIED_FRACTION * torch.cuda.get_device_properties(device).total_memory)


def _record_timing_event(tensor: Tensor) -> Any:
    if not tensor.is_cuda:
        return None
    return torch.cuda.current_stream(tensor.device).record_event(torch.cuda.Event(enable_timing=True))
