"""Checks whether one GPU would run out of memory earlier, or run slower, than the others."""

from __future__ import annotations

from dataclasses import dataclass

from wincore_nb import hardware
from wincore_nb.results.formatting import format_size
from wincore_nb.results.result import Result

_MAX_FREE_MEMORY_DIFFERENCE = 0.15  # as a fraction of the largest free memory


@dataclass(frozen=True)
class DeviceCapacity:
    """The memory and load of one device. A value that cannot be read is None.

    `free_bytes` includes the unused part of this process's allocator cache, which new tensors can use.
    """

    device: str
    name: str | None
    free_bytes: int | None
    total_bytes: int | None
    utilization: float | None


def read_gpu_capacity(gpu: hardware.GpuEntry) -> DeviceCapacity:
    sample = gpu.read()
    cached_bytes = (sample.reserved_bytes or 0) - (sample.process_bytes or 0)
    free_bytes = None if sample.free_bytes is None else sample.free_bytes + cached_bytes
    return DeviceCapacity(gpu.label, gpu.name, free_bytes, sample.total_bytes, sample.utilization)


def list_usable_gpus() -> list[hardware.GpuEntry]:
    """Return the GPUs that have a torch device."""
    return [gpu for gpu in hardware.list_gpus(start=True)[0] if gpu.device]


@dataclass(frozen=True)
class BalanceReport(Result):
    """The result of `check_gpu_balance`.

    Attributes:
        gpus: The GPUs that torch can use.
        warning: How they differ, or None if they are of one model and have similar free memory.
    """

    gpus: list[DeviceCapacity]
    warning: str | None

    def _get_frame_rows(self) -> list[DeviceCapacity]:
        return self.gpus


def check_gpu_balance() -> BalanceReport:
    """Check whether the GPUs differ in model, or by more than 15% in free memory.

    Returns:
        The GPUs' free memory, and a `warning` if one of them would limit DDP training.
    """
    gpus = [read_gpu_capacity(gpu) for gpu in list_usable_gpus()]
    warnings = []
    free_bytes = {gpu.device: gpu.free_bytes for gpu in gpus if gpu.free_bytes is not None}
    if free_bytes and min(free_bytes.values()) < (1 - _MAX_FREE_MEMORY_DIFFERENCE) * max(free_bytes.values()):
        fullest, *_, emptiest = sorted(free_bytes, key=free_bytes.__getitem__)
        warnings.append(
            f"{fullest} has {format_size(free_bytes[fullest])} free and {emptiest} has "
            f"{format_size(free_bytes[emptiest])}. Every DDP rank needs the same amount, so {fullest} runs "
            "out of memory first: size the batch for it, or stop the other processes that use it."
        )
    if len(names := dict.fromkeys(gpu.name for gpu in gpus if gpu.name)) > 1:
        warnings.append(
            f"The GPU models differ ({', '.join(names)}), and each DDP step waits for the slowest."
        )
    return BalanceReport(gpus, " ".join(warnings) or None)
