"""Supplies batches for trials: a few samples kept in memory, or batches from a copy of the user's loader."""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from wincore_nb._torch.tensor_layout import is_dense
from wincore_nb._torch.tensor_tree import list_tensors, map_tensors
from wincore_nb.memory import Prefetcher, recommended_dataloader_kwargs
from wincore_nb.memory.loader_timing import LoadTimer
from wincore_nb.memory.loaders import NotebookDataLoader, has_custom_iteration
from wincore_nb.tune.errors import TuneError
from wincore_nb.tune.resident_loader import ResidentLoader, ResidentSamples

_SAMPLE_BATCH_COUNT = 3
_MAX_PREFETCHED_BATCHES = 4  # by a wrapper of the DataLoader


def get_data_loader(loader: Any) -> DataLoader[Any] | None:
    """Return `loader`, or the loader inside a `Prefetcher`, if that is a DataLoader."""
    data_loader = loader.loader if isinstance(loader, Prefetcher) else loader
    return data_loader if isinstance(data_loader, DataLoader) else None


def copy_loader(loader: Any) -> Any:
    """Return a shallow copy of `loader` that starts its own workers.

    The user's persistent workers have a position and an RNG state, which trials must not advance.
    """
    if isinstance(loader, Prefetcher):
        (loader := copy.copy(loader)).loader = copy_loader(loader.loader)
    elif isinstance(loader, DataLoader):
        (loader := copy.copy(loader))._iterator = None
    return loader


def get_length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def get_batch_size(loader: Any) -> int | None:
    data_loader = get_data_loader(loader)
    return None if data_loader is None else data_loader.batch_size


def count_batch_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in list_tensors(batch))


def list_shapes(batch: Any) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in list_tensors(batch)]


def are_batches_equal(first: Any, second: Any, compares_values: bool = True) -> bool:
    """Return whether the tensors of two batches match in shape, dtype and, up to rounding, value."""
    if list_shapes(first) != list_shapes(second):
        return False
    return not compares_values or all(
        a.layout is not torch.strided or torch.allclose(a.cpu(), b.cpu(), 1e-3, 1e-5, equal_nan=True)
        for a, b in zip(list_tensors(first), list_tensors(second), strict=True)
    )


def copy_batch(batch: Any, pin: bool = False) -> Any:
    """Clone the tensors of `batch`. A CPU tensor is pinned if `pin` is true or the original is pinned."""

    def clone_tensor(tensor: Tensor) -> Tensor:
        return (
            tensor.clone().pin_memory() if tensor.is_cpu and (pin or tensor.is_pinned()) else tensor.clone()
        )

    return map_tensors(clone_tensor, batch)


def copy_and_track_batch(batch: Any) -> tuple[Any, Callable[[], bool]]:
    """Return a copy of `batch`, and a function that returns whether its tensors were modified in place."""
    tensors = list_tensors(batch_copy := copy_batch(batch))
    versions = [tensor._version for tensor in tensors]

    def is_modified() -> bool:
        return versions != [tensor._version for tensor in tensors] or not all(
            torch.equal(
                tensor, original
            )  # a write through `.data` or `.numpy()` leaves the version unchanged
            for tensor, original in zip(tensors, list_tensors(batch), strict=True)
            if is_dense(original) and tensor.device == original.device
        )

    return batch_copy, is_modified


def load_first_batches(loader: Iterable[Any], after_batch: Callable[[], object]) -> tuple[list[Any], float]:
    """Load the sample batches, calling `after_batch` after each.

    Returns:
        Copies of the first few batches, without the last one loaded, which may be incomplete; and the
        fraction of the loading time that was CPU time.
    """
    source, timer, batches = copy_loader(loader), None, []
    if (data_loader := get_data_loader(source)) is not None and not has_custom_iteration(data_loader):
        timed_batches = (timer := LoadTimer(data_loader)).iterate_batches(data_loader)
        source = timed_batches if data_loader is source else Prefetcher(timed_batches, source.device)
    for batch in islice(source, _SAMPLE_BATCH_COUNT + 1):
        batches.append(copy_batch(batch))
        after_batch()
    if not batches:
        raise TuneError("loader yielded no batch. Check its dataset, batch_size and drop_last.")
    return batches[:-1] or batches, timer.cpu_fraction if timer else 1.0


