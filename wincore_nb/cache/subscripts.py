"""Finds which element of a large value the code is about to read, as in `self.labels[self.order[idx]]`.

The subscripts that follow the load of a name are evaluated from the frame's variables. Evaluation covers
only operations without side effects. Any other use of the name counts as a read of the whole value.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import mmap
import operator
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from wincore_nb.cache.large_value_digest import is_table

# JSON data. An attribute is {"attribute": name}, a slice is {"slice": bounds}, and a tuple is a list.
type Selector = list[Any]

_LENGTH_SELECTOR = {"attribute": "__len__"}
_MAX_INSTRUCTIONS = 32
_NAME_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_TABLE_INDEXERS = ("iloc", "loc", "iat", "at")
_MAPPINGS = (dict, defaultdict, OrderedDict)
_SEQUENCES = (list, tuple, deque, array, bytearray, mmap.mmap, np.ndarray, np.memmap, torch.Tensor)
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_LOOKUP_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class LoadSite(NamedTuple):
    """An instruction that loads `name`."""

    name: str
    following: Sequence[dis.Instruction]
    is_length_argument: bool
    is_builtin_name: bool


def find_load_sites(code: CodeType) -> dict[int, LoadSite]:
    """Return the loads of attributes, globals and closure variables in `code`, by bytecode offset."""
    instructions = [item for item in dis.get_instructions(code) if item.opname not in ("EXTENDED_ARG", "NOP")]
    sites = {}
    for index, instruction in enumerate(instructions):
        is_method_call = instruction.opname == "LOAD_ATTR" and (instruction.arg or 0) & 1
        if instruction.opname in _NAME_LOADS and not is_method_call:
            following = instructions[index + 1 : index + _MAX_INSTRUCTIONS]
            callee = instructions[max(0, index - 1 - (instruction.opname == "LOAD_ATTR"))]
            is_length_argument = (callee.opname, callee.argval) == ("LOAD_GLOBAL", "len") and (
                (following[0].opname, following[0].arg) == ("CALL", 1)
            )
            is_builtin_name = instruction.opname == "LOAD_GLOBAL" and hasattr(builtins, instruction.argval)
            sites[instruction.offset] = LoadSite(
                instruction.argval, following, is_length_argument, is_builtin_name
            )
    return sites


def evaluate_selector(site: LoadSite, frame: FrameType) -> Selector:
    """Return the subscripts and attributes that `frame` applies next to the value that `site` loads."""
    if site.is_length_argument:
        return [_LENGTH_SELECTOR]
    selector: Selector = []
    stack: list[Any] = []
    with suppress(*_LOOKUP_ERRORS):  # the selector ends at the first unsupported instruction
        for instruction in site.following:
            name = instruction.opname
            if name == "LOAD_ATTR" and not stack:
                selector.append({"attribute": instruction.argval})
            elif _is_subscript(instruction):
                index = stack.pop()
                index = _encode_index(slice(stack.pop(), index) if name == "BINARY_SLICE" else index)
                if stack:
                    stack.append(_get_item(stack.pop(), index))
                else:
                    selector.append(index)
            else:
                _evaluate_instruction(instruction, stack, frame)
    return selector


def _is_subscript(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":  # from Python 3.14
        return instruction.argrepr == "[]"
    return instruction.opname in ("BINARY_SUBSCR", "BINARY_SLICE")


def _evaluate_instruction(instruction: dis.Instruction, stack: list[Any], frame: FrameType) -> None:
    """Apply `instruction` to `stack`, or raise `ValueError` if it may have side effects."""
    name, argument = instruction.opname, instruction.argval
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        stack.append(argument)
    elif name.startswith(("LOAD_FAST", "LOAD_DEREF")) and name != "LOAD_FAST_AND_CLEAR":
        stack += [frame.f_locals[item] for item in (argument if type(argument) is tuple else [argument])]
    elif name == "LOAD_GLOBAL":
        stack.append(frame.f_globals[argument])
    elif name == "LOAD_ATTR":
        stack.append(inspect.getattr_static(stack.pop(), argument))  # does not run a property
    elif name == "BINARY_OP":
        right, left = _convert_integer(stack.pop()), _convert_integer(stack.pop())
        stack.append(_ARITHMETIC[instruction.argrepr](left, right))
    elif name in ("BUILD_TUPLE", "BUILD_SLICE"):
        operands = [stack.pop() for _ in range(argument)][::-1]
        stack.append(tuple(operands) if name == "BUILD_TUPLE" else slice(*operands))
    else:
        raise ValueError(f"Instruction {name} may have side effects.")


def _convert_integer(value: Any) -> int:
    # Arithmetic on narrower NumPy and torch integers can wrap around.
    is_tensor_index = type(value) is torch.Tensor and value.dtype is torch.int64 and not value.ndim
    if type(value) in (int, np.int64) or is_tensor_index:
        return int(value)
    raise TypeError(f"A {type(value).__name__} is not an integer index.")


def _encode_index(index: Any) -> Any:
    """Return a subscript as the JSON data that `Selector` describes."""
    if index is None or type(index) in (str, np.str_):
        return index and str(index)
    if type(index) is tuple:
        return [_encode_index(item) for item in index]
    if type(index) is slice:
        return {"slice": _encode_index((index.start, index.stop, index.step))}
    return int(index) if isinstance(index, np.integer) else _convert_integer(index)


def _decode_index(index: Any) -> Any:
    if type(index) is dict:
        return slice(*index["slice"])
    return tuple(map(_decode_index, index)) if type(index) is list else index


def _get_item(container: Any, index: Any) -> Any:
    """Apply the encoded subscript `index` to `container`, if that has no side effects."""
    index = _decode_index(index)
    if type(container) in _MAPPINGS:
        if index not in container:  # a defaultdict would insert it
            raise KeyError(index)
    elif type(container) not in _SEQUENCES and not is_table(container):
        raise TypeError(f"Subscripting a {type(container).__name__} may have side effects.")
    return container[index]


def select_element(value: Any, selector: Selector) -> Any:
    """Return what the longest supported prefix of `selector` selects from `value`, or else `value`."""
    steps = iter(selector)
    with suppress(*_LOOKUP_ERRORS):
        for step in steps:
            attribute = step.get("attribute") if type(step) is dict else None
            if attribute is None:
                value = _get_item(value, step)
            elif step == _LENGTH_SELECTOR:
                return len(value)
            elif attribute == "shape" and (type(value) in _SEQUENCES or is_table(value)):
                return tuple(value.shape)
            elif is_table(value) and attribute in _TABLE_INDEXERS:
                value = getattr(value, attribute)[_decode_index(next(steps, {}))]
            elif is_table(value) and not hasattr(type(value), attribute):
                value = value[attribute]
            else:
                break
    return value
