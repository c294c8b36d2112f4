"""Hashes everything reachable from a function: the user's code and the objects that configure it.

Unlike a tensor-tree walker, it follows code, classes and pickling state, and it skips attributes that
no code reads.
"""

from __future__ import annotations

import copyreg
import io
import mmap
import os
import pickle
import re
import sqlite3
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import Enum
from functools import partial
from multiprocessing.managers import BaseProxy
from multiprocessing.sharedctypes import SynchronizedBase
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from wincore_nb._utils.class_members import get_underlying_function, list_slots
from wincore_nb._utils.user_code import is_user_class, is_user_module
from wincore_nb.cache.bytecode import NameUsage
from wincore_nb.cache.class_inspection import METHOD_TYPES, get_versioned_name, list_library_methods
from wincore_nb.cache.code_hasher import CodeHasher
from wincore_nb.cache.handles import HandleIdentity, identify_handle
from wincore_nb.cache.large_value_digest import (
    BUFFER_TYPES,
    LargeValue,
    create_reference,
    hash_buffer,
    is_large,
)
from wincore_nb.cache.randomness import GENERATOR_TYPES
from wincore_nb.cache.value_hasher import MAX_HASHED_MAP_BYTES, combine_digests, encode_key, hash_sample

# Objects from these modules synchronize or log, and do not affect a sample.
_IGNORED_MODULE_PATTERN = re.compile(
    r"(_thread|threading|_?queue|logging|tqdm|multiprocessing\.(synchronize|queues)"
    r"|concurrent\.futures\.thread|wincore_nb\.cache)\b"
)
_PICKLING_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, OSError, pickle.PickleError)
_MONITORED_TYPES = (dict, list, set, tuple, deque, partial, Enum, SimpleNamespace, *BUFFER_TYPES)


