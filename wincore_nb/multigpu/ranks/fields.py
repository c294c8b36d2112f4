"""An object's shallow state as a mapping of fields, which can be compared and written back in place."""

from __future__ import annotations

import array
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from itertools import batched, chain
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._utils.class_members import list_slots
from wincore_nb.multigpu.ranks.optimizers import has_scheduler_patch, patch_step_for_scheduler

IMMUTABLE_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, CodeType, BuiltinFunctionType, torch.dtype}
)
_CONTAINER_TYPES = (OrderedDict, dict, list, set, deque)  # subclasses first
_BUFFER_TYPES = (np.ndarray, bytearray, array.array)
_HEAP_TYPE_FLAG = 1 << 9
# Caches and bookkeeping that are valid in one process only.
_PROCESS_LOCAL_PREFIXES = (
    *("__slotnames__", "__annotat", "__dict__", "__weakref__", "__builtins__", "__warningregistry__"),
    *("_abc_", "_dynamo", "_compiled_call_impl", "_flat_weight_refs"),
)


class Field(Enum):
    """The fields that are not attributes."""

    CONSTRUCTOR = auto()  # what `__reduce_ex__` returns besides the state; cannot be written in place
    STATE = auto()  # the argument of `__setstate__`
    DATA = auto()  # the elements of a tensor or buffer
    GRAD = auto()
    ITEMS = auto()  # a container's elements as a list; for a dict, keys alternate with values
    SCHEDULER_PATCH = auto()


# A str is an attribute name, and an int is the index of a function's closure cell.
type FieldKey = Field | str | int


def is_imported(value: Any) -> bool:
    """Return whether `value` is a module, or a class or function that is pickled by name."""
    if issubclass(type(value), type | FunctionType):
        return value.__module__ != "__main__" and "<" not in value.__qualname__
    return issubclass(type(value), ModuleType)


def is_atomic(value: Any) -> bool:
    """Return whether the objects inside `value` must be updated only through its own `__setstate__`.

    pandas shares arrays between frames until one is written, and a scaler recreates its tensors lazily.
    """
    pandas = sys.modules.get("pandas")
    pandas_types = (pandas.DataFrame, pandas.Series, pandas.Index) if pandas else ()
    return issubclass(type(value), (torch.amp.GradScaler, *pandas_types))


@lru_cache(1024)
def _has_only_attributes(cls: type) -> bool:
    """Return whether instances of `cls` are rebuilt from their `__dict__` and slots alone."""
    if issubclass(cls, (nn.Module, SimpleNamespace, *_CONTAINER_TYPES)):
        return True
    return not any(
        not base.__flags__ & _HEAP_TYPE_FLAG
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        or vars(base).keys() & {"__reduce__", "__reduce_ex__"}
        for base in cls.__mro__[:-1]
    )


@lru_cache(1024)
def _get_class_slots(cls: Any) -> dict[str, MemberDescriptorType]:
    return dict(list_slots(cls))


def _get_slots(value: Any) -> dict[str, MemberDescriptorType]:
    cls: Any = type(value)
    return _get_class_slots(cls)


def get_instance_dict(value: Any) -> Any:
    """Return `value.__dict__` without calling a `__getattr__`, or an empty dict."""
    try:
        return vars(value) if isinstance(value, type) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _get_container_type(value: Any) -> Any:
    return next((cls for cls in _CONTAINER_TYPES if issubclass(type(value), cls)), None)


def _read_attributes(value: Any) -> dict[FieldKey, Any]:
    attributes: dict[FieldKey, Any] = {
        name: attribute
        for name, attribute in get_instance_dict(value).items()
        if isinstance(name, str) and not name.startswith(_PROCESS_LOCAL_PREFIXES)
    }
    for name, slot in _get_slots(value).items():
        with suppress(AttributeError):  # an unset slot
            attributes[name] = slot.__get__(value)
    return attributes


def _read_pickle_fields(value: Any) -> dict[FieldKey, Any]:
    """Return the fields of an object that only its `__reduce_ex__` can describe."""
    try:
        parts = value.__reduce_ex__(5)
    except Exception:  # arbitrary user code; cloudpickle may still have a reducer for this type
        return {Field.CONSTRUCTOR: value}
    if isinstance(parts, str):
        return {}
    function, arguments, state, *iterators = (*parts, None, None, None)[:5]
    constructor = function, arguments, [list(iterator or ()) for iterator in iterators]
    if hasattr(type(value), "__setstate__") and state is not None:
        return {Field.CONSTRUCTOR: constructor, Field.STATE: state}
    if state is None or state is get_instance_dict(value):
        attributes = {} if state is None else _read_attributes(value)
        return {Field.CONSTRUCTOR: constructor} | attributes
    return {Field.CONSTRUCTOR: (constructor, state)}


