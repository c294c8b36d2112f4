"""Finds where in the user's code a recipe can run, and the names that it can use there."""

from __future__ import annotations

import ast
import linecache
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType, ModuleType
from typing import Any

from wincore_nb._torch.mutable_state_walker import iter_instructions
from wincore_nb._utils.user_code import is_user_file
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.tune.variable_names import find_expressions

_LOOP_NODES = (ast.For, ast.While)


@dataclass(frozen=True)
class InsertionPoint:
    """A statement of the user's code.

    Attributes:
        file: The file name of its code object.
        function_name: The name of that code object, which is "<module>" outside functions.
        first_line: The number of its first line.
        last_line: The number of its last line.
        text: Its first line.
    """

    file: str
    function_name: str
    first_line: int
    last_line: int
    text: str

    def format_position(self) -> str:
        """Return a phrase such as "line 7 of main.py, in train(), `for x, y in loader:`"."""
        # ipykernel gives a cell a generated file name, and may write its source there.
        is_file = os.path.isfile(self.file) and not re.search(r"ipykernel_\d+", self.file)
        is_function = self.function_name != "<module>"
        source = os.path.basename(self.file) if is_file else "its cell" if is_function else "the cell"
        function = f", in {self.function_name}()" if is_function else ""
        return sanitize_text(f"line {self.first_line} of {source}{function}, `{self.text}`", 200)


@dataclass(frozen=True)
class CodePlacement:
    """Where code that refers to some objects can run.

    Attributes:
        point: The statement to precede, or None if the code must run before the training function is called.
        names: The expression for each role that has one at `point`.
        module_names: The globals that hold an imported module.
        loop_depth: The number of running loops around `point`, including those of its callers.
    """

    point: InsertionPoint | None
    names: dict[str, str]
    module_names: frozenset[str]
    loop_depth: int = 0


def find_placement(
    objects: Mapping[str, Any], frames: list[FrameType], rebinds: bool = False, max_depth: int = 3
) -> CodePlacement:
    """Choose the user's frame that names most of `objects`, preferring the outermost that runs a loop.

    Args:
        objects: The objects that the code refers to, by role.
        frames: The stack of the suspended loop, outermost first.
        rebinds: Whether the code assigns to the names, which in a function would hide a global.
        max_depth: The maximum number of components of an expression, which is 2 for `self.model`.
    """
    frames = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]
    used_names = {name for frame in frames for name in _list_variable_names(frame.f_code)}
    find_names = partial(_find_names, objects, max_depth=max_depth)
    if rebinds:
        find_names = partial(_find_rebindable_names, objects, used_names=used_names, max_depth=max_depth)
    candidates, outer_loop_count = [], 0
    for frame in frames:
        loops = [each for each, _ in _list_enclosing_statements(frame) if isinstance(each, _LOOP_NODES)]
        code = frame.f_code
        is_function = bool(code.co_flags & CO_OPTIMIZED)
        variables = {**frame.f_globals, **frame.f_locals}
        # Of two names for one object, the first is chosen, so list those that this code uses first.
        variables = {
            name: variables[name] for name in (*code.co_varnames, *code.co_names) if name in variables
        } | variables
        names = find_names(variables)
        if rebinds and is_function:
            local_names = {*code.co_varnames, *code.co_cellvars}
            names = {
                role: name for role, name in names.items() if not name.isidentifier() or name in local_names
            }
        if statement := _find_statement(frame, names.values(), rebinds):
            text = _restore_magic_syntax(linecache.getline(code.co_filename, statement.lineno).strip())
            last_line = statement.end_lineno or statement.lineno
            point = InsertionPoint(code.co_filename, code.co_name, statement.lineno, last_line, text)
            rank = len(names), any(loop.lineno >= statement.lineno for loop in loops)
            depth = outer_loop_count + sum(loop.lineno < statement.lineno for loop in loops)
            candidates.append((rank, CodePlacement(point, names, _list_module_names(frame.f_globals), depth)))
        outer_loop_count += len(loops)
    outer_variables = frames[0].f_globals if frames else {}
    names = find_names(outer_variables)
    candidates.append(((len(names), False), CodePlacement(None, names, _list_module_names(outer_variables))))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _list_variable_names(code: CodeType) -> list[str]:
    """Return the variables that `code` uses. `co_names` also contains the names of attributes."""
    instructions = iter_instructions(code)
    global_names = [each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "_NAME"))]
    return [*code.co_varnames, *code.co_cellvars, *code.co_freevars, *global_names]


