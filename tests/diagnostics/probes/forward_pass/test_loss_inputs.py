"""`loss_input_mismatch` and `loss_broadcast`. A comment marks each line at fault."""

import gc
import linecache
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

import wincore_nb as wc
from tests.diagnostics.probes.forward_pass.programs import (
    DEVICES,
    create_mlp,
    select_issues,
    train_model,
    watch_training,
)


def get_source_text(issue):
    file_name, line_number = issue.data["source"].split(":")
    assert __file__.endswith(file_name)
    return linecache.getline(__file__, int(line_number))


def apply_softmax_twice(logits, labels):
    probabilities = F.softmax(logits, dim=1)  # fault
    return F.cross_entropy(probabilities, labels)


def apply_softmax_before_log_softmax(logits, labels):
    probabilities = logits.softmax(-1)  # fault
    return F.nll_loss(F.log_softmax(probabilities / 2, 1), labels)


def apply_sigmoid_twice(logits, labels):
    probabilities = torch.sigmoid(logits)  # fault
    return F.binary_cross_entropy_with_logits(probabilities[:, 0], (labels == 0).float())


def apply_relu_to_logits(logits, labels):
    scores = F.relu(logits)  # fault
    return F.cross_entropy(scores, labels)


def pass_probabilities_as_logits(logits, labels):
    probabilities = logits.softmax(-1)  # fault
    return -Categorical(logits=probabilities).log_prob(labels).mean()


def pass_logits_to_nll(logits, labels):
    return nn.NLLLoss()(logits, labels)  # fault


def weight_nll_of_probabilities(logits, labels):
    probabilities = logits.softmax(1)  # fault
    return (F.nll_loss(probabilities, labels, reduction="none") * (labels + 1)).mean()


def weight_nll_of_logits(logits, labels):
    losses = F.nll_loss(logits, labels, reduction="none")  # fault
    return (losses * (labels > 0)).sum() / len(labels)


def pass_probabilities_to_kl(logits, labels):
    probabilities = logits.softmax(1)  # fault
    return F.kl_div(probabilities, F.one_hot(labels, 4).float(), reduction="batchmean")


def normalize_over_batch(logits, labels):
    log_probabilities = F.log_softmax(logits, dim=0)  # fault
    return F.nll_loss(log_probabilities, labels)


def normalize_over_batch_by_hand(logits, labels):
    probabilities = F.softmax(logits, dim=0)  # fault
    return -(probabilities.log() * F.one_hot(labels, 4)).sum(1).mean()


def use_one_class(logits, labels):
    return F.cross_entropy(logits[:, :1], labels[:, None].float())  # fault


def swap_arguments(logits, labels):
    return F.binary_cross_entropy_with_logits(F.one_hot(labels, 4).float(), logits)  # fault


def use_signed_labels(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, 2.0 * F.one_hot(labels, 4) - 1)  # fault


def bound_regression_output(logits, labels):
    prediction = logits[:, 0].tanh()  # fault
    return F.mse_loss(prediction, labels.float())


def bound_output_of_hand_written_loss(logits, labels):
    prediction = logits.sigmoid()  # fault
    return (3.0 * F.one_hot(labels, 4) - prediction).square().mean()


def omit_action_selection(logits, labels):
    return F.mse_loss(logits, labels[:, None].float())  # fault


def round_prediction(logits, labels):
    prediction = logits[:, 0].round()  # fault
    return F.mse_loss(prediction, labels.float())


def broadcast_builtin_loss(logits, labels):
    return F.l1_loss(logits[:, :1], labels.float())  # fault


def broadcast_difference(logits, labels):
    error = logits[:, :1] - labels  # fault
    return error.square().mean()


