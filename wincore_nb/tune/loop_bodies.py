"""Finds the lines of the loops that a frame is running, from its bytecode."""

from __future__ import annotations

import dis
import gc
import inspect
from itertools import takewhile
from types import FrameType, FunctionType, ModuleType
from typing import Any

_MAX_WRAPPER_DEPTH, _MAX_REFERENTS = 6, 100


def find_batch_loop_lines(frame: FrameType, loader: Any) -> range:
    """Return the lines of the innermost running `for` statement over `loader`, or an empty range."""
    instructions = list(dis.get_instructions(frame.f_code))
    variables = {**frame.f_globals, **frame.f_locals}
    for index, instruction in reversed(list(enumerate(instructions))):
        if instruction.opname == "FOR_ITER" and instruction.offset < frame.f_lasti < instruction.argval:
            operands = _list_iterable_operands(instructions[:index], _get_line(instruction), variables)
            if _references_loader(operands, loader):
                return _get_line_range(instructions, instruction.offset, instruction.argval)
    return range(0)


def find_enclosing_loop_lines(frame: FrameType) -> range:
    """Return the lines of the outermost loop that `frame` is running, or an empty range."""
    instructions = list(dis.get_instructions(frame.f_code))
    jumps = [
        each
        for each in instructions
        if each.opname == "JUMP_BACKWARD" and each.argval <= frame.f_lasti <= each.offset
    ]
    if not jumps:
        return range(0)
    return _get_line_range(instructions, min(each.argval for each in jumps), jumps[-1].offset)


def _get_line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _get_line_range(instructions: list[dis.Instruction], start_offset: int, end_offset: int) -> range:
    lines = {_get_line(each) for each in instructions if start_offset <= each.offset <= end_offset} - {0}
    return range(min(lines), max(lines) + 1)


def _list_iterable_operands(
    preceding: list[dis.Instruction], first_line: int, variables: dict[str, Any]
) -> list[Any]:
    """Return the values of the dotted names in the expression from `first_line` to the end of `preceding`."""
    operands: list[Any] = [None]
    for each in reversed(list(takewhile(lambda each: _get_line(each) >= first_line, reversed(preceding)))):
        if each.opname == "LOAD_ATTR":
            operands[-1] = inspect.getattr_static(operands[-1], each.argval, None)
        elif each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST":
            operands += map(variables.get, each.argval if type(each.argval) is tuple else [each.argval])
    return operands


def _references_loader(values: list[Any], loader: Any) -> bool:
    """Return whether one of `values` is or wraps `loader` or its iterator, which holds only its sampler."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(_MAX_WRAPPER_DEPTH):
        if any(value is loader or value is sampler for value in values):
            return True
        wrappers = [each for each in values if not isinstance(each, type | ModuleType | FunctionType)]
        referents = (each for wrapper in wrappers for each in gc.get_referents(wrapper)[:_MAX_REFERENTS])
        values = list({id(each): each for each in referents}.values())
    return False
