"""A write to large data is undone, or refused before it happens."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.experiment.test_write_guard import load_c_library, truncate_in_c
from wincore_nb.experiment import array_backup, native_writers
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.experiment.write_guard import guard_writes
from wincore_nb.experiment.write_scope import WriteBlockedError


@pytest.mark.parametrize("chunk_bytes", [1, 16, 100, 2**22])
@pytest.mark.parametrize(
    "array",
    [
        np.arange(24.0).reshape(2, 3, 4).T,
        np.arange(24).astype(object),
        np.arange(24).astype("U3"),
        torch.arange(24).view(4, 6)[:, ::2],
        torch.arange(24).bfloat16(),
    ],
)
def test_write_to_any_element_is_undone(monkeypatch, array, chunk_bytes):
    monkeypatch.setattr(array_backup, "_CHUNK_BYTES", chunk_bytes)
    expected, backup = array.tolist(), array_backup.ArrayBackup([np.zeros(3), array])
    for index in np.ndindex(array.shape):
        array[index] = 99
        backup.restore_arrays()
        assert array.tolist() == expected


def test_arrays_over_the_backup_limit_are_refused(monkeypatch):
    monkeypatch.setattr(array_backup, "_MAX_BACKUP_BYTES", 31)
    with pytest.raises(ExperimentError, match="mode='r'"):
        array_backup.ArrayBackup([np.zeros(4)])


@pytest.mark.slow
def test_native_call_is_refused_before_it_writes_a_file_without_backup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(array_backup, "_MAX_BACKUP_BYTES", 2)
    Path("old.npy").write_text("old")
    with pytest.raises(WriteBlockedError, match=r"old\.npy.*cannot be backed up"), guard_writes():
        truncate_in_c()
    assert Path("old.npy").read_text() == "old"


@pytest.mark.slow
def test_large_read_only_file_needs_no_backup(tmp_path, monkeypatch):
    monkeypatch.setattr(array_backup, "_MAX_BACKUP_BYTES", 2)
    monkeypatch.setattr(native_writers, "_MAX_READ_ONLY_BACKUP_BYTES", 2)
    (path := tmp_path / "data.bin").write_text("data")
    path.chmod(0o444)

    def measure_path(library, path):
        return library.strlen(path)

    library = load_c_library()
    with guard_writes():
        assert measure_path(library, os.fsencode(path)) == len(os.fsencode(path))
