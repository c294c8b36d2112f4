"""Identifies batches by their memory, in a loop that has no DataLoader."""

from __future__ import annotations

import weakref
from collections import deque
from typing import NamedTuple

from torch import Tensor

from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor

_MAX_BATCHES = 64


class _BatchIdentity(NamedTuple):
    """A tensor, or a slice of one, identified without reading it or keeping it alive."""

    base: weakref.ref[Tensor]
    offsets: range  # in the storage, from its first row to the row after its last
    row_count: int
    row_size: int

    def overlaps(self, other: _BatchIdentity) -> bool:
        """Return whether most rows of one are rows of the other. Adjacent windows of a series share a few."""
        base, first, second = self.base(), self.offsets, other.offsets
        if base is None or base is not other.base() or self.row_size != other.row_size:
            return False
        return 2 * (min(first.stop, second.stop) - max(first.start, second.start)) > min(
            len(first), len(second)
        )


def _identify_batch(tensor: Tensor) -> _BatchIdentity:
    base = weakref.ref(tensor if tensor._base is None else tensor._base)
    if not is_batch_tensor(tensor):
        return _BatchIdentity(base, range(1), 1, 1)
    start, row_count = int(tensor.storage_offset()), len(tensor)
    offsets = range(start, start + row_count * max(1, tensor.stride(0)))
    return _BatchIdentity(base, offsets, row_count, tensor.numel() // row_count)


class BatchHistory:
    """The identities of some recent batches, and the `row_count` of all."""

    def __init__(self) -> None:
        self.row_count = 0
        self._batches: deque[_BatchIdentity] = deque(maxlen=_MAX_BATCHES)

    def add_batch(self, tensor: Tensor) -> None:
        self._batches.append(identity := _identify_batch(tensor))
        self.row_count += identity.row_count

    def contains_batch(self, tensor: Tensor) -> bool:
        identity = _identify_batch(tensor)
        return any(map(identity.overlaps, self._batches))

    def is_one_dataset(self) -> bool:
        """Return whether the batches are one tensor, slices of one, or a stored list of equal batches.

        Batches that are drawn on demand may come from several splits, unless their split is named.
        """
        if len(self._batches) < 2:
            return True
        bases = [batch.base() for batch in self._batches]
        if any(base is None for base in bases):
            return False
        sizes = [batch.row_count * batch.row_size for batch in self._batches]
        return (
            all(base is bases[0] for base in bases) or len(set(sizes if len(sizes) == 2 else sizes[:-1])) == 1
        )
