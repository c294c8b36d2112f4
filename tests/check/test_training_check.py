"""`check_training`, `%%check` and `wincore-nb check` run unedited loops, and leave no side effects."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wincore_nb as wc
from tests.check.loops import (
    check_loop,
    create_loop,
    create_mlp,
    create_table,
    get_check,
    get_issue,
    list_warning_codes,
)
from tests.experiment.test_loop_driver import (
    LOOPS,
    create_objects,
    list_weights,
    reset_accelerate,  # noqa: F401
)
from wincore_nb.cli.main import main
from wincore_nb.diagnostics.issue import Issue

CELL = """\
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax({dim}), torch.nn.Linear(8, 8))
optimizer = torch.optim.Adam(model.parameters())
for x in torch.randn(6, 4, 8):
    optimizer.zero_grad()
    (model(x) - x).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("create_train_fn", LOOPS)
def test_check_changes_neither_files_nor_a_later_run(create_train_fn, tmp_path, runs_directory):
    (directory := tmp_path / "checked").mkdir()
    expected_model, *objects = create_objects()
    create_train_fn(expected_model, *objects, tmp_path)()
    model, *objects = create_objects()
    run_training_loop = create_train_fn(model, *objects, directory)
    last_run, originals = wc.last_run(), (nn.Module.__call__, torch.Tensor.backward, torch.autograd.backward)
    report = check_loop(run_training_loop)
    assert [each.status for each in report.checks[:5]] == ["passed", "skipped", "passed", "passed", "passed"]
    assert get_check(report, "accumulation_mismatch").status != "skipped" and report.learning_rate_range
    assert not list(directory.iterdir()) and not runs_directory.exists() and wc.last_run() is last_run
    assert (nn.Module.__call__, torch.Tensor.backward, torch.autograd.backward) == originals
    run_training_loop()
    assert list_weights(model) == list_weights(expected_model)


@pytest.mark.slow
@pytest.mark.parametrize("needs_whole_pass", [False, True])
def test_long_epoch_is_shortened_to_reach_validation(needs_whole_pass):
    model = nn.Sequential(nn.Dropout(0.1), create_mlp())
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = DataLoader(TensorDataset(*create_table(320 if needs_whole_pass else 8000)), 8, shuffle=True)
    rows, labels = create_table()

    def run_training_loop():
        for _ in range(3):
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                predictions = torch.cat([model(x).argmax(1) for x in DataLoader(rows, 4)])
            if needs_whole_pass:
                print((predictions == labels).sum())

    report = check_loop(run_training_loop)
    assert list_warning_codes(report) == ["train_in_eval_mode"] and model.training
    assert report.epoch_time_s == pytest.approx(len(loader) * report.step_time_s)
    assert report.peak_memory_bytes > 0 and len(report.to_frame()) == len(report.checks)


@pytest.mark.slow
def test_loop_with_no_optimizer_gets_the_model_experiments():
    model, (rows, labels) = create_mlp(nn.Softmax(0)), create_table(16)

    def run_training_loop():
        for _ in range(6):
            F.cross_entropy(model(rows), labels).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
            model.zero_grad()

    assert get_check(check_loop(run_training_loop), "batch_leakage").status == "failed"
    assert (
        get_check(check_loop(run_training_loop, ignore="batch_leakage"), "batch_leakage").status == "skipped"
    )
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.slow
def test_blocked_side_effect_after_the_loop_is_a_note(tmp_path):
    train_epoch = create_loop(create_mlp(), create_table())

    def run_training_loop():
        train_epoch()
        subprocess.run([sys.executable, "-c", f"open({str(tmp_path / 'file')!r}, 'w')"])

    report = check_loop(run_training_loop)
    line = f"test_training_check.py:{run_training_loop.__code__.co_firstlineno + 2}"
    assert sum(line in note for note in report.notes) == 1 and not (tmp_path / "file").exists()
    assert get_check(report, "cannot_overfit_batch").status == "passed"


def test_error_of_the_loop_propagates():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        check_loop(create_loop(nn.Linear(3, 3), create_table()))


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"train_fn": nn.Identity()}, TypeError, "train_fn must be a function"),
        ({"budget_s": 0}, ValueError, "budget_s must be"),
        ({"ignore": "batch_leak"}, ValueError, "Did you mean 'batch_leakage'"),
        ({}, wc.check.ExperimentError, "before its second training step"),
    ],
)
def test_invalid_arguments_are_refused(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        wc.check_training(**{"train_fn": lambda: None, "quiet": True} | arguments)


@pytest.mark.slow
def test_magic_restores_the_variables_of_the_cell(shell):
    shell.user_ns["model"] = "unchanged"
    result = shell.run_cell(f"%%check --as report\n{CELL.format(dim=0)}").result
    assert result is shell.user_ns["report"] and "layer `1` (Softmax)" in str(result)
    assert shell.user_ns["model"] == "unchanged" and "optimizer" not in shell.user_ns


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "exit_status"), [(0, 1), (1, 0)])
def test_command_fails_on_a_bug(dim, exit_status, tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(CELL.format(dim=dim) + "raise SystemExit(0)")
    arguments = sys.argv
    assert main(["check", "--budget", "1e6", str(script)]) == exit_status and sys.argv is arguments
    assert ("[batch_leakage]" in capsys.readouterr().out) == bool(exit_status)


@pytest.mark.slow
def test_speed_warning_is_not_shown_as_a_bug():
    report = check_loop(create_loop(create_mlp(), create_table()))
    slow_loader = Issue(0, "dataloader_bottleneck", "warning", "The loader is slow.", {})
    text = str(replace(report, issues=[slow_loader]))
    assert "No bug found" in text and "The loader is slow." in text


@pytest.mark.slow
def test_softmax_over_the_batch_is_one_warning():
    class Classifier(nn.Linear):
        def forward(self, x):
            return F.log_softmax(super().forward(x), dim=0)

    model = Classifier(10, 3)
    report = check_loop(create_loop(model, create_table(), lambda model, x, y: F.nll_loss(model(x), y)))
    assert list_warning_codes(report) == ["loss_input_mismatch"]
    assert get_issue(report, "batch_leakage").data["follows"] == "loss_input_mismatch"
