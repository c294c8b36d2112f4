"""Prevents bf16 autocast from running recurrent layers in fp16.

torch 2.11 casts cuDNN's LSTM, GRU and RNN to fp16 whatever the autocast dtype is. A bf16 loop has no loss
scaler, so their small gradients underflow. The override is a dispatcher kernel for the whole process: it must
also apply where torch restores autocast itself, as in activation checkpointing and `DataParallel` threads.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb._torch.patches import skip_dynamo

_OPERATOR_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_WEIGHTS_INDEX_BY_OVERLOAD = {"input": 2, "data": 3}  # "data" takes a PackedSequence

_library: torch.library.Library | None = None  # torch unregisters its kernels when it is destroyed


def needs_recurrent_override() -> bool:
    """Return whether recurrent layers may ignore the autocast dtype. cuDNN in torch 2.16 follows it."""
    return torch.__version__ < (2, 16) or torch.version.hip is not None  # type: ignore[operator]


def is_recurrent_override_enabled() -> bool:
    return _library is not None


def set_recurrent_override(enabled: bool) -> None:
    """Set whether recurrent layers run in the dtype of their weights under bf16 CUDA autocast."""
    global _library
    if not enabled:
        _library = None
    elif _library is None:
        skip_dynamo(_run_recurrent_operator, recursive=True)
        _library = torch.library.Library("aten", "IMPL")
        for name in _OPERATOR_NAMES:
            for overload, weights_index in _WEIGHTS_INDEX_BY_OVERLOAD.items():
                operator = getattr(getattr(torch.ops.aten, name), overload)
                kernel = partial(_run_recurrent_operator, operator, weights_index)
                _library.impl(operator, kernel, "AutocastCUDA", with_keyset=True)


def _run_recurrent_operator(operator: Any, weights_index: int, dispatch_keys: Any, *args: Any) -> Any:
    if torch.get_autocast_dtype("cuda") != torch.bfloat16:
        return operator.redispatch(dispatch_keys.remove(private_api.AUTOCAST_CUDA_KEY), *args)
    dtype = args[weights_index][0].dtype

    def cast_tensor(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    inputs = private_api.tree_map_only(Tensor, cast_tensor, args[:weights_index])
    with torch.autocast("cuda", enabled=False):
        return operator(*inputs, *args[weights_index:])
