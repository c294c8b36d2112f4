"""Computes a function's fingerprint: a digest of its code and of everything that it references."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from wincore_nb._torch.tensor_tree import SCALAR_TYPES
from wincore_nb._utils.class_members import get_underlying_function
from wincore_nb._utils.user_code import is_user_class, is_user_module
from wincore_nb.cache.bytecode import REFLECTION_NAMES, NameUsage, analyze_code
from wincore_nb.cache.change_detection import IdentityCache
from wincore_nb.cache.dependency_hasher import DependencyHasher
from wincore_nb.cache.handles import HandleIdentity
from wincore_nb.cache.input_signatures import Signatures
from wincore_nb.cache.instrumentation import monitor_code
from wincore_nb.cache.large_value_digest import LargeValue
from wincore_nb.cache.large_value_hasher import hash_large_value
from wincore_nb.cache.library_settings import library_settings
from wincore_nb.cache.value_hasher import combine_digests, encode_key

_SCALAR_LIKE_TYPES = (np.number, np.bool_, np.character, PurePath)
_OPAQUE_ATTRIBUTES = {"__dict__", "__class__", "__getattribute__"}
_MAX_SCALAR_TUPLE_LENGTH = 64


class Fingerprint:
    """The digest of a function's code and objects, with the detectors that report when it is stale."""

    def __init__(self, digest: bytes, hasher: DependencyHasher) -> None:
        self.digest, self.large_values = digest, hasher.large_values
        self._config_detector, self._state_detector = hasher.config_detector, hasher.state_detector
        self.captures = hasher.captures
        self.oversized_directories: set[str] = set()  # captured directories with too many files to check
        # Indices in `large_values`. A value is tracked if every access path to it is a load of a name.
        self.indices_by_name: dict[str, list[int]] = {}
        self.untracked_indices: set[int] = set()
        self.loaded_indices: set[int] = set()
        uses_reflection = not REFLECTION_NAMES.isdisjoint(hasher.names.read)
        for index, large in enumerate(self.large_values):
            value_id = id(large.get_value())
            aliases = hasher.aliases[value_id]
            if uses_reflection or hasher.captures.has_compiled_code or None in aliases:
                self.untracked_indices.add(index)
            for name in filter(None, aliases):
                self.indices_by_name.setdefault(name, []).append(index)
            # Only its own methods read the attributes of a dataset, such as ImageFolder.targets.
            if value_id not in hasher.dataset_attribute_ids or not aliases.isdisjoint(hasher.names.loaded):
                self.loaded_indices.add(index)
        self._config_detector.add_execution_count()
        self._config_detector.set_baseline()
        self._state_detector.set_baseline()

    def is_current(self) -> bool:
        """Return whether the objects behind the digest are unchanged."""
        return self._config_detector.is_unchanged() and self._state_detector.is_unchanged()


