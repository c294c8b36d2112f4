"""Disables the `sys.monitoring` events of a model's layers while the model runs.

All modules share one `__call__`, so observing the outermost call would cost two callbacks for each layer.
"""

from __future__ import annotations

from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from wincore_nb._torch import private_api
from wincore_nb._torch.code_monitor import add_return_listener, disable_code_events, enable_code_events
from wincore_nb._torch.patches import Patches
from wincore_nb.diagnostics.probes.call_observer import MODULE_CALL_CODE


class LayerEventSwitch:
    """Disables the events from the start of an outermost module call until its `forward` returns.

    The events stay enabled while anything else listens to module calls, such as another thread's guard.

    Attributes:
        call_frame: The frame of the outermost call, while the events are disabled.
    """

    def __init__(self) -> None:
        self.call_frame: FrameType | None = None
        self._forward_codes: dict[int, CodeType] = {}  # those with a listener, by id
        self._patches = Patches()

    def disable_events(self, module: nn.Module, call_frame: FrameType) -> None:
        """Disable the events during the call of `module` that starts in `call_frame`, if that is possible."""
        if (code := _find_forward_code(module)) is None:
            return
        if id(code) not in self._forward_codes:
            self._forward_codes[id(code)] = code
            add_return_listener([code], self._on_forward_return, self._patches)
        if disable_code_events(MODULE_CALL_CODE):
            self.call_frame = call_frame

    def enable_events(self) -> None:
        if self.call_frame:
            self.call_frame = None
            enable_code_events(MODULE_CALL_CODE)

    def close(self) -> None:
        self.enable_events()
        self._patches.undo()

    def _on_forward_return(self, frame: FrameType, output: Any) -> None:
        """Enable the events, unless `frame` belongs to a layer that has the same `forward` as the model."""
        caller = frame.f_back if self.call_frame else None
        while caller and caller.f_code is not MODULE_CALL_CODE:
            caller = caller.f_back
        if caller is self.call_frame:
            self.enable_events()


def _find_forward_code(module: Any) -> CodeType | None:
    """Return the code that a call of `module` is certain to run, or None. Compilation replaces that code."""
    is_compiled = vars(module).get("_compiled_call_impl") is not None
    if is_compiled or type(module)._call_impl is not private_api.module_call_impl:
        return None
    forward = getattr(module, "forward", None)
    function = getattr(forward, "__func__", forward)
    return function.__code__ if type(function) is FunctionType else None
