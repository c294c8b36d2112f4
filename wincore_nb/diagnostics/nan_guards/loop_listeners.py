"""Routes the start and end of torch's functions to the calling thread's `LoopObserver`.

It listens through `sys.monitoring`, so it patches nothing and stores nothing on a module.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import unwrap
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wincore_nb._torch import private_api
from wincore_nb._torch.code_monitor import add_return_listener, add_start_listener
from wincore_nb._torch.patches import Patches, SharedPatches
from wincore_nb.diagnostics.nan_guards import graph_handlers
from wincore_nb.diagnostics.nan_guards.loop_observer import BeginHandler, LoopObserver
from wincore_nb.diagnostics.probes.call_observer import MODULE_CALL_CODE

if TYPE_CHECKING:
    from wincore_nb.diagnostics.nan_guards.step_guard import StepGuard


class _ThreadObserver(threading.local):
    observer: LoopObserver | None = None


_thread = _ThreadObserver()


def add_guard(guard: StepGuard, patches: Patches) -> LoopObserver:
    """Notify `guard` of the calling thread's training until `patches` is undone, and return the observer.

    Raises:
        RuntimeError: Other tools hold all of the unreserved `sys.monitoring` tool ids.
    """
    _shared_listeners.add_listener(guard, patches)
    # Each guard has its own listeners, so that `LayerEventSwitch` disables no events that another one needs.
    _listen_to_code(MODULE_CALL_CODE, partial(_on_module_start), patches)
    observer = _thread.observer
    if observer is None or not observer.guards:
        observer = _thread.observer = LoopObserver()
    observer.guards = [*observer.guards, guard]
    patches.add_undo_callback(partial(_remove_guard, observer, guard))
    return observer


def start_observing(observer: LoopObserver) -> None:
    """Start recording. On a new thread, a guard is added as the first module call begins."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        frames += [frame] if frame.f_code is MODULE_CALL_CODE else []
        frame = frame.f_back
    if frames and not observer.regions:
        observer.enter_region(LoopObserver.begin_module_call, frames[-1])
    else:
        observer.resume_loop()


@contextmanager
def suspend_observer() -> Iterator[None]:
    """Hide the block from the calling thread's observer. A listener needs no such block."""
    observer, _thread.observer = _thread.observer, None
    if observer:
        observer.mode.set_active(False)
    try:
        yield
    finally:
        _thread.observer = observer
        if observer:
            observer.resume_loop()


def _remove_guard(observer: LoopObserver, guard: StepGuard) -> None:
    observer.guards = [each for each in observer.guards if each is not guard]
    if not observer.guards:
        observer.mode.is_closed = True  # another thread cannot take it off the stack
        observer.recorder.unlink_results()
        observer.layer_events.close()
        if _thread.observer is observer:
            _thread.observer = None
            observer.mode.set_active(False)


def _on_module_start(frame: FrameType) -> None:
    observer = _thread.observer
    if observer and observer.is_recording and not observer.mode.is_in_call:
        observer.enter_region(LoopObserver.begin_module_call, frame)


def _on_start(begin: BeginHandler, frame: FrameType) -> None:
    observer = _thread.observer
    if observer and not observer.mode.is_in_call:
        observer.enter_region(begin, frame)


def _on_mode_change(frame: FrameType) -> None:
    """Read the queued checks before `train` or `eval` changes what a replay would compute."""
    variables = frame.f_locals
    if variables["mode"] != getattr(variables["self"], "training", None):
        _on_start(LoopObserver.begin_mode_change, frame)


def _on_return(frame: FrameType, result: Any) -> None:
    observer = _thread.observer
    if observer and observer.regions and observer.regions[-1].frame is frame:
        observer.exit_region(result, None)


def _on_error(frame: FrameType, error: BaseException) -> None:
    observer = _thread.observer
    if observer and observer.regions and observer.regions[-1].frame is frame:
        observer.exit_region(None, error)


def _listen_to_code(code: CodeType, on_start: Callable[[FrameType], None], patches: Patches) -> None:
    if not (
        add_start_listener([code], on_start, _on_error, patches)
        and add_return_listener([code], partial(_on_return), patches)
    ):
        raise RuntimeError("Other tools hold all of the unreserved sys.monitoring tool ids.")


def _install_listeners(guards: list[StepGuard], patches: Patches) -> None:
    graph_class, iterator_class = torch.cuda.CUDAGraph, private_api.BaseDataLoaderIter
    # These loop over all parameters or samples, which the function mode would slow down.
    unrecorded = (Tensor.backward, GradScaler.unscale_, nn.utils.clip_grad_value_, DataLoader.__iter__)
    handlers: dict[Any, BeginHandler] = {
        **dict.fromkeys(unrecorded, LoopObserver.begin_unrecorded_call),
        **dict.fromkeys((Optimizer.zero_grad, nn.Module.zero_grad), LoopObserver.begin_zero_grad),
        nn.utils.clip_grad_norm_: LoopObserver.begin_clipping,
        torch.autograd.backward: LoopObserver.begin_backward,
        GradScaler.scale: LoopObserver.begin_scaling,
        GradScaler.step: LoopObserver.begin_scaler_step,
        GradScaler.update: LoopObserver.begin_scale_update,
        iterator_class.__next__: LoopObserver.begin_fetch,
        iterator_class._next_index: LoopObserver.begin_sampling,
        graph_class.capture_begin: graph_handlers.begin_capture,
        graph_class.capture_end: graph_handlers.begin_capture_end,
        graph_class.replay: graph_handlers.begin_graph_replay,
    }
    for function, begin in handlers.items():
        _listen_to_code(unwrap(function).__code__, partial(_on_start, begin), patches)
    add_start_listener([nn.Module.train.__code__], _on_mode_change, _on_error, patches)
    step_code = _find_nested_code(Optimizer.profile_hook_step, "wrapper")
    _listen_to_code(step_code, partial(_on_start, LoopObserver.begin_optimizer_step), patches)

    def listen_to_compiled_calls() -> None:
        code = _find_nested_code(
            private_api.dynamo_eval_frame._TorchDynamoContext.__call__, "compile_wrapper"
        )
        _listen_to_code(code, partial(_on_start, LoopObserver.begin_compiled_call), patches)

    patches.call_after_import("torch._dynamo", listen_to_compiled_calls)


def _find_nested_code(function: Callable[..., Any], name: str) -> CodeType:
    constants = unwrap(function).__code__.co_consts
    return next(each for each in constants if isinstance(each, CodeType) and each.co_name == name)


_shared_listeners = SharedPatches(_install_listeners)
