"""Decides whether a learning rate scheduler advances at the rate for which it was configured."""

from __future__ import annotations

from dataclasses import dataclass
from math import log
from typing import Any

from torch.optim import lr_scheduler

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.optimization.observation import get_max_lr

_MIN_STEPS = 4
_MIN_STEPS_WITHOUT_LOADER = 200
_COLLAPSED_FRACTION = 0.0101  # of the peak learning rate
_COLLAPSED_FRACTION_WITHOUT_LOADER = 0.00101  # there, a step may be a whole epoch
_MIN_COLLAPSED_RUN_RATIO = 2.5  # the run's length, relative to the step at which the rate collapsed
_MAX_PREDICTED_COLLAPSE_STEPS = 300
_MIN_WARM_UP_CALLS = 30  # more than a plausible number of warm-up epochs
_MIN_STEP_HORIZON = 500  # more than a plausible number of epochs


@dataclass
class ScheduleState:
    """What has been observed of one scheduler. It holds no reference to it, so it outlives the scheduler.

    Attributes:
        horizon: The number of `step()` calls after which the schedule ends, if it declares one.
        decay_calls: The number of calls that divide the learning rate by 1,000, if the decay is geometric.
        is_per_step: Whether it is designed to be stepped after every batch.
        base_lr: The learning rate that the schedule scales, which a warm-up reaches at its end.
        start: The optimizer's step count and the scheduler's `last_epoch` when it was first observed.
        step_count: The optimizer's steps from then to the latest observation.
        call_count: The scheduler's steps in the same period.
        collapse_step: The `step_count` since which the learning rate has been negligible.
    """

    name: str
    creation_line: SourceLine | None = None
    has_searched_creation: bool = False
    step_line: SourceLine | None = None
    horizon: int | None = None
    decay_calls: float | None = None
    is_per_step: bool = False
    start: tuple[int, int] | None = None
    step_count: int = 0
    call_count: int = 0
    base_lr: float = 0.0
    first_lr: float = 0.0
    lr: float = 0.0
    peak_lr: float = 0.0
    has_lr_changed: bool = False
    collapse_step: int | None = None

    def observe_step(self, scheduler: Any, step: int, lr: float, steps_per_epoch: int | None) -> None:
        """Update the state after the optimizer's step with index `step`."""
        if self.start is None:
            self.start, self.first_lr = (step, scheduler.last_epoch), lr
            self._read_configuration(scheduler)
        self.step_count, self.call_count = step - self.start[0], scheduler.last_epoch - self.start[1]
        self.has_lr_changed |= lr != self.first_lr
        self.lr, self.peak_lr = lr, max(self.peak_lr, lr)
        fraction = _COLLAPSED_FRACTION if steps_per_epoch else _COLLAPSED_FRACTION_WITHOUT_LOADER
        if lr > fraction * self.peak_lr or not self.peak_lr:
            self.collapse_step = None
        elif self.collapse_step is None:
            self.collapse_step = self.step_count

    def _read_configuration(self, scheduler: Any) -> None:
        attributes = vars(scheduler)
        self.base_lr = get_max_lr(scheduler.optimizer, "initial_lr") or 0.0
        self.horizon = (
            attributes.get("T_max") or attributes.get("total_steps") or attributes.get("total_iters")
        )
        self.is_per_step = isinstance(scheduler, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR))
        # The schedules of transformers are partial functions.
        keywords = getattr(next(iter(attributes.get("lr_lambdas", ())), None), "keywords", {})
        if "num_warmup_steps" in keywords:
            self.horizon = keywords.get("num_training_steps")
            self.is_per_step = True
        if type(scheduler) in (lr_scheduler.StepLR, lr_scheduler.ExponentialLR) and 0 < scheduler.gamma < 1:
            self.decay_calls = attributes.get("step_size", 1) * log(1e-3) / log(scheduler.gamma)


def diagnose_schedule(
    state: ScheduleState, steps_per_epoch: int | None, final_steps: int | None
) -> str | None:
    """Return "too_fast", "too_slow", "never_stepped" or None.

    Args:
        state: The scheduler's state.
        steps_per_epoch: The optimizer's steps per epoch, if known and above 1.
        final_steps: The optimizer's steps since the scheduler was first observed, if the run has ended.
    """
    if state.step_count < _MIN_STEPS:
        return None
    if state.call_count == 0:
        return "never_stepped" if _is_overdue(state, steps_per_epoch, final_steps) else None
    if state.call_count >= 0.9 * state.step_count:
        return "too_fast" if _ends_too_early(state, steps_per_epoch, final_steps) else None
    if _is_warm_up_too_long(state, steps_per_epoch, final_steps):
        return "too_slow"
    horizon = state.horizon
    if not horizon or state.call_count > 0.5 * state.step_count or state.call_count > 0.5 * horizon:
        return None
    if final_steps and 0.9 * horizon <= final_steps <= 1.1 * horizon:
        return "too_slow"
    is_stepped_per_epoch = steps_per_epoch and state.call_count <= state.step_count // steps_per_epoch + 1
    if state.is_per_step and is_stepped_per_epoch and horizon >= _MIN_STEP_HORIZON:
        return "too_slow"
    return None


def _is_warm_up_too_long(state: ScheduleState, steps_per_epoch: int | None, final_steps: int | None) -> bool:
    """Return whether a warm-up that advances once per epoch has a length that suits a count of batches."""
    if state.call_count > 0.5 * state.step_count or not state.first_lr < state.lr < 0.25 * state.base_lr:
        return False
    length = state.call_count * (state.base_lr - state.first_lr) / (state.lr - state.first_lr)
    is_rising = state.call_count >= 2 and state.lr == state.peak_lr
    min_length = max(_MIN_WARM_UP_CALLS, steps_per_epoch or 0) if final_steps else _MIN_STEP_HORIZON
    return is_rising and length >= min_length


def _is_overdue(state: ScheduleState, steps_per_epoch: int | None, final_steps: int | None) -> bool:
    """Return whether a scheduler that has not been stepped should have been."""
    if state.has_lr_changed:
        return False
    if state.lr == 0 and (final_steps or (state.is_per_step and state.step_count >= 12)):
        return True
    if steps_per_epoch:
        return state.step_count > (1 if state.is_per_step else 2) * steps_per_epoch
    return bool(final_steps) and (state.is_per_step or state.step_count >= _MIN_STEPS_WITHOUT_LOADER)


def _ends_too_early(state: ScheduleState, steps_per_epoch: int | None, final_steps: int | None) -> bool:
    """Return whether a schedule that advances at every step is over long before the training is."""
    if state.name == "ReduceLROnPlateau" and not steps_per_epoch:
        return False
    if (
        state.collapse_step
        and (final_steps or state.step_count) >= _MIN_COLLAPSED_RUN_RATIO * state.collapse_step
    ):
        return True
    if state.name == "CosineAnnealingLR" and state.horizon:  # past T_max, the learning rate rises again
        if not steps_per_epoch:
            return state.call_count > 3 * state.horizon
        return state.call_count > (1.5 if state.horizon < steps_per_epoch else 3) * state.horizon and (
            state.horizon != steps_per_epoch
        )
    return bool(
        steps_per_epoch
        and state.decay_calls
        and state.decay_calls <= min(steps_per_epoch, _MAX_PREDICTED_COLLAPSE_STEPS)
    )
