"""Blocks writes to dataset arrays of which a snapshot has no copy in RAM."""

from __future__ import annotations

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from wincore_nb._torch.patches import Patches
from wincore_nb._torch.private_api import TorchDispatchMode
from wincore_nb._torch.tensor_tree import list_tensors


class ArrayWriteError(RuntimeError):
    """A write to a protected array was blocked before it changed anything."""


@contextmanager
def block_array_writes(arrays: list[Any]) -> Iterator[None]:
    """Block writes by torch operators and by NumPy to the memory of `arrays`.

    This slows every operator, and a NumPy view created in the block stays read-only. Use it for a
    short run whose results are discarded.

    Args:
        arrays: Dense tensors and writable NumPy arrays.

    Raises:
        ArrayWriteError: The code in the block attempted a write.
    """
    blocker, patches = _OperatorWriteBlocker(arrays), Patches()
    convert_to_numpy: Callable[..., Any] = Tensor.numpy

    def convert_to_protected_numpy(tensor: Tensor, **options: Any) -> Any:
        array = convert_to_numpy(tensor, **options)
        if blocker.is_protected(tensor):
            array.flags.writeable = False
        return array

    with ExitStack() as stack:
        stack.callback(patches.undo)
        patches.set_attribute(Tensor, "numpy", convert_to_protected_numpy)
        # NumPy makes a view writable again only after its base.
        numpy_arrays = sorted((each for each in arrays if isinstance(each, np.ndarray)), key=_count_bases)
        stack.callback(_set_writable, numpy_arrays, True)
        numpy_arrays[:] = filter(_can_restore_writable_flag, numpy_arrays)
        _set_writable(numpy_arrays, False)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        try:
            with blocker:
                yield
        except ValueError as error:
            # Cython also rejects a read-only "buffer source array" that it would only read.
            if "read-only" in str(error) and "buffer source" not in str(error):
                raise ArrayWriteError(f"NumPy: {error}") from error
            raise
        finally:
            if blocker.error is not None:  # the code in the block may have caught it
                raise blocker.error


def _count_bases(array: Any) -> int:
    return 1 + _count_bases(array.base) if isinstance(array, np.ndarray) else 0


def _can_restore_writable_flag(array: np.ndarray[Any, Any]) -> bool:
    """Return whether NumPy allows setting the flag, which it refuses for memory that a tensor owns."""
    with suppress(ValueError):
        array.flags.writeable = True
        return True
    return False


def _set_writable(arrays: list[np.ndarray[Any, Any]], is_writable: bool) -> None:
    for array in arrays:
        array.flags.writeable = is_writable


class _OperatorWriteBlocker(TorchDispatchMode):
    """Raises before an operator writes to `arrays`. Comparing addresses also covers `torch.from_numpy`."""

    def __init__(self, arrays: list[Any]) -> None:
        super().__init__()
        bounds = sorted(map(_get_address_range, arrays))
        self._starts = [start for start, _ in bounds]
        self._ends = list(accumulate((end for _, end in bounds), max))
        self.error: ArrayWriteError | None = None

    def is_protected(self, tensor: Tensor) -> bool:
        with suppress(RuntimeError):  # a sparse tensor has no address
            index = bisect_right(self._starts, address := tensor.data_ptr()) - 1
            return index >= 0 and address < self._ends[index]
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        changes_only_metadata = (
            torch.Tag.inplace_view in operator.tags or operator is torch.ops.aten.record_stream.default
        )
        for index, parameter in enumerate(() if changes_only_metadata else operator._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                target = args[index] if index < len(args) else kwargs.get(parameter.name)
                if any(map(self.is_protected, list_tensors(target))):
                    self.error = ArrayWriteError(operator.name())
                    raise self.error
        return operator(*args, **kwargs)


def _get_address_range(array: Any) -> tuple[int, int]:
    if isinstance(array, Tensor):
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return byte_bounds(array)
