"""A copy-on-write view of the file system, for the paths that Python code writes during an experiment."""

from __future__ import annotations

import builtins
import errno
import io
import os
import shutil
import stat
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from wincore_nb._torch import private_api
from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb.experiment.write_scope import WriteScope

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_SYSTEM_PREFIXES = ("/proc/", "/sys/", "/dev/std", "/dev/fd/", "\\\\.\\")
# Modules that bind `open` to another name when they are imported. IPython's is a notebook's `open`.
_OPEN_ALIASES = {
    "IPython.core.interactiveshell": "io_open",
    "bz2": "_builtin_open",
    "tarfile": "bltn_open",
}
_SINGLE_PATH_FUNCTIONS = ("chmod", "utime", "truncate")


def copy_file(source: str, destination: str) -> str:
    """Like `shutil.copy2`, without its call to CopyFile2, which Wine lacks."""
    shutil.copyfile(source, destination)
    shutil.copystat(source, destination)
    return destination


class FileOverlay:
    """Maps each written path to a file in `scratch_directory`. Later reads of the path get that file."""

    def __init__(self, scope: WriteScope, scratch_directory: str) -> None:
        self._scope, self._scratch_directory = scope, scratch_directory
        self.temporary_paths = {os.path.normcase(os.path.realpath(scratch_directory))}
        self._scratch_paths: dict[str, str] = {}
        self._setup_paths: set[str] | None = None
        self._repeatable_paths: set[str] = set()  # a restarted loop may create these directories again
        self._handles: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def resolve_protected_path(self, path: object) -> str | None:
        """Return the real path, or None for a descriptor, a device or a temporary file of the experiment."""
        if not isinstance(path, str | bytes | os.PathLike) or os.fsdecode(path).startswith(_SYSTEM_PREFIXES):
            return None
        with self._scope.set_thread_included(False):
            with suppress(OSError):
                if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                    return None
            real_path = ancestor = os.path.normcase(os.path.realpath(os.fsdecode(path)))
        while ancestor not in self.temporary_paths:
            if ancestor == (ancestor := os.path.dirname(ancestor)):
                return real_path
        return None

    def is_protected_descriptor(self, descriptor: int) -> bool:
        """Return whether a descriptor refers to a regular file that outlives the experiment."""
        status = os.fstat(descriptor)
        if descriptor <= 2 or not stat.S_ISREG(status.st_mode) or not status.st_nlink:
            return False
        for path in (*self._scratch_paths.values(), *self.temporary_paths):
            with suppress(OSError):
                if os.path.samestat(status, os.lstat(path)):
                    return False
        return True

    def install(self, patches: Patches) -> None:
        """Patch the functions that take a path."""
        redirected_open = self._wrap_open(io.open)
        patches.set_attribute(builtins, "open", redirected_open)
        patches.set_attribute(io, "open", redirected_open)
        for module_name, name in _OPEN_ALIASES.items():
            if hasattr(module := sys.modules.get(module_name), name):
                patches.set_attribute(module, name, redirected_open)
        numpy_openers = vars(import_module("numpy.lib._datasource"))["_file_openers"]  # np.savetxt's `open`
        openers = {extension: numpy_openers[extension] for extension in numpy_openers.keys()}  # noqa: SIM118
        patches.set_attribute(numpy_openers, "_file_openers", openers | {None: redirected_open})
        patches.set_attribute(os, "open", self._wrap_os_open(os.open))
        patches.set_attribute(os, "stat", self._wrap_path_function(os.stat, self._get_read_path))
        if sys.platform == "win32":  # where these do not call os.stat
            for name in ("exists", "isfile", "isdir"):
                patches.set_attribute(
                    os.path, name, self._wrap_path_function(getattr(os.path, name), self._get_read_path)
                )
        patches.set_attribute(os, "mkdir", self._wrap_path_function(os.mkdir, self._get_directory_path))
        for name in _SINGLE_PATH_FUNCTIONS:
            patches.set_attribute(os, name, self._wrap_path_function(getattr(os, name), self._get_write_path))
        for name in ("listdir", "scandir"):
            patches.set_attribute(os, name, self._wrap_listing(getattr(os, name)))
        for name in ("remove", "unlink"):
            patches.set_attribute(
                os, name, self._wrap_path_function(getattr(os, name), self._get_removal_path)
            )
        for name in ("rename", "replace"):
            patches.set_attribute(os, name, self._wrap_rename(getattr(os, name)))
        patches.set_attribute(os, "chdir", self._wrap_path_function(os.chdir, self._require_real_directory))
        open_writer = private_api.open_zipfile_writer  # torch.save opens its path in C++
        patches.set_attribute(
            torch.serialization,
            open_writer.__name__,
            self._wrap_path_function(open_writer, self._get_new_path),
        )
        patches.add_undo_callback(self._release_handles)

    def mark_end_of_setup(self) -> None:
        """Make `discard_training_files` keep what has been written so far, such as a downloaded dataset."""
        if self._setup_paths is None:
            self._setup_paths = set(self._scratch_paths)

    def discard_training_files(self) -> None:
        """Forget what trials have written, so that a restarted loop does not resume from their checkpoint."""
        if self._setup_paths is not None:
            for path in self._scratch_paths.keys() - self._setup_paths:
                scratch_path = self._scratch_paths.pop(path)
                try:
                    with self._scope.set_thread_included(False):
                        os.remove(scratch_path)
                except OSError:  # it is a directory, or is still open on Windows
                    self.temporary_paths.add(scratch_path)
        self._repeatable_paths = set(self._scratch_paths)

    def _get_directory_path(self, path: Any) -> Any:
        """Return the argument for `os.mkdir`, which succeeds once after each restart for a new directory."""
        scratch_path = self._get_write_path(path)
        if (
            scratch_path is not path
            and (real_path := self.resolve_protected_path(path)) in self._repeatable_paths
        ):
            self._repeatable_paths.remove(real_path)
            with self._scope.set_thread_included(False), suppress(OSError):
                if not os.path.exists(real_path):
                    os.rmdir(scratch_path)
        return scratch_path

    def _get_read_path(self, path: Any) -> Any:
        if not self._scratch_paths or not self._scope.includes_thread():
            return path
        return self._scratch_paths.get(self.resolve_protected_path(path) or "", path)

    def _require_real_directory(self, path: Any) -> Any:
        """Block a change of the working directory to one that exists only in the overlay."""
        if self._get_read_path(path) is not path:
            with self._scope.set_thread_included(False):
                is_real = os.path.isdir(path)
            if not is_real:
                self._scope.block_write(f"Changing to the new directory {os.fsdecode(path)!r}")
        return path

    def _get_new_path(self, path: Any) -> Any:
        return self._get_write_path(path, keeps_content=False)

    def _get_removal_path(self, path: Any) -> Any:
        """A real file stays in directory listings, so removing it must succeed more than once."""
        if (scratch_path := self._get_new_path(path)) is not path:
            with self._scope.set_thread_included(False):
                if os.path.isfile(path):
                    Path(scratch_path).touch()
        return scratch_path

    def _get_write_path(self, path: Any, keeps_content: bool = True) -> Any:
        if not self._scope.includes_caller() or (real_path := self.resolve_protected_path(path)) is None:
            return path
        if real_path not in self._scratch_paths:
            name = f"{os.getpid()}-{os.urandom(8).hex()}"
            scratch_path = os.path.join(self._scratch_directory, name)
            with self._scope.set_thread_included(False):
                if os.path.isdir(real_path):
                    os.mkdir(scratch_path)
                elif keeps_content and os.path.exists(real_path):
                    copy_file(real_path, scratch_path)
            self._scratch_paths[real_path] = scratch_path
        return self._scratch_paths[real_path]

    def _wrap_open(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def open_redirected(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if set(mode).isdisjoint("wax+"):
                return original(self._get_read_path(file), mode, *args, **kwargs)
            # An opener may open another path, and its call to os.open is redirected.
            path = file if kwargs.get("opener") else self._get_write_path(file, "w" not in mode)
            handle = original(path, mode, *args, **kwargs)
            if path is not file:
                self._handles[handle] = os.path.abspath(os.fsdecode(file))
            return handle

        return skip_dynamo(open_redirected, recursive=True)

    def _wrap_os_open(self, original: Callable[..., int]) -> Callable[..., int]:
        @wraps(original)
        def open_redirected(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
            if kwargs.get("dir_fd") is not None:
                return original(path, flags, *args, **kwargs)
            if not flags & WRITE_FLAGS:
                is_directory = os.path.isdir(path)  # its scratch copy would be empty
                return original(path if is_directory else self._get_read_path(path), flags, *args, **kwargs)
            return original(self._get_write_path(path, not flags & os.O_TRUNC), flags, *args, **kwargs)

        return skip_dynamo(open_redirected, recursive=True)

    def _wrap_path_function(self, original: Callable[..., Any], map_path: Callable[[Any], Any]) -> Any:
        @wraps(original)
        def call_redirected(path: Any, *args: Any, **kwargs: Any) -> Any:
            return original(path if kwargs.get("dir_fd") is not None else map_path(path), *args, **kwargs)

        return skip_dynamo(call_redirected, recursive=True)

    def _wrap_listing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A directory that exists only in the overlay is listed as empty."""

        @wraps(original)
        def list_redirected(path: Any = None) -> Any:
            try:
                return original(path)
            except FileNotFoundError:
                return original(self._get_read_path(path))

        return skip_dynamo(list_redirected, recursive=True)

    def _wrap_rename(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def rename_redirected(src: Any, dst: Any, **kwargs: Any) -> None:
            if not self._scope.includes_caller() or any(value is not None for value in kwargs.values()):
                return original(src, dst, **kwargs)
            if os.path.isdir(src):
                self._scope.block_write(f"Renaming the directory {os.fsdecode(src)!r}")
            source, destination = self._get_write_path(src), self._get_new_path(dst)
            try:
                original(source, destination)
            except OSError as error:  # a temporary file may be on another file system
                if error.errno != errno.EXDEV:
                    raise
                with self._scope.set_thread_included(False):
                    shutil.move(source, destination)

        return skip_dynamo(rename_redirected, recursive=True)

    def _release_handles(self) -> None:
        """A library may keep a redirected handle, and its later writes must not vanish silently."""
        for handle, path in list(self._handles.items()):
            with suppress(OSError, ValueError):  # it is closed or detached already
                handle.flush()
                if "a" not in str(handle.mode):
                    handle.close()
                    continue
                with open(path, "ab") as real_file:
                    os.dup2(real_file.fileno(), handle.fileno(), inheritable=False)
