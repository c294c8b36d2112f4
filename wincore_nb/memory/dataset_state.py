"""A digest of the state that a DataLoader copies into its workers, to detect when those copies are stale."""

from __future__ import annotations

import itertools
import mmap
import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from wincore_nb._torch.rng_state import GENERATOR_TYPES
from wincore_nb._utils.parallel_map import map_in_threads
from wincore_nb._utils.user_code import has_user_source_file

_MAX_HASHED_STORAGE_BYTES = 2**30  # a larger storage may be memory-mapped, and is compared by version
_HASH_CHUNK_BYTES = 2**24
_INSPECTED_PACKAGES = {*sys.stdlib_module_names, "__main__", "numpy", "pandas", "torch"}
_CACHE_ATTRIBUTES = (
    "__slotnames__",
    "__annotations__",
    "__annotate_func__",
    "__annotations_cache__",
    "_abc_impl",
)


@dataclass(frozen=True)
class DatasetState:
    """A snapshot of the objects that a DataLoader copies into its workers.

    Attributes:
        digest: Their hash, or None if they cannot be read.
        generators: The random number generators that they reference, except the process-wide ones. One
            that is a module global is also listed as "module:name", because a worker imports its own
            copy.
        attributes: The globals and class attributes of the user's modules that they can read, as
            ("module" or "module:Class", name). Pickling the objects does not copy these.
    """

    digest: bytes | None
    generators: list[Any]
    attributes: list[tuple[str, str]] = field(default_factory=list)

    def matches(self, other: DatasetState | None) -> bool:
        """Return whether both states are known and equal."""
        return other is not None and self.digest is not None and self.digest == other.digest


def read_dataset_state(
    loader: DataLoader[Any], includes_libraries: bool = True, max_hashed_bytes: int | None = None
) -> DatasetState:
    """Hash a loader's `dataset`, `collate_fn` and `worker_init_fn`.

    Args:
        loader: The loader. The user's code is hashed with the globals that it reads.
        includes_libraries: Whether to look inside third-party objects other than datasets.
        max_hashed_bytes: If given, every memory map and CPU tensor is compared by content, and there is no
            digest if one is larger than this.

    Returns:
        The digest, and the random number generators that these objects hold.
    """
    pickler = _DatasetStatePickler(includes_libraries, max_hashed_bytes)
    if (digest := pickler.compute_digest((loader.dataset, loader.collate_fn, loader.worker_init_fn))) is None:
        return DatasetState(None, pickler.generators, list(pickler.attributes))
    generator_ids = set(map(id, pickler.generators))
    global_names = [
        f"{module}:{name}"
        for module in pickler.user_modules
        for name, value in vars(sys.modules[module]).items()
        if id(value) in generator_ids
    ]
    return DatasetState(digest, [*pickler.generators, *global_names], list(pickler.attributes))


def read_worker_state(dataset: object, collate_fn: object) -> DatasetState:
    """Hash the state of which each worker has a private copy.

    Generator states, shared memory, open handles and third-party objects are excluded.
    """
    pickler = _WorkerStatePickler(includes_libraries=False)
    return DatasetState(pickler.compute_digest((dataset, collate_fn)), pickler.generators)


def hash_samples(samples: object) -> bytes | None:
    """Return a digest of the content of `samples`, or None if they cannot be read."""
    return _DatasetStatePickler(includes_libraries=True).compute_digest(samples)


