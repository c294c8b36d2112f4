"""Finds a line that shuffles the inputs and the labels separately, for `not_learning`."""

from __future__ import annotations

from typing import Any

from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb.diagnostics.probes.deferred_read_probe import DeferredReadProbe
from wincore_nb.diagnostics.probes.observed_calls import LossCall, ModelCall
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.data_lines import find_misalignment_line
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse, LoaderStacks, capture_loader_stacks

_COMPARED_STEP = 64
_MIN_LOSS_FRACTION = 0.75  # of the first step's loss


class LabelAlignmentProbe(DeferredReadProbe):
    """Sets the fact "separate_shuffle_source". It looks for the line only if the loss has hardly fallen."""

    name = "label alignment"
    needs_only_inspected_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._loader: LoaderStacks | None = None
        self._model_use: BatchUse | None = None
        self._loss_use: BatchUse | None = None
        self._losses: list[float] = []
        self._read_step: int | None = None

    def on_batch_fetched(self, batch: Any) -> None:
        if self._model_use is None:
            self._loader = capture_loader_stacks()

    def on_model_returned(self, call: ModelCall) -> None:
        if self._model_use is None and call.has_grad and not call.is_validation:
            self._model_use = BatchUse(capture_stack(), self._loader)

    def on_loss_computed(self, call: LossCall) -> None:
        step = self.context.inspection.step
        if call.is_validation or step not in (0, _COMPARED_STEP) or step == self._read_step:
            return
        if call.result.requires_grad and call.result.ndim == 0:
            self._read_step, self._loss_use = step, BatchUse(capture_stack(), self._loader)
            self.reader.start_read(call.result, self._compare_losses)

    def _compare_losses(self, values: list[float]) -> None:
        self._losses += values
        if len(self._losses) != 2 or self._losses[1] < _MIN_LOSS_FRACTION * self._losses[0]:
            return
        if (
            self._model_use
            and self._loss_use
            and (line := find_misalignment_line(self._model_use, self._loss_use))
        ):
            self.context.set_fact("separate_shuffle_source", format_source_location(*line))