def _restore_magic_syntax(line: str) -> str:
    """Convert the call that IPython substitutes for a line magic back to what the user wrote."""
    return re.sub(r"""get_ipython\(\)\.run_line_magic\('(\w+)', ['"](.*)['"]\)$""", r"%\1 \2", line)


def _list_module_names(variables: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in variables.items() if isinstance(value, ModuleType))


def _find_names(objects: Mapping[str, Any], variables: Mapping[str, Any], max_depth: int) -> dict[str, str]:
    return {
        role: name
        for role, value in objects.items()
        for name in find_expressions([value], variables, max_depth)
    }


def _find_rebindable_names(
    objects: Mapping[str, Any], variables: Mapping[str, Any], used_names: Collection[str], max_depth: int
) -> dict[str, str]:
    """Prefer expressions that begin with one of `used_names`, since rebinding an alias has no effect."""
    used = {name: value for name, value in variables.items() if name in used_names}
    if names := _find_names(objects, used, max_depth):
        return names
    # An iterator from an earlier cell keeps its loader. A function that has returned may use any global.
    has_iterator = any(isinstance(value, Iterator) for value in used.values())
    return {} if has_iterator else _find_names(objects, variables, max_depth)


def _find_statement(frame: FrameType, expressions: Collection[str], rebinds: bool) -> ast.stmt | None:
    """Return the outermost running loop that assigns none of `expressions`, or else the current statement."""
    enclosing = _list_enclosing_statements(frame)
    if not enclosing:
        return None
    statement, block = next(
        (
            each
            for each in enclosing
            if isinstance(each[0], _LOOP_NODES) and not _is_assignment_to(each[0], expressions)
        ),
        enclosing[-1],
    )
    # An earlier statement such as `batches = tqdm(loader)` would keep the old loader.
    for earlier in reversed(block[: block.index(statement)] if rebinds else []):
        if _is_assignment_to(earlier, expressions):
            break
        if isinstance(earlier, ast.Assign) and any(
            isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and ast.unparse(node) in expressions
            for node in ast.walk(earlier.value)
        ):
            statement = earlier
    return statement


def _is_assignment_to(statement: ast.stmt, expressions: Collection[str]) -> bool:
    """Return whether `statement` assigns to one of `expressions`, or to the object that holds it."""
    targets = (
        ast.unparse(node) for node in ast.walk(statement) if type(getattr(node, "ctx", None)) is ast.Store
    )
    return any(
        re.match(rf"{re.escape(target)}($|[.[])", expression)
        for target in targets
        for expression in expressions
    )


def _list_enclosing_statements(frame: FrameType) -> list[tuple[ast.stmt, list[ast.stmt]]]:
    """Return each statement of the frame's own code around its current line, outermost first, with its block.

    The list is empty for a lambda, and for code that has no source.
    """
    if frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
        return []
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # IPython caches a cell with its magics
        return []
    enclosing: list[tuple[ast.stmt, list[ast.stmt]]] = []
    for statement, block in iter_statements(tree):
        if statement.lineno <= frame.f_lineno <= (statement.end_lineno or statement.lineno):
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            enclosing = [] if is_definition else [*enclosing, (statement, block)]
    return enclosing


def iter_statements(node: ast.AST) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Yield every statement under `node` in source order, with the block that contains it."""
    for _, children in ast.iter_fields(node):
        for child in children if isinstance(children, list) else ():
            if isinstance(child, ast.stmt):
                yield child, children
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from iter_statements(child)