def resize_batch(batch: Any, old_size: int, new_size: int) -> Any:
    """Repeat the rows of each tensor that has `old_size` rows until it has `new_size`."""

    def repeat_rows(tensor: Tensor) -> Tensor:
        return tensor[torch.arange(new_size) % old_size] if tensor.shape[:1] == (old_size,) else tensor

    return map_tensors(repeat_rows, batch)


def select_calling_convention(step: Callable[..., Any], batch: Any) -> Callable[[Any], Any]:
    """Return a function that calls `step` with a batch like `batch`.

    The convention is `step(batch)`, `step(*batch)` or `step(**batch)`, whichever matches the signature
    first.
    """
    signature = inspect.signature(step)

    def call_unpacked(function: Callable[..., Any], batch: Any) -> Any:
        __tracebackhide__ = True
        return function(**batch) if isinstance(batch, Mapping) else function(*batch)

    with suppress(TypeError):
        signature.bind(batch)
        return step
    if isinstance(batch, (list, tuple, Mapping)):
        with suppress(TypeError):
            call_unpacked(signature.bind, batch)
            return partial(call_unpacked, step)
    raise TuneError(
        f"step has the signature {signature}, but must take one batch, as step(batch), step(*batch) or "
        "step(**batch). Define it as `def step(batch):`, or pass a lambda."
    )


class WorkerPoolCache:
    """Keeps what takes seconds to create: the workers of the last two loaders timed, and resident samples."""

    def __init__(self, batch_bytes: int) -> None:
        self._batch_bytes = batch_bytes
        self._pools: dict[str, tuple[Any, Any]] = {}  # the iterator, and its workers' dataset state
        self._samples: dict[str, ResidentSamples] = {}

    @property
    def has_workers(self) -> bool:
        return bool(self._pools)

    @contextmanager
    def reuse_workers(self, loader: Any, settings_key: str) -> Iterator[None]:
        """Attach the workers cached under `settings_key` to `loader`, and cache its workers on exit."""
        if isinstance(loader, ResidentLoader):
            loader.samples = self._samples.setdefault(settings_key, loader.samples)
            loader.load_samples()
        data_loader = get_data_loader(loader)
        if data_loader is None or not data_loader.num_workers:
            yield
            return
        data_loader._iterator, state = self._pools.pop(settings_key, (None, None))
        if isinstance(data_loader, NotebookDataLoader):
            data_loader._worker_state = state
        if data_loader._iterator is None:
            reason = recommended_dataloader_kwargs(self._batch_bytes or None).reason
            self._pools = {} if is_memory_limited(reason) else dict(list(self._pools.items())[-1:])
        try:
            yield
            if data_loader._iterator is not None:
                self._pools[settings_key] = data_loader._iterator, getattr(data_loader, "_worker_state", None)
        finally:
            data_loader._iterator = None

    def close(self) -> None:
        self._pools.clear()
        self._samples.clear()


def is_memory_limited(reason: str) -> bool:
    """Return whether a worker plan's `reason` names memory, not CPU cores, as the limit."""
    return "is free" in reason


class RepeatingBatchIterator(Iterator[Any]):
    """Iterates over a loader for unlimited epochs.

    `close` releases the workers even if references to this object remain.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._batches: Iterator[Any] = iter(())

    def __next__(self) -> Any:
        for _ in range(2):
            for batch in self._batches:
                return batch
            self.restart_epoch()
        raise TuneError("loader yielded no batch in its second epoch. Pass one that can be iterated again.")

    def restart_epoch(self) -> None:
        self._batches = iter(())  # release the old iterator first, so that its workers exit
        self._batches = iter(self._loader)

    def finish_epoch(self) -> None:
        """Receive the batches that persistent workers have been asked for, so that they become idle."""
        data_loader = get_data_loader(self._loader)
        if data_loader is not None and data_loader._iterator is not None:
            data_loader._iterator._sampler_iter = iter(())
            # A subclass of DataLoader may continue with another epoch.
            max_count = data_loader.num_workers * (data_loader.prefetch_factor or 1) + _MAX_PREFETCHED_BATCHES
            deque(islice(self._batches, max_count), maxlen=0)

    def close(self) -> None:
        self._loader, self._batches = (), iter(())
