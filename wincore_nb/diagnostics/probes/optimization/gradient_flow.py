"""Checks that each step uses the gradients of its own backward passes: all of them, and no others."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._utils.user_code import SourceLine, find_user_line, is_user_file, iter_stack_lines
from wincore_nb.diagnostics.probes.gradients import compute_norms, iter_leaf_tensors
from wincore_nb.diagnostics.probes.inspection_schedule import INITIAL_STEP_COUNT
from wincore_nb.diagnostics.probes.manual_updates import ManualUpdate
from wincore_nb.diagnostics.probes.optimization.observation import OptimizationProbe
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack, get_innermost_line
from wincore_nb.diagnostics.probes.provenance.loop_lines import find_ineffective_clearing
from wincore_nb.diagnostics.probes.provenance.optimizer_lines import find_manual_clearing_line
from wincore_nb.diagnostics.probes.tensor_samples import can_sample_tensor, get_leading_rows, select_tensors

_NOT_CLEARED, _CLEARED_EARLY = "zero_grad_missing", "gradients_cleared_before_step"
_MAX_SAMPLED_TENSORS = 16
_MAX_PASSES = 64  # measured per step
_MIN_AFFECTED_STEPS = 2


@dataclass
class _PassRecord:
    """One backward pass. `before` and `after` are indices into `_StepRecord.norms`.

    Attributes:
        stack: The user's lines on the stack of the call, innermost first.
        ends_in_optimizer: Whether the parameters nearest to the loss are the optimizer's.
        clearing_line: The last `zero_grad` between this pass and the next pass or the step.
        consumer_order: The order of another optimizer that stepped right after this pass.
    """

    stack: tuple[SourceLine, ...]
    weight_versions: list[int]
    ends_in_optimizer: bool
    before: int
    after: int | None = None
    clearing_line: SourceLine | None = None
    consumer_order: int | None = None


@dataclass
class _StepRecord:
    """The norms of a sample of an optimizer's gradients, at each event between two of its steps."""

    parameter_ids: list[int]
    norms: list[Tensor] = field(default_factory=list)
    passes: list[_PassRecord] = field(default_factory=list)
    at_step: int | None = None
    pass_count: int = 0
    batch_count: int = 0
    closure_count: int = 0
    step_line: SourceLine | None = None


