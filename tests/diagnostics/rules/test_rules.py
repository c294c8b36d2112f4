"""The rules on synthetic series with known faults. `benchmarks/calibration` measures real training."""

import re
import time
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wincore_nb as wc
from tests.field import get_field_file
from tests.training import (
    compute_loss,
    create_finished_run,
    create_loader,
    create_mlp,
    create_step_rows,
    train_model,
)
from wincore_nb.diagnostics import TrainingMonitor
from wincore_nb.diagnostics.runs.run_data import RunData
from wincore_nb.record import Event, Rows

STEP_COUNT = 1000
STEPS = np.arange(STEP_COUNT)


def generate_noise(size=0.03, seed=0):
    return np.random.default_rng(seed).normal(0, size, STEP_COUNT)


def generate_decreasing_loss(seed=0):
    return 0.5 + 2 * np.exp(-STEPS / 300) + generate_noise(seed=seed)


def generate_norms():
    return np.exp(generate_noise(0.2, 1))


def evaluate_columns(split_indices=(), **columns):
    run_data, rows = RunData(), create_step_rows(0, len(next(iter(columns.values()))), **columns)
    run_data.add_entry(Event("start", {}))
    for start, end in pairwise([0, *sorted(set(split_indices)), len(rows)]):
        run_data.add_entry(Rows(rows.table, rows.values[start:end]))
    return run_data.rule_engine.get_issues()


def get_alerts(issues):
    return [
        (issue.code, issue.step)
        for issue in issues
        if issue.severity != "info" and "follows" not in issue.data
    ]


def replace_values(values, index, value):
    values = np.array(values, dtype=float)
    values[index] = value
    return values


