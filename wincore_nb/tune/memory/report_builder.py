"""Turns a finished `MemorySearch` into a report, with the options that it leaves to the user."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch

from wincore_nb.results.formatting import format_list, format_size
from wincore_nb.tune.memory import memory_changes
from wincore_nb.tune.memory.allocation_trace import MemoryKind
from wincore_nb.tune.memory.attention import list_convertible_layers
from wincore_nb.tune.memory.layer_names import group_by_block, name_layers
from wincore_nb.tune.memory.memory_search import USABLE_FRACTION, MemoryCandidate, MemorySearch
from wincore_nb.tune.memory.peak_model import MemoryPlan, PeakBreakdown
from wincore_nb.tune.memory.planner import MemoryPlanner, find_last_true
from wincore_nb.tune.memory.report import MemoryCapacity, MemoryFitReport, MemoryTrial
from wincore_nb.tune.recipe import Recipe, RecipeChange

_GPU_SIZES_GIB = (4, 6, 8, 12, 16, 24, 32, 48, 80)
_MIN_NOTABLE_FRACTION = 0.1  # of the peak
_EIGHT_BIT_SAVING = 0.74  # of fp32 state; each block of values also stores a scale


def create_empty_report(device: torch.device, limit_bytes: int, budget_s: float) -> MemoryFitReport:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return MemoryFitReport(
        *(name, "", None, None, None, None, [], "out of memory", "the predicted peak", 0.0, budget_s),
        limit_bytes=limit_bytes,
        batch_size=1,
    )


def build_report(
    search: MemorySearch, best: MemoryCandidate | None, max_bytes: int | None
) -> MemoryFitReport:
    """`max_bytes` is the limit that the user asked for, which may exceed the device's memory."""
    runner, baseline = search.profiler.runner, search.baseline
    changes, planner, plan = (
        (best.changes, best.planner, best.plan) if best else _find_smallest_recipe(search)
    )
    peak = _predict_by_block(search, planner, plan)
    baseline_peak = (
        _predict_by_block(search, replace(baseline, blocks=planner.blocks), MemoryPlan())
        if baseline
        else None
    )
    recipe = memory_changes.build_recipe([*changes, *memory_changes.convert_plan(search.loop, plan)])
    if best:
        best.trial = replace(best.trial, outcome="kept")
    unmodified = search.get_unmodified_candidate()
    measured = [each.trial.peak_bytes for each in search.candidates if each.is_too_large]
    needed_bytes = min(filter(None, measured), default=peak.total_bytes)
    return replace(
        create_empty_report(search.loop.device, search.limit_bytes, runner.deadline.budget_s),
        code=best.trial.code if best else "",
        sections=runner.formatter.build_sections(recipe) if best else (),
        speedup=best.trial.speedup if best else None,
        before_s=unmodified.trial.step_s if unmodified else None,
        after_s=best.trial.step_s if best else None,
        peak_bytes=baseline_peak.total_bytes if baseline_peak else None,
        trials=[
            *search.failures,
            *(each.trial for each in search.candidates),
            *_iter_tradeoffs(search, planner, peak),
        ],
        disturbance=runner.contention_monitor.warning,
        batch_size=planner.batch_size,
        baseline_peak=baseline_peak,
        recipe_peak=peak,
        best=best.trial if best else None,
        shortfall_bytes=0 if best else max(0, needed_bytes - search.limit_bytes),
        capacities=list(_iter_capacities(search, planner, max_bytes)),
        advice=[*_iter_verification_advice(best), *_iter_advice(search, planner, peak)],
        notes=list(_iter_notes(search, max_bytes)),
        _baseline_model=baseline.peak_model if baseline and planner.batch_size > 1 else None,
    )


def _find_smallest_recipe(search: MemorySearch) -> tuple[list[RecipeChange], MemoryPlanner, MemoryPlan]:
    planners = [(changes, search.restrict_planner(changes, planner)) for changes, planner in search.planners]
    recipes = [(changes, planner, planner.create_smallest_plan()) for changes, planner in planners]
    return min(recipes, key=lambda each: each[1].predict_peak(each[2]).total_bytes)


def _predict_by_block(search: MemorySearch, planner: MemoryPlanner, plan: MemoryPlan) -> PeakBreakdown:
    peak = planner.predict_peak(plan)
    sizes = group_by_block(peak.bytes_by_layer, planner.blocks)
    return replace(peak, bytes_by_layer={_format_layer_name(search, x): size for x, size in sizes.items()})


def _format_layer_name(search: MemorySearch, name: str) -> str:
    """Replace the role in a name such as "model1.blocks.3" with the user's variable."""
    role, _, path = name.partition(".")
    recipe = Recipe((RecipeChange("statement", "", f"{{{role}}}"),))
    variable = search.profiler.runner.formatter.render_lines(recipe)
    return f"{variable}.{path}" if path else f"{variable}, outside its layers"


