"""Kills a child process once its parent has died. A suspended child cannot detect that itself."""

from __future__ import annotations

import math
import os
import shutil
from typing import Any

from wincore_nb import hardware
from wincore_nb._subprocess.launcher import SubprocessLauncher, open_parent_channel
from wincore_nb._utils.polling import wait_until

_POLL_INTERVAL_S = 0.5


def start_watchdog(launcher: SubprocessLauncher[Any], child_pid: int) -> None:
    """Start a process of `launcher` that kills `child_pid` and its descendants if this process dies."""
    identities = hardware.get_process_identity(), hardware.get_process_identity(child_pid)
    launcher.start_process(f"from {__name__} import run_watchdog; run_watchdog{identities!r}", os.environ)


def run_watchdog(parent: hardware.ProcessIdentity, child: hardware.ProcessIdentity) -> None:
    """The main function of the watchdog process. It also deletes the files of the launcher."""
    directory = open_parent_channel().directory
    wait_until(lambda: hardware.is_process_running(parent) is False, math.inf, _POLL_INTERVAL_S)
    if hardware.is_process_running(child):
        hardware.kill_process_tree(child["pid"])
    shutil.rmtree(directory, ignore_errors=True)
