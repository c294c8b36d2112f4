"""Runs queries that could crash or hang in a driver in a subprocess, with a timeout."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from wincore_nb.hardware.sample import QueryResult

_FORCE_COLOR_VARIABLES = ("FORCE_COLOR", "CLICOLOR_FORCE", "PYTHON_COLORS")


def run_command(command: Sequence[str], timeout_s: float) -> QueryResult:
    """Run `command` and return its standard output, or None and the reason for the failure."""
    # ipykernel forces colored output. `python -I` ignores PYTHON_COLORS, but not NO_COLOR.
    environment = {name: value for name, value in os.environ.items() if name not in _FORCE_COLOR_VARIABLES}
    try:
        process = subprocess.run(
            command,
            env=environment | {"NO_COLOR": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired:
        return None, f"it timed out after {timeout_s:g} s"
    except OSError as error:
        return None, f"it could not be run ({error.strerror})"
    if process.returncode:
        output_lines = (process.stderr.strip() or process.stdout.strip()).splitlines()
        if output_lines and 0 < process.returncode < 256:
            return None, output_lines[-1]
        return None, f"it crashed with status {process.returncode}"
    return process.stdout, ""


def run_python_probe(arguments: Sequence[str], timeout_s: float) -> QueryResult:
    """Run Python with `arguments`, and return the JSON on its last output line, or None and the reason."""
    output, reason = run_command([sys.executable, *arguments], timeout_s)
    return (None, reason) if output is None else (json.loads(output.splitlines()[-1]), "")
