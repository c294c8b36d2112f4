"""Detects files that are mapped for writing, whose contents can change without a new timestamp."""

from __future__ import annotations

import os
import re
import sys
import time
from contextlib import suppress

_WRITABLE_MAP_LINE = re.compile(rb" .w.s \S+ \S+ (\d+) +(/.*)")
_TIMESTAMP_RESOLUTION_NS = 20 * 10**6
_ERROR_SHARING_VIOLATION = 32
_FILE_SHARE_READ_AND_DELETE = 5


def is_mapped_for_writing(path: str) -> bool:
    """Return whether a process has a shared, writable map of `path`. On Windows, any writer counts."""
    if sys.platform == "win32":
        return _has_windows_writer(path)
    try:
        return process_maps.contains_file(os.stat(path))
    except (OSError, ValueError):
        return False


def _has_windows_writer(path: str) -> bool:
    if sys.platform == "win32":
        import _winapi

        try:
            access, sharing = _winapi.GENERIC_READ, _FILE_SHARE_READ_AND_DELETE
            _winapi.CloseHandle(_winapi.CreateFile(path, access, sharing, 0, _winapi.OPEN_EXISTING, 0, 0))
        except OSError as error:
            return error.winerror == _ERROR_SHARING_VIOLATION
    return False


class _ProcessMaps:
    """The writable maps that Linux lists in /proc. Opening the file instead would release its POSIX locks.

    The first write through a new map updates the file's timestamps. The maps are therefore read again only
    for a file that has changed since they were last read, or that was mapped then.
    """

    def __init__(self) -> None:
        self._scan_time_ns = 0
        self._maps_by_inode: dict[int, list[tuple[str, bytes]]] = {}  # process ID and path

    def invalidate_scan(self) -> None:
        """Report a new writable map in this process. On tmpfs, its writes may update no timestamp."""
        self._scan_time_ns = 0

    def contains_file(self, status: os.stat_result) -> bool:
        now_ns = time.time_ns()
        has_changed = self._scan_time_ns - _TIMESTAMP_RESOLUTION_NS <= status.st_ctime_ns <= now_ns
        if has_changed or not self._scan_time_ns:
            maps: dict[int, list[tuple[str, bytes]]] = {}
            for process_id in filter(str.isdigit, os.listdir("/proc/")):
                for inode, path in _list_writable_maps(process_id):
                    maps.setdefault(inode, []).append((process_id, path))
            self._maps_by_inode, self._scan_time_ns = maps, now_ns
        for process_id, path in self._maps_by_inode.get(status.st_ino, ()):
            with suppress(OSError):  # the inode is on another file system, where its file was deleted
                if os.path.samestat(status, os.stat(path)):
                    if (status.st_ino, path) in _list_writable_maps(process_id):
                        return True
                    self.invalidate_scan()  # a forked child may still have the map
                    return self.contains_file(status)
        return False


process_maps = _ProcessMaps()


def _list_writable_maps(process_id: str) -> list[tuple[int, bytes]]:
    with suppress(OSError), open(f"/proc/{process_id}/maps", "rb") as file:
        return [(int(inode), path) for inode, path in _WRITABLE_MAP_LINE.findall(file.read())]
    return []  # the process has exited, or belongs to another user
