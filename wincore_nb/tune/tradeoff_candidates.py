"""Evaluates the trade-offs that are left to the user: a larger batch, and activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, replace

import torch

from wincore_nb import hardware
from wincore_nb.benchmarking.timer import Speedup
from wincore_nb.memory import VramLimit, limit_vram, recommended_dataloader_kwargs
from wincore_nb.tune import batches
from wincore_nb.tune.recipe import Recipe, RecipeChange
from wincore_nb.tune.report import TuneTrial
from wincore_nb.tune.trial_evaluator import TrialEvaluator

_TARGET_VRAM_FRACTION = 0.9  # the rest is for fragmentation, validation and the desktop
_MAX_ATTEMPTS, _MIN_GROWTH_RATIO = 8, 1.05
_MAX_GROWTH_FACTOR, _MIN_BATCHES_PER_EPOCH = 8, 20
_STEPS_PER_SEARCH, _MAX_BUDGET_FRACTION = 12, 0.15
# Error messages for an oversized batch, from the allocator, cuDNN and kernels with 32-bit indices.
_SIZE_ERROR_MARKERS = (
    "out of memory",
    "ALLOC_FAILED",
    "unable to find an engine",
    "32BitIndexMath",
    "INT_MAX",
)


def evaluate_checkpointing(
    evaluator: TrialEvaluator, trial: TuneTrial, baseline: Recipe, change: RecipeChange
) -> TuneTrial:
    """Measure the time and memory of activation checkpointing against `baseline`."""
    return _mark_as_tradeoff(
        evaluator, evaluator.evaluate_trial(trial, baseline, baseline.with_change(change)), baseline, change
    )


def _mark_as_tradeoff(
    evaluator: TrialEvaluator, trial: TuneTrial, baseline: Recipe, change: RecipeChange
) -> TuneTrial:
    """Give a measured `trial` the outcome "apart", its own line of code, and the baseline's peak memory."""
    if trial.speedup is None:
        return trial
    line = evaluator.runner.formatter.render_lines(Recipe((change,)))
    return replace(
        trial, outcome="apart", line=line, peak_before_bytes=evaluator.measure_peak_bytes(baseline)
    )


def evaluate_largest_batch(evaluator: TrialEvaluator, trial: TuneTrial, baseline: Recipe) -> TuneTrial:
    """Find the largest batch size that fits, and time it on the repeated samples of a real batch.

    The speed-up in the returned trial is per sample.
    """
    loop, deadline = evaluator.runner.loop, evaluator.deadline
    loader, size = batches.get_data_loader(loop.loader), batches.get_batch_size(loop.loader)
    assert loader is not None and size
    sample_bytes = max(map(batches.count_batch_bytes, loop.batches)) / size
    step_s = (
        evaluator.time_recipe(baseline, with_loading=False, remeasure=False).median_s
        * loop.inspection.calls_per_update
    )
    time_s = min(deadline.get_remaining_s(), _MAX_BUDGET_FRACTION * deadline.budget_s)
    used_bytes, total_bytes = hardware.get_ram_bytes()
    sample_count = batches.get_length(loader.sampler) or batches.get_length(loader.dataset)
    # The reason to report -> an upper bound on the batch size.
    limits = {
        "a larger batch needs a larger budget": int(size * time_s / _STEPS_PER_SEARCH / step_s),
        "several larger batches would not fit in RAM": int((total_bytes - used_bytes) / 10 / sample_bytes),
        "a much larger batch rarely converges as well": _MAX_GROWTH_FACTOR * size,
        "an epoch would have too few updates": (sample_count or 2**31) // _MIN_BATCHES_PER_EPOCH,
    }
    reason, max_size = min(limits.items(), key=lambda item: item[1])

    def build_change(batch_size: int) -> RecipeChange:
        options = {"batch_size": batch_size}
        worker_count = baseline.merge_loader_options().get("num_workers", loader.num_workers)
        plan = recommended_dataloader_kwargs(int(batch_size * sample_bytes) or None)
        if worker_count and batches.is_memory_limited(plan.reason):
            options |= {"num_workers": max(1, min(worker_count, plan.num_workers)), "prefetch_factor": 1}
        return RecipeChange("batch", "", "", options)

    def measure_peak_bytes(batch_size: int) -> int | None:
        try:
            return evaluator.measure_peak_bytes(baseline.with_change(build_change(batch_size)))
        except RuntimeError as error:
            if not any(marker in str(error) for marker in _SIZE_ERROR_MARKERS):
                raise
            return None
        finally:
            torch.cuda.empty_cache()  # cached blocks of another size would fragment memory

    with limit_to_free_vram(loop.device) as limit:
        new_size = find_largest_batch_size(
            measure_peak_bytes,
            size,
            evaluator.measure_peak_bytes(baseline) or 0,
            limit.limit_bytes or 0,
            max_size,
        )
        reason = reason if new_size > max_size / _MIN_GROWTH_RATIO - 8 else "it fills the GPU's memory"
        if loader.drop_last and (reduced := limit_dropped_samples(new_size, size, sample_count)) != new_size:
            new_size, reason = reduced, "drop_last would discard more samples from a larger batch"
        if new_size == size:
            return replace(trial, outcome="not tried", reason=f"the batch stays at {size}: {reason}")
        trial = replace(trial, label=f"Batch of {new_size:,}", batch_size=new_size)
        trial = _mark_as_tradeoff(
            evaluator,
            evaluator.evaluate_trial(trial, baseline, baseline.with_change(build_change(new_size))),
            baseline,
            build_change(new_size),
        )
    torch.cuda.empty_cache()
    if trial.speedup is None:
        return trial
    return replace(
        trial, reason=reason, speedup=Speedup(*(each * new_size / size for each in astuple(trial.speedup)))
    )


