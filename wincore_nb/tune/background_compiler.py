"""Fills torch's on-disk compilation cache from a subprocess, while this process runs other trials.

The subprocess is suspended during each timing. One busy core stalls every parallel region of OpenMP, which
can slow the collation of a batch down by a factor of 20, and the compiler also benchmarks kernels on the GPU.
"""

from __future__ import annotations

import os
import pickle
import pickletools
import re
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import nn

from wincore_nb import hardware
from wincore_nb._subprocess.launcher import SubprocessLauncher, open_parent_channel
from wincore_nb._subprocess.pickling import (
    PICKLING_ERRORS,
    ByValuePickler,
    DeferredCall,
    SharedGlobals,
    get_main_globals,
)
from wincore_nb._subprocess.watchdog import start_watchdog
from wincore_nb._torch import private_api
from wincore_nb._torch.tensor_tree import list_tensors, map_tensors
from wincore_nb._utils.polling import wait_until
from wincore_nb.experiment.isolation import isolate_side_effects
from wincore_nb.experiment.snapshot import StateSnapshot
from wincore_nb.tune.graph_capture import simulate_capture
from wincore_nb.tune.recipe import Recipe
from wincore_nb.tune.recipe_runner import RecipeRunner

# The kinds of change that determine the compiled graphs.
COMPILED_KINDS = ("tf32", "channels_last", "checkpointing", "compile", "amp")
_MIN_CORE_COUNT, _RESERVED_CORE_COUNT = 4, 2
_MAX_MODEL_BYTES = 2 * 2**30  # the weights are sent through a file
_PROCESS_RAM_BYTES, _CONTEXT_VRAM_BYTES = 4 * 2**30, 2**30
_NICENESS = 10
_KILL_TIMEOUT_S, _JOB_TIMEOUT_S = 5.0, 120.0


@dataclass(frozen=True)
class _ForwardCall:
    """The arguments of a call of the model in `role`, and the autocast dtype around it, if any."""

    role: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast_dtype: torch.dtype | None


@dataclass(frozen=True)
class _CompileJob:
    """Code that makes `models` compile, and the calls that trigger it."""

    models: dict[str, nn.Module]
    code: str
    calls: list[_ForwardCall]
    device: torch.device
    matmul_precisions: tuple[str, str]  # of torch's two interfaces; the second is part of the cache key
    expects_graphs: bool
    cache_key_module: str


def has_spare_resources(runner: RecipeRunner, peak_bytes: int | None) -> bool:
    """Return whether a second process can run the model without starving the trials of cores or memory."""
    loop = runner.loop
    if len(loop.devices) > 1 or loop.device.type != "cuda" or hardware.count_usable_cores() < _MIN_CORE_COUNT:
        return False
    model_bytes = sum(weight.nbytes for model in loop.models for weight in model.parameters())
    used_bytes, total_bytes = hardware.get_ram_bytes()
    return (
        model_bytes <= _MAX_MODEL_BYTES
        and total_bytes - used_bytes > _PROCESS_RAM_BYTES + 2 * model_bytes
        and torch.cuda.mem_get_info(loop.device)[0] > _CONTEXT_VRAM_BYTES + 2 * (peak_bytes or 0)
    )


