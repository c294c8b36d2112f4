"""Hashes the contents of a large value, such as a list of samples, without monitoring its elements."""

from __future__ import annotations

import gc
import marshal
import mmap
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from wincore_nb._torch.tensor_tree import SCALAR_TYPES
from wincore_nb.cache.bytecode import NameUsage
from wincore_nb.cache.dependency_hasher import DependencyHasher
from wincore_nb.cache.large_value_digest import LargeValue, LargeValueDigest
from wincore_nb.cache.randomness import GENERATOR_TYPES
from wincore_nb.cache.value_hasher import MAX_HASHED_MAP_BYTES, ValueHasher, is_large_map
from wincore_nb.cache.writable_maps import is_mapped_for_writing

_PLAIN_TYPES = SCALAR_TYPES | {tuple, list, dict}
_NO_NAMES = NameUsage()
_REFERENCE_TYPES = (FunctionType, type, ModuleType, type(lru_cache(len)), *GENERATOR_TYPES)


def hash_large_value(value: Any) -> LargeValueDigest:
    """Hash a large value or one of its elements, and list the code, generators and handles in it."""
    if type(value) in SCALAR_TYPES or (type(value) is tuple and SCALAR_TYPES.issuperset(map(type, value))):
        return LargeValueDigest(xxh3_128_digest(marshal.dumps(value, 2)), [], True)
    hasher = _LargeValueHasher()
    return LargeValueDigest(hasher.hash_value(value), hasher.references, hasher.is_complete)


class _LargeValueHasher(DependencyHasher):
    """Hashes the data in a large value, and lists its code, generators and handles in `references`."""

    hash_value = ValueHasher.hash_value

    def __init__(self) -> None:
        super().__init__(_NO_NAMES, partial(LargeValue, hash_value=hash_large_value))
        self.references: list[Any] = []
        self.is_complete = True

    def hash_compound(self, value: Any) -> bytes:
        if issubclass(type(value), _REFERENCE_TYPES):
            return self._hash_handle(value)
        if (is_large_map(value) and (value.mode != "r" or is_mapped_for_writing(str(value.filename)))) or (
            type(value) is mmap.mmap and len(value) > MAX_HASHED_MAP_BYTES
        ):
            self.is_complete = False
        return ValueHasher.hash_compound(self, value)

    def _hash_handle(self, handle: Any) -> bytes:
        self.references.append(handle)
        return b"reference %d" % len(self.references)

    def _hash_open_file(self, file: Any) -> bytes:
        return self._hash_handle(file)

    def _is_extension(self, value: Any, arguments: Any, state: Any) -> bool:
        return False

    def hash_items(self, items: Iterable[Any]) -> list[bytes]:
        parts, iterator = list[bytes](), iter(items)
        while chunk := list(islice(iterator, 1024)):
            if _is_plain_data(chunk):
                parts.append(xxh3_128_digest(marshal.dumps(chunk, 2)))
            elif all(issubclass(cls, PurePath) for cls in set(map(type, chunk))):
                parts.append(xxh3_128_digest(marshal.dumps(("paths", list(map(str, chunk))), 2)))
            else:
                parts += map(self.hash_value, chunk)
        return parts


def _is_plain_data(items: list[Any]) -> bool:
    """Return whether `items` has only scalars in shallow tuples, lists and dicts. The item loops run in C."""
    for _ in range(4):
        if not _PLAIN_TYPES.issuperset(map(type, items)):
            return False
        if not (items := gc.get_referents(*items)):
            return True
    return False
