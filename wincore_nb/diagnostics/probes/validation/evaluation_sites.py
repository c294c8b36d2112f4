"""Divides a pass with no DataLoader by call site, since one may evaluate training data and another not."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor

from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.validation.batch_history import BatchHistory
from wincore_nb.diagnostics.probes.validation.criterion import CriterionKey
from wincore_nb.diagnostics.probes.validation.input_comparisons import InputComparison
from wincore_nb.diagnostics.probes.validation.input_fingerprints import InputFingerprints
from wincore_nb.diagnostics.probes.validation.loss_accumulator import LossAccumulator
from wincore_nb.diagnostics.probes.validation.tensor_splits import SiteKey, SiteName, TensorSplits
from wincore_nb.diagnostics.probes.validation.validation_sets import EvaluatedSet

MODEL_INPUT = "model input"  # in place of a criterion, for the model's own calls

_MAX_SITES = 16


@dataclass(eq=False)
class EvaluationSite:
    """The calls from one call site in a pass, by criterion. With a DataLoader, the whole pass is one site.

    Attributes:
        model_ids: The ids of the models that returned last before its losses.
        has_training_memory: Whether a batch shares memory with a training batch.
        has_other_memory: Whether a batch does not.
        is_masked: Whether the loss is on only some rows of the model's output.
    """

    key: SiteKey | None = None
    name: SiteName = field(default_factory=SiteName)
    accumulators: dict[CriterionKey, LossAccumulator] = field(default_factory=dict)
    batches: defaultdict[CriterionKey, BatchHistory] = field(
        default_factory=lambda: defaultdict(BatchHistory)
    )
    model_ids: defaultdict[CriterionKey, set[int]] = field(default_factory=lambda: defaultdict(set))
    has_training_memory: bool = False
    has_other_memory: bool = False
    is_masked: bool = False
    comparison: InputComparison | None = None

    @property
    def is_training_tensor(self) -> bool:
        """Whether it evaluates the very tensors of training, and no variable such as `split` denies that."""
        return self.has_training_memory and not (self.key and self.key.loop_split in ("validation", "test"))

    def describe_samples(self) -> EvaluatedSet:
        """Return what is known about the samples. The hashes of `comparison` must have been read."""
        if self.is_training_tensor:
            return EvaluatedSet(is_shared=True)
        is_shared = self.comparison.is_shared if self.comparison else None
        return EvaluatedSet(split=self.name.split, is_shared=is_shared, site_key=self.key)

    def is_one_dataset(self, criterion: CriterionKey) -> bool:
        return self.name.covers_all_batches or self.batches[criterion].is_one_dataset()


class EvaluationSites:
    """The sites of one pass with no DataLoader.

    Args:
        reads_names: Whether to search the user's variables for each batch.
    """

    def __init__(self, splits: TensorSplits, fingerprints: InputFingerprints, reads_names: bool) -> None:
        self._splits, self._fingerprints, self._reads_names = splits, fingerprints, reads_names
        self.sites: dict[SiteKey, EvaluationSite] = {}

    def add_call(
        self, criterion: CriterionKey, stack: CallStack, data: Tensor | None, selection: Tensor | None = None
    ) -> EvaluationSite | None:
        """Record a call of `criterion` on the target or input `data`, and return its site.

        `selection` is the prediction, if it has only some rows of the model's output. The result is None if
        the pass has too many sites.
        """
        key = self._splits.identify_site(stack, data, self._reads_names)
        if key not in self.sites:
            if len(self.sites) >= _MAX_SITES:
                return None
            name = self._splits.name_site(key, data)
            self.sites[key] = EvaluationSite(key, name, is_masked=selection is not None)
        site = self.sites[key]
        if data is not None:
            site.batches[criterion].add_batch(data)
            is_training_batch = self._splits.training_batches.contains_batch(data)
            site.has_training_memory |= is_training_batch
            site.has_other_memory |= not is_training_batch
        if site.name.split == "unknown" and not site.has_training_memory:
            if selection is None:
                site.comparison = self._fingerprints.assign_inputs(key, data)
            else:
                site.comparison = self._fingerprints.assign_selection(key, selection)
        if criterion != MODEL_INPUT:  # a loss may follow
            self._fingerprints.discard_inputs()
        return site
