"""The main program of a rank's process."""

from __future__ import annotations

import builtins
import faulthandler
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from wincore_nb import hardware
from wincore_nb._subprocess.launcher import open_parent_channel
from wincore_nb._utils.polling import wait_until
from wincore_nb.multigpu.plan import join_process_group
from wincore_nb.multigpu.plan_result import DistributedPlan
from wincore_nb.multigpu.ranks.messages import RankChannel
from wincore_nb.multigpu.ranks.serialization import RankSerializer

_POLL_INTERVAL_S = 0.1
# Lets the other ranks finish the last collective. One that starts another collective then fails at once.
_EXIT_DELAY_S = 3.0
_MAX_IDLE_CPU_FRACTION = 0.1  # of one core
_PACKAGE_DIRECTORY = os.path.dirname(__file__)


class RankTask(Protocol):
    """The work that `RankLauncher.start` sends. Each rank unpickles its own copy."""

    def run(self, serializer: RankSerializer, plan: DistributedPlan) -> None:
        """Do the work. The process group is already initialized."""

    def write_result(self, serializer: RankSerializer, path: Path) -> None:
        """Write the result to `path` with `serializer.send`."""

    def has_partial_result(self, rank: int) -> bool:
        """Return whether `rank` has a result to write after `run` raised an exception."""


def _remove_launcher_frames(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """Remove the frames of this package and of `python -c`. Library frames stay: they locate a hang."""
    return [
        frame
        for frame in frames
        if not frame.filename.startswith(_PACKAGE_DIRECTORY) and frame.filename != "<string>"
    ]


class _RankWatchdog(threading.Thread):
    """Answers the launcher's requests, reports an idle main thread, and exits if the launcher dies."""

    def __init__(self, channel: RankChannel, rank: int, settings: dict[str, Any]) -> None:
        super().__init__(name="wincore-watchdog", daemon=True)
        self.is_interruptible = False  # true only while the task runs, so that writing its result is safe
        self._channel, self._rank, self._settings = channel, rank, settings
        self._main_thread_id = threading.get_ident()
        self._last_position: object = None
        self._last_activity = time.monotonic(), time.process_time()
        signal.signal(signal.SIGINT, self._handle_sigint)

    def _handle_sigint(self, signal_number: int, frame: object) -> None:
        if self.is_interruptible:
            self.is_interruptible = False
            raise KeyboardInterrupt

    def _interrupt_main_thread(self) -> None:
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:  # this also interrupts a blocking system call
            signal.pthread_kill(self._main_thread_id, signal.SIGINT)

    def run(self) -> None:
        channel, rank = self._channel, self._rank
        while hardware.is_process_running(self._settings["launcher"]) is not False:
            # Code that never releases the GIL blocks this thread too. This timer then ends the process.
            faulthandler.dump_traceback_later(self._settings["timeout_s"] + 5, exit=True)
            frame = sys._current_frames()[self._main_thread_id]
            with suppress(OSError):
                if channel.has_message("request_stacks") and not channel.has_message("stack", rank):
                    stack = traceback.format_list(_remove_launcher_frames(traceback.extract_stack(frame)))
                    channel.send_message("stack", rank, "".join(stack))
                if channel.has_message("interrupt") and self.is_interruptible:
                    self._interrupt_main_thread()
                self._update_idle_flag((id(frame), frame.f_lasti, channel.get_log_path(rank).stat().st_size))
            del frame
            time.sleep(_POLL_INTERVAL_S)
        try:
            hardware.kill_process_tree(os.getpid())
            for descriptor in (1, 2):  # Windows cannot delete the log while it is open
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            time.sleep(5 * _POLL_INTERVAL_S)  # for the other ranks to close their logs
            shutil.rmtree(channel.directory, ignore_errors=True)
        finally:
            os._exit(1)

    def _update_idle_flag(self, position: object) -> None:
        """Set "idle" if, for the whole timeout, `position` is unchanged and the process uses little CPU."""
        wall_s = time.monotonic() - self._last_activity[0]
        cpu_s = time.process_time() - self._last_activity[1]
        if position != self._last_position or cpu_s > _MAX_IDLE_CPU_FRACTION * max(1.0, wall_s):
            self._last_position = position
            self._last_activity = (time.monotonic(), time.process_time())
            self._channel.get_path("idle", self._rank).unlink(missing_ok=True)
        elif wall_s > self._settings["timeout_s"]:
            self._channel.get_path("idle", self._rank).touch()


def _apply_settings(settings: dict[str, Any], rank: int) -> None:
    """Seed this rank's random number generators, and copy the launcher's global torch flags."""
    seed = (settings["seed"] + rank) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.set_default_dtype(getattr(torch, settings["dtype"]))
    torch.use_deterministic_algorithms(settings["deterministic"])
    torch.backends.cudnn.benchmark = settings["benchmark"]
    torch.set_float32_matmul_precision("high" if settings["tf32"] else "highest")


def _patch_init_process_group() -> None:
    """Make `init_process_group` a no-op while a group exists, since code written for torchrun calls it."""
    original = dist.init_process_group

    def init_process_group(*arguments: Any, **options: Any) -> None:
        if not dist.is_initialized():
            original(*arguments, **options)

    dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group


def _display_as_text(*values: Any, **options: Any) -> None:
    """Replace IPython's `display` built-in. A rank has no front end, so each value is printed as text."""
    for value in values:
        print(repr(value))


def _describe_error(error: BaseException) -> dict[str, Any]:
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.from_list(_remove_launcher_frames(report.stack))
    return {
        "time": time.monotonic(),  # system-wide, so comparable between ranks
        "traceback": "".join(report.format()),
        "summary": f"{type(error).__name__}: {error}",
    }


def main() -> None:
    """Join the process group, run the launcher's task, and send back its result or exception."""
    channel: RankChannel = open_parent_channel()
    rank = int(os.environ["RANK"])
    settings = channel.read_message("settings")
    plan = replace(DistributedPlan(**settings["plan"]), rank=rank, local_rank=rank)
    faulthandler.enable()
    (watchdog := _RankWatchdog(channel, rank, settings)).start()
    unfinished_task: RankTask | None = None
    try:
        store = dist.FileStore(str(channel.directory / "store"), plan.world_size)  # so that no port is opened
        join_process_group(plan, settings["timeout_s"], store)
        _patch_init_process_group()
        vars(builtins).setdefault("display", _display_as_text)
        _apply_settings(settings, rank)
        serializer = RankSerializer(channel.get_path("task"))
        task = unfinished_task = serializer.value
        channel.send_message("task_loaded", rank)
        try:
            watchdog.is_interruptible = True
            task.run(serializer, plan)
        finally:
            watchdog.is_interruptible = False
        unfinished_task = None
        task.write_result(serializer, channel.get_path("result", rank))
        channel.send_message("done", rank)
        exit_delay_s = _EXIT_DELAY_S
    except BaseException as error:
        channel.send_message("error", rank, _describe_error(error))
        if unfinished_task and unfinished_task.has_partial_result(rank):
            channel.send_message("writing_result", rank)
            unfinished_task.write_result(serializer, channel.get_path("result", rank))
            channel.send_message("done", rank)
        exit_delay_s = float("inf")  # an exit would make the other ranks fail too, and hide the first error
    wait_until(lambda: channel.has_message("exit"), exit_delay_s)
    if dist.is_initialized():
        dist.destroy_process_group()
