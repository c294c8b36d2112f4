"""Benchmark cases for a WebGPU adapter. They have the names, inputs and references of the torch cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import nan

import torch
import torch.nn.functional as F
from torch import Tensor

from wincore_nb.bench import array_cases, dense_cases, transfer_cases
from wincore_nb.bench.case import BenchCase, BenchJob, format_element_count
from wincore_nb.bench.checks import Verification, compute_tolerance, generate_normal, tile_rows, verify_values
from wincore_nb.bench.transfer_cases import CPU, LAUNCH_COUNT, PERIOD
from wincore_nb.benchmarking.timer import Timing, measure_wall_time
from wincore_nb.kernels.launch_validation import Extent
from wincore_nb.kernels.webgpu import bundled
from wincore_nb.kernels.webgpu.buffer import ShaderBuffer, view_as_byte_array
from wincore_nb.kernels.webgpu.device import ShaderDispatch, WebGpuDevice
from wincore_nb.kernels.webgpu.shader import Shader, compile_shader
from wincore_nb.results.formatting import format_size

_GELU_WIDTH, _GELU_ROWS = 4096, 7
_REDUCE_WORKGROUPS, _MATMUL_TILE = 2048, 64
_QUEUED_LAUNCHES = 50
_BUDGET_FACTOR = 5  # submitting and waiting take 0.3 ms, which would be 8% of a default round
_INCREMENT_SOURCE = """
@group(0) @binding(0) var<storage, read_write> counter: f32;
@compute @workgroup_size(1) fn increment() { counter += 1; }
"""


def _create_poisoned_buffer(device: WebGpuDevice, *shape: int) -> ShaderBuffer:
    """Return an output buffer of NaN, in which an element that no shader writes is detected."""
    return ShaderBuffer(torch.full(shape, nan), device.adapter.device)


def _prepare_dispatch(shader: Shader, grid: Extent, *arguments: object) -> ShaderDispatch:
    dispatch, _ = shader.prepare_dispatch(arguments, grid)  # the bind groups keep the buffers alive
    assert dispatch
    return dispatch


def _replace_with_dispatches(
    job: BenchJob, device: WebGpuDevice, dispatches: Sequence[ShaderDispatch], out: ShaderBuffer
) -> BenchJob:
    """Return a job that computes the output of the CPU `job` by `dispatches`, and times only those."""

    def run_dispatches() -> Tensor:
        device.submit_dispatches(dispatches)
        return out.read()

    def measure_time(budget_s: float) -> Timing:
        return device.measure_dispatches(dispatches, _BUDGET_FACTOR * budget_s)

    return replace(job, function=run_dispatches, inputs=[], measure_time=measure_time)


def create_copy_job(device: WebGpuDevice, count: int) -> BenchJob:
    job = transfer_cases.create_copy_job(count, CPU)
    out = _create_poisoned_buffer(device, count)
    shader = bundled.compile_bundled_shader("copy", device.adapter.device)
    grid = bundled.compute_elementwise_grid(shader, count // bundled.VECTOR_SIZE)
    return _replace_with_dispatches(job, device, [_prepare_dispatch(shader, grid, *job.inputs, out)], out)


def create_bias_gelu_job(device: WebGpuDevice, count: int) -> BenchJob:
    table, bias = generate_normal(_GELU_ROWS, _GELU_WIDTH), generate_normal(_GELU_WIDTH, seed=1)
    x = tile_rows(table, count // _GELU_WIDTH, CPU)
    expected = F.gelu(table.double() + bias.double(), approximate="tanh")
    # WGSL allows exp an error of 3 + 2|x| ulp, and division one of 2.5 ulp.
    tolerance = 4 * compute_tolerance(expected, torch.float32, 1)
    verify_output = partial(verify_values, expected=expected, tolerance=tolerance)
    job = BenchJob(f"{format_element_count(count)} values", F.gelu, [], verify_output, 2 * x.nbytes)
    shader, grid = bundled.select_bias_gelu_shader(count, _GELU_WIDTH, device.adapter.device)
    out = _create_poisoned_buffer(device, *x.shape)
    return _replace_with_dispatches(job, device, [_prepare_dispatch(shader, grid, x, bias, out)], out)


def create_reduce_job(device: WebGpuDevice, count: int) -> BenchJob:
    job = array_cases.create_reduce_job(count, CPU)
    shader = bundled.compile_bundled_shader("reduce", device.adapter.device)
    grid = min(_REDUCE_WORKGROUPS, count // (16 * shader.workgroup_size[0]))
    sums, out = _create_poisoned_buffer(device, grid), _create_poisoned_buffer(device)
    dispatches = [_prepare_dispatch(shader, grid, *job.inputs, sums), _prepare_dispatch(shader, 1, sums, out)]
    return _replace_with_dispatches(job, device, dispatches, out)


def create_gemm_job(device: WebGpuDevice, n: int) -> BenchJob:
    job = dense_cases.create_gemm_job("fp32", n, CPU)
    out = _create_poisoned_buffer(device, n, n)
    shader = bundled.compile_bundled_shader("matmul", device.adapter.device)
    dispatch = _prepare_dispatch(shader, (n // _MATMUL_TILE,) * 2, *job.inputs, out, n)
    return _replace_with_dispatches(job, device, [dispatch], out)


def create_upload_job(device: WebGpuDevice, count: int) -> BenchJob:
    source = tile_rows(table := generate_normal(PERIOD), count, CPU)
    buffer = _create_poisoned_buffer(device, count)

    def upload() -> tuple[()]:
        buffer.write(source)
        device.synchronize()
        return ()

    return BenchJob(
        format_size(source.nbytes), upload, [], lambda _: verify_values(buffer.read(), table), source.nbytes
    )


def create_download_job(device: WebGpuDevice, count: int) -> BenchJob:
    table, target = generate_normal(PERIOD), torch.empty(count)
    buffer = ShaderBuffer(tile_rows(table, count, CPU), device.adapter.device)

    def download() -> Tensor:
        device.read_buffer(buffer.handle, view_as_byte_array(target))
        return target

    return BenchJob(
        format_size(buffer.nbytes), download, [], partial(verify_values, expected=table), buffer.nbytes
    )


def create_launch_job(reads_result: bool, device: WebGpuDevice, _: int) -> BenchJob:
    """Measure the time per call of a one-element shader: among many queued calls, or with a read."""
    increment = compile_shader(_INCREMENT_SOURCE, device=device.adapter.device)
    counter = ShaderBuffer(torch.zeros(1), device.adapter.device)

    def launch() -> list[Tensor]:
        increment(counter, grid=1)
        return [counter.read()] if reads_result else []

    def verify_output(_: object) -> Verification:
        counter.write(torch.zeros(1))
        for _ in range(LAUNCH_COUNT):
            increment(counter, grid=1)
        return verify_values(counter.read(), torch.tensor([LAUNCH_COUNT]))

    def launch_batch() -> None:
        for _ in range(_QUEUED_LAUNCHES):
            launch()
        device.synchronize()

    def measure_time(budget_s: float) -> Timing:
        batch = measure_wall_time(launch_batch, CPU, budget_s)
        times_s = {
            name: value / _QUEUED_LAUNCHES for name, value in vars(batch).items() if name.endswith("_s")
        }
        return replace(batch, **times_s)

    return BenchJob(
        "1 value", launch, [], verify_output, float, measure_time=None if reads_result else measure_time
    )


def list_cases(device: WebGpuDevice) -> list[BenchCase]:
    """Return the cases for `device`, with the sizes that fit its binding limit."""

    def create_case(
        name: str,
        create_job: Callable[[WebGpuDevice, int], BenchJob],
        value_count: Callable[[int], int] = int,
    ) -> BenchCase:
        """Adapt the torch case `name`, whose largest tensor has `value_count(size)` values."""
        case = torch_cases[name]
        return replace(
            case,
            create_job=lambda size, _: create_job(device, size),
            sizes=[size for size in case.sizes if 4 * value_count(size) <= device.adapter.max_binding_bytes],
            estimate_bytes=lambda size: 2 * case.estimate_bytes(size),  # the host holds copies
            get_unsupported_reason=lambda _: None,
        )

    torch_cases = {
        case.name: case for case in (*transfer_cases.CASES, *dense_cases.CASES, *array_cases.CASES)
    }
    return [
        create_case("memory copy", create_copy_job),
        replace(create_case("memory copy", create_bias_gelu_job), name="bias + gelu"),
        create_case("upload pageable", create_upload_job),
        create_case("download pageable", create_download_job),
        create_case("launch", partial(create_launch_job, False)),
        create_case("launch and read", partial(create_launch_job, True)),
        create_case("gemm fp32", create_gemm_job, lambda n: n * n),
        create_case("reduce", create_reduce_job),
    ]
