"""`train_in_eval_mode`: its bugs, and the correct programs that resemble them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnostics.probes.modes.programs import (
    CODES,
    X_VAL,
    FunctionalDropoutModel,
    X,
    Y,
    assert_bug_is_reported_at_step,
    train_epoch,
)
from tests.diagnostics.probes.silent_bug_programs import (
    assert_only_bug_is_reported,
    create_classifier,
    create_step,
    find_marked_source,
    slice_batches,
    watch_issues,
)


def leave_in_eval_mode(is_buggy):
    model = create_classifier(nn.BatchNorm1d(16))
    take_step = create_step(model)
    for _ in range(2):
        train_epoch(take_step)
        model.eval()  # fault
        with torch.no_grad():
            model(X_VAL)
        if not is_buggy:
            model.train()


def switch_with_train_false(is_buggy):
    model = FunctionalDropoutModel("correct")
    take_step = create_step(model)
    train_epoch(take_step)
    model.train(not is_buggy)  # fault
    train_epoch(take_step)


@pytest.mark.parametrize(
    ("program", "step"),
    [
        (leave_in_eval_mode, 40),
        (switch_with_train_false, 40),
    ],
)
def test_bug_is_reported_at_its_line(program, step):
    assert_bug_is_reported_at_step(program, "train_in_eval_mode", step)


@pytest.mark.slow
def test_compiled_model_is_checked_without_recompiling():
    class Classifier(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs)

    graphs = []

    def count_graphs(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    model = torch.compile(Classifier(*create_classifier(nn.Dropout())), backend=count_graphs, fullgraph=True)
    take_step = create_step(model)

    def run_two_epochs():
        model.train()
        for _ in range(2):
            train_epoch(take_step)
            model.eval()  # fault
            with torch.no_grad():
                model(X_VAL[:32])

    run_two_epochs()
    graph_count = len(graphs)
    (issue,) = watch_issues(run_two_epochs, CODES)
    assert (issue.code, issue.data["source"]) == ("train_in_eval_mode", find_marked_source(run_two_epochs))
    assert len(graphs) == graph_count


def test_model_that_was_in_eval_mode_before_the_watch_is_reported():
    model = create_classifier(nn.Dropout()).eval()
    (issue,) = watch_issues(train_epoch, CODES, create_step(model))
    assert (issue.step, issue.data["origin"]) == (0, "unknown") and "source" not in issue.data


@pytest.mark.slow
def test_from_pretrained_is_named_as_the_cause(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=16, **sizes)).save_pretrained(tmp_path)

    class Classifier(nn.Module):
        def __init__(self, encoder):
            super().__init__()
            self.encoder, self.head = encoder, nn.Linear(8, 4)

        def forward(self, tokens):
            return self.head(self.encoder(tokens).pooler_output)

    def fine_tune(is_buggy):
        model = Classifier(transformers.BertModel.from_pretrained(tmp_path))  # fault
        take_step = create_step(model if is_buggy else model.train())
        for _ in range(2):
            take_step(torch.randint(16, (8, 5)), Y[:8])

    issue = assert_only_bug_is_reported(fine_tune, CODES, "train_in_eval_mode")
    assert "from_pretrained" in issue.message


def freeze_batch_norm():
    model = create_classifier(nn.BatchNorm1d(16), nn.Dropout())
    model[1].eval()
    train_epoch(create_step(model))


def train_in_eval_mode_without_mode_layers():
    train_epoch(create_step(create_classifier().eval()))


def train_head_on_frozen_backbone():
    model = nn.Sequential(create_classifier(nn.BatchNorm1d(16)).requires_grad_(False), nn.Linear(4, 4))
    train_epoch(create_step(model.eval()))


def keep_trainable_backbone_in_eval_mode():
    model = nn.Sequential(create_classifier(nn.BatchNorm1d(16)), nn.Linear(4, 4))
    model[0].eval()
    train_epoch(create_step(model))


def attack_in_eval_mode():
    model = create_classifier(nn.BatchNorm1d(16))
    take_step = create_step(model)
    for inputs, labels in slice_batches(X, Y):
        model.eval()
        inputs = inputs.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs), labels), inputs)
        model.train()
        take_step(inputs.detach() + 0.1 * gradient.sign(), labels)


@pytest.mark.parametrize(
    "program",
    [
        freeze_batch_norm,
        train_in_eval_mode_without_mode_layers,
        train_head_on_frozen_backbone,
        keep_trainable_backbone_in_eval_mode,
        attack_in_eval_mode,
    ],
)
def test_correct_pattern_is_not_reported(program):
    assert watch_issues(program, CODES) == []
