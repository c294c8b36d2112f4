"""A resident dataset follows changes to the files that it was loaded from."""

import mmap
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import wincore_nb as wc
from tests.cache.file_datasets import READERS, define_dataset, write_sample
from wincore_nb.cache import DiskCache, instrumentation
from wincore_nb.tune import resident_loader

NUMERIC_READERS = [
    (extension, body.replace("return ", "return int(") + ")")
    for extension, body in READERS
    if "cache." not in body and "subprocess" not in body
]
needs_overwritable_maps = pytest.mark.skipif(sys.platform == "win32", reason="Windows locks mapped files")


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def create_loader(dataset):
    return wc.tune.ResidentLoader(DataLoader(dataset), "cpu")


def read_values(batches):
    return [int(batch) for batch in batches]


@pytest.mark.parametrize(("extension", "body"), NUMERIC_READERS)
def test_rewritten_file_is_read_within_and_after_the_epoch(extension, body):
    write_sample(extension, 0, 1), write_sample(extension, 1, 2)
    loader = create_loader(define_dataset(body))
    assert read_values(loader) == [1, 2] and "takes" in loader.reason
    tensors = loader.samples.tensors
    next(batches := iter(loader))
    assert loader.samples.tensors is tensors
    write_sample(extension, 1, 3)
    assert read_values(batches) == [3]
    write_sample(extension, 0, 4)
    assert read_values(loader) == [4, 3] and loader.samples.tensors[0].tolist() == [4, 3]


@pytest.mark.parametrize("row_count", [2, 999])
def test_listed_path_that_only_native_code_opens_is_checked(row_count):
    write_sample("txt", 0, 1), write_sample("txt", 1, 2)
    body = "return torch.from_file(size=1, dtype=torch.uint8, filename=self.paths[idx]) - ord('0')"
    dataset = define_dataset(body, f"paths=[f'data/{{n}}.txt' for n in range({row_count})]")
    loader = create_loader(Subset(dataset, [1, 0]))
    assert read_values(loader) == [2, 1] and "takes" in loader.reason
    write_sample("txt", 1, 3)
    assert read_values(loader) == [3, 1]


def test_file_behind_disk_cache_is_checked(tmp_path):
    write_sample("txt", 0, 1), write_sample("txt", 1, 2)
    with DiskCache(tmp_path / "cache", 2**20) as cache:
        loader = create_loader(define_dataset("return int(read_text(f'data/{idx}.txt'))", cache=cache))
        assert read_values(loader) == [1, 2] and "takes" in loader.reason
        for value in (3, 4):
            write_sample("txt", 0, value)
            assert read_values(loader) == [value, 2]


@needs_overwritable_maps
@pytest.mark.parametrize("is_array", [True, False])
def test_repeated_writes_through_memory_map_are_detected(is_array):
    writer = np.memmap("data/values.bin", np.uint8, "w+", shape=(2**17,))
    dataset = define_dataset("return int(self.values[idx + 99])")
    with open("data/values.bin", "rb") as file:
        raw_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    dataset.values = np.memmap("data/values.bin", np.uint8, "r") if is_array else raw_map
    loader = create_loader(dataset)
    for value in (1, 2):
        writer[100] = value  # only the first write to a page updates the file's timestamps
        assert read_values(loader) == [0, value] and "takes" in loader.reason


def test_environment_variable_is_checked(monkeypatch):
    loader = create_loader(define_dataset("return int(os.getenv('SAMPLE_OFFSET', 0)) + idx"))
    assert read_values(loader) == [0, 1]
    monkeypatch.setenv("SAMPLE_OFFSET", "5")
    assert read_values(loader) == [5, 6]


@pytest.mark.parametrize(
    ("body", "attributes", "expected_reason"),
    [
        ("return idx + int(time.time() < 0)", "", "it calls time()"),
        ("return idx + int(self.values[0])", "values=torch.zeros(100)", "cannot be checked for changes"),
    ],
)
def test_dataset_with_unverifiable_input_is_not_resident(monkeypatch, body, attributes, expected_reason):
    monkeypatch.setattr(resident_loader, "_MAX_HASHED_BYTES", 99)
    loader = create_loader(define_dataset(body, attributes))
    assert read_values(loader) == [0, 1] and expected_reason in loader.reason
    with pytest.raises(resident_loader.NotResidentError, match=expected_reason.removesuffix("()")):
        resident_loader.estimate_load_s(loader.loader, torch.device("cpu"))


def test_samples_that_depend_on_their_batch_are_not_resident():
    source = "Data.__getitems__ = lambda self, indices: [index - min(indices) for index in indices]"
    loader = wc.tune.ResidentLoader(DataLoader(define_dataset("return idx", source=source), 2), "cpu")
    assert next(iter(loader)).tolist() == [0, 1] and "depends on its batch" in loader.reason


def test_dataset_code_is_not_monitored_after_loading():
    dataset = define_dataset("return idx")
    create_loader(dataset).load_samples()
    assert sys.monitoring.get_local_events(instrumentation._tool_id, dataset.load_sample.__code__) == 0
