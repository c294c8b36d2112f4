"""`val_loss` equals what the validation loop computes, or a note says why it is unknown."""

import copy
import zlib
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wincore_nb as wc
from tests.training import compute_loss, create_loader, create_mlp, train_model
from wincore_nb._utils.user_code import register_source_lines


def create_held_out_loader(sample_count=21):
    inputs, labels = create_loader(128).dataset.tensors
    return DataLoader(TensorDataset(inputs[-sample_count:], labels[-sample_count:]), 8)


def get_values(run, name="val_loss"):
    frame = run.metric_frame()
    return frame[frame["name"] == name].value.tolist()


def get_note(run):
    return " ".join(note for note in run.notes if "val_loss" in note or "probe" in note)


def execute_cell(source, namespace):
    """Run `source` as a cell whose text is available, as in a notebook."""
    filename = f"<ipython-input-{zlib.crc32(source.encode())}>"
    register_source_lines(filename, source.splitlines(keepends=True))
    exec(compile(source, filename, "exec"), namespace | {"__name__": "__main__", "torch": torch, "F": F})


def evaluate_model(model, batches, get_loss=compute_loss):
    model.eval()
    with torch.no_grad():
        pairs = [(get_loss(model, batch).item(), len(batch[1])) for batch in batches]
    model.train()
    return sum(loss * size for loss, size in pairs) / sum(size for _, size in pairs)


def watch_epochs(model, get_loss=compute_loss, run_validation_loop=None, loader=None, epoch_count=3):
    """Return the run, and the result of each validation, whose last batch is smaller by default."""
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.05), loader or create_loader(40)
    validation_loader, expected = create_held_out_loader(), []
    with wc.watch(quiet=True) as run:
        for _ in range(epoch_count):
            for batch in loader:
                optimizer.zero_grad()
                get_loss(model, batch).backward()
                optimizer.step()
            if run_validation_loop:
                expected.append(run_validation_loop(model, validation_loader))
            else:
                expected.append(evaluate_model(model, validation_loader, get_loss))
    return run, expected


class FocalLoss(nn.Module):
    def forward(self, logits, target):
        entropy = F.cross_entropy(logits, target, reduction="none")
        return ((1 - torch.exp(-entropy)) ** 2 * entropy).mean()


class HandWrittenLoss(nn.Module):
    def forward(self, logits, target):
        return -logits.log_softmax(1).gather(1, target[:, None]).mean()


def compute_two_terms(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]) + 0.5 * F.mse_loss(logits, batch[0][:, :4])


