"""The guard's overhead counts host time that delays the step, but not waits for kernels that it needs."""

import pytest
from torch.utils.data import DataLoader

from tests.diagnostics.nan_guards.guarded_training import (
    Regressor,
    create_dataset,
    train_regressor,
    watch_with_guard,
)
from wincore_nb.diagnostics.nan_guards import overhead_meter
from wincore_nb.diagnostics.nan_guards.overhead_meter import OverheadMeter, compute_host_overhead_s


def test_wait_for_gpu_costs_only_the_idle_time_after_it():
    def estimate_check_cost_s(check_s):
        return compute_host_overhead_s(4, check_s, launch_s=10) - compute_host_overhead_s(4, 0, launch_s=10)

    assert list(map(estimate_check_cost_s, (2, 10, 800))) == pytest.approx([2, 10, 10])


@pytest.mark.parametrize(
    ("is_host_ahead", "was_gpu_idle", "expected_s"), [(True, False, 2), (True, True, 7), (False, False, 35)]
)
def test_deferred_check_counts_only_time_that_delays_gpu(
    is_host_ahead, was_gpu_idle, expected_s, monkeypatch
):
    meter = OverheadMeter()
    # The guard is entered at 100, waits from 105 to 1000, and works for another 30.
    monkeypatch.setattr(overhead_meter, "perf_counter", iter([1000, 1030]).__next__)
    meter.started_s = 100
    meter.add_deferred_checks(105, gpu_s=2, was_gpu_idle=was_gpu_idle)
    meter.is_host_ahead = is_host_ahead
    assert meter.finish_step() == expected_s


def test_guard_overhead_is_recorded_for_every_step(monkeypatch):
    monkeypatch.setattr(overhead_meter, "compute_host_overhead_s", lambda *times_s: 1000.0)
    with watch_with_guard() as run:
        train_regressor(Regressor(), [*DataLoader(create_dataset(), 8)] * 5)
    # The first backward pass counts as a step too, and a step may end after its row has been built.
    assert run.to_frame().overhead_s.sum() // 1000 in (39, 40, 41)
