"""Compares evaluated samples with training samples, for `train_eval_overlap` and `preprocessing_mismatch`."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import sqrt
from typing import NamedTuple

import numpy as np

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.data.fingerprints import Moments, hash_rows
from wincore_nb.diagnostics.probes.data.host_copies import Array
from wincore_nb.diagnostics.probes.data.split_names import Split
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse

_MIN_MATCHES = 5
_MIN_OVERLAP_FRACTION = 0.02  # public datasets have a few duplicates across their splits
_MAX_PARTIAL_FRACTION = 0.8  # above this, one set is taken to contain the other
_MIN_MOMENT_ROWS = 16
_MIN_POOLED_FEATURES = 4
_MAX_CONTINUITY_ROWS = 64
_MAX_CHANCE_MATCH_RATE = 0.8  # above this, a complete overlap is too near to what chance gives
_MAX_CHANCE_PROBABILITY = 1e-8  # of a complete overlap
_MIN_DISTINCT_FRACTION = 0.9
_MAX_GRID_DIMENSIONS = 3
_MIN_GRID_POINTS = 5  # along each axis


@dataclass(kw_only=True)
class SampleSet:
    """The hashes and moments of the samples of one split.

    Attributes:
        sample_shape: The shape of one sample of the first input.
        use: The first model call on it.
        sample_count: The size of the split, of which `hashes` may cover a part, or None if it is unknown.
        has_loss: Whether a loss was computed on it.
        is_augmented: Whether its dataset applies a random transform, so that only some samples recur exactly.
        is_continuous: Whether its first batch has so many continuous features that no row repeats by chance.
        is_grid: Whether its first batch is evenly spaced coordinates, at which any split may be sampled.
    """

    sample_shape: tuple[int, ...]
    source: SourceLine | None = None
    use: BatchUse = field(default_factory=lambda: BatchUse(()))
    split: Split = "unknown"
    sample_count: int | None = None
    has_loss: bool = False
    is_augmented: bool = False
    is_continuous: bool = False
    is_grid: bool = False
    hashes: list[Array] = field(default_factory=list)
    moments: Moments = field(default_factory=Moments)

    def add_batch(self, fields: list[Array]) -> None:
        self.hashes.append(hash_rows(fields))
        self.moments.add_array(fields[0])
        if len(self.hashes) == 1:
            self.is_grid = len(fields) == 1 and _is_grid(fields[0])
            _, distinct_indices = np.unique(self.hashes[0][:_MAX_CONTINUITY_ROWS], return_index=True)
            self.is_continuous = (
                _count_continuous_features(fields[0][distinct_indices]) >= _MIN_POOLED_FEATURES
            )


class SampleOverlap(NamedTuple):
    """Of `compared_count` evaluated samples, `match_count` are among the hashed training samples."""

    match_count: int
    compared_count: int


class TrainingIndex:
    """The sorted hashes of a training set."""

    def __init__(self, training: SampleSet) -> None:
        self._hashes, counts = np.unique(np.concatenate(training.hashes), return_counts=True)
        hashed_count = int(counts.sum())
        # The Good-Turing estimate of the chance that an independent sample equals one of these, which is
        # high for a table of a few discrete features.
        self._chance_match_rate = 1 - int(np.count_nonzero(counts == 1)) / hashed_count
        self._is_continuous, self._is_augmented = training.is_continuous, training.is_augmented
        self._coverage = training.sample_count and min(1.0, hashed_count / training.sample_count)

    def find_overlap(self, evaluated: SampleSet) -> SampleOverlap | None:
        """Return the overlap, or None if there is none or it is consistent with a correct program."""
        hashes = np.concatenate(evaluated.hashes)
        indices = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        matches = hashes[self._hashes[indices] == hashes]
        distinct_count = len(np.unique(matches))
        chance_count = self._chance_match_rate * len(hashes)
        if self._is_continuous and evaluated.split == "validation":
            chance_count = 0  # the repeats within the training set are oversampling
        is_improbable = len(matches) > 2 * chance_count + 3 * sqrt(chance_count) or (
            len(matches) == len(hashes)
            and self._chance_match_rate <= _MAX_CHANCE_MATCH_RATE
            and self._chance_match_rate**distinct_count < _MAX_CHANCE_PROBABILITY
        )
        if distinct_count < _MIN_MATCHES or not is_improbable or evaluated.is_grid:
            return None
        overlap_fraction = len(matches) / len(hashes) / (self._coverage or 1)
        if evaluated.split == "training" or overlap_fraction < _MIN_OVERLAP_FRACTION:
            return None
        if evaluated.split == "unknown":  # it may be the training set, a part of it, or the whole dataset
            max_fraction = max(overlap_fraction, distinct_count / len(self._hashes))
            is_complete = len(hashes) == evaluated.sample_count
            is_measurable = self._coverage == 1 and is_complete and not self._is_augmented
            if not is_measurable or max_fraction > _MAX_PARTIAL_FRACTION:
                return None
        return SampleOverlap(len(matches), len(hashes))


def _is_grid(rows: Array) -> bool:
    """Return whether `rows` have few floating-point features, each with evenly spaced values."""
    if rows.dtype != np.float32 or rows[0].size > _MAX_GRID_DIMENSIONS:
        return False
    spacings = [np.diff(np.unique(column)) for column in rows.reshape(len(rows), -1).T]
    return all(len(each) + 1 >= _MIN_GRID_POINTS and np.allclose(each, each[0], 0.01) for each in spacings)


def _count_continuous_features(rows: Array) -> int:
    """Return the number of floating-point features that have a different value in each of `rows`."""
    if rows.dtype != np.float32 or len(rows) < _MIN_MOMENT_ROWS:
        return 0
    table = rows.reshape(len(rows), -1)
    features = table[:, np.diff(np.sort(table, axis=0), axis=0).all(axis=0)]
    # The windows of a series share values across features, and recur if the series is periodic.
    is_series = rows.ndim <= 3 and len(np.unique(features)) < _MIN_DISTINCT_FRACTION * features.size
    return 0 if is_series else int(features.shape[1])


def has_different_scale(training: SampleSet, evaluated: SampleSet) -> bool:
    """Return whether the inputs' moments differ by more than augmentation or a drift in time explains."""
    first, second, shape = training.moments, evaluated.moments, training.sample_shape
    is_image = len(shape) >= 3 and len(evaluated.sample_shape) == len(shape)
    if min(first.row_count, second.row_count) < _MIN_MOMENT_ROWS or not (first.std > 0 and second.std > 0):
        return False
    if not (is_image or evaluated.sample_shape == shape):
        return False
    if evaluated.split != "validation" and not evaluated.has_loss:  # such as a grid for a plot
        return False
    ratio = max(first.std, second.std) / min(first.std, second.std)
    shift = abs(first.mean - second.mean) / max(first.std, second.std)
    if is_image:
        return ratio >= 1.8 or shift >= 0.75
    if len(shape) == 1 and shape[0] >= _MIN_POOLED_FEATURES:
        # Outliers and a trend change the moments much more than the typical row.
        smaller, larger = sorted((first.median_magnitude, second.median_magnitude))
        return (ratio >= 3 and larger >= 2.5 * smaller) or shift >= 3
    return ratio >= 30