def _iter_tradeoffs(
    search: MemorySearch, planner: MemoryPlanner, peak: PeakBreakdown
) -> Iterator[MemoryTrial]:
    """Yield the options that change the mathematics. They are predicted, and never run."""
    max_bytes, loop = USABLE_FRACTION * search.limit_bytes, search.loop
    unrestricted = next(
        (each for _, each in search.planners if each.peak_model is planner.peak_model), planner
    )
    plan = unrestricted.find_plan("micro_batches", max_bytes) or unrestricted.find_plan("both", max_bytes)
    if search.mixing_reason and plan and plan.micro_batch_size:
        recipe = memory_changes.build_recipe(
            memory_changes.convert_plan(loop, plan._replace(allows_mixing=True))
        )
        yield MemoryTrial(
            "micro_batches",
            f"Micro-batches of {plan.micro_batch_size}",
            "apart",
            f"{search.mixing_reason}; it replaces the recipe's checkpointing",
            line=search.profiler.runner.formatter.render_lines(recipe).replace("\n", "; "),
            predicted_bytes=unrestricted.predict_peak(plan).total_bytes,
        )
    state_bytes = peak.bytes_by_kind[MemoryKind.OPTIMIZER_STATE]
    names = {type(each) for each in loop.inspection.optimizers}
    if (
        names <= {torch.optim.Adam, torch.optim.AdamW}
        and state_bytes > _MIN_NOTABLE_FRACTION * peak.total_bytes
    ):
        saving = _EIGHT_BIT_SAVING if loop.weights[0].dtype == torch.float32 else 2 * _EIGHT_BIT_SAVING - 1
        name = type(loop.inspection.optimizers[0]).__name__
        yield MemoryTrial(
            "optimizer_state",
            "8-bit optimizer state",
            "apart",
            "the moments are rounded, so the updates differ",
            line=f"from torchao.optim import {name}8bit  # use it in place of torch.optim.{name}",
            predicted_bytes=peak.total_bytes - int(saving * state_bytes),
        )


def _iter_capacities(
    search: MemorySearch, planner: MemoryPlanner, max_bytes: int | None
) -> Iterator[MemoryCapacity]:
    """Yield a row for common GPU sizes near the limit, and for the limit itself."""
    limit_bytes, baseline = max_bytes or search.limit_bytes, search.baseline
    sizes = [each * 2**30 for each in _GPU_SIZES_GIB if limit_bytes / 2 <= each * 2**30 <= 4 * limit_bytes]
    sizes = [each for each in sizes if format_size(each) != format_size(limit_bytes)]
    sizes = sizes or [limit_bytes // 2, 2 * limit_bytes, 4 * limit_bytes]

    @cache
    def predict_baseline_bytes(batch_size: int) -> float:
        return baseline.peak_model.predict_peak(batch_size).total_bytes if baseline else float("inf")

    requirements = {
        "no change": predict_baseline_bytes(planner.batch_size),
        "the recipe, without checkpointing or micro-batches": planner.predict_peak(MemoryPlan()).total_bytes,
        "checkpointing or micro-batches": planner.predict_peak(planner.create_smallest_plan()).total_bytes,
    }

    def describe_capacity(size_bytes: int) -> MemoryCapacity:
        usable_bytes = USABLE_FRACTION * size_bytes
        requirement = next(
            (text for text, each in requirements.items() if each <= usable_bytes), "more memory"
        )
        if not baseline or planner.batch_size == 1:
            return MemoryCapacity(size_bytes, None, requirement)
        max_batch_size = find_last_true(lambda each: predict_baseline_bytes(each) <= usable_bytes)
        return MemoryCapacity(size_bytes, max_batch_size, requirement)

    return map(describe_capacity, sorted({*sizes, limit_bytes}))


def _iter_verification_advice(best: MemoryCandidate | None) -> Iterator[str]:
    if best and best.plan.micro_batch_size and best.trial.verified_samples == 1:
        yield (
            "The unmodified code can hold only one sample, so the micro-batches were not compared with a "
            "larger batch. They give the same gradient unless the model mixes samples."
        )


def _iter_advice(search: MemorySearch, planner: MemoryPlanner, peak: PeakBreakdown) -> Iterator[str]:
    stored = planner.peak_model.compute_stored_bytes(planner.batch_size)
    scores = planner.peak_model.compute_stored_bytes(planner.batch_size, "_softmax")
    layers = {name: layer for layer, name in name_layers(search.loop.models).items()}
    names = [name for name in scores if name and not list_convertible_layers(layers[name])]
    if (score_bytes := sum(scores[name] for name in names)) > _MIN_NOTABLE_FRACTION * stored.total():
        labels = [_format_layer_name(search, name) for name in names]
        yield (
            f"The softmax in {format_list('layer', labels)} stores {format_size(score_bytes)}. If it is "
            "attention, torch.nn.functional.scaled_dot_product_attention gives the same result without it."
        )
    if (other_bytes := peak.bytes_by_kind[MemoryKind.OTHER]) > 2 * _MIN_NOTABLE_FRACTION * search.limit_bytes:
        yield (
            f"{format_size(other_bytes)} is in tensors that the step does not create, such as a dataset or "
            "the variables of a failed run. %vram lists them."
        )


def _iter_notes(search: MemorySearch, max_bytes: int | None) -> Iterator[str]:
    if max_bytes and max_bytes > search.limit_bytes:
        yield (
            f"Only {format_size(search.limit_bytes)} is available, so recipes ran under that limit. The row "
            f"for {format_size(max_bytes)} is a prediction."
        )
    if not search.loop.has_fixed_shapes:
        yield "Batches differ in shape. The figures are for the largest of the first few, so leave a margin."
    if len(search.loop.devices) > 1:
        yield f"Only the memory of {search.loop.device} is counted."
