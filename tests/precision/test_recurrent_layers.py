"""Recurrent layers keep their small gradients under bf16 autocast."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import wincore_nb as wc
from wincore_nb._torch import recurrent_autocast
from wincore_nb.precision import DeviceFacts

H100 = DeviceFacts("cuda", "NVIDIA H100", (9, 0))
LAYERS = {
    "lstm": partial(nn.LSTM, num_layers=2, bidirectional=True),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}


@pytest.fixture(autouse=True)
def reset_override():
    recurrent_autocast.set_recurrent_override(False)
    yield
    recurrent_autocast.set_recurrent_override(False)


class Tagger(nn.Module):
    def __init__(self, layer_name, call_style="plain"):
        super().__init__()
        self.encoder, self.recurrent = nn.Linear(8, 16), LAYERS[layer_name](16, 16)
        self.call_style = call_style

    def forward(self, x):
        x = self.encoder(x)
        if self.call_style == "packed":
            return self.recurrent(pack_padded_sequence(x, [6, 5, 5, 2]))[0].data
        if self.call_style == "checkpointed":
            return checkpoint(self.recurrent, x, use_reentrant=False)[0]
        return self.recurrent(x)[0]


def compute_gradients(model, forward, x):
    """Return the gradients of a loss whose output gradients are below the smallest fp16 value."""
    model.zero_grad()
    (forward(x).float().square().mean() * 1e-7).backward()
    return [weight.grad * 1e7 for weight in model.parameters()]


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["optimize_model", "amp", "graphed"])
@pytest.mark.parametrize("call_style", ["plain", "packed", "checkpointed"])
@pytest.mark.parametrize("layer_name", LAYERS)
def test_small_gradients_match_fp32(layer_name, call_style, route):
    if route == "graphed" and call_style != "plain":
        pytest.skip("it is not captured")
    torch.manual_seed(0)
    model, x = Tagger(layer_name, call_style).cuda(), torch.randn(6, 4, 8, device="cuda")
    expected = compute_gradients(model, model, x)
    if route == "amp":
        forward = wc.precision.amp("bf16").autocast()(model.forward)
    else:
        wc.precision.optimize_model(model, "bf16")
        forward = wc.tune.graphed(model) if route == "graphed" else model
    for _ in range(4):
        for actual, reference in zip(compute_gradients(model, forward, x), expected, strict=True):
            assert (actual - reference).norm() < 0.1 * reference.norm()


@pytest.mark.gpu
def test_fp16_autocast_is_unchanged_by_override():
    model, x = Tagger("lstm").cuda(), torch.randn(6, 4, 8, device="cuda")
    with torch.autocast("cuda", torch.float16):
        expected = model(x)
        recurrent_autocast.set_recurrent_override(True)
        torch.testing.assert_close(model(x), expected)
    assert expected.dtype == torch.float16


class DtypeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default):
            self.dtypes.add(args[0].dtype)
        return operator(*args, **kwargs or {})


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build")
@pytest.mark.parametrize(
    ("autocast_dtype", "expected_dtype"), [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)]
)
def test_override_selects_weight_dtype_only_under_bf16(monkeypatch, autocast_dtype, expected_dtype):
    recurrent_autocast.set_recurrent_override(True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        autocast = torch.autocast("cuda", autocast_dtype)
    with FakeTensorMode(), torch.backends.cudnn.flags(enabled=False):
        x, state = (torch.empty(length, 2, 4, device="cuda", dtype=autocast_dtype) for length in (3, 1))
        weights = [torch.empty(4, 4, device="cuda") for _ in range(2)]
        with autocast, DtypeRecorder() as recorder:
            output, _ = torch.rnn_tanh(x, state, weights, False, 1, 0.0, True, False, False)
    assert recorder.dtypes == {expected_dtype} and output.dtype == expected_dtype


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("is_needed", [True, False])
@pytest.mark.parametrize("mode", ["bf16", "fp32"])
def test_every_route_to_bf16_autocast_installs_override(monkeypatch, mode, is_needed):
    monkeypatch.setattr(recurrent_autocast, "needs_recurrent_override", lambda: is_needed)
    monkeypatch.setattr("wincore_nb.precision.autocast._set_tf32", lambda enabled: None)
    model, plan = Tagger("gru"), wc.precision.plan_precision(mode, H100)
    assert not recurrent_autocast.is_recurrent_override_enabled()
    for route in (
        lambda: wc.precision.optimize_model(model, mode, device=H100),
        lambda: pickle.loads(pickle.dumps(model)),
        lambda: copy.deepcopy(model),
        lambda: wc.precision.amp(mode, H100),
        plan.autocast,
    ):
        recurrent_autocast.set_recurrent_override(False)
        route()
        assert recurrent_autocast.is_recurrent_override_enabled() == (is_needed and mode == "bf16")
        assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::lstm.input", "AutocastCUDA") == (
            is_needed and mode == "bf16"
        )
