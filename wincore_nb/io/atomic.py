"""Atomic file writes: after a crash, the destination is either the old file or the complete new one."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.io.errors import (
    LOCK_TIMEOUT_S,
    AtomicWriteError,
    create_write_error,
    despite_locks,
    is_disk_full_error,
    is_lock_error,
)
from wincore_nb.io.permissions import copy_access_control, copy_permissions, read_windows_acl
from wincore_nb.io.temp_files import ClaimedTempFile, remove_abandoned_files

if TYPE_CHECKING:
    from torch import Tensor


def atomic_write(
    write_fn: Callable[[Path], object], dst: str | os.PathLike[str], *, timeout_s: float = LOCK_TIMEOUT_S
) -> Path:
    """Write a temporary file with `write_fn`, then atomically replace `dst` with it.

    A crash at any point leaves either the old file or the new one. An exception from `write_fn`
    propagates unchanged, unless a full disk caused it.

    Args:
        write_fn: Called once with the path to write. It must create one file with exactly that name.
        dst: The destination. Missing parent directories are created.
        timeout_s: How long to retry while a file is locked.

    Returns:
        `dst` as a `Path`.

    Raises:
        AtomicWriteError: If the disk is full, a lock outlasts `timeout_s`, `write_fn` creates no file,
            or `dst` cannot be replaced.
        TypeError: If `write_fn` is not callable.
        ValueError: If `timeout_s` is negative or NaN.
    """
    if not callable(write_fn):
        raise TypeError(
            f"write_fn is a {type(write_fn).__name__}, but must be a function of the path to write: "
            'atomic_write(lambda path: torch.save(state, path), "model.pt").'
        )
    if not timeout_s >= 0:
        raise ValueError(f"timeout_s is {timeout_s!r}, but must be 0 or more seconds.")
    destination = Path(dst).expanduser()
    target = Path(os.path.realpath(destination))  # replace a symbolic link's target, not the link
    target_stat = _stat_replaceable_target(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_files(target.parent)  # first, to free disk space for this write
        with ClaimedTempFile(target.parent, destination.name) as temporary:
            _write_temporary_file(temporary, write_fn, target, target_stat, timeout_s)
            try:
                copy_access_control(target, temporary.path)
                copy_permissions(target_stat, temporary.path)
                despite_locks(lambda: os.replace(temporary.path, target), timeout_s)
            except OSError as error:
                raise _create_replace_error(error, temporary, target) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and not isinstance(error, AtomicWriteError):
            raise _create_disk_full_error(target) from error
        raise
    _sync_directory(target.parent)
    return destination


def atomic_torch_save(
    obj: object, dst: str | os.PathLike[str], *, timeout_s: float = LOCK_TIMEOUT_S, **options: Any
) -> Path:
    """Save `obj` with `torch.save`, atomically.

    Args:
        obj: The object to save.
        dst: The destination file.
        timeout_s: How long to retry while a file is locked.
        **options: Keyword arguments for `torch.save`.

    Returns:
        `dst` as a `Path`.

    Raises:
        AtomicWriteError: If `dst` cannot be replaced. See `atomic_write`.
    """
    import torch

    def write_file(path: Path) -> None:
        # Given a path, torch hides OS errors and stores the temporary name in the archive.
        with path.open("wb") as file:
            torch.save(obj, file, **options)

    return atomic_write(write_file, dst, timeout_s=timeout_s)


def atomic_safetensors_save(
    tensors: Mapping[str, Tensor],
    dst: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    *,
    timeout_s: float = LOCK_TIMEOUT_S,
) -> Path:
    """Save `tensors` in the safetensors format, atomically. Tied and channels-last weights are supported.

    Args:
        tensors: Dense tensors by name, such as `model.state_dict()`.
        dst: The destination file.
        metadata: Strings to store in the file's header.
        timeout_s: How long to retry while a file is locked.

    Returns:
        `dst` as a `Path`.

    Raises:
        AtomicWriteError: If `dst` cannot be replaced. See `atomic_write`.
        ImportError: If safetensors is not installed.
        TypeError: If `tensors` is not a mapping of dense tensors.
    """
    from torch import Tensor, strided

    try:
        from safetensors.torch import save_file
    except ImportError as error:
        raise ImportError(
            f"atomic_safetensors_save requires safetensors. Run: {format_pip_command('install safetensors')}"
        ) from error

    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"tensors is a {type(tensors).__name__}, but must map names to tensors. "
            "For a model, pass model.state_dict()."
        )
    contiguous_tensors, seen_storages = {}, set()
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != strided:
            raise TypeError(
                f"{name!r} is not a dense tensor, which safetensors requires. Use atomic_torch_save."
            )
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        contiguous_tensors[name] = tensor.to("cpu", copy=True) if storage in seen_storages else tensor
        seen_storages.add(storage)

    def write_file(path: Path) -> None:
        # safetensors creates its own temporary file. In this directory, crash cleanup removes that too.
        inner_path = Path(f"{path}.parts", "tensors")
        inner_path.parent.mkdir(0o700)
        save_file(contiguous_tensors, inner_path, metadata)
        path.touch()
        copy_permissions(path.stat(), inner_path)
        despite_locks(lambda: os.replace(inner_path, path), timeout_s)
        despite_locks(inner_path.parent.rmdir, timeout_s)

    return atomic_write(write_file, dst, timeout_s=timeout_s)


def _stat_replaceable_target(target: Path) -> os.stat_result | None:
    """Return the status of `target`, or None if it is missing. Raise if it must not be replaced."""
    try:
        target_stat = target.stat()
    except OSError as error:
        # Windows denies access to a file while another writer replaces it.
        if isinstance(error, FileNotFoundError) or is_lock_error(error):
            return None
        raise
    if not stat.S_ISREG(target_stat.st_mode):
        code, kind = (
            (errno.EISDIR, "directory")
            if stat.S_ISDIR(target_stat.st_mode)
            else (errno.EINVAL, "device or pipe")
        )
        raise create_write_error(
            f"dst {target} is a {kind}, but must be a regular file. Pass a file path.", code
        )
    if not target_stat.st_mode & 0o222 and not os.access(target, os.W_OK):
        raise create_write_error(
            f"dst {target} is read-only. Make it writable, or pass another path.", errno.EACCES
        )
    return target_stat


def _write_temporary_file(
    temporary: ClaimedTempFile,
    write_fn: Callable[[Path], object],
    target: Path,
    target_stat: os.stat_result | None,
    timeout_s: float,
) -> None:
    """Call `write_fn`, check that it created the file, and flush the file to disk."""
    path = temporary.path
    is_private = bool(target_stat and temporary.default_mode & ~target_stat.st_mode & 0o044)
    has_own_acl = read_windows_acl(target) not in (None, temporary.default_acl)
    is_private |= has_own_acl
    if is_private:  # the new contents must never be more widely readable than the old
        path.touch(0o600)
        if has_own_acl:
            copy_access_control(target, path)
        os.utime(path, (0, 0))  # an unchanged timestamp shows that write_fn did not write it
    try:
        write_fn(path)
    except Exception as error:
        if not isinstance(error, AtomicWriteError) and is_disk_full_error(error, path):
            raise _create_disk_full_error(target) from error
        raise
    if not path.is_file() or (is_private and path.stat().st_mtime == path.stat().st_size == 0):
        raise create_write_error(
            f"write_fn created no file at the given path, so {target} was not replaced. It must write one "
            "file with exactly that name. For example, np.save needs a name that ends in .npy."
        )
    if sys.platform == "win32":  # Windows flushes only a file that is open for writing
        path.chmod(0o666)
    with despite_locks(lambda: path.open("r+b" if sys.platform == "win32" else "rb"), timeout_s) as file:
        os.fsync(file.fileno())


def _sync_directory(directory: Path) -> None:
    """Flush `directory` if the file system supports it, so that a rename survives a power failure."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _create_disk_full_error(target: Path) -> AtomicWriteError:
    return create_write_error(
        f"The disk is full: there is no space to write {target}, which is unchanged. Free disk space or save "
        "elsewhere. The old file and the new one must both fit during the write.",
        errno.ENOSPC,
    )


def _create_replace_error(error: OSError, temporary: ClaimedTempFile, target: Path) -> AtomicWriteError:
    """Keep the complete new file under a visible name, and return an error that names it."""
    temporary.keep_file()
    kept_path = temporary.path
    with suppress(OSError):  # the lock may be on the new file itself
        kept_path = kept_path.rename(
            target.with_name(f"{target.stem[:40]}.new-{temporary.token}{target.suffix}")
        )
    remedy = (
        " Close the program that has it open, then rename the new file. If this process loaded it with "
        "mmap=True or safetensors, its tensors keep it mapped and retrying will not help: delete them first."
    )
    return create_write_error(
        f"{target} could not be replaced ({error.strerror or error}), and is unchanged. The complete new "
        f"file is kept as {kept_path}." + remedy * is_lock_error(error),
        error.errno,
        kept_path,
    )
