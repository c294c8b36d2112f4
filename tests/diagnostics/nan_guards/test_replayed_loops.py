"""A replay finds the failing pass in loops with several passes, several optimizers or none."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_STEP,
    ROOT_LINE,
    Regressor,
    assert_origin,
    compute_log_loss,
    create_dataset,
    list_origin_issues,
    train_regressor,
    watch_with_guard,
)


@pytest.mark.parametrize("pass_count", [2, 16])
@pytest.mark.parametrize(("bad_feature", "code"), [(-1, "module_output_nan"), (0, "module_grad_nan")])
def test_accumulation_replays_the_bad_micro_batch(pass_count, bad_feature, code, device):
    model = Regressor().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch_with_guard() as run:
        for index, (features, targets) in enumerate(DataLoader(create_dataset(bad_feature), 2)):
            (F.mse_loss(model(features.to(device)), targets.to(device)) / pass_count).backward()
            if (index + 1) % pass_count == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                model.zero_grad()
    assert_origin(run, code=code, step=BAD_INDEX // 2 // pass_count, dataset_indices=[BAD_INDEX])


def test_gan_replays_generator_pass_after_critic_step(device):
    generator, critic = Regressor().to(device), nn.Linear(2, 1, device=device)
    generator_optimizer, critic_optimizer = (
        torch.optim.SGD(each.parameters(), 1e-4) for each in (generator, critic)
    )
    with watch_with_guard() as run:
        for noise, real in DataLoader(create_dataset(0.0), 8):
            fake = generator(noise.to(device))
            critic_optimizer.zero_grad()
            F.softplus(-critic(real.to(device))).mean().backward()
            F.softplus(critic(fake.detach())).mean().backward()
            critic_optimizer.step()
            generator_optimizer.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            generator_optimizer.step()
    assert_origin(run, code="module_grad_nan", step=BAD_STEP, module="decoder.norm", source=ROOT_LINE)


def test_manual_update_without_modules_is_replayed():
    weight = torch.ones(6, requires_grad=True)
    with watch_with_guard() as run:
        for features, _ in DataLoader(create_dataset(-1), 8):
            (features * weight).log().sum().backward()
            with torch.no_grad():
                weight -= 1e-4 * weight.grad
                weight.grad = None
    assert_origin(run, code="module_output_nan", step=BAD_STEP, operator="log", dataset_indices=[BAD_INDEX])


@pytest.mark.parametrize("action", ["continue", "raise"])
@pytest.mark.parametrize(
    ("dataset", "operator"), [(create_dataset(-1), "sqrt"), (create_dataset(None, -1), "log")]
)
def test_loop_that_tests_its_loss_and_skips_backward(dataset, operator, action, device):
    model = Regressor().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with contextlib.suppress(FloatingPointError), watch_with_guard() as run:
        for features, targets in DataLoader(dataset, 8):
            loss = compute_log_loss(model(features.to(device)), targets.to(device))
            if loss.isfinite():
                loss.backward()
                optimizer.step()
            elif action == "raise":
                raise FloatingPointError
    assert_origin(run, step=BAD_STEP, operator=operator, dataset_indices=[BAD_INDEX])


def test_validation_output_is_checked(device):
    model = Regressor().to(device)
    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(), 8), device)
        with torch.inference_mode():
            for features, targets in DataLoader(create_dataset(-1, seed=1), 8):
                F.mse_loss(model.eval()(features.to(device)), targets.to(device))
    assert_origin(run, code="module_output_nan", step=8, source=ROOT_LINE, dataset_indices=[BAD_INDEX])
    assert_origin(run, no_grad=True)


def watch_scaled_training(dataset, device, **scaler_options):
    model = Regressor().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    scaler = torch.amp.GradScaler(device, 256.0, **scaler_options)
    with watch_with_guard() as run:
        for features, targets in DataLoader(dataset, 8):
            with torch.autocast(device, torch.float16):
                loss = F.mse_loss(model(features.to(device)), targets.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return run


def test_backward_nan_is_reported_although_scaler_skips_its_step(device):
    run = watch_scaled_training(create_dataset(0.0), device)
    assert_origin(run, code="module_grad_nan", step=BAD_STEP, source=ROOT_LINE, dataset_indices=[BAD_INDEX])


def test_overflow_of_growing_loss_scale_is_not_reported(device):
    run = watch_scaled_training(create_dataset(), device, growth_factor=16.0, growth_interval=1)
    assert run.to_frame().skipped.any() and list_origin_issues(run) == [] and run.notes == []


@pytest.mark.parametrize(("bad_feature", "code"), [(-1, "module_output_nan"), (0, "module_grad_nan")])
def test_gradients_from_autograd_grad_are_replayed(bad_feature, code):
    model = Regressor()
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 1e-4)
    with watch_with_guard() as run:
        for features, targets in DataLoader(create_dataset(bad_feature), 8):
            gradients = torch.autograd.grad(F.mse_loss(model(features), targets), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
    assert_origin(run, code=code, step=BAD_STEP, source=ROOT_LINE, dataset_indices=[BAD_INDEX])


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_step_with_empty_closure_is_checked(on_nan):
    """Lightning's manual optimization passes such a closure."""
    model = Regressor()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch_with_guard(on_nan=on_nan) as run:
        for features, targets in DataLoader(create_dataset(0.0), 8):
            optimizer.zero_grad()
            F.mse_loss(model(features), targets).backward()
            optimizer.step(lambda: None)
    assert_origin(run, code="module_grad_nan", step=BAD_STEP, source=ROOT_LINE, dataset_indices=[BAD_INDEX])
    assert model.gain.isfinite().all() == (on_nan == "skip")


def test_nonfinite_validation_metric_follows_its_origin():
    model = Regressor()
    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(), 8))
        with torch.no_grad():
            run.log(score=model.eval()(create_dataset(torch.nan).tensors[0]).mean())
    assert [issue.data["follows"] for issue in run.issues if issue.code == "metric_nan_or_inf"] == [
        "input_nan"
    ]
