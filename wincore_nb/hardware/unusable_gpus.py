"""Finds the GPUs that neither NVML nor torch lists, and names the torch build that supports each."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from wincore_nb.hardware import windows
from wincore_nb.hardware.torch_build import get_torch_build
from wincore_nb.hardware.webgpu_adapters import WebGpuAdapter

_VENDORS = ("NVIDIA", "AMD", "Intel")
_ROCM_WINDOWS_GPUS = r"RX [79]\d{3}|PRO [WR][79]\d{3}|8[89]0M|80[456]0S"
_ROCM_LINUX_GPUS = rf"{_ROCM_WINDOWS_GPUS}|RX 6[89]\d\d|PRO [WV]6[28]|Instinct|\bMI\d"
_XPU_GPUS = r"\bArc\b|GPU Max"
_BUILD_NAMES = {"NVIDIA": "CUDA", "AMD": "ROCm", "Intel": "XPU", "Apple": "macOS arm64"}
XPU_INDEX_URL = "https://download.pytorch.org/whl/xpu"


class UnusableGpu(NamedTuple):
    """A GPU that the installed torch cannot use.

    Attributes:
        build: The name of the torch build that supports it, such as "ROCm", or None if none is known to.
        reason: Why torch cannot use it.
        remedy: What to do, as a sentence.
    """

    name: str
    vendor: str | None
    total_bytes: int | None
    build: str | None
    reason: str
    remedy: str


def _find_supporting_build(name: str, vendor: str | None, is_windows: bool) -> str | None:
    supported_names = {"AMD": _ROCM_WINDOWS_GPUS if is_windows else _ROCM_LINUX_GPUS, "Intel": _XPU_GPUS}
    is_supported = re.search(supported_names.get(vendor or "", ""), name, re.I)
    return _BUILD_NAMES.get(vendor or "") if is_supported else None


def describe_build_source(build: str) -> str:
    """Return a sentence that says where to get the torch build named `build`."""
    source = "https://pytorch.org/get-started/locally"
    if build == "ROCm" and sys.platform == "win32":
        source = "AMD, at https://rocm.docs.amd.com/projects/radeon-ryzen"
    return f"The {build} build of torch can: install it from {XPU_INDEX_URL if build == 'XPU' else source}."


def _describe_gpu(name: str, vendor: str | None, total_bytes: int | None) -> UnusableGpu:
    installed = get_torch_build()
    is_windows = sys.platform == "win32"
    build = _find_supporting_build(name, vendor, is_windows)
    installed_name = _BUILD_NAMES.get(installed.gpu_vendor or "", "CPU")
    reason = f"torch {installed.version} is a {installed_name} build"
    if build == installed_name:
        reason = f"{reason}, but does not detect it"
        remedy = "Update its driver, and check that it is not hidden."
    elif build:
        remedy = describe_build_source(build)
    else:
        remedy = "No torch build is known to support it."
    return UnusableGpu(name, vendor, total_bytes, build, reason, remedy)


def _normalize_name(name: str) -> str:
    """Remove what differs between drivers: the vendor, trademarks, and Mesa's code name in parentheses."""
    return re.sub(r"\(.*?\)|\b(?:amd|intel|nvidia)\b|\W", "", name.lower())


def find_unusable_gpus(
    known_gpus: Sequence[tuple[str | None, str | None]], adapters: Sequence[WebGpuAdapter]
) -> list[UnusableGpu]:
    """Return the GPUs that Windows or WebGPU lists, other than `known_gpus`.

    Args:
        known_gpus: The vendor and name of each GPU that NVML or torch lists.
        adapters: The WebGPU adapters.
    """
    listed = [
        (name, next((vendor for vendor in _VENDORS if vendor in name), None), total_bytes)
        for name, total_bytes in windows.list_display_adapters()
    ]
    listed += [(adapter.name, adapter.vendor, None) for adapter in adapters if not adapter.is_software]
    distinct = {_normalize_name(gpu[0]): gpu for gpu in reversed(listed)}  # Windows also gives the memory
    known_names = {_normalize_name(name or "") for _, name in known_gpus}
    known_vendors = [vendor for vendor, _ in known_gpus]
    listed_vendors = [vendor for _, vendor, _ in distinct.values()]
    return [
        _describe_gpu(name, vendor, total_bytes)
        for key, (name, vendor, total_bytes) in reversed(distinct.items())
        # Two drivers may name one GPU differently, so a vendor whose GPUs are all counted has none left.
        if key not in known_names and listed_vendors.count(vendor) > known_vendors.count(vendor)
    ]
