"""Times one operation through its magic, its Python call and its command."""

import contextlib
import cProfile
import io
import os
import pstats
import subprocess
import sys
import time
from argparse import Namespace

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

INTERFACES = ("magic", "call", "command")
OPTIONS = Namespace()  # the parsed command line
SHELL = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
_MAX_REPEATED_S = 2.0


def get_cpu_time_s():
    """Return the CPU time of this process and, except on Windows, of its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def time_action(action):
    """Return the shorter of two runs of `action`, or the time of one run if it exceeds `_MAX_REPEATED_S`."""
    clock, times = get_cpu_time_s if OPTIONS.cpu else time.perf_counter, []
    while len(times) < 2 and sum(times) < _MAX_REPEATED_S:
        profile = cProfile.Profile(time.process_time)
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            profile if OPTIONS.profile else contextlib.nullcontext(),
        ):
            started = clock()
            action()
            times.append(clock() - started)
    if OPTIONS.profile:
        pstats.Stats(profile).sort_stats("cumulative").print_stats("wincore_nb", 40)
    return min(times)


def print_timings(label, magic=None, call=None, command=None, is_required=False):
    """Print the seconds of each selected interface, if `label` is selected.

    A row that `is_required` by later rows runs in full whatever is selected.
    """
    if not (is_required or any(text in label for text in OPTIONS.match)):
        return
    interfaces = INTERFACES if is_required else OPTIONS.interfaces
    program = [sys.executable, "-m", "wincore_nb", *(command or "").split()]
    may_fail = (command or "").startswith(("doctor", "check"))  # their exit code is their verdict
    actions = (
        magic and (lambda: SHELL.run_cell(magic).raise_error()),
        call and (lambda: SHELL.run_cell(call).raise_error()),
        command and (lambda: subprocess.run(program, capture_output=True, check=not may_fail)),
    )
    cells = [
        f"{time_action(action):8.3f}" if action and interface in interfaces else " " * 8
        for interface, action in zip(INTERFACES, actions, strict=True)
    ]
    print(f"{label:56}", *cells, flush=True)
