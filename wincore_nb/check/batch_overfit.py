"""The `cannot_overfit_batch` experiment: train on one batch, with Adam at several learning rates."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from wincore_nb.check.loss_program import LossProgram
from wincore_nb.check.loss_terms import LossTerm, measure_loss_terms
from wincore_nb.check.model_function import list_model_functions
from wincore_nb.check.operation_trace import TracedOperation, get_location_data, trace_operations
from wincore_nb.check.outcome import ExperimentOutcome, create_finding, create_pass, create_skip
from wincore_nb.check.replay_trainer import ReplayTrainer
from wincore_nb.diagnostics.probes.provenance.call_stack import get_innermost_line
from wincore_nb.results.formatting import format_number

_LEARNING_RATES = (1e-3, 1e-2, 1e-4, 1e-1)  # one of these suits nearly any model, so the rate is not tested
_MAX_STEPS = 100  # per learning rate
_MIN_STEPS = 10  # before the deadline applies
_FITTED_RATIO = 0.2  # of the lowest loss to the initial one
_PLATEAU_RATIO = 0.4  # the highest that passes if the loss can reach zero
_STALLED_RATIO = 0.95  # the same for any other loss
_MIN_FEATURES = 8
_MAX_DIVERGED_RATIO = 100
_MIN_PARAMETERS_PER_ELEMENT = 8
_MIN_UNBOUNDED_MAGNITUDE = 20.0
_MIN_INITIAL_LOSS = 1e-4
_WEIGHTED_PATTERN = re.compile(r"linear|conv\d|conv_|mm|matmul|einsum|embedding")
_BOUNDED_PATTERN = re.compile(r"relu|sigmoid|(hard)?tanh|softmax|clamp|clip|round|floor|sign|normalize|abs")


def check_batch_overfit(
    program: LossProgram,
    parameters: Sequence[Tensor],
    restore_state: Callable[[], object],
    deadline_s: float,
    has_loader: bool,
) -> ExperimentOutcome:
    """Report a loss that does not fall, or that falls without bound.

    Args:
        program: The loss of one batch.
        parameters: The parameters to train.
        restore_state: Resets the weights.
        deadline_s: The `monotonic` time after which to stop.
        has_loader: Whether the batch came from a DataLoader, which a policy gradient's does not.
    """
    initial = program.loss
    if abs(initial) < _MIN_INITIAL_LOSS:
        return create_skip("The loss is already close to zero.")
    target = _FITTED_RATIO * initial if initial > 0 else min(10 * initial, -_MIN_UNBOUNDED_MAGNITUDE)
    losses, is_complete = _minimize_loss(program, parameters, restore_state, target, deadline_s)
    restore_state()
    outcome = _create_outcome(program, parameters, min(losses), target, is_complete, has_loader)
    return outcome._replace(losses=tuple(losses))


def _create_outcome(
    program: LossProgram,
    parameters: Sequence[Tensor],
    lowest: float,
    target: float,
    is_complete: bool,
    has_loader: bool,
) -> ExperimentOutcome:
    initial, terms = program.loss, measure_loss_terms(program)
    change = f"from {format_number(initial)} to {format_number(lowest)}"
    data: dict[str, Any] = {"initial_loss": initial, "lowest_loss": lowest}
    if initial < 0 and lowest <= target:
        message = (
            f"The loss on one batch is negative and has no lower bound: it fell {change}. If it is a "
            "log-likelihood or another score to maximize, it lacks a minus sign."
        )
        line = get_innermost_line(program.loss_stack) or program.line
        return create_finding("warning" if has_loader else "info", message, line, **data)
    element_count = max((term.element_count for term in terms), default=1)
    parameter_count = sum(each.numel() for each in parameters)
    is_too_small = parameter_count < _MIN_PARAMETERS_PER_ELEMENT * element_count
    can_memorize = is_complete and not is_too_small and _can_reach_zero(program, terms)
    if initial - lowest > (1 - (_PLATEAU_RATIO if can_memorize else _STALLED_RATIO)) * abs(initial):
        return create_pass(f"The loss on one repeated batch fell {change}.")
    if not is_complete:
        return create_skip(f"The loss on one batch went {change} before the time budget ended.")
    message = (
        f"The model cannot overfit one batch: the loss only went {change} in {_MAX_STEPS} steps of Adam, at "
        f"any learning rate from {min(_LEARNING_RATES):g} to {max(_LEARNING_RATES):g}. "
    )
    if is_too_small or initial < 0:
        return create_finding("info", message + "That is expected if it has already converged.", **data)
    advice = "Look for an output activation that cannot reach the targets, or a `round`, `clamp` or `detach`."
    if operation := _find_saturated_operation(program):
        advice = (
            f"The output of {operation.describe_location()} is bounded or has no gradient. Check that "
            "it can reach the targets."
        )
    return create_finding("warning", message + advice, **data, **get_location_data(operation))


def _can_reach_zero(program: LossProgram, terms: list[LossTerm]) -> bool:
    """Return whether the loss has no floor, and the inputs have enough features to tell the samples apart."""
    inputs = [each.value for function in list_model_functions([program]) for each in function.inputs[:1]]
    has_features = any(
        each.is_floating_point() and each.ndim > 1 and each[0].numel() >= _MIN_FEATURES for each in inputs
    )
    return has_features and len(terms) == 1 and terms[0].can_reach_zero


def _find_saturated_operation(program: LossProgram) -> TracedOperation | None:
    """Return the first bounded operation after the model's last weights, which nothing can scale back."""
    for function in list_model_functions([program]):
        operations = trace_operations(function.models, function.compute_outputs)
        tail = list(takewhile(lambda each: not _WEIGHTED_PATTERN.search(each.name), reversed(operations)))
        return next((each for each in reversed(tail) if _BOUNDED_PATTERN.match(each.name)), None)
    return None


def create_adam_trainer(parameters: Sequence[Tensor]) -> ReplayTrainer:
    """Return a trainer with a new Adam optimizer, whose state does not depend on the user's."""
    has_fp16 = any(each.dtype == torch.float16 for each in parameters)  # the default epsilon rounds to zero
    return ReplayTrainer([torch.optim.Adam(parameters, eps=1e-4 if has_fp16 else 1e-8)])


def _minimize_loss(
    program: LossProgram,
    parameters: Sequence[Tensor],
    restore_state: Callable[[], object],
    target: float,
    deadline_s: float,
) -> tuple[list[float], bool]:
    """Return the losses at the best learning rate, and False if the deadline ended the search."""
    curves = [[program.loss]]
    for learning_rate in _LEARNING_RATES:
        restore_state()
        trainer = create_adam_trainer(parameters)
        curves.append(losses := [])
        for index in range(_MAX_STEPS):
            loss = trainer.run_step([program], learning_rate)
            if not math.isfinite(loss) or loss > _MAX_DIVERGED_RATIO * abs(program.loss):
                break
            losses.append(loss)
            if loss <= target:
                return losses, True
            if index >= _MIN_STEPS and monotonic() > deadline_s:
                return _select_lowest_curve(curves), False
    return _select_lowest_curve(curves), True


def _select_lowest_curve(curves: list[list[float]]) -> list[float]:
    return min(filter(None, curves), key=min)