class GradientFlowProbe(OptimizationProbe):
    """Reports `zero_grad_missing` and `gradients_cleared_before_step`.

    It compares values, because `.data.zero_()` and `p.grad = None` call no function that could be observed.
    """

    name = "gradient flow"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._records: dict[OptimizerInfo, _StepRecord] = {}
        self._counts: Counter[tuple[str, str]] = Counter()  # steps, by optimizer label and outcome
        self._stack: CallStack = ()  # of the latest inspected step
        self._zero_grad = self.create_listener(
            [Optimizer.zero_grad, nn.Module.zero_grad], self._record_clearing
        )
        for code in (_NOT_CLEARED, _CLEARED_EARLY):
            context.checks.report_skip(code, "It needs three steps that each follow a backward pass.")

    def on_batch_fetched(self, batch: Any) -> None:
        for record in self._records.values():
            record.batch_count += 1

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        if not self._records:
            return
        is_measuring = False
        for info, record in self._records.items():
            record.pass_count += 1
            if record.pass_count <= _MAX_PASSES and (parameters := _get_sample(info, record)):
                is_measuring = True
                stack = tuple(line for line in iter_stack_lines(sys._getframe()) if is_user_file(line[0]))
                versions = [parameter._version for parameter in parameters]
                is_last = record.pass_count == 1 and _ends_in_optimizer(roots, info)
                before = _measure_gradients(parameters, record)
                record.passes.append(_PassRecord(stack, versions, is_last, before))
        self._zero_grad.set_enabled(is_measuring)

    def on_after_backward(self) -> None:
        for info, record in self._records.items():
            if record.pass_count == len(record.passes) > 0 and (parameters := _get_sample(info, record)):
                record.passes[-1].after = _measure_gradients(parameters, record)

    def on_before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool) -> None:
        info = self.context.optimizers.find_info(optimizer) if self._records else None
        if info and (record := self._records.get(info)) and (parameters := _get_sample(info, record)):
            record.at_step = _measure_gradients(parameters, record)

    def on_after_closure(self, optimizer: Optimizer) -> None:
        for record in self._records.values():
            record.closure_count += 1
        if all(record.closure_count <= _MAX_PASSES for record in self._records.values()):
            self.on_before_optimizer_step(optimizer, is_scaled=False)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        is_next_inspected = self.is_inspected(info.step_count + 1)
        if not (self._records or is_next_inspected):
            return
        record = self._records.pop(info, None)
        skipped = self.context.phases.buffer.skipped
        if record and record.passes and not (type(skipped) is float and skipped):  # `on_nan` drops gradients
            self._stack = capture_stack()
            record.step_line = get_innermost_line(self._stack)
            names = self._name_sample(optimizer, info, record)
            check_step = partial(self._check_step, record, info, info.step_count, names)
            self.reader.start_read(torch.cat(record.norms), check_step)
        for other in self._records.values():
            if other.passes and other.passes[-1].consumer_order is None:
                other.passes[-1].consumer_order = info.order
        if is_next_inspected:
            trainable = (parameter for parameter in iter_parameters(optimizer) if parameter.requires_grad)
            self._records = {key: value for key, value in self._records.items() if key.optimizer()}
            self._records[info] = _StepRecord(list(map(id, select_tensors(trainable, _MAX_SAMPLED_TENSORS))))
        if not self._records:
            self._zero_grad.set_enabled(False)

    def _record_clearing(self, frame: FrameType) -> None:
        owner = frame.f_locals["self"]
        parameters = iter_parameters(owner) if isinstance(owner, Optimizer) else owner.parameters()
        cleared_ids = set(map(id, parameters))
        for record in self._records.values():
            if record.passes and not cleared_ids.isdisjoint(record.parameter_ids):
                record.passes[-1].clearing_line = find_user_line(frame)

    def _name_sample(self, optimizer: Optimizer, info: OptimizerInfo, record: _StepRecord) -> list[str]:
        table, column_by_id = self.context.optimizers.name_layers(info, optimizer)
        return [
            table.columns[column_by_id[key]] if key in column_by_id else "" for key in record.parameter_ids
        ]

    def _check_step(
        self, record: _StepRecord, info: OptimizerInfo, step: int, names: list[str], values: list[float]
    ) -> None:
        norms = np.nan_to_num(np.reshape(values, (len(record.norms), -1)), nan=1e30, posinf=1e30)
        passes = [each for each in record.passes if each.after is not None]
        before = norms[[each.before for each in passes]]
        after = norms[[each.after or 0 for each in passes]]
        is_reached = before != after  # by pass and parameter
        if not is_reached.any():
            return
        at_step = None if record.at_step is None else norms[record.at_step]
        is_complete = record.pass_count == len(passes)
        own_passes = [each for each, row in zip(passes, is_reached, strict=True) if row.any()]
        report = partial(self._count_finding, info, step)

        if at_step is not None and not at_step.any():
            line = next((each.clearing_line for each in reversed(passes) if each.clearing_line), None)
            if not self._counts[info.table.key, "used"]:
                report(_CLEARED_EARLY, line, cause="before_step")
            return
        if discarded := _find_discarded_pass(passes, before, is_reached):
            # Per-sample clipping also clears gradients, but then steps on something other than the last.
            uses_last_pass = is_complete and at_step is not None and _is_proportional(at_step, after[-1])
            if record.closure_count <= 1 and (uses_last_pass or record.batch_count >= len(passes)):
                report(
                    _CLEARED_EARLY, discarded.clearing_line, cause="accumulation", passes=record.pass_count
                )
        is_carried = (before != 0).all(axis=0) & is_reached.any(axis=0)
        if is_complete and is_carried.any():
            layers = [] if is_carried[is_reached.any(axis=0)].all() else np.array(names)[is_carried].tolist()
            is_manual = isinstance(info.optimizer(), ManualUpdate)
            # Clearing right before `backward` would discard the earlier passes of the same step.
            is_accumulating = len(own_passes) > 1 and not (is_manual or record.closure_count)
            report(
                _NOT_CLEARED,
                record.step_line if is_accumulating else next(iter(own_passes[0].stack), None),
                cause="never",
                layers=[*dict.fromkeys(layers)],
                manual=is_manual,
                accumulates=is_accumulating,
            )
        elif is_complete and _has_foreign_gradient(passes, before, is_reached, info.order):
            first_own = next(each for each in own_passes if each.stack != own_passes[0].stack)
            report(_NOT_CLEARED, next(iter(first_own.stack), None), cause="other_loss")
        self._count_used_step(info.table.key)

    def _count_used_step(self, label: str) -> None:
        checks = self.context.checks
        self._counts[label, "used"] += 1
        checks.retract_finding(_CLEARED_EARLY, f"{label} before_step")
        if self._counts[label, "used"] == _MIN_AFFECTED_STEPS:
            checks.report_pass(_NOT_CLEARED, "The inspected steps began with cleared gradients.")
            checks.report_pass(
                _CLEARED_EARLY, "The inspected steps used the gradients of their backward passes."
            )

    def _count_finding(
        self, info: OptimizerInfo, step: int, code: str, line: SourceLine | None, **evidence: object
    ) -> None:
        """Count an affected step, and report the finding at the second one."""
        label, cause = info.table.key, str(evidence["cause"])
        self._counts[label, cause] += 1
        if self._counts[label, cause] == _MIN_AFFECTED_STEPS:
            # The loop was the same before it could be observed.
            first_step = 0 if step < INITIAL_STEP_COUNT else step
            origin = None
            if cause == "never" and (optimizer := info.optimizer()):
                parameter_ids = set(map(id, iter_parameters(optimizer)))
                evidence["defect"], origin = find_ineffective_clearing(self._stack, parameter_ids)
            if code == _CLEARED_EARLY and line is None:
                line = find_manual_clearing_line(self._stack)
            self.context.checks.report_finding(
                code, first_step, line, f"{label} {cause}", origin, optimizer=label, **evidence
            )


