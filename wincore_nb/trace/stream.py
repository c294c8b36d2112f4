"""Decodes the events of a trace file in batches, so that the whole file is never in memory."""

from __future__ import annotations

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from wincore_nb.results.formatting import format_size, sanitize_text
from wincore_nb.trace.json_repair import decode_json, is_boundary_error

MAX_TRACE_BYTES = 2 * 2**30
_CHUNK_BYTES, _MAX_EVENT_BYTES = 2**18, 2**25
_SAMPLE_BYTES = 2**23
_EVENT_LIST_START_PATTERN = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_EVENT_SEPARATOR_PATTERN = re.compile(rb"\}\s*,(?=\s*\{)")


class TraceError(ValueError):
    """A trace file is truncated, corrupt or too large, or is not a PyTorch trace."""


class NotATraceError(TraceError):
    """The file is not a PyTorch trace. Such a file is skipped when a directory is loaded."""


def create_not_a_trace_error(label: str, reason: str) -> NotATraceError:
    return NotATraceError(
        f"{label} is not a PyTorch profiler trace: {reason}. Pass a file written by export_chrome_trace or "
        "tensorboard_trace_handler."
    )


def _create_truncation_error(label: str) -> TraceError:
    return TraceError(f"{label} is truncated. Wait until it is completely written, or record it again.")


def read_chunks(file: IO[bytes], label: str, max_bytes: float) -> Iterator[bytes]:
    """Yield the decompressed content of `file` as UTF-8 chunks.

    Raises `TraceError` as soon as the estimated uncompressed size exceeds `max_bytes`.
    """
    file_bytes = file.seek(0, 2)
    file.seek(max(0, file_bytes - 4))
    trailer_bytes = int.from_bytes(file.read(4), "little")
    file.seek(0)
    is_gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    source = gzip.GzipFile(fileobj=file, mode="rb") if is_gzipped else file
    read_bytes, decode_text = 0, None
    try:
        while chunk := source.read(_CHUNK_BYTES):
            if not read_bytes and (encoding := json.detect_encoding(chunk)) != "utf-8":
                decode_text = codecs.getincrementaldecoder(encoding)("replace").decode
            read_bytes += len(chunk)
            estimated_bytes: float = read_bytes if is_gzipped else file_bytes
            if is_gzipped and read_bytes >= min(_SAMPLE_BYTES, max_bytes):
                # gzip's trailer stores the size modulo 4 GiB, and a truncated file has no valid trailer.
                projected_bytes = read_bytes * file_bytes / file.tell()
                is_trailer_plausible = projected_bytes / 2 < trailer_bytes < 2 * projected_bytes
                estimated_bytes = max(read_bytes, trailer_bytes if is_trailer_plausible else projected_bytes)
            if estimated_bytes > max_bytes:
                raise TraceError(
                    f"{label} is about {format_size(estimated_bytes)} uncompressed, and the limit is "
                    f"{format_size(max_bytes)}. Record fewer steps, or increase max_bytes of wc.trace.load."
                )
            yield decode_text(chunk).encode() if decode_text else chunk
    except EOFError:
        raise _create_truncation_error(label) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"{label} is corrupt ({error}). Copy or record it again.") from None


def _decode_complete_events(text: bytes, list_type: Any) -> tuple[list[Any], bytes]:
    """Return the complete events at the start of `text`, and the remaining text.

    A separator may lie inside a name or an argument. The text before it then fails to parse, and
    another separator is tried.
    """
    for suffix_length in (2**12, 2**16, len(text)):
        separators = list(_EVENT_SEPARATOR_PATTERN.finditer(text, max(0, len(text) - suffix_length)))
        for separator in separators[-1:] + separators[:-1][:1]:
            try:
                event_list = b"".join([b"[", memoryview(text)[: separator.start() + 1], b"]"])
                return decode_json(event_list, list_type), text[separator.end() :]
            except msgspec.DecodeError as error:
                if not is_boundary_error(error):
                    raise
    return [], text


def decode_batches[Item](
    chunks: Iterator[bytes], label: str, event_type: type[Item], header: dict[str, msgspec.Raw]
) -> Iterator[list[Item]]:
    """Yield lists of events, and after the last one store the file's other top-level entries in `header`."""
    text, list_type = b"", list[event_type]  # type: ignore[valid-type]
    while not (list_start := _EVENT_LIST_START_PATTERN.search(text)):
        chunk = next(chunks, b"")
        text += chunk
        if not text.strip() and not chunk:
            raise TraceError(f"{label} is empty. Wait until it is written, or record it again.")
        if text.lstrip()[:1] not in b"{[":
            raise create_not_a_trace_error(label, "it is not JSON")
        if not chunk and b'"schemaVersion"' in text[:100] and not text.rstrip().endswith(b"}"):
            raise _create_truncation_error(label)
        if not chunk or len(text) > _SAMPLE_BYTES:
            raise create_not_a_trace_error(label, "it has no traceEvents")
    head = text[: list_start.end()]
    text = text[list_start.end() :]
    retry_length = 0
    try:
        for chunk in chunks:
            if len(text) >= retry_length:
                events, text = _decode_complete_events(text, list_type)
                retry_length = 0 if events else 2 * len(text)
                yield events
            text += chunk
            if len(text) > _MAX_EVENT_BYTES:
                break
        if b'"' not in head:
            yield decode_json(head + text, list_type)
            return
        entries = decode_json(head + text, dict[str, msgspec.Raw])
        if "traceEvents" not in entries:
            raise create_not_a_trace_error(label, "it has no traceEvents")
        yield decode_json(entries.pop("traceEvents"), list_type)
        header.update(entries)
    except (msgspec.ValidationError, RecursionError) as error:
        raise create_not_a_trace_error(
            label, f"its events have an unexpected format ({sanitize_text(str(error), 100)})"
        ) from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error) and len(text) <= _MAX_EVENT_BYTES:
            raise _create_truncation_error(label) from None
        raise TraceError(f"{label} is corrupt: {error}. Record it again.") from None
