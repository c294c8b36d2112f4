"""Benchmark cases for FFT, sparse products, random numbers and the parallel primitives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import log2
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wincore_nb.bench.case import BenchCase, BenchJob, format_element_count, list_powers_of_two
from wincore_nb.bench.checks import (
    Verification,
    compute_tolerance,
    generate_normal,
    select_worst,
    tile_rows,
    verify_uniform,
    verify_values,
)
from wincore_nb.bench.transfer_cases import PERIOD
from wincore_nb.results.formatting import format_count

_FFT_POINTS, _DISTINCT_SIGNALS = 4096, 7
_SPARSE_PERIOD, _NONZEROS_PER_ROW, _DENSE_COLUMNS = 251, 32, 32
_SPARSE_ROWS = _SPARSE_PERIOD * _NONZEROS_PER_ROW
_BINS = 256


def create_fft_job(batch: int, device: torch.device) -> BenchJob:
    table = generate_normal(_DISTINCT_SIGNALS, _FFT_POINTS, 2)

    def verify_output(actual: Tensor) -> Verification:
        signals = torch.view_as_complex(table.double()).numpy()
        expected = torch.view_as_real(torch.from_numpy(np.fft.fft(signals)))
        return verify_values(
            torch.view_as_real(actual),
            expected,
            4 * compute_tolerance(expected, torch.float32, int(log2(_FFT_POINTS))),
        )

    signals = torch.view_as_complex(tile_rows(table, batch, device))
    flops = 5 * batch * _FFT_POINTS * log2(_FFT_POINTS)
    return BenchJob(
        format_count(batch, "signal"),
        torch.fft.fft,
        [signals],
        verify_output,
        flops,
        flops,
        2 * signals.nbytes,
    )


def _generate_integers(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)


def create_sparse_job(width: int, blocks: int, device: torch.device) -> BenchJob:
    """Multiply a CSR matrix by `width` dense columns. Each row has one value in each of 32 bands."""
    n, band = blocks * _SPARSE_ROWS, blocks * _SPARSE_PERIOD
    values = generate_normal(_SPARSE_PERIOD, _NONZEROS_PER_ROW)
    dense = generate_normal(_SPARSE_PERIOD, width, seed=1)
    indices = _generate_integers(band, _SPARSE_PERIOD, _NONZEROS_PER_ROW)
    arange = partial(torch.arange, dtype=torch.int32, device=device)
    # Shifting columns by whole periods reads every row of the dense operand, and keeps the result periodic.
    shifts = arange(n)[:, None] // _SPARSE_PERIOD * _SPARSE_PERIOD
    columns = (
        tile_rows(indices, n, device).add_(shifts).remainder_(band).add_(arange(_NONZEROS_PER_ROW) * band)
    )
    matrix = torch.sparse_csr_tensor(
        arange(n + 1) * _NONZEROS_PER_ROW,
        columns.flatten(),
        tile_rows(values, n, device).flatten(),
        (n, n),
        check_invariants=False,
    )

    def verify_output(actual: Tensor) -> Verification:
        expected = (values.double()[..., None] * dense.double()[indices % _SPARSE_PERIOD]).sum(1).squeeze(1)
        return verify_values(actual, expected, compute_tolerance(expected, torch.float32, _NONZEROS_PER_ROW))

    inputs = [matrix, tile_rows(dense.squeeze(1), n, device)]
    flops = 2 * n * _NONZEROS_PER_ROW * width
    return BenchJob(
        format_count(n, "row"),
        torch.matmul,
        inputs,
        verify_output,
        flops,
        flops,
        n * (8 * _NONZEROS_PER_ROW + 4 + 8 * width),
    )


def create_random_job(kind: str, count: int, device: torch.device) -> BenchJob:
    generator = torch.Generator(device)

    def fill_random(target: Tensor) -> Tensor:
        filled: Tensor = getattr(target, f"{kind}_")(generator=generator.manual_seed(0))
        return filled

    def verify_output(actual: Tensor) -> Verification:
        first = actual.cpu()
        second = fill_random(torch.empty_like(actual)).cpu()
        repeatability = (
            Verification(0.0)
            if torch.equal(first, second)
            else verify_values(first, second, description="values from the same seed")
        )
        return select_worst(
            repeatability, verify_uniform(torch.special.ndtr(first) if kind == "normal" else first)
        )

    return _create_vector_job(fill_random, torch.empty(count, device=device), verify_output)


def _create_vector_job(
    function: Callable[..., Any], values: Tensor, verify_output: Callable[[Any], Verification]
) -> BenchJob:
    return BenchJob(
        f"{format_element_count(len(values))} values", function, [values], verify_output, len(values)
    )


def _generate_summands() -> Tensor:
    """Return small integers that sum to 1, so that float32 adds them exactly in any order."""
    half = _generate_integers(8, PERIOD // 2) + 1
    order = torch.randperm(PERIOD, generator=torch.Generator().manual_seed(0))
    return torch.cat([half, -half, torch.ones(1)])[order]


def _count_repeats(count: int) -> Tensor:
    """Return how often each row of a table occurs when it is tiled to `count` values."""
    return (count // PERIOD + (torch.arange(PERIOD) < count % PERIOD)).double()


def create_reduce_job(count: int, device: torch.device) -> BenchJob:
    table = _generate_summands()
    expected = (table * _count_repeats(count)).sum()[None]
    return _create_vector_job(
        torch.sum, tile_rows(table, count, device), lambda actual: verify_values(actual[None], expected)
    )


def create_scan_job(count: int, device: torch.device) -> BenchJob:
    table = _generate_summands()

    def verify_output(actual: Tensor) -> Verification:
        return verify_values(actual.cpu().diff(prepend=torch.zeros(1)), table, description="differences")

    return _create_vector_job(partial(torch.cumsum, dim=0), tile_rows(table, count, device), verify_output)


def create_histogram_job(count: int, device: torch.device) -> BenchJob:
    table = _generate_integers(_BINS, PERIOD)
    expected = torch.from_numpy(np.bincount(table.numpy(), _count_repeats(count).numpy(), _BINS))
    function = partial(torch.histc, bins=_BINS, min=0, max=_BINS)
    return _create_vector_job(
        function, tile_rows(table + 0.5, count, device), lambda actual: verify_values(actual, expected)
    )


def create_sort_job(count: int, device: torch.device) -> BenchJob:
    """Sort a permutation of `range(count)`, where `count` is a power of two.

    The permutation is built from multiplications by odd numbers and xor-shifts, which are bijective.
    """
    keys = torch.arange(count, device=device)
    for odd in (2654435761, 2246822519):
        keys.mul_(odd).bitwise_and_(count - 1)
        keys ^= keys >> count.bit_length() // 2
    keys = keys.float()

    def verify_output(actual: tuple[Tensor, Tensor]) -> Verification:
        values = actual[0].cpu()
        indices = actual[1].cpu()
        expected = torch.arange(count, dtype=torch.float32)
        found = keys.cpu()[indices.clamp(0, count - 1)].masked_fill_((indices < 0) | (indices >= count), -1)
        pairs = {"values": values, "values by index": found}
        mismatches = (
            verify_values(x, expected, description=description)
            for description, x in pairs.items()
            if not torch.equal(x, expected)
        )
        return next(mismatches, Verification(0.0))

    return _create_vector_job(torch.sort, keys, verify_output)


FFT = BenchCase(
    "fft",
    "fft",
    "FLOP/s",
    create_fft_job,
    list_powers_of_two(5, 13, 2),
    lambda batch: 32 * _FFT_POINTS * batch,
)
SORT = BenchCase(
    "sort", "primitives", "values/s", create_sort_job, list_powers_of_two(15, 23, 2), lambda count: 64 * count
)
CASES = [
    FFT,
    *(
        BenchCase(
            f"sparse × {name}",
            "sparse",
            "FLOP/s",
            partial(create_sparse_job, width),
            list_powers_of_two(0, 6, 2),
            partial(int.__mul__, _SPARSE_ROWS * 12 * (_NONZEROS_PER_ROW + width)),
        )
        for name, width in (("vector", 1), ("matrix", _DENSE_COLUMNS))
    ),
    *(
        BenchCase(
            f"random {kind}",
            "random",
            "values/s",
            partial(create_random_job, kind),
            list_powers_of_two(18, 24, 2),
            lambda n: 20 * n,
        )
        for kind in ("uniform", "normal")
    ),
    *(
        BenchCase(
            name,
            "primitives",
            "values/s",
            create_job,
            list_powers_of_two(18, max_exponent, 2),
            partial(int.__mul__, bytes_per_value),
        )
        for name, create_job, max_exponent, bytes_per_value in (
            ("reduce", create_reduce_job, 26, 8),
            ("scan", create_scan_job, 24, 24),
            ("histogram", create_histogram_job, 26, 8),
        )
    ),
    SORT,
]
