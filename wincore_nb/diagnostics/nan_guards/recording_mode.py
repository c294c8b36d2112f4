"""Records the torch calls between module calls, such as those of a hand-written loss."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from wincore_nb._torch import private_api
from wincore_nb._torch.function_overrides import complete_kwargs
from wincore_nb._torch.patches import skip_dynamo
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.diagnostics.nan_guards.call_recorder import CallRecorder, classify_function, has_real_values
from wincore_nb.diagnostics.nan_guards.guarded_calls import GuardedCall
from wincore_nb.diagnostics.nan_guards.module_state import SavedState
from wincore_nb.diagnostics.nan_guards.overhead_meter import OverheadMeter

_FINITE_TEST_NAMES = frozenset({"isnan", "isfinite", "isinf"})
_TEST_NAMES = _FINITE_TEST_NAMES | {"item", "__float__", "detach"}
_ARITHMETIC_PATTERN = re.compile(
    r"(__i)?(add|sub|mul|(true)?div|pow|r?sqrt|log(2|10|1p)?|exp|clamp(_m..)?)__?"
)


class TorchCallListener(NamedTuple):
    """The callbacks of a `CallRecordingMode`.

    Attributes:
        on_loss_tested: Receives each scalar of a graph whose value the loop reads.
        on_gradients: Receives the roots and their gradients after each final `torch.autograd.grad`.
        on_write: Called before a tensor is modified, with whether it is a weight. A scalar such as a running
            loss does not count.
        on_error: Receives an exception that the recording has raised.
    """

    on_loss_tested: Callable[[Tensor], None]
    on_gradients: Callable[[list[Tensor], Any], None]
    on_write: Callable[[bool], None]
    on_error: Callable[[Exception], None]


class CallRecordingMode(TorchFunctionMode):
    """Passes torch calls to a `CallRecorder`.

    It is off the stack during module calls, so it costs nothing there, leaves fused attention enabled and
    adds no guard to compiled code.

    Attributes:
        is_in_call: Whether a torch call is in progress. torch has then taken the mode off the stack.
        has_tested_values: Whether the loop has tested a tensor for NaN since its last backward pass.
    """

    def __init__(self, recorder: CallRecorder, meter: OverheadMeter, listener: TorchCallListener) -> None:
        super().__init__()
        self.is_in_call = self.is_closed = self.has_tested_values = False
        self._recorder, self._meter, self._listener = recorder, meter, listener

    def set_active(self, is_active: bool) -> None:
        """Add the mode to the calling thread's stack, or remove it.

        It lies beneath the modes of the user's `with` blocks, since each of those pops the top of the stack.
        """
        if self.is_in_call:
            return
        mode_count = private_api.get_function_stack_length()
        if not mode_count:
            if is_active:
                private_api.push_function_mode(self)
            return
        modes = [private_api.pop_function_mode()]
        if mode_count == 1 and modes[0] is self and not is_active:
            return
        modes += [private_api.pop_function_mode() for _ in range(mode_count - 1)]
        modes = [mode for mode in reversed(modes) if type(mode) is not CallRecordingMode]
        if is_active:
            modes.insert(1 if modes and _is_default_device(modes[0]) else 0, self)
        for mode in modes:
            private_api.push_function_mode(mode)

    @skip_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = complete_kwargs(func, kwargs)
        if is_compiling() or self.is_closed or self.is_in_call:
            return func(*args, **kwargs)
        meter = self._meter
        self.is_in_call, meter.started_s = True, perf_counter()
        name, call, state = getattr(func, "__name__", ""), None, None
        try:
            try:
                call, state = self._prepare_call(func, name, args, kwargs)
            except Exception as error:
                self._listener.on_error(error)
            meter.guard_s += perf_counter() - meter.started_s
            result = func(*args, **kwargs)
            if call or isinstance(result, (Tensor, tuple, list)):
                meter.started_s = perf_counter()
                try:
                    self._finish_call(func, name, (args, kwargs), result, call, state)
                except Exception as error:
                    self._listener.on_error(error)
                meter.guard_s += perf_counter() - meter.started_s
            return result
        finally:
            self.is_in_call = False

    def _prepare_call(
        self, func: Any, name: str, args: Any, kwargs: Any
    ) -> tuple[GuardedCall | None, SavedState | None]:
        """Save what the call will overwrite: the inputs of a differentiable in-place call, and RNG state."""
        recorder, (kind, is_random) = self._recorder, classify_function(name)
        is_in_place = (kind == "in_place" or kwargs.get("inplace")) and has_real_values()
        if is_in_place and args and isinstance(args[0], Tensor):
            recorder.preserve_constant(args[0])
        if is_in_place or name == "__set__" or kwargs.get("out") is not None:
            self._report_write(name, args[0] if args else None, is_in_place)
        self.has_tested_values |= name in _FINITE_TEST_NAMES
        if not torch.is_grad_enabled():
            recorder.detect_custom_function(sys._getframe(2))
        elif name in _TEST_NAMES and args and args[0].grad_fn is not None and args[0].numel() == 1:
            self._listener.on_loss_tested(args[0])
        if not self._is_recorded(args):
            return None, None
        state = recorder.save_rng_state() if is_random else None
        if call := self._create_in_place_call(func, name, args, kwargs) if is_in_place else None:
            call.state = state
        return call, state

    def _report_write(self, name: str, target: Any, is_in_place: bool) -> None:
        if is_in_place and type(target) is Tensor and target.numel() == 1:
            return
        first = target[0] if isinstance(target, (list, tuple)) and target else target  # of a foreach call
        self._listener.on_write(is_in_place and isinstance(first, nn.Parameter) and name != "requires_grad_")

    def _is_recorded(self, args: Any) -> bool:
        """Without gradients, only calls on batches are recorded, and not those that update parameters."""
        return torch.is_grad_enabled() or (
            any(map(self._recorder.is_batch_data, args)) and not torch.is_inference_mode_enabled()
        )

    def _create_in_place_call(self, func: Any, name: str, args: Any, kwargs: Any) -> GuardedCall | None:
        recorder, has_grad = self._recorder, any(each.requires_grad for each in list_tensors((args, kwargs)))
        if has_grad and name != "requires_grad_" and torch.is_grad_enabled():
            return recorder.create_call(func, (args, kwargs), sys._getframe(), copies_inputs=True)
        if args and not has_grad and _ARITHMETIC_PATTERN.fullmatch(name):
            return recorder.create_in_place_data_call(func, (args, kwargs))
        recorder.unlink_data()  # the call may overwrite the data from which a linked result was computed
        return None

    def _finish_call(
        self,
        func: Any,
        name: str,
        arguments: Any,
        result: Any,
        call: GuardedCall | None,
        state: SavedState | None,
    ) -> None:
        recorder, (args, kwargs) = self._recorder, arguments
        if call and call.in_place_depth:
            recorder.record_data_outputs(call, args[:1])
            return
        if call:
            recorder.record_outputs(call, args[:1] if name == "__setitem__" else list_tensors(result))
            return
        if classify_function(name)[0] == "constructor" or not has_real_values():
            return
        if func is torch.autograd.grad and not kwargs.get("create_graph"):
            self._listener.on_gradients(list_tensors(args[0]), kwargs.get("grad_outputs"))
        if args and isinstance(result, Tensor):
            recorder.batches.propagate_rows(
                name, args[1] if name == "copy_" and args[1:] else args[0], result
            )
        # A call with its own generator cannot be repeated, so its result is a constant.
        if self._is_recorded(args) and kwargs.get("generator") is None and kwargs.get("out") is None:
            recorder.record_torch_result(func, arguments, result, state)


def _is_default_device(mode: object) -> bool:
    """Return whether `mode` is that of `set_default_device`, which torch requires to be at the bottom.

    The mode of `with torch.device(...)` has the same class, but is pushed without being entered.
    """
    return isinstance(mode, private_api.DeviceContext) and hasattr(mode, "old_device")
