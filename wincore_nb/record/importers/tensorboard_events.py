"""Reads the scalars of TensorBoard event files."""

from __future__ import annotations

import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google_crc32c import value as crc32c

from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.record.format import RunFileError
from wincore_nb.record.importers import column_names
from wincore_nb.record.importers.log_table import describe_resume
from wincore_nb.record.importers.series import LogSeries, TrainingLog, align_to_steps, find_surviving_points

_RECORD_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_POINT_FIELDS = 4  # step, value, wall time, session index


def read_event_files(files: list[Path]) -> TrainingLog:
    """Read the event files of one run, which has a file for each restart.

    Keras and `add_scalars` write training and validation to separate directories, whose names then become
    part of the series' names.

    Raises:
        ImportError: The tensorboard package is not installed.
        RunFileError: No file has a readable scalar.
    """
    root = Path(os.path.commonpath([file.parent for file in files]))
    notes = list[str]()
    series = {}
    for directory in dict.fromkeys(file.parent for file in files):
        for tag, one_series in _read_directory([f for f in files if f.parent == directory], notes).items():
            repeats_tag = set(column_names.split_words(tag)) < set(column_names.split_words(directory.name))
            name = tag if directory == root else directory.name if repeats_tag else f"{directory.name}/{tag}"
            series[name] = one_series
    if notes and not series:
        raise RunFileError("the file is not a TensorBoard event file, or its first record is damaged.")
    return TrainingLog({"": _align_series(series)}, notes)


def _read_directory(files: list[Path], notes: list[str]) -> dict[str, LogSeries]:
    """Read the files in order, and drop the points that a restart has replaced."""
    points, purge_steps = _read_points(files, notes)
    # `SummaryWriter(purge_step=N)` discards the points from step N on, in all earlier sessions.
    limits = np.minimum.accumulate([np.inf, *purge_steps[::-1]])[::-1][1:]
    series, replaced_steps = {}, []
    for tag, flat_points in points.items():
        steps, values, times, sessions = np.asarray(flat_points).reshape(-1, _POINT_FIELDS).T
        is_kept = steps < limits[sessions.astype(int)]
        is_kept &= find_surviving_points(steps, np.flatnonzero(np.diff(sessions)) + 1)
        replaced_steps.append(steps[~is_kept])
        if is_kept.any():
            series[tag] = LogSeries(steps, values, times, np.full(len(steps), np.nan)).select_rows(is_kept)
    if len(longest_replaced_steps := max(replaced_steps, key=len, default=np.empty(0))):
        notes.append(describe_resume(longest_replaced_steps.min(), len(longest_replaced_steps)))
    return series


def _read_points(files: list[Path], notes: list[str]) -> tuple[dict[str, array[float]], list[float]]:
    """Return each tag's points, and each session's purge step. A file or a START event begins a session."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise ImportError(
            f"Reading event files requires tensorboard: {format_pip_command('install tensorboard')}"
        ) from error
    points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    purge_steps: list[float] = []
    for file in files:
        session = len(purge_steps)
        purge_steps.append(np.inf)
        for record in _iterate_records(file.read_bytes()):
            if record is None:
                notes.append(f"The end of {file.name} is damaged, and was skipped.")
                break
            event = Event.FromString(record)
            values = event.summary.value[:]  # the container itself iterates slowly
            if not values and event.session_log.status == SessionLog.START:
                session = len(purge_steps)
                purge_steps.append(event.step)
            for value in values:
                number = value.simple_value
                if not (number or value.HasField("simple_value")):
                    tensor = value.tensor
                    if not value.HasField("tensor") or tensor.tensor_shape.dim or tensor.string_val:
                        continue
                    number = floats[0] if (floats := tensor.float_val) else float(make_ndarray(tensor))
                points[value.tag].fromlist([event.step, number, event.wall_time, session])
    return points, purge_steps


def _align_series(series: dict[str, LogSeries]) -> dict[str, LogSeries]:
    """Give each point its epoch, and move series that are indexed by epoch to the steps of the loss."""
    epoch = next((series.pop(name) for name in column_names.list_epoch_names(series)), None)
    losses = [one_series for name, one_series in series.items() if column_names.is_training_loss(name)]
    loss = max(losses, key=lambda one_series: len(one_series.steps), default=None)
    is_ultralytics = bool(column_names.list_loss_parts(series, "train"))  # its steps are epochs
    aligned = {}
    for name, one_series in series.items():
        steps = one_series.steps
        epochs = one_series.steps if is_ultralytics else one_series.epochs
        if loss and one_series is not loss and len(steps) > 1 and (np.diff(steps) == 1).all():
            indices = (np.searchsorted(loss.times, one_series.times, side="right") - 1).clip(0)
            if (np.diff(loss.steps[indices]) > 1).all():
                steps, epochs = loss.steps[indices], steps
        if epoch:
            epochs = align_to_steps(epoch, steps, forward_fill=True)[0]
        aligned[name] = one_series._replace(steps=steps, epochs=epochs)
    return aligned


def _iterate_records(data: bytes) -> Iterator[bytes | None]:
    """Yield each TFRecord, then None if the rest is corrupt.

    TensorBoard's own reader computes the checksums in pure Python, which is too slow for a million
    records.
    """
    offset, end = 0, len(data)
    while offset < end:
        start = offset + _RECORD_HEADER.size
        stop = start + _RECORD_HEADER.unpack_from(data, offset)[0] if start <= end else end
        offset = stop + _CHECKSUM.size
        record = data[start:stop]
        crc = crc32c(record)
        if (
            offset > end
            or _CHECKSUM.unpack_from(data, stop)[0] != ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
        ):
            yield None
            return
        yield record
