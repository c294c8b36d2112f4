"""The recorded computation of one loss, which can be replayed with other weights, modes or inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb._torch.rng_state import set_global_rng_state
from wincore_nb._torch.tensor_tree import TreeSpec, list_tensors, unflatten_tree
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack


@dataclass(frozen=True)
class RecordedCall:
    """An outermost module call, or a differentiable torch call outside any module.

    Attributes:
        function: The module or the torch function.
        spec: Its `(args, kwargs)` without their tensors.
        input_slots: The slot of each tensor in the arguments. A slot is a number that identifies a value.
        output_slots: The slot of each tensor in the result.
        autocast_dtypes: The autocast dtype of each device type on which autocast was enabled.
        rng_state: For a module, the state of the global generators before the call.
        stack: The user's calls that led to it.
        layer: For a module that a method of its parent called, such as `training_step`, its name there.
    """

    function: Callable[..., Any]
    spec: TreeSpec
    input_slots: list[int]
    output_slots: list[int]
    autocast_dtypes: dict[str, torch.dtype]
    rng_state: dict[str, Any] | None
    stack: CallStack
    layer: str | None

    @property
    def is_model(self) -> bool:
        """Whether `function` is a module with parameters."""
        return isinstance(self.function, nn.Module) and next(self.function.parameters(), None) is not None

    def run_function(self, values: dict[int, Tensor], repeats_random_draws: bool = True) -> list[Tensor]:
        """Call `function` on `values`, add its output tensors to them, and return those tensors."""
        args, kwargs = unflatten_tree(self.spec, [values[slot] for slot in self.input_slots])
        if self.rng_state and repeats_random_draws:
            set_global_rng_state(self.rng_state)
        with ExitStack() as stack:
            for device_type, dtype in self.autocast_dtypes.items():
                stack.enter_context(torch.autocast(device_type, dtype))
            outputs = list_call_outputs(self.function, args, self.function(*args, **kwargs))
        values.update(zip(self.output_slots, outputs, strict=False))  # eval mode may return fewer
        return outputs


@dataclass(frozen=True)
class LossProgram:
    """The calls on which the loss of one backward pass depends.

    Attributes:
        calls: The calls, in order.
        constants: The values that no call produces: copies of the batch, and parameters.
        loss_slot: The slot of the loss, before any `GradScaler`.
        loss: The value that the loop computed.
        line: The user's line that started the backward pass.
        is_complete: False if part of the loss's autograd graph was not recorded.
        gradient_scale: The `gradient` argument of `backward`, by which it multiplied the gradient.
    """

    calls: list[RecordedCall]
    constants: dict[int, Tensor]
    loss_slot: int
    loss: float
    line: SourceLine | None
    is_complete: bool
    gradient_scale: float

    @property
    def loss_stack(self) -> CallStack:
        """The stack of the last call that is not a plain division, which a framework may have added."""
        calls = [each for each in self.calls if "div" not in getattr(each.function, "__name__", "")]
        return (calls or self.calls)[-1].stack

    def copy_constants(self, replacements: Mapping[int, Tensor] | None = None) -> dict[int, Tensor]:
        """Return the initial values of a replay, whose calls may modify them in place."""
        values = self.constants | dict(replacements or {})
        return {slot: value if is_shared_leaf(value) else value.clone() for slot, value in values.items()}

    def compute_loss(self) -> Tensor:
        """Replay the calls with the current weights, and with the recorded dropout masks."""
        values = self.copy_constants()
        for call in self.calls:
            call.run_function(values)
        return values[self.loss_slot]


def is_shared_leaf(tensor: Tensor) -> bool:
    """Return whether a replay must use `tensor` itself, as opposed to a copy."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def list_call_outputs(function: Callable[..., Any], args: tuple[Any, ...], result: Any) -> list[Tensor]:
    """Return the tensors that a call produced. That of an item assignment is its target."""
    return [args[0]] if getattr(function, "__name__", "") == "__setitem__" else list_tensors(result)


def select_dependencies(calls: list[RecordedCall], slots: Iterable[int]) -> list[RecordedCall]:
    """Return the calls that are needed to compute `slots`, in order."""
    needed_slots, selected = set(slots), []
    for call in reversed(calls):
        if not needed_slots.isdisjoint(call.output_slots):
            needed_slots.update(call.input_slots)
            selected.append(call)
    return selected[::-1]
