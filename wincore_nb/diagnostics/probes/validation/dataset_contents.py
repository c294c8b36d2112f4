"""Finds one dataset's samples in another, by the tensors, arrays, paths and texts that the datasets hold.

No sample is fetched, so the comparison draws no random number and does not depend on augmentation.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, product
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor

type Indices = range | np.ndarray
type _Column = np.ndarray | list[Any]  # one item for each sample

_COMPARED_SAMPLE_COUNT = 32
_MIN_COMPARED_SAMPLES = 4
_MIN_LABEL_COUNT = 16
_MAX_COLUMNS = 8
_MAX_ATTRIBUTES = 64
_MAX_ARRAY_ROWS = 2**21
_MAX_LIST_ITEMS = 2**18
_MAX_TENSOR_ITEMS = 2**14
_MAX_FILTER_ELEMENTS = 32
_MAX_HELD_OUT_FRACTION = 0.5  # a smaller overlap is a leak, which `train_eval_overlap` reports
_MIN_SHARED_FRACTION = 0.75
_MAX_REPEATED_FRACTION = 0.125  # labels and discrete features recur by chance
_SPECIFIC_TEXT = re.compile(r"[/\\\s]")  # unlike "0001.png", which each split's directory may have
_WORD = re.compile(r"[A-Za-z]+")
_MAX_TEXT_LENGTH = 512
_ARRAY_DTYPES = (torch.float16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64)


class DatasetSelection(NamedTuple):
    """The samples of `dataset` at `indices`."""

    dataset: Any
    indices: Indices


def select_evenly(indices: Indices, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced items of `indices`."""
    return np.asarray(indices[:: 1 + (len(indices) - 1) // max_count])


def contains_indices(indices: Indices, candidates: np.ndarray) -> np.ndarray:
    """Return whether each of `candidates` is in `indices`."""
    if isinstance(indices, range):
        return np.array([each in indices for each in candidates.tolist()], bool)
    return np.isin(candidates, indices)


def is_copied_from(evaluated: DatasetSelection, training: DatasetSelection) -> bool | None:
    """Return whether most samples of `evaluated` equal samples of `training`. None means unknown."""
    indices = select_evenly(evaluated.indices, _COMPARED_SAMPLE_COUNT).tolist()
    if len(indices) < _MIN_COMPARED_SAMPLES:
        return None
    if (is_copied := _compare_storage(evaluated.dataset, indices, training)) is not None:
        return is_copied
    training_columns = _list_columns(training.dataset)
    is_same_class = type(evaluated.dataset) is type(training.dataset)
    for column in _list_columns(evaluated.dataset):
        items = [column[index] for index in indices]
        if not ((is_specific := _is_specific(items[0])) or is_same_class):
            continue
        all_counts = [
            _count_matches(matches, training.indices)
            for other in training_columns
            if (matches := _find_items(items, other)) is not None
        ]
        if not all_counts:
            continue
        counts = max(all_counts, key=np.count_nonzero)
        if np.mean(counts > 0) <= _MAX_HELD_OUT_FRACTION:
            return False
        is_unique = is_specific and np.mean(counts > 1) <= _MAX_REPEATED_FRACTION
        if is_unique and np.mean(counts > 0) > _MIN_SHARED_FRACTION:
            is_copied = True
    return is_copied


def has_same_labels(evaluated: DatasetSelection, training: DatasetSelection) -> bool:
    """Return whether the first samples have the same labels in the same order, which follows no pattern."""
    count = min(len(evaluated.indices), len(training.indices), _COMPARED_SAMPLE_COUNT)
    sequences, training_sequences = (
        [
            column[np.asarray(each.indices[:count])].ravel()
            for column in _list_columns(each.dataset)
            if isinstance(column, np.ndarray) and column.size == len(column)
        ]
        for each in (evaluated, training)
    )
    return count >= _MIN_LABEL_COUNT and any(
        np.array_equal(labels, other) and not _is_regular(labels)
        for labels, other in product(sequences, training_sequences)
    )


def _is_regular(labels: np.ndarray) -> bool:
    """Return whether `labels` are sorted or periodic, as those of two generated sets may both be."""
    is_periodic = any(np.array_equal(labels[shift:], labels[:-shift]) for shift in range(1, len(labels) // 2))
    return is_periodic or np.array_equal(labels, np.sort(labels))


def list_distinguishing_words(dataset: Any, other: Any) -> list[str]:
    """Return the words of the texts and paths among the attributes of `dataset` that `other` lacks."""
    words, other_words = (
        {
            word
            for value in _list_attributes(each)
            if isinstance(value, (str, PurePath))
            for word in _WORD.findall(str(value)[:_MAX_TEXT_LENGTH])
        }
        for each in (dataset, other)
    )
    return list(words - other_words)


def _compare_storage(dataset: Any, indices: list[int], training: DatasetSelection) -> bool | None:
    """Compare the rows' addresses, if both datasets hold views of one tensor. This works on any device."""
    for tensor, other in product(_list_row_tensors(dataset), _list_row_tensors(training.dataset)):
        stride = tensor.stride(0)
        if tensor.untyped_storage() is other.untyped_storage() and stride == other.stride(0):
            shift, remainder = divmod(int(tensor.storage_offset() - other.storage_offset()), stride)
            if not remainder:  # otherwise they are different columns, or interleaved rows
                is_shared = contains_indices(training.indices, np.array(indices) + shift)
                return bool(is_shared.mean() > _MAX_HELD_OUT_FRACTION)
    return None


def _list_row_tensors(dataset: Any) -> list[Tensor]:
    """Return the first attribute of `dataset` that is a tensor with the features of each sample, if any."""
    return [
        each
        for each in _list_attributes(dataset)
        if is_batch_tensor(each) and each.ndim > 1 and len(each) == len(dataset) and each.stride(0)
    ][:1]


def _is_specific(item: Any) -> bool:
    """Return whether equal items imply equal samples, unlike labels, indices and bare file names."""
    if isinstance(item, (np.ndarray, np.generic)):
        return bool(item.dtype.kind == "f" or item.size > 1)
    key = _compute_key(item)
    return isinstance(key, bytes) or (isinstance(key, str) and bool(_SPECIFIC_TEXT.search(key)))


def _count_matches(matches: list[np.ndarray], indices: Indices) -> np.ndarray:
    """Return how many of each array of `matches` are in `indices`, up to a limit."""
    bounded = [each[:_COMPARED_SAMPLE_COUNT] for each in matches]
    owners = np.repeat(np.arange(len(bounded)), [len(each) for each in bounded])
    return np.bincount(owners[contains_indices(indices, np.concatenate(bounded))], minlength=len(bounded))


def _list_attributes(dataset: Any) -> list[Any]:
    if isinstance(dataset, TensorDataset):
        return list(dataset.tensors)
    if hasattr(dataset, "__dict__") and not isinstance(dataset, Tensor):
        return list(islice(vars(dataset).values(), _MAX_ATTRIBUTES))
    return [dataset]


def _list_columns(dataset: Any) -> list[_Column]:
    """Return the attributes of `dataset` that have an item for each sample, and may identify it."""
    values, length = _list_attributes(dataset), len(dataset)
    columns = (column for value in values for column in _iter_columns(value) if len(column) == length)
    return list(islice(columns, _MAX_COLUMNS))


def _iter_columns(value: Any) -> Iterator[_Column]:
    pandas = sys.modules.get("pandas")
    if pandas and type(value) is pandas.DataFrame:
        for _, series in islice(value.items(), _MAX_COLUMNS):
            yield from _iter_columns(series)
    elif pandas and type(value) is pandas.Series:
        yield from _iter_columns(value.to_numpy() if len(value) <= _MAX_LIST_ITEMS else None)
    elif type(value) in (list, tuple):
        if value and _compute_key(value[0]) is not None:
            is_array = isinstance(_compute_key(value[0]), bytes)
            yield from [value] if len(value) <= (_MAX_TENSOR_ITEMS if is_array else _MAX_LIST_ITEMS) else ()
    elif (array := _view_as_array(value)) is not None and array.size and len(array) <= _MAX_ARRAY_ROWS:
        if array.dtype.kind in "OU":
            yield from _iter_columns(array.tolist() if len(array) <= _MAX_LIST_ITEMS else None)
        elif array.dtype.kind in "fiu":
            yield array


def _view_as_array(value: Any) -> np.ndarray | None:
    """Return a dense array or CPU tensor as an array. A memory map is excluded, since reading it is slow."""
    if type(value) is Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested:
        value = value.numpy(force=True) if value.dtype in _ARRAY_DTYPES else None
    return value if type(value) is np.ndarray and value.ndim else None


def _compute_key(item: Any) -> str | int | bytes | None:
    """Return what identifies an item of a list: a path, a text, an id, or some elements of an array."""
    if type(item) in (tuple, list, dict):
        item = next(iter(item.values() if type(item) is dict else item), None)
    if isinstance(item, (str, PurePath)):
        return str(item)
    if type(item) is int:
        return item
    if (array := _view_as_array(item)) is None or not array.size:
        return None
    return bytes(array.flat[:: 1 + array.size // _MAX_FILTER_ELEMENTS].tobytes())


def _find_items(items: list[Any], column: _Column) -> list[np.ndarray] | None:
    """Return the indices in `column` of each of `items`, or None if they are of another kind."""
    if isinstance(column, np.ndarray):
        first = items[0]
        is_comparable = isinstance(first, (np.ndarray, np.generic)) and first.dtype == column.dtype
        if not is_comparable or first.shape != column.shape[1:]:
            return None
        return [_find_row(np.asarray(item), column) for item in items]
    keys = [_compute_key(item) for item in items]
    key_set = set(keys)
    if type(keys[0]) is not type(_compute_key(column[0])):
        return None
    indices_by_key = defaultdict(list)
    for index, item in enumerate(column):
        if (key := _compute_key(item)) in key_set:
            indices_by_key[key].append(index)
    return [np.array(indices_by_key[key], int) for key in keys]


def _find_row(row: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the indices of the rows of `table` that equal `row` in its distinctive elements."""
    values = row.ravel()
    positions = np.flatnonzero((values != values[-1]) & (values == values))  # not padding, background or NaN
    candidates: Any = slice(None)
    for position in [*select_evenly(positions, _MAX_FILTER_ELEMENTS)] if len(positions) else [0]:
        is_equal = (
            table[candidates, *np.unravel_index(position, row.shape or 1)[: row.ndim]] == values[position]
        )
        candidates = np.flatnonzero(is_equal) if isinstance(candidates, slice) else candidates[is_equal]
        if not len(candidates):
            break
    return np.asarray(candidates)
