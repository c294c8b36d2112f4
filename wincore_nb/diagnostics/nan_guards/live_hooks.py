"""Checks every layer of the real steps. This is the fallback for a NaN that a replay does not reproduce."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, isfinite, nan
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from wincore_nb._torch.code_monitor import add_return_listener, add_start_listener
from wincore_nb._torch.patches import Patches
from wincore_nb.diagnostics.nan_guards.call_recorder import has_real_values
from wincore_nb.diagnostics.nan_guards.finite_checks import (
    get_float_values,
    list_named_floats,
    read_nonfinite_value,
)
from wincore_nb.diagnostics.nan_guards.origins import ModelTest, NanOrigin, describe_argument
from wincore_nb.diagnostics.probes.call_observer import MODULE_CALL_CODE
from wincore_nb.diagnostics.probes.error_boundary import ProbeErrorBoundary

_MAX_TENSORS = 20_000  # between two checks


@dataclass(slots=True)
class _LayerTensor:
    """An input or output of the last module in `modules`, reduced to its maximum on the device.

    Attributes:
        model_input: For an input of a model, its path in the arguments and its values.
        gradient_sum: The sum of its gradient, once that has been computed.
    """

    modules: tuple[nn.Module, ...]
    is_input: bool
    maximum: Tensor
    model_input: tuple[str, Tensor] | None
    has_grad: bool
    gradient_sum: Tensor | None = None

    def record_gradient(self, gradient: Tensor | None) -> None:
        if (values := get_float_values(gradient)) is not None and not _is_capturing():
            self.gradient_sum = values.detach().sum(dtype=torch.float32)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class LiveHooks:
    """Reduces the inputs, outputs and gradients of this thread's modules, until `patches` is undone."""

    def __init__(self, is_model: ModelTest, on_error: Callable[[Exception], None], patches: Patches) -> None:
        self._is_model = is_model
        self._tensors: deque[_LayerTensor] = deque(maxlen=_MAX_TENSORS)
        self._calls: list[tuple[FrameType, nn.Module]] = []
        boundary = ProbeErrorBoundary(lambda name, error: on_error(error))  # it ignores other threads
        on_start, on_end = (boundary("live hooks", each) for each in (self.record_inputs, self._end_call))
        add_start_listener([MODULE_CALL_CODE], on_start, lambda frame, error: on_end(frame), patches)
        add_return_listener([MODULE_CALL_CODE], on_end, patches)

    def record_inputs(self, frame: FrameType) -> None:
        """Record the module call that starts in `frame`."""
        if not has_real_values() or _is_capturing():
            return
        variables = frame.f_locals
        is_model_call = not self._calls
        if not is_model_call or self._is_model(variables["self"]):
            self._calls.append((frame, variables["self"]))
            for path, values in list_named_floats(variables["args"]) + list_named_floats(variables["kwargs"]):
                self._record_tensor(values, True, (path, values.detach()) if is_model_call else None)

    def record_model_output(self, output: Any) -> None:
        """Record the end of the outermost call now, ahead of the listener."""
        if self._calls:
            self._end_call(self._calls[-1][0], output)

    def _end_call(self, frame: FrameType, output: Any = None) -> None:
        if self._calls and self._calls[-1][0] is frame:
            for _, values in list_named_floats(output):
                self._record_tensor(values, False, None)
            self._calls.pop()

    def _record_tensor(self, values: Tensor, is_input: bool, model_input: tuple[str, Tensor] | None) -> None:
        modules = tuple(module for _, module in self._calls)
        record = _LayerTensor(modules, is_input, values.detach().max(), model_input, torch.is_grad_enabled())
        self._tensors.append(record)
        if values.grad_fn is not None:  # a module's backward hook would break in-place operations
            values.register_hook(unserializable_hook(lambda gradient: record.record_gradient(gradient)))

    def clear_records(self) -> None:
        self._tensors.clear()

    def clear_inference_records(self) -> None:
        """Drop the records that no backward pass will need."""
        self._tensors = deque((each for each in self._tensors if each.has_grad), _MAX_TENSORS)

    def find_origin(self, loss: float | None) -> NanOrigin | None:
        """Return the first layer with a non-finite value, or None if no pass has been recorded.

        Args:
            loss: The non-finite loss or output, or None if only the gradients are not finite.
        """
        if not self._tensors:
            return None
        origin = self._find_backward_origin() if loss is None else self._find_forward_origin(loss)
        if origin:
            origin.uses_float16 = any(each.maximum.dtype is torch.float16 for each in self._tensors)
        return origin

    def _find_forward_origin(self, loss: float) -> NanOrigin:
        for record in self._tensors:
            if (value := record.maximum.item()) < inf:
                continue
            if record.model_input:
                argument = describe_argument(record.modules[0], *record.model_input, value)
                return NanOrigin(value, stored_tensor=record.model_input[1], argument=argument)
            # A layer's input was computed by the code of its parent.
            origin = NanOrigin(value, record.modules[:-1] if record.is_input else record.modules)
            origin.stored_tensor = next(
                filter(_is_nonfinite, origin.modules[-1].parameters(recurse=False)), None
            )
            origin.is_overflow = value == inf and record.maximum.dtype is torch.float16
            return origin
        return NanOrigin(loss)

    def _find_backward_origin(self) -> NanOrigin | None:
        for record in reversed(self._tensors):
            if record.gradient_sum is not None and not isfinite(value := record.gradient_sum.item()):
                # The gradient of a layer's output was computed by the code of its parent.
                modules = record.modules if record.is_input else record.modules[:-1]
                return NanOrigin(
                    value, modules, is_backward=True, is_exact=not modules[-1:] or not modules[-1]._modules
                )
        for record in reversed(self._tensors):
            if any(_is_nonfinite(each.grad) for each in record.modules[-1].parameters(recurse=False)):
                return NanOrigin(nan, record.modules, is_backward=True, is_exact=False)
        return None


def _is_nonfinite(tensor: Tensor | None) -> bool:
    return (values := get_float_values(tensor)) is not None and read_nonfinite_value(values) is not None
