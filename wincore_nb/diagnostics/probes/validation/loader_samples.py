"""Identifies the samples that a DataLoader draws, without fetching them or keeping them alive."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType, GetSetDescriptorType, ModuleType
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils import data

from wincore_nb._torch.private_api import BaseDataLoaderIter
from wincore_nb._utils.frame_variables import iter_user_variables
from wincore_nb.diagnostics.probes.capture.trainers import is_trainer_evaluating
from wincore_nb.diagnostics.probes.data.loader_details import LoaderDetails
from wincore_nb.diagnostics.probes.data.split_names import TRAINING_NAME, VALIDATION_NAME, list_loader_names
from wincore_nb.diagnostics.probes.validation import dataset_contents
from wincore_nb.diagnostics.probes.validation.dataset_contents import (
    DatasetSelection,
    contains_indices,
    select_evenly,
)

type NamedSplit = Literal["validation", "unknown", "test", "training"]

_MAX_COMPARED_SAMPLES = 64
_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])")
_MAX_PARTS = 32
_MAX_KEYS = 128
_MIN_SHARED_FRACTION = 0.5  # a smaller overlap is a leak, which `train_eval_overlap` reports
_MAX_LOADER_SAMPLES = 2**24  # of an explicit list of indices


@dataclass(frozen=True, eq=False)
class LoaderSamples:
    """The samples of one loader.

    Attributes:
        split: What the names of the loader's variables indicate.
        source_id: The id of the innermost dataset, or of the storage of a TensorDataset.
        owner: A weak reference to that source or to an object that holds it, so that its id is not reused.
        source_length: The length of that dataset, which differs after it switches to another split.
        indices: The samples' indices in the dataset, or offsets in the storage. None if they are unknown.
        is_whole_source: Whether the samples are all those of that dataset.
        parts: The samples of each dataset of a ConcatDataset.
        get_selection: Returns the innermost dataset and the indices in it, or None if it is unknown or freed.
    """

    split: NamedSplit
    source_id: int = 0
    owner: weakref.ref[Any] | None = None
    source_length: int = 0
    indices: range | np.ndarray | None = None
    is_whole_source: bool = False
    parts: tuple[LoaderSamples, ...] = ()
    get_selection: Callable[[], DatasetSelection | None] = lambda: None

    @property
    def is_alive(self) -> bool:
        """Whether the source is known, and still exists."""
        return self.owner is not None and self.owner() is not None

    def is_drawn_from(self, other: LoaderSamples) -> bool | None:
        """Return whether the samples are mostly, or include all, those of `other`. None means unknown."""
        if any(map(self.is_drawn_from, other.parts)):
            return True
        is_same_source = (self.source_id, self.source_length) == (other.source_id, other.source_length)
        if not (is_same_source and self.is_alive and other.is_alive):
            return None
        if self.is_whole_source:
            return True
        if self.indices is None or other.indices is None:
            return None
        sample = select_evenly(self.indices, _MAX_COMPARED_SAMPLES)
        return bool(contains_indices(other.indices, sample).mean() > _MIN_SHARED_FRACTION)

    def is_copied_from(self, other: LoaderSamples) -> bool | None:
        """Return whether the samples mostly equal those of `other`, which has another source."""
        selection = self.get_selection()
        other_selection = other.get_selection()
        if selection and other_selection:
            with suppress(TypeError, IndexError, ValueError):  # a sampler's indices are not row numbers
                return dataset_contents.is_copied_from(selection, other_selection)
        return None

    def has_same_labels(self, other: LoaderSamples) -> bool:
        """Return whether both datasets hold the same sequence of labels for their first samples."""
        selection = self.get_selection()
        other_selection = other.get_selection()
        if selection and other_selection:
            with suppress(TypeError, IndexError, ValueError):
                return dataset_contents.has_same_labels(selection, other_selection)
        return False

    def has_held_out_attribute(self, other: LoaderSamples) -> bool:
        """Return whether a text attribute of the dataset names a held-out split, unlike that of `other`."""
        selection = self.get_selection()
        other_selection = other.get_selection()
        if not (selection and other_selection):
            return False
        words = dataset_contents.list_distinguishing_words(selection.dataset, other_selection.dataset)
        return classify_split(words) in ("validation", "test")

    def has_same_count(self, other: LoaderSamples) -> bool:
        """Return whether both loaders are known to draw the same number of samples."""
        return not (self.indices is None or other.indices is None) and len(self.indices) == len(other.indices)


def identify_samples(loader: LoaderDetails) -> LoaderSamples:
    """Describe the samples of `loader`, as far as torch's own samplers and datasets reveal them."""
    split = classify_split([*list_loader_names(loader.index_sampler), *_list_keys(loader.index_sampler)])
    dataset = loader.dataset
    if split == "unknown" and is_trainer_evaluating():
        split = "validation"
    if split == "unknown" and loader.order != "custom" and not hasattr(loader.sampler, "indices"):
        split = classify_split([name for name, value in iter_user_variables() if value is dataset])
    if split == "unknown":  # as in `for batch in data.val_dataloader()`
        names = (site.code.co_name for site in loader.stacks.creation[:1])
        split = classify_split([name for name in names if "loader" in name.lower()])
    try:
        if isinstance(dataset, data.IterableDataset):
            return LoaderSamples(split, id(dataset), weakref.ref(dataset), is_whole_source=True)
        return _resolve_samples(split, dataset, _list_sampler_indices(loader.sampler), loader.index_sampler)
    except (TypeError, IndexError, RuntimeError, AttributeError):  # no length, or a sparse tensor or an array
        return LoaderSamples(split)


