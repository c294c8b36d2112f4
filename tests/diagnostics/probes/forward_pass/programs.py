"""The model and loop that the tests of the forward pass checks share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wincore_nb as wc
from wincore_nb.diagnostics.rules.forward_pass import FORWARD_PASS_RULES

CODES = {issue_type.code for rule in FORWARD_PASS_RULES for issue_type in rule.issue_types}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def create_mlp(output_count=4, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(8, 32), activation(), nn.Linear(32, output_count))


def train_model(model, compute_loss, step_count=10, lr=0.05, device="cpu"):
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr)
    for _ in range(step_count):
        inputs = torch.randn(32, 8, device=device)
        optimizer.zero_grad()
        compute_loss(model(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()


def watch_training(model, compute_loss=F.cross_entropy, **options):
    with wc.watch() as run:
        train_model(model, compute_loss, **options)
    return select_issues(run)


def select_issues(run):
    assert not [note for note in run.notes if "disabled" in note]
    return [issue for issue in run.issues if issue.code in CODES]
