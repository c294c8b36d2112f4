"""The registry of checks, and the report of their results."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from wincore_nb.doctor import gpu_checks, host_checks, variable_checks
from wincore_nb.doctor.check_outcome import CheckOutcome, CheckStatus
from wincore_nb.doctor.environment_info import EnvironmentInfo, collect_environment_info
from wincore_nb.hardware.webgpu_adapters import WebGpuAdapter
from wincore_nb.results.result import Result

# Each entry is the id, the display name and the function. The ids are public: `report[id]` and the JSON.
_CHECKS: tuple[tuple[str, str, Callable[[EnvironmentInfo], CheckOutcome | None]], ...] = (
    ("torch_build", "torch build", gpu_checks.check_torch_build),
    ("driver", "NVIDIA driver", gpu_checks.check_driver),
    ("visible_gpus", "Visible GPUs", gpu_checks.check_visible_gpus),
    ("unusable_gpus", "Other GPUs", gpu_checks.check_unusable_gpus),
    ("architecture", "GPU architecture", gpu_checks.check_architecture),
    ("kernel_launch", "Kernel launch", gpu_checks.check_kernel_launch),
    ("bfloat16", "bfloat16", gpu_checks.check_bfloat16),
    ("pcie_link", "PCIe link", gpu_checks.check_pcie_link),
    ("watchdog", "GPU watchdog", gpu_checks.check_watchdog),
    ("webgpu", "WebGPU", gpu_checks.check_webgpu),
    ("triton", "Triton", gpu_checks.check_triton),
    ("compiler", "C++ compiler", host_checks.check_compiler),
    ("pip", "pip", host_checks.check_pip),
    ("shared_memory", "Shared memory", host_checks.check_shared_memory),
    ("page_file", "Page file", host_checks.check_page_file),
    ("synced_folder", "Working directory", host_checks.check_working_directory),
    ("launch_blocking", "CUDA_LAUNCH_BLOCKING", variable_checks.check_launch_blocking),
    ("tf32_override", "TF32 override", variable_checks.check_tf32_override),
    ("memory_fraction", "Memory fraction", variable_checks.check_memory_fraction),
    ("widgets", "Widgets", host_checks.check_widgets),
    ("widget_buttons", "Pause and Stop", host_checks.check_widget_buttons),
    ("tracebacks", "Tracebacks", host_checks.check_tracebacks),
)


@dataclass(frozen=True)
class DoctorCheck:
    """The result of one check.

    Attributes:
        id: A stable identifier, such as "driver".
        name: The display name.
        status: "pass", "info", "warning" or "critical". "info" limits some features, and is not a
            failure.
        message: What the check found.
        fix: The remedy, or "".
        command: A command or code that applies the remedy, or "".
    """

    id: str
    name: str
    status: CheckStatus
    message: str
    fix: str
    command: str


@dataclass(frozen=True)
class DoctorReport(Result):
    """The results of the checks that apply to this machine. `report[id]` returns one of them.

    `adapters` lists the WebGPU adapters.
    """

    checks: list[DoctorCheck]
    adapters: list[WebGpuAdapter] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no check has the status "warning" or "critical"."""
        return all(check.status in ("pass", "info") for check in self.checks)

    def __getitem__(self, check_id: str) -> DoctorCheck:
        return {check.id: check for check in self.checks}[check_id]

    def to_json(self) -> str:
        """Serialize the report.

        Returns:
            A JSON object with `ok` and the lists `checks` and `adapters`.
        """
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)

    def _get_frame_rows(self) -> list[DoctorCheck]:
        return self.checks


def run_checks(info: EnvironmentInfo) -> DoctorReport:
    """Evaluate every check on `info`, and omit those that do not apply."""
    results = ((check_id, name, check(info)) for check_id, name, check in _CHECKS)
    return DoctorReport(
        [DoctorCheck(check_id, name, *result) for check_id, name, result in results if result],
        info.webgpu_adapters,
    )


def check_environment(full: bool = False, *, widget_loaded: bool | None = None) -> DoctorReport:
    """Check torch, the driver, the GPUs, the host and Jupyter.

    Args:
        full: Also run a kernel on each GPU in a fresh process, which takes as long as importing torch,
            and list the WebGPU adapters again instead of reading the cached list.
        widget_loaded: Whether the notebook's page loaded a test widget; `%doctor` measures and passes it.
            With None, only the installed extensions are checked.

    Returns:
        The result of each check that applies to this machine.
    """
    return run_checks(collect_environment_info(full, widget_loaded))
