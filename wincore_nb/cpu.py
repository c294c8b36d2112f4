"""Chooses and sets the number of CPU threads for torch, BLAS and OpenMP."""

from __future__ import annotations

import operator
from contextlib import ExitStack
from dataclasses import dataclass, field

from wincore_nb import hardware
from wincore_nb._utils.environment import replace_environment_variables
from wincore_nb.results.formatting import format_count
from wincore_nb.results.result import Message, Result, ResultView

_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_RESERVED_FRACTION = 0.2
_MAX_THREADS = 4096


@dataclass(frozen=True)
class ThreadPlan(Result):
    """A thread count. A plan returned by `apply` is reverted by `undo` or at the end of a `with` block.

    Attributes:
        total_logical: The number of logical cores available.
        reserved: The number left for other processes.
        recommended: The number of threads for training.
        reason: How the numbers were chosen.
    """

    total_logical: int
    reserved: int
    recommended: int
    reason: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        self._undo: ExitStack
        object.__setattr__(self, "_undo", ExitStack())

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in ("total_logical", "reserved", "recommended"))
        return f"ThreadPlan({', '.join(fields)})"

    def undo(self) -> None:
        """Restore the thread counts and environment variables that `apply` changed."""
        self._undo.close()

    def __enter__(self) -> ThreadPlan:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def build_view(self) -> ResultView:
        figures = [(str(self.recommended), "for training"), (str(self.reserved), "reserved")]
        return ResultView(
            "Threads", [*figures, (str(self.total_logical), "total")], [Message("info", self.reason)]
        )


def recommended_threads(
    total: int | None = None, reserve: int | None = None, threads: int | None = None
) -> ThreadPlan:
    """Compute a thread count that leaves some cores for the system and the browser.

    Args:
        total: The number of logical cores. By default, those allowed by CPU affinity and the
            container's quota, divided by the number of local ranks.
        reserve: The number of cores to leave free. By default 20% and at least one, or none of two
            cores or fewer.
        threads: An exact thread count, which overrides `reserve`.

    Returns:
        The plan. No setting is changed.

    Raises:
        ValueError: A count is out of range.
    """
    for name, value, minimum in (("total", total, 1), ("reserve", reserve, 0), ("threads", threads, 1)):
        if value is not None and not minimum <= operator.index(value) <= _MAX_THREADS:
            raise ValueError(f"{name} must be an integer from {minimum} to {_MAX_THREADS}, got {value}.")
    rank_count = 1 if total else hardware.get_local_world_size()
    total = total or max(1, hardware.count_usable_cores() // rank_count)
    cores = format_count(total, "usable core") + f" for each of {rank_count} ranks" * (rank_count > 1)
    if threads:
        return ThreadPlan(total, max(0, total - threads), threads, f"As requested, out of {cores}.")
    if reserve is None:
        reserve = 0 if total <= 2 else max(1, int(total * _RESERVED_FRACTION))
    reserve = min(reserve, total - 1)
    return ThreadPlan(
        total, reserve, total - reserve, f"{cores}, with {reserve} reserved for other processes."
    )


def apply(total: int | None = None, reserve: int | None = None, threads: int | None = None) -> ThreadPlan:
    """Set the thread count of torch and of BLAS and OpenMP pools, including pools that load later.

    Args:
        total: The number of logical cores; see `recommended_threads`.
        reserve: The number of cores to leave free.
        threads: An exact thread count, which overrides `reserve`.

    Returns:
        The applied plan. Call its `undo`, or use it as a context manager, to restore the previous
        settings.

    Raises:
        ValueError: A count is out of range.
    """
    import threadpoolctl
    import torch

    plan = recommended_threads(total, reserve, threads)
    plan._undo.callback(torch.set_num_threads, torch.get_num_threads())
    plan._undo.enter_context(threadpoolctl.threadpool_limits(plan.recommended))
    torch.set_num_threads(plan.recommended)
    variables = dict.fromkeys(_THREAD_COUNT_VARIABLES, str(plan.recommended))
    plan._undo.callback(replace_environment_variables, replace_environment_variables(variables))
    return plan
