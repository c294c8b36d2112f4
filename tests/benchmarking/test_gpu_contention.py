"""The contention monitor's GPU warning, on the recorded NVML."""

import os

import pytest
import torch

from tests.hardware import fake_nvml
from wincore_nb.benchmarking import contention

OWN_PID, OTHER_PID = os.getpid(), 5_000_001


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(contention, "_MIN_DURATION_S", float("inf"))  # ignore this machine's CPU load
    return fake_nvml.install(monkeypatch, 2)


def set_other_utilization(gpu, percent):
    gpu["ProcessUtilization"] = [{"pid": OWN_PID, "smUtil": 30}, {"pid": OTHER_PID, "smUtil": percent}]


@pytest.mark.parametrize("method", ["measure_contention", "measure_gpu_contention"])
@pytest.mark.parametrize("devices", [["cuda:1"], ["cuda:0", "cuda:1"]])
def test_warning_reports_peak_utilization_of_timed_gpu(gpus, method, devices):
    monitor = contention.ContentionMonitor(*map(torch.device, devices))
    for percent in (0, 65, 5):
        with getattr(monitor, method)():
            set_other_utilization(gpus[1], percent)
    assert "up to 65% of the GPU cuda:1 during timing" in monitor.warning


def test_recent_use_by_own_subprocess_gives_no_warning(gpus, monkeypatch):
    monitor = contention.ContentionMonitor(torch.device("cuda:1"))
    set_other_utilization(gpus[1], 65)
    monkeypatch.setattr(contention, "perf_counter", lambda: 0)
    monitor.exclude_recent_gpu_use()
    for now_s in (1, 10):
        monkeypatch.setattr(contention, "perf_counter", lambda now_s=now_s: now_s)
        with monitor.measure_gpu_contention():
            pass
        assert (monitor.warning is not None) == (now_s == 10)


@pytest.mark.parametrize(("device", "percent"), [("cuda:1", 19), ("cuda:0", 65), ("cpu", 65)])
def test_light_use_or_another_device_gives_no_warning(gpus, device, percent):
    monitor = contention.ContentionMonitor(torch.device(device))
    with monitor.measure_contention():
        set_other_utilization(gpus[1], percent)
    assert monitor.warning is None
