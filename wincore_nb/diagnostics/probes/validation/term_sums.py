"""Finds sums of separately converted loss terms, as in `total += a.item() + 0.5 * b.item()`.

No variable holds such a sum, so the bytecode is parsed into terms, which are evaluated on the tensors.
"""

from __future__ import annotations

import dis
from collections.abc import Mapping
from functools import lru_cache
from inspect import getattr_static
from numbers import Real
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

from wincore_nb._utils.frame_variables import read_frame_variable

_VARIABLE_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_VARIABLE_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_FAST")
_VIEW_METHODS = ("detach", "cpu", "float", "double")


class _Conversion(NamedTuple):
    """The tensor that the call at `offset` converts to a number."""

    offset: int


class _Variable(NamedTuple):
    """A variable, followed by the attributes or constant keys in `path`."""

    name: str
    path: tuple[Any, ...] = ()


class _Method(NamedTuple):
    """A method of `owner`, which the next call may invoke."""

    owner: _Node
    name: str


class _Operation(NamedTuple):
    symbol: str
    left: _Node
    right: _Node
    offset: int


type _Node = _Conversion | _Variable | _Method | _Operation | float | str | None  # None is any other value


class TermSum(NamedTuple):
    """A sum whose `terms` have a sign each, and whose operands come from the calls at `conversions`."""

    terms: tuple[tuple[int, _Node], ...]
    conversions: frozenset[int]

    def evaluate_terms(
        self, frame: FrameType, converted: Mapping[int, Tensor]
    ) -> list[tuple[float, Tensor]] | None:
        """Return each term's weight and tensor, or None unless each is a number times one tensor."""
        terms = []
        for sign, node in self.terms:
            weight, tensor = _evaluate_product(node, frame, converted) or (0.0, None)
            if tensor is None:
                return None
            terms.append((sign * weight, tensor))
        return terms


@lru_cache(256)
def find_term_sums(code: CodeType) -> dict[int, TermSum]:
    """Return the outermost sums of variables and conversions in `code`, by the offset of their addition."""
    parser = _ExpressionParser()
    for instruction in dis.get_instructions(code):
        parser.parse_instruction(instruction)
    sums = {offset: _create_term_sum(*each) for offset, each in parser.sums.items()}
    return {offset: each for offset, each in sums.items() if each}


def _create_term_sum(operation: _Operation, accumulator: _Variable | None) -> TermSum | None:
    """Return the sum without the running total `accumulator`, or None if it cannot be a loss."""
    terms = tuple(each for each in _list_terms(operation, 1) if each[1] != accumulator or not accumulator)
    leaves = [leaf for _, node in terms for leaf in _list_leaves(node)]
    if len(terms) < 2 or None in leaves or any(type(node) is float for _, node in terms):
        return None
    if set.intersection(*(_find_variable_factors(node) for _, node in terms)):  # such as the batch size
        return None
    return TermSum(terms, frozenset(each.offset for each in leaves if type(each) is _Conversion))


