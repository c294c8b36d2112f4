from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wincore_nb import bench
from wincore_nb.bench.presentation import build_roofline_plots
from wincore_nb.bench.roofline import Ceilings, compute_placement

CEILINGS = Ceilings(1e12, {"fp32": 10e12, "tf32": 80e12, "bf16": 160e12, "fp16": 155e12})


def create_operator(
    name="aten::mm", seconds=1.0, flops=None, moved_bytes=None, dtype="float32", tensor_cores=False
):
    return SimpleNamespace(calls=1, **locals())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (create_operator(flops=80e12, moved_bytes=1e9, dtype="bfloat16"), ("bf16", "compute", 0.5)),
        (create_operator(flops=5e12, moved_bytes=1e9), ("fp32", "compute", 0.5)),
        (create_operator(flops=14e12, moved_bytes=1e9), ("fp32", "compute", 1.4)),
        (create_operator(flops=8e12, moved_bytes=1e9, tensor_cores=True), ("tf32", "compute", 0.1)),
        (
            create_operator("aten::attention", flops=8e12, moved_bytes=1e9, tensor_cores=True),
            ("fp32", "compute", 0.8),
        ),
        (create_operator(flops=1e11, moved_bytes=8e11), ("fp32", "memory", 0.8)),
        (create_operator("aten::copy_", flops=0, moved_bytes=4e11), ("fp32", "memory", 0.4)),
        (create_operator(flops=1e12, moved_bytes=1e9, dtype="float64"), ("fp64", None, None)),
        (create_operator(dtype=None), (None, None, None)),
    ],
)
def test_operator_is_placed_under_its_limiting_ceiling(given, expected):
    placed = compute_placement(given, CEILINGS)
    assert (placed.precision, placed.bound, placed.share) == expected and bool(placed.reason) != bool(
        placed.share
    )


@given(st.floats(1e3, 1e15), st.floats(1e3, 1e13), st.floats(1e-6, 10))
def test_share_is_rate_divided_by_ceiling(flops, moved_bytes, seconds):
    placed = compute_placement(create_operator("x", seconds, flops, moved_bytes, "bfloat16"), CEILINGS)
    assert placed.share == pytest.approx(placed.flops_per_s / min(160e12, placed.flops_per_byte * 1e12))


def test_plot_joins_ceilings_to_slope_and_merges_similar_ones():
    (plot,) = build_roofline_plots(CEILINGS, "tests", [("add", 0.1, 5e10)])
    assert [series.name for series in plot.series] == ["bf16, fp16", "tf32", "fp32", "tests"]
    assert plot.series[0].points == [(0.05, 0.05), (160, 160), (640, 160)]
    assert plot.series[2].points[0] == (10, 10) and plot.series[3].points == [(0.1, 0.05)]


def test_roofline_rejects_quick_run_and_invalid_trace(saved):
    with pytest.raises(ValueError, match="not quick"):
        replace(saved, quick=True).roofline([])
    with pytest.raises(ValueError, match="is a Linear, but must be"):
        saved.roofline(torch.nn.Linear(1, 1))
    assert "No operator could be placed" in str(saved.roofline([create_operator()]))


def test_roofline_places_profiler_trace(saved, tmp_path, device):
    n = 64 if device == "cpu" else 4096
    x = torch.randn(n, n, device=device, dtype=torch.bfloat16)
    x @ x + x
    with torch.profiler.profile(record_shapes=True) as profile:
        for _ in range(5):
            x @ x + x
        getattr(torch, device).synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    result = bench.run(only="memory,gemm", budget_s=200, progress=False) if device == "cuda" else saved
    roofline = result.roofline(tmp_path / "trace.json")
    placed = {each.name: each for each in roofline.placements}
    assert placed["aten::mm"].flops_per_byte == pytest.approx(n / 3) and placed["aten::add"].bound == "memory"
    if device == "cuda":
        assert placed["aten::mm"].bound == "compute" and "recorded on" not in (roofline.warning or "")
    else:
        assert "recorded on the CPU" in roofline.warning
