"""Filters and sorts run listings by their fields, hyperparameters and best metrics."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from wincore_nb.diagnostics.runs.run_summary import RunListing, rank_listings

_FIELDS = (
    "name",
    "id",
    "state",
    "started",
    "seconds",
    "steps",
    "loss",
    "step_s",
    "verdict",
    "issues",
    "trials",
)
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|==|!=|<|>|=)\s*([^<>=]+?)\s*")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MAX_LISTED_KEYS = 30


def is_pattern(text: str) -> bool:
    """Return whether `text` has a wildcard of `fnmatch`, and is not an existing path."""
    return any(character in text for character in "*?[") and not os.path.exists(text)


def filter_by_pattern(listings: Sequence[RunListing], pattern: str) -> list[RunListing]:
    """Return the listings whose name or ID is or matches `pattern`."""
    return [
        run
        for run in listings
        if run.name == pattern or fnmatchcase(run.name or run.id, pattern) or run.id == pattern
    ]


def is_metric(listings: Sequence[RunListing], key: str) -> bool:
    return key not in _FIELDS and any(run.find_best(key) for run in listings)


def _create_getter(listings: Sequence[RunListing], key: str) -> Callable[[RunListing], Any]:
    """Return a function that reads `key`: a field, a metric, or a hyperparameter or its last component.

    Raises:
        ValueError: No run has `key`, or it ends several hyperparameters.
    """
    if key in _FIELDS:
        return operator.attrgetter(key)
    if is_metric(listings, key):
        return lambda run: (best := run.find_best(key)) and best.value
    config_keys = dict.fromkeys(name for run in listings for name in run.config)
    matches = sorted((k for k in config_keys if k == key or k.endswith(f".{key}")), key=len)
    # A detected key such as "optimizer.lr" also serves the runs whose own config lacks "lr".
    candidates = [name for name in matches if name.count(".") <= key.count(".") + 1] or matches
    if not candidates and listings:
        known = [*dict.fromkeys(name for run in listings for name in run.best), *_FIELDS, *config_keys]
        raise ValueError(f"No run has {key!r}. The keys include {', '.join(known[:_MAX_LISTED_KEYS])}.")
    if key not in candidates and any(
        len({r.config[k] for k in candidates if k in r.config}) > 1 for r in listings
    ):
        raise ValueError(f"{key!r} could be {' or '.join(candidates[:5])}. Use the full key.")
    return lambda run: next((run.config[name] for name in candidates if name in run.config), None)


def _test_condition(value: Any, symbol: str, operand: str) -> bool:
    """Compare as numbers if both sides are, and otherwise as text. A missing value is only unequal."""
    if value is None:
        return symbol == "!="
    if isinstance(value, int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            compare = _ORDERINGS.get(symbol, operator.ne if symbol == "!=" else operator.eq)
            return bool(compare(value, float(operand)))
        if symbol in _ORDERINGS:
            raise ValueError(f"The operand of {symbol} must be a number, got {operand!r}.")
    text = str(value).lower()
    operand = operand.strip("'\"").lower()
    if symbol in _ORDERINGS:
        return bool(_ORDERINGS[symbol](text, operand))
    return (text == operand or fnmatchcase(text, operand)) != (symbol == "!=")


def filter_listings(listings: Sequence[RunListing], conditions: Sequence[str]) -> list[RunListing]:
    """Return the listings that meet all `conditions`, such as "lr<0.01" and "optimizer.name=Adam*".

    Raises:
        ValueError: A condition is malformed, or its key is unknown or ambiguous.
    """
    selected = list(listings)
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise ValueError(
                "A condition must be a key, one of = != < <= > >=, and a value, as in lr<0.01, got "
                f"{condition!r}."
            )
        get_value = _create_getter(listings, match[1])
        selected = [run for run in selected if _test_condition(get_value(run), match[2], match[3])]
    return selected


def sort_listings(listings: Sequence[RunListing], key: str, reverse: bool) -> list[RunListing]:
    """Sort by a metric with the best first, or by any other key in ascending order. Runs without it go last.

    Raises:
        ValueError: `key` is unknown or ambiguous.
    """
    if is_metric(listings, key):
        order = rank_listings(listings, key)
    else:
        values = list(map(_create_getter(listings, key), listings))
        known_indices = [i for i, value in enumerate(values) if value is not None and value == value]
        order = sorted(known_indices, key=lambda i: (isinstance(values[i], str), values[i]))
    return [listings[i] for i in dict.fromkeys([*(order[::-1] if reverse else order), *range(len(listings))])]
