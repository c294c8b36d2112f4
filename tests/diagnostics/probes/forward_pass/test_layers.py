"""`dead_units`, `activation_missing` and the check of initial weights."""

from itertools import pairwise, starmap

import pytest
from torch import nn

from tests.diagnostics.probes.forward_pass.programs import DEVICES, create_mlp, watch_training


@pytest.mark.parametrize("device", DEVICES)
def test_negative_bias_is_reported_as_dead_units(device):
    model = create_mlp()
    nn.init.constant_(model[0].bias, -10)
    (issue,) = watch_training(model, device=device)
    assert (issue.code, issue.severity, issue.data["fraction"]) == ("dead_units", "warning", 1)


def test_large_weights_are_reported_as_saturation():
    model = create_mlp(activation=nn.Tanh)
    model[0].weight.data *= 40
    (issue,) = watch_training(model)
    assert (issue.code, issue.data["kind"]) == ("dead_units", "saturated")


@pytest.mark.parametrize("device", DEVICES)
def test_zero_initialization_is_reported_once(device):
    model = create_mlp()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    (issue,) = watch_training(model, device=device)
    assert sorted(issue.data["layers"]) == ["0", "2"]


@pytest.mark.parametrize("layer_index", [0, 2])
def test_one_zero_layer_is_not_reported(layer_index):
    model = create_mlp(activation=nn.Tanh)
    nn.init.zeros_(model[layer_index].weight)
    assert watch_training(model) == []


@pytest.mark.parametrize(
    ("widths", "severities"),
    [((8, 16, 16, 4), ["warning"]), ((8, 16, 4), ["info"]), ((8, 2, 4), []), ((8, 4), [])],
)
def test_linear_layers_without_activations(widths, severities):
    issues = watch_training(nn.Sequential(*starmap(nn.Linear, pairwise(widths))))
    assert [(issue.code, issue.severity) for issue in issues] == [
        ("activation_missing", s) for s in severities
    ]
