"""Pickles a task for the ranks, and their results for the launcher, preserving object identity.

Both sides have a list `tracked_objects`: the originals in the launcher, and their copies in a rank. In a
result, a copy is pickled as its index in that list, so it is unpickled as the original.
"""

from __future__ import annotations

import inspect
import io
import linecache
import pickle
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from wincore_nb._subprocess.pickling import (
    PICKLING_ERRORS,
    ByValuePickler,
    DeferredCall,
    Reducer,
    SharedGlobals,
    dump_with_references,
    get_main_globals,
    register_main_classes,
)
from wincore_nb._utils.user_code import register_source_lines
from wincore_nb.multigpu.ranks.fields import IMMUTABLE_TYPES, get_instance_dict, is_atomic, is_imported
from wincore_nb.multigpu.ranks.optimizers import reduce_optimizer
from wincore_nb.multigpu.ranks.recovery import LoadFailures, load_with_placeholders

_STORAGE_TYPES = (torch.storage.TypedStorage, torch.UntypedStorage)
# The serializers that are inside `receive`, by id. The functions that a result's pickle calls look them up.
_receivers: dict[int, LauncherSerializer] = {}


class SerializationError(TypeError):
    """An object that the ranks need cannot be pickled."""


def return_argument(value: Any) -> Any:
    """Return `value`. The reduce tuple `(return_argument, (other,))` pickles an object as `other`."""
    return value


def get_rank_device() -> torch.device:
    """Return the current CUDA device of this process, or the CPU if it has no GPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _add_optimizer_reducer(reducer: Reducer | None) -> Reducer:
    def reduce_value(value: Any) -> Any:
        reduced = reducer(value) if reducer else None
        return reduce_optimizer(value) if not reduced and issubclass(type(value), Optimizer) else reduced

    return reduce_value


def _save_with_torch(value: Any, path: Path, pickler_class: type) -> None:
    """Write `value` with `torch.save`, which preserves the sharing of storages between tensors."""
    pickle_module = SimpleNamespace(Pickler=pickler_class, __name__="cloudpickle")
    with path.open("wb") as file:
        torch.save(value, file, pickle_module, pickle.HIGHEST_PROTOCOL)


def _skip_storage(value: Any) -> int | None:
    """Return a persistent id for a storage, so that a trial pickling copies no tensor data."""
    return 0 if isinstance(value, _STORAGE_TYPES) else None


def _get_error_message(dump: Callable[[], object]) -> str | None:
    try:
        dump()
    except Exception as error:  # `__reduce__` and `__getstate__` are arbitrary user code
        return str(error) or type(error).__name__
    return None


def _reduce_array_view(array: np.ndarray[Any, Any], reachable_ids: Collection[int]) -> Any:
    """Pickle a view of a reachable array as a view, so that a write to one shows in the other."""
    base = array.base
    if type(base) is not np.ndarray or id(base) not in reachable_ids or base.dtype.hasobject:
        return None
    if not array.size or not (base.flags.c_contiguous or base.flags.f_contiguous):
        return None
    return np.ndarray, (array.shape, array.dtype, base, array.ctypes.data - base.ctypes.data, array.strides)


def _advance_hook_ids(next_id: int) -> None:
    """Skip the other process's hook ids. A repeated id would replace a hook that was copied from it."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_id)


