"""Parses CSV text with any common separator, decimal mark and thousands separator."""

from __future__ import annotations

import contextlib
import csv
import io
import re
import warnings
from collections.abc import Iterable
from itertools import islice
from typing import TextIO

import numpy as np
import pandas as pd

from wincore_nb.record.format import RunFileError
from wincore_nb.record.importers import column_names
from wincore_nb.record.importers.log_table import MAX_COLUMNS
from wincore_nb.record.schema import Array

MAX_LINE_BYTES = 2**20
_MAX_HEADER_LINE = 100
_MAX_HEADER_NAME_WORDS = 7  # a longer cell is a sentence in a title
_SAMPLE_LENGTH = 2**16  # of the text from which the decimal mark and a cut-off last line are inferred
_MIN_UNIFORM_ROWS = 10
_SEPARATORS = ",;\t|"
_MISSING_VALUE_PATTERN = r"|\[.*\]|n/a|na|#n/a|null|none|no log|-|--|–|—"
_THOUSANDS_PATTERN = r"[+-]?[1-9]\d{0,2}(?:%s\d{3})+"
# A number whose mark can only be a decimal mark: the digits around it fit no thousands separator.
_DECIMAL_PATTERN = (
    r"[+-]?(?:[\d%(other)s]*%(mark)s(?:\d\d?|\d{4,}|\d+e[+-]?\d+)|(?:0?|[\d%(other)s]{4,})%(mark)s\d+)"
)
_DECIMAL_NUMBERS = {
    ".": re.compile(_DECIMAL_PATTERN % {"mark": r"\.", "other": ","}, re.I),
    ",": re.compile(_DECIMAL_PATTERN % {"mark": ",", "other": "."}, re.I),
}


