"""Follows a value backwards, from the expression that uses it to those that computed it."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Literal, NamedTuple

from wincore_nb.diagnostics.probes.provenance.definitions import (
    ValuePart,
    find_callee,
    find_definition,
    find_member,
    follow_import,
    get_argument,
    is_same_field,
    list_results,
    resolve_alias,
    select_positional,
)
from wincore_nb.diagnostics.probes.provenance.source_file import (
    FUNCTION_NODES,
    FieldPath,
    get_dotted_name,
    get_last_name,
    get_modified_variable,
)
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram

# "copy" leaves the values as they are, "selection" takes some of them, and "split" divides them into sets.
# "loader" and "dataset" construct one.
type FlowKind = Literal["copy", "selection", "split", "loader", "dataset", "computation"]

INPUT_FIELD: FieldPath = (0,)
LABEL_FIELD: FieldPath = (-1,)

_COPYING_FUNCTIONS = frozenset(
    {
        *("Variable", "Tensor", "FloatTensor", "LongTensor", "tensor", "as_tensor", "from_numpy", "array"),
        *("asarray", "astype", "to_numpy", "numpy", "to", "cuda", "cpu", "float", "double", "half", "long"),
        *("int", "type", "type_as", "clone", "copy", "deepcopy", "detach", "contiguous", "pin_memory", "t"),
        *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "stack"),
        *("list", "tuple", "iter", "next", "cycle", "tqdm", "with_format", "from_dict"),
    }
)
_SELECTING_FUNCTIONS = frozenset({"Subset", "select", "index_select", "narrow", "split", "chunk"})
_SPLITTING_FUNCTIONS = frozenset({"random_split", "train_test_split"})
_TRANSFORMING_METHODS = frozenset({"transform", "fit_transform", "fit_resample"})
_MODULE_ALIASES = frozenset({"torch", "np", "numpy", "F", "nn", "pd", "random"})
_MAX_FLOW_STEPS = 200
_MAX_DEPENDENCIES = 2000


class FlowStep(NamedTuple):
    """One expression that a value passes through, and what it does to the part `path`."""

    code: CodeNode
    path: FieldPath
    kind: FlowKind


def trace_value(
    program: UserProgram, code: CodeNode | None, path: FieldPath = (), is_validation: bool = False
) -> list[FlowStep]:
    """Return the steps from `code` back to the value's origin. A computation leads to its first operand.

    `is_validation` chooses the entry of a dict of splits that a variable indexes, as in `loaders[phase]`.
    """
    steps: list[FlowStep] = []
    part = _create_part(code, path)
    visited: set[tuple[ValuePart, tuple[CodeNode, ...]]] = set()
    while part and len(steps) < _MAX_FLOW_STEPS and (key := (part, part.code.callers)) not in visited:
        visited.add(key)
        kind, previous = _follow_step(program, part)
        previous = _select_split(part, is_validation) or previous
        steps.append(FlowStep(*part, kind))
        part = previous
    return steps


def trace_callee(program: UserProgram) -> list[FlowStep]:
    """Return the flow of the module or function that the program's innermost call runs."""
    call = program.call
    return (
        trace_value(program, call.select_node(call.node.func))
        if call and isinstance(call.node, ast.Call)
        else []
    )


def find_step(steps: Iterable[FlowStep], *kinds: FlowKind) -> CodeNode | None:
    """Return the expression of the first of `steps` that has one of `kinds`."""
    return next((step.code for step in steps if step.kind in kinds), None)


