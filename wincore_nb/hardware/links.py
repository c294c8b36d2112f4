"""Queries the links between NVIDIA GPUs and their CPU affinity, in the notation of `nvidia-smi topo -m`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, groupby

import pynvml

from wincore_nb.hardware.nvidia import NvidiaGpu, call_nvml
from wincore_nb.hardware.sample import QueryResult
from wincore_nb.hardware.subprocess_probe import run_command

_CODE_BY_TOPOLOGY_LEVEL = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_CPU_MASK_WORD_COUNT = 16
_SMI_TIMEOUT_S = 15.0


def _get_pci_address(pci: QueryResult) -> tuple[int, int, int] | None:
    return pci[0] and (pci[0].domain, pci[0].bus, pci[0].device)


def _count_nvlink_peers(gpu: NvidiaGpu) -> Counter[object]:
    """Count the active NVLinks of `gpu` by the PCI address of their remote end."""
    active = (link for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if gpu.query_field("NvLinkState", link)[0])
    return Counter(_get_pci_address(gpu.query_field("NvLinkRemotePciInfo", link)) for link in active)


def get_link_codes(gpus: Sequence[NvidiaGpu]) -> dict[tuple[int, int], str | None]:
    """Return the link code, such as "NV4" or "PIX", for each pair of GPU indices.

    A code is None if NVML does not report it, as for PCIe links on Windows.
    """
    addresses = {gpu: _get_pci_address(gpu.query_field("PciInfo")) or gpu for gpu in gpus}
    peers = {gpu: _count_nvlink_peers(gpu) for gpu in gpus}
    # Behind an NVSwitch, a link's remote end is the switch instead of a GPU.
    switch_link_counts = {
        gpu: peers[gpu].total() - sum(peers[gpu][a] for a in addresses.values()) for gpu in gpus
    }
    codes: dict[tuple[int, int], str | None] = {}
    for a, b in combinations(gpus, 2):
        link_count = peers[a][addresses[b]]
        if not link_count and a.query_field("P2PStatus", b.handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)[0] == 0:
            link_count = min(switch_link_counts[a], switch_link_counts[b])
        ancestor = None if link_count else call_nvml("DeviceGetTopologyCommonAncestor", a.handle, b.handle)[0]
        codes[a.index, b.index] = (
            f"NV{link_count}"
            if link_count
            else _CODE_BY_TOPOLOGY_LEVEL.get(-1 if ancestor is None else ancestor)
        )
    return codes


def _format_bit_ranges(mask: Sequence[int] | None) -> str | None:
    """Format the set bits of a mask of 64-bit words as ranges, such as "0-19,40-59"."""
    bits = [64 * i + bit for i, word in enumerate(mask or ()) for bit in range(64) if word >> bit & 1]
    runs = [[bit for _, bit in run] for _, run in groupby(enumerate(bits), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or None


def get_affinity(gpu: NvidiaGpu) -> tuple[str | None, str | None]:
    """Return the CPUs and NUMA nodes nearest to `gpu`, such as "0-19,40-59" and "0"."""
    nodes = gpu.query_field("MemoryAffinity", 1, pynvml.NVML_AFFINITY_SCOPE_NODE)[0]
    cores = gpu.query_field("CpuAffinity", _CPU_MASK_WORD_COUNT)[0]
    return _format_bit_ranges(cores), _format_bit_ranges(nodes)


def query_topology_matrix() -> QueryResult:
    """Return the output of `nvidia-smi topo -m`, or None and the reason for the failure."""
    return run_command(["nvidia-smi", "topo", "-m"], _SMI_TIMEOUT_S)
