"""Collects, on a rank, the changes that a cell made and that can be pickled for the notebook."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DistributedSampler

from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb._torch.unwrapping import get_original_module
from wincore_nb.multigpu.cell_result import UNREFERENCED_WEIGHTS_VARIABLE
from wincore_nb.multigpu.ranks.changes import ObjectChange, ObjectGraphSnapshot, ObjectNode
from wincore_nb.multigpu.ranks.data_shards import SHARD_REASON, is_data_shard
from wincore_nb.multigpu.ranks.fields import Field, FieldKey, export_field, is_imported, read_fields
from wincore_nb.multigpu.ranks.serialization import RankSerializer, return_argument

_PER_RANK_VARIABLES = ("rank", "world_size", "device")
_MAX_RECENT_OBJECTS = 4
_FSDP_ATTRIBUTE_PREFIXES = ("_fsdp", "_is_fsdp", "__composable_api")


@dataclass
class ObjectUpdate:
    """The changed fields of one of the notebook's objects. `path` is an expression for `target`."""

    target: Any
    path: str
    fields: dict[FieldKey, Any]
    deleted: list[FieldKey]


@dataclass
class RankResult:
    """What a rank sends after a cell. Ranks other than 0 send only `checksum`.

    Attributes:
        checksum: The sum of each trained parameter, to detect ranks whose weights differ.
        updates: The changes to apply in place.
        owners: The updated objects, and those that reference them.
        optimizers: The optimizers that the cell created.
        variables: The variables to assign.
        deleted: The variables to delete.
        not_returned: The reason for each omitted change, by variable name or attribute path.
        value: The value of the cell's last expression.
    """

    checksum: str
    updates: list[ObjectUpdate] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    not_returned: dict[str, str] = field(default_factory=dict)
    value: Any = None


def _is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "full_tensor")


def _is_distributed_code(value: Any) -> bool:
    function = getattr(value, "func", value)  # of a `functools.partial`
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.")


def _remove_fsdp(model: nn.Module) -> None:
    """Remove the class, attributes and hooks that `fully_shard` added to `model` and its submodules."""
    for module in model.modules():
        if any(base.__name__ == "FSDPModule" for base in type(module).__bases__):
            module.__class__ = type(module).__bases__[-1]
        attributes = vars(module)
        for name in [name for name in attributes if str(name).startswith(_FSDP_ATTRIBUTE_PREFIXES)]:
            del attributes[name]
        tables = [table for name, table in attributes.items() if "_hooks" in name and isinstance(table, dict)]
        for hook_id in [key for table in tables for key, hook in table.items() if _is_distributed_code(hook)]:
            for table in tables:
                table.pop(hook_id, None)


