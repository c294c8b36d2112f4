"""`train_eval_overlap`: its bugs, and the correct programs that resemble them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

import wincore_nb as wc
from tests.diagnostics.probes.data.programs import (
    CODES,
    assert_cause_is_reported,
    evaluate_model,
    train_classifier,
)
from tests.diagnostics.probes.silent_bug_programs import (
    create_classifier,
    create_samples,
    create_step,
    slice_batches,
    watch_issues,
)


def overlap_subsets(is_buggy, device):
    dataset = TensorDataset(*create_samples(400))
    loader = DataLoader(Subset(dataset, range(280 if is_buggy else 320, 400)), 32)  # fault
    model = train_classifier(DataLoader(Subset(dataset, range(320)), 32, shuffle=True), device=device)
    evaluate_model(model, loader, device)


def validate_on_training_dataset(is_buggy, device):
    datasets = [TensorDataset(*create_samples(seed=seed)) for seed in (0, 0 if is_buggy else 1)]
    val_loader = DataLoader(datasets[1], 32)  # fault
    evaluate_model(train_classifier(DataLoader(datasets[0], 32, True), device=device), val_loader, device)


def overlap_slices_sampled_with_replacement(is_buggy, device):
    inputs, labels = (tensor.to(device) for tensor in create_samples(400))
    x_train, x_test = inputs[:300], inputs[250 if is_buggy else 300 :]
    indices = torch.randint(300, (40, 32))
    model = train_classifier(((x_train[each], labels[each]) for each in indices), device=device)
    evaluate_model(model, [(x_test, labels[-len(x_test) :])], device)


def oversample_before_splitting(is_buggy, device):
    inputs, labels = create_samples(200)
    indices = torch.arange(200).repeat(3 if is_buggy else 1)  # fault
    indices = indices[torch.randperm(len(indices))]
    val_loader = DataLoader(TensorDataset(inputs[indices[:64]], labels[indices[:64]]), 32)
    indices = indices[64:] if is_buggy else indices[64:].repeat(3)
    loader = DataLoader(TensorDataset(inputs[indices], labels[indices]), 32, shuffle=True)
    evaluate_model(train_classifier(loader, device=device), val_loader, device)


def overlap_discrete_rows_without_eval_mode(is_buggy, device):
    rows, labels = torch.randint(2, (640, 10)).float().to(device), torch.randint(4, (640,)).to(device)
    x_test, row_count = rows[512:], 640 if is_buggy else 512  # fault
    model = nn.Sequential(nn.Linear(10, 4)).to(device)
    take_step = create_step(model)
    for _ in range(2):
        for indices in torch.randperm(row_count).split(32):
            take_step(rows[indices], labels[indices])
        with torch.no_grad():
            model(x_test).argmax(1)


def keep_overlapping_loaders_in_dict(is_buggy, device):
    datasets = [TensorDataset(*create_samples(seed=seed)) for seed in (0, 0 if is_buggy else 1)]
    loaders = {"train": DataLoader(datasets[0], 32, shuffle=True)}
    loaders["val"] = DataLoader(datasets[1], 32)  # fault
    evaluate_model(train_classifier(loaders["train"], device=device), loaders["val"], device)


def split_twice(is_buggy, device):
    dataset = TensorDataset(*create_samples(320))
    train_set, val_set = random_split(dataset, [288, 32])
    val_set = random_split(dataset, [288, 32])[1] if is_buggy else val_set  # fault
    loaders = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 32)
    evaluate_model(train_classifier(loaders[0], device=device), loaders[1], device)


@pytest.mark.parametrize(
    "program",
    [
        oversample_before_splitting,
        overlap_discrete_rows_without_eval_mode,
        keep_overlapping_loaders_in_dict,
        split_twice,
        overlap_subsets,
        validate_on_training_dataset,
        overlap_slices_sampled_with_replacement,
    ],
)
def test_bug_is_reported(program, device):
    assert_cause_is_reported(program, "train_eval_overlap", None, device)


def measure_training_accuracy():
    inputs, labels = create_samples(400)
    dataset = TensorDataset(inputs[:320], labels[:320])
    model = train_classifier(DataLoader(dataset, 32, shuffle=True))
    evaluate_model(model, DataLoader(dataset, 64))
    evaluate_model(model, [(inputs[:64], labels[:64]), (inputs[320:], labels[320:]), (inputs, labels)])


def train_on_repeated_rows():
    x_train, x_test = torch.randint(2, (2, 320, 8)).float()
    model = train_classifier(slice_batches(x_train, torch.randint(4, (320,))))
    evaluate_model(model, slice_batches(x_test, torch.randint(4, (320,))))


def measure_accuracy_on_part_of_augmented_training_set():
    class FlippedDataset(TensorDataset):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs.flip(0) if torch.rand(()) < 0.5 else inputs, label

    samples = create_samples()
    model = train_classifier(DataLoader(FlippedDataset(*samples), 32, shuffle=True))
    evaluate_model(model, DataLoader(Subset(TensorDataset(*samples), range(0, 256, 2)), 32))


def cross_validate():
    dataset = TensorDataset(*create_samples(192))
    for fold in range(3):
        indices = torch.arange(192).roll(64 * fold).tolist()
        val_loader = DataLoader(Subset(dataset, indices[:64]), 32)
        evaluate_model(train_classifier(DataLoader(Subset(dataset, indices[64:]), 32)), val_loader)


def validate_with_gradients_between_steps():
    (x_train, y_train), (x_val, y_val) = create_samples(640), create_samples(32, seed=1)
    model = create_classifier()
    take_step = create_step(model)
    for batch in slice_batches(x_train.clone(), y_train):
        F.cross_entropy(model(x_val), y_val)
        take_step(*batch)
    evaluate_model(model, [(x_val, y_val)])


def sample_both_splits_on_one_grid():
    x_train, x_test = torch.linspace(-1, 1, 20)[:, None], torch.linspace(-1, 1, 20)[:, None]
    labels = torch.randint(4, (2, 20))
    model = train_classifier([(x_train, labels[0])] * 10, nn.Sequential(nn.Linear(1, 4)))
    evaluate_model(model, [(x_test, labels[1])])


def forecast_series(series):
    windows, labels = series.unfold(0, 8, 1), torch.randint(4, (len(series) - 7,))
    x_train, x_test = windows[:640], windows[640:]
    evaluate_model(train_classifier(slice_batches(x_train, labels[:640])), [(x_test, labels[640:])])


def forecast_periodic_series():
    forecast_series(torch.randn(50).repeat(16))


def forecast_trend():
    forecast_series(torch.arange(800) / 400 + 0.02 * torch.randn(800))


@pytest.mark.parametrize(
    "program",
    [
        forecast_periodic_series,
        forecast_trend,
        sample_both_splits_on_one_grid,
        measure_training_accuracy,
        train_on_repeated_rows,
        cross_validate,
        measure_accuracy_on_part_of_augmented_training_set,
        validate_with_gradients_between_steps,
    ],
)
def test_correct_pattern_is_not_reported(program):
    assert watch_issues(program, CODES) == []


def test_checks_pass_and_leave_weights_and_random_state_unchanged():
    def train_and_get_state():
        overlap_subsets(False, "cpu")
        model = train_classifier(DataLoader(TensorDataset(*create_samples()), 32, shuffle=True))
        return model[0].weight.tolist(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    expected_state = train_and_get_state()
    with wc.watch(quiet=True) as run:
        assert train_and_get_state() == expected_state
    assert {check.code: check.status for check in run.checks if check.code in CODES} == dict.fromkeys(
        CODES, "passed"
    )
