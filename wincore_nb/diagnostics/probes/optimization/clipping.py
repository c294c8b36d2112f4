"""Checks what happens to gradients between `backward` and the step: clipping and unscaling."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from math import inf
from types import FrameType
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from wincore_nb._torch.patches import Patches
from wincore_nb._utils.user_code import SourceLine, find_user_line
from wincore_nb.diagnostics.probes.check_reporter import find_source
from wincore_nb.diagnostics.probes.optimization.observation import OptimizationProbe
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.scalers import ScalerListener, add_scaler_listener, has_unscaled

_MISPLACED, _NOT_UNSCALED = "gradient_clipping_misplaced", "gradients_not_unscaled"
_MIN_CALLS = 2
_MAX_CALLS = 256  # observed per run
_MIN_SCALED_THRESHOLD = 256  # a threshold this large has been multiplied by the loss scale


class ClippingProbe(OptimizationProbe):
    """Reports `gradient_clipping_misplaced` and `gradients_not_unscaled`.

    A clipping call is effective if an optimizer steps before the next backward pass.
    """

    name = "gradient clipping"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        functions = (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, nn.utils.clip_grads_with_norm_)
        self._clipping = [self.create_listener(functions, self._record_clipping)]
        self._patches = Patches()
        self._scaler: ref[GradScaler] | None = None  # the one that scaled a loss of this step
        self._has_backward = False  # since the last step
        self._pending_lines: list[tuple[SourceLine | None, bool]] = []  # each with `_has_backward`
        self._effective_lines: set[SourceLine | None] = set()
        self._counts: Counter[tuple[SourceLine | None, str]] = Counter()
        self._call_count = 0
        self._is_observing = False
        context.checks.report_skip(_MISPLACED, "The inspected steps did not clip gradients.")
        context.checks.report_skip(_NOT_UNSCALED, "The inspected steps used no GradScaler.")

    def on_resume(self) -> None:
        self._set_observing(True)

    def on_suspend(self) -> None:
        self._set_observing(False)

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        self._has_backward = True
        if self._is_observing and len(self._clipping) == 1:
            self._listen_to_accelerate()
        if self._pending_lines:
            for line, had_backward in self._pending_lines:
                if not had_backward and line not in self._effective_lines:
                    self._count_finding(_MISPLACED, line, "outside_step")
            self._pending_lines.clear()

    def on_before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool) -> None:
        scaler = self._scaler and self._scaler()
        if not (scaler and is_scaled and self._is_observing):
            return
        is_scaler_step = self.context.phases.buffer.skipped is True
        if is_scaler_step or has_unscaled(scaler):
            self.context.checks.report_pass(_NOT_UNSCALED, "The GradScaler unscales the gradients.")
        elif any(parameter.grad is not None for parameter in iter_parameters(optimizer)):
            self._count_finding(_NOT_UNSCALED, find_source(), "optimizer_step")

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        for line, _ in self._pending_lines:
            if line not in self._effective_lines:
                self._effective_lines.add(line)
                self.context.checks.retract_finding(_MISPLACED, f"{line} outside_step")
                self.context.checks.report_pass(_MISPLACED, "Clipping runs between backward and the step.")
        self._pending_lines.clear()
        self._has_backward, self._scaler = False, None
        self._set_observing(self.is_inspected(info.step_count + 1))

    def _set_observing(self, is_observing: bool) -> None:
        if is_observing != self._is_observing:  # the scaler's listener ends the fast path
            self._patches.undo()
            if is_observing:
                scaler_listener = ScalerListener(self.context.boundary(self.name, self._record_scaler))
                add_scaler_listener(scaler_listener, self._patches)
        self._is_observing = is_observing
        for listener in self._clipping:
            listener.set_enabled(is_observing and self._call_count < _MAX_CALLS)

    def _listen_to_accelerate(self) -> None:
        """Observe `Accelerator.clip_grad_norm_`, which calls no torch function if no gradient exists."""
        if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
            self._clipping.append(self.create_listener([accelerator.clip_grad_norm_], self._record_clipping))
            self._set_observing(True)

    def _record_scaler(self, scaler: GradScaler, loss: Any, scaled_loss: Any) -> None:
        self._scaler = ref(scaler)

    def _record_clipping(self, frame: FrameType) -> None:
        self._call_count += 1
        if self._call_count == _MAX_CALLS:
            self._set_observing(self._is_observing)
        arguments = frame.f_locals
        threshold = arguments.get("max_norm", arguments.get("clip_value"))
        if not isinstance(threshold, (int, float)) or threshold == inf:  # infinity only measures the norm
            return
        line = find_user_line(frame)
        scaler = self._scaler and self._scaler()
        if (line, self._has_backward) in self._pending_lines:  # the clipping functions call each other
            return
        self._pending_lines.append((line, self._has_backward))
        if getattr(scaler, "unscales_after_backward", False):  # set by `wc.tune.with_loss_scaling`
            return
        if scaler and self._has_backward and not has_unscaled(scaler) and threshold < _MIN_SCALED_THRESHOLD:
            self._count_finding(_MISPLACED, line, "before_unscale")

    def _count_finding(self, code: str, line: SourceLine | None, cause: str) -> None:
        self._counts[line, cause] += 1
        if self._counts[line, cause] == _MIN_CALLS:
            self.context.checks.report_finding(code, 0, line, f"{line} {cause}", cause=cause)
