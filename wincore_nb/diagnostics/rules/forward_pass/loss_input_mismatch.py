"""Describes a loss that is given the wrong kind of values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.finding_rule import FindingRule, attach_fix
from wincore_nb.diagnostics.rules.forward_pass.wording import format_operation
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.source_location import format_location, format_origin
from wincore_nb.results.formatting import format_number, sanitize_text

LOSS_INPUT_MISMATCH = IssueType("loss_input_mismatch", "warning", label="a mismatched loss input")

type _Evidence = dict[str, Any]
type _Description = tuple[str, str]  # the message, and the corrected statement or ""


class LossInputMismatchRule(FindingRule):
    """Reports `loss_input_mismatch`, with a message for each kind of finding."""

    issue_types = (LOSS_INPUT_MISMATCH,)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: _Evidence, context: RuleContext
    ) -> Issue:
        message, fix = _DESCRIBERS[evidence["kind"]](evidence)
        if criterion_source := evidence.get("criterion_source"):
            message += f" The loss function is chosen at {sanitize_text(criterion_source, 120)}."
            if evidence.get("source") != criterion_source:
                message += format_origin(evidence, "The model returns that input at")
        else:
            message += format_origin(evidence, "The targets are computed at")
        if evidence.get("is_validation"):
            message = f"In validation: {message}"
        return issue_type.create_issue(step, message, attach_fix(evidence, fix))


def _get_loss_name(evidence: _Evidence) -> str:
    return str(evidence.get("loss") or format_operation(evidence.get("consumer", "the loss")))


def _format_activation(evidence: _Evidence) -> str:
    return f"{format_operation(evidence['activation'])}{format_location(evidence)}"


def _format_range(evidence: _Evidence) -> str:
    return f"from {format_number(evidence['min'])} to {format_number(evidence['max'])}"


def _describe_activation(evidence: _Evidence) -> _Description:
    loss = _get_loss_name(evidence)
    activation = format_operation(evidence["activation"])
    effect = (
        "A negative logit becomes 0 and gets no gradient"
        if activation == "ReLU"
        else "Its inputs are then confined to a narrow range, so the "
        "gradients are small and the loss stays high"
    )
    message = (
        f"The output of {_format_activation(evidence)} goes into {loss}, which expects raw logits. {effect}. "
        f"Remove that {activation}."
    )
    if evidence.get("consumer") == "Logsumexp":
        message += " If it is passed to Categorical(logits=...), pass it as probs= instead."
    return message, f"loss = F.{loss}(logits, target)  # no {activation}" if "loss" in evidence else ""


def _describe_log_probabilities(evidence: _Evidence) -> _Description:
    loss = evidence["loss"]
    if "activation" in evidence:
        message = (
            f"The output of {_format_activation(evidence)} goes into {loss}, which expects "
            "log-probabilities. Use log_softmax instead."
        )
        return message, "log_probabilities = F.log_softmax(logits, dim=-1)"
    message = (
        f"{loss}{format_location(evidence)} expects log-probabilities, but its input has values "
        f"{_format_range(evidence)} and does not come from log_softmax, so the loss can fall without the "
        "model improving. Apply log_softmax to the logits"
    )
    if loss == "nll_loss":
        return f"{message}, or use cross_entropy.", "loss = F.cross_entropy(logits, target)"
    return f"{message}.", f"loss = F.{loss}(F.log_softmax(logits, dim=-1), ...)"


def _describe_softmax_dimension(evidence: _Evidence) -> _Description:
    dim, shape = evidence["dim"], tuple(evidence["shape"])
    effect = "so its output is constant" if shape[dim] == 1 else "which does not hold the classes"
    message = (
        f"The {_format_activation(evidence)} normalizes dimension {dim} of a {shape} tensor, {effect}. Set "
        "dim to the class dimension."
    )
    class_dim = 1 if len(shape) > 3 else -1
    return message, f"F.{format_operation(evidence['activation'])}(logits, dim={class_dim})"


def _describe_single_class(evidence: _Evidence) -> _Description:
    subject = (
        _format_activation(evidence)
        if "activation" in evidence
        else evidence["loss"] + format_location(evidence)
    )
    message = (
        f"{subject} receives one value per sample, with shape {tuple(evidence['shape'])}, but needs one per "
        "class. For two classes with one output, use binary_cross_entropy_with_logits and no softmax."
    )
    return message, "loss = F.binary_cross_entropy_with_logits(logits.view(-1), target.float().view(-1))"


def _describe_class_dimension(evidence: _Evidence) -> _Description:
    loss = evidence["loss"]
    message = (
        f"{loss}{format_location(evidence)} takes dimension 1 of its {tuple(evidence['shape'])} input as the "
        "classes, but the model's last layer puts them in the last dimension. Flatten the other dimensions."
    )
    return message, f"loss = F.{loss}(logits.flatten(0, 1), target.flatten(0, 1))"


def _describe_reshaped_classes(evidence: _Evidence) -> _Description:
    shape = tuple(evidence["shape"])
    message = (
        f"The logits are reshaped to {shape}{format_location(evidence)} for {evidence['loss']}. A reshape "
        "does not move the class dimension, so it mixes the scores of different positions. Permute the "
        "dimensions instead."
    )
    if len(shape) == 2:
        return message, f"logits = logits.movedim(1, -1).reshape(-1, {shape[1]})"
    return message, "logits = logits.transpose(1, 2)"


def _describe_swapped_arguments(evidence: _Evidence) -> _Description:
    loss = evidence["loss"]
    message = (
        f"The arguments of {loss}{format_location(evidence)} are swapped: the model's output is passed as "
        "the target, and the labels as the prediction. Pass the prediction first."
    )
    return message, f"loss = F.{loss}(prediction, target)"


def _describe_target_range(evidence: _Evidence) -> _Description:
    loss = evidence["loss"]
    remedy = {
        "kl_div": "Apply softmax to the target, or pass log_target=True with log-probabilities.",
        "cross_entropy": "Pass integer class indices, or apply softmax to a teacher's logits.",
    }.get(loss, "Map the labels to 0 and 1.")
    message = (
        f"{loss}{format_location(evidence)} expects targets between 0 and 1, but they range "
        f"{_format_range(evidence)}, so the loss can be negative. {remedy}"
    )
    return message, ""


def _describe_unreachable_targets(evidence: _Evidence) -> _Description:
    message = (
        f"The model ends in {_format_activation(evidence)}, whose output cannot reach "
        f"{evidence['fraction']:.0%} of the targets of {_get_loss_name(evidence)}. They range "
        f"{_format_range(evidence)}. Remove that activation, or rescale the targets to its range."
    )
    return message, ""


def _describe_zero_gradient(evidence: _Evidence) -> _Description:
    message = (
        f"The prediction passes through {_format_activation(evidence)} before {evidence['loss']}. Its "
        "gradient is zero, so the model cannot learn. Compute the loss from the model's raw output."
    )
    return message, ""


_DESCRIBERS: dict[str, Callable[[_Evidence], _Description]] = {
    "activation_before_loss": _describe_activation,
    "not_log_probabilities": _describe_log_probabilities,
    "softmax_dimension": _describe_softmax_dimension,
    "single_class": _describe_single_class,
    "class_dimension": _describe_class_dimension,
    "reshaped_classes": _describe_reshaped_classes,
    "swapped_arguments": _describe_swapped_arguments,
    "target_range": _describe_target_range,
    "unreachable_targets": _describe_unreachable_targets,
    "zero_gradient": _describe_zero_gradient,
}
