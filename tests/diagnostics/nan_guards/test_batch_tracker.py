"""A NaN is traced to the dataset index of its sample, and never to a wrong one."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate

from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_ROW,
    Regressor,
    assert_origin,
    compute_log_loss,
    create_dataset,
    list_origin_issues,
    train_regressor,
    watch_with_guard,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "in_order": False}]
)
def test_shuffled_loader_gives_dataset_index(options):
    subset = Subset(create_dataset(torch.nan), range(5, 61))
    loader = DataLoader(subset, 8, shuffle=True, generator=torch.Generator().manual_seed(0), **options)
    model = Regressor()
    with watch_with_guard(on_nan="skip") as run:
        for _ in range(2):
            train_regressor(model, loader)
    issues = list_origin_issues(run)
    assert {issue.code for issue in issues} == {"input_nan"} and run.notes == []
    for issue in issues:
        assert issue.data["dataset_indices"] == [BAD_INDEX - 5]
        assert issue.data["source_dataset_indices"] == [BAD_INDEX]


def test_reordered_rows_give_no_wrong_dataset_index():
    def collate_sorted(samples):
        return default_collate(sorted(samples, key=lambda sample: sample[0][0]))

    with watch_with_guard() as run:
        train_regressor(Regressor(), DataLoader(create_dataset(-1), 8, collate_fn=collate_sorted))
    assert_origin(run, operator="sqrt", dataset_indices=None)
    model = Regressor()
    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(-1), 8), call_model=lambda x: model(x.flip(0)))
    assert_origin(run, operator="sqrt", samples=[7 - BAD_ROW], dataset_indices=None)


def test_reversing_collate_gives_no_wrong_dataset_index():
    loader = DataLoader(create_dataset(-1), 8, collate_fn=lambda samples: default_collate(samples[::-1]))
    with watch_with_guard() as run:
        train_regressor(Regressor(), loader)
    assert_origin(run, operator="sqrt", samples=[7 - BAD_ROW], dataset_indices=None)


def test_batch_sampler_of_arrays_gives_dataset_index():
    batches = np.random.default_rng(0).permutation(64).reshape(8, 8)
    with watch_with_guard() as run:
        train_regressor(Regressor(), DataLoader(create_dataset(-1), batch_sampler=batches))
    assert_origin(run, operator="sqrt", dataset_indices=[BAD_INDEX])


@pytest.mark.parametrize("index_type", ["tensor", "array", "slice"])
@pytest.mark.parametrize("faults", [(torch.nan, None), (0, None), (None, -1)])
def test_batch_selected_without_loader_gives_dataset_index(index_type, faults, device):
    features, targets = (each.to(device) for each in create_dataset(*faults).tensors)
    order = np.random.default_rng(0).permutation(64).reshape(8, 8)
    slices = [slice(start, start + 8) for start in range(0, 64, 8)]
    indices = {"tensor": torch.tensor(order, device=device), "array": order, "slice": slices}[index_type]
    with watch_with_guard() as run:
        batches = ((features[index], targets[index]) for index in indices)
        train_regressor(Regressor().to(device), batches, device, compute_log_loss)
    assert_origin(run, dataset_indices=[BAD_INDEX])


def test_index_into_schedule_is_not_a_dataset_index():
    model, schedule, (features, targets) = Regressor(), torch.ones(100, 1), create_dataset(-1).tensors
    with watch_with_guard() as run:
        batches = [(schedule[torch.arange(20, 28)] * features[32:40].clone(), targets[32:40])]
        train_regressor(model, batches)
    assert_origin(run, operator="sqrt", samples=[BAD_ROW], dataset_indices=None)
