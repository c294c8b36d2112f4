"""Hashes data by value. Digests are equal in every process, regardless of addresses and hash seeds.

They key stored entries, so a change to any digest invalidates existing caches.
"""

from __future__ import annotations

import dataclasses
import datetime
import marshal
import os
from collections import deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from xxhash import xxh3_128, xxh3_128_digest

from wincore_nb._torch.tensor_layout import is_dense
from wincore_nb._torch.tensor_tree import SCALAR_TYPES
from wincore_nb.cache.codec import get_raw_bytes
from wincore_nb.cache.input_signatures import get_stable_signature

MAX_HASHED_MAP_BYTES = _CHUNK_BYTES = 2**24
_SAMPLE_SIZE = 64
_REPR_HASHED_TYPES = (
    Enum,
    UUID,
    Decimal,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    range,
    slice,
    torch.dtype,
)


def combine_digests(tag: str, parts: Iterable[bytes]) -> bytes:
    """Return one digest of `tag` and `parts`."""
    return xxh3_128_digest(marshal.dumps([tag, *parts], 2))


def encode_key(key: object) -> bytes:
    """Return bytes that identify a cache key or version by value."""
    # marshal version 2 has no back references, so equal values give equal bytes. They are never loaded.
    return marshal.dumps(key, 2) if type(key) in SCALAR_TYPES else ValueHasher().hash_value(key)  # type: ignore[arg-type]


class ValueHasher:
    """Hashes plain data. A subclass overrides `hash_compound` or `hash_other` to support more types."""

    sorts_dicts = True

    def __init__(self) -> None:
        self.depth = 0
        self._digests_by_id: dict[int, tuple[bytes, object]] = {}

    def hash_value(self, value: Any) -> bytes:
        """Return the digest of `value`. Each object is hashed once, and reference cycles are allowed."""
        if type(value) in SCALAR_TYPES:
            return marshal.dumps(value, 2)
        if isinstance(value, np.integer) and not isinstance(value, np.timedelta64):
            return marshal.dumps(int(value), 2)  # a sampler may yield either kind of index
        if isinstance(value, PurePath):
            return combine_digests("path", [os.fsencode(value)])
        if id(value) not in self._digests_by_id:
            self._digests_by_id[id(value)] = b"cycle %d" % self.depth, value
            self.depth += 1
            self._digests_by_id[id(value)] = self.hash_compound(value), value
            self.depth -= 1
        return self._digests_by_id[id(value)][0]

    def hash_compound(self, value: Any) -> bytes:
        """Return the digest of a value that is not a scalar."""
        cls = type(value)
        if cls in (list, tuple, deque, torch.Size):
            return combine_digests(cls.__name__, self.hash_items(value))
        if cls is dict:
            if self.sorts_dicts:
                return combine_digests("dict", sorted(map(self.hash_value, value.items())))
            return combine_digests("dict", [*self.hash_items(value), *self.hash_items(value.values())])
        if cls in (set, frozenset):
            return combine_digests("set", sorted(map(self.hash_value, value)))
        if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._hash_array(value)
        if isinstance(value, torch.Tensor) and is_dense(value):
            return combine_digests(f"{value.dtype} {list(value.shape)}", [_hash_contents(value)])
        return self.hash_other(value)

    def hash_other(self, value: Any) -> bytes:
        """Return the digest of a value that is not a built-in collection, an array or a dense tensor."""
        name = type(value).__qualname__
        if isinstance(value, _REPR_HASHED_TYPES) or value is ...:
            return combine_digests(name, [self.hash_value(repr(value))])
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return combine_digests(
                name, [self.hash_value(getattr(value, field.name)) for field in dataclasses.fields(value)]
            )
        if isinstance(value, tuple | Mapping | bytearray):
            return combine_digests(
                name, [self.hash_value(tuple(value.items() if isinstance(value, Mapping) else value))]
            )
        if isinstance(value, str):
            return self.hash_value(str.__str__(value))
        raise TypeError(
            f"key or version contains a {name}, which cannot be compared by value. Use numbers, strings, "
            "paths, arrays or tensors, or tuples, dicts and dataclasses of those."
        )

    def hash_items(self, items: Iterable[Any]) -> list[bytes]:
        return list(map(self.hash_value, list(items)))

    def _hash_array(self, array: Any) -> bytes:
        tag = f"{array.dtype.descr} {array.shape} {isinstance(array, np.generic)}"
        if array.dtype.hasobject:
            return combine_digests(tag, self.hash_items(array.ravel().tolist()))
        if is_large_map(array):  # it may be larger than RAM
            base_array = array
            while isinstance(base_array.base, np.ndarray):
                base_array = base_array.base
            offset_bytes = array.offset + array.ctypes.data - base_array.ctypes.data
            path = str(array.filename)
            identity = path, get_stable_signature("path", path), offset_bytes, array.strides
            # The sample distinguishes a map of a file that has since been replaced.
            return combine_digests(tag, [encode_key(identity), hash_sample(array)])
        return combine_digests(tag, [_hash_contents(np.asarray(array))])


def is_large_map(array: Any) -> bool:
    """Return whether `array` is a `np.memmap` that is identified by its file instead of its contents."""
    is_shared = isinstance(array, np.memmap) and array.mode != "c"
    return is_shared and array.nbytes > MAX_HASHED_MAP_BYTES and os.path.exists(array.filename or "")


def hash_sample(array: np.ndarray) -> bytes:
    """Return the digest of at most `_SAMPLE_SIZE` evenly spaced elements of `array`."""
    return xxh3_128_digest(array.flat[:: 1 + array.size // _SAMPLE_SIZE].tobytes())


def _hash_contents(data: torch.Tensor | np.ndarray) -> bytes:
    """Hash `data` in chunks, so that a strided view of a large array is never copied whole."""
    if data.nbytes <= _CHUNK_BYTES:
        return xxh3_128_digest(get_raw_bytes(data))
    hasher = xxh3_128()
    rows_per_chunk = max(1, len(data) * _CHUNK_BYTES // data.nbytes)
    for start in range(0, len(data), rows_per_chunk):
        hasher.update(get_raw_bytes(data[start : start + rows_per_chunk]))
    return hasher.digest()
