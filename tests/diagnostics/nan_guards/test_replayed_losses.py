"""A replay finds a NaN inside a hand-written loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_STEP,
    Regressor,
    assert_origin,
    compute_log_loss,
    create_dataset,
    list_origin_issues,
    locate_line,
    train_regressor,
    watch_with_guard,
)


def compute_relative_loss(prediction, target):
    return ((prediction - target).abs() / (target + 1)).mean()


def compute_masked_loss(prediction, target):
    scaled = prediction.exp() * target
    return torch.where(target > 0, scaled.sqrt(), 0).mean()


def compute_filled_loss(prediction, target):
    is_missing = target < 0
    target[is_missing] = 1
    return ((prediction - target).square() / ~is_missing).mean()


def compute_accumulated_loss(prediction, target):
    terms = torch.zeros(2, device=target.device)
    for column in range(2):
        terms[column] = (prediction[:, column].exp() * target[:, column]).log().mean()
    total = torch.zeros((), device=target.device)
    total += terms.sum()
    return total


class SafeLog(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp_min(1e-6).log()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].relu()


def compute_custom_loss(prediction, target):
    return SafeLog.apply(prediction.exp() * target).mean()


class LogLoss(nn.Module):
    def forward(self, prediction, target):
        return compute_log_loss(prediction, target)


@pytest.mark.parametrize(
    ("compute_loss", "code", "operator", "source"),
    [
        (compute_log_loss, "module_output_nan", "log", locate_line(compute_log_loss, "return")),
        (LogLoss(), "module_output_nan", "log", locate_line(compute_log_loss, "return")),
        (compute_relative_loss, "module_output_nan", "div", locate_line(compute_relative_loss, "return")),
        (compute_filled_loss, "module_output_nan", "div", locate_line(compute_filled_loss, "return")),
        (compute_masked_loss, "module_grad_nan", "sqrt", locate_line(compute_masked_loss, "where")),
        (compute_accumulated_loss, "module_output_nan", "log", locate_line(compute_accumulated_loss, "log")),
        (compute_custom_loss, "module_grad_nan", "div", locate_line(SafeLog.backward, "return")),
    ],
)
def test_nan_in_hand_written_loss_names_its_line(compute_loss, code, operator, source, device):
    with watch_with_guard() as run:
        train_regressor(
            Regressor().to(device), DataLoader(create_dataset(bad_target=-1), 8), device, compute_loss
        )
    assert_origin(run, code=code, step=BAD_STEP, module="<loss>", operator=operator, source=source)
    assert_origin(run, dataset_indices=[BAD_INDEX])


def test_nan_target_is_reported_as_data(device):
    with watch_with_guard() as run:
        train_regressor(Regressor().to(device), DataLoader(create_dataset(bad_target=torch.nan), 8), device)
    assert_origin(
        run, code="module_output_nan", module="<loss>", preexisting=True, dataset_indices=[BAD_INDEX]
    )


def test_gradient_penalty_is_replayed():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(critic.parameters(), 1e-4)

    def compute_penalty(x):
        (slopes,) = torch.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)
        return (slopes.square().sum(1).sqrt() - 1).square().mean()

    with watch_with_guard() as run:
        for features, _ in DataLoader(create_dataset(1e6), 8):  # which saturates every unit
            optimizer.zero_grad()
            compute_penalty(features).backward()
            optimizer.step()
    assert_origin(run, code="module_grad_nan", step=BAD_STEP, source=locate_line(compute_penalty, "sqrt"))


def test_nan_output_that_the_loss_ignores_is_not_reported():
    class PaddedOutput(nn.Linear):
        def forward(self, x):
            return F.pad(super().forward(x), (0, 1), value=torch.nan)

    with watch_with_guard() as run:
        loader = DataLoader(create_dataset(), 8)
        train_regressor(PaddedOutput(6, 2), loader, compute_loss=lambda x, y: F.mse_loss(x[:, :2], y))
    assert list_origin_issues(run) == [] and run.notes == []


def test_weighted_l1_loss_keeps_its_weight():
    prediction, target, weight = torch.tensor([[1.0, 2.0], [0.0, 0.0], [3.0, 1.0]])
    expected = F.l1_loss(prediction, target, weight=weight)
    with watch_with_guard():
        assert F.l1_loss(prediction, target, weight=weight) == expected
