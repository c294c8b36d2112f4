"""The shaders that ship with the package, whose sources are in the top-level `kernels/`."""

from __future__ import annotations

from functools import cache
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wincore_nb.kernels.compile_cache import read_kernel_source
from wincore_nb.kernels.webgpu.buffer import ShaderBuffer
from wincore_nb.kernels.webgpu.device import fold_grid
from wincore_nb.kernels.webgpu.shader import Shader, compile_shader

VECTOR_SIZE = 4
_GELU_VALUES_PER_THREAD = 4


@cache
def compile_bundled_shader(name: str, device: str, **defines: object) -> Shader:
    """Compile `kernels/<name>.wgsl`, once per process."""
    return compile_shader(read_kernel_source(f"{name}.wgsl"), device=device, defines=defines)


def compute_elementwise_grid(shader: Shader, count: int) -> tuple[int, int]:
    """Return a grid that has one thread for each of `count` elements."""
    return fold_grid(ceil(count / shader.workgroup_size[0]), shader.module.device)


def select_bias_gelu_shader(count: int, width: int, device: str) -> tuple[Shader, tuple[int, int]]:
    """Return the bias + GELU shader and its grid, for `count` values in rows of `width`."""
    is_vectorized = width % VECTOR_SIZE == 0
    shader = compile_bundled_shader("bias_gelu", device, Value="vec4f" if is_vectorized else "f32")
    value_count = count // VECTOR_SIZE if is_vectorized else count
    return shader, compute_elementwise_grid(shader, ceil(value_count / _GELU_VALUES_PER_THREAD))


def run_bias_gelu_shader(x: Any, bias: Any, out: Any = None, *, device: str = "webgpu") -> Any:
    """Compute `gelu(x + bias)` in its tanh form with a WGSL shader. No gradient is computed.

    Args:
        x: A float32 tensor, array or `ShaderBuffer`.
        bias: One float32 value for each index of the last dimension of `x`.
        out: Receives the result, and has the shape of `x`. By default, a new object of the same kind.
        device: The adapter, if no argument is a `ShaderBuffer`.

    Returns:
        `out`.

    Raises:
        TypeError: An argument is not a float32 tensor, array or `ShaderBuffer`.
        ValueError: The shapes do not match, `x` exceeds the adapter's limit, or `device` does not exist.
        ImportError: wgpu is not installed.
        KernelError: There is no adapter.
    """
    for name, value in {"x": x, "bias": bias, "out": x if out is None else out}.items():
        if not isinstance(value, Tensor | np.ndarray | ShaderBuffer):
            raise TypeError(
                f"{name} must be a tensor, an array or a ShaderBuffer, not a {type(value).__name__}."
            )
    shape = tuple(x.shape)
    if not shape or tuple(bias.shape) != shape[-1:]:
        raise ValueError(
            f"bias has the shape {list(bias.shape)}, but must match the last of x's, {list(shape)}."
        )
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has the shape {list(out.shape)}, but must have that of x, {list(shape)}.")
    device = next((each.device for each in (x, bias, out) if isinstance(each, ShaderBuffer)), device)
    if out is None and isinstance(x, ShaderBuffer):
        out = ShaderBuffer(torch.empty(shape, dtype=x.dtype, device="cpu"), device)
    elif out is None:
        out = torch.empty_like(x) if isinstance(x, Tensor) else np.empty_like(x)
    shader, grid = select_bias_gelu_shader(int(np.prod(shape)), shape[-1], device)
    shader(x, bias, out, grid=grid)
    return out
