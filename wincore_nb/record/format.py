"""Encodes and decodes run files: a signature, then checksummed blocks. See docs/run-format.md."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import deflate
import numpy as np

from wincore_nb._utils.parallel_map import map_in_threads
from wincore_nb.record.redaction import redact_event
from wincore_nb.record.schema import Entry, Event, Rows, TableSchema

VERSION = 1
_MAGIC = b"WINCORE-RUN\n"
SIGNATURE = _MAGIC + struct.pack("<I", VERSION)
MAX_BLOCK_BYTES = 256 * 2**20

_MAX_EDGE_BLOCKS = 300  # at each end of a file; about five minutes of training
_MIN_THREADED_BYTES = 4 * 2**20  # a longer range is decompressed on other threads, in batches
_BATCH_BYTES = 2**18
_MAX_BATCH_BODY_BYTES = 8 * 2**20  # with the next, this bounds the memory of decompressing ahead
_MAX_PENDING_BATCHES = 12
_COMPRESSION_LEVEL = 2
_MAX_COMPRESSION_RATIO = 1032  # DEFLATE's limit
_HIGH_COMPRESSION_RATIO = 64  # few blocks exceed it
_INITIAL_COMPRESSION_RATIO, _RATIO_MARGIN = 20.0, 1.3
_BLOCK_HEADER = struct.Struct("<II")  # the payload's length and CRC-32
_LENGTH = struct.Struct("<I")


class RunFileError(ValueError):
    """Raised for a run file or log that is invalid, ambiguous or in an unsupported format."""


class BlockEncoder:
    """Encodes entries as blocks. A table's columns are written only where it first appears."""

    def __init__(self) -> None:
        self.tables: dict[TableSchema, int] = {}

    def encode_block(self, entries: Iterable[Entry]) -> bytes:
        payload = deflate.zlib_compress(self._encode_body(entries), _COMPRESSION_LEVEL)
        return _BLOCK_HEADER.pack(len(payload), deflate.crc32(payload)) + payload + _LENGTH.pack(len(payload))

    def _encode_body(self, entries: Iterable[Entry]) -> bytes:
        items: list[dict[str, Any]] = []
        arrays = []
        for entry in entries:
            if isinstance(entry, Event):
                items.append({"event": entry.kind, "data": entry.data})
                continue
            table = entry.table
            item: dict[str, Any] = {"rows": len(entry)}
            if table not in self.tables:
                self.tables[table] = len(self.tables)
                item.update(kind=table.kind, key=table.key, columns=table.columns)
            items.append({"table": self.tables[table], **item})
            arrays.append(entry.values.astype("<f8", copy=False).tobytes(order="F"))
        index = json.dumps(items, separators=(",", ":")).encode()
        return b"".join([_LENGTH.pack(len(index)), index, *arrays])


class _Payload(NamedTuple):
    """The compressed part of the block from `offset` to `end_offset`."""

    offset: int
    end_offset: int
    data: bytes
    checksum: int


def _read_payloads(file: BinaryIO, end_offset: int) -> Iterator[_Payload]:
    """Yield the payloads from the file's position, up to a block that is truncated or wrongly framed."""
    offset = file.tell()
    while offset < end_offset and len(header := file.read(_BLOCK_HEADER.size)) == _BLOCK_HEADER.size:
        length, checksum = _BLOCK_HEADER.unpack(header)
        block_end = offset + _BLOCK_HEADER.size + length + _LENGTH.size
        if length > MAX_BLOCK_BYTES or block_end > end_offset:
            return
        data = file.read(length)
        if file.read(_LENGTH.size) != _LENGTH.pack(length):
            return
        yield _Payload(offset, block_end, data, checksum)
        offset = block_end


def _group_payloads(payloads: Iterable[_Payload]) -> Iterator[list[_Payload]]:
    batch: list[_Payload] = []
    for payload in payloads:
        batch.append(payload)
        if payload.end_offset - batch[0].offset >= _BATCH_BYTES:
            yield batch
            batch = []
    yield batch