def iter_dependencies(program: UserProgram, root: CodeNode | None) -> Iterator[CodeNode]:
    """Iterate over `root` and the expressions that it is computed from, those of nearer statements first."""
    pending = deque([root] if root else ())
    visited = set[CodeNode]()
    while pending and len(visited) < _MAX_DEPENDENCIES:
        if (code := pending.popleft()) in visited or not program.is_reachable(code):
            continue
        visited.add(code)
        if isinstance(code.node, (ast.FunctionDef, ast.ClassDef)):
            continue
        yield code
        children = [e.value if isinstance(e, ast.keyword) else e for e in ast.iter_child_nodes(code.node)]
        pending.extendleft(
            code.select_node(each) for each in reversed(children) if isinstance(each, ast.expr)
        )
        if get_dotted_name(code.node) and (definition := find_definition(program, ValuePart(code))):
            is_unpacked = definition.path and isinstance(definition.code.node, ast.Tuple)
            pending.append(((is_unpacked and _follow_step(program, definition)[1]) or definition).code)
        elif (callee := find_callee(program, code)) and isinstance(callee.node, FUNCTION_NODES):
            pending.extend(list_results(program, callee))


def _create_part(code: CodeNode | None, path: FieldPath = ()) -> ValuePart | None:
    return ValuePart(code, path) if code else None


def _follow_step(program: UserProgram, part: ValuePart) -> tuple[FlowKind, ValuePart | None]:
    """Return what the expression of `part` does, and the value that it does that to."""
    code, path = part

    def select_part(node: ast.AST, path: FieldPath = path) -> ValuePart:
        return ValuePart(code.select_node(node), path)

    if get_dotted_name(code.node) and (definition := find_definition(program, part)):
        return "copy", definition
    match code.node:
        case ast.Name() | ast.Constant():
            return "copy", None
        case ast.Attribute(owner, "data" | "values" | "T" | "dataset" | "iloc" | "loc"):
            return "copy", select_part(owner)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(str(key) | int(key))):
            return "copy", select_part(owner, (key, *path))
        case ast.Subscript(owner):
            return "selection", select_part(owner)
        case ast.IfExp(test, body, alternative):
            is_false = program.evaluate_flag(code.select_node(test)) is False
            return "copy", select_part(alternative if is_false else body)
        case ast.Starred(value) | ast.NamedExpr(_, value) | ast.BoolOp(_, [value, *_]):
            return "copy", select_part(value)
        case ast.ListComp(value) | ast.GeneratorExp(value) | ast.DictComp(_, value):
            return "copy", select_part(value)
        case ast.List([value]) if not path:
            return "copy", select_part(value)
        case ast.Tuple(elements) | ast.List(elements):
            return "copy", select_positional(code, elements, path)
        case ast.Dict(keys, values):
            fields = {getattr(key, "value", None): value for key, value in zip(keys, values, strict=True)}
            return "copy", _select_field(part, fields)
        case ast.Import() | ast.ImportFrom() as statement:
            return "copy", follow_import(program, statement, path) if path else None
        case ast.ClassDef():
            return "copy", find_member(program, code, str(path[0]), path[1:]) if path else None
        case ast.Call() as call:
            return _follow_call(program, part, call)
        case ast.BinOp(ast.Constant(), _, operand) | ast.BinOp(operand) | ast.UnaryOp(_, operand):
            return "computation", select_part(operand, ())
        case ast.Compare(operand):
            return "computation", select_part(operand, ())
    modified = get_modified_variable(code.node)
    return "computation", select_part(modified) if modified else None


def _select_split(part: ValuePart, is_validation: bool) -> ValuePart | None:
    """Return an entry of a dict like `{"train": ..., "val": ...}`, unless `part` names a key itself."""
    code, path = part
    if not isinstance(code.node, ast.Dict):
        return None
    keys = [str(getattr(key, "value", "")) for key in code.node.keys]
    if "train" not in keys or (path and path[0] in keys):
        return None
    values = (
        value for key, value in zip(keys, code.node.values, strict=True) if (key != "train") == is_validation
    )
    return next((ValuePart(code.select_node(value), path) for value in values), None)


def _select_field(part: ValuePart, fields: dict[object, ast.expr]) -> ValuePart | None:
    """Return the field of a dict that `part` selects. The index 0 stands for the first one."""
    code, path = part
    for index, (key, value) in enumerate(fields.items()) if path else ():
        if is_same_field(key, path[0]) or index == path[0] == 0:
            return ValuePart(code.select_node(value), path[1:])
    return None


