"""Reports `loss_graph_retained`: a variable that accumulates loss tensors together with their graphs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from weakref import WeakSet

from torch import Tensor

from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb._utils.frame_variables import iter_user_variables
from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import GraphNode, iter_nodes
from wincore_nb.diagnostics.probes.inspection_schedule import INITIAL_STEP_COUNT
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.model_lines import find_accumulation_line

_CODE = "loss_graph_retained"
_MARKER_KEY = "wincore_nb"
_MIN_RETAINED_STEPS = 4
_MAX_TENSORS = 64  # per variable
_MAX_NODES = 256  # per variable


class _GraphMarker:
    """Stored in a node's metadata, and so freed with the node, which itself has no weak references."""

    def __init__(self, step: int) -> None:
        self.step = step


class RetainedGraphProbe(Probe):
    """Marks the losses of the first steps. If several stay alive, it finds the variable that holds them."""

    name = "retained graphs"
    needs_only_inspected_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._markers: WeakSet[_GraphMarker] = WeakSet()
        self._is_finished = False

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        inspection, checks = self.context.inspection, self.context.checks
        if self._is_finished:
            return
        if inspection.step == INITIAL_STEP_COUNT - 1:
            self._is_finished = True
            if len({marker.step for marker in self._markers}) >= _MIN_RETAINED_STEPS:
                self._report_variable()
            checks.report_pass(_CODE, "No variable accumulated the losses of earlier steps.")
            return
        checks.report_skip(_CODE, f"It needs {INITIAL_STEP_COUNT} steps.")
        # The loop may have scaled the loss that it accumulates, so the root's inputs are marked too.
        for node in islice(iter_nodes(root.grad_fn for root in roots if root.numel() == 1), 3):
            if type(node).__name__ != "AccumulateGrad":
                self._markers.add(marker := _GraphMarker(inspection.step))
                node.metadata[_MARKER_KEY] = marker

    def _report_variable(self) -> None:
        for name, value in iter_user_variables():
            if name.startswith("_"):  # such as IPython's output history
                continue
            leaves = list(islice(iter_leaves_with_paths(value, max_depth=2), _MAX_TENSORS))
            if _count_marked_steps([tensor.grad_fn for _, tensor in leaves]) >= _MIN_RETAINED_STEPS:
                line = find_accumulation_line(capture_stack(), name)
                is_sum = isinstance(value, Tensor)
                self.context.checks.report_finding(_CODE, 0, line, variable=name, is_sum=is_sum)
                return


def _count_marked_steps(roots: list[GraphNode]) -> int:
    nodes = islice(iter_nodes(roots), _MAX_NODES)
    return len({marker.step for node in nodes if (marker := node.metadata.get(_MARKER_KEY))})