class DependencyHasher(CodeHasher):
    """One hashing pass over the objects reachable from a function.

    A pass hashes only the attributes in `names`, and adds the names of the code that it visits. Repeat
    it with a new hasher until `names` stops growing.

    Args:
        names: The name usage found so far. It is updated in place.
        find_large: Returns the `LargeValue` for a value, given whether a weak reference to it suffices.
        opener_identity: The identity for handles that the cached function has just opened.
    """

    def __init__(
        self,
        names: NameUsage,
        find_large: Callable[[Any, bool], LargeValue],
        opener_identity: HandleIdentity | None = None,
    ) -> None:
        super().__init__(names)
        self._find_large, self._opener_identity = find_large, opener_identity
        self.large_values: list[LargeValue] = []
        self.dataset_attribute_ids: set[int] = set()

    def hash_compound(self, value: Any) -> bytes:
        if issubclass(type(value), FunctionType | type | ModuleType):
            return self.hash_definition(value)
        if isinstance(value, GENERATOR_TYPES):  # a value that depends on its state is never stored
            self.captures.generators.append(value)
            if isinstance(value, np.random.Generator):
                self.captures.generators.append(value.bit_generator)
            return self.hash_value(type(value))
        self.captures.has_weights |= isinstance(value, torch.nn.Parameter)
        if isinstance(value, np.memmap) and value.filename:
            self.captures.mapped_paths.add(os.path.realpath(value.filename))
        if is_large(value) and not is_user_class(type(value)):
            return self._hash_large(value)
        self.state_detector.add_collection(value)
        if isinstance(value, BUFFER_TYPES):
            get_value = create_reference(value, self.depth == 1)
            self.state_detector.value_getters.append(lambda: hash_buffer(get_value()))
        return super().hash_compound(value)

    def _hash_large(self, value: Any) -> bytes:
        large = self._find_large(value, self.depth == 1)  # a nested value may be a temporary copy
        self.large_values.append(large)
        self.aliases[id(value)] = set()
        self.config_detector.identity_getters.append(lambda: [large.hashed])
        return combine_digests("large", [large.hashed.digest, *map(self.hash_value, large.hashed.references)])

    def hash_other(self, value: Any) -> bytes:
        cls = type(value)
        if issubclass(cls, METHOD_TYPES):
            return combine_digests(cls.__name__, [self.hash_value(get_underlying_function(value))])
        if cls is MethodType:
            return combine_digests(
                "method", [self.hash_value(value.__func__), self.hash_value(value.__self__)]
            )
        if cls is weakref.ref:
            return combine_digests("weak", [self.hash_value(value())])
        if cls is MappingProxyType:
            self.state_detector.collections.append(value.values())
            return self.hash_value(dict(value))
        if issubclass(cls, BaseProxy | threading.local):
            return self._hash_handle(value)
        if cls is mmap.mmap:
            data = np.frombuffer(value, np.uint8)
            return hash_sample(data) if len(data) > MAX_HASHED_MAP_BYTES else xxh3_128_digest(value)
        if (description := _describe_stateless(value)) is not None:
            return self.hash_value((cls, description))
        if _IGNORED_MODULE_PATTERN.match(str(cls.__module__)):
            return self.hash_value(cls)
        if issubclass(cls, SynchronizedBase):
            if self.is_counter("value", None):
                return self.hash_value(cls)
            detector = self.state_detector if "value" in self.names.stored else self.config_detector
            detector.value_getters.append(partial(bytes, value.get_obj()))
            return self.hash_value((type(value.get_obj()).__name__, bytes(value.get_obj())))
        if issubclass(cls, io.IOBase) and isinstance(getattr(value, "name", None), str):
            return self._hash_open_file(value)
        return self._hash_object(value)

    def _hash_open_file(self, file: Any) -> bytes:
        if not file.closed and file.readable():
            self.captures.open_files.append(file)
            self.captures.inputs.append(("path", file.name))
        return combine_digests(
            "file", [encode_key((file.name, str(getattr(file, "mode", "")), getattr(file, "encoding", None)))]
        )

    def _hash_handle(self, handle: Any) -> bytes:
        """Return the identity of an object that cannot be pickled, and record the files that it reads."""
        cls = type(handle)
        identity = identify_handle(handle, self._opener_identity)
        self.captures.inputs += identity.inputs
        if not identity.inputs or issubclass(cls, BaseProxy | threading.local):
            self.captures.unverifiable_reason = (
                f"it uses a {cls.__module__}.{cls.__qualname__}, whose state cannot be read"
            )
        elif isinstance(handle, sqlite3.Connection):  # uncommitted changes are in no file
            self.state_detector.value_getters.append(lambda: _count_uncommitted_changes(handle))
            return identity.token + encode_key(_count_uncommitted_changes(handle))
        return identity.token

    def _is_extension(self, value: Any, arguments: Any, state: Any) -> bool:
        """Return whether `value` has mutable state outside its attributes, as a tokenizer does."""
        cls: Any = type(value)
        is_immutable = isinstance(value, Hashable) and cls.__hash__ is not object.__hash__
        if is_immutable or isinstance(value, _MONITORED_TYPES) or is_user_class(cls) or list_slots(cls):
            return False
        has_attribute_state = state is None or (type(state) is dict and hasattr(value, "__dict__"))
        return not has_attribute_state or any(argument is not cls for argument in arguments)

    def _hash_object(self, value: Any) -> bytes:
        """Return the digest of the state that pickle would save, plus all attributes of a user's object.

        Nothing is pickled: the result of `__reduce_ex__` is hashed directly.
        """
        cls, attributes = type(value), getattr(value, "__dict__", None)
        attributes = attributes if isinstance(attributes, dict) else {}
        try:
            reducer: Any = copyreg.dispatch_table.get(cls)
            reduction = reducer(value) if reducer else value.__reduce_ex__(4)
        except _PICKLING_ERRORS:
            reduction = None, (self._hash_handle(value),)
        if isinstance(reduction, str):  # a built-in function, or a wrapper such as lru_cache
            module = getattr(value, "__module__", None)
            if is_user_module(module) and "cache_parameters" in attributes:
                self.captures.memoized_functions.append(value)
            name = reduction if is_user_module(module) else get_versioned_name(module, reduction)
            return combine_digests(
                "global", [self.hash_value(name), self.hash_value(attributes.get("__wrapped__"))]
            )
        constructor, arguments, state, items, pairs = (*reduction, None, None, None)[:5]
        if constructor is not None and self._is_extension(value, arguments, state):
            return self._hash_large(value)
        parts = [self.hash_value((cls, constructor, arguments, tuple(items or ()), tuple(pairs or ())))]
        is_user_object = is_user_class(cls) or cls is SimpleNamespace
        if is_user_object:
            parts.append(self.hash_namespace(attributes, attributes))
            counters = {name for name in self.names.counters if self.is_counter(name, None)}
            self.state_detector.value_getters.append(lambda: len(attributes.keys() - counters))
        elif attributes:
            self.state_detector.add_collection(attributes)
        parts += self._hash_pickled_state(state, is_user_object)
        self._record_large_attributes(value, attributes)
        self._monitor_slots(value, is_user_object)
        return combine_digests("object", parts)

    def _hash_pickled_state(self, state: Any, is_user_object: bool) -> list[bytes]:
        """Return the digests of the `state` that `__reduce_ex__` returned, without the user's counters."""
        parts = []
        for part in state if type(state) is tuple else [state]:  # with slots: (attributes, slot values)
            part = {} if part is None else part
            if type(part) is not dict or not all(type(name) is str for name in part):
                parts.append(self.hash_value(part))
                continue
            if type(state) is tuple and not is_user_object:  # such as a partial's keywords
                self.state_detector.add_collection(part)
            included_names = sorted(
                name for name in part if not (is_user_object and self.is_counter(name, part[name]))
            )
            parts += [self.hash_value(name) + self.hash_variable(name, part[name]) for name in included_names]
        return parts

    def _record_large_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        """Record `value` as the owner of its large attributes, and the library methods that read them."""
        if large_attributes := {name for name, member in attributes.items() if id(member) in self.aliases}:
            self.captures.owner_ids.add(id(value))
            self.captures.code_objects += [
                code
                for code in list_library_methods(type(value))
                if not large_attributes.isdisjoint(code.co_names)
            ]
            if isinstance(value, torch.utils.data.Dataset):
                self.dataset_attribute_ids |= {id(attributes[name]) for name in large_attributes}

    def _monitor_slots(self, value: Any, is_user_object: bool) -> None:
        slots = [
            name
            for name, _ in list_slots(type(value))
            if not (is_user_object and self.is_counter(name, None))
        ]
        if slots:
            get_value = create_reference(value, self.depth == 1)
            self.state_detector.identity_getters.append(
                lambda: [getattr(get_value(), name, None) for name in slots]
            )


def _describe_stateless(value: Any) -> str | None:
    """Return a description of a library's object that cannot be pickled but has no mutable state."""
    cls = type(value)
    if cls is BuiltinFunctionType:
        owner = type(value.__self__)
        if owner.__name__ == "PyCapsule" or owner.__module__ == "pybind11_builtins":
            return get_versioned_name(value.__module__, value.__name__)
    if cls is struct.Struct:
        return str(value.format)
    if cls.__module__ == "torch._ops":
        return get_versioned_name("torch", str(value))
    # These only duplicate the state of their owner: a json.JSONDecoder, and the archive that np.load returns.
    is_numpy_proxy = cls.__name__ == "BagObj" and cls.__module__.startswith("numpy")
    return "" if cls.__module__ == "_json" or is_numpy_proxy else None


def _count_uncommitted_changes(connection: sqlite3.Connection) -> int | None:
    with suppress(sqlite3.Error):  # closed, or owned by another thread
        return connection.total_changes if connection.in_transaction else 0
    return None
