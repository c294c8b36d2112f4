"""Detects trainable parameters that get no gradient or belong to no optimizer."""

from __future__ import annotations

from typing import Any

import numpy as np

from wincore_nb.diagnostics.issue import Issue, Severity, get_check_fact_name
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.source_location import format_location
from wincore_nb.record import Rows
from wincore_nb.results.formatting import format_list

PARAMETERS_NOT_UPDATED = IssueType("parameters_not_updated", "warning")

_MIN_WARNING_FRACTION = 0.002  # of the trainable parameters
_FIXES = {  # by cause
    "no_backward": "loss.backward()",
    "unregistered_list": "nn.ModuleList(...) or nn.ParameterList(...)",
    "unregistered_dict": "nn.ModuleDict(...) or nn.ParameterDict(...)",
    "unregistered_tensor": "nn.Parameter(tensor.to(device))",
}


class UnusedParametersRule(Rule):
    """Reports `parameters_not_updated` from the "untrained" fact.

    The probe publishes that fact once, early in the run, so layers that get a gradient later are excluded.
    """

    scope = RuleScope.OPTIMIZER
    issue_types = (PARAMETERS_NOT_UPDATED,)
    table_kinds = ("layers",)

    def __init__(self) -> None:
        self._layers_with_gradient: set[str] = set()
        self._columns: tuple[str, ...] = ()

    def observe_rows(self, rows: Rows, context: RuleContext) -> None:
        if rows.table.columns != self._columns:
            self._columns = rows.table.columns
            self._had_gradient = np.zeros(len(self._columns) - 1, dtype=bool)
        new_indices = np.flatnonzero(~np.isnan(rows.values[:, 1:]).all(axis=0) & ~self._had_gradient)
        self._had_gradient[new_indices] = True
        self._layers_with_gradient.update(self._columns[1 + index] for index in new_indices.tolist())

    def evaluate(self, context: RuleContext) -> list[Issue]:
        fact = context.get_fact("untrained", {}).get(context.key)
        issues = self._evaluate_audit(fact) if fact else []
        findings = context.get_fact(get_check_fact_name(PARAMETERS_NOT_UPDATED.code), {}).get("findings", {})
        if context.key == next(iter(context.record.tables["steps"]), None):  # once, whatever the optimizers
            issues += map(_describe_finding, findings.values())
        return issues

    def _evaluate_audit(self, fact: dict[str, Any]) -> list[Issue]:
        without_gradient = [name for name in fact["no_gradient"] if name not in self._layers_with_gradient]
        without_optimizer = fact["outside"]
        cause = fact.get("cause", "")
        if not (without_gradient or without_optimizer):
            return []
        fraction = fact["outside_share"] + (fact["no_gradient_share"] if without_gradient else 0)
        is_mistake = cause.startswith("unregistered") or cause == "replaced"
        severity: Severity = "warning" if is_mistake or fraction >= _MIN_WARNING_FRACTION else "info"
        data = {
            "no_gradient": without_gradient,
            "outside": without_optimizer,
            "share": min(fraction, 1.0),
            "last_step": None,
        }
        if without_gradient and fact["no_gradient_share"] == 1:
            severity = "critical"
            message = "None of the optimizer's parameters gets a gradient, so the model cannot learn. "
            message += _explain_no_gradient(fact)
        elif cause == "conditional":
            severity = "info"
            message = (
                f"No gradient reaches {format_list('layer', without_gradient)}"
                f"{format_location(fact, 'defined at')}, which an option of the model has switched off."
            )
        elif cause == "unused":
            message = (
                f"No gradient reaches {format_list('layer', without_gradient)}"
                f"{format_location(fact, 'defined at')}, which the model never calls. Use it in forward, or "
                "remove it."
            )
        elif without_optimizer:
            message = _explain_missing_layers(fact)
        else:
            message = (
                f"No gradient reaches {format_list('layer', without_gradient)}. Check for a detach(), "
                f"no_grad() or unused output on the path to the loss{format_location(fact, 'as at')}, or "
                "freeze the parameters with requires_grad_(False)."
            )
        if fact.get("source"):
            data["source"] = fact["source"]
        if cause in _FIXES:
            data["fix"] = _FIXES[cause]
        return [PARAMETERS_NOT_UPDATED.create_issue(0, message, data, severity)]


def _describe_finding(finding: dict[str, Any]) -> Issue:
    """Return the issue for parameters that are unfrozen late, or that a forward pass creates."""
    layers = finding.get("unfrozen", [])
    data: dict[str, Any] = {"no_gradient": [], "outside": layers, "last_step": None}
    if "source" in finding:
        data["source"] = finding["source"]
    if layers:
        data["fix"] = 'optimizer.add_param_group({"params": unfrozen_parameters})'
        message = (
            f"The optimizer{format_location(finding, 'created at')} lacks {format_list('layer', layers)}, "
            f"unfrozen by step {finding['step']:,}, so those gradients are computed and never used. After "
            f"unfreezing, call {data['fix']}."
        )
    else:
        message = (
            f"The forward pass creates new parameters{format_location(finding)} at every call, so "
            "they are in no optimizer and are never trained. Create the layer in __init__."
        )
    return PARAMETERS_NOT_UPDATED.create_issue(finding["step"], message, data)


def _explain_no_gradient(fact: dict[str, Any]) -> str:
    if fact.get("cause") == "no_backward":
        return f"No backward pass precedes step(){format_location(fact)}: call loss.backward() before it."
    if fact["outside"]:
        return (
            f"The optimizer{format_location(fact, 'created at')} belongs to an earlier copy of the model or "
            "of its layers: create the optimizer after the model is complete."
        )
    return (
        f"The loss is detached from the model{format_location(fact)}. Check for detach(), item(), argmax(), "
        "NumPy or a new tensor on the path to the loss, and do not set requires_grad on the loss."
    )


def _explain_missing_layers(fact: dict[str, Any]) -> str:
    layers = format_list("layer", fact["outside"])
    cause = fact.get("cause", "")
    if cause.startswith("unregistered"):
        container = cause.removeprefix("unregistered_")
        return (
            f"The model keeps {layers} in a plain {container}{format_location(fact)}, which parameters() and "
            f"state_dict() omit, so those weights are neither trained nor saved. Use {_FIXES[cause]}."
        )
    if cause == "replaced":
        return (
            f"The optimizer{format_location(fact, 'created at')} still has the parameters that {layers} "
            "replaced, so the new ones are not trained. Create the optimizer after the model is complete."
        )
    return (
        f"No optimizer contains {layers}, so those gradients are computed and never used. Add the parameters "
        f"to the optimizer{format_location(fact, 'created at')}, or freeze them with requires_grad_(False)."
    )
