"""Finds the rank that caused a failed launch, and builds the error for it."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Callable, Sequence

from wincore_nb._utils.polling import wait_until
from wincore_nb.multigpu.ranks.messages import RankChannel
from wincore_nb.results.formatting import format_list, sanitize_text

NCCL_TIMEOUT_MESSAGE = "Watchdog caught collective operation timeout"
PROPAGATION_DELAY_S = 0.3  # for one rank's failure to reach the other ranks and the launcher
_STACK_TIMEOUT_S = 1.5
_MAX_LOG_BYTES = 2**16
_MAX_OUTPUT_LENGTH = 4000
_MAX_STACKS = 4
_TIMEOUT_PATTERN = re.compile(r"Timed out waiting|operation timeout|collective.*timed out|^Timeout \(", re.M)
# faulthandler prints these after the Python stack, which they would push out of the reported output.
_NATIVE_STACK_PATTERN = re.compile(
    r"^(Current thread's C stack trace|  Binary file |Extension modules: ).*\n?", re.M
)


class RankError(RuntimeError):
    """A rank raised an exception, died or hung. The message has its traceback, last output or stack.

    Attributes:
        rank: The rank that caused the failure.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of the launcher's traceback."""
        return [f"RankError: {self}"]


def _read_log_tail(channel: RankChannel, rank: int) -> str:
    with channel.get_log_path(rank).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_LOG_BYTES))
        text = _NATIVE_STACK_PATTERN.sub("", file.read().decode(errors="replace")).strip()
    return text[-_MAX_OUTPUT_LENGTH:]


def _describe_exit_status(status: int) -> str:
    if status >= 0:
        return f"with exit status {status:#x}" if status > 255 else f"with exit status {status}"
    text = f"of signal {-status} ({signal.strsignal(-status)})"
    is_sigkill = -status == getattr(signal, "SIGKILL", None)
    return f"{text}, which often means that the machine ran out of RAM" if is_sigkill else text


def diagnose_hang(channel: RankChannel, ranks: Sequence[int], timeout_s: float) -> RankError:
    """Collect the stacks of `ranks`, and return an error that shows the likeliest cause first."""
    channel.send_message("request_stacks")
    wait_until(lambda: all(channel.has_message("stack", rank) for rank in ranks), _STACK_TIMEOUT_S)
    ranks_by_stack: dict[str, list[int]] = {}
    for rank in ranks:
        has_answered = channel.has_message("stack", rank)
        stack = channel.read_message("stack", rank) if has_answered else "  a call that holds the GIL\n"
        ranks_by_stack.setdefault(stack, []).append(rank)
    # Ranks inside torch.distributed are waiting for another rank. Of the rest, the smallest group is first.
    groups = sorted(
        ranks_by_stack.items(), key=lambda item: ("/distributed/" in item[0].replace("\\", "/"), len(item[1]))
    )
    stacks = "".join(f"\n{format_list('Rank', group)} at:\n{stack}" for stack, group in groups[:_MAX_STACKS])
    rank = groups[0][1][0]
    return RankError(
        f"Rank {rank} hung for {timeout_s:g} s. If it was only slow, increase the timeout.\n{stacks}", rank
    )


def diagnose_failure(
    channel: RankChannel, poll_exit_statuses: Callable[[], list[int | None]], timeout_s: float
) -> RankError:
    """Return the error for a rank that died, or else for the first rank that raised an exception.

    If that failure is a collective's timeout, the cause is a rank that is still running, so report a hang.
    """
    time.sleep(PROPAGATION_DELAY_S)  # the other ranks notice a crash before the launcher does
    statuses = poll_exit_statuses()
    ranks = range(len(statuses))
    errors = {
        rank: channel.read_message("error", rank) for rank in ranks if channel.has_message("error", rank)
    }
    finished = [rank for rank in ranks if channel.has_message("done", rank) and rank not in errors]
    unreported = [rank for rank in ranks if rank not in (*errors, *finished)]
    running = [rank for rank in unreported if statuses[rank] is None]
    for rank in unreported:
        if (status := statuses[rank]) is not None:
            output = _read_log_tail(channel, rank)
            if running and _TIMEOUT_PATTERN.search(output):  # NCCL ends a rank that waited too long
                return diagnose_hang(channel, running, timeout_s)
            details = f" Its last output:\n{output}" if output else ""
            return RankError(f"Rank {rank} died {_describe_exit_status(status)}.{details}", rank)
    rank = min(errors, key=lambda rank: errors[rank]["time"])
    if running and _TIMEOUT_PATTERN.search(errors[rank]["summary"]):
        return diagnose_hang(channel, running, timeout_s)
    note = f"\n{format_list('Rank', finished)} had already finished." if finished else ""
    summary = sanitize_text(errors[rank]["summary"].partition("\n")[0], 300)
    return RankError(f"Rank {rank} raised {summary}\n\n{errors[rank]['traceback']}{note}".rstrip(), rank)
