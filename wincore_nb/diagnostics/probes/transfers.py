"""Times host-to-device copies, and the source lines that block on the GPU, in sampled steps."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

import wincore_nb
from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb.diagnostics.probes.error_boundary import ProbeErrorBoundary
from wincore_nb.diagnostics.probes.step_buffer import FORWARD, NO_GRAD, OPTIMIZER, OTHER
from wincore_nb.diagnostics.probes.step_tracker import StepTracker

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.dispatch import HookDispatcher
    from wincore_nb.diagnostics.probes.thread_probes import ThreadProbes

_COPY_METHODS = ("to", "cuda")
_READ_METHODS = ("item", "cpu", "tolist", "nonzero", "__bool__", "__float__", "__int__")
_LIBRARIES = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch, wincore_nb))
_MAX_LINES = 200


class _TimedMethod:
    """A descriptor that replaces a Tensor method, and returns the original unless the call is to be timed.

    Tensor subclasses compare against `torch.Tensor.to` by identity, so class access returns the
    original too.
    """

    def __init__(self, name: str, dispatcher: HookDispatcher) -> None:
        self._name, self._bind, self._dispatcher = name, getattr(Tensor, name).__get__, dispatcher

    @skip_dynamo
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        method = self._bind(tensor, owner)
        if not is_dynamo_compiling():
            # Adam calls `item` twice for each parameter, so the slow thread-local read comes last.
            for probes in self._dispatcher.active_probes:
                if (
                    probes.phases.is_timing
                    and type(tensor) is Tensor
                    and probes is self._dispatcher.cache.probes
                ):
                    return probes.transfers.wrap_method(self._name, tensor, method)
        return method


def install_transfer_hooks(dispatcher: HookDispatcher, patches: Patches) -> None:
    """Patch `torch.cuda.synchronize` and, once a thread trains on a GPU, the blocking Tensor methods."""
    descriptors = {name: _TimedMethod(name, dispatcher) for name in (*_COPY_METHODS, *_READ_METHODS)}

    def patch_tensor_methods() -> None:
        with dispatcher.lock:
            while descriptors and dispatcher.active_probes:
                patches.set_attribute(Tensor, *descriptors.popitem())

    def wait_for_gpu(probes: ThreadProbes) -> None:
        probes.phases.on_gpu_found = patch_tensor_methods
        if probes.phases.gpus:
            patch_tensor_methods()

    dispatcher.resume_callbacks.append(wait_for_gpu)
    original = torch.cuda.synchronize

    @wraps(original)
    @skip_dynamo
    def synchronize(*args: Any, **kwargs: Any) -> Any:
        probes = None if is_dynamo_compiling() else dispatcher.cache.probes
        if probes is None or not probes.transfers.is_in_timed_step():
            return original(*args, **kwargs)
        return probes.transfers.time_read("synchronize", original, *args, **kwargs)

    patches.set_attribute(torch.cuda, "synchronize", synchronize)


class TransferTracker:
    """Marks one thread's host-to-device copies, and totals its GPU waits by source line."""

    def __init__(self, steps: StepTracker, boundary: ProbeErrorBoundary) -> None:
        self._phases = steps.phases
        self._guard = boundary
        self._wait_s_by_line: dict[tuple[str, int, str], float] = {}
        self._begin_copy, self._end_copy = (
            boundary("copy", steps.forward.begin_copy),
            boundary("copy", steps.forward.end_copy),
        )
        self._record_wait_safely = boundary("sync", self._record_wait)

    @skip_dynamo
    def is_in_timed_step(self) -> bool:
        phases = self._phases
        in_step = phases.phase in (OTHER, NO_GRAD, FORWARD, OPTIMIZER)
        return phases.is_timing and in_step and bool(phases.gpus) and not is_compiling()

    @skip_dynamo
    def wrap_method(self, name: str, tensor: Tensor, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return the bound `method` of `tensor`, wrapped with a timer if it may copy or block."""
        if tensor.is_cpu:
            is_copy = name in _COPY_METHODS and self.is_in_timed_step()
            return partial(self._time_copy, name, method) if is_copy else method
        return partial(self.time_read, name, method) if name != "cuda" and self.is_in_timed_step() else method

    @skip_dynamo
    def _time_copy(self, name: str, method: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        __tracebackhide__ = True
        mark_index, to_gpu, started_s = self._begin_copy(), False, perf_counter()
        try:
            result = method(*args, **kwargs)
            to_gpu = result.is_cuda
            return result
        finally:
            if to_gpu and not kwargs.get("non_blocking"):  # it first waits for everything queued before it
                self._record_wait_safely(name, perf_counter() - started_s, sys._getframe())
            if mark_index:
                self._end_copy(mark_index, to_gpu)

    @skip_dynamo
    def time_read(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        started_s = perf_counter()
        result = method(*args, **kwargs)
        if name != "to" or (result.is_cpu and not kwargs.get("non_blocking")):
            self._record_wait_safely(name, perf_counter() - started_s, sys._getframe())
        return result

    def _record_wait(self, name: str, wait_s: float, frame: FrameType) -> None:
        """Attribute a wait to the innermost caller outside torch and this package."""
        self._phases.buffer.sync_s += wait_s
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        key = frame.f_code.co_filename, frame.f_lineno, name
        if self._phases.is_sampled and (
            key in self._wait_s_by_line or len(self._wait_s_by_line) < _MAX_LINES
        ):
            self._wait_s_by_line[key] = self._wait_s_by_line.get(key, 0.0) + wait_s

    def list_slowest_lines(self) -> list[dict[str, Any]]:
        """Return the run's `syncs` fact: up to three lines with the longest total wait, longest first."""
        slowest = sorted(self._wait_s_by_line.copy().items(), key=lambda item: -item[1])[:3]
        return [
            {
                "file": os.path.basename(file),
                "line": line,
                "code": linecache.getline(file, line).strip()[:100],
                "call": f"{name.strip('_')}()" if name[0] == "_" or name == "synchronize" else f".{name}()",
            }
            for (file, line, name), wait_s in slowest
            if wait_s > 0.1 * slowest[0][1]
        ]
