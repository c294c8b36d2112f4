"""Observes every call of one model for a limited period, including calls in steps that are not inspected."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeGuard

from torch import Tensor, nn

from wincore_nb._torch.code_monitor import add_return_listener
from wincore_nb._torch.patches import Patches
from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb.diagnostics.probes.async_readback import ASYNC_DEVICES
from wincore_nb.diagnostics.probes.call_observer import MODULE_CALL_CODE, is_eager
from wincore_nb.diagnostics.probes.probe import Probe
from wincore_nb.diagnostics.probes.tensor_checks import is_dense_tensor

_MAX_INPUTS = 8


def find_batch_tensors(tree: Any) -> dict[str, Tensor]:
    """Return the first non-empty dense tensors of a batch or of a call's arguments, by innermost key."""
    tensors: dict[str, Tensor] = {}
    for path, tensor in iter_leaves_with_paths(tree, max_depth=4, containers_only=True):
        if is_batch_tensor(tensor):
            key = path[-1] if path else ""
            tensors[key if isinstance(key, str) and key not in tensors else str(len(tensors))] = tensor
            if len(tensors) == _MAX_INPUTS:
                break
    return tensors


def is_batch_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a plain, dense, real tensor with at least one dimension and one element."""
    return (
        type(value) is Tensor
        and is_dense_tensor(value)
        and not (value.is_quantized or value.is_complex())
        and value.device.type in ("cpu", "cuda", *ASYNC_DEVICES)
        and value.ndim > 0
        and value.numel() > 0
    )


class ModelCallListener:
    """Calls `callback(model, inputs)` after each call of a model on the thread of `probe`.

    `inputs` is the result of `find_batch_tensors`. While it is active, every module call is slower.
    """

    def __init__(self, probe: Probe, callback: Callable[[nn.Module, dict[str, Tensor]], None]) -> None:
        self._readback, self._callback = probe.context.readback, callback
        self._notify_safely = probe.context.boundary(probe.name, self._notify_callback)
        self._get_model: Callable[[], nn.Module | None] = lambda: None
        self._patches = Patches()

    def start(self, model: nn.Module) -> None:
        """Observe `model` instead of any previous one, including a call that is in progress."""
        self.stop()
        self._get_model = weakref.ref(model)
        add_return_listener([MODULE_CALL_CODE], self._filter_return, self._patches)

    def stop(self) -> None:
        self._patches.undo()

    def _filter_return(self, frame: FrameType, output: Any) -> None:
        variables = frame.f_locals
        if variables["self"] is self._get_model():
            self._notify_safely(variables["self"], (variables["args"], variables["kwargs"]))

    def _notify_callback(self, model: nn.Module, arguments: Any) -> None:
        if is_eager(self._readback):
            self._callback(model, find_batch_tensors(arguments))
