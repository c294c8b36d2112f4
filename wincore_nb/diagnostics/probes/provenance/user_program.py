"""The user's files and cells, and the current values of their variables."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

from wincore_nb._utils.frame_variables import read_frame_variables
from wincore_nb._utils.ipython_shell import get_ipython_shell
from wincore_nb._utils.user_code import SourceLine, is_user_file
from wincore_nb.diagnostics.probes.provenance.call_stack import CallSite, CallStack, list_user_frames
from wincore_nb.diagnostics.probes.provenance.source_file import (
    FUNCTION_NODES,
    SourceFile,
    get_dotted_name,
    get_start,
    load_source_file,
)

UNKNOWN = object()
_MAX_CELLS = 200
_MAX_IMPORTED_FILES = 32


@dataclass(frozen=True)
class CodeNode:
    """A statement or expression, and the calls through which it is reached, innermost first."""

    node: ast.AST
    file: SourceFile
    callers: tuple[CodeNode, ...] = field(default=(), compare=False)

    @property
    def line(self) -> SourceLine:
        return self.file.name, get_start(self.node)[0]

    @property
    def is_assignment_target(self) -> bool:
        return isinstance(getattr(self.node, "ctx", None), ast.Store)

    @property
    def statement(self) -> ast.AST:
        return self.file.find_statement(self.node)

    def select_node(self, node: ast.AST) -> CodeNode:
        """Return another node of the same file, with the same callers."""
        return replace(self, node=node)

    def iter_descendants(self) -> Iterator[CodeNode]:
        """Iterate breadth-first over this node and those inside it."""
        return map(self.select_node, ast.walk(self.node))

    def list_descendants(self) -> list[CodeNode]:
        """Return this node and those inside it, in source order."""
        return [self.select_node(node) for node in sorted(ast.walk(self.node), key=get_start)]


class UserProgram:
    """The program around a captured `stack`. It holds the user's variables, so keep it for one query only.

    Attributes:
        call: The innermost call of `stack`, or None if its source is unavailable.
        calls: `call` and its callers, innermost first.
    """

    def __init__(self, stack: CallStack) -> None:
        self._stack, self._frames = stack, list_user_frames()
        self._files: dict[str, SourceFile | None] = {}
        self._namespaces = {frame.f_code.co_filename: frame.f_globals for frame in self._frames}
        self.call = self.resolve_stack(stack)
        self.calls = (self.call, *self.call.callers) if self.call else ()

    def load_file(self, name: str) -> SourceFile | None:
        if name not in self._files:
            self._files[name] = load_source_file(name) if is_user_file(name) else None
        return self._files[name]

    def resolve_stack(self, stack: CallStack) -> CodeNode | None:
        """Return the innermost call of `stack`, or the iterable of a `for` loop that is fetching an item."""
        calls: tuple[CodeNode, ...] = ()
        call = None
        for site in reversed(stack):
            if call := self._resolve_site(site, calls):
                calls = (call, *calls)
        return call

    @cached_property
    def cell_names(self) -> list[str]:
        """The file names of the notebook's cells, the most recently run first."""
        shell, numbers = get_ipython_shell(), {}
        for name in list(linecache.cache) if shell else ():
            if (label := shell.compile.format_code_name(name)) and (match := re.search(r"\d+", label[1])):
                numbers[name] = int(match[0])
        return sorted(numbers, key=numbers.__getitem__)[::-1][:_MAX_CELLS]

    def is_main_file(self, file: SourceFile) -> bool:
        """Return whether `file` is a cell or the script, as opposed to a module that they import."""
        return file.name in self.cell_names or self._get_namespace(file.name).get("__name__") == "__main__"

    def iter_files(self) -> Iterator[SourceFile]:
        """Iterate over the files on the stack, the cells, and the user's modules that those import."""
        names = dict.fromkeys([*(site.code.co_filename for site in self._stack), *self.cell_names])
        yield from filter(None, map(self.load_file, names))
        namespaces = {id(each): each for each in map(self._get_namespace, names)}.values()
        values = [value for namespace in namespaces for value in list(namespace.values())]
        imported = [name for name in dict.fromkeys(map(get_defining_file, values)) if name not in names]
        yield from filter(None, map(self.load_file, [*filter(None, imported)][:_MAX_IMPORTED_FILES]))

    def find_nodes(self, predicate: Callable[[CodeNode], object]) -> list[CodeNode]:
        """Return the matching nodes of the first scope that has any, except in branches that are not taken.

        The scopes are the functions and files on the stack, and then each of `iter_files`.
        """
        for call in self.calls:
            nodes = call.select_node(find_function(call) or call.file.tree).list_descendants()
            if matches := [each for each in nodes if predicate(each) and self.is_reachable(each)]:
                return matches
        for file in self.iter_files():
            codes = (CodeNode(node, file) for node in file.nodes)
            if matches := [each for each in codes if predicate(each) and self.is_reachable(each)]:
                return matches
        return []

    def is_reachable(self, code: CodeNode) -> bool:
        """Return False if `code` is in a branch that the current value of a flag disables."""
        child = code.node
        for ancestor in code.file.iter_ancestors(child):
            if isinstance(ancestor, (ast.If, ast.IfExp)) and child is not ancestor.test:
                is_in_body = child is ancestor.body or (
                    isinstance(ancestor, ast.If) and child in ancestor.body
                )
                if self.evaluate_flag(code.select_node(ancestor.test)) is (not is_in_body):
                    return False
            child = ancestor
        return True

    def evaluate_flag(self, code: CodeNode) -> bool | None:
        """Return the value of a condition that is a Boolean variable or its negation, or else None."""
        if isinstance(code.node, ast.UnaryOp) and isinstance(code.node.op, ast.Not):
            operand = self.evaluate_flag(code.select_node(code.node.operand))
            return None if operand is None else not operand
        value = self.get_value(code)
        return value if type(value) is bool else None

    def get_value(self, code: CodeNode) -> Any:
        """Return the current value of a variable or of its attribute, or `UNKNOWN`. No property is run."""
        name, *attributes = get_dotted_name(code.node).split(".")
        value = self._get_variables(name, code).get(name, UNKNOWN) if name else UNKNOWN
        for attribute in attributes:
            submodules = inspect.getattr_static(value, "_modules", None)
            default = submodules.get(attribute, UNKNOWN) if isinstance(submodules, dict) else UNKNOWN
            value = inspect.getattr_static(value, attribute, default)
        return value

    def _get_variables(self, name: str, code: CodeNode) -> dict[str, Any]:
        """Return the variables of the scope that defines `name`, which are known only while it runs."""
        for scope in code.file.iter_scopes(code.node):
            if isinstance(scope, (ast.Module, ast.ClassDef)):
                continue
            if (scope, name) in code.file.bindings or name in list_parameter_names(scope):
                first_line = min(
                    get_start(each)[0] for each in (scope, *getattr(scope, "decorator_list", ()))
                )
                for frame in self._frames:
                    if (
                        frame.f_code.co_filename == code.file.name
                        and frame.f_code.co_firstlineno == first_line
                    ):
                        return read_frame_variables(frame)
                return {}
        return self._get_namespace(code.file.name)

    def _get_namespace(self, name: str) -> dict[str, Any]:
        if name not in self._namespaces:
            if name in self.cell_names:
                self._namespaces[name] = get_ipython_shell().user_global_ns
            else:
                modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType)
                self._namespaces[name] = next(
                    (vars(each) for each in modules if vars(each).get("__file__") == name), {}
                )
        return self._namespaces[name]

    def _resolve_site(self, site: CallSite, callers: tuple[CodeNode, ...]) -> CodeNode | None:
        file = self.load_file(site.code.co_filename)
        first_line, last_line, first_column, last_column = site.get_span()
        for node in file.nodes if file else ():
            if file and (node.end_lineno, node.end_col_offset) == (last_line, last_column):
                if isinstance(node, ast.For):  # Python 3.12 attributes a fetch to the whole loop
                    if get_start(node) == (first_line, first_column):
                        return CodeNode(node.iter, file, callers)
                elif isinstance(node, ast.expr) and _is_same_start(node, site):
                    return CodeNode(node, file, callers)
        return None


