"""`batches_not_shuffled`: its bugs, and the correct programs that resemble them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from tests.diagnostics.probes.data.programs import CODES, assert_cause_is_reported, train_classifier
from tests.diagnostics.probes.silent_bug_programs import (
    create_classifier,
    create_samples,
    create_step,
    slice_batches,
    watch_issues,
)
from wincore_nb.diagnostics.probes.data.label_patterns import is_sorted_by_class


def read_sorted_loader(is_buggy, device):
    inputs, labels = create_samples(2048)
    dataset = Subset(TensorDataset(inputs, labels), labels.argsort().tolist())
    loader = DataLoader(dataset, 32, shuffle=not is_buggy)  # fault
    train_classifier((batch for batch, _ in zip(loader, range(20), strict=False)), device=device)


def slice_sorted_tensors(is_buggy, device):
    inputs, labels = create_samples(256)
    order = labels.argsort() if is_buggy else torch.arange(256)
    train_classifier(slice_batches(inputs[order], labels[order]), device=device)


def omit_set_epoch(is_buggy, device):
    dataset = TensorDataset(*create_samples(128))
    sampler = DistributedSampler(dataset, num_replicas=2, rank=0)
    loader, take_step = (
        DataLoader(dataset, 16, sampler=sampler),
        create_step(create_classifier(device=device)),
    )
    next(iter(loader))
    for epoch in range(2):
        if not is_buggy:
            sampler.set_epoch(epoch)
        for inputs, labels in loader:  # fault
            take_step(inputs.to(device), labels.to(device))


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (read_sorted_loader, "sorted"),
        (slice_sorted_tensors, "sorted"),
        (omit_set_epoch, "set_epoch_missing"),
    ],
)
def test_bug_is_reported(program, cause, device):
    assert_cause_is_reported(program, "batches_not_shuffled", cause, device)


def train_on_full_sorted_batch():
    inputs, labels = create_samples()
    order = labels.argsort()
    sorted_inputs, sorted_labels = inputs[order], labels[order]
    train_classifier((sorted_inputs[:200].clone(), sorted_labels[:200]) for _ in range(20))


def test_full_sorted_batch_is_not_reported():
    assert watch_issues(train_on_full_sorted_batch, CODES) == []


@given(st.integers(0, 2**16), st.integers(2, 12), st.sampled_from([8, 32, 64]))
def test_shuffled_labels_are_never_sorted(seed, class_count, batch_size):
    generator = np.random.default_rng(seed)
    labels = generator.choice(class_count, (8, batch_size), p=generator.dirichlet([0.5] * class_count))
    assert not is_sorted_by_class(list(labels))
