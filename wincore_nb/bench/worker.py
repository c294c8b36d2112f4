"""The benchmark's worker process. It sends each measurement at once, so that a crash loses only one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from time import monotonic

import torch

from wincore_nb import hardware
from wincore_nb._subprocess.file_channel import FileChannel
from wincore_nb._subprocess.launcher import open_parent_channel
from wincore_nb.bench import (
    array_cases,
    crossover,
    dense_cases,
    devices,
    measurement,
    solver_cases,
    stress_test,
    transfer_cases,
    webgpu_cases,
)
from wincore_nb.bench.case import BenchCase
from wincore_nb.bench.messages import BenchMessageName, WorkerEvent, WorkerRequest
from wincore_nb.bench.schema import Device
from wincore_nb.benchmarking.contention import ContentionMonitor
from wincore_nb.benchmarking.timer import measure_wall_time
from wincore_nb.hardware.webgpu_adapters import is_webgpu_name
from wincore_nb.kernels.errors import KernelError
from wincore_nb.kernels.webgpu.device import get_device
from wincore_nb.precision.devices import get_device_capabilities

CASES = [*transfer_cases.CASES, *dense_cases.CASES, *array_cases.CASES, *solver_cases.CASES]
_MAX_GPU_CALL_S, _MAX_CPU_CALL_S = 0.08, 0.02
_MAX_GPU_STRESS_S, _MAX_CPU_STRESS_S, _MIN_STRESS_S = 5.0, 0.5, 0.1
# Each case's weight in the division of the time budget, by group. The default is 1.
_TIME_WEIGHTS = {"memory": 3, "gemm": 3, "solvers": 2, "sustained": 10, "crossover": 4}
_CONTENTION_INTERVAL_S = 2.0
_DEADLINE_MARGIN_S = 1.0
_MIN_CASE_BUDGET_S = 0.03
_CROSSOVER = replace(
    crossover.CASES[0],
    name="crossover",
    group="crossover",
    get_unsupported_reason=transfer_cases.require_accelerator,
)
_SINGLE_PASS_GROUPS = ("sustained", "crossover")


def run_cases(
    request: WorkerRequest, budget: measurement.ResourceBudget, cases: list[BenchCase]
) -> Iterator[WorkerEvent]:
    """Run `cases` in two passes, so that a slow start reduces the sizes but skips no case.

    The first pass checks each case at its smallest size, which also loads its library. The second divides
    the remaining time among the correct cases.
    """
    second_pass = []
    for case in cases:
        if request.quick or case.group not in _SINGLE_PASS_GROUPS:
            for kind, content in _run_case(case, replace(budget, case_budget_s=0.0)):
                second_pass += [case] if kind == "measured" and content.status == "right" else []
                yield kind, content
        else:
            second_pass.append(case)
    if request.quick:
        return
    if budget.device.type != "cpu" and budget.memory_bytes > 2**25:
        _warm_up_gpu(budget.device)
    weights = [_TIME_WEIGHTS.get(case.group, 1) for case in second_pass]
    for index, case in enumerate(second_pass):
        budget_s = (
            (request.deadline - _DEADLINE_MARGIN_S - monotonic()) * weights[index] / sum(weights[index:])
        )
        if budget_s > _MIN_CASE_BUDGET_S:
            yield from _run_case(case, replace(budget, case_budget_s=budget_s))


def _run_case(case: BenchCase, budget: measurement.ResourceBudget) -> Iterator[WorkerEvent]:
    yield "started", case.name
    try:
        if case.group == "crossover":
            yield from _measure_crossovers(budget, monotonic() + budget.case_budget_s)
        elif case.group == "sustained":
            max_duration_s = _MAX_CPU_STRESS_S if budget.device.type == "cpu" else _MAX_GPU_STRESS_S
            duration_s = max(_MIN_STRESS_S, min(max_duration_s, 0.7 * budget.case_budget_s))
            sizing_budget = replace(budget, case_budget_s=0.2 * budget.case_budget_s)
            result, rates = stress_test.run_stress_test(case, sizing_budget, duration_s)
            yield "rates", rates
            yield "measured", result
        else:
            yield "measured", measurement.measure_case(case, budget)
    except Exception as error:  # each vendor's library raises its own exception types
        yield "measured", measurement.convert_error(case, error)
    if budget.device.type == "cuda":
        torch.cuda.synchronize(budget.device)  # raises if the case broke the context, which ends the run
        torch.cuda.empty_cache()


def _measure_crossovers(budget: measurement.ResourceBudget, deadline: float) -> Iterator[WorkerEvent]:
    measurement.set_precision_flags(budget.device, tf32=False)
    for index, case in enumerate(crossover.CASES):
        budget_s = (deadline - monotonic()) / (len(crossover.CASES) - index)
        yield "crossover", crossover.measure_crossover(case, budget, monotonic() + budget_s)
    yield "crossovers_finished", _CROSSOVER.name


def _warm_up_gpu(device: torch.device) -> None:
    """Load the GPU briefly, since an idle one has reduced clocks and PCIe link speed."""
    values = torch.zeros(2**22, device=device)
    measure_wall_time(lambda: values.add_(1), device, 0.2)


def _get_max_call_s(request: WorkerRequest, runs_on_cpu: bool) -> float:
    return 0.0 if request.quick else _MAX_CPU_CALL_S if runs_on_cpu else _MAX_GPU_CALL_S


def _plan_torch_run(request: WorkerRequest) -> tuple[Device, measurement.ResourceBudget, list[BenchCase]]:
    """Initialize a torch device, and return its description, its budget and all of its cases."""
    device, capabilities = devices.initialize_device(request.device)
    description = devices.describe_device(device, capabilities, request.memory_bytes)
    memory_bytes = devices.limit_memory(device, description.allowed_bytes)
    max_call_s = _get_max_call_s(request, device.type == "cpu")
    budget = measurement.ResourceBudget(device, capabilities, memory_bytes, max_call_s)
    return description, budget, [*CASES, stress_test.create_stress_case(capabilities), _CROSSOVER]


def _plan_webgpu_run(request: WorkerRequest) -> tuple[Device, measurement.ResourceBudget, list[BenchCase]]:
    """Do the same for a WebGPU adapter. The budget's torch device is the CPU, which holds the references."""
    device = get_device(str(request.device))
    host = transfer_cases.CPU
    cases = webgpu_cases.list_cases(device)
    groups = dict.fromkeys(case.group for case in cases)
    if groups.keys().isdisjoint(request.groups):
        raise ValueError(f"On WebGPU, the groups in `only` must be some of: {', '.join(groups)}.")
    description = devices.describe_webgpu_adapter(device.adapter, request.memory_bytes)
    max_call_s = _get_max_call_s(request, description.is_software)
    capabilities = get_device_capabilities(host)
    return (
        description,
        measurement.ResourceBudget(host, capabilities, description.allowed_bytes, max_call_s),
        cases,
    )


