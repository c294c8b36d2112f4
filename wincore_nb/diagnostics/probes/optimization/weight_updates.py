"""Measures how far a step moves the weights, and whether it is gradient ascent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import hypot, isfinite, sqrt
from statistics import median_low
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes.gradients import compute_norms
from wincore_nb.diagnostics.probes.manual_updates import ManualUpdate
from wincore_nb.diagnostics.probes.optimization.loss_graph import LossKind, classify_loss
from wincore_nb.diagnostics.probes.optimization.observation import (
    OptimizationProbe,
    get_max_lr,
    is_torch_optimizer,
)
from wincore_nb.diagnostics.probes.optimization.update_sources import add_update_sources
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack
from wincore_nb.diagnostics.probes.tensor_checks import HALF_DTYPES
from wincore_nb.diagnostics.probes.tensor_samples import can_sample_tensor, get_leading_rows, select_tensors
from wincore_nb.results.formatting import format_dtype

_MAX_SAMPLED_TENSORS = 8
_MAX_OPTIMIZERS = 32
_MAX_SAMPLES = 32  # per optimizer; the newest then replaces the last
_MIN_WEIGHT_RMS = 0.01  # so that weights initialized to zero give a finite ratio
_MIN_FLOAT16_EPS = 3e-8  # anything smaller rounds to zero
_MAX_ASCENT_COSINE = 0.5


@dataclass
class _WeightSnapshot:
    """Copies of the leading rows of a few parameters and of their gradients, before an update."""

    optimizer_id: int
    parameter_ids: list[int]
    weights: list[Tensor]
    gradients: list[Tensor]
    lr: float | None
    peak_lr: float | None


class WeightUpdateProbe(OptimizationProbe):
    """Publishes the `weight_updates` fact, which rules combine with the loss.

    For each optimizer, the fact has the number of parameters, the lines that `add_update_sources` finds
    and `samples`, each with these keys:

    - `step`, `lr`, and `peak_lr`, the learning rate that a scheduler is known to reach.
    - `ratio` and `max_ratio`: the median and the maximum, over layers, of the update-to-weight ratio.
    - `step_size`: the ratio of the update to the gradient, which for plain SGD is the learning rate.
    - `lost`: for 16-bit weights, the fraction of those with a gradient that did not change.
    - `ascent`: why the step increases a loss that is meant to be minimized, if it does.
    """

    name = "weight updates"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._snapshot: _WeightSnapshot | None = None
        self._loss: tuple[LossKind, Tensor] | None = None
        self._pass_count = 0
        self._backward_stack: CallStack = ()
        self._entries: dict[str, dict[str, Any]] = {}

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        self._pass_count += 1
        if not (self._pass_count == 1 and self.context.inspection.is_step_inspected):
            return
        self._backward_stack = capture_stack()
        if len(roots) == len(losses) == 1 and (kind := classify_loss(roots[0], losses[0] is not roots[0])):
            self._loss = kind, losses[0].detach().clone()

    def on_after_backward(self) -> None:
        # No hook runs right before an update that is written by hand.
        latest = self.context.optimizers.latest
        if latest and self._pass_count == 1 and isinstance(optimizer := latest.optimizer(), ManualUpdate):
            self._take_snapshot(optimizer)

    def on_before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool) -> None:
        self._take_snapshot(optimizer)

    def on_after_closure(self, optimizer: Optimizer) -> None:
        self._take_snapshot(optimizer)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        snapshot, loss = self._snapshot, self._loss
        self._snapshot, self._loss, self._pass_count = None, None, 0
        if snapshot is None or snapshot.optimizer_id != id(optimizer) or info.order >= _MAX_OPTIMIZERS:
            return
        by_id = {id(parameter): parameter for parameter in iter_parameters(optimizer)}
        weights = [get_leading_rows(by_id[key]) for key in snapshot.parameter_ids if key in by_id]
        if [(each.shape, each.device) for each in weights] != [
            (each.shape, each.device) for each in snapshot.weights
        ]:
            return
        if info.table.key not in self._entries:
            self._entries[info.table.key] = self._describe_optimizer(optimizer, info, weights[0].dtype)
        if loss and loss[1].device != weights[0].device:
            loss = None
        maximizes = any(group.get("maximize") for group in optimizer.param_groups)
        sizes = [weight.numel() for weight in weights]
        sample = {"step": info.step_count, "lr": snapshot.lr, "peak_lr": snapshot.peak_lr}
        vectors = _measure_update(snapshot, weights) + ([loss[1].reshape(1).float()] if loss else [])
        kind, stack = loss[0] if loss else None, self._backward_stack
        publish = partial(self._publish_sample, info, sample, sizes, kind, stack, maximizes)
        self.reader.start_read(torch.cat(vectors), publish)

    def _take_snapshot(self, optimizer: Optimizer) -> None:
        info = self.context.optimizers.find_info(optimizer)
        if not self.is_inspected(info.step_count if info else 0) or (info and info.order >= _MAX_OPTIMIZERS):
            return
        if self._snapshot and self._snapshot.optimizer_id == id(optimizer):
            return
        candidates = [
            p for p in iter_parameters(optimizer) if p.grad is not None and can_sample_tensor(p.grad)
        ]
        # Biases and normalization weights start at 0 or 1, so their size says nothing about a step's.
        parameters = select_tensors([p for p in candidates if p.ndim > 1] or candidates, _MAX_SAMPLED_TENSORS)
        if parameters:
            scheduled_lrs = [get_max_lr(optimizer, key) for key in ("initial_lr", "max_lr")]
            self._snapshot = _WeightSnapshot(
                id(optimizer),
                list(map(id, parameters)),
                [get_leading_rows(p).to(torch.float32, copy=True) for p in parameters],
                [
                    get_leading_rows(p.grad).to(torch.float32, copy=True)
                    for p in parameters
                    if p.grad is not None
                ],
                get_max_lr(optimizer),
                max((lr for lr in scheduled_lrs if lr is not None), default=None),
            )

    def _describe_optimizer(
        self, optimizer: Optimizer, info: OptimizerInfo, dtype: torch.dtype
    ) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "samples": [],
            "parameter_count": sum(p.numel() for p in iter_parameters(optimizer) if p.requires_grad),
            "source": None,
            "is_manual": isinstance(optimizer, ManualUpdate),
        }
        # Other optimizers may keep float32 copies or compensate for rounding.
        if dtype in HALF_DTYPES and (is_torch_optimizer(optimizer) or entry["is_manual"]):
            entry["half_dtype"] = format_dtype(dtype)
        for group in optimizer.param_groups if is_torch_optimizer(optimizer) else ():
            eps = group.get("eps")
            is_unfused_float16 = not group.get("fused") and any(
                p.dtype is torch.float16 and p.grad is not None for p in group["params"]
            )
            if isinstance(eps, float) and eps < _MIN_FLOAT16_EPS and is_unfused_float16:
                entry["underflowing_eps"] = eps
        return entry

    def _publish_sample(
        self,
        info: OptimizerInfo,
        sample: dict[str, Any],
        sizes: list[int],
        loss_kind: LossKind | None,
        stack: CallStack,
        maximizes: bool,
        values: list[float],
    ) -> None:
        count, entry = len(sizes), self._entries[info.table.key]
        norms, (active_count, lost_count, dot_product, *loss) = values[: 3 * count], values[3 * count :]
        weight_norms, update_norms, gradient_norms = norms[:count], norms[count:-count], norms[-count:]
        # A step without gradients says nothing about the learning rate, nor does one that a scaler skipped.
        if all(map(isfinite, norms)) and any(gradient_norms):
            ratios = [
                update / max(weight, _MIN_WEIGHT_RMS * sqrt(size))
                for update, weight, size in zip(update_norms, weight_norms, sizes, strict=True)
            ]
            sample |= {"ratio": median_low(ratios), "max_ratio": max(ratios)}
            sample["step_size"] = hypot(*update_norms) / hypot(*gradient_norms)
            if "half_dtype" in entry and active_count:
                sample["lost"] = lost_count / active_count
            scale = hypot(*update_norms) * hypot(*gradient_norms)
            is_ascent = maximizes or (entry["is_manual"] and dot_product > _MAX_ASCENT_COSINE * scale > 0)
            if loss_kind and is_ascent and loss[0] > 0:
                sample["ascent"] = "maximize" if maximizes else "update"
            elif loss_kind in ("scaled", "log_probability") and not is_ascent and loss[0] < 0:
                sample["ascent"] = "loss"
            entry["samples"][_MAX_SAMPLES - 1 :] = [sample]
        add_update_sources(entry, info.optimizer(), stack)
        self.context.update_fact("weight_updates", {info.table.key: entry})


def _measure_update(snapshot: _WeightSnapshot, weights: list[Tensor]) -> list[Tensor]:
    """Return two vectors: the norms of the weights, updates and gradients, and three totals."""
    updates = [new.float() - old for new, old in zip(weights, snapshot.weights, strict=True)]
    _, (norms,) = compute_norms(dict(enumerate([*snapshot.weights, *updates, *snapshot.gradients])))
    update, gradient = (
        torch.cat([each.flatten() for each in group]) for group in (updates, snapshot.gradients)
    )
    is_active = gradient != 0
    totals = torch.stack([is_active, is_active & (update == 0)]).sum(dim=1, dtype=torch.float32)
    return [norms, torch.cat([totals, (update * gradient).sum().reshape(1)])]