class LauncherSerializer:
    """Writes a task and reads the ranks' results, in the launcher's process.

    Args:
        namespace: The notebook's variables. Its functions use `__main__` as their globals on a rank.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.tracked_objects: list[Any] = []
        self.load_failures: LoadFailures | None = None  # if None, `receive` raises at the first failure
        self._reachable_objects: dict[int, Any] = {}
        self._definitions: dict[int, Any] = {}  # the classes and functions that are pickled by value
        self._source_lines: dict[str, list[str]] = {}

    def track_objects(self, values: Iterable[Any]) -> list[FunctionType]:
        """Preserve the identity of every mutable object that `values` reach, not only that of definitions.

        Returns:
            The reachable functions whose globals are the namespace.
        """

        def skip_contents(value: Any) -> Any:
            is_numeric_array = type(value) is np.ndarray and not value.dtype.hasobject
            return (list, ()) if is_numeric_array or is_atomic(value) else None

        self.load_failures = {}
        pickler = dump_with_references(
            tuple(values),
            _skip_storage,
            reducer=_add_optimizer_reducer(skip_contents),
            shared_globals=SharedGlobals(self.namespace, DeferredCall(dict)),
        )
        self._reachable_objects = reachable = {
            key: value
            for key, (_, value) in pickler.memo.copy().items()
            if type(value) not in IMMUTABLE_TYPES and type(value) not in (tuple, frozenset)
            if not is_imported(value)
        }
        for value in list(reachable.values()):
            if (attributes := get_instance_dict(value)) is not value:
                reachable.pop(id(attributes), None)
        functions = (value for value in reachable.values() if type(value) is FunctionType)
        return [function for function in functions if function.__globals__ is self.namespace]

    def _reduce_value(self, value: Any) -> Any:
        """Reduce one object of the task, and record it if it is a class or function. See `Reducer`."""
        cls = type(value)
        if cls is torch.device and value.type == "cuda":
            return get_rank_device, ()
        if cls is np.ndarray:
            return _reduce_array_view(value, self._reachable_objects)
        if issubclass(cls, type | FunctionType) and not is_imported(value):
            self._definitions[id(value)] = value
            if cls is FunctionType:  # so that a rank's traceback shows a cell's lines
                filename = value.__code__.co_filename
                self._source_lines[filename] = linecache.getlines(filename)
        return None

    def find_pickling_error(self, value: Any) -> str | None:
        """Return why `value` cannot be pickled, or None if it can."""
        reducer = _add_optimizer_reducer(None)
        return _get_error_message(lambda: dump_with_references(value, _skip_storage, reducer=reducer))

    @contextmanager
    def explain_pickling_errors(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Convert a pickling error in the block to a `SerializationError` that names one of `values`."""
        try:
            yield
        except PICKLING_ERRORS as error:
            name = next((name for name, value in values.items() if self.find_pickling_error(value)), None)
            if name is None:
                raise
            closure = inspect.getclosurevars(value) if inspect.isfunction(value := values[name]) else None
            used = {**closure.globals, **closure.nonlocals} if closure else {}
            causes = (f"{key}, which {name} uses," for key in used if self.find_pickling_error(used[key]))
            raise SerializationError(
                f"{next(causes, name)} cannot be sent to the ranks: {error}. Create it on each rank."
            ) from None

    def send(self, value: Any, path: Path) -> None:
        """Write `value` to `path` for `RankSerializer`, and set `tracked_objects`."""
        picklers: list[ByValuePickler] = []
        reducer = _add_optimizer_reducer(self._reduce_value)
        shared_globals = SharedGlobals(self.namespace, DeferredCall(get_main_globals))

        class TaskPickler(ByValuePickler):
            """Binds the options, since `torch.save` constructs the pickler itself."""

            def __init__(self, file: Any, protocol: int) -> None:
                super().__init__(file, protocol, reducer, shared_globals)
                picklers.append(self)

        def collect_metadata() -> tuple[Any, ...]:
            # What only `track_objects` saw was a temporary, such as the result of a `__getstate__`.
            pickler = picklers[-1]
            memo = pickler.memo.copy()
            persistent = {key: value for key, value in self._reachable_objects.items() if key in memo}
            tracked = self.tracked_objects = list((persistent | self._definitions).values())
            tensors = (value for value in tracked if issubclass(type(value), Tensor) and value.is_leaf)
            gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.grad is not None]
            classes = list(pickler.main_classes)
            return ((tracked, gradients, classes, self._source_lines, RemovableHandle.next_id, id(self)),)

        _save_with_torch((value, DeferredCall(return_argument, collect_metadata)), path, TaskPickler)
        self._reachable_objects = {}

    def receive(self, path: Path) -> Any:
        """Read a rank's result. Its tensors are loaded on the CPU, so that they take no GPU memory."""
        _receivers[id(self)] = self
        try:
            return _load_payload(path, "cpu")
        finally:
            del _receivers[id(self)]


