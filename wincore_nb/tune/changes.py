"""In-place changes to a model and its optimizers that are safe in the middle of training.

Pickled models refer to `Recomputed` and `AttentionForward` by this module's path, so the names must stay.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

_FUSED_DEVICE_TYPES = {
    torch.optim.Adam: ("cuda", "cpu", "mps", "xpu"),
    torch.optim.AdamW: ("cuda", "cpu", "mps", "xpu"),
    torch.optim.SGD: ("cuda", "cpu", "mps", "xpu"),
    torch.optim.Adagrad: ("cpu",),
}


def list_parameters(*optimizers: Optimizer) -> list[Tensor]:
    """Return the distinct parameters of `optimizers`."""
    return list(
        dict.fromkeys(p for each in optimizers for group in each.param_groups for p in group["params"])
    )


def list_outermost_models(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the `modules` that are not part of another, the one with the most parameters first."""
    nested = {layer for module in modules for layer in module.modules() if layer is not module}
    models = [module for module in modules if module not in nested]
    return sorted(models, key=lambda model: -sum(p.numel() for p in model.parameters()))


def find_devices(model: nn.Module, *weights: Tensor) -> list[torch.device]:
    """Return the accelerators that the model and `weights` use, in parameter order, or else the CPU."""
    devices = [tensor.device for tensor in (*model.parameters(), *model.buffers(), *weights)]
    for layer in model.modules():
        if isinstance(layer, nn.DataParallel):  # its replicas exist only during a step
            devices += [torch.device(layer.src_device_obj.type, index) for index in layer.device_ids]
    accelerators = [device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta")]
    return accelerators or [torch.device("cpu")]


def find_fusion_obstacle(optimizer: Optimizer) -> str | None:
    """Return why `optimizer` cannot be fused, or None if it can."""
    devices = _FUSED_DEVICE_TYPES.get(type(optimizer), ())
    if not all(p.device.type in devices and p.is_floating_point() for p in list_parameters(optimizer)):
        return f"torch has no fused {type(optimizer).__name__} for these weights"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "a differentiable optimizer cannot be fused"
    return None


def fuse(optimizer: Optimizer) -> None:
    """Switch an optimizer to its fused implementation, as if it had been created with `fused=True`.

    Its state is preserved, and existing LR schedulers continue to work.

    Args:
        optimizer: An Adam, AdamW, SGD or Adagrad optimizer, which is modified in place.

    Raises:
        ValueError: torch has no fused implementation for its class and parameters, or it is
            differentiable.
    """
    if reason := find_fusion_obstacle(optimizer):
        raise ValueError(f"optimizer cannot be fused: {reason}. Remove the call to fuse.")
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)
    if not isinstance(optimizer, torch.optim.Adagrad):
        vars(optimizer)["_step_supports_amp_scaling"] = True
    for parameter, state in optimizer.state.items():
        if "step" in state:
            state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)
    _match_state_strides(optimizer)


def channels_last(model: nn.Module, *optimizers: Optimizer) -> None:
    """Convert the weights of 2-D and 3-D convolutions, and their gradients, to channels-last memory
    format.

    Args:
        model: The model, which is modified in place.
        *optimizers: Its optimizers, whose state is converted to match.
    """
    for weight in list_convolution_weights(model):
        weight.data = weight.data.to(memory_format=get_channels_last_format(weight))
        if weight.grad is not None:
            weight.grad = _match_strides(weight, weight.grad)
    for optimizer in optimizers:
        _match_state_strides(optimizer)


def list_convolution_weights(model: nn.Module) -> list[Tensor]:
    layer_classes = nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d
    layers = [layer for layer in model.modules() if isinstance(layer, layer_classes)]
    return [p for layer in layers for p in layer.parameters() if p.ndim in (4, 5)]


def get_channels_last_format(weight: Tensor) -> torch.memory_format:
    return torch.channels_last if weight.ndim == 4 else torch.channels_last_3d


def _match_strides(weight: Tensor, other: Tensor) -> Tensor:
    """Return `other` with the strides of `weight`, copying it if needed. Other shapes are returned
    unchanged.
    """
    if other.shape != weight.shape or other.is_sparse or other.stride() == weight.stride():
        return other
    return torch.empty_like(weight, dtype=other.dtype, device=other.device).copy_(other)


