"""`tune_training` gives a Hugging Face or Lightning trainer its own arguments."""

import sys

import pytest

import wincore_nb as wc
from tests.tune.cells import DEFINITIONS, INLINE, create_cell, tune_cell
from tests.tune.loops import build_namespace
from wincore_nb.tune import candidates
from wincore_nb.tune.recipe_injection import inject_sections

pytestmark = pytest.mark.slow

TRAINER = """
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = create_model()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}

class Clock(transformers.TrainerCallback):
    def on_step_end(self, *args, optimizer, **kwargs):
        spend_time(optimizer)

arguments = transformers.TrainingArguments(
    directory, per_device_train_batch_size=4, gradient_accumulation_steps=5, save_steps=2,
    use_cpu=device == "cpu", **{"optim": "adamw_torch", **trainer_options},
)
samples = [{"x": x, "labels": y} for x, y in data]
trainer = transformers.Trainer(Classifier(), arguments, train_dataset=samples, callbacks=[Clock()])
trainer.train()
"""
LIGHTNING = """
class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = create_model()

    def training_step(self, batch):
        spend_time(self.optimizers().optimizer)
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, **optimizer_options)

module = Classifier()
trainer = lightning.Trainer(accelerator=device, max_epochs=1, default_root_dir=directory, **trainer_options)
trainer.fit(module, batches)
"""


@pytest.mark.parametrize(
    ("library", "source", "expected_arguments"),
    [
        ("transformers", TRAINER, ["TrainingArguments(...)", "optim='adamw_torch_fused'", "bf16=True"]),
        ("lightning", LIGHTNING, ["Trainer(...)", "precision='bf16-mixed'", "dict(fused=True)"]),
    ],
    ids=["transformers", "lightning"],
)
def test_framework_gets_its_own_arguments(library, source, expected_arguments, tmp_path, monkeypatch):
    variables = build_namespace(DEFINITIONS + "trainer_options = optimizer_options = {}")
    if library == "transformers":  # a Trainer takes a second to restart
        variables["trainer_options"] = {"num_train_epochs": 1000}
    variables |= {library: pytest.importorskip(library), "directory": str(tmp_path)}
    plan = wc.precision.plan_precision("bf16", "cpu")
    monkeypatch.setattr(candidates, "plan_precision", lambda *_: plan)
    report = tune_cell(source, variables, ["amp", "fused"])
    assert report["fused"].outcome == "kept" and report["amp"].speedup, str(report)
    assert list(tmp_path.iterdir()) == []
    code = report["amp"].code + report.code
    assert [each for each in expected_arguments if each not in code] == []
    for is_pasted in (False, True):
        variables["trainer_options"] = {}
        exec(report.code * is_pasted, variables)
        try:
            with inject_sections(() if is_pasted else report.sections):
                create_cell(source, variables)()
        finally:
            if module := sys.modules.get("accelerate.state"):
                module.AcceleratorState._reset_state(True)
                module.GradientState._reset_state()
        trainer = variables["trainer"]
        assert (trainer.optimizer if library == "transformers" else trainer.optimizers[0]).defaults["fused"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "source"),
    [("transformers", TRAINER), ("lightning", LIGHTNING)],
    ids=["transformers", "lightning"],
)
def test_no_change_fails_under_a_framework_on_cuda(library, source, tmp_path):
    variables = build_namespace(DEFINITIONS + "trainer_options = optimizer_options = {}", "cuda")
    if library == "transformers":
        variables["trainer_options"] = {"num_train_epochs": 1000}
    variables |= {library: pytest.importorskip(library), "directory": str(tmp_path)}
    source = source.replace("max_epochs=1", "max_epochs=1000").replace("steps=5", "steps=1")
    report = tune_cell(source, variables, ["amp", "fused", "graphs", "backward_thread"])
    assert report["fused"].speedup and not list(tmp_path.iterdir()), str(report)
    assert not [trial for trial in report.trials if trial.outcome in ("failed", "wrong")], str(report)


def test_lightning_with_csv_logger_and_validation_is_tuned(tmp_path):
    variables = build_namespace(DEFINITIONS + "optimizer_options = {}")
    lightning = pytest.importorskip("lightning")
    options = {"logger": lightning.pytorch.loggers.CSVLogger(tmp_path, flush_logs_every_n_steps=1)}
    options |= {"log_every_n_steps": 1, "limit_train_batches": 4, "num_sanity_val_steps": 0}
    variables |= {"lightning": lightning, "directory": str(tmp_path), "trainer_options": options}
    validation = "\n    def validation_step(self, batch):\n        self.log('validation', 1.0)\n\nmodule ="
    source = LIGHTNING.replace("\nmodule =", validation).replace("batches)", "batches, DataLoader(data, 48))")
    source = source.replace("        return F.", "        self.log('train', 1.0)\n        return F.")
    report = tune_cell(source.replace("max_epochs=1", "max_epochs=100"), variables)
    assert report["fused"].speedup and not list(tmp_path.iterdir()), str(report)


def test_loader_that_fabric_wraps_stays_a_data_loader():
    variables = build_namespace(DEFINITIONS) | {"lightning": pytest.importorskip("lightning")}
    source = "batches = lightning.Fabric(accelerator='cpu').setup_dataloaders(batches)" + INLINE
    assert "accepts only a DataLoader" in tune_cell(source, variables, ["resident"])["resident"].reason
