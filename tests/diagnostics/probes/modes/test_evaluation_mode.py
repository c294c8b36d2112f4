"""`eval_in_train_mode`: its bugs, and the correct programs that resemble them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.diagnostics.probes.modes.programs import (
    CODES,
    X_VAL,
    Y_VAL,
    FunctionalDropoutModel,
    X,
    Y,
    assert_bug_is_reported_at_step,
    train_epoch,
)
from tests.diagnostics.probes.silent_bug_programs import (
    create_classifier,
    create_step,
    find_marked_source,
    slice_batches,
    watch_issues,
)


def evaluate_loader_in_training_mode(is_buggy):
    model = create_classifier(nn.Dropout())
    take_step = create_step(model)
    for _ in range(2):
        model.train()
        for batch in DataLoader(TensorDataset(X, Y), 64):
            take_step(*batch)
        model.train(is_buggy)  # fault
        with torch.no_grad():
            for inputs, _ in DataLoader(TensorDataset(X_VAL, Y_VAL), 32):
                model(inputs)


def measure_accuracy_in_training_mode(is_buggy):
    model = create_classifier(nn.BatchNorm1d(16))
    take_step = create_step(model)
    for _ in range(2):
        model.train()
        train_epoch(take_step)
        model.train(is_buggy)  # fault
        with torch.no_grad():
            model(X_VAL).argmax(1)


def evaluate_every_step_in_training_mode(is_buggy):
    model = create_classifier(nn.Dropout())
    take_step = create_step(model)
    for _ in range(12):
        model.train()
        take_step(X, Y)
        model.train(is_buggy)  # fault
        with torch.no_grad():
            model(X_VAL)


def evaluate_copy_in_training_mode(is_buggy):
    model = create_classifier(nn.Dropout())
    take_step, loader = create_step(model), DataLoader(TensorDataset(X, Y), 64)
    for batch in loader:
        take_step(*batch)
    best_model = copy.deepcopy(model)
    (model if is_buggy else best_model).eval()
    with torch.no_grad():
        for inputs, _ in DataLoader(TensorDataset(X_VAL, Y_VAL), 32):
            best_model(inputs)  # fault


def evaluate_reloaded_model_in_training_mode(is_buggy):
    model, reloaded_model = create_classifier(nn.Dropout()), create_classifier(nn.Dropout())
    train_epoch(create_step(model))
    reloaded_model.train(is_buggy).load_state_dict(model.state_dict())  # fault
    with torch.no_grad():
        reloaded_model(X_VAL).argmax(1)


def sample_dropout_with_batch_norm(is_buggy):
    model = create_classifier(nn.Dropout(), nn.BatchNorm1d(16))
    train_epoch(create_step(model))
    model.train(is_buggy)[1].train()  # fault
    with torch.no_grad():
        [model(X_VAL) for _ in range(5)]


@pytest.mark.parametrize(
    ("program", "step"),
    [
        (evaluate_loader_in_training_mode, 20),
        (measure_accuracy_in_training_mode, 40),
        (evaluate_every_step_in_training_mode, 2),
        (evaluate_copy_in_training_mode, 20),
        (sample_dropout_with_batch_norm, 40),
        (evaluate_reloaded_model_in_training_mode, 40),
    ],
)
def test_bug_is_reported_at_its_line(program, step):
    assert_bug_is_reported_at_step(program, "eval_in_train_mode", step)


def train_and_evaluate(model):
    train_epoch(create_step(model))
    model.eval()
    with torch.no_grad():
        model(X_VAL)


def test_dropout_that_ignores_eval_mode_is_reported():
    (issue,) = watch_issues(train_and_evaluate, CODES, FunctionalDropoutModel("always"))
    assert (issue.code, issue.data["origin"]) == ("eval_in_train_mode", "functional_dropout")
    assert issue.data["source"] == find_marked_source(FunctionalDropoutModel)
    (issue,) = watch_issues(train_and_evaluate, CODES, FunctionalDropoutModel("new layer"))
    assert issue.data["origin"] == "unregistered_dropout"
    assert watch_issues(train_and_evaluate, CODES, FunctionalDropoutModel("correct")) == []


def test_attention_dropout_that_ignores_eval_mode_is_reported():
    class Attention(nn.Sequential):
        def forward(self, inputs):
            x = super().forward(inputs)[:, None]
            return F.scaled_dot_product_attention(x, x, x, dropout_p=self.probability)[:, 0]  # fault

    model = Attention(nn.Linear(8, 4))
    model.probability = 0.5
    (issue,) = watch_issues(train_and_evaluate, CODES, model)
    assert (issue.data["origin"], issue.data["source"]) == (
        "attention_dropout",
        find_marked_source(Attention),
    )
    model.probability = 0.0
    assert watch_issues(train_and_evaluate, CODES, model.train()) == []


def sample_monte_carlo_dropout():
    model = create_classifier(nn.Dropout())
    train_epoch(create_step(model))
    with torch.no_grad():
        [model(X_VAL) for _ in range(5)]


def enable_only_dropout_for_evaluation():
    model = create_classifier(nn.Dropout())
    train_epoch(create_step(model))
    model.eval()[1].train()
    with torch.no_grad():
        model(X_VAL)


def repeat_loader_with_dropout():
    model, loader = create_classifier(nn.Dropout()), DataLoader(TensorDataset(X_VAL), 32)
    take_step = create_step(model)
    for batch in DataLoader(TensorDataset(X, Y), 128):
        take_step(*batch)
    with torch.no_grad():
        [model(inputs) for _ in range(3) for (inputs,) in loader]


def train_on_pseudo_labels():
    model = create_classifier(nn.Dropout())
    take_step = create_step(model)
    for inputs, _ in slice_batches(X, Y):
        with torch.no_grad():
            labels = model(inputs).argmax(1)
        take_step(inputs, labels)


def train_with_mean_teacher():
    student = create_classifier(nn.Dropout())
    teacher, optimizer = copy.deepcopy(student), torch.optim.SGD(student.parameters(), 0.01)
    unlabeled_loader = DataLoader(TensorDataset(X_VAL), 32)
    for inputs, labels in DataLoader(TensorDataset(X, Y), 64):
        optimizer.zero_grad()
        (unlabeled,) = next(iter(unlabeled_loader))
        loss, outputs = F.cross_entropy(student(inputs), labels), student(unlabeled)
        with torch.no_grad():
            targets = teacher(unlabeled)
        (loss + F.mse_loss(outputs, targets)).backward()
        optimizer.step()


def recalibrate_batch_norm():
    model = create_classifier(nn.BatchNorm1d(16))
    take_step, loader = create_step(model), DataLoader(TensorDataset(X, Y), 64)
    for batch in loader:
        take_step(*batch)
    torch.optim.swa_utils.update_bn(DataLoader(TensorDataset(X), 128), copy.deepcopy(model))


def sample_dropout_on_copied_inputs():
    model = create_classifier(nn.Dropout())
    train_epoch(create_step(model))
    with torch.no_grad():
        [model(inputs.clone()) for _ in range(3) for inputs in X_VAL.split(48)]


def sample_dropout_on_replicated_batch():
    model = create_classifier(nn.Dropout())
    train_epoch(create_step(model))
    with torch.no_grad():
        model(X_VAL.repeat(10, 1))


def log_accuracy_of_training_batch():
    model = create_classifier(nn.Dropout())
    take_step = create_step(model)
    for step, (inputs, labels) in enumerate(slice_batches(X, Y)):
        take_step(inputs, labels)
        if step % 10 == 9:
            with torch.no_grad():
                model(inputs).argmax(1)


def train_with_target_network():
    model = create_classifier(nn.Dropout())
    target_network, take_step = copy.deepcopy(model), create_step(model)
    for inputs, _ in slice_batches(X, Y):
        with torch.no_grad():
            labels = target_network(inputs).argmax(1)
        take_step(inputs, labels)


def train_gan():
    generator, critic = create_classifier(nn.BatchNorm1d(16)), nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (critic, generator)]
    for step in range(12):
        for optimizer, is_critic in zip(optimizers, (True, False), strict=True):
            optimizer.zero_grad()
            fake = generator(torch.randn(16, 8))
            scores = critic(fake.detach() if is_critic else fake)
            F.binary_cross_entropy_with_logits(scores, torch.full((16, 1), float(not is_critic))).backward()
            optimizer.step()
        if step % 5 == 4:
            with torch.no_grad():
                generator(X_VAL)


@pytest.mark.parametrize(
    "program",
    [
        sample_monte_carlo_dropout,
        enable_only_dropout_for_evaluation,
        repeat_loader_with_dropout,
        train_on_pseudo_labels,
        train_with_mean_teacher,
        recalibrate_batch_norm,
        sample_dropout_on_copied_inputs,
        sample_dropout_on_replicated_batch,
        log_accuracy_of_training_batch,
        train_with_target_network,
        train_gan,
    ],
)
def test_correct_pattern_is_not_reported(program):
    assert watch_issues(program, CODES) == []
