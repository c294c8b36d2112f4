import copy
import random
import warnings

import pytest
import torch
from torch import nn

import wincore_nb as wc
from tests.tune.loops import CONVOLUTIONS, build_namespace, train_epoch

gpu = pytest.mark.gpu


def train_without_and_with_graph(source=CONVOLUTIONS, epochs=3):
    """Return the losses and variables of a loop without a CUDA graph, and then with one."""
    results = []
    for code in ("", "net.forward = wc.tune.graphed(net)"):
        variables = build_namespace(source + code, "cuda")
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            results.append(([train_epoch(variables) for _ in range(epochs)], variables))
    return results


def test_cpu_model_runs_eagerly_and_reports_reason():
    model = nn.Linear(2, 2)
    expected = model(x := torch.ones(2))
    model.forward = wc.tune.graphed(model)
    assert model(x).equal(expected) and "CUDA" in model.forward.reason
    assert wc.tune.graphed(model) is model.forward
    other = copy.deepcopy(model)
    nn.init.zeros_(other.weight)
    assert other(x).equal(other.bias) and model(x).equal(expected)


PASTED = """
wc.tune.graph_optimizer(opt) if device == "cuda" else None
net.forward = wc.safe_compile(net.forward, backend="aot_eager", dynamic=False)
wc.precision.optimize_model(net, "bf16", memory_format="keep")
net.forward = wc.tune.graphed(net)
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_pasted_code_can_run_twice(device):
    variables = build_namespace(CONVOLUTIONS + PASTED, device)
    first_forward = variables["net"].forward
    train_epoch(variables)
    exec(PASTED, variables)
    with warnings.catch_warnings():
        warnings.simplefilter("error", wc.tune.GraphFallbackWarning)
        assert torch.tensor(train_epoch(variables)).isfinite().all()
    assert "outer wrapper" in first_forward.reason and first_forward.pool is None
    assert variables["net"].forward.replays == (5 if device == "cuda" else 0)


@gpu
def test_graph_matches_eager_with_scheduler_dropout_batch_norm_and_short_batch():
    (expected, plain), (actual, graphed) = train_without_and_with_graph()
    assert graphed["net"].forward.replays == 15
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(graphed["net"].state_dict(), plain["net"].state_dict())


@gpu
@pytest.mark.parametrize(
    "edit",
    [
        ("    opt.zero_grad()", "    if count % 3 == 0: opt.zero_grad(set_to_none=False)"),
        ("    loss.backward()", "    (loss + net(-x.cuda()).square().mean()).backward()"),
        ("    opt.step()", "    opt.step(); net[4].p = 0.5 if count > 7 else 0.1"),
        ("    opt.step()", "    opt.step(); net[1].train(count < 5); net[0].requires_grad_(count < 11)"),
        (
            "def train",
            "@torch.autocast('cuda', torch.bfloat16)\ndef train",
        ),
    ],
    ids=["accumulation", "two forward passes", "a changed setting", "freezing", "autocast around it"],
)
def test_graph_matches_eager_in_loop_variants(edit):
    (expected, _), (actual, graphed) = train_without_and_with_graph(CONVOLUTIONS.replace(*edit))
    assert graphed["net"].forward.replays >= 5
    torch.testing.assert_close(actual, expected)


@gpu
def test_replay_does_not_overwrite_earlier_outputs():
    model = nn.Linear(2, 2).cuda()
    inputs = torch.randn(3, 4, 2, device="cuda")
    expected, actual = [model(x) for x in inputs], []
    model.forward = wc.tune.graphed(model)
    for x in inputs:
        actual.append(model(x))
        actual[-1].sum().backward()
    assert model.forward.replays == 3
    torch.testing.assert_close(actual, expected)


class SideEffectLinear(nn.Linear):
    def __init__(self, side_effect):
        super().__init__(2, 2, device="cuda")
        self.side_effect, self.calls = side_effect, 0

    def forward(self, x):
        self.side_effect(self, x)
        return super().forward(x)


@gpu
@pytest.mark.parametrize(
    ("side_effect", "expected_message"),
    [
        (lambda model, x: x.sum().item(), "synchronizes with the GPU"),
        (lambda model, x: random.random(), "random state"),
        (lambda model, x: setattr(model, "calls", model.calls + 1), "changes calls"),
        (lambda model, x: torch.cuda.synchronize(), "without a CUDA graph"),
    ],
)
def test_failed_capture_falls_back_and_leaves_cuda_usable(side_effect, expected_message):
    model = SideEffectLinear(side_effect)
    model.forward = wc.tune.graphed(model)
    with pytest.warns(wc.tune.GraphFallbackWarning, match=expected_message):
        model(torch.ones(2, device="cuda")).sum().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(torch.ones(2, device="cuda")).sum().backward()
    assert model.calls in (0, 2) and model.bias.grad.tolist() == [2, 2]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(1, device="cuda") != torch.rand(1, device="cuda")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(2**28, device="cuda", dtype=torch.uint8)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


@pytest.mark.gpu
def test_recurrent_dropout_replays_after_eager_call_has_replaced_its_generator():
    model, x = torch.nn.GRU(8, 32, 2, dropout=0.5).cuda(), torch.randn(5, 4, 8, device="cuda")
    model.forward = wc.tune.graphed(model)
    outputs = []
    for inputs in (x, x[:, :3], x, x):
        torch.manual_seed(0)
        outputs.append(model(inputs)[0])
        outputs[-1].sum().backward()
        torch.cuda.empty_cache()
    assert model.forward.replays == 3 and not outputs[2].equal(outputs[3])
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
