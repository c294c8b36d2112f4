"""Finds the constant by which both loops scale the criterion, as in `loss = weight * criterion(x, y)`.

A factor that only one loop applies, such as that of gradient accumulation, is no part of the loss.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from wincore_nb.diagnostics.probes.provenance.call_stack import CallSite, CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import iter_dependencies
from wincore_nb.diagnostics.probes.provenance.definitions import resolve_alias
from wincore_nb.diagnostics.probes.provenance.source_file import get_last_name
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram
from wincore_nb.diagnostics.probes.validation.criterion import is_scalar

_MAX_DEPENDENCIES = 64
_MAX_CACHED_STACKS = 64
_COUNT_NAMES = frozenset({"len", "size", "shape", "numel", "sum", "item"})


class _Factor(NamedTuple):
    """An operand that multiplies a loss if `exponent` is 1, or divides it if it is -1."""

    operand: CodeNode
    exponent: int

    @property
    def comparison_key(self) -> tuple[str, int]:
        return ast.dump(self.operand.node), self.exponent


class LossFactors:
    """The factors of the training loss, and those of them that each evaluating call repeats.

    Attributes:
        accumulation_count: The number of backward passes in a step.
    """

    def __init__(self) -> None:
        self.accumulation_count = 1
        self._training_keys: set[tuple[str, int]] | None = None
        self._training_sites: set[CallSite] = set()
        self._factors: dict[CallStack, list[_Factor]] = {}

    @property
    def has_training_factor(self) -> bool:
        return self._training_keys is not None

    def add_training_call(self, stack: CallStack) -> None:
        """Record the calls around a built-in loss in training. Validation may run the same statement."""
        self._training_sites.update(stack[:1])

    def learn_training_loss(self, loss: Tensor, stack: CallStack) -> None:
        """Read the factors of the first scaled `loss`, which the innermost call of `stack` differentiates."""
        if self._training_keys is None and type(loss.grad_fn).__name__.startswith(("Mul", "Div")):
            program = UserProgram(stack)
            dependencies = islice(iter_dependencies(program, program.call), _MAX_DEPENDENCIES)
            factors = (factor for code in dependencies for factor in _list_factors(code))
            self._training_keys = {each.comparison_key for each in factors}

    def evaluate_factor(self, stack: CallStack, row_count: int, is_sum: bool) -> Tensor | float | None:
        """Return the factor of the criterion's call in progress, or None if its value cannot be read.

        Args:
            stack: The user's calls, of which the innermost is the criterion's.
            row_count: The batch size, which weights a batch and is no factor.
            is_sum: Whether the criterion sums over the batch, so that a divisor is a sample count.
        """
        if stack not in self._factors and len(self._factors) < _MAX_CACHED_STACKS:
            self._factors[stack] = self._list_shared_factors(stack)
        product: Tensor | float = 1.0
        for operand, exponent in self._factors.get(stack, ()):
            if (value := _evaluate_operand(UserProgram(()), operand)) is None:
                return None
            is_variable = type(value) is int and not isinstance(operand.node, ast.Constant)
            is_count = (is_variable and value == row_count) or (
                type(value) is int and value == self.accumulation_count
            )
            if not (is_count or (is_sum and exponent < 0)):
                product = product * value if exponent > 0 else product / value
        return product

    def _list_shared_factors(self, stack: CallStack) -> list[_Factor]:
        program = UserProgram(stack)
        if not (call := program.call):
            return []
        own_factors = list(_iter_enclosing_factors(call))
        factors = [*own_factors, *_list_following_factors(call)]
        shared_keys = {each.comparison_key for each in own_factors if stack[0] in self._training_sites}
        shared_keys |= self._training_keys or set()
        return [
            e
            for e in factors
            if e.comparison_key in shared_keys and not _is_count(resolve_alias(program, e.operand).node)
        ]


def _list_factors(code: CodeNode) -> list[_Factor]:
    """Return the operands of a product, or the divisor of a quotient."""
    match code.node:
        case ast.BinOp(left, ast.Mult(), right):
            return [_Factor(code.select_node(each), 1) for each in (left, right)]
        case ast.AugAssign(_, ast.Mult(), value):
            return [_Factor(code.select_node(value), 1)]
        case ast.BinOp(_, ast.Div(), value) | ast.AugAssign(_, ast.Div(), value):
            return [_Factor(code.select_node(value), -1)]
    return []


def _list_following_factors(call: CodeNode) -> list[_Factor]:
    """Return the factors by which the next statement scales the variable that `call` is assigned to."""
    statement = call.statement
    body = getattr(next(call.file.iter_ancestors(statement)), "body", [])
    if not (isinstance(statement, ast.Assign) and statement in body[:-1]):
        return []
    name, following = get_last_name(statement.targets[0]), body[body.index(statement) + 1]
    if hasattr(following, "body"):  # such as `if is_training:`
        return []
    use = next(
        (
            e
            for e in ast.walk(following)
            if isinstance(e, ast.Name) and e.id == name and _is_read(e, following)
        ),
        None,
    )
    return list(_iter_enclosing_factors(call.select_node(use))) if use else []


def _is_read(name: ast.Name, statement: ast.stmt) -> bool:
    return isinstance(name.ctx, ast.Load) or isinstance(statement, ast.AugAssign)


def _iter_enclosing_factors(code: CodeNode) -> Iterator[_Factor]:
    child = code.node
    for parent in code.file.iter_ancestors(child):
        yield from (
            each for each in _list_factors(code.select_node(parent)) if each.operand.node is not child
        )
        if isinstance(parent, ast.stmt):
            return
        child = parent


def _is_count(node: ast.AST) -> bool:
    return any(get_last_name(each) in _COUNT_NAMES for each in ast.walk(node))


def _evaluate_operand(program: UserProgram, code: CodeNode) -> Tensor | float | None:
    """Return the value of a literal, a variable, a dict's item or a logarithm. No code of the user's runs."""
    value: Any
    match code.node:
        case ast.Constant(constant):
            value = constant
        case ast.Subscript(container, ast.Constant(key)):
            items = program.get_value(code.select_node(container))
            value = dict.get(items, key) if isinstance(items, dict) else None
        case ast.Call(function, [ast.Constant(int(base) | float(base))]) if get_last_name(function) == "log":
            value = math.log(base) if base > 0 else None
        case _:
            value = program.get_value(code)
    if is_scalar(value):
        return value.detach().clone()
    return value if type(value) is int else float(value) if isinstance(value, Real) else None
