"""Hashes the batches of the first epoch, and checks `duplicate_samples` across steps and ranks."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wincore_nb._utils.frame_variables import iter_user_variables
from wincore_nb.diagnostics.probes.data.fingerprints import subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import Array, HostCopy, HostCopyProbe, start_host_copy
from wincore_nb.diagnostics.probes.data.loader_details import LoaderDetails
from wincore_nb.diagnostics.probes.data.rank_comparison import RankComparison, is_data_parallel
from wincore_nb.diagnostics.probes.data.split_comparison import SampleSet
from wincore_nb.diagnostics.probes.data.split_names import (
    classify_names,
)
from wincore_nb.diagnostics.probes.data.worker_seeds import draws_random_numbers
from wincore_nb.diagnostics.probes.model_call_listener import (
    is_batch_tensor,
)
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, get_innermost_line
from wincore_nb.diagnostics.probes.provenance.data_lines import (
    find_batching_line,
    find_loader_line,
)
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse

_DUPLICATES = "duplicate_samples"
MIN_BATCHES = 8  # hashed whatever they cost; this many equal batches are a finding
_MIN_REPEATED_ROWS = 8  # a smaller batch may consist of known samples by chance
_MAX_VARIABLES = 4
_RANK_BATCH_COUNT = 4
_MIN_UNUSED_FACTOR = 4  # of a tensor's rows to a repeated batch's; below it, the batch is a training split


class TrainingCall(NamedTuple):
    """A model call with gradients, which is training if a backward pass follows."""

    copy: HostCopy
    shape: torch.Size
    stack: CallStack
    is_same_tensor: bool  # as in the previous call


class FetchedBatch(NamedTuple):
    """The latest batch of a DataLoader."""

    loader: LoaderDetails
    shapes: list[torch.Size]

    def is_partial_batch(self, row_count: int) -> bool:
        """Return whether the batch has `row_count` rows, and its loader has other batches."""
        has_other_batches = self.loader.batch_number > 1 or (self.loader.count_samples() or 0) > row_count
        return has_other_batches and any(shape[0] == row_count for shape in self.shapes)


class TrainingSamples:
    """The hashes of the training batches, and of the tensors that they may be drawn from.

    Attributes:
        samples: The batches of the first epoch, or None before the first backward pass.
        is_epoch_complete: Whether the batches have begun to repeat.
    """

    def __init__(self, probe: HostCopyProbe) -> None:
        self._analyze_copy = probe.analyze_copy
        self._checks, self._readback = probe.context.checks, probe.context.readback
        self.samples: SampleSet | None = None
        self.is_epoch_complete = False
        self._hashes: set[int] = set()
        self._variables: list[SampleSet] = []
        self._row_count = self._repeat_count = 0
        self._ranks: RankComparison | None = None
        self._checks.report_skip(_DUPLICATES, "The inputs of too few training steps were observed.")

    def set_model(self, model: nn.Module) -> None:
        """Compare the batches between ranks if `model` is data-parallel."""
        self._ranks = RankComparison() if is_data_parallel(model) else None

    def compare_ranks(self) -> None:
        """Report a finding if the next rank has published the same samples."""
        if self._ranks and self._ranks.find_equal_digest():
            training = self.samples
            source = (find_loader_line(training.use) or training.source) if training else None
            self._checks.report_finding(_DUPLICATES, 0, source, "ranks", cause="same_on_ranks")

    def has_all_samples(self, call: TrainingCall | None) -> bool:
        """Return whether further batches of a loop without a DataLoader would add no sample."""
        training = self.samples
        if self._ranks or not (call and training and training.hashes):
            return False
        return call.is_same_tensor or self.find_variable(training) is not None

    def find_variable(self, training: SampleSet) -> SampleSet | None:
        """Return the variable that is named as the training set and holds the batches, which covers more."""
        hashes = np.concatenate(training.hashes)
        matches = [
            variable
            for variable in self._variables
            if variable.split == "training" and np.isin(hashes, variable.hashes[0]).all()
        ]
        return min(matches, key=lambda variable: len(variable.hashes[0]), default=None)

    def hash_variables(self, batch: Tensor) -> None:
        """Hash the larger tensors with the sample shape of `batch`, one of which may be the training set."""
        names_by_tensor: dict[Tensor, list[str]] = {}
        for name, value in (*iter_user_variables(), ("", batch._base)):
            if is_batch_tensor(value) and value.shape[1:] == batch.shape[1:] and len(value) > len(batch):
                names_by_tensor.setdefault(value, []).append(name)
        candidates = [(classify_names(names), tensor) for tensor, names in names_by_tensor.items()]
        for split, tensor in sorted(candidates, key=lambda each: each[0])[:_MAX_VARIABLES]:
            variable = SampleSet(sample_shape=tuple(batch.shape[1:]), split=split, sample_count=len(tensor))
            self._variables.append(variable)
            views = subsample_batch([tensor])
            self._analyze_copy(start_host_copy(views, self._readback), variable.add_batch)

    def add_call(self, call: TrainingCall, fetch: FetchedBatch | None, call_count: int) -> None:
        """Hash the input of `call`, the last of `call_count` model calls before a backward pass."""
        loader = fetch and fetch.loader
        if self.samples is None:
            self.samples = SampleSet(
                sample_shape=tuple(call.shape[1:]),
                source=loader.source if loader else get_innermost_line(call.stack),
                use=BatchUse(call.stack, loader.stacks if loader else None),
                is_augmented=bool(loader and draws_random_numbers(loader.dataset)),
                sample_count=loader.count_samples() if loader else None,
            )
        is_restart = bool(loader and loader.batch_number == 1 and self._row_count)
        self._row_count += call.shape[0]
        # What it would mean if this batch were the same as the first.
        repeat_cause = None
        if call_count == 1 and fetch is None and not call.is_same_tensor:
            repeat_cause = "same_slice"
        elif call_count == 1 and fetch and fetch.is_partial_batch(call.shape[0]):
            repeat_cause = "loader_restarted" if is_restart else "same_loader_batch"
        self._analyze_copy(call.copy, partial(self._add_batch, call, repeat_cause, is_restart))

    def _add_batch(
        self, call: TrainingCall, repeat_cause: str | None, is_restart: bool, fields: list[Array]
    ) -> None:
        training = self.samples
        assert training is not None
        training.add_batch(fields)
        hashes = training.hashes[-1]
        if len(training.hashes) > 1 and np.array_equal(hashes, training.hashes[0]):
            self._count_repeated_batch(call, repeat_cause, hashes)
        is_seen = len(hashes) >= _MIN_REPEATED_ROWS and self._hashes.issuperset(hashes.tolist())
        if self.is_epoch_complete or is_restart or is_seen:
            training.hashes.pop()
            if not self.is_epoch_complete:
                self._complete_epoch(training)
            return
        self._hashes.update(hashes.tolist())
        if len(training.hashes) == 2:
            self._checks.report_pass(_DUPLICATES, "No batch was repeated across steps, workers or ranks.")
        if self._ranks and len(training.hashes) == _RANK_BATCH_COUNT:
            self._ranks.publish_digest("batches", sum(self._hashes))

    def _complete_epoch(self, training: SampleSet) -> None:
        self.is_epoch_complete = True
        training.sample_count = training.sample_count or sum(map(len, training.hashes))
        # Ranks that draw few distinct samples can end up with the same set by chance.
        if self._ranks and len(self._hashes) == training.sample_count:
            self._ranks.publish_digest("epoch", sum(self._hashes))

    def _count_repeated_batch(self, call: TrainingCall, cause: str | None, hashes: Array) -> None:
        assert self.samples is not None
        if cause is None or len(self.samples.hashes) > 2:
            return
        self._repeat_count += 1
        if self._repeat_count != MIN_BATCHES - 1:
            return
        if cause != "same_slice" or any(
            (variable.sample_count or 0) >= _MIN_UNUSED_FACTOR * call.shape[0]
            and np.isin(hashes, variable.hashes[0]).all()
            for variable in self._variables
        ):
            use = self.samples.use
            line = None if cause == "same_loader_batch" else find_batching_line(use, are_labels=False)
            self._checks.report_finding(
                _DUPLICATES, 0, use.line, "steps", line, cause=cause, batch_size=call.shape[0]
            )
