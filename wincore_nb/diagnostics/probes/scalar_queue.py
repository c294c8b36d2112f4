"""Copies the scalars of many steps to the host at once, since one copy a step costs a fast loop up to 4%."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import nullcontext
from math import isnan
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.async_readback import AsyncReadback, CudaClock

_MAX_BATCH_SIZE = 128
_INITIAL_CLONE_COUNT = 32  # losses that are also cloned, so that a loop that modifies each one loses none
_MAX_HELD_BYTES = 2**14  # per loss. The result of `mse_loss`, for one, shares the unreduced loss's storage.
# These replace the version of a tensor that nothing modifies, and of a clone of the preceding tensor.
_CONSTANT, _CLONE = -1, -2


class _BatchCopy(NamedTuple):
    """A copy in progress of the scalars whose handles start at `first_handle`."""

    first_handle: int
    host_tensor: Tensor
    versions: list[int]
    modified_indices: set[int]
    event: Any


class ScalarQueue:
    """Holds one training thread's zero-dimensional tensors on their GPU, and copies them in batches.

    A loss is held without a clone, so the loop may modify it in place. Its version counter reveals that. So
    does a comparison with a clone, which the first loss of each batch gets.

    A handle is the serial number of its scalar. Only the training thread adds scalars, each with one atomic
    list operation, so adding needs no lock.

    Attributes:
        clock: The clock of the stream that computes the scalars. Call `flush` before changing it.
        added_count: The number of scalars added so far, which is the next handle.
        readable_count: The number of scalars whose copy has completed, as of `read_completed_copies`.
        clones_losses: Whether every loss is cloned, because the loop or a CUDA graph overwrites them, or
            because they have a large storage.
        has_unmeasured_loss: Whether a loss was modified before it was copied.
    """

    def __init__(self, readback: AsyncReadback) -> None:
        self.clock: CudaClock | None = None
        self.added_count = self.readable_count = self._flushed_count = 0
        self.clones_losses = self.has_unmeasured_loss = self._has_unversioned_writes = False
        self._pending: list[Any] = []  # tensors, each followed by its version
        self._remaining_clone_count = _INITIAL_CLONE_COUNT
        self._copies: deque[_BatchCopy] = deque()
        self._values: dict[int, float | None] = {}  # by handle
        self._readback, self._lock = readback, threading.RLock()

    def add_constant(self, tensor: Tensor) -> int:
        """Queue a tensor that nothing will modify, and return its handle."""
        self._pending += tensor, _CONSTANT
        self.added_count += 1
        return self.added_count - 1

    def add_loss(self, loss: Tensor) -> int:
        """Queue the current value of a detached loss, and return its handle."""
        if self.added_count - self._flushed_count >= _MAX_BATCH_SIZE:
            self.flush()
        if self.clones_losses:
            return self.add_constant(loss.clone())
        if self._remaining_clone_count:
            if self._remaining_clone_count == 2:  # compares the versions before the initial clones run out
                self.flush()
            self._remaining_clone_count -= 1
            self.clones_losses |= loss.untyped_storage().nbytes() > _MAX_HELD_BYTES
            self._pending += loss, loss._version, loss.clone(), _CLONE
            self.added_count += 2
        else:
            self._pending += loss, loss._version
            self.added_count += 1
        return self.added_count - 1

    def flush(self) -> None:
        """Start copying the queued scalars, and release their tensors. Any thread may call this."""
        with self._lock:
            clock, items = self.clock, self._pending[:]
            if clock is None or not items:
                return
            tensors, versions = items[::2], items[1::2]
            # Switching streams would create a context on the calling thread's current device.
            with nullcontext() if clock.is_stream_current() else torch.cuda.stream(clock.stream):
                host_tensor = torch.stack(tensors).to("cpu", non_blocking=True)
                event = clock.stream.record_event()
            modified_indices = {
                i for i, version in enumerate(versions) if version >= 0 and tensors[i]._version != version
            }
            self.clones_losses |= bool(modified_indices)
            self._copies.append(
                _BatchCopy(self._flushed_count, host_tensor, versions, modified_indices, event)
            )
            self._flushed_count += len(tensors)
            del self._pending[: len(items)]
            self._remaining_clone_count = max(1, self._remaining_clone_count)

    def read_completed_copies(self, wait: bool) -> None:
        """Make the values of the completed copies readable. The caller holds `AsyncReadback.lock`."""
        copies = self._copies
        while copies and self._readback.are_events_complete([copies[0].event], wait):
            self._store_values(copies.popleft())

    def read_scalars(self, wait: bool, training_thread_id: int | None) -> None:
        """Start copying the queued scalars, and call `read_completed_copies`."""
        # A loop that reads its own run expects every step. On an idle GPU the copy takes microseconds.
        is_idle = threading.get_ident() == training_thread_id and self.clock and self.clock.stream.query()
        self.flush()
        self.read_completed_copies(wait or bool(is_idle))

    def pop_value(self, handle: int) -> float | None:
        """Remove and return a readable value, which is None if the loop modified it before the copy."""
        value = self._values.pop(handle)
        if value is None:
            self.has_unmeasured_loss = True
        return value

    def _store_values(self, copy: _BatchCopy) -> None:
        values, versions, modified_indices = copy.host_tensor.tolist(), copy.versions, copy.modified_indices
        cloned_indices = [index - 1 for index, version in enumerate(versions) if version == _CLONE]
        for index in cloned_indices:
            value, clone = values[index : index + 2]
            if value != clone and not (isnan(value) and isnan(clone)) and index not in modified_indices:
                # A write through `.data` or by a custom kernel changes no version counter.
                self.clones_losses = self._has_unversioned_writes = True
        if self._has_unversioned_writes:  # also for later batches: scaling a loss of 0 leaves it equal
            modified_indices = {i for i, version in enumerate(versions) if version >= 0}
        for index in modified_indices:
            values[index] = None
        self._values.update(enumerate(values, copy.first_handle))
        for index in cloned_indices:  # only the clone's handle was returned
            del self._values[copy.first_handle + index]
        self.readable_count = copy.first_handle + len(values)
