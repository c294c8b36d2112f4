import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wincore_nb as wc
from tests.tune.memory.programs import DEVICES, collect_gradients, compute_error
from wincore_nb.tune.memory.chunked_loss import find_output_layer
from wincore_nb.tune.memory.deferred_tensor import get_pending_value

CLASS_COUNT = 13
# The loss, and whether it needs the logits in full.
LOSSES = {
    "view": (lambda x, y: F.cross_entropy(x.view(-1, x.size(-1)), y.view(-1)), False),
    "shift": (
        lambda x, y: F.cross_entropy(x[..., :-1, :].contiguous().flatten(0, 1), y[:, 1:].flatten()),
        False,
    ),
    "transpose": (lambda x, y: nn.CrossEntropyLoss()(x.float().transpose(1, 2), y), False),
    "permute": (lambda x, y: F.cross_entropy(x.permute(1, 2, 0), y.T, reduction="none")[1].sum(), False),
    "mask": (lambda x, y: F.cross_entropy(x[y > 3], y[y > 3], reduction="sum"), False),
    "last": (lambda x, y: F.cross_entropy(x[:, -1], y[:, -1], label_smoothing=0.1), False),
    "weights": (
        lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), torch.arange(13.0).to(x.device)),
        False,
    ),
    "nll": (lambda x, y: F.nll_loss(F.log_softmax(x, dim=-1).flatten(0, 1), y.flatten()), False),
    "gather": (
        lambda x, y: x.log_softmax(-1).gather(2, y.abs()[..., None] % 13).sum(1).sigmoid().mean(),
        False,
    ),
    "gather_two": (
        lambda x, y: x.log_softmax(-1).gather(2, y.abs()[..., None].repeat(1, 1, 2) % 13).mean(),
        True,
    ),
    "raw_nll": (lambda x, y: F.nll_loss(x.flatten(0, 1), y.flatten()), True),
    "temperature": (lambda x, y: F.cross_entropy(x.flatten(0, 1) / 2, y.flatten()), False),
    "soft_cap": (
        lambda x, y: F.cross_entropy((3 * torch.tanh(x / 3)).float().flatten(0, 1), y.flatten()),
        False,
    ),
    "reciprocal": (lambda x, y: F.cross_entropy(2 / (x.flatten(0, 1) ** 2 + 1), y.flatten()), True),
    "in_place": (lambda x, y: F.cross_entropy(x.mul_(2).flatten(0, 1), y.flatten()), True),
    "class_slice": (lambda x, y: F.cross_entropy(x[..., 1:].flatten(0, 1), y.clamp(0, 5).flatten()), True),
    "wrong_reshape": (lambda x, y: F.cross_entropy(x.reshape(3, 13, 5), y), True),
    "soft_labels": (lambda x, y: F.cross_entropy(x[0], torch.ones(5, 13, device=x.device) / 13), False),
    "time_softmax": (lambda x, y: F.nll_loss(x.log_softmax(1).flatten(0, 1), y.flatten()), True),
}


def build_language_model(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(CLASS_COUNT, 4), nn.Linear(4, CLASS_COUNT)).to(device)
    model[1].weight = model[0].weight
    tokens = torch.randint(CLASS_COUNT, (3, 5), device=device)
    return model, tokens, tokens.roll(1).masked_fill(tokens < 3, -100)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("has_torch_operator", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient_are_unchanged(name, has_torch_operator, device, monkeypatch):
    if not has_torch_operator:
        monkeypatch.delattr(F, "linear_cross_entropy", raising=False)
    (model, tokens, labels), (compute_loss, needs_logits) = build_language_model(device), LOSSES[name]
    (expected_loss := compute_loss(model(tokens), labels)).backward()
    expected = collect_gradients(model)
    wc.tune.chunk_cross_entropy(model, 4)
    (loss := compute_loss(logits := model(tokens), labels)).backward()
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert compute_error(collect_gradients(model), expected) < 1e-5
    assert needs_logits or get_pending_value(logits)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_gives_fp32_loss_and_usual_gradient(device):
    model, tokens, labels = build_language_model(device)
    results = []
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            loss = F.cross_entropy((logits := model(tokens)).flatten(0, 1), labels.flatten())
        loss.backward()
        results.append(collect_gradients(model))
        assert (logits.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
        wc.tune.chunk_cross_entropy(model)
    assert compute_error(*results) < 0.02


def test_logits_read_after_update_have_original_values():
    model, tokens, labels = build_language_model()
    expected = model(tokens).detach()
    wc.tune.chunk_cross_entropy(model)
    F.cross_entropy((logits := model(tokens)).flatten(0, 1), labels.flatten()).backward()
    torch.optim.SGD(model.parameters(), 10.0).step()
    assert torch.equal(logits.detach().argmax(dim=-1), expected.argmax(-1)) and get_pending_value(logits)
    assert torch.allclose(logits, expected, atol=1e-6)


class TiedModel(nn.Module):
    def __init__(self, compute_logits):
        super().__init__()
        self.embedding, self.compute_logits = nn.Embedding(CLASS_COUNT, 4), compute_logits

    def forward(self, tokens):
        return self.compute_logits(self.embedding(tokens).tanh(), self.embedding.weight)


@pytest.mark.parametrize(
    ("compute_logits", "is_deferred"),
    [
        (F.linear, True),
        (lambda x, weight: F.linear(x, weight, bias=weight.sum(1)), True),
        (lambda x, weight: x @ weight.T, True),
        (lambda x, weight: torch.matmul(x, weight.transpose(0, 1)) * 0.5, True),
        (lambda x, weight: x @ weight.detach().T, False),
        (lambda x, weight: x @ weight.view(4, -1), False),
    ],
)
def test_product_with_embedding_is_chunked(compute_logits, is_deferred):
    _, tokens, labels = build_language_model()
    model, gradients = TiedModel(compute_logits), []
    for _ in range(2):
        F.cross_entropy((logits := model(tokens)).flatten(0, 1), labels.flatten()).backward()
        gradients.append(collect_gradients(model))
        wc.tune.chunk_cross_entropy(model, 4)
    assert compute_error(*gradients) < 1e-5 and bool(get_pending_value(logits)) == is_deferred


def test_output_layer_is_not_a_hidden_projection():
    classifier = nn.Sequential(*(nn.Linear(*sizes) for sizes in [(4, 16), (16, 4), (4, 16), (16, 4), (4, 2)]))
    assert find_output_layer(classifier) is None
    with pytest.raises(ValueError, match="Pass the layer"):
        wc.tune.chunk_cross_entropy(classifier)
    with pytest.raises(ValueError, match="chunk_count"):
        wc.tune.chunk_cross_entropy(classifier[0], 0)
