"""Runs a function and collects the files and environment variables that it reads."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from wincore_nb.cache import input_signatures, instrumentation
from wincore_nb.cache.fingerprints import Fingerprint
from wincore_nb.cache.input_signatures import Signatures
from wincore_nb.cache.large_value_digest import is_table
from wincore_nb.cache.randomness import snapshot_generator, snapshot_global_generators
from wincore_nb.cache.recording import RANDOM_REASON, InputRecording
from wincore_nb.cache.subscripts import Selector, select_element
from wincore_nb.cache.writable_maps import is_mapped_for_writing

STATE_REASON = "it changes a variable or attribute that it also reads"
_MAX_MEMOIZED_INPUTS = 256
# A hit of functools.lru_cache opens no file, so it depends on the files that earlier calls read.
_memoized_inputs: WeakKeyDictionary[Any, Signatures] = WeakKeyDictionary()


class UnverifiableError(Exception):
    """A later hit could not establish that the value is current. The message gives the reason."""


def convert_row(element: Any) -> Any:
    """Return a row of a table as lists, which are much faster to hash."""
    if is_table(element) and element.ndim == 1:
        return element.name, str(element.dtype), element.index.tolist(), element.tolist()
    return element


class InputRecorder:
    """Records the inputs of one call of a function.

    Args:
        fingerprint: The function's fingerprint.
        scalars: The scalars that this call captures, such as its index.
    """

    def __init__(self, fingerprint: Fingerprint, scalars: list[Any]) -> None:
        self._fingerprint, self._scalars = fingerprint, scalars
        self._captures = captures = fingerprint.captures
        self._duration_s = 0.0
        self.recording = InputRecording(
            self._add_selector,
            fingerprint.indices_by_name,
            captures.generators,
            captures.open_files,
            captures.owner_ids,
        )

    def run[Value](self, function: Callable[[], Value]) -> Value:
        """Return `function()`, and record its inputs and any use of a random number generator."""
        __tracebackhide__ = True
        recording = self.recording
        for kind, name in self._captures.inputs:
            recording.add_input(kind, name)
        for path in (*self._captures.paths, *input_signatures.find_paths(self._scalars)):
            recording.add_candidate(path)
        for scalar in self._scalars:
            if type(scalar) is str:
                recording.add_candidate(scalar)
        hit_counts = {}
        for memoized in self._captures.memoized_functions:
            statistics = memoized.cache_info()
            hit_counts[memoized] = statistics.hits
            if not statistics.currsize:
                _memoized_inputs.pop(memoized, None)
            code = getattr(memoized.__wrapped__, "__code__", None)
            recording.memoized_signatures[id(code)] = _memoized_inputs.setdefault(memoized, {})
        states_before = self._get_generator_states()
        start_s = time.perf_counter()
        value = instrumentation.run_recorded(recording, function)
        self._duration_s = time.perf_counter() - start_s
        states_after = self._get_generator_states()
        if states_after != states_before:
            has_initialized_gpu = len(states_after) != len(states_before)
            recording.unverifiable_reason = STATE_REASON if has_initialized_gpu else RANDOM_REASON
        elif recording.saves_generator_state and not recording.sets_seed:
            recording.unverifiable_reason = RANDOM_REASON
        for memoized, hit_count in hit_counts.items():
            if memoized.cache_info().hits != hit_count:
                signatures = _memoized_inputs.get(memoized, {})
                if len(signatures) > _MAX_MEMOIZED_INPUTS:
                    recording.unverifiable_reason = (
                        f"the lru_cache of {memoized.__name__} holds too many files"
                    )
                else:
                    recording.signatures.update(signatures)
        return value

    def _get_generator_states(self) -> list[object]:
        return [*snapshot_global_generators(), *map(snapshot_generator, self._captures.generators)]

    def _add_selector(self, name: str, selector: Selector) -> None:
        """Record the paths in the element that `selector` selects from each large value called `name`."""
        for index in self._fingerprint.indices_by_name.get(name, ()):
            value = self._fingerprint.large_values[index].get_value()
            if (element := select_element(value, selector)) is not value:
                self._add_element_paths(element)

    def _add_element_paths(self, element: Any) -> None:
        for path in input_signatures.find_paths(convert_row(element)):
            self.recording.add_candidate(path)

    def _raise_if_unverifiable(self) -> None:
        if reason := self.recording.unverifiable_reason or self._captures.unverifiable_reason:
            raise UnverifiableError(reason)

    def _collect_signatures(self, whole_value_indices: set[int]) -> Signatures:
        """Add the captured paths that a reader in C may have opened unobserved, and drop the outputs."""
        recording = self.recording
        for index in whole_value_indices:
            value = self._fingerprint.large_values[index].get_value()
            for scalar in self._scalars:
                if type(scalar) in (int, str):
                    selector = [{"attribute": "iloc"}, scalar] if is_table(value) else [scalar]
                    if (element := select_element(value, selector)) is not value:
                        self._add_element_paths(element)
        observed = {name for _, name in list(recording.signatures)} | recording.directories
        for rows in self._captures.path_collections:
            for row in [row for row in rows if not observed.isdisjoint(row)] or rows:
                for path in row:
                    recording.add_candidate(path)
        signatures = {
            (kind, name): signature
            for (kind, name), signature in list(recording.signatures.items())
            if kind == "environment" or name in recording.opened_paths or not recording.is_output(name)
        }
        return (
            signatures | self._collect_tree_signatures(signatures) | self._collect_map_signatures(signatures)
        )

    def _collect_map_signatures(self, signatures: Signatures) -> Signatures:
        """Return inputs that require that no file is mapped for writing, which may change no timestamp."""
        maps: Signatures = {}
        for (kind, name), signature in signatures.items():
            is_file = kind == "path" and signature not in (None, input_signatures.DIRECTORY)
            # A database is always open for writing, and a map that the function holds is compared by content.
            if not is_file or ("wal", f"{name}-wal") in signatures or self._is_held_map(name):
                continue
            if is_mapped_for_writing(name):
                raise UnverifiableError(
                    "it reads a file that is open for writing through a memory map. Close the map, or open "
                    "it with mode='r'"
                )
            maps["writable_map", name] = None
        return maps

    def _is_held_map(self, path: str) -> bool:
        """Return whether `path` only names the file of a `np.memmap` in the fingerprint."""
        held_paths = self._captures.mapped_paths
        is_opened = path in self.recording.opened_paths
        return bool(held_paths) and not is_opened and os.path.realpath(path) in held_paths

    def _collect_tree_signatures(self, signatures: Signatures) -> Signatures:
        """Return a signature for each captured directory under which no read was observed."""
        recording = self.recording
        trees: Signatures = {}
        if not recording.directories:
            return {}
        file_paths = [
            os.path.abspath(name)
            for (kind, name), signature in signatures.items()
            if kind == "path" and signature != input_signatures.DIRECTORY
        ]
        for directory in list(recording.directories):
            prefix = os.path.join(os.path.abspath(directory), "")
            if recording.is_output(directory):
                continue
            if any(path.startswith(prefix) for path in (*file_paths, *recording.output_paths)):
                continue
            if directory not in self._fingerprint.oversized_directories:
                signature = input_signatures.get_signature("tree", directory)
                if signature != input_signatures.OVERSIZED_TREE:
                    trees["tree", directory] = signature
                    continue
                self._fingerprint.oversized_directories.add(directory)
            if not file_paths and ("listing", directory) not in signatures:
                raise UnverifiableError(
                    f"it may read any of over {input_signatures.MAX_TREE_ENTRIES} files in {directory}. "
                    "Assign the file's path to a variable before reading it"
                )
        return trees
