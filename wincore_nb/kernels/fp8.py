"""Converts to and from the 8-bit floating-point formats, in which torch has no arithmetic."""

from __future__ import annotations

import torch
from torch import Tensor

_MAX_E4M3 = 448.0


def upcast_fp8(tensor: Tensor) -> Tensor:
    """Return an fp8 tensor as float32, and any other unchanged."""
    return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize == 1 else tensor


def cast_saturating(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `tensor` to `dtype`. For e4m3, which has no infinity, it is clamped to the finite range."""
    if dtype == torch.float8_e4m3fn:  # older releases of torch overflow to NaN
        tensor = tensor.clamp(-_MAX_E4M3, _MAX_E4M3)
    return tensor.to(dtype)
