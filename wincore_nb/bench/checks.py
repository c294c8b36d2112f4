"""Verifies every element of a result against a float64 reference on the CPU.

A full-size reference would take minutes. The inputs therefore repeat with a prime period, which no
kernel's tile size divides, so that a small reference determines every element. Factorizations are
verified by their residuals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wincore_nb._utils.integers import ceil_div

_CHUNK_ELEMENTS = 2**22
_PROBE_VECTOR_COUNT = 4
_BINS, _FALSE_POSITIVE_RATE = 1024, 1e-9


class Verification(NamedTuple):
    """The result of comparing an output with its reference."""

    error: float  # as a fraction of the tolerance
    mismatch: str | None = None  # describes the incorrect values, if there are any


def select_worst(*verifications: Verification) -> Verification:
    return max(
        verifications, key=lambda verification: (verification.mismatch is not None, verification.error)
    )


def generate_normal(*shape: int, seed: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return seeded normal values on the CPU.

    Zeros or small integers would draw less power, and so overstate a GPU's speed.
    """
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def tile_rows(table: Tensor, count: int, device: torch.device) -> Tensor:
    """Return `count` rows on `device` that repeat the rows of `table` cyclically."""
    table = table.to(device)
    tiled = table.expand(ceil_div(count, len(table)), *table.shape).clone(
        memory_format=torch.contiguous_format
    )
    return tiled.flatten(0, 1)[:count]


def compute_tolerance(expected: Tensor, dtype: torch.dtype, terms: int) -> Tensor:
    """Return the allowed error of a sum of `terms` terms, from accumulation and rounding to `dtype`."""
    accumulation_error = torch.finfo(torch.promote_types(dtype, torch.float32)).eps * sqrt(terms)
    # After cancellation a sum retains the error of its terms, so add the RMS value to its own magnitude.
    return (
        2 * (torch.finfo(dtype).eps + accumulation_error) * (expected.abs() + expected.square().mean().sqrt())
    )


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """Copy `tensor` to the CPU. torch reuses pinned memory, which avoids page faults on later copies."""
    if not tensor.is_cuda:
        return tensor.cpu()
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)


def _iterate_chunks(actual: Tensor, period: int) -> Iterator[tuple[int, Tensor]]:
    """Yield the first row index and CPU copy of each chunk, shaped (repeats, rows, ...)."""
    step = period * max(1, _CHUNK_ELEMENTS // (period * actual[0].numel()))
    aligned_rows = len(actual) - len(actual) % period
    for start in range(0, aligned_rows, step):
        yield start, copy_to_cpu(actual[start : min(start + step, aligned_rows)]).unflatten(0, (-1, period))
    if aligned_rows < len(actual):
        yield aligned_rows, copy_to_cpu(actual[aligned_rows:])[None]


def _compute_relative_error(low: Tensor, high: Tensor, expected: Tensor, tolerance: Tensor) -> float:
    """Return the largest deviation of `low` or `high` from `expected`, as a fraction of `tolerance`."""
    deviation = torch.maximum(high - expected, expected - low)
    return float(torch.where(deviation == 0, 0.0, deviation / tolerance).nan_to_num(inf, inf).max())


def verify_values(
    actual: Tensor, expected: Tensor, tolerance: Tensor | float = 0.0, description: str = "values"
) -> Verification:
    """Verify that the rows of `actual` repeat those of `expected` cyclically, within `tolerance`."""
    expected = expected[: len(actual)].double()
    tolerance = (
        tolerance[: len(actual)] if isinstance(tolerance, Tensor) else torch.tensor(tolerance)
    ).expand_as(expected)
    low, high = (torch.full(expected.shape, limit, dtype=actual.dtype) for limit in (inf, -inf))
    for _, chunk in _iterate_chunks(actual, len(expected)):
        rows = slice(chunk.shape[1])
        torch.minimum(low[rows], chunk.amin(0), out=low[rows])
        torch.maximum(high[rows], chunk.amax(0), out=high[rows])
    error = _compute_relative_error(low, high, expected, tolerance)
    return Verification(
        error, None if error <= 1 else _describe_mismatch(actual, expected, tolerance, description)
    )


def _describe_mismatch(actual: Tensor, expected: Tensor, tolerance: Tensor, description: str) -> str:
    """Count the incorrect values and give the first. Counting is slow, so it stops after a few million."""
    count = examined_count = 0
    example = ""
    for start, chunk in _iterate_chunks(actual, len(expected)):
        rows = slice(chunk.shape[1])
        if examined_count >= _CHUNK_ELEMENTS:
            return f"{count:,} or more of {actual.numel():,} {description} are incorrect: {example}"
        if _compute_relative_error(chunk.amin(0), chunk.amax(0), expected[rows], tolerance[rows]) > 1:
            mismatched = ~((chunk - expected[rows]).abs() <= tolerance[rows])
            count += int(mismatched.sum())
            examined_count += mismatched.numel()
            repeat, row, *rest = map(int, np.unravel_index(mismatched.numpy().argmax(), mismatched.shape))
            values = f"{float(chunk[(repeat, row, *rest)]):.7g}, expected {float(expected[(row, *rest)]):.7g}"
            example = example or f"{[start + repeat * len(expected) + row, *rest]} is {values}"
    return (
        f"{count:,} of {actual.numel():,} {description} are incorrect: {example}"
        if count
        else "two reads of the same output differed"
    )


def verify_product(
    factors: Sequence[Tensor], matrix: Tensor | None, tolerance: float, description: str
) -> Verification:
    """Verify with random vectors that `factors` multiply to `matrix`, or to the identity if that is None."""
    probes = generate_normal(factors[-1].shape[1], _PROBE_VECTOR_COUNT, seed=7, dtype=torch.float64)

    def multiply(vectors: Tensor, factor: Tensor) -> Tensor:
        """Apply `factor`. The last column accumulates the squared terms, which scale the tolerance."""
        parts = []
        for rows in factor.split(max(1, _CHUNK_ELEMENTS // 8 // factor.shape[1])):
            block = rows.double()
            parts.append(torch.cat([block @ vectors[:, :-1], block.square() @ vectors[:, -1:]], 1))
        return torch.cat(parts)

    start = torch.cat([probes, torch.ones_like(probes[:, :1])], 1)
    actual = reduce(multiply, reversed(factors), start)
    expected = probes if matrix is None else multiply(start, matrix)[:, :-1]
    return verify_values(
        actual[:, :-1], expected, tolerance * actual[:, -1:].sqrt(), f"probes of {description}"
    )


def verify_uniform(uniform: Tensor) -> Verification:
    """Verify that CPU values are uniform from 0 to 1, by the Dvoretzky-Kiefer-Wolfowitz bound."""
    counts = torch.histc(uniform, _BINS, 0, 1).double()
    if out_of_range_count := len(uniform) - int(counts.sum()):
        return Verification(inf, f"{out_of_range_count:,} of {len(uniform):,} values are out of range")
    deviation = float((counts.cumsum(0) / len(uniform) - torch.arange(1, _BINS + 1) / _BINS).abs().max())
    error = deviation / sqrt(log(2 / _FALSE_POSITIVE_RATE) / (2 * len(uniform)))
    return Verification(error, None if error <= 1 else f"the distribution deviates by {deviation:.2g}")
