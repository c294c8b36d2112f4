"""Finds the start and end of each validation pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.optimizers import OptimizerTracker
    from wincore_nb.diagnostics.probes.probe_hooks import ProbeHooks


@dataclass(kw_only=True, slots=True)
class ValidationPass:
    """Consecutive forward passes that evaluate a model.

    Attributes:
        step_count: The number of steps that the latest optimizer had taken when the pass began.
        loader_id: The `LoaderEpoch.loader_id` of its DataLoader, or None if it has none.
        has_grad: Whether it began with gradients enabled.
        is_inspected: Whether `InspectionSchedule` selected it for costly checks.
        is_training_data: Whether its batches also feed training, as when a loop measures training accuracy.
            It may become True as late as `Probe.on_validation_end`.
    """

    step_count: int
    loader_id: int | None
    has_grad: bool
    is_inspected: bool
    is_training_data: bool


class ValidationTracker:
    """Calls `Probe.on_validation_begin` and `Probe.on_validation_end`.

    A pass ends when the next activity begins. The exhaustion of its loader does not end it, because
    Accelerate and Lightning fetch one batch ahead.

    Attributes:
        current: The pass in progress.
        follows_no_grad_forward: Whether the trained model's latest call had gradients disabled.
    """

    def __init__(self, optimizers: OptimizerTracker, hooks: ProbeHooks) -> None:
        self.current: ValidationPass | None = None
        self.follows_no_grad_forward = False
        self._optimizers, self._hooks = optimizers, hooks
        self._loader_id: int | None = None  # of the latest batch, until a backward pass consumes it
        self._is_training_loader = self._has_training_loader = False
        self._is_training_mode = self._trains_in_training_mode = False
        self._pass_fetch_count = 0

    def record_loader_start(self) -> None:
        """Record that an iteration over a DataLoader begins."""
        self.end_pass()
        self._loader_id = None

    def record_fetch(self, loader_id: int, is_training_loader: bool) -> None:
        """Record that a DataLoader has returned a batch."""
        if self.current and is_training_loader and self.current.loader_id != loader_id:
            self.end_pass()
        self._loader_id, self._is_training_loader = loader_id, is_training_loader
        self._pass_fetch_count += 1

    def record_forward(self, module: nn.Module, has_grad: bool) -> None:
        """Record the start of a model's call, which may begin or end a pass."""
        current = self.current
        is_new_loader = self._loader_id is not None and not self._is_training_loader
        if not has_grad:
            is_trained = self._optimizers.latest is None or self._optimizers.is_trained(module)
            is_new = is_trained and not self.follows_no_grad_forward
            self.follows_no_grad_forward = is_trained
            if is_new:
                self._hooks.inspection.on_change()
            if (is_trained and not module.training) or (is_new_loader and self._has_training_loader):
                self.begin_pass(has_grad)
            return
        self.follows_no_grad_forward = False
        if current and not current.has_grad:
            # A teacher or a frozen encoder has processed the batch that is now trained on.
            current.is_training_data |= current.loader_id is not None and not self._pass_fetch_count
            self.end_pass()
        elif current and module.training and current.loader_id is None:
            self.end_pass()
        self._is_training_mode = module.training
        if not module.training and (
            is_new_loader and self._has_training_loader
            if self._loader_id is not None
            else self._trains_in_training_mode
        ):
            self.begin_pass(has_grad)

    def record_backward(self) -> None:
        """Record a backward pass, which shows that the latest forward pass was training."""
        if self.current:
            self.current.is_training_data |= self.current.has_grad
            self.end_pass()
        self._has_training_loader |= self._loader_id is not None
        self._trains_in_training_mode = self._is_training_mode
        self._loader_id, self.follows_no_grad_forward = None, False

    def begin_pass(self, has_grad: bool) -> None:
        """Begin a pass, unless one is in progress."""
        if self.current:
            return
        latest, inspection = self._optimizers.latest, self._hooks.inspection
        self._pass_fetch_count = 0
        self.current = ValidationPass(
            step_count=self._optimizers.latest_step_count,
            loader_id=self._loader_id,
            has_grad=has_grad,
            is_inspected=inspection.select_validation_pass(self._loader_id, latest is not None),
            is_training_data=self._loader_id is not None and self._is_training_loader,
        )
        inspection.on_change()
        if notify := self._hooks.on_validation_begin:
            notify(self.current)

    def end_pass(self) -> None:
        """End the pass in progress, if there is one."""
        if validation := self.current:
            self.current, self.follows_no_grad_forward = None, False
            self._hooks.inspection.on_change()
            if notify := self._hooks.on_validation_end:
                notify(validation)