def broadcast_advantages(logits, labels):
    log_probabilities = logits.log_softmax(1).gather(1, labels[:, None])
    weighted = log_probabilities * (labels - 1.5)  # fault
    return -weighted.mean()


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("compute_loss", "kind"),
    [
        (apply_softmax_twice, "activation_before_loss"),
        (apply_softmax_before_log_softmax, "activation_before_loss"),
        (apply_sigmoid_twice, "activation_before_loss"),
        (apply_relu_to_logits, "activation_before_loss"),
        (pass_probabilities_as_logits, "activation_before_loss"),
        (pass_logits_to_nll, "not_log_probabilities"),
        (weight_nll_of_probabilities, "not_log_probabilities"),
        (weight_nll_of_logits, "not_log_probabilities"),
        (pass_probabilities_to_kl, "not_log_probabilities"),
        (normalize_over_batch, "softmax_dimension"),
        (normalize_over_batch_by_hand, "softmax_dimension"),
        (use_one_class, "single_class"),
        (swap_arguments, "swapped_arguments"),
        (use_signed_labels, "target_range"),
        (bound_regression_output, "unreachable_targets"),
        (bound_output_of_hand_written_loss, "unreachable_targets"),
        (omit_action_selection, "broadcast"),
        (round_prediction, "zero_gradient"),
        (broadcast_builtin_loss, "broadcast"),
        (broadcast_difference, "broadcast"),
        (broadcast_advantages, "broadcast"),
    ],
)
def test_loss_mistake_is_reported_at_its_line(compute_loss, kind, device):
    issues = watch_training(create_mlp(), compute_loss, device=device, step_count=20)
    (issue,) = [issue for issue in issues if issue.severity != "info"]
    assert issue.code == ("loss_broadcast" if kind == "broadcast" else "loss_input_mismatch")
    assert (issue.data["kind"], issue.step) == (kind, 0)
    assert issue.data["source"] in issue.message
    assert get_source_text(issue).endswith("# fault\n")
    assert "wincore_nb" not in map(sys.monitoring.get_tool, range(6))


def compute_focal_loss(logits, labels):
    log_probabilities = logits.log_softmax(1)
    return F.nll_loss((1 - log_probabilities.exp()) ** 2 * log_probabilities, labels)


def compute_contrastive_loss(logits, labels):
    similarities = logits @ logits.T
    similarities = similarities - similarities.amax(1, keepdim=True).detach()
    log_probabilities = similarities - similarities.exp().sum(1, keepdim=True).log()
    return -((labels[:, None] == labels) * log_probabilities).mean()


def compute_cox_loss(logits, labels):
    risks = logits[:, 0]
    return -(risks - (risks.exp() * (labels >= labels[:, None])).sum(1).log()).mean()


def compute_distances(logits, labels):
    norms = logits.square().sum(1, keepdim=True)
    return (norms + norms.T - 2 * logits @ logits.T).mean()


CORRECT_LOSSES = {
    "focal": compute_focal_loss,
    "contrastive": compute_contrastive_loss,
    "cox": compute_cox_loss,
    "distances": compute_distances,
    "log_softmax before cross_entropy": lambda x, y: F.cross_entropy(x.log_softmax(1), y),
    "log of softmax": lambda x, y: F.nll_loss((x.softmax(1) + 1e-8).log(), y),
    "nll as gather": lambda x, y: -(-F.nll_loss(x.softmax(1), y, reduction="none")).log().mean(),
    "soft targets": lambda x, y: F.cross_entropy(x / 2, (3.0 * F.one_hot(y, 4)).softmax(1)),
    "kl": lambda x, y: F.kl_div(x.log_softmax(1), F.one_hot(y, 4).float(), reduction="batchmean"),
    "bce": lambda x, y: F.binary_cross_entropy(x.sigmoid(), F.one_hot(y, 4).float()),
    "capped logits": lambda x, y: F.cross_entropy(30 * (x / 30).tanh(), y),
    "bounded regression": lambda x, y: F.mse_loss(x[:, 0].sigmoid(), y / 3),
    "ranking": lambda x, y: F.softplus((x[:, :1] - x[:, 0]) * (y[:, None] - y).sign()).mean(),
    "pair differences": lambda x, y: (x[:, 0, None] - x[:, 0] - (y[:, None] - y)).square().mean(),
    "energy distance": lambda x, y: 2 * (x[:, :1] - y).abs().mean() - (x[:, :1] - x[:, 0][None]).abs().mean(),
    "mixed head": lambda x, y: F.cross_entropy(torch.cat([x.sigmoid(), x], 1)[:, 4:], y),
    "chamfer": lambda x, y: (x[:, :1] - y).abs().min(1).values.mean(),
    "listwise": lambda x, y: -(x[:, :1].log_softmax(0) * y[:, None]).mean(),
    "satisfied hinge": lambda x, y: F.cross_entropy(x, y) + F.relu(x - 100).mean(),
    "categorical": lambda x, y: -Categorical(probs=x.softmax(1)).log_prob(y).mean(),
}


