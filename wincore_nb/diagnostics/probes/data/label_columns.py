"""Finds all labels of a dataset, to tell sorted or imbalanced classes from constant labels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from wincore_nb._utils.frame_variables import iter_user_variables
from wincore_nb._utils.integers import ceil_div
from wincore_nb.diagnostics.probes.data.host_copies import Array, convert_to_array
from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor

_MAX_LABELS = 100_000  # evenly spaced
_MAX_CANDIDATES = 16


class LabelColumn(NamedTuple):
    """A summary of a dataset's labels.

    Attributes:
        class_count: The number of distinct labels.
        observed_fraction: The fraction of labels that equal the only one observed in the batches.
        is_sorted: Whether each class is contiguous, and the observed label is the first.
        first_change_index: The index of the first label that differs from the observed one.
    """

    class_count: int
    observed_fraction: float
    is_sorted: bool
    first_change_index: int


def find_label_column(observed_label: float, target: Tensor, dataset: Any) -> LabelColumn | None:
    """Return the host array that most likely holds the labels, or None if none contains `observed_label`.

    Args:
        observed_label: The value of every label so far.
        target: The current batch's labels, which may be a view of all labels.
        dataset: The DataLoader's dataset, or None to search the variables of the user's code.
    """
    if dataset is not None:
        columns = _list_dataset_columns(dataset)
    else:
        variables = (value for _, value in iter_user_variables() if type(value) in (Tensor, np.ndarray))
        candidates = variables if target._base is None or not target.is_cpu else [target._base]
        columns = [column for column in _select_columns(candidates) if len(column) > 2 * len(target)]
    summaries = [_summarize_column(column, observed_label) for column in columns]
    # Indices and sample weights contain the label too, but seldom.
    matches = [each for each in summaries if each and each.observed_fraction]
    return max(matches, key=lambda each: (each.class_count > 1, each.observed_fraction), default=None)


def _list_dataset_columns(dataset: Any) -> list[Array]:
    if type(dataset) is Subset:
        columns = _list_dataset_columns(dataset.dataset)
        return [
            column[np.asarray(dataset.indices)] for column in columns if len(column) > max(dataset.indices)
        ]
    attributes = getattr(dataset, "__dict__", {})
    return _select_columns((*attributes.get("tensors", ()), *attributes.values()))


def _select_columns(values: Iterable[Any]) -> list[Array]:
    """Return the tensors, arrays and lists in `values` that have one number per sample, as arrays."""
    columns: list[Array] = []
    for value in values:
        if type(value) is list and value and type(value[0]) is int and type(value[-1]) is int:
            columns.append(np.asarray(value))
        elif is_batch_tensor(value) and value.is_cpu and value.numel() == len(value):
            columns.append(convert_to_array(value).ravel())
        elif type(value) is np.ndarray and value.dtype.kind in "biuf" and value.shape[:1] == (value.size,):
            columns.append(value.ravel())
        if len(columns) == _MAX_CANDIDATES:
            break
    return [column for column in columns if len(column) and column.dtype.kind in "biuf"]


def _summarize_column(column: Array, observed_label: float) -> LabelColumn | None:
    labels = column[:: ceil_div(len(column), _MAX_LABELS)]
    class_count = len(np.unique(labels))
    if class_count > max(1, len(labels) // 2):
        return None
    is_sorted = np.count_nonzero(labels[1:] != labels[:-1]) < class_count and labels[0] == observed_label
    is_observed = column == observed_label
    return LabelColumn(class_count, float(is_observed.mean()), bool(is_sorted), int(is_observed.argmin()))
