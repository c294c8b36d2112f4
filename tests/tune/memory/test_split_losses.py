"""`split_batches` gives the whole batch's gradient for any loss, or refuses the model."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import wincore_nb as wc
from tests.tune.memory.memory_cap import MemoryCap
from tests.tune.memory.programs import DEVICES, collect_gradients, compute_error


class Tagger(nn.Module):
    """Returns `compute_output(self, logits, labels)`."""

    def __init__(self, compute_output=lambda model, logits, labels: logits):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))
        self.log_weights, self.compute_output = nn.Parameter(torch.tensor([0.3, -0.2])), compute_output
        self.pass_count = 0

    def forward(self, x, labels=None):
        self.pass_count += 1
        return self.compute_output(self, self.body(x).transpose(1, 2), labels)


def create_batch(batch_size=7, device="cpu"):
    """The first three samples have no padding, so that a test on them cannot reveal a wrong weight."""
    lengths = torch.randint(1, 6, (batch_size, 1))
    lengths[:3] = 5
    labels = torch.randint(4, (batch_size, 5)).masked_fill(torch.arange(5) >= lengths, -100)
    return torch.randn(batch_size, 5, 3, device=device), labels.to(device)


def add_in_place(model, x, y):
    losses = x.new_zeros(2)
    losses[0] += F.cross_entropy(x, y)
    losses[1] += x.square().mean()
    total = losses.sum()
    total *= 3
    return total


def compute_dice(model, x, y):
    probabilities, is_target = x.softmax(1)[:, 0], y == 0
    return 1 - 2 * (probabilities * is_target).sum() / (probabilities.sum() + is_target.sum())


# Each loss, and whether one forward pass for each micro-batch suffices inside and outside the model.
LOSSES = {
    "two_counts": (lambda _, x, y: F.cross_entropy(x, y) + x.square().mean(), True),
    "sum_and_mean": (lambda _, x, y: x.abs().sum() * 0.01 + F.cross_entropy(x, y), True),
    "constant_divisor": (lambda _, x, y: x.square().sum() / 2, True),
    "batch_size_divisor": (lambda _, x, y: (x.square().sum() + 0.5 * x.abs().sum()) / len(x), True),
    "clamped_count": (
        lambda _, x, y: (x.square().sum(1) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1),
        True,
    ),
    "weight_penalty": (lambda m, x, y: F.cross_entropy(x, y) + m.body[0].weight.square().sum(), True),
    "learned_weights": (
        lambda m, x, y: (torch.stack([F.cross_entropy(x, y), x.square().mean()]) * m.log_weights.exp()).sum(),
        False,
    ),
    "weighted_mse": (lambda _, x, y: F.mse_loss(x[:, 0], x[:, 1], weight=y.clamp(min=-1) + 1.5), False),
    "weighted_l1": (lambda _, x, y: F.l1_loss(x[:, 0], x[:, 1], weight=y.clamp(min=-1) + 1.5), False),
    "in_place": (add_in_place, False),
    "dice": (compute_dice, False),
    "square_root": (lambda _, x, y: F.cross_entropy(x, y).sqrt(), False),
}
MIXING_LOSSES = {
    "centered": lambda _, x, y: (x - x.mean(0)).square().mean(),
    "contrastive": lambda _, x, y: F.cross_entropy(x.flatten(1) @ x.flatten(1).T, torch.arange(len(x))),
    "softmax": lambda _, x, y: (x.softmax(0) * x).mean(),
    "neighbors": lambda _, x, y: (x * x.roll(1, 0)).mean(),
    "sampled": lambda _, x, y: (F.dropout(x + torch.randn_like(x), 0.1) - x.mean(0)).square().mean(),
}


def assert_split_is_exact(model, compute_loss, size):
    (expected_loss := compute_loss()).backward()
    expected = collect_gradients(model)
    wc.tune.split_batches(model, size)
    for _ in range(2):
        model.pass_count = 0
        (loss := compute_loss()).backward()
        assert compute_error(collect_gradients(model), expected) < 1e-5
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_each_term_has_its_own_weight(name, is_inside, device):
    torch.manual_seed(0)
    (x, y), (function, needs_one_pass) = create_batch(device=device), LOSSES[name]
    model = (Tagger(function) if is_inside else Tagger()).to(device)
    assert_split_is_exact(model, lambda: model(x, y) if is_inside else function(model, model(x), y), 2)
    assert model.pass_count == 4 or not needs_one_pass
    with torch.no_grad():
        torch.testing.assert_close(model(x, y), model.forward.__wrapped__(x, y))


CALLS = [
    *(lambda x, dim=dim: x.softmax(dim) for dim in (0, 1, -1, -3)),
    *(lambda x, dim=dim: x - x.mean(dim, keepdim=True) for dim in (0, 1)),
    *(lambda x, dim=dim: F.normalize(x, dim=dim) for dim in (0, 2)),
    *(lambda x, dim=dim: x.gather(dim, torch.zeros(x.shape, dtype=torch.long)) for dim in (0, 1)),
    *(lambda x, dim=dim: x.index_select(dim, torch.arange(4).flip(0)) for dim in (0, 1)),
    *(lambda x, dim=dim: torch.cat([x, -x], dim).reshape(2, 4, 4, 4).sum(0) for dim in (0, 1)),
    *(lambda x, ndim=ndim: x * torch.arange(4.0).view(4, *[1] * ndim) for ndim in range(3)),
    lambda x: x.transpose(0, 1),
    lambda x: x.permute(0, 2, 1),
    lambda x: x[torch.arange(4).flip(0)],
    lambda x: F.pad(x[1:], (0, 0, 0, 0, 0, 1)),
    lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    lambda x: x.reshape(16, 4).tanh().view(4, 4, 4),
    lambda x: x.reshape(2, 32).softmax(1).view(4, 4, 4),
    lambda x: x @ torch.arange(16.0).view(4, 4),
    lambda x: (torch.arange(16.0).view(4, 4) @ x.flatten(1)).view(4, 4, 4),
    lambda x: x / (1 + x.abs().sum()),
]


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(st.sampled_from(CALLS), min_size=1, max_size=3), st.integers(1, 3))
def test_any_calls_outside_model_give_exact_gradient(calls, size):
    """Every dimension has the batch's size, so that no shape reveals which one is the batch."""
    torch.manual_seed(0)
    model, inputs, targets = Tagger().double(), *torch.randn(2, 4, 4, 4, dtype=torch.float64)

    def compute_loss():
        x = model(inputs[..., :3]).float()
        for call in calls:
            x = call(x)
        return F.mse_loss(x, targets.float())

    compute_loss().backward()
    expected = collect_gradients(model)
    wc.tune.split_batches(model, size)
    compute_loss().backward()
    torch.testing.assert_close(
        collect_gradients(model), expected, rtol=1e-3, atol=1e-5 * (1 + expected.norm().item())
    )