def _follow_call(program: UserProgram, part: ValuePart, call: ast.Call) -> tuple[FlowKind, ValuePart | None]:
    (code, path), name = part, get_last_name(call)
    keywords: dict[object, ast.expr] = {each.arg: each.value for each in call.keywords}
    if name == "DataLoader":
        dataset = get_argument(code, ["dataset"], 0)
        return "loader", _create_part(dataset, path)
    if (
        name == "map"
        and path
        and (result := find_callable_result(program, get_argument(code, ["function"], 0)))
    ):
        return "dataset", ValuePart(result, path[-1:])  # without the key of a split
    if name == "TensorDataset":
        return "dataset", select_positional(code, call.args, path)
    if name in ("zip", "prepare") and (len(call.args) > 1 or name == "zip"):
        return "copy", select_positional(code, call.args, path)
    callee = find_callee(program, code)
    # A helper that takes each field as a keyword builds its samples from them.
    if callee and not (
        getattr(getattr(callee.node, "args", None), "kwarg", None) and _select_field(part, keywords)
    ):
        return _follow_callee(program, callee, path, keywords)
    if (
        field := _select_field(part, keywords)
        if callee or name == "dict" or path[:1] != INPUT_FIELD
        else None
    ):
        return "copy", field
    operand = _get_first_operand(program, code, call)
    if name in _SPLITTING_FUNCTIONS:
        if name == "train_test_split" and call.args and path and isinstance(path[0], int):
            return "split", select_positional(code, call.args, (path[0] // 2, *path[1:]))
        return "split", _create_part(operand, path[1:])
    if name in ("enumerate", "items"):
        return "copy", _create_part(operand, path[1:])
    if name in _COPYING_FUNCTIONS or name in _SELECTING_FUNCTIONS or name == "prepare":
        return "selection" if name in _SELECTING_FUNCTIONS else "copy", _create_part(operand, path)
    if "transform" in keywords:
        return "dataset", None
    return "computation", _create_part(operand)


def find_callable_result(program: UserProgram, code: CodeNode | None) -> CodeNode | None:
    """Return what the function or callable object `code` returns, if the user defines it."""
    function = code and resolve_alias(program, code)
    if function and (owner := find_callee(program, function)):
        member = find_member(program, owner, "__call__")
        function = member and member.code
    results = (
        list_results(program, function) if function and isinstance(function.node, FUNCTION_NODES) else []
    )
    return results[-1] if results else None


def _follow_callee(
    program: UserProgram, callee: CodeNode, path: FieldPath, keywords: dict[object, ast.expr]
) -> tuple[FlowKind, ValuePart | None]:
    """Follow a call into the user's function, or into the class whose instance it creates."""
    if not isinstance(callee.node, ast.ClassDef):
        results = list_results(program, callee)
        return "copy", ValuePart(results[0], path) if results else None
    for method_name in ("__getitem__", "__iter__"):
        method = find_member(program, callee, method_name)
        if method and (results := list_results(program, method.code)):
            return "dataset", ValuePart(results[-1], path)
    if not path:
        return "computation", None
    field = _select_field(ValuePart(callee.callers[0], path), keywords)
    return "copy", field or find_member(program, callee, str(path[0]), path[1:])


def _get_first_operand(program: UserProgram, code: CodeNode, call: ast.Call) -> CodeNode | None:
    """Return the object of a method call, or the first argument of any other call."""
    if isinstance(function := call.func, ast.Attribute) and function.attr not in _TRANSFORMING_METHODS:
        owner = code.select_node(function.value)
        root_name = get_dotted_name(owner.node).partition(".")[0]
        is_module = root_name in _MODULE_ALIASES or isinstance(program.get_value(owner), ModuleType)
        is_module |= function.attr.startswith("from_")
        if not (is_module or get_dotted_name(owner.node) == "self" or function.attr == "prepare"):
            return owner
    return code.select_node(call.args[0]) if call.args else None
