"""Identifies the training criterion: the call whose result `backward` receives.

The result of each candidate call is tagged in its autograd node, which keeps no graph alive.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

# The name of a loss in `torch.nn.functional`, MODEL_LOSS, STATEMENT, the code of the user's function, or the
# `Reduction` that completes a loss in the loop itself.
type CriterionKey = str | CodeType

MODEL_LOSS = "model.loss"
STATEMENT = "statement"
_TAG = "wincore_nb.criteria"
_MAX_NODES = 20_000
_SCALING_NODES = frozenset({"Mul", "Div", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias"})
_SUM_NODES = frozenset({"Add", "Sub", "Rsub"})
# A penalty on the weights consists of these alone. Anything that depends on the data has a layer's node.
_PENALTY_NODES = (
    _SCALING_NODES
    | _SUM_NODES
    | {"AccumulateGrad", "Pow", "Abs", "Sqrt", "Sum", "Mean", "Norm", "LinalgVectorNorm", "Stack", "Cat"}
)
_NODE_SUFFIX = re.compile(r"Backward\d*$")


class Criterion(NamedTuple):
    """One way to observe the training loss.

    Attributes:
        key: The call that returns it.
        is_sum: Whether training sums it over the batch instead of averaging.
        is_repeated: Whether the training loss combines several such calls, as mixup does.
        terms: For a sum in the loop, the name and reduction of each built-in loss in it.
        term_count: For such a sum, the number of its terms.
    """

    key: CriterionKey
    is_sum: bool
    is_repeated: bool = False
    terms: frozenset[tuple[CriterionKey, str]] = frozenset()
    term_count: int = 0

    @property
    def is_inline(self) -> bool:
        """Whether the loop computes the loss itself, so that no call returns it."""
        return self.key in ("sum of terms", "mean")


def is_scalar(value: Any) -> TypeGuard[Tensor]:
    """Return whether `value` can be a loss."""
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


def get_model_loss(output: Any) -> Tensor | None:
    """Return the loss in a model's output: its `loss` item or attribute, or the one scalar in a tuple."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif type(output) in (tuple, list):
        scalars = list(filter(is_scalar, output))
        loss = scalars[0] if len(scalars) == 1 else None
    else:
        loss = output if is_scalar(output) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.ndim <= 1 and loss.is_floating_point() else None


def tag_result(result: Tensor, key: CriterionKey, reduction: str | None = None) -> None:
    """Record that the call `key` returned `result`. `reduction` is that of a built-in loss."""
    node: Any = result.grad_fn
    if node is not None:
        node.metadata.setdefault(_TAG, {})[key] = reduction


def find_criteria(root: Tensor) -> list[Criterion]:
    """Return the tagged calls that `root` equals, up to a constant factor and a penalty on the weights.

    A sum of several terms, or a mean that no tagged call returns, is an inline criterion.
    """
    criteria: list[Criterion] = []
    terms: list[Any] = [root.grad_fn] if root.grad_fn and root.numel() == 1 else []
    while len(terms) == 1:
        node, name = terms[0], _get_node_name(terms[0])
        criteria += [Criterion(key, _is_batch_sum(node)) for key in _get_tags(node)]
        terms = _list_inputs(node)
        if _is_builtin_loss(node):
            return criteria
        if name in ("Mean", "Sum") and len(terms) == 1:  # of an unreduced loss, or of DataParallel's replicas
            criteria += [Criterion(key, name == "Sum") for key in _get_tags(terms[0])]
            return criteria or ([Criterion("mean", is_sum=False)] if name == "Mean" else [])
        if name in _SUM_NODES:
            terms = [term for term in terms if not _is_weight_penalty(term)]
        elif name not in _SCALING_NODES or len(terms) > 1:
            return criteria
    leaves = [leaf for term in terms for leaf in _iter_terms(term)]
    builtins = frozenset((key, mode) for leaf in leaves for key, mode in _get_tags(leaf).items() if mode)
    if leaves and not criteria:
        is_sum = all(map(_is_batch_sum, leaves))
        criteria.append(Criterion("sum of terms", is_sum, terms=builtins, term_count=len(leaves)))
    keys = {key for key, _ in builtins}
    if len(keys) == 1 and all(map(_is_builtin_loss, leaves)):
        criteria.append(Criterion(keys.pop(), _is_batch_sum(leaves[0]), is_repeated=True))
    return criteria


def create_statement_criterion(loss: Tensor) -> Criterion:
    """Return the criterion of a loss that only a statement like the training loop's can reproduce."""
    return Criterion(STATEMENT, _is_batch_sum(loss.grad_fn))


def _get_node_name(node: Any) -> str:
    return _NODE_SUFFIX.sub("", type(node).__name__)


def _get_tags(node: Any) -> dict[CriterionKey, str | None]:
    tags: dict[CriterionKey, str | None] = node.metadata.get(_TAG, {})
    return tags


def _list_inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _is_builtin_loss(node: Any) -> bool:
    return any(_get_tags(node).values())


def _iter_terms(root: Any) -> Iterator[Any]:
    """Yield the nodes of which `root` is a weighted sum. A division ends the search, as it may be a mean."""
    pending, seen = [root], {root}
    while pending and len(seen) < _MAX_NODES:
        node = pending.pop()
        inputs, name = _list_inputs(node), _get_node_name(node)
        is_linear = name in _SUM_NODES or (name in _SCALING_NODES - {"Div"} and len(inputs) == 1)
        if is_linear and not _is_builtin_loss(node):
            pending += [each for each in inputs if each not in seen]
            seen.update(inputs)
        else:
            yield node


def _is_batch_sum(root: Any) -> bool:
    return all(
        "sum" in _get_tags(node).values() if _is_builtin_loss(node) else _get_node_name(node) == "Sum"
        for node in _iter_terms(root)
    )


def _is_weight_penalty(root: Any) -> bool:
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        if _get_node_name(node) not in _PENALTY_NODES or len(seen) > _MAX_NODES:
            return False
        inputs = _list_inputs(node)
        pending += [each for each in inputs if each not in seen]
        seen.update(inputs)
    return True