@pytest.mark.parametrize("name", MIXING_LOSSES)
def test_model_that_mixes_samples_is_refused_unless_allowed(name):
    torch.manual_seed(0)
    model, batch = Tagger(MIXING_LOSSES[name]), create_batch()
    wc.tune.split_batches(model, 3)
    with pytest.raises(ValueError, match=r"mixes samples.*allow_mixing=True"):
        model(*batch)
    wc.tune.split_batches(model, 3, allow_mixing=True)
    model(*batch).backward()
    assert collect_gradients(model).any()


def test_batch_norm_is_refused_only_in_training_mode():
    model, inputs = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(8, 3)
    wc.tune.split_batches(model, 4)
    assert model.eval()(inputs).shape == (8, 3)
    with pytest.raises(ValueError, match="batch norm"):
        model.train()(inputs)


def test_time_dimension_is_refused_as_batch():
    torch.manual_seed(0)
    wc.tune.split_batches(model := nn.TransformerEncoderLayer(4, 1, 4), 2)
    with pytest.raises(ValueError, match="dim=0 is not its batch dimension"):
        model(torch.randn(6, 5, 4))


def test_calibration_leaves_random_numbers_unchanged():
    torch.manual_seed(0)
    model, inputs = Tagger(lambda _, x, y: x + torch.randn_like(x)), create_batch()[0]
    wc.tune.split_batches(model, 3)
    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        with torch.no_grad():
            outputs.append(model(inputs))
    assert torch.equal(*outputs)


def test_loss_that_branches_on_data_is_refused():
    def compute_loss(model, x, y):
        return F.cross_entropy(x, y) + (x.square().mean() if (y < 0).any() else 0)

    torch.manual_seed(0)
    wc.tune.split_batches(model := Tagger(compute_loss), 2)
    with pytest.raises(RuntimeError, match="formula differs"):
        model(*create_batch()).backward()


