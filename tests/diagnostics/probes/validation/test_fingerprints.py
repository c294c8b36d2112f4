"""Whether a single evaluation with no telling name is `val_loss`, if its dataset cannot be compared."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, WeightedRandomSampler

import wincore_nb as wc
from tests.diagnostics.probes.validation.test_validation_loss import get_note, get_values
from tests.diagnostics.probes.validation.test_validation_sets import (
    INPUTS,
    LABELS,
    AugmentedDataset,
    NoisyDataset,
    RangeDataset,
)
from tests.training import create_mlp, train_model
from wincore_nb.diagnostics.probes.validation import validation_sets
from wincore_nb.diagnostics.probes.validation.input_comparisons import _is_outside_slices
from wincore_nb.diagnostics.probes.validation.sample_hashes import measure_overlap

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TRAINING, COPY, HELD_OUT = (0, 40), (8, 32), (40, 72)


class SeededDataset(RangeDataset):
    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.start + index)
        return torch.randn(8, generator=generator), LABELS[self.start + index]


class StreamDataset(IterableDataset):
    def __init__(self, start, stop):
        self.start, self.stop = start, stop

    def __iter__(self):
        return ((INPUTS[index], LABELS[index]) for index in range(self.start, self.stop))


class DeviceDataset(Dataset):
    """Holds bfloat16 tensors, which NumPy cannot view on any device."""

    def __init__(self, inputs, labels, noise=0.0):
        self.inputs, self.labels, self.noise = inputs, labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        inputs = self.inputs[index].float()
        return inputs + self.noise * torch.randn_like(inputs), self.labels[index]


def evaluate_batches(model, batches, device="cpu"):
    model.eval()
    with torch.no_grad():
        pairs = [(F.cross_entropy(model(x.to(device)), y.to(device)).item(), len(y)) for x, y in batches]
    model.train()
    return sum(loss * size for loss, size in pairs) / sum(size for _, size in pairs)


def watch_batches(get_first, second, epoch_count=2, device="cpu"):
    """Train on the result of `get_first()` and evaluate `second`. Return the run and the loop's own means."""
    model, expected = create_mlp(device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with wc.watch(quiet=True) as run:
        for _ in range(epoch_count):
            train_model(model, optimizer, get_first(), device)
            expected.append(evaluate_batches(model, second, device))
    return run, expected


def watch_datasets(datasets, epoch_count=2, device="cpu", **options):
    loaders = DataLoader(datasets[0], 8, **options), DataLoader(datasets[1], 16)
    return watch_batches(lambda: loaders[0], loaders[1], epoch_count, device)


def assert_verdict(run, expected, bounds):
    if bounds == HELD_OUT:
        assert get_values(run) == pytest.approx(expected, rel=1e-5)
        assert not get_note(run)
    else:
        assert run.metric_frame().empty
        assert "are training samples" in get_note(run)


@pytest.mark.parametrize("bounds", [TRAINING, COPY, (0, 72), HELD_OUT])
@pytest.mark.parametrize("dataset_class", [RangeDataset, SeededDataset, StreamDataset])
def test_lazy_samples_are_identified(dataset_class, bounds):
    datasets = dataset_class(*TRAINING), dataset_class(*bounds)
    assert_verdict(*watch_datasets(datasets, shuffle=dataset_class is not StreamDataset), bounds)


@pytest.mark.parametrize("bounds", [COPY, HELD_OUT])
def test_single_evaluation_after_training_is_identified(bounds):
    assert_verdict(*watch_datasets((SeededDataset(*TRAINING), SeededDataset(*bounds)), 1), bounds)


@pytest.mark.parametrize("bounds", [TRAINING, HELD_OUT])
def test_sampling_with_replacement_is_not_chance(bounds):
    sampler = WeightedRandomSampler([1] * 40, 40, generator=torch.Generator().manual_seed(0))
    assert_verdict(*watch_datasets((RangeDataset(*TRAINING), RangeDataset(*bounds)), sampler=sampler), bounds)


@pytest.mark.parametrize("bounds", [COPY, HELD_OUT])
@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_device_tensors_are_identified(device, is_view, bounds):
    """Views are compared by their addresses, even with augmentation, and copies by their hashes."""
    inputs, labels = INPUTS.to(device, torch.bfloat16), LABELS.to(device)
    rows = [slice(*each) if is_view else list(range(*each)) for each in (TRAINING, bounds)]
    datasets = [DeviceDataset(inputs[each], labels[each], 0.01 * is_view) for each in rows]
    assert_verdict(*watch_datasets(datasets, device=device, shuffle=True), bounds)


@pytest.mark.parametrize("epoch_count", [1, 2])
def test_augmented_lazy_samples_are_not_guessed(epoch_count):
    run, expected = watch_datasets((NoisyDataset(*TRAINING), RangeDataset(*COPY)), epoch_count)
    assert not get_values(run)
    assert get_values(run, "dataset1_loss") == pytest.approx(expected)
    assert "run.log(val_loss=value)" in get_note(run)


@pytest.mark.parametrize("is_method", [False, True])
def test_data_module_names_its_loader(is_method):
    class DataModule:
        def __init__(self):
            self.valid_batches = DataLoader(NoisyDataset(*HELD_OUT), 16)

        def val_dataloader(self):
            return DataLoader(NoisyDataset(*HELD_OUT), 16)

    module, model = DataModule(), create_mlp()
    with wc.watch(quiet=True) as run:
        train_model(model, torch.optim.SGD(model.parameters(), 0.05), DataLoader(NoisyDataset(*TRAINING), 8))
        expected = evaluate_batches(model, module.val_dataloader() if is_method else module.valid_batches)
    assert_verdict(run, [expected], HELD_OUT)


def test_attribute_names_split_of_augmented_dataset():
    datasets = NoisyDataset(*TRAINING), NoisyDataset(*HELD_OUT)
    datasets[0].root, datasets[1].root = "test_data/train", "test_data/val"
    assert_verdict(*watch_datasets(datasets), HELD_OUT)


@pytest.mark.parametrize("create_items", [list, lambda rows: [f"{row}.png" for row in rows]])
def test_disjoint_identifiers_of_augmented_dataset_are_held_out(create_items):
    datasets = [AugmentedDataset(create_items, range(*each)) for each in (TRAINING, HELD_OUT)]
    assert_verdict(*watch_datasets(datasets), HELD_OUT)


def test_later_trials_keep_verdict_after_hash_limit(monkeypatch):
    monkeypatch.setattr(validation_sets, "_MAX_HASHED_BATCHES", 8)
    expected = []
    with wc.watch(quiet=True) as run:
        for seed in range(3):
            model = create_mlp(seed=seed)
            train_model(
                model, torch.optim.SGD(model.parameters(), 0.05), DataLoader(RangeDataset(*TRAINING), 8)
            )
            expected.append(evaluate_batches(model, DataLoader(RangeDataset(*HELD_OUT), 16)))
    assert get_values(run) == pytest.approx(expected)


@pytest.mark.parametrize("bounds", [TRAINING, COPY, HELD_OUT])
@pytest.mark.parametrize("loader_use", ["none", "training", "evaluation"])
@pytest.mark.parametrize("device", DEVICES)
def test_tensors_without_loader_are_identified(device, loader_use, bounds):
    def get_batches():
        if loader_use == "training":
            return DataLoader(TensorDataset(INPUTS[:40].clone(), LABELS[:40].clone()), 8, shuffle=True)
        return [(INPUTS[rows], LABELS[rows]) for rows in torch.randperm(40).split(8)]

    tensors = [each[slice(*bounds)].to(device, copy=True) for each in (INPUTS, LABELS)]
    batches = DataLoader(TensorDataset(*tensors), 16) if loader_use == "evaluation" else [tensors]
    assert_verdict(*watch_batches(get_batches, batches, 3, device), bounds)


class TransformedRangeDataset(RangeDataset):
    def __init__(self, bounds, transform):
        super().__init__(*bounds)
        self.transform = transform

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return self.transform(inputs), label


@pytest.mark.parametrize("is_lazy", [False, True])
def test_copy_with_other_preprocessing_is_not_val_loss(is_lazy):
    datasets = [
        TransformedRangeDataset((0, count), transform)
        if is_lazy
        else TensorDataset(transform(INPUTS[:count]), LABELS[:count].clone())
        for count, transform in ((40, torch.nn.LeakyReLU(0.1)), (24, torch.nn.LeakyReLU(0.2)))
    ]
    run, expected = watch_datasets(datasets)
    assert run.metric_frame().value.tolist() == get_values(run, "dataset1_loss") == pytest.approx(expected)
    assert "run.log(val_loss=value)" in get_note(run)


def test_equivalent_transforms_allow_comparison():
    datasets = [TransformedRangeDataset(each, torch.nn.LeakyReLU(0.1)) for each in (TRAINING, HELD_OUT)]
    assert_verdict(*watch_datasets(datasets), HELD_OUT)


def test_result_variable_names_augmented_dataset():
    model, loaders = create_mlp(), [DataLoader(NoisyDataset(*each), 8) for each in (TRAINING, HELD_OUT)]
    with wc.watch(quiet=True) as run:
        train_model(model, torch.optim.SGD(model.parameters(), 0.05), loaders[0])
        val_loss = evaluate_batches(model, loaders[1])
    assert_verdict(run, [val_loss], HELD_OUT)


def test_overlap_verdict_is_rarely_wrong():
    generator, wrong_count, decided_count = np.random.default_rng(0), 0, 0
    for _ in range(400):
        count, evaluated_count = generator.integers(100, 4000), generator.integers(16, 100)
        hashed_count, is_copy = generator.integers(16, count), bool(generator.integers(2))
        evaluated = generator.choice(count, evaluated_count, replace=False) + count * (not is_copy)
        verdict = measure_overlap(evaluated, np.arange(hashed_count)).is_copy(hashed_count / count)
        decided_count += verdict is not None
        wrong_count += verdict is (not is_copy)
    assert wrong_count <= 1 and decided_count > 300


def test_slices_are_never_held_out_from_their_own_epoch():
    generator, held_out_count = np.random.default_rng(0), 0
    for _ in range(400):
        stride, epoch_steps = generator.integers(2, 40), generator.integers(10, 200)
        rows = {step: stride * (step % epoch_steps) + np.arange(stride) for step in (*range(8), 16, 32, 64)}
        stop = stride * epoch_steps
        held_out_count += _is_outside_slices(stop + np.arange(50), rows, epoch_steps)
        assert not _is_outside_slices(np.arange(generator.integers(stop - stride), stop), rows, epoch_steps)
    assert held_out_count == 400
