"""Describes the whole machine: its hardware, versions and torch's environment variables."""

from __future__ import annotations

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from wincore_nb import hardware
from wincore_nb._torch.environment_variables import TorchVariable, list_torch_variables
from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.hardware import host, nvidia, torch_build, webgpu_adapters
from wincore_nb.hardware.webgpu_adapters import WebGpuAdapter
from wincore_nb.results.formatting import format_count, format_size, format_version
from wincore_nb.results.result import Cell, Result, ResultView, Table, create_cell
from wincore_nb.spec.gpus import GpuList, append_unusable_gpus, list_known_gpus


@dataclass(frozen=True)
class SystemSpec(Result):
    """This machine's hardware and software versions.

    Attributes:
        logical_threads: The logical cores that this process may use.
        physical_cores: The physical cores of the whole machine.
        ram_bytes: Total RAM, within the container's limit.
        cuda: The CUDA version that torch was built for.
        driver_cuda: The newest CUDA version that the driver supports.
        adapters: The WebGPU adapters. If there are none, `no_adapters_reason` says why.
        variables: The environment variables that are set and concern torch's precision, memory or launches.
    """

    os: str
    python: str
    cpu_name: str | None
    logical_threads: int
    physical_cores: int | None
    ram_bytes: int
    free_ram_bytes: int
    torch: str
    cuda: str | None
    cudnn: str | None
    driver: str | None
    driver_cuda: str | None
    gpus: GpuList
    adapters: list[WebGpuAdapter]
    no_adapters_reason: str
    variables: list[TorchVariable]

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        return [
            {**vars(self), **{name: len(getattr(self, name)) for name in ("gpus", "adapters", "variables")}}
        ]

    def build_view(self) -> ResultView:
        figures = [
            (str(self.logical_threads), "usable threads"),
            (format_size(self.ram_bytes), "RAM"),
            (str(sum(gpu.device is not None for gpu in self.gpus)), "GPUs for torch"),
        ]
        cores = format_count(self.physical_cores, "physical core") if self.physical_cores else None
        driver = self.driver and f"{self.driver}, which supports CUDA up to {self.driver_cuda}"
        rows: list[list[str | Cell]] = [
            ["System", self.os],
            ["CPU", create_cell(", ".join(filter(None, [self.cpu_name, cores])) or None)],
            ["RAM", f"{format_size(self.free_ram_bytes)} free of {format_size(self.ram_bytes)}"],
            ["Python", self.python],
            ["torch", self.torch],
            ["CUDA", create_cell(self.cuda, "this torch is not built for CUDA")],
            ["cuDNN", create_cell(self.cudnn, "this torch has no cuDNN")],
            ["NVIDIA driver", create_cell(driver, "no NVIDIA driver responded")],
        ]
        gpus = self.gpus.build_view()
        variable_rows = [
            [
                each.name,
                each.value,
                each.effect if each.state in ("active", "default") else f"{each.state}: {each.effect}",
            ]
            for each in self.variables
        ]
        tables = [
            Table((), rows),
            *gpus.tables,
            webgpu_adapters.build_adapter_table(self.adapters),
            Table(("Variable", "Value", "Effect"), variable_rows, "Environment variables"),
        ]
        return ResultView(
            "This machine", figures, tables=tables, notes=[*gpus.notes, *self._list_webgpu_notes()]
        )

    def _list_webgpu_notes(self) -> list[str]:
        if self.no_adapters_reason == webgpu_adapters.NOT_INSTALLED_REASON:
            return [f"To list GPUs of every vendor through WebGPU, run: {format_pip_command('install wgpu')}"]
        return [] if self.adapters else [f"No WebGPU adapter was found ({self.no_adapters_reason})."]


def get_system_spec() -> SystemSpec:
    """Describe this machine.

    Returns:
        Its operating system, CPU, RAM, GPUs and WebGPU adapters, the Python, torch, CUDA, cuDNN and driver
        versions, and torch's environment variables.
    """
    with ThreadPoolExecutor(1) as pool:
        adapters_future = pool.submit(webgpu_adapters.list_webgpu_adapters)
        gpus = list_known_gpus()
        build = torch_build.get_torch_build()
        cudnn = torch_build.get_cudnn_version()
        driver, driver_cuda = nvidia.get_driver_versions()
    adapters, no_adapters_reason = adapters_future.result()
    used_bytes, total_bytes = hardware.get_ram_bytes()
    return SystemSpec(
        os=f"{platform.system()} {platform.release()}{' (WSL)' * host.is_wsl()}, {platform.machine()}",
        python=platform.python_version(),
        cpu_name=host.get_cpu_name(),
        logical_threads=hardware.count_usable_cores(),
        physical_cores=host.count_physical_cores(),
        ram_bytes=total_bytes,
        free_ram_bytes=total_bytes - used_bytes,
        torch=build.version,
        cuda=build.cuda,
        cudnn=cudnn,
        driver=driver,
        driver_cuda=format_version(driver_cuda),
        gpus=append_unusable_gpus(gpus, adapters),
        adapters=adapters,
        no_adapters_reason=no_adapters_reason,
        variables=list_torch_variables(os.environ),
    )
