"""`not_learning`, for a loss that stays at chance level or at zero."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wincore_nb as wc
from tests.diagnostics.probes.forward_pass.programs import create_mlp, select_issues, watch_training


@pytest.mark.slow
def test_random_labels_stay_at_chance_level():
    def compute_loss(logits, labels):
        return F.cross_entropy(logits, torch.randint_like(labels, 4)) / 2

    assert watch_training(create_mlp(), compute_loss, step_count=60) == []
    (issue,) = watch_training(create_mlp(), compute_loss, step_count=200)
    assert issue.code == "not_learning"
    assert issue.data["chance_level"] == pytest.approx(0.6931, abs=1e-3)
    assert watch_training(create_mlp(), step_count=200) == []


@pytest.mark.parametrize(("hidden_layers", "expected_codes"), [(0, ["not_learning"]), (1, [])])
def test_hand_written_cross_entropy_is_compared_with_chance(hidden_layers, expected_codes):
    inputs = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]).repeat(8, 1)
    targets = inputs.sum(1, keepdim=True) % 2
    layers = [nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)] if hidden_layers else [nn.Linear(2, 1)]
    model = nn.Sequential(*layers, nn.Sigmoid())
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with wc.watch() as run:
        for _ in range(200):
            optimizer.zero_grad()
            outputs = model(inputs)
            (-(targets * outputs.log() + (1 - targets) * (1 - outputs).log()).mean()).backward()
            optimizer.step()
    assert [issue.code for issue in select_issues(run)] == expected_codes


def test_zero_loss_is_reported_unless_it_has_a_gradient():
    (issue,) = watch_training(create_mlp(), lambda x, y: F.mse_loss(x, x.detach()))
    assert (issue.code, issue.data["level"]) == ("not_learning", 0)
    assert watch_training(create_mlp(), lambda x, y: (x - x.detach()).mean()) == []
