"""The recorded calls of a step. Each refers to the producers of its inputs, and holds no activation."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wincore_nb._torch.tensor_tree import TreeSpec
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.nan_guards.batch_tracker import BatchRows
from wincore_nb.diagnostics.nan_guards.finite_checks import DeferredMaximum
from wincore_nb.diagnostics.nan_guards.module_state import ModuleLayout, SavedState


@dataclass(slots=True, weakref_slot=True, eq=False)
class ConstantInput:
    """A tensor that no recorded call produced, such as a batch or a parameter.

    Attributes:
        tensor: The tensor, or a copy if the call may modify it or the loop has since done so.
        version: Its version counter at the call, or None if a later change is expected.
        rows: The samples in its rows, if it comes from a DataLoader.
    """

    tensor: Tensor
    version: int | None
    rows: BatchRows | None


class CallOutput(NamedTuple):
    """One of the tensors that `call` returned."""

    call: GuardedCall
    position: int


type CallInput = ConstantInput | CallOutput


@dataclass(slots=True, eq=False)
class GuardedCall:
    """An outermost call of a module or compiled function, or a torch call outside those.

    Attributes:
        spec: Its arguments and keyword items without their tensors, which are `inputs`.
        options: Its keyword arguments, if they are all scalars. They are then not in `spec`.
        number: Its position in the thread's sequence of calls.
        first_step: The step of the oldest call that it depends on.
        line: The user's line that made the call.
        autocast_dtypes: The autocast dtype of each device type on which autocast was enabled.
        is_data: Whether it only preprocesses data, so that no gradient flows through it.
        is_row_selection: Whether it may select a batch from a tensor of samples, in a loop with no loader.
        in_place_depth: For an in-place operation on a batch, the number of such operations up to this one.
        has_backward_pass: Whether a backward pass ran inside it.
        layout: That of `function`, if it is a module.
    """

    function: Callable[..., Any]
    spec: TreeSpec
    options: dict[str, Any]
    inputs: list[CallInput]
    number: int
    first_step: int
    line: SourceLine | None
    autocast_dtypes: dict[str, torch.dtype]
    has_grad: bool
    state: SavedState | None = None
    is_data: bool = False
    is_row_selection: bool = False
    in_place_depth: int = 0
    is_compiled: bool = False
    has_backward_pass: bool = False
    layout: ModuleLayout | None = None

    @property
    def is_model(self) -> bool:
        """Whether `function` is a module with parameters."""
        return self.layout is not None and self.layout.has_parameters

    @property
    def replay_blocker(self) -> str | None:
        """Why the call cannot be replayed, or None."""
        return self.layout.replay_blocker if self.layout else None


@dataclass(slots=True, eq=False)
class GuardedPass:
    """A backward pass, or a model call whose output is checked.

    Attributes:
        roots: The tensors passed to `backward`.
        root_gradients: The gradient passed for each root, or None.
        losses: The values of the roots, before any loss scaling.
        loss_maximum: Their largest magnitude, if the step's check may be deferred.
        last_call: The call whose output is checked, or the call inside which the backward pass ran.
        has_raised: Whether `last_call` raised an exception.
        backward_number: For a pass inside `last_call`, its position among those, counted from 1.
        state: For a CUDA graph, the state before its replay. For a deferred check, that before the step.
        static_rows: For a CUDA graph, the samples that each static input holds, by the tensor's id.
    """

    roots: list[CallInput] = field(default_factory=list)
    root_gradients: list[CallInput | None] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    loss_maximum: DeferredMaximum | None = None
    last_call: GuardedCall | None = None
    has_raised: bool = False
    backward_number: int = 0
    state: SavedState | None = None
    static_rows: dict[int, BatchRows] = field(default_factory=dict)

    def collect_calls(self) -> set[GuardedCall]:
        """Return the calls that the pass depends on."""
        calls = {self.last_call} if self.last_call else set()
        sources = [*self.roots, *self.root_gradients, *(self.last_call.inputs if self.last_call else ())]
        for source in sources:
            if type(source) is CallOutput and source.call not in calls:
                calls.add(source.call)
                sources += source.call.inputs
        return calls

    def list_calls(self) -> list[GuardedCall]:
        """Return the calls that the pass depends on, in their original order."""
        return sorted(self.collect_calls(), key=lambda call: call.number)

    def iter_parameters(self) -> Iterator[Tensor]:
        """Iterate over the parameters of the called modules, and the leaves that the calls received."""
        for call in self.list_calls():
            if isinstance(call.function, nn.Module):
                yield from call.function.parameters()
            for source in call.inputs:
                if isinstance(source, ConstantInput) and source.tensor.requires_grad:
                    yield source.tensor


def may_use_graph_trees() -> bool:
    """Return whether a tensor may be a compiled CUDA graph's output, which its next call invalidates."""
    return "torch._inductor.cudagraph_trees" in sys.modules
