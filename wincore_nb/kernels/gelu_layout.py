"""Chooses the macros and launch configurations for `kernels/bias_gelu.cu`.

The backward kernel views the flattened tensor as a matrix of vectors. A *line* of that matrix has
`columns` vectors and covers a whole number of tensor rows, so every vector in a column uses the same
biases. The grid divides the columns into *tiles* and the lines among *bands*; a block handles one tile
of one band.
"""

from __future__ import annotations

from itertools import product
from math import gcd, lcm
from typing import NamedTuple

import torch

from wincore_nb._utils.integers import ceil_div
from wincore_nb.kernels.compile_cache import Program, read_kernel_source

C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "wc::half",
    torch.bfloat16: "wc::bfloat16",
    torch.float8_e4m3fn: "wc::float8_e4m3",
    torch.float8_e5m2: "wc::float8_e5m2",
}
MAX_WIDTH = 2**27  # the kernels index within a line in 32 bits
_FORWARD_THREADS, _THREADS, _MAX_SUM_THREADS = 128, 256, 512
_BLOCKS_PER_SM = 4  # backward blocks stay resident for the whole pass
_MAX_COLUMNS = 16384
_MIN_LINES, _MIN_NARROW_ELEMENTS, _MAX_LINE_ELEMENTS = 16, 2**20, 2**22
_TARGET_OCCUPANCIES = (0.85, 0.7)  # the fraction of resident blocks to fill, in order of preference


class LaunchConfig(NamedTuple):
    """The launch parameters of one kernel."""

    geometry: tuple[int, ...]  # grid, block and shared bytes
    scalars: tuple[int, ...]  # the arguments after the pointers


class GeluLayout(NamedTuple):
    """The launch configurations of the three kernels for one tensor shape."""

    forward: LaunchConfig
    backward: LaunchConfig
    sum: LaunchConfig
    partial_sum_count: int  # the elements in the buffer of partial bias gradients
    backward_vector_size: int


def get_vector_sizes(dtype: torch.dtype) -> tuple[int, int]:
    """Return the elements per load: the default, and the size for a few long rows of odd width.

    The second applies to the backward pass only.
    """
    return min(8, 16 // dtype.itemsize), max(1, 4 // dtype.itemsize)


def get_sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which the bias gradient is accumulated."""
    return torch.float64 if dtype.itemsize > 2 else torch.float32


def create_program(
    dtype: torch.dtype, bias_dtype: torch.dtype, approximate: str, vector_size: int
) -> Program:
    """Return `bias_gelu.cu` with the macros for one variant."""
    defines = {
        "Value": C_TYPES[dtype],
        "Bias": C_TYPES[bias_dtype],
        "Real": "double" if dtype == torch.float64 else "float",
        "Sum": C_TYPES[get_sum_dtype(dtype)],
        "USE_ERF": approximate == "none",
        "VECTOR_SIZE": vector_size,
    }
    return Program(read_kernel_source("bias_gelu.cu"), tuple(defines.items()))


def _choose_column_count(width: int, vector_size: int) -> int:
    """Return the number of vectors in a line.

    It is a multiple of the warp size if that keeps the line short. Otherwise the line at least ends on
    a 32-byte sector boundary, since memory is written in sectors.
    """
    period = width // gcd(width, vector_size)
    return next((line for n in (32, 16, 8, 4) if (line := lcm(period, n)) <= _MAX_COLUMNS), lcm(period, 2))


def _choose_backward_grid(columns: int, lines: int, resident_blocks: int) -> tuple[int, int, int]:
    """Return `blockDim.y`, the tile count and the band count.

    A larger `blockDim.y` is preferred, because it produces fewer partial sums.
    """
    for occupancy, block_y in product(_TARGET_OCCUPANCIES, (8, 4, 2, 1)):
        tiles = ceil_div(columns, _THREADS // block_y)
        if (bands := resident_blocks // tiles) * tiles >= occupancy * resident_blocks:
            return block_y, tiles, min(bands, ceil_div(lines, block_y))
    block_y = min(8, 1 << max(0, (lines // 4).bit_length() - 1))  # too wide for one wave of blocks
    return (
        block_y,
        (tiles := ceil_div(columns, _THREADS // block_y)),
        max(1, min(ceil_div(2 * resident_blocks, tiles), lines // 32)),
    )


def _plan_sum_launch(rows: int, width: int) -> LaunchConfig:
    """Configure the sum kernel. A thread issues up to 8 loads at once, so most need one iteration."""
    block_x = min(4 if rows > 256 else 32, 1 << (width - 1).bit_length())
    block_y = min(_MAX_SUM_THREADS // block_x, 1 << (ceil_div(rows, 8) - 1).bit_length())
    block_x = max(block_x, _THREADS // block_y)
    return LaunchConfig((ceil_div(width, block_x), 1, 1, block_x, block_y, 1, 0), (rows, width))


def compute_layout(count: int, width: int, dtype: torch.dtype, sm_count: int) -> GeluLayout:
    """Return the launch configurations for a tensor of `count` elements with last dimension `width`."""
    vector_size, narrow_size = get_vector_sizes(dtype)
    forward = LaunchConfig(
        (ceil_div(count, vector_size * _FORWARD_THREADS), 1, 1, _FORWARD_THREADS, 1, 1, 0), (count, width)
    )
    columns = _choose_column_count(width, vector_size)
    is_large = count >= _MIN_NARROW_ELEMENTS or columns * vector_size > _MAX_LINE_ELEMENTS
    if width % vector_size and is_large and count < _MIN_LINES * columns * vector_size:
        # With full vectors, the partial sums would be larger than the tensor.
        vector_size = narrow_size
        columns = width // gcd(width, narrow_size)
    block_y, tiles, bands = _choose_backward_grid(
        columns, ceil_div(count, columns * vector_size), _BLOCKS_PER_SM * sm_count
    )
    block_x = _THREADS // block_y
    backward = LaunchConfig((tiles * bands, 1, 1, block_x, block_y, 1, 0), (count, width, columns, tiles))
    rows = bands * (tiles if width <= block_x * vector_size else columns * vector_size // width)
    return GeluLayout(forward, backward, _plan_sum_launch(rows, width), rows * width, vector_size)
