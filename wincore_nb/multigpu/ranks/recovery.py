"""Loads the rest of a rank's result when some of its objects cannot be unpickled in the notebook.

That happens to a class from a module that only the cell put on `sys.path`, and to an exception whose
constructor does not take its `args`.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Collection
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch

from wincore_nb._subprocess.pickling import dump_with_references

# By id: the object that failed to load, or its placeholder, and the reason.
type LoadFailures = dict[int, tuple[Any, str]]


class _UnloadablePlaceholder(dict[Any, Any]):
    """Accepts every call that the unpickler makes on the object that it replaces."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _ignore_call(self, *arguments: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore_call


def load_with_placeholders(data: bytes, persistent_load: Callable[[Any], Any], failures: LoadFailures) -> Any:
    """Unpickle `data`, and record in `failures` each object that cannot be imported or constructed."""
    base: Any = vars(pickle)["_Unpickler"]  # unlike the C implementation, it can continue after an error

    def wrap_opcode(opcode: bytes, operand_count: int) -> None:
        """Make `opcode`, which pops `operand_count` values, record an exception and continue."""

        def load_opcode(unpickler: Any) -> None:
            operands = unpickler.stack[-operand_count:]
            depth = len(unpickler.stack) - operand_count
            try:
                base.dispatch[opcode[0]](unpickler)
            except Exception as error:  # constructors and `__setstate__` are arbitrary user code
                result = operands[0] if opcode == pickle.BUILD else _UnloadablePlaceholder()
                cause = failures.get(id(operands[0]), (None, f"{type(error).__name__}: {error}"))[1]
                failures[id(result)] = result, cause
                unpickler.stack[depth:] = [result]

        unpickler.dispatch[opcode[0]] = load_opcode

    unpickler = base(io.BytesIO(data))
    unpickler.dispatch = dict(base.dispatch)
    unpickler.persistent_load = persistent_load
    for opcode in (pickle.STACK_GLOBAL, pickle.REDUCE, pickle.NEWOBJ, pickle.BUILD):
        wrap_opcode(opcode, 2)
    wrap_opcode(pickle.NEWOBJ_EX, 3)
    return unpickler.load()


def find_load_failure(value: Any, failures: LoadFailures, tracked_ids: Collection[int]) -> str | None:
    """Return the reason of the first of `failures` that `value` contains, or None."""
    reasons: list[str] = []

    def visit_object(part: Any) -> int | None:
        if id(part) in failures:
            reasons.append(failures[id(part)][1])
        is_leaf = isinstance(part, torch.Tensor | ModuleType | FunctionType)
        return 0 if reasons or is_leaf or id(part) in tracked_ids else None

    with suppress(Exception):  # a half-built object's `__reduce__`; the traversal is all that is needed
        dump_with_references(value, visit_object)
    return reasons[0] if reasons else None
