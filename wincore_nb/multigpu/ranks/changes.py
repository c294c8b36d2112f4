"""Finds what a cell changed in the objects that it can reach, by comparing with a snapshot."""

from __future__ import annotations

import hashlib
import operator
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from wincore_nb._torch.tensor_layout import has_dense_layout
from wincore_nb._utils.user_code import is_user_file
from wincore_nb.multigpu.ranks.fields import IMMUTABLE_TYPES, Field, FieldKey, is_imported, read_fields

_HASH_CHUNK_BYTES = 64 * 2**20
# These are compared by content. The other fields are compared by the identity of their values.
_HASHED_FIELDS = frozenset({Field.CONSTRUCTOR, Field.STATE, Field.DATA, Field.GRAD})


class _FieldDigest(NamedTuple):
    """The hash of a field's content and, for a dense tensor, the identity of its storage."""

    content: bytes | None  # None if the value cannot be pickled
    storage: StorageWeakRef | None = None


@dataclass(slots=True, eq=False)
class ObjectNode:
    """One mutable object. `parents` holds each object and field that referenced it before the cell."""

    value: Any
    fingerprints: dict[FieldKey, Any] = field(default_factory=dict)
    parents: list[tuple[ObjectNode, FieldKey]] = field(default_factory=list)


@dataclass
class ObjectChange:
    """The changed fields of one object, with their current values."""

    node: ObjectNode
    fields: dict[FieldKey, Any] = field(default_factory=dict)
    deleted: list[FieldKey] = field(default_factory=list)
    has_new_storage: bool = False


def _hash_tensor(tensor: Tensor) -> bytes:
    digest = hashlib.sha1(f"{tensor.shape}{tensor.dtype}".encode(), usedforsecurity=False)
    if tensor.numel() and not tensor.is_meta:
        elements = tensor.detach().resolve_conj().resolve_neg().contiguous()
        for chunk in elements.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(_HASH_CHUNK_BYTES):
            digest.update(chunk.cpu().numpy().data)
    return digest.digest()


class _FieldHasher(pickle.Pickler):
    """Hashes a value's pickle, in which tracked objects and code are references."""

    dispatch_table = cloudpickle.Pickler.dispatch_table

    def __init__(self, tracked_ids: Collection[int], owner: Any) -> None:
        self.digest = hashlib.sha1(usedforsecurity=False)
        self.references: list[Any] = []
        self._tracked_ids, self._owner = tracked_ids, owner
        super().__init__(SimpleNamespace(write=self.digest.update), 5, buffer_callback=self._hash_buffer)

    def _hash_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.digest.update(buffer.raw())

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is str:  # bypasses the memo, which would make the hash depend on string identity
            self.digest.update(value.encode(errors="surrogatepass"))
            return str(len(value))
        if isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
            storage = getattr(value, "_untyped_storage", value)
            return _hash_tensor(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)).hex()
        is_code = issubclass(type(value), type | FunctionType | ModuleType)
        if value is not self._owner and (is_code or id(value) in self._tracked_ids):
            self.references.append(value)
            return str(id(value))
        return None


def _is_user_module_object(value: Any) -> bool:
    """Return whether `value` is a module that was loaded from one of the user's files."""
    file = vars(value).get("__file__") if isinstance(value, ModuleType) else None
    return isinstance(file, str) and is_user_file(file)


