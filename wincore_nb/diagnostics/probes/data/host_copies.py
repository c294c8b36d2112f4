"""Copies parts of batches to NumPy arrays without waiting for the GPU."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext

type Array = NDArray[Any]


class HostCopy(NamedTuple):
    """Copies of tensors, which `read` converts to arrays once `events` have completed."""

    events: list[Any]
    read: Callable[[], list[Array]]


def convert_to_array(tensor: Tensor) -> Array:
    """Return a CPU tensor as a float32 or int64 array, which may share its memory."""
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else torch.int64).numpy()


def start_host_copy(tensors: Iterable[Tensor], readback: AsyncReadback) -> HostCopy:
    """Start copying `tensors`. The result holds no reference to them."""
    events: list[Any] = []
    readers = [_start_tensor_copy(tensor.detach(), events, readback) for tensor in tensors]
    return HostCopy(events, lambda: [read() for read in readers])


def _start_tensor_copy(tensor: Tensor, events: list[Any], readback: AsyncReadback) -> Callable[[], Array]:
    if tensor.is_cpu:
        host_tensor = tensor.clone(memory_format=torch.contiguous_format)
    elif tensor.is_cuda:  # `readback` keeps pinned memory for each shape, and batches have many shapes
        host_tensor = tensor.contiguous().to("cpu", non_blocking=True)
        events.append(torch.cuda.current_stream(tensor.device).record_event())
    else:
        handle = readback.start_copy(tensor.clone(), events)
        shape = tensor.shape
        dtype = np.float32 if tensor.is_floating_point() else np.int64
        return lambda: np.array(readback.read_value(handle), dtype).reshape(shape)
    return lambda: convert_to_array(host_tensor)


class HostCopyProbe(Probe):
    """A probe that analyzes host copies on the training thread, in order, once they have arrived."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._pending_copies: deque[tuple[HostCopy, Callable[[list[Array]], None]]] = deque()

    def analyze_copy(self, copy: HostCopy, callback: Callable[[list[Array]], None]) -> None:
        """Pass the arrays of `copy` to `callback`: at once for CPU tensors, else when a later step ends."""
        self._pending_copies.append((copy, callback))
        self._run_callbacks(wait=False)

    def on_step_end(self) -> None:
        if self._pending_copies:
            self._run_callbacks(wait=False)

    def on_suspend(self) -> None:
        self._run_callbacks(wait=True)

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        return 0 if self._pending_copies and not self.needs_only_inspected_steps else None

    def _run_callbacks(self, wait: bool) -> None:
        pending, readback = self._pending_copies, self.context.readback
        with readback.lock, np.errstate(all="ignore"):
            while pending and readback.are_events_complete(pending[0][0].events, wait):
                copy, callback = pending.popleft()
                callback(copy.read())
