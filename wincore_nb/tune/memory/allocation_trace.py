"""Records the size, lifetime and origin of every tensor that training steps allocate on one device."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from wincore_nb._torch import private_api
from wincore_nb._torch.private_api import TorchDispatchMode
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.tune.memory.deferred_tensor import get_pending_value
from wincore_nb.tune.memory.lazy_logits import LazyLogits
from wincore_nb.tune.memory.offloading import OffloadedTensor, can_offload
from wincore_nb.tune.memory.repeated_output import get_computed_part


class MemoryKind(StrEnum):
    """What a tensor is for."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "activations"
    INPUTS_AND_LOSS = "inputs and loss"
    TEMPORARY = "temporary"
    OTHER = "other tensors"


@dataclass(eq=False)
class Allocation:
    """One storage. Time is counted in operators.

    Attributes:
        key: Identifies the same allocation in a trace with another batch size.
        layer: The innermost module whose forward pass made it, or "".
        start: The operator that made it, or 0 if it is older than the trace.
        end: The last operator during which it existed.
        last_use: The last operator that read it.
        depends_on_model: Whether it was computed from a layer's activations.
    """

    key: tuple[object, ...]
    size_bytes: int
    kind: MemoryKind
    operator: str = ""
    layer: str = ""
    start: int = 0
    end: float = math.inf
    last_use: int = 0
    depends_on_model: bool = False
    is_weight_copy: bool = False
    is_made_in_backward: bool = False
    is_freed_in_backward: bool = False
    reference_count: int = 0  # of its storage, and of offloaded copies that stand for it


@dataclass(eq=False)
class _SavedAllocation:
    tensor: OffloadedTensor
    allocation: Allocation


@dataclass(eq=False)
class LayerCall:
    """A forward pass of a module, from its first operator to its last, and the start of its backward."""

    layer: str
    start: int
    inputs: list[Allocation]
    end: int = 0
    outputs: list[Allocation] = field(default_factory=list)
    logit_factors: list[Allocation] = field(default_factory=list)  # what deferred outputs keep alive
    backward_start: float = math.inf
    returns_loss: bool = False


