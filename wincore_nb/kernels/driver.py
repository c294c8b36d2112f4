"""Loads and launches kernels through the CUDA driver API, in the primary contexts that torch uses.

It uses ctypes because torch installs `cuda-bindings` on Linux only, and these kernels must need nothing
but torch on Windows too.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from wincore_nb._torch import private_api
from wincore_nb.kernels.errors import CompileError, KernelError

# CUfunction_attribute values.
MAX_THREADS, SHARED_BYTES, LOCAL_BYTES, REGISTERS, MAX_DYNAMIC_SHARED_BYTES = 0, 1, 3, 4, 8
# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count.
_LAUNCH_CONFIG_FORMAT = "@7IPPI0P"
_DEPENDENT_LAUNCH_ATTRIBUTE = (ctypes.c_uint64 * 9)(6, 1)  # CUlaunchAttribute: programmatic serialization
_MIN_DEPENDENT_LAUNCH_VERSION = 12030  # CUDA 12.3, the first driver that supports it in CUDA graphs
_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6  # CUjit_option values
_NO_CONTEXT_STATUSES = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and CUDA_ERROR_INVALID_HANDLE


class LaunchLimits(NamedTuple):
    """A GPU's maximum grid size, block size and shared memory per block, with its SM count."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    sm_count: int
    capability: int  # such as 86


@cache
def _load_library() -> ctypes.CDLL:
    torch.cuda.init()
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    library.cuInit(0)
    return library


def _check_status(name: str, status: int) -> None:
    if status:
        _load_library().cuGetErrorString(status, byref(text := c_char_p()))
        raise KernelError(f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}.")


def call_driver(name: str, *arguments: object) -> None:
    """Call the driver function `name`, and raise `KernelError` if it fails."""
    _check_status(name, getattr(_load_library(), name)(*arguments))


def query_int(name: str, *arguments: object) -> int:
    """Call a driver function whose first parameter is an `int*` output, and return that value."""
    call_driver(name, byref(value := c_int()), *arguments)
    return value.value


@cache
def get_launch_limits(device: int) -> LaunchLimits:
    def query_attributes(*attributes: int) -> tuple[int, ...]:
        return tuple(
            query_int("cuDeviceGetAttribute", each, query_int("cuDeviceGet", device)) for each in attributes
        )

    # The numbers are CUdevice_attribute values.
    shared_bytes, sm_count, major, minor = query_attributes(97, 16, 75, 76)
    return LaunchLimits(
        query_attributes(5, 6, 7), query_attributes(2, 3, 4), shared_bytes, sm_count, 10 * major + minor
    )


@cache
def _get_primary_context(device: int) -> c_void_p:
    call_driver("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), query_int("cuDeviceGet", device))
    return context


@contextmanager
def use_device(device: int) -> Iterator[None]:
    """Make the primary context of `device` current in this thread for the duration of the block."""
    call_driver("cuCtxPushCurrent_v2", _get_primary_context(device))
    try:
        yield
    finally:
        call_driver("cuCtxPopCurrent_v2", byref(c_void_p()))


@cache
def _load_module(image: bytes, device: int) -> c_void_p:
    """Load a cubin or PTX image. It is never unloaded, since a CUDA graph or queued launch may use it."""
    module, log = c_void_p(), ctypes.create_string_buffer(8192)
    keys = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_BYTES)
    values = (c_void_p * 2)(ctypes.addressof(log), len(log))
    with use_device(device):
        status = _load_library().cuModuleLoadDataEx(byref(module), image, 2, keys, values)
    if status and log.value:
        raise CompileError(log.value.decode(errors="replace"))
    _check_status("cuModuleLoadDataEx", status)
    return module


class CudaFunction:
    """A kernel that is loaded on one GPU. Launch arguments are not validated.

    Args:
        image: The cubin or PTX.
        name: The kernel's mangled name.
        formats: The `struct` format of each parameter.
        device: The GPU's index.
        dependent_launch: Let the kernel start before the previous one ends (programmatic dependent
            launch). The kernel must then wait with `griddepcontrol.wait`.
    """

    def __init__(
        self, image: bytes, name: str, formats: Sequence[str], device: int, dependent_launch: bool = False
    ) -> None:
        self.device, self.handle = device, c_void_p()
        with use_device(device):
            call_driver("cuModuleGetFunction", byref(self.handle), _load_module(image, device), name.encode())
        self._launch_buffer = _LaunchBuffer(self.handle, formats)
        is_dependent = dependent_launch and query_int("cuDriverGetVersion") >= _MIN_DEPENDENT_LAUNCH_VERSION
        self._attributes = (ctypes.addressof(_DEPENDENT_LAUNCH_ATTRIBUTE), 1) if is_dependent else (0, 0)
        self._get_current_device = private_api.get_current_cuda_device

    def get_attribute(self, attribute: int) -> int:
        with use_device(self.device):
            return query_int("cuFuncGetAttribute", attribute, self.handle)

    def set_max_dynamic_shared(self, dynamic_bytes: int) -> None:
        with use_device(self.device):
            call_driver("cuFuncSetAttribute", self.handle, MAX_DYNAMIC_SHARED_BYTES, dynamic_bytes)

    def launch(self, geometry: tuple[int, ...], stream: int, *arguments: Any) -> None:
        """Enqueue the kernel. `geometry` is grid x, y, z, block x, y, z, and dynamic shared bytes."""
        buffer = self._launch_buffer
        buffer.pack(*geometry, stream, *self._attributes, *arguments)
        if self._get_current_device() == self.device:
            if not (status := buffer.launch()):
                return
            if status not in _NO_CONTEXT_STATUSES:  # a thread has no context before its first CUDA call
                _check_status("cuLaunchKernelEx", status)
        with use_device(self.device):
            _check_status("cuLaunchKernelEx", buffer.launch())


class _LaunchBuffer(threading.local):
    """A thread-local buffer for a launch's configuration and arguments.

    One `struct` call fills it, which is faster than letting ctypes convert each value.
    """

    def __init__(self, handle: c_void_p, formats: Sequence[str]) -> None:
        layout = struct.Struct(_LAUNCH_CONFIG_FORMAT + "".join(formats))
        buffer = (ctypes.c_uint64 * (1 + layout.size // 8))()
        offsets = [
            struct.calcsize(f"{_LAUNCH_CONFIG_FORMAT}{''.join(formats[:i])}0{code[-1]}")
            for i, code in enumerate(formats)
        ]
        pointers = (c_void_p * len(formats))(*(ctypes.addressof(buffer) + offset for offset in offsets))
        self.pack = partial(layout.pack_into, memoryview(buffer).cast("B"), 0)
        self.launch = partial(
            _load_library().cuLaunchKernelEx, buffer, handle, pointers if formats else None, None
        )
