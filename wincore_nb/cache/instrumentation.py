"""Observes a running computation through an audit hook and `sys.monitoring`.

Audit events report the files that Python opens. A reader written in C raises none, so the paths that the
user's code passes to calls are recorded too. The callbacks return at once while no computation is running.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import numpy as np
import torch

from wincore_nb._torch.patches import skip_dynamo
from wincore_nb.cache.event_handlers import (
    AUDITED_EVENTS,
    GENERATOR_CALLS,
    START_HANDLERS,
    UNVERIFIABLE_FUNCTION_IDS,
    record_audit_event,
    record_call,
    record_return,
    record_selector,
)
from wincore_nb.cache.recording import (
    InputRecording,
    active_recordings,
    get_enclosing_recordings,
    sites_by_code_id,
)
from wincore_nb.cache.subscripts import LoadSite, find_load_sites
from wincore_nb.cache.writable_maps import process_maps

_EVENTS = sys.monitoring.events
_CODE_EVENTS = _EVENTS.CALL | _EVENTS.INSTRUCTION | _EVENTS.PY_RETURN
_TOOL_IDS = (4, 3)  # the others are reserved for debuggers, coverage, profilers and optimizers
_NAMED_CALLABLE_TYPES = {
    FunctionType,
    BuiltinFunctionType,
    MethodType,
    MethodDescriptorType,
    type,
    np.ufunc,
    type(np.random.default_rng),
}
_DATA_TYPES = {int, float, list, tuple, dict, set, np.ndarray, np.int64, np.float64, torch.Tensor}
_PRIVATE_MAP_MODES = (mmap.ACCESS_READ, mmap.ACCESS_COPY)
_NO_SITES: dict[int, LoadSite] = {}
_installation_lock = threading.Lock()
_tool_id: int | None = None
_subscriber_counts = Counter[int]()  # by the id of the code


class _CallbackState(threading.local):
    """Whether this thread is inside a handler, whose own events must be ignored."""

    is_running = False


_callback_state = _CallbackState()


def run_recorded[Value](recording: InputRecording, function: Callable[[], Value]) -> Value:
    """Return `function()`, and add the inputs that it reads to `recording`."""
    __tracebackhide__ = True
    if _install_hooks() is None:
        recording.unverifiable_reason = f"other tools use the sys.monitoring identifiers {_TOOL_IDS}"
    return recording.run(function)


def monitor_code(code: CodeType) -> None:
    """Report the calls and loads of `code`, and of the code nested in it, to running computations."""
    _change_subscriber_count(code, 1)


def unmonitor_code(code: CodeType) -> None:
    """Revert one call of `monitor_code`. After the last one, `code` runs at full speed again."""
    _change_subscriber_count(code, -1)


def _change_subscriber_count(code: CodeType, change: int) -> None:
    if (tool_id := _install_hooks()) is None:
        return
    if id(code) not in sites_by_code_id:
        sites_by_code_id[id(code)] = find_load_sites(code)
        for registry in (sites_by_code_id, _subscriber_counts):
            weakref.finalize(code, registry.pop, id(code), None)
    _subscriber_counts[id(code)] += change
    if _subscriber_counts[id(code)]:
        sys.monitoring.set_local_events(tool_id, code, _CODE_EVENTS)
    else:
        sys.monitoring.set_local_events(tool_id, code, 0)
        del sites_by_code_id[id(code)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _change_subscriber_count(constant, change)


def _install_hooks() -> int | None:
    """Install the process-wide hooks once. Return the `sys.monitoring` tool ID, or None if none is free."""
    global _tool_id
    if _tool_id is not None:
        return _tool_id
    with _installation_lock:
        free_ids = [tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None]
        if _tool_id is None and free_ids:
            tool_id = free_ids[0]
            # The callbacks also run inside compiled functions, where torch.compile must not trace them.
            for callback in (_on_audit, _on_call, _on_instruction, _on_start, _on_return):
                skip_dynamo(callback, recursive=True)
            sys.monitoring.use_tool_id(tool_id, "wincore_nb.cache")
            sys.monitoring.register_callback(tool_id, _EVENTS.CALL, _on_call)
            sys.monitoring.register_callback(tool_id, _EVENTS.INSTRUCTION, _on_instruction)
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_START, _on_start)
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_RETURN, _on_return)
            for code in START_HANDLERS:
                sys.monitoring.set_local_events(tool_id, code, _EVENTS.PY_START)
            for function in (os.path.join, PurePath.__fspath__):
                sys.monitoring.set_local_events(tool_id, function.__code__, _EVENTS.PY_RETURN)
            sys.addaudithook(_on_audit)
            _tool_id = tool_id
    return _tool_id


def _dispatch_event(handler: Callable[..., None], *arguments: Any) -> None:
    """Call `handler` for each enclosing recording. An error must not reach the observed code."""
    if _callback_state.is_running:
        return
    try:
        _callback_state.is_running = True
        for recording in get_enclosing_recordings():
            try:
                handler(recording, *arguments)
            except Exception as error:
                recording.unverifiable_reason = f"recording its inputs failed with {error!r}"
    finally:
        _callback_state.is_running = False


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "mmap.__new__" and arguments[0] != -1 and arguments[2] not in _PRIVATE_MAP_MODES:
        process_maps.invalidate_scan()
    elif active_recordings and event in AUDITED_EVENTS:
        _dispatch_event(record_audit_event, event, arguments, sys._getframe().f_back)


def _on_call(code: CodeType, offset: int, function: Any, argument: object) -> object:
    if not active_recordings:
        return None
    name = getattr(function, "__name__", "") if type(function) in _NAMED_CALLABLE_TYPES else ""
    # A site that names its callee, and passes it data, reveals no input. It may be in a hot loop.
    if (
        name in code.co_names
        and id(function) not in UNVERIFIABLE_FUNCTION_IDS
        and name not in GENERATOR_CALLS
    ):
        is_text_operation = function in (int, float, len) or getattr(function, "__objclass__", None) is str
        if type(argument) in _DATA_TYPES or (is_text_operation and type(argument) is str):
            return sys.monitoring.DISABLE
    _dispatch_event(record_call, function, name, argument)
    return None


def _on_instruction(code: CodeType, offset: int) -> object:
    site = sites_by_code_id.get(id(code), _NO_SITES).get(offset)  # another thread may have unmonitored it
    if site is None or (site.is_builtin_name and site.name not in sys._getframe(1).f_globals):
        return sys.monitoring.DISABLE
    for _, recording in active_recordings:
        if site.name in recording.tracked_names:
            _dispatch_event(record_selector, site, sys._getframe(1))
            break
    return None


def _on_start(code: CodeType, offset: int) -> None:
    if active_recordings:
        _dispatch_event(START_HANDLERS[code], sys._getframe(1))


def _on_return(code: CodeType, offset: int, value: object) -> object:
    if active_recordings:
        frame = sys._getframe(1)
        variables = [value, *frame.f_locals.values()]
        if len(variables) > code.co_nlocals and _DATA_TYPES.issuperset(map(type, variables)):
            return sys.monitoring.DISABLE
        _dispatch_event(record_return, value, frame)
    return None
