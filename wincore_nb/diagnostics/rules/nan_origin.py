"""Reports the input, parameter or module in which a NaN guard saw the first non-finite value."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.rule import (
    MAX_INCIDENT_GAP_STEPS,
    MAX_INCIDENTS,
    IssueType,
    Rule,
    RuleContext,
    RuleScope,
)
from wincore_nb.diagnostics.rules.source_location import format_location
from wincore_nb.record import Event
from wincore_nb.results.formatting import format_list, format_number, sanitize_text

LOSS_MODULE_NAME = "<loss>"  # the "module" of a finding in the loss function
UNKNOWN_MODULE_NAME = "<unknown>"  # the "module" of a finding that did not reproduce
OVERFLOW_CODES = (
    "parameter_nan",
    "module_output_nan",
    "module_grad_nan",
)  # diverging weights can cause these
NAN_ORIGIN_CODES = ("input_nan", *OVERFLOW_CODES)
_ISSUE_TYPES = {
    code: IssueType(
        code, "critical", is_nan_origin=True, lists_nearby_metrics=True, reporting_rank="nan_origin"
    )
    for code in NAN_ORIGIN_CODES
}
_DATA_ADVICE = "Fix or drop that data when loading it."
_OPERATOR_ADVICE = {
    r"r?sqrt|pow": "Keep its input positive, with .clamp_min(1e-12) or by adding an epsilon.",
    r"(std|var)(_mean)?": "Check for a batch of one sample, and for a constant input.",
    r"(layer|batch|group|rms)_norm": "Check the scale of its input, whose variance may have overflowed.",
    r"x?log(2|10|1p|y|it)?": "Keep its input positive with .clamp_min(1e-12), or use log_softmax.",
    r"div|reciprocal": "Keep the denominator away from zero, with .clamp_min(1e-12) or by adding an epsilon.",
    r"a(cos|sin|tanh)": "Keep its input inside (-1, 1), with .clamp(-1 + 1e-6, 1 - 1e-6).",
    r"exp(2|m1)?": "Limit its input with .clamp(max=80), or use logsumexp or softplus.",
    r".*(softmax|attention).*": "Check for a row in which every position is masked.",
    r"mean": "Check for a mask that selects no element, since the mean of an empty tensor is NaN.",
    r"ctc_loss": "Check for a target that is longer than its input, or pass zero_infinity=True.",
    r"nll_loss(2d)?": "Check for a batch in which every label is ignored or has zero weight.",
}


class NanOriginRule(Rule):
    """Converts "finding" events into issues. Repeated findings for one module extend one incident."""

    scope = RuleScope.RUN
    issue_types = tuple(_ISSUE_TYPES.values())

    def __init__(self) -> None:
        self._issues: list[Issue] = []

    def observe_event(self, event: Event) -> None:
        if event.kind != "finding":
            return
        new_issue = build_nan_origin_issue(event.data)
        for index, issue in enumerate(self._issues):
            has_same_origin = (issue.code, issue.data["module"]) == (new_issue.code, new_issue.data["module"])
            is_recent = new_issue.step - issue.data["last_step"] <= MAX_INCIDENT_GAP_STEPS
            if has_same_origin and (is_recent or len(self._issues) >= MAX_INCIDENTS):
                data = {**issue.data, "last_step": new_issue.step, "count": issue.data["count"] + 1}
                self._issues[index] = replace(issue, data=data)
                return
        if len(self._issues) < 2 * MAX_INCIDENTS:
            self._issues.append(new_issue)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        if not context.record.start.get("guard"):
            return CheckResult(code, "skipped", "It runs only with --guard.")
        return CheckResult(code, "passed", "The guard saw no NaN originate there.")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        return list(self._issues)


def build_nan_origin_issue(finding: dict[str, Any]) -> Issue:
    """Build the issue for a guard's finding: its step, code, module name and kind, and evidence."""
    step = finding["step"]
    evidence = {key: value for key, value in finding.items() if key not in ("code", "step")}
    description, advice = _describe_finding(finding)
    prefix = f"At step {step:,}, " + ("in a pass without gradients, " if finding.get("no_grad") else "")
    return _ISSUE_TYPES[finding["code"]].create_issue(
        step, prefix + description, {**evidence, "last_step": step, "count": 1}, advice=advice
    )


