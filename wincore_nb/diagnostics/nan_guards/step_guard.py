"""Checks each step of one thread, and investigates the first non-finite one of each incident."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from time import perf_counter
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from wincore_nb._torch.patches import Patches
from wincore_nb.diagnostics.nan_guards import loop_listeners
from wincore_nb.diagnostics.nan_guards.deferred_checks import (
    DeferredCheckQueue,
    GuardedStep,
    build_step_state,
)
from wincore_nb.diagnostics.nan_guards.findings import Finding
from wincore_nb.diagnostics.nan_guards.finite_checks import DeferredMaximum, list_named_floats, scan_tensors
from wincore_nb.diagnostics.nan_guards.guard_owner import GuardOwner
from wincore_nb.diagnostics.nan_guards.guarded_calls import GuardedCall, GuardedPass, may_use_graph_trees
from wincore_nb.diagnostics.nan_guards.incidents import IncidentTracker
from wincore_nb.diagnostics.nan_guards.origin_finder import OriginFinder, may_report_nan

_MAX_UNCHECKED_PASSES = 8  # each holds its batch
_MAX_OUTPUT_TENSORS = 4  # per call
_MAX_RESULTS = 16  # per step
_MAX_RESULT_ELEMENTS = 2**18  # of a larger result, only the maximum is kept


class StepGuard:
    """Guards the thread that creates it, until `close` is called.

    Attributes:
        findings: Those that have not been delivered yet, each with whether its step has ended.
    """

    def __init__(self, owner: GuardOwner) -> None:
        self.findings: deque[tuple[Finding, bool]] = deque()
        self._owner, self._patches, self._incidents = owner, Patches(), IncidentTracker()
        self._passes: list[GuardedPass] = []
        self._has_checked_passes = self._has_explained_passes = self._is_closed = False
        self._results: deque[tuple[GuardedCall, Tensor]] = deque(maxlen=_MAX_RESULTS)
        self._outputs: deque[tuple[GuardedCall, DeferredMaximum, int]] = deque()
        self._finder = OriginFinder(owner, self.disable, self._patches)
        self._deferred = DeferredCheckQueue(owner.can_defer_checks)
        self._observer = loop_listeners.add_guard(self, self._patches)
        loop_listeners.start_observing(self._observer)

    def close(self) -> None:
        """Stop observing. `flush_findings` can still be called."""
        self._is_closed = True
        self._patches.undo()

    def disable(self, error: Exception) -> None:
        self.close()
        self._outputs.clear()
        self._results.clear()
        self._deferred.checks.clear()
        self._passes = []
        self._owner.on_error(error)

    def report_overhead(self, overhead_s: float) -> None:
        self._owner.on_overhead(overhead_s)

    def deliver_findings(self) -> None:
        while self.findings:
            self._owner.on_finding(*self.findings.popleft())

    def flush_findings(self) -> None:
        """Wait for the results that have not been checked, and deliver all findings."""
        with loop_listeners.suspend_observer():
            self.read_queued_checks()
            self.check_remaining_passes()
            if self._results:
                self._check_results()
        if self._is_closed:
            self._passes, self._finder.live_hooks = [], None
        self.deliver_findings()

    def on_call_start(self, call: GuardedCall, frame: FrameType) -> None:
        self.read_deferred_checks()
        if self._owner.selects_call(call):
            self._owner.on_call(call)
            if call.replay_blocker and not self._finder.live_hooks:
                self._finder.start_live_hooks(call.replay_blocker).record_inputs(frame)

    def on_call_end(self, call: GuardedCall, output: Any) -> None:
        owner = self._owner
        if self._finder.live_hooks:
            self._finder.live_hooks.record_model_output(output)
        if not (call.is_model or call.is_compiled or owner.guards_one_model) or not owner.selects_call(call):
            return
        tensors = [values for _, values in list_named_floats(output)[:_MAX_OUTPUT_TENSORS]]
        if owner.guards_one_model or not call.has_grad:
            self._outputs.append((call, DeferredMaximum(tensors), owner.get_step(None)))
            started_s = perf_counter()
            self._check_outputs(wait=len(self._outputs) > _MAX_UNCHECKED_PASSES)
            self._observer.meter.add_check(started_s)
        elif not call.has_backward_pass:
            has_loss = bool(tensors) and not tensors[0].ndim
            for tensor in tensors[:1] if has_loss else tensors:
                self.add_result(call, tensor)

    def on_call_error(self, call: GuardedCall, error: BaseException) -> None:
        """Investigate a call that has raised because it found a NaN, as `torch.distributions` does."""
        if (
            may_report_nan(error)
            and self._owner.selects_call(call)
            and self._incidents.update_state(self, True, self._observer.recorder.step)
        ):
            self._add_finding(self, self._finder.find_error_origin(call), self._owner.get_step(None))

    def add_result(self, call: GuardedCall, tensor: Tensor) -> None:
        """Keep a result for the next check, in case the loop raises or skips `backward` on seeing a NaN."""
        can_keep = tensor.numel() <= _MAX_RESULT_ELEMENTS and not may_use_graph_trees()
        self._results.append((call, tensor.detach() if can_keep else tensor.detach().max()))

    def _check_results(self) -> None:
        """Investigate the first non-finite result on which no backward pass has depended."""
        used_calls = (
            {call for each in self._passes for call in each.collect_calls()} if self._results else set()
        )
        unused = [(call, tensor) for call, tensor in self._results if call not in used_calls]
        self._results.clear()
        if not unused:
            self._incidents.update_state(self, False, self._observer.recorder.step)
            return
        flags = scan_tensors([tensor.max() for _, tensor in unused])  # the maximum ignores a mask's -inf
        nonfinite = [(call, flag) for (call, _), flag in zip(unused, flags, strict=True) if not flag < inf]
        if self._incidents.update_state(self, bool(nonfinite), self._observer.recorder.step):
            call, value = nonfinite[0]
            finding = self._finder.find_origin([GuardedPass(last_call=call)], value)
            self._add_finding(self, finding, self._owner.get_step(None))

    def _check_outputs(self, wait: bool) -> None:
        """Investigate the model outputs whose maximum has reached the host. With `wait`, wait for all."""
        while self._outputs and (wait or self._outputs[0][1].is_ready()):
            call, maximum, step = self._outputs.popleft()
            value = maximum.read_nonfinite_value()
            is_new = self._incidents.update_state(call.function, bool(value), self._observer.recorder.step)
            if is_new and value:
                finding = self._finder.find_origin([GuardedPass(last_call=call)], value)
                if finding and not call.has_grad:  # its samples may be those of a validation set
                    finding["no_grad"] = True
                self._add_finding(call.function, finding, step)
            if self._finder.live_hooks and not self._outputs:
                self._finder.live_hooks.clear_inference_records()

    def read_queued_checks(self) -> None:
        """Wait for the checks of both gradients and outputs, whose replay needs the model's current mode."""
        self.read_deferred_checks()
        self._check_outputs(wait=True)

    def on_backward_start(self, backward_pass: GuardedPass) -> None:
        """Queue the check of the losses ahead of the backward kernels, which keep the GPU busy meanwhile."""
        if self._deferred.is_active:
            magnitudes = [values.abs() for _, values in list_named_floats(backward_pass.losses)]
            backward_pass.loss_maximum = DeferredMaximum(magnitudes)

    def add_backward_pass(self, backward_pass: GuardedPass) -> None:
        self.read_deferred_checks()
        if self._has_checked_passes:  # released only now, because a second optimizer may step on them
            self._passes, self._has_checked_passes, self._has_explained_passes = [], False, False
        self._passes.append(backward_pass)
        if len(self._passes) >= _MAX_UNCHECKED_PASSES:
            self.check_remaining_passes()

    def check_remaining_passes(self) -> None:
        """Check the backward passes on which no optimizer has stepped."""
        if self._has_checked_passes or not self._passes:
            return
        parameters = {id(each): each for one_pass in self._passes for each in one_pass.iter_parameters()}
        gradients = [each.grad for each in parameters.values() if each.grad is not None]
        self.check_step(None, gradients, self._observer.is_scaled)

    def check_step(self, optimizer: Optimizer | None, gradients: Sequence[Tensor], is_scaled: bool) -> None:
        """Check the losses since the previous step, and `gradients`, whose check may be deferred."""
        started_s, step = perf_counter(), GuardedStep(optimizer, self._passes, is_scaled)
        self._check_outputs(wait=True)
        self._check_results()
        self._has_checked_passes = True
        if self._deferred.is_active and self._defer_check(step):
            self._observer.meter.is_host_ahead = True
            return
        self._check_immediately(step, gradients)
        self._observer.meter.add_check(started_s)

    def _check_immediately(self, step: GuardedStep, gradients: Sequence[Tensor]) -> None:
        losses = [(each, loss) for each in step.passes for loss in each.losses]
        started_s = perf_counter()
        flags = scan_tensors([loss for _, loss in losses] + list(gradients))
        if step.optimizer and gradients:
            self._deferred.record_gpu_lag(step.optimizer, gradients[0], perf_counter() - started_s)
        self.read_deferred_checks()
        bad_passes = [each for (each, _), flag in zip(losses, flags, strict=False) if flag]
        value = next(filter(None, flags), 0.0)
        if finding := self._investigate_step(step, value, bad_passes):
            self._add_finding(step.optimizer, finding, self._owner.get_step(None))
        if self._finder.live_hooks and (step.optimizer or value):
            self._finder.live_hooks.clear_records()

    def _defer_check(self, step: GuardedStep) -> bool:
        """If the losses are finite, queue the check of the gradients. Return whether it has been queued."""
        optimizer = step.optimizer
        if self._finder.live_hooks or not (optimizer and step.passes and self._deferred.can_defer(optimizer)):
            return False
        if any(not each.loss_maximum or each.loss_maximum.read_nonfinite_value() for each in step.passes):
            return False
        return self._deferred.add_check(step, self._owner.get_step(optimizer), optimizer)

    def read_deferred_checks(self) -> None:
        """Wait for the deferred checks. Call this before the loop changes state that a replay would read."""
        if not (checks := self._deferred.checks):
            return
        self._deferred.checks = []
        started_s, was_gpu_idle = perf_counter(), checks[-1].maximum.is_ready()
        for check in checks:
            step, value = check.step, check.maximum.read_nonfinite_value() or 0.0
            if value:
                state = build_step_state(checks)
                step = step._replace(passes=[replace(each, state=state) for each in step.passes])
            if finding := self._investigate_step(step, value, []):
                self._add_finding(step.optimizer, finding, check.step_index, has_step_ended=True)
        gpu_s = sum([check.measure_gpu_time_s() for check in checks])
        self._observer.meter.add_deferred_checks(started_s, gpu_s, was_gpu_idle)

    def _investigate_step(
        self, step: GuardedStep, value: float, bad_passes: list[GuardedPass]
    ) -> Finding | None:
        """Store the result of a check, and return the origin of `value` if it starts an incident.

        Args:
            step: The step that was checked.
            value: Its first non-finite value, or 0.
            bad_passes: Those of its passes whose loss is not finite.
        """
        is_overflow = step.is_scaled and bool(value) and not bad_passes
        step_count = self._observer.recorder.step
        is_new = self._incidents.update_step_state(step.optimizer, bool(value), is_overflow, step_count)
        if not is_new or self._has_explained_passes:  # another optimizer has stepped on the same passes
            self._has_explained_passes |= bool(bad_passes)
            return None
        finding = self._finder.find_origin(bad_passes[:1] or step.passes, value, not bad_passes, is_overflow)
        self._has_explained_passes = finding is not None
        return finding

    def _add_finding(
        self, subject: object, finding: Finding | None, step: int, has_step_ended: bool = False
    ) -> None:
        if finding and self._incidents.is_new_finding(subject, finding):
            self.findings.append(({"step": step, **finding}, has_step_ended))
