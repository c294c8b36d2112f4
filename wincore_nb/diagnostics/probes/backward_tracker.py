"""Follows one thread's backward passes, and measures their gradients in sampled steps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes.gradients import compute_gradient_norms, iter_leaf_tensors
from wincore_nb.diagnostics.probes.optimizers import iter_parameters
from wincore_nb.diagnostics.probes.step_buffer import BACKWARD, OTHER, PROBE
from wincore_nb.diagnostics.probes.step_tracker import StepTracker

_MAX_EXTRA_NORMS = 64  # per step, when a step has more backward passes than predicted
_GRADIENT_PROBE_NAME = "gradient norm"


class BackwardTracker:
    """Marks the backward phase, and calls the probes' backward hooks.

    Attributes:
        total_count: The number of backward passes outside the fast path.
        optimizer_step_count: The number of optimizer steps that ran inside a backward pass.
    """

    def __init__(self, steps: StepTracker) -> None:
        self.total_count = self.optimizer_step_count = 0
        self._steps, self._boundary = steps, steps.boundary
        self._has_stepped = False  # inside the current pass

    def begin_backward(self, roots: Sequence[Any]) -> bool:
        """Record the start of a backward pass from `roots`, and return whether it is the outermost one."""
        steps = self._steps
        if steps.is_in_backward:  # reentrant activation checkpointing
            steps.allows_fast_path = False
            return False
        steps.is_training_thread = True
        if steps.manual.detector:
            self._finish_manual_step(iter_leaf_tensors(roots))
            steps.call_manual_tracker(steps.manual.begin_backward)
        steps.forward.classify_as_training()
        if not steps.forward.has_seen_forward:
            steps.forward.infer_forward_phase()
        steps.handle_boundary()
        steps.phases.mark_phase(BACKWARD)
        steps.is_in_backward = True
        self.total_count += 1
        if steps.closure_count <= 1:  # later evaluations of a closure are a line search
            steps.losses.record_losses(roots)
        if notify := steps.hooks.on_before_backward:
            tensors = [root for root in roots if isinstance(root, Tensor)]
            losses = [steps.losses.get_unscaled_loss(root) for root in tensors if root.numel() == 1]
            notify(losses, [root for root in tensors if root.requires_grad])
        return True

    def end_backward(self, roots: Sequence[Any], is_complete: bool) -> None:
        """Record the end of a backward pass. `is_complete` is False if it raised."""
        steps, phases = self._steps, self._steps.phases
        steps.is_in_backward = False
        if self._has_stepped:
            self._has_stepped = False
            if notify := steps.hooks.on_step_end:
                notify()
        if phases.is_sampled:
            _, start_s, start_event = phases.buffer.marks[0]
            if start_event and not start_event.query():
                phases.buffer.backlog_s = perf_counter() - start_s
        # The inspected steps give a short run more norms than the sampling budget would.
        is_inspected = steps.hooks.inspection.is_step_inspected and steps.schedule.every is None
        if (phases.is_sampled or is_inspected) and is_complete and self._may_be_last_pass():
            self._sample_gradients(roots)
        if is_complete and steps.step_frame is None and not self.optimizer_step_count:
            steps.call_manual_tracker(steps.manual.end_backward, roots, steps.losses.backward_count)
        phases.mark_phase(OTHER)
        if (notify := steps.hooks.on_after_backward) and is_complete:
            notify()

    def record_optimizer_step(self, optimizer: Optimizer) -> None:
        """Record a step inside a backward pass. It has no row."""
        self.optimizer_step_count += 1
        self._has_stepped, self._steps.allows_fast_path = True, False
        if notify := self._steps.hooks.on_before_optimizer_step_in_backward:
            notify(optimizer)

    def record_functional_pass(self, loss: Tensor, inputs: Sequence[Any], grads: Sequence[Any]) -> None:
        """Record a call of `autograd.grad`, which counts only if a manual update follows it."""
        steps = self._steps
        if steps.is_in_backward or steps.readback.capture_count or steps.losses.backward_count:
            return
        self._finish_manual_step(x for x in inputs if isinstance(x, Tensor) and x.is_leaf)
        if steps.manual.record_functional_pass(loss, inputs, grads):
            steps.is_training_thread = True
            steps.forward.classify_as_training()
            steps.phases.mark_phase(OTHER)

    def _finish_manual_step(self, leaves: Iterable[Tensor]) -> None:
        """Finish the step of an update that preceded this pass, and may have replaced the weights."""
        steps = self._steps
        if not steps.has_optimizer:
            steps.call_manual_tracker(steps.manual.follow_replaced_weights, leaves)
        steps.finish_manual_step(has_phases=False)

    def _may_be_last_pass(self) -> bool:
        steps = self._steps
        extra_count = steps.losses.backward_count - steps.optimizers.predict_backward_count()
        return steps.closure_count <= 1 and 0 <= extra_count < _MAX_EXTRA_NORMS

    def _sample_gradients(self, roots: Sequence[Any]) -> None:
        """Start computing gradient norms right after backward, before the loop can clip or unscale them.

        It is not yet known which optimizer will step, so this covers all recent ones.
        """
        if self._boundary.is_disabled(_GRADIENT_PROBE_NAME):
            return
        steps, buffer = self._steps, self._steps.phases.buffer
        steps.phases.mark_phase(PROBE)
        started_s = perf_counter()
        try:
            parameters = map(iter_parameters, steps.optimizers.list_recent_optimizers())
            leaves = iter_leaf_tensors(roots) if steps.remaining_discovery_steps else ()
            ids, vectors = compute_gradient_norms(chain(*parameters, leaves))
            handles = [steps.readback.start_copy(vector, buffer.events, buffer.clock) for vector in vectors]
            buffer.gradients, steps.gradient_cost_s = (ids, handles), perf_counter() - started_s
        except Exception as error:
            self._boundary.disable_probe(_GRADIENT_PROBE_NAME, error)
