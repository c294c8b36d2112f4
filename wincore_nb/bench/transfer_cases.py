"""Benchmark cases for memory bandwidth, host transfers, launch latency and stream overlap."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from wincore_nb.bench.case import BenchCase, BenchJob, format_element_count, list_powers_of_two
from wincore_nb.bench.checks import Verification, generate_normal, select_worst, tile_rows, verify_values
from wincore_nb.bench.dense_cases import create_gemm_job
from wincore_nb.benchmarking.timer import measure_wall_time
from wincore_nb.precision.devices import DeviceFacts
from wincore_nb.results.formatting import format_size

PERIOD = 4099  # the prime number of distinct values in a tiled vector
CPU = torch.device("cpu")
LAUNCH_COUNT = 1000
_OVERLAP_BYTES = 2**25
_BLOCK_BYTES = 2**21  # the smallest segment that torch allocates on a GPU


def _create_tensor_copy_job(table: Tensor, source: Tensor, target: Tensor, passes: int) -> BenchJob:
    """Copy `source` to `target`. `passes` is 2 if both the read and the write count as traffic."""
    # A copy to the host must block, because its result is read as soon as the call returns.
    copy = partial(target.copy_, non_blocking=not target.is_cpu)
    return BenchJob(
        format_size(source.nbytes),
        copy,
        [source],
        lambda actual: verify_values(actual, table),
        passes * source.nbytes,
    )


def create_copy_job(count: int, device: torch.device) -> BenchJob:
    source = tile_rows(table := generate_normal(PERIOD), count, device)
    return _create_tensor_copy_job(table, source, torch.empty_like(source), passes=2)


def create_add_job(count: int, device: torch.device) -> BenchJob:
    a, b = generate_normal(PERIOD), generate_normal(PERIOD, seed=1)
    inputs = [tile_rows(table, count, device) for table in (a, b)]
    expected = (a.double() + b.double()).float()
    # On a CPU, allocating the output in each call would add page faults to the time.
    function = partial(torch.add, out=torch.empty_like(inputs[0]))
    label = f"{format_element_count(count)} values"
    return BenchJob(
        label, function, inputs, lambda actual: verify_values(actual, expected), 12 * count, count, 12 * count
    )


def create_transfer_job(to_device: bool, pinned: bool, count: int, device: torch.device) -> BenchJob:
    table = generate_normal(PERIOD)
    device_tensor = tile_rows(table, count, device)
    host_tensor = torch.empty(count, pin_memory=pinned)
    host_tensor.copy_(tile_rows(table, count, CPU))
    return _create_tensor_copy_job(
        table, *((host_tensor, device_tensor) if to_device else (device_tensor, host_tensor)), passes=1
    )


def create_launch_job(_: int, device: torch.device) -> BenchJob:
    """Measure the time per launch of a one-element kernel, among many queued launches."""

    def verify_output(counter: Tensor) -> Verification:
        counter.zero_()
        for _ in range(LAUNCH_COUNT):
            counter.add_(1)
        return verify_values(counter, torch.tensor([LAUNCH_COUNT]))

    return BenchJob("1 value", lambda x: x.add_(1), [torch.zeros(1, device=device)], verify_output, float)


def create_round_trip_job(_: int, device: torch.device) -> BenchJob:
    """Measure the latency of one launch followed by a read of its result."""
    inputs = [torch.ones(1, device=device)]
    return BenchJob(
        "1 value",
        lambda x: (x + 1).cpu(),
        inputs,
        lambda actual: verify_values(actual, torch.tensor([2])),
        float,
    )


def create_overlap_job(n: int, device: torch.device) -> BenchJob:
    """Measure how much a pinned copy overlaps with compute of similar duration on another stream.

    The value is a fraction of the shorter of the two.
    """
    backend = getattr(torch, device.type)
    upload = create_transfer_job(True, True, _OVERLAP_BYTES // 4, device)
    product = create_gemm_job("fp32", n, device)
    side_stream = backend.Stream()
    copy_s = measure_wall_time(upload, device, 0.02).median_s
    count = max(1, round(copy_s / measure_wall_time(product, device, 0.01).median_s))

    def run_products() -> Tensor:
        for _ in range(count):
            result: Tensor = product()
        return result

    def run_overlapped() -> tuple[Tensor, Tensor]:
        side_stream.wait_stream(backend.current_stream())
        with backend.stream(side_stream):
            uploaded = upload()
        result = run_products()
        backend.current_stream().wait_stream(side_stream)
        return uploaded, result

    compute_s = measure_wall_time(run_products, device, 0.02).median_s
    return BenchJob(
        format_size(_OVERLAP_BYTES),
        run_overlapped,
        [],
        lambda actual: select_worst(upload.verify_output(actual[0]), product.verify_output(actual[1])),
        lambda seconds: min(1.0, max(0.0, (copy_s + compute_s - seconds) / min(copy_s, compute_s))),
    )


def require_accelerator(capabilities: DeviceFacts) -> str | None:
    """Return the reason that a case is unsupported on a CPU, or None for any other device."""
    return "not applicable to a CPU" if capabilities.backend == "cpu" else None


def _require_discrete_gpu(feature: str, capabilities: DeviceFacts) -> str | None:
    return f"no {feature}" if capabilities.backend in ("cpu", "mps") else None


ADD = BenchCase(
    "memory add", "memory", "B/s", create_add_job, list_powers_of_two(20, 26, 2), lambda count: 12 * count
)
CASES = [
    BenchCase(
        "memory copy",
        "memory",
        "B/s",
        create_copy_job,
        list_powers_of_two(20, 26, 2),
        lambda count: 8 * count,
    ),
    ADD,
    *(
        BenchCase(
            f"{'upload' if to_device else 'download'} {'pinned' if pinned else 'pageable'}",
            "transfer",
            "B/s",
            partial(create_transfer_job, to_device, pinned),
            list_powers_of_two(20, 24, 2),
            lambda count: 12 * count,
            partial(_require_discrete_gpu, "pinned memory") if pinned else require_accelerator,
            uses_wall_time=True,
        )
        for to_device in (True, False)
        for pinned in (False, True)
    ),
    BenchCase("launch", "launch", "s", create_launch_job, [1], lambda _: _BLOCK_BYTES, uses_wall_time=True),
    BenchCase(
        "launch and read",
        "launch",
        "s",
        create_round_trip_job,
        [1],
        lambda _: _BLOCK_BYTES,
        require_accelerator,
        uses_wall_time=True,
    ),
    BenchCase(
        "stream overlap",
        "launch",
        "share",
        create_overlap_job,
        [1024],
        lambda _: 4 * _OVERLAP_BYTES,
        partial(_require_discrete_gpu, "streams"),
        uses_wall_time=True,
    ),
]