def _resolve_samples(
    split: NamedSplit, dataset: Any, indices: range | np.ndarray | None, holder: Any
) -> LoaderSamples:
    """Follow `indices` into `dataset` to their source. `holder` is an object that keeps `dataset` alive."""
    if isinstance(dataset, data.Subset):
        inner_indices = _convert_indices(dataset.indices)
        if inner_indices is not None and indices is not None:
            inner_indices = _select_indices(inner_indices, indices)
        elif indices is None:  # a custom sampler may draw only a part of the subset
            return LoaderSamples(split, id(dataset), weakref.ref(dataset), len(dataset))
        return _resolve_samples(split, dataset.dataset, inner_indices, dataset)
    if (wrapped := _find_wrapped_dataset(dataset)) is not None:
        return _resolve_samples(split, wrapped, indices, dataset)
    samples = _describe_source(split, dataset, indices, holder)
    if indices is None:
        return samples
    get_dataset = _reference_dataset(dataset, holder)
    return replace(
        samples,
        get_selection=lambda: None if (each := get_dataset()) is None else DatasetSelection(each, indices),
    )


def _find_wrapped_dataset(dataset: Any) -> Any:
    """Return the one dataset of the same length that `dataset` holds, as a transform does, or else None."""
    inner = [each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, data.Dataset)]
    is_wrapper = len(inner) == 1 and hasattr(inner[0], "__len__") and len(inner[0]) == len(dataset)
    return inner[0] if is_wrapper and inner[0] is not dataset else None


def _reference_dataset(dataset: Any, holder: Any) -> Callable[[], Any]:
    """Return a weak reference to `dataset`. A list allows none, so it is reached through `holder`."""
    if type(dataset).__weakrefoffset__:
        return weakref.ref(dataset)
    get_holder, dataset_id = weakref.ref(holder), id(dataset)

    def get_dataset() -> Any:
        owner = getattr(get_holder(), "sampler", get_holder())
        return next(
            (each for each in getattr(owner, "__dict__", {}).values() if id(each) == dataset_id), None
        )

    return get_dataset


