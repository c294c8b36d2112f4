"""Finds and replaces the tensors in nested batches, arguments and outputs.

Every function traverses the same nodes in the same order: tuples, lists, sets, deques, dicts and their
subclasses; types registered with pytree; and the `__dict__` and `__slots__` of any other Python object, such
as a dataclass or a `UserDict`. pytree alone treats an unregistered object as a leaf and misses its tensors.

Models, optimizers, datasets, functions and extension types are opaque. Cycles are allowed, and an object that
is referenced twice is traversed once. Rebuilding a node calls no `__init__`.
"""

from __future__ import annotations

import logging
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import SUPPORTED_NODES
from torch.utils.data import DataLoader, Dataset

type LeafTypes = type | tuple[type, ...]
type KeyPath = tuple[Hashable, ...]
type TreeSpec = tuple[Any, ...] | None

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_OPAQUE_TYPES = (
    *(Tensor, nn.Module, torch.optim.Optimizer, Dataset, DataLoader),
    *(torch.SymInt, torch.SymFloat, torch.SymBool, Enum, PurePath, logging.Logger),
)
# A subclass precedes its base.
_MAPPING_TYPES = (OrderedDict, defaultdict, dict, MappingProxyType)
_SEQUENCE_TYPES = (list, deque, set, tuple, frozenset)
_IMMUTABLE_TYPES = (tuple, frozenset, MappingProxyType)


class _NodeType(NamedTuple):
    """How instances of a class store their children."""

    cls: Any
    base: Any  # the built-in type that stores the items; None for a type registered with pytree
    slot_names: tuple[str, ...] = ()


class _Node(NamedTuple):
    """A node without its children, which are its items followed by its attributes."""

    node_type: _NodeType
    item_keys: Sequence[Hashable]
    attribute_names: tuple[str, ...] = ()
    mirrored_names: tuple[str, ...] = ()  # items that are also attributes, as in transformers' outputs


