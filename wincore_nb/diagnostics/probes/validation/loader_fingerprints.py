"""Hashes the batches of a DataLoader's first pass, for datasets whose contents cannot be compared."""

from __future__ import annotations

import re
from enum import Enum
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.data.loader_details import LoaderDetails
from wincore_nb.diagnostics.probes.data.worker_seeds import draws_random_numbers
from wincore_nb.diagnostics.probes.model_call_listener import find_batch_tensors
from wincore_nb.diagnostics.probes.validation.loader_samples import get_instance_attributes
from wincore_nb.diagnostics.probes.validation.sample_hashes import (
    MAX_CHANCE_MATCH_RATE,
    HashedBatch,
    concatenate_hashes,
    measure_overlap,
)

_MAX_BATCHES = 128
_MAX_ROWS = 8192
_MAX_FIELDS = 2
_MAX_ATTRIBUTES = 32
_MAX_SETTING_DEPTH = 4  # as in `Compose([Normalize(mean=[0.5])])`
_MIN_EXPECTED_REPEATS = 4
_MIN_REPEATED_FRACTION = 0.75  # a random flip leaves half of the samples unchanged
_SEEDING_NAME = re.compile(r"seed|default_rng|RandomState|^Random$")


class LoaderFingerprints:
    """The hashed batches of one loader: those of its first pass, and the first one of its second pass.

    Batches on the fast path are not observed, so the comparison accounts for the fraction that was hashed.

    Attributes:
        is_recording: Whether `add_batch` needs more batches of the current pass.
    """

    def __init__(self, loader: LoaderDetails, collate_function: Any, readback: AsyncReadback) -> None:
        self.is_recording = True
        self._readback = readback
        self._batches: list[HashedBatch] = []
        self._repeated_batch: HashedBatch | None = None
        self._hashed_count = self._fetched_count = 0
        self._length = loader.count_samples()
        self._batch_size = getattr(loader.index_sampler, "batch_size", None)
        self._is_ordered = loader.order == "sequential" and not isinstance(loader.dataset, IterableDataset)
        self._has_replacement = getattr(loader.sampler, "replacement", False) is True
        self._preprocessing = _describe_preprocessing(loader.dataset), _describe_value(collate_function)
        self._may_be_random = draws_random_numbers([loader.dataset, collate_function]) and not _sets_seed(
            loader.dataset
        )

    @property
    def _sample_count(self) -> int:
        return max(self._length or self._fetched_count, self._hashed_count)

    def add_batch(self, batch: Any, batch_number: int) -> bool:
        """Hash `batch` if it is needed, and return whether it was. `batch_number` is counted from 1."""
        if self._repeated_batch or not (fields := _select_fields(batch)):
            self.is_recording = False
            return False
        if self._batch_size and len(fields[0]) > self._batch_size:  # time-major: a row is no sample
            self.is_recording = False
            return False
        if batch_number == 1 and len(self._batches) == 1 and self.is_recording:  # `next(iter(loader))`
            self._batches, self._hashed_count = [], 0
        self.read_hashes(wait=False)  # frees the pinned memory of earlier batches
        hashed = HashedBatch(fields, self._readback)
        if batch_number == 1 and self._batches:
            self._repeated_batch, self.is_recording = hashed, False
            return True
        self._batches.append(hashed)
        self._hashed_count += hashed.row_count
        self._fetched_count = max(self._fetched_count, batch_number * len(fields[0]))
        max_rows = min(_MAX_ROWS, self._length or _MAX_ROWS)
        self.is_recording = len(self._batches) < _MAX_BATCHES and self._hashed_count < max_rows
        return True

    def read_hashes(self, wait: bool) -> bool:
        """Return whether all hashes are available. With `wait`, block until they are."""
        return all(each.read_hashes(wait) for each in (*self._batches, self._repeated_batch) if each)

    def is_copied_from(self, training: LoaderFingerprints) -> bool | None:
        """Return whether most samples equal samples of `training`. None means unknown."""
        if not (self._batches and training._batches):
            return None
        field_count = min(len(each.hashes) for each in (*self._batches, *training._batches))
        verdicts = [self._compare_field(training, index) for index in range(field_count)]
        if not self._can_exclude_copy(training):
            return True in verdicts or None
        decided = set(verdicts) - {None}
        return decided.pop() if len(decided) == 1 else None

    def _compare_field(self, training: LoaderFingerprints, index: int) -> bool | None:
        overlap = measure_overlap(*(concatenate_hashes(each._batches, index) for each in (self, training)))
        hashed_count = training._hashed_count
        if training._has_replacement:
            overlap, hashed_count = overlap._replace(chance_rate=0.0), overlap.distinct_count
        if overlap.chance_rate > MAX_CHANCE_MATCH_RATE:
            # Held-out inputs recur too, so only the size can indicate a copy.
            return None if index or self._sample_count == training._sample_count else False
        return overlap.is_copy(hashed_count / max(training._sample_count, self._sample_count))

    def _can_exclude_copy(self, training: LoaderFingerprints) -> bool:
        """Return whether a training sample would have the same hash in both loaders, and could be found."""
        batches = (*self._batches, *training._batches)
        shapes = {each.sample_shapes[0] for each in batches}
        zero_padded_count = sum(each.has_zero_padding for each in batches)
        has_equal_padding = len(shapes) == 1 or 2 * zero_padded_count > len(batches)
        unhashed_count = training._sample_count - training._hashed_count
        may_be_unhashed_range = training._is_ordered and 2 * unhashed_count > self._sample_count
        is_comparable = has_equal_padding and self._preprocessing == training._preprocessing
        return is_comparable and not may_be_unhashed_range and training._is_deterministic()

    def _is_deterministic(self) -> bool:
        """Return whether the samples recur in the second pass or, without enough of those, by their code."""
        repeated = self._repeated_batch
        if repeated and not self._has_replacement:
            coverage = 1 if self._is_ordered else self._hashed_count / self._sample_count
            if (expected_count := coverage * repeated.row_count) >= _MIN_EXPECTED_REPEATS:
                overlap = measure_overlap(repeated.hashes[0], concatenate_hashes(self._batches))
                is_repeated = overlap.match_count > _MIN_REPEATED_FRACTION * expected_count
                if is_repeated or coverage == 1 or not overlap.match_count:
                    return is_repeated
        return not self._may_be_random


