"""Finds the tools that build a torch extension: ninja, a C++ compiler and nvcc."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from wincore_nb._utils.environment import replace_environment_variables
from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.kernels.errors import KernelError

_BUILD_TOOLS = 'Visual Studio Build Tools with "Desktop development with C++"'


def _find_visual_studio() -> Path | None:
    locator = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
    if not locator.exists():
        return None
    filters = ["-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"]
    command = [str(locator), "-latest", *filters, "-property", "installationPath", "-utf8"]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60).stdout.strip()
    return Path(output) if output else None


def read_batch_environment(script: Path) -> dict[str, str]:
    """Run a Windows batch file, and return the environment variables that result.

    Its directory is passed as `cwd`, because cmd would interpret characters such as `&` in a path.
    """
    command = ["cmd", "/d", "/u", "/c", f".\\{script.name} >nul && set"]
    process = subprocess.run(
        command, cwd=script.parent, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )
    lines = (line.partition("=") for line in process.stdout.decode("utf-16-le", "replace").splitlines())
    return {name.upper(): value for name, _, value in lines if name and value}


def _get_build_environment() -> dict[str, str]:
    """Return the environment variables to set during a build."""
    added: dict[str, str] = {}
    if sys.platform == "win32" and not shutil.which("cl") and (root := _find_visual_studio()):
        script = root / "VC/Auxiliary/Build/vcvars64.bat"
        added = read_batch_environment(script) if script.exists() else {}
    # A Jupyter kernel's virtual environment is often not activated, so its ninja is not on PATH.
    path = added.get("PATH", os.environ.get("PATH", ""))
    return {**added, "PATH": os.pathsep.join([path, sysconfig.get_path("scripts")])}


def _list_missing_tools(cuda: bool) -> Iterator[str]:
    """Yield each missing tool, with how to install it."""
    if not shutil.which("ninja"):
        yield f"ninja: {format_pip_command('install ninja')}"
    if sys.platform == "win32":
        if not shutil.which("cl"):
            yield f"MSVC's cl.exe: install {_BUILD_TOOLS}"
    elif not shutil.which((compiler := os.environ.get("CXX") or "c++").split()[0]):
        yield f"the C++ compiler {compiler}: install g++, or name one in CXX"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Python.h: install the Python headers (python3-dev on Debian and Ubuntu)"
    if cuda:
        from torch.utils.cpp_extension import CUDA_HOME

        if not torch.version.cuda:
            yield "a CUDA build of torch: %doctor gives the command"
        elif not (CUDA_HOME and shutil.which("nvcc", path=os.path.join(CUDA_HOME, "bin"))):
            yield f"nvcc: install CUDA Toolkit {torch.version.cuda} (plain %%kernel needs none)"


@contextmanager
def activate_toolchain(cuda: bool) -> Iterator[None]:
    """Put the build tools on PATH within the block, or raise `KernelError` listing the missing ones."""
    changes = {
        name: value for name, value in _get_build_environment().items() if os.environ.get(name) != value
    }
    previous_values = replace_environment_variables(changes)
    try:
        if missing := list(_list_missing_tools(cuda)):
            raise KernelError("Building an extension needs " + "; and ".join(missing) + ".")
        yield
    finally:
        replace_environment_variables(previous_values)
