"""Traces the torch calls of a forward pass, to find the first one at which two passes differ."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wincore_nb._torch.patches import Patches
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb._torch.unwrapping import strip_compile_wrappers
from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb._utils.user_code import SourceLine, find_user_line, is_user_file
from wincore_nb.check.loss_program import RecordedCall, list_call_outputs
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack, get_innermost_line
from wincore_nb.diagnostics.probes.provenance.searches import find_layer_line
from wincore_nb.diagnostics.probes.tensor_checks import is_dense_tensor

_MAX_TRACE_BYTES = 2**30
_ATTENTION_BUILDERS = ("TransformerEncoderLayer", "TransformerDecoderLayer", "Transformer")
_MIN_RELATIVE_CHANGE = 1e-5


@dataclass(frozen=True)
class TracedOperation:
    """One torch call.

    Attributes:
        name: The function's name.
        module: The innermost module that was running.
        layer: That module's name in the model, or its class name if it is the model.
        line: The innermost line of the user's code.
        output: A CPU copy of the call's first output, or an empty tensor if the trace keeps no outputs.
        input_indices: The indices in the trace of the operations that produced its inputs.
        stack: The user's calls.
    """

    name: str
    module: nn.Module | None
    layer: str | None
    line: SourceLine | None
    output: Tensor
    input_indices: list[int]
    stack: CallStack

    def describe_location(self) -> str:
        """Return text such as "`softmax` in layer `gate` (Gate) at In[3]:5"."""
        class_name = type(self.module).__name__
        layer = f"`{class_name}`" if self.layer == class_name else f"layer `{self.layer}` ({class_name})"
        line = f" at {format_source_location(*self.line)}" if self.line else ""
        return f"`{self.name}`{f' in {layer}' if self.layer else ''}{line}"


type OperationChanges = list[tuple[TracedOperation, Tensor]]  # each with a mask of its changed elements


def find_changes(expected: Tensor, actual: Tensor, is_exact: bool = False) -> Tensor:
    """Return a mask of the elements that differ, by more than rounding error unless `is_exact`."""
    if expected.shape != actual.shape:
        return torch.ones_like(expected, dtype=torch.bool)
    if not expected.is_floating_point() or not expected.numel():
        return expected != actual
    magnitude = expected.nan_to_num(0, 0, 0).abs().float().mean().item()
    tolerance = 0 if is_exact else max(_MIN_RELATIVE_CHANGE, torch.finfo(expected.dtype).eps)
    return ~torch.isclose(actual, expected, rtol=tolerance, atol=tolerance * magnitude, equal_nan=True)


def trace_operations(
    models: list[nn.Module], run_pass: Callable[[], object], keeps_outputs: bool = True
) -> list[TracedOperation]:
    """Return the torch calls of `run_pass`, up to 1 GiB of outputs. `models` give the layers their names."""
    with _OperationTracer(models, keeps_outputs).collect_operations() as operations:
        run_pass()
    return operations


def compare_operations(
    models: list[nn.Module],
    run_first: Callable[[], object],
    run_second: Callable[[], object],
    is_exact: bool = False,
) -> OperationChanges:
    """Trace two passes of `models`, up to their first different call."""
    traces = [trace_operations(models, run_pass) for run_pass in (run_first, run_second)]
    changes = []
    for first, second in zip(*traces, strict=False):
        if first.name != second.name:
            break
        changes.append((first, find_changes(first.output, second.output, is_exact)))
    return changes


def get_location_data(operation: TracedOperation | None) -> dict[str, Any]:
    """Return the arguments of `create_finding` that locate `operation`."""
    return (
        {"line": operation.line, "layer": operation.layer, "operation": operation.name} if operation else {}
    )


def locate_constructor(models: list[nn.Module], operation: TracedOperation) -> tuple[str, dict[str, Any]]:
    """Return a sentence and finding arguments that name the line that constructed the operation's layer."""
    layer = operation.module
    model = next((each for each in models if layer is not None and layer in each.modules()), None)
    builders = _ATTENTION_BUILDERS if isinstance(layer, nn.MultiheadAttention) else ()
    line = (
        None if layer is None or model is None else find_layer_line(operation.stack, model, layer, builders)
    )
    return describe_origin(operation, line, "The layer is created at")


