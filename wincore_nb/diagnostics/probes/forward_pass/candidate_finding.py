"""What a check of a loss returns to `LossProbe`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import GraphNode

type Evidence = dict[str, Any]


@dataclass(frozen=True)
class CandidateFinding:
    """A possible mistake in a loss. It is certain unless it has `values`.

    Attributes:
        kind: Selects the message. Candidates of one kind give one issue.
        node: The operation at fault, or None if that is the call of the loss.
        evidence: What is known without reading a tensor.
        values: Statistics of the loss's arguments, on their device.
        evaluate_values: Receives `values`, and returns further evidence, or None if there is no mistake.
    """

    kind: str
    node: GraphNode = None
    evidence: Evidence = field(default_factory=dict)
    values: Tensor | None = None
    evaluate_values: Callable[..., Evidence | None] = dict
