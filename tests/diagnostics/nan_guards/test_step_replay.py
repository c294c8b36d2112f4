"""A replay names the operator, the line and the sample of a NaN, and repeats random draws."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import wincore_nb as wc
from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_ROW,
    BAD_STEP,
    ROOT_LINE,
    Regressor,
    assert_origin,
    create_dataset,
    get_origin,
    list_origin_issues,
    train_regressor,
    watch_with_guard,
)


def test_forward_nan_names_operator_line_layer_and_sample(device):
    with watch_with_guard() as run:
        train_regressor(Regressor().to(device), DataLoader(create_dataset(-0.02), 8), device)
    assert_origin(run, code="module_output_nan", step=BAD_STEP, module="decoder.norm", samples=[BAD_ROW])
    assert f"sqrt at {ROOT_LINE} got -0.02 in RootNorm 'decoder.norm'" in get_origin(run)["message"]
    assert f"dataset index {BAD_INDEX})" in get_origin(run)["message"]
    assert wc.load_run(run.path).issues == run.issues


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_backward_nan_names_forward_operator(use_reentrant, device):
    model = Regressor().to(device)

    def call_model(x):
        return (
            model(x)
            if use_reentrant is None
            else checkpoint(model, x.requires_grad_(), use_reentrant=use_reentrant)
        )

    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(0.0), 8), device, call_model=call_model)
    assert_origin(run, code="module_grad_nan", step=BAD_STEP, operator="sqrt", operands=[0], source=ROOT_LINE)
    assert_origin(run, module="decoder.norm", dataset_indices=[BAD_INDEX])


def test_random_draws_are_repeated(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 2), nn.Sigmoid(), nn.Dropout(0.01)).to(device)

    def compute_loss(prediction, target):
        return (prediction * torch.bernoulli(torch.full_like(target, 0.99))).log().mean()

    with watch_with_guard(on_nan="skip") as run:
        train_regressor(model, [*DataLoader(create_dataset(), 8)] * 4, device, compute_loss)
    assert run.notes == [] and {issue.data["operator"] for issue in list_origin_issues(run)} == {"log"}


@pytest.mark.parametrize("draw_number", [random.random, np.random.random, lambda: torch.rand(()).item()])
def test_draws_on_host_are_repeated(draw_number, device):
    class RandomShift(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.tensor(draw_number() - 0.1).sqrt()

    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(0)
    with watch_with_guard(on_nan="skip") as run:
        train_regressor(RandomShift(6, 2).to(device), [*DataLoader(create_dataset(), 8)] * 8, device)
    assert run.notes == [] and {issue.data["operator"] for issue in list_origin_issues(run)} == {"sqrt"}


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_plain_watch_recommends_rebuilding_model_unless_step_was_skipped(on_nan):
    with wc.watch(on_nan=on_nan, quiet=True) as run:
        train_regressor(Regressor(), DataLoader(create_dataset(-1), 8))
    advice = run.status().worst_first()[0].advice
    assert "--guard" in advice and ("Rebuild the model" in advice) == (on_nan == "continue")


def test_attached_guard_ignores_other_models():
    with wc.diagnostics.attach_nan_guards(guarded := Regressor()) as guard:
        train_regressor(guarded, DataLoader(create_dataset(), 8))
        train_regressor(Regressor(), DataLoader(create_dataset(-1), 8))
    assert guard.issues == []
