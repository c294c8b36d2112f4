"""Runs the body of a cell magic, and controls how the cell that contains a magic ends."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from inspect import CO_COROUTINE
from types import CodeType, FunctionType
from typing import Any

from IPython.core.error import UsageError

import wincore_nb as wc


def transform_cell_source(shell: Any, cell: str) -> str:
    """Convert the IPython syntax in `cell` to Python source, preserving its line numbers."""
    # Blank lines replace the magic's own line and the leading lines that IPython strips.
    padding = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n"))
    return padding + str(shell.transform_cell(cell))


def _parse_cell(shell: Any, cell: str) -> tuple[ast.Module, str]:
    """Return the syntax tree of `cell`, and the file name under which IPython has cached its source."""
    __tracebackhide__ = True
    source = transform_cell_source(shell, cell)
    filename = shell.compile.cache(source, shell.execution_count - 1, raw_code=source)
    return shell.transform_ast(shell.compile.ast_parse(source, filename=filename)), filename


def _compile_tree(shell: Any, tree: ast.Module | ast.Expression, filename: str) -> CodeType:
    __tracebackhide__ = True
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
        code: CodeType = shell.compile(tree, filename, "exec" if isinstance(tree, ast.Module) else "eval")
    if code.co_flags & CO_COROUTINE:
        raise UsageError(
            "A cell magic cannot run a top-level await. Use `%watch on` in the previous cell instead."
        )
    return code


def parse_training_cell(shell: Any, cell: str) -> tuple[ast.Module, str]:
    """Return the syntax tree and file name of a cell for an experiment, ignoring `%%time` and `%%watch`.

    Raises:
        UsageError: The cell begins with another cell magic, which would hide its code in a string.
    """
    __tracebackhide__ = True
    if ignored := re.match(r"(\s*%%(time|watch)[ \t]*$)+", cell, re.MULTILINE):
        cell = "\n" * ignored[0].count("\n") + cell[ignored.end() :]
    if magic := re.match(r"\s*(%%.*)", cell):
        raise UsageError(f"The cell has a second cell magic, `{magic[1]}`. Remove that line.")
    return _parse_cell(shell, cell)


def compile_cell_function(shell: Any, tree: ast.Module, filename: str) -> Callable[[], object]:
    """Return a function whose code is a parsed cell, and whose globals are the notebook's variables.

    An experiment reads the function's bytecode to find the variables that it must restore.

    Raises:
        UsageError: The cell contains a top-level `await`.
    """
    __tracebackhide__ = True
    return FunctionType(_compile_tree(shell, tree, filename), shell.user_ns)


def create_cell_function(shell: Any, cell: str) -> Callable[[], object]:
    """Parse and compile `cell` for an experiment."""
    __tracebackhide__ = True
    return compile_cell_function(shell, *parse_training_cell(shell, cell))


def compile_cell(shell: Any, cell: str) -> Callable[[], Any]:
    """Return a function that runs `cell` and returns the value of its last expression.

    It propagates exceptions and interrupts. A nested `shell.run_cell` would report success after either, so
    Run All would continue.

    Raises:
        UsageError: The cell contains a top-level `await`.
    """
    __tracebackhide__ = True
    tree, filename = _parse_cell(shell, cell)
    last_expression = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    code_objects = [_compile_tree(shell, tree, filename)]
    if isinstance(last_expression, ast.Expr):
        code_objects.append(_compile_tree(shell, ast.Expression(last_expression.value), filename))

    def run_cell() -> Any:
        __tracebackhide__ = True
        for code in code_objects:
            value = eval(code, shell.user_global_ns, shell.user_ns)
        return value

    return run_cell


def show_after_cell(shell: Any, value: object) -> None:
    """Show `value` when the current cell ends, unless it is the cell's result or the cell ends in `;`.

    IPython shows nothing for a magic whose result is assigned.
    """

    def show_value(result: Any) -> None:
        shell.events.unregister("post_run_cell", show_value)
        if result and result.result is not value and not result.info.raw_cell.rstrip().endswith(";"):
            wc.show(value)

    if shell.displayhook.exec_result is not None:  # otherwise no cell is running
        shell.events.register("post_run_cell", show_value)


def suppress_cell_exception(shell: Any, exception_type: type[BaseException]) -> Callable[[], None]:
    """Make a cell that raises `exception_type` end successfully, with no traceback.

    Returns:
        A function that restores the shell's previous handler.
    """
    previous_types, previous_handler = shell.custom_exceptions, shell.CustomTB

    def handle_exception(error_type: type[BaseException], *arguments: Any, **options: Any) -> Any:
        if not issubclass(error_type, exception_type):
            return previous_handler(error_type, *arguments, **options)
        if result := shell.displayhook.exec_result:
            result.error_in_exec = None
        return []

    def restore_handler() -> None:
        if shell.CustomTB is handle_exception:  # otherwise the user has replaced it since
            shell.custom_exceptions, shell.CustomTB = previous_types, previous_handler

    shell.custom_exceptions, shell.CustomTB = (*previous_types, exception_type), handle_exception
    return restore_handler
