"""Checks and times the collective operations of `torch.distributed` on freshly launched ranks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from wincore_nb.benchmarking.timer import measure_wall_time
from wincore_nb.multigpu.collective_report import CollectiveMeasurement, CollectiveReport
from wincore_nb.multigpu.ranks import launch
from wincore_nb.multigpu.ranks.launcher import DEFAULT_TIMEOUT_S, create_local_plan
from wincore_nb.multigpu.ranks.serialization import get_rank_device

_DEFAULT_SIZES_BYTES = {
    "cpu": [2**n for n in (10, 14, 18, 21, 24)],
    "cuda": [2**n for n in (10, 14, 18, 21, 24, 27)],
}
_UNSUPPORTED_PATTERN = re.compile(r"not support|unsupported|not implemented|no backend type", re.I)
_ELEMENT_BYTES = 4
_BUDGET_S = 0.1  # for one collective at one size
_ROUND_COUNT = 5
_MAX_CALLS_PER_ROUND = 50


class _CollectiveCase(NamedTuple):
    """One collective on one rank. After one `call`, `output` must equal `expected`."""

    call: Callable[[], object]
    output: Tensor
    expected: Tensor


def _create_case_factories(element_count: int) -> dict[str, Callable[[], _CollectiveCase]]:
    """Return a factory for each collective. As in nccl-tests, `element_count` is that of the full array."""
    rank, world_size = dist.get_rank(), dist.get_world_size()

    def create_input(owner: int) -> Tensor:
        """Return rank `owner`'s input. Its values are integers that no other rank's input contains."""
        return (torch.arange(element_count, device=get_rank_device()) % 251 + 256 * owner).float()

    def get_chunk(tensor: Tensor, index: int) -> Tensor:
        return tensor.view(world_size, -1)[index]

    def sum_inputs() -> Tensor:
        return create_input(0) * world_size + 256 * sum(range(world_size))

    def concatenate_chunks(get_index: Callable[[int], int]) -> Tensor:
        owners = range(world_size)
        return torch.cat([get_chunk(create_input(owner), get_index(owner)).clone() for owner in owners])

    def create_in_place_case(call: Callable[[Tensor], object], expected: Tensor | None) -> _CollectiveCase:
        tensor = create_input(rank)
        return _CollectiveCase(lambda: call(tensor), tensor, tensor if expected is None else expected)

    def create_case(
        call: Callable[[Tensor, Tensor], object], source: Tensor, expected: Tensor
    ) -> _CollectiveCase:
        output = torch.zeros_like(expected)
        return _CollectiveCase(lambda: call(output, source), output, expected)

    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return {
        "all-reduce": lambda: create_in_place_case(dist.all_reduce, sum_inputs()),
        "all-gather": lambda: create_case(
            all_gather, get_chunk(create_input(rank), rank), concatenate_chunks(lambda owner: owner)
        ),
        "reduce-scatter": lambda: create_case(
            reduce_scatter, create_input(rank), get_chunk(sum_inputs(), rank)
        ),
        "broadcast": lambda: create_in_place_case(lambda tensor: dist.broadcast(tensor, 0), create_input(0)),
        # The output of `reduce` is defined only on its destination rank.
        "reduce": lambda: create_in_place_case(
            lambda tensor: dist.reduce(tensor, 0), sum_inputs() if rank == 0 else None
        ),
        "all-to-all": lambda: create_case(
            dist.all_to_all_single, create_input(rank), concatenate_chunks(lambda owner: rank)
        ),
    }


def _measure_case(name: str, case: _CollectiveCase, size_bytes: int) -> CollectiveMeasurement:
    device = case.output.device
    case.call()
    is_correct = torch.equal(case.output, case.expected)
    case.output.zero_()  # otherwise repeated sums would overflow
    # Every rank must make the same number of calls, so they agree on the slowest estimate.
    estimate = measure_wall_time(case.call, device, calls_per_round=1, rounds=1)
    call_s = torch.tensor(estimate.median_s, device=device)
    dist.all_reduce(call_s, dist.ReduceOp.MAX)
    call_count = max(1, min(_MAX_CALLS_PER_ROUND, int(_BUDGET_S / _ROUND_COUNT / float(call_s))))
    timing = measure_wall_time(case.call, device, calls_per_round=call_count, rounds=_ROUND_COUNT)
    return CollectiveMeasurement(name, size_bytes, timing.median_s, is_correct)


def _measure_on_rank(sizes_bytes: Sequence[int]) -> tuple[list[CollectiveMeasurement], dict[str, str]]:
    """Return this rank's measurements, and the error message of each unsupported collective."""
    measurements = []
    unsupported = {}
    world_size = dist.get_world_size()
    for size_bytes in sizes_bytes:
        element_count = max(1, size_bytes // _ELEMENT_BYTES // world_size) * world_size
        for name, create_case in _create_case_factories(element_count).items():
            try:
                if name not in unsupported:
                    measurements.append(_measure_case(name, create_case(), _ELEMENT_BYTES * element_count))
            except RuntimeError as error:
                if not _UNSUPPORTED_PATTERN.search(str(error)):
                    raise
                unsupported[name] = str(error).splitlines()[0]
    return measurements, unsupported


def benchmark_collectives(
    nprocs: int | None = None, *, cpu: bool = False, sizes: Sequence[int] | None = None
) -> CollectiveReport:
    """Check and time all-reduce, all-gather, reduce-scatter, broadcast, reduce and all-to-all.

    Args:
        nprocs: The number of ranks on this machine. The default is one for each GPU, or 2 on the CPU.
        cpu: Run the ranks on the CPU even if there are GPUs.
        sizes: The message sizes in bytes. The default is 1 KiB to 128 MiB, or to 16 MiB on the CPU.

    Returns:
        The slowest rank's time for each collective and size.

    Raises:
        ValueError: `nprocs` exceeds the number of GPUs, or a size is below 4 bytes.
        RankError: A rank raised an exception, died or hung.
    """
    plan = create_local_plan(nprocs, cpu, DEFAULT_TIMEOUT_S)
    sizes = sorted(sizes or _DEFAULT_SIZES_BYTES[plan.device_type])
    if sizes[0] < _ELEMENT_BYTES:
        raise ValueError(
            f"Each of sizes must be at least {_ELEMENT_BYTES} bytes (one element), got {sizes[0]}."
        )
    rank_results = launch(_measure_on_rank, plan.world_size, [sizes], cpu=cpu)
    merged = [
        by_rank[0]._replace(
            seconds=max(measurement.seconds for measurement in by_rank),
            is_correct=all(measurement.is_correct for measurement in by_rank),
        )
        for by_rank in zip(*(measurements for measurements, _ in rank_results), strict=True)
    ]
    return CollectiveReport(plan, merged, rank_results[0][1])
