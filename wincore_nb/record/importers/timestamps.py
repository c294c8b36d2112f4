"""Parses a log's timestamps: Unix times, ISO dates, times of day, and dates as spreadsheets save them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from wincore_nb.record.format import RunFileError
from wincore_nb.record.schema import Array

_DAY_S = 86400
_MAX_UNIX_TIME_S = 1e11  # a larger number is in ms, us or ns
_TIME_OF_DAY = r"\d{1,2}:\d\d:\d\d(?:\.\d+)?"
_LOCAL_DATE = r"^(\d{1,2})[-./](\d{1,2})[-./](\d{4}|\d\d)\b,? *(.*)$"


def scale_unix_times(times: Array) -> Array:
    """Convert Unix times in seconds, milliseconds, microseconds or nanoseconds to seconds."""
    times = np.where(np.isfinite(times), times, np.nan)
    while (times > _MAX_UNIX_TIME_S).any():
        times = times / 1000
    return times


def parse_timestamps(cells: pd.Series) -> Array:
    """Convert text cells to seconds from an arbitrary origin. An empty cell gives NaN.

    Raises:
        RunFileError: A cell is not a timestamp, or the order of day and month is ambiguous.
    """
    seconds = np.full(len(cells), np.nan)
    is_present = (cells != "").to_numpy()
    if is_present.any():
        seconds[is_present] = _parse_present_cells(cells[is_present])
    for cell in cells[is_present & np.isnan(seconds)].head(1):
        raise RunFileError(
            f"{cell!r:.40} is not a timestamp. Use Unix time or a date such as 2025/06/13 00:27:52.195."
        )
    return seconds


def _parse_present_cells(cells: pd.Series) -> Array:
    cells = cells.str.replace(r"(?<=\d),(?=\d+$)", ".", regex=True)
    first_cell = cells.head(1)
    if first_cell.str.fullmatch(r"[\d.]+").all():
        return scale_unix_times(pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float))
    if first_cell.str.fullmatch(_TIME_OF_DAY).all():
        seconds = pd.to_timedelta(cells, errors="coerce").dt.total_seconds().to_numpy(dtype=float)
        passes_midnight = np.diff(seconds, prepend=seconds[0]) < -_DAY_S / 2
        return np.asarray(seconds + _DAY_S * np.cumsum(passes_midnight))
    if first_cell.str.fullmatch(_LOCAL_DATE).all():
        return _parse_local_dates(cells)
    return _parse_dates(cells.str.replace("/", "-"))


def _parse_dates(cells: pd.Series) -> Array:
    """Parse dates that start with the year or name the month."""
    times = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)
    if pd.isna(times.iloc[0]) and cells.head(1).str.match(r"(\d{4}-|.*[A-Za-z]{3}).*\d:\d\d").all():
        times = pd.to_datetime(cells, format="mixed", errors="coerce", utc=True)  # slower
    return np.asarray(
        (times.dt.as_unit("us") - pd.Timestamp("1970-01-01", tz="UTC")).dt.total_seconds(), dtype=float
    )


def _parse_local_dates(cells: pd.Series) -> Array:
    """Parse dates such as 01/02/2025, if the order of day and month is evident or does not matter."""
    first, second, year, time = (column for _, column in cells.str.extract(_LOCAL_DATE).fillna("").items())
    first, second = first.str.zfill(2), second.str.zfill(2)
    year = year.mask(year.str.len() == 2, "20" + year)
    readings = [
        _parse_dates((year + "-" + month + "-" + day + " " + time).str.strip())
        for month, day in ((first, second), (second, first))
    ]
    readings.sort(key=lambda seconds: int(np.isnan(seconds).sum()))
    if np.isnan(readings[1]).any() or np.allclose(np.diff(readings[0]), np.diff(readings[1])):
        return readings[0]
    shorter, longer = sorted(readings, key=lambda seconds: float(np.abs(np.diff(seconds)).max()))
    if np.abs(np.diff(shorter)).max() < _DAY_S <= np.abs(np.diff(longer)).max():
        return shorter  # a log passes midnight, and does not skip a month
    raise RunFileError(
        f"the timestamp {cells.iloc[0]!r:.40} is ambiguous, since it may start with the day or the month. "
        "Save dates with the year first, as in 2025/06/13 00:27:52."
    )