class CsvTable:
    """The named columns of a CSV log. The constructor and `parse_column` raise `RunFileError`.

    Args:
        text: The contents of the file.
        loss: The name that the user gave for the loss column, or None.
    """

    def __init__(self, text: str, loss: str | None) -> None:
        self.notes: list[str] = []
        self._loss_words = None if loss is None else column_names.split_words(loss)
        data = text.encode(errors="replace")
        line_count = _count_lines(data)
        stream = io.TextIOWrapper(io.BytesIO(data), "utf-8")  # a StringIO is four times the size
        self._header_line, self._separator, header = self._find_header(stream)
        names = [cell.strip() for cell in header]
        # A row of N cells has N - 1 separators, and pandas pads a shorter row to the full width.
        if line_count * len(names) > 8 * len(data) + 2**20:
            raise RunFileError(
                f"the header has {len(names):,} columns, and most of the {line_count:,} lines have far "
                "fewer cells. Remove the unused columns from the header."
            )
        self._columns: dict[str, int] = {}
        for index, name in enumerate(names):
            if name in self._columns and self._is_known(name):
                raise RunFileError(f"the column {name!r} appears more than once. Rename all but one.")
            if name:
                self._columns[name] = index
        self.names = list(self._columns)
        last_rows = [_split_line(line, self._separator) for line in text[-_SAMPLE_LENGTH:].splitlines()]
        self._decimal_mark = _infer_decimal_mark(cell for row in last_rows for cell in row)
        row_limit = None
        if not text.endswith(("\n", "\r")) and _is_last_row_cut(last_rows[1:]):
            row_limit = max(0, line_count - self._header_line - 1)
            self.notes.append("The last line is cut off, and was skipped.")
        self._frame = self._read_body(stream, len(names), row_limit)
        self.row_count = len(self._frame)

    def _is_requested_loss(self, name: str) -> bool:
        return column_names.split_words(name) == self._loss_words

    def _is_known(self, name: str) -> bool:
        return self._is_requested_loss(name) or column_names.is_known(name)

    def _score_header(self, cells: list[str]) -> tuple[int, int]:
        """Return the numbers of known names and of all names in `cells`."""
        names = [name for cell in cells if (name := cell.strip())]
        metric_names = (name.rpartition(" - ")[2] for name in names[:MAX_COLUMNS])  # W&B prefixes the run
        known_count = sum(
            len(column_names.split_words(name)) <= _MAX_HEADER_NAME_WORDS
            and not re.search(r"[:=] *\d", name)  # a value, as in "loss: 2.5"
            and self._is_known(name)
            for name in metric_names
        )
        return known_count + any(map(self._is_requested_loss, names[:MAX_COLUMNS])), len(names)

    def _find_header(self, stream: TextIO) -> tuple[int, str, list[str]]:
        """Find the line with the most known column names above the first row of numbers.

        Returns its line number, separator and cells, and leaves `stream` positioned after it.
        """
        best, best_score, body_offset, first_line = None, (0, 0), 0, ""
        for line_number, line in enumerate(islice(iter(stream.readline, ""), _MAX_HEADER_LINE), start=1):
            splits = {separator: _split_line(line, separator) for separator in _SEPARATORS}
            if (cell_count := max(map(len, splits.values()))) > MAX_COLUMNS:
                raise RunFileError(
                    f"line {line_number} has {cell_count:,} columns, and the limit is {MAX_COLUMNS:,}."
                )
            first_line = first_line or line.strip()
            if best and any(re.fullmatch(r"\s*[-+.]?\d[\d.,eE+\-/: ]*", cell) for cell in splits[best[1]]):
                break
            scores = {separator: self._score_header(cells) for separator, cells in splits.items()}
            separator = max(scores, key=scores.__getitem__)
            if scores[separator][0] and scores[separator] >= best_score:
                best, best_score = (line_number, separator, splits[separator]), scores[separator]
                body_offset = stream.tell()
        if best is None:
            raise RunFileError(
                "the file has no header row that names a step, a loss or an nvidia-smi field, so its columns "
                f"are ambiguous; it begins {first_line[:60]!r}. Add one (for nvidia-smi, omit noheader), or "
                "name the loss column with loss=."
            )
        stream.seek(body_offset)
        return best

    def _read_body(self, stream: TextIO, column_count: int, row_limit: int | None) -> pd.DataFrame:
        # pandas would read "1.000" as 1, so the columns in which it may be 1000 are read as text.
        text_names = [
            name for name in self.names if column_names.is_count(name) or column_names.is_label(name)
        ]
        text_dtypes = {
            self._columns[n]: str for n in (self.names if self._decimal_mark == "," else text_names)
        }
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", pd.errors.ParserWarning)
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)
                frame = pd.read_csv(
                    stream, sep=self._separator, names=range(column_count), index_col=False,
                    skipinitialspace=True, keep_default_na=False, na_values=[""], skip_blank_lines=False,
                    dtype=text_dtypes, nrows=row_limit,
                )  # fmt: skip
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            raise RunFileError(
                f"the rows do not fit the {column_count} columns of the header ({str(error).strip()}). "
                "Decimal commas need quotes, or semicolons between the columns."
            ) from None
        first_index = next(iter(self._columns.values()))
        frame = frame.dropna(how="all")
        if len(frame) and frame[first_index].dtype.kind == "O":
            first_cells = frame[first_index].astype(str)
            is_repeated_header = first_cells == self.names[0]  # as written by a logger that restarted
            prefixes = first_cells.to_numpy(dtype="U3")  # much faster than pandas's string methods
            is_skipped = is_repeated_header | np.strings.startswith(prefixes, "#") | (prefixes == "```")
            is_skipped.iloc[-1:] |= first_cells.iloc[-1:].str.fullmatch(r"(?i)(grand )?totals?:?|sum|average")
            frame = frame[~is_skipped]
        if frame.empty:
            raise RunFileError("the file has a header and no rows.")
        return frame

    def get_strings(self, name: str) -> pd.Series:
        return self._frame[self._columns[name]].astype(object).fillna("").astype(str).str.strip()

    def is_numeric(self, name: str) -> bool:
        """Return whether a column holds numbers or should, unlike one of dates or comments."""
        first_cells = self._frame[self._columns[name]].dropna().head(50)
        is_downloaded_value = name.lower() == "value" and len(self.names) == 3  # TensorBoard's
        if self._is_requested_loss(name) or column_names.is_required_numeric(name) or is_downloaded_value:
            # Unless it is a setting, such as "loss_function".
            return first_cells.nunique() != 1 or len(first_cells) == 1 or self._can_parse(name, first_cells)
        return self._can_parse(name, first_cells) and self._can_parse(name, self._frame[self._columns[name]])

    def _can_parse(self, name: str, cells: pd.Series) -> bool:
        try:
            self._parse_cells(name, cells.dropna())
        except AmbiguousNumberError:
            raise
        except RunFileError:
            return False
        return True

    def parse_column(self, name: str) -> tuple[Array, np.ndarray]:
        """Parse a column as numbers.

        Returns:
            The values, and a mask of the cells that have one, which distinguishes an empty cell from
            "nan".
        """
        column = self._frame[self._columns[name]]
        is_present = column.notna().to_numpy(copy=True)
        values = np.full(len(column), np.nan)
        values[is_present], is_present[is_present] = self._parse_cells(name, column[is_present])
        return values, is_present

    def _parse_cells(self, name: str, cells: pd.Series) -> tuple[Array, np.ndarray]:
        all_present = np.ones(len(cells), dtype=bool)
        if cells.dtype.kind in "iuf":
            return cells.to_numpy(dtype=float), all_present
        with contextlib.suppress(ValueError, OverflowError):
            values = cells.to_numpy(dtype=object).astype(float)
            may_group_thousands = self._decimal_mark == "," or column_names.is_count(name)
            if not may_group_thousands or not re.search(r"\.\d{3}\b", cells.astype(str).str.cat(sep=" ")):
                return values, all_present
        codes, distinct = pd.factorize(cells)
        if len(distinct) < len(cells):  # values with units repeat, so parse each only once
            values, is_present = self._parse_cells(name, cells.drop_duplicates())
            return values[codes], is_present[codes]
        text = cells.astype(str).str.normalize("NFKC").str.strip().str.lower()
        is_present = ~text.str.fullmatch(_MISSING_VALUE_PATTERN).to_numpy(dtype=bool)
        text = (
            text[is_present].str.replace("−", "-").str.replace(r"^tensor\(([^,)]+).*\)$", r"\1", regex=True)
        )
        text = text.str.replace(r"[\s'’]", "", regex=True).str.replace(r"(%|mib|w|c|mhz)$", "", regex=True)
        if column_names.list_epoch_names([name]):
            text = text.str.replace(r"^\[?(\d+)/\d+\]?$", r"\1", regex=True)  # "3/30"
        text = self._normalize_separators(name, text.str.replace(r"^#(num|div/0)!$", "nan", regex=True))
        values = np.full(len(cells), np.nan)
        values[is_present] = pd.to_numeric(text, errors="coerce")
        for index in text[np.isnan(values[is_present]) & ~text.str.fullmatch(r"[+-]?nan")].index[:1]:
            raise RunFileError(
                f"line {self._get_line_number(index)} has {cells[index]!r:.40} for {name!r}, "
                "which is not a number."
            )
        return values, is_present

    def _get_line_number(self, index: object) -> int:
        return self._header_line + 1 + int(str(index))

    def _normalize_separators(self, name: str, text: pd.Series) -> pd.Series:
        """Remove thousands separators, and convert decimal commas to points.

        The decimal mark is the one that this column shows, or else the one that the file shows.
        """
        marked = text[text.str.contains(r"[.,]")]
        is_grouped = marked.str.fullmatch(_THOUSANDS_PATTERN % "[.,]")
        is_count = column_names.is_count(name)
        mark = _infer_decimal_mark(marked[~is_grouped].head(1000))
        if not mark and is_count and is_grouped.all() and not marked.str.contains(".", regex=False).any():
            mark = "."
        mark = mark or self._decimal_mark
        if not mark and is_count and is_grouped.all():
            return text.str.replace(r"[.,]", "", regex=True)
        if not mark and self._separator != ";":
            for index in marked[is_grouped & marked.str.contains(",")].index[:1]:
                raise AmbiguousNumberError(
                    f"line {self._get_line_number(index)} has {marked[index]!r} for {name!r}, whose comma "
                    "could mark decimals or thousands. Save the file with decimal points and no thousands "
                    "separator."
                )
        mark = mark or ("," if marked.str.contains(",").any() else ".")
        group_mark = "," if mark == "." else "."
        has_groups = text.str.fullmatch(_THOUSANDS_PATTERN % re.escape(group_mark) + rf"(\{mark}\d*)?")
        return text.mask(has_groups, text.str.replace(group_mark, "")).str.replace(",", ".")


