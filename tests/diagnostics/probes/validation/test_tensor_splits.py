"""With no DataLoader, `val_loss` needs evidence that the evaluated tensors are held out."""

import pytest
import torch

import wincore_nb as wc
from tests.diagnostics.probes.validation.test_fingerprints import DEVICES
from tests.diagnostics.probes.validation.test_validation_loss import execute_cell, get_note, get_values
from tests.training import create_loader, create_mlp

FUNCTIONS = """
def take_step(inputs, labels, rows=slice(None)):
    optimizer.zero_grad()
    F.cross_entropy(model.train()(inputs)[rows], labels[rows]).backward()
    optimizer.step()

def train_shuffled(inputs, labels, noise=0.0):
    for rows in torch.randperm(len(inputs)).split(16):
        take_step(inputs[rows] + noise * torch.randn_like(inputs[rows]), labels[rows])

def train_in_order(start, stop):
    for index in range(start, stop, 10):
        take_step(x[index : index + 10], y[index : index + 10])

@torch.no_grad()
def evaluate(inputs, labels):
    test_loss = F.cross_entropy(model.eval()(inputs), labels)
    return test_loss

@torch.no_grad()
def evaluate_nodes(mask):
    return F.cross_entropy(model.eval()(x)[mask], y[mask])

@torch.no_grad()
def evaluate_copies(inputs, labels):
    total = 0
    for index in range(0, len(labels), 16):
        batch, targets = inputs[index : index + 16].clone(), labels[index : index + 16].clone()
        total += F.cross_entropy(model.eval()(batch), targets) * len(targets)
    return total / len(labels)

def run_test(x_test, y_test):
    return evaluate(x_test, y_test)
"""
AUGMENTED = "train_shuffled(x[:120], y[:120], 0.1)"
SHUFFLED = "train_shuffled(x[:120], y[:120])"
GRAPH = "take_step(x, y, order[:60])"
# The statements before the loop, and those of each epoch.
TRAINING_SAMPLES = {
    "augmented": ("", f"{AUGMENTED}; evaluate(x[:120], y[:120])"),
    "augmented subset": ("", f"{AUGMENTED}; evaluate(x[:40].clone(), y[:40].clone())"),
    "augmented for each epoch": (
        "",
        "z = x[:120] + torch.randn_like(x[:120]); train_shuffled(z, y); "
        "evaluate(x[:40].clone(), y[:40].clone())",
    ),
    "augmented once": (
        "z = x + torch.randn_like(x)",
        "train_shuffled(z, y); evaluate(x[:40], y[:40].clone())",
    ),
    "other preprocessing": ("", "train_shuffled(x, y); evaluate(2 * x[:40], y[:40])"),
    "discrete": ("z = (x > 1.5).float()", "train_shuffled(z, y); evaluate(z[:40].clone(), y[:40].clone())"),
    "few": ("", "train_shuffled(x, y); evaluate(x[150:152].clone(), y[150:152].clone())"),
    "unobserved slices": ("", "train_in_order(0, 160); evaluate(x[110:160], y[110:160])"),
    "misleading parameter": (
        "x_train, y_train = x, y",
        f"{AUGMENTED}; run_test(x_train.clone(), y_train.clone())",
    ),
    "nodes": ("", f"{GRAPH}; evaluate_nodes(order[:60])"),
    "evaluation names": (
        "eval_rows = order[:40]",
        "train_shuffled(x, y); eval_loss = evaluate(x[eval_rows], y[eval_rows])",
    ),
    "some nodes": ("", f"{GRAPH}; evaluate_nodes(order[20:40])"),
}
HELD_OUT = {
    "slices": ("", "train_in_order(0, 120); record(evaluate(x[120:], y[120:]))"),
    "leading slice": ("", "train_in_order(40, 160); record(evaluate(x[:40], y[:40]))"),
    "full batch": ("", "take_step(x[:120], y[:120]); record(evaluate(x[120:], y[120:]))"),
    "shuffled": ("", f"{SHUFFLED}; evaluate(x[:120], y[:120]); record(evaluate(x[120:], y[120:]))"),
    "other tensor": ("z = torch.randn_like(x[:30])", f"{SHUFFLED}; record(evaluate(z, y[:30].clone()))"),
    "nodes": ("", f"{GRAPH}; evaluate_nodes(order[:60]); record(evaluate_nodes(order[60:90]))"),
    "named mask": ("val_mask = order >= 100", f"{GRAPH}; record(evaluate_nodes(val_mask))"),
    "equal halves": ("", "take_step(x[:80], y[:80]); record(evaluate(x[80:], y[80:]))"),
    "overlapping windows": (
        "z = x.flatten()[:167].unfold(0, 8, 1)",
        "take_step(z[:120], y[:120]); record(evaluate(z[120:], y[120:]))",
    ),
    "camel case": ("dataTest = x[120:], y[120:]", f"{AUGMENTED}; record(evaluate(dataTest[0], dataTest[1]))"),
    "abbreviation": ("xv, yv = x[120:], y[120:]", f"{AUGMENTED}; record(evaluate(xv, yv))"),
    "named source": (
        "x_val, y_val = x[120:], y[120:]",
        f"{AUGMENTED}; evaluate(x[:40], y[:40]); record(evaluate_copies(x_val, y_val))",
    ),
    "named result": ("", f"{AUGMENTED}; val_loss = evaluate(x[120:], y[120:]); record(val_loss)"),
    "part of training variable": (
        "x_train, y_train = x, y",
        f"{SHUFFLED}; record(evaluate(x_train[120:], y_train[120:]))",
    ),
    "dict key": (
        "data = {'train': (x[:120], y[:120]), 'val': (x[120:], y[120:])}",
        f"{AUGMENTED}; evaluate(*data['train']); record(evaluate(*data['val']))",
    ),
    "loop over names": (
        "data = {'train': (x[:40], y[:40]), 'val': (x[120:], y[120:])}",
        f"{AUGMENTED}; record([evaluate(a, b) for name, (a, b) in data.items()][1])",
    ),
    "loop over tensors": (
        "x_train, y_train, x_val, y_val = x[:40], y[:40], x[120:], y[120:]",
        f"{AUGMENTED}; record([evaluate(a, b) for a, b in ((x_train, y_train), (x_val, y_val))][1])",
    ),
}


