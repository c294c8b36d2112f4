"""`eval_with_grad`: its bugs, and the correct programs that resemble them."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wincore_nb as wc
from tests.diagnostics.probes.modes.programs import (
    CODES,
    X_VAL,
    Y_VAL,
    X,
    Y,
    assert_bug_is_reported_at_step,
    train_epoch,
)
from tests.diagnostics.probes.silent_bug_programs import (
    create_classifier,
    create_step,
    slice_batches,
    watch_issues,
)


def evaluate_with_gradients(is_buggy):
    model = create_classifier()
    take_step = create_step(model)
    for _ in range(2):
        model.train()
        train_epoch(take_step)
        model.eval()
        with nullcontext() if is_buggy else torch.no_grad():
            for inputs, labels in slice_batches(X_VAL, Y_VAL):
                F.cross_entropy(model(inputs), labels)  # fault


def evaluate_with_neither_eval_nor_no_grad(is_buggy):
    model = create_classifier()
    take_step = create_step(model)
    for _ in range(12):
        take_step(X, Y)
        with nullcontext() if is_buggy else torch.no_grad():
            F.cross_entropy(model(X_VAL), Y_VAL)  # fault


@pytest.mark.parametrize(
    ("program", "step"),
    [
        (evaluate_with_gradients, 40),
        (evaluate_with_neither_eval_nor_no_grad, 1),
    ],
)
def test_bug_is_reported_at_its_line(program, step):
    assert_bug_is_reported_at_step(program, "eval_with_grad", step)


def distill_from_teacher():
    student = create_classifier(nn.Dropout())
    teacher, take_step = copy.deepcopy(student).eval(), create_step(student)
    for inputs, _ in slice_batches(X, Y):
        take_step(inputs, teacher(inputs).softmax(1).detach())


def train_on_detached_targets():
    model = create_classifier(nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for inputs, _ in slice_batches(X, Y):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), model(inputs + 0.1).detach()).backward()
        optimizer.step()


def evaluate_pinn_loss():
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def compute_loss():
        points = torch.rand(64, 1, requires_grad=True)
        (slopes,) = torch.autograd.grad((values := model(points)).sum(), points, create_graph=True)
        return F.mse_loss(slopes, -values) + F.mse_loss(model(torch.zeros(64, 1)), torch.ones(64, 1))

    for _ in range(10):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
    model.eval()
    compute_loss()


@pytest.mark.parametrize(
    "program",
    [
        distill_from_teacher,
        train_on_detached_targets,
        evaluate_pinn_loss,
    ],
)
def test_correct_pattern_is_not_reported(program):
    assert watch_issues(program, CODES) == []


def test_single_predictions_with_gradients_are_info():
    def select_actions():
        model = create_classifier()
        train_epoch(create_step(model))
        [model.eval()(state).argmax() for state in X_VAL]

    assert [(i.code, i.severity) for i in watch_issues(select_actions, CODES)] == [("eval_with_grad", "info")]


def test_unused_graph_is_not_kept_alive():
    model = create_classifier()
    with wc.watch(quiet=True):
        train_epoch(create_step(model))
        inputs = X_VAL.clone()
        get_inputs = weakref.ref(inputs)
        gc.disable()
        try:
            model.eval()(inputs)
            del inputs
            assert get_inputs() is None
        finally:
            gc.enable()
