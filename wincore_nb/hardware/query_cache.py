"""Keeps the results of slow queries about this machine on disk, for later processes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256

from wincore_nb._utils.cache_directory import get_cache_directory
from wincore_nb.hardware.sample import QueryResult


def stat_files(paths: Iterable[str | os.PathLike[str]]) -> list[tuple[str, int, int]]:
    """Return the path, size and change time of each existing file, as part of a cache key."""
    states = []
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            states.append((os.fspath(path), status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)))
    return states


def run_cached_query(
    name: str, key: object, query: Callable[[], QueryResult], refresh: bool = False
) -> QueryResult:
    """Return the stored value if it has the same `key`, and otherwise run `query`. A failure is not stored.

    Args:
        name: The name of the cache file, which holds one value.
        key: Everything that the value depends on. Only a digest of its `repr` is stored.
        query: Returns a JSON-serializable value, or None and the reason.
        refresh: Run `query` even if a value is stored.
    """
    path = get_cache_directory() / "queries-1" / f"{name}.json"
    digest = sha256(repr(key).encode()).hexdigest()
    if not refresh:
        with suppress(OSError, ValueError, LookupError, TypeError):  # missing, outdated or partly written
            return json.loads(path.read_bytes())[digest], ""
    value, reason = query()
    if value is not None:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({digest: value}))
    return value, reason
