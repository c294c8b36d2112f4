"""Finds the layers whose shape or dtype prevents the use of the fastest Tensor Core kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from wincore_nb._torch.private_api import ConvNd
from wincore_nb._torch.unwrapping import strip_compile_wrappers
from wincore_nb._utils.integers import round_up
from wincore_nb.precision.autocast import is_tf32_enabled
from wincore_nb.precision.devices import DeviceFacts, DeviceLike, get_device_capabilities, get_model_device
from wincore_nb.precision.optimize import AutocastForward
from wincore_nb.precision.plan import PrecisionName, PrecisionPlan, plan_precision
from wincore_nb.results.formatting import format_count
from wincore_nb.results.result import Message, Result, ResultView, Table

_ALIGNMENT_BYTES = 16  # of each row of an operand, for the fastest kernels of cuBLAS and cuDNN
_MAX_DISPLAYED_ROWS = 30


@dataclass(frozen=True)
class TensorCoreMiss:
    """One problem of one layer, and its fix. `weights` is the layer's parameter count."""

    layer: str
    kind: Literal["shape", "dtype"]
    problem: str
    fix: str
    weights: int


@dataclass(frozen=True)
class TensorCoreReport(Result):
    """The result of `check_tensor_cores`.

    Attributes:
        device: The device that the layers were checked for.
        checked: The number of layers checked.
        misses: The problems, largest layer first.
    """

    device: DeviceFacts
    checked: int
    misses: Sequence[TensorCoreMiss]

    def build_view(self) -> ResultView:
        missed_layer_count = len({miss.layer for miss in self.misses})
        messages = []
        if not self.device.has_tensor_cores:
            messages.append(
                Message("info", f"{self.device.name} has no Tensor Cores. Only shapes are checked.")
            )
        if self.checked and not missed_layer_count:
            messages.append(Message("good", "Every layer that was checked has a suitable shape and dtype."))
        rows = [[miss.layer, miss.problem, miss.fix] for miss in self.misses[:_MAX_DISPLAYED_ROWS]]
        omitted_count = len(self.misses) - len(rows)
        return ResultView(
            "Tensor Cores",
            figures=[
                (f"{missed_layer_count:,} of {format_count(self.checked, 'layer')}", "miss the fast path")
            ],
            messages=messages,
            tables=[Table(["Layer", "Problem", "Change"], rows)],
            notes=[f"And {omitted_count:,} more, in .to_frame()."] if omitted_count else [],
        )

    def _get_frame_rows(self) -> Sequence[TensorCoreMiss]:
        return self.misses


def check_tensor_cores(
    model: nn.Module, precision: PrecisionName | None = None, device: DeviceLike = None
) -> TensorCoreReport:
    """Check linear, convolution, attention and recurrent layers for Tensor Core use, without running them.

    Args:
        model: The model to check.
        precision: The mode to assume. By default, the one that applies now: that of `optimize_model`,
            of an enclosing autocast block, or else the dtype of the weights.
        device: The device to check for. By default, the model's.

    Returns:
        A report of the layers with a slow dtype or misaligned dimensions.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
        ValueError: `precision` or `device` is not supported.
    """
    model_device = get_model_device(model)
    capabilities = get_device_capabilities(model_device if device is None else device)
    plan = None if precision is None else plan_precision(precision, capabilities)
    checked, misses = 0, []
    for name, layer, autocast in _iter_layers(model, plan, capabilities):
        weights = [p for p in layer.parameters() if not nn.parameter.is_lazy(p)]
        if not weights or not (sizes := _get_dimensions(layer)):
            continue
        checked += 1
        dtype = weights[0].dtype
        dtype = autocast if autocast and dtype.is_floating_point and dtype != torch.float64 else dtype
        in_cudnn = isinstance(layer, ConvNd | nn.RNNBase)
        tf32 = (
            plan.tf32
            if plan and plan.tf32 is not None
            else capabilities.has_tf32 and is_tf32_enabled(in_cudnn)
        )
        # For a layer whose dtype does not use Tensor Cores, assume the alignment of 16-bit types.
        multiple = _ALIGNMENT_BYTES // (4 if tf32 and dtype == torch.float32 else min(2, dtype.itemsize))
        weight_count = sum(weight.numel() for weight in weights)
        name = name or type(layer).__name__
        if capabilities.has_tensor_cores and (
            problem_and_fix := _find_dtype_problem(dtype, tf32, capabilities)
        ):
            misses.append(TensorCoreMiss(name, "dtype", *problem_and_fix, weight_count))
        if problem_and_fix := _find_shape_problem(layer, sizes, multiple):
            misses.append(TensorCoreMiss(name, "shape", *problem_and_fix, weight_count))
    return TensorCoreReport(capabilities, checked, sorted(misses, key=lambda miss: -miss.weights))