def test_loss_of_unknown_weight_is_refused_if_labels_are_ignored():
    torch.manual_seed(0)
    model, (x, y) = Tagger(lambda _, x, y: x.square().sum() * (1 / len(x))), create_batch()
    assert_split_is_exact(model, lambda: model(x, y.clamp(min=0)), 2)
    with pytest.raises(RuntimeError, match="some labels are ignored"):
        model(x, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda _, x, y: F.cross_entropy(x, y, ignore_index=4),
        lambda _, x, y: (x.square().sum(1) * (y < 4)).sum() / (y < 4).sum(),
        lambda _, x, y: x.mT[y < 4].square().mean(),
    ],
    ids=["ignore_index", "mask", "selection"],
)
def test_compiled_loss_with_padding_is_refused(compute_loss):
    torch.manual_seed(0)
    model, (x, y) = Tagger(compute_loss), create_batch()
    model.compute_output = torch.compile(compute_loss, backend="aot_eager")
    wc.tune.split_batches(model, 2)
    with pytest.raises(RuntimeError, match="compiled or custom code reduces it"):
        model(x, y.masked_fill(y < 0, 4))


def test_second_backward_pass_through_other_output_is_refused():
    model = Tagger(lambda model, x, y: (x, x.detach() * model.log_weights[0]))
    wc.tune.split_batches(model, 2)
    first, second = model(create_batch()[0])
    first.mean().backward()
    with pytest.raises(RuntimeError, match="called again"):
        second.mean().backward()


@pytest.mark.parametrize("holds_output", [False, True])
def test_large_output_exists_whole_only_if_loop_holds_it(holds_output):
    torch.manual_seed(0)
    model, inputs, labels = nn.Linear(2, 1024), torch.randn(64, 2), torch.randint(1024, (64,))
    expected = model(inputs)
    wc.tune.split_batches(model, 2)
    with MemoryCap(int((0.4 + holds_output) * expected.nbytes)):
        loss = F.cross_entropy((output := model(inputs)).clamp(-3, 3), labels)
        output = output if holds_output else None
        loss.backward()
    assert loss.item() == pytest.approx(F.cross_entropy(expected.clamp(-3, 3), labels).item())
    assert output is None or torch.allclose(output, expected, atol=1e-6)


class ListModel(nn.Module):
    def __init__(self, compute_output):
        super().__init__()
        self.layer, self.compute_output = nn.Linear(3, 4), compute_output

    def forward(self, samples, targets):
        return self.compute_output([self.layer(each) for each in samples], [x["labels"] for x in targets])


# The model's output, and the loss that the loop computes from it and the labels.
LIST_OUTPUTS = {
    "losses": (lambda x, y: {"class": F.cross_entropy(torch.cat(x), torch.cat(y))}, lambda x, y: x["class"]),
    "loop": (lambda x, y: sum(map(F.cross_entropy, x, y)) / len(x), lambda x, y: x),
    "pooled": (lambda x, y: torch.stack([each.mean(0) for each in x]), lambda x, y: x.square().mean()),
    "rows": (lambda x, y: torch.cat(x), lambda x, y: F.cross_entropy(x, torch.cat(y))),
    "list": (lambda x, y: x, lambda x, y: sum(map(F.cross_entropy, x, y))),
}


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", LIST_OUTPUTS)
def test_list_of_samples_is_split(name, size):
    torch.manual_seed(0)
    samples = [torch.randn(length, 3) for length in (7, 2, 5, 7, 1, 3, 2)]
    labels = [torch.randint(4, (len(each),)) for each in samples]
    (compute_output, compute_loss), targets = LIST_OUTPUTS[name], [{"labels": each} for each in labels]
    model, gradients = ListModel(compute_output), []
    for each in (len(samples), size):
        wc.tune.split_batches(model, each, dim=None)
        compute_loss(model(samples, targets), labels).backward()
        gradients.append(collect_gradients(model))
    assert compute_error(*gradients) < 1e-5


def test_list_beside_batched_tensor_is_split_too():
    torch.manual_seed(0)
    model = Tagger(
        lambda _, x, lengths: torch.stack([row[:, n - 1] for row, n in zip(x, lengths, strict=True)])
    )
    inputs = create_batch()[0]
    assert_split_is_exact(model, lambda: model(inputs, [5, 1, 2, 3, 4, 2, 2]).square().mean(), 3)
