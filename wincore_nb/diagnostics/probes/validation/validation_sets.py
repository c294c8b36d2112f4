"""Decides which of the evaluated DataLoaders hold training samples, and which is the validation set."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.data.loader_details import describe_fetched_loader
from wincore_nb.diagnostics.probes.loaders import get_fetched_iterator, get_loader_id
from wincore_nb.diagnostics.probes.validation.loader_fingerprints import LoaderFingerprints
from wincore_nb.diagnostics.probes.validation.loader_samples import (
    LoaderSamples,
    NamedSplit,
    identify_samples,
)
from wincore_nb.diagnostics.probes.validation_tracker import ValidationPass

_MAX_LOADERS = 16
_MAX_HASHED_BATCHES = 768  # in a watch


@dataclass(eq=False)
class _KnownLoader:
    """A loader, and its latest comparison with a training loader.

    Attributes:
        origin: Its dataset's class and the calls that iterate it, which the next fold's loader shares.
        is_shared: Whether its samples are those of `compared_training`, or None if that is unknown.
    """

    samples: LoaderSamples
    origin: Hashable
    fingerprints: LoaderFingerprints | None
    compared_training: LoaderSamples | None = None
    is_shared: bool | None = None
    fingerprints_were_compared: bool = False


class LoaderComparison(NamedTuple):
    """An evaluated loader and the training loader, whose datasets could not be compared."""

    evaluated: _KnownLoader
    training: _KnownLoader

    def read_hashes(self, wait: bool) -> bool:
        """Return whether all hashes are available. With `wait`, block until they are."""
        return all(each.fingerprints.read_hashes(wait) for each in self if each.fingerprints)


class EvaluatedSet(NamedTuple):
    """What is known about the samples of one validation pass.

    Attributes:
        samples: Those of its DataLoader, or None if it has none.
        split: What their names indicate.
        is_shared: Whether they are training samples, or None if that is unknown.
        has_training_count: Whether there are as many as training has.
        comparison: The pending comparison of hashes that may still determine `is_shared`.
        site_key: Without a DataLoader, identifies the calls that evaluate them.
    """

    samples: LoaderSamples | None = None
    split: NamedSplit = "unknown"
    is_shared: bool | None = None
    has_training_count: bool = False
    comparison: LoaderComparison | None = None
    site_key: Hashable = None

    @property
    def is_training_data(self) -> bool:
        """Whether it has no validation loss. A loader named for validation has one, even if samples leak."""
        if self.split == "validation":
            return False
        return self.split == "training" if self.is_shared is None else self.is_shared

    @property
    def is_unidentified(self) -> bool:
        """Whether neither its name nor its samples tell if it is held out."""
        return self.split == "unknown" and self.is_shared is None

    @property
    def priority(self) -> tuple[bool, int]:
        """A sort key by which the likeliest validation set is first, and so is `val_loss`."""
        may_be_copy = bool(self.is_shared) or (self.is_unidentified and self.has_training_count)
        return may_be_copy, 3 if self.is_unidentified else {"validation": 0, "test": 2}.get(self.split, 1)


class EvaluatedSetIndex:
    """The samples of the DataLoaders that were used last.

    Attributes:
        recording_loaders: The fingerprints that need more batches, by loader id.
    """

    def __init__(self, readback: AsyncReadback) -> None:
        self.recording_loaders: dict[int | None, LoaderFingerprints] = {}
        self._readback = readback
        self._loaders: dict[int | None, _KnownLoader] = {}  # by loader id, least recently used first
        self._verdicts: dict[Hashable, set[bool]] = {}  # of fingerprints, by the loaders' origin
        self._hashed_batch_count = 0

    def add_first_batch(self, loader_id: int, batch: Any) -> None:
        """Describe the loader of `batch`, unless it is known. Valid only in `Probe.on_batch_fetched`."""
        loader = self._find_loader(loader_id) or self._add_loader(loader_id)
        if loader.fingerprints and self._hashed_batch_count < _MAX_HASHED_BATCHES:
            self.recording_loaders[loader_id] = loader.fingerprints
            self.add_batch(batch)

    def add_batch(self, batch: Any) -> None:
        """Hash `batch` if its loader is in `recording_loaders`. Valid only in `Probe.on_batch_fetched`."""
        iterator = get_fetched_iterator()
        if fingerprints := self.recording_loaders.get(loader_id := get_loader_id(iterator)):
            self._hashed_batch_count += fingerprints.add_batch(batch, iterator._num_yielded)
            if not fingerprints.is_recording:
                del self.recording_loaders[loader_id]

    def describe_pass(self, validation: ValidationPass, training_loader_id: int | None) -> EvaluatedSet:
        """Compare the samples of `validation` with those of training. Call it while its dataset exists."""
        loader, training = self._find_loader(validation.loader_id), self._find_loader(training_loader_id)
        if loader is None or training is None or validation.is_training_data:
            return EvaluatedSet(loader.samples, loader.samples.split) if loader else EvaluatedSet()
        samples = loader.samples
        if loader.compared_training is not training.samples:
            loader.compared_training, loader.fingerprints_were_compared = training.samples, False
            loader.is_shared = samples.is_drawn_from(training.samples)
            if loader.is_shared is None and (validation.is_inspected or samples.split == "unknown"):
                loader.is_shared = samples.is_copied_from(training.samples)
                if (
                    samples.split == "unknown"
                    and not loader.is_shared
                    and samples.has_same_labels(training.samples)
                ):
                    # The inputs may differ only by their preprocessing, which hashes cannot show.
                    loader.is_shared, loader.fingerprints_were_compared = None, True
        evaluated = EvaluatedSet(
            samples, samples.split, loader.is_shared, samples.has_same_count(training.samples)
        )
        if evaluated.is_unidentified and not loader.fingerprints_were_compared:
            return evaluated._replace(comparison=LoaderComparison(loader, training))
        self.recording_loaders.pop(validation.loader_id, None)
        return evaluated

    def compare_fingerprints(self, evaluated: EvaluatedSet) -> EvaluatedSet:
        """Return `evaluated` with the result of its comparison, whose hashes must have been read."""
        if evaluated.comparison is None:
            return evaluated
        loader, training = evaluated.comparison
        is_shared = None
        if loader.fingerprints and training.fingerprints:
            is_shared = loader.fingerprints.is_copied_from(training.fingerprints)
        verdicts = self._verdicts.get(loader.origin, set())
        if is_shared is not None:
            self._verdicts[loader.origin] = verdicts | {is_shared}
        elif len(verdicts) == 1:  # a later fold or epoch, of which fewer batches were hashed
            (is_shared,) = verdicts
        elif loader.samples.has_held_out_attribute(training.samples):
            is_shared = False
        if loader.compared_training is training.samples:
            loader.is_shared, loader.fingerprints_were_compared = is_shared, True
        return evaluated._replace(is_shared=is_shared, comparison=None)

    def _add_loader(self, loader_id: int) -> _KnownLoader:
        details = describe_fetched_loader()
        samples, fingerprints = identify_samples(details), None
        if samples.split in ("training", "unknown") and self._hashed_batch_count < _MAX_HASHED_BATCHES:
            fingerprints = LoaderFingerprints(details, get_fetched_iterator()._collate_fn, self._readback)
        origin = type(details.dataset).__qualname__, details.stacks.iteration
        loader = self._loaders[loader_id] = _KnownLoader(samples, origin, fingerprints)
        if len(self._loaders) > _MAX_LOADERS:
            oldest_id = next(iter(self._loaders))
            del self._loaders[oldest_id]
            self.recording_loaders.pop(oldest_id, None)
        return loader

    def _find_loader(self, loader_id: int | None) -> _KnownLoader | None:
        if loader := self._loaders.pop(loader_id, None):
            self._loaders[loader_id] = loader
        return loader
