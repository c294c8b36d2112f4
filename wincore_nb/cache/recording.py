"""The inputs that a running computation has read so far, and the list of active recordings.

`instrumentation` observes the computation, and `event_handlers` adds its inputs to the recording.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import FrameType

from wincore_nb.cache import input_signatures
from wincore_nb.cache.input_signatures import InputKind, Signatures
from wincore_nb.cache.subscripts import LoadSite, Selector

RANDOM_REASON = (
    "it draws random numbers, or another thread does so meanwhile. Apply random augmentation to the value "
    "that get_or_compute returns"
)
_PSEUDO_FILES = ("/proc/", "/sys/", "/dev/null", "/dev/tty")
# What these modules read on their own behalf does not affect a sample.
_INFRASTRUCTURE_MODULES = {
    "importlib._bootstrap",
    "_frozen_importlib",
    "linecache",
    "logging",
    "tempfile",
    "wincore_nb.cache.input_signatures",
    "wincore_nb.cache.record_store",
}


class InputRecording:
    """The inputs of one computation.

    Args:
        on_select: Receives the name and the selector of each load of one of `tracked_names`.
        tracked_names: Names under which the code reaches large values.
        generators: Random number generators that exist before the computation.
        open_files: File objects that exist before the computation.
        owner_ids: The ids of the objects that have large values as attributes.
    """

    def __init__(
        self,
        on_select: Callable[[str, Selector], None],
        tracked_names: Iterable[str],
        generators: Iterable[object],
        open_files: Iterable[object],
        owner_ids: set[int],
    ) -> None:
        self.owner_ids = owner_ids
        self.on_select = on_select
        self.tracked_names = set(tracked_names)
        self.generator_ids, self.unpositioned_file_ids = set(map(id, generators)), set(map(id, open_files))
        self.signatures: Signatures = {}
        self.directories: set[str] = set()  # under which a reader in C may open files
        self.opened_paths: set[str] = set()
        self.output_paths: set[str] = set()
        self.appended_paths: set[str] = set()
        # By the id of a memoized function's code, the inputs that were read inside it.
        self.memoized_signatures: dict[int, Signatures] = {}
        self.unverifiable_reason: str | None = None
        self.has_unobserved_loads = False  # whether unmonitored code may have read a large value
        self.uses_threads = False  # if so, the events of other threads are recorded too
        # A draw between saving and restoring a global state is random unless a seed precedes it.
        self.saves_generator_state = self.sets_seed = False
        self.is_seeding_random_state = False

    def run[Value](self, function: Callable[[], Value]) -> Value:
        """Return `function()`, with this recording active. `instrumentation.run_recorded` calls it."""
        __tracebackhide__ = True
        entry = threading.get_ident(), self
        try:
            active_recordings.append(entry)
            return function()
        finally:
            if entry in active_recordings:
                active_recordings.remove(entry)

    def add_input(self, kind: InputKind, name: str) -> None:
        """Record an input's signature. Call it before the input is read."""
        if _is_ignored(name):
            return
        if (kind, name) not in self.signatures:
            self.signatures[kind, name] = input_signatures.get_stable_signature(kind, name)
        frame: FrameType | None = sys._getframe() if self.memoized_signatures else None
        while frame is not None:
            if (signatures := self.memoized_signatures.get(id(frame.f_code))) is not None:
                signatures[kind, name] = self.signatures[kind, name]
            frame = frame.f_back

    def add_candidate(self, candidate: str | PurePath, may_be_directory: bool = True) -> None:
        """Record a value that may or may not be the path of an input."""
        path = str(candidate)
        if path in self.directories or _is_ignored(path) or not input_signatures.is_valid_path(path):
            return
        signature = self.signatures.get(("path", path)) or input_signatures.get_signature("path", path)
        if signature == input_signatures.DIRECTORY:
            if may_be_directory:
                self.directories.add(path)
        elif (
            signature != input_signatures.DEVICE
            and (signature or input_signatures.has_extension(path))
            and not self.is_output(path)
        ):
            self.add_input("path", path)

    def add_opened_path(self, path: str) -> None:
        """Record a file that was opened for reading, unless the computation itself created it."""
        if self.is_output(path) and os.path.abspath(path) not in self.appended_paths:
            return
        self.add_input("path", path)
        self.opened_paths.add(path)
        if self.signatures.get(("path", path)) == input_signatures.DEVICE:
            self.unverifiable_reason = f"it reads the device or pipe {path}"

    def is_output(self, path: str) -> bool:
        """Return whether the computation itself wrote or deleted `path`, or a directory above it."""
        if not self.output_paths:
            return False
        absolute_path = os.path.abspath(path) + os.sep
        return any(absolute_path.startswith(output + os.sep) for output in list(self.output_paths))


active_recordings: list[tuple[int, InputRecording]] = []  # with the identifier of the thread that runs it
# The load sites of every monitored code object, by the id of the code and the bytecode offset.
sites_by_code_id: dict[int, dict[int, LoadSite]] = {}


def get_enclosing_recordings() -> list[InputRecording]:
    """Return the computations that the current thread is running or may be working for."""
    if not active_recordings:
        return []
    thread_id = threading.get_ident()
    entries = list(active_recordings)
    thread_recordings = [recording for owner_id, recording in entries if owner_id == thread_id]
    return thread_recordings or [recording for _, recording in entries if recording.uses_threads]


def _is_ignored(path: str) -> bool:
    return path.startswith(_PSEUDO_FILES) or input_signatures.CACHE_DIRECTORY_PREFIX in path


def is_infrastructure(frame: FrameType | None) -> bool:
    """Return whether `frame` runs on behalf of imports, logging or the cache, and not of the computation."""
    while frame is not None and frame.f_code is not InputRecording.run.__code__:
        if frame.f_globals.get("__name__") in _INFRASTRUCTURE_MODULES:
            return True
        frame = frame.f_back
    return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=active_recordings.clear)
