"""Reports `loss_input_mismatch` and `loss_broadcast`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from math import isfinite
from typing import Any

from torch import Tensor

from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.forward_pass import broadcasts, loss_inputs
from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import (
    COMPILED_OPERATION,
    GraphNode,
    get_operation,
    list_loss_nodes,
)
from wincore_nb.diagnostics.probes.forward_pass.candidate_finding import CandidateFinding
from wincore_nb.diagnostics.probes.forward_pass.graph_probe import GraphProbe
from wincore_nb.diagnostics.probes.forward_pass.source_locator import LineFinder
from wincore_nb.diagnostics.probes.observed_calls import LossCall, ModelCall
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack, get_innermost_line
from wincore_nb.diagnostics.probes.provenance.data_lines import find_label_line, find_target_shape_line
from wincore_nb.diagnostics.probes.provenance.model_lines import find_criterion_line, find_output_line
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse, LoaderStacks, capture_loader_stacks
from wincore_nb.diagnostics.probes.provenance.searches import find_only_line, is_call_of

_MISMATCH, _BROADCAST = "loss_input_mismatch", "loss_broadcast"


class LossProbe(GraphProbe):
    """Inspects the arguments of built-in losses, and the autograd graph of any loss."""

    name = "loss checks"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._batch_size: int | None = None
        self._loader: LoaderStacks | None = None
        self._first_steps: dict[str, int] = {}  # by the kind of each finding
        self._final_kinds: set[str] = set()  # those whose finding has the line at fault
        self._call_kinds: set[str] = set()  # those that a built-in loss has shown, with better evidence

    def on_batch_fetched(self, batch: Any) -> None:
        if not self.context.inspection.step:
            self._loader = capture_loader_stacks()

    def on_model_returned(self, call: ModelCall) -> None:
        if call.is_inspected:
            leaves = iter_leaves_with_paths((call.args, call.kwargs), max_depth=3, containers_only=True)
            self._batch_size = next((x.size(0) for _, x in leaves if x.ndim > 1 and not x.is_nested), None)

    def on_loss_computed(self, call: LossCall) -> None:
        if not call.is_inspected or not (call.is_validation or call.result.requires_grad):
            return
        details = {"loss": call.name, "is_validation": call.is_validation}
        self._report_candidates(_MISMATCH, loss_inputs.inspect_loss_call(call, self._batch_size), details)
        self._report_candidates(_BROADCAST, broadcasts.inspect_call_shapes(call), details)

    def inspect_graph(self, roots: Sequence[Tensor]) -> None:
        checks, nodes = self.context.checks, list_loss_nodes(roots)
        if not nodes and any(get_operation(root.grad_fn) == COMPILED_OPERATION for root in roots):
            for code in (_MISMATCH, _BROADCAST):
                checks.report_skip(code, "The loss is computed inside a compiled function.")
            return
        self._report_candidates(_MISMATCH, loss_inputs.inspect_loss_graph(nodes), {})
        self._report_candidates(_BROADCAST, broadcasts.inspect_graph_shapes(nodes), {})
        checks.report_pass(_MISMATCH, "The loss received the kind of values that it expects.")
        checks.report_pass(_BROADCAST, "The loss did not broadcast across the batch.")

    def _report_candidates(
        self, code: str, candidates: Iterable[CandidateFinding], details: dict[str, Any]
    ) -> None:
        for candidate in candidates:
            kind = candidate.kind
            if kind in self._final_kinds or (not details and kind in self._call_kinds):
                continue
            if details.get("is_validation") and kind in self._first_steps:
                continue
            if details and candidate.values is None:
                self._call_kinds.add(kind)
            self._evaluate_candidate(code, candidate, details)

    def _locate_node(self, node: GraphNode, stack: CallStack) -> LineFinder | None:
        if node is None:
            return partial(get_innermost_line, stack)
        if get_operation(node) == COMPILED_OPERATION:  # only a softmax is recognized in its output
            return lambda: find_only_line(stack, lambda each: is_call_of(each, "softmax", "Softmax"))
        return self.locator.locate_node(node)

    def _evaluate_candidate(self, code: str, candidate: CandidateFinding, details: dict[str, Any]) -> None:
        """Report `candidate` once its values, if any, confirm it. Its node is not kept alive until then."""
        kind, evaluate_values, step = candidate.kind, candidate.evaluate_values, self.context.inspection.step
        known_evidence = {**details, **candidate.evidence}
        use = BatchUse(capture_stack(), self._loader)
        find_line = self._locate_node(candidate.node, use.stack)
        is_call = candidate.node is None

        def report_if_confirmed(values: list[float]) -> None:
            if kind in self._final_kinds or not all(map(isfinite, values)):
                return
            if (evidence := evaluate_values(*values)) is None:
                return
            if find_line is None:
                self.locator.request_trace()
            elif not details.get("is_validation"):
                self._final_kinds.add(kind)
            line, origin = (find_line and find_line()) or use.line, None
            if is_call:
                origin, call_evidence = _find_argument_origin(kind, use)
                evidence |= call_evidence
            first_step = self._first_steps.setdefault(kind, step)
            self.context.checks.report_finding(
                code, first_step, line, kind, origin, kind=kind, **(known_evidence | evidence)
            )

        if candidate.values is None:
            report_if_confirmed([])
        else:
            self.reader.start_read(candidate.values, report_if_confirmed)


def _find_argument_origin(kind: str, use: BatchUse) -> tuple[SourceLine | None, dict[str, str]]:
    """Return the line to edit if it is not the loss call's, and evidence on where the loss is chosen."""
    if kind == "broadcast":
        return find_target_shape_line(use), {}
    if kind == "target_range":
        return find_label_line(use, kind), {}
    line, is_passed_to_module = find_criterion_line(use.stack)
    evidence = {"criterion_source": format_source_location(*line)} if line else {}
    # A criterion's call names neither the loss function nor the activation, so it is not the line to edit.
    if line and not is_passed_to_module and kind == "not_log_probabilities":
        return find_output_line(use.stack), evidence
    return line if is_passed_to_module else None, evidence