def read_fields(value: Any) -> dict[FieldKey, Any]:
    """Return the shallow state of `value`, in the order in which the fields must be written."""
    cls: Any = type(value)
    fields: dict[FieldKey, Any] = {}
    if container_type := _get_container_type(value):
        is_dict = issubclass(cls, dict)
        items = (
            chain.from_iterable(container_type.items(value)) if is_dict else container_type.__iter__(value)
        )
        fields[Field.ITEMS] = list(items)
        if cls is container_type and cls is not OrderedDict:
            return fields
        if issubclass(cls, defaultdict):
            fields["default_factory"] = value.default_factory
    elif issubclass(cls, Tensor):
        grad = value.grad if value.is_leaf else None
        fields = {Field.DATA: value, "requires_grad": value.requires_grad, Field.GRAD: grad}
    elif issubclass(cls, _BUFFER_TYPES):
        fields[Field.DATA] = value
    elif cls is FunctionType:
        fields = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        for index, cell in enumerate(value.__closure__ or ()):
            with suppress(ValueError):  # an empty cell
                fields[index] = cell.cell_contents
    elif not issubclass(cls, type | ModuleType):
        if is_atomic(value) or not _has_only_attributes(cls):
            return _read_pickle_fields(value)
        if hasattr(cls, "__setstate__") and not issubclass(cls, nn.Module | Optimizer):
            fields = _read_pickle_fields(value)  # its attributes may hide native state, as in a PIL image
            fields.pop(Field.CONSTRUCTOR, None)
        fields["__class__"] = cls
    fields |= _read_attributes(value)
    if issubclass(cls, Optimizer) and has_scheduler_patch(value):
        fields[Field.SCHEDULER_PATCH] = bool(fields.pop("step"))
    return fields


def _is_descriptor_attribute(value: Any, name: str) -> bool:
    """Return whether attribute `name` is stored outside the instance's `__dict__`."""
    cls = type(value)
    return (
        name in ("__class__", "__defaults__", "__kwdefaults__", *_get_slots(value))
        or (name == "requires_grad" and issubclass(cls, Tensor))
        or (name == "default_factory" and issubclass(cls, defaultdict))
    )


def _write_items(container: Any, items: list[Any]) -> None:
    """Replace the items of `container`, bypassing a subclass's overrides, which already ran on the rank."""
    cls = _get_container_type(container)
    cls.clear(container)
    if issubclass(cls, dict):
        for key, item in batched(items, 2):
            cls.__setitem__(container, key, item)
    else:
        (cls.update if cls is set else cls.extend)(container, items)


def _write_tensor(tensor: Tensor, source: Tensor, has_new_storage: bool) -> None:
    """Copy `source` into `tensor`, or replace its storage if the rank did so, which detaches its views."""
    if nn.parameter.is_lazy(tensor):
        tensor.materialize(source.shape)
    if has_new_storage or (tensor.shape, tensor.dtype) != (source.shape, source.dtype):
        if (tensor.shape, tensor.dtype) != (source.shape, source.dtype):
            tensor.grad = None
        tensor.data = source.to(tensor.device)
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        target = tensor
        if target.layout == torch.strided and not target.is_nested and 0 in target.stride():
            index = tuple(slice(None if stride else 1) for stride in target.stride())
            target, source = target[index], source[index]  # `copy_` rejects an expanded tensor
        target.copy_(source)


def _write_buffer(buffer: Any, source: Any) -> None:
    if not isinstance(buffer, np.ndarray):
        buffer[:] = source
        return
    if buffer.dtype != source.dtype or buffer.size != source.size:
        raise ValueError(f"its shape or dtype changed to {source.shape}, {source.dtype}")
    if buffer.shape != source.shape:
        buffer.resize(source.shape, refcheck=False)  # the size is equal, so nothing is reallocated
    np.asarray(buffer)[...] = source


def export_field(key: FieldKey, value: Any, has_new_storage: bool = False) -> Any:
    """Return what `write_field` takes for a field that `read_fields` returned as `value`."""
    if key is not Field.DATA:
        return value
    if isinstance(value, Tensor):
        return value.detach(), has_new_storage
    return np.asarray(value).view() if isinstance(value, np.ndarray) else value[:]


def write_field(target: Any, key: FieldKey, value: Any) -> None:
    """Set one field of `target` in place, without calling a user-defined `__setattr__`."""
    match key:
        case Field.ITEMS:
            _write_items(target, value)
        case Field.DATA if isinstance(target, Tensor):
            _write_tensor(target, *value)
        case Field.DATA:
            _write_buffer(target, value)
        case Field.GRAD:
            target.grad = None if value is None else value.to(target.device)
        case Field.STATE:
            target.__setstate__(value)
        case Field.SCHEDULER_PATCH:
            patch_step_for_scheduler(target)
        case int():
            target.__closure__[key].cell_contents = value
        case str() if isinstance(target, type):
            type.__setattr__(target, key, value)
        case str() if _is_descriptor_attribute(target, key):
            object.__setattr__(target, key, value)
        case _:
            get_instance_dict(target)[key] = value


def delete_fields(target: Any, keys: Iterable[FieldKey]) -> None:
    """Delete attributes or closure cells of `target`."""
    for key in keys:
        if isinstance(key, int):
            del target.__closure__[key].cell_contents
        elif isinstance(target, type) and isinstance(key, str):
            type.__delattr__(target, key)
        elif key in _get_slots(target):
            object.__delattr__(target, str(key))
        else:
            get_instance_dict(target).pop("step" if key is Field.SCHEDULER_PATCH else key, None)
