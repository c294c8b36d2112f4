"""Finds a loss that is given the wrong kind of values, from the autograd graph and from the values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf, prod

import torch
from torch import Tensor

from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import (
    COMPILED_OPERATION,
    PERMUTE_OPERATIONS,
    VIEW_OPERATIONS,
    GraphNode,
    find_producer,
    follow_inputs,
    get_operation,
    get_saved_tensor,
    get_shape,
    get_softmax_dim,
    list_inputs,
)
from wincore_nb.diagnostics.probes.forward_pass.candidate_finding import CandidateFinding, Evidence
from wincore_nb.diagnostics.probes.observed_calls import LossCall
from wincore_nb.diagnostics.probes.tensor_checks import has_local_values

REGRESSION_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_LOGIT_LOSSES = ("cross_entropy", "binary_cross_entropy_with_logits")
_LOG_PROBABILITY_LOSSES = ("nll_loss", "kl_div", "ctc_loss")
CLASS_LOSSES = ("cross_entropy", "nll_loss")
_SOFTMAX_OPERATIONS = ("Softmax", "LogSoftmax")
_STEP_OPERATIONS = ("Round", "Sign", "Floor", "Ceil", "Trunc")
_OUTPUT_RANGES = {
    "Sigmoid": (0.0, 1.0),
    "Softmax": (0.0, 1.0),
    "Tanh": (-1.0, 1.0),
    "Relu": (0.0, inf),
    "Softplus": (0.0, inf),
    "LogSoftmax": (-inf, 0.0),
}
# An operation that expects logits, and the activations that must not precede it.
_REPEATED_ACTIVATIONS = {
    "Softmax": ("Softmax",),
    "LogSoftmax": ("Softmax", "Sigmoid"),
    "Logsumexp": ("Softmax",),  # `Categorical(logits=...)`
    "Sigmoid": ("Sigmoid", "Softmax"),
    "LogSigmoid": ("Sigmoid",),
}

_TOLERANCE = 0.02  # above the rounding error of a sum of bf16 probabilities
_RANGE_MARGIN = 0.1
_MIN_UNREACHABLE_FRACTION = 0.08
_MIN_UNREACHABLE_COUNT = 3
_MAX_SAMPLED_ELEMENTS = 2**18


def inspect_loss_call(call: LossCall, batch_size: int | None) -> Iterator[CandidateFinding]:
    """Yield the possible mistakes in a built-in loss. `batch_size` is that of the model's latest input."""
    name, prediction, target = call.name, call.prediction, call.target
    if target is None or not has_local_values(prediction) or not has_local_values(target):
        return
    producer = find_producer(prediction.grad_fn)
    operation = get_operation(producer)
    if operation in _STEP_OPERATIONS:
        yield CandidateFinding("zero_gradient", producer, {"activation": operation})
    elif name in REGRESSION_LOSSES:
        if operation in _OUTPUT_RANGES:
            yield _inspect_output_range(producer, target)
    elif name.endswith(("entropy", "with_logits")) and target.requires_grad and not prediction.requires_grad:
        yield _inspect_range("swapped_arguments", prediction, _is_in_unit_interval)
    elif name in CLASS_LOSSES and (candidate := _inspect_class_dimension(call, target, batch_size)):
        yield candidate
    elif name in _LOGIT_LOSSES:
        yield from _inspect_logits(call, target, producer)
    elif name in _LOG_PROBABILITY_LOSSES:
        yield from _inspect_log_probabilities(call, target, producer)


def inspect_loss_graph(nodes: list[GraphNode]) -> Iterator[CandidateFinding]:
    """Yield the possible mistakes in the `nodes` of any loss, including a hand-written one."""
    for node in nodes:
        operation, candidate = get_operation(node), None
        if operation in _REPEATED_ACTIVATIONS:
            candidate = _inspect_repeated_activation(node) or _inspect_softmax(node)
        elif operation in ("Pow", "Abs"):
            candidate = _inspect_error_term(node)
        elif operation in ("Mean", "Sum"):
            candidate = _inspect_weighted_nll(node)
        if candidate:
            yield candidate


def _inspect_repeated_activation(node: GraphNode) -> CandidateFinding | None:
    scaled_node, has_temperature = follow_inputs(find_producer(list_inputs(node)[0]), frozenset({"Div"}))
    producer = find_producer(scaled_node)
    consumer = get_operation(node)
    activation = get_operation(producer)
    if activation not in _REPEATED_ACTIVATIONS[consumer] or (has_temperature and activation != "Softmax"):
        return None
    return CandidateFinding(
        "activation_before_loss", producer, {"activation": activation, "consumer": consumer}
    )


