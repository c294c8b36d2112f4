"""Other processes on the GPU: the driver's readings, the issue and the qualified verdict."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import wincore_nb as wc
from tests.hardware import fake_nvml
from tests.training import compute_loss, create_finished_run, create_mlp, create_step_rows
from wincore_nb import hardware
from wincore_nb.diagnostics.recording.hardware_sampler import HardwareSampler
from wincore_nb.record import Event, Rows, TableSchema
from wincore_nb.record.schema import HARDWARE_COLUMNS

OWN_PID, OTHER_PID, HOST_PID = os.getpid(), 5_000_001, 5_000_002
COMPETITOR = """
import torch
x = torch.randn(8192, 8192, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


def install_fake_gpu(monkeypatch, samples, listed_pids):
    (gpu,) = fake_nvml.install(monkeypatch)
    gpu["ComputeRunningProcesses"] = [{"pid": pid, "usedGpuMemory": 2**30} for pid in listed_pids]
    if samples is not None:
        gpu["ProcessUtilization"] = [{"pid": pid, "smUtil": percent} for pid, percent in samples]


@pytest.mark.parametrize(
    ("samples", "listed_pids", "expected"),
    [
        ([(OWN_PID, 5), (OTHER_PID, 90)], [OWN_PID, OTHER_PID], 90),
        ([(OTHER_PID, 80), (OTHER_PID, 90)], [OWN_PID, OTHER_PID], 85),
        ([(OWN_PID, 95), (0, 0), (OTHER_PID, 2**32 - 1)], [OWN_PID, OTHER_PID], 0),
        ([(HOST_PID, 95)], [HOST_PID], 0),  # alone in a container
        ([(HOST_PID, 95)], [OWN_PID], 0),  # the two queries use different PID namespaces
        ([(HOST_PID, 45), (OTHER_PID, 50)], [], 45),
        ([(HOST_PID, 5), (OTHER_PID, 90)], [], None),  # either could be this process
        ([(HOST_PID, 5), (OTHER_PID, 10)], [], 5),
        (None, [OWN_PID, OTHER_PID], None),
    ],
)
def test_other_utilization_excludes_this_process(monkeypatch, samples, listed_pids, expected):
    install_fake_gpu(monkeypatch, samples, listed_pids)
    assert hardware.read_other_utilization(hardware.list_nvidia_gpus()[0][0]) == expected


def test_sampler_records_only_the_percentage(monkeypatch):
    install_fake_gpu(monkeypatch, [(OWN_PID, 5), (OTHER_PID, 90)], [OWN_PID, OTHER_PID])
    statistics = {key: {"all": {"current": 1, "peak": 1}} for key in ("allocated_bytes", "reserved_bytes")}
    monkeypatch.setattr(hardware.GpuEntry, "get_allocator_stats", lambda entry: statistics)
    sampler = HardwareSampler(
        time.perf_counter(), lambda: True, lambda probe, error: pytest.fail(repr(error))
    )
    sampler.start()
    sampler.first_sample_event.wait()
    sampler.stop()
    fact, _, gpu_rows = sampler.collect(final=True)
    assert gpu_rows["other_utilization"][0] == 90 and str(OTHER_PID) not in str(fact)


def record_run(other_utilization, columns=HARDWARE_COLUMNS):
    samples = Rows(TableSchema("hardware", "gpu:0", columns), np.full((40, len(columns)), np.nan))
    samples["time"][:], samples["utilization"][:] = np.arange(0.25, 20, 0.5), 99
    if "other_utilization" in columns:
        samples["other_utilization"][:] = other_utilization
    steps = create_step_rows(0, 2000, data_s=0, h2d_s=0.007, forward_s=0.003)
    return create_finished_run(
        [Event("fact", {"gpu": 0, "devices": {"gpu:0": {"label": "cuda:0"}}}), steps, samples]
    )


def test_contention_is_reported_and_qualifies_the_verdict():
    run = record_run(85)
    (issue,), report = run.issues, run.bottleneck_report()
    assert (issue.code, issue.severity, issue.data["other_utilization"]) == ("gpu_contention", "warning", 85)
    assert report.verdict == "transfer-bound" and "Other processes kept the GPU 85% busy" in report.reason
    assert run.status().headline == issue.message and wc.load_run(run.path).issues == run.issues


def test_brief_contention_is_information():
    run = record_run([0] * 20 + [85] * 5 + [0] * 15)
    (issue,) = run.issues
    assert issue.severity == "info" and issue.step == pytest.approx(1025, abs=2)
    assert "Other processes" not in run.bottleneck_report().reason


@pytest.mark.parametrize("other_utilization", [0, 8, np.nan])
def test_light_or_unknown_use_is_no_contention(other_utilization):
    assert record_run(other_utilization).issues == []


def test_run_without_the_column_opens():
    columns = tuple(column for column in HARDWARE_COLUMNS if column != "other_utilization")
    assert wc.load_run(record_run(None, columns).path).issues == []


@pytest.mark.gpu
def test_real_competitor_is_reported_by_watch_and_trace():
    model = create_mlp("cuda")
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), (torch.ones(8, 8), torch.zeros(8).long())

    def train_for(seconds):
        deadline_s = time.perf_counter() + seconds
        while time.perf_counter() < deadline_s:
            compute_loss(model, batch, "cuda").backward()
            optimizer.step()
            optimizer.zero_grad()

    with wc.watch(quiet=True) as alone:
        train_for(4)
    with subprocess.Popen([sys.executable, "-c", COMPETITOR], stdout=subprocess.PIPE) as competitor:
        try:
            competitor.stdout.readline()
            with wc.watch(quiet=True) as shared:
                train_for(6)
            with wc.trace.profile() as profile:
                train_for(3)
        finally:
            competitor.kill()
    print(
        alone.hardware_frame().other_utilization.dropna(), shared.hardware_frame().other_utilization.dropna()
    )
    assert "gpu_contention" not in [issue.code for issue in alone.issues]
    assert "gpu_contention" in [issue.code for issue in shared.issues]
    assert "Other processes" in shared.bottleneck_report().reason
    assert "Other processes" in profile.trace.verdict.reason
