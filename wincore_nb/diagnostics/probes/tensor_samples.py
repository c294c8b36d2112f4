"""Selects small, fixed parts of a model's tensors, so that inspecting any model takes microseconds."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from wincore_nb.diagnostics.probes.tensor_checks import has_local_values, is_plain_float_tensor

_MAX_ELEMENTS = 4096  # per tensor, unless a single row is longer


def can_sample_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` holds floating-point values locally, unlike a sparse or sharded one."""
    return is_plain_float_tensor(tensor) and has_local_values(tensor)


def select_tensors(tensors: Iterable[Tensor], max_count: int) -> list[Tensor]:
    """Return up to `max_count` plain tensors on one device, evenly spaced from the first to the last."""
    plain = [tensor for tensor in tensors if can_sample_tensor(tensor)]
    if len(plain) > max_count:
        plain = [plain[index * (len(plain) - 1) // (max_count - 1)] for index in range(max_count)]
    return [tensor for tensor in plain if tensor.device == plain[0].device]


def get_leading_rows(tensor: Tensor) -> Tensor:
    """Return a detached view of the first few thousand elements of `tensor`, in whole rows."""
    tensor = tensor.detach()
    if tensor.numel() <= _MAX_ELEMENTS:
        return tensor
    return tensor[: max(1, _MAX_ELEMENTS * len(tensor) // tensor.numel())]
