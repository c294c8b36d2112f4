"""The `demo` command, which runs the quick-start notebook in JupyterLab or without a browser."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.api import report
from wincore_nb.diagnostics import list_runs, load_run
from wincore_nb.io import atomic_write
from wincore_nb.views.terminal import print_line

_NOTEBOOK_COPY_PATH = Path("wincore-quickstart.ipynb")


def _read_notebook() -> str:
    # The notebooks are inside the package in a wheel, and beside it in a checkout.
    package_directory = Path(__file__).parents[1]
    root = package_directory if (package_directory / "notebooks").is_dir() else package_directory.parent
    return (root / "notebooks/quickstart.ipynb").read_text("utf-8")


def _require_package(package: str) -> None:
    if find_spec(package) is None:
        raise ImportError(
            f"The demo needs {package}. Install it with: {format_pip_command('install jupyterlab')}"
        )


def open_in_lab() -> int:
    """Open a copy of the notebook in the working directory, and return JupyterLab's exit status.

    An existing copy is not overwritten, so the user's changes are kept.
    """
    _require_package("jupyterlab")
    if not _NOTEBOOK_COPY_PATH.exists():
        atomic_write(lambda path: path.write_text(_read_notebook(), "utf-8"), _NOTEBOOK_COPY_PATH)
    process = subprocess.Popen([sys.executable, "-m", "jupyterlab", str(_NOTEBOOK_COPY_PATH)])
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # JupyterLab also receives it, and asks before quitting
            return process.wait()


def run_headless() -> int:
    """Execute the notebook, print the summary of each run that it records, and return the exit status."""
    _require_package("nbclient")
    import nbclient
    import nbformat
    import zmq
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    print_line("Training a small transformer: with a bottleneck, without it, and with a silent bug.")
    # With no kernel directories to search, the kernel is always this interpreter.
    kernel_manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    if zmq.has("curve"):  # ipykernel warns about an unencrypted connection
        kernel_manager.transport_encryption = "auto"
    existing_ids = {run.id for run in list_runs()}
    nbclient.NotebookClient(nbformat.reads(_read_notebook(), 4), km=kernel_manager).execute(cleanup_kc=True)
    for listing in reversed(list_runs()):
        if listing.id not in existing_ids:
            run = load_run(listing.id)
            print_line(f"\n{run}\nReport: {report(run)}")
    return 0