class BackgroundCompiler:
    """Owns the subprocess. If it fails, the trial compiles in this process instead, and reports any error.

    Attributes:
        recipe: The changes under which the subprocess compiles, or None if it was not started.
    """

    def __init__(self, runner: RecipeRunner) -> None:
        self.recipe: Recipe | None = None
        self._runner, self._cleanup = runner, ExitStack()
        self._launcher = SubprocessLauncher[Literal["job", "ready", "done"]](
            _KILL_TIMEOUT_S, new_process_group=True
        )

    @property
    def has_succeeded(self) -> bool:
        return self.recipe is not None and self._launcher.channel.has_message("done")

    @property
    def is_running(self) -> bool:
        return self._launcher.poll_exit_statuses()[:1] == [None] and not self.has_succeeded

    def start_compiling(self, recipe: Recipe, expects_graphs: bool = False) -> None:
        """Start compiling the loop's models under `recipe`, unless they cannot be pickled.

        Args:
            recipe: The changes that determine the compiled graphs.
            expects_graphs: Whether the compiled code will run in CUDA graphs.
        """
        launcher = self._cleanup.enter_context(self._launcher)
        worker_count = max(1, hardware.count_usable_cores() - _RESERVED_CORE_COUNT)
        uses_cuda = self._runner.loop.device.type == "cuda"
        try:
            # The subprocess imports its libraries while this process pickles the models.
            process = launcher.start_process(
                f"from {__name__} import run_compile_job; run_compile_job({uses_cuda})",
                {"TORCHINDUCTOR_COMPILE_THREADS": str(min(worker_count, 8)), **os.environ},
            )
            start_watchdog(launcher, process.pid)
            job = self._build_job(recipe, expects_graphs)
            with launcher.channel.get_path("job").open("wb") as file:
                # Dynamo looks up the globals of a notebook's function in `__main__`.
                main_globals = SharedGlobals(get_main_globals(), DeferredCall(get_main_globals))
                ByValuePickler(file, shared_globals=main_globals).dump(job)
            launcher.channel.send_message("ready")
        except (OSError, *PICKLING_ERRORS):
            self.close()
        else:
            self.recipe, self._runner.pause_background_work = recipe, self._suspend_subprocess

    def wait_for_cache(self, reserved_s: float) -> None:
        """Wait until the subprocess has finished, or only `reserved_s` of the budget remains."""
        deadline = self._runner.deadline
        _ = private_api.inductor_compile_fx  # a slow import, which loading from the cache needs
        if self._runner.loop.device.type == "cuda":  # Triton's workers would otherwise start during timings
            private_api.inductor_async_compile.maybe_warm_pool()
        while self.is_running and deadline.get_remaining_s() > reserved_s:
            deadline.report_progress()
            wait_until(lambda: not self.is_running, 0.2)

    def close(self) -> None:
        """Kill the subprocess and its compiler workers."""
        self._cleanup.close()
        if self.recipe is not None:
            self._runner.contention_monitor.exclude_recent_gpu_use()
        self.recipe, self._runner.pause_background_work = None, nullcontext

    def _suspend_subprocess(self) -> AbstractContextManager[None]:
        self._runner.contention_monitor.exclude_recent_gpu_use()
        process = self._launcher.processes[0]  # once it has exited, another process may have its PID
        return hardware.suspend_process_tree(process.pid) if process.poll() is None else nullcontext()

    def _build_job(self, recipe: Recipe, expects_graphs: bool) -> _CompileJob:
        loop, calls = self._runner.loop, dict[nn.Module, Any]()
        device_type = loop.device.type

        def record_call(model: nn.Module, args: Any, kwargs: Any) -> None:
            if torch.is_grad_enabled() and model not in calls:
                is_autocast = torch.is_autocast_enabled(device_type)
                arguments = map_tensors(
                    lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), (args, kwargs)
                )
                calls[model] = *arguments, torch.get_autocast_dtype(device_type) if is_autocast else None

        with self._runner.apply_recipe(Recipe()) as applied, ExitStack() as hooks:
            for model in loop.models:
                hooks.enter_context(model.register_forward_pre_hook(record_call, with_kwargs=True))
            applied.run_sample_step()
        models = {role: each for role, each in loop.get_objects_by_role().items() if role.startswith("model")}
        # The subprocess has no optimizer, for which to convert state or scale losses.
        code = re.sub(
            r".*scale_losses.*|, optimizer\d+",
            "",
            recipe.render_code({role: role for role in loop.get_objects_by_role()}),
        )
        model_calls = [_ForwardCall(role, *calls[model]) for role, model in models.items() if model in calls]
        precisions = torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision
        return _CompileJob(
            models, code, model_calls, loop.device, precisions, expects_graphs, find_cache_key_module()
        )


def find_cache_key_module() -> str:
    """Return the name of the first module in `sys.modules` that has imported torch.

    It is part of every compilation cache key, because a pickled `torch.contiguous_format` refers to it.
    """
    operations = pickletools.genops(pickle.dumps(torch.contiguous_format))
    return next(argument for _, argument, _ in operations if isinstance(argument, str))


def set_cache_key_module(name: str) -> None:
    """Make `find_cache_key_module` return `name`, so that cache keys equal those of another process."""
    vars(sys.modules.setdefault(name, ModuleType(name)))["torch"] = torch
    for other_name in [each for each in list(sys.modules) if each != name]:
        sys.modules[other_name] = sys.modules.pop(other_name)


def run_compile_job(uses_cuda: bool) -> None:
    """The main function of the subprocess: run one forward and backward pass of each model."""
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    channel = open_parent_channel()  # type: ignore[var-annotated]
    if uses_cuda:  # Triton's compiler workers take seconds to start
        private_api.inductor_async_compile.maybe_warm_pool()
    wait_until(lambda: channel.has_message("ready"), _JOB_TIMEOUT_S)
    job: _CompileJob = channel.read_message("job")
    set_cache_key_module(job.cache_key_module)
    torch.set_float32_matmul_precision(job.matmul_precisions[0])
    torch.backends.cuda.matmul.fp32_precision = job.matmul_precisions[1]
    if job.device.type == "cuda":
        torch.cuda.set_device(job.device)
    with isolate_side_effects(StateSnapshot()), simulate_capture() if job.expects_graphs else nullcontext():
        exec(job.code, dict(job.models))
        for call in job.calls:
            with torch.autocast(job.device.type, call.autocast_dtype, call.autocast_dtype is not None):
                output = job.models[call.role](*call.args, **call.kwargs)
            if outputs := [each for each in list_tensors(output) if each.requires_grad]:
                torch.autograd.backward(outputs, [torch.zeros_like(each) for each in outputs])
    channel.send_message("done")
