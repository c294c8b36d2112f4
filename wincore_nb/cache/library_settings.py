"""Finds the settings of installed libraries that the user's code changes, and reads their current values.

Python reports no assignment to a module, so the user's files and cells are searched for them. A false match
is harmless: a setting that has its default value is left out.
"""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from types import FunctionType, ModuleType
from typing import Any

from wincore_nb._utils.ipython_shell import get_ipython_shell
from wincore_nb._utils.user_code import has_user_source_file, is_user_file, is_user_module
from wincore_nb.cache.bytecode import analyze_code
from wincore_nb.cache.value_hasher import encode_key

type SettingPath = tuple[str, ...]  # a module's name, followed by attribute names

_NAME = r"(?<![\w.])([A-Za-z_][\w.]*+)"
_ASSIGNMENT = re.compile(_NAME + r"(?:\[[^\]\n]*\])* *(?:[-+*/|]?=(?!=))")
_NAMED_ASSIGNMENT = re.compile(r"""(?:setattr|patch\.object)\(\s*([\w.]+),\s*["'](\w+)""")
_CALL = re.compile(_NAME + r"""\((?:["']([\w.]+))?""")
_IMPORT = re.compile(r"(?:\bfrom +([\w.]+) +)?\bimport +(\([^)]*\)|[^\n;#]*)")
_IMPORT_CLAUSE = re.compile(r"([\w.]+)(?: +as +(\w+))?")
_SETTER_PREFIXES = ("set", "use", "enable", "disable", "config", "update")
# torch's settings have getters, which `fingerprints` calls.
_IGNORED_PACKAGES = sys.stdlib_module_names | {"torch", "wincore_nb"}
# A notebook often changes these, and they affect only a function that references the package.
_DISPLAY_PACKAGES = frozenset({"IPython", "matplotlib", "plotly", "tqdm", "wandb"})


class LibrarySettings:
    """The settings that the user's code in this process may change.

    Attributes:
        paths: Those found so far. A worker adds its parent's, because it has no source for a cell.
    """

    def __init__(self) -> None:
        self.paths: frozenset[SettingPath] = frozenset()
        self._search_version: object = None

    def add_paths(self, paths: Iterable[SettingPath]) -> None:
        self.paths = self.paths.union(paths)

    def find_paths(self) -> list[SettingPath]:
        """Return `paths` in order, after searching again if a cell has run or a module has been imported."""
        shell = get_ipython_shell()
        version = len(sys.modules), len(linecache.cache), shell and shell.execution_count
        if version != self._search_version:
            self.add_paths(_search_user_sources())
            self._search_version = version
        return sorted(self.paths)

    def encode_values(self, referenced_packages: set[str]) -> list[Any]:
        """Return each changed setting and its value, for a function that uses `referenced_packages`."""
        values = []
        for path in self.find_paths():
            package = path[0].partition(".")[0]
            if package in referenced_packages or package not in _DISPLAY_PACKAGES:
                with suppress(LookupError, AttributeError):  # not imported, or not assigned yet
                    value = _encode_value(reduce(getattr, path[1:], sys.modules[path[0]]))
                    if value is not None and value != _read_defaults(path[0]).get(path[1:]):
                        values.append((path, value))
        return values


library_settings = LibrarySettings()


def _search_user_sources() -> Iterator[SettingPath]:
    shell, modules = get_ipython_shell(), dict(sys.modules)
    cells = [  # linecache holds them without a modification time
        "".join(entry[2])
        for file, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None and is_user_file(file)
    ]
    main_namespace = shell.user_ns if shell else vars(modules["__main__"])
    sources = [(source, main_namespace) for source in (*cells, *sys.orig_argv)]  # as in `python -c`
    sources += [
        (_read_source(str(module.__file__)), vars(module))
        for name, module in modules.items()
        if is_user_module(name) and isinstance(module, ModuleType) and has_user_source_file(name)
    ]
    for source, namespace in sources:
        for (root, *names), is_call in _list_targets(source):
            yield from _resolve_target(namespace.get(root), names, is_call)
            if imported_name := _find_imports(source).get(root):  # it may be a local variable
                package, *members = imported_name.split(".")
                yield from _resolve_target(modules.get(package), [*members, *names], is_call)


@cache
def _find_imports(source: str) -> dict[str, str]:
    """Return the qualified name of each variable that an import in `source` binds."""
    imports = {}
    for parent, clauses in _IMPORT.findall(source):
        for name, alias in _IMPORT_CLAUSE.findall(clauses):
            package = name.partition(".")[0]
            imports[alias or package] = f"{parent}.{name}" if parent else name if alias else package
    return imports


@cache
def _read_source(file: str) -> str:
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as stream:
        return stream.read()
    return ""


@cache
def _list_targets(source: str) -> set[tuple[tuple[str, ...], bool]]:
    """Return the dotted names that `source` assigns, with False, and the setters that it calls, with True."""
    assigned = [*_ASSIGNMENT.findall(source), *map(".".join, _NAMED_ASSIGNMENT.findall(source))]
    setters = []
    for name, option in _CALL.findall(source):
        owner, _, function = name.rpartition(".")
        if function == "update":
            assigned.append(owner)
        elif function == "set_option":  # as in pandas
            assigned.append(f"{owner}.options.{option}")
        if function.startswith(_SETTER_PREFIXES):
            setters.append(name)
    targets = [*((name, False) for name in assigned if "." in name), *((name, True) for name in setters)]
    return {(tuple(name.split(".")), is_call) for name, is_call in targets if not name.endswith("__")}


def _resolve_target(owner: Any, names: list[str], is_call: bool) -> Iterator[SettingPath]:
    """Yield the setting `owner.names`, or the globals that the function `owner.names` assigns."""
    while len(names) > (not is_call) and isinstance(owner, ModuleType):
        member = vars(owner).get(names[0])
        if not (is_call or isinstance(member, ModuleType)):
            break
        owner, names = member, names[1:]
    if is_call and isinstance(owner, FunctionType) and not names:
        function = inspect.unwrap(owner)
        if isinstance(function, FunctionType) and _is_library(module := function.__globals__.get("__name__")):
            stores = [each for each in dis.get_instructions(function) if each.opname == "STORE_GLOBAL"]
            yield from ((str(module), each.argval) for each in stores)
    elif not is_call and isinstance(owner, ModuleType) and _is_library(owner.__name__):
        is_display_option = "display" in names  # as in `pandas.options.display.width`
        yield from () if is_display_option else [(owner.__name__, *names)]


def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] not in _IGNORED_PACKAGES and not is_user_module(module_name)


def _encode_value(value: Any) -> bytes | None:
    """Return bytes that are the same in every process, or None for an object that is not a setting."""
    if isinstance(value, FunctionType) and is_user_module(value.__globals__.get("__name__")):
        return analyze_code(value.__code__)[0]
    if isinstance(value, Mapping):
        return encode_key({str(key): _encode_value(item) for key, item in list(value.items())})
    with suppress(TypeError):
        return encode_key(value)
    return None


@cache
def _read_defaults(module_name: str) -> dict[SettingPath, bytes | None]:
    """Return the encoded value of each global that the module assigns once, to a literal."""
    defaults: dict[SettingPath, bytes | None] = {}
    with suppress(SyntaxError):
        for statement in ast.parse(_read_source(str(vars(sys.modules[module_name]).get("__file__")))).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
                path, value = (ast.unparse(target),), None
                with suppress(ValueError, TypeError):
                    value = _encode_value(ast.literal_eval(statement.value))
                defaults[path] = None if path in defaults else value
    return defaults