def limit_dropped_samples(max_size: int, current_size: int, sample_count: int | None) -> int:
    """Return the largest batch size up to `max_size` at which `drop_last` discards no more than now."""
    if not sample_count:
        return current_size
    sizes = range(max_size, current_size - 1, -1)
    return next(size for size in sizes if sample_count % size <= sample_count % current_size)


def limit_to_free_vram(device: torch.device) -> VramLimit:
    """Limit allocations to the free VRAM. Beyond it, the Windows driver spills to RAM instead of failing."""
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    fraction = (0.98 * free_bytes + torch.cuda.memory_reserved(device)) / total_bytes
    return limit_vram(min(fraction, torch.cuda.get_per_process_memory_fraction(device)), device)


def find_largest_batch_size(
    measure_peak_bytes: Callable[[int], int | None],
    size: int,
    peak_bytes: int,
    limit_bytes: int,
    max_size: int,
) -> int:
    """Search for the largest batch size that fits in memory.

    Memory use is nearly linear in the batch size, so secant steps converge in a few attempts.

    Args:
        measure_peak_bytes: Returns the peak memory at a batch size, or None if it runs out of memory.
        size: The current batch size.
        peak_bytes: The peak memory at `size`.
        limit_bytes: The available memory.
        max_size: The upper bound of the search.

    Returns:
        `size`, or a larger size that ran successfully.
    """
    fitted = [(0, 0), (size, peak_bytes)]  # (batch size, peak bytes) of each size that fit
    min_failed_size, target_bytes = max_size + 1, _TARGET_VRAM_FRACTION * limit_bytes
    for _ in range(_MAX_ATTEMPTS):
        (small, small_bytes), (large, large_bytes) = fitted[-2:]
        sample_bytes = max(1.0, (large_bytes - small_bytes) / (large - small))
        guess = min(max_size, int(large + (target_bytes - large_bytes) / sample_bytes))
        if guess >= min_failed_size:
            guess = (large + 2 * min_failed_size) // 3
        guess -= guess % 8 if guess >= 32 else 0
        if guess < _MIN_GROWTH_RATIO * large:
            break
        guess_bytes = measure_peak_bytes(guess)
        if guess_bytes is None or guess_bytes > (target_bytes + limit_bytes) / 2:
            min_failed_size = guess
        else:
            fitted.append((guess, guess_bytes))
    return fitted[-1][0]
