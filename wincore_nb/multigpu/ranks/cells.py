"""Runs a notebook cell on several ranks under a watch, and applies rank 0's changes to the notebook."""

from __future__ import annotations

import ast
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wincore_nb._subprocess.pickling import DeferredCall
from wincore_nb._utils.user_code import CELL_FILENAME, register_source_lines
from wincore_nb.diagnostics import DistributedRun, StopTraining
from wincore_nb.diagnostics.recording.rank_info import create_job_environment
from wincore_nb.diagnostics.recording.watch_session import WatchSession, set_last_run
from wincore_nb.diagnostics.runs.run import LiveView
from wincore_nb.diagnostics.runs.status import RunState
from wincore_nb.diagnostics.watch_options import OnNan, WatchOptions
from wincore_nb.multigpu.cell_result import CellResult
from wincore_nb.multigpu.plan_result import DistributedPlan
from wincore_nb.multigpu.ranks.apply_results import apply_rank_results
from wincore_nb.multigpu.ranks.collect_results import ResultCollector
from wincore_nb.multigpu.ranks.data_shards import mentions_rank
from wincore_nb.multigpu.ranks.failures import RankError
from wincore_nb.multigpu.ranks.launcher import DEFAULT_TIMEOUT_S, RankLauncher, create_local_plan
from wincore_nb.multigpu.ranks.serialization import (
    LauncherSerializer,
    RankSerializer,
    get_main_globals,
    get_rank_device,
)
from wincore_nb.multigpu.ranks.shadowing import check_shadowing
from wincore_nb.record import run_directory

_REFRESH_INTERVAL_S = 1.0


@dataclass
class _CellTask:
    """The `RankTask` of `run_cell`."""

    source: str
    variables: dict[str, Any]
    options: WatchOptions
    shard_count: int
    _collector: ResultCollector | None = field(default=None, init=False)

    def run(self, serializer: RankSerializer, plan: DistributedPlan) -> None:
        namespace = get_main_globals()  # unpickling has already added the globals that functions use
        for name, value in {"rank": plan.rank, "world_size": plan.world_size, "device": plan.device}.items():
            namespace.setdefault(name, value)
        namespace.update(self.variables)
        self._collector = collector = ResultCollector(serializer, namespace, plan.rank == 0, self.shard_count)
        collector.install_hooks()
        register_source_lines(CELL_FILENAME, self.source.splitlines(keepends=True))
        tree = ast.parse(self.source)
        last_expression = last.value if tree.body and isinstance(last := tree.body[-1], ast.Expr) else None
        tree.body = tree.body[:-1] if last_expression else tree.body
        (session := WatchSession(self.options)).start()
        try:
            exec(compile(tree, CELL_FILENAME, "exec"), namespace)
            if last_expression:
                collector.value = eval(
                    compile(ast.Expression(last_expression), CELL_FILENAME, "eval"), namespace
                )
        except BaseException as error:
            session.close(error)
            if not isinstance(error, StopTraining):
                raise
        else:
            session.close()
        collector.gather_shards()

    def write_result(self, serializer: RankSerializer, path: Path) -> None:
        assert self._collector is not None
        self._collector.send_result(path)

    def has_partial_result(self, rank: int) -> bool:
        return rank == 0 and self._collector is not None


