"""`val_loss` of a loss that the loop sums itself, or that a compiled function returns."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wincore_nb as wc
from tests.diagnostics.probes.validation.test_validation_loss import (
    compute_two_terms,
    create_held_out_loader,
    evaluate_model,
    execute_cell,
    get_note,
    get_values,
    watch_epochs,
)
from tests.training import create_loader, create_mlp

PROGRAM = """
for epoch in range(3):
    beta = 0.5 + epoch
    model.train()
    for x, y in training:
        optimizer.zero_grad()
        logits = model(x)
        {training}
        loss.backward()
        optimizer.step()
    model.eval()
    total = val_loss = 0
    with torch.no_grad():
        for x, y in held_out:
            logits = model(x)
            {validation}
    expected.append(float(total) / 21)
"""
TWO_TERMS = "F.cross_entropy(logits, y) + beta * F.mse_loss(logits, x[:, :4])"
HAND_WRITTEN = "F.cross_entropy(logits, y) - beta * logits.mean()"
SUMMED = "F.cross_entropy(logits, y, reduction='sum') + logits.square().sum()"
TERMS = "a, b = F.cross_entropy(logits, y), F.mse_loss(logits, x[:, :4])"
DICE = "compute_dice(logits, y)"
SAME_STATEMENTS = {
    "root": "torch.sqrt(F.mse_loss(logits, x[:, :4]))",
    "negated mean": "-logits.log_softmax(1).gather(1, y[:, None]).mean()",
    "quotient": "(F.cross_entropy(logits, y, reduction='none') * (y + 1)).sum() / (y + 1).sum()",
    "sum function": "sum(each for each in (F.cross_entropy(logits, y), logits.square().mean()))",
    "constant factor": "10 * F.cross_entropy(logits, y)",
    "variable factor": "F.cross_entropy(logits, y) * beta",
    "divisor": "F.cross_entropy(logits, y) / math.log(2)",
    "configured factor": "weights['entropy'] * F.cross_entropy(logits, y)",
    "scaled function": "beta * compute_dice(logits, y)",
}
ADD_LOSS = "total += loss.item() * len(y)"
# The statements of training and of validation.
CAPTURED = {
    "variable": (f"loss = {TWO_TERMS}", f"loss = {TWO_TERMS}; {ADD_LOSS}"),
    "other name": (f"loss = {HAND_WRITTEN}", f"v_loss = {HAND_WRITTEN}; total += v_loss * len(y)"),
    "item": (f"loss = {TWO_TERMS}", f"total += ({TWO_TERMS}).item() * len(y)"),
    "float": (f"loss = {HAND_WRITTEN}", f"total += float({HAND_WRITTEN}) * len(y)"),
    "update": (
        f"loss = {HAND_WRITTEN}",
        f"loss = F.cross_entropy(logits, y); loss -= beta * logits.mean(); {ADD_LOSS}",
    ),
    "running total": (
        f"loss = {TWO_TERMS}",
        f"loss = {TWO_TERMS}; val_loss = val_loss + loss; loss = loss.item(); total += loss * len(y)",
    ),
    "summed": (f"loss = {SUMMED}", f"loss = {SUMMED}; total += loss"),
    "mean": (
        "loss = (logits - x[:, :4]).abs().mean()",
        f"loss = torch.mean(abs(logits - x[:, :4])); {ADD_LOSS}",
    ),
    "training name": (f"loss = elbo = {TWO_TERMS}", f"elbo = {TWO_TERMS}; total += elbo * len(y)"),
    **{
        name: (f"loss = {expression}", f"v_loss = {expression}; total += v_loss * len(y)")
        for name, expression in SAME_STATEMENTS.items()
    },
    "converted factor": (
        "loss = beta * F.cross_entropy(logits, y)",
        "total += beta * F.cross_entropy(logits, y).item() * len(y)",
    ),
    "factor in next statement": (
        "loss = F.cross_entropy(logits, y); loss *= beta",
        f"loss = F.cross_entropy(logits, y); loss *= beta; {ADD_LOSS}",
    ),
    "training factor": (
        "loss = F.cross_entropy(logits, y) / beta",
        "total += F.cross_entropy(logits, y) * len(y)",
    ),
    "token count factor": (
        "n = (y >= 0).sum().item() + 1; loss = F.cross_entropy(logits, y) * n",
        "n = (y >= 0).sum().item() + 1; total += F.cross_entropy(logits, y) * n / n * len(y)",
    ),
    "batch size factor": (
        "n = len(y); loss = F.cross_entropy(logits, y) * n",
        "n = len(y); total += F.cross_entropy(logits, y) * n",
    ),
    "function": (f"loss = {DICE}", f"total += {DICE}.item() * len(y)"),
    "metric first": (
        "loss = F.mse_loss(logits, x[:, :4])",
        "F.mse_loss(9 * logits, 9 * x[:, :4]); total += F.mse_loss(logits, x[:, :4]) * len(y)",
    ),
    "converted terms": (f"loss = {TWO_TERMS}", f"{TERMS}; total += (a.item() + beta * b.item()) * len(y)"),
    "unweighted terms": (
        f"loss = {TWO_TERMS}",
        f"{TERMS}; val_loss += a.item() + beta * b.item(); total += a.add(b * beta) * len(y)",
    ),
    "reassigned total": (
        f"loss = {TWO_TERMS}",
        f"{TERMS}; val_loss = val_loss + float(a) + float(b) * beta; total += a.add(b * beta) * len(y)",
    ),
    "converted calls": (
        f"loss = {HAND_WRITTEN}",
        "total += len(y) * (F.cross_entropy(logits, y).item() - beta * logits.mean().cpu().item())",
    ),
    "converted variables": (
        f"loss = {TWO_TERMS}",
        "a = F.cross_entropy(logits, y).item(); b = F.mse_loss(logits, x[:, :4]).item(); "
        "total += (a + b / (1 / beta)) * len(y)",
    ),
    "tensor terms": (f"loss = {TWO_TERMS}", f"{TERMS}; total += (a + beta * b) * len(y)"),
    "configured weight": (
        f"loss = {TWO_TERMS}",
        f"{TERMS}; config = dict(beta=beta); total += (a.item() + config['beta'] * b.item()) * len(y)",
    ),
    "terms and timer": (
        f"loss = {TWO_TERMS}",
        f"{TERMS}; start, end = 1.0, 2.0; elapsed = end - start; total += (a + beta * b) * len(y)",
    ),
}
NOT_CAPTURED = {
    "unreadable factor": ("loss = abs(beta) * F.cross_entropy(logits, y)",) * 2,
    "other statement": (
        f"loss = {SAME_STATEMENTS['root']}",
        "loss = torch.sqrt(F.l1_loss(logits, x[:, :4]))",
    ),
    "sum of metrics": (f"loss = {TWO_TERMS}", f"{TERMS}; total += x.mean().item() + x.std().item()"),
    "missing term": (f"loss = {TWO_TERMS} + logits.mean()", f"{TERMS}; total += a.item() + beta * b.item()"),
    "weighted terms": (
        f"loss = {TWO_TERMS}",
        f"{TERMS}; n = len(y); total += a.item() * n + beta * b.item() * n",
    ),
    "one term": (f"loss = {TWO_TERMS}", f"loss = F.cross_entropy(logits, y); {ADD_LOSS}"),
    "other terms": (f"loss = {TWO_TERMS}", f"loss = {HAND_WRITTEN}; {ADD_LOSS}"),
    "other reduction": (f"loss = {HAND_WRITTEN}", f"loss = {SUMMED}; total += loss"),
    "only running total": (f"loss = {TWO_TERMS}", f"val_loss += {TWO_TERMS}"),
    "two sums": (f"loss = {TWO_TERMS}", f"total += ({TWO_TERMS}).item(); (x.mean() + x.std()).item()"),
    "accuracy": ("loss = logits.square().mean()", "total += (logits.argmax(1) == y).float().mean().item()"),
}


def compute_dice(logits, labels):
    return 1 - 2 * (logits.softmax(1) * F.one_hot(labels, 4)).sum() / (2 * len(labels) + 1)


def run_program(training, validation, is_function, has_loader=True, program=PROGRAM, sample_count=40):
    """Run `program` as a cell or as the body of a function, and return the run and the loop's own means."""
    source, model = program.format(training=training, validation=validation), create_mlp()
    if is_function:
        source = "def main():" + source.replace("\n", "\n    ") + "\nmain()"
    loaders = {"training": create_loader(sample_count), "held_out": create_held_out_loader()}
    namespace = {name: each if has_loader else list(each) for name, each in loaders.items()}
    namespace |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01), "expected": []}
    namespace |= {"math": math, "weights": {"entropy": 3}, "compute_dice": compute_dice}
    with wc.watch(quiet=True) as run:
        execute_cell(source, namespace)
    return run, namespace["expected"]


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize("name", CAPTURED)
def test_inline_loss_equals_mean_of_loop(name, is_function):
    run, expected = run_program(*CAPTURED[name], is_function)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)
    assert not get_note(run)


