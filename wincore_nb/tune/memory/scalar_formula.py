"""Records how a model computes its scalar outputs, such as a loss, from sums and means over its samples.

The same formula, applied to each term's value for the whole batch, gives the scalars of the whole batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from wincore_nb._torch.function_overrides import complete_kwargs
from wincore_nb._torch.tensor_tree import TreeSpec, flatten_tree, list_tensors, unflatten_tree
from wincore_nb.tune.memory.deferred_tensor import DeferredTensor, TensorCall
from wincore_nb.tune.memory.loss_reductions import (
    CLASS_LOSS_NAMES,
    IGNORE_INDEX,
    SUM_NAMES,
    MicroBatchTerm,
    compute_denominator,
)

_REDUCTION_NAMES = frozenset(
    {
        *CLASS_LOSS_NAMES,
        *SUM_NAMES,
        "mean",
        "kl_div",
        "binary_cross_entropy",
        "binary_cross_entropy_with_logits",
    }
)
_DIVISION_NAMES = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")


class ScalarRule(Enum):
    """How to interpret a model's scalars. One micro-batch does not show which rule is right."""

    COUNTED_DIVISORS = auto()  # a Python number that divides a sum counts samples or labels
    CONSTANT_DIVISORS = auto()  # it is the same for any batch
    SAMPLE_MEANS = auto()  # every scalar output is a mean over samples


class _FormulaCall(NamedTuple):
    """A call whose tensor arguments are the nodes at `operands`. An in-place call modifies the first."""

    function: Callable[..., Any]
    spec: TreeSpec
    operands: tuple[int, ...]
    is_in_place: bool


type _Node = MicroBatchTerm | _FormulaCall | Tensor  # a tensor is the same for any batch


class ScalarFormula:
    """The scalar outputs of one micro-batch, as functions of its terms.

    Attributes:
        signature: Equal in two micro-batches if they differ only in the values of their terms.
    """

    def __init__(self, nodes: dict[int, int | _FormulaCall | Tensor], paths: dict[int, list[int]]) -> None:
        """`paths` has the indices of the nodes that compute each output. A term's node is its own index."""
        self._nodes, self._paths = nodes, paths
        positions = {index: position for position, index in enumerate(nodes)}
        self.signature = [
            each._replace(operands=tuple(positions[x] for x in each.operands))
            if isinstance(each, _FormulaCall)
            else type(each)
            for each in self._nodes.values()
        ]

    def has_output(self, output_index: int) -> bool:
        return output_index in self._paths

    def list_term_indices(self, output_index: int) -> list[int]:
        return [each for node in self._paths[output_index] if isinstance(each := self._nodes[node], int)]

    def compute_output(self, output_index: int, get_term: Callable[[int], Tensor]) -> Tensor:
        """Return a scalar output, given a function that returns each term by its index."""
        values: dict[int, Tensor] = {}
        for index in self._paths[output_index]:
            if isinstance(node := self._nodes[index], _FormulaCall):
                operands = [values[each] for each in node.operands]
                operands[0] = operands[0].clone() if node.is_in_place else operands[0]
                args, kwargs = unflatten_tree(node.spec, operands)
                result = node.function(*args, **kwargs)
                values[index] = operands[0] if node.is_in_place else result
            else:
                values[index] = get_term(node) if isinstance(node, int) else node
        return values[index]


def _list_dependencies(nodes: list[_Node], last_index: int) -> list[int]:
    needed = {last_index}
    for index in range(last_index, -1, -1):
        if index in needed and isinstance(node := nodes[index], _FormulaCall):
            needed.update(node.operands)
    return sorted(needed)


