"""Detects the optimizers, operators and precision of a step by observing a few calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.tune.update_error import MAX_CALLS_PER_UPDATE, observe_updates

# The prefix of an autograd node's name -> the SDPBackend that creates it.
_ATTENTION_BACKENDS = {
    "ScaledDotProductFlashAttention": "FLASH_ATTENTION",
    "ScaledDotProductCudnnAttention": "CUDNN_ATTENTION",
    "ScaledDotProductEfficientAttention": "EFFICIENT_ATTENTION",
    "SafeSoftmax": "MATH",
}


@dataclass
class StepInspection:
    """What a step was observed to do.

    Attributes:
        optimizers: The optimizers that stepped, in order of first use.
        operators: The names of the nodes in its autograd graphs.
        uses_half_precision: Whether those graphs contain fp16 or bf16 tensors.
        calls_per_update: The number of calls per optimizer update, which is above 1 with gradient
            accumulation.
    """

    optimizers: list[Optimizer] = field(default_factory=list)
    operators: set[str] = field(default_factory=set)
    uses_half_precision: bool = False
    calls_per_update: int = 1

    def has_operator(self, operator: str) -> bool:
        return any(name.startswith(operator) for name in self.operators)

    @property
    def attention_backends(self) -> list[str]:
        return [backend for operator, backend in _ATTENTION_BACKENDS.items() if self.has_operator(operator)]

    @property
    def is_compiled(self) -> bool:
        return self.has_operator("CompiledFunction")

    def record_autograd_graph(self, losses: Any) -> None:
        for node in iter_autograd_nodes(losses):
            self.operators.add(node.name())
            dtypes = {each.dtype for each in node._input_metadata}
            if node.name().startswith("CompiledFunction"):
                dtypes |= {each.dtype for each in list_tensors(getattr(node, "saved_tensors", ()))}
            self.uses_half_precision |= bool(dtypes & {torch.float16, torch.bfloat16})


def iter_autograd_nodes(outputs: Any) -> Iterator[Any]:
    """Yield each node of the autograd graph of the tensors in `outputs` once, the last layers first."""
    pending, visited = deque(output.grad_fn for output in list_tensors(outputs)), set()
    while pending:
        if (node := pending.popleft()) is not None and node not in visited:
            visited.add(node)
            yield node
            pending += (source for source, _ in node.next_functions)


def inspect_step(step: Callable[[], Any], update_count: int = 0) -> StepInspection:
    """Call `step` until its first optimizer has updated `update_count` times, or once if that is 0."""
    inspection, patches, backward = StepInspection(), Patches(), torch.autograd.backward
    update_calls: list[int] = []
    record_graph = torch.compiler.disable(inspection.record_autograd_graph)

    @skip_dynamo
    def record_and_backward(losses: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        record_graph(losses)
        backward(losses, *args, **kwargs)

    def record_update(optimizer: Optimizer) -> None:
        if optimizer not in inspection.optimizers:
            inspection.optimizers.append(optimizer)
        if optimizer is inspection.optimizers[0] and call_index not in update_calls:
            update_calls.append(call_index)

    try:
        patches.set_attribute(torch.autograd, "backward", record_and_backward)
        with observe_updates(record_update):
            for call_index in range(2 * MAX_CALLS_PER_UPDATE):  # noqa: B007
                step()
                if len(update_calls) >= update_count:
                    break
    finally:
        patches.undo()
    inspection.calls_per_update = update_calls[-1] - update_calls[-2] if update_calls[1:] else 1
    return inspection
