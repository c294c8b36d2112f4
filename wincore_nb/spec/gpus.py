"""Describes every GPU, including those that torch cannot use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wincore_nb import hardware
from wincore_nb.hardware import device_index_map, torch_build, webgpu_adapters
from wincore_nb.hardware.query_cache import run_cached_query
from wincore_nb.hardware.sample import QueryResult
from wincore_nb.hardware.unusable_gpus import describe_build_source, find_unusable_gpus
from wincore_nb.hardware.webgpu_adapters import WebGpuAdapter
from wincore_nb.results.formatting import format_size, format_version
from wincore_nb.results.result import Cell, Result, ResultView, Table, create_cell

# The lowest compute capability with hardware support for each dtype.
_MIN_CAPABILITY_BY_DTYPE = {
    "float64": (0, 0),
    "float32": (0, 0),
    "float16": (5, 3),
    "tf32": (8, 0),
    "bfloat16": (8, 0),
    "float8": (8, 9),
}


@dataclass(frozen=True)
class GpuSpec:
    """The static properties of one GPU. An unknown value is None.

    Attributes:
        device: The torch device, such as "cuda:0", or None if torch cannot use the GPU.
        smi_index: The index in nvidia-smi.
        sm_count: The number of streaming multiprocessors, or the vendor's equivalent.
        dtypes: The dtypes that have hardware support.
        unified_memory: Whether the GPU shares the system's RAM.
        reason: Why `device` is None.
        remedy: How torch could use the GPU, such as the build to install.
    """

    name: str | None
    vendor: str | None
    device: str | None
    total_bytes: int | None
    smi_index: int | None = None
    uuid: str | None = None
    compute_capability: tuple[int, int] | None = None
    sm_count: int | None = None
    warp_size: int | None = None
    dtypes: tuple[str, ...] | None = None
    unified_memory: bool = False
    reason: str = ""
    remedy: str = ""

    def _build_cells(self) -> list[Cell]:
        unknown = self.reason or "not reported by the driver"
        memory = self.total_bytes and format_size(self.total_bytes) + " (unified)" * self.unified_memory
        values = (
            self.smi_index,
            memory,
            format_version(self.compute_capability),
            self.sm_count,
            self.warp_size,
        )
        texts = [self.device, self.name, *(None if value is None else str(value) for value in values)]
        return [create_cell(text, unknown) for text in (*texts, ", ".join(self.dtypes or ()) or None)]


class GpuList(Result, list[GpuSpec]):
    """A list of `GpuSpec`. The GPUs that torch can use come first, in torch's order."""

    no_gpus_reason = ""

    def _get_frame_rows(self) -> list[GpuSpec]:
        return self

    def build_view(self) -> ResultView:
        header = ("torch", "GPU", "nvidia-smi", "Memory", "Capability", "SMs", "Warp", "Native dtypes")
        notes = [
            f"torch cannot use {gpu.name or 'a GPU'}: {gpu.reason}. {gpu.remedy}".rstrip()
            for gpu in self
            if not gpu.device
        ]
        notes += [] if self else [f"No GPU was found ({self.no_gpus_reason})."]
        return ResultView(
            "GPUs", tables=[Table(header, [gpu._build_cells() for gpu in self], "GPUs")], notes=notes
        )


def _get_cuda_attributes(entry: hardware.GpuEntry) -> dict[str, Any]:
    """Return what only CUDA reports about an NVIDIA GPU. It is cached, because the driver starts slowly."""
    index = int(str(entry.device).partition(":")[2])
    uuid = entry.gpu.uuid

    def query_attributes() -> QueryResult:
        devices, reason = device_index_map.query_cuda_devices()
        return devices[index] if index < len(devices or ()) else None, reason

    is_cacheable = uuid and not hardware.get_initialized_cuda()
    attributes, _ = (
        run_cached_query(f"cuda_device_{index}", (uuid, entry.name), query_attributes)
        if is_cacheable
        else query_attributes()
    )
    return attributes or {}


def _build_gpu_spec(entry: hardware.GpuEntry) -> GpuSpec:
    gpu, dtypes = entry.gpu, None
    cuda: dict[str, Any] = {}
    if gpu.vendor == "NVIDIA" and entry.device:
        cuda = _get_cuda_attributes(entry)
    elif properties := getattr(gpu, "properties", None):
        units = getattr(properties, "multi_processor_count", getattr(properties, "gpu_subslice_count", None))
        cuda = {"sm_count": units, "warp_size": getattr(properties, "warp_size", None)}
    capability = gpu.capability or ((cuda["major"], cuda["minor"]) if "major" in cuda else None)
    if capability:
        dtypes = tuple(
            name for name, min_capability in _MIN_CAPABILITY_BY_DTYPE.items() if capability >= min_capability
        )
    needs_cuda_build = gpu.vendor == "NVIDIA" and not torch_build.get_torch_build().cuda
    return GpuSpec(
        name=entry.name or cuda.get("name"),
        vendor=gpu.vendor,
        device=entry.device,
        total_bytes=gpu.read().total_bytes,
        smi_index=getattr(gpu, "index", None),
        uuid=gpu.uuid,
        compute_capability=capability,
        sm_count=cuda.get("sm_count"),
        warp_size=cuda.get("warp_size"),
        dtypes=dtypes,
        unified_memory=gpu.unified_memory,
        reason=entry.reason,
        remedy=describe_build_source("CUDA") if needs_cuda_build else "",
    )


def list_known_gpus() -> GpuList:
    """List the GPUs that NVML or torch reports."""
    torch_build.import_torch_if_needed_for_gpus()
    entries, no_gpus_reason = hardware.list_gpus(start=True)
    gpus = GpuList(map(_build_gpu_spec, entries))
    gpus.no_gpus_reason = no_gpus_reason
    return gpus


def append_unusable_gpus(gpus: GpuList, adapters: Sequence[WebGpuAdapter]) -> GpuList:
    """Add the GPUs that only Windows or WebGPU lists, and return `gpus`."""
    for gpu in find_unusable_gpus([(gpu.vendor, gpu.name) for gpu in gpus], adapters):
        gpus.append(
            GpuSpec(gpu.name, gpu.vendor, None, gpu.total_bytes, reason=gpu.reason, remedy=gpu.remedy)
        )
    return gpus


def get_gpus() -> GpuList:
    """List every GPU, including those that torch cannot use.

    Returns:
        A list of `GpuSpec` that displays as a table.
    """
    return append_unusable_gpus(list_known_gpus(), webgpu_adapters.list_webgpu_adapters()[0])
