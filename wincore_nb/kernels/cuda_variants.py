"""Compiles, runs and times the variants of a CUDA kernel, for the autotuner."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wincore_nb import hardware
from wincore_nb.benchmarking.timer import Timing, measure_device_time
from wincore_nb.kernels import compile_cache, nvrtc, sources
from wincore_nb.kernels.errors import KernelError
from wincore_nb.kernels.kernel import Kernel, compile_kernel


class CudaVariants:
    """The autotuner's `VariantBackend` for CUDA."""

    def __init__(self, kernel: Kernel | str, arguments: Sequence[Any]) -> None:
        device = next((each.device for each in arguments if isinstance(each, Tensor) and each.is_cuda), None)
        if device is None:
            raise ValueError("arguments must include a tensor on a GPU, because autotune runs the kernel.")
        self._program = compile_cache.Program(kernel) if isinstance(kernel, str) else kernel.program
        self._name = None if isinstance(kernel, str) else kernel.name
        requested_architecture = "" if isinstance(kernel, str) else kernel.architecture
        self._architecture = compile_cache.get_architecture(device.index, requested_architecture)
        self._device = device
        self.gpu = torch.cuda.get_device_name(device)
        self.identity = (self._program, self._name)
        self.compiler = nvrtc.find_compiler().identity
        self.code = f"{sources.strip_comments_and_strings(self._program.source)} {self._name}"
        self.tensor_arguments = arguments
        self.compile_thread_count = max(1, hardware.count_usable_cores() - 1)

    def compile_variant(self, defines: Mapping[str, Any]) -> Kernel:
        compiled = compile_kernel(
            self._program.source,
            self._name,
            arch=self._architecture,
            defines={**dict(self._program.defines), **defines},
            options=self._program.options,
        )
        if redefinition := re.search(r'redefinition of macro "(\w+)"', compiled.warnings):
            macro = redefinition[1]
            raise ValueError(f"The source defines {macro} itself. Put #ifndef {macro} around that line.")
        return compiled

    def restore_arguments(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return tensors

    def wrap_reference(self, kernel: Kernel, reference: Callable[..., object]) -> Callable[..., object]:
        return reference

    def synchronize(self, settings_text: str) -> None:
        try:
            torch.cuda.synchronize(self._device)
        except RuntimeError as error:
            raise KernelError(
                f"The kernel crashed with {settings_text}, and the CUDA context is unusable. "
                f"Restart Python. {str(error).splitlines()[0]}"
            ) from None

    def measure_variant(
        self, kernel: Kernel, arguments: Sequence[Any], options: Mapping[str, Any], budget_s: float
    ) -> Timing:
        return measure_device_time(lambda: kernel(*arguments, **options), self._device, budget_s)
