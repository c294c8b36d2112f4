"""Gives a replacement file the owner, mode and access control list (ACL) of the file that it replaces."""

from __future__ import annotations

import ctypes
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

_DACL_SECURITY_INFORMATION = 4


def copy_permissions(target_stat: os.stat_result | None, path: Path) -> None:
    """Give `path` the POSIX owner and mode in `target_stat`, as far as that is allowed."""
    if target_stat is None or sys.platform == "win32":
        return
    for owner in ((-1, target_stat.st_gid), (target_stat.st_uid, -1)):
        with suppress(OSError):  # only root may change the owner
            os.chown(path, *owner)
    with suppress(OSError):  # FAT and some network drives have no modes
        path.chmod(stat.S_IMODE(target_stat.st_mode))


def copy_access_control(source: Path, destination: Path) -> None:
    """Copy the ACL on Windows and Linux, and the user attributes on Linux.

    Without the ACL on Linux, the mode's group bits, which hold the ACL's mask, would grant those rights to
    the group.
    """
    if sys.platform == "win32":
        if (descriptor := read_windows_acl(source)) not in (None, read_windows_acl(destination)):
            ctypes.windll.advapi32.SetFileSecurityW(str(destination), _DACL_SECURITY_INFORMATION, descriptor)
    elif sys.platform == "linux":
        with suppress(OSError):  # source is missing, or the file system has no extended attributes
            for name in os.listxattr(source):
                if name.startswith("user.") or name == "system.posix_acl_access":
                    os.setxattr(destination, name, os.getxattr(source, name))


def read_windows_acl(path: Path) -> bytes | None:
    """Return a security descriptor with the ACL of `path`, or None if it has none or this is not Windows."""
    if sys.platform == "win32":
        read_descriptor, size = ctypes.windll.advapi32.GetFileSecurityW, ctypes.c_ulong()
        read_descriptor(str(path), _DACL_SECURITY_INFORMATION, None, 0, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size and read_descriptor(str(path), _DACL_SECURITY_INFORMATION, buffer, size, ctypes.byref(size)):
            return buffer.raw
    return None
