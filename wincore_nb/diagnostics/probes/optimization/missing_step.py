"""Finds gradients that are computed repeatedly, and never applied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._utils.serial_numbers import get_serial_number
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.check_reporter import find_source
from wincore_nb.diagnostics.probes.gradients import iter_leaf_tensors
from wincore_nb.diagnostics.probes.manual_updates import select_weights
from wincore_nb.diagnostics.probes.optimization.observation import OptimizationProbe
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack, get_innermost_line
from wincore_nb.diagnostics.probes.provenance.loop_lines import find_ineffective_step

_CODE = "optimizer_step_missing"
_MIN_PASSES_AT_END = 4
_MIN_DISCARDED_PASSES = 12
_MAX_ACCUMULATED_PASSES = 2048  # more than any gradient accumulation
_MAX_OBSERVED_STEPS = 16


@dataclass
class _IdleOptimizer:
    """An optimizer that has cleared its gradients, and has never stepped."""

    discard_count: int = 0
    backward_line: SourceLine | None = None  # of a pass since its last `zero_grad` that gave it gradients


class MissingStepProbe(OptimizationProbe):
    """Reports `optimizer_step_missing`, for a run with no step and for one of several optimizers.

    A hand-written update counts as a step. Passes in eval mode, or for an input's gradient, are not training.
    """

    name = "missing step"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._pass_count = self._discard_count = 0  # before the first step
        self._has_stepped = self._is_training = self._is_scaled = self._has_optimizer = False
        self._has_idle_optimizer = False  # cheaper to test than `_idle`
        self._first_weight: ref[Tensor] | None = None
        self._stack: CallStack = ()
        self._idle: WeakKeyDictionary[Optimizer, _IdleOptimizer] = WeakKeyDictionary()
        self._zero_grad = self.create_listener([Optimizer.zero_grad], self._record_clearing)
        context.checks.report_skip(_CODE, "No backward pass computed the gradients of a model in training.")

    def on_resume(self) -> None:
        self._zero_grad.set_enabled(True)

    def on_suspend(self) -> None:
        super().on_suspend()
        if self._pass_count >= _MIN_PASSES_AT_END:
            self._report_no_step()

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        if self._has_stepped:
            return
        self._pass_count += 1
        if self._pass_count in (2, 3):
            self._is_scaled = bool(losses and roots) and not losses[0].requires_grad
            self._classify_pass(roots)
        elif self._is_training and self._first_weight and (weight := self._first_weight()) is not None:
            self._discard_count += weight.grad is None
            if self._discard_count == _MIN_DISCARDED_PASSES or self._pass_count == _MAX_ACCUMULATED_PASSES:
                self._report_no_step()

    def on_after_backward(self) -> None:
        for optimizer, idle in self._idle.items() if self._zero_grad.is_enabled else ():
            if idle.backward_line is None and any(p.grad is not None for p in iter_parameters(optimizer)):
                idle.backward_line = find_source()

    def on_before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool) -> None:
        # A wrapper, such as Lookahead, steps the parameters of the optimizer inside it.
        if self._has_idle_optimizer:
            stepped_ids = set(map(id, iter_parameters(optimizer)))
            for other in list(self._idle):
                if not stepped_ids.isdisjoint(map(id, iter_parameters(other))):
                    del self._idle[other]
                    self.context.checks.retract_finding(_CODE, str(get_serial_number(other)))
            self._has_idle_optimizer = bool(self._idle)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if self._has_idle_optimizer:  # a step with a closure had no `on_before_optimizer_step`
            self.on_before_optimizer_step(optimizer, is_scaled=False)
        self._zero_grad.set_enabled(info.step_count < _MAX_OBSERVED_STEPS)

    def on_step_end(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self.context.checks.retract_finding(_CODE)
            self.context.checks.report_pass(_CODE, "A weight update followed the backward passes.")

    def _classify_pass(self, roots: Sequence[Tensor]) -> None:
        """Decide, from two consecutive passes, whether the loop is meant to train the same weights."""
        models = self.context.optimizers.list_trained_modules()
        leaves = list(iter_leaf_tensors(roots))
        weights = select_weights(leaves, bool(models))
        is_repeated = bool(weights and self._first_weight and self._first_weight() is weights[0])
        is_model_training = any(model.training for model in models) and isinstance(
            next(iter(weights), None), nn.Parameter
        )
        is_evaluating = bool(models) and not any(model.training for model in models)
        self._is_training = (
            is_repeated
            and not is_evaluating
            and (bool(self._idle) or (is_model_training and len(leaves) == len(weights)))
        )
        self._first_weight = ref(weights[0]) if weights else None
        self._stack = capture_stack()

    def _record_clearing(self, frame: FrameType) -> None:
        optimizer, tracker = frame.f_locals["self"], self.context.optimizers
        if tracker.find_info(optimizer):
            return
        idle = self._idle.setdefault(optimizer, _IdleOptimizer())
        self._has_idle_optimizer = True
        line, idle.backward_line = idle.backward_line, None
        idle.discard_count += line is not None
        if line and idle.discard_count == _MIN_DISCARDED_PASSES:
            if tracker.latest is None:
                self._report_no_step()
            else:
                name = type(optimizer).__name__
                self.context.checks.report_finding(
                    _CODE, 0, line, str(get_serial_number(optimizer)), idle_optimizer=name
                )

    def _report_no_step(self) -> None:
        if self._is_training and not self._has_stepped:
            self._has_optimizer |= bool(self._idle or self.context.optimizers.creation_lines)
            defect, origin = find_ineffective_step(self._stack)
            self.context.checks.report_finding(
                _CODE,
                0,
                get_innermost_line(self._stack),
                created_at=origin,
                defect=defect,
                passes=self._pass_count,
                has_optimizer=self._has_optimizer,
                scaled=self._is_scaled,
            )
