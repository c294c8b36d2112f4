"""Hashes values that are too large to compare at every call, such as a million file names.

The digest is computed once per process and notebook cell, and distinguishes datasets. Each entry is
verified separately: from the elements that its computation read, or else by hashing the whole value
again.
"""

from __future__ import annotations

import math
import mmap
import os
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_digest

from wincore_nb._torch.tensor_layout import is_dense
from wincore_nb.cache.change_detection import ChangeDetector
from wincore_nb.cache.codec import get_raw_bytes

BUFFER_TYPES = (np.ndarray, torch.Tensor, array, bytearray, mmap.mmap)
_COLLECTION_TYPES = (list, tuple, dict, set, frozenset, deque)
_MAX_ITEMS, _MAX_NESTED_ITEMS, _MAX_BYTES = 256, 32, 2**16


class LargeValueDigest(NamedTuple):
    """The result of hashing a large value."""

    digest: bytes
    references: list[Any]  # the code, generators and handles that `digest` leaves out
    is_complete: bool  # False if a writable memory map was only sampled


def is_large(value: Any) -> bool:
    """Return whether `value` is verified per entry. So is a dict of columns, as in `data["label"][idx]`."""
    return _exceeds_limits(value) or (type(value) is dict and any(map(_exceeds_limits, value.values())))


def _exceeds_limits(value: Any) -> bool:
    if isinstance(value, _COLLECTION_TYPES):
        items = value.values() if isinstance(value, dict) else value
        nested = (isinstance(item, list | dict | set | np.ndarray) for item in items)
        return len(value) > _MAX_ITEMS or sum(nested) > _MAX_NESTED_ITEMS
    if isinstance(value, BUFFER_TYPES):
        return _get_size_bytes(value) > _MAX_BYTES
    return is_table(value)


def _get_size_bytes(data: Any) -> int:
    if isinstance(data, torch.Tensor):
        return data.nbytes if is_dense(data) else 0
    return data.nbytes if isinstance(data, np.ndarray) else memoryview(data).nbytes


def is_table(value: Any) -> bool:
    """Return whether `value` is a pandas DataFrame or Series, without importing pandas."""
    return hasattr(type(value), "iloc") and type(value).__module__.partition(".")[0] == "pandas"


def create_reference(value: Any, is_weak: bool) -> Callable[[], Any]:
    """Return a getter for `value`, which is a weak reference if `is_weak` and the type supports one."""
    with suppress(TypeError):
        if is_weak:
            return weakref.ref(value)
    return lambda: value


def hash_buffer(data: Any) -> object:
    """Return a value that changes when any element of the small buffer `data` does."""
    if isinstance(data, torch.Tensor):
        # A write through `.data` or NumPy leaves the tensor's version counter unchanged.
        if not is_dense(data):
            return data.is_inference() or data._version
        try:
            data = data.numpy(force=True)
        except TypeError:  # NumPy lacks this dtype
            return data.shape, data.dtype, xxh3_128_digest(get_raw_bytes(data))
    data = np.asarray(data)
    return data.shape, data.dtype, xxh3_128_digest(data.tobytes())


def measure_duration[Value](function: Callable[[], Value]) -> tuple[Value, float]:
    """Return `function()` and its duration in seconds, without time lost to other processes."""
    wall_start_s = time.perf_counter()
    cpu_start_s = time.thread_time()
    value = function()
    return value, min(time.perf_counter() - wall_start_s, time.thread_time() - cpu_start_s)


class LargeValue:
    """A large value and its latest digest.

    Args:
        value: The value.
        is_weak: Whether to reference `value` weakly.
        hash_value: Computes the digest.
    """

    def __init__(self, value: Any, is_weak: bool, hash_value: Callable[[Any], LargeValueDigest]) -> None:
        self.get_value = get_value = create_reference(value, is_weak)
        self._hash_value, self._detector = hash_value, ChangeDetector()
        self._detector.value_getters.append(os.getpid)
        self._detector.add_execution_count()
        if isinstance(value, _COLLECTION_TYPES):
            self._detector.value_getters.append(lambda: len(get_value()))
        self.hash_duration_s = math.inf
        self.hashed = LargeValueDigest(b"", [], False)
        self.reference_indices: dict[int, int] = {}
        self.refresh(force=True)

    def refresh(self, force: bool) -> None:
        """Rehash the value if `force`, or if the process, notebook cell or length has changed.

        `hashed` remains the same object unless the digest or its completeness changes.
        """
        if force or not self._detector.is_unchanged():
            hashed, duration_s = measure_duration(lambda: self._hash_value(self.get_value()))
            self.hash_duration_s = min(self.hash_duration_s, duration_s)
            indices = {id(reference): index for index, reference in enumerate(hashed.references)}
            is_same = (hashed.digest, hashed.is_complete) == (self.hashed.digest, self.hashed.is_complete)
            if not is_same or indices != self.reference_indices:
                self.hashed, self.reference_indices = hashed, indices
            self._detector.set_baseline()
