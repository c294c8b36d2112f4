"""Caches the record, status and step index of a long, ended run, so that opening it reads no rows.

The cache is a NumPy archive beside the run file. It holds JSON and arrays, and no pickle. It is ignored if
the run file or the version of this package has changed, and deleting it loses nothing.
"""

from __future__ import annotations

import json
import logging
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wincore_nb import __version__
from wincore_nb.diagnostics.checks import CheckList, CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules import BottleneckReport
from wincore_nb.diagnostics.runs.status import Status
from wincore_nb.io import atomic_write
from wincore_nb.record import DownsampledSeries, Record, Rows, TableSchema
from wincore_nb.record.metric_extremes import MetricExtremes, MetricPoint
from wincore_nb.record.step_index import FileStepIndex
from wincore_nb.record.trials import Trial, TrialMetric, TrialTracker
from wincore_nb.results.result import Message

MIN_CACHED_FILE_BYTES = 16 * 2**20  # a smaller file opens in under a second

# The only classes that a cache can instantiate. They hold plain data, and their constructors are not called.
_DATA_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        BottleneckReport,
        CheckResult,
        DownsampledSeries,
        Issue,
        MetricExtremes,
        MetricPoint,
        Record,
        Rows,
        Status,
        TableSchema,
        Trial,
        TrialMetric,
        TrialTracker,
    )
}
_COLLECTIONS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "defaultdict": lambda items: defaultdict(dict, items),
    "CheckList": CheckList,
    "Message": Message._make,
}


class CachedRun(NamedTuple):
    """What opening a run file computes."""

    record: Record
    status: Status
    step_index: FileStepIndex


def _encode_value(value: Any, arrays: dict[str, Any]) -> Any:
    """Return `value` as JSON, in which every list is a type name and its content. Arrays go to `arrays`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    type_name = type(value).__name__
    if isinstance(value, np.ndarray):
        arrays[key := str(len(arrays))] = value
        return [type_name, key]
    if type_name in _COLLECTIONS:
        items = value.items() if isinstance(value, dict) else value
        return [type_name, [_encode_value(item, arrays) for item in items]]
    if _DATA_CLASSES.get(type_name) is type(value):
        return [type_name, _encode_value(vars(value), arrays)]
    raise TypeError(f"A run cache cannot store a value of type {type_name}.")


def _decode_value(encoded: Any, arrays: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    type_name, content = encoded
    if type_name == "ndarray":
        return arrays[content]
    if type_name in _COLLECTIONS:
        return _COLLECTIONS[type_name]([_decode_value(item, arrays) for item in content])
    instance: object = object.__new__(_DATA_CLASSES[type_name])
    vars(instance).update(_decode_value(content, arrays))
    return instance


def _get_cache_path(file: Path) -> Path:
    return file.with_suffix(".cache.npz")


def _get_cache_key(file: Path) -> str:
    stat = file.stat()
    return f"{__version__} {stat.st_size} {stat.st_mtime_ns}"


def _log_failure(file: Path) -> None:
    logging.getLogger("wincore_nb").debug("The cache of %s is unavailable.", file, exc_info=True)


def _write_archive(path: Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` like `np.savez_compressed`, whose compression level is fixed and much slower."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def save_run_cache(file: Path, record: Record, status: Status, step_index: FileStepIndex) -> None:
    """Cache the run in `file` if it is long and no longer being written. A failure is only logged."""
    try:
        size_bytes = file.stat().st_size
        if size_bytes < MIN_CACHED_FILE_BYTES or status.state in ("running", "paused"):
            return
        arrays: dict[str, Any] = {}
        content = _encode_value((record, status, step_index.export_state()), arrays)
        if step_index.reader.read_bytes + step_index.reader.unread_bytes != size_bytes:
            return
        arrays["content"] = np.frombuffer(json.dumps(content).encode(), np.uint8)
        arrays["key"] = np.array(_get_cache_key(file))
        atomic_write(lambda path: _write_archive(path, arrays), _get_cache_path(file))
    except Exception:  # such as a read-only directory; the run opens without a cache
        _log_failure(file)


def load_run_cache(file: Path) -> CachedRun | None:
    """Return the cached form of the run in `file`, or None if it has no valid cache."""
    if not _get_cache_path(file).is_file():
        return None
    try:
        with np.load(_get_cache_path(file), allow_pickle=False) as arrays:
            if arrays["key"].item() != _get_cache_key(file):
                return None
            record, status, index_state = _decode_value(json.loads(arrays["content"].tobytes()), arrays)
        return CachedRun(record, status, FileStepIndex.import_state(file, index_state))
    except Exception:  # a damaged archive can raise many types; the run file is read instead
        _log_failure(file)
        return None
