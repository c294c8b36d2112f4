"""Adds fp16 loss scaling to a step function or a loop without editing it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from wincore_nb._torch import private_api
from wincore_nb._torch.patches import Patches, SharedPatches
from wincore_nb.tune.changes import list_parameters
from wincore_nb.tune.step_inspection import iter_autograd_nodes

_SCALING_ATTRIBUTE = "_wincore_loss_scaling"


def with_loss_scaling(step: Callable[..., Any], *optimizers: Optimizer) -> ScaledStep:
    """Wrap `step` so that backward passes are scaled, and updates are skipped when a gradient overflows.

    The code in `step` sees unscaled gradients, so clipping and accumulation need no change.

    Args:
        step: A function that calls `backward()` and the optimizers' `step()`.
        *optimizers: Every optimizer that `step` uses.

    Returns:
        The wrapped function. Save its `scaler` attribute, a `GradScaler`, in checkpoints.

    Raises:
        ValueError: `optimizers` is empty.
    """
    if not optimizers:
        raise ValueError("optimizers is empty. Pass every optimizer that step uses, after step.")
    return step if isinstance(step, ScaledStep) else ScaledStep(step, optimizers)


def scale_losses(*optimizers: Optimizer) -> GradScaler:
    """Scale every later backward pass that reaches a weight of `optimizers`, like `with_loss_scaling`.

    The loop needs no edit. Other backward passes are unaffected.

    Args:
        *optimizers: Every optimizer of the loop. They are modified in place.

    Returns:
        The scaler, to be saved in checkpoints.

    Raises:
        ValueError: `optimizers` is empty.
    """
    if not optimizers:
        raise ValueError("optimizers is empty. Pass every optimizer that the loop uses.")
    stop_loss_scaling(*optimizers)
    scaling = _LossScaling(optimizers)
    scaling.install()
    for optimizer in optimizers:
        vars(optimizer)[_SCALING_ATTRIBUTE] = scaling
    return scaling.scaler


def stop_loss_scaling(*optimizers: Optimizer) -> None:
    """Revert `scale_losses` for each group of optimizers that includes one of `optimizers`."""
    for optimizer in optimizers:
        if scaling := vars(optimizer).pop(_SCALING_ATTRIBUTE, None):
            scaling.uninstall()


class ScaledStep:
    """A step function that patches `backward` and `optimizer.step` with loss scaling while it runs."""

    __wrapped__: Callable[..., Any]

    def __init__(self, step: Callable[..., Any], optimizers: tuple[Optimizer, ...]) -> None:
        update_wrapper(self, step, updated=())
        self._scaling = _LossScaling(optimizers)
        self.scaler = self._scaling.scaler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            self._scaling.install()
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._scaling.uninstall()


class _LossScaling:
    """Scales the backward passes of some optimizers' weights, and unscales the gradients after each."""

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        self._optimizers = optimizers
        self._one = torch.ones((), device=list_parameters(*optimizers)[0].device)
        self.scaler = GradScaler(self._one.device.type)
        vars(self.scaler)["unscales_after_backward"] = True  # so a watch accepts clipping without `unscale_`
        self._is_in_scaler_step = False
        self._backward_patch, self._step_patches = Patches(), Patches()
        # The global patch must not keep the optimizers alive, and ends with them.
        weakref.finalize(self, self._backward_patch.undo)

    def install(self) -> None:
        _backward_patches.add_listener(weakref.ref(self), self._backward_patch)
        for optimizer in self._optimizers:
            scaled_step = partial(self._step_optimizer, optimizer, optimizer.step)
            # `wraps` preserves the marker that an LR scheduler sets on the method. A later scheduler
            # requires a bound method.
            step = wraps(optimizer.step)(lambda _, closure=None, step=scaled_step: step(closure))
            self._step_patches.set_attribute(optimizer, "step", MethodType(step, optimizer))

    def uninstall(self) -> None:
        self._step_patches.undo()
        self._backward_patch.undo()

    def is_reached_from(self, losses: Any) -> bool:
        """Return whether `losses` depend on one of the weights. The search stops at the last layer."""
        weight_ids = set(map(id, list_parameters(*self._optimizers)))
        return any(id(getattr(node, "variable", None)) in weight_ids for node in iter_autograd_nodes(losses))

    def run_backward(self, backward: Callable[..., None], losses: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        scale = self.scaler.scale(self._one)
        _multiply_gradients(self._optimizers, scale)
        try:
            backward(self.scaler.scale(losses), *args, **kwargs)
        finally:
            _multiply_gradients(self._optimizers, 1 / scale)  # a power of two, so this is exact

    def _step_optimizer(
        self, optimizer: Optimizer, original_step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        __tracebackhide__ = True
        if self._is_in_scaler_step:  # re-entered from `scaler.step`
            return original_step()
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                "Loss scaling does not support LBFGS, which repeats its closure. Use bf16 instead."
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        _multiply_gradients((optimizer,), self.scaler.scale(self._one))
        self._is_in_scaler_step = True
        try:
            self.scaler.step(optimizer)
        finally:
            self._is_in_scaler_step = False
        self.scaler.update()
        return loss


def _patch_backward(scalings: list[weakref.ref[_LossScaling]], patches: Patches) -> None:
    backward = torch.autograd.backward

    @wraps(backward)
    def run_scaled_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        is_nested = private_api.get_current_graph_task_id() != -1  # as in reentrant checkpointing
        for reference in () if is_nested else scalings:
            if (scaling := reference()) and scaling.is_reached_from(tensors):
                return scaling.run_backward(backward, tensors, *args, **kwargs)
        return backward(tensors, *args, **kwargs)

    patches.set_attribute(torch.autograd, "backward", run_scaled_backward)


_backward_patches = SharedPatches(_patch_backward)


@torch.no_grad()
def _multiply_gradients(optimizers: tuple[Optimizer, ...], factor: Tensor) -> None:
    if gradients := [p.grad for p in list_parameters(*optimizers) if p.grad is not None]:
        for device in {gradient.device for gradient in gradients}:
            private_api.foreach_mul_([each for each in gradients if each.device == device], factor.to(device))
