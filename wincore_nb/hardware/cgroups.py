"""Reads a container's CPU and memory limits from cgroup v1 or v2."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
_UNLIMITED_BYTES = 2**60  # v1 writes "no limit" as a number near 2**63


class _CgroupLimit(NamedTuple):
    """A limit in cores or bytes, and the directory of the cgroup that sets it."""

    amount: float
    directory: Path
    is_v2: bool


def _read_tokens(file: Path) -> list[str]:
    """Return the whitespace-separated tokens of `file`, or an empty list if it is unreadable."""
    try:
        return file.read_text().split()
    except OSError:
        return []


def _read_stat(file: Path, name: str) -> int:
    """Return the value of `name` in a cgroup statistics file, or 0 if it is absent."""
    tokens = _read_tokens(file)
    return int(tokens[tokens.index(name) + 1]) if name in tokens else 0


def _list_cgroup_directories(root: Path, controller: str) -> list[tuple[Path, bool]]:
    """List this process's cgroup and its ancestors, as pairs of directory and `is_v2`.

    Inside a container, the root may be the only one that exists.
    """
    directories = []
    for line in _read_tokens(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            base = root / "sys/fs/cgroup" / (controllers and controller)
            group_path = Path(group.lstrip("/"))
            directories += [
                (base / ancestor, not controllers) for ancestor in (group_path, *group_path.parents)
            ]
    return directories


@cache
def _find_cpu_limit(root: Path) -> _CgroupLimit | None:
    """Return the lowest CPU quota in the cgroup hierarchy, or None if there is none."""
    limits = []
    for directory, is_v2 in _list_cgroup_directories(root, "cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        tokens = [token for name in names for token in _read_tokens(directory / name)]
        if len(tokens) == 2 and tokens[0].isdecimal():
            limits.append(_CgroupLimit(int(tokens[0]) / int(tokens[1]), directory, is_v2))
    return min(limits, default=None)


@cache
def _find_memory_limit(root: Path) -> _CgroupLimit | None:
    """Return the lowest memory limit in the cgroup hierarchy, or None if there is none."""
    limits = [
        _CgroupLimit(int(token), directory, is_v2)
        for directory, is_v2 in _list_cgroup_directories(root, "memory")
        for token in _read_tokens(directory / ("memory.max" if is_v2 else "memory.limit_in_bytes"))
        if token.isdecimal() and int(token) < _UNLIMITED_BYTES
    ]
    return min(limits, default=None)


def get_cpu_quota() -> float | None:
    """Return the CPU quota in cores, or None if there is no quota."""
    limit = _find_cpu_limit(ROOT)
    return limit.amount if limit else None


def read_cpu_time_s() -> float | None:
    """Return the cumulative CPU time of the cgroup that sets the quota, or None if unavailable."""
    limit = _find_cpu_limit(ROOT)
    if limit is None:
        return None
    if limit.is_v2:
        return _read_stat(limit.directory / "cpu.stat", "usage_usec") / 1e6 or None
    return next((int(token) / 1e9 for token in _read_tokens(limit.directory / "cpuacct.usage")), None)


def read_memory_bytes() -> tuple[int, int] | None:
    """Return the used bytes and the limit, or None if there is no limit.

    Inactive file cache does not count as used, because the kernel reclaims it first.
    """
    limit = _find_memory_limit(ROOT)
    if limit is None:
        return None
    usage_file, inactive_key = (
        ("memory.current", "inactive_file")
        if limit.is_v2
        else ("memory.usage_in_bytes", "total_inactive_file")
    )
    used_bytes = sum(map(int, _read_tokens(limit.directory / usage_file))) - _read_stat(
        limit.directory / "memory.stat", inactive_key
    )
    return max(0, used_bytes), int(limit.amount)
