"""Collects an entry's inputs during a cache miss, and verifies them at each hit.

The inputs are what the fingerprint does not cover: files, environment variables and elements of large
values.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from wincore_nb.cache import input_signatures
from wincore_nb.cache.codec import decode_header, encode_header
from wincore_nb.cache.fingerprints import Fingerprint
from wincore_nb.cache.handles import is_replaced
from wincore_nb.cache.input_recorder import STATE_REASON, InputRecorder, UnverifiableError, convert_row
from wincore_nb.cache.large_value_digest import LargeValue, measure_duration
from wincore_nb.cache.large_value_hasher import hash_large_value
from wincore_nb.cache.recording import get_enclosing_recordings
from wincore_nb.cache.subscripts import Selector, select_element

_MAX_SELECTORS = 256
_MIN_CHECK_BUDGET_S = 0.005  # verification may always take this long, however fast the function is


class EntryDependencies(NamedTuple):
    """The inputs of one entry. They are stored as a JSON list, so the field order is part of the format."""

    inputs: list[Any]  # kind, name and signature
    elements: list[Any]  # index in `Fingerprint.large_values`, selector and digest
    whole_value_indices: list[int]  # in `Fingerprint.large_values`

    def encode(self) -> bytes:
        """Return the prefix of a record."""
        return encode_header(self)

    @classmethod
    def decode(cls, record: memoryview) -> tuple[EntryDependencies, memoryview]:
        """Return the dependencies in the prefix of `record`, and the remainder of `record`."""
        fields, remainder = decode_header(record)
        return cls(*fields), remainder

    def is_current(self, fingerprint: Fingerprint) -> bool:
        """Return whether every input is unchanged."""
        for kind, name, signature in self.inputs:
            if input_signatures.get_signature(kind, name) != signature:
                return False
        return self.is_memory_current(fingerprint)

    def is_memory_current(self, fingerprint: Fingerprint) -> bool:
        """Return whether the large values, or the elements read from them, are unchanged."""
        for index, selector, digest in self.elements:
            large = fingerprint.large_values[index]
            if _hash_element(large, select_element(large.get_value(), selector)) != digest:
                return False
        for index in self.whole_value_indices:
            (large := fingerprint.large_values[index]).refresh(force=True)
            if not large.hashed.is_complete:
                return False
        return not self.whole_value_indices or fingerprint.is_current()

    def propagate_inputs(self) -> None:
        """Make the computations that enclose this lookup depend on the same inputs."""
        for recording in get_enclosing_recordings():
            recording.has_unobserved_loads = True  # a hit runs no code
            for kind, name, signature in self.inputs:
                recording.signatures.setdefault((kind, name), signature)


def _hash_element(large: LargeValue, element: Any) -> str | None:
    """Return None if only reading the whole of `large` can verify `element`."""
    if element is large.get_value():
        return None
    digest, references, is_complete = hash_large_value(convert_row(element))
    indices = [large.reference_indices.get(id(reference)) for reference in references]
    if not is_complete or None in indices:
        return None
    return xxh3_64_hexdigest(digest + str(indices).encode())


class RecordedComputation(InputRecorder):
    """One call of a cached function. It also records the elements that the call reads from large values."""

    def __init__(self, fingerprint: Fingerprint, scalars: list[Any]) -> None:
        super().__init__(fingerprint, scalars)
        self._elements: dict[tuple[int, str], list[Any]] = {}
        self._whole_value_indices = set(fingerprint.untracked_indices)

    def _add_selector(self, name: str, selector: Selector) -> None:
        """Record the element that `selector` selects from each large value called `name`."""
        for index in self._fingerprint.indices_by_name.get(name, ()):
            if index in self._whole_value_indices or (index, repr(selector)) in self._elements:
                continue
            large = self._fingerprint.large_values[index]
            element = select_element(large.get_value(), selector)
            digest = _hash_element(large, element)
            if digest is None or len(self._elements) >= _MAX_SELECTORS:
                self._whole_value_indices.add(index)
                continue
            self._elements[index, repr(selector)] = [index, selector, digest]
            self._add_element_paths(element)

    def collect_dependencies(self) -> EntryDependencies:
        """Return the dependencies of the value that `run` returned.

        Raises:
            UnverifiableError: If the value must not be stored.
        """
        fingerprint = self._fingerprint
        self._raise_if_unverifiable()
        if not fingerprint.is_current():
            raise UnverifiableError(STATE_REASON)
        for file in self._captures.open_files:
            if is_replaced(file):
                raise UnverifiableError(f"the open file {file.name} has been replaced. Open it again")
        # A value whose loads were not observed may have been read by code that is not monitored.
        selected_indices = {index for index, _ in self._elements}
        whole_indices = self._whole_value_indices | (fingerprint.loaded_indices - selected_indices)
        if self.recording.has_unobserved_loads:
            whole_indices = set(range(len(fingerprint.large_values)))
        elements = [element for element in self._elements.values() if element[0] not in whole_indices]
        for index in whole_indices:
            if not (large := fingerprint.large_values[index]).hashed.is_complete:
                large.refresh(force=True)  # the writer may have closed its map
        self._check_cost([fingerprint.large_values[index] for index in whole_indices], elements)
        inputs = [[*key, signature] for key, signature in self._collect_signatures(whole_indices).items()]
        dependencies = EntryDependencies(inputs, elements, sorted(whole_indices))
        if not dependencies.is_memory_current(fingerprint):
            raise UnverifiableError(STATE_REASON)
        return dependencies

    def _check_cost(self, whole_values: list[LargeValue], elements: list[Any]) -> None:
        """Raise `UnverifiableError` if checking the large values is impossible or too slow."""
        if not all(large.hashed.is_complete for large in whole_values):
            raise UnverifiableError(
                "it may read all of a writable memory map. Open every map of the file with mode='r'"
            )
        check_s = sum(large.hash_duration_s for large in whole_values)
        if elements:
            selection = EntryDependencies([], elements, [])
            check_s += min(
                measure_duration(lambda: selection.is_memory_current(self._fingerprint))[1] for _ in range(2)
            )
        if check_s > max(self._duration_s, _MIN_CHECK_BUDGET_S):
            raise UnverifiableError(
                "checking the large values that it reads takes longer than computing it. Select elements by "
                "subscript, as in self.rows[index]"
            )
