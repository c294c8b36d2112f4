"""The experiments that change a model's inputs name the layer at fault, and pass similar correct models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.check.loops import (
    VOCABULARY_SIZE,
    Model,
    check_loop,
    create_loop,
    create_mlp,
    create_table,
    create_tokens,
    get_check,
    get_issue,
    list_warning_codes,
)
from tests.diagnostics.probes.silent_bug_programs import find_marked_source

pytestmark = pytest.mark.slow


def assert_passes(report, code):
    assert get_check(report, code).status == "passed" and list_warning_codes(report) == [], str(report)


def check_sequence_classifier(function, has_loader=True, **layers):
    model = Model(function, embedding=nn.Embedding(VOCABULARY_SIZE, 8), head=nn.Linear(8, 2), **layers)
    tokens = create_tokens()
    return check_loop(create_loop(model, (tokens, tokens[:, 0] % 2), has_loader=has_loader))


@pytest.mark.parametrize("has_loader", [True, False])
def test_forgotten_batch_first_names_the_attention_layer(has_loader):
    def classify(self, x):
        return self.head(self.encoder(self.embedding(x)).mean(1))

    report = check_sequence_classifier(classify, has_loader, encoder=nn.TransformerEncoderLayer(8, 2, 8))
    issue = get_issue(report, "batch_leakage")
    assert issue.data["layer"] == "encoder.self_attn" and "batch_first=True" in issue.message
    line_numbers = [int(issue.data[key].rpartition(":")[2]) for key in ("observed_source", "source")]
    assert line_numbers == [classify.__code__.co_firstlineno + offset for offset in (1, 3)]


def test_reshape_instead_of_transpose_names_its_line():
    def classify(self, x):
        steps = self.embedding(x).view(10, -1, 8)
        return self.head(self.gru(steps)[0][-1])

    issue = get_issue(check_sequence_classifier(classify, gru=nn.GRU(8, 8)), "batch_leakage")
    assert issue.data["source"] == f"test_model_experiments.py:{classify.__code__.co_firstlineno + 1}"


def test_time_first_model_without_loader_passes():
    model = Model(
        lambda self, x: self.head(self.gru(self.embedding(x))[0]).flatten(0, 1),
        embedding=nn.Embedding(VOCABULARY_SIZE, 8),
        gru=nn.GRU(8, 8),
        head=nn.Linear(8, VOCABULARY_SIZE),
    )

    def compute_loss(model, x):
        return F.cross_entropy(model(x.T[:-1]), x.T[1:].flatten())

    report = check_loop(create_loop(model, [create_tokens()], compute_loss, has_loader=False))
    assert_passes(report, "batch_leakage")
    assert_passes(report, "future_leakage")


def test_batch_norm_and_dropout_pass(device):
    model = nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(), create_mlp()).to(device)
    report = check_loop(create_loop(model, [each.to(device) for each in create_table()]))
    for code in ("batch_leakage", "eval_nondeterministic", "input_ignored", "cannot_overfit_batch"):
        assert_passes(report, code)


def test_similarity_matrix_of_a_contrastive_model_passes():
    def compare(self, x):
        return F.cosine_similarity(self.left(x)[:, None], self.right(x)[None], dim=2)

    def compute_loss(model, x, y):
        return F.cross_entropy(model(x), torch.arange(len(x)))

    model = Model(compare, left=create_mlp(), right=create_mlp())
    assert_passes(check_loop(create_loop(model, create_table(), compute_loss)), "batch_leakage")


def test_graph_network_is_skipped():
    model = Model(
        lambda self, x: self.adjacency @ self.mlp(x), mlp=create_mlp(), adjacency=torch.rand(16, 16) / 8
    )
    report = check_loop(create_loop(model, create_table(), has_loader=False))
    assert "graph" in get_check(report, "batch_leakage").reason


def check_language_model(mask_diagonal, shift=1, computes_loss=False):
    def compute_logits(self, x):
        hidden = self.embedding(x)
        mask = torch.ones(10, 10, dtype=torch.bool).triu(mask_diagonal)
        logits = self.head(self.encoder(hidden, mask))[:, : 10 - shift]
        return F.cross_entropy(logits.flatten(0, 1), x[:, shift:].flatten()) if computes_loss else logits

    def compute_loss(model, x):
        return model(x) if computes_loss else -model(x).log_softmax(2).gather(2, x[:, shift:, None]).mean()

    model = Model(
        compute_logits,
        embedding=nn.Embedding(VOCABULARY_SIZE, 12),
        encoder=nn.TransformerEncoderLayer(12, 2, 8, batch_first=True),
        head=nn.Linear(12, VOCABULARY_SIZE),
    )
    return check_loop(create_loop(model, [create_tokens()], compute_loss))


@pytest.mark.parametrize("computes_loss", [False, True])
def test_causal_mask_that_is_off_by_one_leaks(computes_loss):
    issue = get_issue(check_language_model(2, computes_loss=computes_loss), "future_leakage")
    assert (issue.severity, issue.data["layer"]) == ("warning", "encoder.self_attn")
    assert_passes(check_language_model(1, computes_loss=computes_loss), "future_leakage")


@pytest.mark.parametrize("shift", [0, 2])
def test_wrongly_shifted_labels_are_reported(shift):
    issue = get_issue(check_language_model(1, shift), "future_leakage")
    assert (issue.severity, issue.data["shift"]) == ("warning", shift)


def create_language_model():
    return Model(
        lambda self, x: self.head(self.gru(self.embedding(x))[0]).mT,
        embedding=nn.Embedding(VOCABULARY_SIZE, 8),
        gru=nn.GRU(8, 8, batch_first=True),
        head=nn.Linear(8, VOCABULARY_SIZE),
    )


def select_unshifted_labels(model, tokens):
    labels = tokens[:, :-1]  # fault
    return F.cross_entropy(model(tokens[:, :-1]), labels)


def use_inputs_as_labels(model, tokens):
    logits = model(tokens)
    return F.cross_entropy(logits, tokens)  # fault


def encode_unshifted_labels(model, tokens):
    labels = tokens[:, :-1]  # fault
    return -(F.one_hot(labels, VOCABULARY_SIZE).mT * model(tokens[:, :-1]).log_softmax(1)).sum(1).mean()


def shift_labels_backwards(model, tokens):
    labels = tokens.roll(1, 1)  # fault
    return F.cross_entropy(model(tokens), labels)


@pytest.mark.parametrize(
    "compute_loss",
    [select_unshifted_labels, use_inputs_as_labels, encode_unshifted_labels, shift_labels_backwards],
)
def test_wrong_shift_names_its_line(compute_loss):
    report = check_loop(
        create_loop(create_language_model(), [create_tokens()], compute_loss), ignore="cannot_overfit_batch"
    )
    assert get_issue(report, "future_leakage").data["source"] == find_marked_source(compute_loss)


def test_bidirectional_layer_on_one_hot_tokens_leaks():
    def compute_loss(model, tokens):
        return F.cross_entropy(model(F.one_hot(tokens[:, :-1], VOCABULARY_SIZE).float()), tokens[:, 1:])

    model = Model(
        lambda self, x: self.head(self.gru(x)[0]).mT,
        gru=nn.GRU(VOCABULARY_SIZE, 8, batch_first=True, bidirectional=True),
        head=nn.Linear(16, VOCABULARY_SIZE),
    )
    report = check_loop(create_loop(model, [create_tokens()], compute_loss), ignore="cannot_overfit_batch")
    assert get_issue(report, "future_leakage").data["layer"] == "gru"


def test_series_with_time_in_last_dimension_leaks():
    model = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1))
    loop = create_loop(
        model, [torch.randn(128, 2, 12)], lambda model, x: F.mse_loss(model(x[..., :-1]), x[..., 1:])
    )
    assert get_issue(check_loop(loop, ignore="cannot_overfit_batch"), "future_leakage").data["layer"] == "0"


def test_discarded_mask_names_its_line():
    def compute_logits(self, x):
        scores = (hidden := self.embedding(x)) @ hidden.mT / 12
        scores.masked_fill(torch.ones(10, 10).tril() == 0, -1e9)  # fault
        return self.head(scores.softmax(-1) @ hidden)[:, :-1]

    model = Model(
        compute_logits, embedding=nn.Embedding(VOCABULARY_SIZE, 12), head=nn.Linear(12, VOCABULARY_SIZE)
    )
    loop = create_loop(model, [create_tokens()], lambda model, x: F.cross_entropy(model(x).mT, x[:, 1:]))
    report = check_loop(loop, ignore="cannot_overfit_batch")
    assert get_issue(report, "future_leakage").data["source"] == find_marked_source(compute_logits)


@pytest.mark.parametrize(("masks_input", "severity"), [(False, "warning"), (True, "info")])
def test_hand_written_dropout_is_a_warning_and_denoising_is_not(masks_input, severity):
    layers = [nn.Linear(10, 10), Model(lambda self, x: x * (torch.rand_like(x) > 0.2))]
    model = nn.Sequential(*layers[masks_input:], create_mlp())
    report = check_loop(create_loop(model, create_table()), ignore="cannot_overfit_batch")
    assert get_issue(report, "eval_nondeterministic").severity == severity


def test_masked_encoder_is_skipped():
    model = Model(
        lambda self, x: self.head(self.gru(self.embedding(x))[0]).mT,
        embedding=nn.Embedding(VOCABULARY_SIZE, 8),
        gru=nn.GRU(8, 8, batch_first=True, bidirectional=True),
        head=nn.Linear(16, VOCABULARY_SIZE),
    )
    tokens = create_tokens()
    report = check_loop(create_loop(model, (tokens.masked_fill(torch.rand(tokens.shape) < 0.15, 1), tokens)))
    assert get_check(report, "future_leakage").status == "skipped" and list_warning_codes(report) == []


def test_centered_convolution_of_a_time_series_leaks():
    model = Model(
        lambda self, x: self.convolution(x[:, None])[:, 0], convolution=nn.Conv1d(1, 1, 3, padding=1)
    )
    run_training_loop = create_loop(
        model, [torch.randn(128, 12)], lambda model, x: F.mse_loss(model(x[:, :-1]), x[:, 1:])
    )
    assert get_issue(check_loop(run_training_loop), "future_leakage").data["layer"] == "convolution"


@pytest.mark.parametrize(
    ("add_noise", "severity"), [(F.dropout, "warning"), (lambda x: x + torch.randn_like(x), "info")]
)
def test_dropout_in_eval_mode_is_a_warning_and_sampling_is_not(add_noise, severity):
    model = nn.Sequential(Model(lambda self, x: add_noise(x)), create_mlp())
    report = check_loop(create_loop(model, create_table()))
    issue = get_issue(report, "eval_nondeterministic")
    assert (issue.severity, issue.data["layer"]) == (severity, "0")
    assert get_check(report, "batch_leakage").status == "passed"


@pytest.mark.parametrize(
    ("pool", "severities"),
    [
        (lambda hidden, mask: hidden.mean(1), ["warning"]),
        (lambda hidden, mask: hidden.sum(1) / mask.sum(1), ["info"]),
        (lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1), []),
    ],
)
def test_padding_mask_must_exclude_the_padding(pool, severities):
    model = Model(
        lambda self, x, mask: self.head(pool(self.embedding(x), mask[..., None])),
        embedding=nn.Embedding(VOCABULARY_SIZE, 8),
        head=nn.Linear(8, 2),
    )
    tokens = create_tokens().masked_fill(torch.arange(10) > torch.randint(3, 10, (128, 1)), 0)
    run_training_loop = create_loop(
        model, (tokens, tokens[:, 0] % 2), lambda model, x, y: F.cross_entropy(model(x, x != 0), y)
    )
    assert [
        each.severity for each in check_loop(run_training_loop).issues if each.code == "input_ignored"
    ] == severities


def test_input_before_a_zero_initialized_layer_is_not_ignored():
    model = create_mlp()
    nn.init.zeros_(model[2].weight)
    optimizer, (rows, labels) = torch.optim.SGD(model.parameters(), 0.1), create_table(16)

    def run_training_loop():
        for index in range(6):
            optimizer.param_groups[0]["lr"] = 0.1 * (index > 2)
            optimizer.zero_grad()
            F.cross_entropy(model(rows), labels).backward()
            optimizer.step()

    assert get_check(check_loop(run_training_loop), "input_ignored").status == "passed"


def test_shifted_mask_names_its_line():
    def compute_logits(self, x):
        hidden = self.embedding(x)
        is_visible = torch.ones(10, 10, dtype=torch.bool).tril(1)  # fault
        return self.head(F.scaled_dot_product_attention(hidden, hidden, hidden, is_visible))[:, :-1]

    model = Model(
        compute_logits, embedding=nn.Embedding(VOCABULARY_SIZE, 12), head=nn.Linear(12, VOCABULARY_SIZE)
    )
    loop = create_loop(model, [create_tokens()], lambda model, x: F.cross_entropy(model(x).mT, x[:, 1:]))
    assert get_issue(check_loop(loop), "future_leakage").data["source"] == find_marked_source(compute_logits)


def test_attention_dropout_names_the_line_of_its_probability():
    def compute_logits(self, x):
        probability = 0.5  # fault
        hidden = self.hidden(x).view(len(x), 4, 4)
        return self.head(
            F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=probability).flatten(1)
        )

    model = Model(compute_logits, hidden=nn.Linear(10, 16), head=nn.Linear(16, 3))
    issue = get_issue(check_loop(create_loop(model, create_table())), "eval_nondeterministic")
    assert issue.data["source"] == find_marked_source(compute_logits)


def test_bert_that_is_not_a_decoder_names_its_configuration():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}

    def create_config():
        return transformers.BertConfig(vocab_size=VOCABULARY_SIZE, **sizes)  # fault

    model = transformers.BertLMHeadModel(create_config()).train()
    loop = create_loop(model, [create_tokens()], lambda model, x: model(input_ids=x, labels=x).loss)
    issue = get_issue(check_loop(loop), "future_leakage")
    assert "is_decoder=True" in issue.message and issue.data["source"] == find_marked_source(create_config)


def test_labels_argument_does_not_hide_a_double_shift():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE, n_embd=8, n_layer=1, n_head=1, n_positions=16
    )

    def compute_loss(model, x):
        return model(input_ids=x[:, :-1], labels=x[:, 1:]).loss

    loop = create_loop(transformers.GPT2LMHeadModel(config), [create_tokens()], compute_loss)
    assert get_issue(check_loop(loop), "future_leakage").data["shift"] == 2


def run_layers_without_batch_first(self, x, y):
    """Call the layers directly, as Lightning's `training_step` does."""
    hidden = self.encoder(self.embedding(x))[0]  # fault
    return F.cross_entropy(self.head(hidden[:, 0]), y)


def run_layers_with_wrong_view(self, x, y):
    hidden = self.embedding(x).transpose(0, 1)
    hidden = hidden.reshape(len(x), -1, 8)  # fault
    return F.cross_entropy(self.head(hidden[:, 0]), y)


@pytest.mark.parametrize(
    ("compute_loss", "layer"),
    [(run_layers_without_batch_first, "encoder"), (run_layers_with_wrong_view, None)],
)
def test_operation_outside_forward_has_its_line_and_layer(compute_loss, layer):
    layers = {"embedding": nn.Embedding(VOCABULARY_SIZE, 8), "head": nn.Linear(8, 2)}
    model = nn.ModuleDict(layers | ({"encoder": nn.LSTM(8, 8)} if layer else {}))
    tokens = create_tokens()
    report = check_loop(create_loop(model, (tokens, tokens[:, 0] % 2), compute_loss))
    issue = get_issue(report, "batch_leakage")
    assert issue.data["layer"] == layer and find_marked_source(compute_loss) in issue.message