def _is_same_start(node: ast.expr, site: CallSite) -> bool:
    """Return whether `site` starts at `node`. A method call that spans lines starts at the method's name."""
    first_line, _, first_column, _ = site.get_span()
    match node:
        case ast.Call(ast.Attribute() as method) if node.lineno != method.end_lineno == first_line:
            return True
    return get_start(node) == (first_line, first_column)


def find_function(code: CodeNode) -> ast.AST | None:
    """Return the innermost function around `code`, or None."""
    return next((each for each in code.file.iter_scopes(code.node) if isinstance(each, FUNCTION_NODES)), None)


def list_parameter_names(scope: ast.AST) -> list[str]:
    if not isinstance(scope, FUNCTION_NODES):
        return []
    arguments = scope.args
    parameters = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
    return [each.arg for each in (*parameters, arguments.vararg, arguments.kwarg) if each]


def get_defining_file(value: object) -> str | None:
    """Return the file of a module, function or class, if it is the user's."""
    if issubclass(type(value), type):
        methods = [each for each in vars(value).values() if type(each) is FunctionType]
        module = sys.modules.get(str(vars(value).get("__module__")))
        return next(filter(None, map(get_defining_file, [*methods, module])), None)
    file = None
    if type(value) is FunctionType:
        file = getattr(getattr(inspect.unwrap(value), "__code__", None), "co_filename", None)
    elif type(value) is ModuleType:
        file = vars(value).get("__file__")
    return file if isinstance(file, str) and is_user_file(file) else None
