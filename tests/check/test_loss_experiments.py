"""The experiments that train on recorded losses: overfitting, accumulation and the range test."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.check.loops import (
    check_loop,
    create_loop,
    create_mlp,
    create_table,
    get_check,
    get_issue,
    list_warning_codes,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("activation", "ignore", "expected"),
    [
        (nn.ReLU, "loss_input_mismatch", ("warning", None)),
        (nn.Sigmoid, None, ("info", "loss_input_mismatch")),
    ],
)
def test_output_activation_that_cannot_reach_the_targets_is_named(activation, ignore, expected):
    rows, _ = create_table()
    model = create_mlp(activation(), output_size=1)
    run_training_loop = create_loop(
        model, (rows, rows.sum(1, keepdim=True) - 1), lambda model, x, y: F.mse_loss(model(x), y)
    )
    issue = get_issue(check_loop(run_training_loop, ignore=ignore), "cannot_overfit_batch")
    assert (issue.severity, issue.data.get("follows")) == expected and issue.data["layer"] == "3"


def test_linear_model_on_noisy_targets_is_no_warning():
    tensors = torch.randn(128, 1), torch.randn(128, 1)
    run_training_loop = create_loop(nn.Linear(1, 1), tensors, lambda model, x, y: F.mse_loss(model(x), y))
    assert list_warning_codes(check_loop(run_training_loop)) == []


def check_accumulation(scale_loss, on_backward=lambda *_: None, first_ignored_row=None, device="cpu"):
    model = nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(), create_mlp()).to(device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)
    rows, labels = (each.to(device) for each in create_table(160))
    if first_ignored_row is not None:
        labels[first_ignored_row:].view(-1, 2, 8)[:, 0, 1:] = -100

    def run_training_loop():
        for index, (x, y) in enumerate(zip(rows.split(8), labels.split(8), strict=True)):
            scaler.scale(scale_loss(F.cross_entropy(model(x), y))).backward()
            on_backward(model, index % 4)
            if index % 4 == 3:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    return check_loop(run_training_loop)


@pytest.mark.parametrize("scale_loss", [lambda x: x / 4, lambda x: x.mul_(0.25), lambda x: 0.3 * x / 4])
def test_averaged_accumulation_passes(scale_loss, device):
    assert (
        get_check(check_accumulation(scale_loss, device=device), "accumulation_mismatch").status == "passed"
    )


@pytest.mark.parametrize(
    ("scale_loss", "scale"), [(lambda x: x, 4), (lambda x: x / 4 / 4, 0.25), (lambda x: x / 8, 0.5)]
)
def test_wrong_accumulation_scale_is_measured(scale_loss, scale):
    assert get_issue(check_accumulation(scale_loss), "accumulation_mismatch").data["scale"] == scale


def check_masked_accumulation(run_backward):
    """`run_backward` receives a micro-batch's masked losses, its mask, and the mask of the full batch."""
    model = create_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows, labels = create_table(160)
    full_mask = (torch.arange(32) % 4 > 0).float()

    def run_training_loop():
        for batch in zip(rows.split(32), labels.split(32), strict=True):
            for x, y, mask in zip(*(each.split(8) for each in (*batch, full_mask)), strict=True):
                run_backward(F.cross_entropy(model(x), y, reduction="none") * mask, mask, full_mask)
            optimizer.step()
            optimizer.zero_grad()

    return check_loop(run_training_loop)


@pytest.mark.parametrize(
    "run_backward",
    [
        lambda losses, mask, full_mask: (losses.sum() / mask.sum() / 4).backward(),
        lambda losses, mask, full_mask: (losses.sum() / full_mask.sum()).backward(),
        lambda losses, mask, full_mask: losses.mean().backward(torch.tensor(0.25)),
    ],
)
def test_manually_averaged_accumulation_passes(run_backward):
    assert get_check(check_masked_accumulation(run_backward), "accumulation_mismatch").status == "passed"


def test_undivided_masked_mean_is_reported():
    report = check_masked_accumulation(
        lambda losses, mask, _: (losses.sum() / (mask.sum() + 1e-8)).backward()
    )
    assert get_issue(report, "accumulation_mismatch").data["scale"] == 4