@pytest.mark.parametrize("name", NOT_CAPTURED)
def test_other_value_is_not_taken_for_inline_loss(name):
    run, _ = run_program(*NOT_CAPTURED[name], is_function=True)
    assert not get_values(run)
    assert "run.log(val_loss=value)" in get_note(run)


def test_inline_loss_without_loader():
    run, expected = run_program(*CAPTURED["variable"], is_function=False, has_loader=False)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)


def test_loss_summed_over_time_steps():
    statements = "loss = 0\n{0}for scale in (1, 2, 3): loss += F.cross_entropy(model(scale * x), y)\n{0}"
    program = PROGRAM.replace("logits = model(x)", "pass")
    run, expected = run_program(
        statements.format(" " * 8), statements.format(" " * 12) + ADD_LOSS, is_function=False, program=program
    )
    assert get_values(run) == pytest.approx(expected, rel=1e-5)


def test_inline_loss_after_backward_with_no_step():
    program = PROGRAM.replace("optimizer.step()", "if len(y) == 8: optimizer.step()")
    run, expected = run_program(*CAPTURED["variable"], is_function=True, program=program, sample_count=20)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)


def add_penalty(logits, labels):
    return F.cross_entropy(logits, labels) + logits.square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with model", "function", "module", "eager validation"])