def _describe_source(
    split: NamedSplit, dataset: Any, indices: range | np.ndarray | None, holder: Any
) -> LoaderSamples:
    length = len(dataset)
    is_whole = isinstance(indices, range) and indices == range(length)
    if type(dataset) is data.TensorDataset and (stride := (tensor := dataset.tensors[0]).stride(0)):
        offsets = range(start := int(tensor.storage_offset()), start + stride * length, stride)
        storage = tensor.untyped_storage()
        selected = None if indices is None else _select_indices(offsets, indices)
        is_whole &= tensor.nbytes >= storage.nbytes()
        return LoaderSamples(split, id(storage), weakref.ref(storage), 0, selected, is_whole)
    parts: tuple[LoaderSamples, ...] = ()
    if is_whole and isinstance(dataset, data.ConcatDataset):
        sized_parts: list[Any] = dataset.datasets[:_MAX_PARTS]
        parts = tuple(_resolve_samples(split, each, range(len(each)), dataset) for each in sized_parts)
    owner = weakref.ref(dataset if type(dataset).__weakrefoffset__ else holder)
    return LoaderSamples(split, id(dataset), owner, length, indices, is_whole, parts)


def _list_keys(index_sampler: Any) -> list[str]:
    """Return the keys under which a dict, or the attributes of an object, hold the sampler's DataLoader."""
    keys = []
    for _, value in iter_user_variables():
        items = value if type(value) is dict else get_instance_attributes(value)
        if len(items) <= _MAX_KEYS:
            keys += [
                key
                for key, item in list(items.items())
                if type(key) is str
                and issubclass(type(item), data.DataLoader)
                and item._index_sampler is index_sampler
            ]
    return keys


def get_instance_attributes(value: object) -> dict[str, Any]:
    """Return the attributes of an instance, without running any code of its class."""
    value_type = type(value)
    if value_type.__dictoffset__ and not issubclass(value_type, (type, ModuleType, FunctionType, Tensor)):
        descriptors = (vars(each).get("__dict__") for each in value_type.__mro__)
        if type(descriptor := next(filter(None, descriptors), None)) is GetSetDescriptorType:
            return dict(descriptor.__get__(value))
    return {}


def classify_split(names: list[str]) -> NamedSplit:
    """Return the split that an object's names indicate. "train_eval" is training; "train_val" is unknown."""
    names = [_CAMEL_CASE_BOUNDARY.sub("_", name) for name in names]
    training_names = [name for name in names if TRAINING_NAME.search(name)]
    if any(not VALIDATION_NAME.search(name.lower().replace("eval", "")) for name in training_names):
        return "training"
    other_names = [name for name in names if VALIDATION_NAME.search(name) and name not in training_names]
    if any("test" in name.lower() for name in other_names):
        return "test"
    return "validation" if other_names else "unknown"


def count_first_batch(iterator: BaseDataLoaderIter) -> int | None:
    """Return the size of a loader's first batch, or None unless torch's samplers determine it."""
    batch_sampler: Any = iterator._index_sampler
    sampler = batch_sampler.sampler if type(batch_sampler) is data.BatchSampler else None
    if isinstance(sampler, (data.SequentialSampler, data.RandomSampler)):
        return min(int(batch_sampler.batch_size), len(sampler))
    return None


def _list_sampler_indices(sampler: Any) -> range | np.ndarray | None:
    if isinstance(sampler, (data.SequentialSampler, data.RandomSampler)):
        return range(len(sampler.data_source))
    if isinstance(sampler, data.DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if isinstance(sampler, data.WeightedRandomSampler):
        return _convert_indices(sampler.weights.nonzero().flatten()) if sampler.weights.is_cpu else None
    return _convert_indices(sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler)


def _convert_indices(indices: Any) -> range | np.ndarray | None:
    """Return a copy of a flat sequence of integers, or None for anything else."""
    if isinstance(indices, range):
        return indices
    if isinstance(indices, Tensor) and indices.is_cpu:
        indices = indices.numpy(force=True)
    if not isinstance(indices, (list, tuple, np.ndarray)) or not 0 < len(indices) <= _MAX_LOADER_SAMPLES:
        return None
    return np.array(indices) if isinstance(indices[0], (int, np.integer)) else None


def _select_indices(values: range | np.ndarray, indices: range | np.ndarray) -> range | np.ndarray:
    if isinstance(indices, range) and indices == range(len(values)):
        return values
    if isinstance(values, range):
        return values.start + values.step * np.asarray(indices)
    return np.asarray(values[np.asarray(indices)])
