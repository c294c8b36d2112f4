"""The text and tables of this package's results. Importing this module must not load torch."""

from __future__ import annotations

from collections.abc import Sequence

from wincore_nb.multigpu.balance import BalanceReport
from wincore_nb.multigpu.cell_result import UNREFERENCED_WEIGHTS_VARIABLE, CellResult
from wincore_nb.multigpu.collective_report import CollectiveMeasurement, CollectiveReport, get_bus_factor
from wincore_nb.multigpu.plan_result import DistributedPlan
from wincore_nb.multigpu.pool import DeviceChoice, DevicePool
from wincore_nb.multigpu.scaling import ALGORITHMS, LinkModel, ScalingPrediction
from wincore_nb.multigpu.topology import GpuNode, TopologyReport, describe_link_code, get_link_distance
from wincore_nb.results.formatting import (
    DASH,
    format_number,
    format_precise_duration,
    format_size,
    sanitize_text,
)
from wincore_nb.results.result import Cell, Level, Message, ResultView, Table, create_cell, register_view

_PCIE_LEVELS: dict[str, Level] = {
    "PIX": "info",
    "PXB": "info",
    "PHB": "neutral",
    "NODE": "neutral",
    "SOC": "warning",
    "SYS": "warning",
}
_PREDICTED_WORLD_SIZES = (2, 8, 64, 1024)
_MAX_NOT_RETURNED_ROWS = 50


@register_view(BalanceReport)
def build_balance_view(report: BalanceReport) -> ResultView:
    if report.warning:
        message = Message("warning", report.warning)
    elif sum(gpu.free_bytes is not None for gpu in report.gpus) > 1:
        message = Message("good", "The GPUs are balanced.")
    else:
        message = Message("neutral", "There are fewer than two GPUs to compare.")
    rows = [
        [gpu.device, gpu.name or DASH, format_size(gpu.free_bytes), format_size(gpu.total_bytes)]
        for gpu in report.gpus
    ]
    return ResultView("GPU balance", (), [message], [Table(("Device", "Name", "Free", "Total"), rows)])


@register_view(DeviceChoice)
def build_device_choice_view(choice: DeviceChoice) -> ResultView:
    return ResultView(str(choice.device), messages=[Message("info", choice.reason)])


@register_view(DevicePool)
def build_pool_view(pool: DevicePool) -> ResultView:
    rows = [
        [row["device"], f"{row['leases']} of {pool.per_device}", format_size(row["free_bytes"])]
        for row in pool._get_frame_rows()
    ]
    figures = [(pool.strategy, "strategy"), (str(pool.waiting_count), "waiting")]
    return ResultView("Device pool", figures, tables=[Table(("Device", "Leases", "Free"), rows)])


def _build_plan_table(plan: DistributedPlan, title: str = "") -> Table:
    ranks = f"{plan.world_size:,}, on {'one GPU each' if plan.device_type == 'cuda' else 'the CPU'}"
    bucket = f"{plan.bucket_cap_mb} MB, {'from the links' if plan.measured else 'the default'}"
    return Table((), [["Backend", plan.backend], ["Ranks", ranks], ["Gradient bucket", bucket]], title)


def _build_plan_figures(plan: DistributedPlan) -> list[tuple[str, str]]:
    label = f"{'GPU' if plan.device_type == 'cuda' else 'CPU'} rank{'s' * (plan.world_size > 1)}"
    return [(str(plan.world_size), label), (plan.backend, "backend")]


@register_view(DistributedPlan)
def build_plan_view(plan: DistributedPlan) -> ResultView:
    return ResultView("DDP plan", (), [Message("info", plan.reason)], [_build_plan_table(plan)])


def _get_link_level(code: str) -> Level:
    return _PCIE_LEVELS.get(code, "good")


def build_ddp_advice(report: TopologyReport) -> Message:
    """Explain how the topology limits DDP, and suggest a better-connected subset of GPUs if there is one."""
    if (slowest := report.find_slowest_link()) is None:
        texts = {0: "There is no NVIDIA GPU.", 1: "There is one GPU, so DDP uses no link."}
        return Message("neutral", texts.get(report.gpu_count, "The links are not measured."))
    if (distance := get_link_distance(slowest.code)) < 0:
        is_direct = all(get_link_distance(link.code) < 0 for link in report.links)
        extent = "every pair of GPUs" if is_direct else "all the GPUs, some through other GPUs"
        return Message("good", f"NVLink connects {extent}, so DDP's gradient all-reduce should be fast.")
    level = _get_link_level(slowest.code)
    text = f"DDP on all {report.gpu_count} GPUs is limited by its slowest link: {slowest.label}."
    faster_groups = [group for group in report.find_connected_groups(distance - 1) if len(group) > 1]
    if not faster_groups:
        return Message(level, f"{text} Larger batches or gradient accumulation need fewer all-reduces.")
    subsets = " or ".join(",".join(map(str, group)) for group in faster_groups)
    largest_group = max(faster_groups, key=len)
    largest_subset = ",".join(map(str, largest_group))
    code = f"%env CUDA_DEVICE_ORDER=PCI_BUS_ID\n%env CUDA_VISIBLE_DEVICES={largest_subset}"
    return Message(
        level, f"{text} For a smaller job, select GPUs {subsets} before CUDA is initialized:", code
    )


