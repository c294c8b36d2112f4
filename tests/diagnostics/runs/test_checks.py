"""`run.checks`, and the correctness and speed lines."""

from dataclasses import replace

import numpy as np
import pytest

import wincore_nb as wc
from tests.training import create_finished_run, create_step_rows, train_new_model
from wincore_nb.diagnostics.issue import SPEED_CODES
from wincore_nb.diagnostics.rules import registry
from wincore_nb.diagnostics.rules.rule import index_issue_types
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.diagnostics.runs.status import build_status
from wincore_nb.record import Event

STEPS = np.arange(300)
FALLING_LOSS = 0.5 + 2 * np.exp(-STEPS / 100)


def get_checks_by_code(run):
    return {check.code: check for check in run.checks}


def build_synthetic_status(state="finished", **columns):
    data = RunData()
    data.add_entry(Event("start", {"id": "run"}))
    data.add_entry(create_step_rows(0, len(STEPS), **{"loss": FALLING_LOSS, **columns}))
    return build_status(data, state)


def test_every_registered_check_has_one_result_live_and_saved():
    with wc.watch(quiet=True) as run:
        train_new_model()
    assert [check.code for check in run.checks] == list(index_issue_types(registry.RULES))
    assert all(isinstance(check, wc.CheckResult) and check.reason for check in run.checks)
    assert wc.load_run(run.path).checks == run.checks
    assert list(run.checks.to_frame().columns) == ["code", "status", "reason"]
    assert "loss_nan_or_inf" in str(run.checks)
    checks = get_checks_by_code(run)
    assert (checks["loss_nan_or_inf"].status, checks["input_nan"].status) == ("passed", "skipped")
    assert checks["loss_plateau"].reason == "It needs 100 losses, and the run has 8."


def test_failed_check_gives_the_message_of_its_issue():
    run = create_finished_run([create_step_rows(0, 300, loss=2.3)])
    check = get_checks_by_code(run)["loss_plateau"]
    assert check.status == "failed" and check.reason in [issue.message for issue in run.issues]


def test_imported_log_skips_the_checks_that_observe_the_program(tmp_path):
    log = tmp_path / "metrics.csv"
    log.write_text("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(FALLING_LOSS)))
    checks = get_checks_by_code(wc.load_run(log))
    assert checks["loss_spike"].status == "passed"
    assert checks["grad_norm_explosion"].reason == "The run has no gradient norms."
    assert checks["parameters_not_updated"].status == "skipped"


def test_correct_run_states_how_many_checks_passed():
    status = build_synthetic_status()
    passed = [check for check in status.checks.select_status("passed") if check.code not in SPEED_CODES]
    assert status.correctness.level == "good"
    assert f"Of {len(status.checks)} checks, {len(passed)} passed" in status.correctness.text
    assert "\nCorrectness: No problem found" in str(status) and "\nSpeed: " in str(status)


def test_speed_issue_leaves_the_correctness_line_alone():
    status = build_synthetic_status(step_s=0.1, data_s=0.08, forward_s=0.01, backward_s=0.01, other_s=0)
    assert (status.correctness.level, status.speed.level, status.level) == ("good", "warning", "warning")


def test_crashed_run_is_critical():
    with pytest.raises(ZeroDivisionError), wc.watch(quiet=True) as run:
        train_new_model()
        raise ZeroDivisionError
    status = wc.load_run(run.path).status()
    assert status.correctness.level == "critical" and "ZeroDivisionError" in status.correctness.text
    assert status.speed.level != "good"


@pytest.mark.parametrize(
    ("state", "columns", "expected_phrase"),
    [
        ("unfinished", {}, "killed"),
        ("finished", {"skipped": STEPS % 3 > 0, "loss_scale": 1024}, "200 of 300 steps"),
        ("finished", {"ram_bytes": 2**20 * STEPS}, "RAM grew"),
        ("finished", {"ram_bytes": 2**20 * np.minimum(STEPS, 150)}, "RAM grew"),
    ],
    ids=["killed", "mostly skipped", "leak", "ended leak"],
)
def test_abnormal_run_is_never_good(state, columns, expected_phrase):
    status = build_synthetic_status(state, **columns)
    assert "good" not in (status.correctness.level, status.speed.level)
    assert expected_phrase in status.correctness.text


def test_empty_run_claims_nothing():
    assert create_finished_run([]).status().correctness.level == "neutral"


def test_figures_include_the_latest_and_the_best_validation_loss():
    with wc.watch(quiet=True) as run:
        for step, value in enumerate((0.9, 0.62, 0.84)):
            run.log(val_loss=value, step=step)
    assert "0.84 val_loss (best 0.62, step 1)" in run.status().format_line()


@pytest.mark.parametrize(
    ("fraction", "overhead_s", "text"), [(0.5, 0.9, "900 ms"), (0.5, 3.0, "50.0%"), (0.01, 0.9, "1.0%")]
)
def test_one_time_overhead_is_shown_as_duration(fraction, overhead_s, text):
    with wc.watch(quiet=True) as run:
        pass
    assert (text, "overhead") in replace(
        run.status(), overhead=fraction, overhead_s=overhead_s
    ).build_figures()
