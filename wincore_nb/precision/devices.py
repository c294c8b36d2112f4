"""Identifies a device and its hardware support for 16-bit arithmetic."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import nn

from wincore_nb._torch import private_api
from wincore_nb.hardware import find_active_cuda_index

# Turing chips without Tensor Cores (TU116, TU117) report capability 7.5, like a T4.
_TURING_WITHOUT_TENSOR_CORES = re.compile(
    r"GTX\s*16\d\d|\bMX\s*[45]50|\bT(?:[456]00|550|1000|1200|2000)\b|CMP\s*30HX", re.I
)
_AMD_MATRIX_UNITS = re.compile(r"gfx(?:908|90a|9[4-9]\w|1[1-9]\w\w)\b")
_AMD_PACKED_FP16 = re.compile(r"gfx(?:906|103\w)\b")


@dataclass(frozen=True)
class DeviceFacts:
    """The properties of a device that determine its precision. It may describe another machine's.

    Pickled models refer to this class through `AutocastForward`, so it must keep its name and fields.
    """

    backend: str  # "cuda" for NVIDIA, "rocm", or torch's device type
    name: str
    capability: tuple[int, int] = (0, 0)  # NVIDIA only: ROCm reports numbers that mean something else
    architecture: str = ""  # ROCm only, such as "gfx90a"
    native_bf16: bool = False  # XPU, MPS and CPU only

    @property
    def device_type(self) -> str:
        return "cuda" if self.backend == "rocm" else self.backend

    @property
    def has_tensor_cores(self) -> bool:
        return (
            self.backend == "cuda" and self.capability >= (7, 0) and not self.is_turing_without_tensor_cores
        )

    @property
    def has_tf32(self) -> bool:
        return self.backend == "cuda" and self.capability >= (8, 0)

    @property
    def is_turing_without_tensor_cores(self) -> bool:
        return (
            self.backend == "cuda"
            and self.capability == (7, 5)
            and bool(_TURING_WITHOUT_TENSOR_CORES.search(self.name))
        )


DeviceLike = torch.device | str | int | DeviceFacts | None


def get_device_capabilities(device: DeviceLike = None) -> DeviceFacts:
    """Query a device. This initializes CUDA for a CUDA device.

    Args:
        device: The device. By default, the accelerator in use, or else the CPU. A `DeviceFacts`
            is returned unchanged.

    Returns:
        The device's capabilities.

    Raises:
        ValueError: `device` is not a cuda, xpu, mps or cpu device, or CUDA is unavailable.
    """
    if isinstance(device, DeviceFacts):
        return device
    if device is None:
        backends = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
        device = next((kind for kind, backend in backends.items() if backend.is_available()), "cpu")
        if device == "cuda":
            device = f"cuda:{find_active_cuda_index()}"
    device = torch.device(device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device is '{device}', but CUDA is not available. Omit device, or pass 'cpu'.")
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return DeviceFacts("rocm", gpu.name, architecture=gpu.gcnArchName.partition(":")[0])
        return DeviceFacts("cuda", gpu.name, (gpu.major, gpu.minor))
    if device.type == "xpu":
        xpu = torch.xpu.get_device_properties(device)
        return DeviceFacts("xpu", xpu.name, native_bf16=xpu.has_bfloat16_conversions)
    if device.type == "mps":
        return DeviceFacts("mps", "The Apple GPU", native_bf16=torch.backends.mps.is_macos_or_newer(14, 0))
    if device.type == "cpu":
        return DeviceFacts("cpu", "The CPU", native_bf16=private_api.is_avx512_bf16_supported())
    raise ValueError(f"device is '{device}', but must be a cuda, xpu, mps or cpu device.")


def get_model_device(model: nn.Module) -> DeviceLike:
    """Return the device of the first parameter that is not on the meta device, or None."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module.")
    return next((parameter.device for parameter in model.parameters() if not parameter.is_meta), None)


class HalfSupport(NamedTuple):
    """A device's 16-bit support.

    Attributes:
        half: The best numerically safe 16-bit mode, or None.
        is_default: Whether that mode is reliably faster than fp32, so that "auto" selects it.
        reason: An explanation for the user.
    """

    half: Literal["bf16", "fp16"] | None
    is_default: bool
    reason: str


def get_half_support(device: DeviceFacts) -> HalfSupport:
    """Select the 16-bit mode for `device` from its vendor and architecture."""
    if device.backend == "cuda":
        return _get_nvidia_half_support(device)
    if device.backend == "rocm":
        name = f"{device.name} ({device.architecture})"
        if _AMD_MATRIX_UNITS.match(device.architecture):
            return HalfSupport("bf16", True, f"{name} has matrix units for bf16")
        if _AMD_PACKED_FP16.match(device.architecture):
            return HalfSupport(
                "fp16", True, f"{name} runs fp16 at twice the rate of fp32, and has no native bf16"
            )
        return HalfSupport(
            None, False, f"{name} has no 16-bit path that ROCm's libraries are known to speed up"
        )
    if not device.native_bf16:
        return HalfSupport(None, False, f"{device.name} has no native bf16")
    if device.backend == "xpu":
        return HalfSupport("bf16", True, f"{device.name} has native bf16")
    return HalfSupport(
        "bf16", False, f"{device.name} can run bf16, which speeds up some models and slows others"
    )


def _get_nvidia_half_support(device: DeviceFacts) -> HalfSupport:
    # `torch.cuda.is_bf16_supported()` is unsuitable: it returns True for emulation too.
    name = "{} (capability {}.{})".format(device.name, *device.capability)
    if device.capability >= (8, 0):
        return HalfSupport("bf16", True, f"{name} has Tensor Cores for bf16")
    if device.is_turing_without_tensor_cores:
        return HalfSupport(
            None, False, f"{name} has no Tensor Cores, and its fp16 convolutions can produce NaN"
        )
    if device.has_tensor_cores:
        return HalfSupport("fp16", True, f"{name} has Tensor Cores for fp16, and only emulates bf16")
    if device.capability in ((5, 3), (6, 0), (6, 2)):
        return HalfSupport("fp16", False, f"{name} has no Tensor Cores, so fp16 saves memory more than time")
    return HalfSupport(None, False, f"{name} has no fast 16-bit arithmetic")