def _inspect_weighted_nll(reduction: GraphNode) -> CandidateFinding | None:
    """Check an unreduced `nll_loss` that is only weighted and summed, and so is used as a loss.

    When it selects an element of each row instead, a negation or another function follows it.
    """
    node, _ = follow_inputs(list_inputs(reduction)[0], VIEW_OPERATIONS | {"Mul", "Div"})
    if not get_operation(node).startswith("NllLoss") or not get_shape(node):
        return None
    producer = find_producer(list_inputs(node)[0])
    evidence = {"loss": "nll_loss"}
    operation = get_operation(producer)
    if operation in ("Softmax", "Sigmoid"):
        return CandidateFinding("not_log_probabilities", producer, {**evidence, "activation": operation})
    if operation == "Addmm" and (logits := get_saved_tensor(node, "self")) is not None:
        candidate = _inspect_range("not_log_probabilities", logits, lambda *bounds: True)
        return replace(candidate, node=node, evidence={**evidence})
    return None


def _inspect_softmax(node: GraphNode) -> CandidateFinding | None:
    """Check the dimension of a softmax that is applied to the output of a linear layer."""
    layer, _ = follow_inputs(list_inputs(node)[0], VIEW_OPERATIONS | {"Div"})
    if get_operation(node) not in _SOFTMAX_OPERATIONS or get_operation(layer) != "Addmm":
        return None
    shape, dim = get_shape(node), get_softmax_dim(node)
    if prod(shape) == 1:
        return None
    evidence = {"activation": get_operation(node), "dim": dim, "shape": shape}
    if shape[dim] == 1:
        return CandidateFinding("single_class" if shape[-1] == 1 else "softmax_dimension", node, evidence)
    is_over_batch = dim == 0 and shape == get_shape(layer) and shape[-1] > 1
    return CandidateFinding("softmax_dimension", node, evidence) if is_over_batch else None


def _inspect_error_term(node: GraphNode) -> CandidateFinding | None:
    """Check the range of the targets in `(output - target) ** 2`, which the saved tensors determine."""
    difference = list_inputs(node)[0]
    if get_operation(difference) != "Sub" or len(operands := list_inputs(difference)) != 1:
        return None
    producer, _ = follow_inputs(operands[0], VIEW_OPERATIONS)
    if get_operation(producer) not in _OUTPUT_RANGES:
        return None
    output, error = get_saved_tensor(producer, "result"), get_saved_tensor(node, "self")
    if output is None or error is None or (output.numel(), output.device) != (error.numel(), error.device):
        return None
    is_output_first = difference.next_functions[0][0] is not None
    output = output.reshape(error.shape)
    return _inspect_output_range(producer, output - error if is_output_first else output + error)


