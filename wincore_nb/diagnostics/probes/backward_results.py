"""Assigns the losses and gradient norms of backward passes to the optimizer steps that follow them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo


@dataclass(slots=True)
class BackwardResult:
    """The result of the backward passes that precede a step. Several optimizers may step on one result."""

    loss: float | None = None
    has_unmeasured_loss: bool = False
    scale: float | None = None
    norms: tuple[list[int], list[float]] | None = None  # parameter ids and their gradient norms
    consumers: list[OptimizerInfo] = field(default_factory=list)


class BackwardAccumulator:
    """Sums one thread's losses until an optimizer steps.

    Attributes:
        result: The result of the latest backward passes.
    """

    def __init__(self) -> None:
        self.result = BackwardResult()

    def add_losses(
        self, losses: Iterable[tuple[Any, bool]], scale: float | None, read_value: Callable[[Any], Any]
    ) -> None:
        """Add `losses`, as in `StepBuffer.losses`. `read_value` returns None for an unmeasured handle."""
        if self.result.consumers:
            self.result = BackwardResult()
        result = self.result
        result.scale, result.norms = scale, None
        for handle, may_be_scaled in losses:
            loss = read_value(handle)
            if loss is None or result.has_unmeasured_loss:
                result.loss, result.has_unmeasured_loss = None, True
                continue
            if may_be_scaled and scale:
                loss /= scale
            result.loss = loss if result.loss is None else result.loss + loss

    def consume_result(self, info: OptimizerInfo) -> BackwardResult:
        """Return the result on which the optimizer of `info` has stepped."""
        if info in self.result.consumers:  # no backward pass was observed since its previous step
            self.result = BackwardResult()
        self.result.consumers.append(info)
        return self.result
