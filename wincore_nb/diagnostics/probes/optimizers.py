"""Tracks a run's optimizers: their step counts, the order in which they alternate, and their layer names."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeGuard

from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._torch.unwrapping import get_original_module, strip_compile_wrappers
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.async_readback import ASYNC_DEVICES
from wincore_nb.record import TableSchema

MAX_OPTIMIZERS = 1000
DATA_PARALLEL_CLASSES = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def iter_parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


class LayerTable(NamedTuple):
    """The table of an optimizer's per-layer gradient norms, and each parameter's column index in it."""

    table: TableSchema
    column_by_id: dict[int, int]


class OptimizerInfo:
    """The recorded state of one optimizer. It holds no reference that would keep a model alive.

    Attributes:
        table: Its steps table, whose key is its label, such as "Adam 2".
        order: Its index among the run's optimizers, by first step.
        thread_index: The first thread that stepped it.
        is_shared: Whether several threads have stepped it.
        first_step: The number of its first row, which is above 0 after a resume.
        epoch: The zero-based epoch of its last step, or None if it is unknown.
        row_count: The number of its steps that have been converted to rows.
        had_no_grad_pass: Whether its last converted step had a forward pass without gradients.
        gpus: The CUDA devices of its parameters.
        untimed_device: The type of its accelerator if that has no event timing, such as "mps".
        backward_count: The number of backward passes in its last step.
        successor: The optimizer that most recently stepped right after it.
        steps_per_epoch: Estimated from its second step, if a DataLoader of known length feeds it.
    """

    def __init__(self, optimizer: Optimizer, table: TableSchema, order: int, thread_index: int) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.table, self.order, self.thread_index = table, order, thread_index
        self.is_shared = False
        self.first_step = 0
        self.epoch: int | None = None
        self.step_count = self.row_count = self.next_device_check_step = 0
        self.had_no_grad_pass = True
        self.gpus: tuple[int, ...] = ()
        self.untimed_device: str | None = None
        self.backward_count = 1
        self.successor: OptimizerInfo = self
        self.steps_per_epoch: int | None = None
        self.layers: LayerTable | None = None
        self._device_key: object = None

    def update_devices(self, optimizer: Optimizer) -> None:
        """Find the parameters' devices. All are scanned only if the first or last parameter has moved."""
        groups = optimizer.param_groups
        key = [parameter.device for parameter in (*groups[0]["params"][:1], *groups[-1]["params"][-1:])]
        if key != self._device_key:
            self._device_key = key
            devices = dict.fromkeys(parameter.device for parameter in iter_parameters(optimizer))
            self.gpus = tuple(device.index for device in devices if device.type == "cuda")
            self.untimed_device = next((each.type for each in devices if each.type in ASYNC_DEVICES), None)


class OptimizerRegistry:
    """The optimizers of all threads of a run. Those past `MAX_OPTIMIZERS` get an empty label and no rows."""

    def __init__(self, step_columns: tuple[str, ...]) -> None:
        self.step_columns = step_columns
        self.recorded: list[OptimizerInfo] = []
        self.count = 0
        self.is_full = False
        self._by_optimizer_id: dict[int, OptimizerInfo] = {}
        self._class_counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def get_info(self, optimizer: Optimizer, thread_index: int) -> OptimizerInfo:
        """Return the state of `optimizer`, registering it at its first step."""
        with self._lock:
            info = self._by_optimizer_id.get(id(optimizer))
            if info is not None and info.optimizer() is optimizer:
                info.is_shared |= info.thread_index != thread_index
                return info
            class_name, is_recorded = type(optimizer).__name__, self.count < MAX_OPTIMIZERS
            self._class_counts[class_name] += 1
            number = self._class_counts[class_name]
            label = class_name if number == 1 else f"{class_name} {number}"
            table = TableSchema("steps", label if is_recorded else "", self.step_columns)
            info = OptimizerInfo(optimizer, table, self.count, thread_index)
            self._by_optimizer_id[id(optimizer)] = info
            self.count += 1
            if is_recorded:
                self.recorded.append(info)
            self.is_full = not is_recorded
            return info


