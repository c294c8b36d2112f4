"""Traces on other hardware: missing GPU events, several GPUs, and non-ASCII temporary directories."""

import tempfile

import pytest
import torch

import wincore_nb as wc
from tests.trace import loops, synthetic
from wincore_nb._torch import private_api
from wincore_nb._torch.used_devices import synchronize_used_devices

CPU_EVENTS = [synthetic.create_step_event(0, 0, 100), synthetic.create_host_event("aten::mm", 0, 95)]


@pytest.mark.parametrize(
    ("operator", "capture"),
    [
        ("aten::mm", {"accelerator": "cuda"}),
        ("aten::mm", {"accelerator": "mps"}),
        ("aten::cudnn_convolution", {}),
    ],
)
def test_gpu_code_without_device_events_gets_no_verdict(tmp_path, operator, capture):
    trace = synthetic.load_events(
        tmp_path, [*CPU_EVENTS, synthetic.create_host_event(operator, 1, 90)], wincore=capture
    )
    assert trace.verdict.name == "unknown" and "recorded none of its kernels" in trace.verdict.reason
    assert "on the CPU" not in str(trace)


def test_cpu_code_on_a_gpu_machine_gets_a_verdict(tmp_path):
    trace = synthetic.load_events(tmp_path, CPU_EVENTS, deviceProperties=[{"id": 0, "name": "H100"}])
    assert trace.verdict.name == "compute-bound"


@pytest.mark.gpu
def test_profiler_without_cuda_activity_gets_no_verdict(monkeypatch):
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CPU})
    x = torch.ones(64, 64, device="cuda")
    assert loops.trace_function(loops.train_with_slow_logging, "cuda", 0).verdict.name == "unknown"
    assert loops.trace_function(lambda: x @ x).verdict.name == "unknown"


def test_contention_qualifies_the_verdict(tmp_path):
    events = [synthetic.create_step_event(0, 0, 10_000), *synthetic.create_launch_events("k", 1, 10, 9900)]
    trace = synthetic.load_events(tmp_path, events, wincore={"other_utilization": 70})
    assert "Other processes kept the GPU 70% busy" in trace.verdict.reason
    assert trace.build_view().messages[0].level == "warning"


def test_only_devices_in_use_are_synchronized(monkeypatch):
    synchronized = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(private_api, "has_primary_context", lambda index: index in (1, 3), raising=False)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronized.append)
    synchronize_used_devices()
    assert synchronized == [1, 3]


@pytest.mark.windows
def test_non_ascii_temporary_directory(tmp_path, monkeypatch):
    directory = tmp_path / "José 张伟"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    with wc.trace.profile() as profile:
        torch.ones(8).sin()
    trace = wc.trace.load(profile.trace.export(directory / "trace.json"))
    assert "aten::sin" in [operator.name for operator in trace.operators()]
