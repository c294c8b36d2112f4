"""Reads times and values from a GPU without synchronizing with it."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wincore_nb._torch import private_api

_SLOTS_PER_PAGE = 16
ASYNC_DEVICES = ("xpu", "mps")  # besides CUDA, those with non-blocking copies and queryable events
# The unpatched methods. A probe's own reads need not pass through the descriptor that `transfers` installs.
read_item, _read_list = Tensor.item, Tensor.tolist


class CudaClock:
    """Records reusable timing events on one device's training stream."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.indices: tuple[int, ...] = (index,)
        self.free_events: list[torch.cuda.Event] = []
        self._stream_handle: int | None = None
        self.update_stream()

    def update_stream(self) -> None:
        """Switch to the device's current stream, if it has changed."""
        handle = private_api.get_current_raw_stream(self.index)
        if handle != self._stream_handle:  # building a Stream object costs more than recording an event
            self._stream_handle, self.stream = handle, torch.cuda.current_stream(self.index)

    def is_stream_current(self) -> bool:
        """Return whether `stream` is the calling thread's current stream on the device."""
        return bool(private_api.get_current_raw_stream(self.index) == self._stream_handle)

    def record_event(self) -> torch.cuda.Event:
        event = self.free_events.pop() if self.free_events else torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event


class MultiDeviceClock(CudaClock):
    """Times the point at which the training streams of all `indices` have reached a mark.

    Events on different devices cannot be subtracted. So a side stream on the first device waits for every
    training stream and records the timed event. No training stream waits.
    """

    def __init__(self, indices: tuple[int, ...]) -> None:
        self._side_stream = torch.cuda.Stream(indices[0])
        self._barriers = {index: torch.cuda.Event() for index in indices}
        super().__init__(indices[0])
        self.indices = indices

    def record_event(self) -> torch.cuda.Event:
        for index, barrier in self._barriers.items():
            barrier.record(torch.cuda.current_stream(index))
            barrier.wait(self._side_stream)
        event = self.free_events.pop() if self.free_events else torch.cuda.Event(enable_timing=True)
        event.record(self._side_stream)
        return event


def create_clock(gpus: tuple[int, ...]) -> CudaClock | None:
    """Return a clock for the CUDA devices `gpus`, or None if there are none."""
    return MultiDeviceClock(gpus) if len(gpus) > 1 else CudaClock(gpus[0]) if gpus else None


class _PendingCopy(NamedTuple):
    """The handle of a copy from an Intel or Apple GPU."""

    host_tensor: Tensor
    source: Tensor  # referenced until the copy has completed


class _PinnedSlot(NamedTuple):
    """The handle of a copy from a CUDA device: reusable pinned memory, and the pool to return it to."""

    tensor: Tensor
    array: Any  # a NumPy view. Reading `tensor` would release the GIL, and stall the training thread.
    free_slots: list[_PinnedSlot]


class AsyncReadback:
    """Copies small tensors to pinned memory on the training thread; another thread reads them later."""

    def __init__(self) -> None:
        # An event query on any thread invalidates a CUDA graph capture, so readers hold this lock and
        # do nothing while `capture_count` is above zero.
        self.lock = threading.RLock()
        self.capture_count = 0
        self._free_slots: defaultdict[tuple[bool, torch.Size], list[_PinnedSlot]] = defaultdict(list)

    def start_copy(self, value: Any, events: list[torch.cuda.Event], clock: CudaClock | None = None) -> Any:
        """Start copying a number or a small tensor to the host, and return a handle to the result.

        The handle of a CPU value is the Python value itself. Any other handle is readable once
        `events`, to which this method may append, and the next event of `clock` have completed.
        """
        if not isinstance(value, Tensor):
            return float(value)
        if not value.is_cuda:
            if not value.is_cpu:
                return _copy_from_accelerator(value, events)
            if type(value) is not Tensor:
                return _convert_to_python(value)
            return read_item(value) if value.numel() == 1 else _read_list(value)
        if type(value) is not Tensor and hasattr(value, "to_local"):  # a DTensor: this rank's shard
            value = value.to_local()
        slots = self._free_slots[value.dtype is torch.float64, value.shape]
        try:
            slot = slots.pop()
        except IndexError:  # checking first would race with another training thread
            slot, *spare_slots = _allocate_slots(value, slots)
            slots += spare_slots
        slot.tensor.copy_(value.detach(), non_blocking=True)
        if clock is None or value.get_device() not in clock.indices:
            events.append(torch.cuda.current_stream(value.device).record_event())
        return slot

    def are_events_complete(self, events: list[torch.cuda.Event], wait: bool) -> bool:
        """Return whether `events` have completed. With `wait`, block until they have."""
        with self.lock:
            if self.capture_count:
                return False
            if wait:
                for event in events:
                    event.synchronize()
            return all(event.query() for event in events)

    def read_value(self, handle: Any) -> Any:
        """Return a handle's number, or its list if it has several. Each handle may be read only once."""
        if type(handle) is tuple:  # a `ScalarQueue` and a handle in it
            return handle[0].pop_value(handle[1])
        if type(handle) is not _PinnedSlot:
            return _convert_to_python(handle.host_tensor) if type(handle) is _PendingCopy else handle
        value = handle.array.item() if handle.array.size == 1 else handle.array.tolist()
        handle.free_slots.append(handle)
        return value


def _convert_to_python(tensor: Tensor) -> Any:
    return tensor.item() if tensor.numel() == 1 else tensor.tolist()


def _copy_from_accelerator(value: Tensor, events: list[Any]) -> Any:
    """Start a non-blocking copy from an Intel or Apple GPU. Any other device is read at once."""
    device = value.device
    if device.type not in ASYNC_DEVICES:
        return _convert_to_python(value)
    source = (value.to_local() if hasattr(value, "to_local") else value).detach()
    host_tensor = source.to("cpu", non_blocking=True)
    if device.type == "xpu":
        events.append(torch.xpu.current_stream(device).record_event())
    else:  # MPS has one stream, and no API for it
        backend: Any = torch.mps
        (event := backend.Event()).record()
        events.append(event)
    return _PendingCopy(host_tensor, source)


def _allocate_slots(template: Tensor, free_slots: list[_PinnedSlot]) -> list[_PinnedSlot]:
    """Allocate one page of pinned slots with the shape of `template`."""
    dtype = torch.float64 if template.dtype is torch.float64 else torch.float32
    with torch.inference_mode(False):
        page = torch.empty((_SLOTS_PER_PAGE, *template.shape), dtype=dtype, device="cpu", pin_memory=True)
        return [_PinnedSlot(tensor, tensor.numpy(), free_slots) for tensor in page.unbind()]
