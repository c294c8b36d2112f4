"""Initializes the device under test, describes it and limits its memory use."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from wincore_nb import hardware
from wincore_nb.bench.schema import Device
from wincore_nb.hardware.host import get_cpu_name
from wincore_nb.hardware.webgpu_adapters import WebGpuAdapter
from wincore_nb.precision.devices import DeviceFacts, get_device_capabilities
from wincore_nb.results.formatting import format_count

_DEFAULT_MEMORY_BYTES = 4 * 2**30
_CAPABILITIES_WITH_64_LANES = ((6, 0), (7, 0), (7, 2), (7, 5), (8, 0))  # the others have 128 per SM


def initialize_device(name: str | None) -> tuple[torch.device, DeviceFacts]:
    """Make the device current and return it with its capabilities, or raise `ValueError`."""
    try:
        device = torch.device(name or get_device_capabilities().device_type)
    except RuntimeError:
        raise ValueError(
            f"device must be a name such as cuda, cuda:1, cpu or webgpu, got {name!r}."
        ) from None
    if device.type == "cpu":
        return torch.device("cpu"), get_device_capabilities(device)
    backend: Any = getattr(torch, device.type, None)
    count = backend.device_count() if hasattr(backend, "device_count") else 0
    index = device.index or 0
    if not 0 <= index < count:
        available = format_count(count, f"{device.type} device")
        raise ValueError(f"device is {name!r}, but torch sees {available}. Omit it, or use cpu.")
    device = torch.device(device.type, index)
    if hasattr(backend, "set_device"):  # MPS has a single device, and no set_device
        backend.set_device(index)
    try:
        return device, get_device_capabilities(device)
    except ValueError:  # an out-of-tree backend
        return device, DeviceFacts(device.type, str(device))


def _get_free_bytes(device: torch.device) -> int:
    used, total = hardware.get_ram_bytes()
    get_memory_info = getattr(getattr(torch, device.type), "mem_get_info", None)
    return int(min(total - used, get_memory_info(device)[0] if get_memory_info else total))


def describe_device(device: torch.device, capabilities: DeviceFacts, max_bytes: int | None) -> Device:
    """Collect the device's name, rated speeds and memory limit.

    The limit is at most half of the free memory, which leaves the rest for library code and other
    programs.
    """
    allowed_bytes = min(
        _get_free_bytes(device) // 2, _DEFAULT_MEMORY_BYTES if max_bytes is None else max_bytes
    )
    cpu = get_cpu_name() or "CPU"
    uuid = None
    bandwidth = None
    flops = None
    if capabilities.backend == "cuda":
        properties = torch.cuda.get_device_properties(device)
        uuid = str(properties.uuid)
        # A MIG instance or an integrated GPU reports the clocks of the whole chip.
        if not properties.is_integrated and "MIG" not in properties.name:
            bandwidth = 2e3 * properties.memory_clock_rate * properties.memory_bus_width / 8 or None
            lanes = properties.multi_processor_count * (
                64 if capabilities.capability in _CAPABILITIES_WITH_64_LANES else 128
            )
            flops = 2e3 * properties.clock_rate * lanes or None
    name = cpu if device.type == "cpu" else capabilities.name
    threads = torch.get_num_threads()
    return Device(
        str(device), name, str(torch.__version__), cpu, threads, allowed_bytes, uuid, bandwidth, flops
    )


def describe_webgpu_adapter(adapter: WebGpuAdapter, max_bytes: int | None) -> Device:
    """Describe an adapter. WebGPU does not report free memory, so the limit is based on RAM."""
    cpu = torch.device("cpu")
    # With its UUID, NVML can monitor an NVIDIA GPU.
    uuids = [gpu.uuid for gpu in hardware.list_nvidia_gpus()[0] if gpu.uuid and gpu.name == adapter.name]
    return replace(
        describe_device(cpu, get_device_capabilities(cpu), max_bytes),
        device=adapter.device,
        name=adapter.label,
        uuid=uuids[0].removeprefix("GPU-") if len(uuids) == 1 else None,
        backend=adapter.backend,
        is_software=adapter.is_software,
    )


def limit_memory(device: torch.device, allowed_bytes: int) -> int:
    """Cap the CUDA allocator at `allowed_bytes`, and return the bytes available to the cases.

    Without a cap, Windows would spill into RAM instead of raising an out-of-memory error.
    """
    if device.type != "cuda":
        return allowed_bytes
    properties = torch.cuda.get_device_properties(device)
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_bytes / properties.total_memory), device)
    return int(allowed_bytes - 3 * properties.L2_cache_size)  # the timer's L2 flush buffer
