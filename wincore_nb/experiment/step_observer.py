"""Observes the backward passes, optimizer steps and model calls of a loop that `LoopDriver` runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb._torch.private_api import global_hooks_with_kwargs
from wincore_nb._torch.tensor_tree import list_tensors


@dataclass(frozen=True)
class ObservedModelCall:
    """An outermost call of a module with parameters, with gradients enabled. The tensors are not copies."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@dataclass
class LoopStep:
    """What a loop did between two step boundaries.

    Attributes:
        losses: The detached one-element tensors passed to `backward`, before any `GradScaler`.
        backward_count: The number of backward passes, which is above 1 with gradient accumulation.
        optimizers: The optimizers that stepped, in order.
        batch_count: The number of batches fetched from the training loader.
        model_calls: The model calls, if they were recorded.
    """

    losses: list[Tensor] = field(default_factory=list)
    backward_count: int = 0
    optimizers: list[Optimizer] = field(default_factory=list)
    batch_count: int = 0
    model_calls: list[ObservedModelCall] = field(default_factory=list)


class StepObserver:
    """Fills in `step`, and notifies the driver at each possible step boundary.

    Args:
        is_in_loop: Returns whether the caller is the user's loop.
        on_backward: Called after each outermost backward pass.
        on_optimizer_step: Called after each outermost optimizer step.
    """

    def __init__(
        self,
        is_in_loop: Callable[[], bool],
        on_backward: Callable[[], None],
        on_optimizer_step: Callable[[Optimizer], None],
    ) -> None:
        self.step, self.records_losses = LoopStep(), True
        self._is_in_loop = is_in_loop
        self._on_backward, self._on_optimizer_step = on_backward, on_optimizer_step
        self._scaled_loss: tuple[Tensor, Tensor] | None = None  # the scaled loss and its original
        self._is_in_backward = False
        self._optimizer_depth = 0  # the step of a wrapper or a subclass may enclose another

    def install(self, patches: Patches) -> None:
        """Patch torch until `patches` is undone."""
        backward, scale = torch.autograd.backward, torch.amp.GradScaler.scale
        # The driver's code runs inside these calls, and must not be compiled with the user's step.
        end_backward = torch.compiler.disable(self._end_backward)

        @wraps(backward)
        @skip_dynamo
        def observe_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if self._is_in_backward or not self._is_in_loop():
                return backward(tensors, *args, **kwargs)
            self._is_in_backward = True
            try:
                backward(tensors, *args, **kwargs)
            finally:
                self._is_in_backward = False
            end_backward(tensors)

        @wraps(scale)
        @skip_dynamo
        def observe_scale(scaler: Any, loss: Any) -> Any:
            scaled_loss = scale(scaler, loss)
            self._scaled_loss = (scaled_loss, loss) if isinstance(loss, Tensor) else None
            return scaled_loss

        patches.set_attribute(torch.autograd, "backward", observe_backward)
        patches.set_attribute(torch.amp.GradScaler, "scale", observe_scale)
        for register, hook in (
            (register_optimizer_step_pre_hook, self._begin_optimizer_step),
            (register_optimizer_step_post_hook, self._end_optimizer_step),
        ):
            patches.add_undo_callback(register(torch.compiler.disable(hook)).remove)

    def reset_nesting(self) -> None:
        """Forget the calls in progress, before the loop runs again from its start."""
        self._is_in_backward, self._optimizer_depth, self._scaled_loss = False, 0, None

    @contextmanager
    def record_model_calls(self, before_call: Callable[[nn.Module], object]) -> Iterator[None]:
        """Append to `step.model_calls` inside the block. Compiled models run eagerly there.

        `before_call` receives every module that the loop calls.
        """
        call_stack: list[nn.Module] = []

        def begin_call(module: nn.Module, args: Any) -> None:
            if self._is_in_loop():
                before_call(module)
                call_stack.append(module)

        def end_call(module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
            if not self._is_in_loop() or not call_stack or call_stack[-1] is not module:
                return
            call_stack.pop()
            is_outermost = not call_stack and not self._is_in_backward  # checkpointing recomputes layers
            if is_outermost and torch.is_grad_enabled() and next(module.parameters(), None) is not None:
                self.step.model_calls.append(ObservedModelCall(module, args, kwargs, output))

        with (
            torch.compiler.set_stance("force_eager"),
            register_module_forward_pre_hook(begin_call),
            register_module_forward_hook(end_call, with_kwargs=True, always_call=True) as handle,
        ):
            try:
                yield
            finally:  # `handle.remove` leaves this entry, for which torch.compile would warn of global hooks
                global_hooks_with_kwargs.pop(handle.id, None)

    def _end_backward(self, tensors: Any) -> None:
        scaled = self._scaled_loss
        if scaled and any(root.numel() == 1 for root in list_tensors(tensors)):  # not those of micro-batches
            self._scaled_loss = None
        self.step.backward_count += 1
        if self.records_losses:
            self.step.losses += [
                (scaled[1] if scaled and scaled[0] is root else root).detach().clone()
                for root in list_tensors(tensors)
                if root.numel() == 1
            ]
        del scaled  # the loop may be suspended next, with this frame on its stack
        self._on_backward()

    def _begin_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_in_loop() and not self._is_in_backward:
            self._optimizer_depth += 1

    def _end_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_in_loop() and not self._is_in_backward:
            self._optimizer_depth -= 1
            if not self._optimizer_depth:
                self.step.optimizers.append(optimizer)
                self._on_optimizer_step(optimizer)
