"""A NaN is traced although the loop detects it first, and no optimizer steps on it."""

import itertools
from contextlib import suppress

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
    create_dataset,
    list_origin_issues,
    train_regressor,
    watch_with_guard,
)

ORIGIN = {"step": BAD_STEP, "module": "decoder.norm", "source": ROOT_LINE, "dataset_indices": [BAD_INDEX]}
GRADIENT_TESTS = {
    "norm": lambda model: bool(nn.utils.clip_grad_norm_(model.parameters(), 1.0) < torch.inf),
    "each": lambda model: all(each.grad.isfinite().all() for each in model.parameters()),
}


@pytest.mark.parametrize("action", ["continue", "break"])
@pytest.mark.parametrize("test_name", GRADIENT_TESTS)
def test_loop_that_skips_step_with_nonfinite_gradients(test_name, action, device):
    model = Regressor().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch_with_guard() as run:
        for features, targets in DataLoader(create_dataset(0.0), 8):
            optimizer.zero_grad()
            F.mse_loss(model(features.to(device)), targets.to(device)).backward()
            if GRADIENT_TESTS[test_name](model):
                optimizer.step()
            elif action == "break":
                break
    assert_origin(run, code="module_grad_nan", **ORIGIN)


@pytest.mark.parametrize("bad_feature", [None, 0.0])
def test_gradients_are_checked_before_loop_adds_them_to_weights(bad_feature, device):
    model = Regressor().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch_with_guard() as run:
        for features, targets in DataLoader(create_dataset(bad_feature), 8):
            for is_first_pass in (True, False):
                optimizer.zero_grad()
                F.mse_loss(model(features.to(device)), targets.to(device)).backward()
                with torch.no_grad():
                    for weight in model.parameters() if is_first_pass else ():
                        weight.add_(weight.grad, alpha=1e-4)
            optimizer.step()
    if bad_feature is None:
        assert not list_origin_issues(run)
    else:
        assert_origin(run, code="module_grad_nan", **ORIGIN)


class GaussianRegressor(Regressor):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0, validate_args=True).rsample()


class AssertingRegressor(Regressor):
    def forward(self, x):
        assert not x.isnan().any()
        return super().forward(x)


@pytest.mark.parametrize(
    ("model_class", "bad_feature", "expected"),
    [
        (GaussianRegressor, -1.0, {"code": "module_output_nan", **ORIGIN}),
        (AssertingRegressor, torch.nan, {"code": "input_nan", "dataset_indices": [BAD_INDEX]}),
    ],
)
def test_model_that_raises_on_nan_is_replayed(model_class, bad_feature, expected, device):
    with watch_with_guard() as run, pytest.raises((ValueError, AssertionError)):
        train_regressor(model_class().to(device), DataLoader(create_dataset(bad_feature), 8), device)
    assert_origin(run, **expected)


@pytest.mark.parametrize(
    ("error", "expected_call_count"),
    [(KeyboardInterrupt(), 1), (torch.OutOfMemoryError("out of memory"), 1), (AssertionError("shape"), 2)],
)
def test_unrelated_error_is_not_reported(error, expected_call_count):
    call_counter = itertools.count()  # a replay cannot rewind it

    class FailingLayer(nn.Linear):
        def forward(self, x):
            next(call_counter)
            super().forward(x).masked_fill(x > 0, -torch.inf).exp()
            raise error

    with watch_with_guard() as run, suppress(type(error)):
        FailingLayer(2, 2)(torch.ones(2, 2))
    assert next(call_counter) == expected_call_count and not list_origin_issues(run) and not run.notes
