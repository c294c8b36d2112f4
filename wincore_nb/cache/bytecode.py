"""Hashes a code object and lists the names that it uses, ignoring its file, line numbers and docstring."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from wincore_nb.cache.value_hasher import ValueHasher, combine_digests

# Names through which code can read an attribute without naming it in the bytecode.
REFLECTION_NAMES = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple"}
_IGNORED_OPNAMES = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_APPEND_METHODS = ("append", "add", "extend", "update")
# Instructions, as (opname, argument).
_DUPLICATE_ONE, _DUPLICATE_TWO = ("COPY", 1), ("COPY", 2)
_ADD, _ADD_IN_PLACE = ("BINARY_OP", 0), ("BINARY_OP", 13)
_CONSTRUCTORS = ("__init__", "__post_init__")
_VARIADIC_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@dataclass
class NameUsage:
    """The names that code uses, grouped by kind of use.

    Variables and attributes share one set of names, so an ambiguous name counts as read.
    """

    read: set[str] = field(default_factory=set)  # loaded other than to increment it or append to it
    counters: set[str] = field(default_factory=set)  # as in `x.name += 1` and `name[i] += 1`
    appended: set[str] = field(default_factory=set)  # as in `name.append(i)`
    incremented: set[str] = field(default_factory=set)  # variables, as in `name += 1`
    loaded: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    escaping: set[str] = field(default_factory=set)  # variables used for more than their attributes
    stored: set[str] = field(default_factory=set)  # assigned, other than by a constructor
    imports: set[tuple[str, tuple[str, ...], int]] = field(default_factory=set)

    def update(self, other: NameUsage) -> None:
        for name, names in vars(other).items():
            getattr(self, name).update(names)

    def is_ignorable(self, variable: str, value: object) -> bool:
        """Return whether a function only assigns `variable`, or uses it as a numeric counter."""
        return variable not in self.loaded or (variable in self.incremented and type(value) in (int, float))

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))


@lru_cache(maxsize=4096)
def analyze_code(code: CodeType) -> tuple[bytes, NameUsage]:
    """Return the digest of `code` and its name usage, including nested functions.

    The result is cached, so the caller must not modify the `NameUsage`.
    """
    instructions = list(_iter_instructions(code))
    names = NameUsage()
    parts = []
    for index, (opname, argument) in enumerate(instructions):
        if isinstance(argument, CodeType):
            argument, nested_names = analyze_code(argument)
            names.update(nested_names)
        elif isinstance(argument, str):
            before = instructions[max(0, index - 2) : index]
            after = instructions[index + 1 : index + 5]
            _record_name_usage(names, code, before, opname, argument, after)
        parts.append((opname, ValueHasher().hash_value(argument)))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    signature = arguments, code.co_flags & _VARIADIC_FLAGS, code.co_exceptiontable
    return combine_digests("code", [ValueHasher().hash_value((signature, parts))]), names


def _iter_instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the opname and argument of each instruction that affects the result of `code`."""
    for instruction in dis.get_instructions(code):
        if instruction.opname.count("_FAST") == 2:  # a superinstruction, such as LOAD_FAST_LOAD_FAST
            yield instruction.opname.partition("_FAST")[0] + "_FAST", instruction.argval[0]
            yield (
                "STORE_FAST" if instruction.opname.endswith("STORE_FAST") else "LOAD_FAST",
                instruction.argval[1],
            )
        elif instruction.opcode in dis.hasconst:
            yield instruction.opname, instruction.argval
        elif instruction.opname not in _IGNORED_OPNAMES:
            yield (
                instruction.opname,
                instruction.argval if isinstance(instruction.argval, str | int) else instruction.arg,
            )


def _record_name_usage(
    names: NameUsage, code: CodeType, before: list[Any], opname: str, name: str, after: list[Any]
) -> None:
    """Add `name` to the sets of `names` that match `opname` and the instructions `before` and `after` it."""
    following = after[0] if after else ("", None)
    if opname in ("STORE_GLOBAL", "STORE_DEREF") and before and before[-1] == _ADD_IN_PLACE:
        names.incremented.add(name)
    elif opname == "IMPORT_NAME":
        (_, level), (_, members) = before  # from Python 3.15, None is loaded as an integer code
        names.imports.add((name, members if isinstance(members, tuple) else (), level))
    if opname in ("STORE_ATTR", "STORE_GLOBAL") and code.co_name not in _CONSTRUCTORS:
        names.stored.add(name)
    if opname in _GLOBAL_LOADS:
        names.globals.add(name)
    if opname in _ATTRIBUTE_LOADS:
        names.attributes.add(name)
    elif opname.startswith((*_GLOBAL_LOADS, *_LOCAL_LOADS)):
        is_increment = following == _DUPLICATE_ONE and after[1][0] == "LOAD_ATTR"
        if following[0] not in (*_ATTRIBUTE_LOADS, "STORE_ATTR") and not is_increment:
            names.escaping.add(name)
    if opname not in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "LOAD_DEREF"):
        return
    names.loaded.add(name)
    if code.co_name in _CONSTRUCTORS:  # a constructor appends to configuration, not to counters
        names.read |= {name} - REFLECTION_NAMES
    elif _is_counter_update(code, before, opname, name, after):
        names.counters.add(name)
    elif following[0] in _ATTRIBUTE_LOADS and following[1] in _APPEND_METHODS:
        names.appended.add(name)
    else:
        names.read.add(name)


def _is_counter_update(code: CodeType, before: list[Any], opname: str, name: str, after: list[Any]) -> bool:
    """Return whether this load of `name` is part of an increment."""
    if after[0][0].startswith("LOAD_") and after[0][0] not in _ATTRIBUTE_LOADS and after[1] == _DUPLICATE_TWO:
        return True  # name[i] += 1
    if opname != "LOAD_ATTR":
        return False
    if before[-1] == _DUPLICATE_ONE:  # x.name += 1, unless it is (y := x).name
        return ("STORE_ATTR", name) in _iter_instructions(code)
    return after[1:2] == [_ADD] and after[2:] == [before[-1], ("STORE_ATTR", name)]  # x.name = x.name + 1
