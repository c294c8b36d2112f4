"""Starts the ranks, forwards their output, and detects failures and hangs."""

from __future__ import annotations

import codecs
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from wincore_nb import hardware
from wincore_nb._subprocess.launcher import SubprocessLauncher
from wincore_nb._utils.polling import wait_until
from wincore_nb.multigpu.plan import plan_distributed
from wincore_nb.multigpu.plan_result import DistributedPlan
from wincore_nb.multigpu.ranks import failures
from wincore_nb.multigpu.ranks.messages import RankMessageName
from wincore_nb.multigpu.ranks.serialization import LauncherSerializer
from wincore_nb.precision.autocast import is_tf32_enabled
from wincore_nb.results.formatting import escape_for_stream, format_count, format_dtype

DEFAULT_TIMEOUT_S = 600.0
_MAX_TIMEOUT_S = 1e7
_MAX_RANKS = 256
_DEFAULT_CPU_RANKS = 2
# The dunder name keeps `main` out of the cell's variables, which are in the rank's `__main__`.
_WORKER_CODE = "from wincore_nb.multigpu.ranks.worker import main as __rank__; __rank__()"
_POLL_INTERVAL_S = 0.05
_EXIT_TIMEOUT_S = 10.0
_INTERRUPT_TIMEOUT_S = 3.0
_PARTIAL_RESULT_TIMEOUT_S = 120.0


def create_local_plan(nprocs: int | None, cpu: bool, timeout_s: float) -> DistributedPlan:
    """Validate the arguments of `launch`, and return the plan for ranks on this machine."""
    gpu_count = 0 if cpu else torch.cuda.device_count()
    plan = plan_distributed((gpu_count or _DEFAULT_CPU_RANKS) if nprocs is None else nprocs, cpu)
    if 0 < gpu_count < plan.world_size:
        raise ValueError(
            f"{plan.world_size} ranks need a GPU each, and torch sees {format_count(gpu_count, 'GPU')}. "
            "Reduce nprocs, or ask for CPU ranks with cpu=True."
        )
    if plan.world_size > _MAX_RANKS:
        raise ValueError(f"nprocs must be at most {_MAX_RANKS}, got {plan.world_size}.")
    if not 0 < timeout_s < _MAX_TIMEOUT_S:
        raise ValueError(f"timeout_s must be above 0 and below {_MAX_TIMEOUT_S:,.0f}, got {timeout_s}.")
    return plan


class _OutputForwarder:
    """Prints the new lines of one rank's log, prefixed with the rank."""

    def __init__(self, log_path: Path, rank: int) -> None:
        self._log_path, self._rank, self._offset_bytes, self._partial_line = log_path, rank, 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.has_nccl_timeout = False  # NCCL logs a timeout at once, but ends the rank only a minute later

    def forward_output(self, flush: bool) -> None:
        """Print the complete new lines, and with `flush` an unterminated last line too."""
        with self._log_path.open("rb") as file:
            file.seek(self._offset_bytes)
            data = file.read()
        self._offset_bytes += len(data)
        text = self._partial_line + self._decoder.decode(data)
        *parts, self._partial_line = re.split(r"(\r?\n|\r(?=.))", text)
        if flush and self._partial_line:
            parts, self._partial_line = [*parts, self._partial_line, "\n"], ""
        self.has_nccl_timeout |= any(failures.NCCL_TIMEOUT_MESSAGE in part for part in parts)
        # Progress bars redraw a line with "\r". Several would overwrite each other, so only rank 0's is kept.
        lines = zip(parts[::2], parts[1::2], strict=True)
        visible = [(line, end[-1]) for line, end in lines if end != "\r" or (line and not self._rank)]
        if text := "".join(f"[rank {self._rank}] {line}{end}" for line, end in visible):
            print(escape_for_stream(text, sys.stdout), end="", flush=True)


