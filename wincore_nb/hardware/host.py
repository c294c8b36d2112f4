"""Reads the host's CPU, RAM and processes, within the limits of CPU affinity and cgroups."""

from __future__ import annotations

import math
import multiprocessing
import os
import platform
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NotRequired, TypedDict

import psutil

from wincore_nb.hardware import cgroups, windows
from wincore_nb.hardware.sample import HardwareSample


class ProcessIdentity(TypedDict):
    """Identifies a process. It includes the start time, because PIDs are reused.

    `created` is Unix time. Linux derives it from the current clock, so it changes when the clock is
    stepped; there `boot_id` and `start_ticks` (clock ticks since boot) identify the process instead.
    """

    host: str
    pid: int
    created: float
    boot_id: NotRequired[str]
    start_ticks: NotRequired[int]


class HostReader:
    """Samples RAM usage and the utilization of the cores that this process may use."""

    def __init__(self) -> None:
        self._cores = _get_cpu_affinity()
        self._quota = cgroups.get_cpu_quota()
        self._previous_times_s = self._read_cpu_times_s()

    def _read_cpu_times_s(self) -> tuple[float, float]:
        """Return the cumulative busy time and the cumulative available time."""
        if self._quota and self._quota < len(self._cores) and (used_s := cgroups.read_cpu_time_s()):
            return used_s, time.monotonic() * self._quota
        if len(self._cores) == os.cpu_count():
            times = [psutil.cpu_times()]
        else:
            times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        parts = ("user", "nice", "system", "irq", "softirq", "steal", "idle", "iowait")
        seconds = [sum(getattr(each, part, 0.0) for each in times) for part in parts]
        return sum(seconds[:-2]), sum(seconds)

    def read(self) -> HardwareSample:
        """Return current RAM usage, and the mean CPU utilization since the previous call."""
        (used_s, available_s) = self._previous_times_s
        self._previous_times_s = self._read_cpu_times_s()
        used_s, available_s = self._previous_times_s[0] - used_s, self._previous_times_s[1] - available_s
        used_bytes, total_bytes = get_ram_bytes()
        percent = min(100.0, max(0.0, 100 * used_s / available_s)) if available_s > 0 else None
        return HardwareSample(None, used_bytes, total_bytes, get_process_bytes(), utilization=percent)


def get_ram_bytes() -> tuple[int, int]:
    """Return used and total RAM, within the container's limit."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    if (cgroup_memory := cgroups.read_memory_bytes()) and cgroup_memory[1] < total:
        total = cgroup_memory[1]
        free = max(0, min(free, cgroup_memory[1] - cgroup_memory[0]))
    return total - free, total


def get_shared_memory_bytes() -> tuple[int, int] | None:
    """Return the free and total size of /dev/shm, or None if it does not exist.

    On Linux, DataLoader workers transfer batches through it.
    """
    if sys.platform != "linux" or not os.path.isdir("/dev/shm"):
        return None
    usage = shutil.disk_usage("/dev/shm")
    return usage.free, usage.total


@cache
def _get_process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def get_process_bytes() -> int:
    """Return the resident set size of this process."""
    return _get_process(os.getpid()).memory_info().rss


def get_process_name(pid: int) -> str | None:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:  # it exited, belongs to another user, or is outside this container
        return None


def _get_cpu_affinity() -> set[int]:
    affinity = getattr(_get_process(os.getpid()), "cpu_affinity", None)  # macOS has none
    return set(affinity() if affinity else range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    """Count the logical cores available to this process under its affinity and cgroup quota."""
    return max(1, int(min(len(_get_cpu_affinity()), cgroups.get_cpu_quota() or math.inf)))


def get_environment_int(name: str) -> int | None:
    """Return the environment variable `name`, or None unless it is a non-negative integer."""
    return int(text) if (text := os.environ.get(name, "")).isdecimal() else None


def get_local_world_size() -> int:
    """Return the number of ranks on this machine, from torchrun's LOCAL_WORLD_SIZE; 1 if unset."""
    return get_environment_int("LOCAL_WORLD_SIZE") or 1


def get_start_method() -> str:
    """Return the multiprocessing start method, without preventing a later `set_start_method`."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def count_physical_cores() -> int | None:
    """Count the physical cores of the whole machine, regardless of affinity and quota."""
    return psutil.cpu_count(logical=False)


def get_cpu_name() -> str | None:
    if sys.platform == "linux":
        name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
        return name[1] if name else platform.machine()
    key = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    return (windows.read_registry_value(key, "ProcessorNameString") or platform.processor()).strip() or None


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in os.uname().release.lower()


def _get_identity(process: psutil.Process) -> ProcessIdentity:
    identity = ProcessIdentity(host=socket.gethostname(), pid=process.pid, created=process.create_time())
    if sys.platform == "linux":
        with suppress(OSError):
            # starttime is field 22. Field 2, the command name, may contain spaces and parentheses.
            fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
            identity["start_ticks"] = int(fields[19])
            identity["boot_id"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    elif sys.platform == "darwin":  # psutil adds clock steps to the kernel's fixed timestamp
        identity["start_ticks"] = round(100 * process._proc.create_time(monotonic=True))
    return identity


def _is_same_process(stored: ProcessIdentity, current: ProcessIdentity) -> bool:
    if "start_ticks" in stored and "start_ticks" in current:
        return all(stored.get(key) == current.get(key) for key in ("boot_id", "start_ticks"))
    return abs(current["created"] - stored["created"]) < 2


def get_process_identity(pid: int | None = None) -> ProcessIdentity:
    """Return the identity of process `pid`, by default the calling process."""
    return _get_identity(psutil.Process(pid))


def kill_process_tree(pid: int) -> None:
    """Kill process `pid` and its descendants. The calling process is never killed."""
    with suppress(psutil.Error):
        for process in (*(root := psutil.Process(pid)).children(recursive=True), root):
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()


@contextmanager
def suspend_process_tree(pid: int) -> Iterator[None]:
    """Suspend process `pid` and its descendants for the duration of the block."""
    suspended = []
    try:
        with suppress(psutil.Error):
            suspended.append(root := psutil.Process(pid))
            root.suspend()  # first, so that it starts no further process
            for process in root.children(recursive=True):
                suspended.append(process)
                with suppress(psutil.Error):
                    process.suspend()
        yield
    finally:
        for process in suspended:
            with suppress(psutil.Error):
                process.resume()


def get_loopback_interface() -> str:
    """Return the name of the network interface with the address 127.0.0.1."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            return name
    raise OSError("This machine has no network interface with the address 127.0.0.1.")


def is_process_running(identity: ProcessIdentity) -> bool | None:
    """Return whether a process is alive, or None if it is on another host or access is denied."""
    if identity["host"] != socket.gethostname():
        return None
    try:
        process = psutil.Process(identity["pid"])
        return _is_same_process(identity, _get_identity(process)) and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None
