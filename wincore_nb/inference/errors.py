"""Reports the failure of a backend as one line of text."""

from __future__ import annotations

import linecache
import traceback
from types import FrameType
from typing import Literal

import torch

from wincore_nb._utils.user_code import is_user_file
from wincore_nb.results.formatting import format_exception_line, sanitize_text


class BackendError(RuntimeError):
    """A backend cannot run the model. The message is shown to the user as it is, with no traceback."""


class BackendUnavailableError(BackendError):
    """The environment cannot run a backend for any model. `status` becomes that of its trial."""

    def __init__(self, status: Literal["no browser", "no WebGPU"], message: str) -> None:
        super().__init__(message)
        self.status = status


def format_error(error: BaseException) -> str:
    """Return the failure of a backend as one line."""
    if isinstance(error, BackendError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "The backend ran out of memory."
    return format_exception_line(error)


def format_single_line(error: BaseException) -> str:
    """Return the message of `error` with its lines joined, for errors whose first line is only a heading."""
    return sanitize_text(" ".join(str(error).split()) or type(error).__name__, 240)


def format_error_location(error: BaseException) -> str:
    """Return the innermost line of the model in the traceback of `error`, or "" if there is none.

    The result continues a sentence: ", at `if x.sum() > 0:` in forward".
    """
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        line = linecache.getline(frame.f_code.co_filename, line_number, frame.f_globals).strip()
        if line and _is_model_frame(frame):
            return f", at `{sanitize_text(line, 100)}` in {frame.f_code.co_name}"
    return ""


def _is_model_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs user code, or `forward` of a model from a library such as transformers."""
    if is_user_file(frame.f_code.co_filename):
        return True
    package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
    return frame.f_code.co_name == "forward" and package not in ("", "torch", "wincore_nb")
