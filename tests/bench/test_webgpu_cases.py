"""The benchmark on WebGPU adapters."""

import pytest

from wincore_nb import bench
from wincore_nb.bench import measurement, messages, transfer_cases, webgpu_cases, worker
from wincore_nb.kernels.webgpu import bundled
from wincore_nb.kernels.webgpu.device import get_device


@pytest.mark.slow
def test_quick_run_verifies_every_case_and_is_saved_in_format_1(adapter_name, saved, tmp_path):
    result, adapter = (
        bench.run(adapter_name, quick=True, budget_s=200, progress=False),
        get_device(adapter_name).adapter,
    )
    assert {row.name: row.status for row in result.measurements} == dict.fromkeys(
        [
            "memory copy",
            "bias + gelu",
            "upload pageable",
            "download pageable",
            "launch",
            "launch and read",
            "gemm fp32",
            "reduce",
        ],
        "right",
    )
    assert all(row.value > 0 for row in result.measurements)
    assert (result.device.device, result.device.backend) == (adapter_name, adapter.backend)
    assert result.device.is_software == adapter.is_software == ("software adapter" in str(result))
    assert (
        bench.load(path := result.save(tmp_path / "a.json")) == result and '"version": 1' in path.read_text()
    )
    assert not saved.device.is_software
    changes = {change.name: change for change in bench.compare(saved, result).changes}
    assert all(changes[name].speedup for name in ("memory copy", "gemm fp32", "reduce", "launch"))


@pytest.mark.parametrize(
    ("name", "correct_text", "faulty_text"),
    [
        ("memory copy", "i < arrayLength(&out)", "i < arrayLength(&out) && i != 77"),
        ("bias + gelu", "0.044715", "0.04472"),
        ("gemm fp32", "start < row_length", "start + 4 < row_length"),
        ("reduce", "stride > 0", "stride > 1"),
    ],
)
def test_faulty_shader_is_detected(adapter_name, monkeypatch, name, correct_text, faulty_text):
    read_source = bundled.read_kernel_source
    monkeypatch.setattr(
        bundled, "read_kernel_source", lambda file: read_source(file).replace(correct_text, faulty_text)
    )
    monkeypatch.setattr(bundled, "compile_bundled_shader", bundled.compile_bundled_shader.__wrapped__)
    (case,) = [case for case in webgpu_cases.list_cases(get_device(adapter_name)) if case.name == name]
    assert "incorrect" in measurement.verify_job(case.create_job(case.sizes[0], transfer_cases.CPU)).mismatch


@pytest.mark.parametrize(
    ("name", "group", "expected_text"),
    [
        ("webgpu", "fft", "some of: memory, transfer, launch, gemm, primitives"),
        ("webgpu:99", "gemm", "%spec"),
    ],
)
def test_invalid_adapter_or_group_is_reported(adapter_name, name, group, expected_text):
    ((kind, message),) = worker.handle_request(messages.WorkerRequest(name, (group,), True, None, None, 0))
    assert kind == "invalid_device" and expected_text in message
