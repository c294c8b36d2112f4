"""Runs the forward or backward pass of bias + GELU, with the fused kernels or with torch's operators."""

from __future__ import annotations

import warnings
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb.kernels import compile_cache, driver, gelu_layout
from wincore_nb.kernels.errors import KernelError
from wincore_nb.kernels.fp8 import cast_saturating, upcast_fp8
from wincore_nb.kernels.gelu_layout import C_TYPES

_ALIGNMENT_BYTES = 16
_get_raw_stream: Any = getattr(private_api, "get_current_raw_stream", None)


TensorMetadata = tuple[torch.Size, torch.dtype, torch.device]


class GeluKernels(NamedTuple):
    """The three kernels of `kernels/bias_gelu.cu`, loaded on one GPU."""

    forward: driver.CudaFunction
    backward: driver.CudaFunction
    sum: driver.CudaFunction


class GeluPlan(NamedTuple):
    """The kernels and launch configurations for one combination of shape, dtypes and device."""

    kernels: GeluKernels
    layout: gelu_layout.GeluLayout
    device: int
    approximate: str


@cache
def load_kernels(
    device: int, dtype: torch.dtype, bias_dtype: torch.dtype, approximate: str, vector_size: int
) -> GeluKernels | str:
    """Compile and load the kernels, or return the reason that they are unavailable."""
    if torch.version.hip:
        return "this torch is built for ROCm"
    try:
        architecture = compile_cache.get_architecture(device)
        image = compile_cache.compile_program(
            gelu_layout.create_program(dtype, bias_dtype, approximate, vector_size), architecture
        ).image
        supports_dependent_launch = compile_cache.parse_capability(architecture) >= 90
        return GeluKernels(
            driver.CudaFunction(image, "bias_gelu_forward", "PPPQI", device),
            driver.CudaFunction(image, "bias_gelu_backward", "PPPPPQIII", device),
            driver.CudaFunction(
                image, "bias_gelu_sum", "PPII", device, dependent_launch=supports_dependent_launch
            ),
        )
    except (KernelError, OSError) as error:
        warnings.warn(
            f"fused_bias_gelu falls back to torch's operators. {error}", RuntimeWarning, stacklevel=1
        )
        return str(error)


def validate_inputs(x: TensorMetadata, bias: TensorMetadata, approximate: str) -> None:
    """Raise `TypeError` or `ValueError` if the arguments of `fused_bias_gelu` are invalid."""
    (shape, dtype, device), (bias_shape, bias_dtype, bias_device) = x, bias
    if dtype not in C_TYPES or bias_dtype not in C_TYPES:
        raise TypeError(f"x is {dtype} and bias is {bias_dtype}, but each must be one of {list(C_TYPES)}.")
    if len(bias_shape) != 1 or not len(shape) or shape[-1] != bias_shape[0]:
        raise ValueError(
            f"x has shape {tuple(shape)} and bias {tuple(bias_shape)}, but bias must be a vector as long as "
            "the last dimension of x."
        )
    if device != bias_device:
        raise ValueError(f"x is on {device} and bias on {bias_device}. Move one, with bias.to(x.device).")
    if approximate not in ("tanh", "none"):
        raise ValueError(f"approximate is {approximate!r}, but must be 'tanh' or 'none'.")


@lru_cache(maxsize=4096)
def _create_plan(x: TensorMetadata, bias: TensorMetadata, approximate: str) -> GeluPlan | None:
    validate_inputs(x, bias, approximate)
    shape, dtype, device = x
    if device.type != "cuda" or not shape.numel() or shape[-1] > gelu_layout.MAX_WIDTH:
        return None
    default_kernels = load_kernels(
        device.index, dtype, bias[1], approximate, gelu_layout.get_vector_sizes(dtype)[0]
    )
    if isinstance(default_kernels, str):
        return None
    layout = gelu_layout.compute_layout(
        shape.numel(), shape[-1], dtype, driver.get_launch_limits(device.index).sm_count
    )
    backward_kernels = load_kernels(device.index, dtype, bias[1], approximate, layout.backward_vector_size)
    if isinstance(backward_kernels, str):
        return None
    return GeluPlan(
        backward_kernels._replace(forward=default_kernels.forward), layout, device.index, approximate
    )


def get_plan(x: Tensor, bias: Tensor, approximate: str) -> GeluPlan | None:
    """Validate the inputs and return their cached plan, or None if torch's operators must be used."""
    return _create_plan((x.shape, x.dtype, x.device), (bias.shape, bias.dtype, bias.device), approximate)


def _ensure_contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor` if it is contiguous, aligned and not a negated view, and otherwise a copy."""
    if tensor.is_contiguous() and not (tensor.data_ptr() % _ALIGNMENT_BYTES or tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def launch_forward(x: Tensor, bias: Tensor, plan: GeluPlan) -> Tensor:
    x, bias = _ensure_contiguous(x), _ensure_contiguous(bias)
    y = torch.empty_like(x)
    (geometry, scalars) = plan.layout.forward
    plan.kernels.forward.launch(
        geometry, _get_raw_stream(plan.device), x.data_ptr(), bias.data_ptr(), y.data_ptr(), *scalars
    )
    return y


def launch_backward(dy: Tensor, x: Tensor, bias: Tensor, plan: GeluPlan) -> tuple[Tensor, Tensor]:
    """Launch the backward kernels, and return the gradients of `x` and `bias`."""
    kernels = plan.kernels
    layout = plan.layout
    stream = _get_raw_stream(plan.device)
    dy, x, bias = _ensure_contiguous(dy), _ensure_contiguous(x), _ensure_contiguous(bias)
    dx, dbias = torch.empty_like(x), torch.empty_like(bias)
    partial_sums = x.new_empty(layout.partial_sum_count, dtype=gelu_layout.get_sum_dtype(x.dtype))
    pointers = dy.data_ptr(), x.data_ptr(), bias.data_ptr(), dx.data_ptr(), partial_sums.data_ptr()
    kernels.backward.launch(layout.backward.geometry, stream, *pointers, *layout.backward.scalars)
    kernels.sum.launch(layout.sum.geometry, stream, pointers[-1], dbias.data_ptr(), *layout.sum.scalars)
    return dx, dbias


def run_torch_forward(x: Tensor, bias: Tensor, approximate: str) -> Tensor:
    return cast_saturating(F.gelu(upcast_fp8(x) + upcast_fp8(bias), approximate=approximate), x.dtype)


def run_torch_backward(dy: Tensor, x: Tensor, bias: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    total = upcast_fp8(x) + upcast_fp8(bias)
    dx = torch.ops.aten.gelu_backward(dy.to(total.dtype), total, approximate=approximate)
    dbias = dx.unsqueeze(0).sum(list(range(dx.ndim)))
    return cast_saturating(dx, x.dtype), cast_saturating(dbias, bias.dtype)
