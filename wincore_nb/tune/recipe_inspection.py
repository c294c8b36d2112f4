"""Runs a recipe briefly, to find out whether a change has the intended effect before it is timed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.tune import batches
from wincore_nb.tune.candidates import ATTENTION_BACKEND_LABELS
from wincore_nb.tune.loss_prefetch import count_prefetched_reads
from wincore_nb.tune.recipe import IN_USE, Recipe, RecipeChange
from wincore_nb.tune.recipe_runner import RecipeRunner, retry_if_loop_finishes
from wincore_nb.tune.report import TuneTrial
from wincore_nb.tune.step_inspection import inspect_step


def find_early_rejection(
    runner: RecipeRunner, trial: TuneTrial, change: RecipeChange, baseline: Recipe, candidate: Recipe
) -> TuneTrial | None:
    """Return `trial` with its outcome if `change` needs no timing. `candidate` is `baseline` with it."""
    if change.kind == "workers" and changes_first_batch(runner, candidate):
        reason = "workers load different data; keep settings on the dataset, not in a module or class"
        return replace(trial, outcome="wrong", reason=reason)
    if change.kind == "loss_prefetch" and not _reads_prefetched_loss(runner, change):
        return replace(trial, outcome="not tried", reason="the loop does not call item() on its loss")
    if change.kind == "loss_prefetch" and _copies_to_host_asynchronously(runner):
        reason = "the loop copies to the host with non_blocking=True, and may rely on item() to wait for that"
        return replace(trial, outcome="not tried", reason=reason)
    if change.label in ATTENTION_BACKEND_LABELS.values():
        if change.label not in _detect_attention_labels(runner, candidate):
            return replace(trial, outcome="not tried", reason="it does not support these inputs")
        if [change.label] == _detect_attention_labels(runner, baseline):
            return replace(trial, outcome="in use", reason=IN_USE)
    return None


def changes_first_batch(runner: RecipeRunner, recipe: Recipe) -> bool:
    """Return whether the workers of `recipe` load a different first batch than the main process does.

    A worker that is not forked imports modules again, so it misses settings that were assigned later.
    """
    loop, loader = runner.loop, batches.get_data_loader(runner.loop.loader)
    if loader is None or loader.num_workers or (loop.loading_is_random and not loop.has_fixed_shapes):
        return False

    def reproduces_batch(candidate: Recipe) -> bool:
        with (
            # No step runs, so a recipe with graphs would be rejected as ineffective.
            runner.apply_recipe(candidate.without_kind("graphs", "compile")) as applied,
            runner.worker_pools.reuse_workers(applied.loader, repr(candidate.merge_loader_options())),
        ):
            batch = next(iter(applied.loader))
            return batches.are_batches_equal(batch, loop.batches[0], not loop.loading_is_random)

    return not reproduces_batch(recipe) and reproduces_batch(Recipe())


@retry_if_loop_finishes
def _reads_prefetched_loss(runner: RecipeRunner, change: RecipeChange) -> bool:
    """Return whether the loop reads the loss that `change` prefetches."""
    start_count = count_prefetched_reads()
    with runner.apply_recipe(Recipe((change,))) as applied:
        for _ in range(2):  # the statements after `optimizer.step()` run in the next step
            applied.run_sample_step()
    return count_prefetched_reads() > start_count


class _AsyncCopyDetector(TorchFunctionMode):
    """Detects a copy from a device to the host with `non_blocking=True`."""

    has_copy = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if kwargs and kwargs.get("non_blocking") and isinstance(result, Tensor) and result.is_cpu:
            self.has_copy |= not all(tensor.is_cpu for tensor in list_tensors(args))
        return result


@retry_if_loop_finishes
def _copies_to_host_asynchronously(runner: RecipeRunner) -> bool:
    with (
        runner.apply_recipe(Recipe()) as applied,
        torch.compiler.set_stance("force_eager"),  # a mode would cause a recompilation
        _AsyncCopyDetector() as detector,
    ):
        for _ in range(2):
            applied.run_sample_step()
    return bool(detector.has_copy)


@retry_if_loop_finishes
def _detect_attention_labels(runner: RecipeRunner, recipe: Recipe) -> list[str]:
    """Return the labels of the SDPA backends that run under `recipe`."""
    with runner.apply_recipe(recipe.without_kind("graphs")) as applied:
        backends = inspect_step(applied.run_sample_step).attention_backends
    return [ATTENTION_BACKEND_LABELS[name] for name in backends]