class OptimizerTracker:
    """The optimizers and models that one thread has used.

    A "round" is one step of each optimizer in a loop that alternates between several.

    Attributes:
        latest: The optimizer that stepped last.
        recent: The optimizers whose first steps were most recent.
        called_modules: Every module whose call was observed, by id. A weak dictionary would slow each
            call.
        creation_lines: The user's line that created each optimizer, if that happened during the run.
    """

    def __init__(self, model: nn.Module | None, registry: OptimizerRegistry, thread_index: int) -> None:
        self.latest: OptimizerInfo | None = None
        self.recent: deque[OptimizerInfo] = deque(maxlen=8)
        self.called_modules: dict[int, weakref.ref[nn.Module]] = {}
        self.creation_lines: weakref.WeakKeyDictionary[Optimizer, SourceLine] = weakref.WeakKeyDictionary()
        self._infos: dict[int, OptimizerInfo] = {}
        self._registry, self._thread_index = registry, thread_index
        self._model = weakref.ref(model) if model is not None else None
        self._trained_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._newest_module: Callable[[], object] = lambda: None

    @property
    def latest_step_count(self) -> int:
        """The step count of `latest`, or 0 before the first step."""
        return self.latest.step_count if self.latest else 0

    def find_info(self, optimizer: Optimizer) -> OptimizerInfo | None:
        """Return the state of `optimizer`, or None before the end of its first step on this thread."""
        info = self._infos.get(id(optimizer))
        return info if info is not None and info.optimizer() is optimizer else None

    def get_info(self, optimizer: Optimizer) -> OptimizerInfo:
        if (info := self.find_info(optimizer)) is None:
            info = self._infos[id(optimizer)] = self._registry.get_info(optimizer, self._thread_index)
            self.recent.append(info)
        return info

    def list_recent_optimizers(self) -> list[Optimizer]:
        """Return the optimizers in `recent` that are still alive."""
        return [optimizer for info in self.recent if (optimizer := info.optimizer()) is not None]

    def record_step(self, info: OptimizerInfo, backward_count: int) -> None:
        if self.latest:
            self.latest.successor = info
        self.latest = info
        info.step_count += 1
        info.backward_count = backward_count or 1

    def predict_backward_count(self) -> int:
        """Return the number of backward passes expected in the next step, based on the previous round."""
        latest = self.latest
        return latest.successor.backward_count if latest and latest.step_count > 1 else 1

    def is_mid_round(self) -> bool:
        """Return whether another optimizer has yet to step, such as a GAN's generator after its critic."""
        return self.latest is not None and self.latest.successor.order > self.latest.order

    def add_trained_module(self, module: nn.Module) -> None:
        """Record that `module` began a forward pass with gradients."""
        if self._newest_module() is not module:
            self._newest_module = weakref.ref(module)
            self._trained_modules[id(module)] = module

    def list_trained_modules(self) -> list[nn.Module]:
        return list(self._trained_modules.values())

    def is_trained(self, module: nn.Module) -> bool:
        return id(module) in self._trained_modules

    def name_layers(self, info: OptimizerInfo, optimizer: Optimizer) -> LayerTable:
        """Return `info.layers`, building it first if it is missing or the parameter count has changed."""
        parameter_count = sum([len(group["params"]) for group in optimizer.param_groups])
        if info.layers and parameter_count in (0, len(info.layers.column_by_id)):
            return info.layers
        names = self._find_parameter_names(set(map(id, iter_parameters(optimizer))))
        for group_index, group in enumerate(optimizer.param_groups):
            for i, parameter in enumerate(group["params"]):
                fallback = group["param_names"][i] if "param_names" in group else f"group{group_index}[{i}]"
                names.setdefault(id(parameter), fallback)
        columns: dict[str, int] = {}
        column_by_id = {  # column 0 is the step
            key: columns.setdefault(name.rpartition(".")[0] or name, len(columns) + 1)
            for key, name in names.items()
        }
        info.layers = LayerTable(TableSchema("layers", info.table.key, ("step", *columns)), column_by_id)
        return info.layers

    def _list_labeled_models(self) -> list[tuple[str, nn.Module]]:
        """Return the watch's `model`, the modules in the notebook's variables, and the trained modules."""
        candidates: list[tuple[str, object]] = [("model", self._model and self._model())]
        candidates += [
            item for item in list(vars(sys.modules["__main__"]).items()) if str(item[0])[:1] != "_"
        ]
        candidates += [(type(module).__name__, module) for module in self._trained_modules.values()]
        return [(label, value) for label, value in candidates if _is_module(value)]

    def get_model_label(self, module: nn.Module) -> str:
        """Return the variable name of `module`, or else its class name."""
        return next(
            (label for label, model in self._list_labeled_models() if model is module), type(module).__name__
        )

    def list_models(self) -> list[nn.Module]:
        return [module for _, module in self._list_labeled_models()]

    def _find_parameter_names(self, parameter_ids: set[int]) -> dict[int, str]:
        """Name the parameters from as few models as possible. With several, prefix each model's label."""
        candidates = [
            (label, _get_parameter_names(module, parameter_ids))
            for label, module in self._list_labeled_models()
        ]
        if parameter_ids.difference(*(module_names for _, module_names in candidates)):
            # Such as those of a decoder in a function's local variable, which begins no forward pass.
            called = (module for ref in list(self.called_modules.values()) if (module := ref()) is not None)
            candidates += [
                (type(module).__name__, _get_parameter_names(module, parameter_ids)) for module in called
            ]
        candidates.sort(key=lambda item: -len(item[1]))
        if candidates and len(candidates[0][1]) == len(parameter_ids):
            return candidates[0][1]
        names: dict[int, str] = {}
        label_counts: Counter[str] = Counter()
        for label, module_names in candidates:
            if not module_names.keys() <= names.keys():
                label_counts[label] += 1
                prefix = label if label_counts[label] == 1 else f"{label}{label_counts[label]}"
                names |= {key: f"{prefix}.{name}" for key, name in module_names.items() if key not in names}
        return names


def _is_module(value: object) -> TypeGuard[nn.Module]:
    return issubclass(type(value), nn.Module)  # `isinstance` would run a proxy object's own code


def _get_parameter_names(module: nn.Module, parameter_ids: set[int]) -> dict[int, str]:
    inner = module.module if isinstance(module, DATA_PARALLEL_CLASSES) else get_original_module(module)
    if inner is not None:
        return _get_parameter_names(inner, parameter_ids)
    return {
        id(p): strip_compile_wrappers(name) for name, p in module.named_parameters() if id(p) in parameter_ids
    }
