"""Recognizes data that a cell has replaced with one rank's shard, which must not replace the notebook's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any

SHARD_REASON = "it holds only one rank's shard of the data"
_MAX_COLUMNS = 64
_RANK_PATTERN = re.compile(r"(?<![a-z])(rank|process_index)(?![a-z])", re.IGNORECASE)


def mentions_rank(source: str, functions: Iterable[FunctionType]) -> bool:
    """Return whether the cell `source`, or a function that it can call, names the rank."""
    names = (name for function in functions for name in function.__code__.co_names)
    return any(map(_RANK_PATTERN.search, (source, *names)))


def is_data_shard(before: Any, after: Any, shard_count: int, max_depth: int = 1) -> bool:
    """Return whether `after` has as many items as one of `shard_count` equal parts of `before`."""
    if shard_count < 2 or isinstance(before, str | bytes):
        return False
    is_container = type(before) is type(after) and type(before) in (tuple, list)
    if max_depth and is_container and len(before) == len(after) <= _MAX_COLUMNS:  # as in a TensorDataset
        pairs = zip(before, after, strict=True)
        return any(is_data_shard(old, new, shard_count, max_depth - 1) for old, new in pairs)
    try:
        return len(before) >= 2 * shard_count and abs(len(after) - len(before) / shard_count) < 1
    except Exception:  # a value has no length, or the user's `__len__` raises
        return False
