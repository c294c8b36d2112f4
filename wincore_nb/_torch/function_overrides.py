"""Restores an argument that torch omits when it passes a call to `__torch_function__`."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch.nn import functional

_L1_LOSS = functional.l1_loss


def complete_kwargs(function: object, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keyword arguments of an overridden call. `l1_loss` drops `weight`, as of torch 2.16."""
    kwargs = kwargs or {}
    if function is not _L1_LOSS or "weight" in kwargs or torch.compiler.is_compiling():
        return kwargs
    frame: FrameType | None = sys._getframe(1)
    while frame:  # an outer override has its own frame of the function
        if frame.f_code is _L1_LOSS.__code__ and frame.f_locals["weight"] is not None:
            return kwargs | {"weight": frame.f_locals["weight"]}
        frame = frame.f_back
    return kwargs