class _ExpressionParser:
    """Simulates the interpreter's stack, with a node for each value.

    Attributes:
        sums: Each outermost sum and the variable that it is assigned to, by the offset of its addition.
    """

    def __init__(self) -> None:
        self.sums: dict[int, tuple[_Operation, _Variable | None]] = {}
        self._stack: list[_Node] = []
        self._numbers: dict[str, _Conversion] = {}  # the variables that hold a converted tensor

    def parse_instruction(self, instruction: dis.Instruction) -> None:
        name, argument, stack = instruction.opname, instruction.argval, self._stack
        if instruction.is_jump_target:
            stack.clear()
        depth = len(stack) + dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        variables = list(argument) if type(argument) is tuple else [argument]
        if name.startswith(_VARIABLE_STORES):
            self._store_variable(variables[0], self._pop_node())
            stack += [self._load_variable(each) for each in variables[1:] if name.endswith("LOAD_FAST")]
            del stack[max(0, depth) :]
        elif name.startswith(_VARIABLE_LOADS):
            stack += map(self._load_variable, variables)
            stack += [None] * (depth - len(stack))  # the NULL of a call
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_convert_constant(argument))
        elif name == "LOAD_ATTR" and depth > len(stack):
            stack += [_Method(self._pop_node(), argument), None]
        elif name == "LOAD_ATTR":
            stack.append(_extend_path(self._pop_node(), argument))
        elif name in ("BINARY_OP", "BINARY_SUBSCR"):
            self._parse_operation(instruction.argrepr or "[]", instruction.offset)
        elif name == "CALL":
            self._parse_call(argument, instruction.offset)
        elif name == "PUSH_NULL":
            stack.append(None)
        elif name != "EXTENDED_ARG":  # it may have changed any of the values
            self._stack = [None] * depth

    def _pop_node(self) -> _Node:
        return self._stack.pop() if self._stack else None

    def _load_variable(self, name: str) -> _Node:
        return self._numbers.get(name) or _Variable(name)

    def _store_variable(self, name: str, node: _Node) -> None:
        self._numbers.pop(name, None)
        if type(node) is _Conversion:
            self._numbers[name] = node
        elif type(node) is _Operation and node.offset in self.sums:
            self.sums[node.offset] = node, _Variable(name)

    def _parse_operation(self, symbol: str, offset: int) -> None:
        right, left = self._pop_node(), self._pop_node()
        operation = _Operation(symbol, left, right, offset)
        if symbol in ("+", "-"):
            for operand in (left, right):
                if type(operand) is _Operation:
                    self.sums.pop(operand.offset, None)
            self.sums[offset] = operation, None
        if symbol == "[]":
            self._stack.append(_extend_path(left, right) if type(right) in (str, float) else None)
        else:
            self._stack.append(operation if symbol in ("+", "-", "*", "/") else None)

    def _parse_call(self, argument_count: int, offset: int) -> None:
        for _ in range(argument_count):
            self._pop_node()
        slots = self._pop_node(), self._pop_node()  # the function and NULL, in either order
        method = next((each for each in slots if type(each) is _Method), None)
        node: _Node = None
        if (argument_count == 1 and _Variable("float") in slots) or (
            method and not argument_count and method.name == "item"
        ):
            node = _Conversion(offset)
        elif method and not argument_count and method.name in _VIEW_METHODS:
            node = method.owner
        self._stack.append(node)


def _convert_constant(value: Any) -> _Node:
    if _is_number(value):
        return float(value)
    return value if type(value) is str else None


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool)


def _extend_path(node: _Node, key: Any) -> _Node:
    return node._replace(path=(*node.path, key)) if type(node) is _Variable else None


def _list_terms(node: _Node, sign: int) -> list[tuple[int, _Node]]:
    if type(node) is _Operation and node.symbol in ("+", "-"):
        return _list_terms(node.left, sign) + _list_terms(node.right, sign if node.symbol == "+" else -sign)
    return [(sign, node)]


def _list_leaves(node: _Node) -> list[_Node]:
    return _list_leaves(node.left) + _list_leaves(node.right) if type(node) is _Operation else [node]


def _find_variable_factors(node: _Node) -> set[_Variable]:
    if type(node) is _Operation and node.symbol in ("*", "/"):
        return _find_variable_factors(node.left) | _find_variable_factors(node.right)
    return {node} if type(node) is _Variable else set()


def _evaluate_product(
    node: _Node, frame: FrameType, converted: Mapping[int, Tensor]
) -> tuple[float, Tensor | None] | None:
    """Return `node` as a number times at most one tensor, or None if it has another form."""
    if type(node) is not _Operation:
        value = converted.get(node.offset) if type(node) is _Conversion else _read_value(node, frame)
        if isinstance(value, Tensor):
            return 1.0, value
        return (float(value), None) if _is_number(value) else None
    left, right = (_evaluate_product(each, frame, converted) for each in (node.left, node.right))
    if left is None or right is None:
        return None
    (left_weight, left_tensor), (right_weight, right_tensor) = left, right
    if node.symbol == "*" and (left_tensor is None or right_tensor is None):
        return left_weight * right_weight, right_tensor if left_tensor is None else left_tensor
    if node.symbol == "/" and right_weight and right_tensor is None:
        return left_weight / right_weight, left_tensor
    if node.symbol in ("+", "-") and left_tensor is None and right_tensor is None:  # as in `1 - alpha`
        return left_weight + (right_weight if node.symbol == "+" else -right_weight), None
    return None


def _read_value(node: _Node, frame: FrameType) -> Any:
    """Return a constant or a variable's value. No property or `__getitem__` of the user's is called."""
    if type(node) is not _Variable:
        return node
    value = read_frame_variable(frame, node.name)
    for key in node.path:
        if isinstance(value, dict):
            value = dict.get(value, key)
        elif type(key) is float:
            value = value[int(key)] if type(value) in (list, tuple) and abs(key) < len(value) else None
        else:
            value = getattr_static(value, key, None)
    return value