def describe_origin(
    operation: TracedOperation, line: SourceLine | None, phrase: str
) -> tuple[str, dict[str, Any]]:
    """Return the sentence " PHRASE LINE." and finding arguments that make `line`, if any, the one to edit."""
    data = get_location_data(operation)
    if line is None:
        return "", data
    if operation.line and operation.line != line:
        data["observed_source"] = format_source_location(*operation.line)
    return f" {phrase} {format_source_location(*line)}.", data | {"line": line}


class _OperationTracer(TorchFunctionMode):
    def __init__(self, models: list[nn.Module], keeps_outputs: bool) -> None:
        super().__init__()
        self._keeps_outputs = keeps_outputs
        self._names = {
            module: strip_compile_wrappers(name) for model in models for name, module in model.named_modules()
        }
        self._operations: list[TracedOperation] = []
        self._module_stack: list[nn.Module] = []
        self._producer_indices: dict[int, int] = {}  # by the id of a tensor
        self._size_bytes = 0

    @contextmanager
    def collect_operations(self) -> Iterator[list[TracedOperation]]:
        call_module, patches = nn.Module.__call__, Patches()

        def track_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module not in self._names:  # it was built in `forward`, so the module that built it is named
                return call_module(module, *args, **kwargs)
            self._module_stack.append(module)
            try:
                return call_module(module, *args, **kwargs)
            finally:
                self._module_stack.pop()

        try:
            patches.set_attribute(nn.Module, "__call__", track_module)
            with self:
                yield self._operations
        finally:
            patches.undo()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = [each for each in list_call_outputs(func, args, result) if is_dense_tensor(each)]
        name = getattr(func, "__name__", "").strip("_")
        frame = sys._getframe(1)
        is_own_call = str(frame.f_globals.get("__name__")).startswith("wincore_nb.") and name == "clone"
        if not outputs or is_own_call or "empty" in name or self._size_bytes > _MAX_TRACE_BYTES:
            return result
        module = self._module_stack[-1] if self._module_stack else None
        layer, line, stack = self._locate_operation(module, frame)
        producers = (self._producer_indices.get(id(each)) for each in list_tensors((args, kwargs)))
        input_indices = [index for index in producers if index is not None]
        output = outputs[0].detach().to("cpu", copy=True) if self._keeps_outputs else torch.empty(0)
        operation = TracedOperation(name, module, layer, line, output, input_indices, stack)
        self._producer_indices |= dict.fromkeys(map(id, outputs), len(self._operations))
        self._operations.append(operation)
        self._size_bytes += operation.output.nbytes
        return result

    def _locate_operation(
        self, module: nn.Module | None, frame: FrameType
    ) -> tuple[str | None, SourceLine | None, CallStack]:
        """Return the `layer`, `line` and `stack` of the operation that `frame` calls within `module`."""
        line, stack, inner_count = find_user_line(frame), capture_stack(), 0
        while frame.f_back and frame.f_code is not RecordedCall.run_function.__code__:
            frame, inner_count = frame.f_back, inner_count + is_user_file(frame.f_code.co_filename)
        line = None if line == find_user_line(frame) else line  # the replay's callers are irrelevant
        layer = None if module is None else self._names[module] or type(module).__name__
        call = frame.f_locals.get("self")
        if not isinstance(call, RecordedCall):
            return layer, line, stack
        # The loop's calls lie between the model's and those that started the check.
        stack = (*stack[:inner_count], *call.stack, *stack[inner_count:]) if inner_count else call.stack
        if module in (None, call.function):  # the loop itself calls it
            return call.layer or layer, line or get_innermost_line(stack), stack
        return layer, line, stack
