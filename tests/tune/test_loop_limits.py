"""Loops that trials outrun, and steps that are slow for the budget."""

import re

import pytest

import wincore_nb as wc
from tests.tune.loops import build_namespace
from wincore_nb.benchmarking import timer
from wincore_nb.tune import deadline, recipe_runner

pytestmark = pytest.mark.slow
SOURCE = """
net = nn.Linear(2, 2)
opt = torch.optim.Adam(net.parameters())
batches = DataLoader(TensorDataset(torch.ones(12, 2)))
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: SCHEDULE)

def train():
    for index, (x,) in enumerate(batches):
        net(x).sum().backward()
        opt.step()
        schedule.step()
        STATEMENT
        advance_clock(10 if opt.defaults["fused"] else 40)
"""


def create_training_function(schedule="1", statement="pass"):
    return build_namespace(SOURCE.replace("SCHEDULE", schedule).replace("STATEMENT", statement))["train"]


@pytest.mark.parametrize(
    "edit", [{"schedule": "(1 - step / 12) ** 0.9"}, {"statement": "assert index < len(batches)"}]
)
def test_error_beyond_the_last_step_restarts_the_loop(edit, monkeypatch):
    monkeypatch.setattr(recipe_runner, "_MAX_TIMING_S", 1.0)
    report = wc.tune_training(create_training_function(**edit), 600, only=["fused"], progress=False)
    assert report["fused"].outcome == "kept" and report.speedup.ratio > 2


def test_error_within_the_first_epoch_is_raised():
    with pytest.raises(ZeroDivisionError):
        wc.tune_training(create_training_function(statement="1 / (index - 6)"), only=[], progress=False)


def test_first_change_is_tried_although_the_baseline_took_most_of_the_budget(monkeypatch):
    monkeypatch.setattr(deadline, "perf_counter", timer.perf_counter)
    train = create_training_function(statement="advance_clock(1000)")
    report = wc.tune_training(train, 44, only=["fused"], progress=False)
    assert report["fused"].speedup is not None


def test_budget_that_allows_no_trial_is_refused_with_a_sufficient_one(monkeypatch):
    monkeypatch.setattr(deadline, "perf_counter", timer.perf_counter)
    train = create_training_function(statement="advance_clock(2000)")
    with pytest.raises(wc.tune.TuneError, match=r"A step takes 2.* Pass --budget \d+") as raised:
        wc.tune_training(train, 40, only=["fused"], progress=False)
    budget_s = int(re.search(r"--budget (\d+)", str(raised.value))[1])
    assert wc.tune_training(train, budget_s, only=["fused"], progress=False)["fused"].speedup
