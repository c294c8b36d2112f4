"""Applies rank 0's changes to the notebook's variables, updating its objects in place."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.diagnostics import DistributedRun
from wincore_nb.multigpu.cell_result import CellResult
from wincore_nb.multigpu.plan_result import DistributedPlan
from wincore_nb.multigpu.ranks.collect_results import ObjectUpdate, RankResult
from wincore_nb.multigpu.ranks.fields import Field, delete_fields, get_instance_dict, write_field
from wincore_nb.multigpu.ranks.recovery import LoadFailures, find_load_failure
from wincore_nb.multigpu.ranks.serialization import LauncherSerializer


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    for _, leaf in iter_leaves_with_paths(value, (Tensor, nn.Module)):
        yield from (*leaf.parameters(), *leaf.buffers()) if isinstance(leaf, nn.Module) else (leaf,)


def _get_common_device(value: Any) -> torch.device | None:
    """Return the device of the tensors in `value`, or None unless there is exactly one."""
    devices = {tensor.device for tensor in _iterate_tensors(value)}
    return devices.pop() if len(devices) == 1 else None


class _DevicePlacement:
    """Moves new tensors, which arrive on the CPU, to the device of what they replace or belong to."""

    def __init__(self, tracked: Collection[Any]) -> None:
        self._tracked_ids = set(map(id, tracked))
        self._is_needed = any(isinstance(value, Tensor) and not value.is_cpu for value in tracked)
        self._owner_devices: dict[int, torch.device] = {}
        for value in tracked if self._is_needed else ():
            if isinstance(value, nn.Module) and (tensor := next(_iterate_tensors(value), None)) is not None:
                for module in value.modules():  # a submodule without tensors takes its parent's device
                    device = next(_iterate_tensors(module), tensor).device
                    for owner in (module, module._parameters, module._buffers, module._modules):
                        self._owner_devices[id(owner)] = device

    def _move_new_tensors(self, value: Any, device: torch.device | None) -> None:
        for tensor in _iterate_tensors(value) if device else ():
            if id(tensor) not in self._tracked_ids:
                tensor.data = tensor.data.to(device)

    def move_fields(self, update: ObjectUpdate) -> None:
        """Move the new tensors in `update`. Call this first, while its target still has the old values."""
        if not self._is_needed:
            return
        target = update.target
        default = self._owner_devices.get(id(update.target))
        for key, value in update.fields.items():
            if isinstance(key, str):
                self._move_new_tensors(
                    value, _get_common_device(get_instance_dict(target).get(key)) or default
                )
            elif key is Field.ITEMS and isinstance(target, dict):
                for name, item in batched(value, 2):
                    self._move_new_tensors(item, _get_common_device(dict.get(target, name)) or default)
            elif key is Field.ITEMS:
                self._move_new_tensors(value, _get_common_device(list(target)))

    def move_optimizer_state(self, optimizer: Optimizer) -> None:
        """Move state to each parameter's device. As in torch, only a fused or capturable `step` moves."""
        for group in getattr(optimizer, "param_groups", ()) if self._is_needed else ():
            for parameter in group["params"]:
                for key, value in optimizer.state.get(parameter, {}).items():
                    if key != "step" or group.get("fused") or group.get("capturable"):
                        self._move_new_tensors(value, parameter.device)


def _get_write_priority(update: ObjectUpdate) -> tuple[bool, bool]:
    """Return a sort key that writes arrays first and calls `__setstate__` last.

    With arrays first, a tensor that overwrites one through shared memory is detected. `__setstate__`
    may read the objects that it references.
    """
    return Field.STATE in update.fields, not isinstance(update.target, np.ndarray)


def _write_updates(result: RankResult, placement: _DevicePlacement) -> None:
    """Apply each of `result.updates`, and add those that fail to `result.not_returned`."""
    for update in result.updates:
        placement.move_fields(update)
    for update in sorted(result.updates, key=_get_write_priority):
        try:
            for key, value in update.fields.items():
                write_field(update.target, key, value)
            delete_fields(update.target, update.deleted)
        except Exception as error:  # `__setstate__` is arbitrary user code; the other updates still apply
            result.not_returned[update.path] = f"it could not be updated in the notebook: {error}"
    for update in result.updates:
        target, expected = update.target, update.fields.get(Field.DATA)
        if expected is None or not isinstance(target, np.ndarray) or target.dtype.hasobject:
            continue
        if np.asarray(target).tobytes() != expected.tobytes():
            result.not_returned.setdefault(update.path, "it overlaps another changed array or tensor")


def _drop_unloadable(result: RankResult, failures: LoadFailures, tracked_ids: Collection[int]) -> None:
    """Move each value that contains one of `failures` from `result` to `result.not_returned`."""

    def report_if_unloadable(path: str, value: Any) -> bool:
        if reason := find_load_failure(value, failures, tracked_ids):
            result.not_returned[path] = f"the notebook cannot load it: {reason}"
        return reason is not None

    result.variables = {
        name: value for name, value in result.variables.items() if not report_if_unloadable(name, value)
    }
    for update in result.updates:
        update.fields = {
            key: value
            for key, value in update.fields.items()
            if not report_if_unloadable(
                f"{update.path}.{key}" if isinstance(key, str) else update.path, value
            )
        }
    if report_if_unloadable("the last expression", result.value):
        result.value = None


def apply_changes(
    result: RankResult, namespace: dict[str, Any], serializer: LauncherSerializer
) -> tuple[list[str], list[str]]:
    """Write rank 0's changes into the notebook's objects and `namespace`.

    Args:
        result: Rank 0's result. A change that fails is added to its `not_returned`.
        namespace: The notebook's variables.
        serializer: The serializer that sent the notebook's objects and received `result`.

    Returns:
        The names of the variables that were updated in place, and of those that were assigned.
    """
    if serializer.load_failures:
        _drop_unloadable(result, serializer.load_failures, set(map(id, serializer.tracked_objects)))
    placement = _DevicePlacement(serializer.tracked_objects)
    _write_updates(result, placement)
    for value in (*result.owners, *result.optimizers):
        if isinstance(value, Optimizer):
            placement.move_optimizer_state(value)
        elif isinstance(value, nn.RNNBase):
            value.flatten_parameters()
    assigned = [
        name
        for name, value in result.variables.items()
        if name not in namespace or namespace[name] is not value
    ]
    namespace.update(result.variables)
    for name in result.deleted:
        namespace.pop(name, None)
    owner_ids = set(map(id, result.owners))
    updated = [
        name
        for name, value in list(namespace.items())
        if id(value) in owner_ids and not name.startswith("_") and name not in assigned
    ]
    if result.updates and not updated and not assigned:
        updated = [result.updates[0].path]
    return updated, assigned


def apply_rank_results(
    rank_results: list[RankResult],
    namespace: dict[str, Any],
    serializer: LauncherSerializer,
    run: DistributedRun,
    plan: DistributedPlan,
) -> CellResult:
    """Apply the first of `rank_results`, which is empty if rank 0 sent nothing, and summarize the changes."""
    if not rank_results:
        return CellResult(run, plan, has_result=False)
    result = rank_results[0]
    with defer_interrupts():  # otherwise a model could be left with a mix of old and new weights
        updated, assigned = apply_changes(result, namespace, serializer)
    return CellResult(
        run,
        plan,
        has_result=True,
        updated=updated,
        returned=assigned,
        not_returned=result.not_returned,
        weights_differ=len({rank_result.checksum for rank_result in rank_results}) > 1,
        value=result.value,
        deleted=result.deleted,
    )
