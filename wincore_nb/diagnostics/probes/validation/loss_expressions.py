"""Finds the instructions of a loop at which a loss that no function returns can be read."""

from __future__ import annotations

import dis
import re
from collections.abc import Sequence
from functools import lru_cache
from inspect import CO_GENERATOR, getattr_static
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Literal, NamedTuple

from wincore_nb._utils.frame_variables import read_frame_variable
from wincore_nb._utils.user_code import is_user_file

type Reduction = Literal["sum of terms", "mean"]

# Not "recon_loss" or "kl_loss", which are terms.
_TOTAL_LOSS_NAME = re.compile(
    r"_?((v|val|valid|validation|eval|test|dev|batch|total)_?)*loss(_(v|val|valid|eval|test|batch|total))*"
)
_ADDITIONS = ("+", "-", "+=", "-=")
_CONVERSIONS = ("item", "detach", "cpu")
_STORES = ("STORE_FAST", "STORE_FAST_LOAD_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "FOR_ITER")
_OPERATIONS = ("BINARY_", "UNARY_", "CALL", "COMPARE_OP", "LOAD_ATTR", "LOAD_CONST", "LOAD_SMALL_INT")
_MAX_PRECEDING_INSTRUCTIONS = 100  # before `backward`, in which loss functions are searched


class LossStatement(NamedTuple):
    """The form of an assignment's expression.

    Attributes:
        operations: Its operators, calls, attributes and constants, in order.
        names: The variables that it reads. For the training loop, only those that hold a function.
    """

    operations: tuple[tuple[str, str], ...]
    names: frozenset[str]

    def is_repeated_by(self, other: LossStatement) -> bool:
        """Return whether `other` applies the same operations and functions, to any variables."""
        return self.operations == other.operations and self.names <= other.names


class LossAssignment(NamedTuple):
    """A statement that assigns to a variable that is named like the total loss.

    Attributes:
        next_offset: The offset of the instruction after the assignment.
        operation: The statement's last operation, if it is one that can complete a loss.
        is_update: Whether the statement also reads the variable.
    """

    name: str
    next_offset: int
    operation: Reduction | None
    is_update: bool
    statement: LossStatement


class LossExpressions(NamedTuple):
    """The candidates in one code object.

    Attributes:
        assignments: The assignments, by the offset of their store instruction.
        conversions: The offsets of calls that convert a sum, as in `(a + b).item()` and `float(a + b)`.
    """

    assignments: dict[int, LossAssignment]
    conversions: frozenset[int]


@lru_cache(256)
def find_loss_expressions(code: CodeType, training_names: frozenset[str]) -> LossExpressions:
    """Return the candidates in `code`. `training_names` are the variables that held the training loss."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    assignments, conversions, start = {}, set(), 0
    for index, instruction in enumerate(instructions):
        statement = instructions[start:index]
        if instruction.opname == "CALL" and _is_conversion(statement, instruction):
            conversions.add(instruction.offset)
        elif instruction.opname in _STORES:
            name = _list_names(instruction)[0]
            if name in training_names or _TOTAL_LOSS_NAME.fullmatch(name):
                # A superinstruction that ends one statement may load the first operand of the next.
                loaded = [*_list_names(instructions[start - 1])[1:], *_list_loaded_names(statement)]
                assignments[instruction.offset] = LossAssignment(
                    name,
                    instructions[index + 1].offset,
                    _classify_operation(statement),
                    name in loaded,
                    LossStatement(_list_operations(statement), frozenset(loaded)),
                )
        if instruction.opname.startswith(_STATEMENT_ENDS):
            start = index + 1
    return LossExpressions(assignments, frozenset(conversions))


def find_loss_statement(frame: FrameType, names: frozenset[str]) -> LossStatement | None:
    """Return the statement that has last assigned one of `names` in `frame`, apart from a division of it."""
    assignments = find_loss_expressions(frame.f_code, names).assignments
    for offset, assignment in reversed(assignments.items()):
        statement = assignment.statement
        is_division = statement.operations[-1:] in ((("BINARY_OP", "/"),), (("BINARY_OP", "/="),))
        if offset < frame.f_lasti and assignment.name in names and not (assignment.is_update and is_division):
            functions = (name for name in statement.names if callable(read_frame_variable(frame, name)))
            is_complete = statement.operations and not assignment.is_update
            return statement._replace(names=frozenset(functions)) if is_complete else None
    return None


def list_called_functions(frame: FrameType) -> list[CodeType]:
    """Return the user's functions and methods that `frame` names shortly before its current instruction."""
    preceding = [each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti]
    values: list[object] = [None]
    for instruction in preceding[-_MAX_PRECEDING_INSTRUCTIONS:]:
        if instruction.opname == "LOAD_ATTR":
            values.append(getattr_static(values[-1], instruction.argval, None))
        else:
            values += [read_frame_variable(frame, name) for name in _list_loaded_names([instruction])]
    functions = [each.__func__ if type(each) is MethodType else each for each in reversed(values)]
    codes = [each.__code__ for each in functions if type(each) is FunctionType]
    return [code for code in codes if is_user_file(code.co_filename) and not code.co_flags & CO_GENERATOR]


def _list_operations(statement: Sequence[dis.Instruction]) -> tuple[tuple[str, str], ...]:
    return tuple(
        (each.opname, each.argrepr if each.opname == "BINARY_OP" else repr(each.argval))
        for each in statement
        if each.opname.startswith(_OPERATIONS) and type(each.argval) is not CodeType
    )


def _list_names(instruction: dis.Instruction) -> tuple[str, ...]:
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _list_loaded_names(statement: Sequence[dis.Instruction]) -> list[str]:
    loads = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
    return [name for each in statement if each.opname.startswith(loads) for name in _list_names(each)]


def _ends_with_addition(statement: Sequence[dis.Instruction]) -> bool:
    return any(each.opname == "BINARY_OP" and each.argrepr in _ADDITIONS for each in statement[-1:])


def _is_conversion(statement: Sequence[dis.Instruction], call: dis.Instruction) -> bool:
    if call.arg == 1:
        return _ends_with_addition(statement) and "float" in _list_loaded_names(statement)
    return call.arg == 0 and _ends_with_addition(statement[:-1]) and statement[-1].argval in _CONVERSIONS


def _classify_operation(statement: Sequence[dis.Instruction]) -> Reduction | None:
    if _ends_with_addition(statement):
        return "sum of terms"
    if not statement or statement[-1].opname != "CALL":
        return None
    is_method = statement[-1].arg == 0 and statement[-2].argval == "mean"
    is_function = [each.argval for each in statement[:2]] == ["torch", "mean"] and statement[-1].arg == 1
    return "mean" if is_method or is_function else None
