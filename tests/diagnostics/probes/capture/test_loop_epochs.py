"""The `epoch` column of a loop that has no DataLoader."""

import sys

import numpy as np
import pytest
import torch

import wincore_nb as wc


def create_step():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 1e-4)

    def step():
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    return step


def get_epochs(run, optimizer=None):
    return run.to_frame(optimizer).epoch.tolist()


@pytest.mark.parametrize("step_counts", [[1] * 300, [70, 3, 0, 150, 77]])
def test_each_step_has_epoch_of_loop_variable(step_counts):
    step, expected = create_step(), []
    tools_before = list(map(sys.monitoring.get_tool, range(6)))  # a DiskCache keeps its ID
    with wc.watch(quiet=True) as run:
        for epoch in range(1, len(step_counts) + 1):
            for _ in range(step_counts[epoch - 1]):
                step()
                expected.append(epoch)
            if epoch % 2:
                run.status()  # builds the rows so far
    assert get_epochs(run) == expected
    assert list(map(sys.monitoring.get_tool, range(6))) == tools_before


def test_loop_over_epoch_count_and_second_stage():
    def train_stage(num_epochs):
        for _ in range(num_epochs):
            for _ in range(2):
                step()

    step = create_step()
    with wc.watch(quiet=True) as run:
        train_stage(2)
        for epoch in range(2):  # noqa: B007
            step()
    assert get_epochs(run) == [0, 0, 1, 1, 2, 3]


def test_loop_over_steps_has_no_epoch():
    step, epochs, steps_per_epoch = create_step(), 2, 3
    with wc.watch(quiet=True) as run:
        for _ in range(epochs * steps_per_epoch):
            step()
        for _ in range(steps_per_epoch):
            step()
    assert np.isnan(get_epochs(run)).all()


def test_each_trial_counts_its_own_epochs():
    with wc.watch(quiet=True) as run:
        for epochs in (3, 2):
            step = create_step()
            for _ in range(epochs):
                step()
                step()
    assert [get_epochs(run, name) for name in run.optimizers] == [[0, 0, 1, 1, 2, 2], [0, 0, 1, 1]]


TRAIN = "step(); step(); expected.extend([{0}] * 2)"
VALIDATE = "run.log(val_loss=-len(expected))"
COUNTER_LOOPS = {
    "condition": [
        "epoch = 0",
        "while epoch < 3:",
        f" {TRAIN.format('epoch')}",
        " epoch += 1",
        f" {VALIDATE}",
    ],
    "increment first": ["epoch = 4", "while epoch < 7:", " epoch = epoch + 1", f" {TRAIN.format('epoch')}"],
    "limit name": ["i, num_epochs = 1, 3", "while i <= num_epochs:", f" {TRAIN.format('i')}", " i += 1"],
    "break": [
        "epoch = 0",
        "while True:",
        " for _ in range(2):",
        f"  {TRAIN.format('epoch')}",
        " with torch.no_grad():",
        f"  {VALIDATE}",
        " epoch += 1",
        " if epoch == 3: break",
    ],
    "compound condition": [
        "epoch, done = 0, False",
        "while not done and (epoch < 2 or epoch < 3):",
        f" {TRAIN.format('epoch')}",
        " epoch += 1",
    ],
    "attribute": [
        "step.epoch = 0",
        "while step.epoch < 3:",
        f" {TRAIN.format('step.epoch')}",
        " step.epoch += 1",
    ],
    "step loop": [
        "epoch = 0",
        "for index in range(8):",
        f" {TRAIN.format('epoch')}",
        " if index % 3 == 2: epoch += 1",
    ],
}


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize("name", COUNTER_LOOPS)
def test_each_step_has_epoch_of_counter(name, is_function):
    lines, expected = COUNTER_LOOPS[name], []
    source = "\n ".join(["def main():", *lines]) + "\nmain()" if is_function else "\n".join(lines)
    with wc.watch(quiet=True) as run:
        namespace = {"step": create_step(), "expected": expected, "run": run, "torch": torch}
        exec(compile(source, "<cell>", "exec"), namespace)
    assert get_epochs(run) == expected
    if VALIDATE in source:
        assert run.get_best().epoch == 2


def test_while_loop_over_steps_has_no_epoch():
    step, index, epochs = create_step(), 0, 2
    with wc.watch(quiet=True) as run:
        while index < epochs * 3:
            step()
            index += 1
    assert np.isnan(get_epochs(run)).all()
