"""Runs the benchmark in a fresh process, and builds the result from that process's events.

A separate process leaves the caller's random number generators, flags, allocator and library caches
unchanged. It can also be killed when a library hangs, and a faulty GPU cannot crash the notebook's kernel.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from wincore_nb import hardware
from wincore_nb._subprocess.launcher import SubprocessLauncher
from wincore_nb.bench.messages import BenchMessageName, WorkerEventKind, WorkerRequest
from wincore_nb.bench.report import Benchmark
from wincore_nb.bench.schema import GROUPS, Crossover, Device, Measurement
from wincore_nb.bench.sensor_sampler import SensorSampler
from wincore_nb.hardware.webgpu_adapters import is_webgpu_name, require_wgpu
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.results.progress import create_progress_bar

if TYPE_CHECKING:
    import torch

_WORKER_CODE = "from wincore_nb.bench.worker import main; main()"
_POLL_INTERVAL_S = 0.1
_SHUTDOWN_S = 1.0  # the part of the budget that is reserved for ending the worker
_MAX_BUDGET_S = 3600
# These would substitute one precision for another, or make every kernel launch synchronous.
_EXCLUDED_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING")


def run(
    device: torch.device | str | int | None = None,
    only: str | Iterable[str] | None = None,
    *,
    quick: bool = False,
    budget_s: float = 30.0,
    memory_bytes: int | None = None,
    progress: bool = True,
) -> Benchmark:
    """Check that a device computes correct results, and measure its speed.

    Args:
        device: A torch device, or "webgpu" or "webgpu:N" for a WebGPU adapter. The default is the current
            GPU, or else the CPU.
        only: Names from `GROUPS`, as an iterable or a comma-separated string. The default is all.
        quick: Use only the smallest sizes, which checks correctness but does not find peak speeds.
        budget_s: The time limit for the whole call, from 2 to 3,600 seconds.
        memory_bytes: The maximum device memory to use, 4 GiB by default. At most half of the free memory
            is used.
        progress: Whether to show a progress bar.

    Returns:
        The measurements and the verdict.

    Raises:
        ValueError: An argument is out of range, or `device` does not exist.
        ImportError: `device` is a WebGPU adapter, and wgpu is not installed.
        TimeoutError: torch and the device did not start within `budget_s`.
        ChildProcessError: The worker process crashed before it initialized the device.
    """
    start_time = monotonic()
    if not 2 * _SHUTDOWN_S <= budget_s <= _MAX_BUDGET_S:
        raise ValueError(f"budget_s must be from 2 to {_MAX_BUDGET_S:,} seconds, got {budget_s}.")
    device_name = _resolve_device_name(device)
    if is_webgpu_name(device_name):
        require_wgpu()
    request = WorkerRequest(
        device_name,
        _parse_groups(only),
        quick,
        _resolve_memory_limit(memory_bytes, device_name),
        thread_count=sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None,
        deadline=start_time + budget_s - _SHUTDOWN_S,
    )
    builder = _BenchmarkBuilder()
    with (
        create_progress_bar("Benchmark", len(request.groups), "steps", progress) as bar,
        SubprocessLauncher[BenchMessageName](kill_timeout_s=_SHUTDOWN_S / 2) as launcher,
    ):
        worker = _start_worker(launcher, request)
        while True:
            exit_status = worker.poll()
            if events := launcher.channel.read_stream("events", builder.event_count):
                for event in events:
                    builder.add_event(*event)
                if builder.planned_count not in (0, bar.total):
                    bar.reset(builder.planned_count)
                bar.n = builder.started_count
                bar.set_postfix_str(builder.running_case or "")
            exit_status = 0 if builder.is_finished else exit_status
            if exit_status is not None or monotonic() > request.deadline:
                break
            builder.sensor_sampler.record_sample(
                full_load=(builder.running_case or "").startswith("sustained")
            )
            sleep(_POLL_INTERVAL_S)
        output = launcher.channel.get_log_path(0).read_text("utf-8", "replace")
    return builder.build_benchmark(exit_status, output, quick, monotonic() - start_time)


def _resolve_device_name(device: torch.device | str | int | None) -> str | None:
    """Return a name that means the same device in the worker, which has no current CUDA device."""
    cuda = hardware.get_initialized_cuda()
    if cuda and str(device) in ("None", "cuda"):
        return f"cuda:{cuda.current_device()}"
    return None if device is None else f"cuda:{device}" if str(device).isdecimal() else str(device)


def _parse_groups(only: str | Iterable[str] | None) -> tuple[str, ...]:
    groups = tuple(
        GROUPS if only is None else only.replace(",", " ").split() if isinstance(only, str) else only
    )
    if not groups or not all(group in GROUPS for group in groups):
        raise ValueError(f"The groups in `only` must be some of: {', '.join(GROUPS)}. Got {only!r}.")
    return groups


def _resolve_memory_limit(memory_bytes: int | None, device_name: str | None) -> int | None:
    """Return `memory_bytes`, or else what remains of the caller's per-process memory fraction."""
    if memory_bytes is not None:
        if not 2**20 <= memory_bytes < 2**60:
            raise ValueError(f"memory_bytes must be 1 MiB or more, such as 2**30, got {memory_bytes}.")
        return int(memory_bytes)
    cuda = hardware.get_initialized_cuda()
    is_visible_gpu = cuda and device_name in [f"cuda:{index}" for index in range(cuda.device_count())]
    if is_visible_gpu and (fraction := cuda.get_per_process_memory_fraction(device_name)) < 1:
        limit_bytes = fraction * cuda.get_device_properties(device_name).total_memory
        return max(0, int(limit_bytes - cuda.memory_reserved(device_name)))
    return None