class AmbiguousNumberError(RunFileError):
    """Raised for a number such as "2,500" in a file that does not show its decimal mark."""


def _infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that `cells` show, or None if all are ambiguous."""
    numbers = [cell.strip().partition(" ")[0] for cell in cells if len(cell) < 64]
    counts = {mark: sum(map(bool, map(rule.fullmatch, numbers))) for mark, rule in _DECIMAL_NUMBERS.items()}
    # A spreadsheet with decimal commas leaves the points in columns that it takes for text.
    return ("," if 2 * counts[","] >= counts["."] else ".") if any(counts.values()) else None


def _count_lines(data: bytes) -> int:
    """Count the lines of `data`.

    Raises:
        RunFileError: A line is longer than `MAX_LINE_BYTES`.
    """
    newline, start = b"\n" if b"\n" in data else b"\r", 0
    while len(data) - start > MAX_LINE_BYTES:
        if (end := data.rfind(newline, start, start + MAX_LINE_BYTES)) < 0:
            raise RunFileError(
                f"line {data.count(newline, 0, start) + 1} is longer than the limit of "
                f"{MAX_LINE_BYTES // 2**20} MiB, so the file is not a CSV log."
            )
        start = end + 1
    return data.count(newline) + (not data.endswith(newline))


def _is_last_row_cut(rows: list[list[str]]) -> bool:
    """Return whether the last of `rows`, which has no newline, was still being written."""
    if len(rows) < 2:
        return False
    *earlier_rows, last_row = rows[-50:]
    if len(last_row) != len(earlier_rows[-1]):
        return len(last_row) < len(earlier_rows[-1])
    last_cell = last_row[-1].strip()
    earlier_cells = [row[-1].strip() for row in earlier_rows]
    if re.fullmatch(r"[-+]?([\d.]+e[-+]?|\d*\.)|[-+]|\[[^\]]*|Not?( A\w{0,4})?|A\w{0,4}", last_cell):
        return last_cell not in earlier_cells
    if len(earlier_cells) < _MIN_UNIFORM_ROWS or last_cell[:1].isalpha():
        return False
    # A number is cut if it has fewer decimals, or less of its unit, than the column always has.
    *earlier_lengths, last_length = (len(c.lstrip("+-0123456789")) for c in (*earlier_cells, last_cell))
    margin = 0 if len(set(earlier_lengths)) == 1 else 4
    return last_length < min(earlier_lengths) - margin or (not last_cell and all(earlier_cells))


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), None) or [""]
    except csv.Error:
        return [""]
