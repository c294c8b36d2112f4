"""Formats the source line of a finding for its message."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wincore_nb.results.formatting import sanitize_text


def format_location(evidence: Mapping[str, Any], preposition: str = "at") -> str:
    """Return " at train.py:5" for the line at which a mistake was observed, or "" if it has none."""
    return format_source(evidence.get("observed_source") or evidence.get("source"), preposition)


def format_source(source: str | None, preposition: str = "at") -> str:
    """Return " at train.py:5" for the location `source`, or "" if it is unknown."""
    return f" {preposition} {sanitize_text(source, 120)}" if source else ""


def format_origin(evidence: Mapping[str, Any], phrase: str) -> str:
    """Return the sentence " PHRASE train.py:2." if the line to edit is not the observed one, or else ""."""
    return f" {phrase} {sanitize_text(evidence['source'], 120)}." if "observed_source" in evidence else ""
