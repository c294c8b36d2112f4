"""The driver steps unedited loops, feeds them batches, and leaves nothing behind."""

import http.server
import os
import queue
import subprocess
import sys
import threading
import urllib.request
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from wincore_nb.experiment.errors import ExperimentError, LoopFinishedError
from wincore_nb.experiment.session import open_experiment


def create_objects():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
    dataset = TensorDataset(torch.randn(96, 4), torch.randint(2, (96,)))
    return model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(dataset, 4, shuffle=True)


def create_plain_loop(model, optimizer, loader, directory):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def run_training_loop():
        for _ in range(2):
            for index, (x, y) in enumerate(loader):
                F.cross_entropy(model(x), y).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                    torch.save(model.state_dict(), directory / "model.pt")

    return run_training_loop


def create_accelerate_loop(model, optimizer, loader, directory):
    accelerate = pytest.importorskip("accelerate")

    def run_training_loop():
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        prepared_model, prepared_optimizer, batches = accelerator.prepare(model, optimizer, loader)
        for x, y in batches:
            with accelerator.accumulate(prepared_model):
                accelerator.backward(F.cross_entropy(prepared_model(x), y))
                prepared_optimizer.step()
                prepared_optimizer.zero_grad()

    return run_training_loop


def create_trainer_loop(model, optimizer, loader, directory):
    transformers = pytest.importorskip("transformers")

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x, labels):
            return {"loss": F.cross_entropy(self.model(x), labels)}

    arguments = transformers.TrainingArguments(
        directory, per_device_train_batch_size=4, gradient_accumulation_steps=2, use_cpu=True
    )
    dataset = [{"x": x, "labels": y} for x, y in loader.dataset]
    trainer = transformers.Trainer(Classifier(), arguments, train_dataset=dataset)
    return lambda: trainer.train()


def create_lightning_loop(model, optimizer, loader, directory):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, default_root_dir=directory
    )
    return lambda: trainer.fit(Classifier(), loader)


LOOPS = [
    create_plain_loop,
    *(
        pytest.param(create_loop, marks=pytest.mark.slow)
        for create_loop in (create_accelerate_loop, create_trainer_loop, create_lightning_loop)
    ),
]


@pytest.fixture(autouse=True)
def reset_accelerate():
    yield
    if module := sys.modules.get("accelerate.state"):
        module.AcceleratorState._reset_state(True)
        module.GradientState._reset_state()


def list_weights(model):
    return [p.tolist() for p in model.parameters()]


@pytest.mark.parametrize("create_loop", LOOPS)
def test_experiment_changes_neither_files_nor_a_later_run(create_loop, tmp_path):
    (reference_directory := tmp_path / "reference").mkdir()
    (directory := tmp_path / "experiment").mkdir()
    expected_model, *objects = create_objects()
    create_loop(expected_model, *objects, reference_directory)()
    model, *objects = create_objects()
    run_training_loop = create_loop(model, *objects, directory)
    environment = dict(os.environ)
    with open_experiment(run_training_loop) as driver:
        for _ in range(2):
            driver.start()
            step = driver.run_step()
            assert (step.backward_count, step.batch_count, len(step.optimizers)) == (2, 2, 1)
        assert set(model.parameters()) == {p for module in driver.models for p in module.parameters()}
    assert list(directory.iterdir()) == [] and dict(os.environ) == environment
    assert not nn.modules.module._has_any_global_hook()
    run_training_loop()
    assert list_weights(model) == list_weights(expected_model)


@pytest.mark.parametrize("create_loop", LOOPS)
def test_restored_step_repeats_on_the_fed_batches(create_loop, tmp_path):
    model, optimizer, loader = create_objects()
    with open_experiment(create_loop(model, optimizer, loader, tmp_path)) as driver:
        batches, results = [], []
        driver.feed.on_batch = batches.append
        driver.start()
        driver.feed.on_batch = None
        snapshot = driver.save_state()
        for first in (0, 2, 0):
            driver.restore_state(snapshot, cycle(batches[first : first + 2]))
            results.append(([loss.item() for loss in driver.run_step().losses], list_weights(model)))
    assert results[0] == results[2] != results[1]


def test_consecutive_steps_end_at_the_requested_boundary():
    model, updates, decisions = torch.nn.Linear(2, 1), [], iter([True] * 200 + [False])
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def train():
        while True:
            for _ in range(2):
                model(torch.ones(2)).sum().backward()
            updates.append(None)
            optimizer.step()

    with open_experiment(train) as driver:
        driver.start()
        assert driver.run_steps_while(decisions.__next__).backward_count == 2 and len(updates) == 2 + 201
        driver.run_step()
        assert len(updates) == 2 + 202


