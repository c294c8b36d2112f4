"""Saves and restores the user's objects in place, preserving identity, memory addresses and exact values."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn, mkldnn

from wincore_nb import hardware
from wincore_nb._torch import rng_state
from wincore_nb._torch.mutable_state_walker import (
    TENSOR_HOOK_ATTRIBUTES,
    MutableStateWalker,
)
from wincore_nb._torch.python_state import UndoCallback, restore_attribute, save_containers, save_python_state
from wincore_nb._torch.recurrent_autocast import is_recurrent_override_enabled, set_recurrent_override
from wincore_nb._torch.tensor_layout import is_dense
from wincore_nb.experiment.array_backup import ArrayBackup
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.results.formatting import format_size

_MAX_FREE_RAM_FRACTION = 0.8
_MAX_DATA_BYTES = 2**29
_MIN_CHECKSUM_BYTES = 2**18


class StateSnapshot:
    """A restorable copy of training state. Values are stored in RAM, so it uses no GPU memory.

    The constructor saves the global RNG states, the working directory and torch's backend flags.
    `save_state` adds objects.

    Args:
        backs_up_large_data: Whether to copy the dataset arrays that exceed the RAM limit to a file.

    Attributes:
        protected_arrays: The dataset arrays that were too large or too many to copy, and the other items
            of their containers. Trials must not write to them.
        max_restored_bytes: The values of a larger storage are left as they are. It is unlimited by default.
    """

    def __init__(self, backs_up_large_data: bool = False) -> None:
        self._undo_callbacks: list[UndoCallback] = [
            partial(rng_state.set_global_rng_state, rng_state.get_global_rng_state()),
            partial(_restore_working_directory, os.getcwd()),
            *_save_backend_flags(),
        ]
        self._data_undo_callbacks: list[UndoCallback] = []
        self.protected_arrays: list[Any] = []
        self._backs_up_large_data = backs_up_large_data
        self.max_restored_bytes = math.inf

    def save_state(self, walker: MutableStateWalker) -> None:
        """Save the current value of everything that `walker` collected.

        Raises:
            ExperimentError: A lazy layer is uninitialized, or the copy does not fit in RAM or on disk.
        """
        if any(
            isinstance(each, nn.UninitializedParameter | nn.UninitializedBuffer) for each in walker.arrays
        ):
            raise ExperimentError("The model has uninitialized lazy layers. Run it on one batch first.")
        self._undo_callbacks[:0] = [
            *save_python_state(walker),
            # pandas copies on write, so a shallow copy keeps the values.
            *(partial(_restore_frame, frame, frame.copy(deep=False)) for frame in walker.frames),
            *_save_arrays(walker.arrays, _select_blocks(walker.arrays)),
        ]
        data = [
            each
            for each in walker.data_arrays.values()
            if not torch.is_tensor(each) or _has_plain_storage(each)
        ]
        blocks = _select_blocks(data, _MAX_DATA_BYTES)
        self._data_undo_callbacks += [
            save_containers(walker.long_containers),
            *_save_arrays(data, blocks),
        ]
        self._track_unsaved_arrays(walker, data, {*map(_get_block_key, blocks)})

    def _track_unsaved_arrays(
        self, walker: MutableStateWalker, data: list[Any], saved_keys: set[object]
    ) -> None:
        """Protect and back up the arrays of `data` and of long containers that have no copy in RAM."""
        saved_keys |= {_get_block_key(each) for each in walker.arrays if _is_writable_block(each)}

        def is_unsaved(array: Any) -> bool:
            return _is_writable_block(array) and _get_block_key(array) not in saved_keys

        # The first items show whether a long container holds arrays, as opposed to millions of paths.
        groups = [
            _list_nested_arrays(each)
            for each in walker.long_containers
            if _list_nested_arrays(list(islice(each.values() if isinstance(each, dict) else each, 10)))
        ]
        unsaved = {id(each): each for group in (data, *groups) for each in group if is_unsaved(each)}
        if not unsaved:
            return
        # Code that writes to one sample of a list is assumed to write to the others too.
        groups += [_list_nested_arrays(each) for each in walker.containers if isinstance(each, list)]
        siblings = [
            each for group in groups if not unsaved.keys().isdisjoint(map(id, group)) for each in group
        ]
        self.protected_arrays += (unsaved | {id(each): each for each in siblings}).values()
        if self._backs_up_large_data:
            self._data_undo_callbacks.append(ArrayBackup(list(unsaved.values())).restore_arrays)

    def restore_state(self, includes_data: bool = False) -> None:
        """Restore the saved state. The first error is raised only after everything else is restored.

        Args:
            includes_data: Also restore the arrays and long containers of datasets, and frozen weights whose
                checksum is unchanged. This may be slow.
        """
        errors = []
        for undo in (
            self._data_undo_callbacks + self._undo_callbacks if includes_data else self._undo_callbacks
        ):
            if isinstance(undo, _SavedStorage) and len(undo.saved) > self.max_restored_bytes:
                continue
            try:
                if includes_data or not (isinstance(undo, _SavedStorage) and undo.is_unchanged()):
                    undo()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _restore_working_directory(directory: str) -> None:
    if os.getcwd() != directory:
        os.chdir(directory)


def _is_writable_block(array: Any) -> bool:
    if isinstance(array, Tensor):
        return is_dense(array) and _has_plain_storage(array)
    return type(array) in (np.ndarray, np.memmap) and array.flags.writeable


def _get_block_key(array: Any) -> object:
    """Return the identity of the storage of a tensor, or of a NumPy array itself."""
    return (array.device, array.untyped_storage().data_ptr()) if isinstance(array, Tensor) else id(array)


def _list_nested_arrays(container: Any, max_depth: int = 2) -> list[Any]:
    """Return the writable arrays in `container`, and in the lists, tuples and dicts nested in it."""
    arrays = []
    for item in container.values() if isinstance(container, dict) else container:
        if _is_writable_block(item):
            arrays.append(item)
        elif max_depth and isinstance(item, list | tuple | dict):
            arrays += _list_nested_arrays(item, max_depth - 1)
    return arrays


def _select_blocks(arrays: list[Any], max_bytes: float = math.inf) -> list[Any]:
    """Return the storages, as byte tensors, and NumPy arrays to copy: the smallest, up to `max_bytes`."""
    tensors = [each for each in arrays if isinstance(each, Tensor) and not each.is_meta]
    storages = [each.untyped_storage() for each in tensors if _has_plain_storage(each)]
    blocks: list[Any] = [
        _view_as_bytes(each) for each in {(each.device, each.data_ptr()): each for each in storages}.values()
    ]
    blocks += [each for each in arrays if type(each) in (np.ndarray, np.memmap) and each.flags.writeable]
    blocks.sort(key=lambda block: block.nbytes)
    totals = [total for total in accumulate(block.nbytes for block in blocks) if total <= max_bytes]
    return blocks[: len(totals)]


def _save_arrays(arrays: list[Any], blocks: list[Any]) -> Iterator[UndoCallback]:
    """Copy `blocks` and the metadata of `arrays`, and yield callbacks that restore them."""
    tensors = [each for each in arrays if isinstance(each, Tensor) and not each.is_meta]
    _check_free_ram(sum(block.nbytes for block in blocks))
    frozen_keys = {_get_block_key(each) for each in tensors if _is_large_frozen_weight(each)}
    for block in blocks:
        if isinstance(block, Tensor):
            checksum = _compute_checksum(block) if _get_block_key(block) in frozen_keys else None
            yield _SavedStorage(block.untyped_storage(), block.to("cpu", copy=True), checksum)
        else:
            yield partial(_restore_array, block, block.copy())
    yield from (
        partial(_restore_values, t, t.detach().to("cpu", copy=True))
        for t in tensors
        if not _has_plain_storage(t) and t.is_leaf  # copying a deferred output would compute it
    )
    yield from (
        partial(_restore_metadata, t, t.detach(), t.grad, t.requires_grad) for t in tensors if t.is_leaf
    )
    yield partial(
        _clear_hooks,
        [(t, name) for t in tensors for name in TENSOR_HOOK_ATTRIBUTES if getattr(t, name) is None],
    )


def _check_free_ram(needed_bytes: int) -> None:
    used_bytes, total_bytes = hardware.get_ram_bytes()
    if needed_bytes > _MAX_FREE_RAM_FRACTION * (total_bytes - used_bytes):
        raise ExperimentError(
            f"The step references {format_size(needed_bytes)} of tensors, which must be copied to RAM, "
            f"but only {format_size(total_bytes - used_bytes)} is free. "
            "Free RAM, or move the data into a Dataset."
        )


def _has_plain_storage(tensor: Tensor) -> bool:
    """Return whether the values of `tensor` are in one storage, unlike a sparse, nested or wrapper
    tensor's.
    """
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not wraps_others and not tensor.is_nested


def _view_as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_large_frozen_weight(tensor: Tensor) -> bool:
    is_frozen = type(tensor) is nn.Parameter and not tensor.requires_grad
    return (
        is_frozen and tensor.is_cuda and _has_plain_storage(tensor) and tensor.nbytes >= _MIN_CHECKSUM_BYTES
    )


def _compute_checksum(block: Tensor) -> int | None:
    """Return the sum of the 64-bit words of a byte tensor, or None if it does not consist of whole words."""
    return int(block.view(torch.int64).sum()) if len(block) and not len(block) % 8 else None


@dataclass(frozen=True, eq=False)
class _SavedStorage:
    """Restores `storage`. A frozen weight has a `checksum`, which is much faster to test than a copy."""

    storage: torch.UntypedStorage
    saved: Tensor
    checksum: int | None

    def is_unchanged(self) -> bool:
        return self.checksum is not None and self.checksum == _compute_checksum(_view_as_bytes(self.storage))

    def __call__(self) -> None:
        _restore_storage(self.storage, self.saved)


def _restore_storage(storage: torch.UntypedStorage, saved: Tensor) -> None:
    if storage.nbytes() < len(saved):
        storage.resize_(len(saved))
    current = _view_as_bytes(storage)[: len(saved)]
    if not current.is_cpu or not torch.equal(current, saved):  # a mapped file may be read-only
        current.copy_(saved)


def _restore_frame(frame: Any, saved: Any) -> None:
    frame._update_inplace(saved.copy(deep=False))


def _restore_array(array: np.ndarray[Any, Any], saved: np.ndarray[Any, Any]) -> None:
    if type(array) is np.ndarray or not np.array_equal(array, saved):  # a write updates a mapped file's mtime
        np.copyto(array, saved)


@torch.no_grad()
def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    tensor.copy_(saved.to(tensor.device))


def _restore_metadata(tensor: Tensor, alias: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    """Restore the leaf status, storage, strides, `requires_grad` and `grad` of `tensor`."""
    if not tensor.is_leaf:  # such as a running sum, to which a loss was added in place
        tensor.detach_()
    if _has_plain_storage(tensor) and _get_memory_layout(tensor) != _get_memory_layout(alias):
        tensor.data = alias
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad


def _clear_hooks(hook_attributes: list[tuple[Tensor, str]]) -> None:
    for tensor, name in hook_attributes:
        (getattr(tensor, name) or {}).clear()  # in place, because autograd references the dict


def _get_memory_layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _save_backend_flags() -> Iterator[UndoCallback]:
    """Yield callbacks that restore torch's global precision, cuDNN, attention and autograd flags."""
    precision = "highest"
    with suppress(RuntimeError):  # raised after use of `fp32_precision`; the legacy flag is unchanged
        precision = torch.get_float32_matmul_precision()
    yield partial(torch.set_float32_matmul_precision, precision)
    # The legacy setter also sets these, so they are restored after it.
    for owner in (cuda.matmul, mkldnn.matmul):  # type: ignore[attr-defined]
        yield partial(setattr, owner, "fp32_precision", "none")
        yield partial(restore_attribute, owner, "fp32_precision", owner.fp32_precision)
    for name in ("enabled", "benchmark", "deterministic"):
        yield partial(restore_attribute, cudnn, name, getattr(cudnn, name))
    for name in ("flash", "mem_efficient", "cudnn", "math"):
        yield partial(getattr(cuda, f"enable_{name}_sdp"), getattr(cuda, f"{name}_sdp_enabled")())
    yield partial(set_recurrent_override, is_recurrent_override_enabled())
    yield partial(torch.set_grad_enabled, torch.is_grad_enabled())
    yield partial(torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled())
    yield partial(torch.set_anomaly_enabled, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