def test_overfit_losses_are_those_of_the_reported_decrease():
    report = check_loop(create_loop(create_mlp(), create_table()))
    first, lowest = report.overfit_losses[0], min(report.overfit_losses)
    assert lowest <= 0.2 * first and f"to {lowest:.3g}" in get_check(report, "cannot_overfit_batch").reason


def test_range_test_ignores_rates_at_which_the_loss_has_already_vanished():
    """The classes are separable, so the loss falls towards zero at any rate."""
    labels = torch.arange(128) % 2
    rows = 4 * labels[:, None] - 2 + 0.1 * torch.randn(128, 10)
    rates = check_loop(create_loop(nn.Linear(10, 2), (rows, labels))).learning_rate_range
    assert rates.points[-1][0] == pytest.approx(10) and rates.suggested <= 0.02
    assert min(loss for _, loss in rates.points) >= 0


def test_gradient_cleared_between_micro_batches_is_reported():
    report = check_accumulation(lambda x: x / 4, lambda model, index: index < 3 and model.zero_grad())
    assert "zero_grad()" in get_issue(report, "accumulation_mismatch").message


@pytest.mark.parametrize("first_ignored_row", [0, 96])
def test_unequal_label_counts_are_reported_in_any_recorded_step(first_ignored_row):
    report = check_accumulation(lambda x: x / 4, first_ignored_row=first_ignored_row)
    assert "different weights" in get_issue(report, "accumulation_mismatch").message


def test_initial_loss_is_compared_with_chance_per_label():
    report = check_accumulation(lambda x: x / 8)
    assert report.chance_loss == math.log(3) and report.initial_loss == pytest.approx(math.log(3), rel=0.2)


def compute_focal_loss(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def compute_binary_loss(logits, labels):
    return -torch.where(F.one_hot(labels, 3) > 0, logits.sigmoid(), 1 - logits.sigmoid()).log().mean()


@pytest.mark.parametrize(
    ("compute_loss", "class_count"),
    [
        (lambda x, y: (x.logsumexp(1) - x[torch.arange(len(y)), y]).sum() / 2, 3),
        (lambda x, y: -((0.7 * F.one_hot(y, 3) + 0.1) * x.softmax(1).log()).sum(1).mean(), 3),
        (lambda x, y: (F.cross_entropy(x, y, reduction="none") * (y > 0)).sum() / (y > 0).sum(), 3),
        (compute_binary_loss, 2),
        (compute_focal_loss, None),
        (lambda x, y: (x - F.one_hot(y, 3)).square().mean(), None),
    ],
)
def test_hand_written_cross_entropy_has_chance_level(compute_loss, class_count):
    loop = create_loop(create_mlp(), create_table(), lambda model, x, y: compute_loss(model(x), y))
    report = check_loop(loop, ignore="cannot_overfit_batch")
    assert report.chance_loss == (class_count and math.log(class_count))
    assert not class_count or report.initial_loss == pytest.approx(report.chance_loss, rel=0.2)


def test_range_test_finds_the_stability_limit_of_sgd():
    """The loss is w², so a step at 0.5 reaches the minimum, and any rate above 1 diverges."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def run_training_loop():
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.ones(1, 1)).square().sum().backward()
            optimizer.step()

    rates = check_loop(run_training_loop).learning_rate_range
    assert rates.current == 1e-3 and 0.03 <= rates.suggested <= 0.3
    assert rates.points[0][1] == pytest.approx(1, rel=0.02)


def test_range_test_suggests_a_lower_rate_for_a_trained_model():
    def get_divisor():
        rates = check_loop(run_training_loop).learning_rate_range
        return rates.lowest_loss_rate / rates.suggested

    run_training_loop = create_loop(create_mlp(), create_table(512))
    assert 6 < get_divisor() < 15
    for _ in range(3):
        run_training_loop()
    assert 30 < get_divisor() < 75


def test_adversarial_losses_are_not_trained_on():
    def run_training_loop():
        generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (critic, generator)]
        for _ in range(6):
            for sign, optimizer in zip((1, -1), optimizers, strict=True):
                optimizer.zero_grad()
                (sign * critic(generator(torch.randn(8, 2))).mean()).backward()
                optimizer.step()

    report = check_loop(run_training_loop)
    assert get_check(report, "cannot_overfit_batch").status == "skipped" and not report.learning_rate_range
    assert get_check(report, "batch_leakage").status == "passed"
