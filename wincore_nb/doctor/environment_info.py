"""Collects the data that the checks evaluate. The NVIDIA driver is queried in a subprocess."""

from __future__ import annotations

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import wincore_nb
from wincore_nb import hardware
from wincore_nb._torch.environment_variables import VARIABLE_NAMES
from wincore_nb.doctor import jupyter
from wincore_nb.hardware import subprocess_probe, torch_build, windows
from wincore_nb.hardware.unusable_gpus import UnusableGpu, find_unusable_gpus
from wincore_nb.hardware.webgpu_adapters import WebGpuAdapter, list_webgpu_adapters

_DRIVER_TIMEOUT_S, _KERNEL_TIMEOUT_S = 15.0, 120.0
_PACKAGES = ("triton", "ipywidgets", "anywidget", "plotly", "torchvision", "torchaudio")
# The child gets the parent's import path without the working directory, whose files could shadow modules.
_DRIVER_PROGRAM = (
    "import runpy, sys; sys.path[:] = sys.argv[1:]; runpy.run_module('wincore_nb.hardware', "
    "run_name='__main__')"
)
# A CUDA error's first line names the cause, and the rest is generic debugging advice.
_KERNEL_PROGRAM = """
import sys
sys.path[:] = sys.argv[1:]
try:
    import torch
    torch.cuda.init()
    print([(torch.ones(8, device=i) * 2).sum().item() for i in range(torch.cuda.device_count())])
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}".splitlines()[0])
"""


@dataclass(frozen=True)
class GpuInfo:
    """One NVIDIA GPU, as printed by `python -m wincore_nb.hardware`.

    Attributes:
        usable: Whether torch can use it. If not, `reason` explains why.
        is_wddm: Whether it uses the Windows display driver model, which has a watchdog.
        failure: NVML's error if the GPU has failed.
    """

    label: str
    name: str | None
    usable: bool = True
    reason: str = ""
    capability: tuple[int, int] | None = None
    pcie_width: int | None = None
    max_pcie_width: int | None = None
    is_wddm: bool = False
    failure: str | None = None


@dataclass(frozen=True)
class EnvironmentInfo:
    """The input of every check. Tests construct it to simulate other machines.

    Attributes:
        python: The path of the interpreter.
        torch_cuda: The CUDA version that torch was built for.
        architectures: The GPU architectures that torch was compiled for, such as "sm_90".
        driver_cuda: The newest CUDA version that the driver supports.
        packages: The installed subset of the packages that checks refer to.
        pip: The path of the `pip` on PATH.
        probe_failure: Why the subprocess that queries the driver failed, or "".
        kernel_error: The test kernel's error, "" if it ran, or None if none was launched.
        adapters: The names of the Windows display adapters.
        has_torch_gpu: Whether torch lists an AMD, Intel or Apple GPU.
        unusable_gpus: The GPUs that neither NVML nor torch lists.
        no_webgpu_reason: Why `webgpu_adapters` is empty.
        shm_bytes: The free and total size of /dev/shm.
        commit_bytes: The free and total Windows commit space.
        environment: torch's environment variables, and the ONEDRIVE* ones.
        widget_loaded: Whether the notebook's page loaded a test widget, or None if none was sent.
        missing_extensions: The packages whose JupyterLab extension is missing, or None without
            JupyterLab.
    """

    python: str
    is_windows: bool
    torch: str
    torch_cuda: tuple[int, int] | None
    architectures: list[str]
    gpus: list[GpuInfo]
    driver: str | None
    driver_cuda: tuple[int, int] | None
    packages: set[str]
    working_directory: str
    pip: str | None = None
    pip_matches_python: bool = True
    compiler: str | None = None
    no_gpus_reason: str = ""
    probe_failure: str = ""
    kernel_error: str | None = None
    adapters: list[str] = field(default_factory=list)
    has_torch_gpu: bool = False
    unusable_gpus: list[UnusableGpu] = field(default_factory=list)
    webgpu_adapters: list[WebGpuAdapter] = field(default_factory=list)
    no_webgpu_reason: str = ""
    shm_bytes: tuple[int, int] | None = None
    commit_bytes: tuple[int, int] | None = None
    ram_bytes: int = 0
    watchdog_timeout_s: float | None = None
    environment: dict[str, str] = field(default_factory=dict)
    widget_loaded: bool | None = None
    missing_extensions: list[str] | None = None
    ipykernel: str | None = None
    delivers_events_during_cell: bool = False
    has_garbled_tracebacks: bool = False


def _read_python_shebang(script: str) -> Path | None:
    """Return the Python that the first line of `script` names by its absolute path, if it does."""
    with suppress(OSError), open(script, "rb") as file:
        match = re.fullmatch(rb"#!(/\S*/python[\d.]*)\s*", file.readline(4096))
        return Path(os.fsdecode(match[1])) if match else None
    return None


def _identify_environment(python: Path) -> tuple[Path, Path | None]:
    """Return the interpreter that `python` links to, and its virtual environment if it is in one."""
    prefix = python.parent.parent
    return python.resolve(), prefix.resolve() if (prefix / "pyvenv.cfg").exists() else None


