"""Follows the module calls, backward passes and optimizer steps of one thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._torch import private_api
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.diagnostics.nan_guards.batch_tracker import TensorTable
from wincore_nb.diagnostics.nan_guards.call_recorder import CallRecorder, has_real_values
from wincore_nb.diagnostics.nan_guards.graph_recording import GraphRecording
from wincore_nb.diagnostics.nan_guards.guarded_calls import (
    CallOutput,
    GuardedCall,
    GuardedPass,
    may_use_graph_trees,
)
from wincore_nb.diagnostics.nan_guards.layer_events import LayerEventSwitch
from wincore_nb.diagnostics.nan_guards.overhead_meter import OverheadMeter
from wincore_nb.diagnostics.nan_guards.recording_mode import CallRecordingMode, TorchCallListener
from wincore_nb.diagnostics.probes.fast_path import is_on_stack

if TYPE_CHECKING:
    from wincore_nb.diagnostics.nan_guards.step_guard import StepGuard

_MIN_SWITCHED_MODULES = 10  # a smaller model's events cost less than disabling and enabling them


class LoopRegion(NamedTuple):
    """A function call in progress.

    Attributes:
        kind: "call", "backward", "step", "closure" for a step with a closure, or "other". Calls are recorded
            only outside every region but a "closure".
        on_return: Receives the result, unless the function raises.
    """

    frame: FrameType
    kind: str
    on_return: Callable[[Any], object] | None = None


type BeginHandler = Callable[[LoopObserver, FrameType], LoopRegion | None]


class LoopObserver:
    """Records one thread's calls, and notifies its `guards`. Each `begin_*` method takes a starting frame.

    Attributes:
        regions: The observed function calls in progress, outermost first.
        is_recording: Whether a module call that starts now is an outermost one.
        is_scaled: Whether a GradScaler has scaled a loss since its last update.
        capture: The CUDA graph that is being captured, or None.
    """

    def __init__(self) -> None:
        self.guards: list[StepGuard] = []
        self.recorder, self.meter, self.layer_events = CallRecorder(), OverheadMeter(), LayerEventSwitch()
        listener = TorchCallListener(
            self._add_tested_loss, self._add_functional_pass, self._prepare_write, self.report_error
        )
        self.mode = CallRecordingMode(self.recorder, self.meter, listener)
        self.regions: list[LoopRegion] = []
        self.is_recording = True
        self.is_scaled = False
        self._has_optimizer = self._is_updating_weights = self._has_ended_step = False
        # Lightning passes a closure to every step. It may contain the last backward pass, or none.
        self._has_pass_before_step = self._has_empty_closure = False
        self._call: GuardedCall | None = None
        self._nested_backward_count = 0
        self._optimizer: Optimizer | None = None  # whose step is in progress
        self._unscaled_losses = TensorTable[Tensor]()
        self.capture: GraphRecording | None = None

    def report_error(self, error: Exception) -> None:
        for guard in list(self.guards):
            guard.disable(error)

    def read_deferred_checks(self) -> None:
        for guard in self.guards:
            guard.read_deferred_checks()

    def _prepare_write(self, is_weight: bool) -> None:
        self.read_deferred_checks()
        if is_weight:  # as in sharpness-aware minimization, between two backward passes
            self._check_remaining_passes()

    def _check_remaining_passes(self) -> None:
        for guard in self.guards if self.capture is None else ():
            guard.check_remaining_passes()

    def _add_tested_loss(self, loss: Tensor) -> None:
        source = self.recorder.find_input(loss)
        if (
            isinstance(source, CallOutput)
            and source.call.first_step == self.recorder.step
            and not self.capture
        ):
            for guard in self.guards:
                guard.add_result(source.call, loss)

    def enter_region(self, begin: BeginHandler, frame: FrameType) -> None:
        """Call `begin` with the function mode off, and then deliver the guards' findings."""
        if (call_frame := self.layer_events.call_frame) and not is_on_stack(call_frame):
            self.exit_region(None, RuntimeError())  # a tool replaced `forward`, so its return was missed
        self.meter.started_s = perf_counter()
        self.mode.set_active(False)
        try:
            if region := begin(self, frame):
                self.regions.append(region)
        except Exception as error:
            self.report_error(error)
        self.resume_loop()
        self.meter.guard_s += perf_counter() - self.meter.started_s

    def exit_region(self, result: Any, error: BaseException | None) -> None:
        """End the innermost region, whose function has returned `result` or raised `error`."""
        self.meter.started_s, region = perf_counter(), self.regions.pop()
        self.mode.set_active(False)
        try:
            if error is None and region.on_return:
                region.on_return(result)
            elif error is not None and region.kind == "call" and self._call and not self.capture:
                for guard in self.guards:
                    guard.on_call_error(self._call, error)
        except Exception as guard_error:
            self.report_error(guard_error)
        if region.kind == "call":
            self._call = None
            self.layer_events.enable_events()
        if region.kind in ("step", "closure"):
            self._optimizer, self._is_updating_weights = None, False
        if self._has_ended_step or region.kind in ("step", "closure"):
            self._finish_step()
        self.resume_loop()
        self.meter.guard_s += perf_counter() - self.meter.started_s

    def _finish_step(self) -> None:
        self._has_ended_step, overhead_s = False, self.meter.finish_step()
        self.recorder.advance_step()
        for guard in self.guards:
            guard.report_overhead(overhead_s)

    def resume_loop(self) -> None:
        regions = self.regions
        self.is_recording = not regions or (len(regions) == 1 and regions[0].kind == "closure")
        if self.is_recording and self.guards and not self._is_updating_weights:
            self.mode.set_active(True)
        for guard in self.guards:  # last, because the user's callback may raise in order to end the run
            if guard.findings:
                guard.deliver_findings()

    def begin_module_call(self, frame: FrameType) -> LoopRegion:
        region = self._begin_call(frame, module := frame.f_locals["self"])
        if (call := self._call) and call.layout and call.layout.module_count >= _MIN_SWITCHED_MODULES:
            self.layer_events.disable_events(module, frame)
        return region

    def begin_compiled_call(self, frame: FrameType) -> LoopRegion | None:
        return self._begin_call(frame, frame.f_locals["fn"]) if self.is_recording else None

    def _begin_call(self, frame: FrameType, function: Callable[..., Any]) -> LoopRegion:
        if not has_real_values() or torch.compiler.is_compiling():
            return LoopRegion(frame, "other")
        variables = frame.f_locals
        call = self.recorder.create_outer_call(function, (variables["args"], variables["kwargs"]), frame)
        self._call, self._nested_backward_count, self._is_updating_weights = call, 0, False
        for guard in self.guards if self.capture is None else ():
            guard.on_call_start(call, frame)
        return LoopRegion(frame, "call", partial(self._end_call, call, variables["args"]))

    def _end_call(self, call: GuardedCall, args: tuple[Any, ...], output: Any) -> None:
        self.recorder.record_outputs(call, list_tensors(output))
        if args and isinstance(output, Tensor) and not output.requires_grad:  # a transform or a frozen model
            self.recorder.batches.propagate_rows("forward", args[0], output)
        if call.layout and call.state:
            call.layout.detect_host_rng(call.state)
        for guard in self.guards if self.capture is None else ():
            guard.on_call_end(call, output)

    def begin_backward(self, frame: FrameType) -> LoopRegion | None:
        if any(region.kind == "backward" for region in self.regions):  # reentrant checkpointing
            return None
        variables = frame.f_locals
        backward_pass = self._create_pass(list_tensors(variables["tensors"]), variables["grad_tensors"])
        for guard in self.guards if self.capture is None else ():
            guard.on_backward_start(backward_pass)
        return LoopRegion(frame, "backward", lambda _: self._end_backward(backward_pass))

    def _add_functional_pass(self, roots: list[Tensor], gradients: Any) -> None:
        """Record a call of `torch.autograd.grad` on a loss, whose result the loop may assign to `grad`."""
        if gradients is None and not self.capture:
            backward_pass = self._create_pass(roots, None)
            for guard in self.guards:
                guard.add_backward_pass(backward_pass)

    def _create_pass(self, roots: list[Tensor], gradients: Any) -> GuardedPass:
        unscaled = self._unscaled_losses.get_value
        losses = [loss if (loss := unscaled(root)) is not None else _keep_loss(root) for root in roots]
        backward_pass = GuardedPass(losses=losses)
        if self._call:
            self._nested_backward_count += 1
            self._call.has_backward_pass = True
            backward_pass.last_call, backward_pass.backward_number = self._call, self._nested_backward_count
        else:
            find_input = self.recorder.find_input
            gradients = gradients if isinstance(gradients, (list, tuple)) else [gradients] * len(roots)
            backward_pass.roots = [find_input(root) for root in roots]
            backward_pass.root_gradients = [None if each is None else find_input(each) for each in gradients]
        return backward_pass

    def _end_backward(self, backward_pass: GuardedPass) -> None:
        if self.capture:
            self.capture.passes.append(backward_pass)
            return
        for guard in self.guards:
            guard.add_backward_pass(backward_pass)
        self._has_pass_before_step, self.mode.has_tested_values = self._optimizer is None, False
        if self._optimizer:  # the weights change as soon as the closure returns
            self._is_updating_weights, self._has_empty_closure = True, False
            self._check_step(self._optimizer)
        elif not self._has_optimizer:  # the loop may update the weights by hand
            for guard in self.guards:
                guard.check_remaining_passes()
            self._has_ended_step = True

    def begin_optimizer_step(self, frame: FrameType) -> LoopRegion | None:
        if self.is_scaled and self._optimizer:  # the scaler has launched its own check
            self.meter.end_launch()
        variables = frame.f_locals
        (optimizer, *args), kwargs = variables["args"], variables["kwargs"]
        closure = kwargs.get("closure", args[0] if args else None)
        return self._begin_step(frame, optimizer, callable(closure) and not isinstance(closure, nn.Module))

    def begin_scaler_step(self, frame: FrameType) -> LoopRegion | None:
        if not frame.f_locals["self"]._enabled:
            return None
        self.is_scaled = True
        return self._begin_step(frame, frame.f_locals["optimizer"], has_closure=False)

    def _begin_step(self, frame: FrameType, optimizer: Optimizer, has_closure: bool) -> LoopRegion | None:
        if self._optimizer or private_api.get_current_graph_task_id() != -1:
            return None
        self._optimizer, self._has_optimizer = optimizer, True
        if self.capture:
            self.capture.add_optimizer(optimizer, self.is_scaled)
        elif not has_closure or self._has_pass_before_step:
            self._check_step(optimizer)
        self._is_updating_weights, self._has_empty_closure = self._has_empty_closure, has_closure
        return LoopRegion(frame, "closure" if has_closure else "step")

    def _check_step(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        gradients = [grad for group in groups for each in group["params"] if (grad := each.grad) is not None]
        for guard in self.guards:
            guard.check_step(optimizer, gradients, self.is_scaled)

    def begin_scaling(self, frame: FrameType) -> LoopRegion:
        scaler, loss = frame.f_locals["self"], frame.f_locals["outputs"]

        def record_scaled_loss(scaled_loss: Any) -> None:
            self.is_scaled = True
            if isinstance(loss, Tensor):
                self._unscaled_losses.set_value(scaled_loss, _keep_loss(loss))
                self.recorder.record_alias(scaled_loss, loss)

        return LoopRegion(frame, "other", record_scaled_loss if scaler._enabled else None)

    def begin_scale_update(self, frame: FrameType) -> LoopRegion:
        self.is_scaled = False
        return LoopRegion(frame, "other")

    def begin_fetch(self, frame: FrameType) -> LoopRegion:
        return LoopRegion(frame, "other", partial(self.recorder.record_fetch, frame.f_locals["self"]))

    def begin_sampling(self, frame: FrameType) -> LoopRegion:
        return LoopRegion(
            frame, "other", partial(self.recorder.batches.record_request, frame.f_locals["self"])
        )

    def begin_clipping(self, frame: FrameType) -> LoopRegion:
        self.mode.has_tested_values = True  # the loop receives the gradients' norm
        return LoopRegion(frame, "other")

    def begin_zero_grad(self, frame: FrameType) -> LoopRegion:
        if self.mode.has_tested_values and self.is_recording:  # the loop may have skipped a non-finite step
            self._check_remaining_passes()
        return LoopRegion(frame, "other")

    def begin_mode_change(self, frame: FrameType) -> None:
        for guard in self.guards if self.is_recording and self.capture is None else ():
            guard.read_queued_checks()

    def begin_unrecorded_call(self, frame: FrameType) -> LoopRegion:
        return LoopRegion(frame, "other")


def _keep_loss(loss: Tensor) -> Tensor:
    return loss.detach().clone() if may_use_graph_trees() else loss.detach()
