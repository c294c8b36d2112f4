"""Tests the cache from which a long run opens."""

import json
import shutil

import numpy as np
import pytest

import wincore_nb as wc
from tests.training import create_step_rows, train_new_model
from tests.views.test_dashboard import create_validated_run
from wincore_nb import hardware
from wincore_nb.diagnostics.runs import run_cache
from wincore_nb.record.format import BlockEncoder
from wincore_nb.record.reader import RunFileReader
from wincore_nb.views.dashboard import FINAL_POINTS, build_dashboard


@pytest.fixture(autouse=True)
def cache_every_run(monkeypatch):
    monkeypatch.setattr(run_cache, "MIN_CACHED_FILE_BYTES", 0)


def create_run_with_nan():
    loss = np.linspace(2, 1, 500)
    loss[400] = np.nan
    return create_validated_run(loss, [1, 0.5, 0.7, 1.5, 2])


def create_sweep():
    with wc.watch(quiet=True, config={"layers": [1, 2]}) as run:
        for index in range(3):
            train_new_model()
            run.log(val_loss=3 - index)
    return run


def describe_run(run):
    steps = run.step_index.read_range([("steps", run.optimizers[0])], 2, 5, 10).popitem()[1].mean("loss")
    frame = build_dashboard(run, FINAL_POINTS).encode_frame()
    return repr(run.status()), run.config, run.get_best(), run.to_frame().to_csv(), steps.tolist(), frame


@pytest.mark.slow
@pytest.mark.parametrize("create_run", [create_run_with_nan, create_sweep])
def test_cached_run_equals_run_read_from_file(create_run, monkeypatch):
    directory = create_run().path
    cache = directory / "rank0.cache.npz"
    assert cache.exists()
    cached_at_close = wc.load_run(directory)
    cache.unlink()
    expected = describe_run(wc.load_run(directory))
    monkeypatch.delattr(RunFileReader, "read_new_entries")
    assert describe_run(wc.load_run(directory)) == expected
    assert (
        describe_run(cached_at_close)[1:] == expected[1:]
        and cached_at_close.issues == wc.load_run(directory).issues
    )


def test_cache_is_ignored_after_run_file_changes():
    directory = wc.load_run(create_run_with_nan().path).path
    with (directory / "rank0.wcr").open("ab") as file:
        file.write(BlockEncoder().encode_block([create_step_rows(500, 10, loss=1.0)]))
    assert wc.load_run(directory).status().steps == 510


def test_damaged_cache_or_unlisted_class_is_ignored():
    directory = wc.load_run(create_run_with_nan().path).path
    file, cache = directory / "rank0.wcr", directory / "rank0.cache.npz"
    with np.load(cache) as arrays:
        key = arrays["key"]
    np.savez(
        cache, key=key, content=np.frombuffer(json.dumps(["RunWriter", ["dict", []]]).encode(), np.uint8)
    )
    assert run_cache.load_run_cache(file) is None
    shutil.copy(file, cache)
    assert run_cache.load_run_cache(file) is None and wc.load_run(directory).status().steps == 500


def test_killed_run_with_truncated_block_opens_from_cache(monkeypatch):
    file = create_run_with_nan().path / "rank0.wcr"
    file.write_bytes(file.read_bytes()[:-20])  # inside the block of the end event
    monkeypatch.setattr(hardware, "is_process_running", lambda process: False)
    first = wc.load_run(file)
    assert first.status().state == "unfinished" and "damaged" in first.notes[-1]
    expected = describe_run(first), first.notes, first.issues
    monkeypatch.delattr(RunFileReader, "read_new_entries")
    second = wc.load_run(file)
    assert (describe_run(second), second.notes, second.issues) == expected
