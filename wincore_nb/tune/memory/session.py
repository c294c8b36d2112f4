"""Starts a loop that may not fit in memory, and runs the search on it."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from wincore_nb import hardware
from wincore_nb._torch.mutable_state_walker import find_optimization_objects
from wincore_nb._torch.patches import Patches
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.experiment.session import open_experiment
from wincore_nb.memory import free
from wincore_nb.memory.oom_snapshot import is_out_of_memory_error
from wincore_nb.results.formatting import format_size, parse_size
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.errors import TuneError
from wincore_nb.tune.loop_formatter import LoopFormatter
from wincore_nb.tune.memory.allocation_trace import MemoryKind
from wincore_nb.tune.memory.first_call_recipe import FirstCallRecipe, get_model_signature
from wincore_nb.tune.memory.layer_names import name_models
from wincore_nb.tune.memory.memory_profiler import MemoryProfiler, release_error
from wincore_nb.tune.memory.memory_search import MemorySearch
from wincore_nb.tune.memory.offloading import release_pinned_memory
from wincore_nb.tune.memory.peak_model import PeakBreakdown
from wincore_nb.tune.memory.reduced_loop import ReducedLoop, Reduction
from wincore_nb.tune.memory.report import MemoryFitReport
from wincore_nb.tune.memory.report_builder import build_report, create_empty_report
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_formatter import CodeSection, RecipeFormatter
from wincore_nb.tune.tradeoff_candidates import limit_to_free_vram

# Batch norm needs two samples.
_FIRST_REDUCTION = Reduction(2, defers_logits=True, slices_updates=True, is_eager=True)
_MIN_LIMIT_BYTES = 2**16
_LATE_FAILURE_ADVICE = (
    "A trial of the unmodified code ran out of memory, although one training step fits. If the cell does so "
    "too, look for validation without torch.no_grad(), tensors kept from step to step, or a longer batch."
)


def parse_max_memory(max_memory: int | str | None) -> int | None:
    """Return `max_memory` in bytes.

    Raises:
        TuneError: It is not a size.
    """
    if max_memory is None:
        return None
    size_bytes = parse_size(max_memory) if isinstance(max_memory, str) else max_memory
    if not isinstance(size_bytes, int | float) or not _MIN_LIMIT_BYTES <= size_bytes < math.inf:
        raise TuneError(
            f'max_memory must be a size with a unit, such as "8GiB", or at least {_MIN_LIMIT_BYTES} bytes, '
            f"got {max_memory!r}."
        )
    return int(size_bytes)


def fit_training(
    train_fn: Callable[[], object],
    also: Iterable[Any],
    kinds: Collection[str],
    max_bytes: int | None,
    deadline: SearchDeadline,
    report_status: Callable[[str], object],
    create_formatter: Callable[[dict[str, Any]], RecipeFormatter] | None = None,
) -> MemoryFitReport:
    """Find the fastest recipe with which the loop in `train_fn` fits.

    Args:
        max_bytes: The user's limit, or None if the loop has run out of the device's memory.
        create_formatter: Returns a formatter for the loop's objects. By default, code goes inside `train_fn`.

    Raises:
        TuneError: No step can be traced.
        torch.OutOfMemoryError: Memory runs out even on one sample, although the weights would fit.
    """
    __tracebackhide__ = True
    deadline.reserved_s = -math.inf  # `MemorySearch` applies the budget between trials
    gc.collect()
    if torch.cuda.is_initialized():
        free()  # the traceback of an earlier out-of-memory error holds that step's tensors
    with open_experiment(train_fn, also, deadline.check_interrupt) as driver, ExitStack() as stack:
        stack.callback(release_pinned_memory)
        stack.callback((patches := Patches()).undo)
        loop = ReducedLoop(driver, _FIRST_REDUCTION, patches)
        report_status("starting the loop on two samples")
        try:
            _start_loop(loop, deadline)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory_error(error):
                raise
            release_error(error)
            if report := _report_persistent_memory(list(loop.reducer.input_shapes), max_bytes, deadline):
                return report
            raise
        available_bytes = _reserve_memory(loop.device, stack)
        stack.enter_context(loop.reducer.apply_reduction(loop.start_reduction))
        if create_formatter:
            formatter = create_formatter(loop.get_objects_by_role())
        else:
            formatter = _StatementFormatter(loop, driver.list_frames())
        profiler = MemoryProfiler(loop, deadline, formatter, available_bytes)
        limit_bytes = min(max_bytes or available_bytes, available_bytes)
        search = MemorySearch(profiler, kinds, limit_bytes, report_status)
        best = search.find_best()
        if not search.planners and not best:
            raise TuneError(
                f"The step's memory cannot be predicted, because its trace failed: {search.trace_failure}"
            )
        report = build_report(search, best, max_bytes)
    if max_bytes is None and search.get_unmodified_candidate():
        report = replace(report, advice=[_LATE_FAILURE_ADVICE, *report.advice])
    return replace(report, seconds=deadline.get_elapsed_s())


class _StatementFormatter(LoopFormatter):
    """Writes statements even for a Trainer, whose arguments would wrap the model in another order."""

    def __init__(self, loop: ReducedLoop, frames: list[FrameType]) -> None:
        super().__init__(loop.get_objects_by_role(), frames, loop.framework)
        self._optimizer_count = len(loop.inspection.optimizers)
        self._signatures = {role: get_model_signature(x) for role, x in name_models(loop.models).items()}

    def build_sections(self, recipe: Recipe) -> list[CodeSection]:
        changes = (x if x.kind == "fused" else replace(x, kind="statement") for x in recipe.changes)
        sections = super().build_sections(Recipe(tuple(changes)))
        if all(section.point for section in sections):
            return sections
        live_recipe = FirstCallRecipe(recipe, self._optimizer_count, (), model_signatures=self._signatures)
        return [
            replace(x, instruction=self._name_classes(x.instruction), live_recipe=live_recipe)
            for x in sections
        ]

    def _name_classes(self, instruction: str) -> str:
        """Say which object is meant by each model that has no variable."""
        for role, (class_name, _) in self._signatures.items():
            instruction = instruction.replace(f"`{role}`", f"`{role}` (the {class_name.rpartition('.')[2]})")
        return instruction


def _start_loop(loop: ReducedLoop, deadline: SearchDeadline) -> None:
    """Inspect the loop under the first reduction that works. The error of the last one propagates."""
    __tracebackhide__ = True
    while True:
        try:
            with loop.reducer.apply_reduction(loop.start_reduction):
                loop.inspect_behavior(deadline)
            return
        except (TuneError, PermissionError):
            raise
        except Exception as error:
            # A loop that skips cut batches may finish before its second step.
            if isinstance(error, ExperimentError) and not loop.start_reduction.cuts_batches:
                raise
            if not _select_next_start(loop, is_out_of_memory_error(error)):
                raise
            release_error(error)


def _select_next_start(loop: ReducedLoop, is_out_of_memory: bool) -> bool:
    """Change how `loop` starts after it has failed, and return whether there was anything left to try."""
    reduction = loop.start_reduction
    if is_out_of_memory and not reduction.offloads:
        loop.start_reduction = reduction._replace(offloads=True, cuts_batches=True, reduces_loss=True)
    elif is_out_of_memory:
        loop.start_reduction = reduction._replace(sample_count=reduction.sample_count and 1)
    elif reduction.offloads and reduction.cuts_batches:  # the code may rely on the batch size
        loop.start_reduction = reduction._replace(cuts_batches=False)
    elif reduction.sample_count and loop.reducer.dim == 0:  # the first dimension may be time
        loop.reducer.dim = 1
        return True
    elif reduction.sample_count and not (reduction.offloads or reduction.cuts_batches):
        loop.reducer.dim, loop.start_reduction = 0, reduction._replace(cuts_batches=True)
    else:  # the samples of this batch may not be separable
        loop.reducer.dim, loop.start_reduction = 0, reduction._replace(sample_count=None)
    return loop.start_reduction != reduction


def _reserve_memory(device: torch.device, stack: ExitStack) -> int:
    """Return the memory that this process can use, and limit a GPU to it until `stack` closes."""
    if device.type == "cuda":
        return stack.enter_context(limit_to_free_vram(device)).limit_bytes or 0
    used_bytes, total_bytes = hardware.get_ram_bytes()
    return total_bytes - used_bytes


def _report_persistent_memory(
    models: list[nn.Module], max_bytes: int | None, deadline: SearchDeadline
) -> MemoryFitReport | None:
    """Return a report if the tensors that any recipe needs exceed the limit."""
    modules = nn.ModuleList(models)
    weights = list(modules.parameters())
    if not weights:
        return None
    optimizers = [each for each in find_optimization_objects(modules) if isinstance(each, Optimizer)]
    by_kind = dict.fromkeys(map(str, MemoryKind), 0) | {
        MemoryKind.WEIGHTS.value: sum(each.nbytes for each in (*weights, *modules.buffers())),
        MemoryKind.GRADIENTS.value: sum(each.nbytes for each in weights if each.requires_grad),
        MemoryKind.OPTIMIZER_STATE.value: max(map(_estimate_state_bytes, optimizers), default=0),
    }
    with ExitStack() as stack:
        limit_bytes = min(max_bytes or 2**63, _reserve_memory(weights[0].device, stack))
    peak = PeakBreakdown(sum(by_kind.values()), by_kind, {})
    if peak.total_bytes <= limit_bytes:
        return None
    advice = (
        f"Not even one step on one sample could run. Weights, gradients and optimizer state alone need "
        f"{format_size(peak.total_bytes)}. Train fewer weights, as LoRA does, or use 8-bit optimizer state."
    )
    return replace(
        create_empty_report(weights[0].device, limit_bytes, deadline.budget_s),
        recipe_peak=peak,
        shortfall_bytes=peak.total_bytes - limit_bytes,
        advice=[advice],
        seconds=deadline.get_elapsed_s(),
    )


def _estimate_state_bytes(optimizer: Optimizer) -> int:
    """Count two values per trained weight for Adam and its variants, and one for momentum."""
    return sum(
        weight.nbytes * (2 + bool(group.get("amsgrad")) if "betas" in group else bool(group.get("momentum")))
        for group in optimizer.param_groups
        for weight in group["params"]
        if weight.requires_grad
    )
