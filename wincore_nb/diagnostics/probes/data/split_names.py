"""Tells which split evaluated data belongs to, from the names of the variables that hold it.

Evaluating on the training set is correct, and behaves exactly like a validation set that was built from it.
Only the names tell them apart. They are matched, and never stored.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from itertools import groupby
from traceback import walk_stack
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import DataLoader

from wincore_nb._utils.frame_variables import iter_user_variables
from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor

_MAX_SPLIT_COUNT = 8  # in a dict of DataLoaders

type Split = Literal["training", "validation", "unknown"]

TRAINING_NAME = re.compile(r"train|(^x?|_)trn?($|_)", re.IGNORECASE)
VALIDATION_NAME = re.compile(r"(^x?|_)(val(?!ue)|eval|test|h[eo]ld_?out|(dev|va|te)($|_))", re.IGNORECASE)
_FRAMEWORK_VALIDATION_FUNCTIONS = ("evaluation_loop", "_evaluation_step")  # Hugging Face Trainer; Lightning


def classify_names(names: Iterable[str]) -> Split:
    """Return the split that the names of one object indicate. A function's parameter may misname it."""
    names = list(names)
    if any(map(TRAINING_NAME.search, names)):
        return "training"
    return "validation" if any(map(VALIDATION_NAME.search, names)) else "unknown"


def list_loader_names(index_sampler: Any) -> list[str]:
    """Return the names of the user's variables that hold the DataLoader that has `index_sampler`."""
    return [
        name
        for name, value in iter_user_variables()
        if issubclass(type(value), DataLoader) and value._index_sampler is index_sampler
    ]


def classify_loader(index_sampler: Any) -> Split:
    """Return the split of the DataLoader that has `index_sampler`."""
    split = classify_names(list_loader_names(index_sampler))
    function_names = (frame.f_code.co_name for frame, _ in walk_stack(sys._getframe()))
    if split == "unknown" and any(name in _FRAMEWORK_VALIDATION_FUNCTIONS for name in function_names):
        return "validation"
    return split


def classify_tensor(tensor: Tensor) -> Split:
    """Return the split of the smallest variable with a telling name whose memory includes `tensor`."""
    splits = map(classify_names, list_owner_names(tensor))
    return next((each for each in splits if each != "unknown"), "unknown")


def list_owner_names(tensor: Tensor) -> list[list[str]]:
    """Return the names of the variables whose memory includes `tensor`, grouped by size, smallest first."""
    start, end = _get_address_range(tensor)
    owners = []
    for name, value in iter_user_variables():
        if is_batch_tensor(value) and value.device == tensor.device:
            value_start, value_end = _get_address_range(value)
            if value_start <= start and end <= value_end:
                owners.append((value_end - value_start, name))
    return [[name for _, name in group] for _, group in groupby(sorted(owners), key=lambda owner: owner[0])]


def is_validation_source(index_sampler: Any, dataset: Any) -> bool:
    """Return whether a DataLoader's dict key, or the variable of its dataset, names it as validation data."""
    names = []
    for name, value in iter_user_variables():
        if value is dataset:
            names.append(name)
        elif type(value) is dict and len(value) <= _MAX_SPLIT_COUNT:
            names += [
                key
                for key, item in value.items()
                if type(key) is str
                and issubclass(type(item), DataLoader)
                and item._index_sampler is index_sampler
            ]
    return classify_names(names) == "validation"


def _get_address_range(tensor: Tensor) -> tuple[int, int]:
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last_offset * tensor.element_size()
