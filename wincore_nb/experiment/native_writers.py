"""Blocks file writes by C, C++ and Rust code, which raise no audit event and ignore patches of `open`.

`sys.monitoring` reports each call from Python into an extension module. A call site that cannot write is
disabled after its first event, so steady-state timings are unaffected.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import sqlite3
import stat
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb.experiment.array_backup import get_max_backup_bytes
from wincore_nb.experiment.file_overlay import FileOverlay, copy_file
from wincore_nb.experiment.write_scope import WriteScope

_TOOL_IDS = (5, 4, 3)  # the ids that Python does not reserve for debuggers, coverage and profilers
_WRITER_NAME = re.compile(r"write(?!able)|save(?!d)|serialize_file|^fput|^fprintf", re.IGNORECASE)
_TORCH_WRITER_NAMES = ("save", "_save_for_mobile")
# These write only through Python file objects, or are covered by name.
_TRUSTED_PACKAGES = frozenset(
    {*sys.stdlib_module_names, "torch", "numpy", "pandas", "triton", "cuda", "psutil"}
)
_TRUSTED_CALLERS = ("torch.", "triton.", "pynvml.", "wincore_nb.", "threadpoolctl.")
_NATIVE_FUNCTION_TYPE_NAMES = ("cython_function_or_method", "fused_cython_function", "nb_func", "nb_method")
_SQLITE_READS = (
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE),
    *(sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_PRAGMA),
)
_MAX_CHECKS_PER_SITE = 3
_MAX_PATH_LENGTH = 1024
_MAX_READ_ONLY_BACKUP_BYTES = 2**26  # a larger file without write permission is not copied
FileVersion = tuple[int, int, int] | None  # inode, size and modification time; None if there is no file


class NativeWriteMonitor:
    """Blocks a native function that is named like a writer, and undoes any other's change to a file."""

    def __init__(self, scope: WriteScope, overlay: FileOverlay, scratch_directory: str) -> None:
        self._scope, self._overlay, self._scratch_directory = scope, overlay, scratch_directory
        self._check_counts: Counter[tuple[CodeType, int]] = Counter()
        self._pending: dict[tuple[int, CodeType, int], dict[str, FileVersion]] = {}
        self._connections: set[sqlite3.Connection] = set()

    def install(self, patches: Patches) -> None:
        """Start monitoring until `patches` is undone.

        Raises:
            RuntimeError: If other tools hold every free `sys.monitoring` id.
        """
        monitoring, events = sys.monitoring, sys.monitoring.events
        tool_id = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
        if tool_id is None:
            raise RuntimeError(
                f"sys.monitoring ids {_TOOL_IDS} are in use. Stop one of the tools that hold them."
            )
        monitoring.use_tool_id(tool_id, "wincore_nb.write_guard")
        patches.add_undo_callback(partial(monitoring.free_tool_id, tool_id))
        callbacks = {
            events.CALL: self._on_call,
            events.C_RETURN: self._on_return,
            events.C_RAISE: self._on_return,
        }
        for event, callback in callbacks.items():
            monitoring.register_callback(tool_id, event, skip_dynamo(callback, recursive=True))
            patches.add_undo_callback(partial(monitoring.register_callback, tool_id, event, None))
        patches.add_undo_callback(self._remove_authorizers)
        # A spawned loader worker is monitored until it exits, and the callbacks would fail during shutdown.
        disable_events = atexit.register(partial(monitoring.set_events, tool_id, 0))
        patches.add_undo_callback(partial(atexit.unregister, disable_events))
        patches.add_undo_callback(disable_events)
        monitoring.restart_events()  # an earlier experiment disabled its call sites
        monitoring.set_events(tool_id, events.CALL | events.C_RETURN | events.C_RAISE)

    def _on_call(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> object:
        package, name = _identify_native_function(function)
        is_sqlite = package == "sqlite3" and name.startswith("execute")
        is_torch_writer = package == "torch" and name in _TORCH_WRITER_NAMES
        frame = sys._getframe(1)
        if not (is_sqlite or is_torch_writer) and (
            package in _TRUSTED_PACKAGES or f"{frame.f_globals.get('__name__')}.".startswith(_TRUSTED_CALLERS)
        ):
            return sys.monitoring.DISABLE
        if not self._scope.includes_caller():
            return None
        if is_sqlite:
            self._add_authorizer(getattr(function, "__self__", first_argument))
            return None
        if _WRITER_NAME.search(name):
            self._scope.block_write(f"The native function {package}.{name}")
        self._check_counts[code, offset] += 1
        if self._check_counts[code, offset] > _MAX_CHECKS_PER_SITE:
            return sys.monitoring.DISABLE
        with self._scope.set_thread_included(False):
            self._pending[threading.get_ident(), code, offset] = self._back_up_files(frame, first_argument)
        return None

    def _on_return(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        versions = self._pending.pop((threading.get_ident(), code, offset), None)
        if not versions:
            return
        with self._scope.set_thread_included(False):
            changed = [path for path, version in versions.items() if _read_version(path) != version]
            unrestored = [path for path in changed if not self._restore_file(path, versions[path])]
        if changed:
            package, name = _identify_native_function(function)
            target = repr(changed[0])
            if unrestored:
                target = f"{unrestored[0]!r}, which was read-only and has no backup,"
            self._scope.block_write(f"Writing {target} with the native function {package}.{name}")

    def _back_up_files(self, frame: FrameType, first_argument: Any) -> dict[str, FileVersion]:
        versions: dict[str, FileVersion] = {}
        for value in (first_argument, *_iterate_visible_values(frame)):
            if issubclass(type(value), str | bytes) and len(value) > _MAX_PATH_LENGTH:
                continue
            with suppress(OSError, ValueError):  # most strings are not paths
                path = self._overlay.resolve_protected_path(value)
                if path is None or os.path.isdir(path):
                    continue
                versions[path] = _read_version(path)
        for path, version in versions.items():
            if version and not self._back_up_file(path, version):
                self._scope.block_write(
                    f"A native call that could write {path!r}, which cannot be backed up in "
                    f"{self._scratch_directory} and is not read-only,"
                )
        return versions

    def _get_backup_path(self, path: str, version: FileVersion) -> str:
        """Return a path that is the same in every worker, so that they share one copy."""
        name = xxh3_128_hexdigest(ascii((path, version)).encode())
        return os.path.join(self._scratch_directory, f"backup-{name}")

    def _back_up_file(self, path: str, version: tuple[int, int, int]) -> bool:
        """Copy `path` if necessary, and return False if a write could be neither undone nor denied."""
        backup_path, size_bytes = self._get_backup_path(path, version), version[1]
        try:
            if size_bytes > _MAX_READ_ONLY_BACKUP_BYTES and _is_read_only(path):
                return True
            with FileLock(f"{backup_path}.lock"):
                if not os.path.exists(backup_path):
                    if size_bytes > get_max_backup_bytes(self._scratch_directory):
                        return False
                    os.replace(copy_file(path, f"{backup_path}.partial"), backup_path)
        except OSError:  # the disk is full, or `path` is unreadable or has been deleted
            return not os.access(path, os.W_OK)
        return True

    def _restore_file(self, path: str, version: FileVersion) -> bool:
        """Return `path` to `version`, or return False if there is no backup of it."""
        if version is None:
            with suppress(PermissionError):  # Windows cannot remove a file that the native code holds open
                os.remove(path)
            return True
        if not os.path.exists(backup_path := self._get_backup_path(path, version)):
            return False
        # A new inode, because the native code may still hold the old one open and write to it later.
        staged_path = copy_file(backup_path, f"{path}.{os.getpid()}.restoring")
        try:
            os.replace(staged_path, path)
        except PermissionError:  # Windows cannot replace an open file
            copy_file(staged_path, path)
            os.remove(staged_path)
        return True

    def _add_authorizer(self, owner: Any) -> None:
        connection = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
        self._connections.add(connection)
        connection.set_authorizer(self._authorize_statement)  # this also expires cached statements

    def _authorize_statement(self, action: int, table: str | None, *details: object) -> int:
        if action not in _SQLITE_READS and self._scope.includes_caller():
            self._scope.block_write(f"Modifying the SQLite table {table!r}")  # an exception denies it
        return sqlite3.SQLITE_OK

    def _remove_authorizers(self) -> None:
        for connection in self._connections:
            with suppress(sqlite3.ProgrammingError):  # it is closed, or belongs to another thread
                connection.set_authorizer(None)


def _identify_native_function(function: Any) -> tuple[str, str]:
    """Return a native callable's top-level package and name. Any other callable gives "builtins"."""
    function = function.__func__ if type(function) is MethodType else function
    function_type, module = type(function), None
    if issubclass(function_type, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return "C library", getattr(function, "__name__", "")
    if function_type is MethodDescriptorType:
        module = function.__objclass__.__module__
    elif function_type is BuiltinFunctionType:
        owner = function.__self__
        owner_class = owner if issubclass(type(owner), type) else type(owner)
        module = function.__module__ or _find_defining_class(owner_class, function.__name__).__module__
    elif function_type.__name__ in _NATIVE_FUNCTION_TYPE_NAMES:
        module = getattr(function, "__module__", None)
    elif issubclass(function_type, type):
        defining_class = _find_defining_class(function, "__init__", "__new__")
        constructors = (defining_class.__init__, defining_class.__new__)  # type: ignore[misc]
        module = None if FunctionType in map(type, constructors) else defining_class.__module__
    return (str(module).partition(".")[0], function.__name__) if module else ("builtins", "")


def _find_defining_class(subclass: type, *names: str) -> type:
    return next((base for base in subclass.__mro__ if not vars(base).keys().isdisjoint(names)), subclass)


def _iterate_visible_values(frame: FrameType) -> Iterator[Any]:
    """Yield what a frame's code can name: constants, locals, globals, and attributes of those."""
    names = frame.f_code.co_names
    variables = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    yield from (*frame.f_code.co_consts, *variables)
    for variable in variables:
        if type(variable).__dictoffset__:
            yield from (vars(variable).get(name) for name in names)


def _is_read_only(path: str) -> bool:
    return not (os.access(path, os.W_OK) and os.stat(path).st_mode & (stat.S_IWUSR | stat.S_IWGRP))


def _read_version(path: str) -> FileVersion:
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None
