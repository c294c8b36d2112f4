"""Finds the GPUs that this process uses. `torch.cuda.synchronize()` covers only the current one."""

from __future__ import annotations

import torch

from wincore_nb._torch import private_api


def list_used_device_indices(device_type: str) -> list[int]:
    """Return the indices of the GPUs in use, without initializing a backend or creating a context.

    A CUDA device is in use if this process has a context on it, and any other if it holds tensors.
    """
    backend = getattr(torch, device_type)
    if device_type == "cuda":  # a pluggable allocator has no statistics
        is_used = private_api.has_primary_context if backend.is_initialized() else None
    else:
        is_used = getattr(backend, "memory_allocated", None)
    return list(filter(is_used, range(backend.device_count()))) if is_used else []


def synchronize_used_devices() -> None:
    """Wait for every CUDA device in use, and create no context on the others.

    Raises:
        RuntimeError: A kernel has failed.
    """
    for index in list_used_device_indices("cuda"):
        torch.cuda.synchronize(index)
