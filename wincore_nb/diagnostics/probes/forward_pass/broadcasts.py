"""Finds a loss that compares every prediction with every target, because their shapes broadcast."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import (
    PERMUTE_OPERATIONS,
    VIEW_OPERATIONS,
    GraphNode,
    follow_inputs,
    get_operation,
    get_saved_tensor,
    get_sequence_number,
    get_shape,
    list_inputs,
)
from wincore_nb.diagnostics.probes.forward_pass.candidate_finding import CandidateFinding
from wincore_nb.diagnostics.probes.forward_pass.loss_inputs import REGRESSION_LOSSES
from wincore_nb.diagnostics.probes.observed_calls import LossCall
from wincore_nb.diagnostics.probes.tensor_checks import has_local_values

type _Shape = tuple[int, ...]

# The operations between a per-sample error and the loss. A deliberately pairwise loss uses others, such as
# a minimum over one dimension, a kernel, a hinge or a mask.
_ERROR_OPERATIONS = VIEW_OPERATIONS | {
    *("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Pow", "Abs", "Sqrt", "Log", "Cosh", "Clamp", "Where"),
    *("Minimum", "Maximum", "Mean", "Sum", "LinalgVectorNorm", "Norm", "Stack", "Cat"),
}
_UNARY_OPERATIONS = VIEW_OPERATIONS | {"Exp", "Log", "Pow", "Softplus", "Sigmoid", "Neg", "Clamp", "Abs"}


def inspect_call_shapes(call: LossCall) -> Iterator[CandidateFinding]:
    """Yield a candidate if a built-in elementwise loss broadcast its arguments across the batch."""
    if call.name not in (*REGRESSION_LOSSES, "kl_div", "poisson_nll_loss", "gaussian_nll_loss"):
        return
    if call.target is None or not has_local_values(call.prediction) or not has_local_values(call.target):
        return
    first, second = tuple(call.prediction.shape), tuple(call.target.shape)
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    result = tuple(map(max, *padded))
    smaller_count, larger_count = sorted((prod(first), prod(second)))
    if prod(result) > larger_count:
        # Quantile regression compares all pairs on purpose, and reduces them itself.
        is_wrong = len(first) != len(second) or (rank == 2 and call.options["reduction"] != "none")
    else:  # a target that is already N by N, or a column that is compared with every column of the other
        has_column = rank == 2 and (result[0], 1) in (first, second)
        is_wrong = (
            1 < smaller_count < larger_count
            and rank == 2
            and (has_column or _is_batch_expansion(first, result))
        )
    if is_wrong:
        evidence = {"prediction_shape": first, "target_shape": second, "result_shape": result}
        yield CandidateFinding("broadcast", None, evidence)


def inspect_graph_shapes(nodes: list[GraphNode]) -> Iterator[CandidateFinding]:
    """Yield a candidate if the `nodes` of a hand-written loss expand N values to N by N and average them."""
    expansions = [node for node in nodes if _is_expansion(node)]
    if not expansions:
        return
    consumers = defaultdict(list)
    for node in nodes:
        for operand in list_inputs(node):
            consumers[operand].append(node)
    averaged = [node for node in expansions if _is_averaged(node, consumers)]
    # An energy distance averages over all pairs of predictions, and over all predictions and targets.
    if any(get_operation(node) == "Sub" and _is_pairwise(node) for node in averaged):
        return
    for node in sorted(averaged, key=get_sequence_number):
        operands, result = list_inputs(node), get_shape(node)
        if (
            all(_is_batch_expansion(get_shape(each), result) and not _is_parameter(each) for each in operands)
            and not _is_pairwise(node)
            and not _has_full_size_constant(node, result)
        ):
            yield CandidateFinding(
                "broadcast", node, {"prediction_shape": get_shape(operands[0]), "result_shape": result}
            )
            return


def _is_expansion(node: GraphNode) -> bool:
    """Return whether `node` is arithmetic that expands its differentiable operands to (N, N, ...)."""
    if get_operation(node) not in ("Sub", "Mul", "Div"):
        return False
    result = get_shape(node)
    is_square = len(result) > 1 and result[0] == result[1] > 1
    return is_square and all(prod(get_shape(each)) < prod(result) for each in list_inputs(node))


def _is_batch_expansion(shape: _Shape, result: _Shape) -> bool:
    """Return whether `shape` is (N, 1, ...) or (N, ...), and `result` is (N, N, ...)."""
    return len(result) > 1 and result[0] == result[1] and shape in ((result[0], 1, *result[2:]), result[1:])


def _is_pairwise(node: GraphNode) -> bool:
    """Return whether `node` combines an output with itself, or two outputs along an inserted dimension."""
    if len(operands := list_inputs(node)) < 2:
        return False
    origins = {follow_inputs(each, VIEW_OPERATIONS | PERMUTE_OPERATIONS)[0] for each in operands}
    return len(origins) == 1 or any(get_operation(each) == "Unsqueeze" for each in operands)


def _is_parameter(node: GraphNode) -> bool:
    """Return whether `node` is a parameter, whose size equals the batch size only by coincidence."""
    return get_operation(follow_inputs(node, _UNARY_OPERATIONS)[0]) == "AccumulateGrad"


def _has_full_size_constant(node: GraphNode, result: _Shape) -> bool:
    """Return whether a product or quotient may involve an N by N mask. A difference saves no operand."""
    if get_operation(node) == "Sub" or len(list_inputs(node)) == 2:
        return False
    constant = get_saved_tensor(node, "self" if node.next_functions[0][0] is None else "other")
    return constant is None or tuple(constant.shape) == result


def _is_averaged(node: GraphNode, consumers: dict[GraphNode, list[GraphNode]]) -> bool:
    """Return whether only `_ERROR_OPERATIONS` lead from `node` to the loss."""
    pending, visited = [node], {node}
    for current in pending:
        for consumer in consumers.get(current, ()):
            operation = get_operation(consumer)
            is_probability_ratio = operation == "Exp" and current is node
            if operation not in _ERROR_OPERATIONS and not is_probability_ratio:
                return False
            if consumer not in visited:
                visited.add(consumer)
                pending.append(consumer)
    return True