def _build_link_matrix(report: TopologyReport) -> Table:
    codes = {frozenset((link.gpu_a, link.gpu_b)): link.code for link in report.links}

    def build_cell(a: GpuNode, b: GpuNode) -> Cell:
        code = codes.get(frozenset((a.index, b.index)))
        return Cell(code, describe_link_code(code), _get_link_level(code)) if code else Cell("·", "same GPU")

    rows = [[Cell(f"GPU {a.index}"), *(build_cell(a, b) for b in report.gpus)] for a in report.gpus if codes]
    return Table(["", *(f"GPU {gpu.index}" for gpu in report.gpus)], rows, "Links")


def _format_nearest_nics(gpu: GpuNode) -> str:
    if not gpu.nics:
        return ""
    nearest_code = min(gpu.nics.values(), key=get_link_distance)
    names = ", ".join(name for name, code in gpu.nics.items() if code == nearest_code)
    return sanitize_text(f"{names} ({nearest_code})", 120)


def _build_free_memory_cell(gpu: GpuNode) -> Cell | None:
    if gpu.free_bytes is None or not gpu.total_bytes:
        return None
    text = f"{format_size(gpu.free_bytes)} of {format_size(gpu.total_bytes)}"
    return Cell(text, fraction=gpu.free_bytes / gpu.total_bytes)


def _build_gpu_table(gpus: Sequence[GpuNode]) -> Table:
    """Build a table with only the columns that have a value for some GPU."""
    columns: dict[str, list[str | Cell | None]] = {
        "GPU": [str(gpu.index) for gpu in gpus],
        "torch": [gpu.device for gpu in gpus],
        "Name": [gpu.name for gpu in gpus],
        "Free VRAM": [_build_free_memory_cell(gpu) for gpu in gpus],
        "CPU affinity": [gpu.cpu_affinity for gpu in gpus],
        "NUMA node": [gpu.numa_affinity for gpu in gpus],
        "Nearest NIC": [_format_nearest_nics(gpu) for gpu in gpus],
    }
    visible = {
        name: [cell or create_cell(None) for cell in cells] for name, cells in columns.items() if any(cells)
    }
    return Table(list(visible), list(zip(*visible.values(), strict=True)), "GPUs")


@register_view(TopologyReport)
def build_topology_view(report: TopologyReport) -> ResultView:
    messages = [build_ddp_advice(report), *([Message("warning", report.warning)] if report.warning else [])]
    codes = {link.code for link in report.links} | {code for gpu in report.gpus for code in gpu.nics.values()}
    legend: list[list[str | Cell]] = [
        [Cell(code, level=_get_link_level(code)), describe_link_code(code)]
        for code in sorted(codes, key=get_link_distance)
    ]
    tables = [_build_link_matrix(report), Table((), legend), _build_gpu_table(report.gpus)]
    notes = [report.note]
    if report.plan:
        tables.append(_build_plan_table(report.plan, "DDP plan"))
        notes.insert(0, report.plan.reason)
    return ResultView("GPU topology", (), messages, tables, notes)


def _format_bandwidth(bytes_per_s: float) -> str:
    return format_number(bytes_per_s / 1e9, " GB/s")


def _build_timing_table(report: CollectiveReport) -> Table:
    by_collective: dict[str, list[CollectiveMeasurement]] = {}
    for measurement in report.measurements:
        by_collective.setdefault(measurement.collective, []).append(measurement)
    rows: list[list[str | Cell]] = []
    for name, measurements in by_collective.items():
        times: list[str | Cell] = [
            format_precise_duration(item.seconds) if item.is_correct else Cell("incorrect", level="critical")
            for item in measurements
        ]
        bytes_per_s = measurements[-1].bytes_per_s
        bus_bytes_per_s = bytes_per_s * get_bus_factor(name, report.plan.world_size)
        rows.append([name, *times, _format_bandwidth(bytes_per_s), _format_bandwidth(bus_bytes_per_s)])
    sizes = [format_size(item.size_bytes) for item in next(iter(by_collective.values()), ())]
    return Table(
        ["Collective", *sizes, "Algorithm", "Bus"], rows, "Measured; bandwidths are at the largest size"
    )


