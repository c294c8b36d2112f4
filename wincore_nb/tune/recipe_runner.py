"""Runs a recipe's code on the user's objects, starting from their saved state, and measures the step."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial, wraps
from itertools import cycle
from typing import Any

import torch
from torch import nn

from wincore_nb._torch import private_api
from wincore_nb._torch.cuda_graph_capture import get_pool_bytes
from wincore_nb._torch.patches import Patches
from wincore_nb.benchmarking.contention import ContentionMonitor
from wincore_nb.benchmarking.timer import Timing, time_consecutive_calls
from wincore_nb.compile import CompileFallbackWarning
from wincore_nb.experiment.errors import LoopFinishedError
from wincore_nb.memory import Prefetcher
from wincore_nb.memory.peak import PeakMemory
from wincore_nb.memory.usage import uses_async_allocator
from wincore_nb.tune import batches as batch_utils
from wincore_nb.tune import timing_blocks
from wincore_nb.tune.cudnn_threads import CudnnBenchmarkThread
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.graphs import GraphedForward, GraphFallbackWarning, find_graphed_forward
from wincore_nb.tune.loss_prefetch import prefetch_loss
from wincore_nb.tune.loss_scaling import stop_loss_scaling
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_formatter import RecipeFormatter
from wincore_nb.tune.training_loop import TrainingLoop

_TIMINGS_PER_BUDGET, _MAX_TIMING_S = 180, 3.0
LONG_TIMING_FACTOR = 2.5


class IneffectiveChangeError(Exception):
    """The change ran without an exception, but did not take effect or made the weights non-finite."""


def retry_if_loop_finishes[**Arguments, Value](
    measure: Callable[Arguments, Value],
) -> Callable[Arguments, Value]:
    """Repeat a measurement during which the user's loop ended. The loop then restarts before that step."""

    @wraps(measure)
    def measure_until_complete(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        while True:
            with suppress(LoopFinishedError):
                return measure(*args, **kwargs)

    return measure_until_complete


@dataclass
class AppliedRecipe:
    """The step, loader and sample batches while a recipe is applied.

    `run_steps` runs a number of steps with less overhead than calls of `run_step`, to time the full loop.
    """

    run_step: Callable[[Iterator[Any]], Any]
    run_steps: Callable[[Iterator[Any], int], None]
    loader: Any
    batches: list[Any]

    def __post_init__(self) -> None:
        self._sample_batches = cycle(self.batches)

    def run_sample_step(self) -> Any:
        """Run the step on the next sample batch, cyclically."""
        return self.run_step(self._sample_batches)


class RecipeRunner:
    """Applies recipes to a training loop, and measures their time and memory.

    Args:
        loop: The loop to run.
        deadline: Checked before every step.
        formatter: Writes a recipe as code for the user.

    Attributes:
        pause_background_work: Returns a context manager that suspends the search's subprocess for a timing.
    """

    def __init__(self, loop: TrainingLoop, deadline: SearchDeadline, formatter: RecipeFormatter) -> None:
        self.loop, self.deadline, self.formatter = loop, deadline, formatter
        self.timing_duration_s = min(_MAX_TIMING_S, deadline.budget_s / _TIMINGS_PER_BUDGET)
        self._restart_s = 0.0
        self._timed_loader_options: set[str] = set()
        self._baseline_stays_finite, self._is_loop_modified = False, True
        self.worker_pools = batch_utils.WorkerPoolCache(batch_utils.count_batch_bytes(loop.batches[0]))
        self.contention_monitor = ContentionMonitor(*loop.devices)
        self.pause_background_work: Callable[[], AbstractContextManager[object]] = nullcontext
        self._cudnn_thread = CudnnBenchmarkThread(deadline)

    def close(self) -> None:
        """Stop the loader workers and the thread that trials have started."""
        self.worker_pools.close()
        self._cudnn_thread.close()

    @contextmanager
    def extend_timings(self) -> Iterator[None]:
        """Lengthen timings in the block, to reduce the effect of loader start-up and inter-block gaps."""
        original_s = self.timing_duration_s
        self.timing_duration_s *= LONG_TIMING_FACTOR
        try:
            yield
        finally:
            self.timing_duration_s = original_s

    def revert_recipe(self) -> None:
        """Restore the saved state, unless no recipe has been applied since the last call."""
        if self._is_loop_modified:
            self.loop.restore_state()
            self._is_loop_modified = False

    @contextmanager
    def apply_recipe(self, recipe: Recipe) -> Iterator[AppliedRecipe]:
        """Restore the saved state and execute the code of `recipe`. The next restore reverts it."""
        loop, variables, patches = self.loop, dict[str, Any](), Patches()
        self.deadline.report_progress()
        loop.restore_state()
        self._is_loop_modified = True

        def execute_code() -> None:
            objects = loop.get_objects_by_role() | {"loader": batch_utils.copy_loader(loop.loader)}
            variables.update(recipe.execute_code(objects))
            if "amp" in recipe:
                patches.add_undo_callback(partial(stop_loss_scaling, *loop.inspection.optimizers))
            if "loss_prefetch" in recipe:
                patches.add_undo_callback(partial(prefetch_loss, enabled=False))
            variables["forward"] = loop.model.forward
            if "cudnn" in recipe:
                self._cudnn_thread.redirect_passes(loop.models, patches)

        def restart_loop() -> None:
            patches.undo()
            variables.clear()  # frees a model that the loop is about to build again
            loop.restore_state()
            execute_code()
            applied.run_sample_step()  # compiles and captures graphs

        def prepare_step() -> None:
            self.deadline.raise_if_expired()
            if loop.is_exhausted:
                self._restart_s += time_consecutive_calls(restart_loop, loop.device, 1)

        def run_step(source: Iterator[Any]) -> Any:
            prepare_step()
            return loop.run_step(source)

        def run_steps(source: Iterator[Any], count: int) -> None:
            while count:
                prepare_step()
                count -= loop.run_steps(source, count, self.deadline)

        with ExitStack() as stack:
            stack.callback(variables.clear)
            stack.callback(patches.undo)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            for kind, warning in (("compile", CompileFallbackWarning), ("graphs", GraphFallbackWarning)):
                warnings.simplefilter("error" if kind in recipe else "ignore", warning)
            if "compile" in recipe or "torch._inductor.scheduler" in sys.modules:
                stack.enter_context(self.deadline.enforce_in_compiler())
            execute_code()
            applied = AppliedRecipe(run_step, run_steps, variables["loader"], self._prepare_batches(recipe))
            stack.callback(vars(applied).clear)
            yield applied
            forward = variables["forward"]
            if "graphs" in recipe and isinstance(forward, GraphedForward) and not forward.replays:
                raise IneffectiveChangeError(forward.reason)

    def _prepare_batches(self, recipe: Recipe) -> list[Any]:
        """Return the sample batches with the batch size, pinning and device that `recipe` specifies."""
        batches, options = self.loop.batches, recipe.merge_loader_options()
        if "batch" in recipe:
            old_size = batch_utils.get_batch_size(self.loop.loader)
            largest = max(batches, key=batch_utils.count_batch_bytes)
            batches = [batch_utils.resize_batch(largest, old_size or 1, options["batch_size"])]
        data_loader = batch_utils.get_data_loader(self.loop.loader)
        if "prefetch" in recipe or "resident" in recipe:
            return list(Prefetcher(batches, self.loop.device))
        pin = options.get("pin_memory") or ("batch" in recipe and getattr(data_loader, "pin_memory", False))
        return [batch_utils.copy_batch(batch, pin=True) for batch in batches] if pin else batches

    @retry_if_loop_finishes
    def time_recipe(self, recipe: Recipe, with_loading: bool) -> Timing:
        """Return the time per step of `recipe`, including data loading if `with_loading` is true."""
        loop = self.loop
        with self.apply_recipe(recipe) as applied, loop.ignore_losses():
            applied.run_sample_step()
            timer = timing_blocks.BlockTimer(
                loop.device,
                loop.inspection.calls_per_update,
                self.timing_duration_s,
                loop.batches_per_call,
                lambda: self._restart_s,
            )
            # Compiling again for an incomplete last batch would take much of the budget.
            skips_recompiles = "compile" in recipe and loop.has_fixed_shapes
            with (
                self.pause_background_work(),
                self._measure_contention(recipe, with_loading, applied),
                torch.compiler.set_stance("eager_on_recompile") if skips_recompiles else nullcontext(),
            ):
                if with_loading:
                    self._timed_loader_options.add(repr(recipe.merge_loader_options()))
                    with self.worker_pools.reuse_workers(applied.loader, repr(recipe.merge_loader_options())):
                        timing = timer.time_loop(applied.run_steps, applied.run_sample_step, applied.loader)
                else:
                    timing = timer.time_step(applied.run_sample_step)
            if recipe.changes and self._baseline_stays_finite and not self._are_weights_finite():
                raise IneffectiveChangeError("the weights became NaN or Inf")
            if not recipe.changes:
                self._baseline_stays_finite = self._are_weights_finite()
            return timing

    def starts_workers(self, recipe: Recipe) -> bool:
        """Return whether `recipe` has persistent workers that no earlier timing has started."""
        options = recipe.merge_loader_options()
        return bool(options.get("persistent_workers")) and repr(options) not in self._timed_loader_options

    def _measure_contention(
        self, recipe: Recipe, with_loading: bool, applied: AppliedRecipe
    ) -> AbstractContextManager[None]:
        """Measure the use by other processes of each resource that the search's own cannot be using."""
        # Other loader types may have workers too, and an incomplete batch triggers recompilation.
        has_no_workers = isinstance(applied.loader, list) or getattr(applied.loader, "num_workers", None) == 0
        may_start_workers = with_loading and (self.loop.inspection.is_compiled or not has_no_workers)
        if may_start_workers or self.worker_pools.has_workers or "compile" in recipe:
            return self.contention_monitor.measure_gpu_contention()
        return self.contention_monitor.measure_contention()

    @torch.no_grad()
    def _are_weights_finite(self) -> bool:
        norms = private_api.foreach_norm(self.loop.weights, float("inf"))
        return bool(torch.stack([norm.to(self.loop.device) for norm in norms]).isfinite().all())

    @retry_if_loop_finishes
    def measure_peak_bytes(self, recipe: Recipe) -> int | None:
        """Return the sum of each device's peak."""
        call_count = self.loop.inspection.calls_per_update
        with self.apply_recipe(recipe) as applied:
            for _ in range(call_count):  # the first update allocates the optimizer state
                applied.run_sample_step()
            with ExitStack() as stack:
                peaks = [stack.enter_context(PeakMemory(device)) for device in self.loop.devices]
                for _ in range(call_count):
                    applied.run_sample_step()
            total_bytes = sum(peak.total_bytes or 0 for peak in peaks) or None
            return total_bytes and total_bytes + _get_graph_reserved_bytes(self.loop.model)

    @retry_if_loop_finishes
    def select_cudnn_algorithms(self, recipe: Recipe) -> None:
        """Run a step of `recipe`, which enables `cudnn.benchmark`, with a deadline check at every layer."""
        self._cudnn_thread.checks_each_layer = not self.loop.inspection.is_compiled
        try:
            with self.apply_recipe(recipe.without_kind("graphs", "compile")) as applied:
                applied.run_sample_step()
        finally:
            self._cudnn_thread.checks_each_layer = False


def _get_graph_reserved_bytes(model: nn.Module) -> int:
    """Return the bytes of a CUDA graph's pool that appear free between replays but are not reusable."""
    forward = find_graphed_forward(model)
    if forward is None or forward.pool is None or uses_async_allocator():
        return 0
    return get_pool_bytes([forward.pool], unused_only=True)
