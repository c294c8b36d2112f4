"""A resident dataset yields exactly the batches of its DataLoader."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler

import wincore_nb as wc
from tests.tune.cells import DEFINITIONS, INLINE, create_cell, paste_code, tune_cell
from tests.tune.loops import build_namespace
from wincore_nb import hardware
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.tune import resident_loader


class Records(Dataset):
    def __init__(self, transform=lambda x: x):
        self.rows, self.scale, self.transform = np.arange(46.0).reshape(23, 2), 1, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.transform(self.rows[index] * self.scale), "labels": (index % 3, index / 2)}


ROWS = TensorDataset(torch.arange(46.0).view(23, 2), torch.arange(23))
DATASETS = [ROWS, Subset(Subset(ROWS, range(2, 22)), [5, 1, 1, 19, 7]), Records()]


def load_epochs(loader):
    """Return the batches of two epochs, and the next random number."""
    torch.manual_seed(0)
    return [list(loader) for _ in range(2)], torch.rand(1)


@settings(max_examples=25)
@given(st.sampled_from(DATASETS), st.integers(1, 9), st.booleans(), st.sampled_from([0, 1, 2, 3]))
def test_batches_and_random_stream_equal_those_of_the_loader(dataset, batch_size, drop_last, order_index):
    def create_loader():
        order = [
            {},
            {"shuffle": True},
            {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
            {"sampler": WeightedRandomSampler([1.0] * len(dataset), 11)},
        ][order_index]
        return DataLoader(dataset, batch_size, drop_last=drop_last, **order)

    resident = wc.tune.ResidentLoader(create_loader(), "cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resident_loader, "_BATCHES_PER_TRANSFER", 4)
        torch.testing.assert_close(load_epochs(resident), load_epochs(create_loader()), rtol=0, atol=0)
    assert "takes" in resident.reason and len(resident) == len(create_loader())


def test_changed_dataset_is_loaded_again_and_modified_batch_is_not_stored(device):
    resident = wc.tune.ResidentLoader(DataLoader(Records(), 23), device)
    first = next(iter(resident))["x"]
    expected = first.clone()
    first.zero_()
    assert next(iter(resident))["x"].equal(expected) and expected.device.type == torch.device(device).type
    resident.dataset.scale = 2
    assert next(iter(resident))["x"].equal(2 * expected)


@pytest.mark.parametrize(
    ("dataset", "options", "expected_reason"),
    [
        (Records(lambda x: x + torch.rand(1).item()), {}, "draws random numbers"),
        (Records(lambda x: x + torch.rand(1).item() if x[0] > 40 else x), {}, "draws random numbers"),
        (Records(lambda x: x[: 1 + (x[0] > 40)]), {"batch_size": 1}, "differ in shape"),
        (Records(str), {}, "other than plain tensors"),
        (ROWS, {"collate_fn": lambda rows: rows[0]}, "collate_fn"),
        (ROWS, {"sampler": [3, 2, 1]}, "own sampler"),
    ],
    ids=["augmentation", "rare_augmentation", "shapes", "strings", "collate_fn", "sampler"],
)
def test_other_datasets_are_read_through_the_loader(dataset, options, expected_reason):
    loader = DataLoader(dataset, **{"batch_size": 4, **options})
    resident = wc.tune.ResidentLoader(loader, "cpu")
    torch.testing.assert_close(list_tensors(load_epochs(resident)), list_tensors(load_epochs(loader)))
    assert expected_reason in resident.reason


def test_unseeded_generator_and_oversized_dataset_are_not_resident(monkeypatch):
    noisy = wc.tune.ResidentLoader(DataLoader(Records(lambda x: x + np.random.default_rng().random())), "cpu")
    noisy.load_samples()
    monkeypatch.setattr(hardware, "get_ram_bytes", lambda: (0, 1000))
    large = wc.tune.ResidentLoader(DataLoader(ROWS), "cpu")
    large.load_samples()
    assert "differs each time" in noisy.reason and "quarter of the free memory" in large.reason
    with pytest.raises(TypeError, match="must be a DataLoader, got list"):
        wc.tune.ResidentLoader([], "cpu")


@pytest.mark.slow
def test_resident_dataset_replaces_workers_and_preserves_losses():
    slow_loader = """
import sys

class SlowDataset(TensorDataset):
    def __getitem__(self, index):
        sys.modules["tests.tune.loops"].advance_clock(50)  # a reference to the clock would count as an input
        return super().__getitem__(index)

batches = DataLoader(SlowDataset(X, Y), 4, shuffle=True)
"""
    report = tune_cell(INLINE, build_namespace(DEFINITIONS + slow_loader), ["resident", "workers"])
    assert report.code.endswith('batches = wc.tune.ResidentLoader(batches, "cpu")')
    assert report.speedup.ratio > 3 and "unnecessary" in report["workers"].reason
    losses = []
    for source in (INLINE, paste_code(INLINE, report)):
        create_cell(source, variables := build_namespace(DEFINITIONS + slow_loader))()
        losses.append(variables["losses"])
    assert losses[0] == losses[1]


def test_change_in_the_last_row_of_a_large_dataset_is_loaded():
    rows = np.zeros((5, 2**20), np.float32)
    loader = wc.tune.ResidentLoader(DataLoader(Subset(Records(), range(5)), 5), "cpu")
    loader.dataset.dataset.rows = rows
    next(iter(loader))
    rows[-1, -1] = 1
    assert any(tensor.ndim == 2 and tensor[-1, -1] == 1 for tensor in list_tensors(next(iter(loader))))