def _is_pip_for_this_python(pip: str) -> bool:
    """Return whether `pip` installs into this interpreter, or True if that cannot be determined.

    The target of a shim (pyenv, Windows app aliases) can be found only by running it.
    """
    if Path(pip).parent in (Path(sys.executable).parent, Path(sys.prefix, "Scripts")):
        return True
    if python := _read_python_shebang(pip):
        return _identify_environment(python) == _identify_environment(Path(sys.executable))
    output, _ = subprocess_probe.run_command([pip, "--version"], 2.0)
    # With `find_spec`, setuptools' import hook would assume that pip is running, which breaks torch.compile.
    spec = PathFinder.find_spec("pip")
    if output is None or " from " not in output:
        return True
    pip_directory = output.partition(" from ")[2].rpartition(" (python")[0]
    return bool(spec and spec.origin and Path(spec.origin).parent.resolve() == Path(pip_directory).resolve())


def _launch_test_kernel(build: torch_build.TorchBuild, full: bool) -> str | None:
    """Return the first line of a test kernel's error, "" on success, or None if no GPU was tested.

    With `full`, a subprocess tests every GPU. Otherwise only this process's existing CUDA contexts are
    tested, which an earlier error may have corrupted.
    """
    if full and (build.cuda or build.hip):
        arguments = ["-I", "-c", _KERNEL_PROGRAM, *_get_import_path()]
        return subprocess_probe.run_python_probe(arguments, _KERNEL_TIMEOUT_S)[1]
    cuda = hardware.get_initialized_cuda()
    used_indices = [i for i in range(cuda.device_count()) if cuda.memory_reserved(i)] if cuda else []
    try:
        for index in used_indices:
            sys.modules["torch"].ones(8, device=index).mul_(2)
            cuda.current_stream(index).query()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return "" if used_indices else None


def _get_import_path() -> list[str]:
    paths = [path for path in sys.path if path not in ("", os.getcwd())]
    if (package_parent := str(Path(wincore_nb.__file__).parents[1])) not in paths:
        # After the standard library, but before any other installed copy of this package.
        index = next((i for i, path in enumerate(paths) if path.endswith("-packages")), len(paths))
        paths.insert(index, package_parent)
    return paths


def _to_version_tuple(values: Any) -> tuple[int, int] | None:
    return (int(values[0]), int(values[1])) if values else None


def collect_environment_info(full: bool, widget_loaded: bool | None = None) -> EnvironmentInfo:
    """Inspect this machine. The arguments are those of `check_environment`."""
    pip, is_windows = shutil.which("pip"), sys.platform == "win32"
    with ThreadPoolExecutor() as pool:
        driver_future = pool.submit(
            subprocess_probe.run_python_probe,
            ["-I", "-c", _DRIVER_PROGRAM, *_get_import_path()],
            _DRIVER_TIMEOUT_S,
        )
        pip_future = pool.submit(lambda: pip is None or _is_pip_for_this_python(pip))
        adapters_future = pool.submit(list_webgpu_adapters, refresh=full)
        build = torch_build.get_torch_build()
        kernel_error = _launch_test_kernel(build, full)
        ipykernel, delivers_events_during_cell = jupyter.inspect_ipykernel()
        missing_extensions = jupyter.find_missing_extensions()
        driver_info, failure = driver_future.result()
    driver_info = driver_info or {"gpus": [], "names": [], "driver": None, "driver_cuda": None, "reason": ""}
    webgpu_adapters, no_webgpu_reason = adapters_future.result()
    compilers = [os.environ.get("CXX") or "", *(["cl"] if is_windows else ["g++", "clang++", "c++"])]
    return EnvironmentInfo(
        python=sys.executable,
        is_windows=is_windows,
        torch=build.version,
        torch_cuda=_to_version_tuple(build.cuda and build.cuda.split(".")),
        architectures=torch_build.list_cuda_architectures() if build.cuda and driver_info["gpus"] else [],
        gpus=[
            GpuInfo(**{**gpu, "capability": _to_version_tuple(gpu["capability"])})
            for gpu in driver_info["gpus"]
        ],
        driver=driver_info["driver"],
        driver_cuda=_to_version_tuple(driver_info["driver_cuda"]),
        packages={name for name in _PACKAGES if find_spec(name)},
        working_directory=os.getcwd(),
        pip=pip,
        pip_matches_python=pip_future.result(),
        compiler=next(filter(None, map(shutil.which, compilers)), None),
        no_gpus_reason=driver_info["reason"],
        probe_failure=failure,
        kernel_error=kernel_error,
        adapters=[name for name, _ in windows.list_display_adapters()],
        has_torch_gpu=any(vendor != "NVIDIA" for vendor, _ in driver_info["names"]),
        unusable_gpus=[] if failure else find_unusable_gpus(driver_info["names"], webgpu_adapters),
        webgpu_adapters=webgpu_adapters,
        no_webgpu_reason=no_webgpu_reason,
        shm_bytes=hardware.get_shared_memory_bytes(),
        commit_bytes=hardware.get_commit_bytes(),
        ram_bytes=hardware.get_ram_bytes()[1],
        watchdog_timeout_s=windows.get_watchdog_timeout_s(),
        environment={
            name.upper(): value
            for name, value in os.environ.items()
            if name in VARIABLE_NAMES or name.upper().startswith("ONEDRIVE")
        },
        widget_loaded=widget_loaded,
        missing_extensions=missing_extensions,
        ipykernel=ipykernel,
        delivers_events_during_cell=delivers_events_during_cell,
        has_garbled_tracebacks=jupyter.has_garbled_tracebacks(),
    )
