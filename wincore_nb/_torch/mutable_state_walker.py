"""Finds the mutable state that a function can reach through its globals, closure and attributes."""

from __future__ import annotations

import dis
import re
import sys
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, ValuesView
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from random import SystemRandom
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from wincore_nb._torch.private_api import BaseDataLoaderIter
from wincore_nb._torch.rng_state import GENERATOR_TYPES
from wincore_nb._utils.class_members import get_underlying_function, list_slots
from wincore_nb._utils.instances import find_instances
from wincore_nb._utils.user_code import is_user_class, is_user_module

ABSENT = object()  # the value of a variable or attribute that does not exist
TENSOR_HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_IMMUTABLE_TYPES = {int, float, bool, str, bytes, complex, type(None)}
_CONTAINER_TYPES = (dict, list, set, deque)
# Other libraries' objects, such as loggers, files and queues, mirror external state that cannot be restored.
_OWN_MODULES = ("wincore_nb.compile", "wincore_nb.precision", "wincore_nb.tune", "wincore_nb.memory.prefetch")
_TRAVERSED_MODULES = (
    *("torch.", "transformers.", "accelerate.", "timm.", "peft.", "trl."),
    *("lightning.", "lightning_fabric.", "pytorch_lightning.", *_OWN_MODULES),
)
_OPAQUE_MODULES = ("torch._", "torch.utils.tensorboard", "torch.profiler", "accelerate.tracking")
_MAX_DATA_ITEMS = 1000
_DYNAMIC_ACCESS_NAMES = frozenset({"exec", "eval", "globals"})


class MutableStateWalker:
    """Traverses an object graph and collects what `StateSnapshot` must save.

    Args:
        previous: An earlier walker, whose visited objects are skipped.
        excluded: More objects to skip.

    Attributes:
        containers: Dicts, lists, sets and deques, including the `__dict__` of each object.
        variables: (namespace, name) for each global that user code accesses.
        attributes: (owner, name) for each slot, class attribute and closure cell.
        arrays: Tensors and NumPy arrays.
        generators: Random number generators.
        frames: pandas DataFrames and Series.
        objects: The instances whose attributes were traversed.
        data_arrays: The arrays of datasets and loaders, by id. They are separate because they may be
            huge.
        long_containers: Containers in datasets and loaders, of which only the first items were
            traversed.
        unrestorable_objects: Iterators, and library objects in globals, which were not traversed.
    """

    def __init__(self, previous: MutableStateWalker | None = None, excluded: Iterable[Any] = ()) -> None:
        self.containers: list[Any] = []
        self.variables: list[tuple[dict[str, Any], str]] = []
        self.attributes: list[tuple[Any, str]] = []
        self.arrays: list[Tensor | np.ndarray[Any, Any]] = []
        self.generators: list[Any] = []
        self.frames: list[Any] = []
        self.objects: list[Any] = []
        self.data_arrays: dict[int, Any] = {}
        self.long_containers: list[Any] = []
        self.unrestorable_objects: list[Any] = []
        self._visited: dict[int, Any] = previous._visited if previous else {}
        self._visited.update((id(each), each) for each in excluded)

    def visit_roots(self, roots: Iterable[Any], is_data: bool = False) -> MutableStateWalker:
        """Collect the state reachable from `roots`, and return `self`.

        `is_data` marks the roots as datasets or loaders. Those found on the way are visited last, so
        that an array which the step also reaches directly is not classified as data.
        """
        pending, data_roots = list(roots), []
        while pending:
            value = pending.pop()
            if type(value) in _IMMUTABLE_TYPES or id(value) in self._visited:
                continue
            if not is_data and type(value) in (list, dict):  # fast path: there may be millions
                self._visited[id(value)] = value
                self.containers.append(value)
                pending += value.values() if type(value) is dict else value
                continue
            if not is_data and isinstance(value, (Dataset, DataLoader)):
                data_roots.append(value)
                continue
            if is_data and isinstance(value, (Tensor, np.ndarray)):
                self.data_arrays[id(value)] = value
                pending += [value.grad] if isinstance(value, Tensor) and value.is_leaf else []
                continue
            self._visited[id(value)] = value
            pending += self._visit_value(value, is_data)
        return self.visit_roots(data_roots, is_data=True) if data_roots else self

    def has_visited_attributes(self, value: Any) -> bool:
        """Return whether the `__dict__` of `value` was traversed."""
        return id(getattr(value, "__dict__", None)) in self._visited

    def is_missing_optimizer_or_scheduler(self) -> bool:
        """Return whether the walk found no optimizer, or missed the scheduler of one.

        A scheduler reveals itself by patching the `step` attribute of its optimizer.
        """
        optimizers = [each for each in self.objects if isinstance(each, Optimizer)]
        scheduled = [
            getattr(each, "optimizer", None) for each in self.objects if isinstance(each, LRScheduler)
        ]
        return not optimizers or any("step" in vars(each) and each not in scheduled for each in optimizers)

    def _visit_value(self, value: Any, is_data: bool) -> Iterator[Any]:
        """Record the state in `value`, and yield the objects that it references."""
        if isinstance(value, (Tensor, np.ndarray)):
            self.arrays.append(value)
            if isinstance(value, Tensor):
                yield from (vars(value), *(getattr(value, name) for name in TENSOR_HOOK_ATTRIBUTES))
                yield value.grad if value.is_leaf else None
        elif _is_pandas_frame(value):
            self.frames.append(value)
        elif isinstance(value, GENERATOR_TYPES):
            self.generators += [] if isinstance(value, SystemRandom) else [value]  # it has no state
        elif isinstance(value, (*_CONTAINER_TYPES, tuple, ValuesView)):
            is_long = is_data and len(value) > _MAX_DATA_ITEMS
            if isinstance(value, _CONTAINER_TYPES):
                (self.long_containers if is_long else self.containers).append(value)
            items = value.values() if isinstance(value, dict) else value
            yield from islice(items, _MAX_DATA_ITEMS if is_long else None)
            if hasattr(value, "__dict__") and is_user_class(type(value)):
                yield from self._visit_object(value)
        elif isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, CellType):
            yield from self._visit_attribute(value, "cell_contents")
        elif isinstance(value, type):
            yield from self._visit_class(value)
        elif not isinstance(value, ModuleType) and _is_traversable(value):
            yield from self._visit_object(value)
        elif isinstance(value, Iterator):
            if not (is_data and isinstance(value, BaseDataLoaderIter)):  # trials start their own workers
                self.unrestorable_objects.append(value)
        elif callable(value):  # such as a function behind lru_cache
            yield getattr(value, "__dict__", {}).get("__wrapped__")

    def _visit_object(self, value: Any) -> Iterator[Any]:
        self.objects.append(value)
        yield from (getattr(value, "__dict__", None), type(value))
        for name, _ in list_slots(type(value)):
            yield from self._visit_attribute(value, name)

    def _visit_attribute(self, owner: Any, name: str) -> Iterator[Any]:
        self.attributes.append((owner, name))
        yield read_attribute(owner, name)

    def _visit_class(self, cls: type) -> Iterator[Any]:
        for base in filter(is_user_class, cls.__mro__):
            for name, member in list(vars(base).items()):
                if isinstance(function := get_underlying_function(member), FunctionType):
                    yield function
                elif not name.startswith(("__", "_abc")) and not hasattr(member, "__get__"):
                    yield from self._visit_attribute(base, name)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        # `functools.wraps` copies `__module__`, so only the globals identify the defining module.
        if not is_user_module(function.__globals__.get("__name__", "__main__")):
            yield vars(function).get("__wrapped__")
            return
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
        instructions = list(iter_instructions(function.__code__))
        members = {each.argval for each in instructions if each.opname.endswith(("_ATTR", "_METHOD"))}
        for name in _list_global_names(function, instructions):
            value = function.__globals__.get(name)
            self.variables.append((function.__globals__, name))
            if _is_unrestorable(value):
                self.unrestorable_objects.append(value)
            yield value
            if isinstance(value, ModuleType) and is_user_module(value.__name__):
                for member in members & vars(value).keys():
                    self.variables.append((vars(value), member))
                    yield vars(value)[member]


