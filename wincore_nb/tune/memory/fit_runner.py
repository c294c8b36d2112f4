"""Runs recipes on a `ReducedLoop`, on whole batches or on their first samples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import torch

from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.memory.fragmentation import preserve_allocator_settings
from wincore_nb.tune import batches
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.memory.allocation_trace import MemoryKind, StepAllocationTrace
from wincore_nb.tune.memory.batch_splitting import slice_samples
from wincore_nb.tune.memory.layer_names import name_layers
from wincore_nb.tune.memory.memory_changes import build_recipe, propose_chunked_loss
from wincore_nb.tune.memory.micro_batches import MicroBatchForward
from wincore_nb.tune.memory.reduced_loop import REDUCED_CHUNK_COUNT, ReducedLoop, Reduction
from wincore_nb.tune.memory.sliced_update import estimate_temporary_bytes
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_formatter import RecipeFormatter
from wincore_nb.tune.recipe_runner import AppliedRecipe, RecipeRunner, retry_if_loop_finishes


class FitRunner(RecipeRunner):
    """A `RecipeRunner` whose steps run under `reduction`, on the largest sample batch.

    Args:
        loader_batch_size: If given, the batch is cut from this size to `reduction.sample_count`, so that the
            loss shrinks too. Otherwise only the models skip samples.

    Attributes:
        batch: The batch of every step.
    """

    loop: ReducedLoop

    def __init__(
        self,
        loop: ReducedLoop,
        deadline: SearchDeadline,
        formatter: RecipeFormatter,
        reduction: Reduction,
        loader_batch_size: int | None = None,
    ) -> None:
        super().__init__(loop, deadline, formatter)
        self.batch, self._reduction = max(loop.batches, key=batches.count_batch_bytes), reduction
        if loader_batch_size and reduction.sample_count:
            self.batch = batches.copy_batch(
                slice_samples(self.batch, loader_batch_size, 0, reduction.sample_count)
            )
            # A model may still get the whole size, as a generator does from `torch.randn(batch_size, 100)`.
            self._reduction = reduction._replace(batch_size=loader_batch_size)

    @contextmanager
    def apply_recipe(self, recipe: Recipe) -> Iterator[AppliedRecipe]:
        if self._reduction.defers_logits and "chunked_loss" not in recipe:
            recipe = build_recipe([*recipe.changes, *propose_chunked_loss(self.loop, REDUCED_CHUNK_COUNT)])
        with preserve_allocator_settings(), super().apply_recipe(recipe) as applied:
            run_step = applied.run_step

            def run_reduced_step(source: Iterator[Any]) -> Any:
                __tracebackhide__ = True
                with self.loop.reducer.apply_reduction(self._reduction._replace(defers_logits=False)):
                    return run_step(repeat(self.batch))

            applied.run_step = run_reduced_step
            yield applied

    @retry_if_loop_finishes
    def trace_allocations(self, recipe: Recipe, offloads: bool = False) -> StepAllocationTrace:
        """Trace two steps, because variables keep some tensors of the first alive during the second."""
        loop = self.loop
        with loop.skip_large_values(), self.apply_recipe(recipe) as applied:
            trace = StepAllocationTrace(loop.device, name_layers(loop.models))
            with trace.record_steps(offloads):
                for _ in range(2):
                    trace.begin_step()
                    applied.run_sample_step()
                    gradients = (weight.grad for weight in loop.weights if weight.grad is not None)
                    trace.label_tensors(gradients, MemoryKind.GRADIENTS)
                self._label_persistent_tensors(trace)
            if self._reduction.slices_updates:
                trace.add_optimizer_memory(estimate_temporary_bytes(loop.inspection.optimizers))
        return trace

    @retry_if_loop_finishes
    def detect_sample_loss(self, recipe: Recipe) -> bool:
        """Return whether the loss of each model that `recipe` splits is computed for each micro-batch."""
        with self.loop.skip_large_values(), self.apply_recipe(recipe) as applied:
            applied.run_sample_step()
            forwards = [each.forward for each in self.loop.models]
            return all(x.model.has_sample_loss for x in forwards if isinstance(x, MicroBatchForward))

    def _label_persistent_tensors(self, trace: StepAllocationTrace) -> None:
        loop = self.loop
        states = [list(optimizer.state.values()) for optimizer in loop.inspection.optimizers]
        trace.label_tensors(list_tensors(states), MemoryKind.OPTIMIZER_STATE)
        models = torch.nn.ModuleList(loop.models)
        trace.label_tensors([*loop.weights, *models.parameters(), *models.buffers()], MemoryKind.WEIGHTS)
        if loop.loader is not None:
            trace.label_tensors(list_tensors(self.batch), MemoryKind.INPUTS_AND_LOSS)
        if loop.device.type == "cuda":
            trace.add_untracked_memory(torch.cuda.memory_allocated(loop.device))
