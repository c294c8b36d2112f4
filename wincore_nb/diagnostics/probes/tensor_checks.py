"""Identifies tensors that can be reduced and copied without failing or running a subclass's code."""

from __future__ import annotations

from math import inf, isnan
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, *HALF_DTYPES, torch.float64)


def is_dense_tensor(value: Any) -> TypeGuard[Tensor]:
    """Return whether `value` is a strided tensor of any class, and is neither nested nor on "meta"."""
    return (
        isinstance(value, Tensor) and value.layout is torch.strided and not (value.is_meta or value.is_nested)
    )


def is_plain_tensor(value: Any) -> TypeGuard[Tensor]:
    """Return whether `value` is a dense tensor or parameter, and not of another subclass."""
    return type(value) in (Tensor, nn.Parameter) and is_dense_tensor(value)


def is_plain_float_tensor(value: Any) -> TypeGuard[Tensor]:
    return is_plain_tensor(value) and value.dtype in FLOAT_DTYPES


def has_local_values(value: Any) -> bool:
    """Return whether `value` is a dense, real, non-empty tensor whose elements are in its own storage."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is nn.Parameter.__torch_dispatch__
        and is_dense_tensor(value)
        and not value.is_complex()
        and value.numel() > 0
        and value.untyped_storage().size() > 0  # FSDP frees the storage of a parameter between its uses
    )


def get_nonfinite_severity(tensor: Tensor) -> int:
    """Return 2 if `tensor` contains NaN, 1 if it contains +inf, and otherwise 0.

    Masks contain -inf, so it does not count. +inf ranks below NaN because an unused quantization
    observer contains it.
    """
    largest = tensor.max().item() if is_plain_float_tensor(tensor) and tensor.numel() else 0
    return 2 if isnan(largest) else int(largest == inf)
