"""The learning-rate range test: train while the rate grows exponentially, until the loss diverges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch.optim import Optimizer

from wincore_nb.check.replay_trainer import ReplayTrainer, get_peak_learning_rate
from wincore_nb.check.step_recorder import RecordedStep

_MIN_RATE, _MAX_RATE = 1e-6, 10.0
# A trained model memorizes the few recorded batches at rates that would erase what it has learned.
_DIVISOR, _FINE_TUNING_DIVISOR = 10, 50
_SMOOTHING = 0.5
_MIN_RELATIVE_DECREASE = 0.01
_MINIMUM_TOLERANCE = 0.03  # relative to the whole decrease
_MAX_STABLE_INCREASE = 0.05  # above the lowest loss, relative to the initial one


@dataclass(frozen=True)
class LearningRateRange:
    """The result of the range test, with the loop's own optimizer.

    Attributes:
        points: Each learning rate, and the smoothed loss after a step at that rate.
        current: The loop's learning rate, after any warm-up.
        lowest_loss_rate: The rate at which the loss first neared its minimum before any instability, or None
            if it never fell.
        suggested: A tenth of that rate, a fiftieth for a model that is already trained, or None.
        is_fine_tuning: Whether the model was taken to be already trained.
    """

    points: list[tuple[float, float]]
    current: float
    lowest_loss_rate: float | None
    suggested: float | None
    is_fine_tuning: bool


def measure_learning_rate_range(
    steps: Sequence[RecordedStep], optimizers: Sequence[Optimizer], step_count: int, is_fine_tuning: bool
) -> LearningRateRange:
    """Take up to `step_count` steps, cycling through the batches of `steps`."""
    current, trainer = get_peak_learning_rate(optimizers), ReplayTrainer(optimizers)
    # Subtracting each batch's loss at the initial weights removes the differences between batches.
    with torch.enable_grad():  # the loss may contain a derivative
        baselines = [sum(each.compute_loss().item() for each in step.programs) for step in steps]
    initial = smoothed = fmean(baselines)
    rates = np.geomspace(_MIN_RATE, _MAX_RATE, step_count).tolist()
    trainer.run_step(steps[0].programs, rates[0])
    points = []
    for index, rate in enumerate(rates, 1):
        loss = trainer.run_step(steps[index % len(steps)].programs, rates[min(index, step_count - 1)])
        if not math.isfinite(loss):
            break
        loss = max(loss + initial - baselines[index % len(steps)], min(loss, 0.0))  # keeps its sign
        smoothed += (1 - _SMOOTHING) * (loss - smoothed)
        points.append((rate, min(smoothed, initial + abs(initial))))
        if smoothed > initial + abs(initial):
            break
    if (best_rate := _find_lowest_loss_rate(points, initial)) is None:
        return LearningRateRange(points, current, None, None, is_fine_tuning)
    divisor = _FINE_TUNING_DIVISOR if is_fine_tuning else _DIVISOR
    return LearningRateRange(points, current, best_rate, float(f"{best_rate / divisor:.0e}"), is_fine_tuning)


def _find_lowest_loss_rate(points: list[tuple[float, float]], initial: float) -> float | None:
    """Return the first rate at which the loss is close to its stable minimum, or None if it never fell."""
    lowest = initial
    for _, loss in points:
        if loss > lowest + _MAX_STABLE_INCREASE * abs(initial):
            break  # a later minimum is noise
        lowest = min(lowest, loss)
    if initial - lowest <= _MIN_RELATIVE_DECREASE * abs(initial):
        return None
    # Once the batches are memorized, the gradient vanishes, and the loss stays low at far too high a rate.
    return next(rate for rate, loss in points if loss <= lowest + _MINIMUM_TOLERANCE * (initial - lowest))
