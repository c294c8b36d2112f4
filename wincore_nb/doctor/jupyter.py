"""Inspects the Jupyter components that live charts, their buttons and tracebacks depend on."""

from __future__ import annotations

import json
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_SUBSHELL_METHOD = "_reply_subshell_for"
_ESCAPED_COLOR_CODE = "^[["
# The pip package that ships each JupyterLab extension.
_EXTENSION_PACKAGES = {"@jupyter-widgets/jupyterlab-manager": "jupyterlab_widgets", "anywidget": "anywidget"}


def find_missing_extensions() -> list[str] | None:
    """List the packages whose widget extension a JupyterLab started by this Python would not load.

    Returns:
        The pip names of those packages, or None if this Python has no JupyterLab.
    """
    if not (find_spec("jupyterlab") and find_spec("anywidget")):
        return None
    directories = import_module("jupyter_core.paths").jupyter_path("labextensions")
    missing = []
    for extension, package in _EXTENSION_PACKAGES.items():
        manifests = (Path(directory, extension, "package.json") for directory in directories)
        found_version = _read_version(next(filter(Path.is_file, manifests), None))
        # anywidget's Python side accepts only an extension of its own minor version.
        expected_prefix = version(package).split(".")[:2] if package == "anywidget" else []
        if not found_version or found_version[: len(expected_prefix)] != expected_prefix:
            missing.append(package)
    return missing


def _read_version(manifest: Path | None) -> list[str] | None:
    try:
        return str(json.loads(manifest.read_bytes())["version"]).split(".") if manifest else None
    except (OSError, ValueError, KeyError):
        return None


def has_garbled_tracebacks() -> bool:
    """Return whether the loaded IPython prints the color codes of a traceback's source lines as text.

    IPython 9.19 passes each line through Pygments twice, and Pygments 3 escapes the first pass's codes.
    """
    if "IPython" not in sys.modules:
        return False
    formatter = import_module("IPython.core.ultratb").VerboseTB(theme_name="neutral", include_vars=False)
    try:
        raise ValueError("sample")
    except ValueError as error:
        return _ESCAPED_COLOR_CODE in formatter.text(ValueError, error, error.__traceback__)


def inspect_ipykernel() -> tuple[str | None, bool]:
    """Inspect the loaded ipykernel, which differs from the installed one between an upgrade and a restart.

    Returns:
        Its version, or None if it is not installed, and whether it delivers widget events during a cell.
    """
    if "ipykernel" in sys.modules:
        comm_class = import_module("ipykernel.comm").Comm
        return sys.modules["ipykernel"].__version__, hasattr(comm_class, _SUBSHELL_METHOD)
    if not ((spec := find_spec("ipykernel")) and spec.origin):
        return None, False
    # Outside a kernel, importing ipykernel would take longer than every other check.
    sources = (path.read_bytes() for path in Path(spec.origin).with_name("comm").glob("*.py"))
    return version("ipykernel"), any(_SUBSHELL_METHOD.encode() in source for source in sources)
