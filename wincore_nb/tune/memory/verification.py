"""Decides how recipes are compared with the unmodified code, and whether micro-batches are exact."""

from __future__ import annotations

from torch import nn

from wincore_nb.tune.memory.layer_names import name_models
from wincore_nb.tune.memory.memory_profiler import MemoryProfiler
from wincore_nb.tune.memory.peak_model import MemoryPlan
from wincore_nb.tune.memory.planner import MemoryPlanner, find_last_true
from wincore_nb.tune.memory.split_calibration import BATCH_NORM_REASON, uses_batch_statistics

_REFERENCE_FRACTION = 0.7  # of the available memory, for the unmodified code
_MIXING_SAMPLE_COUNT, _MAX_MIXING_DRIFT, _ROUNDING_DRIFT_FACTOR = 5, 0.01, 4


def choose_sample_count(baseline: MemoryPlanner | None, available_bytes: int) -> int:
    """Return the number of samples of a batch that the unmodified code can hold, and at least 2."""
    if baseline is None:
        return 2
    predict_peak, max_bytes = baseline.peak_model.predict_peak, _REFERENCE_FRACTION * available_bytes
    return max(2, find_last_true(lambda n: predict_peak(n).total_bytes <= max_bytes, baseline.batch_size))


def find_mixing_reason(
    profiler: MemoryProfiler, planner: MemoryPlanner, baseline: MemoryPlanner | None
) -> str | None:
    """Return why micro-batches would change the gradient, or None.

    They are tested alone, so that the rounding error of mixed precision hides nothing.
    """
    models = nn.ModuleList(name_models(profiler.loop.models)[role] for role in planner.split_models)
    if uses_batch_statistics(models):
        return BATCH_NORM_REASON
    plan = MemoryPlan((), min(2, planner.batch_size - 1), planner.split_models, allows_mixing=True)
    sample_count = min(_MIXING_SAMPLE_COUNT, choose_sample_count(baseline, profiler.available_bytes))
    result = profiler.verify_update([], plan, sample_count)
    drift, rounding_drift = result.drift.gradient or 0, result.rounding_drift or 0
    if result.error or drift > max(_MAX_MIXING_DRIFT, _ROUNDING_DRIFT_FACTOR * rounding_drift):
        return f"the model mixes samples, and {result.error or f'it changes the gradient by {drift:.1%}'}"
    return None
