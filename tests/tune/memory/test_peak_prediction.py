import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import wincore_nb as wc
from tests.tune.memory.programs import DEVICES
from wincore_nb.tune.memory.allocation_trace import StepAllocationTrace
from wincore_nb.tune.memory.layer_names import format_layer_arguments, name_layers
from wincore_nb.tune.memory.peak_model import MemoryPlan, PeakModel
from wincore_nb.tune.memory.planner import find_last_true
from wincore_nb.tune.memory.traced_step import TracedStep


def build_model(device="cpu"):
    blocks = [nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(5)]
    return nn.Sequential(*blocks).to(device)


def trace_steps(model, batch_size, offloads=False):
    device = next(model.parameters()).device
    trace = StepAllocationTrace(device, name_layers([model]))
    with trace.record_steps(offloads):
        for _ in range(2):
            trace.begin_step()
            model.zero_grad()
            model(torch.ones(batch_size, 20, 64, device=device)).square().mean().backward()
    model.zero_grad()
    return trace


def measure_peak_bytes(model, batch_size):
    return PeakModel(TracedStep({1: trace_steps(model, batch_size)})).predict_peak(1).total_bytes


def test_trace_agrees_with_allocator_of_cpu():
    model = build_model()
    with torch.profiler.profile(profile_memory=True) as profile:
        model(torch.ones(64, 20, 64)).square().mean().backward()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    expected_bytes = int(changes.cumsum(0).max()) + sum(each.nbytes for each in model.parameters())
    assert measure_peak_bytes(model, 64) == pytest.approx(expected_bytes, rel=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("layer_count", [0, 2, 5])
def test_small_traces_predict_large_batch_with_checkpointing(layer_count, offloads, device):
    model = build_model(device)
    peak_model = PeakModel(TracedStep({size: trace_steps(model, size, offloads) for size in (2, 3)}))
    plan = MemoryPlan(tuple(f"model.{index}" for index in range(layer_count)))
    wc.tune.checkpoint_layers(*model[:layer_count])
    expected_bytes = measure_peak_bytes(model, 64)
    assert peak_model.predict_peak(64, plan).total_bytes == pytest.approx(expected_bytes, rel=0.05)


@given(st.integers(0, 5000), st.integers(0, 5000))
def test_search_finds_threshold(threshold, max_value):
    assert find_last_true(lambda value: value <= threshold, max_value) == min(threshold, max_value)


@given(st.data())
def test_layer_expressions_evaluate_to_named_layers(data):
    model = nn.Module()
    model.stack = nn.ModuleList(nn.Sequential(nn.ReLU(), nn.ReLU()) for _ in range(4))
    model.table = nn.ModuleDict({key: nn.ReLU() for key in ("if", "a b", "{x}", "0", "plain")})
    layers = {name: layer for layer, name in name_layers([model]).items()}
    names = data.draw(st.sets(st.sampled_from(list(layers))))
    code = format_layer_arguments([model], names).format(model="net")
    assert eval(f"[{code}]", {"net": model}) == [layer for name, layer in layers.items() if name in names]


def test_list_of_layers_is_rejected():
    with pytest.raises(TypeError, match="Unpack a list"):
        wc.tune.checkpoint_layers(nn.ModuleList([nn.ReLU()]))
