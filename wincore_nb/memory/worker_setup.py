"""Runs inside a DataLoader worker, so that workers repeat neither samples nor random draws."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, is_dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from wincore_nb._torch import rng_state
from wincore_nb._torch.private_api import MapDatasetFetcher, loader_worker
from wincore_nb.memory.dataset_state import hash_samples, read_worker_state
from wincore_nb.memory.module_settings import ModuleSetting, apply_module_settings, check_module_data


@dataclass(frozen=True)
class EpochSeed:
    """Sent on a persistent worker's index queue before an epoch."""

    base_seed: int


@dataclass(frozen=True)
class WorkerOptions:
    """What the parent process sends to each worker in addition to torch's arguments.

    Attributes:
        generators: The dataset's own generators, each of which gets a separate stream in each worker.
        module_settings: The values to assign in a worker that imports the user's modules again.
        default_dtype: The parent's default dtype, or None to leave the worker's unchanged.
        rejects_mutation: Whether to raise if loading modifies a map-style dataset or `collate_fn`.
        sample_digests: A shared tensor in which each worker stores the digest of its first samples.
    """

    generators: Sequence[Any] = ()
    module_settings: Sequence[ModuleSetting] = ()
    default_dtype: torch.dtype | None = None
    rejects_mutation: bool = False
    sample_digests: torch.Tensor | None = None


class WorkerSetup:
    """Wraps one worker's `worker_init_fn`, `collate_fn` and index queue.

    Args:
        arguments: The arguments of torch's `_worker_loop`, by name.
        options: The parent's options.
    """

    def __init__(self, arguments: dict[str, Any], options: WorkerOptions) -> None:
        self._options, self._auto_collation = options, arguments["auto_collation"]
        self._init_fn: Callable[[int], object] | None = arguments["init_fn"]
        self._collate_fn, self._index_queue = arguments["collate_fn"], arguments["index_queue"]
        generators = [_read_global(each) if isinstance(each, str) else each for each in options.generators]
        # A global that the parent assigned after the import may be something else here.
        self._generators = [
            (each, rng_state.get_generator_state(each))
            for each in generators
            if isinstance(each, rng_state.GENERATOR_TYPES)
        ]
        self._sharding_check: _ShardingCheck | None = None
        self._mutation_check: _MutationCheck | None = None
        self._indices: Any = None
        self.overrides = {
            "init_fn": self._initialize_worker,
            "collate_fn": self._collate_samples,
            "index_queue": self,
        }

    def get(self, timeout: float) -> Any:
        """Return the next message of the index queue, after applying any `EpochSeed` that precedes it."""
        while isinstance(message := self._index_queue.get(timeout=timeout), EpochSeed):
            self._seed_epoch(message.base_seed)
        if isinstance(message, tuple):
            _, self._indices = message
        return message

    def _initialize_worker(self, worker_id: int) -> None:
        info: Any = loader_worker.get_worker_info()
        apply_module_settings(self._options.module_settings)
        if self._options.default_dtype is not None:
            torch.set_default_dtype(self._options.default_dtype)
        self._seed_generators(info.seed)
        is_iterable = isinstance(info.dataset, IterableDataset)
        if is_iterable and info.num_workers > 1:
            loader_worker._worker_info = self._sharding_check = _ShardingCheck(info)
        if self._init_fn is None:
            check_module_data(self._options.module_settings)
        else:  # it may give each worker its own data
            self._init_fn(worker_id)
            if self._sharding_check is not None:
                self._sharding_check.read_names &= {"dataset"}  # it may read the others only to set seeds
        if self._options.rejects_mutation and worker_id == 0 and not is_iterable:
            fetcher = MapDatasetFetcher(info.dataset, self._auto_collation, self._collate_fn, False)
            self._mutation_check = _MutationCheck(fetcher, [each for each, _ in self._generators])

    def _collate_samples(self, samples: Any) -> Any:
        if self._sharding_check is not None:
            sharding_check = self._end_sharding_check()
            if self._init_fn is None:
                sharding_check.raise_if_unsharded()
            elif self._options.sample_digests is not None:
                sharding_check.raise_if_duplicated(samples, self._options.sample_digests)
        batch = self._collate_fn(samples)
        if self._mutation_check is not None:
            self._mutation_check.raise_if_mutated(self._indices)
            self._mutation_check = None
        return batch

    def _end_sharding_check(self) -> _ShardingCheck:
        assert self._sharding_check is not None
        check, self._sharding_check = self._sharding_check, None
        loader_worker._worker_info = check.info
        return check

    def _seed_epoch(self, base_seed: int) -> None:
        """Set the seeds that torch gives a new worker."""
        if self._sharding_check is not None:  # this worker's shard was empty
            self._end_sharding_check()
        info: Any = loader_worker.get_worker_info()
        seed = base_seed + info.id
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(loader_worker._generate_state(base_seed, info.id))
        if is_dataclass(loader_worker.WorkerInfo):
            loader_worker._worker_info = replace(info, seed=seed)
        else:  # in older versions of torch
            vars(info)["seed"] = seed
        self._seed_generators(seed)

    def _seed_generators(self, worker_seed: int) -> None:
        for generator, initial_state in self._generators:
            rng_state.set_generator_state(generator, initial_state)
            _seed_generator(generator, worker_seed)


