"""Runs the code of a report inside the user's unedited loop, for `%%tune --apply`."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

from wincore_nb.tune.errors import TuneError
from wincore_nb.tune.insertion_points import iter_statements
from wincore_nb.tune.live_recipe import LiveRecipe
from wincore_nb.tune.recipe_formatter import CodeSection


def paste_sections(tree: ast.Module, filename: str, sections: Sequence[CodeSection]) -> Sequence[CodeSection]:
    """Insert the sections that belong in the cell `filename` into its syntax `tree`, and return the others.

    Like pasted code, they then run each time that the cell reaches them, for example in every fold.
    """
    if _get_common_live_recipe(sections):
        return sections
    statements, remaining = list(iter_statements(tree)), []
    for section in sections:
        if not (point := section.point) or point.file != filename:
            remaining.append(section)
            continue
        statement, block = next(each for each in statements if each[0].lineno == point.first_line)
        inserted = ast.parse(section.code)
        for node in ast.walk(inserted):  # a traceback then shows the line that the code precedes
            ast.copy_location(node, statement)
        block[block.index(statement) : block.index(statement)] = inserted.body
    return remaining


def _get_common_live_recipe(sections: Sequence[CodeSection]) -> LiveRecipe | None:
    """Return the live recipe that makes the changes of all `sections`, if there is one."""
    return sections[0].live_recipe if sections and sections[-1].live_recipe else None


def inject_sections(sections: Sequence[CodeSection]) -> AbstractContextManager[None]:
    """Return a context manager in whose block the user's code runs with the changes in `sections`.

    Raises:
        TuneError: A section has neither an insertion point nor a live recipe.
    """
    if live_recipe := _get_common_live_recipe(sections):
        return live_recipe.apply_changes()
    if not all(section.point or section.live_recipe for section in sections):
        raise TuneError(
            "--apply cannot make these changes before the first step, because they are arguments of a call "
            "or refer to an object that has no variable. The cell was not run. Edit it as the report says."
        )
    return _apply_each_section(sections)


@contextmanager
def _apply_each_section(sections: Sequence[CodeSection]) -> Iterator[None]:
    with ExitStack() as stack:
        for live_recipe in filter(None, (section.live_recipe for section in sections)):
            stack.enter_context(live_recipe.apply_changes())
        stack.enter_context(_execute_at_insertion_points([each for each in sections if each.point]))
        yield


@contextmanager
def _execute_at_insertion_points(sections: Sequence[CodeSection]) -> Iterator[None]:
    """Execute each section once, in the user's frame, when the block first reaches its insertion point.

    Tracing ends with the last section, which precedes the loop, so it does not slow training down.
    """
    pending = {section.point: section.code for section in sections}
    previous_trace = sys.gettrace()

    def trace_frame(frame: FrameType, event: str, argument: Any) -> Any:
        location = frame.f_code.co_filename, frame.f_code.co_name
        points = [point for point in pending if point and (point.file, point.function_name) == location]
        for point in points:
            if event == "line" and point.first_line <= frame.f_lineno <= point.last_line:
                _execute_in_frame(pending.pop(point), frame)
                if not pending:
                    sys.settrace(previous_trace)
        return trace_frame if points and pending else None

    if pending:
        sys.settrace(trace_frame)
    try:
        yield
    finally:
        if pending:
            sys.settrace(previous_trace)


def _execute_in_frame(code: str, frame: FrameType) -> None:
    """Execute `code`, and copy the variables that it rebinds into `frame`, which must be being traced."""
    variables = frame.f_locals
    scope = dict(variables)
    exec(code, frame.f_globals, scope)
    variables.update(
        {name: value for name, value in scope.items() if name in variables and variables[name] is not value}
    )
