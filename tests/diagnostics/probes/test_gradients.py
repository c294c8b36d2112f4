"""Gradient norms: the steps that have one, and sparse gradients, which must be coalesced first."""

import pytest
import torch
from torch import nn

import wincore_nb as wc
from wincore_nb.diagnostics import TrainingMonitor
from wincore_nb.diagnostics.probes.sampling_schedule import SamplingSchedule


def test_inspected_steps_have_a_norm_between_samples(device, monkeypatch):
    monkeypatch.setattr(SamplingSchedule, "_choose_interval", lambda *_: 600)
    weight = torch.ones(4, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.001)
    with wc.watch(quiet=True) as run:
        for step in range(140):
            optimizer.zero_grad()
            (weight.sum() * (1 + step / 100)).backward()
            optimizer.step()
    norms = run.to_frame().grad_norm.dropna().loc[9:]
    assert norms.to_dict() == pytest.approx({step: 2 + step / 50 for step in (16, 32, 64, 128)})


def test_watch_coalesces_sparse_gradients():
    table = nn.Embedding(5, 3, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    with wc.watch(quiet=True) as run:
        table(torch.tensor([1, 1, 2])).sum().backward()
        optimizer.step()
    assert run.to_frame().grad_norm[0] == pytest.approx(15**0.5)


def test_monitor_coalesces_sparse_gradients(device):
    table = nn.Embedding(5, 3, sparse=True, device=device)
    table(torch.tensor([1, 1, 2], device=device)).sum().backward()
    with TrainingMonitor() as monitor:
        monitor.record_grad_norm(0, table)
    assert monitor.run.to_frame().grad_norm[0] == pytest.approx(15**0.5)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam])
@pytest.mark.parametrize("guard", [False, True])
def test_nan_in_sparse_gradient_skips_step(kind, guard, device):
    table = nn.Embedding(5, 3, padding_idx=0, sparse=True, device=device)
    optimizer = kind(table.parameters(), 0.1)
    with wc.watch(on_nan="skip", guard=guard, quiet=True) as run:
        for step, rows in enumerate(([1, 1, 2], [0], [1, 3], [4])):  # padding alone gives an empty gradient
            optimizer.zero_grad()
            vectors = table(torch.tensor(rows, device=device))
            ((vectors * 0).sqrt() if step == 2 else vectors).sum().backward()
            optimizer.step()
    assert run.to_frame().skipped.tolist() == [0, 0, 1, 0] and table.weight.isfinite().all()