HEALTHY = {
    "falling": {"loss": generate_decreasing_loss(), "grad_norm": generate_norms()},
    "crossing zero": {"loss": generate_decreasing_loss() - 1.5},
    "near zero": {
        "loss": np.exp(-STEPS / 50 + generate_noise(1.0)),
        "grad_norm": np.exp(-STEPS / 50 + generate_noise(1.0)),
    },
    "converged": {"loss": 0.5 + 2 * np.exp(-STEPS / 30) + generate_noise()},
    "every 500 steps": {"loss": generate_decreasing_loss(), "step": 500.0 * STEPS},
    "restarts": {
        "loss": generate_decreasing_loss() + 0.6 * np.exp(-(STEPS % 300) / 40),
        "lr": 1e-3 * (1.01 - STEPS % 300 / 300),
    },
    "warm-up": {"loss": 2.3 + generate_noise(0.001), "lr": 1e-6 * STEPS},
    "routine skips": {
        "loss": generate_decreasing_loss(),
        "grad_norm": replace_values(generate_norms(), (STEPS < 20) | (STEPS % 200 == 0), np.inf),
        "skipped": (STEPS < 20) | (STEPS % 200 == 0),
        "loss_scale": 2.0 ** np.maximum(36 - STEPS, 16),
    },
}
FAULTS = {
    ("loss_spike", 502): {
        "loss": replace_values(generate_decreasing_loss(), 502, 6),
        "grad_norm": replace_values(generate_norms(), 502, 900),
    },
    ("loss_spike", STEP_COUNT - 1): {
        "loss": replace_values(generate_decreasing_loss() - 3, STEP_COUNT - 1, 4)
    },
    ("loss_diverging", 600): {"loss": generate_decreasing_loss() + 3 * (STEPS >= 600)},
    ("loss_plateau", 0): {"loss": 2.3 + generate_noise()},
    ("loss_nan_or_inf", 333): {
        "loss": replace_values(generate_decreasing_loss(), STEPS >= 333, np.nan),
        "grad_norm": replace_values(generate_norms(), STEPS >= 333, np.nan),
    },
    ("grad_nan_or_inf", 333): {
        "loss": replace_values(generate_decreasing_loss(), STEPS > 333, np.nan),
        "grad_norm": replace_values(generate_norms(), STEPS >= 333, np.nan),
    },
    ("grad_norm_explosion", 402): {
        "loss": generate_decreasing_loss(),
        "grad_norm": 3.0 ** np.clip(STEPS - 399, 0, 50),
    },
    ("grad_norm_vanishing", 700): {
        "loss": generate_decreasing_loss(),
        "grad_norm": replace_values(generate_norms(), STEPS >= 700, 1e-10),
    },
    ("loss_scale_collapse", 500): {
        "loss": generate_decreasing_loss(),
        "skipped": STEPS >= 500,
        "loss_scale": 2.0 ** np.clip(516 - STEPS, -100, 16),
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_run_has_no_alert(name):
    assert get_alerts(evaluate_columns(**HEALTHY[name])) == []


@pytest.mark.parametrize("expected", FAULTS, ids=str)
def test_fault_gives_one_alert_at_its_step(expected):
    assert get_alerts(evaluate_columns(**FAULTS[expected])) == [expected]


@given(
    st.sampled_from([*HEALTHY.values(), *FAULTS.values()]),
    st.lists(st.integers(1, STEP_COUNT - 1), max_size=12),
)
def test_issues_do_not_depend_on_chunking(columns, split_indices):
    assert evaluate_columns(split_indices, **columns) == evaluate_columns(**columns)


@given(st.sampled_from([1e-3, 1.0, 1e4]), st.integers(0, 500))
def test_alerts_do_not_depend_on_loss_scale_or_seed(unit, seed):
    assert get_alerts(evaluate_columns(loss=unit * generate_decreasing_loss(seed))) == []
    assert get_alerts(
        evaluate_columns(loss=unit * replace_values(generate_decreasing_loss(seed), 502, 6))
    ) == [("loss_spike", 502)]


def test_gradual_divergence_is_detected_within_100_steps():
    loss = generate_decreasing_loss() + 0.01 * np.clip(STEPS - 700, 0, None)
    ((code, step),) = get_alerts(evaluate_columns(loss=loss[:800]))
    assert code == "loss_diverging" and 680 <= step <= 740


@pytest.mark.parametrize("interval_steps", [1, 8])
@pytest.mark.parametrize(
    "level",
    [
        1.5 ** np.clip(STEPS - 387, 0, 20),
        replace_values(np.exp(-np.minimum(STEPS, 100) / 25), STEPS >= 388, 30),
    ],
    ids=["geometric", "sudden, from a level that has fallen"],
)
def test_sampled_explosion_is_detected_within_20_steps(level, interval_steps):
    grad_norms = replace_values(
        generate_norms() * level, (STEPS % interval_steps > 0) & (STEPS > 20), np.nan
    )[:408]
    ((code, step),) = get_alerts(
        evaluate_columns(loss=generate_decreasing_loss()[:408], grad_norm=grad_norms, grad_nonfinite=0)
    )
    assert code == "grad_norm_explosion" and 388 <= step <= 400


def test_sampled_nan_gradient_reports_step_range():
    sampled = STEPS % 10 == 0
    grad_norms = replace_values(replace_values(generate_norms(), STEPS >= 334, np.nan), ~sampled, np.nan)
    (issue,) = evaluate_columns(
        loss=generate_decreasing_loss(), grad_norm=grad_norms, grad_nonfinite=sampled & (STEPS >= 334)
    )[:1]
    assert (issue.step, issue.data["seen_at"]) == (331, 340) and "between steps 331 and 340" in issue.message


def test_field_logs_give_expected_alerts():
    text = get_field_file("logs/llmc-gpt2-healthy.log").read_text()
    step, loss, lr, norm = np.array(re.findall(r"s:(\d+) trl:(\S+) lr:(\S+) norm:(\S+)", text), float).T
    assert get_alerts(evaluate_columns(loss=loss, step=step, lr=lr, grad_norm=norm)) == []
    text = get_field_file("logs/bloom176b-spike-recovers.log").read_text()
    step, loss, norm = np.array(
        re.findall(r"iteration +(\d+)/.*lm loss: (\S+) \| grad norm: (\S+)", text), float
    ).T
    assert get_alerts(evaluate_columns(loss=loss, step=step, grad_norm=norm)) == [("loss_spike", 31219)]


def test_issue_mentions_only_nearby_metrics_that_changed():
    reported = []
    with TrainingMonitor(reported.append, signal_correlation_window=2) as monitor:
        for step, norm in enumerate(replace_values(generate_norms()[:200], 102, 5000)):
            if step == 99:
                monitor.record_signal(step, "far", 88)
            monitor.record_signal(step, "temperature", 88 if step > 100 else 60 + step % 2)
            monitor.record_signal(step, "fan", 54 + step % 2)
            monitor.record_loss(step, generate_decreasing_loss()[step])
            monitor.record_grad_norm(step, norm)
            assert len(reported) == (step >= 102)
    (issue,) = monitor.issues
    signals = {name: value for name, value in issue.data["signals"].items() if not name.startswith("gpu:")}
    assert (issue.code, signals) == ("grad_norm_explosion", {"temperature": 88, "fan": 54})
    assert "temperature went from 60.5 to 88" in issue.message and "fan" not in issue.message
    assert wc.load_run(monitor.run.path).issues == [issue]


def test_monitor_unscales_norms_and_ignores_scaler_skips(device):
    model = create_mlp(device)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.0),
        torch.amp.GradScaler(device, 2.0**22, backoff_factor=2**-4),
    )
    with TrainingMonitor() as monitor:
        for step, batch in enumerate(create_loader()):
            with torch.autocast(device, torch.float16):
                scaler.scale(compute_loss(model, batch, device)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            monitor.record_grad_norm(step, model)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    frame = monitor.run.to_frame()
    assert (
        frame.skipped[0]
        and frame.skipped.sum() < 4
        and frame.grad_norm[~frame.skipped].between(0.1, 3).all()
        and monitor.issues == []
    )


def watch_training(model, optimizer, samples=8 * 30, after_step=lambda: None, device="cpu"):
    with wc.watch(every=1, quiet=True) as run:
        for batch in create_loader(samples):
            train_model(model, optimizer, [batch], device)
            after_step()
    return [issue for issue in run.issues if issue.severity != "info" and "follows" not in issue.data]


@pytest.mark.parametrize("mistake", ["stale optimizer", "not in optimizer", "detached", "frozen"])
def test_parameters_not_updated_names_the_mistake(mistake):
    model = create_mlp()
    optimized = {"stale optimizer": create_mlp(), "not in optimizer": model[3]}.get(mistake, model)
    if mistake == "detached":
        model[0].register_forward_hook(lambda module, inputs, output: output.detach())
    model[0].requires_grad_(mistake != "frozen")
    issues = watch_training(model, torch.optim.SGD(optimized.parameters(), 0.1))
    expected_phrases = {
        "stale optimizer": "earlier copy",
        "not in optimizer": "contains layer 0",
        "detached": "reaches layer 0",
    }
    assert [issue.code for issue in issues] == ["parameters_not_updated"] * (mistake != "frozen")
    assert all(expected_phrases[mistake] in issue.message for issue in issues)


@pytest.mark.parametrize(("gain", "code"), [(1e-9, "grad_norm_vanishing"), (1e5, "grad_norm_explosion")])
def test_gradient_issue_names_the_layer(gain, code):
    model, calls = create_mlp(), iter(range(10**6))
    for parameter in model[0].parameters():
        parameter.register_hook(lambda grad: grad * (gain if next(calls) >= 40 else 1))
    (issue,) = watch_training(model, torch.optim.Adam(model.parameters()), 8 * 50)
    assert (issue.code, issue.step) == (code, 20) and "layer 0" in issue.message


@pytest.mark.parametrize(("ram_mib_per_step", "expected"), [(0.4, ["VRAM"]), (8, ["RAM", "VRAM"])])
def test_slower_ram_growth_is_part_of_a_vram_leak(ram_mib_per_step, expected):
    growth = 2**20 * np.arange(200)
    rows = create_step_rows(0, 200, ram_bytes=ram_mib_per_step * growth, vram_bytes=4 * growth)
    assert [issue.data["memory"] for issue in create_finished_run([rows]).issues] == expected


@pytest.mark.slow
def test_memory_leak_reports_rate_and_remaining_steps(device):
    model, retained = create_mlp(device), []

    def leak_tensor():
        # Too large for malloc to take from its heap.
        retained.append(torch.ones(2**23 + 2**20, device=device))
        time.sleep(0.004)

    issues = watch_training(model, torch.optim.SGD(model.parameters(), 0.1), 8 * 85, leak_tensor, device)
    (issue,) = [issue for issue in issues if issue.code == "memory_leak"]
    assert issue.data["memory"] == {"cpu": "RAM", "cuda": "VRAM"}[device] and issue.data["steps_left"] > 0
    assert issue.data["bytes_per_step"] == pytest.approx(retained[0].nbytes, rel=0.05)


@pytest.mark.parametrize(("factor", "severity"), [(300, "info"), (1e6, "warning")])
def test_gradient_growth_in_a_gan_is_a_warning_only_if_extreme(factor, severity):
    grad_norms = generate_norms() * np.where(STEPS >= 800, factor, 1)
    run_data = RunData()
    run_data.add_entry(Event("start", {"adversarial": True}))
    run_data.add_entry(
        create_step_rows(0, STEP_COUNT, loss=0.7 + generate_noise(), grad_norm=grad_norms, grad_nonfinite=0)
    )
    issues = run_data.rule_engine.get_issues()
    assert [issue.severity for issue in issues if issue.code == "grad_norm_explosion"] == [severity]


def test_loss_that_barely_fell_is_not_told_to_lower_the_learning_rate():
    loss = 4.45 + 0.15 * np.exp(-STEPS / 100) + generate_noise(0.005)
    (issue,) = [each for each in evaluate_columns(loss=loss, lr=1e-3) if each.code == "loss_plateau"]
    assert "barely fallen" in issue.message and "Lower" not in issue.message
