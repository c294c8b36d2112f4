"""Records a step of the user's loop as one `LossProgram` per backward pass."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from itertools import count
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from wincore_nb._torch.function_overrides import complete_kwargs
from wincore_nb._torch.patches import Patches
from wincore_nb._torch.rng_state import get_global_rng_state
from wincore_nb._torch.tensor_tree import flatten_tree, list_tensors
from wincore_nb._utils.user_code import find_user_line
from wincore_nb.check.loss_program import (
    LossProgram,
    RecordedCall,
    is_shared_leaf,
    list_call_outputs,
    select_dependencies,
)
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack, list_user_frames
from wincore_nb.experiment.loop_driver import LoopDriver

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_MAX_SAMPLED_ELEMENTS = 4096  # per parameter


@dataclass
class RecordedStep:
    """One step of the loop. Its gradients are results of `sample_gradients`.

    Attributes:
        programs: One for each backward pass that starts from a scalar.
        accumulated_gradient: The gradient after the last backward pass, without any `GradScaler` scale.
        applied_gradient: The gradient that the optimizer received.
    """

    programs: list[LossProgram] = field(default_factory=list)
    accumulated_gradient: Tensor | None = None
    applied_gradient: Tensor | None = None


def record_step(driver: LoopDriver, parameters: Sequence[Tensor]) -> RecordedStep:
    """Run and record the loop's next step, sampling the gradients of `parameters`.

    Raises:
        LoopFinishedError: The loop ended first.
    """
    __tracebackhide__ = True
    recorder, patches = _StepRecorder(parameters), Patches()
    try:
        recorder.install(patches)
        driver.run_step()
    finally:
        patches.undo()
    return recorder.step


@torch.no_grad()  # so that the recorder ignores these calls
def sample_gradients(parameters: Sequence[Tensor]) -> Tensor:
    """Return evenly spaced elements of each parameter's gradient, as one vector on the CPU."""
    samples = [torch.zeros(0)]
    for parameter in parameters:
        stride = 1 + parameter.numel() // _MAX_SAMPLED_ELEMENTS
        if (gradient := parameter.grad) is None:
            samples.append(torch.zeros(len(range(0, parameter.numel(), stride))))
        else:
            samples.append(gradient.to_dense().flatten()[::stride].real.to("cpu", torch.float32, copy=True))
    return torch.cat(samples)


def _find_layer_name(function: Callable[..., Any]) -> str | None:
    """Return the name of the module `function` in the first argument of the user's innermost call."""
    frames = list_user_frames() if isinstance(function, nn.Module) else []
    if not frames or not frames[0].f_code.co_argcount:
        return None
    parent = frames[0].f_locals.get(frames[0].f_code.co_varnames[0])
    layers = parent.named_modules() if isinstance(parent, nn.Module) else ()
    return next((name for name, layer in layers if layer is function), None)


