"""Formats quantities and user-supplied names for display. None is shown as a dash."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TextIO

DASH = "-"


def nan_to_none(value: float | None) -> float | None:
    """Return `value` as a float, or None if it is NaN, which a record uses for "not measured"."""
    return None if value is None or math.isnan(value) else float(value)


def format_number(value: float | None, unit: str = "") -> str:
    """Format `value` with three significant digits, or from 100 as an integer with separators."""
    if value is None:
        return DASH
    if not math.isfinite(value):
        return str(value).replace("nan", "NaN").replace("inf", "Inf")
    return (f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}") + unit


def format_duration(seconds: float | None) -> str:
    """Format `seconds` in ms, s, min or h, with about two significant digits."""
    if seconds is None:
        return DASH
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    scale, unit = (1.0, "s") if seconds >= 1 else (1e3, "ms")
    value = seconds * scale
    return f"{value:.0f} {unit}" if value >= 10 or value == 0 else f"{value:.2g} {unit}"


def format_precise_duration(seconds: float | None) -> str:
    """Format `seconds` in us, ms or s with three significant digits, for comparing timings."""
    if seconds is None:
        return DASH
    scale, unit = (1.0, " s") if seconds >= 1 else (1e3, " ms") if seconds >= 1e-3 else (1e6, " us")
    return format_number(seconds * scale, unit)


def format_size(size_bytes: float | None) -> str:
    """Format `size_bytes` in B, KiB, MiB or GiB."""
    if size_bytes is None:
        return DASH
    if 0 < size_bytes < 2**20:
        return f"{size_bytes / 2**10:.0f} KiB" if size_bytes >= 2**10 else f"{size_bytes:.0f} B"
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"


def parse_size(text: str) -> int | None:
    """Parse a size such as "4GiB" or "500 MB" into bytes, or return None if it is not one.

    All units are binary, because a GPU sold as "24 GB" has 24 GiB.
    """
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?)\s*([MGT])(?:i?B)?", text.strip(), re.IGNORECASE)
    return int(float(match[1]) * 1024 ** "BKMGT".index(match[2].upper())) if match else None


def format_version(version: Sequence[int] | None) -> str | None:
    """Format `(12, 4)` as "12.4"."""
    return ".".join(map(str, version)) if version else None


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sanitize_text(text: str, max_length: int = 2000) -> str:
    """Return `text` as one line with control characters escaped, so that it cannot control a terminal.

    Text longer than `max_length` is shortened in the middle.
    """
    if not text.isprintable():
        ends = text[:max_length] + text[max_length:][-max_length:]  # the middle is omitted in any case
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in ends)
    if len(text) <= max_length:
        return text
    half_length = (max_length - 3) // 2
    return f"{text[:half_length]}...{text[-half_length:]}"


def format_exception_line(error: BaseException, max_length: int = 300) -> str:
    """Return the type of `error` and the first line of its message, without ANSI escape codes."""
    lines = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().splitlines()
    type_name = type(error).__name__
    return sanitize_text(f"{type_name}: {lines[0].strip()}" if lines else type_name, max_length)


def format_dtype(dtype: object) -> str:
    """Return the name of a torch dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def format_list(noun: str, names: Sequence[object]) -> str:
    """Format the first three `names`, such as "layers a, b, c and 4 more"."""
    first_names = ", ".join(sanitize_text(str(name), 60) for name in names[:3])
    return f"{noun}{'' if len(names) == 1 else 's'} {first_names}" + (
        f" and {len(names) - 3} more" if len(names) > 3 else ""
    )


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a table with left-aligned columns for a terminal."""
    lines = [[sanitize_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def escape_for_stream(text: str, stream: TextIO) -> str:
    """Replace the characters that `stream` cannot encode with backslash escapes."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
