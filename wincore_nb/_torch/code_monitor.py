"""Observes Python functions through `sys.monitoring`, without replacing them.

Unlike a patch, this sees a function however it was imported, and changes no guard of `torch.compile`. Unlike
a `TorchFunctionMode` or a module hook, it leaves torch's fused attention paths enabled.

Listeners run on the thread that executes the code, and must not raise. Code that they call emits no events.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Container, Iterable
from functools import partial
from sys import monitoring
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb._utils.user_code import SourceLine, find_user_line, is_user_file

type ReturnListener = Callable[[FrameType, Any], None]
type FrameListener = Callable[[FrameType], None]
type ErrorListener = Callable[[FrameType, BaseException], None]
type LineListener = Callable[[SourceLine], None]
# Receives the frame, the instruction's offset and, for a call, its first argument.
type InstructionListener = Callable[[FrameType, int, Any], None]
type _InstructionSubscription = tuple[int, Container[int], InstructionListener]  # event, offsets, listener

_TOOL_IDS = (4, 3)  # Python reserves the others for debuggers, coverage tools, profilers and optimizers


class _CodeMonitor:
    """Holds one `sys.monitoring` tool id while there are listeners."""

    def __init__(self) -> None:
        self.return_listeners: dict[int, tuple[ReturnListener, ...]] = {}  # by the id of the code object
        self.instruction_listeners: dict[int, tuple[_InstructionSubscription, ...]] = {}  # likewise
        self.start_listeners: dict[int, tuple[tuple[FrameListener, ErrorListener], ...]] = {}  # likewise
        self.line_listeners: tuple[LineListener, ...] = ()
        self._tool_id: int | None = None
        self._lock = threading.RLock()

    def add_local_listener(self, registry: dict[int, Any], code: CodeType, listener: object) -> bool:
        with self._lock:
            if (tool_id := self._acquire_tool_id()) is None:
                return False
            registry[id(code)] = (*registry.get(id(code), ()), listener)
            if registry is self.instruction_listeners:
                monitoring.set_local_events(tool_id, code, 0)  # resets the instructions that were disabled
            self._update_local_events(tool_id, code)
            return True

    def remove_local_listener(self, registry: dict[int, Any], code: CodeType, listener: object) -> None:
        with self._lock:
            if self._tool_id is None:
                return
            if others := tuple(each for each in registry.get(id(code), ()) if each != listener):
                registry[id(code)] = others
            else:
                registry.pop(id(code), None)
            self._update_local_events(self._tool_id, code)
            self._release_tool_id()

    def disable_events(self, code: CodeType) -> bool:
        with self._lock:
            listeners = self.start_listeners.get(id(code), ()), self.return_listeners.get(id(code), ())
            if self._tool_id is None or max(map(len, listeners)) > 1:
                return False
            monitoring.set_local_events(self._tool_id, code, 0)
            return True

    def enable_events(self, code: CodeType) -> None:
        with self._lock:
            if self._tool_id is not None:
                self._update_local_events(self._tool_id, code)

    def _update_local_events(self, tool_id: int, code: CodeType) -> None:
        events = monitoring.events.PY_RETURN if id(code) in self.return_listeners else 0
        if id(code) in self.start_listeners:
            events |= monitoring.events.PY_START
        for event, _, _ in self.instruction_listeners.get(id(code), ()):
            events |= event
        monitoring.set_local_events(tool_id, code, events)
        self._update_global_events(tool_id)

    def _update_global_events(self, tool_id: int) -> None:
        events = monitoring.events.LINE | monitoring.events.PY_RETURN if self.line_listeners else 0
        if self.start_listeners:
            events |= monitoring.events.PY_UNWIND  # it cannot be enabled for one code object
        if events != monitoring.get_events(tool_id):
            monitoring.set_events(tool_id, events)

    def add_line_listener(self, listener: LineListener) -> None:
        with self._lock:
            if (tool_id := self._acquire_tool_id()) is not None:
                self.line_listeners += (listener,)
                self._update_global_events(tool_id)

    def remove_line_listener(self, listener: LineListener) -> None:
        with self._lock:
            self.line_listeners = tuple(each for each in self.line_listeners if each != listener)
            if self._tool_id is not None and not self.line_listeners:
                self._update_global_events(self._tool_id)
                self._release_tool_id()

    def _acquire_tool_id(self) -> int | None:
        if self._tool_id is None:
            self._tool_id = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
            if self._tool_id is not None:
                monitoring.use_tool_id(self._tool_id, "wincore_nb")
                for event, callback in _CALLBACKS.items():
                    monitoring.register_callback(self._tool_id, event, skip_dynamo(callback, recursive=True))
        return self._tool_id

    def _release_tool_id(self) -> None:
        has_listeners = self.return_listeners or self.instruction_listeners or self.line_listeners
        if self._tool_id is not None and not has_listeners and not self.start_listeners:
            for event in _CALLBACKS:
                monitoring.register_callback(self._tool_id, event, None)
            monitoring.free_tool_id(self._tool_id)
            self._tool_id = None


_monitor = _CodeMonitor()


def _notify_start(code: CodeType, offset: int) -> None:
    for listener, _ in _monitor.start_listeners.get(id(code), ()):
        listener(sys._getframe(1))


def _notify_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    for _, listener in _monitor.start_listeners.get(id(code), ()):
        listener(sys._getframe(1), error)


def _notify_return(code: CodeType, offset: int, result: Any) -> None:
    for listener in _monitor.return_listeners.get(id(code), ()):
        listener(sys._getframe(1), result)
    # The rest of the caller's line runs next, and Python emits no line event for that.
    if (
        _monitor.line_listeners
        and is_user_file(code.co_filename)
        and (line := find_user_line(sys._getframe(1).f_back))
    ):
        for line_listener in _monitor.line_listeners:
            line_listener(line)


def _notify_line(code: CodeType, line_number: int) -> object:
    if not is_user_file(code.co_filename):
        return monitoring.DISABLE
    for listener in _monitor.line_listeners:
        listener((code.co_filename, line_number))
    return None


def _notify_instruction(code: CodeType, offset: int) -> object:
    return _notify_subscriptions(monitoring.events.INSTRUCTION, code, offset, None)


def _notify_call(code: CodeType, offset: int, function: Any, argument: Any) -> object:
    if argument is monitoring.MISSING and type(function) in (MethodType, BuiltinMethodType):
        argument = function.__self__
    return _notify_subscriptions(monitoring.events.CALL, code, offset, argument)


def _notify_subscriptions(event: int, code: CodeType, offset: int, argument: Any) -> object:
    outcome = monitoring.DISABLE  # so that an instruction with no listener runs at full speed again
    for subscribed_event, offsets, listener in _monitor.instruction_listeners.get(id(code), ()):
        if subscribed_event == event and offset in offsets:
            listener(sys._getframe(2), offset, argument)
            outcome = None
    return outcome


_CALLBACKS: dict[int, Callable[..., object]] = {
    monitoring.events.PY_START: _notify_start,
    monitoring.events.PY_UNWIND: _notify_unwind,
    monitoring.events.PY_RETURN: _notify_return,
    monitoring.events.LINE: _notify_line,
    monitoring.events.INSTRUCTION: _notify_instruction,
    monitoring.events.CALL: _notify_call,
}


def add_return_listener(codes: Iterable[CodeType], listener: ReturnListener, patches: Patches) -> bool:
    """Call `listener(frame, result)` whenever one of `codes` returns, until `patches` is undone.

    Returns:
        False if other tools hold all of the unreserved `sys.monitoring` tool ids.
    """
    return all(_add_local_listener(_monitor.return_listeners, code, listener, patches) for code in codes)


def add_start_listener(
    codes: Iterable[CodeType], on_start: FrameListener, on_error: ErrorListener, patches: Patches
) -> bool:
    """Call `on_start(frame)` when one of `codes` starts, and `on_error(frame, error)` when it raises.

    The listeners stay until `patches` is undone. The result is as for `add_return_listener`.
    """
    listeners = on_start, on_error
    return all(_add_local_listener(_monitor.start_listeners, code, listeners, patches) for code in codes)


def disable_code_events(code: CodeType) -> bool:
    """Disable the start and return events of `code`, unless it has other listeners than the caller's two.

    They are enabled again by `enable_code_events`, and whenever a listener of `code` is added or removed.
    `on_error` is still called.

    Returns:
        Whether the events were disabled.
    """
    return _monitor.disable_events(code)


def enable_code_events(code: CodeType) -> None:
    """Undo `disable_code_events`. Calls of `code` that are in progress report their return."""
    _monitor.enable_events(code)


def add_instruction_listener(
    code: CodeType, event: int, offsets: Container[int], listener: InstructionListener, patches: Patches
) -> bool:
    """Call `listener` before each instruction of `code` at `offsets`, until `patches` is undone.

    `event` is `INSTRUCTION` or `CALL` of `sys.monitoring.events`. The result is as for `add_return_listener`.
    """
    return _add_local_listener(_monitor.instruction_listeners, code, (event, offsets, listener), patches)


def _add_local_listener[Listener](
    registry: dict[int, tuple[Listener, ...]], code: CodeType, listener: Listener, patches: Patches
) -> bool:
    if is_added := _monitor.add_local_listener(registry, code, listener):
        patches.add_undo_callback(partial(_monitor.remove_local_listener, registry, code, listener))
    return is_added


def add_line_listener(listener: LineListener, patches: Patches) -> None:
    """Call `listener(line)` whenever a line of the user's code starts or resumes, until `patches` is undone.

    This slows down all Python code in the process, so keep it brief.
    """
    _monitor.add_line_listener(listener)
    patches.add_undo_callback(partial(_monitor.remove_line_listener, listener))
