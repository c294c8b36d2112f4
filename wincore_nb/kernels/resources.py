"""Reads a kernel's register and memory usage, and computes its theoretical occupancy."""

from __future__ import annotations

import re
from typing import NamedTuple

from wincore_nb._utils.integers import round_up

_WARP_SIZE, _REGISTERS_PER_SM, _REGISTER_UNIT = 32, 65536, 256
# By compute capability, per multiprocessor (SM): maximum threads, maximum blocks, and shared memory in KiB.
_SM_LIMITS = {
    **dict.fromkeys((50, 60), (2048, 32, 64)),
    **dict.fromkeys((52, 61, 70), (2048, 32, 96)),
    75: (1024, 16, 64),
    80: (2048, 32, 164),
    86: (1536, 16, 100),
    87: (1536, 16, 164),
    **dict.fromkeys((89, 120, 121), (1536, 24, 100)),
    **dict.fromkeys((90, 100, 103), (2048, 32, 228)),
}


class KernelResources(NamedTuple):
    """A kernel's resource usage. `shared_bytes` is per block, and the other fields are per thread.

    `spilled_bytes` is None for PTX source, because the driver does not report spills.
    """

    registers: int
    shared_bytes: int
    local_bytes: int
    spilled_bytes: int | None


class Occupancy(NamedTuple):
    """The theoretical occupancy of one multiprocessor."""

    blocks: int  # resident at once
    fraction: float  # of the maximum resident threads
    limit: str  # the resource that limits `blocks`


def parse_resources(log: str, mangled: str) -> KernelResources | None:
    """Parse the ptxas report for the kernel `mangled`, or return None if `log` has none."""
    report = log.partition(f"entry function '{mangled}'")[2].partition("entry function")[0]

    def find_number(pattern: str) -> int:
        return int(match[1]) if (match := re.search(pattern, report)) else 0

    patterns = r"Used (\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes stack", r"(\d+) bytes spill stores"
    return KernelResources(*map(find_number, patterns)) if report else None


def compute_occupancy(
    usage: KernelResources, capability: int, threads: int, dynamic_bytes: int
) -> Occupancy | None:
    """Return the occupancy for blocks of `threads`, or None for an unknown compute capability."""
    if capability not in _SM_LIMITS:
        return None
    max_threads, max_blocks, shared_kib = _SM_LIMITS[capability]
    warps = round_up(threads, _WARP_SIZE) // _WARP_SIZE
    partitions = 2 if capability == 60 else 4
    warp_registers = round_up(max(1, usage.registers) * _WARP_SIZE, _REGISTER_UNIT)
    reserved_bytes, unit = (1024, 128) if capability >= 80 else (0, 256)
    shared_bytes = round_up(usage.shared_bytes + dynamic_bytes + reserved_bytes, unit)
    blocks_by_limit = {
        "threads": max_threads // _WARP_SIZE // warps,
        "blocks": max_blocks,
        "registers": _REGISTERS_PER_SM // partitions // warp_registers * partitions // warps,
        "shared memory": shared_kib * 1024 // max(1, shared_bytes),
    }
    limit = min(blocks_by_limit, key=blocks_by_limit.__getitem__)
    return Occupancy(blocks_by_limit[limit], blocks_by_limit[limit] * warps * _WARP_SIZE / max_threads, limit)
