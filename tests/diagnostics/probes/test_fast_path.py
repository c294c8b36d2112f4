"""The fast path must fall back to full recording correctly, whatever the loop does next."""

import gc
import mmap
import random
import time

import numpy as np
import pytest
import torch

import wincore_nb as wc
from tests.training import compute_loss, compute_reference_norm, create_loader, create_mlp, train_model
from wincore_nb.diagnostics.probes import compile_events, fast_path, phase_tracker, sampling_schedule


@pytest.fixture(autouse=True)
def force_fast_path(monkeypatch):
    monkeypatch.setattr(sampling_schedule, "_MAX_FAST_STEP_S", float("inf"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_irregular_steps_are_recorded_exactly(seed, device):
    rng, model = random.Random(seed), create_mlp(device)
    main_optimizer, rare_optimizer = (
        torch.optim.SGD(model.parameters(), 0.01),
        torch.optim.SGD(model.parameters(), 0.02),
    )
    extra, expected_rows, validated = next(iter(create_loader())), [], []
    started = time.perf_counter()
    with wc.watch(every=12, quiet=True) as run:
        for batch in (batch for _ in range(4) for batch in create_loader(8 * 70 + 3)):
            losses = [compute_loss(model, batch, device)]
            losses += [compute_loss(model, extra, device)] * (rng.random() < 0.03)
            for loss in losses:
                loss.backward()
            optimizer = rare_optimizer if rng.random() < 0.02 else main_optimizer
            main_optimizer.param_groups[0]["lr"] *= 0.999
            lr = optimizer.param_groups[0]["lr"]
            expected_rows.append(
                (
                    sum(loss.item() for loss in losses),
                    lr,
                    len(batch[0]),
                    compute_reference_norm(model.parameters()),
                )
            )
            optimizer.step(*[lambda: None] * (seed == 3 and len(expected_rows) == 200))
            optimizer.zero_grad()
            if rng.random() < 0.02:
                validated.append(len(expected_rows))
                with torch.no_grad():
                    compute_loss(model.eval(), extra, device)
                model.train()
            if rng.random() < 0.02 and device == "cpu":
                assert len(run.to_frame()) == len(expected_rows)
    wall_s, frame, expected = time.perf_counter() - started, run.to_frame(), np.array(expected_rows)
    assert all(note.startswith("val_loss") for note in run.notes)  # `extra` has training samples
    assert frame[["loss", "lr", "samples"]].values.tolist() == expected[:, :3].tolist()
    sampled = frame.grad_norm.notna()
    np.testing.assert_allclose(frame.grad_norm[sampled], expected[sampled, 3], rtol=1e-5)
    assert sampled.sum() >= 15 and frame.forward_s.isna().sum() > 100
    assert frame.index[frame.validation_s > 0].tolist() == [step for step in validated if step < len(frame)]
    assert (frame.step_s > 0).all() and frame.step_s.sum() < wall_s
    assert frame.query("optimizer == 'SGD'").step.diff()[1:].eq(1).all()


def test_long_stall_reaches_the_probes_and_turns_the_fast_path_off(monkeypatch):
    now_s = [0.0]
    for module in (fast_path, phase_tracker, sampling_schedule):
        monkeypatch.setattr(module, "perf_counter", lambda: now_s[0])
    monkeypatch.setattr(sampling_schedule, "_MAX_FAST_STEP_S", 0.02)
    model, batch = create_mlp(), next(iter(create_loader()))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with wc.watch(every=20, quiet=True) as run:
        for step in range(60):
            now_s[0] += 0.001
            if step == 25:
                now_s[0] += 1
                monkeypatch.setattr(compile_events, "_count_compile_attempts", lambda: -1)
            train_model(model, optimizer, [batch])
    frame = run.to_frame()
    assert frame.step[frame.compiled].tolist() == [25]
    assert frame.forward_s[22:29].isna().all() and frame.forward_s[41:].notna().all()


def test_nan_and_stop_have_exact_steps():
    model, (x, y) = create_mlp(), next(iter(create_loader()))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with wc.watch(every=50, quiet=True) as run:
        for step in range(100):
            if step == 30:
                run.stop()
            train_model(model, optimizer, [(x * (np.nan if step >= 23 else 1), y)])
    assert (run.issues[0].step, len(run.to_frame()), step, run.state) == (23, 31, 31, "stopped")


@pytest.mark.slow
@pytest.mark.parametrize("optimizers", [1, 2])
def test_leak_is_detected_with_sparse_sampling(optimizers, device):
    models, leaked = [create_mlp(device) for _ in range(optimizers)], []
    pairs = [(model, torch.optim.SGD(model.parameters(), 0.01)) for model in models]
    gc.collect()
    with wc.watch(every=1000, quiet=True) as run:
        for batch in create_loader(8 * 95):
            for model, optimizer in pairs:
                compute_loss(model, batch, device).backward()
                optimizer.step()
            leaked.append(torch.from_numpy(np.frombuffer(mmap.mmap(-1, 2**22), np.uint8)).fill_(1).to(device))
    (leak,) = [issue for issue in run.issues if issue.code == "memory_leak"]
    assert leak.data["bytes_per_step"] == pytest.approx(2**22, rel=0.15)
    assert run.to_frame().grad_norm.notna().sum() <= optimizers


def test_leak_that_starts_late_is_detected_within_100_steps(monkeypatch):
    model, calls = create_mlp(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    monkeypatch.setattr("wincore_nb.hardware.get_process_bytes", lambda: max(0, len(calls) - 350) * 2**20)
    with wc.watch(quiet=True) as run:
        train_model(model, torch.optim.SGD(model.parameters(), 0.01), create_loader(8 * 450))
    assert "memory_leak" in [issue.code for issue in run.issues]


def test_memory_interval_grows_without_shifting_samples():
    model = create_mlp()
    with wc.watch(every=70, quiet=True) as run:
        train_model(model, torch.optim.SGD(model.parameters(), 0.01), create_loader(8 * 1000))
    steps = run.to_frame()
    measured_steps = steps.step[steps.ram_bytes.notna()].to_numpy()
    assert (
        measured_steps[0] == 0
        and (np.diff(measured_steps) <= np.maximum(10, measured_steps[:-1] // 10)).all()
        and len(measured_steps) < 50
    )
    assert steps.step[steps.grad_norm.notna()].tolist() == list(range(0, 1000, 70))
