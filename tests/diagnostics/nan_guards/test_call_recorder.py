"""The guard traces a NaN into the code that prepares a batch, and keeps few tensors alive for that."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_ROW,
    ROOT_LINE,
    Regressor,
    assert_origin,
    create_dataset,
    locate_line,
    train_regressor,
    watch_with_guard,
)


def transform_in_place(x):
    x *= 2
    x.log1p_()
    x /= 2
    return x


@torch.no_grad()
def transform_without_grad(x):
    return torch.log1p(x * 2) / 2


@pytest.mark.parametrize(
    "transform",
    [
        transform_in_place,
        transform_without_grad,
        transform_without_grad.__wrapped__,
        torch.no_grad()(transform_in_place),
    ],
)
def test_preprocessing_is_named_as_origin_of_nan_input(transform, device):
    model, loader = Regressor().to(device), DataLoader(create_dataset(-3), 8)
    with watch_with_guard() as run:
        train_regressor(model, loader, device, call_model=lambda x: model(transform(x)))
    assert_origin(run, code="input_nan", argument="0", samples=[BAD_ROW], dataset_indices=[BAD_INDEX])
    assert_origin(run, operator="log1p", operands=[-6], source=locate_line(transform, "log1p"))


def test_running_mean_that_is_updated_after_its_use_is_replayed(device):
    center = torch.zeros(2, device=device)

    def compute_loss(prediction, target):
        loss = F.mse_loss(prediction - center, target)
        with torch.no_grad():
            center.lerp_(prediction.mean(0), 0.1)
        return loss

    with watch_with_guard() as run:
        train_regressor(Regressor().to(device), DataLoader(create_dataset(-1), 8), device, compute_loss)
    assert_origin(run, source=ROOT_LINE, dataset_indices=[BAD_INDEX])


@pytest.mark.parametrize(("has_model", "max_alive_count"), [(False, 4), (True, 1)])
def test_kept_metrics_do_not_keep_every_batch_alive(has_model, max_alive_count):
    model, metrics, references = nn.Linear(6, 2), [], []
    with watch_with_guard(), torch.set_grad_enabled(not has_model):
        for features, _ in DataLoader(create_dataset(), 2):
            values = model(features) if has_model else features
            metrics.append(values.mean())
            references.append(weakref.ref(values))
        assert sum(reference() is not None for reference in references) <= max_alive_count
