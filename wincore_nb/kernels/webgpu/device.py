"""A WebGPU device: its selection, its buffers' transfers, and the submission and timing of dispatches."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from math import ceil
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wincore_nb._utils.integers import round_up
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.benchmarking.timer import Timing
from wincore_nb.hardware import webgpu_probe
from wincore_nb.hardware.webgpu_adapters import NO_ADAPTER_REASON, WebGpuAdapter, require_wgpu
from wincore_nb.kernels.errors import KernelError
from wincore_nb.results.formatting import format_size

type ByteArray = NDArray[np.uint8]

_OPTIONAL_FEATURES = ("shader-f16", "shader-f64", "shader-int64", "shader-float32-atomic", "subgroup")
_COPY_ALIGNMENT = 4
_TIMING_ROUNDS, _MAX_REPEATS = 5, 500
_MAX_ROUND_S = 0.1  # far below the 2 s after which Windows resets the driver


class ShaderDispatch(NamedTuple):
    """A pipeline with its arguments bound, and its number of workgroups in each dimension."""

    pipeline: Any
    bind_groups: Sequence[Any]
    grid: Sequence[int]


class WebGpuDevice:
    """An open adapter.

    Attributes:
        adapter: Its description.
        handle: The `wgpu.GPUDevice`, which has the adapter's full limits.
    """

    def __init__(self, name: str, adapter: Any) -> None:
        self.adapter = WebGpuAdapter(name, **webgpu_probe.describe_adapter(adapter))
        features = [feature for feature in _OPTIONAL_FEATURES if feature in adapter.features]
        try:
            self.handle = adapter.request_device_sync(required_features=features)
        except RuntimeError as error:
            raise KernelError(f"{self.adapter.label} cannot be opened: {error}") from None

    def create_buffer(self, size_bytes: int, usage: str = "STORAGE|UNIFORM|COPY_SRC|COPY_DST") -> Any:
        """Allocate a zero-filled `wgpu.GPUBuffer`, with its size rounded up to a multiple of 4 bytes."""
        import wgpu

        try:
            return self.handle.create_buffer(size=round_up(size_bytes, _COPY_ALIGNMENT), usage=usage)
        except wgpu.GPUOutOfMemoryError:
            message = f"{self.adapter.name} is out of memory: it cannot allocate {format_size(size_bytes)}."
            raise MemoryError(message) from None

    def write_buffer(self, buffer: Any, data: ByteArray) -> None:
        """Queue a copy of `data` to the start of `buffer`. `data` may be modified afterwards."""
        if padding := -len(data) % _COPY_ALIGNMENT:
            data = np.pad(data, (0, padding))
        if len(data):
            self.handle.queue.write_buffer(buffer, 0, data)
            self.handle.queue.submit([])  # otherwise the staging memory is held until the next dispatch

    def read_buffer(self, buffer: Any, target: ByteArray) -> None:
        """Wait for the queued work, and fill `target` from the start of `buffer`."""
        if not len(target):
            return
        staging = self.create_buffer(len(target), "COPY_DST|MAP_READ")
        encoder = self.handle.create_command_encoder()
        encoder.copy_buffer_to_buffer(buffer, 0, staging, 0, staging.size)
        self.handle.queue.submit([encoder.finish()])
        with defer_interrupts():  # wgpu's callback must outlive the wait
            staging.map_sync("READ")
        target[:] = np.frombuffer(staging.read_mapped(copy=False), np.uint8, len(target))
        staging.unmap()
        staging.destroy()

    def synchronize(self) -> None:
        """Wait for the queued work."""
        with defer_interrupts():
            self.handle.queue.on_submitted_work_done_sync()

    def _encode_dispatches(self, dispatches: Sequence[ShaderDispatch]) -> Any:
        encoder = self.handle.create_command_encoder()
        compute_pass, previous = encoder.begin_compute_pass(), None
        for dispatch in dispatches:
            if dispatch is not previous:
                compute_pass.set_pipeline(dispatch.pipeline)
                for index, bind_group in enumerate(dispatch.bind_groups):
                    compute_pass.set_bind_group(index, bind_group)
            compute_pass.dispatch_workgroups(*dispatch.grid)
            previous = dispatch
        compute_pass.end()
        return encoder.finish()

    def submit_dispatches(self, dispatches: Sequence[ShaderDispatch]) -> None:
        """Queue `dispatches`. Each sees the writes of those before it."""
        self.handle.queue.submit([self._encode_dispatches(dispatches)])

    def measure_dispatches(self, dispatches: Sequence[ShaderDispatch], budget_s: float) -> Timing:
        """Measure the time of one run of `dispatches`, in about `budget_s`.

        Each round submits many runs at once, which makes the cost of submitting and waiting negligible.
        Timestamp queries are not used, since they are an optional feature.
        """

        def time_round(repeats: int) -> float:
            commands = self._encode_dispatches([*dispatches] * repeats)
            self.synchronize()
            start_s = perf_counter()
            self.handle.queue.submit([commands])
            self.synchronize()
            return (perf_counter() - start_s) / repeats

        round_s = min(_MAX_ROUND_S, budget_s / _TIMING_ROUNDS)
        repeats = 1
        time_round(1)  # some drivers compile the shader at its first dispatch
        for _ in range(2):  # the time of a single short run is mostly that of the submission
            repeats = min(_MAX_REPEATS, ceil(round_s / time_round(repeats)))
        return Timing.from_samples([time_round(repeats) for _ in range(_TIMING_ROUNDS)])


@cache
def _enumerate_adapters() -> list[Any]:
    return webgpu_probe.enumerate_adapters()


@cache
def _open_device(index: int) -> WebGpuDevice:
    return WebGpuDevice(f"webgpu:{index}", _enumerate_adapters()[index])


def get_device(name: str = "webgpu") -> WebGpuDevice:
    """Return the device for "webgpu:N", or for "webgpu" the first. Each is opened once per process.

    Raises:
        ImportError: wgpu is not installed.
        ValueError: `name` is not the name of an adapter.
        KernelError: There is no adapter, or it cannot be opened.
    """
    if not (match := re.fullmatch(r"webgpu(?::([0-9]{1,4}))?", str(name))):
        raise ValueError(f"device must be 'webgpu' or a name such as 'webgpu:1', got {name!r}.")
    require_wgpu()
    if not (adapters := _enumerate_adapters()):
        raise KernelError(
            f"There is no WebGPU adapter: {NO_ADAPTER_REASON}. Install the GPU's driver, "
            "and on Debian or Ubuntu the packages libvulkan1 and mesa-vulkan-drivers."
        )
    if (index := int(match[1] or 0)) >= len(adapters):
        raise ValueError(
            f"device is {name!r}, but the last is 'webgpu:{len(adapters) - 1}'. %spec lists them."
        )
    return _open_device(index)


def fold_grid(workgroup_count: int, device: WebGpuDevice) -> tuple[int, int]:
    """Return a two-dimensional grid of at least `workgroup_count`, since one dimension may be too short."""
    row_count = max(1, ceil(workgroup_count / device.adapter.max_workgroups))
    return ceil(workgroup_count / row_count), row_count
