"""Switches an open watch off and on within microseconds, so that a benchmark can alternate every few steps.

`suspend_watch` is unsuitable, because a resumed watch repeats the checks of its first steps.
"""

import sys
import threading
import time
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

from wincore_nb._torch.patches import Patches
from wincore_nb._utils.periodic_thread import PeriodicThread
from wincore_nb.diagnostics.probes.dispatch import hide_from_probes

_INHERITED = object()


class WatchedClock:
    """Makes the watch's periodic threads count only the time between `start` and `stop`."""

    def __init__(self):
        self.busy_threads = set()
        self._is_running = threading.Event()
        self._total_s = self._started_s = 0.0

    def start(self):
        self._started_s = time.perf_counter()
        self._is_running.set()

    def stop(self):
        self._total_s = self.get_elapsed_s()
        self._is_running.clear()

    def get_elapsed_s(self):
        return self._total_s + (time.perf_counter() - self._started_s) * self._is_running.is_set()

    def patch_threads(self):
        original = PeriodicThread.wait_for_stop

        def wait_for_stop(thread, timeout_s):
            self.busy_threads.discard(thread)
            deadline_s = self.get_elapsed_s() + timeout_s
            while not thread.is_stop_requested:
                if self._is_running.wait(0.1):
                    if (remaining_s := deadline_s - self.get_elapsed_s()) <= 0:
                        self.busy_threads.add(thread)
                        break
                    original(thread, remaining_s)
            return thread.is_stop_requested

        return patch.object(PeriodicThread, "wait_for_stop", wait_for_stop)


class WatchSwitch:
    """Removes a watch's patches and optimizer hooks temporarily. Open the watch inside `record_patches`."""

    def __init__(self):
        self._patches = {}  # (replacement, original) by (owner, attribute name)

    def record_patches(self):
        original = Patches.set_attribute

        def set_attribute(patches, owner, name, value):
            self._patches[owner, name] = value, vars(owner).get(name, _INHERITED)
            original(patches, owner, name, value)

        return patch.object(Patches, "set_attribute", set_attribute)

    @contextmanager
    def remove_hooks(self, probes):
        """Run the block unwatched. The next step of the `ThreadProbes` `probes` must not be measured.

        An active fast path stays active, so that its batched copies fall into the measured steps.
        """
        self._patches = {
            (owner, name): values
            for (owner, name), values in self._patches.items()
            if vars(owner).get(name) is values[0]
        }
        optimizer_module = import_module("torch.optim.optimizer")
        fast_path, started_s = probes.phases.fast_path, time.perf_counter()
        if not fast_path:
            probes.begin_idle_time()
        for (owner, name), (_, original) in self._patches.items():
            delattr(owner, name) if original is _INHERITED else setattr(owner, name, original)
        with (
            patch.dict(optimizer_module._global_optimizer_pre_hooks, clear=True),
            patch.dict(optimizer_module._global_optimizer_post_hooks, clear=True),
            hide_from_probes(),
        ):
            yield
        for (owner, name), (replacement, _) in self._patches.items():
            setattr(owner, name, replacement)
        if fast_path:
            idle_s = time.perf_counter() - started_s
            fast_path._step_start_s += idle_s  # or else it would be a stall
            probes.steps.schedule.exclude_time(idle_s)
        else:
            probes.end_idle_time()


def list_package_calls(function):
    """Call `function`, and return the names of the wincore_nb functions that it called."""
    names = []

    def record_call(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("wincore_nb"):
            names.append(frame.f_code.co_qualname)

    sys.setprofile(record_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names