def test_compiled_loss_equals_mean_of_loop(name):
    torch.compiler.reset()
    function = {"function": add_penalty, "module": nn.CrossEntropyLoss()}.get(name, compute_two_terms)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)

    def get_loss(model, batch):
        return (
            compiled(model, batch) if function is compute_two_terms else compiled(model(batch[0]), batch[1])
        )

    def run_validation_loop(model, loader):
        return evaluate_model(model, loader, compute_two_terms if name == "eager validation" else get_loss)

    run, expected = watch_epochs(create_mlp(), get_loss, run_validation_loop)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)
    assert not get_note(run)


def test_factor_in_shared_method_is_kept():
    class Objective:
        weight = 5.0

        def compute_loss(self, model, batch):
            return self.weight * F.cross_entropy(model(batch[0]), batch[1])

    run, expected = watch_epochs(create_mlp(), Objective().compute_loss)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)


def test_accumulation_divisor_in_shared_loop_is_no_factor():
    model, loader, val_loader, expected = create_mlp(), create_loader(32), create_held_out_loader(), []
    optimizer, accumulation = torch.optim.SGD(model.parameters(), 0.05), 2

    def run_epoch(batches, is_training):
        total = 0
        for index, (inputs, labels) in enumerate(batches):
            loss = F.cross_entropy(model.train(is_training)(inputs), labels) / accumulation
            total += loss.item() * accumulation * len(labels)
            if is_training:
                loss.backward()
                if index % accumulation:
                    optimizer.step()
        return total / len(batches.dataset)

    with wc.watch(quiet=True) as run:
        for _ in range(2):
            run_epoch(loader, True)
            expected.append(run_epoch(val_loader, False))
    assert get_values(run) == pytest.approx(expected, rel=1e-5)


def test_loss_with_frozen_feature_extractor_is_one_model():
    extractor = nn.Sequential(nn.Linear(4, 4)).eval().requires_grad_(False)

    def get_loss(model, batch):
        output, target = model(batch[0]), batch[0][:, :4]
        return F.mse_loss(output, target) + F.mse_loss(extractor(output), extractor(target))

    run, expected = watch_epochs(create_mlp(), get_loss)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)
