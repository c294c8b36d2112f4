"""`labels_degenerate`: its bugs, and the correct programs that resemble them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.diagnostics.probes.data.programs import CODES, assert_cause_is_reported, train_classifier
from tests.diagnostics.probes.silent_bug_programs import (
    create_classifier,
    create_samples,
    slice_batches,
    watch_issues,
)


def truncate_labels(is_buggy, device):
    inputs, labels = create_samples()
    labels = (labels / 255).long() if is_buggy else labels
    train_classifier(DataLoader(TensorDataset(inputs, labels), 32), device=device)


def take_argmax_of_one_column(is_buggy, device):
    loader = DataLoader(TensorDataset(*create_samples()), 32, shuffle=True)
    train_classifier(((x, y[:, None].argmax(1) if is_buggy else y) for x, y in loader), device=device)


def ignore_all_labels(is_buggy, device):
    inputs, labels = create_samples()
    labels[:: 1 if is_buggy else 2] = -100
    train_classifier(slice_batches(inputs, labels), device=device)


def leave_labels_unshifted(is_buggy, device):
    def compute_loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())  # fault

    batches = [(t[:, :-1], t[:, :-1] if is_buggy else t[:, 1:]) for t in torch.randint(9, (4, 8, 7))]
    train_classifier(batches, nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), compute_loss, device)


def leak_target_into_features(is_buggy, device):
    inputs, labels = create_samples()
    if is_buggy:
        inputs[:, 5] = (labels - 1.5) / 1.1
    train_classifier(slice_batches(inputs, labels), device=device)


class LanguageModel(nn.Module):
    """Computes its own loss, so its arguments include the labels."""

    def __init__(self, shifts_embeddings=False):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(9, 4), nn.Embedding(16, 4), nn.Linear(4, 9)
        self.shifts_embeddings = shifts_embeddings

    def forward(self, tokens, labels):
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        hidden = self.tokens(tokens) + self.positions(positions)
        if self.shifts_embeddings:
            hidden = F.pad(hidden[:, :-1], (0, 0, 1, 0))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def minimize_loss(parameters, compute_loss, batches):
    optimizer = torch.optim.SGD(parameters, 0.01)
    for batch in batches:
        optimizer.zero_grad()
        compute_loss(batch).backward()
        optimizer.step()


def pass_unshifted_labels_to_model(is_buggy, device):
    model, batches = LanguageModel().to(device), torch.randint(9, (4, 8, 7)).to(device)
    minimize_loss(
        model.parameters(), lambda t: model(t[:, :-1], t[:, :-1] if is_buggy else t[:, 1:]), batches
    )


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (truncate_labels, "constant"),
        (take_argmax_of_one_column, "constant"),
        (ignore_all_labels, "all_ignored"),
        (leave_labels_unshifted, "equal_to_tokens"),
        (pass_unshifted_labels_to_model, "equal_to_tokens"),
        (leak_target_into_features, "equal_to_feature"),
    ],
)
def test_bug_is_reported(program, cause, device):
    assert_cause_is_reported(program, "labels_degenerate", cause, device)


def train_on_rare_class():
    inputs, labels = torch.randn(1024, 8), torch.zeros(1024, dtype=torch.long)
    labels[[700, 900]] = 1
    train_classifier(DataLoader(TensorDataset(inputs, labels), 32))
    train_classifier(slice_batches(inputs, labels))


def train_with_info_nce():
    def compute_loss(queries, keys):
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ torch.randn(4, 9)], 1) / 0.2
        return F.cross_entropy(logits, torch.zeros(32, dtype=torch.long))

    train_classifier([(torch.randn(32, 8), torch.randn(32, 4)) for _ in range(10)], None, compute_loss)


def train_discriminator():
    model = nn.Sequential(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(torch.randn(64, 8)), torch.ones(64, 1)).backward()
        F.binary_cross_entropy_with_logits(model(torch.randn(64, 8)), torch.zeros(64, 1)).backward()
        optimizer.step()


def train_autoencoder():
    train_classifier([(x, x) for x in torch.randn(10, 32, 8)], nn.Sequential(nn.Linear(8, 8)), F.mse_loss)


def shift_embeddings_inside_model():
    model = LanguageModel(shifts_embeddings=True)
    minimize_loss(model.parameters(), lambda tokens: model(tokens, tokens), torch.randint(9, (4, 8, 7)))


def shift_tokens_inside_model():
    class ShiftingModel(LanguageModel):
        def forward(self, tokens):
            return super().forward(F.pad(tokens[:, :-1], (1, 0)), tokens)

    model = ShiftingModel()
    minimize_loss(model.parameters(), model, torch.randint(9, (4, 8, 7)))


def condition_generator_on_class():
    model = nn.Sequential(nn.Embedding(4, 8), create_classifier())
    train_classifier([(labels, labels) for labels in torch.randint(4, (8, 32))], model)


def rank_positive_candidate_first():
    model = nn.Sequential(nn.Linear(8, 1), nn.Flatten())
    train_classifier([(x, torch.zeros(32, dtype=torch.long)) for x in torch.randn(10, 32, 5, 8)], model)


def optimize_input_for_one_class():
    model, offset = create_classifier().requires_grad_(False), nn.Parameter(torch.zeros(8))
    labels = torch.full((32,), 2)
    minimize_loss([offset], lambda x: F.cross_entropy(model(x + offset), labels), torch.randn(10, 32, 8))


def fit_zero_boundary_condition():
    model, loader = create_classifier(), DataLoader(TensorDataset(torch.rand(320, 8)), 32)
    minimize_loss(model.parameters(), lambda batch: F.mse_loss(model(batch[0]), torch.zeros(32, 4)), loader)


@pytest.mark.parametrize(
    "program",
    [
        train_on_rare_class,
        train_with_info_nce,
        train_discriminator,
        train_autoencoder,
        fit_zero_boundary_condition,
        shift_embeddings_inside_model,
        shift_tokens_inside_model,
        condition_generator_on_class,
        rank_positive_candidate_first,
        optimize_input_for_one_class,
    ],
)
def test_correct_pattern_is_not_reported(program):
    assert watch_issues(program, CODES) == []