def handle_request(request: WorkerRequest) -> Iterator[WorkerEvent]:
    """Initialize the device, run the requested cases, and yield the events for the launcher."""
    torch.set_num_threads(min(request.thread_count or torch.get_num_threads(), hardware.count_usable_cores()))
    plan_run = _plan_webgpu_run if is_webgpu_name(request.device) else _plan_torch_run
    try:
        description, budget, all_cases = plan_run(request)
    except (ValueError, KernelError) as error:
        yield "invalid_device", str(error)
        return
    cases = [case for case in all_cases if case.group in request.groups]
    rows = [
        measurement.check_requirements(case, budget) or measurement.create_unmeasured(case, "skipped", None)
        for case in cases
    ]
    cases = [case for case, row in zip(cases, rows, strict=True) if row.reason is None]
    pass_count = sum(1 if request.quick or case.group in _SINGLE_PASS_GROUPS else 2 for case in cases)
    yield "planned", (description, rows, pass_count)
    yield from _report_contention(run_cases(request, budget, cases), ContentionMonitor(budget.device))


def _report_contention(events: Iterator[WorkerEvent], monitor: ContentionMonitor) -> Iterator[WorkerEvent]:
    """Add contention events at intervals, so that a run that is killed at its deadline has one too."""
    is_finished = False
    while not is_finished:
        report_time = monotonic() + _CONTENTION_INTERVAL_S
        with monitor.measure_contention():
            for event in events:
                yield event
                if monotonic() >= report_time:
                    break
            else:
                is_finished = True
        yield "disturbance", monitor.warning


def main() -> None:
    channel: FileChannel[BenchMessageName] = open_parent_channel()
    with torch.no_grad():
        for event in handle_request(channel.read_message("request")):
            channel.append_to_stream("events", event)
    # The launcher now kills this process, because unloading the libraries can take seconds.
    channel.append_to_stream("events", ("finished", None))
