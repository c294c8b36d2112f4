"""Reads the GPUs, CPU, RAM and processes. No other package calls NVML or psutil."""

from wincore_nb.hardware.ascii_paths import create_ascii_temp_directory
from wincore_nb.hardware.contention import MIN_CONTENTION_PERCENT, read_other_utilization
from wincore_nb.hardware.cpu_time import get_runnable_seconds
from wincore_nb.hardware.device_index_map import find_active_cuda_index, get_initialized_cuda
from wincore_nb.hardware.host import (
    HostReader,
    ProcessIdentity,
    count_usable_cores,
    get_environment_int,
    get_local_world_size,
    get_loopback_interface,
    get_process_bytes,
    get_process_identity,
    get_ram_bytes,
    get_shared_memory_bytes,
    get_start_method,
    is_process_running,
    kill_process_tree,
    suspend_process_tree,
)
from wincore_nb.hardware.inventory import GpuEntry, list_gpus
from wincore_nb.hardware.nvidia import NvidiaGpu, describe_throttle_reasons, list_nvidia_gpus
from wincore_nb.hardware.sample import Gpu, GpuLimits, GpuProcess, HardwareSample
from wincore_nb.hardware.windows import get_commit_bytes, keep_awake

__all__ = [
    "MIN_CONTENTION_PERCENT",
    "Gpu",
    "GpuEntry",
    "GpuLimits",
    "GpuProcess",
    "HardwareSample",
    "HostReader",
    "NvidiaGpu",
    "ProcessIdentity",
    "count_usable_cores",
    "create_ascii_temp_directory",
    "describe_throttle_reasons",
    "find_active_cuda_index",
    "get_commit_bytes",
    "get_environment_int",
    "get_initialized_cuda",
    "get_local_world_size",
    "get_loopback_interface",
    "get_process_bytes",
    "get_process_identity",
    "get_ram_bytes",
    "get_runnable_seconds",
    "get_shared_memory_bytes",
    "get_start_method",
    "is_process_running",
    "keep_awake",
    "kill_process_tree",
    "list_gpus",
    "list_nvidia_gpus",
    "read_other_utilization",
    "suspend_process_tree",
]
