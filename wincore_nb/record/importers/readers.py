"""Detects the format of a log, and passes it to the reader for that format."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import numpy as np

from wincore_nb._utils.encoding import read_text
from wincore_nb.record.format import RunFileError
from wincore_nb.record.importers import column_names, json_log, nvidia_smi
from wincore_nb.record.importers.csv_table import CsvTable
from wincore_nb.record.importers.log_table import LogColumn, LogTable, convert_table
from wincore_nb.record.importers.series import build_training_entries
from wincore_nb.record.importers.tensorboard_events import read_event_files
from wincore_nb.record.importers.timestamps import parse_timestamps
from wincore_nb.record.metric_names import infer_mode
from wincore_nb.record.schema import Entry

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_entries(files: list[Path], loss: str | None) -> tuple[str, list[Entry]]:
    """Return the name of the log's format, and its entries."""
    file = files[0]
    if "tfevents" in file.name:
        return "TensorBoard", build_training_entries(read_event_files(files), loss)
    if (text := read_text(file)) is None:
        raise RunFileError("the file is not text. Save it as CSV in UTF-8.")
    if not text.strip():
        raise RunFileError("the file is empty.")
    if file.suffix.lower() in _JSON_SUFFIXES or json_log.starts_like_json(text):
        source = "Trainer" if '"log_history"' in text else "JSON"
        table, config = json_log.read_json_table(text)
    else:
        csv_table = CsvTable(nvidia_smi.convert_dmon_to_csv(text) or text, loss)
        if loss is None and nvidia_smi.is_smi_header(csv_table.names):
            return "nvidia-smi", nvidia_smi.build_entries(csv_table, has_crlf="\r\n" in text)
        source, table, config = "CSV", _read_csv_columns(csv_table), {}
    if loss is None:
        _name_downloaded_value(table, file)
    log = convert_table(table, loss)
    log.config = config
    return source, build_training_entries(log, loss)


def _read_csv_columns(csv_table: CsvTable) -> LogTable:
    table = LogTable({}, notes=csv_table.notes)
    for name in csv_table.names:
        if column_names.is_label(name):
            texts = csv_table.get_strings(name).to_numpy(dtype=object)
            destination, values, is_present = table.labels, texts, texts != ""
        elif csv_table.is_numeric(name):
            destination = table.columns
            (values, is_present) = csv_table.parse_column(name)
        elif column_names.list_time_names([name]):
            destination = table.columns
            values = np.full(csv_table.row_count, np.nan)
            with contextlib.suppress(RunFileError):  # a training log is usable without its times
                values = parse_timestamps(csv_table.get_strings(name))
            is_present = ~np.isnan(values)
        else:
            if column_names.list_epoch_names([name]) or (infer_mode(name) and not column_names.is_loss(name)):
                table.notes.append(f"The {name!r} column has text that is not a number, and was ignored.")
            continue
        if is_present.any():
            destination[name] = LogColumn(np.flatnonzero(is_present), values[is_present])
    return table


def _name_downloaded_value(table: LogTable, file: Path) -> None:
    """Name the "Value" column of a chart that was downloaded from TensorBoard, which omits its tag."""
    names = {column_names.split_words(name): name for name in table.columns}
    if table.labels or names.keys() != {("wall", "time"), ("step",), ("value",)}:
        return
    if match := re.search(r"[-_]tag[-_](.+)", file.stem):
        name = match[1]
    else:
        name = "loss"
        table.notes.append("The file does not name its 'Value' column, which was read as the training loss.")
    table.columns[name] = table.columns.pop(names["value",])