def _read_global(qualified_name: str) -> object:
    module, _, name = qualified_name.partition(":")
    return getattr(import_module(module), name, None)


def _seed_generator(generator: Any, worker_seed: int) -> None:
    """Seed from `worker_seed` and the generator's next value, so generators that were equal stay equal."""
    is_torch = isinstance(generator, torch.Generator)
    value = torch.rand((), generator=generator, device=generator.device) if is_torch else generator.random()
    seed = random.Random(f"{worker_seed} {float(value)}").getrandbits(32)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if is_torch else generator.seed)(seed)


class _MutationCheck:
    """Detects a dataset or `collate_fn` that loading modifies. Create it before the first batch.

    Memoization and lazy initialization are idempotent, so loading the same batch again changes nothing
    more. A counter or a position changes again.
    """

    def __init__(self, fetcher: Any, generators: list[Any]) -> None:
        self._fetcher = fetcher
        self._initial_state = read_worker_state(fetcher.dataset, fetcher.collate_fn)
        self._generators = [*generators, *self._initial_state.generators]
        self._restore_initial_rng_state = self._save_rng_state()

    def raise_if_mutated(self, indices: Any) -> None:
        """Raise ValueError if loading `indices`, which have just been loaded, is not idempotent."""
        dataset, collate_fn = self._fetcher.dataset, self._fetcher.collate_fn
        digest = read_worker_state(dataset, collate_fn).digest
        if digest == self._initial_state.digest:
            return
        restore_rng_state = self._save_rng_state()
        self._restore_initial_rng_state()
        self._fetcher.fetch(indices)
        restore_rng_state()
        if read_worker_state(dataset, collate_fn).digest != digest:
            raise ValueError(
                f"Changing num_workers or persistent_workers could change the training data: loading a batch "
                f"modifies the dataset {type(dataset).__name__}, collate_fn or a global that they use, and "
                "each worker modifies its own copy. Restore the previous values, for example with "
                "make_loader(loader, num_workers=0), or compute that state from the index and the epoch. If "
                "the samples do not depend on it, pass the dataset to make_loader instead of the DataLoader."
            )

    def _save_rng_state(self) -> Callable[[], None]:
        """Return a function that restores the current state of the global and the dataset's generators."""
        host_state = rng_state.get_host_rng_state()
        states = [(each, rng_state.get_generator_state(each)) for each in self._generators]

        def restore_rng_state() -> None:
            rng_state.set_host_rng_state(host_state)
            for generator, state in states:
                rng_state.set_generator_state(generator, state)

        return restore_rng_state


class _ShardingCheck:
    """Replaces the `WorkerInfo` until the first batch, and records whether the dataset reads it."""

    def __init__(self, info: Any) -> None:
        self.info = info
        self.read_names: set[str] = set()
        self._initial_rng_state = read_host_rng_state()

    def __getattr__(self, name: str) -> Any:
        self.read_names.add(name)
        return getattr(self.info, name)

    def raise_if_unsharded(self) -> None:
        """Raise ValueError if the dataset would yield the same samples in each worker."""
        # A stream that draws from the per-worker generators and has no length can differ between workers.
        is_random = read_host_rng_state() != self._initial_rng_state
        if not self.read_names and (isinstance(self.info.dataset, Sized) or not is_random):
            raise self._create_error()

    def raise_if_duplicated(self, samples: Any, sample_digests: torch.Tensor) -> None:
        """Raise ValueError if another worker began with the same `samples`.

        A `worker_init_fn` can shard by any means, so only the samples show whether it did. Each worker
        writes its digest before it reads the others, so the last one sees them all.
        """
        if not self.read_names and (digest := hash_samples(samples)) is not None:
            sample_digests[self.info.id] = value = int.from_bytes(digest[:8], signed=True)
            if sample_digests.tolist().count(value) > 1:
                raise self._create_error()

    def _create_error(self) -> ValueError:
        return ValueError(
            f"num_workers={self.info.num_workers} would repeat every sample: the IterableDataset "
            f"{type(self.info.dataset).__name__} does not shard itself. Split its samples by "
            "torch.utils.data.get_worker_info().id, or set num_workers to 0 or 1."
        )


def read_host_rng_state() -> tuple[object, ...]:
    """Return the state of Python's, NumPy's and torch's CPU generators, as a comparable value."""
    state = rng_state.get_host_rng_state()
    return state["python"], repr(state["numpy"]), state["cpu"].tolist()