class RankLauncher(SubprocessLauncher[RankMessageName]):
    """A context manager that runs one `RankTask` on the processes of a new process group.

    Args:
        plan: The backend, device type and number of ranks.
        timeout_s: How long a collective may wait, or every rank be idle, before that counts as a hang.
        serializer: Pickles the task and unpickles the results.
    """

    def __init__(self, plan: DistributedPlan, timeout_s: float, serializer: LauncherSerializer) -> None:
        super().__init__(_EXIT_TIMEOUT_S, new_process_group=True)
        self._plan, self._timeout_s, self._serializer = plan, timeout_s, serializer
        self._forwarders: list[_OutputForwarder] = []
        self._ranks = range(plan.world_size)

    def start(self, task: object, extra_environment: Mapping[str, str] | None = None) -> None:
        """Pickle `task`, and start the ranks with `extra_environment` added to their environment."""
        self._serializer.send(task, self.channel.get_path("task"))
        settings = {
            "plan": asdict(self._plan),
            "launcher": hardware.get_process_identity(),
            "timeout_s": self._timeout_s,
            "seed": int(torch.randint(2**31, (), device="cpu")),
            "dtype": format_dtype(torch.get_default_dtype()),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "benchmark": torch.backends.cudnn.benchmark,
            "tf32": is_tf32_enabled(in_cudnn=False),
        }
        self.channel.send_message("settings", content=settings)
        environment = {**self._create_environment(), **(extra_environment or {})}
        for rank in self._ranks:
            self.start_process(
                _WORKER_CODE, environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, ["-u"]
            )
            self._forwarders.append(_OutputForwarder(self.channel.get_log_path(rank), rank))

    def _create_environment(self) -> dict[str, str]:
        world_size = self._plan.world_size
        loopback = hardware.get_loopback_interface()
        thread_count = max(1, min(torch.get_num_threads(), hardware.count_usable_cores() // world_size))
        return {
            **os.environ,
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
            **({"CUDA_VISIBLE_DEVICES": "-1"} if self._plan.device_type == "cpu" else {}),
            "MASTER_ADDR": "127.0.0.1",
        }

    def _forward_output(self, flush: bool = False) -> None:
        for forwarder in self._forwarders:
            forwarder.forward_output(flush)

    def wait(self, on_poll: Callable[[], None] = lambda: None) -> None:
        """Forward the ranks' output until all have finished.

        Args:
            on_poll: Called once in each polling interval.

        Raises:
            RankError: A rank raised an exception, died or hung.
        """
        __tracebackhide__ = True
        channel, has_message, failure = self.channel, self.channel.has_message, None
        while failure is None:
            statuses = self.poll_exit_statuses()
            unfinished = [rank for rank in self._ranks if not has_message("done", rank)]
            has_exited_early = any(statuses[rank] is not None for rank in unfinished)
            if has_exited_early or any(has_message("error", rank) for rank in self._ranks):
                failure = failures.diagnose_failure(channel, self.poll_exit_statuses, self._timeout_s)
            elif not unfinished:
                break
            elif any(forwarder.has_nccl_timeout for forwarder in self._forwarders):
                time.sleep(failures.PROPAGATION_DELAY_S)
                self._forward_output()
                # A rank without a timeout never entered the collective.
                late_ranks = [rank for rank in unfinished if not self._forwarders[rank].has_nccl_timeout]
                failure = failures.diagnose_hang(channel, late_ranks or unfinished, self._timeout_s)
            elif all(has_message("idle", rank) for rank in unfinished):
                failure = failures.diagnose_hang(channel, unfinished, self._timeout_s)
            elif has_message("task") and all(has_message("task_loaded", rank) for rank in self._ranks):
                with suppress(OSError):  # it contains the model and the data, so free the disk space early
                    channel.get_path("task").unlink()
            self._forward_output()
            on_poll()
            time.sleep(_POLL_INTERVAL_S)
        if failure is None:  # the ranks may still have files to flush, or a checkpoint to finish
            channel.send_message("exit")
            wait_until(lambda: None not in self.poll_exit_statuses(), max(_EXIT_TIMEOUT_S, self._timeout_s))
        self._forward_output(flush=True)
        if failure:
            raise failure

    def request_partial_result(self) -> bool:
        """After a failure, interrupt rank 0 and kill the others. Return whether rank 0 wrote a result."""
        has_message = self.channel.has_message
        if not has_message("task_loaded", 0):
            return False
        self.channel.send_message("interrupt")
        self.kill_processes(first_index=1)  # this ends a collective in which rank 0 is blocked

        def has_ended() -> bool:
            return has_message("done", 0) or self.processes[0].poll() is not None

        wait_until(lambda: has_ended() or has_message("writing_result", 0), _INTERRUPT_TIMEOUT_S)
        wait_until(has_ended, _PARTIAL_RESULT_TIMEOUT_S if has_message("writing_result", 0) else 0)
        return has_message("done", 0)

    def get_result(self, rank: int) -> Any:
        return self._serializer.receive(self.channel.get_path("result", rank))
