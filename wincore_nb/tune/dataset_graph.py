"""Finds the objects and variables on which the samples of a DataLoader depend."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from wincore_nb._torch.mutable_state_walker import iter_instructions, read_attribute
from wincore_nb._torch.tensor_layout import is_dense
from wincore_nb._torch.tensor_tree import SCALAR_TYPES
from wincore_nb._utils.class_members import get_underlying_function
from wincore_nb._utils.user_code import is_user_class, is_user_module
from wincore_nb.cache.change_detection import ChangeDetector
from wincore_nb.cache.large_value_digest import hash_buffer, is_large

_MAX_OBJECTS, _MAX_CONTAINER_ITEMS = 2000, 32


class DatasetGraph:
    """What a loader's dataset, `collate_fn` and user-defined samplers reference, nearest first.

    Unlike `MutableStateWalker`, it enters the objects of every library, and ignores constructors.

    Attributes:
        attribute_names: The names of the instance attributes of the objects.
        variables: By (id of the globals, name), the globals that the user's functions among them read.
        closure_names: The closure variables of those functions.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.attribute_names: set[str] = set()
        self.variables: dict[tuple[int, str], dict[str, Any]] = {}
        self.closure_names: set[str] = set()
        self._objects: dict[object, Any] = {}
        samplers = [each for each in (loader.sampler, loader.batch_sampler) if is_user_class(type(each))]
        pending = deque([loader.dataset, loader.collate_fn, *samplers])
        while pending and len(self._objects) < _MAX_OBJECTS:
            if _may_be_user_state(value := pending.popleft()) and value not in self:
                self._objects[_get_identity(value)] = value
                pending += self._iter_references(value)

    def __contains__(self, value: Any) -> bool:
        return _get_identity(value) in self._objects

    def list_methods(self, name: str) -> list[FunctionType]:
        """Return the methods called `name` of the user's classes in the graph."""
        members = [vars(each).get(name) for each in self._objects.values() if isinstance(each, type)]
        return [each for each in members if isinstance(each, FunctionType)]

    def create_change_detector(self) -> ChangeDetector:
        """Return a detector of assignments, resized containers, and writes to tensors and small arrays."""
        detector = ChangeDetector()
        for (_, name), namespace in self.variables.items():
            detector.identity_getters.append(partial(map, namespace.get, [name]))
        for value in self._objects.values():
            if isinstance(value, Tensor) and not value.is_inference():
                detector.value_getters.append(partial(getattr, value, "_version"))
            elif isinstance(value, np.ndarray):
                detector.value_getters += [] if is_large(value) else [partial(hash_buffer, value)]
            elif isinstance(value, dict | list | set | deque) and len(value) > _MAX_CONTAINER_ITEMS:
                detector.value_getters.append(value.__len__)
            elif isinstance(value, dict | list | set | deque):
                detector.add_collection(value)
            elif hasattr(value, "__dict__") and not isinstance(value, FunctionType):
                detector.collections.append(vars(value).values())
        detector.set_baseline()
        return detector

    def _iter_references(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict | list | tuple | deque):
            yield from islice(value.values() if isinstance(value, dict) else value, _MAX_CONTAINER_ITEMS)
        elif isinstance(value, FunctionType):
            self.closure_names.update(value.__code__.co_freevars)
            yield from (read_attribute(cell, "cell_contents") for cell in value.__closure__ or ())
            for instruction in iter_instructions(value.__code__):
                if instruction.opname == "LOAD_GLOBAL":
                    self.variables[id(value.__globals__), instruction.argval] = value.__globals__
                    yield value.__globals__.get(instruction.argval)
        elif isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, type):
            yield from value.__bases__
            yield from (get_underlying_function(v) for name, v in vars(value).items() if name != "__init__")
        elif isinstance(value, ModuleType):
            yield from (each for name, each in vars(value).items() if name[:2] != "__" and not callable(each))
        elif hasattr(value, "__dict__"):
            self.attribute_names.update(vars(value))
            yield from (type(value), *vars(value).values())


def _may_be_user_state(value: Any) -> bool:
    """Return False for an immutable scalar, a logger, and a library's function, class or module."""
    if isinstance(value, FunctionType):
        return is_user_module(value.__globals__.get("__name__"))
    if isinstance(value, ModuleType):
        return is_user_module(value.__name__)
    if isinstance(value, type):
        return is_user_class(value)
    return type(value) not in SCALAR_TYPES and type(value).__module__ != "logging"


def _get_identity(value: Any) -> object:
    """Return the id of `value`, or for an array the address of the memory that it shares with its views."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return "memory", value.ctypes.data
    if type(value) is Tensor and is_dense(value):
        return "memory", value.untyped_storage().data_ptr()
    return id(value)