class _DatasetStatePickler(cloudpickle.Pickler):
    """A pickler whose output is only hashed, so an object that cannot be pickled is represented by its id."""

    def __init__(self, includes_libraries: bool, max_hashed_bytes: int | None = None) -> None:
        self._hasher = hasher = xxhash.xxh3_128()
        super().__init__(
            SimpleNamespace(write=hasher.update),
            buffer_callback=lambda buffer: hasher.update(_hash_buffer(buffer.raw())),
        )
        self.generators: list[Any] = []
        self.user_modules: set[str] = set()
        self.attributes: dict[tuple[str, str], None] = {}  # an ordered set
        self._includes_libraries, self._max_hashed_bytes = includes_libraries, max_hashed_bytes
        self._global_generators = (vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator)

    def compute_digest(self, value: object) -> bytes | None:
        try:
            self.dump(value)
        except Exception:  # the user's __getstate__ can raise anything
            return None
        return self._hasher.digest()

    def _identify_unpicklable(self, value: object) -> int:
        return id(value)

    def _should_hash_storage(self, size_bytes: int) -> bool:
        if self._max_hashed_bytes is None:
            return size_bytes <= _MAX_HASHED_STORAGE_BYTES
        if size_bytes > self._max_hashed_bytes:
            raise OverflowError(f"A storage has {size_bytes} bytes, over max_hashed_bytes.")
        return True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, GENERATOR_TYPES):
            if isinstance(value, random.SystemRandom) or value in self._global_generators:
                return int, (id(value),)
            self.generators.append(value)
        if isinstance(value, torch.Tensor):
            return tuple, (_describe_tensor(value, self._should_hash_storage),)
        if isinstance(value, mmap.mmap) and self._max_hashed_bytes and not value.closed:
            return self.reducer_override(np.frombuffer(memoryview(value), np.uint8))
        if isinstance(value, np.ndarray) and _is_memory_mapped(value):
            layout = value.ctypes.data, value.shape, value.strides, value.dtype
            if self._max_hashed_bytes and self._should_hash_storage(value.nbytes):
                return tuple, ((*layout, _hash_buffer(value.ravel("K").view(np.uint8).data)),)
            return tuple, (layout,)
        if isinstance(value, itertools.count):
            return str, (repr(value),)
        if isinstance(value, GeneratorType) and (frame := value.gi_frame):
            return list, (), [frame.f_lasti, dict(frame.f_locals)]
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            return reduced
        if isinstance(value, type | FunctionType | ModuleType):  # cloudpickle would refer to it by name
            if not has_user_source_file(module := getattr(value, "__module__", value.__name__)):
                return NotImplemented
            self.user_modules.add(module)
            self.attributes |= dict.fromkeys(_list_attributes(value))
            # State is pickled after the object is memoized, which allows cycles.
            return list, (), _read_code_state(value)
        if not self._includes_libraries and _is_library_object(value):
            return type, (type(value).__qualname__,)
        try:
            reducer = self.dispatch_table.get(type(value))
            return reducer(value) if reducer else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):  # such as a lock or an open file
            return int, (self._identify_unpicklable(value),)


class _WorkerStatePickler(_DatasetStatePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, GENERATOR_TYPES):
            super().reducer_override(value)  # adds it to `generators`
            return int, ()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.is_shared():
            return int, ()
        return super().reducer_override(value)

    def _identify_unpicklable(self, value: object) -> int:
        return 0  # reopening a file is not a modification


def _is_library_object(value: object) -> bool:
    module = type(value).__module__
    is_third_party = module in sys.modules and module.partition(".")[0] not in _INSPECTED_PACKAGES
    return is_third_party and not (has_user_source_file(module) or isinstance(value, Dataset))


def _read_code_state(value: type | FunctionType | ModuleType) -> list[Any]:
    """Return the values that a class, function or module of the user's can read."""
    if isinstance(value, FunctionType):
        used_globals = [value.__globals__.get(name) for name in _list_names(value.__code__)]
        return [value.__qualname__, value.__closure__, value.__defaults__, used_globals]
    members = {name: member for name, member in vars(value).items() if name not in _CACHE_ATTRIBUTES}
    if isinstance(value, type):
        return [value.__qualname__, value.__bases__, members]
    return [value.__name__, {name: member for name, member in members.items() if name[:2] != "__"}]


def _list_attributes(value: type | FunctionType | ModuleType) -> list[tuple[str, str]]:
    """Return the (owner, name) of a function's globals, or of the data members of a class or module."""
    if isinstance(value, FunctionType):
        owner = value.__globals__.get("__name__", "")
        names = [name for name in _list_names(value.__code__) if name in value.__globals__]
    elif isinstance(value, ModuleType):
        owner, names = value.__name__, list(vars(value))
    elif issubclass(value, Enum):
        return []
    else:
        owner = f"{value.__module__}:{value.__qualname__}"
        names = [name for name, member in vars(value).items() if not hasattr(type(member), "__get__")]
    if owner == "__main__" or not has_user_source_file(owner.partition(":")[0]):
        return []
    return [(owner, name) for name in names if name[:2] != "__" and name not in _CACHE_ATTRIBUTES]


def _list_names(code: CodeType) -> list[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in nested_code for name in _list_names(each))]


def _describe_tensor(tensor: torch.Tensor, should_hash: Callable[[int], bool]) -> tuple[Any, ...]:
    """Return a value that changes when `tensor` does: a content hash, or else its id and version."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if is_dense and tensor.is_cpu and should_hash(tensor.untyped_storage().nbytes()):
        content = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        return tuple(tensor.shape), str(tensor.dtype), _hash_buffer(content.data)
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def _hash_buffer(buffer: memoryview) -> bytes:
    """Hash bytes, in parallel if there are many: training waits for this at the start of every epoch."""

    def hash_chunk(start: int) -> bytes:
        hasher = xxhash.xxh3_128()
        hasher.update(buffer[start : start + _HASH_CHUNK_BYTES])  # `update` releases the GIL
        return hasher.digest()

    if len(starts := range(0, len(buffer), _HASH_CHUNK_BYTES)) <= 1:
        return hash_chunk(0)
    return b"".join(map_in_threads(hash_chunk, starts, len(starts)))


def _is_memory_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, mmap.mmap)
