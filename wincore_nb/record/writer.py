"""Appends a run to its file from a background thread, so that a slow disk cannot block training."""

from __future__ import annotations

import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue

from wincore_nb.record.format import SIGNATURE, BlockDecoder, BlockEncoder, check_signature
from wincore_nb.record.reader import RunFileReader
from wincore_nb.record.schema import Entry, Rows
from wincore_nb.record.step_index import FileStepIndex

_FSYNC_INTERVAL_S = 5.0
_CLOSE_TIMEOUT_S = 10.0
_BLOCK_BYTES = 2**20
MAX_BUFFERED_BYTES = 16 * 2**20


class RunFileWriter:
    """Writes a run's entries in order, and can replay them.

    The newest `MAX_BUFFERED_BYTES` of blocks also stay in memory, so that they can be replayed while
    the disk is slow or after it has failed. Callers must serialize their calls. `on_error` receives the
    first write error, on either thread.

    Attributes:
        step_index: The index of the blocks so far, or None if there is no file.
    """

    def __init__(self, on_error: Callable[[OSError], None]) -> None:
        self.path: Path | None = None
        self.step_index: FileStepIndex | None = None
        self._on_error = on_error
        self._encoder = BlockEncoder()
        self._pending: list[Entry] = []
        self._pending_bytes = 0
        self._buffered_blocks: deque[bytes] = deque()
        self._buffer_offset = self._total_bytes = self._written_bytes = len(SIGNATURE)
        self._write_queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._has_failed = False

    def open(self, create_path: Callable[[], Path]) -> None:
        """Start writing to the path that `create_path` returns, which must not exist yet."""
        try:
            path = create_path()
            file = io.FileIO(path, "x")
        except OSError as error:
            self._report_failure(error)
            return
        self.path = path
        self.step_index = FileStepIndex(RunFileReader(path))
        self._thread = threading.Thread(
            target=self._run_write_loop, args=(file,), name="wincore-writer", daemon=True
        )
        self._write_queue.put(SIGNATURE)
        self._written_bytes = 0
        self._thread.start()

    def append(self, entry: Entry) -> None:
        self._pending.append(entry)
        if isinstance(entry, Rows):
            self._pending_bytes += entry.values.nbytes
            if self._pending_bytes > _BLOCK_BYTES:
                self.flush()

    def flush(self) -> None:
        """Encode the pending entries as one block, and queue it for writing."""
        if not self._pending:
            return
        block = self._encoder.encode_block(self._pending)
        if self.step_index:
            self.step_index.reader.accept_block(len(block), self._pending, self._encoder.tables)
        self._pending, self._pending_bytes = [], 0
        self._buffered_blocks.append(block)
        self._total_bytes += len(block)
        if self._thread and not self._has_failed:
            self._write_queue.put(block)
            if self._total_bytes - self._written_bytes > MAX_BUFFERED_BYTES:
                self._report_failure(TimeoutError("writing to the disk timed out"))
        while self._total_bytes - self._buffer_offset > MAX_BUFFERED_BYTES:
            self._buffer_offset += len(self._buffered_blocks.popleft())

    def close(self) -> None:
        self.flush()
        if self._thread:
            self._write_queue.put(None)
            self._thread.join(_CLOSE_TIMEOUT_S)
            if self._thread.is_alive():
                self._report_failure(TimeoutError("writing to the disk timed out"))

    def read_entries(self) -> Iterator[Entry]:
        """Return a snapshot of all entries so far, which can be iterated while more are appended."""
        self.flush()
        return self._replay_entries(
            min(self._buffer_offset, self._written_bytes),
            b"".join(self._buffered_blocks),
            BlockDecoder(self._encoder.tables),
        )

    def _replay_entries(self, disk_bytes: int, buffered: bytes, decoder: BlockDecoder) -> Iterator[Entry]:
        if self.path and disk_bytes > len(SIGNATURE):
            with self.path.open("rb") as file:
                check_signature(file, self.path)
                yield from decoder.read_entries(file, disk_bytes)
        yield from decoder.read_entries(io.BytesIO(buffered), len(buffered))

    def _report_failure(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._on_error(error)

    def _run_write_loop(self, file: io.FileIO) -> None:
        # Unbuffered, so that a forked DataLoader worker inherits no bytes to write a second time.
        last_sync_s = time.monotonic()
        try:
            with file:
                while (block := self._write_queue.get()) is not None:
                    remainder = memoryview(block)
                    while remainder:
                        remainder = remainder[file.write(remainder) :]
                    self._written_bytes += len(block)
                    if time.monotonic() - last_sync_s > _FSYNC_INTERVAL_S:
                        os.fsync(file.fileno())
                        last_sync_s = time.monotonic()
                os.fsync(file.fileno())
        except OSError as error:
            self._report_failure(error)