class StepAllocationTrace(TorchDispatchMode):
    """Use `record_steps`, and call `begin_step` before each step. The last step is the one that counts.

    Args:
        device: The device whose tensors are recorded.
        layer_names: The name of each module to attribute allocations to.

    Attributes:
        time: The number of operators so far.
        step_start: The time at which the latest step began.
    """

    def __init__(self, device: torch.device, layer_names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.allocations: list[Allocation] = []
        self.calls: list[LayerCall] = []
        self.time = self.step_start = self._step_index = 0
        self._device, self._layer_names = device, dict(layer_names)
        self._live: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}  # by the id of the storage
        self._call_stack: list[LayerCall] = []
        self._is_paused = False
        self._key_counts: Counter[tuple[object, ...]] = Counter()

    @contextmanager
    def record_steps(self, offloads: bool = False) -> Iterator[None]:
        """If `offloads` is true, saved tensors move to RAM, and are recorded as if they had stayed."""
        with (
            saved_tensors_hooks(self._offload_tensor, self._reload_tensor) if offloads else nullcontext(),
            register_module_forward_pre_hook(self._begin_call),
            register_module_forward_hook(self._end_call, always_call=True),
            self,
        ):
            try:
                yield
            finally:
                self._live.clear()
                self._layer_names.clear()

    def begin_step(self) -> None:
        """Forget older tensors that only earlier steps used. The saved state may be what keeps them alive."""
        self.allocations = [each for each in self.allocations if each.start]
        self._live = {key: entry for key, entry in self._live.items() if entry[0].start}
        self.step_start, self._step_index = self.time + 1, self._step_index + 1

    def label_tensors(self, tensors: Iterable[Tensor], kind: MemoryKind) -> None:
        for allocation in self._find_allocations(tensors):
            allocation.kind, allocation.layer = kind, ""

    def add_untracked_memory(self, allocated_bytes: int) -> None:
        """Account for the part of an allocator's current total that no recorded operator used."""
        untracked_bytes = allocated_bytes - sum(each.size_bytes for each, _ in self._live.values())
        self.allocations.append(Allocation(("untracked",), max(0, untracked_bytes), MemoryKind.OTHER))

    def add_optimizer_memory(self, size_bytes: int) -> None:
        """Account for temporary tensors of the optimizer step that has just ended, which it was spared."""
        allocation = Allocation(("optimizer",), size_bytes, MemoryKind.TEMPORARY, start=self.time)
        self.allocations.append(allocation)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused or (operator.is_view and operator is not torch.ops.aten.lift_fresh.default):
            return operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        # The argument of `lift_fresh` is new, from `torch.tensor`.
        operands = [] if name == "lift_fresh" else self._find_allocations(_list_operands(args))
        depends_on_model = any(each.depends_on_model or each.layer for each in operands)
        result = operator(*args, **(kwargs or {}))
        self.time += 1
        for each in operands:
            each.last_use = self.time
        outputs = _list_operands([result])
        for storage in self._list_storages(outputs):
            if id(storage) not in self._live:
                self._track_storage(storage, allocation := self._create_allocation(name, storage.nbytes()))
                allocation.depends_on_model = depends_on_model
                allocation.is_weight_copy = name == "_to_copy" and isinstance(args[0], nn.Parameter)
        if workspace_bytes := _estimate_workspace_bytes(name, args, outputs, self._device):
            workspace = self._create_allocation(f"{name} workspace", workspace_bytes)
            workspace.kind, workspace.end = MemoryKind.TEMPORARY, self.time
            workspace.depends_on_model = depends_on_model
        return result

    def _create_allocation(self, operator: str, size_bytes: int) -> Allocation:
        is_in_backward, layer = _is_in_backward(), self._call_stack[-1].layer if self._call_stack else ""
        if is_in_backward or not (layer or torch.is_grad_enabled()):
            kind = MemoryKind.TEMPORARY
        else:
            kind = MemoryKind.ACTIVATIONS if layer else MemoryKind.INPUTS_AND_LOSS
        key = self._create_key(operator, layer, is_in_backward)
        self.allocations.append(allocation := Allocation(key, size_bytes, kind, operator, layer, self.time))
        allocation.is_made_in_backward = is_in_backward
        return allocation

    def _create_key(self, *origin: object) -> tuple[object, ...]:
        self._key_counts[self._step_index, *origin] += 1
        return self._step_index, *origin, self._key_counts[self._step_index, *origin]

    def _list_storages(self, tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
        plain = (each for each in tensors if type(each).__torch_dispatch__ is Tensor.__torch_dispatch__)
        return [x.untyped_storage() for x in plain if x.device == self._device and x.layout is torch.strided]

    def _find_allocations(self, tensors: Iterable[Tensor]) -> list[Allocation]:
        """Return the allocation of each tensor, adding those that are older than the trace."""
        storages = self._list_storages(tensors)
        for storage in storages:
            if id(storage) not in self._live:
                self.allocations.append(Allocation(self._create_key(), storage.nbytes(), MemoryKind.OTHER))
                self._track_storage(storage, self.allocations[-1])
        return [self._live[id(storage)][0] for storage in storages]

    def _track_storage(self, storage: torch.UntypedStorage, allocation: Allocation) -> None:
        key = id(storage)

        def record_release(_: object) -> None:
            self._release_reference(allocation)
            self._live.pop(key, None)

        self._live[key] = allocation, weakref.ref(storage, record_release)
        allocation.reference_count += 1

    def _release_reference(self, allocation: Allocation) -> None:
        allocation.reference_count -= 1
        if not allocation.reference_count and self._layer_names:
            allocation.end, allocation.is_freed_in_backward = self.time, _is_in_backward()

    @contextmanager
    def _pause_recording(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _offload_tensor(self, tensor: Tensor) -> Tensor | _SavedAllocation:
        allocations = self._find_allocations([tensor])
        if not (allocations and allocations[0].start and can_offload(tensor)):
            return tensor.detach()
        with self._pause_recording():
            saved = _SavedAllocation(OffloadedTensor(tensor), allocations[0])
        saved.allocation.reference_count += 1
        weakref.finalize(saved, self._release_reference, saved.allocation)
        return saved

    def _reload_tensor(self, saved: Tensor | _SavedAllocation) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        with self._pause_recording():
            tensor = saved.tensor.load_tensor()
        self._track_storage(tensor.untyped_storage(), saved.allocation)
        return tensor

    def _begin_call(self, module: nn.Module, args: Any) -> None:
        if module in self._layer_names and not _is_in_backward():
            inputs = self._find_allocations(list_tensors(args))
            self._call_stack.append(LayerCall(self._layer_names[module], self.time + 1, inputs))

    def _end_call(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._call_stack and self._call_stack[-1].layer == self._layer_names.get(module):
            call = self._call_stack.pop()
            tensors = [get_computed_part(each) for each in list_tensors(output)]
            call.end, call.outputs = self.time, self._find_allocations(tensors)
            self.calls.append(call)
            for tensor in tensors:
                if type(tensor) is Tensor and tensor.grad_fn:
                    tensor.register_hook(partial(self._begin_backward, call))
                    call.returns_loss |= not tensor.ndim
                elif isinstance(logits := get_pending_value(tensor), LazyLogits):
                    call.logit_factors += self._find_allocations(
                        [logits.factors.hidden, logits.factors.weight]
                    )

    def _begin_backward(self, call: LayerCall, gradient: Tensor) -> None:
        call.backward_start = min(call.backward_start, self.time + 1)


def _list_operands(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among an operator's values. `list_tensors` would double the time of a trace."""
    items = (item for each in values for item in (each if isinstance(each, list | tuple) else (each,)))
    return [item for item in items if isinstance(item, Tensor)]


def _is_in_backward() -> bool:
    return bool(private_api.get_current_graph_task_id() != -1)


def _estimate_workspace_bytes(name: str, args: Any, outputs: list[Tensor], device: torch.device) -> int:
    """Return the memory that an operator allocates and frees internally, where no dispatch mode sees it."""
    if "linear_cross_entropy" in name:
        hidden, weight = [each for each in args if isinstance(each, Tensor) and each.ndim == 2][:2]
        chunk_size = [each for each in args if type(each) is int][-1]
        return min(chunk_size, len(hidden)) * len(weight) * 4 if hidden.device == device else 0
    if name in ("convolution", "convolution_backward") and device.type == "cuda":
        # Tensor Cores need channels-last operands, so cuDNN converts any others.
        operands = [each for each in (*args[:3], *outputs[:1]) if isinstance(each, Tensor) and each.ndim > 3]
        if operands and all(each.stride(1) != 1 or each.shape[1] == 1 for each in operands):
            return sum(each.nbytes for each in operands[:3])
    return 0
