"""Makes a replay eager and local to this process, and undoes every change that it makes."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from wincore_nb._torch import private_api, rng_state
from wincore_nb._torch.mutable_state_walker import MutableStateWalker
from wincore_nb._torch.patches import Patches
from wincore_nb._torch.private_api import TorchDispatchMode
from wincore_nb._torch.python_state import save_python_state
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb._utils.interrupts import defer_interrupts
from wincore_nb.diagnostics.nan_guards import operators
from wincore_nb.diagnostics.nan_guards.call_recorder import AUTOCAST_DEVICES
from wincore_nb.diagnostics.nan_guards.module_state import GlobalScalars
from wincore_nb.diagnostics.probes.dispatch import hide_from_probes
from wincore_nb.diagnostics.probes.optimizers import DATA_PARALLEL_CLASSES
from wincore_nb.diagnostics.probes.tensor_checks import is_plain_tensor


class ReplayError(Exception):
    """The step cannot be replayed. The message gives the reason, as a clause."""


class _UndoLog(TorchDispatchMode):
    """Copies each tensor from before the replay as it is about to be modified, and refuses collectives."""

    def __init__(self) -> None:
        super().__init__()
        self._new_storages = WeakIdKeyDictionary()
        self._undo_callbacks: list[Callable[[], object]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:  # the other ranks are not replaying
            raise ReplayError("it communicates with other ranks")
        written = operators.list_written_tensors(func, args, kwargs)
        for tensor in written:
            storage = operators.get_storage(tensor)
            if storage is None or storage not in self._new_storages:
                version = 0 if tensor.is_inference() else tensor._version
                self._undo_callbacks.append(partial(_restore_tensor, tensor, tensor.clone(), version))
        for generator in (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)):
            self._undo_callbacks.append(partial(generator.set_state, generator.get_state()))
        result = func(*args, **kwargs)
        if not written and not func.is_view:
            inputs = {id(operators.get_storage(each)) for each in args}  # such as that of `_unsafe_view`
            for output in list_tensors(result):
                if (storage := operators.get_storage(output)) is not None and id(storage) not in inputs:
                    self._new_storages[storage] = True
        return result

    def undo_writes(self) -> None:
        while self._undo_callbacks:
            self._undo_callbacks.pop()()


def _restore_tensor(tensor: Tensor, copy: Tensor, version: int) -> None:
    if tensor.shape != copy.shape:
        tensor.data = copy
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.detach().copy_(copy)
    if not tensor.is_inference():  # a graph that is still alive may have saved it
        private_api.set_version_counters((tensor,), (version,))


@contextmanager
def isolate_replay(
    roots: Iterable[Any], on_backward: Callable[..., object], global_scalars: GlobalScalars
) -> Iterator[None]:
    """Run a block, and then restore the tensors, Python objects and RNG state that it changed.

    Args:
        roots: The modules and functions that the block calls, and their arguments.
        on_backward: Replaces `torch.autograd.backward`, which would accumulate into the real gradients.
        global_scalars: The values that the global variables which `roots` use have inside the block.
    """
    patches, undo_log = Patches(), _UndoLog()
    with defer_interrupts(), hide_from_probes(), ExitStack() as stack:
        walker = MutableStateWalker().visit_roots(roots)
        tensors = [each for each in walker.arrays if is_plain_tensor(each)]
        for undo in (*save_python_state(walker), *map(_save_tensor_attributes, tensors)):
            stack.callback(undo)
        for namespace, name in walker.variables:
            if name in (scalars := global_scalars.get(id(namespace), {})):
                namespace[name] = scalars[name]
        stack.callback(undo_log.undo_writes)
        stack.callback(patches.undo)
        _patch_training_calls(on_backward, patches)
        _enter_eager_contexts(stack)
        if any(isinstance(each, nn.RNNBase) and each.dropout for each in walker.objects):
            # cuDNN keeps its own dropout state, which cannot be restored.
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        with undo_log:
            yield


def _save_tensor_attributes(tensor: Tensor) -> Callable[[], None]:
    """Return a callback that undoes assignments to `data` and `grad`, which call no operator."""
    alias, grad = tensor.detach(), tensor.grad if tensor.is_leaf else None

    def restore_attributes() -> None:
        if tensor.data_ptr() != alias.data_ptr():
            tensor.data = alias
        if tensor.is_leaf and tensor.grad is not grad:
            tensor.grad = grad

    return restore_attributes


def _enter_eager_contexts(stack: ExitStack) -> None:
    stack.enter_context(rng_state.isolate_rng_state())
    stack.enter_context(redirect_stdout(io.StringIO()))
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
        stack.enter_context(torch.autocast(device, enabled=False))
    if "torch._dynamo" in sys.modules:
        set_eval_frame = private_api.dynamo_eval_frame.set_eval_frame  # a stance is fixed in compiled code
        stack.callback(set_eval_frame, set_eval_frame(None))
        stack.enter_context(torch.compiler.set_stance("force_eager"))


def _patch_training_calls(on_backward: Callable[..., object], patches: Patches) -> None:
    """Replace the calls that would change gradients or weights, or whose operators a mode cannot see."""
    thread_id = get_ident()

    def patch_on_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def call_by_thread(*args: Any, **kwargs: Any) -> Any:
            return (replacement if get_ident() == thread_id else original)(*args, **kwargs)

        patches.set_attribute(owner, name, call_by_thread)

    def refuse_call(reason: str, *_: Any) -> None:
        if get_ident() == thread_id:
            raise ReplayError(reason)

    patch_on_thread(torch.autograd, "backward", on_backward)
    patch_on_thread(torch.cuda.CUDAGraph, "replay", partial(refuse_call, "it replays a CUDA graph"))
    patch_on_thread(checkpoint.CheckpointFunction, "apply", _run_checkpoint)
    for owner in (Optimizer, nn.Module):
        patch_on_thread(owner, "zero_grad", lambda *args, **kwargs: None)
    for owner in DATA_PARALLEL_CLASSES:
        patch_on_thread(owner, "forward", lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs))
    handle = register_optimizer_step_pre_hook(partial(refuse_call, "an optimizer steps inside it"))
    patches.add_undo_callback(handle.remove)


def _run_checkpoint(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """Run a reentrant checkpoint as a non-reentrant one, which `torch.autograd.grad` supports."""
    return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def remove_graphed_forwards(function: object) -> None:
    """Restore each `forward` of a model that `make_graphed_callables` or `tune.graphed` has replaced."""
    for module in function.modules() if isinstance(function, nn.Module) else ():
        forward = vars(module).get("forward")
        if "make_graphed_forward" in getattr(forward, "__qualname__", ""):
            del vars(module)["forward"]
        elif forward and hasattr(forward, "replays"):
            vars(module)["forward"] = forward.__wrapped__
