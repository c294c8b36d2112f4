"""Compiles, runs and times the variants of a WGSL shader, for the autotuner."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wincore_nb.benchmarking.timer import Timing
from wincore_nb.kernels.webgpu.buffer import ShaderBuffer, convert_to_tensor, view_as_byte_array
from wincore_nb.kernels.webgpu.device import get_device
from wincore_nb.kernels.webgpu.shader import Shader, compile_shader
from wincore_nb.kernels.webgpu.source import blank_comments


def _convert_argument(value: Any) -> Any:
    if isinstance(value, ShaderBuffer):
        return value.read()
    if isinstance(value, Tensor):
        return value.contiguous()
    return convert_to_tensor(value) if isinstance(value, np.ndarray) else value


class ShaderVariants:
    """The autotuner's `VariantBackend` for WGSL.

    Results are compared on the host, so `reference` and `launch` get a CPU tensor for a `ShaderBuffer`.
    """

    compile_thread_count = 0  # a shader is timed on the host, which a compiling thread would disturb

    def __init__(self, shader: Shader | str, arguments: Sequence[Any]) -> None:
        if isinstance(shader, Shader):
            self._device, self._source = shader.module.device, shader.module.source
            self._name: str | None = shader.name
            self._defines = shader.module.defines
        else:
            buffers = [value for value in arguments if isinstance(value, ShaderBuffer)]
            self._device = get_device(buffers[0].device if buffers else "webgpu")
            self._source = shader
            self._name, self._defines = None, {}
        self.identity = self._source, self._name, self._defines
        self.gpu, self.compiler = self._device.adapter.label, self._device.adapter.driver
        self.code = blank_comments(self._source)
        self._arguments = arguments
        converted = {id(value): _convert_argument(value) for value in arguments}
        self.tensor_arguments = [converted[id(value)] for value in arguments]

    def compile_variant(self, defines: Mapping[str, Any]) -> Shader:
        device = self._device.adapter.device
        return compile_shader(self._source, self._name, device=device, defines={**self._defines, **defines})

    def restore_arguments(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return [
            view_as_byte_array(tensor).view(original.dtype.newbyteorder("=")).reshape(original.shape)
            if isinstance(original, np.ndarray)
            else tensor
            for original, tensor in zip(self._arguments, tensors, strict=True)
        ]

    def wrap_reference(self, kernel: Shader, reference: Callable[..., object]) -> Callable[..., object]:
        def run_reference(*tensors: Any) -> None:
            reference(*self.restore_arguments(tensors))
            # torch does not see a write through NumPy, and the values may have been correct already.
            for parameter, original, tensor in zip(kernel.parameters, self._arguments, tensors, strict=True):
                if parameter.is_written and isinstance(original, np.ndarray):
                    torch.autograd.graph.increment_version(tensor)

        return run_reference

    def synchronize(self, settings_text: str) -> None:
        self._device.synchronize()

    def measure_variant(
        self, kernel: Shader, arguments: Sequence[Any], options: Mapping[str, Any], budget_s: float
    ) -> Timing:
        dispatch, _buffers = kernel.prepare_dispatch(arguments, options["grid"])
        return self._device.measure_dispatches([dispatch] if dispatch else [], budget_s)
