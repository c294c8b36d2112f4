"""Reads JSON logs: `trainer_state.json`, JSON Lines, a list of rows, or a Keras history of lists."""

from __future__ import annotations

import io
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from wincore_nb.record.format import RunFileError
from wincore_nb.record.importers import column_names
from wincore_nb.record.importers.log_table import MAX_COLUMNS, LogColumn, LogTable

_MAX_NESTING_DEPTH = 3
_MISSING_TEXTS = ("", "n/a", "none", "null")
_is_label = lru_cache(MAX_COLUMNS)(column_names.is_label)


def starts_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def read_json_table(text: str) -> tuple[LogTable, dict[str, Any]]:
    """Parse a JSON log, and return its rows and the hyperparameters that it states.

    Raises:
        RunFileError: `text` is neither JSON nor JSON Lines, has no rows, or has text for a loss.
    """
    notes: list[str] = []
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if not (isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"):
            raise RunFileError(f"the file is not valid JSON ({error}).") from None
        return _collect_columns(_iterate_lines(text, notes), notes), {}
    batch_size = document.get("train_batch_size") if isinstance(document, dict) else None
    config = {"loader.batch_size": batch_size} if isinstance(batch_size, int) else {}
    return _collect_columns(_list_rows(document), notes), config


def _iterate_lines(text: str, notes: list[str]) -> Iterator[object]:
    for line_number, line in enumerate(io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8"), start=1):
        try:
            yield json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            if line.endswith("\n"):
                reason = getattr(error, "msg", type(error).__name__)
                raise RunFileError(f"line {line_number} is not valid JSON ({reason}).") from None
            notes.append("The last line is cut off, and was skipped.")


def _list_rows(document: object) -> Iterable[object]:
    if isinstance(document, dict):
        document = next((document[key] for key in ("log_history", "history") if key in document), document)
    if isinstance(document, dict):
        lists = {name: values for name, values in document.items() if isinstance(values, list)}
        if not any(map(column_names.is_loss, lists)):
            nested_lists = dict(_find_nested_lists(document))
            lists |= nested_lists if any(map(column_names.is_loss, nested_lists)) else {}
        return _transpose_history(lists) if lists else [document]
    if not isinstance(document, list):
        raise RunFileError(
            "expected a trainer_state.json with a 'log_history' list, a list of rows, or JSON Lines."
        )
    if all(isinstance(row, list) and len(row) == 3 for row in document):  # TensorBoard's download
        return (dict(zip(("Wall time", "Step", "Value"), row, strict=True)) for row in document)
    # Trainer's last row has totals and averages of the whole run.
    return [row for row in document if not (isinstance(row, dict) and "train_runtime" in row)] or document


def _find_nested_lists(document: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists in `{"train": {"loss": [...]}}`, and the columns of `DataFrame.to_json`."""
    for name, group in document.items():
        if not (isinstance(group, dict) and group):
            continue
        if all(map(str.isdecimal, group)) and not isinstance(next(iter(group.values())), dict):
            yield name, list(group.values())
        else:
            yield from ((f"{name}/{key}", each) for key, each in group.items() if isinstance(each, list))


def _transpose_history(lists: dict[str, list[Any]]) -> Iterator[object]:
    """Yield the rows of a history with one list for each metric, and one item in it for each epoch."""
    lengths = {name: len(values) for name, values in lists.items() if column_names.is_loss(name) and values}
    if len(set(lengths.values())) > 1:
        raise RunFileError(
            f"the lists have different lengths ({str(lengths)[1:-1]:.200}), so their steps are ambiguous. "
            "Save one row for each step, with a 'step' key."
        )
    row_count = next(iter(lengths.values()), 0) or max(map(len, lists.values()))
    aligned = {name: values for name, values in lists.items() if len(values) == row_count}
    has_axis = column_names.list_step_names(aligned) or column_names.list_epoch_names(aligned)
    for index in range(row_count):
        yield ({} if has_axis else {"epoch": index}) | {
            name: values[index] for name, values in aligned.items()
        }


def _flatten_row(row: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            if depth < _MAX_NESTING_DEPTH:
                yield from _flatten_row(value, f"{prefix}{key[:100]}/", depth + 1)
        elif value is not None and not isinstance(value, list):
            yield prefix + key, value


def _collect_columns(rows: Iterable[object], notes: list[str]) -> LogTable:
    numbers: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))  # row index, value, ...
    labels: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise RunFileError(f"row {index + 1} is a {type(row).__name__}, and must be a JSON object.")
        for name, value in _flatten_row(row):
            if _is_label(name):
                labels[name][index] = str(value)
                continue
            try:
                number = float(value)
            except (ValueError, OverflowError):
                is_missing = str(value).lower() in _MISSING_TEXTS
                # A name that has had no number, such as "loss_function", is a setting.
                if name in numbers and not is_missing and column_names.is_required_numeric(name):
                    raise RunFileError(
                        f"row {index + 1} has {value!r:.40} for {name!r}, which is not a number."
                    ) from None
            else:
                numbers[name].fromlist([index, number])
        if len(numbers) > MAX_COLUMNS:
            raise RunFileError(f"the rows have more than the limit of {MAX_COLUMNS:,} distinct keys.")
    return LogTable(
        {name: LogColumn(np.asarray(p)[::2].astype(int), np.asarray(p)[1::2]) for name, p in numbers.items()},
        {name: LogColumn(np.array([*t]), np.array([*t.values()], object)) for name, t in labels.items()},
        notes,
    )
