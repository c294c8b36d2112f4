"""Predicts and measures the memory of recipes on a loop, and checks their gradients."""

from __future__ import annotations

import gc
import math
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch

from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.memory import limit_vram
from wincore_nb.memory.oom_snapshot import is_out_of_memory_error
from wincore_nb.tune import batches
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.drift_checker import DriftChecker
from wincore_nb.tune.memory.allocation_trace import StepAllocationTrace
from wincore_nb.tune.memory.batch_splitting import slice_samples
from wincore_nb.tune.memory.fit_runner import FitRunner
from wincore_nb.tune.memory.layer_names import find_blocks, name_models
from wincore_nb.tune.memory.memory_changes import build_recipe, convert_plan, propose_chunked_loss
from wincore_nb.tune.memory.peak_model import MemoryPlan, PeakModel, is_within_layer
from wincore_nb.tune.memory.planner import MemoryPlanner
from wincore_nb.tune.memory.reduced_loop import ReducedLoop, Reduction
from wincore_nb.tune.memory.sliced_update import estimate_temporary_bytes
from wincore_nb.tune.memory.traced_step import TracedStep
from wincore_nb.tune.recipe import Recipe, RecipeChange
from wincore_nb.tune.recipe_formatter import RecipeFormatter
from wincore_nb.tune.update_error import Drift

_MAX_PERSISTENT_FRACTION = 0.45  # of the available memory; above it, experiments offload from the start
_MAX_UPDATE_FRACTION = 0.8  # of the available memory; above it, the optimizer's temporaries are estimated
_MIN_SPLIT_FRACTION = 0.1  # of the activations, for a model to be split
_MAX_DETECTION_MICRO_BATCHES = 16


class UpdateVerification(NamedTuple):
    """A comparison of one update with that of the unmodified code, on `sample_count` samples.

    `rounding_drift` is the gradient drift that rounding alone causes. `error` is None if the update passed.
    """

    sample_count: int
    drift: Drift
    rounding_drift: float | None
    error: str | None


