"""Decides from the hashes of observed samples whether evaluated samples are training samples."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np
from torch import Tensor

from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.data.fingerprints import hash_rows, subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import Array, HostCopy, start_host_copy

MAX_CHANCE_MATCH_RATE = 0.9  # above this, a field is discrete and identifies no sample

_MIN_MATCHES = 4
_MIN_Z_SCORE = 3
_MAX_HELD_OUT_FRACTION = 0.5  # a smaller overlap is a leak, which `train_eval_overlap` reports


class HashedBatch:
    """One hash for each row of each field of a batch. A GPU batch is subsampled there, and hashed later.

    Args:
        batch_size: If it is given, `fields` are already subsampled from a batch of that many rows.

    Attributes:
        sample_shapes: The shape of one sample of each field.
        batch_size: The number of rows.
        row_count: The number of those that are hashed.
        hashes: The hashes of each field, once `read_hashes` has returned True.
        has_zero_padding: Whether the first field holds token ids of which some row ends with 0.
    """

    def __init__(self, fields: Sequence[Tensor], readback: AsyncReadback, batch_size: int = 0) -> None:
        views = list(fields) if batch_size else subsample_batch(fields)
        self.sample_shapes = tuple(each.shape[1:] for each in fields)
        self.batch_size, self.row_count = batch_size or len(fields[0]), len(views[0])
        self.hashes: list[Array] = []
        self.has_zero_padding = False
        self._readback = readback
        self._copy: HostCopy | None = start_host_copy(views, readback)
        if not self._copy.events:
            self.read_hashes(wait=False)

    def read_hashes(self, wait: bool) -> bool:
        """Return whether `hashes` is available. With `wait`, block until the copy has completed."""
        if self._copy and self._readback.are_events_complete(self._copy.events, wait):
            arrays, self._copy = self._copy.read(), None
            self.hashes = [hash_rows([each]) for each in arrays]
            tokens = arrays[0]
            self.has_zero_padding = tokens.ndim == 2 and tokens.dtype.kind == "i" and not tokens[:, -1].all()
        return self._copy is None


def concatenate_hashes(batches: Sequence[HashedBatch], field_index: int = 0) -> Array:
    """Return the hashes of one field of all `batches`."""
    return np.concatenate([each.hashes[field_index] for each in batches])


class HashOverlap(NamedTuple):
    """Of `compared_count` evaluated samples, `match_count` equal one of the hashed training samples.

    Attributes:
        chance_rate: The Good-Turing estimate of the probability that an independent sample matches.
        distinct_count: The number of different training hashes.
    """

    match_count: int
    compared_count: int
    chance_rate: float
    distinct_count: int

    @property
    def exceeds_chance(self) -> bool:
        """Whether there are significantly more matches than `chance_rate` explains."""
        excess = self.match_count - self.chance_rate * self.compared_count
        min_count = min(_MIN_MATCHES, self.compared_count)
        return excess >= max(_MIN_Z_SCORE * sqrt(self._chance_variance), min_count)

    @property
    def _chance_variance(self) -> float:
        estimate_factor = 1 + 2 * self.compared_count / self.distinct_count  # the rate is an estimate too
        return self.chance_rate * (1 - self.chance_rate) * self.compared_count * estimate_factor

    def is_copy(self, coverage: float) -> bool | None:
        """Return whether most evaluated samples are training samples, of which `coverage` were hashed.

        None means that the counts are too small to decide.
        """
        excess = self.match_count - self.chance_rate * self.compared_count
        copy_excess = (1 - self.chance_rate) * coverage * self.compared_count
        if excess > _MAX_HELD_OUT_FRACTION * copy_excess:
            return self.exceeds_chance or None
        variance = copy_excess * (1 - coverage) + (self._chance_variance if self.match_count else 0)
        return False if copy_excess - excess >= _MIN_Z_SCORE * sqrt(variance) else None


def measure_overlap(evaluated: Array, training: Array) -> HashOverlap:
    """Count the hashes of `evaluated` that occur in `training`."""
    distinct, counts = np.unique(training, return_counts=True)
    chance_rate = 1 - int(np.count_nonzero(counts == 1)) / len(training)
    return HashOverlap(int(np.isin(evaluated, distinct).sum()), len(evaluated), chance_rate, len(distinct))
