"""Finds the definition that reaches a use of a variable, a parameter or a function."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import NamedTuple

from wincore_nb.diagnostics.probes.provenance.source_file import (
    COMPREHENSION_NODES,
    FUNCTION_NODES,
    Binding,
    FieldPath,
    SourceFile,
    get_dotted_name,
    get_last_name,
    get_start,
)
from wincore_nb.diagnostics.probes.provenance.user_program import (
    CodeNode,
    UserProgram,
    find_function,
    get_defining_file,
    list_parameter_names,
)

_MAX_ALIASES = 4


class ValuePart(NamedTuple):
    """The part `path` of the value of `code`. Iterating over a value does not change the path."""

    code: CodeNode
    path: FieldPath = ()


def find_definition(program: UserProgram, use: ValuePart) -> ValuePart | None:
    """Return the value that was last written to the variable or attribute `use`, or passed for it."""
    code, name = use.code, get_dotted_name(use.code.node)
    if name.startswith("self."):
        owner = code.file.find_class(code.node)
        return _select_binding(program, use, code.file, owner, name, True) if owner else None
    is_in_function = False
    for scope in code.file.iter_scopes(code.node):
        if isinstance(scope, ast.ClassDef) and is_in_function:
            continue
        if definition := _select_binding(program, use, code.file, scope, name, is_in_function):
            return definition
        if isinstance(scope, FUNCTION_NODES):
            if name in list_parameter_names(scope):
                return _find_passed_value(program, use, code.select_node(scope), name)
            is_in_function = True
    cells = program.cell_names
    if code.file.name not in cells:
        return None
    earlier_cells = cells if is_in_function else cells[cells.index(code.file.name) + 1 :]
    for cell in filter(None, map(program.load_file, earlier_cells)):
        if definition := _select_binding(program, use, cell, cell.tree, name, True):
            return definition
    return None


def find_member(program: UserProgram, owner: CodeNode, name: str, path: FieldPath = ()) -> ValuePart | None:
    """Return the value that the module or class `owner` gives to `name`, or that its methods do."""
    use = ValuePart(owner, path)
    return _select_binding(program, use, owner.file, owner.node, f"self.{name}", True) or _select_binding(
        program, use, owner.file, owner.node, name, True
    )


def find_imported_member(program: UserProgram, module: object, path: FieldPath) -> ValuePart | None:
    """Return the definition of the global variable `path[0]`, if `module` is the user's."""
    file = program.load_file(get_defining_file(module) or "<unknown>")
    return find_member(program, CodeNode(file.tree, file), str(path[0]), path[1:]) if file and path else None


def follow_import(
    program: UserProgram, statement: ast.Import | ast.ImportFrom, path: FieldPath
) -> ValuePart | None:
    """Return the definition of what an absolute import binds. `path[0]` is the imported name."""
    if isinstance(statement, ast.Import):
        return find_imported_member(program, sys.modules.get(str(path[0])), path[1:])
    return find_imported_member(program, sys.modules.get(statement.module or ""), path) or (
        find_imported_member(program, sys.modules.get(f"{statement.module}.{path[0]}"), path[1:])
    )


def find_callee(program: UserProgram, call: CodeNode) -> CodeNode | None:
    """Return the user's function or class that `call` runs, with `call` as its innermost caller."""
    if not isinstance(call.node, ast.Call):
        return None
    function = call.select_node(call.node.func)
    callee = find_live_definition(program, program.get_value(function))
    if not callee and get_dotted_name(function.node).startswith("self."):
        owner = call.file.find_class(call.node)
        member = owner and find_member(program, call.select_node(owner), get_last_name(call.node))
        callee = member.code if member else None
    callee = callee or resolve_alias(program, function)
    if not isinstance(callee.node, (*FUNCTION_NODES, ast.ClassDef)):
        return None
    return CodeNode(callee.node, callee.file, (call, *call.callers))


def find_live_definition(program: UserProgram, value: object) -> CodeNode | None:
    """Return the `def` or `class` statement of a function or class of the user's."""
    is_definition = type(value) is FunctionType or issubclass(type(value), type)
    if not is_definition or not (name := get_defining_file(value)) or not (file := program.load_file(name)):
        return None
    for node in reversed(file.nodes):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == value.__name__:  # type: ignore[attr-defined]
            scopes = [getattr(each, "name", "") for each in (node, *file.iter_scopes(node))]
            qualified_name = value.__qualname__.replace(".<locals>", "")  # type: ignore[attr-defined]
            if ".".join(filter(None, reversed(scopes))) == qualified_name:
                return CodeNode(node, file)
    return None


def resolve_alias(program: UserProgram, code: CodeNode) -> CodeNode:
    """Follow `code` through plain variables, and return the first expression that is not one."""
    for _ in range(_MAX_ALIASES):
        definition = find_definition(program, ValuePart(code)) if get_dotted_name(code.node) else None
        if not definition or definition.path:
            break
        code = definition.code
    return code


