"""Reversible monkey patches, and a way to hide their wrappers from `torch.compile`."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_INHERITED = object()


class Patches:
    """Patches that are undone together. A forked child, such as a DataLoader worker, undoes them all."""

    def __init__(self) -> None:
        self._undo_callbacks: list[Callable[[], object]] = []
        _live_patches.add(self)

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        """Set `owner.name` to `value` until `undo` is called."""
        self._undo_callbacks.append(
            partial(_restore_attribute, owner, name, value, vars(owner).get(name, _INHERITED))
        )
        setattr(owner, name, value)

    def add_undo_callback(self, callback: Callable[[], object]) -> None:
        """Register `callback` to be called by `undo`."""
        self._undo_callbacks.append(callback)

    def undo(self) -> None:
        """Undo every patch, newest first. It is safe to call again after an interrupt."""
        while self._undo_callbacks:
            self._undo_callbacks[-1]()  # popped afterwards, so an interrupted callback is retried
            self._undo_callbacks.pop()

    def call_after_import(self, module: str, callback: Callable[[], None]) -> None:
        """Call `callback` now if `module` is imported, otherwise right after it is."""
        if module in sys.modules:
            callback()
            return
        finder = _PostImportFinder(module, callback)
        self.add_undo_callback(finder.remove)
        sys.meta_path.insert(0, finder)


class SharedPatches[Listener]:
    """Patches that stay installed while at least one listener is registered.

    Args:
        install: Applies the patches. It receives the live list of listeners, which the patches notify.
    """

    def __init__(self, install: Callable[[list[Listener], Patches], None]) -> None:
        self._install, self._patches = install, Patches()
        self._listeners: list[Listener] = []

    def add_listener(self, listener: Listener, patches: Patches) -> None:
        """Register `listener` until `patches` is undone."""
        if not self._listeners:
            self._listeners = []  # a stale patch wrapped by another library keeps the old list
            self._install(self._listeners, self._patches)
        self._listeners.append(listener)
        patches.add_undo_callback(partial(self._remove_listener, listener))

    def _remove_listener(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners.remove(listener)
        if not self._listeners:
            self._patches.undo()


def _restore_attribute(owner: object, name: str, replacement: object, original: object) -> None:
    # If another library has since wrapped the replacement, leave both: the replacement only forwards calls.
    if vars(owner).get(name) is replacement:
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class _PostImportFinder(MetaPathFinder):
    """An import hook that calls `callback` once, after `module` has been executed."""

    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module, self._callback = module, callback
        self._is_finding = False

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._module or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_notify(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.remove()
                    self._callback()

            spec.loader.exec_module = execute_and_notify  # type: ignore[method-assign]
        return spec


def skip_dynamo[Function: Callable[..., Any]](function: Function, recursive: bool = False) -> Function:
    """Prevent `torch.compile` from tracing `function` when it runs between two compiled graphs.

    Args:
        function: The function to mark. It is returned unwrapped.
        recursive: Whether to skip the functions that it calls as well.
    """
    from torch._C._dynamo import eval_frame

    callback = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(callback.SKIP, callback.SKIP if recursive else callback.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def _undo_all_patches() -> None:
    for patches in list(_live_patches):
        patches.undo()


_live_patches: weakref.WeakSet[Patches] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_all_patches)
