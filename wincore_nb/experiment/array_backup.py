"""Backs up dataset arrays that are too large for a snapshot in RAM to a temporary file."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from wincore_nb.cache.codec import get_raw_bytes
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.results.formatting import format_size

_CHUNK_BYTES = 2**22
_MAX_BACKUP_BYTES = 2**35
_MAX_FREE_DISK_FRACTION = 0.5


def get_max_backup_bytes(directory: str) -> int:
    """Return the size of the largest backup that an experiment may write to `directory`."""
    return min(_MAX_BACKUP_BYTES, int(_MAX_FREE_DISK_FRACTION * shutil.disk_usage(directory).free))


class ArrayBackup:
    """A copy of dense tensors and writable NumPy arrays, in a file that is deleted with this object.

    Raises:
        ExperimentError: The arrays exceed `get_max_backup_bytes`.
    """

    def __init__(self, arrays: list[Any]) -> None:
        size_bytes, directory = sum(array.nbytes for array in arrays), tempfile.gettempdir()
        if size_bytes > (max_bytes := get_max_backup_bytes(directory)):
            raise ExperimentError(
                f"The loader has {format_size(size_bytes)} of writable arrays, and at most "
                f"{format_size(max_bytes)} can be backed up in {directory}. Open a memory map with "
                "mode='r', set a NumPy array's flags.writeable to False, or use a smaller dataset."
            )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._object_arrays: list[tuple[Any, Any]] = []  # their bytes are pointers, so the copy is in RAM
        self._chunks: list[tuple[Any, int, bytes]] = []  # a view, its file offset and its digest
        for array in arrays:
            if isinstance(array, np.ndarray) and array.dtype.hasobject:
                self._object_arrays.append((array, array.copy()))
                continue
            for chunk in _iter_chunks(array):
                content = get_raw_bytes(chunk)
                self._chunks.append((chunk, self._file.tell(), xxh3_128_digest(content)))
                self._file.write(content)
        self._file.flush()

    def restore_arrays(self) -> None:
        """Rewrite the chunks that have changed. An unchanged memory map keeps its file's timestamps."""
        for array, saved in self._object_arrays:
            np.copyto(array, saved)
        for chunk, offset, digest in self._chunks:
            if xxh3_128_digest(get_raw_bytes(chunk)) == digest:
                continue
            self._file.seek(offset)
            content = bytearray(self._file.read(chunk.nbytes))
            if isinstance(chunk, Tensor):
                with torch.inference_mode(chunk.is_inference()):
                    chunk.copy_(torch.frombuffer(content, dtype=chunk.dtype).view(chunk.shape))
            else:
                np.copyto(chunk, np.frombuffer(content, chunk.dtype).reshape(chunk.shape))


def _iter_chunks(array: Any) -> Iterator[Any]:
    """Yield views of at most `_CHUNK_BYTES`, or of one element, that together cover `array`."""
    array = array.detach() if isinstance(array, Tensor) else array
    if array.nbytes <= _CHUNK_BYTES or not array.ndim:
        yield array
    elif row_count := len(array) * _CHUNK_BYTES // array.nbytes:
        yield from (array[start : start + row_count] for start in range(0, len(array), row_count))
    else:
        for index in range(len(array)):
            yield from _iter_chunks(array[index, ...])
