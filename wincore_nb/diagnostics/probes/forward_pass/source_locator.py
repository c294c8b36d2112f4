"""Finds the line of the user's code that created a node of the autograd graph."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor, nn

from wincore_nb._torch import private_api
from wincore_nb._torch.code_monitor import add_line_listener, add_return_listener
from wincore_nb._torch.patches import Patches
from wincore_nb._utils.frame_variables import read_frame_variables
from wincore_nb._utils.user_code import SourceLine, find_user_line, is_user_file
from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import GraphNode, get_sequence_number
from wincore_nb.diagnostics.probes.provenance.call_stack import (
    CallStack,
    capture_stack,
    get_creation_stack,
    get_innermost_line,
    record_creation,
)
from wincore_nb.diagnostics.probes.provenance.searches import find_layer_line

type LineFinder = Callable[[], SourceLine | None]  # it may parse the source, so call it only for a finding

_ACTIVATION_MODULE = nn.ReLU.__module__
_TRACES_PER_REQUEST = 3  # a GAN repeats a forward pass only after its other backward passes
_MAX_TRACES = 12  # per thread
_MAX_TRACE_EVENTS = 100_000  # per forward pass


class _ActivationCall(NamedTuple):
    """A call of an activation module, and the outermost `nn.Sequential` between it and the user's code."""

    module: ref[nn.Module]
    container: ref[nn.Module] | None
    stack: CallStack

    def find_line(self) -> SourceLine | None:
        """Return the line of the call or, for a layer of a container, the line that constructed it."""
        module = self.module()
        container = self.container() if self.container else None
        if module is None or container is None:
            return get_innermost_line(self.stack)
        return (
            get_innermost_line(get_creation_stack(module))
            or find_layer_line(self.stack, container, module)
            or get_innermost_line(self.stack)
        )


class SourceLocator:
    """Maps autograd's sequence numbers to lines.

    The calls of activation modules are recorded in every inspected step. Other operations need a line trace,
    which is costly, so a probe requests one only when it has a finding and `locate_node` has no answer.
    """

    def __init__(self) -> None:
        self._patches, self._trace_patches = Patches(), Patches()
        self._activation_calls: dict[int, _ActivationCall] = {}
        self._trace_numbers: list[int] = []
        self._trace_lines: list[SourceLine] = []
        self._trace_thread_id: int | None = None
        self._requested_trace_count = self._trace_count = self._event_count = 0

    def install(self) -> None:
        """Start recording where activation modules are constructed."""
        add_return_listener([nn.Module.__init__.__code__], self._record_constructor, self._patches)

    def uninstall(self) -> None:
        self._stop_trace()
        self._patches.undo()

    def record_layer(self, module: nn.Module, output: Any) -> None:
        """Record a module call that is returning `output`, if the module is an activation."""
        if type(module).__module__ != _ACTIVATION_MODULE or type(output) is not Tensor or not output.grad_fn:
            return
        frame: FrameType | None = sys._getframe(1)
        container = None
        while frame and not is_user_file(frame.f_code.co_filename):
            if frame.f_code is nn.Sequential.forward.__code__:
                container = ref(read_frame_variables(frame)["self"])
            frame = frame.f_back
        call = _ActivationCall(ref(module), container, capture_stack())
        self._activation_calls[get_sequence_number(output.grad_fn)] = call

    def locate_node(self, node: GraphNode) -> LineFinder | None:
        """Return a function that finds the line that created `node`, or None if that needs a trace."""
        number = get_sequence_number(node)
        if call := self._activation_calls.get(number):
            return call.find_line
        index = bisect_right(self._trace_numbers, number)
        line = self._trace_lines[index - 1] if index else None
        return (lambda: line) if line else None

    def request_trace(self) -> None:
        """Have the next inspected forward passes traced."""
        self._requested_trace_count = _TRACES_PER_REQUEST

    def begin_forward(self) -> None:
        """Start a trace if one is requested. It may be called repeatedly before a backward pass."""
        if self._requested_trace_count and self._trace_thread_id is None and self._trace_count < _MAX_TRACES:
            self._trace_count += 1
            self._requested_trace_count -= 1
            self._trace_thread_id, self._event_count = get_ident(), 0
            if line := find_user_line(sys._getframe(1)):
                self._record_line(line)
            add_line_listener(self._record_line, self._trace_patches)

    def end_forward(self) -> None:
        """Stop any trace, and discard the lines of the forward pass."""
        self._stop_trace()
        self._activation_calls.clear()
        self._trace_numbers.clear()
        self._trace_lines.clear()

    def _stop_trace(self) -> None:
        self._trace_thread_id = None
        self._trace_patches.undo()

    def _record_line(self, line: SourceLine) -> None:
        if get_ident() != self._trace_thread_id:
            return
        number = private_api.get_sequence_number()  # that of the next node
        if self._trace_numbers and self._trace_numbers[-1] == number:
            self._trace_lines[-1] = line
        else:
            self._trace_numbers.append(number)
            self._trace_lines.append(line)
        self._event_count += 1
        if self._event_count > _MAX_TRACE_EVENTS:
            self.end_forward()

    def _record_constructor(self, frame: FrameType, result: Any) -> None:
        module = frame.f_locals["self"]
        if type(module).__module__ == _ACTIVATION_MODULE:
            record_creation(module)