class MemoryProfiler:
    """Runs the experiments of a search on a loop that has been started.

    Attributes:
        batch_size: The number of samples that the largest model receives, or 1 if they cannot be separated.
        runner: Runs whole batches.
        available_bytes: The memory that experiments can use, which may exceed the user's limit.
    """

    def __init__(
        self, loop: ReducedLoop, deadline: SearchDeadline, formatter: RecipeFormatter, available_bytes: int
    ) -> None:
        self.loop, self.available_bytes = loop, available_bytes
        self._create_runner = partial(FitRunner, loop, deadline, formatter)
        self.runner = self._create_runner(Reduction())
        # Offloading is slow, but running out of memory restarts the loop, which is slower.
        is_nearly_full = loop.count_persistent_bytes() > _MAX_PERSISTENT_FRACTION * available_bytes
        self._offloads = loop.start_reduction.offloads or (is_nearly_full and loop.device.type == "cuda")
        self._verifiers: dict[Reduction, DriftChecker] = {}  # each caches the unmodified update
        self._failed_references: set[Reduction] = set()  # those that ran out of memory
        loader_size = batches.get_batch_size(loop.loader)
        self.batch_size = _detect_batch_size(loop, loader_size)
        has_rows = any(each.shape[:1] == (loader_size,) for each in list_tensors(loop.batches[0]))
        self._cuts_batches = loader_size == self.batch_size and (has_rows or loop.reducer.dim is None)

    def build_planner(self, recipe: Recipe, kinds: Collection[str]) -> MemoryPlanner:
        """Trace `recipe`, and return a planner that may add the changes of `kinds` to it."""
        peak_model, models = self.build_peak_model(recipe), self.loop.models
        stored = peak_model.compute_stored_bytes(self.batch_size)
        blocks = find_blocks(models, stored, peak_model.list_called_layers())
        # Without an optimizer, each backward pass would count as a step.
        can_split = "micro_batches" in kinds and bool(self.loop.inspection.optimizers)
        min_bytes = _MIN_SPLIT_FRACTION * stored.total()
        split_models = tuple(
            role
            for role in name_models(models)
            if can_split and sum(size for x, size in stored.items() if is_within_layer(x, role)) > min_bytes
        )
        return MemoryPlanner(peak_model, self.batch_size, blocks, "checkpointing" in kinds, split_models)

    def build_peak_model(self, recipe: Recipe) -> PeakModel:
        """Trace `recipe` on two and three samples if possible, since one may run other operators."""

        def trace_steps(reduction: Reduction) -> PeakModel:
            max_count, traces = reduction.sample_count or 1, dict[float, StepAllocationTrace]()
            if self.loop.reducer.dim is None:
                return self._trace_list_samples(recipe, reduction)
            for count in range(max_count, max(0, max_count - 2), -1):
                runner = self._create_reduced_runner(reduction._replace(sample_count=count, offloads=False))
                traces[count] = runner.trace_allocations(recipe, reduction.offloads)
            return PeakModel(TracedStep(traces, None if self._cuts_batches else self.batch_size))

        return self._run_first_that_fits(trace_steps, self._list_trace_reductions())

    def _trace_list_samples(self, recipe: Recipe, reduction: Reduction) -> PeakModel:
        """Samples in a list may differ in size and run one by one, so two traces could not be matched."""
        runner, count = (
            self._create_reduced_runner(reduction._replace(offloads=False)),
            reduction.sample_count or 1,
        )
        trace = runner.trace_allocations(recipe, reduction.offloads)
        if not self._cuts_batches:
            return PeakModel(TracedStep({count: trace}, self.batch_size))
        samples = (slice_samples(self.runner.batch, self.batch_size, x, 1) for x in range(self.batch_size))
        sizes = [1 + batches.count_batch_bytes(each) for each in samples]
        weights = [each / fmean(sizes) for each in sizes]
        return PeakModel(TracedStep({sum(weights[:count]): trace}), weights)

    def detect_sample_loss(self, changes: list[RecipeChange], split_models: tuple[str, ...]) -> bool:
        """Return whether the loss is computed for one micro-batch at a time, by running a step."""
        reduction = Reduction(slices_updates=True, is_eager=True, offloads=self._offloads)
        size = 1 if self._cuts_batches else math.ceil(self.batch_size / _MAX_DETECTION_MICRO_BATCHES)
        plan = MemoryPlan((), size, split_models, allows_mixing=True)
        # Outputs that are repeated to the batch's size would hide the loss.
        runner = self._create_reduced_runner(
            reduction._replace(sample_count=2 if self._cuts_batches else None)
        )
        return runner.detect_sample_loss(build_recipe([*changes, *convert_plan(self.loop, plan)]))

    def _list_trace_reductions(self) -> list[Reduction]:
        """Return the ways to trace a step, from the most exact to the one that needs least memory."""
        temporary_bytes = estimate_temporary_bytes(self.loop.inspection.optimizers)
        update_bytes = self.loop.count_persistent_bytes() + temporary_bytes
        slices_updates = update_bytes > _MAX_UPDATE_FRACTION * self.available_bytes
        count = 3 if self.batch_size > 3 else min(2, self.batch_size)
        first = Reduction(count, slices_updates=slices_updates, is_eager=True)
        offloaded = first._replace(sample_count=min(2, count), offloads=True, reduces_loss=True)
        sliced = offloaded._replace(slices_updates=True)
        reductions = [first, offloaded, sliced, sliced._replace(sample_count=1)][self._offloads :]
        return list(dict.fromkeys(reductions))

    def _create_reduced_runner(self, reduction: Reduction) -> FitRunner:
        if (reduction.sample_count or 0) >= self.batch_size:
            reduction = reduction._replace(sample_count=None)
        return self._create_runner(reduction, self.batch_size if self._cuts_batches else None)

    def _run_first_that_fits[Value](
        self, run_experiment: Callable[[Reduction], Value], reductions: Sequence[Reduction]
    ) -> Value:
        """Run the experiment under each reduction until memory suffices. The last one's error propagates."""
        for reduction in reductions[:-1]:
            try:
                return self._retry_with_whole_batches(partial(run_experiment, reduction))
            except Exception as error:
                if not is_out_of_memory_error(error):
                    raise
                release_error(error)
                self._offloads = True
        return self._retry_with_whole_batches(partial(run_experiment, reductions[-1]))

    def _retry_with_whole_batches[Value](self, run_experiment: Callable[[], Value]) -> Value:
        """If the code rejects a cut batch, give it whole ones, of which only the models skip samples."""
        try:
            return run_experiment()
        except Exception as error:
            if not self._cuts_batches or is_out_of_memory_error(error):
                raise
            release_error(error)
        self._cuts_batches, self._verifiers = False, {}
        try:
            return run_experiment()
        except Exception as error:
            if not is_out_of_memory_error(error):  # so the cut was not the cause
                self._cuts_batches, self._verifiers = True, {}
            raise

    def measure_peak_bytes(self, recipe: Recipe) -> int:
        """Return the peak of whole batches: the allocator's on a CUDA GPU, or else that of a trace."""
        if self.loop.device.type == "cuda" and (peak_bytes := self.runner.measure_peak_bytes(recipe)):
            return peak_bytes
        trace = self._create_runner(Reduction(is_eager=True)).trace_allocations(recipe)
        return PeakModel(TracedStep({1: trace})).predict_peak(1).total_bytes

    @contextmanager
    def open_trial(self, limit_bytes: int) -> Iterator[None]:
        """Prepare to measure time and memory. CUDA's allocator enforces the limit, fragmentation included."""
        is_cuda = self.loop.device.type == "cuda"
        if is_cuda:
            gc.collect()
            torch.cuda.empty_cache()
        limit = limit_vram(device=self.loop.device, gib=limit_bytes / 2**30) if is_cuda else nullcontext()
        with limit, self.loop.skip_large_values():
            yield

    def verify_update(
        self, changes: list[RecipeChange], plan: MemoryPlan, sample_count: int
    ) -> UpdateVerification:
        """Compare with the unmodified code on `sample_count` samples, or on fewer if memory runs out.

        A plan with micro-batches is run with two or more of them.
        """

        def measure_drift(reduction: Reduction) -> UpdateVerification:
            count, size = reduction.sample_count or 1, plan.micro_batch_size
            if size and count < self.batch_size:
                size = min(size, math.ceil(count / 2))
            recipe = build_recipe([*changes, *convert_plan(self.loop, plan._replace(micro_batch_size=size))])
            if reduction not in self._verifiers:
                self._verifiers[reduction] = DriftChecker(self._create_reduced_runner(reduction))
            try:
                return UpdateVerification(count, *self._verifiers[reduction].measure_drift(recipe))
            except Exception as error:
                if is_out_of_memory_error(error):
                    self._failed_references.add(reduction)
                raise

        return self._run_first_that_fits(measure_drift, self._list_reference_reductions(sample_count))

    def _list_reference_reductions(self, sample_count: int) -> list[Reduction]:
        """Return the ways to run the unmodified code, from the most informative to the smallest."""
        first = Reduction(min(sample_count, self.batch_size), slices_updates=True, offloads=self._offloads)
        pair = first._replace(
            sample_count=min(2, sample_count, self.batch_size), offloads=True, reduces_loss=True
        )
        chunked = pair._replace(defers_logits=bool(propose_chunked_loss(self.loop, 1)))
        reductions = dict.fromkeys([first, first._replace(offloads=True), pair, chunked])
        smallest = chunked._replace(sample_count=1)
        return [*(x for x in reductions if x not in {*self._failed_references, smallest}), smallest]


def _detect_batch_size(loop: ReducedLoop, loader_size: int | None) -> int:
    """Return the number of samples that the largest model receives, and set their dimension."""
    if (shape := loop.reducer.input_shapes.get(loop.model)) is None:
        return 1
    fed_size, count = loader_size, loop.start_reduction.sample_count
    if (
        loader_size
        and count
        and loop.start_reduction.cuts_batches
        and shape[loop.reducer.dim or 0] != loader_size
    ):
        fed_size = min(loader_size, count)
    if shape[0] != fed_size and shape[1:2] == (fed_size,):
        loop.reducer.dim = 1
    row_count, remainder = divmod(shape[loop.reducer.dim or 0], fed_size or 1)
    # With a remainder, the first argument has a row for something else, such as each node of a graph.
    return 1 if remainder else row_count * (loader_size or 1)


@torch.enable_grad()
def release_error(error: BaseException) -> None:
    """Free the tensors that the frames of a failed step reference."""
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__
    if is_out_of_memory_error(error):
        # The CPU's autograd queue keeps the nodes of a failed backward pass until the next one.
        torch.autograd.grad(-(leaf := torch.zeros((), device="cpu", requires_grad=True)), leaf)
        gc.collect()
