"""Sweeps, cross-validation and Optuna studies inside one watch."""

import copy

import numpy as np
import pytest
import torch

import wincore_nb as wc
from tests.diagnostics.probes.validation.test_validation_loss import (
    create_held_out_loader,
    evaluate_model,
    get_note,
    get_values,
)
from tests.record.test_importers import load_log
from tests.training import compute_loss, create_loader, create_mlp, create_step_rows, train_model
from wincore_nb.diagnostics.rules.objective import has_competing_optimizers
from wincore_nb.record import Event, Record, Rows, TableSchema
from wincore_nb.record.schema import METRIC_COLUMNS
from wincore_nb.views.sweep_views import build_sweep_content

TRAINING_LOADER, VALIDATION_LOADER = create_loader(32), create_loader(16)


def validate(model, device="cpu"):
    model.eval()
    with torch.no_grad():
        losses = [compute_loss(model, batch, device).item() for batch in VALIDATION_LOADER]
    model.train()
    return sum(losses) / len(losses)


def fit(model, lr, device="cpu", parameters=None):
    """Train for two epochs, and return the validation loss of each."""
    optimizer, losses = torch.optim.SGD(parameters or model.parameters(), lr), []
    for _ in range(2):
        train_model(model, optimizer, TRAINING_LOADER, device)
        losses.append(validate(model, device))
    return losses


@pytest.mark.slow
def test_sweep_becomes_ranked_trials(tmp_path):
    rates = [0.01 * (1 + index * 5 % 12) for index in range(12)]
    with wc.watch(name="sweep", quiet=True) as live_run:
        losses = [fit(create_mlp(seed=0), lr) for lr in rates]
    best_index = min(range(12), key=lambda index: min(losses[index]))
    for run in (live_run, wc.load_run("sweep")):
        for trial, expected in zip(run.trials, losses, strict=True):
            assert trial.metric_frame().query("name == 'val_loss'").value.tolist() == pytest.approx(expected)
            assert len(trial.to_frame()) == 8
        comparison = wc.compare(run)
        assert comparison.differences == {"optimizer.lr": rates}
        assert comparison.winner.name == f"trial {best_index}"
    with live_run.lock_record() as (record, status):
        content = build_sweep_content(record, status, 200)
    assert [len(panel.traces) for panel in content.panels] == [12, 12]
    assert f"trial {best_index} (optimizer.lr " in content.summary.partition(" wins ")[0]
    assert "Parallel coordinates" in content.trials_html
    (listing,) = wc.list_runs()
    assert (listing.trials, listing.config["optimizer.lr"]) == (12, rates[best_index])
    assert f"trial {best_index} (optimizer.lr " in wc.report(comparison, tmp_path / "sweep.html").read_text(
        "utf-8"
    )


@pytest.mark.slow
def test_issues_and_figures_name_their_trial():
    inputs = create_loader(256).dataset.tensors[0]
    batches = [(each, each[:, :4].argmax(1)) for each in inputs.split(64)] * 20
    with wc.watch(quiet=True) as run:
        for lr in (0.05, 30.0):
            model = create_mlp()
            train_model(model, torch.optim.Adam(model.parameters(), lr), batches)
            for value in (lr, 2 * lr):
                run.log(val_loss=value)
    assert run.issues and all(issue.severity == "info" for issue in run.issues)
    for issue in run.issues:
        assert issue.data["trial"] == "trial 1" and issue.message.startswith("trial 1: ")
    status = run.status()
    assert (status.trial, status.val_loss.value, status.best_val_loss.value) == ("trial 1", 60, 30)


def reset_weights(model, initial_state):
    for layer in model:
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reset", [reset_weights, torch.nn.Module.load_state_dict])
def test_folds_that_reset_one_model_are_trials(reset, device):
    model = create_mlp(device)
    initial_state = copy.deepcopy(model.state_dict())
    with wc.watch(quiet=True) as run:
        for _ in range(3):
            reset(model, initial_state)
            fit(model, 0.1, device)
    assert [trial.optimizers for trial in run.trials] == [["SGD"], ["SGD 2"], ["SGD 3"]]
    assert "standard deviation" in wc.compare(run).format_summary()


def test_staged_fine_tuning_is_one_trial():
    model = create_mlp()
    with wc.watch(quiet=True) as run:
        fit(model, 0.1, parameters=list(model[3].parameters()))
        fit(model, 0.1)
        fit(model, 0.1, parameters=list(model[0].parameters()))
    assert len(run.optimizers) == 3 and run.trials == []


def test_alternating_optimizers_share_a_trial():
    with wc.watch(quiet=True) as run:
        for _ in range(2):
            models = create_mlp(), torch.nn.Linear(8, 4)
            optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
            for _ in range(2):
                for model, optimizer in zip(models, optimizers, strict=True):
                    train_model(model, optimizer, create_loader(24))
                    run.status()  # collects while the second optimizer still looks like a new trial
    assert [trial.optimizers for trial in run.trials] == [["SGD", "SGD 2"], ["SGD 3", "SGD 4"]]