def _iter_layers(
    model: nn.Module, plan: PrecisionPlan | None, capabilities: DeviceFacts
) -> Iterator[tuple[str, nn.Module, torch.dtype | None]]:
    """Yield each module's name, the module, and its autocast dtype or None."""
    ambient_dtype = (
        torch.get_autocast_dtype(capabilities.device_type)
        if torch.is_autocast_enabled(capabilities.device_type)
        else None
    )
    dtype_by_name: dict[str, torch.dtype | None] = {}
    for name, layer in model.named_modules():
        forward = vars(layer).get("forward")
        inherited = dtype_by_name.get(name.rpartition(".")[0], ambient_dtype)
        dtype_by_name[name] = forward.plan.dtype if isinstance(forward, AutocastForward) else inherited
        requested_dtype = plan.dtype if plan and plan.uses_autocast else None
        yield strip_compile_wrappers(name), layer, requested_dtype if plan else dtype_by_name[name]


def _get_dimensions(layer: nn.Module) -> dict[str, int]:
    """Return the dimensions that must be aligned, by name. Other layer types have none."""
    names: tuple[str, ...] = ()
    if isinstance(layer, nn.Linear):
        names = "in_features", "out_features"
    elif isinstance(layer, ConvNd):
        names = "in_channels", "out_channels"
    elif isinstance(layer, nn.MultiheadAttention):
        names = "embed_dim", "head_dim", "kdim", "vdim"
    elif isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        names = "input_size", "hidden_size"
    elif type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):  # GPT-2's linear layer in transformers
        return dict(zip(("nx", "nf"), layer.get_parameter("weight").shape, strict=True))
    return {name: getattr(layer, name) for name in names}


def _find_dtype_problem(dtype: torch.dtype, tf32: bool, capabilities: DeviceFacts) -> tuple[str, str] | None:
    """Return the problem and its fix if `dtype` does not use Tensor Cores."""
    if dtype == torch.float64:
        return "runs in fp64", "Use model.float() and amp()."
    if dtype == torch.float32 and not tf32:
        return "runs in fp32", "Use amp(), or amp('tf32')." if capabilities.has_tf32 else "Use amp()."
    if dtype == torch.bfloat16 and capabilities.capability < (8, 0):
        return "runs in bf16, which this GPU emulates", "Use amp(), which selects fp16."
    return None


def _find_shape_problem(layer: nn.Module, sizes: dict[str, int], multiple: int) -> tuple[str, str] | None:
    """Return the problem and its fix if a dimension per group is not divisible by `multiple`."""
    groups = layer.groups if isinstance(layer, ConvNd) else 1
    if groups > 1 and groups == sizes["in_channels"]:
        return "is depthwise, so each product has one channel", "None needed: it is memory-bound."
    alignment = multiple * groups
    misaligned = {name: size for name, size in sizes.items() if size % alignment}
    if not misaligned:
        return None
    problem = (
        f"{', '.join(f'{name}={size}' for name, size in misaligned.items())}: not a multiple of {alignment}"
    )
    return (
        problem,
        f"Pad to {', '.join(f'{name}={round_up(size, alignment)}' for name, size in misaligned.items())}.",
    )