def _describe_finding(finding: dict[str, Any]) -> tuple[str, str]:
    """Return what happened, and the advice."""
    if finding["module"] == UNKNOWN_MODULE_NAME:
        is_gradient = finding["code"] == "module_grad_nan"
        event = (
            "gradients were not finite"
            if is_gradient
            else f"loss or the model's output became {finding['value']}"
        )
        hint = " Also check any code that changes the gradients after backward." if is_gradient else ""
        return (
            f"the {event}, and that did not reproduce: {finding['replay_failure']}.",
            "Live hooks now check every layer. Run with --on-nan skip, so that the weights stay finite until "
            f"they locate the next one.{hint}",
        )
    text, advice = _describe_stored_value(finding) or _describe_computed_value(finding)
    text += f"{_describe_samples(finding)}."
    if reason := finding.get("replay_failure"):
        text += f" Live hooks found this. A replay did not reproduce it: {reason}."
    return text, advice


def _describe_stored_value(finding: dict[str, Any]) -> tuple[str, str] | None:
    """Describe a value that was in the data or a parameter, or return None if the step computed it."""
    code, value = finding["code"], finding["value"]
    if code == "parameter_nan":
        return (
            f"{sanitize_text(finding['parameter'], 120)!r} already contained {value}",
            "Check the weights that were loaded into it, and the previous optimizer step. If an earlier run "
            "ended in a NaN, rebuild the model and the optimizer.",
        )
    if code == "input_nan" and finding.get("preexisting", True):
        return f"input {finding['argument']} contained {value}", _DATA_ADVICE
    if finding.get("preexisting"):
        is_loss = finding["module"] == LOSS_MODULE_NAME
        subject = "a target or other data" if is_loss else "a tensor that is not a parameter or an argument"
        reader = f" when {_describe_operator(finding)} read it" if "operator" in finding else ""
        return f"{subject} already contained {value}{reader} in {_describe_module(finding)}", _DATA_ADVICE
    return None


def _describe_computed_value(finding: dict[str, Any]) -> tuple[str, str]:
    value, module = finding["value"], _describe_module(finding)
    is_backward = finding["code"] == "module_grad_nan"
    if "operator" in finding:
        numbers = [
            each if isinstance(each, str) else format_number(each) for each in finding.get("operands", ())
        ]
        text = _describe_operator(finding) + (f" got {' and '.join(numbers)}" if numbers else "")
        if finding["code"] == "input_nan":
            result = f"{value}, which the model received in input {finding['argument']}"
        else:
            result = f"a gradient of {value} in the backward pass" if is_backward else value
            text += f" in {module}"
        text += f"{' and' if numbers else ''} produced {result}"
    else:
        text = f"{value} originated in the {'backward' if is_backward else 'forward'} pass of {module}"
        text += "" if finding.get("exact", True) else ", or in the code that uses its output"
    return text, _select_advice(finding, is_backward)


def _describe_operator(finding: dict[str, Any]) -> str:
    return sanitize_text(finding["operator"], 60) + format_location(finding)


def _describe_module(finding: dict[str, Any]) -> str:
    if finding["module"] == LOSS_MODULE_NAME:
        return "the loss function"
    name = f" {sanitize_text(finding['module'], 120)!r}" if finding["module"] else ""
    return (
        f"{'compiled ' if finding['compiled'] and 'operator' not in finding else ''}{finding['kind']}{name}"
    )


def _describe_samples(finding: dict[str, Any]) -> str:
    text = f", in {format_list('sample', finding['samples'])} of the batch" if finding.get("samples") else ""
    if indices := finding.get("dataset_indices"):
        text += f" (dataset {format_list('index', indices).replace('indexs', 'indices')}"
        if source_indices := finding.get("source_dataset_indices"):
            text += f"; {format_list('item', source_indices)} of the dataset that the Subset selects from"
        text += ")"
    return text


def _select_advice(finding: dict[str, Any], is_backward: bool) -> str:
    if finding.get("overflow"):
        return "This is float16 overflow, above 65,504: use bfloat16, or run this module in float32."
    for pattern, advice in _OPERATOR_ADVICE.items():
        if re.fullmatch(pattern, finding.get("operator", "")):
            is_masked = is_backward and any(
                isinstance(each, str) or each < 0 for each in finding.get("operands", ())[:1]
            )
            return advice + (" torch.where masks a NaN only in the forward pass." if is_masked else "")
    if is_backward:
        advice = "Check for sqrt, norm or pow at zero, and torch.where over a NaN."
        return advice + (
            " It runs in float16, whose gradients need a GradScaler." if finding["float16"] else ""
        )
    if finding["module"] == LOSS_MODULE_NAME:
        return (
            "Check the targets, and check for log(0), sqrt(0), a division by zero or a batch with every "
            "label ignored."
        )
    return "Check it for a division by zero, a log or sqrt of a negative value, or a fully masked row."
