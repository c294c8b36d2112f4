"""Reruns code in a subprocess with synchronous kernel launches, so that a CUDA error has the correct line.

A subprocess is needed because CUDA reads CUDA_LAUNCH_BLOCKING only at initialization, and because a
failed kernel makes CUDA unusable in its process.
"""

from __future__ import annotations

import ast
import os
import random
import re
import traceback
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from wincore_nb._subprocess.pickling import get_main_globals
from wincore_nb._torch import rng_state
from wincore_nb._torch.used_devices import synchronize_used_devices
from wincore_nb._utils.user_code import CELL_FILENAME, SourceLine, is_user_file, register_source_lines
from wincore_nb.multigpu.plan_result import DistributedPlan
from wincore_nb.multigpu.ranks.cells import collect_cell_variables
from wincore_nb.multigpu.ranks.launcher import DEFAULT_TIMEOUT_S, RankLauncher, create_local_plan
from wincore_nb.multigpu.ranks.serialization import LauncherSerializer, RankSerializer
from wincore_nb.trace.reports import BlockingRunReport
from wincore_nb.trace.source_labels import format_source_line
from wincore_nb.trace.stderr_capture import capture_stderr_lines

_FRAME_PATTERN = re.compile(r'File "(.+)", line (\d+)')
_ASSERTION_PATTERN = re.compile(r"(?:.*/)?([\w.]+:\d+): (?:.*: )?block: .*?(Assertion .*)")


def _create_placeholder(
    shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, requires_grad: bool, is_parameter: bool
) -> Any:
    """Create a tensor of small random floats, or of zeros for other dtypes."""
    values = torch.rand(shape, device=device) * (0.02 * dtype.is_floating_point)
    values = values.to(dtype).requires_grad_(requires_grad)
    return torch.nn.Parameter(values, requires_grad) if is_parameter else values


class _PlaceholderSerializer(LauncherSerializer):
    """Serializes CUDA tensors as placeholders, because their values are unreadable after a CUDA error."""

    placeholder_count = 0

    def _reduce_value(self, value: Any) -> Any:
        if issubclass(type(value), torch.Tensor) and value.is_cuda:
            self.placeholder_count += 1
            return _create_placeholder, (
                tuple(value.shape),
                value.device,
                value.dtype,
                value.requires_grad,
                isinstance(value, torch.nn.Parameter),
            )
        return super()._reduce_value(value)


@dataclass
class _BlockingRunJob:
    """The job that the subprocess runs. It executes `source` and returns the error's location."""

    source: str
    variables: dict[str, Any]
    global_rng_state: dict[str, Any]
    outcome: dict[str, Any] = field(default_factory=dict)

    def run(self, serializer: RankSerializer, plan: DistributedPlan) -> None:
        dist.destroy_process_group()  # the user's code does not expect a distributed job
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
            os.environ.pop(name, None)
        get_main_globals().update(self.variables)
        register_source_lines(CELL_FILENAME, self.source.splitlines(keepends=True))
        rng_state.set_global_rng_state(self.global_rng_state)
        torch.autograd.set_detect_anomaly(True, check_nan=False)  # for the forward line of a backward error
        with (
            capture_stderr_lines(b"Assertion `") as assertions,
            warnings.catch_warnings(record=True) as caught_warnings,
        ):
            try:
                exec(compile(self.source, CELL_FILENAME, "exec"), get_main_globals())
                synchronize_used_devices()
            except Exception as error:
                frames = [
                    (frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)
                ]
                self.outcome = {"error": f"{type(error).__name__}: {error}".splitlines()[0], "stack": frames}
        forward = next(
            (text for each in caught_warnings if "Traceback of forward call" in (text := str(each.message))),
            "",
        )
        self.outcome["forward"] = [(file, int(line)) for file, line in _FRAME_PATTERN.findall(forward)]
        self.outcome["assertion"] = next(iter(assertions), None)

    def write_result(self, serializer: RankSerializer, path: Path) -> None:
        serializer.send(self.outcome, path)

    def has_partial_result(self, rank: int) -> bool:
        return False


def _has_cuda_error() -> bool:
    """Return whether an earlier kernel failure has made CUDA unusable in this process."""
    try:
        synchronize_used_devices()
    except RuntimeError:
        return True
    return False


def _build_report(outcome: dict[str, Any], source: str, placeholder_count: int) -> BlockingRunReport:
    def format_user_lines(source_lines: list[SourceLine]) -> list[str]:
        return [
            format_source_line(*source_line, source if source_line[0] == CELL_FILENAME else None)
            for source_line in source_lines
            if is_user_file(source_line[0])
        ]

    stack = format_user_lines(outcome.get("stack", []))
    forward = format_user_lines(outcome["forward"])
    assertion = outcome["assertion"]
    if parts := assertion and _ASSERTION_PATTERN.match(assertion):
        assertion = f"{parts[2]} ({parts[1]})"
    line, forward_line = (lines[-1] if lines else None for lines in (stack, forward))
    return BlockingRunReport(outcome.get("error"), line, stack, forward_line, assertion, placeholder_count)


def run_blocking(
    source: str, namespace: dict[str, Any], timeout_s: float = DEFAULT_TIMEOUT_S
) -> BlockingRunReport:
    """Run code in a subprocess with `CUDA_LAUNCH_BLOCKING=1`, and report the line that fails.

    Args:
        source: The Python code.
        namespace: The variables that the code uses, such as `globals()`. The subprocess gets copies.
        timeout_s: How long the subprocess may make no progress before it is stopped.

    Returns:
        The error and its source line. Both are None if the code succeeds.

    Raises:
        SyntaxError: If `source` is not valid Python.
        SerializationError: If a variable that the code uses cannot be sent to the subprocess.
    """
    __tracebackhide__ = True
    compile(source, CELL_FILENAME, "exec", dont_inherit=True)
    plan = replace(create_local_plan(1, False, timeout_s), backend="gloo")
    if _has_cuda_error():
        serializer: LauncherSerializer = _PlaceholderSerializer(namespace)
        global_rng_state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
        }
    else:
        serializer = LauncherSerializer(namespace)
        global_rng_state = rng_state.get_global_rng_state()
    variables = collect_cell_variables(ast.parse(source), namespace, serializer)
    with RankLauncher(plan, timeout_s, serializer) as launcher:
        with serializer.explain_pickling_errors(variables), torch.random.fork_rng(devices=[]):
            launcher.start(
                _BlockingRunJob(source, variables, global_rng_state), {"CUDA_LAUNCH_BLOCKING": "1"}
            )
        launcher.wait()
        return _build_report(launcher.get_result(0), source, getattr(serializer, "placeholder_count", 0))
