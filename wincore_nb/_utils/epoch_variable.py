"""Finds the user's loop over epochs, for training that has no DataLoader."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from numbers import Integral
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

from wincore_nb._utils.frame_variables import read_frame_variable
from wincore_nb._utils.user_code import is_user_file

type _Instructions = Sequence[dis.Instruction]

_EPOCH_NAME = re.compile(r"_?((i|cur|curr|current)_?)?epoch(_?(i|idx|index|num|number|counter))?")
_EPOCH_COUNT_NAME = re.compile(
    r"(?!.*per_?epoch)(.*epochs|(n|num|max|total)_?epoch|epoch_count)", re.IGNORECASE
)
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "GET_ITER")


class EpochLoop(NamedTuple):
    """A loop whose variable or counter is named like `epoch`, or whose limit is named like `num_epochs`.

    Attributes:
        variable: That variable, or None if it is `_`, a tuple or an attribute.
        offsets: The bytecode offsets of the loop's body.
        count_offset: The offset of an instruction that runs once for each epoch.
    """

    variable: str | None
    offsets: range
    count_offset: int


@lru_cache(256)
def list_epoch_loops(code: CodeType) -> tuple[EpochLoop, ...]:
    """Return the loops over epochs in `code`, each before those that enclose it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "NOT_TAKEN"]
    loops = _list_for_loops(instructions)
    for store in _list_increments(instructions):
        loop = _find_counter_loop(instructions, store)
        if loop and not any(store.offset in each.offsets for each in loops):
            loops.append(loop)
    return tuple(sorted(loops, key=lambda loop: -loop.offsets.start))


def _list_for_loops(instructions: _Instructions) -> list[EpochLoop]:
    loops = []
    for index, loop in enumerate(instructions):
        if loop.opname != "FOR_ITER":
            continue
        store = next(each for each in instructions[index + 1 :] if each.opname != "EXTENDED_ARG")
        name = _list_arguments(store)[0]
        variable = name if store.opname.startswith("STORE_") and name != "_" else None
        if _EPOCH_NAME.fullmatch(variable or "") or _reads_epoch_count(_list_iterable(instructions, index)):
            start = instructions[index + 1].offset
            loops.append(EpochLoop(variable, range(start, loop.argval), start))
    return loops


def _list_iterable(instructions: _Instructions, loop_index: int) -> list[dis.Instruction]:
    """Return the instructions that compute the iterable of a `for` statement, in reverse order."""
    loop_line = _get_line(instructions[loop_index])

    def is_in_header(instruction: dis.Instruction) -> bool:
        is_statement_end = instruction.opname.startswith(("STORE_", "POP_", "END_"))
        return not is_statement_end and (_get_line(instruction) or loop_line) >= loop_line

    return list(takewhile(is_in_header, reversed(instructions[:loop_index])))


def _reads_epoch_count(header: _Instructions) -> bool:
    """Return whether `header` reads a count of epochs, and computes no step count from it."""
    names = [name for each in header for name in _list_arguments(each) if type(name) is str]
    is_product = any(each.opname == "BINARY_OP" and each.argrepr == "*" for each in header)
    return not is_product and any(map(_EPOCH_COUNT_NAME.fullmatch, names))


def _list_increments(instructions: _Instructions) -> list[dis.Instruction]:
    """Return the store instruction of each `name += 1` and `owner.name += 1`."""
    others = [each for each in instructions if each.opname not in ("EXTENDED_ARG", "SWAP")]
    return [
        store
        for constant, operation, store in zip(others, others[1:], others[2:], strict=False)
        if constant.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and (constant.argval, operation.argrepr) in ((1, "+"), (1, "+="))
        and store.opname.startswith("STORE_")
        and type(_list_arguments(store)[0]) is str
    ]


def _find_counter_loop(instructions: _Instructions, store: dis.Instruction) -> EpochLoop | None:
    """Return the innermost loop around the increment `store`, if its variable counts epochs."""
    if not (body := _find_loop_body(instructions, store.offset)):
        return None
    name = _list_arguments(store)[0]
    first_line = min(filter(None, map(_get_line, body)), default=0)
    condition = [each for each in body if _get_line(each) == first_line]
    is_compared = any(name in _list_arguments(each) for each in condition) and _reads_epoch_count(condition)
    if not (_EPOCH_NAME.fullmatch(name) or is_compared):
        return None
    offsets = range(body[0].offset, body[-1].offset + 1)
    is_conditional = any(
        _is_jump(each) and (each.argval == offsets.start or store.offset < each.argval < offsets.stop)
        for each in body
        if each.offset < store.offset
    )
    # Counting at the start of an iteration keeps a validation after the increment in the epoch that it ends.
    count_offset = store.offset if is_conditional else _find_iteration_start(body, offsets)
    return EpochLoop(None if store.opname == "STORE_ATTR" else name, offsets, count_offset)


def _find_loop_body(instructions: _Instructions, offset: int) -> list[dis.Instruction]:
    """Return the instructions of the innermost loop around `offset`, with its condition."""
    # Exception handlers come last, and jump backward without forming a loop.
    regular = takewhile(lambda each: each.opname != "PUSH_EXC_INFO", instructions)
    ends = {each.argval: each.offset for each in regular if each.opname == "JUMP_BACKWARD"}
    start = max((start for start, end in ends.items() if start <= offset <= end), default=None)
    return [] if start is None else [each for each in instructions if start <= each.offset <= ends[start]]


def _find_iteration_start(body: _Instructions, offsets: range) -> int:
    """Return the offset after the loop's condition, which is also evaluated once after the last iteration."""
    condition = takewhile(lambda each: not each.opname.startswith(_STATEMENT_ENDS), body[:-1])
    exits = [index for index, each in enumerate(condition) if _is_jump(each) and each.argval not in offsets]
    return body[exits[-1] + 1 if exits else 0].offset


def _is_jump(instruction: dis.Instruction) -> bool:
    return instruction.opcode in dis.hasjrel


def _list_arguments(instruction: dis.Instruction) -> tuple[Any, ...]:
    """Return the argument of `instruction`, or both of a superinstruction."""
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def _get_line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def find_epoch_loop() -> tuple[FrameType, EpochLoop] | None:
    """Return the innermost running loop over epochs and its frame, or None outside such a loop."""
    for frame, _ in walk_stack(sys._getframe()):
        code = frame.f_code
        for loop in list_epoch_loops(code) if is_user_file(code.co_filename) else ():
            if frame.f_lasti in loop.offsets:
                return frame, loop
    return None


def read_epoch(frame: FrameType, loop: EpochLoop) -> int | None:
    """Return the value of the loop's variable, or None unless it is an integer."""
    value = read_frame_variable(frame, loop.variable) if loop.variable else None
    return int(value) if isinstance(value, Integral) else None


def find_loop_epoch() -> int | None:
    """Return the variable of the innermost running loop over epochs, or None outside such a loop."""
    return read_epoch(*found) if (found := find_epoch_loop()) else None
