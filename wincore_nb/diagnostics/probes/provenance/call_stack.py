"""Captures the user's calls that are in progress, and stores those that created an object."""

from __future__ import annotations

import sys
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from wincore_nb._utils.user_code import SourceLine, is_user_file


class CallSite(NamedTuple):
    """An instruction of the user's code. It holds no variable."""

    code: CodeType
    offset: int

    def get_span(self) -> tuple[int | None, ...]:
        """Return the first line, last line, first column and last column of the instruction's source."""
        return next(islice(self.code.co_positions(), self.offset // 2, None))


type CallStack = tuple[CallSite, ...]  # innermost first

_creation_stacks: WeakKeyDictionary[Any, CallStack] = WeakKeyDictionary()


def list_user_frames() -> list[FrameType]:
    """Return the frames of the user's code on the calling thread, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_user_file(frame.f_code.co_filename):
            frames.append(frame)
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                break  # anything further out launches the script or the cell
        frame = frame.f_back
    return frames


def capture_stack() -> CallStack:
    """Return the user's calls on the calling thread."""
    return tuple(CallSite(frame.f_code, frame.f_lasti) for frame in list_user_frames())


def get_innermost_line(stack: CallStack) -> SourceLine | None:
    return (stack[0].code.co_filename, stack[0].get_span()[0] or 0) if stack else None


def record_creation(instance: object) -> None:
    """Store the current stack as the one that created `instance`, unless it has one already."""
    with suppress(TypeError):  # a list cannot be a weak key
        if instance not in _creation_stacks:
            _creation_stacks[instance] = capture_stack()


def get_creation_stack(instance: object) -> CallStack:
    """Return the stack that created `instance`, which is empty if no watch observed that."""
    with suppress(TypeError):
        return _creation_stacks.get(instance, ())
    return ()
