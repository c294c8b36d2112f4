"""Accumulates labels, and reports `labels_degenerate` and `batches_not_shuffled`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.data.host_copies import Array, HostCopy
from wincore_nb.diagnostics.probes.data.label_columns import LabelColumn, find_label_column
from wincore_nb.diagnostics.probes.data.label_patterns import (
    find_leaked_feature,
    is_copy_of_tokens,
    is_sorted_by_class,
)
from wincore_nb.diagnostics.probes.data.loader_details import LoaderDetails, SampleOrder
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.data_lines import (
    find_batching_line,
    find_feature_line,
    find_label_line,
    find_loader_line,
)
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse

_DEGENERATE, _NOT_SHUFFLED = "labels_degenerate", "batches_not_shuffled"
MIN_BATCHES = 6  # for a verdict while the run continues
_MIN_CONSTANT_LABELS = 64  # when the dataset's labels cannot be found
_MIN_CONSTANT_BINARY_LABELS = 256  # since a rare positive class is common
_MIN_CHANCE_PROBABILITY = 1e-4  # of drawing only the observed label from the dataset's labels


@dataclass(kw_only=True)
class LossTarget:
    """The target of one loss call.

    Attributes:
        identity: Equal for calls that share their target tensor.
        is_categorical: Whether it has one class label per sample.
        is_data: Whether a constant value would be a mistake, rather than part of the loss's definition.
        is_view: Whether it is a slice of a larger tensor.
        class_count: The number of classes of a multiclass loss, else None.
        may_copy_input: Whether to compare it with the model's input.
    """

    copy: HostCopy
    identity: tuple[int, int]
    use: BatchUse
    ignore_index: int | None
    is_multiclass: bool
    is_binary: bool
    is_categorical: bool
    is_data: bool
    is_view: bool
    class_count: int | None
    may_copy_input: bool


class LabelHistory:
    """The labels of the inspected batches. Each new batch may revise or retract a finding.

    Attributes:
        model_use: The first call of a model.
    """

    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self.model_use: BatchUse | None = None
        self._label_count = 0
        self._causes: Counter[tuple[str, int | None]] = Counter()  # batches, by cause and leaked column
        self._first_target: LossTarget | None = None
        self._labels_by_step: dict[int, Array] = {}
        self._distinct_labels: set[float] = set()  # at most two from each batch
        self._has_several_losses = self._has_searched_column = False
        self._column: LabelColumn | None = None
        self._order: SampleOrder | None = None
        self._lines: dict[str, SourceLine | None] = {}  # the line to edit, by cause
        self._loader_source: SourceLine | None = None
        self._epoch_sample_count: int | None = None
        for code in (_DEGENERATE, _NOT_SHUFFLED):
            context.checks.report_skip(code, "No class labels or targets of a built-in loss were observed.")

    def search_dataset(self, target: Tensor, loader: LoaderDetails | None) -> None:
        """If all labels have been equal so far, look once for the dataset's column of labels."""
        if len(self._distinct_labels) == 1 and not self._has_searched_column:
            self._has_searched_column = True
            dataset = loader.dataset if loader else None
            self._column = find_label_column(next(iter(self._distinct_labels)), target, dataset)

    def record_loss_calls(self, targets: list[LossTarget], loader: LoaderDetails | None) -> None:
        """Record the losses and the loader of one backward pass, before its labels have been copied."""
        if loader and self._order is None:
            self._order, self._loader_source = loader.order, loader.source
            self._epoch_sample_count = loader.count_samples()
        self._first_target = first = self._first_target or targets[0]
        self._has_several_losses |= len(targets) > 1 or targets[0].use.line != first.use.line

    def add_batch(self, target: LossTarget, step: int, arrays: list[Array]) -> None:
        """Check one batch. `arrays` holds its labels, and then the model's input if that was copied."""
        labels, checks = arrays[0], self._context.checks
        used_labels = labels[labels != target.ignore_index]
        checks.report_pass(
            _DEGENERATE, "The labels are neither constant, all ignored, nor the model's input."
        )
        self._causes["any", None] += 1
        if not used_labels.size:
            self._causes["all_ignored", None] += 1
        elif len(arrays) > 1:
            self._compare_with_input(target, labels, arrays[1])
        if used_labels.size:
            self._label_count += used_labels.size
            self._distinct_labels |= {used_labels.min().item(), used_labels.max().item()}
            if target.is_categorical:
                previous_labels = self._labels_by_step.get(step, used_labels[:0])
                self._labels_by_step[step] = np.concatenate([previous_labels, used_labels])
        self._check_single_batches(target)
        if self._causes["any", None] >= MIN_BATCHES:
            self.check_sequence()

    def _compare_with_input(self, target: LossTarget, labels: Array, inputs: Array) -> None:
        self._causes["compared", None] += 1
        if inputs.dtype != np.float32:
            if target.is_multiclass and is_copy_of_tokens(labels, inputs, target.ignore_index):
                self._causes["equal_to_tokens", None] += 1
        elif (column := find_leaked_feature(labels, inputs)) is not None:
            self._causes["equal_to_feature", column] += 1

    def _check_single_batches(self, target: LossTarget) -> None:
        """Report what single batches show: labels that are all ignored, or that are in the input."""
        causes, checks = self._causes, self._context.checks
        copies = [
            key
            for key, count in causes.items()
            if key[0].startswith("equal") and count == causes["compared", None] > 1
        ]
        if 2 * causes["all_ignored", None] > causes["any", None]:
            self._report_labels(target, "batch", "all_ignored", ignore_index=target.ignore_index)
        elif copies:
            cause, column = copies[0]
            self._report_labels(target, "batch", cause, column=column)
        else:
            checks.retract_finding(_DEGENERATE, "batch")

    def check_sequence(self) -> None:
        """Report what the sequence of batches shows: constant labels, or labels that are sorted by class."""
        target, checks, latest = self._first_target, self._context.checks, self._context.optimizers.latest
        cause = None
        # The real and fake labels of a GAN are constant within each loss call.
        if target and not self._has_several_losses and (latest is None or latest.successor is latest):
            if len(self._distinct_labels) == 1:
                cause = self._explain_constant_labels(target) if target.is_data else None
            elif self._labels_by_step and self._order in (None, "sequential"):
                cause = "sorted" if is_sorted_by_class(list(self._labels_by_step.values())) else None
            if self._labels_by_step:
                checks.report_pass(_NOT_SHUFFLED, "The batches are not sorted by class.")
        if target and cause == "constant":
            label = next(iter(self._distinct_labels))
            self._report_labels(target, "sequence", cause, is_zero=label == 0, label_count=self._label_count)
        else:
            checks.retract_finding(_DEGENERATE, "sequence")
        if target and cause == "sorted":
            self._report_order(target.use)
        else:
            checks.retract_finding(_NOT_SHUFFLED)

    def _explain_constant_labels(self, target: LossTarget) -> str | None:
        """Return "constant" or "sorted" for labels that have all been equal, or None if it may be chance."""
        column = self._column
        is_sequential = self._order == "sequential" or (self._order is None and target.is_view)
        if column and column.class_count == 1:
            return "constant"
        if column:
            is_improbable = column.observed_fraction**self._label_count < _MIN_CHANCE_PROBABILITY
            if column.is_sorted and (is_sequential or (self._order is None and is_improbable)):
                return "sorted"
            # Labels that vary in the dataset and not at the loss were changed on the way.
            if is_sequential:
                return "constant" if column.first_change_index < self._count_contiguous_labels() else None
            return "constant" if is_improbable else None
        if self._label_count < (_MIN_CONSTANT_BINARY_LABELS if target.is_binary else _MIN_CONSTANT_LABELS):
            return None
        is_mid_epoch = self._count_elapsed_samples() < (self._epoch_sample_count or 0)
        return "sorted" if is_sequential and target.is_categorical and is_mid_epoch else "constant"

    def _count_contiguous_labels(self) -> int:
        """Return the number of labels in the first steps, which are all inspected."""
        return sum(len(labels) for step, labels in self._labels_by_step.items() if step < MIN_BATCHES)

    def _count_elapsed_samples(self) -> int:
        steps = self._labels_by_step
        return (max(steps) + 1) * len(steps[min(steps)]) if steps else 0

    def _report_labels(self, target: LossTarget, key: str, cause: str, **evidence: object) -> None:
        if cause not in self._lines:
            model_use = self.model_use if cause == "equal_to_feature" else None
            self._lines[cause] = (
                find_feature_line(model_use) if model_use else find_label_line(target.use, cause)
            )
        self._context.checks.report_finding(
            _DEGENERATE, 0, target.use.line, key, self._lines[cause], cause=cause, **evidence
        )

    def _report_order(self, use: BatchUse) -> None:
        has_loader = self._order is not None
        if "sorted" not in self._lines:
            self._lines["sorted"] = (
                find_loader_line(use, "shuffle") if has_loader else find_batching_line(use, are_labels=True)
            )
        line = self._lines["sorted"] or self._loader_source or use.line
        self._context.checks.report_finding(_NOT_SHUFFLED, 0, line, cause="sorted", has_loader=has_loader)
