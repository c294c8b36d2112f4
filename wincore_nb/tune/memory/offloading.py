"""Moves the tensors that autograd saves to RAM, so that a trial needs little more than one layer's memory."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from wincore_nb import hardware
from wincore_nb._torch import private_api
from wincore_nb.diagnostics.probes.tensor_checks import is_dense_tensor

_MAX_PINNED_RAM_FRACTION = 0.5  # Windows pins no more than this


class OffloadedTensor:
    """A copy of a tensor in RAM. It keeps the strides, whose alignment some attention kernels require."""

    def __init__(self, tensor: Tensor) -> None:
        self._device, self._shape, self._strides = tensor.device, tensor.shape, tensor.stride()
        length = 1 + sum((size - 1) * stride for size, stride in zip(self._shape, self._strides, strict=True))
        values = tensor.detach().as_strided((length,), (1,))
        # A non-blocking copy goes to pinned memory, which is several times as fast but cannot be paged out.
        self._values = values.to("cpu", non_blocking=values.is_cuda and _can_pin(values.nbytes), copy=True)

    def load_tensor(self) -> Tensor:
        values = self._values.to(self._device, non_blocking=self._device.type == "cuda", copy=True)
        return values.as_strided(self._shape, self._strides)


def _can_pin(size_bytes: int) -> bool:
    used_bytes, total_bytes = hardware.get_ram_bytes()
    return used_bytes + size_bytes < _MAX_PINNED_RAM_FRACTION * total_bytes


def release_pinned_memory() -> None:
    """Return the RAM that torch has cached for offloaded tensors."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        private_api.empty_host_cache()


def can_offload(tensor: Tensor) -> bool:
    """Return whether `tensor` is a plain array, and not a weight, which stays on the device anyway."""
    is_array = type(tensor) is Tensor and is_dense_tensor(tensor) and tensor.numel() > 1
    return is_array and not isinstance(tensor._base, nn.Parameter)


def offload_saved_tensors() -> saved_tensors_hooks:
    """Return a context manager in whose block the tensors saved for the backward pass move to RAM."""
    return saved_tensors_hooks(_pack_tensor, _unpack_tensor)


def has_other_saved_tensor_hooks() -> bool:
    """Return whether saved tensors pass through hooks other than these, such as those of a checkpoint."""
    hooks = private_api.get_saved_tensors_hooks(False)
    return hooks is not None and hooks[0] is not _pack_tensor


def _pack_tensor(tensor: Tensor) -> Tensor | OffloadedTensor:
    return OffloadedTensor(tensor) if can_offload(tensor) else tensor.detach()


def _unpack_tensor(saved: Tensor | OffloadedTensor) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.load_tensor()
