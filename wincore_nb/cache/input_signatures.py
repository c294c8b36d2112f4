"""Signatures of the files, directories and environment variables that an entry depends on."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from xxhash import xxh3_64_hexdigest

from wincore_nb.cache.writable_maps import is_mapped_for_writing

type InputKind = Literal["path", "listing", "tree", "wal", "writable_map", "environment"]
type Signatures = dict[tuple[InputKind, str], str | None]

DIRECTORY, DEVICE, OVERSIZED_TREE = "directory", "device", "oversized tree"
CACHE_DIRECTORY_PREFIX = "wincore-cache-"
MAX_TREE_ENTRIES = 1024
_MAX_PATH_LENGTH = 4096
_MAX_ITEM_STRINGS = 64
_FINE_RESOLUTION_NS, _COARSE_RESOLUTION_NS = 20 * 10**6, 2 * 10**9
_EXTENSION_PATTERN = re.compile(r"\.(?=\d*[A-Za-z])\w{1,12}\Z")


def get_signature(kind: InputKind, name: str) -> str | None:
    """Return a string that changes whenever the input does, or None if the input does not exist."""
    if kind == "environment":
        value = os.environ.get(name)
        return None if value is None else xxh3_64_hexdigest(os.fsencode(value))  # it may be a secret
    if kind == "tree":
        return _get_tree_signature(name)
    if kind == "writable_map":
        return "mapped" if is_mapped_for_writing(name) else None
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode):
        if kind == "path":
            return DIRECTORY
    elif not stat.S_ISREG(status.st_mode):
        return DEVICE
    elif kind == "wal" and not status.st_size:  # SQLite creates an empty log for a reader
        return None
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def get_stable_signature(kind: InputKind, name: str) -> str | None:
    """Return the signature once the file system's clock has advanced beyond the input's timestamps.

    A second write within the same clock tick would leave the signature unchanged.
    """
    signature = get_signature(kind, name)
    if signature is None or not (timestamps := [int(field) for field in signature.split()[2:]]):
        return signature
    resolution_ns = _FINE_RESOLUTION_NS if max(timestamps) % 10**7 else _COARSE_RESOLUTION_NS
    age_ns = time.time_ns() - max(timestamps)
    if abs(age_ns) >= resolution_ns:
        return signature
    time.sleep((resolution_ns - max(age_ns, 0)) / 1e9)
    return get_signature(kind, name)


def _get_tree_signature(directory: str) -> str:
    """Return one signature for all files under `directory`, or `OVERSIZED_TREE` if there are too many."""
    paths = sorted(islice(_walk_tree(directory), MAX_TREE_ENTRIES + 1))
    if len(paths) > MAX_TREE_ENTRIES:
        return OVERSIZED_TREE
    return xxh3_64_hexdigest(ascii([(path, get_stable_signature("path", path)) for path in paths]).encode())


def _walk_tree(directory: str) -> Iterator[str]:
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if not entry.name.startswith(CACHE_DIRECTORY_PREFIX):
                    yield entry.path
                    if entry.is_dir():
                        yield from _walk_tree(entry.path)
    except OSError:
        return


def has_extension(path: str) -> bool:
    return _EXTENSION_PATTERN.search(path[-16:]) is not None


def is_valid_path(text: str) -> bool:
    """Return whether `text` can name a file, as opposed to a URL, a document or a separator."""
    return (
        len(text) < _MAX_PATH_LENGTH and "\n" not in text and "://" not in text and bool(text.strip("./\\"))
    )


def is_path_like(value: object) -> bool:
    """Return whether `value` is a path object, or a string with a separator or a file extension."""
    if issubclass(type(value), PurePath):
        return True
    if type(value) not in (str, np.str_):
        return False
    text = str(value)
    return ("/" in text or os.sep in text or has_extension(text)) and is_valid_path(text)


def find_paths(item: Any, max_depth: int = 3) -> Iterator[str | PurePath]:
    """Yield the path-like values in one item of a dataset, such as a tuple, a dict or a table row."""
    if is_path_like(item):
        yield item
    elif max_depth:
        if isinstance(item, np.ndarray):
            item = item.flat[:_MAX_ITEM_STRINGS].tolist() if item.dtype.kind in "OU" else ()
        elif not isinstance(item, list | tuple | dict):
            item = () if callable(item) else getattr(item, "__dict__", ())
        for member in islice(item.values() if isinstance(item, dict) else item, _MAX_ITEM_STRINGS):
            yield from find_paths(member, max_depth - 1)
