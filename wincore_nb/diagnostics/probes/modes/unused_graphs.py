"""Checks `eval_with_grad`: an evaluation builds an autograd graph that no backward pass uses."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import nn
from torch.optim import Optimizer

from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb.diagnostics.probes.model_call_listener import find_batch_tensors
from wincore_nb.diagnostics.probes.modes import evaluation_mode
from wincore_nb.diagnostics.probes.modes.mode_layers import (
    compute_optimized_fraction,
    count_mode_layers,
    get_optimized_ids,
)
from wincore_nb.diagnostics.probes.observed_calls import LossCall, ModelCall
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack, get_innermost_line
from wincore_nb.diagnostics.probes.provenance.mode_lines import find_gradient_switch_line
from wincore_nb.diagnostics.probes.provenance.searches import find_unentered_context
from wincore_nb.diagnostics.probes.tensor_checks import is_plain_tensor
from wincore_nb.diagnostics.probes.validation_tracker import ValidationPass

_CODE = "eval_with_grad"
_MAX_DELAY_STEPS = 3  # until a graph is used: a GAN's generator steps after its discriminator
_MAX_OUTPUTS = 8
_MAX_TRACKED_CALLS = 256


@dataclass(kw_only=True)
class _GraphUse:
    """Whether a backward pass has reached the outputs of one model call. It holds no part of the graph.

    Attributes:
        is_evaluation: Whether the call was in eval mode or in a validation pass.
        was_trained: Whether its model had been trained, for a model that is freed before the check.
        has_loader: Whether its input came from a validation DataLoader.
        has_loss: Whether a built-in loss was computed between it and the next model call.
        age_steps: The number of steps that have ended since.
    """

    model: weakref.ref[nn.Module]
    step: int
    stack: CallStack
    row_count: int
    is_evaluation: bool
    was_trained: bool
    has_loader: bool
    has_loss: bool = False
    is_used: bool = False
    age_steps: int = 0

    def mark_used(self, gradients: Any) -> None:
        self.is_used = True


class UnusedGraphProbe(Probe):
    """Hooks the graph of each inspected model call, and reports evaluations whose hook never runs."""

    name = "unused graphs"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._pending: list[_GraphUse] = []
        self._tracked_count = 0
        self._has_validation_loader = self._trains_with_input_gradients = False
        self._unused: list[_GraphUse] = []
        self._optimized_ids: set[int] = set()
        context.checks.report_skip(_CODE, "No validation pass was observed.")

    def on_validation_begin(self, validation: ValidationPass) -> None:
        self._has_validation_loader = validation.loader_id is not None

    def on_model_returned(self, call: ModelCall) -> None:
        if not call.is_inspected:
            return
        if call.is_validation:
            self.context.checks.report_pass(_CODE, "Validation built no unused autograd graph.")
        if not call.has_grad or self._tracked_count >= _MAX_TRACKED_CALLS:
            return
        inputs = list(find_batch_tensors((call.args, call.kwargs)).values())
        if any(tensor.requires_grad for tensor in inputs):  # saliency, a PINN, or a later stage of a model
            self._trains_with_input_gradients |= not call.is_validation and any(
                tensor.requires_grad and tensor.is_leaf for tensor in inputs
            )
            return
        outputs = islice(iter_leaves_with_paths(call.output, max_depth=2, containers_only=True), _MAX_OUTPUTS)
        # The node of a lazy subclass may never run, although its values are trained on.
        if not (nodes := [each.grad_fn for _, each in outputs if is_plain_tensor(each) and each.grad_fn]):
            return
        use = _GraphUse(
            model=weakref.ref(call.module),
            step=self.context.optimizers.latest_step_count,
            stack=capture_stack(),
            row_count=len(inputs[0]) if inputs and inputs[0].ndim > 1 else 1,
            is_evaluation=call.is_validation or not call.module.training,
            was_trained=self.context.optimizers.is_trained(call.module),
            has_loader=call.is_validation and self._has_validation_loader,
        )
        for node in nodes:
            node.register_prehook(use.mark_used)
        self._tracked_count += use.is_evaluation
        self._pending.append(use)

    def on_loss_computed(self, call: LossCall) -> None:
        if not self._pending or not call.is_inspected or (node := call.result.grad_fn) is None:
            return
        use = self._pending[-1]
        if not (use.is_evaluation or use.has_loss):  # if this loss trains, the call has computed its target
            node.register_prehook(use.mark_used)
        use.has_loss = True

    def on_step_end(self) -> None:
        if self._pending:
            for use in self._pending:
                use.age_steps += 1
            expired = [use for use in self._pending if use.age_steps >= _MAX_DELAY_STEPS]
            self._pending = [use for use in self._pending[len(expired) :] if not use.is_used]
            self._check_calls(expired)

    def on_suspend(self) -> None:
        pending, self._pending = self._pending, []
        self._check_calls([use for use in pending if use.is_evaluation])

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if not info.step_count:
            self._optimized_ids |= get_optimized_ids(optimizer)

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        return 0 if self._pending else None

    def _check_calls(self, uses: list[_GraphUse]) -> None:
        tracker = self.context.optimizers
        has_one_optimizer = tracker.latest is not None and tracker.latest.successor is tracker.latest
        for use in uses:
            # A GAN detaches its generator's output, so training mode alone needs more evidence.
            if use.is_used or not (use.is_evaluation or (use.has_loss and has_one_optimizer)):
                continue
            if self._trains_with_input_gradients and not use.has_loader:  # a PINN's loss needs them
                continue
            model = use.model()
            if use.was_trained if model is None else compute_optimized_fraction(model, self._optimized_ids):
                self._report_call(use, model)

    def _report_call(self, use: _GraphUse, model: nn.Module | None) -> None:
        self._unused.append(use)
        first, checks = self._unused[0], self.context.checks
        label = "model" if model is None else self.context.optimizers.get_model_label(model)
        switch_line = find_gradient_switch_line(first.stack)
        checks.report_finding(
            _CODE,
            first.step,
            get_innermost_line(first.stack),
            created_at=switch_line or find_unentered_context(first.stack, "no_grad", "inference_mode"),
            has_switch=switch_line is not None,
            model=label,
            # Single samples with neither a loss nor a loader are an agent's actions, or generated tokens.
            is_repeated=len(self._unused) > 1 and (first.row_count > 1 or first.has_loss or first.has_loader),
            row_count=first.row_count,
        )
        if len(self._unused) > 1:
            self._tracked_count = _MAX_TRACKED_CALLS
        elif (
            model is not None and not use.is_evaluation and any(layers := count_mode_layers(model, True, ()))
        ):
            evidence = {"model": label, "origin": "training_mode", **layers._asdict()}
            checks.report_finding(
                evaluation_mode.CODE, use.step, get_innermost_line(use.stack), "", **evidence
            )
