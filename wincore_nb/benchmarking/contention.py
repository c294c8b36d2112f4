"""Detects CPU and GPU use by other processes during a timing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, process_time

import torch

from wincore_nb import hardware

_MIN_DURATION_S = 0.2  # the operating system accounts CPU time in ticks of 10 ms or more
_MAX_FRACTION_ON_CPU, _MAX_FRACTION_ON_GPU = 0.25, 0.75  # launching kernels needs only one free core
_GPU_HISTORY_S = 2.5  # a reading of GPU utilization may include kernels that ran this long ago


class ContentionMonitor:
    """Tracks the peak fraction of the CPU, and of the GPUs in use, that other processes use during timings.

    Args:
        device: The device that is timed.
        *other_devices: The remaining devices of a split model.
    """

    def __init__(self, device: torch.device, *other_devices: torch.device) -> None:
        names = {
            f"cuda:{torch.cuda.current_device() if each.index is None else each.index}"
            for each in (device, *other_devices)
            if each.type == "cuda"
        }
        self._gpus = [entry for entry in hardware.list_gpus()[0] if entry.device in names] if names else []
        self._peak_gpu_percent, self._busiest_gpu = 0.0, ""
        self._max_fraction = _MAX_FRACTION_ON_CPU if device.type == "cpu" else _MAX_FRACTION_ON_GPU
        self._peak_fraction, self._own_gpu_use_s = 0.0, -math.inf

    def exclude_recent_gpu_use(self) -> None:
        """Skip the GPU readings that would include the kernels that the caller's subprocess ran until now."""
        self._own_gpu_use_s = perf_counter()

    @contextmanager
    def measure_contention(self) -> Iterator[None]:
        """Measure other processes' CPU and GPU use while the `with` block runs."""
        host, start_s, start_cpu_s = hardware.HostReader(), perf_counter(), process_time()
        yield
        utilization_percent, wall_s = host.read().utilization, perf_counter() - start_s
        if utilization_percent is not None and wall_s >= _MIN_DURATION_S:
            own_fraction = (process_time() - start_cpu_s) / wall_s / hardware.count_usable_cores()
            self._peak_fraction = max(self._peak_fraction, utilization_percent / 100 - own_fraction)
        self._sample_gpus()

    @contextmanager
    def measure_gpu_contention(self) -> Iterator[None]:
        """Measure only GPU use, for a block whose own subprocesses would count as CPU contention."""
        yield
        self._sample_gpus()

    def _sample_gpus(self) -> None:
        if perf_counter() - self._own_gpu_use_s < _GPU_HISTORY_S:
            return
        for entry in self._gpus:
            if (percent := hardware.read_other_utilization(entry.gpu) or 0.0) > self._peak_gpu_percent:
                self._peak_gpu_percent, self._busiest_gpu = percent, entry.label

    @property
    def warning(self) -> str | None:
        """The message to show if contention may have distorted the timings, or None."""
        usages = []
        if self._peak_fraction >= self._max_fraction:
            usages.append(f"{self._peak_fraction:.0%} of the CPU")
        if self._peak_gpu_percent >= hardware.MIN_CONTENTION_PERCENT:
            usages.append(f"{self._peak_gpu_percent:.0f}% of the GPU {self._busiest_gpu}")
        if not usages:
            return None
        return (
            f"Other processes used up to {' and '.join(usages)} during timing, so these times "
            "and their ranking may be wrong. Repeat the measurement when the machine is idle."
        )