@pytest.mark.parametrize("name", CORRECT_LOSSES)
def test_correct_loss_has_no_issue(name):
    assert watch_training(create_mlp(), CORRECT_LOSSES[name], lr=0.01) == []


@pytest.mark.parametrize(
    ("arrange_logits", "length", "kind"),
    [
        (lambda logits: logits, 4, "class_dimension"),
        (lambda logits: logits.view(32, 4, -1), 6, "reshaped_classes"),
        (lambda logits: logits.transpose(1, 2), 4, None),
    ],
)
def test_class_dimension_of_sequences(arrange_logits, length, kind):
    model = nn.Sequential(nn.Linear(8, 8 * length), nn.Unflatten(1, (length, 8)), nn.Tanh(), nn.Linear(8, 4))
    issues = watch_training(model, lambda x, y: F.cross_entropy(arrange_logits(x), y.repeat(length, 1).T))
    assert [issue.data["kind"] for issue in issues] == ([kind] if kind else [])


class SoftmaxClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 4),
            nn.Softmax(dim=1),  # fault
        )

    def forward(self, inputs):
        return self.layers(inputs)


def test_layer_of_sequential_is_reported_where_it_was_constructed():
    (issue,) = watch_training(SoftmaxClassifier(), step_count=1)
    assert get_source_text(issue).endswith("# fault\n")
    with wc.watch() as run:
        hidden_layers = create_mlp(activation=nn.Sigmoid)
        output_layer = nn.Sigmoid()  # fault
        train_model(nn.Sequential(hidden_layers, output_layer), F.cross_entropy)
    assert get_source_text(select_issues(run)[0]).endswith("# fault\n")


def test_operation_after_a_nested_call_is_reported_at_the_callers_line():
    class Classifier(nn.Linear):
        def compute_logits(self, inputs):
            return super().forward(inputs)

        def forward(self, inputs):
            return self.compute_logits(inputs).softmax(1)  # fault

    (issue,) = watch_training(Classifier(8, 4))
    assert get_source_text(issue).endswith("# fault\n")


@pytest.mark.slow
def test_softmax_in_compiled_model_is_found_from_its_values():
    (issue,) = watch_training(torch.compile(SoftmaxClassifier(), backend="aot_eager", fullgraph=True))
    assert issue.data["activation"] == "Softmax"


def test_checks_change_no_weight_and_keep_no_tensor():
    class CheckpointedModel(nn.Sequential):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=False)

    def train_new_model():
        torch.manual_seed(0)
        model, references = CheckpointedModel(nn.Dropout(0.1), *create_mlp()), []

        def compute_loss(logits, labels):
            gc.collect(0)
            assert all(reference() is None for reference in references)
            references.append(weakref.ref(logits))
            return apply_softmax_twice(logits, labels)

        train_model(model, compute_loss)
        return [*model.parameters(), torch.get_rng_state()]

    expected = train_new_model()
    with wc.watch():
        actual = train_new_model()
    assert all(map(torch.equal, actual, expected))
