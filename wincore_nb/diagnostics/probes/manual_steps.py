"""Turns the updates that a `ManualUpdateDetector` finds into steps of the record."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from wincore_nb.diagnostics.probes.gradients import compute_norms, iter_leaf_tensors
from wincore_nb.diagnostics.probes.manual_updates import ManualUpdate, ManualUpdateDetector, select_weights
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.step_buffer import OPTIMIZER, OTHER
from wincore_nb.diagnostics.probes.tensor_samples import can_sample_tensor

_MAX_WEIGHT_SEARCHES = 32  # of the autograd graph
_MAX_FUNCTIONAL_PASSES = 1024  # per step


class ManualStepTracker:
    """Follows the weights of backward passes after which no optimizer has stepped.

    Attributes:
        detector: None while an optimizer steps as expected, so that such a loop pays nothing.
    """

    def __init__(self, context: ProbeContext) -> None:
        self.detector: ManualUpdateDetector | None = None
        self._phases, self._readback, self._optimizers = context.phases, context.readback, context.optimizers
        self._search_count = 0
        self._gradient_state: object = None  # of the detector's weights, before the current backward pass
        self._functional_losses: list[tuple[Any, bool]] = []  # of `autograd.grad`, since the last step
        self._functional_gradients: tuple[list[int], list[Any]] | None = None

    def reset_detection(self) -> None:
        """Stop following any weights, because an optimizer has stepped."""
        self.detector = None
        self._functional_losses.clear()

    def follow_replaced_weights(self, leaves: Iterable[Tensor]) -> None:
        """If the last update created new tensors, find them among the `leaves` of the next pass."""
        if self.detector and self.detector.may_have_new_weights():
            has_model = bool(self._optimizers.list_trained_modules())
            self.detector.adopt_weights(select_weights(leaves, has_model))

    def begin_backward(self) -> None:
        self._gradient_state = self.detector and self.detector.get_gradient_state()

    def end_backward(self, roots: Sequence[Any], backward_count: int) -> None:
        """Count a backward pass towards an update. Look for the weights if a step is overdue."""
        detector, optimizers = self.detector, self._optimizers
        if detector and detector.get_gradient_state() != self._gradient_state:
            detector.record_pass()
            return
        is_first = optimizers.latest is None or (detector is not None and not detector.has_live_weights())
        overdue_count = 1 if is_first else optimizers.predict_backward_count() + 2
        if backward_count != overdue_count or self._search_count >= _MAX_WEIGHT_SEARCHES:
            return
        if detector := self._select_detector(iter_leaf_tensors(roots)):
            detector.record_pass()

    def record_functional_pass(self, loss: Tensor, inputs: Sequence[Any], grads: Sequence[Any]) -> bool:
        """Hold the loss and gradient norms of `autograd.grad`, and return whether `inputs` may be weights."""
        pairs = [(x, g) for x, g in zip(inputs, grads, strict=True) if isinstance(x, Tensor) and x.is_leaf]
        detector = self._select_detector(leaf for leaf, _ in pairs) if pairs else None
        if detector is None or len(self._functional_losses) >= _MAX_FUNCTIONAL_PASSES:
            return False
        detector.record_pass()
        self._functional_losses.append((self._start_copy(loss), False))
        self._functional_gradients = None
        if self._phases.is_sampled and detector.pass_count == 1:
            ids, vectors = compute_norms(
                {id(x): g for x, g in pairs if g is not None and can_sample_tensor(g)}
            )
            self._functional_gradients = ids, [self._start_copy(vector) for vector in vectors]
        return True

    def detect_step(self, has_phases: bool) -> tuple[ManualUpdate, int] | None:
        """If the weights were updated, complete the step's buffer and return the update and its pass count.

        Args:
            has_phases: False if the next forward pass has already run, and so is part of this step's time.
        """
        detector, phases = self.detector, self._phases
        if detector is None:
            return None
        if not detector.detect_update():
            if not detector.pass_count:  # after an update that is not reported
                self._functional_losses.clear()
            return None
        buffer, pass_count, detector.pass_count = phases.buffer, detector.pass_count, 0
        if self._functional_losses:
            buffer.losses, self._functional_losses = self._functional_losses, []
            buffer.gradients, buffer.backward_count, has_phases = (
                self._functional_gradients,
                pass_count,
                False,
            )
        if detector.replaces_weights and buffer.gradients:
            buffer.gradients = detector.translate_ids(buffer.gradients[0]), buffer.gradients[1]
        if not self._optimizers.find_info(detector.update):  # earlier passes belong to unrecorded updates
            del buffer.losses[:-pass_count]
        if not has_phases:
            buffer.has_phases = False
        elif phases.phase == OTHER:
            phases.set_mark_phase(-1, OPTIMIZER)
        return detector.update, pass_count

    def _select_detector(self, leaves: Iterable[Tensor]) -> ManualUpdateDetector | None:
        """Return the detector for the weights among `leaves`, replacing one for other weights."""
        weights = select_weights(leaves, bool(self._optimizers.list_trained_modules()))
        if weights and self.detector and self.detector.has_same_weights(weights):
            return self.detector
        self._search_count += 1
        if not weights or self._search_count > _MAX_WEIGHT_SEARCHES:
            return None
        self.detector = ManualUpdateDetector(weights, self._readback)
        return self.detector

    def _start_copy(self, value: Tensor) -> Any:
        buffer = self._phases.buffer
        return self._readback.start_copy(value, buffer.events, buffer.clock)
