"""A replay works inside compiled code and training frameworks."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import wincore_nb as wc
from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_STEP,
    ROOT_LINE,
    Regressor,
    assert_origin,
    create_dataset,
    watch_with_guard,
)


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["model", "loss", "backward", "step"])
def test_compiled_code_is_replayed_eagerly_without_recompiling(scope, device):
    torch._dynamo.reset()
    model, graphs = Regressor().to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def compile_if(name, function):
        backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
        return (
            torch.compile(function, backend=backend, fullgraph=name in ("model", "loss"))
            if name == scope
            else function
        )

    def run_backward(features, targets):
        optimizer.zero_grad()
        compute_loss(features, targets).backward()

    def run_step(features, targets):
        backward(features, targets)
        optimizer.step()

    call_model = compile_if("model", model)
    compute_loss = compile_if("loss", lambda features, targets: F.mse_loss(call_model(features), targets))
    backward, step = compile_if("backward", run_backward), compile_if("step", run_step)

    def run_epoch(dataset):
        for features, targets in DataLoader(dataset, 8):
            step(features.to(device), targets.to(device))

    with wc.watch(quiet=True, on_nan="skip"):
        run_epoch(create_dataset(0.0))
    graph_count = len(graphs)
    with watch_with_guard(on_nan="skip") as run:
        run_epoch(create_dataset(0.0))
    assert_origin(
        run, code="module_grad_nan", step=BAD_STEP, module="decoder.norm", source=ROOT_LINE, compiled=True
    )
    assert_origin(run, dataset_indices=[BAD_INDEX])
    assert len(graphs) == graph_count and all(each.isfinite().all() for each in model.parameters())


@pytest.mark.slow
def test_hugging_face_trainer_is_replayed(tmp_path):
    transformers = pytest.importorskip("transformers")

    class LossModel(Regressor):
        def forward(self, features, labels):
            return {"loss": F.mse_loss(super().forward(features), labels)}

    samples = [{"features": features, "labels": labels} for features, labels in create_dataset(0.0)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    with watch_with_guard() as run:
        transformers.Trainer(LossModel(), arguments, train_dataset=samples).train()
    assert_origin(
        run, code="module_grad_nan", module="decoder.norm", source=ROOT_LINE, dataset_indices=[BAD_INDEX]
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_is_replayed_before_its_closure_returns(device):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Regressor()

        def training_step(self, batch):
            loss = F.mse_loss(self.network(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-4)

    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=1, accumulate_grad_batches=2, barebones=True
    )
    with watch_with_guard() as run:
        trainer.fit(Task(), DataLoader(create_dataset(0.0), 8, shuffle=True))
    assert_origin(run, code="module_grad_nan", module="network.decoder.norm", dataset_indices=[BAD_INDEX])
