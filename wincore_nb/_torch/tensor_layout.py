"""Identifies tensors whose elements can be read as plain bytes."""

from __future__ import annotations

import torch
from torch import Tensor


def has_dense_layout(tensor: Tensor) -> bool:
    """Return whether `tensor` is strided, and neither quantized nor nested."""
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def is_dense(tensor: Tensor) -> bool:
    """Return whether `tensor` has a dense layout and data, unlike a meta tensor or a lazy parameter."""
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta) and has_dense_layout(tensor)