def _decompress_payload(payload: _Payload, max_bytes: int) -> bytearray | None:
    """Return the body of `payload`, or None if it is corrupt or longer than `max_bytes`."""
    if max_bytes <= 0 or deflate.crc32(payload.data) != payload.checksum:
        return None
    try:
        return deflate.zlib_decompress(payload.data, max_bytes)
    except deflate.DeflateError:
        return None


def _decompress_batch(payloads: list[_Payload]) -> list[tuple[_Payload, bytearray | None]]:
    """Return each of `payloads` with its body, or with None if that is corrupt or unusually long."""
    batch, remaining_bytes = [], _MAX_BATCH_BODY_BYTES
    # A block does not store its body's length, and the library fills a buffer of the limit's size with zeros.
    # So the first attempt assumes a ratio like the previous block's.
    ratio = _INITIAL_COMPRESSION_RATIO
    for payload in payloads:
        size_bytes = len(payload.data)
        body = _decompress_payload(payload, min(remaining_bytes, int(ratio * size_bytes)))
        body = body or _decompress_payload(
            payload, min(remaining_bytes, _HIGH_COMPRESSION_RATIO * size_bytes)
        )
        batch.append((payload, body))
        if body:
            remaining_bytes -= len(body)
            ratio = _RATIO_MARGIN * len(body) / size_bytes
    return batch


class BlockDecoder:
    """Decodes blocks up to the first invalid one.

    Attributes:
        tables: The tables that have been defined, by number.
        unread_bytes: The bytes from that block to the end of the range that was read.
    """

    def __init__(self, tables: Iterable[TableSchema] = ()) -> None:
        self.tables = dict(enumerate(tables))
        self.unread_bytes = 0

    def read_entries(self, file: BinaryIO, end_offset: int) -> Iterator[Entry]:
        """Yield every entry from the file's position up to `end_offset`."""
        for _, entries in self.read_blocks(file, end_offset):
            yield from entries

    def read_blocks(self, file: BinaryIO, end_offset: int) -> Iterator[tuple[int, list[Entry]]]:
        """Yield the offset and the entries of every block from the file's position up to `end_offset`."""
        offset = file.tell()
        payloads = _read_payloads(file, end_offset)
        batches: Iterable[list[tuple[_Payload, bytearray | None]]]
        if end_offset - offset < _MIN_THREADED_BYTES:
            batches = (_decompress_batch([payload]) for payload in payloads)
        else:
            batches = map_in_threads(_decompress_batch, _group_payloads(payloads), _MAX_PENDING_BATCHES)
        for payload, body in chain.from_iterable(batches):
            if (entries := self._decode_payload(payload, body)) is None:
                break
            yield offset, entries
            offset = payload.end_offset
        self.unread_bytes = max(0, end_offset - offset)

    def read_block(self, file: BinaryIO, remaining_bytes: int) -> list[Entry] | None:
        """Return the next block's entries, or None if it is corrupt or exceeds `remaining_bytes`."""
        payload = next(_read_payloads(file, file.tell() + remaining_bytes), None)
        return payload and self._decode_payload(*_decompress_batch([payload])[0])

    def _decode_payload(self, payload: _Payload, body: bytearray | None) -> list[Entry] | None:
        """Return the entries of `payload`, or None if it is corrupt. `body` is from `_decompress_batch`."""
        max_bytes = min(MAX_BLOCK_BYTES, _MAX_COMPRESSION_RATIO * len(payload.data))
        body = body or _decompress_payload(payload, max_bytes)
        try:
            return list(self._parse_entries(body)) if body else None
        except (struct.error, ValueError, KeyError, TypeError, RecursionError):
            return None

    def _parse_entries(self, body: bytearray) -> Iterator[Entry]:
        offset = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        for item in json.loads(body[_LENGTH.size : offset]):
            if "event" in item:
                yield redact_event(Event(item["event"], dict(item["data"])))
                continue
            if "columns" in item:
                self.tables[item["table"]] = TableSchema(item["kind"], item["key"], tuple(item["columns"]))
            table = self.tables[item["table"]]
            values = np.frombuffer(body, "<f8", item["rows"] * len(table.columns), offset)
            offset += values.nbytes
            yield Rows(table, values.reshape(len(table.columns), -1).T)


