import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wincore_nb as wc
from tests.tune.memory.programs import DEVICES, collect_gradients, compute_error
from wincore_nb.tune.loss_scaling import stop_loss_scaling


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return 2 * tensor

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def update_in_place(logits, labels):
    loss = F.cross_entropy(logits, labels)
    loss /= 4
    loss += 0.1 * logits.square().mean()
    return loss


def read_before_backward(logits, labels):
    loss = F.cross_entropy(logits, labels)
    assert loss.item() > 0
    return loss


def mask_in_place(logits, labels):
    view = logits[:, 1:]
    logits[:, 1] = 0
    return view.square().mean()


# The loss, and the forward passes that the third step takes on four micro-batches.
LOSSES = {
    "ignored_labels": (F.cross_entropy, 4),
    "class_weights": (lambda x, y: F.cross_entropy(x, y, torch.arange(1.0, 6, device=x.device)), 4),
    "sum": (lambda x, y: nn.CrossEntropyLoss(reduction="sum")(x, y) / 3, 4),
    "masked_mean": (lambda x, y: (x.sum(1) * (y >= 0)).square().sum() / (y >= 0).sum(), 4),
    "in_place": (update_in_place, 4),
    "root_mean_square": (lambda x, y: x.square().mean().sqrt(), 7),
    "contrastive": (
        lambda x, y: F.cross_entropy(x @ x.transpose(0, 1), torch.arange(11, device=x.device)),
        7,
    ),
    "item": (read_before_backward, 7),
    "custom_function": (lambda x, y: Doubling.apply(x).square().mean(), 7),
    "setitem": (mask_in_place, 7),
}


def build_classifier(device="cpu", dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 5)).to(device)
    labels = torch.tensor([-100, -100, -100, 1, 2, -100, 0, 4, 3, 3, -100], device=device)
    return model, torch.randn(11, 6, device=device), labels


def record_sizes(layer):
    sizes = []
    layer.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    return sizes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient_equal_those_of_whole_batch(name, device):
    (model, inputs, labels), (compute_loss, pass_count) = build_classifier(device), LOSSES[name]
    (expected_loss := compute_loss(model(inputs), labels)).backward()
    expected = collect_gradients(model)
    wc.tune.split_batches(model, 3)
    sizes = record_sizes(model[0])
    for _ in range(3):
        sizes.clear()
        (loss := compute_loss(model(inputs), labels)).backward()
        assert compute_error(collect_gradients(model), expected) < 1e-5
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert max(sizes) == 3 and len(sizes) == pass_count


def test_correction_repeats_dropout_masks():
    gradients = []
    for is_read_early in (False, True):
        model, inputs, _ = build_classifier(dropout=0.5)
        wc.tune.split_batches(model, 3)
        model.forward.model.miss_count = 2 * is_read_early
        model(inputs).square().mean().sqrt().backward()
        gradients.append(collect_gradients(model))
    assert compute_error(*gradients) < 1e-5


class Scorer(nn.Module):
    """Computes its own loss, in the ways that language models do."""

    def __init__(self, reduce_loss):
        super().__init__()
        self.embedding, self.head, self.reduce_loss = nn.Embedding(9, 4), nn.Linear(4, 9), reduce_loss

    def forward(self, tokens, labels, total=None):
        logits = self.head(self.embedding(tokens))
        return {"loss": self.reduce_loss(logits.transpose(1, 2), labels, total), "logits": logits}


REDUCTIONS = {
    "mean": lambda x, y, total: F.cross_entropy(x, y),
    "shifted": lambda x, y, total: F.cross_entropy(x[..., :-1], y[:, 1:]),
    "total": lambda x, y, total: F.cross_entropy(x, y, reduction="sum") / total,
    "own_count": lambda x, y, total: F.cross_entropy(x, y, reduction="none").sum() / (y >= 0).sum(),
    "positions": lambda x, y, total: F.cross_entropy(x, y, reduction="none").mean(),
}