def _sample_rows(tensor: Tensor, dim: int = 0) -> Tensor:
    """Return a bounded part of `tensor` in float32, with all of dimension `dim`."""
    for other_dim in range(tensor.ndim):
        if other_dim != dim % tensor.ndim and tensor.numel() > _MAX_SAMPLED_ELEMENTS:
            length = max(1, tensor.size(other_dim) * _MAX_SAMPLED_ELEMENTS // tensor.numel())
            tensor = tensor.narrow(other_dim, 0, length)
    return tensor.detach().float()


def _inspect_range(kind: str, tensor: Tensor, is_wrong: Callable[[float, float], bool]) -> CandidateFinding:
    """Return a candidate that is confirmed if `is_wrong(minimum, maximum)` holds for `tensor`."""

    def evaluate_values(minimum: float, maximum: float) -> Evidence | None:
        return {"min": minimum, "max": maximum} if is_wrong(minimum, maximum) else None

    return CandidateFinding(
        kind, values=torch.stack(_sample_rows(tensor, -1).aminmax()), evaluate_values=evaluate_values
    )


def _is_in_unit_interval(minimum: float, maximum: float) -> bool:
    return minimum >= -_TOLERANCE and maximum <= 1 + _TOLERANCE


def _inspect_target_range(target: Tensor) -> CandidateFinding:
    return _inspect_range("target_range", target, lambda *bounds: not _is_in_unit_interval(*bounds))


def _inspect_output_range(producer: GraphNode, target: Tensor) -> CandidateFinding:
    activation = get_operation(producer)
    lower, upper = _OUTPUT_RANGES[activation]
    sample = _sample_rows(target, -1)
    count = sample.numel()
    outside_count = ((sample < lower - _RANGE_MARGIN) | (sample > upper + _RANGE_MARGIN)).sum()

    def evaluate_values(outside_count: float, minimum: float, maximum: float) -> Evidence | None:
        if outside_count < max(min(count, _MIN_UNREACHABLE_COUNT), _MIN_UNREACHABLE_FRACTION * count):
            return None
        return {"fraction": outside_count / count, "min": minimum, "max": maximum}

    values = torch.stack([outside_count.float(), *sample.aminmax()])
    return CandidateFinding(
        "unreachable_targets", producer, {"activation": activation}, values, evaluate_values
    )


def _inspect_class_dimension(
    call: LossCall, target: Tensor, batch_size: int | None
) -> CandidateFinding | None:
    """Check that dimension 1, which the loss normalizes, is the one that the last layer produces."""
    shape = tuple(call.prediction.shape)
    evidence: Evidence = {"shape": shape}
    if len(shape) == 1:
        layer, _ = follow_inputs(call.prediction.grad_fn, VIEW_OPERATIONS | {"Sigmoid"})
        is_batch = target.ndim == 1 and shape[0] == batch_size and get_operation(layer) == "Addmm"
        return (
            CandidateFinding("single_class", None, evidence)
            if is_batch and get_shape(layer)[-1] == 1
            else None
        )
    if shape[1] == 1:  # a contrastive loss has shape (1, 1) for a batch of one
        return CandidateFinding("single_class", None, evidence) if prod(shape) > 1 else None

    producer, skipped = follow_inputs(call.prediction.grad_fn, VIEW_OPERATIONS | PERMUTE_OPERATIONS)
    if producer is None or skipped & PERMUTE_OPERATIONS or not (layer_shape := get_shape(producer)):
        return None
    operation = get_operation(producer)
    if operation in _SOFTMAX_OPERATIONS:
        dim = get_softmax_dim(producer)
        if operation == "LogSoftmax" and (dim != 1 if layer_shape == shape else layer_shape[dim] != shape[1]):
            evidence = {"activation": operation, "dim": dim, "shape": layer_shape}
            return CandidateFinding("softmax_dimension", producer, evidence)
    elif operation == "Convolution":
        if len(shape) == 2 and shape[1] == layer_shape[1] and prod(layer_shape[2:]) > 1:
            return CandidateFinding("reshaped_classes", call.prediction.grad_fn, evidence)
    elif operation in ("Addmm", "Mm") and len(shape) == 3:
        class_count = layer_shape[-1]
        if shape[2] == class_count and (shape[1] == class_count or target.is_floating_point()):
            return CandidateFinding("class_dimension", None, evidence)
        if shape[1] == class_count:
            return CandidateFinding("reshaped_classes", call.prediction.grad_fn, evidence)
    return None


def _inspect_logits(call: LossCall, target: Tensor, producer: GraphNode) -> Iterator[CandidateFinding]:
    operation = get_operation(producer)
    prediction = call.prediction
    if operation in ("Softmax", "Sigmoid", "Relu", "Tanh"):
        yield CandidateFinding("activation_before_loss", producer, {"activation": operation})
    elif call.name == "cross_entropy" and prediction.ndim > 1 and operation not in ("Addmm", "Mm"):
        # The graph hides a compiled or hand-written softmax, and validation has no graph.
        sample = _sample_rows(prediction, 1)

        def evaluate_values(minimum: float, max_error: float) -> Evidence | None:
            return {"activation": "Softmax"} if minimum >= 0 and max_error < _TOLERANCE else None

        if sample.numel() >= 4 * sample.size(1):  # a few rows of logits may sum to 1 by chance
            values = torch.stack([sample.min(), (sample.sum(1) - 1).abs().max()])
            node = producer if operation in ("Div", "Exp", COMPILED_OPERATION) else None
            yield CandidateFinding("activation_before_loss", node, {}, values, evaluate_values)
    if target.is_floating_point():
        yield _inspect_target_range(target)


def _inspect_log_probabilities(
    call: LossCall, target: Tensor, producer: GraphNode
) -> Iterator[CandidateFinding]:
    operation = get_operation(producer)
    # An unreduced `nll_loss` is also an idiom for selecting one element of each row.
    is_gather = call.name == "nll_loss" and call.options["reduction"] == "none"
    if operation in ("Softmax", "Sigmoid") and not is_gather:
        yield CandidateFinding("not_log_probabilities", producer, {"activation": operation})
    elif operation != "LogSoftmax" and not is_gather:
        limit = -inf if operation == "Addmm" else _TOLERANCE  # a linear layer's output may be all negative
        yield _inspect_range("not_log_probabilities", call.prediction, lambda _, maximum: maximum > limit)
    elif call.name == "ctc_loss" and (shape := get_shape(producer)):
        dim = get_softmax_dim(producer)
        if shape[dim] != call.prediction.size(-1):
            yield CandidateFinding(
                "softmax_dimension", producer, {"activation": operation, "dim": dim, "shape": shape}
            )
    if call.name == "kl_div" and not call.options["log_target"]:
        yield _inspect_target_range(target)
