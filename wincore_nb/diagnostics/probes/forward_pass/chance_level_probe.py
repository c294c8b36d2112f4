"""Publishes what `not_learning` compares the loss with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import isfinite, log, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes.deferred_read_probe import DeferredReadProbe
from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import (
    COPY_OPERATIONS,
    VIEW_OPERATIONS,
    follow_inputs,
    get_operation,
    get_sequence_number,
    get_shape,
    get_softmax_dim,
    list_inputs,
    list_loss_nodes,
)
from wincore_nb.diagnostics.probes.forward_pass.loss_inputs import CLASS_LOSSES, REGRESSION_LOSSES
from wincore_nb.diagnostics.probes.observed_calls import LossCall
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.tensor_checks import has_local_values

_SCALING_OPERATIONS = VIEW_OPERATIONS | {"Mul", "Div"}
_PROBABILITY_OPERATIONS = frozenset({"Add", "Rsub", "Clamp", "Gather"})  # as in log(1 - p + eps)
_MIN_SAMPLES = 8
_MAX_SAMPLED_ELEMENTS = 2**16


class _ObservedLoss(NamedTuple):
    """The latest built-in loss. `softness` is nonzero if a binary loss has targets between 0 and 1."""

    sequence_number: int
    name: str
    class_count: int | None
    row_count: int
    value: Tensor
    variation: Tensor
    softness: Tensor


class ChanceLevelProbe(DeferredReadProbe):
    """Sets the fact "chance_level" for each optimizer whose loss is a multiple of one built-in loss.

    For a hand-written cross-entropy, "loss" is None, and "level" assumes that it is an unweighted mean.

    Its keys are "loss" (the function), "class_count", "level" (the step's loss for uniform predictions, or
    None if it is not meaningful), "variation" (see `_measure_variation`), "step" (of that measurement) and
    "row_count" (the largest number of targets in a step).
    """

    name = "chance level"
    needs_only_inspected_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._loss: _ObservedLoss | None = None
        self._scales: list[Tensor] = []  # the ratio of each backward pass's loss to the built-in one
        self._step = 0
        self._written_loss: tuple[int, int] | None = None
        self._row_counts: dict[str, int] = {}  # by optimizer
        self._is_complete = True  # whether every backward pass of this step has a scale

    def on_loss_computed(self, call: LossCall) -> None:
        prediction, target, result = call.prediction, call.target, call.result
        if call.is_validation or result.grad_fn is None or call.options.get("reduction") != "mean":
            return
        if target is None or not has_local_values(prediction) or not has_local_values(target):
            return
        if call.name in CLASS_LOSSES and prediction.ndim > 1:
            # With soft targets, the lowest possible loss may be close to that of a uniform prediction.
            class_count = None if target.is_floating_point() else prediction.size(1)
        elif call.name.startswith("binary_cross_entropy"):
            is_weighted = any(call.options.get(name) is not None for name in ("weight", "pos_weight"))
            class_count = None if is_weighted else 2
        elif call.name in REGRESSION_LOSSES:
            class_count = None
        else:
            return
        variation = _measure_variation(prediction, target if call.name in REGRESSION_LOSSES else None)
        number = get_sequence_number(result.grad_fn)
        value = result.detach().to(torch.float32, copy=True)  # the loop may scale the loss in place
        row_count = len(target) if target.is_floating_point() and target.ndim else target.numel()
        is_binary = call.name.startswith("binary")
        softness = (target * (1 - target)).max().float() if is_binary else torch.zeros_like(value)
        self._loss = _ObservedLoss(number, call.name, class_count, row_count, value, variation, softness)

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        loss, step = self._loss, self.context.inspection.step
        if step != self._step:  # a step with many backward passes stops being inspected before it ends
            self._step, self._scales, self._is_complete = step, [], True
        if loss and len(losses) == len(roots) == 1 and _is_multiple(roots[0], loss.sequence_number):
            self._scales.append(losses[0].detach().reshape(()).to(loss.value, non_blocking=True) / loss.value)
        else:
            self._is_complete = False
        if loss is None and step == 1:
            self._written_loss = _classify_written_loss(roots)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        loss, scales, is_complete = self._loss, self._scales, self._is_complete
        self._loss, self._scales, self._is_complete = None, [], True
        written_loss, self._written_loss = self._written_loss, None
        if written_loss and info.table.key:
            class_count, row_count = written_loss
            fact = {"loss": None, "class_count": class_count, "level": log(class_count), "variation": None}
            fact |= {"step": info.step_count, "row_count": row_count}
            self.context.update_fact("chance_level", {info.table.key: fact})
        elif loss and scales and is_complete and info.table.key:
            key = info.table.key
            self._row_counts[key] = max(self._row_counts.get(key, 0), loss.row_count * len(scales))
            publish = partial(self._publish_chance_level, key, info.step_count, loss.name, loss.class_count)
            values = [torch.stack(scales).sum(), loss.variation, loss.softness]
            self.reader.start_read(torch.stack(values), publish)

    def _publish_chance_level(
        self, key: str, step: int, name: str, class_count: int | None, values: list[float]
    ) -> None:
        scale, variation, softness = values
        if isfinite(scale) and scale > 0:
            fact = {
                "loss": name,
                "class_count": class_count,
                "level": scale * log(class_count) if class_count and not softness else None,
                "variation": variation if isfinite(variation) else None,
                "step": step,
                "row_count": self._row_counts[key],
            }
            self.context.update_fact("chance_level", {key: fact})


def _classify_written_loss(roots: Sequence[Tensor]) -> tuple[int, int] | None:
    """Return the numbers of classes and of rows, if `roots` is a hand-written cross-entropy."""
    for node in list_loss_nodes(roots):
        if get_operation(node) == "Log":
            node, _ = follow_inputs(list_inputs(node)[0], COPY_OPERATIONS | _PROBABILITY_OPERATIONS)
        elif get_operation(node) not in ("LogSoftmax", "LogSigmoid"):
            continue
        operation, shape = get_operation(node), get_shape(node)
        if operation.endswith("Sigmoid") and shape:
            return 2, shape[0]
        # With a temperature, the targets are soft, and the lowest loss may be close to chance level.
        if operation.endswith("Softmax") and shape and get_operation(list_inputs(node)[0]) != "Div":
            class_count = shape[get_softmax_dim(node)]
            return (class_count, prod(shape) // class_count) if class_count > 1 else None
    return None


def _is_multiple(root: Tensor, sequence_number: int) -> bool:
    """Return whether `root` is the node with this sequence number, times a constant."""
    node = root.grad_fn
    while node is not None and get_sequence_number(node) != sequence_number:
        inputs = list_inputs(node)
        node = inputs[0] if len(inputs) == 1 and get_operation(node) in _SCALING_OPERATIONS else None
    return node is not None


def _measure_variation(prediction: Tensor, target: Tensor | None) -> Tensor:
    """Return the standard deviation of predictions across the batch, relative to that of `target` if given.

    It is NaN for a small batch.
    """
    if prediction.ndim == 0 or len(prediction) < _MIN_SAMPLES or (target is not None and target.ndim == 0):
        return prediction.new_full((), torch.nan, dtype=torch.float32)
    row_count = max(_MIN_SAMPLES, len(prediction) * _MAX_SAMPLED_ELEMENTS // prediction.numel())

    def compute_deviation(tensor: Tensor) -> Tensor:
        return tensor[:row_count].float().std(0, correction=0).mean()

    deviation = compute_deviation(prediction)
    return deviation if target is None else deviation / compute_deviation(target)