class FormulaRecorder(TorchFunctionMode):
    """Records the reductions of a model's call on `sample_count` samples, and the calls that combine them.

    Args:
        batched_tensors: The arguments that differ from one micro-batch to another.

    Attributes:
        has_opaque_term: Whether a formula has a differentiable term that was not seen to be a sum or a mean.
            It is taken for a mean over samples.
        has_variable_count: Whether the samples may weigh differently, other than by the label -100.
    """

    def __init__(self, batched_tensors: Iterable[Tensor], sample_count: int, rule: ScalarRule) -> None:
        super().__init__()
        self.has_opaque_term = self.has_variable_count = False
        self._sample_count, self._rule = sample_count, rule
        self._nodes: list[_Node] = []
        self._node_indices = WeakIdKeyDictionary()  # by tensor
        self._undivided_sums: set[int] = set()  # the indices of nodes that grow with the batch
        # Whether a tensor is the same for any batch, if it is an exception to the rule in `_is_shared`.
        self._shared_flags = WeakIdKeyDictionary(dict.fromkeys(batched_tensors, False))

    def build_formula(self, outputs: list[Tensor]) -> tuple[ScalarFormula, list[MicroBatchTerm]]:
        """Return the formula of the scalars among the model's `outputs`, and its terms."""
        scalars = {index: self._add_operand(each) for index, each in enumerate(outputs) if not each.ndim}
        paths = {index: _list_dependencies(self._nodes, node) for index, node in scalars.items()}
        nodes: dict[int, int | _FormulaCall | Tensor] = {}
        terms: list[MicroBatchTerm] = []
        for index in sorted({node for path in paths.values() for node in path}):
            if isinstance(node := self._nodes[index], MicroBatchTerm):
                nodes[index] = len(terms)
                terms.append(node)
            else:
                nodes[index] = node
        return ScalarFormula(nodes, paths), terms

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = complete_kwargs(function, kwargs)
        if torch.compiler.is_compiling() or self._rule is ScalarRule.SAMPLE_MEANS:
            return function(*args, **kwargs)
        call = TensorCall(function, args, kwargs)
        operands = _list_operands(call)
        if self._nodes and self._extends_formula(operands):
            return self._record_call(call)
        is_shared = call.name.startswith("new_") or all(map(self._is_shared, operands))
        result = function(*args, **call.kwargs)
        for each in args[:1] if call.name == "__setitem__" else _list_results(result):
            if type(each) is Tensor and self._is_shared(each) != is_shared:
                self._shared_flags[each] = is_shared
        self.has_variable_count |= not is_shared and _has_variable_count(call, operands)
        is_reduction = call.name in _REDUCTION_NAMES or call.name.endswith("_loss")
        if is_reduction and not is_shared and type(result) is Tensor and not result.ndim and args:
            term = MicroBatchTerm(result.clone(), compute_denominator(call))  # `result` may change in place
            self._node_indices[result] = self._add_node(term, is_sum=term.denominator is None)
        return result

    def _is_shared(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter | DeferredTensor):
            return isinstance(tensor, nn.Parameter)
        return bool(self._shared_flags.get(tensor, tensor.grad_fn is None))

    def _extends_formula(self, operands: list[Tensor]) -> bool:
        others = [each for each in operands if each not in self._node_indices]
        return len(others) < len(operands) and all(not x.ndim or self._is_shared(x) for x in others)

    def _add_node(self, node: _Node, is_sum: bool = False) -> int:
        if is_sum:
            self._undivided_sums.add(len(self._nodes))
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _add_operand(self, tensor: Tensor) -> int:
        """Return the index of the node of `tensor`. The mean of a shared value is that value."""
        if tensor in self._node_indices:
            return int(self._node_indices[tensor])
        is_shared = self._is_shared(tensor)
        if is_shared and not tensor.is_floating_point() and self._rule is not ScalarRule.SAMPLE_MEANS:
            return self._add_node(tensor.clone())
        self.has_opaque_term |= tensor.requires_grad and not is_shared
        denominator = float(self._sample_count) if tensor.is_floating_point() else None
        return self._add_node(MicroBatchTerm(tensor.clone(), denominator))

    def _record_call(self, call: TensorCall) -> Any:
        tensors, spec = flatten_tree((call.args, call.kwargs))
        operands, base = [self._add_operand(each) for each in tensors], tensors[0]._base
        if base is not None and call.name.endswith("_") and not base.requires_grad and self._is_shared(base):
            self._node_indices[base] = self._add_operand(base)  # `losses[0] += loss` is about to modify it
        is_sum = not self._undivided_sums.isdisjoint(operands)
        if call.name in _DIVISION_NAMES and len(call.args) == 2 and operands[0] in self._undivided_sums:
            if isinstance(call.args[1], int | float) and self._rule is ScalarRule.COUNTED_DIVISORS:
                count = torch.full((), float(call.args[1]), device=tensors[0].device)
                spec = flatten_tree(((call.args[0], count), call.kwargs))[1]
                operands.append(self._add_node(MicroBatchTerm(count, None)))
            is_sum = len(operands) == 1
            self.has_variable_count |= len(tensors) > 1 and not self._is_shared(tensors[1])
        result = call.function(*call.args, **call.kwargs)
        output = call.args[0] if call.name == "__setitem__" else result
        if type(output) is Tensor:
            node = _FormulaCall(call.function, spec, tuple(operands), output is tensors[0])
            self._node_indices[output] = self._add_node(node, is_sum)
        for each in list_tensors(output):
            self._shared_flags[each] = False
        return result


def _has_variable_count(call: TensorCall, operands: list[Tensor]) -> bool:
    """Return whether `call` selects or weights elements by their values."""
    if call.name in ("__getitem__", "masked_select"):
        return any(each.dtype == torch.bool for each in operands[1:])
    is_weighted = call.kwargs.get("weight") is not None and call.name in (
        *CLASS_LOSS_NAMES,
        "mse_loss",
        "l1_loss",
    )
    return is_weighted or call.kwargs.get("ignore_index", IGNORE_INDEX) != IGNORE_INDEX


def _list_results(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def _list_operands(call: TensorCall) -> list[Tensor]:
    """Return the tensor arguments. `list_tensors` is too slow for every operation of a model."""
    values = (item for each in (*call.args, *call.kwargs.values()) for item in _list_results(each))
    return [each for each in values if isinstance(each, Tensor)]