def _match_state_strides(optimizer: Optimizer) -> None:
    """Give state tensors the strides of their parameter, because fused kernels index both as flat memory."""
    for parameter, state in optimizer.state.items():
        state.update(
            {key: _match_strides(parameter, value) for key, value in state.items() if torch.is_tensor(value)}
        )


def find_repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the outermost non-leaf modules that have a sibling of their class in a Sequential or
    ModuleList.
    """
    children, blocks = list(module.children()), []
    for child in children:
        repeated = sum(type(other) is type(child) for other in children) > 1
        is_in_sequence = repeated and isinstance(module, nn.Sequential | nn.ModuleList)
        has_forward = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        blocks += (
            [child]
            if is_in_sequence and has_forward and list(child.children())
            else find_repeated_blocks(child)
        )
    return list(dict.fromkeys(blocks))


def require_repeated_blocks(model: nn.Module, advice: str) -> list[nn.Module]:
    """Return `find_repeated_blocks(model)`, or raise ValueError with `advice` if that is empty."""
    if not (blocks := find_repeated_blocks(model)):
        raise ValueError(
            f"model ({type(model).__name__}) has no repeated blocks in a Sequential or ModuleList. {advice}"
        )
    return blocks


def prefer_attention(model: nn.Module, *backends: str) -> None:
    """Choose the kernels of `scaled_dot_product_attention` in the forward pass of `model`.

    Args:
        model: The model, which is modified in place.
        *backends: Names of `SDPBackend` members, such as "CUDNN_ATTENTION", in order of preference.
            "MATH" is the last resort, and the others are disabled.

    Raises:
        ValueError: A name is not a member of `SDPBackend`.
    """
    if unknown := [name for name in backends if name not in SDPBackend.__members__]:
        raise ValueError(f"backends has {unknown}, but must be among {list(SDPBackend.__members__)}.")
    forward = model.forward
    inner_forward = forward.__wrapped__ if isinstance(forward, AttentionForward) else forward
    model.forward = AttentionForward(inner_forward, list(dict.fromkeys([*backends, "MATH"])))


class AttentionForward:
    """A `forward` under `sdpa_kernel`. Unlike a decorated one, it is copied and pickled with its model."""

    __wrapped__: Callable[..., Any]

    def __init__(self, forward: Callable[..., Any], backend_names: list[str]) -> None:
        update_wrapper(self, forward, assigned=(), updated=())
        self._backend_names = backend_names

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel([getattr(SDPBackend, name) for name in self._backend_names], set_priority=True):
            return self.__wrapped__(*args, **kwargs)


def checkpoint_blocks(model: nn.Module) -> None:
    """Enable activation checkpointing, which saves memory by recomputing activations in the backward pass.

    Args:
        model: A model with repeated blocks in a Sequential or ModuleList. It is modified in place.

    Raises:
        ValueError: `model` has no repeated blocks.
    """
    for block in require_repeated_blocks(model, "Call torch.utils.checkpoint in its forward instead."):
        if not isinstance(block.forward, Recomputed):
            block.forward = Recomputed(block)


class Recomputed:
    """A block's `forward`, wrapped in `torch.utils.checkpoint`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, block: nn.Module) -> None:
        update_wrapper(self, block.forward, assigned=(), updated=())
        self._block = block

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return checkpoint(
            self.__wrapped__, *args, use_reentrant=False, context_fn=self._create_contexts, **kwargs
        )

    def _create_contexts(self) -> tuple[Any, Any]:
        # Recompute on cloned buffers, or batch norm would update its statistics twice per batch.
        return nullcontext(), swap_tensors([layer._buffers for layer in self._block.modules()], torch.clone)


@contextmanager
def swap_tensors(
    tensor_dicts: list[dict[str, Any]], create_replacement: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Temporarily replace each tensor in modules' `_parameters` or `_buffers` dicts, preserving ties."""
    originals = [
        (tensor_dict, name, tensor)
        for tensor_dict in tensor_dicts
        for name, tensor in tensor_dict.items()
        if tensor is not None
    ]
    replacements = {tensor: create_replacement(tensor) for _, _, tensor in originals}
    try:
        for tensor_dict, name, tensor in originals:
            tensor_dict[name] = replacements[tensor]
        yield
    finally:
        for tensor_dict, name, tensor in originals:
            tensor_dict[name] = tensor