def list_results(program: UserProgram, function: CodeNode) -> list[CodeNode]:
    """Return the expressions that `function` can return or yield, in source order."""
    if isinstance(function.node, ast.Lambda):
        return [function.select_node(function.node.body)]
    results = [
        function.select_node(node.value)
        for node in sorted(ast.walk(function.node), key=get_start)
        if isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom)) and node.value
    ]
    return [each for each in results if find_function(each) is function.node and program.is_reachable(each)]


def get_argument(call: CodeNode | None, names: Sequence[str], index: int | None = None) -> CodeNode | None:
    """Return the argument of `call` that has one of the keywords `names`, or else the position `index`."""
    if call is None or not isinstance(call.node, ast.Call):
        return None
    if keyword := next((each for each in call.node.keywords if each.arg in names), None):
        return call.select_node(keyword.value)
    arguments = call.node.args
    if index is None or index >= len(arguments):
        return None
    is_unpacked = any(isinstance(each, ast.Starred) for each in arguments[: index + 1])
    return None if is_unpacked else call.select_node(arguments[index])


def select_positional(call: CodeNode, arguments: Sequence[ast.expr], path: FieldPath) -> ValuePart | None:
    """Return the item `path[0]` of `arguments`, where -1 is the last and a single one may be unpacked."""
    if not arguments or not path or not isinstance(index := path[0], int):
        return None
    if len(arguments) == 1 and isinstance(arguments[0], ast.Starred):
        return ValuePart(call.select_node(arguments[0].value), path)
    return ValuePart(call.select_node(arguments[min(index, len(arguments) - 1)]), path[1:])


def _select_binding(
    program: UserProgram, use: ValuePart, file: SourceFile, scope: ast.AST, name: str, is_deferred: bool
) -> ValuePart | None:
    """Return the last write before `use`. If `is_deferred`, `use` runs after all of `scope` has."""
    bindings: list[Binding] = file.bindings.get((scope, name), [])
    statement = use.code.statement
    for binding in reversed(bindings):
        code = CodeNode(binding.value, file, use.code.callers)
        is_done = is_deferred or binding.position <= get_start(use.code.node)
        # In `x = f(x)`, the argument does not have the value that the statement assigns.
        is_pending = code.statement is statement and not isinstance(scope, COMPREHENSION_NODES)
        is_iterable = isinstance(scope, COMPREHENSION_NODES) and use.code.node in ast.walk(binding.value)
        if not is_done or is_pending or is_iterable or not program.is_reachable(code):
            continue
        if binding.key is None:
            return ValuePart(code, (*binding.path, *use.path))
        if use.path and is_same_field(binding.key, use.path[0]):
            return ValuePart(code, (*binding.path, *use.path[1:]))
    return None


def is_same_field(key: object, field: int | str) -> bool:
    """Return whether the dict key `key` is `field`. The index -1 stands for a sample's labels."""
    return key == field or (field == -1 and str(key).startswith(("label", "target")))


def _find_passed_value(
    program: UserProgram, use: ValuePart, function: CodeNode, name: str
) -> ValuePart | None:
    """Return the argument or the default that the parameter `name` of `function` receives."""
    assert isinstance(function.node, FUNCTION_NODES)
    arguments = function.node.args
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {
        each.arg: value
        for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        if value
    }
    positional = positional[1:] if positional[:1] in (["self"], ["cls"]) else positional
    call = next(_iter_calls(program, function), None)
    if call is None or not isinstance(call.node, ast.Call):
        return None
    if arguments.vararg and name == arguments.vararg.arg:
        return select_positional(call, call.node.args[len(positional) :], use.path)
    if arguments.kwarg and name == arguments.kwarg.arg:
        argument = get_argument(call, [str(use.path[0])]) if use.path else None
        return ValuePart(argument, use.path[1:]) if argument else None
    if argument := get_argument(call, [name], positional.index(name) if name in positional else None):
        return ValuePart(argument, use.path)
    if unpacked := next((each.value for each in call.node.keywords if each.arg is None), None):
        return ValuePart(call.select_node(unpacked), (name, *use.path))
    return ValuePart(function.select_node(defaults[name]), use.path) if name in defaults else None


def _iter_calls(program: UserProgram, function: CodeNode) -> Iterator[CodeNode]:
    """Iterate over the calls of `function`: the one that led to it, and else the latest in the source."""
    name = getattr(function.node, "name", "")
    owner = function.file.find_class(function.node)
    if name in ("forward", "__call__", ""):
        yield from function.callers[:1]
        return
    name = owner.name if owner and name == "__init__" else name
    yield from (each for each in function.callers if get_last_name(each.node) == name)
    yield from reversed(
        program.find_nodes(lambda each: isinstance(each.node, ast.Call) and get_last_name(each.node) == name)
    )
