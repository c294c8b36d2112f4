"""Measures the GPU utilization of other processes. A process that only holds memory does not count."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from statistics import fmean

from wincore_nb.hardware.nvidia import NvidiaGpu
from wincore_nb.hardware.sample import Gpu

MIN_CONTENTION_PERCENT = 20
_WINDOW_S = 1.5  # longer than the driver's sampling period, which is up to 1 s


def _uses_local_pids(gpu: NvidiaGpu, active_pids: set[int]) -> bool:
    """Return whether `active_pids` are in this process's PID namespace.

    In a container, the process lists and the utilization samples can each use a different namespace.
    """
    if os.getpid() in active_pids:
        return True
    process_lists = (gpu.query_field(f"{kind}RunningProcesses")[0] or () for kind in ("Compute", "Graphics"))
    listed_pids = {process.pid for processes in process_lists for process in processes}
    return os.getpid() in listed_pids and not active_pids.isdisjoint(listed_pids)


def read_other_utilization(gpu: Gpu) -> float | None:
    """Read the percentage of recent time in which other processes ran kernels on a GPU.

    Args:
        gpu: A GPU that this process uses.

    Returns:
        The percentage, or None if the driver gives no per-process utilization. If this process cannot be
        identified among the driver's PIDs, a lower bound, or None if it depends on which process this is
        whether the percentage reaches `MIN_CONTENTION_PERCENT`.
    """
    if not isinstance(gpu, NvidiaGpu):
        return None
    samples = gpu.query_field("ProcessUtilization", int((time.time() - _WINDOW_S) * 1e6))[0]
    readings: defaultdict[int, list[int]] = defaultdict(list)
    for sample in samples or ():
        if sample.pid and sample.smUtil <= 100:  # the driver pads the array, and marks missing values
            readings[sample.pid].append(sample.smUtil)
    if not readings:
        return None
    percent_by_pid = {pid: fmean(values) for pid, values in readings.items()}
    if _uses_local_pids(gpu, set(percent_by_pid)):
        return min(100.0, sum(percent for pid, percent in percent_by_pid.items() if pid != os.getpid()))
    percents = sorted(percent_by_pid.values())
    lower_bound, upper_bound = sum(percents[:-1]), sum(percents[1:])
    return None if lower_bound < MIN_CONTENTION_PERCENT <= upper_bound else min(100.0, float(lower_bound))
