"""Finds code that may modify a dataset during an epoch, including branches that no trial reaches.

It evaluates bytecode abstractly, with the current values of the variables. An object that it cannot resolve
is judged by its attribute names, so an ambiguous statement counts as a write.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import DataLoader

from wincore_nb._torch.mutable_state_walker import MutableStateWalker, read_attribute
from wincore_nb._utils.user_code import is_user_class, is_user_file, is_user_module
from wincore_nb.tune.dataset_graph import DatasetGraph
from wincore_nb.tune.loop_bodies import find_batch_loop_lines, find_enclosing_loop_lines

_UNKNOWN, _DATASET_MEMBER = object(), object()  # operands whose value is not known
_MUTATING_METHOD = re.compile(
    r"[a-z]\w*_|set\w*|__set\w+|add|append\w*|clear|discard|drop|extend|fill|insert|pop\w*|put|remove|resize"
    r"|reverse|rotate|sort|update|load_state_dict"
)
_MUTATING_FUNCTIONS = ("setattr", "delattr", "shuffle", "copyto", "put", "putmask", "heappush", "heappop")
_VIEW_METHODS = ("view", "reshape", "flatten", "ravel", "numpy", "detach", "get", "values")
_STEP_HOOK = re.compile(r"step|batch|backward|loss|on_log|on_evaluate")  # of Lightning and Trainer
_OPNAMES_WITHOUT_RESULT = ("POP_", "STORE_", "DELETE_", "JUMP", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "KW_")
_MAX_CALL_DEPTH = 12


def may_step_modify_dataset(step: Any, loader: DataLoader[Any]) -> bool:
    """Return whether any call of `step` may modify what the samples of `loader` depend on."""
    finder = _DatasetWriteFinder(loader)
    finder.visit_call(step, [])
    return finder.has_write


def may_loop_modify_dataset(frames: list[FrameType], loader: DataLoader[Any]) -> bool:
    """Return the same for the code that a suspended loop runs between two batches of one epoch.

    Args:
        frames: The stack of the loop, outermost first.
        loader: The training loader. If no `for` statement iterates over it, every running loop is searched.
    """
    finder, trainers = _DatasetWriteFinder(loader), []
    for frame in reversed(frames):
        if not is_user_file(frame.f_code.co_filename):
            trainers += [frame.f_locals.get("self")] if find_enclosing_loop_lines(frame) else []
            continue
        batch_lines = find_batch_loop_lines(frame, loader)
        lines = batch_lines or find_enclosing_loop_lines(frame)
        finder.visit_code(frame.f_code, frame.f_globals, dict(frame.f_locals), lines)
        if batch_lines:
            return finder.has_write
    for callback in MutableStateWalker().visit_roots(trainers).objects:
        for base in filter(is_user_class, type(callback).__mro__):
            for name in filter(_STEP_HOOK.search, vars(base)):
                finder.visit_call(vars(base)[name], [callback])
    return finder.has_write


class _DatasetWriteFinder:
    """Sets `has_write` if the visited code, or the user's code that it names, writes to the dataset."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.has_write = False
        self._graph = DatasetGraph(loader)
        self._attribute_names = (self._graph.attribute_names | {"dataset"}) - {"data"}  # `parameter.data`
        self._visited_calls: dict[tuple[object, ...], list[Any]] = {}  # the values keep their ids in use
        self._call_depth = 0

    def visit_call(self, function: Any, arguments: list[Any], keywords: dict[str, Any] | None = None) -> None:
        """Visit `function` if it is the user's code. Parameters without an argument are unknown."""
        keywords = keywords or {}
        if isinstance(function, MethodType):
            self.visit_call(function.__func__, [function.__self__, *arguments], keywords)
        elif isinstance(function, partial):
            self.visit_call(function.func, [*function.args, *arguments], function.keywords | keywords)
        elif isinstance(function, type):
            self.has_write |= is_user_class(function) and any(map(self._is_data, arguments))
        elif isinstance(function, FunctionType):
            self.visit_call(vars(function).get("__wrapped__"), arguments, keywords)
            if is_user_module(function.__globals__.get("__name__")):
                self._visit_function(function, arguments, keywords)
        elif callable(function) and is_user_class(type(function)):
            for name in ("__call__", "forward"):
                self.visit_call(getattr(type(function), name, None), [function, *arguments], keywords)

    def _visit_function(self, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]) -> None:
        code, values = function.__code__, [*arguments, *keywords.values()]
        key = function, *map(id, values)
        if key in self._visited_calls or self._call_depth >= _MAX_CALL_DEPTH:
            return
        self._visited_calls[key] = values
        parameters = code.co_varnames[: code.co_argcount]
        variables = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        variables |= dict(zip(parameters, arguments, strict=False)) | keywords
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variables[name] = read_attribute(cell, "cell_contents")
        self._call_depth += 1
        self.visit_code(code, function.__globals__, variables)
        self._call_depth -= 1

    def visit_code(
        self, code: CodeType, namespace: dict[str, Any], variables: dict[str, Any], lines: range | None = None
    ) -> None:
        """Visit the instructions of `code` in `lines`, given its globals and its local `variables`."""
        stack: list[Any] = []
        stacks_by_target: dict[int, list[Any]] = {}
        for previous, instruction in pairwise(dis.get_instructions(code)):
            if lines is not None and (instruction.positions and instruction.positions.lineno) not in lines:
                continue
            stack = stacks_by_target.pop(instruction.offset, stack)
            for opname, argument, effect in _split_instruction(code, previous, instruction):
                stack[:0] = [_UNKNOWN] * (max(4, 2 - effect) - len(stack))
                if isinstance(argument, CodeType):
                    self.visit_code(argument, namespace, dict(variables))
                elif opname == "STORE_DEREF":
                    self.has_write |= argument in self._graph.closure_names
                self._apply_instruction(opname, argument, effect, stack, namespace, variables)
            if instruction.opname.startswith("POP_JUMP"):
                stacks_by_target[instruction.argval] = list(stack)

    def _apply_instruction(
        self,
        opname: str,
        argument: Any,
        effect: int,
        stack: list[Any],
        namespace: dict[str, Any],
        variables: dict[str, Any],
    ) -> None:
        """Update `stack`, whose length changes by `effect`. A callee fills both of its stack slots."""
        if opname == "SWAP":
            stack[:0] = [_UNKNOWN] * argument
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
            return
        if opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")):
            is_global = opname in ("LOAD_NAME", "LOAD_GLOBAL")
            default = namespace.get(argument, vars(builtins).get(argument, _UNKNOWN))
            self.visit_call(result := variables.get(argument, default if is_global else _UNKNOWN), [])
            stack += [result] * effect
            return
        if opname == "LOAD_ATTR":
            stack[-1:] = [self._load_attribute(stack[-1], argument, bool(effect))] * (1 + effect)
            return
        if opname in ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL"):
            is_global = opname in ("STORE_NAME", "STORE_GLOBAL")
            self.has_write |= is_global and (id(namespace), argument) in self._graph.variables
            if not self._is_data(variables.get(argument)):
                variables[argument] = stack[-1]
        result = self._evaluate_operation(opname, argument, effect, stack)
        stack[len(stack) + min(effect, 0) :] = [result] * effect
        if effect <= 0 and not opname.startswith(_OPNAMES_WITHOUT_RESULT):
            stack[-1] = result

    def _evaluate_operation(self, opname: str, argument: Any, effect: int, stack: list[Any]) -> Any:
        """Record a write by the operation, and return its result."""
        if opname in ("STORE_ATTR", "DELETE_ATTR"):
            is_ambiguous = stack[-1] is _UNKNOWN and argument in self._attribute_names
            self.has_write |= is_ambiguous or self._is_data(stack[-1])
        elif opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            self.has_write |= self._is_data(stack[-3 if opname == "STORE_SLICE" else -2])
        elif opname == "BINARY_OP" and argument.endswith("="):
            self.has_write |= self._is_data(stack[-2])
        elif opname in ("BINARY_SUBSCR", "BINARY_SLICE") or (opname, argument) == ("BINARY_OP", "[]"):
            container, index = stack[effect - 1], stack[-1]
            if type(container) is dict and type(index) is str and index in container:
                return container[index]
            return _DATASET_MEMBER if self._is_data(container) else _UNKNOWN
        elif opname in ("CALL", "CALL_KW"):
            return self._evaluate_call(stack[effect - 1 :], opname == "CALL_KW")
        elif opname == "COPY" and argument <= len(stack):
            return stack[-argument]
        return argument if opname == "LOAD_CONST" else _UNKNOWN

    def _evaluate_call(self, operands: list[Any], has_keywords: bool) -> Any:
        names = operands.pop() if has_keywords else ()
        names = names if type(names) is tuple else ()
        function, arguments = operands[operands[0] is _UNKNOWN], operands[2 : len(operands) - len(names)]
        keywords = dict(zip(names[::-1], operands[::-1], strict=False))
        self.visit_call(function, arguments, keywords)
        self.has_write |= self._is_data(keywords.get("out"))
        if inspect.isroutine(function) and getattr(function, "__name__", "") in _MUTATING_FUNCTIONS:
            self.has_write |= any(map(self._is_data, arguments[:1]))
        return _DATASET_MEMBER if function is _DATASET_MEMBER else _UNKNOWN

    def _load_attribute(self, owner: Any, name: str, is_method: bool) -> Any:
        """Return the attribute without running a descriptor, and visit it if it is the user's method."""
        if owner is _UNKNOWN or owner is _DATASET_MEMBER:
            for method in self._graph.list_methods(name):
                self.visit_call(method, [_DATASET_MEMBER])
        if owner is _UNKNOWN:
            return _DATASET_MEMBER if name in self._attribute_names and not is_method else _UNKNOWN
        value = inspect.getattr_static(owner, name, _UNKNOWN)
        if isinstance(value, staticmethod | classmethod):
            value = value.__get__(None, owner if isinstance(owner, type) else type(owner))
        elif isinstance(value, FunctionType) and not isinstance(owner, type | ModuleType):
            value = value if name in getattr(owner, "__dict__", ()) else MethodType(value, owner)
        self.visit_call(value, [])
        if value is not _UNKNOWN and not callable(value) and not inspect.isdatadescriptor(value):
            return value
        if not self._is_data(owner):
            return value if callable(value) else _UNKNOWN
        if value is not _UNKNOWN and self._is_data(getattr(value, "__func__", value)):
            return value  # the user's method, which has been visited, or a transform
        if not (is_method or callable(value)):
            return _DATASET_MEMBER
        self.has_write |= bool(_MUTATING_METHOD.fullmatch(name))
        return _DATASET_MEMBER if name in _VIEW_METHODS else value

    def _is_data(self, value: Any) -> bool:
        return value is _DATASET_MEMBER or value in self._graph


def _split_instruction(
    code: CodeType, previous: dis.Instruction, instruction: dis.Instruction
) -> Iterator[tuple[str, Any, int]]:
    """Yield the opname, argument and stack effect of each part of a possible superinstruction."""
    opname = instruction.opname
    if opname.count("_FAST") == 2:
        for part, name in zip(re.findall(r"(?:LOAD|STORE)_FAST", opname), instruction.argval, strict=True):
            yield part, name, 1 if part == "LOAD_FAST" else -1
    elif previous.opname == "KW_NAMES":  # Python 3.12 has no CALL_KW
        yield "LOAD_CONST", code.co_consts[previous.arg or 0], 1
        yield "CALL_KW", instruction.arg, dis.stack_effect(instruction.opcode, instruction.arg) - 1
    else:
        argument = instruction.argrepr if opname == "BINARY_OP" else instruction.argval
        yield opname, argument, dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