class ResultCollector:
    """Builds a `RankResult` by comparing the namespace with its state at construction.

    Args:
        serializer: The serializer that loaded the cell's variables.
        namespace: The rank's globals, before the cell runs.
        is_rank_zero: Whether this rank returns its changes, and so needs a snapshot.
        shard_count: The number of ranks among which the cell may split its data.
    """

    def __init__(
        self, serializer: RankSerializer, namespace: dict[str, Any], is_rank_zero: bool, shard_count: int = 1
    ) -> None:
        self._shard_count = shard_count
        self.value: Any = None  # of the cell's last expression
        self._serializer, self._namespace, self._is_rank_zero = serializer, namespace, is_rank_zero
        self._initial_variables = self._get_variables()
        tracked = serializer.tracked_objects
        self._snapshot = ObjectGraphSnapshot(self._initial_variables, tracked) if is_rank_zero else None
        modules = [value for value in tracked if isinstance(value, nn.Module)]
        self._initial_parameters = [(module, dict(module._parameters)) for module in modules]
        self._gathered: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a sharded tensor and its full tensor
        self._pickled_ids: dict[int, None] = {}  # ordered, so that a failed trial's entries can be removed
        self._new_optimizers: dict[int, Optimizer] = {}
        # These keep alive a model that was local to a function, which would be freed before the cell ends.
        self._recent_optimizers: deque[Optimizer] = deque(maxlen=_MAX_RECENT_OBJECTS)
        self._recent_ddp_models: deque[nn.Module] = deque(maxlen=_MAX_RECENT_OBJECTS)

    def _get_variables(self) -> dict[str, Any]:
        return {name: value for name, value in self._namespace.items() if not name.startswith("__")}

    def install_hooks(self) -> None:
        """Record the optimizers that step and the models that DDP wraps, until this process exits."""
        register_optimizer_step_post_hook(self._record_optimizer)
        original_init = DistributedDataParallel.__init__

        def init_and_record(wrapper: Any, module: nn.Module, *arguments: Any, **options: Any) -> None:
            self._recent_ddp_models.append(module)
            original_init(wrapper, module, *arguments, **options)

        DistributedDataParallel.__init__ = init_and_record  # type: ignore[method-assign, assignment]

    def _record_optimizer(self, optimizer: Optimizer, arguments: Any, options: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and optimizer not in self._recent_optimizers:
            self._recent_optimizers.append(optimizer)

    def _iterate_trained_parameters(self) -> Iterator[Tensor]:
        for optimizer in self._recent_optimizers:
            for group in optimizer.param_groups:
                yield from group["params"]

    def gather_shards(self) -> None:
        """Gather each tensor that FSDP has sharded. This runs collectives, so every rank must call it."""
        if not any(map(_is_sharded, self._iterate_trained_parameters())):
            return
        variables = (self._namespace[name] for name in sorted(self._namespace))  # the same order on all ranks
        modules = [
            value for value in (*self._serializer.tracked_objects, *variables) if isinstance(value, nn.Module)
        ]
        for module in modules:
            getattr(module, "reshard", lambda: None)()
        parameters = [parameter for module in modules for parameter in module.parameters()]
        states = list_tensors([list(optimizer.state.values()) for optimizer in self._recent_optimizers])
        for tensor in (*self._iterate_trained_parameters(), *parameters, *states):
            if _is_sharded(tensor) and id(tensor) not in self._gathered:
                full = tensor.detach().full_tensor()  # type: ignore[attr-defined]
                full = full.cpu() if self._is_rank_zero else full.new_empty(0)
                if isinstance(tensor, nn.Parameter):
                    full = nn.Parameter(full, tensor.requires_grad)
                self._gathered[id(tensor)] = tensor, full
        # FSDP replaced the parameter objects. Write the data into the tracked ones, which the notebook has.
        for module, initial_parameters in self._initial_parameters:
            for name, initial in initial_parameters.items():
                if initial is not None and (pair := self._gathered.get(id(module._parameters.get(name)))):
                    sharded, full = pair
                    initial.data = full.data
                    self._gathered[id(sharded)] = sharded, initial

    def _reduce_value(self, value: Any) -> Any:
        """Replace wrappers, shards and non-leaf tensors by objects that work in the notebook."""
        self._pickled_ids[id(value)] = None
        if isinstance(value, Optimizer):
            self._new_optimizers[id(value)] = value
        if isinstance(value, DistributedDataParallel):
            return return_argument, (value.module,)
        if isinstance(value, nn.Module) and (original := get_original_module(value)) is not None:
            return return_argument, (original,)
        if isinstance(value, DistributedSampler):
            raise TypeError("it reads only one rank's shard of the data")
        if _is_sharded(value):
            if id(value) not in self._gathered:
                raise TypeError("it is sharded among the ranks")
            return return_argument, (self._gathered[id(value)][1],)
        if isinstance(value, Tensor) and value.grad_fn is not None:
            return return_argument, (value.detach(),)
        return None

    def _find_pickling_error(self, value: Any) -> str | None:
        """Return why `value` cannot be pickled, or else add its objects to `_pickled_ids`."""
        initial_count = len(self._pickled_ids)
        error = self._serializer.find_pickling_error(value, self._reduce_value)
        while error and len(self._pickled_ids) > initial_count:
            self._pickled_ids.popitem()
        return error

    def send_result(self, path: Path) -> None:
        """Write this rank's `RankResult` to `path`."""
        sums = [
            float(parameter.detach().double().sum())
            for parameter in self._iterate_trained_parameters()
            if not (_is_sharded(parameter) or parameter.is_complex())
        ]
        result = RankResult(repr(sums))
        if self._snapshot:
            self._add_changes(result, self._snapshot)
        self._serializer.send(result, path, self._reduce_value)

    def _add_changes(self, result: RankResult, snapshot: ObjectGraphSnapshot) -> None:
        variables = self._get_variables()
        for value in (*self._serializer.tracked_objects, *variables.values()):
            if isinstance(value, nn.Module) and "_is_fsdp_managed_module" in vars(value):
                _remove_fsdp(value)
        changes, replaced = snapshot.find_changes()
        stale_names = {key for node in replaced for parent, key in node.parents if parent is snapshot.root}
        for node in replaced:
            if self._serializer.tracked_indices.pop(id(node.value), None) is not None and not node.parents:
                result.not_returned[snapshot.format_path(node)] = "its type cannot be updated in place"
        self._add_updates(result, snapshot, changes)
        for name, value in variables.items():
            is_assigned = name not in self._initial_variables or self._initial_variables[name] is not value
            if is_assigned or name in stale_names:
                if name in _PER_RANK_VARIABLES:
                    result.not_returned[name] = "each rank has its own value"
                elif is_data_shard(self._initial_variables.get(name), value, self._shard_count):
                    result.not_returned[name] = SHARD_REASON
                else:
                    self._add_variable(result, name, value)
        result.deleted = [
            name for name in self._initial_variables if name not in (*variables, *_PER_RANK_VARIABLES)
        ]
        self._add_unreferenced_weights(result)
        if error := self._find_pickling_error(self.value):
            result.not_returned["the last expression"] = error
        else:
            result.value = self.value
        result.optimizers = [value for key, value in self._new_optimizers.items() if key in self._pickled_ids]

    def _add_updates(
        self, result: RankResult, snapshot: ObjectGraphSnapshot, changes: list[ObjectChange]
    ) -> None:
        candidates = []
        for change in changes:
            node = change.node
            if is_imported(node.value):
                for key in (*change.fields, *change.deleted):
                    result.not_returned[snapshot.format_path(node, key)] = "it belongs to an imported module"
                continue
            for key, value in list(change.fields.items()):
                if self._is_shard_field(node, key, value):
                    result.not_returned[snapshot.format_path(node, key)] = SHARD_REASON
                    del change.fields[key]
            fields = {key: export_field(key, v, change.has_new_storage) for key, v in change.fields.items()}
            candidates.append(
                (node, ObjectUpdate(node.value, snapshot.format_path(node), fields, change.deleted))
            )
        if self._find_pickling_error([update for _, update in candidates]):  # one trial is usually enough
            for node, update in candidates:
                errors = {
                    key: error for key, v in update.fields.items() if (error := self._find_pickling_error(v))
                }
                # An attribute that the object's own `__getstate__` omits is transient by design.
                is_transient = Field.STATE in node.fingerprints and not self._find_pickling_error(
                    read_fields(node.value).get(Field.STATE)
                )
                for key, error in errors.items():
                    del update.fields[key]
                    if not is_transient:
                        result.not_returned[snapshot.format_path(node, key)] = error
        candidates = [(node, update) for node, update in candidates if update.fields or update.deleted]
        result.updates = [update for _, update in candidates]
        owners = snapshot.find_owners(node for node, _ in candidates)
        result.owners = [owner for owner in owners if id(owner) in self._serializer.tracked_indices]

    def _is_shard_field(self, node: ObjectNode, key: FieldKey, value: Any) -> bool:
        is_reference = isinstance(key, str) or key is Field.ITEMS  # the other fields are stored as digests
        return is_reference and is_data_shard(node.fingerprints.get(key), value, self._shard_count)

    def _add_variable(self, result: RankResult, name: str, value: Any) -> None:
        """Add a variable. For a model that cannot be pickled, add its state dict as `NAME_weights`."""
        if not (error := self._find_pickling_error(value)):
            result.variables[name] = value
            return
        result.not_returned[name] = error
        if isinstance(value, nn.Module):
            model = value.module if isinstance(value, DistributedDataParallel) else value
            self._add_variable(result, f"{name}_weights", dict(model.state_dict(keep_vars=True)))

    def _add_unreferenced_weights(self, result: RankResult) -> None:
        """Add the trained parameters that `result` omits so far, as whole models where DDP wrapped them."""
        parameters = [
            parameter
            for parameter in self._iterate_trained_parameters()
            if id(parameter) not in self._pickled_ids
            and id(parameter) not in self._serializer.tracked_indices
        ]
        if not parameters:
            return
        ids = set(map(id, parameters))
        models = [model for model in self._recent_ddp_models if any(id(p) in ids for p in model.parameters())]
        ids -= {id(p) for model in models for p in model.parameters()}
        values: list[Any] = [*models, *(p for p in parameters if id(p) in ids)]
        self._add_variable(result, UNREFERENCED_WEIGHTS_VARIABLE, values[0] if len(values) == 1 else values)