def watch_program(setup, epoch, device="cpu", ending=""):
    """Return the run, and the values that the program has passed to `record`."""
    model, expected = create_mlp(device), []
    x, y = (each.to(device) for each in create_loader(160).dataset.tensors)
    namespace = {"x": x, "y": y, "order": torch.randperm(160).to(device), "record": expected.append}
    namespace |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.05)}
    with wc.watch(quiet=True) as run:
        execute_cell(f"{FUNCTIONS}\n{setup}\nfor epoch in range(5): {epoch}\n{ending}", namespace)
    return run, [each.item() for each in expected]


@pytest.mark.parametrize("name", TRAINING_SAMPLES)
@pytest.mark.parametrize("device", DEVICES)
def test_training_samples_are_not_val_loss(device, name):
    run, _ = watch_program(*TRAINING_SAMPLES[name], device)
    assert set(run.metric_frame()["name"]) <= {"dataset1_loss"}
    assert "run.log(val_loss=value)" in get_note(run)


@pytest.mark.parametrize("name", HELD_OUT)
@pytest.mark.parametrize("device", DEVICES)
def test_held_out_samples_are_val_loss(device, name):
    run, expected = watch_program(*HELD_OUT[name], device)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)
    assert not get_values(run, "val_loss_2")
    assert not get_note(run)


def test_undecided_samples_keep_their_mean_under_another_name():
    run, expected = watch_program("", f"{AUGMENTED}; record(evaluate(x[120:], y[120:]))")
    assert get_values(run, "dataset1_loss") == pytest.approx(expected, rel=1e-5)
    assert "dataset1_loss" in get_note(run)


def test_training_slice_is_not_held_out_before_training_reaches_it():
    setup = "x, y = torch.randn(1200, 8), y.repeat(8)"
    epoch = "train_in_order(200 * epoch, 200 * epoch + 200); evaluate(x[900:1000], y[900:1000])"
    assert not get_values(watch_program(setup, epoch)[0])


def test_note_if_copy_of_model_is_evaluated():
    run, _ = watch_program(
        "import copy; ema = copy.deepcopy(model).eval(); x_val, y_val = x[120:], y[120:]",
        f"\n    {SHUFFLED}\n    with torch.no_grad(): F.cross_entropy(ema(x_val), y_val)",
    )
    assert not get_values(run)
    assert "only the validation of the trained model" in get_note(run)


@pytest.mark.parametrize("is_last_epoch_validated", [False, True])
def test_final_test_set_stays_out_of_val_loss(is_last_epoch_validated):
    run, (*expected, test_loss) = watch_program(
        "x_val, y_val, x_test, y_test = x[120:140], y[120:140], x[140:], y[140:]",
        f"{SHUFFLED}; record(evaluate(x_val, y_val))",
        ending=f"{'' if is_last_epoch_validated else SHUFFLED}\nrecord(evaluate(x_test, y_test))",
    )
    assert get_values(run) == pytest.approx(expected, rel=1e-5)
    assert get_values(run, "val_loss_2") == pytest.approx([test_loss], rel=1e-5)


@pytest.mark.parametrize(
    "statements",
    [
        "a, b = model(x[:120]), model(x_val); F.cross_entropy(a, y[:120]); record(F.cross_entropy(b, y_val))",
        "record(F.cross_entropy(model.train()(x[120:].clone()), y[120:].clone()))",
        "b = model(x_val); record(F.cross_entropy(b, y_val)); F.cross_entropy(b / 2, y_val)",
    ],
)
def test_losses_are_attributed_to_their_model_calls(statements):
    run, expected = watch_program(
        "x_val, y_val = x[120:], y[120:]",
        f"\n    {SHUFFLED}; model.eval()\n    with torch.no_grad(): {statements}",
    )
    assert run.metric_frame().value.tolist() == get_values(run) == pytest.approx(expected, rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["slices", "nodes"])
def test_cuda_comparison_does_not_synchronize(name):
    setup, ending = (f"torch.cuda.set_sync_debug_mode({mode!r})" for mode in ("error", "default"))
    try:
        run, expected = watch_program(setup, HELD_OUT[name][1], "cuda", ending)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert get_values(run) == pytest.approx(expected, rel=1e-5)
    assert not get_note(run)