def _iterate_mutable(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the objects that can change, looking through tuples, and skipping library code."""
    for value in values:
        cls = type(value)
        if cls in IMMUTABLE_TYPES:
            continue
        if cls is tuple or cls is frozenset:
            yield from _iterate_mutable(value)
        elif is_imported(value):
            is_user_class = issubclass(cls, type) and _is_user_module_object(
                sys.modules.get(value.__module__)
            )
            if is_user_class or _is_user_module_object(value):
                yield value
        elif not issubclass(cls, np.generic):
            yield value


class ObjectGraphSnapshot:
    """The state of every object that `variables` reach, before a cell runs.

    Args:
        variables: The cell's namespace.
        tracked: The objects that have an original in the notebook.
    """

    def __init__(self, variables: dict[str, Any], tracked: Collection[Any]) -> None:
        self._tracked_ids = set(map(id, tracked))
        self.root = ObjectNode(None)
        self._nodes: dict[int, ObjectNode] = {}
        queue: list[ObjectNode] = []
        for name, value in variables.items():
            self._add_references(self.root, name, [value], queue)
        self._record_fields(queue)
        # Some objects are reachable only through the result of a `__getstate__`.
        self._add_references(None, "", tracked, queue)
        self._record_fields(queue)

    def _add_references(
        self, parent: ObjectNode | None, key: FieldKey, values: Iterable[Any], queue: list[ObjectNode]
    ) -> None:
        """Add `parent` to the node of each mutable object in `values`, and append new nodes to `queue`."""
        for value in _iterate_mutable(values):
            if (node := self._nodes.get(id(value))) is None:
                node = self._nodes[id(value)] = ObjectNode(value)
                queue.append(node)
            if parent:
                node.parents.append((parent, key))

    def _record_fields(self, queue: list[ObjectNode]) -> None:
        """Record the fields of every node in `queue`, and of the nodes that they reference.

        The order is breadth first, so that each node's first parent is on a shortest path from a
        variable.
        """
        for node in queue:  # `_add_references` appends to it
            for key, value in read_fields(node.value).items():
                if key in _HASHED_FIELDS:
                    node.fingerprints[key], children = self._hash_field(node.value, key, value)
                else:
                    node.fingerprints[key], children = value, value if key is Field.ITEMS else [value]
                self._add_references(node, key, children, queue)
        queue.clear()

    def _hash_field(self, owner: Any, key: FieldKey, value: Any) -> tuple[_FieldDigest, list[Any]]:
        """Return the field's digest, and the tracked objects that it references."""
        if value is None:
            return _FieldDigest(b""), []
        if (
            key in (Field.DATA, Field.GRAD)
            and type(value) in (Tensor, nn.Parameter)
            and has_dense_layout(value)
        ):
            return _FieldDigest(_hash_tensor(value), StorageWeakRef(value.untyped_storage())), []
        pickler = _FieldHasher(self._tracked_ids, owner)
        try:
            pickler.dump(np.asarray(value) if isinstance(value, np.ndarray) else value)
        except Exception:  # `__reduce__` and `__getstate__` are arbitrary user code
            return _FieldDigest(None), []
        return _FieldDigest(pickler.digest.digest()), pickler.references

    def _compare_node(self, node: ObjectNode) -> ObjectChange | None:
        """Return the fields of `node` that differ from the snapshot, or None if none does."""
        current, change = read_fields(node.value), ObjectChange(node)
        change.deleted = [key for key in node.fingerprints if key not in current]
        for key, value in current.items():
            before = node.fingerprints.get(key)
            if key not in node.fingerprints:
                is_equal = False
            elif isinstance(before, _FieldDigest):
                after = self._hash_field(node.value, key, value)[0]
                is_equal = before.content == after.content
                if key is Field.DATA and before.storage and after.storage:
                    change.has_new_storage = before.storage != after.storage
            elif key is Field.ITEMS:
                is_equal = len(value) == len(node.fingerprints[key]) and all(
                    map(operator.is_, value, node.fingerprints[key])
                )
            else:
                is_equal = value is before
            if not is_equal:
                change.fields[key] = value
        return change if change.fields or change.deleted else None

    def find_changes(self) -> tuple[list[ObjectChange], list[ObjectNode]]:
        """Compare every object with the snapshot.

        Returns:
            The changes to objects that can be updated in place or that are imported, and the changed objects
            that must be replaced by a copy. Each field that references one of those counts as changed.
        """
        changes = {node: change for node in self._nodes.values() if (change := self._compare_node(node))}
        replaced: dict[ObjectNode, None] = {}
        queue = list(changes)
        for node in queue:
            change = changes[node]
            is_writable = id(node.value) in self._tracked_ids and Field.CONSTRUCTOR not in change.fields
            if (
                node in replaced
                or is_imported(node.value)
                or (is_writable and Field.STATE not in change.deleted)
            ):
                continue
            replaced[node] = None
            for parent, key in dict.fromkeys(node.parents):
                if parent is self.root or (parent in changes and key in changes[parent].fields):
                    continue
                if key in (current := read_fields(parent.value)):
                    changes.setdefault(parent, ObjectChange(parent)).fields[key] = current[key]
                    queue.append(parent)
        return [change for node, change in changes.items() if node not in replaced], list(replaced)

    def format_path(self, node: ObjectNode, key: FieldKey | None = None) -> str:
        """Return an expression such as `trainer.history['loss']` for `node`, or for one of its attributes."""
        path = f".{key}" if isinstance(key, str) else ""
        visited = set()
        while node.parents and node not in visited:
            visited.add(node)
            parent, key = node.parents[0]
            if parent is self.root:
                return f"{key}{path}"
            if key is Field.ITEMS:
                items = parent.fingerprints[key]
                index = next((index for index, item in enumerate(items) if item is node.value), None)
                is_dict = isinstance(parent.value, dict)
                path = f"[{'...' if index is None else repr(items[index - 1] if is_dict else index)}]{path}"
            elif isinstance(key, str):
                path = f".{key}{path}"
            node = parent
        return f"<{type(node.value).__name__}>{path}"

    def find_owners(self, nodes: Iterable[ObjectNode]) -> list[Any]:
        """Return the tracked objects that are among `nodes` or that reference one, at any depth."""
        queue = list(nodes)
        visited = set(queue)
        for node in queue:
            for parent, _ in node.parents:
                if parent not in visited:
                    visited.add(parent)
                    queue.append(parent)
        return [node.value for node in queue if id(node.value) in self._tracked_ids]
