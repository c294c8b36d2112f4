"""The `accumulation_mismatch` experiment: compare the accumulated gradient with the full batch's.

The full batch may not fit in memory, so its gradient is computed from the micro-batches, by giving every
sample the same weight. Dropout masks and batch statistics are then equal on both sides.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wincore_nb._torch.tensor_tree import unflatten_tree
from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb.check.loss_program import LossProgram, RecordedCall
from wincore_nb.check.loss_terms import LossTerm, measure_loss_terms
from wincore_nb.check.outcome import ExperimentOutcome, create_finding, create_pass, create_skip
from wincore_nb.check.step_recorder import RecordedStep, sample_gradients

_MAX_RELATIVE_ERROR = 0.1
_SCALE_TOLERANCE = 0.02


def check_accumulation(steps: Sequence[RecordedStep], parameters: Sequence[Tensor]) -> ExperimentOutcome:
    """The weights must be those with which the first of `steps` began."""
    step = steps[0]
    programs, count, actual = step.programs, len(step.programs), step.accumulated_gradient
    if count < 2 or actual is None:
        return create_skip("The loop does not accumulate gradients.")
    if len({(each.line, *(call.function for call in each.calls if call.is_model)) for each in programs}) > 1:
        return create_skip("The backward passes of a step are different losses, not micro-batches.")
    all_terms, gradients = _replay_micro_batches(programs, parameters)
    total = torch.stack(gradients).sum(0)
    if not (total.isfinite().all() and actual.isfinite().all() and total.any()):
        return create_skip("The gradient is zero or not finite.")
    line = programs[0].line
    location = f" at {format_source_location(*line)}" if line else ""
    if (error := _compute_error(actual, total)) > _MAX_RELATIVE_ERROR:
        if _compute_error(actual, gradients[-1]) < _SCALE_TOLERANCE:
            cause = (
                "It equals the last one's, so `zero_grad()` runs between them. Call it once per "
                "optimizer step."
            )
        else:
            cause = "It is modified between them: clip and clear it only once per optimizer step."
        message = (
            f"The gradient after {count} micro-batches{location} differs from their sum by "
            f"{error:.0%}. {cause}"
        )
        return create_finding("warning", message, line, relative_error=error)
    if not all_terms[0] or len(set(map(len, all_terms))) > 1:
        return create_skip(
            "The micro-batches add up, but the loss has no mean or sum to derive their weights from."
        )
    columns = list(zip(*all_terms, strict=True))  # one term in every micro-batch
    terms = max(columns, key=lambda column: abs(column[0].weight * column[0].value))
    if not any(_is_close(_sum_weights(column), 1) for column in columns) and (
        problem := _describe_wrong_scale(step, _sum_weights(terms), len(columns) == 1)
    ):
        message = (
            f"The gradient accumulated{location} is {_sum_weights(terms):.3g} times the full batch's. "
            f"{problem}"
        )
        return create_finding("warning", message, line, scale=_sum_weights(terms))
    index = columns.index(terms)
    errors = [_compute_weighting_error(terms, gradients)]
    # The label counts of one step may be nearly equal by chance.
    for later_step in steps[1:]:
        if max(errors) <= _MAX_RELATIVE_ERROR and _has_same_shapes(later_step.programs, programs):
            later_terms, later_gradients = _replay_micro_batches(later_step.programs, parameters)
            if all(len(each) == len(columns) for each in later_terms):
                errors.append(
                    _compute_weighting_error([each[index] for each in later_terms], later_gradients)
                )
    if (error := max(errors)) > _MAX_RELATIVE_ERROR:
        message = (
            f"The gradient accumulated{location} differs from the full batch's by {error:.0%}, "
            "because labels "
            'in different micro-batches have different weights. Use `reduction="sum"`, and divide by the '
            f"number of labels in all {count} micro-batches."
        )
        return create_finding("warning", message, line, relative_error=error)
    return create_pass(f"The gradient of {count} micro-batches is within {error:.1%} of the full batch's.")


def _replay_micro_batches(
    programs: Sequence[LossProgram], parameters: Sequence[Tensor]
) -> tuple[list[list[LossTerm]], list[Tensor]]:
    """Return the loss terms and the sampled gradient of each of `programs`."""
    all_terms, gradients = [], []
    for program in programs:
        for parameter in parameters:
            parameter.grad = None
        all_terms.append(measure_loss_terms(program, program.gradient_scale))
        gradients.append(sample_gradients(parameters))
    return all_terms, gradients


def _compute_weighting_error(terms: Sequence[LossTerm], gradients: Sequence[Tensor]) -> float:
    """Return the relative error of the sum of `gradients`, against one in which all labels weigh the same."""
    element_count = sum(term.element_count for term in terms)
    mean_weight = sum(term.element_weight * term.element_count for term in terms) / element_count
    expected = [
        each * (mean_weight / term.element_weight) for each, term in zip(gradients, terms, strict=True)
    ]
    return _compute_error(torch.stack(list(gradients)).sum(0), torch.stack(expected).sum(0))


def _has_same_shapes(programs: Sequence[LossProgram], others: Sequence[LossProgram]) -> bool:
    """Return whether two steps have micro-batches of the same sizes. An epoch's last one may be smaller."""
    sizes = [
        [{value.shape[:1] for value in each.constants.values() if not value.requires_grad} for each in step]
        for step in (programs, others)
    ]
    return sizes[0] == sizes[1]


def _describe_wrong_scale(step: RecordedStep, scale: float, is_single_term: bool) -> str | None:
    """Explain a total weight that the micro-batch count accounts for. Any other may be a loss coefficient."""
    count, applied, accumulated = len(step.programs), step.applied_gradient, step.accumulated_gradient
    if _is_close(scale, count):
        if (
            applied is not None
            and accumulated is not None
            and _compute_error(applied, accumulated / count) < _SCALE_TOLERANCE
        ):
            return None  # the loop divides the gradient instead
        return f"Each micro-batch's loss is a mean: divide it by {count} before the backward pass."
    if _is_close(scale, 1 / count) and _count_divisions(step.programs[0]) > 1:
        return (
            f"The loss is divided by {count} twice. Accelerate, Trainer and Lightning divide it themselves."
        )
    last_call = step.programs[0].calls[-1]
    if (
        is_single_term
        and _count_divisions(step.programs[0]) == 1
        and _is_division(last_call)
        and len(last_call.input_slots) == 1
    ):
        divisor = unflatten_tree(last_call.spec, [None])[0][-1]
        if isinstance(divisor, int) and _is_close(scale, count / divisor):
            return f"The loss is divided by {divisor}, but a step has {count} micro-batches."
    return None


def _is_division(call: RecordedCall) -> bool:
    return "div" in getattr(call.function, "__name__", "")


def _count_divisions(program: LossProgram) -> int:
    return sum(map(_is_division, program.calls))


def _sum_weights(terms: Sequence[LossTerm]) -> float:
    """Return the total weight of means, or NaN for sums, whose scale does not depend on the batch's split."""
    return sum(abs(term.weight) if term.is_mean else math.nan for term in terms)


def _is_close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=_SCALE_TOLERANCE)


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