@pytest.mark.parametrize("chunks_loss", [False, True])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_loss_inside_model_is_weighted_by_its_labels(name, chunks_loss):
    for seed in range(4):
        torch.manual_seed(seed)
        model, tokens = Scorer(REDUCTIONS[name]), torch.randint(9, (7, 6))
        labels = tokens.masked_fill(torch.arange(6) >= torch.randint(2, 7, (7, 1)), -100)
        if seed == 3:
            labels[2:4] = -100  # a micro-batch whose own mean is NaN
        arguments = {"tokens": tokens, "labels": labels, "total": torch.tensor(20)}
        (expected_output := model(**arguments))["loss"].backward()
        expected = collect_gradients(model)
        if chunks_loss:
            wc.tune.chunk_cross_entropy(model, 3)
        wc.tune.split_batches(model, 2)
        model(**arguments)  # the first call also tests the model
        sizes = record_sizes(model.embedding)
        (output := model(**arguments))["loss"].backward()
        assert compute_error(collect_gradients(model), expected) < 1e-5 and len(sizes) == 4
        assert output["loss"].item() == pytest.approx(expected_output["loss"].item(), rel=1e-5)
        assert torch.allclose(output["logits"], expected_output["logits"], atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_scaler_autocast_and_accumulation_give_usual_update(device):
    updates = []
    for size in (11, 4):
        model, inputs, labels = build_classifier(device)
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1.0), torch.amp.GradScaler(device, 256.0)
        wc.tune.split_batches(model, size)
        for factor in (1, -2):
            with torch.autocast(device, torch.bfloat16):
                loss = F.cross_entropy(model(factor * inputs), labels)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        updates.append(nn.utils.parameters_to_vector(model.parameters()).detach() - before)
    assert compute_error(*updates) < 0.02


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_is_unchanged_under_scale_losses(device):
    gradients = []
    for size in (11, 4):
        model, inputs, labels = build_classifier(device)
        wc.tune.scale_losses(optimizer := torch.optim.SGD(model.parameters(), 1.0))
        wc.tune.split_batches(model, size)
        F.cross_entropy(model(inputs), labels).backward()
        stop_loss_scaling(optimizer)
        gradients.append(collect_gradients(model))
    assert compute_error(*gradients) < 1e-5 and not model.forward.model.miss_count


def test_upstream_module_and_second_call_receive_gradients():
    model, inputs, labels = build_classifier()
    both = nn.ModuleList([model, encoder := nn.Linear(6, 6)])
    gradients = []
    for size in (11, 4):
        wc.tune.split_batches(model, size)
        (F.cross_entropy(model(encoder(inputs)), labels) + (model(inputs) * model(-inputs)).mean()).backward()
        gradients.append(collect_gradients(both))
    assert compute_error(*gradients) < 1e-5


def test_sequence_first_model_is_split_along_dim():
    torch.manual_seed(0)
    model, inputs = nn.LSTM(3, 4), torch.randn(6, 7, 3)
    results = []
    for size in (7, 3):
        wc.tune.split_batches(model, size, dim=1)
        output, (hidden, _) = model(inputs)
        (output.square().mean() + hidden.mean()).backward()
        results.append(collect_gradients(model))
    assert compute_error(*results) < 1e-5 and hidden.shape == (1, 7, 4)


def test_padding_mask_of_sequence_first_model_is_split_along_its_first_dimension():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0)
    masks = [torch.arange(length) >= torch.randint(1, length, (5, 1)) for length in (3, 5)]
    calls = [(torch.randn(each.shape[1], 5, 4), None, each) for each in masks]
    expected = [model(*each) for each in calls]
    wc.tune.split_batches(model, 2, dim=1)
    assert all(torch.allclose(model(*x), y, atol=1e-5) for x, y in zip(calls, expected, strict=True))


def test_mask_is_not_split_when_its_length_equals_batch_size():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0, batch_first=True)
    calls = [(torch.randn(5, n, 4), nn.Transformer.generate_square_subsequent_mask(n)) for n in (3, 5)]
    expected = [model(*each) for each in calls]
    wc.tune.split_batches(model, 2)
    assert all(torch.allclose(model(*x), y, atol=1e-5) for x, y in zip(calls, expected, strict=True))


@pytest.mark.slow
def test_text_generation_is_unchanged():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0)
    model, prompts = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (9, 9))
    expected = model.generate(prompts, max_new_tokens=4, pad_token_id=0)
    wc.tune.chunk_cross_entropy(model)
    wc.tune.split_batches(model, 2)
    assert torch.equal(model.generate(prompts, max_new_tokens=4, pad_token_id=0), expected)


def test_copies_and_evaluation_are_split_too():
    model, inputs, _ = build_classifier()
    expected = model(inputs)
    wc.tune.split_batches(model, 4)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        sizes = record_sizes(other[0])
        with torch.no_grad():
            assert type(output := other(inputs)) is torch.Tensor and torch.allclose(
                output, expected, atol=1e-6
            )
        assert sizes[-3:] == [4, 4, 3]


def test_input_modified_before_backward_is_rejected():
    model, inputs, labels = build_classifier()
    wc.tune.split_batches(model, 4)
    loss = F.cross_entropy(model(inputs), labels)
    inputs.zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


def test_invalid_size_is_rejected():
    with pytest.raises(ValueError, match="size=0"):
        wc.tune.split_batches(nn.Linear(2, 2), 0)