def _select_fields(batch: Any) -> list[Tensor]:
    """Return the tensors that may identify a sample, unlike masks, class labels and indices."""
    fields = [
        tensor
        for name, tensor in find_batch_tensors(batch).items()
        if (tensor.is_floating_point() or tensor.ndim > 1) and not name.endswith(("mask", "type_ids"))
    ]
    return [each for each in fields if len(each) == len(fields[0])][:_MAX_FIELDS]


def _describe_preprocessing(dataset: Any) -> object:
    """Return the class, transforms, flags and factors of `dataset`. Its integers and texts select samples."""
    while isinstance(dataset, (Subset, ConcatDataset)):
        dataset = dataset.dataset if isinstance(dataset, Subset) else dataset.datasets[0]
    attributes = islice(get_instance_attributes(dataset).items(), _MAX_ATTRIBUTES)
    return type(dataset), {
        name: _describe_value(value)
        for name, value in attributes
        if callable(value) or type(value) in (bool, float)
    }


def _describe_value(value: Any, depth: int = 0) -> object:
    """Return what two equivalent transforms have in common: their code or class, and their settings."""
    if isinstance(value, (bool, int, float, str, Enum)):
        return value
    if isinstance(value, (FunctionType, MethodType)):
        return value.__code__
    if isinstance(value, BuiltinFunctionType):
        return value.__name__
    if isinstance(value, partial):
        value = value.func, *value.args, *value.keywords.values()
    attributes = value if type(value) is dict else get_instance_attributes(value)
    items = value if type(value) in (list, tuple) else attributes.values()
    max_count = _MAX_ATTRIBUTES if depth < _MAX_SETTING_DEPTH else 0
    return type(value), [_describe_value(each, depth + 1) for each in islice(items, max_count)]


def _sets_seed(dataset: Any) -> bool:
    """Return whether `dataset` seeds a generator for its samples, as a synthetic dataset does."""
    methods: list[Any] = [getattr(type(dataset), name, None) for name in ("__getitem__", "__iter__")]
    codes = [each.__code__ for each in methods if hasattr(each, "__code__")]
    return any(_SEEDING_NAME.search(name) for code in codes for name in code.co_names)
