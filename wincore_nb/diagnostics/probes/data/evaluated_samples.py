"""Hashes the batches of validation, and checks `train_eval_overlap` and `preprocessing_mismatch`."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from wincore_nb.diagnostics.probes.check_reporter import find_source
from wincore_nb.diagnostics.probes.data.fingerprints import subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import HostCopyProbe, start_host_copy
from wincore_nb.diagnostics.probes.data.loader_details import LoaderDetails
from wincore_nb.diagnostics.probes.data.split_comparison import SampleSet, TrainingIndex, has_different_scale
from wincore_nb.diagnostics.probes.data.split_names import (
    classify_loader,
    classify_tensor,
    is_validation_source,
)
from wincore_nb.diagnostics.probes.data.training_samples import TrainingSamples
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.data_lines import (
    find_preprocessing_line,
)
from wincore_nb.diagnostics.probes.provenance.overlap_lines import find_overlap_line
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse

_OVERLAP, _MISMATCH = "train_eval_overlap", "preprocessing_mismatch"


class EvaluatedSamples:
    """The hashes of each set that the model is evaluated on.

    Attributes:
        sets: By loader ID. Without a loader, by split name, or by the negated call number if it has no name.
    """

    def __init__(self, probe: HostCopyProbe) -> None:
        self._analyze_copy = probe.analyze_copy
        self._checks, self._readback = probe.context.checks, probe.context.readback
        self.sets: dict[Hashable, SampleSet] = {}
        self._step = 0
        for code in (_OVERLAP, _MISMATCH):
            self._checks.report_skip(code, "The inputs of training and of validation were not both observed.")

    def add_call(
        self,
        inputs: list[Tensor],
        step: int,
        loader_id: int | None,
        loader: LoaderDetails | None,
        call_number: int,
    ) -> SampleSet:
        """Hash the `inputs` of a model call, and return the set that they belong to."""
        self._step = step
        if (evaluated := self.sets.get(loader_id)) is None:
            evaluated = _create_sample_set(inputs[0], loader)
            key: Hashable = loader_id
            if key is None:  # without a name, consecutive calls may evaluate different splits
                key = -call_number if evaluated.split == "unknown" else evaluated.split
            evaluated = self.sets.setdefault(key, evaluated)
        self._analyze_copy(start_host_copy(subsample_batch(inputs), self._readback), evaluated.add_batch)
        return evaluated

    def compare_with(self, training: TrainingSamples) -> None:
        """Report both checks, replacing their earlier outcomes."""
        batches = training.samples
        evaluated_sets = [each for each in self.sets.values() if each.hashes and each.split != "training"]
        if batches and batches.hashes and evaluated_sets:
            samples = training.find_variable(batches) or batches
            self._check_overlap(samples, batches.use, evaluated_sets)
            self._check_scale(samples, batches.use, evaluated_sets)

    def _check_overlap(
        self, training: SampleSet, training_use: BatchUse, evaluated_sets: list[SampleSet]
    ) -> None:
        checks = self._checks
        index = TrainingIndex(training)
        checks.retract_finding(_OVERLAP)
        checks.report_pass(_OVERLAP, "No validation set shares samples with the hashed training samples.")
        for evaluated in evaluated_sets:
            if overlap := index.find_overlap(evaluated):
                line = find_overlap_line(training_use, evaluated.use)
                checks.report_finding(_OVERLAP, self._step, evaluated.source, "", line, **overlap._asdict())
                break

    def _check_scale(
        self, training: SampleSet, training_use: BatchUse, evaluated_sets: list[SampleSet]
    ) -> None:
        checks = self._checks
        checks.retract_finding(_MISMATCH)
        if not training.moments.row_count:
            checks.report_skip(_MISMATCH, "The model's input is not floating-point.")
            return
        checks.report_pass(_MISMATCH, "Training and validation inputs have a similar mean and scale.")
        scaled = next((each for each in evaluated_sets if has_different_scale(training, each)), None)
        # If another validation set has the training scale, this one is a test of robustness.
        if scaled and all(
            has_different_scale(training, each) for each in evaluated_sets if each.split == "validation"
        ):
            statistics = {
                f"{split}_{name}": float(f"{getattr(samples.moments, name):.3g}")
                for split, samples in (("training", training), ("validation", scaled))
                for name in ("mean", "std")
            }
            line = find_preprocessing_line(training_use, scaled.use)
            checks.report_finding(_MISMATCH, self._step, scaled.source, "", line, **statistics)


def _create_sample_set(batch: Tensor, loader: LoaderDetails | None) -> SampleSet:
    """Return an empty set for the split that `batch` comes from."""
    split = classify_loader(loader.index_sampler) if loader else classify_tensor(batch)
    if loader and split == "unknown" and is_validation_source(loader.index_sampler, loader.dataset):
        split = "validation"
    return SampleSet(
        sample_shape=tuple(batch.shape[1:]),
        source=loader.source if loader else find_source(),
        use=BatchUse(capture_stack(), loader.stacks if loader else None, is_validation=True),
        split=split,
        sample_count=loader.count_samples() if loader else len(batch),
    )