def list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in `tree`, in traversal order."""
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) is tuple or type(tree) is list:
        tensors = [item for item in tree if type(item) is Tensor]
        if len(tensors) == len(tree):
            return tensors
    return [tensor for _, tensor in iter_leaves_with_paths(tree)]


def iter_leaves_with_paths(
    tree: Any, leaf_types: LeafTypes = Tensor, max_depth: int | None = None, containers_only: bool = False
) -> Iterator[tuple[KeyPath, Any]]:
    """Iterate lazily over the leaves of `tree`.

    Args:
        tree: Any value.
        leaf_types: The types to yield. Their instances are not traversed.
        max_depth: The maximum length of a path, or None for no limit.
        containers_only: Whether to traverse only tuples, lists, mappings and dataclasses.

    Returns:
        Pairs of path and leaf. A path holds the indices, keys and attribute names from the root to the leaf.
    """
    if isinstance(tree, leaf_types):
        return iter([((), tree)])
    return _iter_descendants(tree, leaf_types, (), max_depth, containers_only, set())


def map_tensors(function: Callable[[Any], Any], tree: Any, leaf_types: LeafTypes = Tensor) -> Any:
    """Apply `function` to every tensor, without modifying `tree`.

    Args:
        function: Returns the replacement for one leaf.
        tree: Any value.
        leaf_types: The types to pass to `function`.

    Returns:
        A tree of the same types. Objects that contain no leaf are shared with `tree`.
    """
    if isinstance(tree, leaf_types):
        return function(tree)
    flattener = _Flattener(leaf_types, share_constants=True)
    spec = flattener.build_spec(tree)
    return unflatten_tree(spec, [function(leaf) for leaf in flattener.leaves])


def flatten_tree(tree: Any, leaf_types: LeafTypes = Tensor) -> tuple[list[Any], TreeSpec]:
    """Separate the leaves of `tree` from everything else in it.

    Args:
        tree: Any value.
        leaf_types: The types to extract.

    Returns:
        The leaves, and a hashable snapshot of the rest. Two specs are equal if the trees differ only in
        their leaves.
    """
    flattener = _Flattener(leaf_types, share_constants=False)
    return flattener.leaves, flattener.build_spec(tree)


def unflatten_tree(spec: TreeSpec, leaves: Iterable[Any]) -> Any:
    """Build a new tree from a `spec` of `flatten_tree` and one replacement for each of its leaves."""
    return _build_tree(spec, iter(leaves), {})


def _get_node_type(cls: Any) -> _NodeType | None:
    """Return None for an opaque type. The pytree registry can grow, so its lookup is not cached."""
    if cls in SUPPORTED_NODES and not issubclass(cls, (_MAPPING_TYPES, _SEQUENCE_TYPES, _OPAQUE_TYPES)):
        return _NodeType(cls, None)
    return _inspect_class(cls)


@lru_cache(maxsize=512)
def _inspect_class(cls: Any) -> _NodeType | None:
    # A copy of an object with a finalizer would release the original's resources.
    if issubclass(cls, _OPAQUE_TYPES) or hasattr(cls, "__del__"):
        return None
    base = next((base for base in (*_MAPPING_TYPES, *_SEQUENCE_TYPES) if issubclass(cls, base)), None)
    slot_names = tuple(
        name
        for owner in reversed(cls.__mro__)
        if "__slots__" in vars(owner)
        for name, member in vars(owner).items()
        if isinstance(member, MemberDescriptorType)
    )
    if base is None:
        base = _get_native_base(cls)
        if base not in (object, SimpleNamespace) or not (slot_names or cls.__dictoffset__):
            return None
    extra_names = ("default_factory",) if base is defaultdict else ("maxlen",) if base is deque else ()
    return _NodeType(cls, base, slot_names + extra_names)


def _get_native_base(cls: type) -> Any:
    """Return the C type that allocates instances of `cls`."""
    return next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))


def _split_node(value: Any, node_type: _NodeType) -> tuple[_Node, list[Any]]:
    cls, base, slot_names = node_type
    if base is None:
        items, context = SUPPORTED_NODES[cls].flatten_fn(value)
        return _Node(node_type, range(len(items)), ("context",)), [*items, context]
    keys: Sequence[Hashable] = ()
    children: list[Any] = []
    if base in _MAPPING_TYPES:
        keys = tuple(base.keys(value))
        children = list(base.values(value))
    elif base in _SEQUENCE_TYPES:
        children = list(base.__iter__(value))
        keys = range(len(children))
    attributes = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for name in slot_names:
        with suppress(AttributeError):  # the slot is unset
            attributes[name] = object.__getattribute__(value, name)
    mirrored_names: tuple[Any, ...] = ()
    if attributes and base in _MAPPING_TYPES:
        pairs = zip(keys, children, strict=True)
        mirrored_names = tuple(key for key, item in pairs if key in attributes and attributes[key] is item)
        attributes = {name: item for name, item in attributes.items() if name not in mirrored_names}
    return _Node(node_type, keys, tuple(attributes), mirrored_names), [*children, *attributes.values()]


def _list_container_items(value: Any) -> list[tuple[Hashable, Any]]:
    """Return the keys and children of a tuple, list, mapping or dataclass, and nothing for other objects."""
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    return (
        [(each.name, getattr(value, each.name, None)) for each in fields(value)]
        if is_dataclass(value)
        else []
    )


def _iter_descendants(
    value: Any,
    leaf_types: LeafTypes,
    path: KeyPath,
    max_depth: int | None,
    containers_only: bool,
    visited_ids: set[int],
) -> Iterator[tuple[KeyPath, Any]]:
    cls = type(value)
    if id(value) in visited_ids or len(path) == max_depth:
        return
    pairs: Iterable[tuple[Hashable, Any]]
    is_container = True
    if cls is tuple or cls is list:
        pairs = enumerate(value)
    elif cls is dict:
        pairs = list(value.items())
    elif containers_only:
        pairs = _list_container_items(value)
    elif node_type := _get_node_type(cls):
        node, children = _split_node(value, node_type)
        pairs = zip((*node.item_keys, *node.attribute_names), children, strict=True)
        is_container = node_type.base not in (object, SimpleNamespace)
    else:
        return
    if cls is not tuple:
        visited_ids.add(id(value))
    for key, child in pairs:
        if isinstance(child, leaf_types):
            yield (*path, key), child
        elif type(child) not in SCALAR_TYPES:
            yield from _iter_descendants(
                child, leaf_types, (*path, key), max_depth, containers_only, visited_ids
            )
    if is_container:  # only objects stay visited, since their references may form a dense graph
        visited_ids.discard(id(value))


class _Flattener:
    """Builds a spec: None for a leaf, and otherwise a tuple that starts with a tag."""

    def __init__(self, leaf_types: LeafTypes, share_constants: bool) -> None:
        self.leaves: list[Any] = []
        self._leaf_types, self._share_constants = leaf_types, share_constants
        self._reference_specs: dict[int, TreeSpec] = {}  # by the id of a visited node
        self._node_count = 0

    def build_spec(self, value: Any) -> TreeSpec:
        if isinstance(value, self._leaf_types):
            self.leaves.append(value)
            return None
        cls = type(value)
        if cls in SCALAR_TYPES:
            return "constant", cls, value
        if cls is tuple:
            return "tuple", tuple([self.build_spec(item) for item in value])
        if id(value) in self._reference_specs:
            return self._reference_specs[id(value)]
        node_type = _get_node_type(cls)
        if node_type is None:
            return self._build_opaque_spec(value)
        is_object = node_type.base in (object, SimpleNamespace)
        if is_object and self._share_constants and not any(iter_leaves_with_paths(value, self._leaf_types)):
            return "constant", cls, value
        index = self._node_count = self._node_count + 1
        # A node that is built after its children cannot be referenced by them.
        is_preallocated = _is_mutable(node_type)
        self._reference_specs[id(value)] = (
            ("reference", index) if is_preallocated else ("constant", cls, value)
        )
        node, children = _split_node(value, node_type)
        child_specs = tuple([self.build_spec(child) for child in children])
        if not is_object:
            del self._reference_specs[id(value)]
        return "node", index, node, child_specs

    def _build_opaque_spec(self, value: Any) -> TreeSpec:
        if not self._share_constants and type(value).__hash__ is None:  # mutable, like a NumPy array
            with suppress(TypeError, AttributeError, pickle.PicklingError):
                return "pickled", pickle.dumps(value)
        return "constant", type(value), value


def _is_mutable(node_type: _NodeType) -> bool:
    return node_type.base is not None and node_type.base not in _IMMUTABLE_TYPES


def _build_tree(spec: Any, leaves: Iterator[Any], built_nodes: dict[int, Any]) -> Any:
    if spec is None:
        return next(leaves)
    tag = spec[0]
    if tag == "constant":
        return spec[2]
    if tag == "tuple":
        return tuple([_build_tree(child, leaves, built_nodes) for child in spec[1]])
    if tag == "reference":
        return built_nodes[spec[1]]
    if tag == "pickled":
        return pickle.loads(spec[1])
    _, index, node, child_specs = spec
    cls, base, slot_names = node.node_type
    if _is_mutable(node.node_type):
        value = built_nodes[index] = base.__new__(cls)
    children = [_build_tree(child, leaves, built_nodes) for child in child_specs]
    items = children[: len(node.item_keys)]
    attributes = dict(zip(node.attribute_names, children[len(items) :], strict=True))
    if base is None:
        return SUPPORTED_NODES[cls].unflatten_fn(items, attributes["context"])
    if base is MappingProxyType:
        return MappingProxyType(dict(zip(node.item_keys, items, strict=True)))
    if base in _IMMUTABLE_TYPES:
        value = _get_native_base(cls).__new__(cls, items)
    elif base in _MAPPING_TYPES:
        for key, item in zip(node.item_keys, items, strict=True):
            base.__setitem__(value, key, item)
        attributes.update({name: base.__getitem__(value, name) for name in node.mirrored_names})
    elif base is deque:
        deque.__init__(value, items, attributes.pop("maxlen"))
    elif base in _SEQUENCE_TYPES:
        base.__init__(value, items)
    for name, attribute in attributes.items():
        if name in slot_names:
            object.__setattr__(value, name, attribute)
        else:
            object.__getattribute__(value, "__dict__")[name] = attribute
    return value
