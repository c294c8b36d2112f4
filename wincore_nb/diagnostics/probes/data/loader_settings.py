"""Checks a DataLoader's workers for `duplicate_samples`, and its sampler for `batches_not_shuffled`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import unwrap
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from wincore_nb._torch.code_monitor import add_return_listener
from wincore_nb._torch.patches import Patches
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.check_reporter import find_source
from wincore_nb.diagnostics.probes.data.fingerprints import hash_rows, subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import Array, convert_to_array
from wincore_nb.diagnostics.probes.data.loader_details import describe_fetched_loader
from wincore_nb.diagnostics.probes.data.worker_seeds import find_shared_generator, has_constant_worker_seed
from wincore_nb.diagnostics.probes.loaders import get_fetched_iterator
from wincore_nb.diagnostics.probes.model_call_listener import find_batch_tensors
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import record_creation
from wincore_nb.diagnostics.probes.provenance.data_lines import find_loader_line
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse
from wincore_nb.diagnostics.probes.provenance.worker_lines import (
    find_generator_line,
    find_iteration_line,
    find_seed_line,
)

_MAX_WORKER_CHECKS = 4  # epochs, of any loader
_MAX_CHECK_STEPS = 64  # for which an unfinished comparison keeps the fast path off
_MIN_COMPARED_ELEMENTS = 8  # in one field of a batch; fewer can be equal by chance
_MIN_SHARED_FRACTION = 0.9


@dataclass
class _WorkerComparison:
    """The row hashes of each field of an epoch's first batches, which the workers produce in turn."""

    iterator: weakref.ref[Any]
    worker_count: int
    batches: list[dict[str, Array]] = field(default_factory=list)
    step_count: int = 0

    def has_duplicates(self) -> bool:
        """Return whether a field has the same rows in two workers, and others in one's next batch."""
        first, second, next_round = self.batches[0], self.batches[1], self.batches[self.worker_count]
        return any(
            len(np.unique(first[key])) == len(first[key])
            and np.isin(second[key], first[key]).mean() >= _MIN_SHARED_FRACTION
            and not np.isin(next_round[key], first[key]).any()
            for key in first.keys() & second.keys() & next_round.keys()
        )


class LoaderSettingsProbe(Probe):
    """Inspects each loader at the start of an epoch, and records the lines that create loaders."""

    name = "loader settings"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._patches = Patches()
        self._worker_check_count = 0
        self._comparison: _WorkerComparison | None = None
        self._trained_epochs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by sampler
        self._started_epoch: tuple[weakref.ref[Any], int, SourceLine | None] | None = None
        self._has_repeated_epoch = False

    def on_resume(self) -> None:
        listener = self.context.boundary(self.name, self._record_creation)
        add_return_listener([unwrap(data.DataLoader.__init__).__code__], listener, self._patches)

    def on_suspend(self) -> None:
        self._patches.undo()

    def on_batch_fetched(self, batch: Any) -> None:
        iterator = get_fetched_iterator()
        if iterator._num_yielded == 1:
            self._begin_epoch(iterator)
        if self._comparison and self._comparison.iterator() is iterator:
            self._compare_workers(self._comparison, batch)

    def on_validation_end(self, validation: Any) -> None:
        if not validation.is_training_data:
            self._started_epoch = None

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        if self._started_epoch is None:
            return
        (get_sampler, epoch, source), self._started_epoch = self._started_epoch, None
        if (sampler := get_sampler()) is None:
            return
        if self._trained_epochs.get(sampler) == epoch and (step := self.context.optimizers.latest_step_count):
            self._has_repeated_epoch = True
            self.context.checks.report_finding(
                "batches_not_shuffled", step, source, "sampler", cause="set_epoch_missing"
            )
        self._trained_epochs[sampler] = epoch

    def on_after_optimizer_step(self, optimizer: Any, info: OptimizerInfo) -> None:
        if self._comparison:
            self._comparison.step_count += 1
            if self._comparison.step_count > _MAX_CHECK_STEPS:
                self._comparison = None

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        return 0 if self._comparison else None

    def _record_creation(self, frame: FrameType, result: None) -> None:
        record_creation(frame.f_locals["self"]._index_sampler)

    def _begin_epoch(self, iterator: Any) -> None:
        loader = describe_fetched_loader()
        sampler, self._started_epoch = loader.sampler, None
        if isinstance(sampler, data.DistributedSampler) and sampler.shuffle and not self._has_repeated_epoch:
            self._started_epoch = weakref.ref(sampler), sampler.epoch, find_source()
        if iterator._num_workers < 2 or self._worker_check_count >= _MAX_WORKER_CHECKS:
            return
        self._worker_check_count += 1
        self._comparison = _WorkerComparison(weakref.ref(iterator), iterator._num_workers)
        if iterator._worker_init_fn is None:
            if generator_name := find_shared_generator(loader.dataset):
                line = find_generator_line(generator_name)
                self._report_workers(
                    iterator._num_workers, line, cause="shared_generator", generator=generator_name
                )
        elif has_constant_worker_seed(iterator._worker_init_fn, loader.dataset):
            line = find_seed_line(iterator._worker_init_fn)
            self._report_workers(iterator._num_workers, line, cause="constant_worker_seed")

    def _compare_workers(self, comparison: _WorkerComparison, batch: Any) -> None:
        comparison.batches.append(
            {
                key: hash_rows([convert_to_array(view.contiguous()) for view in subsample_batch([tensor])])
                for key, tensor in find_batch_tensors(batch).items()
                if tensor.is_cpu and tensor.numel() >= _MIN_COMPARED_ELEMENTS
            }
        )
        if len(comparison.batches) > comparison.worker_count:
            self._comparison = None
            if comparison.has_duplicates():
                dataset = describe_fetched_loader().dataset
                is_iterable = isinstance(dataset, data.IterableDataset)
                cause = "unsharded_iterable" if is_iterable else "same_worker_values"
                self._report_workers(comparison.worker_count, find_iteration_line(dataset), cause=cause)

    def _report_workers(self, worker_count: int, line: SourceLine | None, **evidence: object) -> None:
        self._comparison, self._worker_check_count = None, _MAX_WORKER_CHECKS
        loader = describe_fetched_loader()
        source = find_loader_line(BatchUse(loader.stacks.iteration, loader.stacks)) or loader.source
        self.context.checks.report_finding(
            "duplicate_samples",
            self.context.optimizers.latest_step_count,
            source,
            "workers",
            line,
            worker_count=worker_count,
            **evidence,
        )