def _start_worker(
    launcher: SubprocessLauncher[BenchMessageName], request: WorkerRequest
) -> subprocess.Popen[bytes]:
    launcher.channel.send_message("request", content=request)
    environment = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
    environment["PYTHON_COLORS"] = "0"  # the log is searched for an exception
    return launcher.start_process(_WORKER_CODE, environment, ["-W", "ignore"], launcher.channel.directory)


class _BenchmarkBuilder:
    """Accumulates the worker's events into a `Benchmark`."""

    def __init__(self) -> None:
        self.sensor_sampler = SensorSampler()
        self.event_count = self.planned_count = self.started_count = 0
        self.running_case: str | None = None
        self.is_finished = False
        self._measurements: dict[str, Measurement] = {}
        self._device: Device | None = None
        self._crossovers: list[Crossover] = []
        self._rates: list[tuple[float, float]] = []
        self._contention_warning: str | None = None

    def add_event(self, kind: WorkerEventKind, content: Any) -> None:
        self.event_count += 1
        match kind:
            case "invalid_device":
                raise ValueError(content)
            case "planned":
                device, rows, self.planned_count = content
                self._device = device
                self._measurements = {row.name: row for row in rows}
                self.sensor_sampler.select_device(device)
            case "started":
                self.running_case, self.started_count = content, self.started_count + 1
            case "measured":
                self._measurements[content.name] = content
            case "crossover":
                self._crossovers += [content] if content.races else []
            case "crossovers_finished":
                del self._measurements[content]
            case "rates":
                self._rates = content
            case "disturbance":
                self._contention_warning = content
            case "finished":
                self.is_finished = True

    def build_benchmark(
        self, exit_status: int | None, output: str, quick: bool, elapsed_s: float
    ) -> Benchmark:
        """Build the result, marking the cases that a crash or the deadline prevented.

        Args:
            exit_status: The worker's exit status, or None if it reached the deadline.
            output: The worker's stdout and stderr.
            quick: The argument of `run`.
            elapsed_s: The duration of the run.
        """
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.M)
        cause = sanitize_text(errors[-1], 200) if errors else f"it crashed with status {exit_status}"
        if self._device is None:
            if exit_status is None:
                raise TimeoutError("torch and the device did not start within the budget. Increase budget_s.")
            raise ChildProcessError(
                f"The device did not start in a new process (run %doctor to diagnose it). Cause: {cause}"
            )
        measurements = self._measurements.values()
        pending = [row.name for row in measurements if row.status == "skipped" and row.reason is None]
        crashed_case = (self.running_case or next(iter(pending), None)) if exit_status else None
        rows = []
        for row in measurements:
            if row.name == crashed_case and row.status not in ("wrong", "failed"):
                row = Measurement(row.name, row.group, row.unit, "failed", cause)
            elif row.name in pending:
                row = replace(row, reason="an earlier test crashed" if exit_status else "out of time")
            rows.append(row)
        return Benchmark(
            self._device,
            datetime.now().astimezone().isoformat(timespec="seconds"),
            elapsed_s,
            rows,
            self._crossovers,
            self._rates,
            self.sensor_sampler.summarize_samples(),
            quick,
            self._contention_warning,
        )