def collect_cell_variables(
    tree: ast.AST, namespace: dict[str, Any], serializer: LauncherSerializer
) -> dict[str, Any]:
    """Return the variables of `namespace` that the cell `tree` reads.

    An unpicklable one is omitted if the cell also assigns it, since it is often left from an earlier run.
    """
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    assigned |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    augmented_ids = {id(node.target) for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    read = {node.id for node in names if not isinstance(node.ctx, ast.Store) or id(node) in augmented_ids}
    return {
        name: namespace[name]
        for name in sorted(read & namespace.keys())
        if not name.startswith("__")
        if name not in assigned or not serializer.find_pickling_error(namespace[name])
    }


def _remap_device_name(value: Any) -> Any:
    """Make a string such as "cuda:0" unpickle as the name of each rank's own device."""
    is_cuda_name = type(value) is str and re.fullmatch(r"cuda(:\d+)?", value)
    return DeferredCall(str, lambda: (DeferredCall(get_rank_device),)) if is_cuda_name else value


def run_cell(
    source: str,
    namespace: dict[str, Any],
    nprocs: int | None = None,
    *,
    cpu: bool = False,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    name: str | None = None,
    guard: bool = False,
    on_nan: OnNan = "continue",
    steps: int | None = None,
    every: int | None = None,
    config: object = None,
    ignore: str | Iterable[str] | None = None,
    view: Callable[[DistributedRun], LiveView] | None = None,
    on_end: Callable[[CellResult], object] = lambda result: None,
) -> CellResult:
    """Run Python code on several ranks, and apply rank 0's changes to `namespace`, as `%%ddp` does.

    After a failure or an interrupt, the changes so far are still applied if rank 0 can send them.

    Args:
        source: The code. `rank`, `world_size` and `device` are defined for it.
        namespace: The variables. Each rank gets copies of those that `source` uses.
        nprocs: The number of ranks, up to 256. The default is one for each GPU, or 2 on the CPU.
        cpu: Run the ranks on the CPU even if there are GPUs.
        timeout_s: How long a collective may wait, or every rank be idle, before that counts as a hang.
        name: The run's name, as in `watch`.
        guard: Whether to find the module in which a NaN originates, as in `watch`.
        on_nan: The action for a step with a NaN, as in `watch`.
        steps: The total step count, as in `watch`.
        every: The sampling interval in steps, as in `watch`.
        config: Hyperparameters to store with the run, as in `watch`.
        ignore: The issue codes not to report, as in `watch`.
        view: Creates a live view of the run, which is refreshed once a second.
        on_end: Called with the result, also after a failure.

    Returns:
        The recorded run, the changed variables, and the value of the last expression.

    Raises:
        RankError: A rank raised an exception, died or hung.
        SerializationError: A variable that `source` uses cannot be pickled.
        SyntaxError: `source` is not valid Python.
        ValueError: An option is out of range, or a variable of `namespace` hides the `rank` or `world_size`
            on which `source` depends.
    """
    __tracebackhide__ = True
    plan = create_local_plan(nprocs, cpu, timeout_s)
    options = WatchOptions(
        name=name, guard=guard, on_nan=on_nan, steps=steps, every=every, config=config, ignore=ignore
    )
    tree = ast.parse(source, CELL_FILENAME)
    compile(tree, CELL_FILENAME, "exec", dont_inherit=True)  # finds more errors, such as a top-level return
    serializer = LauncherSerializer(namespace)
    variables = collect_cell_variables(tree, namespace, serializer)
    with serializer.explain_pickling_errors(variables):
        functions = serializer.track_objects(variables.values())
    check_shadowing(tree, namespace, functions, plan.world_size)
    remapped_variables = {key: _remap_device_name(value) for key, value in variables.items()}
    shard_count = plan.world_size if mentions_rank(source, functions) else 1
    task = _CellTask(source, remapped_variables, options, shard_count)
    job_environment = create_job_environment(name)
    with RankLauncher(plan, timeout_s, serializer) as launcher:
        with serializer.explain_pickling_errors(variables):
            launcher.start(task, job_environment)
        run_path = run_directory.get_runs_directory() / job_environment["WINCORE_RUN_ID"]
        run = DistributedRun(run_path, plan.world_size, name)
        set_last_run(run)
        live_view, next_refresh_time = view and view(run), time.monotonic()

        def refresh_view() -> None:
            nonlocal next_refresh_time
            if live_view and time.monotonic() > next_refresh_time:
                next_refresh_time = time.monotonic() + _REFRESH_INTERVAL_S
                run.refresh()
                live_view.refresh()

        rank_results = []
        end_state: RunState | None = None
        try:
            launcher.wait(refresh_view)
            rank_results = [launcher.get_result(rank) for rank in range(plan.world_size)]
        except (RankError, KeyboardInterrupt) as error:
            end_state = "failed" if isinstance(error, RankError) else "interrupted"
            rank_results = [launcher.get_result(0)] if launcher.request_partial_result() else []
            raise
        finally:
            result = apply_rank_results(rank_results, namespace, serializer, run, plan)
            run.mark_ended(end_state)
            if live_view:
                live_view.close()
            on_end(result)
    return result