LOSSES = {
    "functional": compute_loss,
    "module": lambda model, batch: nn.CrossEntropyLoss(label_smoothing=0.1)(model(batch[0]), batch[1]),
    "regression": lambda model, batch: F.mse_loss(model(batch[0]), batch[0][:, :4]),
    "unreduced": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none").mean(),
    "focal": lambda model, batch: FocalLoss()(model(batch[0]), batch[1]),
    "hand-written": lambda model, batch: HandWrittenLoss()(model(batch[0]), batch[1]),
    "two terms": compute_two_terms,
    "flattened": lambda model, batch: F.mse_loss(model(batch[0]).flatten(), batch[0][:, :4].flatten()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_equals_sample_weighted_mean(name):
    run, expected = watch_epochs(create_mlp(), LOSSES[name])
    assert get_values(run) == pytest.approx(expected, rel=1e-6)
    assert run.metric_frame().step.tolist() == [4, 9, 14]
    best = run.get_best()
    assert (best.epoch, best.value) == (expected.index(min(expected)), pytest.approx(min(expected)))
    assert not get_note(run)


@pytest.mark.parametrize("wrap", [lambda logits, loss: {"loss": loss}, lambda logits, loss: (logits, loss)])
def test_uses_loss_that_model_returns(wrap):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = create_mlp()

        def forward(self, inputs, labels):
            logits = self.body(inputs)
            return wrap(logits, F.cross_entropy(logits, labels) + logits.square().mean())

    def get_loss(model, batch):
        output = model(*batch)
        return output["loss"] if isinstance(output, dict) else output[1]

    run, expected = watch_epochs(Model(), get_loss)
    assert get_values(run) == pytest.approx(expected, rel=1e-6)


def test_ignores_scaling_weight_penalty_and_other_metrics():
    def get_training_loss(model, batch):
        return (compute_loss(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())) / 2

    def get_validation_loss(model, batch):
        logits = model(batch[0])
        F.l1_loss(logits, batch[0][:, :4])
        loss = F.cross_entropy(logits, batch[1])
        F.cross_entropy(logits * 2, batch[1])
        return loss

    run, expected = watch_epochs(
        create_mlp(),
        get_training_loss,
        lambda model, loader: evaluate_model(model, loader, get_validation_loss),
    )
    assert get_values(run) == pytest.approx(expected, rel=1e-6)


def test_summed_loss_is_divided_by_sample_count_and_survives_in_place_update():
    @torch.inference_mode()
    def run_validation_loop(model, loader):
        model.eval()
        total = 0
        for inputs, labels in loader:
            loss = F.cross_entropy(model(inputs), labels, reduction="sum")
            loss /= len(loader.dataset)
            total += loss
        model.train()
        return total.item()

    run, expected = watch_epochs(create_mlp(), run_validation_loop=run_validation_loop)
    assert get_values(run) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("is_eval", "has_grad"), [(True, True), (False, False), (False, True)])
def test_loop_without_eval_or_no_grad(is_eval, has_grad):
    def run_validation_loop(model, loader):
        model.train(not is_eval)
        with torch.set_grad_enabled(has_grad):
            total = sum(compute_loss(model, batch).item() * len(batch[1]) for batch in loader)
        model.train()
        return total / len(loader.dataset)

    run, expected = watch_epochs(create_mlp(), run_validation_loop=run_validation_loop)
    is_observable = is_eval or not has_grad
    assert get_values(run) == pytest.approx(expected if is_observable else [], rel=1e-6)
    assert ("first validation batch" in get_note(run)) != is_observable


def test_training_loader_and_test_set_stay_out_of_val_loss():
    model, loader, test_loader = create_mlp(), create_loader(40), create_held_out_loader(13)
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.05), []
    with wc.watch(quiet=True) as run:
        evaluate_model(model, create_held_out_loader())
        for epoch in range(3):
            train_model(model, optimizer, loader)
            evaluate_model(model, loader)
            if epoch < 2:
                expected.append(evaluate_model(model, create_held_out_loader()))
        test_loss = evaluate_model(model, test_loader)
    assert get_values(run) == pytest.approx(expected)
    assert get_values(run, "val_loss_2") == pytest.approx([test_loss])


def test_each_fold_has_val_loss_and_baseline_is_not_charged_to_previous_fold():
    expected = []
    with wc.watch(quiet=True) as run:
        for fold in range(2):
            model, loader = create_mlp(seed=fold), create_held_out_loader(20 + fold)
            evaluate_model(model, loader)
            train_model(model, torch.optim.SGD(model.parameters(), 0.05), create_loader(40))
            expected.append(evaluate_model(model, loader))
    assert run.metric_frame().value.tolist() == get_values(run) == pytest.approx(expected)


def test_evaluates_copy_of_model():
    run, expected = watch_epochs(
        create_mlp(), run_validation_loop=lambda model, loader: evaluate_model(copy.deepcopy(model), loader)
    )
    assert get_values(run) == pytest.approx(expected)