def _list_global_names(function: FunctionType, instructions: list[dis.Instruction]) -> set[str]:
    """Return the globals that `function` may access, including through source code in a string."""
    # The top level of a cell accesses its globals with LOAD_NAME and STORE_NAME.
    names = {each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "_NAME"))}
    is_dynamic = function.__code__.co_name == "<module>" and not names.isdisjoint(_DYNAMIC_ACCESS_NAMES)
    if not is_dynamic and "get_ipython" not in names:  # IPython converts `%time train()` to such a call
        return names
    strings = [
        each.argval for each in instructions if each.opname == "LOAD_CONST" and type(each.argval) is str
    ]
    names.update(re.findall(r"[^\W\d]\w*", " ".join(strings)))
    if is_dynamic or "run" in strings:  # `%run -i` shares the notebook's variables with a script
        names.update(name for name in function.__globals__ if name[:1] != "_" and name not in ("In", "Out"))
    return names


def expand_extra_roots(also: Iterable[Any]) -> list[Any]:
    """Return each object in `also`, the items of lists and tuples, and the `__dict__` of all of these.

    Passing the `__dict__` makes the walker traverse a library's object, which it would otherwise skip.
    """
    roots = [item for each in also for item in (each, *(each if type(each) in (list, tuple) else ()))]
    return [*roots, *(getattr(each, "__dict__", None) for each in roots)]


def find_optimization_objects(model: nn.Module) -> list[Any]:
    """Search the heap for the optimizers of `model`, their schedulers, and every GradScaler."""
    instances = find_instances(Optimizer, LRScheduler, GradScaler)
    weights = set(model.parameters())

    def trains_model(optimizer: Any) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(not weights.isdisjoint(group["params"]) for group in groups)

    return [
        each
        for each in instances
        if isinstance(each, GradScaler) or trains_model(getattr(each, "optimizer", each))
    ]


def read_attribute(owner: Any, name: str) -> Any:
    """Return an attribute, or `ABSENT` if it is not set."""
    with suppress(AttributeError, ValueError):  # an empty slot or cell
        return getattr(owner, name)
    return ABSENT


def iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of `code` and of the functions nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_instructions(constant)


def _is_pandas_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _is_unrestorable(value: Any) -> bool:
    """Return whether `value` is a library object with attributes that the walker does not traverse."""
    known_types = (*_CONTAINER_TYPES, *GENERATOR_TYPES, Tensor, ModuleType, Enum)
    is_known = isinstance(value, known_types) or callable(value)
    is_own = type(value).__module__.startswith("wincore_nb")
    return bool(type(value).__dictoffset__) and not (
        is_known or is_own or _is_traversable(value) or _is_pandas_frame(value)
    )


def _is_traversable(value: Any) -> bool:
    """Return whether the attributes of `value` are in-memory state that is safe to restore."""
    cls = type(value)
    if isinstance(value, (nn.Module, SimpleNamespace, Namespace, UserDict)):
        return True
    if isinstance(value, Iterator) or cls.__module__.startswith(_OPAQUE_MODULES):
        return False
    has_state_dict = hasattr(cls, "state_dict") and not cls.__module__.startswith("wincore_nb")
    return has_state_dict or cls.__module__.startswith(_TRAVERSED_MODULES) or is_user_class(cls)
