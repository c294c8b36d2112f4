"""Detects this machine's GPU topology through NVML, with `nvidia-smi topo -m` as the fallback."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from wincore_nb import hardware
from wincore_nb.hardware import links
from wincore_nb.multigpu.balance import check_gpu_balance
from wincore_nb.multigpu.topology import GpuNode, Link, TopologyReport
from wincore_nb.multigpu.topology_parser import parse_topology

_RDMA_DEVICE_DIRECTORY = Path("/sys/class/infiniband")


def _query_nvidia_smi() -> tuple[TopologyReport | None, str]:
    """Return the topology that nvidia-smi prints, or None and the reason."""
    text, reason = links.query_topology_matrix()
    try:
        return (None, reason) if text is None else (replace(parse_topology(text), plan=None), "")
    except ValueError as error:
        return None, str(error).partition(". ")[0]


def detect_topology() -> TopologyReport:
    """Detect the links between all NVIDIA GPUs, including those that are not visible to torch.

    Returns:
        The topology, with nvidia-smi's GPU indices. If the links cannot be detected, `measured` is False
        and `note` has the reason.
    """
    gpus, nvml_error = hardware.list_nvidia_gpus()
    codes = links.get_link_codes(gpus)
    has_all_links = bool(gpus) and all(codes.values())
    has_rdma_devices = any(_RDMA_DEVICE_DIRECTORY.glob("*"))  # only nvidia-smi reports network adapters
    smi_report, smi_error = (None, "") if has_all_links and not has_rdma_devices else _query_nvidia_smi()
    smi_nodes = {node.index: node for node in smi_report.gpus} if smi_report else {}
    torch_devices = {entry.gpu.uuid: entry.device for entry in hardware.list_gpus()[0]}
    nodes = []
    for gpu in gpus:
        cpu_affinity, numa_affinity = links.get_affinity(gpu)
        sample = gpu.read()
        smi_node = smi_nodes.get(gpu.index, GpuNode(gpu.index))
        nodes.append(
            GpuNode(
                gpu.index,
                cpu_affinity or smi_node.cpu_affinity,
                numa_affinity or smi_node.numa_affinity,
                smi_node.nics,
                gpu.name,
                torch_devices.get(gpu.uuid),
                sample.free_bytes,
                sample.total_bytes,
            )
        )
    warning = check_gpu_balance().warning
    if has_all_links:
        nvml_links = [Link(a, b, code) for (a, b), code in codes.items() if code]
        return TopologyReport(nodes, nvml_links, True, "Measured through NVML.", warning)
    if smi_report:
        nodes = nodes if len(nodes) == smi_report.gpu_count else smi_report.gpus
        return replace(smi_report, gpus=nodes, note="Measured by nvidia-smi topo -m.", warning=warning)
    note = (
        f"Not measured: {nvml_error or 'NVML does not report every link'}. nvidia-smi topo -m: {smi_error}."
    )
    return TopologyReport(nodes, [], False, note, warning)
