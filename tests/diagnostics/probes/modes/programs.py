"""Data, models and assertions that the tests of the mode checks share."""

import torch.nn.functional as F
from torch import nn

from tests.diagnostics.probes.silent_bug_programs import (
    assert_only_bug_is_reported,
    create_samples,
    slice_batches,
)

CODES = ("train_in_eval_mode", "eval_in_train_mode", "eval_with_grad", "debug_mode_enabled")
X, Y = create_samples(1280)
X_VAL, Y_VAL = create_samples(96, seed=1)


def assert_bug_is_reported_at_step(program, code, step):
    issue = assert_only_bug_is_reported(program, CODES, code)
    assert issue.step == step and issue.data["fix"] in issue.message


def train_epoch(take_step):
    for batch in slice_batches(X, Y):
        take_step(*batch)


class FunctionalDropoutModel(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.linear, self.style = nn.Linear(8, 4), style

    def forward(self, inputs):
        if self.style == "new layer":
            return self.linear(nn.Dropout(0.5)(inputs))
        training = self.training or self.style == "always"
        return self.linear(F.dropout(inputs, 0.5, training))  # fault