def check_signature(file: BinaryIO, path: Path) -> None:
    """Read and validate the signature at the file's position.

    Raises:
        RunFileError: The file is not a run file, or its format version is newer than `VERSION`.
    """
    signature = file.read(len(SIGNATURE))
    if len(signature) < len(SIGNATURE) or not signature.startswith(_MAGIC):
        problem = (
            "is empty or truncated" if SIGNATURE.startswith(signature) else "is not a wincore_nb run file"
        )
        raise RunFileError(f"{path} {problem}. Pass a run directory or its rank0.wcr; %runs lists the runs.")
    (version,) = _LENGTH.unpack_from(signature, len(_MAGIC))
    if version > VERSION:
        raise RunFileError(
            f"{path} is in run format {version}, and this wincore_nb reads up to format {VERSION}. "
            "Upgrade wincore_nb to open it."
        )


def read_boundary_events(path: Path) -> list[Event]:
    """Return the events of the first and last blocks, without reading the blocks between them."""
    with path.open("rb") as file:
        check_signature(file, path)
        size_bytes = path.stat().st_size
        entries = [*(BlockDecoder().read_block(file, size_bytes - file.tell()) or ())]
        file.seek(size_bytes - _LENGTH.size)
        last_block_bytes = _BLOCK_HEADER.size + _LENGTH.unpack(file.read(_LENGTH.size))[0] + _LENGTH.size
        if last_block_bytes <= size_bytes - len(SIGNATURE):
            file.seek(size_bytes - last_block_bytes)
            entries += BlockDecoder().read_block(file, last_block_bytes) or ()
    return [entry for entry in entries if isinstance(entry, Event)]


def read_last_steps(path: Path) -> Rows | None:
    """Return the first optimizer's newest rows, decoding only the blocks at each end of the file.

    Returns None unless that optimizer has steps in the first blocks, and in the last block that has any.
    """
    with path.open("rb") as file:
        check_signature(file, path)
        size_bytes = path.stat().st_size
        offsets = _scan_block_offsets(file)
        indices = range(len(offsets))
        decoder, first_table, last_rows = BlockDecoder(), None, None
        for index in sorted({*indices[:_MAX_EDGE_BLOCKS], *indices[-_MAX_EDGE_BLOCKS:]}):
            if index == len(offsets) - _MAX_EDGE_BLOCKS:  # rows from the start of the file are not the newest
                last_rows = None
            entries = decoder.read_block(file, size_bytes - file.seek(offsets[index])) or ()
            step_rows = [
                entry for entry in entries if isinstance(entry, Rows) and entry.table.kind == "steps"
            ]
            if step_rows:
                if first_table is None and index < _MAX_EDGE_BLOCKS:
                    first_table = step_rows[0].table
                last_rows = next((rows for rows in reversed(step_rows) if rows.table is first_table), None)
    return last_rows


def _scan_block_offsets(file: BinaryIO) -> list[int]:
    """Return the file's position and the offset after each block, reading only the block headers."""
    offsets = [file.tell()]
    while len(header := file.read(_BLOCK_HEADER.size)) == _BLOCK_HEADER.size:
        payload_bytes, _ = _BLOCK_HEADER.unpack(header)
        if not payload_bytes:  # a crash can leave the end of the file filled with zeros
            break
        offsets.append(file.seek(payload_bytes + _LENGTH.size, os.SEEK_CUR))
    return offsets
