"""Loops, images and assertions that the tests of the data checks share."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnostics.probes.silent_bug_programs import (
    assert_only_bug_is_reported,
    create_classifier,
    create_step,
)
from wincore_nb.diagnostics.rules.data import DATA_RULES

CODES = [issue_type.code for rule in DATA_RULES for issue_type in rule.issue_types]


def assert_cause_is_reported(program, code, cause, device):
    issue = assert_only_bug_is_reported(program, CODES, code, device)
    assert issue.data.get("cause") == cause


def train_classifier(batches, model=None, loss_function=F.cross_entropy, device="cpu"):
    model = (create_classifier() if model is None else model).to(device)
    take_step = create_step(model, loss_function)
    for inputs, labels in batches:
        take_step(inputs.to(device), labels.to(device))
    return model


def evaluate_model(model, batches, device="cpu"):
    model.eval()
    with torch.no_grad():
        for inputs, labels in batches:
            F.cross_entropy(model(inputs.to(device)), labels.to(device))
    model.train()


def create_images(count=96, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 3, 8, 8), generator=generator).float(), torch.arange(count) % 4


def create_cnn():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(72, 4))