class Fingerprinter:
    """Computes and caches fingerprints.

    Captured scalars, such as an index, are hashed at every call. Captured objects are hashed once and
    then only checked for changes.
    """

    def __init__(self) -> None:
        self._fingerprints: IdentityCache[Fingerprint] = IdentityCache()
        self._large_values: WeakValueDictionary[int, LargeValue] = WeakValueDictionary()
        # A call that captures a new object each time must not rehash its dataset's large values.
        self._large_values_by_owner: IdentityCache[list[LargeValue]] = IdentityCache()

    def register_handles(self, function: Callable[[], object], digest: bytes, signatures: Signatures) -> None:
        """Identify the handles that `function` has just opened by its `digest` and the files that it read."""
        files = sorted((key, signature) for key, signature in signatures.items() if key[0] == "path")
        inputs = [key for key, signature in files if signature is not None]
        self.fingerprint_call(
            function, HandleIdentity(combine_digests("handle", [digest, encode_key(files)]), inputs)
        )

    def fingerprint_call(
        self, function: Callable[[], object], opener_identity: HandleIdentity | None = None
    ) -> tuple[bytes, Fingerprint, list[Any]]:
        """Return the digest of this call, the function's fingerprint, and the captured scalars."""
        root, labels, values = _get_captured_variables(function)
        code = root and root.__code__
        scalars: list[Any]
        # `identity` is the key of the cached fingerprint: the ids of the objects, and 0 for each scalar.
        objects, scalars, identity, paths = [], [], [id(code)], []
        for label, value in zip(labels, values, strict=True):
            cls = type(value)
            if cls in SCALAR_TYPES or (
                cls is tuple
                and len(value) < _MAX_SCALAR_TUPLE_LENGTH
                and SCALAR_TYPES.issuperset(map(type, value))
            ):
                scalars.append(value)
                identity.append(0)
            elif issubclass(cls, _SCALAR_LIKE_TYPES):
                scalars.append(int(value) if cls is np.int64 else [encode_key(value)])
                if isinstance(value, PurePath | str):
                    paths.append(str(value))
                identity.append(0)
            elif cls is torch.Tensor and value.dtype is torch.int64 and not value.ndim:
                scalars += int(value), ...  # as from a Subset of torch.randperm(n)
                identity.append(0)
            else:
                objects.append((label, value))
                identity += id(value), id(cls)
        call_key = labels, *identity
        fingerprint = self._fingerprints.get_entry(call_key)
        for large in fingerprint.large_values if fingerprint else ():
            large.refresh(force=False)
        if not (fingerprint and fingerprint.is_current()):
            fingerprint = self._compute_fingerprint(
                root, objects, (labels, [bool(part) for part in identity]), opener_identity
            )
            self._fingerprints.set_entry(
                call_key, [value for _, value in objects] + ([code] if code else []), fingerprint
            )
            for _, value in objects if fingerprint.large_values else ():
                self._large_values_by_owner.set_entry(id(value), [value], fingerprint.large_values)
        settings = str(torch.get_default_dtype()), _get_autocast_dtype("cpu"), _get_autocast_dtype("cuda")
        changed_settings = library_settings.encode_values(fingerprint.captures.packages)
        changed_settings += _list_matmul_precisions() if fingerprint.captures.has_weights else ()
        digest = fingerprint.digest + marshal.dumps((settings, scalars, *changed_settings), 2)
        return digest, fingerprint, scalars + paths

    def _compute_fingerprint(
        self,
        root: FunctionType | None,
        objects: list[Any],
        layout: object,
        opener_identity: HandleIdentity | None,
    ) -> Fingerprint:
        """Hash `root` and the captured `objects`, in passes until no pass finds a new name."""
        names = NameUsage()
        name_count = -1
        visited = dict[int, LargeValue]()
        digest, root_names = analyze_code(root.__code__) if root else (b"", None)
        while len(names) != name_count:
            name_count = len(names)
            hasher = DependencyHasher(names, partial(self._find_large, visited), opener_identity)
            parts = [digest, encode_key(layout)]
            try:
                if root and root_names is not None:
                    names.update(root_names)
                    parts.append(hasher.hash_imports(root_names, root.__globals__))
                for label, value in objects:
                    if not hasher.is_counter(label, value):
                        escapes = (
                            root_names is None or label in root_names.escaping or not label.isidentifier()
                        )
                        name = label if root_names and label in root_names.loaded else None
                        is_opaque = escapes or not _has_static_attribute_access(value, names)
                        parts.append(
                            hasher.hash_variable(name, value)
                            if is_opaque
                            else _hash_named_attributes(value, hasher)
                        )
            except RecursionError:
                raise ValueError(
                    "fn references objects that are nested too deeply to fingerprint. Pass version=."
                ) from None
        hasher.captures.code_objects += [root.__code__] if root else []
        for code in hasher.captures.code_objects:
            monitor_code(code)
        # Entries refer to large values by index, so one shared array must differ from two equal arrays.
        parts += [encode_key(hasher.aliases[id(large.get_value())]) for large in hasher.large_values]
        return Fingerprint(combine_digests("call", parts), hasher)

    def _find_large(self, visited: dict[int, LargeValue], value: Any, is_weak: bool) -> LargeValue:
        """Return the `LargeValue` for `value`. `visited` ensures that it is refreshed once for all passes."""
        large = self._large_values.get(id(value))
        if large is None or large.get_value() is not value:
            large = self._large_values[id(value)] = LargeValue(value, is_weak, hash_large_value)
        elif id(value) not in visited:
            large.refresh(force=False)
        visited[id(value)] = large
        return large


