"""Proposes changes to the data loader. See `candidates.py` for the protocol."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.memory import Prefetcher, recommended_dataloader_kwargs
from wincore_nb.memory.loaders import has_custom_iteration
from wincore_nb.results.formatting import format_count, format_duration
from wincore_nb.tune import batches
from wincore_nb.tune.recipe import IN_USE, NEEDS_CUDA, Proposal, Recipe, RecipeChange
from wincore_nb.tune.resident_loader import NotResidentError, ResidentLoader, estimate_load_s
from wincore_nb.tune.training_loop import TrainingLoop

_SMALL_BATCH_BYTES = 2**20  # below this, inter-process transfer may cost more than loading
_MAX_DATASET_LOAD_S = 10.0
_STEP_MUTATES_DATASET = "the step modifies the dataset, and a batch loaded ahead would miss the change"


def _describe_missing_loader(loop: TrainingLoop) -> str:
    if loop.loader is None:
        return "the loop does not read its batches by iterating over one DataLoader"
    return "the loader is not a DataLoader"


def get_rebuildable_loader(loop: TrainingLoop) -> DataLoader[Any] | str:
    """Return the loop's DataLoader if `make_loader` can rebuild it, or else the reason why not."""
    loader = batches.get_data_loader(loop.loader)
    if loader is None:
        return _describe_missing_loader(loop)
    if has_custom_iteration(loader):
        return f"{type(loader).__name__} overrides iteration"
    return loader


def _loads_to_host(loop: TrainingLoop) -> bool:
    """Return whether the DataLoader's own batches are in CPU memory."""
    return isinstance(loop.loader, Prefetcher) or all(t.is_cpu for t in list_tensors(loop.batches[0]))


def _find_worker_hazard(loop: TrainingLoop, loader: DataLoader[Any]) -> str | None:
    """Return why other worker settings would change the training data, if they would."""
    if isinstance(loader.dataset, IterableDataset):
        return "an IterableDataset may repeat its samples in each worker"
    if loop.dataset_has_generators and not (loader.num_workers and loader.worker_init_fn):
        return "each worker would repeat the dataset's own random generator"
    if loop.loading_mutates_dataset:
        return "loading may modify the dataset or collate_fn, and each worker would modify its own copy"
    return _STEP_MUTATES_DATASET if loop.step_mutates_dataset else None


def propose_resident_dataset(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if isinstance(loop.loader, ResidentLoader):
        return IN_USE
    if not isinstance(loader := loop.loader, DataLoader):
        return _describe_missing_loader(loop)
    if len(loop.devices) > 1:
        return "the model is on several devices"
    if loop.loading_mutates_dataset or loop.step_mutates_dataset:
        return "loading or the step modifies the dataset"
    try:
        load_s = estimate_load_s(loader, loop.device)
    except NotResidentError as error:
        return str(error)
    if load_s > _MAX_DATASET_LOAD_S:
        return f"loading the whole dataset once would take about {format_duration(load_s)}"
    code = f'{{loader}} = wc.tune.ResidentLoader({{loader}}, "{loop.device}")'
    return [RecipeChange("resident", "Dataset in device memory", code)]


def propose_workers(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    """Propose the worker count that fits the CPU cores, then more for I/O-bound loading, then zero."""
    if isinstance(loader := get_rebuildable_loader(loop), str):
        return loader
    if not _loads_to_host(loop):
        return "the dataset is on the GPU"
    if hazard := _find_worker_hazard(loop, loader):
        return hazard
    current_count, batch_bytes = loader.num_workers, batches.count_batch_bytes(loop.batches[0])
    plan = recommended_dataloader_kwargs(batch_bytes or None)
    io_plan = recommended_dataloader_kwargs(batch_bytes or None, cpu_fraction=loop.loader_cpu_fraction)
    counts = [plan.num_workers or current_count]
    io_count = min(io_plan.num_workers, batches.get_length(loader) or io_plan.num_workers)
    if io_count > max(current_count, plan.num_workers):
        counts = [max(current_count, plan.num_workers), io_count]
    # A worker_init_fn runs at every epoch in the user's workers, and never without workers.
    runs_init_fn = bool(current_count and loader.worker_init_fn)
    counts += [current_count, 0 if batch_bytes < _SMALL_BATCH_BYTES and not runs_init_fn else current_count]
    is_persistent = loader.persistent_workers or not runs_init_fn
    changes = []
    for count in dict.fromkeys(counts):
        options: dict[str, Any] = {"num_workers": count}
        if count and is_persistent:
            options |= {"persistent_workers": True}
        if count and any(count >= each.num_workers and each.prefetch_factor == 1 for each in (plan, io_plan)):
            options |= {"prefetch_factor": 1}
        if count != current_count or (count and is_persistent != loader.persistent_workers):
            label = format_count(count, "persistent worker" if is_persistent else "worker")
            changes.append(RecipeChange("workers", label if count else "No workers", "", options))
    return changes or (IN_USE if current_count else "too few free CPU cores or too little memory for workers")


def propose_prefetch_factor(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if isinstance(loader := get_rebuildable_loader(loop), str):
        return loader
    options = recipe.merge_loader_options()
    if not (count := options.get("num_workers", loader.num_workers)):
        return "there are no workers"
    if (loader.prefetch_factor or 2) >= 4:
        return IN_USE
    if loop.step_mutates_dataset:
        return _STEP_MUTATES_DATASET
    batch_bytes = 2 * batches.count_batch_bytes(loop.batches[0])
    plan = recommended_dataloader_kwargs(batch_bytes or None, cpu_fraction=loop.loader_cpu_fraction)
    if plan.num_workers < count or plan.prefetch_factor == 1:
        return "too little free memory for a larger prefetch_factor"
    return [RecipeChange("queue", "prefetch_factor=4", "", {"prefetch_factor": 4})]


def propose_pinning(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.device.type != "cuda":
        return NEEDS_CUDA
    if isinstance(loader := get_rebuildable_loader(loop), str):
        return loader
    if loader.pin_memory or not _loads_to_host(loop):
        return IN_USE if loader.pin_memory else "the dataset is on the GPU"
    if "prefetch" in recipe:
        return "it is included in prefetching to the GPU"
    return [RecipeChange("pinning", "Pinned batches", "", {"pin_memory": True})]


def propose_prefetcher(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.device.type != "cuda":
        return NEEDS_CUDA
    if loop.loader is None:
        return _describe_missing_loader(loop)
    if isinstance(loop.loader, Prefetcher):
        return IN_USE
    if not _loads_to_host(loop):
        return "the dataset is on the GPU"
    if loop.step_mutates_dataset:
        return _STEP_MUTATES_DATASET
    if hasattr(loop.loader, "state_dict"):
        return "the loader's state_dict would be one batch ahead of the loop"
    code = f'{{loader}} = wc.memory.Prefetcher({{loader}}, "{loop.device}")'
    can_pin = not isinstance(propose_pinning(loop, recipe.without_kind("prefetch")), str)
    loader_options = {"pin_memory": True} if can_pin else {}
    return [RecipeChange("prefetch", "Prefetch to the GPU", code, loader_options)]
