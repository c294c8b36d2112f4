"""Saves the buffers, attributes and RNG state that a module call reads and may then change."""

from __future__ import annotations

import re
import sys
import weakref
from dataclasses import dataclass, field
from pickle import dumps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb._torch.private_api import NormBase
from wincore_nb._torch.rng_state import (
    get_global_rng_state,
    get_gpu_rng_state,
    get_host_rng_state,
    substitute_rng_state,
)
from wincore_nb._torch.tensor_tree import SCALAR_TYPES
from wincore_nb._utils.user_code import is_user_file
from wincore_nb.diagnostics.probes.buffer_snapshot import MAX_SNAPSHOT_BYTES, list_state_buffers
from wincore_nb.diagnostics.probes.tensor_checks import is_plain_tensor

type GlobalScalars = dict[int, dict[str, Any]]

_RANDOM_LAYER_PATTERN = re.compile(r"Dropout|RReLU|Attention|Transformer|Fractional|(RNN|LSTM|GRU)$")
_RNG_TEST_CALLS = 4  # of each layout, with and without gradients
_LAYOUT_REFRESH_CALLS = 512  # a model may gain layers during training


@dataclass(slots=True)
class SavedState:
    """State from before a call.

    Attributes:
        rng_state: The state of the global generators that the call may draw from.
        dictionaries: Pairs of a module's `__dict__` or buffer table, and a shallow copy of it.
        tensors: Pairs of a tensor and a copy of it.
        global_scalars: The scalar variables of the user's namespaces, by the namespace's id.
    """

    rng_state: dict[str, Any] | None = None
    dictionaries: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)
    tensors: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    global_scalars: GlobalScalars | None = None

    def load_state(self) -> None:
        """Write the state back. Call this only inside `isolate_replay`, which undoes it."""
        if self.rng_state:
            substitute_rng_state(self.rng_state)
        for current, saved in self.dictionaries:
            current.clear()
            current.update(saved)
        for tensor, copy in self.tensors:
            if tensor.shape == copy.shape:
                tensor.detach().copy_(copy)


def get_torch_rng_state() -> dict[str, Any]:
    """Return the state of torch's generators, which is much cheaper to read than Python's and NumPy's."""
    return {"cpu": torch.get_rng_state(), **get_gpu_rng_state()}


def read_global_scalars() -> GlobalScalars:
    """Return the scalar globals of the user's code on the stack, such as a notebook's loop variable."""
    scalars: GlobalScalars = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_user_file(frame.f_code.co_filename) and id(namespace := frame.f_globals) not in scalars:
            items = namespace.copy().items()  # another thread may add a variable
            scalars[id(namespace)] = {name: value for name, value in items if type(value) in SCALAR_TYPES}
        frame = frame.f_back
    return scalars


class ModuleLayout:
    """Lists the submodules of a model that have state, so that saving it does not traverse the model.

    Attributes:
        has_parameters: Whether it is a model, as opposed to a loss or a transform.
        module_count: The number of its modules, including itself.
        replay_blocker: Why its calls cannot be replayed, or None.
    """

    def __init__(self, model: nn.Module) -> None:
        modules, parameters = list(model.modules()), list(model.parameters())
        self.has_parameters, self.module_count = bool(parameters), len(modules)
        self.replay_blocker = _find_replay_blocker(modules, parameters)
        self.remaining_calls = _LAYOUT_REFRESH_CALLS
        self._custom = [weakref.ref(each) for each in modules if not _is_torch_layer(each)]
        # torch's normalization layers either read their statistics or update them, never both.
        self._buffered = [
            weakref.ref(each) for each in modules if each._buffers and not isinstance(each, NormBase)
        ]
        self._remaining_rng_tests = dict.fromkeys((False, True), _RNG_TEST_CALLS if self._custom else 0)
        self._uses_python_rng = False
        self._uses_cpu_rng = not (parameters and all(each.is_cuda for each in parameters))
        self._is_random = bool(self._custom) or any(
            _RANDOM_LAYER_PATTERN.search(type(each).__name__) for each in modules
        )

    def save_state(self) -> SavedState:
        state = SavedState()
        if self._uses_python_rng or self._remaining_rng_tests[torch.is_grad_enabled()]:
            state.rng_state = get_global_rng_state()
        elif self._is_random:
            state.rng_state = get_torch_rng_state() if self._uses_cpu_rng else get_gpu_rng_state()
        state.dictionaries = [
            (attributes := vars(module), attributes.copy())
            for reference in self._custom
            if (module := reference()) is not None
        ]
        remaining_bytes = MAX_SNAPSHOT_BYTES
        for reference in self._buffered:
            if (module := reference()) is not None and type(module._buffers) is dict:
                state.dictionaries.append((module._buffers, module._buffers.copy()))
                for _, buffer in list_state_buffers(module, module._buffers):
                    if buffer.nbytes <= remaining_bytes:
                        remaining_bytes -= buffer.nbytes
                        state.tensors.append((buffer, buffer.detach().clone()))
        return state

    def detect_host_rng(self, state: SavedState) -> None:
        """After a call, test whether it has drawn from the Python, NumPy or CPU generator since `state`."""
        has_grad = torch.is_grad_enabled()
        if self._remaining_rng_tests[has_grad] and (before := state.rng_state) and "python" in before:
            self._remaining_rng_tests[has_grad] -= 1
            after = get_host_rng_state()
            self._uses_cpu_rng |= not torch.equal(before["cpu"], after["cpu"])
            self._uses_python_rng |= any(
                dumps(before[key]) != dumps(after[key]) for key in ("python", "numpy")
            )


class LayoutCache:
    """The layout of each module that is called directly by the training loop."""

    def __init__(self) -> None:
        self._layouts: weakref.WeakKeyDictionary[nn.Module, ModuleLayout] = weakref.WeakKeyDictionary()

    def get_layout(self, module: nn.Module) -> ModuleLayout:
        layout = self._layouts.get(module)
        if layout is None or not layout.remaining_calls:
            layout = self._layouts[module] = ModuleLayout(module)
        layout.remaining_calls -= 1
        return layout


def _is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")


def _find_replay_blocker(modules: list[nn.Module], parameters: list[nn.Parameter]) -> str | None:
    has_fsdp = any(type(each).__name__ == "FullyShardedDataParallel" for each in modules)
    if has_fsdp or any(hasattr(each, "device_mesh") for each in parameters):
        return "the model is sharded across ranks"
    if any(isinstance(each, nn.SyncBatchNorm) for each in modules):
        return "SyncBatchNorm communicates with other ranks"
    if any(is_plain_tensor(each) and each._post_accumulate_grad_hooks for each in parameters):
        return "hooks may update the weights during the backward pass"
    return None