def _get_sample(info: OptimizerInfo, record: _StepRecord) -> list[Tensor]:
    """Return the sampled parameters, or an empty list if the optimizer has lost or moved any of them."""
    optimizer = info.optimizer()
    by_id = {id(parameter): parameter for parameter in iter_parameters(optimizer)} if optimizer else {}
    sample = [by_id[key] for key in record.parameter_ids if key in by_id]
    is_moved = bool(record.norms) and any(each.device != record.norms[0].device for each in sample)
    return sample if len(sample) == len(record.parameter_ids) and not is_moved else []


def _ends_in_optimizer(roots: Sequence[Tensor], info: OptimizerInfo) -> bool:
    leaf = next(iter_leaf_tensors(roots), None)
    optimizer = info.optimizer()
    return optimizer is not None and any(parameter is leaf for parameter in iter_parameters(optimizer))


def _measure_gradients(parameters: list[Tensor], record: _StepRecord) -> int:
    """Append the norms of the gradients' leading rows to `record`, and return their index."""
    device = parameters[0].device
    grads = [parameter.grad for parameter in parameters]
    rows = {
        index: get_leading_rows(grad).float()
        for index, grad in enumerate(grads)
        if grad is not None and can_sample_tensor(grad) and grad.device == device
    }
    if rows:
        zero = torch.zeros(1, dtype=torch.float32, device=device)
        norms = compute_norms({index: rows.get(index, zero) for index in range(len(grads))})[1][0]
    else:
        norms = torch.zeros(len(grads), dtype=torch.float32, device=device)
    record.norms.append(norms)
    return len(record.norms) - 1


def _find_discarded_pass(
    passes: list[_PassRecord], before: np.ndarray, is_reached: np.ndarray
) -> _PassRecord | None:
    """Return a pass whose gradients were cleared unused, before the same line ran on the same weights."""
    for index, (current, following) in enumerate(pairwise(passes)):
        if (
            is_reached[index].any()
            and not before[index + 1].any()
            and current.consumer_order is None
            and current.stack == following.stack == passes[-1].stack
            and current.weight_versions == following.weight_versions
        ):
            return current
    return None


def _has_foreign_gradient(
    passes: list[_PassRecord], before: np.ndarray, is_reached: np.ndarray, order: int
) -> bool:
    """Return whether the step includes a pass that was meant for another optimizer.

    A shared encoder rightly collects the passes of its heads, which step before it in the same round.
    """
    first = passes[0]
    return bool(
        len(passes) > 1
        and first.consumer_order is not None
        and (first.consumer_order > order or first.ends_in_optimizer)
        and first.stack != passes[-1].stack
        and (is_reached[0] & is_reached[-1] & (before[1:] != 0).all(axis=0)).any()
    )


def _is_proportional(left: np.ndarray, right: np.ndarray) -> bool:
    """Return whether two vectors of norms differ by one factor, as clipping and unscaling make them."""
    return bool(right.any() and np.allclose(left / left.max(), right / right.max(), rtol=0.02, atol=1e-6))
