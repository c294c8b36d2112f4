"""The base class of probes that inspect the autograd graph, and report the line that created a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb.diagnostics.probes.deferred_read_probe import DeferredReadProbe
from wincore_nb.diagnostics.probes.forward_pass.source_locator import SourceLocator
from wincore_nb.diagnostics.probes.probe import ProbeContext


class GraphProbe(DeferredReadProbe):
    """Calls `inspect_graph` before each inspected backward pass, and drives `locator` and `reader`."""

    needs_only_inspected_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.locator = SourceLocator()

    def inspect_graph(self, roots: Sequence[Tensor]) -> None:
        """Inspect the graph of `roots`, with gradients disabled."""
        raise NotImplementedError

    def on_resume(self) -> None:
        self.locator.install()

    def on_suspend(self) -> None:
        self.locator.uninstall()

    def on_before_forward(self, module: nn.Module) -> None:
        if torch.is_grad_enabled():
            self.locator.begin_forward()

    def on_layer_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.locator.record_layer(module, output)

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        if not self.context.readback.capture_count:
            with torch.no_grad():
                self.inspect_graph(roots)
        self.locator.end_forward()

    def on_step_end(self) -> None:
        context, latest = self.context, self.context.optimizers.latest
        if latest and not context.inspection.count_steps_until_inspection(latest.step_count):
            self.reader.run_callbacks(wait=False)
            if not context.optimizers.list_trained_modules():  # no module call will start the trace
                self.locator.begin_forward()
