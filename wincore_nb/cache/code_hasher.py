"""Hashes functions, classes and modules, with the variables that their code reads."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from wincore_nb._utils.user_code import is_user_class, is_user_module
from wincore_nb.cache.bytecode import REFLECTION_NAMES, NameUsage, analyze_code
from wincore_nb.cache.change_detection import ChangeDetector
from wincore_nb.cache.class_inspection import (
    find_library_method_names,
    get_versioned_name,
    is_behavioral_member,
)
from wincore_nb.cache.input_signatures import InputKind, is_path_like
from wincore_nb.cache.value_hasher import ValueHasher, combine_digests

_get_function_parts = attrgetter("__code__", "__defaults__", "__kwdefaults__")


@dataclass
class CapturedResources:
    """The resources reachable from a function that its digest cannot represent."""

    paths: list[str | PurePath] = field(default_factory=list)  # strings that may be paths
    # Collections of rows of paths, such as [(image, mask), ...]. A call may read only one row.
    path_collections: list[list[list[str]]] = field(default_factory=list)
    inputs: list[tuple[InputKind, str]] = field(default_factory=list)  # the files behind handles
    open_files: list[Any] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    memoized_functions: list[Any] = field(default_factory=list)  # the user's, behind functools.lru_cache
    owner_ids: set[int] = field(default_factory=set)  # of objects with a large attribute
    code_objects: list[CodeType] = field(default_factory=list)
    mapped_paths: set[str] = field(default_factory=set)  # the real paths behind `np.memmap` objects
    packages: set[str] = field(default_factory=set)  # of the functions, classes and modules
    has_weights: bool = False
    unverifiable_reason: str | None = None
    has_compiled_code: bool = False  # torch.compile runs copies of the code, which are not monitored


class CodeHasher(ValueHasher):
    """Hashes code and the names that it loads, and builds the detectors that monitor their bindings.

    Args:
        names: The name usage found so far. It is updated in place.
    """

    sorts_dicts = False

    def __init__(self, names: NameUsage) -> None:
        super().__init__()
        self.names = names
        self.config_detector = ChangeDetector()  # values that the hashed code never assigns
        self.state_detector = ChangeDetector()  # values that it may modify
        # By the id of each large value, the names that reach it. None means any other access path.
        self.aliases: dict[int, set[str | None]] = {}
        self.captures = CapturedResources()

    def hash_value(self, value: Any) -> bytes:
        return self.hash_variable(None, value)

    def hash_variable(self, name: str | None, value: Any) -> bytes:
        """Return the digest of `value`, which code loads as the attribute or variable `name`."""
        digest = ValueHasher.hash_value(self, value)
        if id(value) in self.aliases:
            self.aliases[id(value)].add(name)
        elif name is not None and (type(value) is str or isinstance(value, PurePath)):
            self.captures.paths.append(value)
        return digest

    def hash_items(self, items: Iterable[Any]) -> list[bytes]:
        """Return the digest of each item, and record the paths among them as rows of one collection."""
        members = list(items)
        collections = self.captures.path_collections
        start = len(collections)
        digests = super().hash_items(members)
        rows = [[path for row in nested for path in row] for nested in collections[start:]]
        rows += [[str(member)] for member in members if is_path_like(member)]
        collections[start:] = [rows] if rows else []
        return digests

    def is_counter(self, name: str, value: object) -> bool:
        """Return whether the code only increments or appends to `name`, so that it cannot affect a sample."""
        names = self.names
        if name in names.read or not REFLECTION_NAMES.isdisjoint(names.read):
            return False
        is_collection = isinstance(value, list | set | dict | deque) and not is_user_class(type(value))
        return name in names.counters or (is_collection and name in names.appended)

    def hash_namespace(self, namespace: Mapping[str, Any], requested_names: Iterable[str]) -> bytes:
        """Return the digest of `requested_names` in `namespace`, and monitor their bindings."""
        names = [name for name in sorted(requested_names) if not self.is_counter(name, namespace.get(name))]
        for detector, is_stored in ((self.config_detector, False), (self.state_detector, True)):
            if monitored_names := [name for name in names if (name in self.names.stored) == is_stored]:
                detector.identity_getters.append(partial(map, namespace.get, monitored_names))
        return combine_digests(
            "names",
            [
                self.hash_value(name) + self.hash_variable(name, namespace[name])
                for name in names
                if name in namespace
            ],
        )

    def hash_definition(self, value: Any) -> bytes:
        """Return the digest of a function, class or module. A library's is identified by name and version."""
        module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
        if str(value.__module__ if isinstance(value, type) else module).startswith("torch._dynamo"):
            self.captures.has_compiled_code = True
        defining_module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        self.captures.packages.add(str(defining_module).partition(".")[0])
        if isinstance(value, FunctionType):
            return self._hash_function(value)
        if isinstance(value, ModuleType):
            if not is_user_module(value.__name__):
                return self.hash_value(get_versioned_name(value.__name__, ""))
            if REFLECTION_NAMES.isdisjoint(self.names.loaded):
                return self.hash_namespace(vars(value), self.names.attributes)
            return self.hash_namespace(
                vars(value), [name for name in vars(value) if not name.startswith("__")]
            )
        if not is_user_class(value):
            return self.hash_value(get_versioned_name(value.__module__, value.__qualname__))
        self.names.read |= find_library_method_names(value) - REFLECTION_NAMES
        self.state_detector.value_getters.append(vars(value).__len__)
        members = [name for name, member in vars(value).items() if is_behavioral_member(name, member)]
        return combine_digests(
            value.__name__,
            [self.hash_namespace(vars(value), members), *map(self.hash_value, value.__bases__)],
        )

    def _hash_function(self, function: FunctionType) -> bytes:
        digest, names = analyze_code(function.__code__)
        # %autoreload replaces a function's code and defaults in place.
        self.config_detector.identity_getters.append(partial(_get_function_parts, function))
        parts = [digest, self.hash_value(function.__defaults__), self.hash_value(function.__kwdefaults__)]
        module_globals = function.__globals__
        if is_user_module(module_globals.get("__name__")):
            self.names.update(names)
            self.captures.code_objects.append(function.__code__)
            global_names = [
                name for name in names.globals if not names.is_ignorable(name, module_globals.get(name))
            ]
            parts += [
                self.hash_namespace(module_globals, global_names),
                self.hash_imports(names, module_globals),
            ]
            parts.append(self.hash_namespace(vars(function), vars(function).keys() & self.names.attributes))
        else:
            parts.append(
                self.hash_value(get_versioned_name(module_globals.get("__name__"), function.__code__.co_name))
            )
        return combine_digests("function", parts + self._hash_closure(function, names))

    def _hash_closure(self, function: FunctionType, names: NameUsage) -> list[bytes]:
        """Return the digest of each free variable that can affect the result, and monitor its cell."""
        parts, module = [], function.__globals__.get("__name__")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name == "dispatch_cache" and module == "functools":
                continue  # the internal cache of singledispatch
            with suppress(ValueError):  # not assigned yet
                value = cell.cell_contents
                if names.is_ignorable(name, value) or self.is_counter(name, value):
                    continue
                self.state_detector.identity_getters.append(partial(map, attrgetter("cell_contents"), [cell]))
                parts.append(self.hash_variable(name if is_user_module(module) else None, value))
        return parts

    def hash_imports(self, names: NameUsage, module_globals: dict[str, Any]) -> bytes:
        """Return the digest of the user modules that a function imports in its body."""
        parts = []
        for name, members, level in sorted(names.imports):
            if level or is_user_module(name):
                with suppress(ImportError):
                    parts.append(self.hash_value(__import__(name, module_globals, None, members, level)))
        return combine_digests("imports", parts)
