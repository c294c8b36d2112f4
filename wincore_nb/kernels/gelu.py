"""`fused_bias_gelu`, and its integration with autograd, `torch.compile` and torch's other transforms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from wincore_nb._torch import private_api
from wincore_nb._torch.export_state import is_exporting
from wincore_nb._torch.private_api import (
    are_functorch_transforms_active,
    forward_ad,
    get_dispatch_stack_length,
    get_tracing_state,
)
from wincore_nb.kernels import gelu_launch
from wincore_nb.kernels.gelu_launch import GeluPlan, get_plan, run_torch_backward, run_torch_forward

_PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)


def fused_bias_gelu(x: Tensor, bias: Tensor, approximate: str = "tanh") -> Tensor:
    """Compute `F.gelu(x + bias, approximate=approximate)`.

    On an NVIDIA GPU, the forward and backward passes each make one pass over memory. Elsewhere torch's
    operators are used. `kernel_status()` reports which implementation runs.

    Args:
        x: A floating-point tensor.
        bias: A vector as long as the last dimension of `x`, on the same device. Its dtype may differ.
        approximate: "tanh", or "none" for the exact erf form.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        TypeError: `x` or `bias` is not a tensor of a supported floating-point dtype.
        ValueError: The shapes or devices do not match, or `approximate` is invalid.
    """
    if is_dynamo_compiling():
        _validate_inputs(x, bias, approximate)
        if x.is_cuda and _can_use_custom_op():
            return torch.ops.wincore_nb.bias_gelu(x, bias, approximate)  # type: ignore[no-any-return]
    elif (
        type(x) not in _PLAIN_TENSOR_TYPES
        or type(bias) not in _PLAIN_TENSOR_TYPES
        or _is_tracing_or_transforming()
    ):
        _validate_inputs(x, bias, approximate)
    elif plan := get_plan(x, bias, approximate):
        if (bias.requires_grad or x.requires_grad) and torch.is_grad_enabled():
            return _apply(x, bias, plan)  # type: ignore[no-any-return]
        return gelu_launch.launch_forward(x, bias, plan)
    return run_torch_forward(x, bias, approximate)


def _can_use_custom_op() -> bool:
    """Return whether the graph being traced may call our operator. An exported one must run without it."""
    return not (is_exporting() or are_functorch_transforms_active())


def _is_tracing_or_transforming() -> bool:
    """Return whether a mode or tracer is recording torch operators. It would miss a direct launch."""
    return bool(
        get_dispatch_stack_length()
        or are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or get_tracing_state()
    )


def _validate_inputs(x: Tensor, bias: Tensor, approximate: str) -> None:
    if not (isinstance(x, Tensor) and isinstance(bias, Tensor)):
        raise TypeError(f"x and bias must be tensors, not {type(x).__name__} and {type(bias).__name__}.")
    gelu_launch.validate_inputs(
        (x.shape, x.dtype, x.device), (bias.shape, bias.dtype, bias.device), approximate
    )


class FusedBiasGELU(nn.Module):
    """Adds a learnable bias and applies GELU. Use it after a `Linear` with `bias=False`.

    Args:
        num_features: The length of the bias, which is initialized to zero.
        approximate: "tanh", or "none" for the exact erf form.
        device: The device of the bias.
        dtype: The dtype of the bias.

    Raises:
        TypeError: `dtype` is not supported.
        ValueError: `approximate` is invalid.
    """

    def __init__(
        self,
        num_features: int,
        approximate: str = "tanh",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(num_features, device=device, dtype=dtype))
        self.approximate = approximate
        _validate_inputs(self.bias, self.bias, approximate)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: A tensor whose last dimension is `num_features`.

        Returns:
            `fused_bias_gelu(x, self.bias, self.approximate)`.
        """
        return fused_bias_gelu(x, self.bias, self.approximate)

    def extra_repr(self) -> str:
        return f"{len(self.bias)}, approximate={self.approximate!r}"


class _BiasGeluFunction(torch.autograd.Function):
    """The autograd path for eager calls, which has much less overhead than the custom operator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, plan: GeluPlan) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.plan = plan
        return gelu_launch.launch_forward(x, bias, plan)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, bias = ctx.saved_tensors
        is_direct = not is_dynamo_compiling() and type(dy) is Tensor and private_api.has_storage(dy)
        # Gradients are enabled here only for a double backward pass.
        if torch.is_grad_enabled() or not is_direct or _is_tracing_or_transforming():
            return *run_torch_backward(dy, x, bias, ctx.plan.approximate), None
        return *_run_backward_op(dy, x, bias, ctx.plan.approximate), None


# Skips the Python wrapper in `Function.apply`, which only functorch needs.
_apply = super(torch.autograd.Function, _BiasGeluFunction).apply


def _run_forward_op(x: Tensor, bias: Tensor, approximate: str) -> Tensor:
    plan = get_plan(x, bias, approximate)
    return (
        gelu_launch.launch_forward(x, bias, plan)
        if plan
        else run_torch_forward(x, bias, approximate).contiguous()
    )


def _run_backward_op(dy: Tensor, x: Tensor, bias: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    # Validate and plan again, since a saved-tensor hook or `.data` may have changed the saved tensors.
    if (dy.shape, dy.dtype, dy.device) != (x.shape, x.dtype, x.device):
        raise ValueError("The gradient must have the shape, dtype and device of x.")
    if plan := get_plan(x, bias, approximate):
        return gelu_launch.launch_backward(dy, x, bias, plan)
    dx, dbias = run_torch_backward(dy, x, bias, approximate)
    return dx.contiguous(), dbias


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.approximate = inputs[2]


def _compute_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
    backward = run_torch_backward if torch.is_grad_enabled() else torch.ops.wincore_nb.bias_gelu_backward
    x, bias = ctx.saved_tensors
    dx, dbias = backward(dy, x, bias, ctx.approximate)
    return dx, dbias, None


def _create_empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


_library = torch.library.Library("wincore_nb", "DEF")
_library.define("bias_gelu(Tensor x, Tensor bias, str approximate) -> Tensor")
_library.define("bias_gelu_backward(Tensor dy, Tensor x, Tensor bias, str approximate) -> (Tensor, Tensor)")
for _key in ("CPU", "CUDA"):
    _library.impl("bias_gelu", _run_forward_op, _key)
    _library.impl("bias_gelu_backward", _run_backward_op, _key)
_library.impl("bias_gelu", lambda x, bias, _: _create_empty_like(x), "Meta")
_library.impl(
    "bias_gelu_backward", lambda dy, x, bias, _: (_create_empty_like(x), _create_empty_like(bias)), "Meta"
)
torch.library.register_autograd(
    "wincore_nb::bias_gelu", _compute_gradients, setup_context=_save_for_backward, lib=_library
)
