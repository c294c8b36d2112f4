"""Which model call `on_nan="skip"` reports as `run.bad_batch`."""

import pytest
import torch
from torch import nn

import wincore_nb as wc


def run_two_backward_passes(x, model, run_other_step):
    y = model(x)
    y[:, 0].nan_to_num().sum().backward(retain_graph=True)
    y.sum().backward()


def run_with_interleaved_step(x, model, run_other_step):
    y = model(x)
    run_other_step()
    y.sum().backward()


def run_triplet_loss(x, model, run_other_step):
    mask = torch.full_like(x, -torch.inf)
    (model(torch.ones_like(x), mask) + model(torch.ones_like(x)) + model(x)).sum().backward()


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x)


def create_step_function(model, optimizer, device):
    def step():
        model(torch.ones(2, 4, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("run_passes", [run_two_backward_passes, run_with_interleaved_step, run_triplet_loss])
def test_bad_batch_is_model_call_without_loader(run_passes, device):
    model, second = Masked(4, 4, device=device), nn.Linear(4, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run_other_step = create_step_function(second, torch.optim.SGD(second.parameters(), 0.1), device)
    batches = torch.arange(48.0).view(6, 2, 4)
    batches[3, 0, 0] = torch.nan
    with wc.watch(on_nan="skip", quiet=True) as run:
        with torch.no_grad():
            model(batches[0].to(device))
        for x in batches:
            run_passes(x.to(device), model, run_other_step)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(run.bad_batch, ((batches[3],), {}), equal_nan=True)
    assert model.weight.isfinite().all() and run.notes == []


def test_bad_batch_is_none_when_pass_called_no_module():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wc.watch(on_nan="skip", quiet=True) as run:
        for _ in range(3):
            create_step_function(model, optimizer, "cpu")()
        (model.weight * torch.nan).sum().backward()
        optimizer.step()
    assert run.to_frame().skipped.tolist() == [False, False, False, True] and run.bad_batch is None


def test_hand_written_update_gets_a_note():
    weight = torch.ones(3, requires_grad=True)
    with wc.watch(quiet=True, on_nan="skip") as run:
        for _ in range(5):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
            weight.grad = None
    assert run.notes == ["on_nan cannot skip a hand-written update. Use an optimizer from torch.optim."]