class _StepRecorder(TorchFunctionMode):
    """Records module calls whole, and torch calls between them. A value with no gradient is a constant."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.step = RecordedStep()
        self._parameters = parameters
        self._calls: list[RecordedCall] = []
        self._constants: dict[int, Tensor] = {}
        self._unrecorded_slots: set[int] = set()  # such as the output of a custom autograd function
        self._slots = WeakIdKeyDictionary()
        self._slot_counter = count()
        self._loss_scale = 1.0
        self._thread_id = get_ident()
        self._is_installed = self._is_mode_entered = self._is_in_call = False

    def install(self, patches: Patches) -> None:
        call_module, scale_loss = nn.Module.__call__, torch.amp.GradScaler.scale

        def record_module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._is_recording():
                return call_module(module, *args, **kwargs)
            return self._record_call(module, args, kwargs)

        def record_scale(scaler: Any, loss: Any) -> Any:
            scaled_loss = scale_loss(scaler, loss)
            if isinstance(loss, Tensor) and loss in self._slots:
                self._slots[scaled_loss], self._loss_scale = self._slots[loss], scaler.get_scale()
            return scaled_loss

        def record_applied_gradient(*_: object) -> None:
            self.step.applied_gradient = sample_gradients(self._parameters)

        patches.set_attribute(nn.Module, "__call__", record_module_call)
        patches.set_attribute(torch.amp.GradScaler, "scale", record_scale)
        for owner in (Tensor, torch.autograd):
            patches.set_attribute(owner, "backward", self._wrap_backward(owner.backward))
        patches.add_undo_callback(register_optimizer_step_pre_hook(record_applied_gradient).remove)
        patches.add_undo_callback(self._uninstall)
        self._is_installed = True
        self._set_mode_entered(True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = complete_kwargs(func, kwargs)
        if self._is_recording() and any(each.requires_grad for each in list_tensors((args, kwargs))):
            return self._record_call(func, args, kwargs)
        return func(*args, **kwargs)

    def _uninstall(self) -> None:
        self._is_installed = False
        self._set_mode_entered(False)

    def _set_mode_entered(self, is_entered: bool) -> None:
        if is_entered and not self._is_mode_entered:
            self.__enter__()
        elif self._is_mode_entered and not is_entered:
            self.__exit__(None, None, None)
        self._is_mode_entered = is_entered

    def _is_recording(self) -> bool:
        is_idle = self._is_mode_entered and not self._is_in_call
        return is_idle and get_ident() == self._thread_id and torch.is_grad_enabled()

    def _record_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._is_in_call = True
        try:
            inputs, spec = flatten_tree((args, kwargs))
            constants: dict[int, Tensor] = {}
            input_slots = [self._assign_slot(each, constants) for each in inputs]
            rng_state = get_global_rng_state() if isinstance(function, nn.Module) else None
            result = function(*args, **kwargs)
            outputs = list_call_outputs(function, args, result)
            if any(each.requires_grad for each in outputs):
                slots = [next(self._slot_counter) for _ in outputs]
                for output, slot in zip(outputs, slots, strict=True):
                    if not is_shared_leaf(output):
                        self._slots[output] = slot
                dtypes = {
                    device: torch.get_autocast_dtype(device)
                    for device in _AUTOCAST_DEVICES
                    if torch.is_autocast_enabled(device)
                }
                self._constants |= constants
                origin = capture_stack(), _find_layer_name(function)
                self._calls.append(
                    RecordedCall(function, spec, input_slots, slots, dtypes, rng_state, *origin)
                )
            return result
        finally:
            self._is_in_call = False

    def _assign_slot(self, tensor: Tensor, constants: dict[int, Tensor]) -> int:
        """Return the slot of a recorded output, or else add `tensor` to `constants` under a new slot."""
        if tensor in self._slots:
            return int(self._slots[tensor])
        slot = next(self._slot_counter)
        constants[slot] = tensor if is_shared_leaf(tensor) else tensor.detach().clone()
        if not tensor.is_leaf:
            self._unrecorded_slots.add(slot)
        return slot

    def _wrap_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(backward)
        def record_backward(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._is_mode_entered or self._is_in_call or get_ident() != self._thread_id:
                return backward(*args, **kwargs)
            # The driver may suspend the loop in `backward`, which must not be inside `__torch_function__`.
            self._set_mode_entered(False)
            gradients = list_tensors((args[1:2], kwargs.get("gradient"), kwargs.get("grad_tensors")))
            self._add_program(args[0] if args else None, gradients[0] if gradients else None)
            try:
                return backward(*args, **kwargs)
            finally:
                if self._is_installed:
                    self.step.accumulated_gradient = sample_gradients(self._parameters) / self._loss_scale
                    self._set_mode_entered(True)

        return record_backward

    def _add_program(self, loss: object, gradient: Tensor | None) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1 or loss not in self._slots:
            return
        calls = select_dependencies(self._calls, [loss_slot := self._slots[loss]])
        slots = {slot for call in calls for slot in call.input_slots}
        program = LossProgram(
            calls,
            {slot: self._constants[slot] for slot in sorted(slots) if slot in self._constants},
            loss_slot,
            loss.item() / self._loss_scale,
            find_user_line(sys._getframe()),
            is_complete=slots.isdisjoint(self._unrecorded_slots),
            gradient_scale=1.0 if gradient is None else gradient.item(),
        )
        self.step.programs.append(program)
