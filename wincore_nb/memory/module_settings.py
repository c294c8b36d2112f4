"""Copies module globals and class attributes to workers that import the user's modules instead of forking."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader
from xxhash import xxh3_128

from wincore_nb._subprocess.pickling import ByValuePickler
from wincore_nb._torch.rng_state import GENERATOR_TYPES
from wincore_nb._torch.tensor_layout import is_dense
from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb._utils.user_code import is_user_class

_MAX_SETTING_BYTES = 2**26  # a larger value is assumed to be data that the import loads
_MAX_DEPTH = 3
_DATA_TYPES = (np.ndarray, torch.Tensor, int, float, str, bytes)


class ModuleSetting(NamedTuple):
    """The parent process's value of the attribute `name` of `owner`, which is "module" or "module:path".

    A value that cannot be copied has no `pickled_value`, and the `data_digest` of its contents instead.
    """

    owner: str
    name: str
    pickled_value: bytes | None
    data_digest: bytes | None = None


def read_module_settings(attributes: Iterable[tuple[str, str]]) -> list[ModuleSetting]:
    """Read the current values of `attributes`, which are (owner, name) pairs."""
    return [setting for owner, name in attributes for setting in _read_settings(owner, name, _MAX_DEPTH)]


def _read_settings(owner: str, name: str, max_depth: int) -> Iterator[ModuleSetting]:
    """Yield one attribute. If it cannot be copied, yield its digest or else its own attributes."""
    value = _get_attribute(owner, name)
    if (pickled_value := _pickle_attribute(owner, name)) is not None:
        yield ModuleSetting(owner, name, pickled_value)
    elif (digest := _hash_data(value)) is not None:
        yield ModuleSetting(owner, name, None, digest)
    elif max_depth and (is_user_class(type(value)) or type(value) is SimpleNamespace):
        for member in list(getattr(value, "__dict__", ())):
            yield from _read_settings(_join_path(owner, name), member, max_depth - 1)


def apply_module_settings(settings: Iterable[ModuleSetting]) -> None:
    """Assign each setting whose value in this process differs. An equal value keeps its identity."""
    for owner, name, pickled_value, _ in settings:
        if pickled_value is not None and _pickle_attribute(owner, name) != pickled_value:
            with suppress(AttributeError):  # `owner` is created lazily
                setattr(resolve_name(owner), name, pickle.loads(pickled_value))


def check_module_data(settings: Iterable[ModuleSetting]) -> None:
    """Raise ValueError if data that could not be copied differs from the parent's. An empty cache may."""
    for owner, name, _, digest in settings:
        if digest is not None and _hash_data(_get_attribute(owner, name)) not in (None, digest):
            raise ValueError(
                f"{_join_path(owner, name).replace(':', '.')} has changed since its module was imported, and "
                f"cannot be copied to workers: it is over {_MAX_SETTING_BYTES >> 20} MiB, on a GPU, or holds "
                "a generator or an open handle. Store the data in the dataset, or set it in worker_init_fn."
            )


def _join_path(owner: str, name: str) -> str:
    return f"{owner}.{name}" if ":" in owner else f"{owner}:{name}"


def _get_attribute(owner: str, name: str) -> Any:
    try:
        return vars(resolve_name(owner)).get(name)
    except (AttributeError, ImportError, TypeError, ValueError):
        return None


def _hash_data(value: Any) -> bytes | None:
    """Hash the arrays, numbers and strings in a non-empty array or container. Otherwise return None."""
    if type(value).__module__.startswith("pandas") and hasattr(value, "items"):
        value = [column.to_numpy() if hasattr(column, "to_numpy") else column for _, column in value.items()]
    if not (
        isinstance(value, np.ndarray | torch.Tensor) or (isinstance(value, dict | list | tuple) and value)
    ):
        return None
    hasher = xxh3_128()
    for _, leaf in iter_leaves_with_paths(value, _DATA_TYPES, containers_only=True):
        if isinstance(leaf, np.memmap):  # both processes read the same file
            leaf = str(leaf.filename), leaf.shape
        elif isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            hasher.update(_hash_data(leaf.ravel().tolist()) or b"")
            continue
        elif isinstance(leaf, np.ndarray | torch.Tensor):
            leaf = _hash_array(leaf)
        hasher.update(ascii(leaf).encode())
    return hasher.digest()


def _hash_array(array: np.ndarray | torch.Tensor) -> tuple[Any, ...]:
    shape = tuple(array.shape)
    if isinstance(array, torch.Tensor):
        if not is_dense(array):
            return shape
        array = array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return shape, xxh3_128(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).digest()


def _pickle_attribute(owner: str, name: str) -> bytes | None:
    """Return the pickled attribute, or None if it is missing or cannot be copied to a worker."""
    try:
        ByValuePickler(file := _BoundedBuffer(), reducer=_reject_unsupported).dump(
            vars(resolve_name(owner))[name]
        )
    except Exception:  # the user's __getstate__ can raise anything
        return None
    return file.getvalue()


def _reject_unsupported(value: Any) -> None:
    """Raise for a generator (its copies repeat its draws), or a file, loader, GPU tensor or large array."""
    if (
        isinstance(value, (*GENERATOR_TYPES, io.IOBase, DataLoader))
        or (isinstance(value, np.ndarray) and value.nbytes > _MAX_SETTING_BYTES)
        or (
            isinstance(value, torch.Tensor)
            and (not value.is_cpu or value.untyped_storage().nbytes() > _MAX_SETTING_BYTES)
        )
    ):
        raise pickle.PicklingError(f"This {type(value).__name__} is not copied to workers.")


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_SETTING_BYTES:
            raise pickle.PicklingError(f"The pickle exceeds {_MAX_SETTING_BYTES} bytes.")
        return super().write(data)