@pytest.mark.parametrize("last_epoch", [0, 2])
def test_interrupted_pass_is_not_recorded(last_epoch):
    model, val_loader, expected = create_mlp(), create_held_out_loader(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with pytest.raises(KeyboardInterrupt), wc.watch(quiet=True) as run:
        for epoch in range(3):
            train_model(model, optimizer, create_loader(40))
            if epoch == last_epoch:
                evaluate_model(model, islice(val_loader, 2))
                raise KeyboardInterrupt
            expected.append(evaluate_model(model, val_loader))
    assert run.metric_frame().value.tolist() == pytest.approx(expected)


def test_logged_val_loss_replaces_computed_one():
    def run_validation_loop(model, loader):
        evaluate_model(model, loader)
        wc.last_run().log(val_loss=7)

    run, _ = watch_epochs(create_mlp(), run_validation_loop=run_validation_loop)
    assert get_values(run) == [7, 7, 7]


@pytest.mark.parametrize("batch_size", [21, 8])
def test_tensors_without_loader(batch_size):
    inputs, labels = create_loader(61).dataset.tensors
    model, expected = create_mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    training_batch = inputs[:40], labels[:40]
    with wc.watch(quiet=True) as run:
        for _ in range(3):
            train_model(model, optimizer, [training_batch])
            evaluate_model(model, [training_batch])
            batches = (
                (inputs[i : i + batch_size], labels[i : i + batch_size]) for i in range(40, 61, batch_size)
            )
            expected.append(evaluate_model(model, batches))
    assert get_values(run) == pytest.approx(expected)
    assert run.get_best().epoch is None


def test_random_batches_of_two_splits_are_not_averaged_together():
    inputs, labels = create_loader(60).dataset.tensors
    model = create_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def draw_batches(start):
        return ((inputs[index], labels[index]) for index in start + torch.randint(30, (4, 8)))

    with wc.watch(quiet=True) as run:
        train_model(model, optimizer, draw_batches(0))
        for start in (0, 30):
            evaluate_model(model, draw_batches(start))
    assert not get_values(run)
    assert "without a DataLoader" in get_note(run)


def test_note_shows_log_line_if_validation_computes_no_loss():
    def run_validation_loop(model, loader):
        return evaluate_model(
            model, loader, lambda model, batch: (model(batch[0]).argmax(1) == batch[1]).sum()
        )

    run, _ = watch_epochs(create_mlp(), run_validation_loop=run_validation_loop, epoch_count=1)
    assert not get_values(run)
    assert "run.log(val_loss=value)" in get_note(run)


def test_one_term_of_composite_loss_is_not_reported():
    model = create_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with wc.watch(quiet=True) as run:
        for inputs, labels in create_loader(40):
            logits = model(inputs)
            (F.cross_entropy(logits, labels) + logits.square().mean()).backward()
            optimizer.step()
        evaluate_model(model, create_held_out_loader())
    assert not get_values(run)
    assert "does not compute the training criterion" in get_note(run)


def test_padding_is_excluded_from_summed_token_loss():
    torch.manual_seed(0)
    tokens = torch.randint(4, (42, 5))
    labels = tokens.masked_fill(torch.rand(42, 5) < 0.3, -100)
    dataset, held_out = TensorDataset(tokens[:21], labels[:21]), TensorDataset(tokens[21:], labels[21:])

    def get_loss(model, batch, reduction="mean"):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction=reduction)

    @torch.no_grad()
    def run_validation_loop(model, _):
        total = sum(get_loss(model, batch, "sum") for batch in DataLoader(held_out, 8))
        return (total / (labels[21:] >= 0).sum()).item()

    run, expected = watch_epochs(
        nn.Sequential(nn.Embedding(4, 4)), get_loss, run_validation_loop, DataLoader(dataset, 4)
    )
    assert get_values(run) == pytest.approx(expected, rel=1e-6)


@pytest.mark.gpu
def test_cuda_validation_does_not_synchronize():
    model = create_mlp("cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    loader = DataLoader(TensorDataset(*(each.cuda() for each in create_held_out_loader().dataset.tensors)), 8)
    with wc.watch(quiet=True) as run:
        train_model(
            model, optimizer, DataLoader(TensorDataset(*create_loader(40).dataset.tensors), 8), "cuda"
        )
        model.eval()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.no_grad():
                total = sum(compute_loss(model, batch, "cuda") * len(batch[1]) for batch in loader)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert get_values(run) == pytest.approx([total.item() / 21], rel=1e-5)


def test_time_major_batches_are_weighted_by_their_second_dimension():
    def get_loss(model, batch):
        return F.cross_entropy(model(batch[0].expand(3, -1, -1)).flatten(0, 1), batch[1].repeat(3))

    run, expected = watch_epochs(create_mlp(), get_loss)
    assert get_values(run) == pytest.approx(expected, rel=1e-5)


def test_split_variable_names_batches_that_are_drawn_on_demand():
    (inputs, labels), model, expected = create_loader(64).dataset.tensors, create_mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def draw_batches(split):
        for rows in torch.randint(32, (3, 8)) + 32 * (split == "val"):
            yield inputs[rows], labels[rows]

    def estimate_loss(split):
        return evaluate_model(model, draw_batches(split))

    with wc.watch(quiet=True) as run:
        for _ in range(3):
            train_model(model, optimizer, draw_batches("train"))
            expected.append([estimate_loss(each) for each in ("train", "val")][1])
    assert get_values(run) == pytest.approx(expected, rel=1e-5)


def test_note_if_tensors_are_evaluated_like_training():
    (inputs, labels), model = create_loader(64).dataset.tensors, create_mlp()
    optimizer, test_labels = torch.optim.SGD(model.parameters(), 0.05), labels[32:]
    with wc.watch(quiet=True) as run:
        for _ in range(3):
            train_model(model, optimizer, [(inputs[:32], labels[:32])])
            F.cross_entropy(model(inputs[32:]), test_labels).item()
    assert not get_values(run)
    assert "without model.eval() or torch.no_grad()" in get_note(run)
