"""Counts the source lines that synchronize the host with a CUDA GPU, without the profiler."""

from __future__ import annotations

import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb._utils.user_code import SourceLine, find_user_line
from wincore_nb.trace.reports import SyncReport
from wincore_nb.trace.source_labels import format_source_line
from wincore_nb.trace.tables import SyncStats

_SYNC_WARNING = "called a synchronizing CUDA operation"
# The first pattern that matches the source line gives the likely cause.
_CAUSES_BY_PATTERN = {
    r"synchronize\(": "an explicit wait",
    r"\.(item|tolist|numpy)\(|\b(float|int|bool|print)\(|\bf['\"]": "a value is read",
    r"\.cpu\(|['\"]cpu['\"]": "a copy to the host",
    r"nonzero|unique|masked_select|repeat_interleave|bincount|\[[^\]]*[<>=]": "a shape depends on the data",
    r"^\S+\s+(if|elif|while|assert)\b": "a value decides a branch",
    r"\.(to|cuda)\(|tensor\(": "a blocking copy",
}


class SyncCounter(SyncReport):
    """A context manager that fills in its `SyncReport` from the warnings of torch's sync debug mode."""

    def __init__(self) -> None:
        super().__init__(has_cuda=torch.cuda.is_available())
        self._counts: Counter[tuple[SourceLine | None, str]] = Counter()
        self._patches, self._is_in_explicit_sync = Patches(), False

    def __enter__(self) -> SyncCounter:
        if not self.has_cuda:
            return self
        patches, show_warning = self._patches, warnings.showwarning

        def handle_warning(message: Any, *arguments: Any, **options: Any) -> None:
            if _SYNC_WARNING not in str(message):
                show_warning(message, *arguments, **options)
            elif not self._is_in_explicit_sync:
                self._count_sync()

        try:
            patches.set_attribute(warnings, "showwarning", skip_dynamo(handle_warning, recursive=True))
            warnings.filterwarnings("always", _SYNC_WARNING)
            patches.add_undo_callback(partial(_remove_warning_filter, warnings.filters[0]))
            # torch's sync debug mode does not report every explicit synchronize() call.
            for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event):
                patches.set_attribute(owner, "synchronize", self._wrap_synchronize(owner.synchronize))
            patches.add_undo_callback(partial(_set_sync_debug_mode, torch.cuda.get_sync_debug_mode()))
            _set_sync_debug_mode(1)
        except BaseException:
            patches.undo()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._patches.undo()
        self.syncs = []
        for (source_line, library), calls in self._counts.most_common():
            line = source_line and format_source_line(*source_line)
            likely_cause = next(
                (cause for pattern, cause in _CAUSES_BY_PATTERN.items() if re.search(pattern, line or "")), ""
            )
            self.syncs.append(SyncStats(f"in {library}" if library else likely_cause, calls, None, line))

    def _count_sync(self) -> None:
        """Count one sync for the user's innermost line and, if there is one, the library function."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(
            ("wincore_nb", "warnings", "_py_warnings")
        ):
            frame = frame.f_back
        source_line = find_user_line(frame)
        is_direct = source_line == (frame.f_code.co_filename, frame.f_lineno)
        library_function = "" if is_direct else f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        self._counts[source_line, library_function] += 1

    def _wrap_synchronize(self, synchronize: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `synchronize` so that each call counts once, even if it warns or calls another wrapper."""

        @wraps(synchronize)
        @skip_dynamo
        def synchronize_and_count(*arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or self._is_in_explicit_sync:
                return synchronize(*arguments, **options)
            self._count_sync()
            self._is_in_explicit_sync = True
            try:
                return synchronize(*arguments, **options)
            finally:
                self._is_in_explicit_sync = False

        return synchronize_and_count


def _set_sync_debug_mode(mode: int) -> None:
    if not torch.cuda.is_initialized():  # a forked worker, where any CUDA call raises
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)


def _remove_warning_filter(entry: Any) -> None:
    warnings.filters[:] = [each for each in warnings.filters if each is not entry]  # type: ignore[index]


def find_syncs() -> SyncCounter:
    """Count the lines of a `with` block that synchronize the host with a CUDA GPU.

    Returns:
        A context manager that is also the `SyncReport`. Its `syncs` are filled in when the block ends.
    """
    return SyncCounter()
