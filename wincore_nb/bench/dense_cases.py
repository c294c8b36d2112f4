"""Benchmark cases for matrix products, convolution and attention."""

from __future__ import annotations

import re
from functools import partial
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb.bench.case import BenchCase, BenchJob, list_powers_of_two
from wincore_nb.bench.checks import Verification, compute_tolerance, generate_normal, tile_rows, verify_values
from wincore_nb.precision.devices import DeviceFacts, get_device_capabilities, get_half_support
from wincore_nb.precision.plan import resolve_dtype
from wincore_nb.results.formatting import format_count

_ROWS, _COLUMNS, _SAMPLES = 61, 67, 3  # distinct ones, which are tiled to the full size
_CHANNELS, _IMAGE_SIZE = 256, 28
_TOKENS, _HEAD_DIM = 1024, 128
_AMD_FP8 = re.compile(r"gfx(?:9[4-9]\w|1[2-9]\w\w)")


def get_unsupported_reason(precision: str, capabilities: DeviceFacts) -> str | None:
    """Return why the device lacks `precision`, or None. Emulation does not count as support."""
    is_supported = {
        "fp64": capabilities.backend != "mps",
        "fp32": True,
        "tf32": capabilities.has_tf32,
        "fp16": capabilities.backend != "cpu"
        or (torch.backends.mkldnn.is_available() and private_api.is_mkldnn_fp16_supported()),
        "bf16": get_half_support(capabilities).half == "bf16",
        "fp8": capabilities.capability >= (8, 9)
        or _AMD_FP8.match(capabilities.architecture)
        or capabilities.backend == "xpu",
    }
    return None if is_supported[precision] else f"no native {precision}"


def create_gemm_job(precision: str, n: int, device: torch.device) -> BenchJob:
    """Compute `x @ w.T` for n × n matrices, as a linear layer does."""
    dtype = resolve_dtype(precision)
    if (
        precision == "fp8"
        and torch.version.hip
        and get_device_capabilities(device).architecture.startswith("gfx94")
    ):
        dtype = torch.float8_e4m3fnuz  # the MI300's fp8 format
    exact_dtype = torch.float16 if precision == "tf32" else dtype  # both have 10 mantissa bits
    rows, columns = (
        generate_normal(count, n, seed=count, dtype=exact_dtype).to(dtype) for count in (_ROWS, _COLUMNS)
    )
    inputs = [tile_rows(table.view(torch.uint8), n, device).view(dtype) for table in (rows, columns)]
    one = torch.ones((), device=device)

    def multiply(x: Tensor, w: Tensor) -> Tensor:
        if precision == "fp8":
            product: Tensor = private_api.scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)
            return product
        return x @ w.T

    def verify_output(actual: Tensor) -> Verification:
        # einsum uses no BLAS, which on a CPU is the library under test.
        expected = torch.from_numpy(np.einsum("ik,jk->ij", rows.double().numpy(), columns.double().numpy()))
        expected = expected[:, torch.arange(n) % _COLUMNS]
        return verify_values(
            actual,
            expected,
            compute_tolerance(expected, actual.dtype if precision == "fp8" else exact_dtype, n),
        )

    moved_bytes = n * n * (2 * dtype.itemsize + max(2, dtype.itemsize))
    return BenchJob(f"{n} × {n}", multiply, inputs, verify_output, 2 * n**3, 2 * n**3, moved_bytes)


def create_convolution_job(dtype: torch.dtype, batch: int, device: torch.device) -> BenchJob:
    """Run a ResNet-50 layer. Its stride excludes Winograd, which has fewer FLOPs and more error."""
    images = generate_normal(_SAMPLES, _IMAGE_SIZE, _IMAGE_SIZE, _CHANNELS, dtype=dtype)
    weight = generate_normal(_CHANNELS, 3, 3, _CHANNELS, seed=1, dtype=dtype).permute(0, 3, 1, 2)
    inputs = [tile_rows(images, batch, device).permute(0, 3, 1, 2), weight.to(device)]
    if dtype == torch.float32:  # fp32 uses NCHW, and fp16 channels-last
        inputs = [tensor.contiguous() for tensor in inputs]
    convolve = partial(F.conv2d, stride=2, padding=1)
    terms = weight[0].numel()

    def verify_output(actual: Tensor) -> Verification:
        expected = convolve(images[:batch].permute(0, 3, 1, 2).double(), weight.double())
        return verify_values(actual, expected, compute_tolerance(expected, dtype, terms))

    outputs = inputs[0].numel() // 4
    flops = 2 * outputs * terms
    moved_bytes = (5 * outputs + weight.numel()) * dtype.itemsize
    return BenchJob(format_count(batch, "image"), convolve, inputs, verify_output, flops, flops, moved_bytes)


def create_attention_job(dtype: torch.dtype, heads: int, device: torch.device) -> BenchJob:
    tables = [generate_normal(_SAMPLES, 1, _TOKENS, _HEAD_DIM, seed=seed, dtype=dtype) for seed in range(3)]
    inputs = [tile_rows(table, heads, device) for table in tables]

    def verify_output(actual: Tensor) -> Verification:
        query, key, value = (table[:heads].double() for table in tables)
        expected = (query @ key.mT / sqrt(_HEAD_DIM)).softmax(-1) @ value
        # The weights are rounded too, before the second product.
        return verify_values(actual, expected, 2 * compute_tolerance(expected, dtype, _TOKENS))

    flops, moved_bytes = 4 * heads * _TOKENS**2 * _HEAD_DIM, 4 * inputs[0].nbytes
    return BenchJob(
        format_count(heads, "head"),
        F.scaled_dot_product_attention,
        inputs,
        verify_output,
        flops,
        flops,
        moved_bytes,
    )


def _create_gemm_case(precision: str) -> BenchCase:
    width = max(2, resolve_dtype(precision).itemsize)
    return BenchCase(
        f"gemm {precision}",
        "gemm",
        "FLOP/s",
        partial(create_gemm_job, precision),
        list_powers_of_two(8, 12 if precision == "fp64" else 13),
        lambda n: 4 * n * n * width,
        partial(get_unsupported_reason, precision),
        tf32=precision == "tf32",
    )


GEMMS = {name: _create_gemm_case(name) for name in ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8")}
# The bytes per sample allow for the slowest backend: an unfolded input, or the full attention matrix.
_LAYERS = (
    ("conv", create_convolution_job, 5 * 4 * _CHANNELS * _IMAGE_SIZE**2),
    ("attention", create_attention_job, 3 * 4 * _TOKENS**2),
)
CASES = [
    *GEMMS.values(),
    *(
        BenchCase(
            f"{group} {precision}",
            group,
            "FLOP/s",
            partial(create_job, resolve_dtype(precision)),
            list_powers_of_two(0, 8, 2),
            partial(int.__mul__, bytes_per_sample),
            partial(get_unsupported_reason, precision),
        )
        for group, create_job, bytes_per_sample in _LAYERS
        for precision in ("fp32", "fp16")
    ),
]