def test_round_of_two_optimizers_is_one_step():
    def run_training_loop():
        generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (critic, generator)]
        for _ in range(4):
            for sign, optimizer in zip((1, -1), optimizers, strict=True):
                optimizer.zero_grad()
                (sign * critic(generator(torch.randn(3, 2))).mean()).backward()
                with torch.no_grad():
                    optimizer.step()

    with open_experiment(run_training_loop) as driver:
        driver.start()
        assert torch.is_grad_enabled() and driver.feed.loader is None and len(driver.models) == 2
        for step in (*driver.first_steps, driver.run_step(), driver.run_step()):
            assert (step.optimizers, len(step.losses)) == (driver.optimizers, 2)
        with pytest.raises(LoopFinishedError):
            driver.run_step()


@pytest.mark.parametrize("step_count", [5, 200])
def test_loop_with_no_optimizer_steps_at_each_backward(step_count):
    weight = torch.ones(1, requires_grad=True)

    def run_training_loop():
        for _ in range(step_count):
            (weight**2).sum().backward()
            weight.data -= 0.01 * weight.grad
            weight.grad = None

    with open_experiment(run_training_loop) as driver:
        driver.start()
        assert [step.backward_count for step in (*driver.first_steps, driver.run_step())] == [1, 1, 1]
        assert driver.first_steps[0].losses[0] == 1
    assert weight.item() == 1 and weight.grad is None


def test_cell_variables_are_restored_and_later_statements_do_not_run():
    model, optimizer, loader = create_objects()
    namespace = {"model": model, "optimizer": optimizer, "loader": loader, "F": F, "losses": [], "x": 1}
    source = """
for x, y in loader:
    try:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    except:
        pass
    losses.append(loss.item())
raise SystemExit
"""
    with open_experiment(type(create_objects)(compile(source, "<cell>", "exec"), namespace)) as driver:
        driver.start()
        assert len(namespace["losses"]) == 1 and driver.feed.loader is loader
    assert (namespace["losses"], namespace["x"]) == ([], 1) and "loss" not in namespace


def test_epochs_can_be_shortened():
    model, optimizer, loader = create_objects()
    validation_loader, events = DataLoader(loader.dataset, 4), []

    def run_training_loop():
        for _ in range(3):
            for x, y in loader:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                events.append("train")
            with torch.no_grad():
                events.extend("validate" for _ in validation_loader)

    with open_experiment(run_training_loop) as driver:
        driver.feed.max_training_batches, driver.feed.max_validation_batches = 2, 1
        driver.start()
        driver.run_step()
        assert events == ["train", "train", "validate"]


def test_code_that_does_not_train_is_refused():
    with pytest.raises(ExperimentError, match="before its second"), open_experiment(lambda: None) as driver:
        driver.start()


def test_subprocess_is_refused_with_its_line(tmp_path):
    def run_training_loop():
        subprocess.run([sys.executable, "-c", f"open({str(tmp_path / 'file')!r}, 'w')"])

    line = f"test_loop_driver.py:{run_training_loop.__code__.co_firstlineno + 1}"
    with pytest.raises(ExperimentError, match=line), open_experiment(run_training_loop) as driver:
        driver.start()
    assert list(tmp_path.iterdir()) == []


def test_download_passes_and_upload_is_refused():
    methods = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"

        def run_training_loop():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(url)
            opener.open(url, b"loss")

        with pytest.raises(ExperimentError, match="HTTP POST"), open_experiment(run_training_loop) as driver:
            driver.start()
        server.shutdown()
    assert methods == ["GET"]


def test_model_and_optimizer_inside_a_library_object_are_restored():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    agent = queue.Queue()  # an experiment does not traverse it
    agent.parts = model, optimizer, scheduler
    expected = {name: value.clone() for name, value in model.state_dict().items()}

    def train():
        network, adam, schedule = agent.parts
        while True:
            network(torch.randn(4, 2)).square().sum().backward()
            adam.step()
            schedule.step()

    with open_experiment(train) as driver:
        driver.start()
        assert optimizer.state
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    assert not optimizer.state and scheduler.last_epoch == 0 and optimizer.param_groups[0]["lr"] == 0.1
