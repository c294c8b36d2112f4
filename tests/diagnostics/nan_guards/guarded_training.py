"""Helpers for the tests that train under `guard=True`."""

import inspect
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import wincore_nb as wc

BAD_INDEX = 37
BAD_STEP, BAD_ROW = divmod(BAD_INDEX, 8)  # in unshuffled batches of 8


def watch_with_guard(**options):
    return wc.watch(guard=True, quiet=True, **options)


def list_origin_issues(run):
    return [issue for issue in run.issues if "module" in issue.data]


def get_origin(run):
    """Return the code and data of the run's only NaN origin, which a replay must have found."""
    (issue,) = list_origin_issues(run)
    assert "replay_failure" not in issue.data, issue.message
    assert all("FloatingPointError" in note for note in run.notes), run.notes
    return {"code": issue.code, "step": issue.step, "message": issue.message, **issue.data}


def assert_origin(run, **expected):
    origin = get_origin(run)
    assert {key: origin.get(key) for key in expected} == expected, origin["message"]


def locate_line(function, text):
    """Return "file:line" for the first line of `function` that contains `text`."""
    lines, first_number = inspect.getsourcelines(function)
    offset = next(offset for offset, line in enumerate(lines) if text in line)
    return f"{os.path.basename(inspect.getsourcefile(inspect.unwrap(function)))}:{first_number + offset}"


def create_dataset(bad_feature=None, bad_target=None, seed=0):
    """Return 64 samples with positive features and targets, except for the given values at `BAD_INDEX`."""
    generator = torch.Generator().manual_seed(seed)
    features, targets = (torch.rand(64, width, generator=generator) + 0.5 for width in (6, 2))
    for tensor, value in ((features, bad_feature), (targets, bad_target)):
        if value is not None:
            tensor[BAD_INDEX, 1] = value
    return TensorDataset(features, targets)


def train_regressor(model, loader, device="cpu", compute_loss=F.mse_loss, call_model=None):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for features, targets in loader:
        loss = compute_loss((call_model or model)(features.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def compute_log_loss(prediction, target):
    return (prediction - torch.log(target)).square().mean()


class RootNorm(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Regressor(nn.Module):
    """Fails on a negative feature in the forward pass, and on a zero in the backward pass."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(6))
        layers = {"norm": RootNorm(), "body": nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout())}
        self.decoder = nn.ModuleDict(layers)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.decoder.body(self.decoder.norm(x * self.gain)))


ROOT_LINE = locate_line(RootNorm.forward, "sqrt")
