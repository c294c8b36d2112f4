"""Associates the tensors of each fetched batch with the dataset indices of their rows."""

from __future__ import annotations

import dis
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from numbers import Integral
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from wincore_nb._torch.tensor_tree import iter_leaves_with_paths

# The torch functions and operators after which row i may belong to another sample.
REORDERING_NAMES = frozenset(
    {"index", "index_select", "gather", "take", "flip", "roll", "sort", "topk", "cat", "stack", "repeat"}
    | {"__getitem__", "__get__", "t", "transpose", "permute", "movedim", "swapaxes", "flipud"}
)
_REORDERING_COLLATE_PATTERN = re.compile(r"(^|_|arg|lex)sort(ed)?($|_)|shuffle|randperm|permutation|reverse")
_MAX_BATCH_TENSORS = 32


class TensorTable[Value]:
    """Maps objects to values by identity, without keeping them alive. It is faster than torch's weak dict."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def get_value(self, key: object) -> Value | None:
        entry = self.entries.get(id(key))
        return entry[1] if entry else None

    def set_value(self, key: object, value: Value) -> None:
        # The callback receives the dead reference, which becomes the default of `pop`.
        self.entries[id(key)] = weakref.ref(key, partial(self.entries.pop, id(key))), value


@dataclass(frozen=True, slots=True)
class BatchRows:
    """The samples along the first dimension of a batch's tensors.

    Attributes:
        size: The number of samples.
        indices: Their indices in the loader's dataset, or None if they are unknown.
        subset: The loader's dataset, if it is a `Subset`.
    """

    size: int
    indices: Sequence[Any] | None = None
    subset: Subset[Any] | None = None

    def describe_rows(self, rows: Sequence[int]) -> dict[str, list[int]]:
        """Return the evidence that identifies `rows` in the dataset and, for a `Subset`, in its source."""
        if not rows or self.indices is None or not isinstance(self.indices[0], Integral):
            return {}
        indices = [int(self.indices[row]) for row in rows]
        evidence = {"dataset_indices": indices}
        dataset: Any = self.subset
        while isinstance(dataset, Subset):
            indices = evidence["source_dataset_indices"] = [int(dataset.indices[each]) for each in indices]
            dataset = dataset.dataset
        return evidence


class BatchTracker:
    """Tags each fetched tensor, and each result of a torch call that keeps its rows in order.

    Attributes:
        has_loader: Whether the thread has fetched a batch from a DataLoader.
    """

    def __init__(self) -> None:
        self.has_loader = False
        self.rows = TensorTable[BatchRows]()
        self._requested: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()

    def record_request(self, iterator: Any, indices: Any) -> None:
        """Store the `indices` that the iterator has drawn from its sampler, for a worker or for itself."""
        self._requested.setdefault(iterator, {})[getattr(iterator, "_send_idx", 0)] = indices

    def record_batch(self, iterator: Any, batch: Any) -> None:
        self.has_loader = True
        requested = self._requested.get(iterator, {})
        # Batches may arrive out of order. A worker's task is removed as its batch is returned.
        unreturned = getattr(iterator, "_task_info", ())
        returned = [requested.pop(task) for task in list(requested) if task not in unreturned]
        indices = returned[-1] if returned else None
        if isinstance(indices, (np.ndarray, Tensor)):
            indices = indices.tolist()
        if not isinstance(indices, (list, range)) or _may_reorder_samples(iterator._collate_fn):
            return
        dataset = iterator._dataset
        rows = BatchRows(len(indices), indices, dataset if isinstance(dataset, Subset) else None)
        for _, tensor in islice(iter_leaves_with_paths(batch, max_depth=4), _MAX_BATCH_TENSORS):
            if has_row_count(tensor, rows.size):
                self.rows.set_value(tensor, rows)

    def propagate_rows(self, name: str, source: Any, result: Tensor) -> None:
        """Tag the `result` of the torch call `name`, which reads `source`."""
        rows = self.rows.get_value(source)
        if rows and name not in REORDERING_NAMES and has_row_count(result, rows.size):
            self.rows.set_value(result, rows)
        elif name == "copy_":  # a reused buffer no longer holds its previous batch
            self.rows.entries.pop(id(result), None)


def has_row_count(tensor: Tensor, row_count: int) -> bool:
    return not tensor.is_nested and tensor.shape[:1] == (row_count,)


def _may_reorder_samples(collate_fn: Any) -> bool:
    """Return whether `collate_fn` calls a function that reorders, as one that sorts by length does."""
    function = collate_fn.func if isinstance(collate_fn, partial) else collate_fn
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and _has_reordering_code(code)


@lru_cache(64)
def _has_reordering_code(code: CodeType) -> bool:
    has_slice_step = any(
        each.opname == "BUILD_SLICE" and each.arg == 3 for each in dis.get_instructions(code)
    )
    return (
        has_slice_step
        or any(isinstance(each, slice) and each.step for each in code.co_consts)
        or any(map(_REORDERING_COLLATE_PATTERN.search, code.co_names))
    )