def _load_result(receiver_id: int, data: bytes, storages: list[Any], next_hook_id: int) -> Any:
    receiver = _receivers[receiver_id]

    class ResultUnpickler(pickle.Unpickler):
        """Resolves the references that `RankSerializer` wrote."""

        def persistent_load(self, index: int) -> Any:
            return receiver.tracked_objects[index] if index >= 0 else storages[~index]

    _advance_hook_ids(next_hook_id)
    unpickler = ResultUnpickler(io.BytesIO(data))
    try:
        return unpickler.load()
    except Exception:  # constructors and `__setstate__` are arbitrary user code
        if receiver.load_failures is None:
            raise
    return load_with_placeholders(data, unpickler.persistent_load, receiver.load_failures)


def _get_launcher_namespace(receiver_id: int) -> dict[str, Any]:
    return _receivers[receiver_id].namespace


def _load_payload(path: Path, map_location: Any) -> Any:
    """Load a file that the launcher or one of its ranks wrote."""
    with warnings.catch_warnings():
        # torch 2.11 warns whenever it rebuilds its first sparse tensor.
        warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")
        return torch.load(path, map_location, weights_only=False)


class RankSerializer:
    """Reads the task from `path` into `value`, and writes the result, in a rank's process.

    Attributes:
        tracked_objects: This rank's copies of `LauncherSerializer.tracked_objects`.
        tracked_indices: The index of each of them, by id. A removed object is returned as a new copy.
    """

    def __init__(self, path: Path) -> None:
        def map_location(storage: Any, location: str) -> Any:
            return storage.to(device=get_rank_device()) if location.startswith("cuda") else storage

        self.value, metadata = _load_payload(path, map_location)
        self.tracked_objects, gradients, classes, source_lines, next_hook_id, self._receiver_id = metadata
        _advance_hook_ids(next_hook_id)
        for tensor, gradient in gradients:  # pickle drops them
            tensor.grad = gradient
        self.tracked_indices = {id(value): index for index, value in enumerate(self.tracked_objects)}
        for filename, lines in source_lines.items():
            register_source_lines(filename, lines)
        register_main_classes(classes, overwrite=False)

    def _dump_result(self, value: Any, file: io.BytesIO | None, reducer: Reducer | None) -> list[Any]:
        """Pickle `value` with references for tracked objects and storages, and return those storages."""
        indices, storages = self.tracked_indices, list[Any]()

        def get_persistent_id(part: Any) -> int | None:
            if isinstance(part, _STORAGE_TYPES):
                storages.append(part)
                return -len(storages)
            return indices.get(id(part))

        launcher_namespace = DeferredCall(_get_launcher_namespace, lambda: (self._receiver_id,))
        shared_globals = SharedGlobals(get_main_globals(), launcher_namespace) if reducer else None
        dump_with_references(value, get_persistent_id, file, _add_optimizer_reducer(reducer), shared_globals)
        return storages

    def find_pickling_error(self, value: Any, reducer: Reducer) -> str | None:
        """Return why `send` would fail for `value`, or None if it would succeed."""
        return _get_error_message(lambda: self._dump_result(value, None, reducer))

    def send(self, value: Any, path: Path, reducer: Reducer | None = None) -> None:
        """Write `value` to `path` for `LauncherSerializer.receive`.

        Args:
            value: The result.
            path: The output file.
            reducer: A cell's reducer. With one, new functions get the launcher's namespace as their globals.
        """
        storages = self._dump_result(value, file := io.BytesIO(), reducer)
        arguments = self._receiver_id, file.getvalue(), storages, RemovableHandle.next_id
        _save_with_torch(DeferredCall(_load_result, lambda: arguments), path, pickle.Pickler)
