"""Keeps a small dataset in device memory, and gathers each batch there with one kernel per tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain, islice
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from wincore_nb import hardware
from wincore_nb._torch.private_api import tree_flatten, tree_unflatten
from wincore_nb._torch.rng_state import preserve_rng_state
from wincore_nb._torch.tensor_tree import map_tensors
from wincore_nb.cache.change_detection import ChangeDetector
from wincore_nb.cache.dataset_inputs import DatasetInputs, SampleFetcher, fetch_samples, record_dataset_inputs
from wincore_nb.cache.input_recorder import UnverifiableError
from wincore_nb.memory.dataset_state import DatasetState, read_dataset_state
from wincore_nb.memory.loaders import has_custom_iteration
from wincore_nb.memory.worker_setup import read_host_rng_state
from wincore_nb.results.formatting import format_size
from wincore_nb.tune.dataset_graph import DatasetGraph

_MAX_FREE_MEMORY_FRACTION = 0.25
_MAX_HASHED_BYTES = 8 * 2**30  # of one tensor or memory map, which is hashed at every epoch
_BATCHES_PER_TRANSFER = 1024  # the indices of this many batches are copied to the device together
_TORCH_SAMPLER_MODULES = ("torch.utils.data.sampler", "torch.utils.data.distributed")


class NotResidentError(Exception):
    """A copy of the samples in device memory would not fit, or would change the training data."""


@dataclass
class ResidentSamples:
    """All samples of a dataset, collated into one batch.

    Attributes:
        state: The state of the dataset when they were loaded, or None before that.
        inputs: The files that loading them read.
        tensors: The leaves of the batch. There are none if the dataset cannot be resident.
        spec: The structure of the batch.
        reason: Why there are no `tensors`.
    """

    state: DatasetState | None = None
    inputs: DatasetInputs = field(default_factory=DatasetInputs)
    tensors: list[Tensor] = field(default_factory=list)
    spec: Any = None
    reason: str = "no epoch has started"


class ResidentLoader:
    """Yields the batches of a DataLoader, in its order, from a copy of the dataset on `device`.

    The first epoch loads every sample, and so does any epoch before which the dataset or one of its files
    has changed. During an epoch, a batch is read from the dataset if its files have changed, an attribute of
    the dataset has been assigned, or one of its tensors has been modified. If loading is random or has
    inputs that cannot be checked, the samples are not tensors of one shape, or they need over a quarter of
    the free memory, the batches come from `loader` itself, and `reason` says why.

    Args:
        loader: A DataLoader. Its attributes, such as `dataset` and `sampler`, are forwarded.
        device: The device of the batches.

    Raises:
        TypeError: `loader` is not a DataLoader.
    """

    def __init__(self, loader: DataLoader[Any] | ResidentLoader, device: torch.device | str | int) -> None:
        self.loader: DataLoader[Any] = loader.loader if isinstance(loader, ResidentLoader) else loader
        if not isinstance(self.loader, DataLoader):
            raise TypeError(f"loader must be a DataLoader, got {type(loader).__name__}.")
        self.device, self.samples = torch.device(device), ResidentSamples()

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def reason(self) -> str:
        """An explanation of whether the dataset is resident."""
        if size := sum(tensor.nbytes for tensor in self.samples.tensors):
            return f"The dataset takes {format_size(size)} on {self.device}."
        return f"The dataset is not resident: {self.samples.reason}."

    def __iter__(self) -> Iterator[Any]:
        self.load_samples()
        if not self.samples.tensors:
            return map(self._move_to_device, self.loader)
        # A DataLoader draws this seed for its workers at each epoch, before its sampler draws one.
        torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        detector = DatasetGraph(self.loader).create_change_detector()
        return self._gather_batches(replace(self.samples), detector)  # another iterator may load them again

    def load_samples(self) -> None:
        """Copy the dataset to the device, unless it and its files are unchanged since the last call."""
        samples, loader = self.samples, self.loader
        if _read_state(loader).matches(samples.state) and samples.inputs.is_current():
            return
        samples.state, samples.inputs, samples.tensors = None, DatasetInputs(), []
        try:
            samples.tensors, samples.spec, samples.inputs = _load_dataset(loader, self.device)
        except NotResidentError as error:
            samples.reason = str(error)
        samples.state = _read_state(loader)

    def _move_to_device(self, batch: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self.device), batch)

    def _gather_batches(self, samples: ResidentSamples, detector: ChangeDetector) -> Iterator[Any]:
        index_lists, sample_count = iter(self.loader.batch_sampler or ()), len(samples.tensors[0])
        while group := list(islice(index_lists, _BATCHES_PER_TRANSFER)):
            indices = np.fromiter(chain.from_iterable(group), np.int64)
            if not -sample_count <= indices.min() <= indices.max() < sample_count:
                raise IndexError(f"The sampler yielded an index outside the {sample_count} samples.")
            on_device = torch.from_numpy(indices % sample_count).to(self.device)
            for index_list, rows in zip(group, on_device.split(list(map(len, group))), strict=True):
                if detector.is_unchanged() and samples.inputs.are_samples_current(index_list):
                    yield tree_unflatten(
                        [each.index_select(0, rows) for each in samples.tensors], samples.spec
                    )
                else:
                    yield self._move_to_device(
                        default_collate(fetch_samples(self.loader.dataset, index_list))
                    )


def _read_state(loader: DataLoader[Any]) -> DatasetState:
    return read_dataset_state(loader, max_hashed_bytes=_MAX_HASHED_BYTES)


def estimate_load_s(loader: DataLoader[Any], device: torch.device) -> float:
    """Return the time that a `ResidentLoader` would take to load every sample.

    Raises:
        NotResidentError: The dataset cannot be resident.
    """
    _load_first_batch(loader, device)
    if _get_stacked_tensors(loader.dataset):
        return 0.0
    durations_s: list[float] = []

    def time_first_batch(fetch: SampleFetcher) -> None:
        start_s = perf_counter()
        next(_iter_flat_batches(loader, fetch))
        durations_s.append(perf_counter() - start_s)

    with _reject_unverifiable_inputs():
        record_dataset_inputs(loader.dataset, time_first_batch)
    sample_count = len(loader.dataset)  # type: ignore[arg-type]
    return durations_s[0] * math.ceil(sample_count / (loader.batch_size or 1))


@contextmanager
def _reject_random_loading() -> Iterator[None]:
    """Raise NotResidentError if the block draws from a global random generator, which is then restored."""
    with preserve_rng_state():
        before = read_host_rng_state()
        yield
        if read_host_rng_state() != before:
            raise NotResidentError("loading draws random numbers, as data augmentation does")


def _load_first_batch(loader: DataLoader[Any], device: torch.device) -> tuple[list[Tensor], Any]:
    """Return the flattened first batch of the dataset, after checking that all of it can be resident.

    Raises:
        NotResidentError: It cannot.
    """
    if has_custom_iteration(loader) or isinstance(loader.dataset, IterableDataset):
        raise NotResidentError("the loader does not read its samples by index")
    if loader.batch_size is None or loader.collate_fn is not default_collate or loader.worker_init_fn:
        raise NotResidentError("the loader has its own batch_sampler, collate_fn or worker_init_fn")
    if type(loader.sampler).__module__ not in _TORCH_SAMPLER_MODULES:
        raise NotResidentError("the loader has its own sampler")
    if (state := _read_state(loader)).generators:
        raise NotResidentError("the dataset has its own random generator")
    if state.digest is None:
        raise NotResidentError("the dataset cannot be checked for changes")
    if not hasattr(loader.dataset, "__len__") or not len(loader.dataset):
        raise NotResidentError("the dataset has no length")
    with _reject_random_loading():
        leaves, spec = next(_iter_flat_batches(loader, partial(fetch_samples, loader.dataset)))
        repeated, repeated_spec = next(_iter_flat_batches(loader, partial(_fetch_separately, loader.dataset)))
    if spec != repeated_spec or not all(
        torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(leaves, repeated, strict=True)
    ):
        raise NotResidentError("a sample differs each time that it is loaded, or depends on its batch")
    needed_bytes = len(loader.dataset) * sum(leaf[0].nbytes for leaf in leaves)
    if needed_bytes > _MAX_FREE_MEMORY_FRACTION * _get_free_bytes(device):
        raise NotResidentError(f"its {format_size(needed_bytes)} are over a quarter of the free memory")
    return leaves, spec


def _get_stacked_tensors(dataset: Any) -> list[Tensor] | None:
    """Return the tensors whose rows are the samples of `dataset`, if it consists of such tensors."""
    if type(dataset) is Subset and (tensors := _get_stacked_tensors(dataset.dataset)):
        return [tensor[torch.as_tensor(dataset.indices)] for tensor in tensors]
    return list(dataset.tensors) if type(dataset) is TensorDataset else None


@_reject_random_loading()
def _load_dataset(loader: DataLoader[Any], device: torch.device) -> tuple[list[Tensor], Any, DatasetInputs]:
    """Return the leaves and the structure of one batch that holds every sample, and the files read."""
    first_leaves, spec = _load_first_batch(loader, device)
    if stacked := _get_stacked_tensors(loader.dataset):
        return [tensor.to(device) for tensor in stacked], spec, DatasetInputs()
    sample_count = len(loader.dataset)  # type: ignore[arg-type]
    tensors = [leaf.new_empty((sample_count, *leaf.shape[1:]), device=device) for leaf in first_leaves]
    layout = [(leaf.shape[1:], leaf.dtype) for leaf in first_leaves]

    def copy_samples(fetch: SampleFetcher) -> None:
        start = 0
        for leaves, batch_spec in _iter_flat_batches(loader, fetch):
            if batch_spec != spec or [(leaf.shape[1:], leaf.dtype) for leaf in leaves] != layout:
                raise NotResidentError("its samples differ in shape or type")
            for tensor, leaf in zip(tensors, leaves, strict=True):
                tensor[start : start + len(leaf)] = leaf
            start += len(leaves[0])

    with _reject_unverifiable_inputs():
        return tensors, spec, record_dataset_inputs(loader.dataset, copy_samples)


@contextmanager
def _reject_unverifiable_inputs() -> Iterator[None]:
    try:
        yield
    except UnverifiableError as error:
        raise NotResidentError(str(error).partition(". ")[0]) from error  # the rest is advice for DiskCache


def _fetch_separately(dataset: Any, indices: list[int]) -> list[Any]:
    return [fetch_samples(dataset, [index])[0] for index in indices]


def _iter_flat_batches(loader: DataLoader[Any], fetch: SampleFetcher) -> Iterator[tuple[list[Tensor], Any]]:
    """Load the dataset in index order, in this process."""
    for indices in batched(range(len(loader.dataset)), loader.batch_size or 1):  # type: ignore[arg-type]
        try:
            leaves, spec = tree_flatten(default_collate(fetch(list(indices))))
        except Exception as error:  # the loader raises it too, if it occurs in its order and workers
            raise NotResidentError(f"loading it in index order raises {type(error).__name__}") from error
        if not all(type(leaf) is Tensor and not (leaf.is_sparse or leaf.requires_grad) for leaf in leaves):
            raise NotResidentError("a batch holds values other than plain tensors")
        yield leaves, spec


def _get_free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        used_bytes, total_bytes = hardware.get_ram_bytes()
        return total_bytes - used_bytes
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = int(torch.cuda.get_per_process_memory_fraction(device.index) * total_bytes)
    usable_bytes = min(allowed_bytes, free_bytes + torch.cuda.memory_reserved(device))
    return usable_bytes - torch.cuda.memory_allocated(device)
