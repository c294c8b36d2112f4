"""Finds the statement that created an object, set an option or logged a metric."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Sequence

from torch import nn

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import (
    CallStack,
    capture_stack,
    get_creation_stack,
    get_innermost_line,
)
from wincore_nb.diagnostics.probes.provenance.data_flow import (
    find_step,
    iter_dependencies,
    trace_callee,
    trace_value,
)
from wincore_nb.diagnostics.probes.provenance.definitions import get_argument
from wincore_nb.diagnostics.probes.provenance.source_file import get_last_name
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram

_METRIC_PREFIX = re.compile(r"^(eval|test|train)[_/]|_(epoch|step)$")  # which trainers add to a name


def get_line(code: CodeNode | None) -> SourceLine | None:
    return code.line if code else None


def is_call_of(code: CodeNode, *names: str) -> bool:
    """Return whether `code` calls a function or method that has one of `names`."""
    return isinstance(code.node, ast.Call) and get_last_name(code.node) in names


def find_line(stack: CallStack, predicate: Callable[[CodeNode], object]) -> SourceLine | None:
    """Return the line of the last match in the scope nearest to `stack` that has one."""
    matches = UserProgram(stack).find_nodes(predicate)
    return matches[-1].line if matches else None


def find_only_line(stack: CallStack, predicate: Callable[[CodeNode], object]) -> SourceLine | None:
    """Like `find_line`, but return None if that scope has matches on several lines."""
    lines = {each.line for each in UserProgram(stack).find_nodes(predicate)}
    return lines.pop() if len(lines) == 1 else None


def find_creation(program: UserProgram, instance: object) -> CodeNode | None:
    """Return the call that created `instance`, even if it ran before the watch."""
    if call := program.resolve_stack(get_creation_stack(instance)):
        return call
    targets = program.find_nodes(
        lambda each: each.is_assignment_target and program.get_value(each) is instance
    )
    for target in reversed(targets):
        if isinstance(statement := target.statement, (ast.Assign, ast.AnnAssign)) and statement.value:
            elements = getattr(next(target.file.iter_ancestors(target.node)), "elts", [])
            path = (elements.index(target.node),) if elements else ()
            steps = trace_value(program, target.select_node(statement.value), path)
            if call := find_step(steps, "computation", "loader"):
                return call
    calls = program.find_nodes(lambda each: is_call_of(each, type(instance).__name__))
    return calls[0] if len(calls) == 1 else None


def find_creation_line(instance: object) -> SourceLine | None:
    return get_innermost_line(get_creation_stack(instance)) or get_line(
        find_creation(UserProgram(capture_stack()), instance)
    )


def find_layer_line(
    stack: CallStack, container: nn.Module, layer: nn.Module, builder_names: Sequence[str] = ()
) -> SourceLine | None:
    """Return the line that constructed `layer`, within the `container` that the call of `stack` runs.

    `builder_names` are library classes that construct such a layer themselves.
    """
    program = UserProgram(stack)
    names = (type(layer).__name__, *builder_names)
    root = find_step(trace_callee(program), "computation") or find_creation(program, container)
    calls = [each for each in iter_dependencies(program, root) if is_call_of(each, *names)]
    calls = calls or program.find_nodes(lambda each: is_call_of(each, *names))
    layers = [each for each in container.modules() if type(each) is type(layer)]
    if len(calls) == len(layers) and layer in layers:
        return sorted(each.line for each in calls)[layers.index(layer)]
    return calls[0].line if len(calls) == 1 else None


def find_setting(program: UserProgram, name_pattern: str, values: Sequence[float]) -> CodeNode | None:
    """Return a literal that is one of `values`, in a statement whose text matches `name_pattern`."""

    def is_setting(code: CodeNode) -> bool:
        if not is_literal_of(code.node, values):
            return False
        statement = code.statement
        header = (
            statement.args if isinstance(statement, ast.FunctionDef) else getattr(statement, "target", None)
        )
        text = ast.unparse(header if header and hasattr(statement, "body") else statement)
        return bool(re.search(name_pattern, text, re.IGNORECASE))

    return next(reversed(program.find_nodes(is_setting)), None)


def is_literal_of(node: ast.AST, values: Sequence[float], tolerance: float = 1e-3) -> bool:
    """Return whether `node` is a number that equals one of `values`, within the relative `tolerance`."""
    if (
        not isinstance(node, ast.Constant)
        or not isinstance(node.value, (int, float))
        or type(node.value) is bool
    ):
        return False
    return abs(node.value) < 1e30 and any(
        math.isclose(node.value, each, rel_tol=tolerance) for each in values
    )


def find_uncalled_method(stack: CallStack, name: str) -> SourceLine | None:
    """Return a statement that only names the method `name`, without calling it."""
    return find_only_line(
        stack,
        lambda each: isinstance(each.node, ast.Attribute) and each.node.attr == name and is_discarded(each),
    )


def find_unentered_context(stack: CallStack, *names: str) -> SourceLine | None:
    """Return a statement that creates one of the context managers `names`, outside a `with`."""
    return find_only_line(stack, lambda each: is_call_of(each, *names) and is_discarded(each))


def is_discarded(code: CodeNode) -> bool:
    """Return whether the expression `code` is a whole statement, so that nothing uses its value."""
    parents = (each for each in code.file.iter_ancestors(code.node) if not isinstance(each, ast.IfExp))
    return isinstance(next(parents), ast.Expr)


def find_metric_line(stack: CallStack, name: str) -> SourceLine | None:
    """Return the line that computes the logged metric `name`: its nearest division, if it has one."""
    program = UserProgram(stack)
    names = (name, _METRIC_PREFIX.sub("", name))
    uses = program.find_nodes(lambda each: _get_logged_value(each, names))
    value = _get_logged_value(uses[0], names) if uses else None
    statements = [step.code for step in trace_value(program, value) if step.kind == "computation"][:2]
    divisions = (
        each
        for each in iter_dependencies(program, value)
        if isinstance(getattr(each.node, "op", None), ast.Div)
        and any(each.statement is other.statement for other in statements)
    )
    return get_line(next(divisions, None) or next(iter(statements), value))


def _get_logged_value(code: CodeNode, names: Sequence[str]) -> CodeNode | None:
    """Return the value that the call, dict or item assignment `code` gives to one of `names`."""
    match code.node:
        case ast.Call(_, [ast.Constant(key), value, *_]) | ast.Assign(
            [ast.Subscript(_, ast.Constant(key))], value
        ):
            return code.select_node(value) if key in names else None
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return next((code.select_node(v) for k, v in pairs if getattr(k, "value", None) in names), None)
    return get_argument(code, names) if is_call_of(code, "log", "dict") else None