def _build_algorithm_table(link: LinkModel, size_bytes: int) -> Table:
    rows = []
    for world_size in _PREDICTED_WORLD_SIZES:
        times_s = [link.estimate_all_reduce_s(size_bytes, world_size, name) for name in ALGORITHMS]
        rows.append([f"{world_size:,}", *map(format_precise_duration, times_s)])
    title = (
        f"Predicted: an all-reduce of {format_size(size_bytes)}, if every link were like the measured ones"
    )
    return Table(["Ranks", *map(str.capitalize, ALGORITHMS)], rows, title)


@register_view(CollectiveReport)
def build_collectives_view(report: CollectiveReport) -> ResultView:
    plan, tables = report.plan, [_build_timing_table(report)]
    figures = _build_plan_figures(plan)
    if names := ", ".join(sorted({item.collective for item in report.measurements if not item.is_correct})):
        text = f"Incorrect results from {names}. Do not train on these links; try NCCL_P2P_DISABLE=1."
        messages = [Message("critical", text)]
    else:
        messages = [Message("good", "Every collective that ran gave the correct result.")]
    if report.unsupported:
        messages.append(
            Message("info", f"{plan.backend} does not support {', '.join(report.unsupported)} here.")
        )
    if plan.world_size == 1:
        messages.append(Message("info", "A single rank transfers no data, so these times measure no link."))
    if link := report.link:
        figures.append((format_precise_duration(link.latency_s), "latency"))
        figures.append((_format_bandwidth(link.bytes_per_s), "bandwidth"))
        tables.append(_build_algorithm_table(link, plan.bucket_cap_mb * 2**20))
    return ResultView("Collectives", figures, messages, tables)


@register_view(ScalingPrediction)
def build_scaling_view(prediction: ScalingPrediction) -> ResultView:
    overlap = "overlaps the backward pass" if prediction.overlaps_backward else "uses the cores that compute"
    text = (
        "This is a prediction, not a measurement. It assumes a constant batch size per rank, links like the "
        f"measured ones, no straggler, and an all-reduce that {overlap}. Links between machines are usually "
        "slower."
    )
    rows: list[list[str | Cell]] = [
        [
            f"{point.ranks:,}",
            *map(format_precise_duration, (point.step_s, point.exchange_s)),
            f"{point.speedup:,.1f}×",
            Cell(f"{point.efficiency:.0%}", fraction=point.efficiency),
            point.algorithm,
        ]
        for point in prediction.points
    ]
    figures = [
        (format_size(prediction.gradient_bytes), "of gradients"),
        (format_precise_duration(prediction.step_s), "per step on one rank"),
    ]
    table = Table(["Ranks", "Step", "All-reduce", "Throughput", "Efficiency", "Algorithm"], rows)
    return ResultView("Predicted scaling", figures, [Message("info", text)], [table])


@register_view(CellResult)
def build_cell_view(result: CellResult) -> ResultView:
    messages = []
    if not result.has_result:
        messages.append(Message("warning", "Rank 0 returned no result, so every variable is unchanged."))
    if result.weights_differ:
        text = (
            "The ranks ended with different weights, and only rank 0's were returned. "
            "To synchronize gradients:"
        )
        messages.append(Message("warning", text, "model = DistributedDataParallel(model)"))
    if UNREFERENCED_WEIGHTS_VARIABLE in result.returned:
        text = f"No variable referred to some trained weights. They are in {UNREFERENCED_WEIGHTS_VARIABLE}."
        messages.append(Message("info", text))
    groups = {"Updated in place": result.updated, "Assigned": result.returned, "Deleted": result.deleted}
    rows: list[list[str | Cell]] = [
        [label, sanitize_text(", ".join(names))] for label, names in groups.items() if names
    ]
    warning_label = Cell("Not returned", level="warning")
    for path, reason in list(result.not_returned.items())[:_MAX_NOT_RETURNED_ROWS]:
        rows.append([warning_label, sanitize_text(f"{path}: {reason}", 300)])
    if (omitted_count := len(result.not_returned) - _MAX_NOT_RETURNED_ROWS) > 0:
        rows.append([warning_label, f"{omitted_count:,} more"])
    notes = ["No variable changed."] if result.has_result and not rows else []
    return ResultView(
        "Changes from rank 0", _build_plan_figures(result.plan), messages, [Table((), rows)], notes
    )