def _get_autocast_dtype(device_type: str) -> str | None:
    return str(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else None


def _list_matmul_precisions() -> list[str]:
    """Return the precision of fp32 matrix products on a GPU and on the CPU."""
    backends: Any = torch.backends
    return [each.matmul.fp32_precision.replace("none", "ieee") for each in (backends.cuda, backends.mkldnn)]


def _get_captured_variables(function: Any) -> tuple[FunctionType | None, tuple[str, ...], list[Any]]:
    """Return the user function behind `function`, if any, and the values that it captures.

    Each value has a label: its name for a closure variable, a global or `self`; "name=" for a keyword
    default; "*" or "*name=" for an argument of a `partial`; "." for an unnamed `self`; and "" for a
    positional default or a callable that is not the user's.
    """
    if type(function) is FunctionType and is_user_module(function.__globals__.get("__name__")):
        labels, cell_indices, global_names, counter_indices = _list_variables(function.__code__)
        closure, module_globals = function.__closure__, function.__globals__
        try:
            values = [closure[index].cell_contents for index in cell_indices] if closure else []
        except ValueError:  # a variable that is not assigned yet
            return None, ("",), [function]
        values += map(module_globals.get, global_names)
        for index in counter_indices:
            values[index] = None if type(values[index]) in (int, float) else values[index]
        if function.__defaults__ or function.__kwdefaults__:
            keywords = function.__kwdefaults__ or {}
            values += [*(function.__defaults__ or ()), *keywords.values()]
            labels += ("",) * len(function.__defaults__ or ()) + tuple(f"{name}=" for name in keywords)
        return function, labels, values
    if type(function) is partial:
        root, labels, values = _get_captured_variables(function.func)
        labels += ("*",) * len(function.args) + tuple(f"*{name}=" for name in function.keywords)
        return root, labels, [*values, *function.args, *function.keywords.values()]
    if type(function) is MethodType:
        root, labels, values = _get_captured_variables(function.__func__)
        return (
            root,
            (*labels, "." if root is None else _get_self_name(root.__code__)),
            [*values, function.__self__],
        )
    return None, ("",), [function]


@lru_cache(maxsize=1024)
def _list_variables(code: CodeType) -> tuple[tuple[str, ...], list[int], list[str], list[int]]:
    """Return the variables that `code` loads.

    Returns:
        The names of its closure variables and globals, the indices of those closure cells, the global
        names, and the indices of the names that may be counters.
    """
    names = analyze_code(code)[1]
    cell_indices = [index for index, name in enumerate(code.co_freevars) if name in names.loaded]
    global_names = sorted(names.globals)
    labels = (*(code.co_freevars[index] for index in cell_indices), *global_names)
    return (
        labels,
        cell_indices,
        global_names,
        [index for index, name in enumerate(labels) if names.is_ignorable(name, 0)],
    )


def _get_self_name(code: CodeType) -> str:
    return code.co_varnames[0] if code.co_argcount else "."


def _hash_named_attributes(owner: Any, hasher: DependencyHasher) -> bytes:
    """Return the digest of only those attributes and methods of `owner` that the code names."""
    cls, names = type(owner), hasher.names
    namespaces = [vars(owner), *(vars(base) for base in cls.__mro__ if is_user_class(base))]
    return combine_digests(
        cls.__name__, [hasher.hash_namespace(namespace, names.attributes) for namespace in namespaces]
    )


def _has_static_attribute_access(owner: Any, names: NameUsage) -> bool:
    """Return whether the bytecode names every attribute of `owner` that the code can read."""
    cls = type(owner)
    if not is_user_class(cls) or type(getattr(owner, "__dict__", None)) is not dict:
        return False
    if names.attributes & _OPAQUE_ATTRIBUTES or "super" in names.globals or hasattr(cls, "__getattr__"):
        return False
    if any("__getattribute__" in vars(base) for base in cls.__mro__[:-1]):
        return False
    for base in cls.__mro__:
        for name in vars(base).keys() & names.attributes:
            member = vars(base)[name]
            if not is_user_class(base):
                return False
            if hasattr(type(member), "__get__") and not isinstance(member, staticmethod | classmethod):
                method = get_underlying_function(member)
                if type(method) is not FunctionType or not method.__code__.co_argcount:
                    return False
                if _get_self_name(method.__code__) in analyze_code(method.__code__)[1].escaping:
                    return False
    return True
