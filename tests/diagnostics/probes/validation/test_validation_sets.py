"""Which of several evaluated loaders is `val_loss`: training subsets, test sets and folds."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

import wincore_nb as wc
from tests.diagnostics.probes.validation.test_validation_loss import evaluate_model, get_note, get_values
from tests.training import create_loader, create_mlp, train_model
from wincore_nb._utils.serial_numbers import get_serial_number

INPUTS, LABELS = create_loader(72).dataset.tensors


class RangeDataset(Dataset):
    def __init__(self, start, stop):
        self.start, self.stop = start, stop

    def __len__(self):
        return self.stop - self.start

    def __getitem__(self, index):
        return INPUTS[self.start + index], LABELS[self.start + index]


class NoisyDataset(RangeDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.01 * torch.randn(8), label


def slice_dataset(start, stop):
    return TensorDataset(INPUTS[start:stop], LABELS[start:stop])


def create_training(seed=0):
    model = create_mlp(seed=seed)
    return model, torch.optim.SGD(model.parameters(), 0.05)


def create_sampled_loaders():
    dataset = RangeDataset(0, 72)
    samplers = SubsetRandomSampler(np.arange(40)), list(range(16)), SubsetRandomSampler(torch.arange(40, 72))
    return [DataLoader(dataset, 8, sampler=sampler) for sampler in samplers]


def create_subset_loaders():
    training, validation = torch.utils.data.random_split(RangeDataset(0, 72), [40, 32])
    return [DataLoader(each, 8) for each in (training, Subset(training, range(16)), validation)]


def create_shared_dataset_loaders():
    dataset = RangeDataset(0, 40)
    return DataLoader(dataset, 8, shuffle=True), DataLoader(dataset, 16), DataLoader(RangeDataset(40, 72), 8)


def create_list_loaders():
    training, validation = torch.utils.data.random_split(list(zip(INPUTS, LABELS, strict=True)), [40, 32])
    return [DataLoader(each, 8) for each in (training, Subset(training, range(16)), validation)]


def create_stream_loaders():
    class Stream(IterableDataset):
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return iter(zip(INPUTS[self.rows], LABELS[self.rows], strict=True))

    dataset = Stream(slice(40))
    return DataLoader(dataset, 8), DataLoader(dataset, 16), DataLoader(Stream(slice(40, 72)), 8)


def create_batch_sampler_loaders():
    dataset, batches = RangeDataset(0, 40), np.arange(40).reshape(5, 8).tolist()
    training = DataLoader(dataset, batch_sampler=batches)
    return training, DataLoader(dataset, 16), DataLoader(RangeDataset(40, 72), 8)


def create_concatenated_loaders():
    parts = [RangeDataset(start, start + 24) for start in (0, 24, 48)]
    return [DataLoader(each, 8) for each in (ConcatDataset(parts[:2]), parts[1], parts[2])]


# Each returns a training loader, another over training samples, and a validation loader.
LOADER_FACTORIES = {
    "shared dataset": create_shared_dataset_loaders,
    "samplers": create_sampled_loaders,
    "list": create_list_loaders,
    "stream": create_stream_loaders,
    "batch sampler": create_batch_sampler_loaders,
    "concatenated": create_concatenated_loaders,
    "subsets": create_subset_loaders,
    "shared tensor": lambda: [DataLoader(slice_dataset(*each), 8) for each in ((0, 40), (8, 24), (40, 72))],
    "copied dataset": lambda: [DataLoader(RangeDataset(*each), 8) for each in ((0, 40), (0, 40), (40, 72))],
}


@pytest.mark.parametrize("name", LOADER_FACTORIES)
def test_separate_loader_over_training_set_is_not_val_loss(name):
    (model, optimizer), loaders, expected = create_training(), LOADER_FACTORIES[name](), []
    with wc.watch(quiet=True) as run:
        for _ in range(3):
            train_model(model, optimizer, loaders[0])
            evaluate_model(model, loaders[1])
            expected.append(evaluate_model(model, loaders[2]))
    assert get_values(run) == pytest.approx(expected)
    assert not get_values(run, "val_loss_2")
    assert not get_note(run)


class AugmentedDataset(Dataset):
    """Holds a copy of some samples, or of what identifies them, and adds noise to each."""

    def __init__(self, create_items, indices):
        self.items, self.noise, self._indices = create_items(list(indices)), 0.01, indices

    def __len__(self):
        return len(self._indices)

    def __getitem__(self, index):
        return INPUTS[self._indices[index]] + self.noise * torch.randn(8), LABELS[self._indices[index]]


class TransformedDataset(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def list_paths(indices):
    return [(f"images/{index}.png", 0) for index in indices]


# Each returns a dataset of the samples at some indices, which shares no memory with another.
COPY_FACTORIES = {
    "tensors": lambda indices: TensorDataset(INPUTS[list(indices)], LABELS[list(indices)]),
    "list": lambda indices: [(INPUTS[index].clone(), LABELS[index]) for index in indices],
    "array": lambda indices: AugmentedDataset(lambda rows: INPUTS.numpy()[rows].reshape(-1, 2, 4), indices),
    "paths": lambda indices: AugmentedDataset(list_paths, indices),
    "table": lambda indices: AugmentedDataset(lambda rows: pd.DataFrame(list_paths(rows)), indices),
    "subset": lambda indices: TransformedDataset(Subset(AugmentedDataset(list_paths, range(72)), indices)),
}


@pytest.mark.parametrize("name", COPY_FACTORIES)
def test_copied_training_samples_are_not_val_loss(name):
    (model, optimizer), expected = create_training(), []
    loaders = [DataLoader(COPY_FACTORIES[name](range(*each)), 8) for each in ((40,), (5, 35, 2), (40, 72))]
    with wc.watch(quiet=True) as run:
        for epoch in range(3):
            train_model(model, optimizer, loaders[0])
            evaluate_model(model, loaders[1])
            if epoch:
                expected.append(evaluate_model(model, loaders[2]))
    assert run.metric_frame().value.tolist() == get_values(run) == pytest.approx(expected)
    assert not get_note(run)


def test_misleading_parameter_name_does_not_make_training_copy_val_loss():
    def validate(val_loader):
        return evaluate_model(model, val_loader)

    model, optimizer = create_training()
    loaders = [DataLoader(COPY_FACTORIES["tensors"](range(*each)), 8) for each in ((40,), (16,), (40, 72))]
    with wc.watch(quiet=True) as run:
        train_model(model, optimizer, loaders[0])
        losses = [validate(loaders[1]), validate(loaders[2])]
    assert get_values(run) == pytest.approx(losses[1:])


def test_rows_that_recur_by_chance_are_not_training_samples():
    (model, optimizer), generator = create_training(), torch.Generator().manual_seed(0)
    rows = [torch.randint(6, (count,), generator=generator) for count in (40, 24)]
    loaders = [DataLoader(TensorDataset(INPUTS[each], LABELS[each]), 8) for each in rows]
    with wc.watch(quiet=True) as run:
        train_model(model, optimizer, loaders[0])
        expected = evaluate_model(model, loaders[1])
    assert get_values(run) == pytest.approx([expected])


def test_loaders_that_cannot_be_told_apart_have_no_val_loss():
    (model, optimizer), expected = create_training(), []
    loaders = [DataLoader(NoisyDataset(*each), 8) for each in ((0, 40), (0, 16), (40, 72))]
    with wc.watch(quiet=True) as run:
        for _ in range(2):
            train_model(model, optimizer, loaders[0])
            expected.append([evaluate_model(model, each) for each in loaders[1:]])
    assert np.allclose(
        [get_values(run, "dataset1_loss"), get_values(run, "dataset2_loss")], np.transpose(expected)
    )
    assert not get_values(run)
    assert "dataset1_loss" in get_note(run)


def test_dataset_variable_names_its_loader():
    (model, optimizer), val_dataset = create_training(), RangeDataset(40, 72)
    with wc.watch(quiet=True) as run:
        train_model(model, optimizer, DataLoader(RangeDataset(0, 40), 8))
        evaluate_model(model, DataLoader(RangeDataset(0, 16), 8))
        expected = evaluate_model(model, DataLoader(val_dataset, 8))
    assert get_values(run) == pytest.approx([expected])


def test_training_tensor_is_not_validation_data_when_batches_are_copies():
    (model, optimizer), expected = create_training(), []
    train_labels, held_out_labels = LABELS[:40].clone(), LABELS[40:].clone()
    with wc.watch(quiet=True) as run:
        for _ in range(3):
            train_model(
                model, optimizer, [(INPUTS[rows], train_labels[rows]) for rows in torch.randperm(40).split(8)]
            )
            evaluate_model(model, [(INPUTS[:40], train_labels)])
            expected.append(evaluate_model(model, [(INPUTS[40:], held_out_labels)]))
    assert get_values(run) == pytest.approx(expected)


def test_dict_keys_name_loaders_and_single_batch_stays_out_of_val_loss():
    (model, optimizer), expected = create_training(), []
    ranges = {"train": (0, 40), "train_eval": (0, 16), "val": (40, 72)}
    loaders = {name: DataLoader(RangeDataset(*bounds), 8) for name, bounds in ranges.items()}
    with wc.watch(quiet=True) as run:
        for _ in range(2):
            train_model(model, optimizer, loaders["train"])
            evaluate_model(model, loaders["train_eval"])
            expected.append(evaluate_model(model, loaders["val"]))
        train_model(model, optimizer, loaders["train"])
        evaluate_model(model, [next(iter(loaders["val"]))])
    assert get_values(run) == pytest.approx(expected)


def test_note_if_only_training_samples_are_evaluated():
    model, optimizer = create_training()
    train_eval_loader = DataLoader(RangeDataset(0, 16), 8)
    with wc.watch(quiet=True) as run:
        train_model(model, optimizer, DataLoader(RangeDataset(0, 40), 8))
        evaluate_model(model, train_eval_loader)
    assert not get_values(run)
    assert "training samples" in get_note(run)


def test_validation_set_is_val_loss_even_if_test_set_is_evaluated_first():
    (model, optimizer), expected = create_training(), []
    val_loader, test_loader = DataLoader(RangeDataset(40, 56), 8), DataLoader(RangeDataset(56, 72), 8)
    with wc.watch(quiet=True) as run:
        for _ in range(2):
            train_model(model, optimizer, create_loader(40))
            expected.append((evaluate_model(model, test_loader), evaluate_model(model, val_loader)))
    assert np.allclose(list(zip(get_values(run, "val_loss_2"), get_values(run), strict=True)), expected)


@pytest.mark.parametrize("create_dataset", [RangeDataset, slice_dataset])
def test_final_test_set_of_equal_size_stays_out_of_val_loss(create_dataset):
    (model, optimizer), expected = create_training(), []
    loaders = [DataLoader(create_dataset(*each), 8) for each in ((0, 40), (40, 56), (56, 72))]
    with wc.watch(quiet=True) as run:
        for epoch in range(3):
            train_model(model, optimizer, loaders[0])
            if epoch < 2:
                expected.append(evaluate_model(model, loaders[1]))
        test_loss = evaluate_model(model, loaders[2])
    assert get_values(run) == pytest.approx(expected)
    assert get_values(run, "val_loss_2") == pytest.approx([test_loss])


@pytest.mark.parametrize("create_dataset", [RangeDataset, slice_dataset])
def test_validation_set_that_is_rebuilt_for_each_pass_is_one_curve(create_dataset):
    (model, optimizer), expected = create_training(), []
    with wc.watch(quiet=True) as run:
        for _ in range(6):
            train_model(model, optimizer, DataLoader(create_dataset(0, 40), 8))
            expected.append(evaluate_model(model, DataLoader(create_dataset(40, 72), 8)))
    assert get_values(run) == pytest.approx(expected)


def test_folds_with_new_loaders_lose_no_pass():
    dataset, expected = RangeDataset(0, 72), []

    def train_fold(indices):
        model, optimizer = create_training()
        training = DataLoader(Subset(dataset, np.setdiff1d(np.arange(72), indices)), 16)
        for _ in range(2):
            train_model(model, optimizer, training)
            expected.append(evaluate_model(model, DataLoader(Subset(dataset, indices), 8)))

    with wc.watch(quiet=True) as run:
        for indices in np.split(np.arange(72), 6):
            train_fold(indices)
    assert get_values(run) == pytest.approx(expected)
    assert len(run.trials) == 6


def test_folds_that_swap_two_loaders():
    loaders, expected = [DataLoader(slice_dataset(start, start + 36), 8) for start in (0, 36)], []
    with wc.watch(quiet=True) as run:
        for fold in range(2):
            model, optimizer = create_training(fold)
            train_model(model, optimizer, loaders[fold])
            expected.append(evaluate_model(model, loaders[1 - fold]))
    assert get_values(run) == pytest.approx(expected)


@pytest.mark.parametrize("create_object", [list, set])
def test_serial_number_is_stable_and_never_reused(create_object):
    value = create_object()
    assert get_serial_number(value) == get_serial_number(value)
    assert len({get_serial_number(create_object()) for _ in range(100)}) == 100


def test_metrics_take_epoch_from_loop_variable_without_loader():
    model, optimizer = create_training()
    with wc.watch(quiet=True) as run:
        for epoch in range(1, 4):
            train_model(model, optimizer, [(INPUTS[:40], LABELS[:40])])
            evaluate_model(model, [(INPUTS[40:], LABELS[40:])])
            run.log(accuracy=epoch)
        run.log(test_accuracy=1)
    assert run.get_best("accuracy").epoch == 3
    assert run.get_best().epoch == 1 + np.argmin(get_values(run))
    assert run.get_best("test_accuracy").epoch == 3
