"""Records the files that each sample of a dataset reads, to detect when a copy of the samples is stale."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from wincore_nb.cache.fingerprints import Fingerprint, Fingerprinter
from wincore_nb.cache.input_recorder import InputRecorder, UnverifiableError
from wincore_nb.cache.input_signatures import InputKind, Signatures, get_signature
from wincore_nb.cache.instrumentation import unmonitor_code

type SampleFetcher = Callable[[list[int]], list[Any]]
type _InputKey = tuple[InputKind, str]


@dataclass
class DatasetInputs:
    """The files, directories and environment variables that loading a dataset read.

    Attributes:
        signatures: The signature of every input.
        shared_keys: The inputs that the dataset holds open or names in an attribute.
        keys_by_index: The inputs of each sample that has any.
    """

    signatures: Signatures = field(default_factory=dict)
    shared_keys: tuple[_InputKey, ...] = ()
    keys_by_index: dict[int, tuple[_InputKey, ...]] = field(default_factory=dict)

    def is_current(self) -> bool:
        """Return whether every input is unchanged."""
        return self._are_inputs_current(self.signatures)

    def are_samples_current(self, indices: Iterable[int]) -> bool:
        """Return whether the inputs of the samples at `indices` are unchanged."""
        keys = set(self.shared_keys)
        for index in indices if self.keys_by_index else ():
            keys.update(self.keys_by_index.get(int(index), ()))
        return self._are_inputs_current(keys)

    def _are_inputs_current(self, keys: Iterable[_InputKey]) -> bool:
        return all(get_signature(*key) == self.signatures[key] for key in keys)


def fetch_samples(dataset: Any, indices: list[int]) -> list[Any]:
    """Return the samples at `indices`, as a DataLoader would pass them to its `collate_fn`."""
    fetch_batch = getattr(dataset, "__getitems__", None)
    return fetch_batch(indices) if fetch_batch else [dataset[index] for index in indices]


def record_dataset_inputs(dataset: Any, load: Callable[[SampleFetcher], None]) -> DatasetInputs:
    """Call `load` with a function that fetches samples of `dataset`, and return what those samples read.

    Raises:
        UnverifiableError: A later change to an input could not be detected.
    """
    try:
        _, fingerprint, _ = Fingerprinter().fingerprint_call(partial(operator.getitem, dataset))
    except ValueError as error:
        raise UnverifiableError("the dataset's objects are nested too deeply") from error
    try:
        return _DatasetRecorder(dataset, fingerprint).record_loading(load)
    finally:
        for code in fingerprint.captures.code_objects:
            unmonitor_code(code)


class _DatasetRecorder(InputRecorder):
    def __init__(self, dataset: Any, fingerprint: Fingerprint) -> None:
        super().__init__(fingerprint, [])
        self._dataset, self._inputs = dataset, DatasetInputs()
        self.recording.tracked_names = {
            name
            for name, indices in fingerprint.indices_by_name.items()
            if not all(_is_numeric(fingerprint.large_values[index].get_value()) for index in indices)
        }

    def record_loading(self, load: Callable[[SampleFetcher], None]) -> DatasetInputs:
        def run_loading() -> None:
            self._inputs.shared_keys = self._take_signatures()
            load(lambda indices: list(map(self._fetch_sample, indices)))

        self.run(run_loading)
        self._raise_if_unverifiable()
        self.recording.signatures |= self._inputs.signatures
        self._inputs.signatures |= self._collect_signatures(set())
        return self._inputs

    def _fetch_sample(self, index: int) -> Any:
        (sample,) = fetch_samples(self._dataset, [index])
        if self.recording.signatures:
            self._inputs.keys_by_index[index] = self._take_signatures()
        return sample

    def _take_signatures(self) -> tuple[_InputKey, ...]:
        """Move the recorded signatures to `_inputs`, so that the next sample's reads are recorded again."""
        signatures, self.recording.signatures = self.recording.signatures, {}
        for key, signature in signatures.items():
            self._inputs.signatures.setdefault(key, signature)
        return tuple(signatures)


def _is_numeric(value: Any) -> bool:
    """Return whether `value` is an array that cannot hold a path."""
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
