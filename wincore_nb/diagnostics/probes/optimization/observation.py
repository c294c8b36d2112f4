"""The base of the optimization probes, which observe torch's functions and read values asynchronously."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from wincore_nb._torch.code_monitor import add_return_listener
from wincore_nb._torch.patches import Patches
from wincore_nb.diagnostics.probes.deferred_read_probe import DeferredReadProbe
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext

AUDIT_STEP = 15  # an optimizer's parameters are audited up to this step, and only polled afterwards


def is_torch_optimizer(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is one of torch's own, whose arithmetic is known."""
    return type(optimizer).__module__.startswith("torch.optim.")


def get_max_lr(optimizer: Optimizer, key: str = "lr") -> float | None:
    """Return the largest value of `key` in the parameter groups, or None if it is missing or on a GPU."""
    values = [group.get(key) for group in optimizer.param_groups]
    if all(isinstance(each, (int, float)) or (isinstance(each, Tensor) and each.is_cpu) for each in values):
        return max(map(float, values), default=None)  # type: ignore[arg-type]
    return None


class FunctionListener:
    """While enabled, passes the frame of each call of some functions on the probe's thread to a callback."""

    def __init__(
        self, probe: Probe, functions: Iterable[Callable[..., Any]], callback: Callable[[FrameType], None]
    ) -> None:
        self._codes = list(dict.fromkeys(inspect.unwrap(function).__code__ for function in functions))
        self._callback = probe.context.boundary(probe.name, callback)
        self._patches = Patches()
        self.is_enabled = False

    def set_enabled(self, is_enabled: bool) -> None:
        if is_enabled != self.is_enabled:
            self.is_enabled = is_enabled
            if is_enabled:
                add_return_listener(self._codes, self._notify_callback, self._patches)
            else:
                self._patches.undo()

    def _notify_callback(self, frame: FrameType, result: Any) -> None:
        self._callback(frame)


class OptimizationProbe(DeferredReadProbe):
    """A probe that listens to torch's functions, and checks device values once they have reached the host."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._listeners: list[FunctionListener] = []

    def create_listener(
        self, functions: Iterable[Callable[..., Any]], callback: Callable[[FrameType], None]
    ) -> FunctionListener:
        """Return a listener that is disabled now, and again whenever recording stops."""
        self._listeners.append(FunctionListener(self, functions, callback))
        return self._listeners[-1]

    def is_inspected(self, step: int) -> bool:
        """Return whether an optimizer's step with this index is inspected."""
        return not self.context.inspection.count_steps_until_inspection(step)

    def on_suspend(self) -> None:
        for listener in self._listeners:
            listener.set_enabled(False)