@pytest.mark.parametrize("validates_after_all_folds", [False, True])
def test_folds_that_take_turns_are_separate_trials(validates_after_all_folds):
    models, val_loader = [create_mlp(seed=seed) for seed in range(3)], create_held_out_loader()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    expected = [[] for _ in models]
    with wc.watch(quiet=True) as run:
        for _ in range(3):
            for fold, model in enumerate(models):
                train_model(model, optimizers[fold], create_loader(24))
                run.log(fold=fold)
                if not validates_after_all_folds:
                    expected[fold].append(evaluate_model(model, val_loader))
                run.status()
            for fold, model in enumerate(models) if validates_after_all_folds else ():
                expected[fold].append(evaluate_model(model, val_loader))
    for each in (run, wc.load_run(run.path)):
        assert [get_values(trial, "fold") for trial in each.trials] == [[0] * 3, [1] * 3, [2] * 3]
        assert np.allclose([get_values(trial) for trial in each.trials], expected)
    with run.lock_record() as (record, _):
        assert not has_competing_optimizers(record)


def test_losses_of_several_models_in_one_loop_are_not_averaged():
    models, val_loader = [create_mlp(seed=seed).eval() for seed in range(2)], create_held_out_loader()
    with wc.watch(quiet=True) as run:
        for model in models:
            train_model(model, torch.optim.SGD(model.parameters(), 0.1), create_loader(24))
        with torch.no_grad():
            for batch in val_loader:
                for model in models:
                    compute_loss(model, batch)
    assert not get_values(run)
    assert "several models" in get_note(run)


def test_value_logged_before_the_first_step_belongs_to_the_new_trial():
    record, table = Record(), TableSchema("metrics", "accuracy", METRIC_COLUMNS)
    record.add(Event("fact", {f"trial {i}": {"optimizers": ["SGD"], "start_s": i / 100} for i in range(2)}))
    record.add(create_step_rows(0, 3))
    record.add(Rows.from_dicts(table, [{"time": 0.02, "value": 9}, {"time": 1.5, "value": 1}]))
    assert record.trials.list_trials()[1].metrics["accuracy"].extremes.last.value == 1
    record.add(Event("fact", {"trial 2": {"optimizers": ["SGD 3"], "start_s": 1}}))
    trials = record.trials.list_trials()
    assert [trial.metrics["accuracy"].extremes.last.value for trial in trials[1:]] == [9, 1]


@pytest.mark.slow
def test_optuna_study_supplies_parameters_states_and_objective():
    optuna = pytest.importorskip("optuna")

    def compute_objective(trial):
        lr = trial.suggest_float("lr", 0.01, 0.5, log=True)
        losses = [fit(create_mlp(seed=fold), lr)[-1] for fold in range(2)]
        if trial.number == 1:
            raise optuna.TrialPruned
        return sum(losses)

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    with wc.watch(quiet=True) as run:
        study.optimize(compute_objective, n_trials=4)
    comparison = wc.compare(run)
    assert comparison.differences["lr"] == [trial.params["lr"] for trial in study.trials]
    assert [listing.state for listing in comparison.table] == ["finished", "pruned", "finished", "finished"]
    assert (comparison.metric, comparison.winner.name) == ("objective", f"trial {study.best_trial.number}")


def test_comparison_judges_each_trial(tmp_path):
    rows = [f"{run},{e},{1 / (1 + e)},{1 + run * abs(e - 3) - e / 99}\n" for run in (1, 0) for e in range(20)]
    comparison = wc.compare(load_log(tmp_path, "run,epoch,loss,val_loss\n" + "".join(rows)))
    assert [listing.verdict for listing in comparison.table] == ["overfitting", None]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("Step,a - loss,a - val/loss,a - b - loss,a - b - val/loss\n1,3,3,4,2\n2,2,4,,\n", ["a", "a - b"]),
        ("fold,epoch,loss,val_loss\n0,1,3,3\n0,2,2,4\n1,1,4,2\n", ["fold 0", "fold 1"]),
    ],
)
def test_runs_of_an_imported_log_are_trials(tmp_path, content, names):
    run = load_log(tmp_path, content)
    assert [trial.name for trial in run.trials] == names
    assert [trial.to_frame().loss.tolist() for trial in run.trials] == [[3, 2], [4]]
    assert [trial.get_best().value for trial in run.trials] == [3, 2]
    assert wc.compare(run).winner.name == names[1]


def test_frames_of_all_trials_read_run_once(tmp_path, monkeypatch):
    rows = (f"{name},{step},1.5\n" for name, count in (("a", 20_000), ("b", 3)) for step in range(count))
    (tmp_path / "log.csv").write_text("run,step,loss\n" + "".join(rows))
    run = wc.load_run(tmp_path / "log.csv")
    first, second = run.trials
    assert first.to_frame().step.tolist() == list(range(20_000))
    monkeypatch.setattr("wincore_nb.diagnostics.runs.trial_data.split_entries", None)
    assert second.to_frame().loss.tolist() == [1.5] * 3
