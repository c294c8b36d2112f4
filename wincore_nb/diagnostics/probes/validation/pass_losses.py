"""The losses that have been observed in one validation pass, and the mean that follows from them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from wincore_nb.diagnostics.probes.loaders import infer_batch_size
from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor
from wincore_nb.diagnostics.probes.observed_calls import LossCall
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack
from wincore_nb.diagnostics.probes.validation.criterion import MODEL_LOSS, Criterion, CriterionKey
from wincore_nb.diagnostics.probes.validation.evaluation_sites import (
    MODEL_INPUT,
    EvaluationSite,
    EvaluationSites,
)
from wincore_nb.diagnostics.probes.validation.inline_losses import InlineLosses
from wincore_nb.diagnostics.probes.validation.input_comparisons import InputComparison
from wincore_nb.diagnostics.probes.validation.input_fingerprints import InputFingerprints
from wincore_nb.diagnostics.probes.validation.loader_samples import NamedSplit
from wincore_nb.diagnostics.probes.validation.loss_accumulator import LossAccumulator
from wincore_nb.diagnostics.probes.validation.loss_factors import LossFactors
from wincore_nb.diagnostics.probes.validation.validation_sets import EvaluatedSet
from wincore_nb.diagnostics.probes.validation_tracker import ValidationPass

if TYPE_CHECKING:
    from wincore_nb.diagnostics.recording.metrics import MetricPosition

TRAINING_SAMPLES = "the evaluated samples are training samples, or are named for training"

_UNKNOWN_CRITERION = "the training loss is neither the result of a loss function nor a sum or mean"
_CRITERION_NOT_CALLED = "the validation loop does not compute the training criterion once for each batch"
FIRST_BATCH_MISSED = "without model.eval() or torch.no_grad(), the first validation batch looks like training"
_SEVERAL_MODELS = "one validation loop computes the losses of several models"
_UNKNOWN_FACTOR = "the value of the factor that scales the criterion cannot be read"
_UNKNOWN_SPLIT = "without a DataLoader, validation batches cannot be told from training batches"


class SetLoss(NamedTuple):
    """The mean loss of one evaluated set, or the reason why it is unknown."""

    evaluated: EvaluatedSet
    mean_or_reason: Tensor | str
    sample_count: int = 0


@dataclass
class PassLosses:
    """What has been observed of one validation pass.

    Attributes:
        criteria: The ways to observe the training loss.
        sites: The call sites, if the pass has no DataLoader.
        fingerprints: Hashes the model's inputs, if the pass or training has no DataLoader.
        inline_losses: The candidates for a loss that no function returns, if training has such a loss.
        model_rows: The batch size of the model's latest call, or 0.
        first_batch_size: The size of the DataLoader's first batch, if it is known.
        result_split: What the variable that receives the result of a DataLoader's pass indicates.
        is_incomplete: Whether the pass was recognized only after its first batch.
    """

    validation: ValidationPass
    position: MetricPosition
    evaluated: EvaluatedSet
    criteria: Mapping[CriterionKey, Criterion]
    factors: LossFactors
    sites: EvaluationSites | None = None
    fingerprints: InputFingerprints | None = None
    inline_losses: InlineLosses | None = None
    model_rows: int = 0
    sample_count: int = 0
    fetch_count: int = 1
    first_batch_size: int | None = None
    result_split: NamedSplit = "unknown"
    is_incomplete: bool = False
    latest_model: weakref.ref[nn.Module] | None = None
    untrained_model: weakref.ref[nn.Module] | None = None
    _loader_site: EvaluationSite = field(default_factory=EvaluationSite)
    _latest_sites: dict[CriterionKey, EvaluationSite] = field(default_factory=dict)
    _loss_counts: Counter[CriterionKey] = field(default_factory=Counter)
    _call_count: int = 0
    _is_time_major: bool = False
    _output_address: int | None = None  # of the storage of the model's latest output
    _output_rows: int = 0  # of that output, if it has one row for each node or sample
    _comparison: InputComparison | None = None  # of a DataLoader's inputs

    def count_samples(self, arguments: object, inputs: Tensor | None) -> int:
        """Return the batch size of a model's call, which is the second dimension of a time-major sequence."""
        if is_batch_tensor(inputs) and inputs.ndim > 1:
            if not self.sample_count:
                self._is_time_major = inputs.size(1) == self.first_batch_size != inputs.size(0)
            if self._is_time_major:
                return inputs.size(1)
        return infer_batch_size(arguments)

    def add_model_call(self, row_count: int, inputs: Tensor | None) -> None:
        """Record that the model has returned from a batch of `row_count` samples."""
        self.model_rows = row_count
        self.sample_count += row_count
        self._call_count += 1
        for site in self._list_sites():
            for accumulator in site.accumulators.values():
                accumulator.end_model_call(row_count)
        if self.inline_losses:
            self.inline_losses.record_model_call(row_count)
            if self.sites:
                self.sites.add_call(MODEL_INPUT, capture_stack(), inputs)

    def add_fetch(self) -> None:
        """Record that the DataLoader has returned another batch."""
        self.fetch_count += 1
        if self.inline_losses:
            self.inline_losses.record_fetch()

    def add_model_tensors(self, model: nn.Module, inputs: Tensor | None, output: object) -> None:
        """Record a model's first input and its output. Call it before `add_model_loss`."""
        self.latest_model = weakref.ref(model)
        self._output_address = _get_storage_address(output)
        self._output_rows = len(output) if is_batch_tensor(output) and output.ndim <= 2 else 0
        if self.fingerprints and inputs is not None:
            self.fingerprints.add_evaluated_call(inputs, output)

    def assign_loader_inputs(self, key: Hashable) -> None:
        """End the pass. `key` identifies the same evaluation in other passes."""
        if self.fingerprints and not self.sites:
            self._comparison = self.fingerprints.assign_inputs(key)

    def read_hashes(self, wait: bool) -> bool:
        """Return whether all comparisons are complete. With `wait`, block until they are."""
        site_comparisons = (each.comparison for each in self._list_sites())
        comparisons = self.evaluated.comparison, self._comparison, *site_comparisons
        return all(each.read_hashes(wait) for each in comparisons if each)

    def add_model_loss(self, loss: Tensor, inputs: Tensor | None) -> None:
        if accumulator := self._get_accumulator(MODEL_LOSS, inputs):
            accumulator.add_mean(loss, 0)

    def add_function_loss(self, key: CriterionKey, loss: Tensor, tensors: list[Tensor]) -> None:
        """Record the result of a function whose arguments include `tensors`."""
        masks = (each for each in tensors if each.dtype is torch.bool or len(each) < self.model_rows)
        if accumulator := self._get_accumulator(key, tensors[-1] if tensors else None, next(masks, None)):
            row_count = infer_batch_size(tensors)
            if self.criteria[key].is_sum:
                accumulator.add_sum(loss, row_count or self.model_rows or 1)
            else:
                accumulator.add_mean(loss, row_count)

    def add_builtin_loss(self, call: LossCall, reduction: str, data: Tensor) -> None:
        if self.inline_losses:
            self.inline_losses.record_builtin_loss(call.name, reduction, call.result)
        row_count = infer_batch_size(call.prediction) or 1
        selection = call.prediction if row_count < self._output_rows else None
        if not (accumulator := self._get_accumulator(call.name, data, selection)):
            return
        if reduction not in ("sum", "none"):
            accumulator.add_mean(call.result, row_count, self._is_model_output(call.prediction))
        elif self.criteria[call.name].is_sum:
            accumulator.add_sum(call.result, row_count)
        else:  # on the scale of the training loss
            accumulator.add_sum(call.result, _count_loss_terms(call))

    def compute_losses(self) -> list[SetLoss]:
        """Return a result for each evaluated set. A pass that is no validation has none."""
        if self._comparison:
            self.evaluated = self.evaluated._replace(is_shared=self._comparison.is_shared)
        if self.evaluated.is_unidentified:
            self.evaluated = self.evaluated._replace(split=self.result_split)
        if self.evaluated.is_training_data:
            return [SetLoss(self.evaluated, TRAINING_SAMPLES)]
        # A model's own loss comes first, since a built-in loss inside it may be only one of its terms.
        for key in sorted(self.criteria, key=lambda key: (key != MODEL_LOSS, not isinstance(key, str))):
            sites = [site for site in self._list_sites() if key in site.accumulators]
            has_repeats = any(self._has_repeats(site.accumulators[key]) for site in sites)
            if sites and not (self.criteria[key].is_repeated and has_repeats):
                sites = [each for each in sites if each.has_other_memory or not each.is_training_tensor]
                means = {each: each.accumulators[key].compute_mean() for each in sites}
                return [
                    self._describe_loss([site], key, _UNKNOWN_FACTOR if mean is None else mean)
                    for site, mean in means.items()
                ]
        return self._compute_inline_loss()

    def _compute_inline_loss(self) -> list[SetLoss]:
        mean = self.inline_losses.compute_mean() if self.inline_losses else None
        if mean is None:  # with no DataLoader, it is sampling or a policy that acts
            reason = _CRITERION_NOT_CALLED if self.criteria else _UNKNOWN_CRITERION
            return [] if self.sites else [SetLoss(self.evaluated, reason)]
        sites = [each for each in self._list_sites() if not self.sites or MODEL_INPUT in each.batches]
        if all(each.is_training_tensor for each in sites):
            return []
        return [self._describe_loss(sites, MODEL_INPUT, mean)]

    def _describe_loss(self, sites: list[EvaluationSite], key: CriterionKey, mean: Tensor | str) -> SetLoss:
        """Return the result for a `mean` over the calls of `key` at `sites`."""
        if any(len(each.model_ids[key]) > 1 for each in sites):
            return SetLoss(self.evaluated, _SEVERAL_MODELS)
        if not self.sites:
            return SetLoss(
                self.evaluated, FIRST_BATCH_MISSED if self.is_incomplete else mean, self.sample_count
            )
        evaluated, *others = (each.describe_samples() for each in sites)
        is_one_split = all(
            (each.split, each.is_shared) == (evaluated.split, evaluated.is_shared) for each in others
        )
        if not (is_one_split and all(each.is_one_dataset(key) for each in sites)):
            return SetLoss(evaluated, _UNKNOWN_SPLIT)
        if evaluated.is_training_data:
            return SetLoss(evaluated, TRAINING_SAMPLES)
        row_count = sites[0].batches[key].row_count
        return SetLoss(evaluated, FIRST_BATCH_MISSED if self.is_incomplete else mean, row_count)

    def _list_sites(self) -> list[EvaluationSite]:
        return list(self.sites.sites.values()) if self.sites else [self._loader_site]

    def _has_repeats(self, accumulator: LossAccumulator) -> bool:
        """Return whether a batch had several results, also across the calls of a recurrent cell."""
        has_loader = self.validation.loader_id is not None
        max_count = self.fetch_count + 1  # a trainer fetches one batch ahead
        return accumulator.has_repeats or (has_loader and accumulator.result_count > max_count)

    def _is_model_output(self, tensor: Tensor) -> bool:
        return self._output_address is not None and _get_storage_address(tensor) == self._output_address

    def _get_accumulator(
        self, key: CriterionKey, data: Tensor | None, selection: Tensor | None = None
    ) -> LossAccumulator | None:
        """Return the accumulator for a call on `data`, or None unless `key` is a criterion.

        `selection` is the prediction, if it has only some rows of the model's output.
        """
        if key not in self.criteria or not (site := self._find_site(key, data, selection)):
            return None
        if self.latest_model:
            site.model_ids[key].add(id(self.latest_model()))
        if key not in site.accumulators:
            factor: Tensor | float | None = 1.0
            if self.factors.has_training_factor:
                row_count = infer_batch_size(data) or self.model_rows
                factor = self.factors.evaluate_factor(
                    _capture_call(key), row_count, self.criteria[key].is_sum
                )
            is_inside_model = key == MODEL_LOSS or not self.sample_count
            site.accumulators[key] = LossAccumulator(is_inside_model, self.model_rows, factor)
        return site.accumulators[key]

    def _find_site(
        self, key: CriterionKey, data: Tensor | None, selection: Tensor | None
    ) -> EvaluationSite | None:
        if not self.sites:
            return self._loader_site
        latest = self._latest_sites.get(key)
        is_masked = selection is not None or (latest and latest.is_masked)
        is_same_batch = latest and latest.accumulators[key].has_result and not is_masked
        if is_same_batch and self._loss_counts[key] >= self._call_count > 0:  # a metric, or a second term
            return latest
        self._loss_counts[key] += 1
        if site := self.sites.add_call(key, _capture_call(key), data, selection):
            self._latest_sites[key] = site
        return site


def _capture_call(key: CriterionKey) -> CallStack:
    """Return the user's calls around the criterion `key`, which may be a function that is returning."""
    stack = capture_stack()
    return stack[1:] if stack and stack[0].code is key else stack


def _get_storage_address(value: object) -> int | None:
    return value.untyped_storage().data_ptr() if is_batch_tensor(value) else None


def _count_loss_terms(call: LossCall) -> Tensor | int:
    """Return the divisor that `reduction="mean"` would have used."""
    target = call.target
    if target is None:
        return infer_batch_size(call.prediction) or 1
    if call.name not in ("cross_entropy", "nll_loss"):
        return max(target.numel(), call.result.numel())
    if target.is_floating_point():  # class probabilities
        return target.numel() // target.size(min(1, target.ndim - 1))
    return target.ne(call.options["ignore_index"]).sum()
