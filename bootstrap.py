"""Try wincore_nb with nothing but Python.

    python bootstrap.py demo [--headless]
    python bootstrap.py test [pytest options]

It installs into .venv beside this file, and reuses the torch of the Python that runs it.
"""

import ast
import hashlib
import importlib.util
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
COMMANDS = {
    "demo": ["-m", "wincore_nb", "demo"],
    "test": ["-m", "pytest", "--nbval-lax", "--nbval-current-env"],
}
JUPYTER_PACKAGES = {
    "demo": ["jupyterlab", "anywidget"],  # with their dependencies, ipykernel and jupyterlab_widgets
    "test": ["jupyterlab", "anywidget", "nbconvert"],
}


def run_pip_install(*arguments: str) -> None:
    # Downloading torch takes minutes, so pip's progress is shown unless this Python has it.
    options = ["--quiet"] if importlib.util.find_spec("torch") else []
    subprocess.run([PYTHON, "-m", "pip", "install", *options, *arguments], cwd=ROOT, check=True)


def share_torch(extra: str) -> None:
    """Append the directory that holds this Python's torch to the venv's `sys.path`.

    pip then skips every package in that directory. Jupyter finds extensions, kernel specs and templates under
    `sys.prefix`, not on `sys.path`, so the packages that ship them are installed into the venv first.
    """
    query = "import sys, sysconfig; print(ascii((sysconfig.get_path('purelib'), sys.version_info[:2])))"
    site_packages, version = ast.literal_eval(subprocess.check_output([PYTHON, "-c", query], text=True))
    path_file = Path(site_packages, "shared-torch.pth")
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and Path(sys.prefix).resolve() != VENV and version == sys.version_info[:2]:
        line = f"import sys; sys.path.append({str(Path(torch.origin).parents[1])!a})\n"
    elif path_file.exists():  # the venv belongs to another Python, whose torch it keeps
        line = path_file.read_text()
    else:
        return
    temporary_file = path_file.with_suffix(".tmp")
    temporary_file.write_text(line)
    path_file.unlink(missing_ok=True)
    try:
        run_pip_install(*JUPYTER_PACKAGES[extra])
    finally:
        temporary_file.replace(path_file)


def install_project(extra: str) -> None:
    stamp = VENV / f"installed-{extra}"
    sources = (ROOT / "pyproject.toml").read_bytes() + Path(__file__).read_bytes()
    expected_digest = hashlib.sha256(sources + os.fsencode(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == expected_digest:
        return
    print(f"Installing into {VENV}. This happens once.", flush=True)
    if not any(VENV.glob("*/pip*")):
        venv.create(VENV, with_pip=True)
    share_torch(extra)
    run_pip_install("--editable", f".[{extra}]")
    stamp.write_text(expected_digest)


def main() -> int:
    if sys.version_info < (3, 12):  # noqa: UP036 (no installer has checked the version yet)
        sys.exit("wincore_nb needs Python 3.12 or newer.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    command = sys.argv[1]
    try:
        install_project(command)
    except subprocess.CalledProcessError:
        sys.exit("Installing failed, for the reason above. Run this again to retry.")
    # As if activated, so that Jupyter's kernel is this venv's Python.
    environment = {**os.environ, "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    process = subprocess.Popen([PYTHON, *COMMANDS[command], *sys.argv[2:]], cwd=ROOT, env=environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C reaches the child too, and it decides
    return process.wait()


if __name__ == "__main__":
    sys.exit(main())
