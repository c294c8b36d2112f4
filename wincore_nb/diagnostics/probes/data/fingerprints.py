"""Reduces samples to hashes and moments, so that they can be compared without being kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod, sqrt

import numpy as np
from torch import Tensor

from wincore_nb._utils.integers import ceil_div
from wincore_nb.diagnostics.probes.data.host_copies import Array

_MAX_ROW_ELEMENTS = 512
_MAX_ELEMENTS = 2**20
_MAX_ROWS = 2**14
_MAX_FIELDS = 8


def subsample_elements(tensor: Tensor) -> Tensor:
    """Return a view of `tensor` with all of its rows, and at most `_MAX_ROW_ELEMENTS` elements of each."""
    if tensor.ndim == 2 and not tensor.is_floating_point():
        return tensor[:, :_MAX_ROW_ELEMENTS]  # token ids: a prefix does not depend on the padded length
    sizes = list(tensor.shape[1:])
    strides = [1] * (tensor.ndim - 1)
    while prod(sizes) > _MAX_ROW_ELEMENTS:
        dimension = sizes.index(max(sizes))
        strides[dimension] *= 2
        sizes[dimension] = (sizes[dimension] + 1) // 2
    return tensor[(slice(None), *(slice(None, None, stride) for stride in strides))]


def subsample_batch(tensors: Sequence[Tensor], spread_rows: bool = False) -> list[Tensor]:
    """Return bounded views of the same rows of the tensors whose first dimension equals the first one's.

    Args:
        tensors: The fields of one batch.
        spread_rows: Whether to take evenly spaced rows of a large batch, instead of the first ones. Two sets
            of evenly spaced rows can miss each other completely, so only one side of a comparison uses it.
    """
    row_count = len(tensors[0])
    fields = [subsample_elements(tensor) for tensor in tensors if len(tensor) == row_count][:_MAX_FIELDS]
    max_rows = min(_MAX_ROWS, _MAX_ELEMENTS * row_count // sum(each.numel() for each in fields))
    rows = slice(None, None, ceil_div(row_count, max_rows)) if spread_rows else slice(max_rows)
    return [each[rows] for each in fields]


@cache
def _get_hash_weights() -> Array:
    generator = np.random.default_rng(0)  # the same on every rank, and independent of the user's
    return generator.integers(2**63, size=(_MAX_FIELDS, _MAX_ROW_ELEMENTS), dtype=np.uint64) * 2 + 1


def hash_rows(fields: Sequence[Array]) -> Array:
    """Return a 64-bit hash of each row of subsampled `fields`. Trailing zeros, as in padding, add nothing."""
    hashes = np.zeros(len(fields[0]), np.uint64)
    for array, weights in zip(fields, _get_hash_weights(), strict=False):
        rows = array.reshape(len(array), -1)
        bits = (rows.view(np.uint32) if rows.dtype == np.float32 else rows).astype(np.uint64)
        hashes += bits @ weights[: rows.shape[1]]
    return hashes


@dataclass
class Moments:
    """The mean and standard deviation of all elements of the floating-point arrays added so far."""

    row_count: int = 0
    element_count: int = 0
    total: float = 0.0
    square_total: float = 0.0
    row_magnitudes: list[Array] = field(default_factory=list)  # the root mean square of each row

    def add_array(self, array: Array) -> None:
        if array.dtype == np.float32:
            values = array.astype(np.float64).ravel()
            self.row_count += len(array)
            self.element_count += values.size
            self.total += float(values.sum())
            row_squares = np.square(values).reshape(len(array), -1)
            self.square_total += float(row_squares.sum())
            self.row_magnitudes.append(np.sqrt(row_squares.mean(axis=1)))

    @property
    def median_magnitude(self) -> float:
        return float(np.median(np.concatenate(self.row_magnitudes)))

    @property
    def mean(self) -> float:
        return self.total / self.element_count

    @property
    def std(self) -> float:
        return sqrt(max(0.0, self.square_total / self.element_count - self.mean**2))
