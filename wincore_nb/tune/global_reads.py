"""Finds the Python values that a model's forward pass reads, which a CUDA graph would freeze."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from wincore_nb._torch.mutable_state_walker import ABSENT, iter_instructions, read_attribute
from wincore_nb._torch.tensor_layout import is_dense
from wincore_nb._utils.class_members import get_underlying_function
from wincore_nb._utils.user_code import is_user_class, is_user_module

VariableLocation = tuple[Mapping[str, Any], str]
SETTING_TYPES = (int, float, str, type(None), np.generic, Tensor)
_MAX_SETTING_ITEMS = 64


def find_global_reads(model: nn.Module) -> list[VariableLocation]:
    """Return (namespace, name) for each variable that user code in the forward pass of `model` can read.

    These are globals, closure variables, class and instance attributes, and the members of the dicts,
    objects and modules in them that the code refers to by name.
    """
    finder = _ReadFinder()
    for layer in model.modules():
        finder.visit_callable(type(layer).forward, layer)
        for value in vars(layer).values():  # includes a `forward` that was assigned to the instance
            finder.visit_callable(value, layer)
    return list(finder.reads.values())


def is_setting(value: Any) -> bool:
    """Return whether `value` is a scalar, a tensor, or a short sequence or NumPy array of them."""
    if isinstance(value, list | tuple):
        return len(value) <= _MAX_SETTING_ITEMS and all(isinstance(item, SETTING_TYPES) for item in value)
    return (
        value.size <= _MAX_SETTING_ITEMS
        if isinstance(value, np.ndarray)
        else isinstance(value, SETTING_TYPES)
    )


def freeze_setting(value: Any) -> object:
    """Return a comparable copy of what a CUDA graph captures of `value`."""
    if isinstance(value, Tensor) and is_dense(value):
        # A CPU scalar is passed to kernels by value, and any other tensor by address.
        return value.item() if value.is_cpu and value.numel() == 1 else value.data_ptr()
    if isinstance(value, Tensor) or not is_setting(value):
        return id(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return list(map(freeze_setting, value)) if isinstance(value, list | tuple) else value


class _ClosureNamespace(Mapping[str, Any]):
    """A live view of the closure variables of a function. An unbound variable is `ABSENT`."""

    def __init__(self, function: FunctionType) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def __getitem__(self, name: str) -> Any:
        return read_attribute(self._cells[name], "cell_contents")

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)


class _ReadFinder:
    """Follows the variables that user functions name, and the functions in those variables."""

    def __init__(self) -> None:
        self.reads: dict[tuple[int, str], VariableLocation] = {}
        self._visited_calls: set[tuple[FunctionType, int]] = set()
        self._names_by_function: dict[FunctionType, tuple[set[str], set[str], _ClosureNamespace]] = {}

    def visit_callable(self, value: Any, owner: Any) -> None:
        """Record the reads of `value`, if it is or wraps user code. `owner` is its presumed `self`."""
        value = get_underlying_function(value)
        if isinstance(value, MethodType):
            self.visit_callable(value.__func__, value.__self__)
        elif isinstance(value, partial):
            self.visit_callable(value.func, owner)
        elif callable(value) and not isinstance(value, nn.Module | type):
            if (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
                self.visit_callable(wrapped, owner)
            if isinstance(value, FunctionType):
                self._visit_function(value, owner)
            elif is_user_class(type(value)):
                self.visit_callable(type(value).__call__, value)

    def _visit_function(self, function: FunctionType, owner: Any) -> None:
        # `functools.wraps` copies `__module__`, so only the globals identify the defining module.
        is_user_code = is_user_module(function.__globals__.get("__name__", "__main__"))
        if not is_user_code or (function, id(owner)) in self._visited_calls:
            return
        self._visited_calls.add((function, id(owner)))
        if function not in self._names_by_function:
            instructions = list(iter_instructions(function.__code__))
            self._names_by_function[function] = (
                {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"},
                {each.argval for each in instructions if isinstance(each.argval, str)},
                _ClosureNamespace(function),
            )
        global_names, names, closure = self._names_by_function[function]
        values = [owner, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        values += self._record_reads(function.__globals__, global_names, owner)
        values += self._record_reads(closure, set(closure), owner)
        visited_ids = set()
        while values:
            if id(value := values.pop()) not in visited_ids:
                visited_ids.add(id(value))
                for namespace in _list_namespaces(value):
                    values += self._record_reads(namespace, names, value)

    def _record_reads(self, namespace: Mapping[str, Any], names: set[str], owner: Any) -> list[Any]:
        """Record those of `names` that `namespace` has, visit the callables, and return the values."""
        values = []
        for name in filter(namespace.__contains__, names):
            self.reads[id(namespace), name] = namespace, name
            values.append(value := namespace[name])
            self.visit_callable(value, owner)
        return values


def _list_namespaces(value: Any) -> list[Mapping[str, Any]]:
    """Return the mappings that hold the string keys or the attributes of `value`."""
    if value is ABSENT or isinstance(value, SETTING_TYPES):
        return []
    if isinstance(value, ModuleType):
        return [vars(value)] if is_user_module(value.__name__) else []
    bases = value.__mro__ if isinstance(value, type) else type(value).__mro__
    namespaces: list[Mapping[str, Any]] = [vars(base) for base in bases if is_user_class(base)]
    if isinstance(value, dict):
        namespaces.append(value)
    elif not isinstance(value, type) and hasattr(value, "__dict__"):
        namespaces.append(vars(value))
    return [*namespaces, value._modules] if isinstance(value, nn.Module) else namespaces
