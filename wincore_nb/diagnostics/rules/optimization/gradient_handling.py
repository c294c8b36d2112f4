"""Reports gradients that are not cleared, cleared too early, never applied, or clipped at the wrong time."""

from __future__ import annotations

from typing import Any

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.finding_rule import FindingRule
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.source_location import format_location, format_origin, format_source
from wincore_nb.results.formatting import format_list, sanitize_text

ZERO_GRAD_MISSING = IssueType("zero_grad_missing", "warning")
GRADIENTS_CLEARED_BEFORE_STEP = IssueType("gradients_cleared_before_step", "critical")
OPTIMIZER_STEP_MISSING = IssueType("optimizer_step_missing", "critical")
GRADIENT_CLIPPING_MISPLACED = IssueType("gradient_clipping_misplaced", "warning")
GRADIENTS_NOT_UNSCALED = IssueType("gradients_not_unscaled", "warning")

# By the "defect" of a `zero_grad` call: the phrase before its location
_CLEARING_PHRASES = {
    "uncalled": "zero_grad lacks its parentheses at",
    "outside_loop": "It is now called outside that loop, at",
    "conditional": "It is now called only under a condition, at",
    "other_parameters": "The gradients of another model or optimizer are cleared instead, at",
}


class ZeroGradMissingRule(FindingRule):
    """Reports `zero_grad_missing`."""

    issue_types = (ZERO_GRAD_MISSING,)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue:
        location = format_location(evidence)
        fix = "parameter.grad = None" if evidence.get("manual") else "optimizer.zero_grad()"
        if evidence["cause"] == "other_loss":
            message = (
                f"The backward pass{location} adds to gradients that another optimizer's loss left behind. "
                f"Call {fix} right before it, not after step()."
            )
        else:
            layers = f" of {format_list('layer', evidence['layers'])}" if evidence["layers"] else ""
            position = "after step()" if evidence.get("accumulates") else "before backward()"
            phrase = _CLEARING_PHRASES[evidence.get("defect") or "uncalled"]
            message = (
                f"The gradients{layers} are not cleared between steps, so each step also uses those of the "
                f"previous ones. Run {fix} once per step, right {position}{location}."
                f"{format_origin(evidence, phrase)}"
            )
        return issue_type.create_issue(step, message, {**evidence, "fix": fix})


class GradientsClearedRule(FindingRule):
    """Reports `gradients_cleared_before_step`."""

    issue_types = (GRADIENTS_CLEARED_BEFORE_STEP,)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue:
        location = format_location(evidence)
        data = {**evidence, "fix": "optimizer.step(); optimizer.zero_grad()"}
        if evidence["cause"] == "accumulation":
            message = (
                f"Each step follows {evidence['passes']:,} backward passes, but the gradients are cleared"
                f"{location} between them, so only the last batch is used. Call step() after every batch or, "
                "to accumulate, call zero_grad() only after step()."
            )
            return issue_type.create_issue(step, message, data, "warning")
        message = (
            f"The gradients are cleared{location}, between backward() and step(), so the model cannot learn. "
            "Call zero_grad() after step() or before backward()."
        )
        return issue_type.create_issue(step, message, data)


class MissingStepRule(FindingRule):
    """Reports `optimizer_step_missing`."""

    issue_types = (OPTIMIZER_STEP_MISSING,)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue:
        fix = "scaler.step(optimizer)" if evidence.get("scaled") else "optimizer.step()"
        location = format_location(evidence)
        data = {**evidence, "fix": fix}
        if name := evidence.get("idle_optimizer"):
            message = (
                f"One {sanitize_text(name, 40)} optimizer calls zero_grad() and gets gradients from the "
                f"backward pass{location}, but never steps, so its parameters do not learn. Call its step() "
                "after that line."
            )
            return issue_type.create_issue(step, message, data)
        message = f"backward(){location} runs repeatedly, and no weight changes."
        if evidence.get("defect") == "conditional":
            condition = format_source(evidence["source"])
            message += f" {fix} depends on the condition{condition}, which has never been met."
            return issue_type.create_issue(step, message, evidence)
        message += f" Call {fix} after that line"
        if evidence["has_optimizer"]:
            origin = format_origin(evidence, "step lacks its parentheses at")
            return issue_type.create_issue(step, f"{message}.{origin}", data)
        message += ", or update in place: `p -= lr * p.grad`, whereas `p = p - lr * p.grad` makes a copy."
        return issue_type.create_issue(step, message, data, "warning")


class ClippingRule(FindingRule):
    """Reports `gradient_clipping_misplaced` and `gradients_not_unscaled`."""

    issue_types = (GRADIENT_CLIPPING_MISPLACED, GRADIENTS_NOT_UNSCALED)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue:
        location = format_location(evidence)
        if issue_type is GRADIENTS_NOT_UNSCALED:
            fix = "scaler.step(optimizer); scaler.update()"
            message = (
                f"The optimizer steps{location} on gradients that are still multiplied by the loss scale, "
                f"and does not skip overflows. Replace optimizer.step() with {fix}."
            )
        elif evidence["cause"] == "before_unscale":
            fix = "scaler.unscale_(optimizer)"
            message = (
                f"Gradients are clipped{location} while still multiplied by the loss scale, so they end up "
                f"thousands of times too small. Call {fix} before clipping."
            )
        else:
            fix = "loss.backward(); clip_grad_norm_(model.parameters(), max_norm); optimizer.step()"
            message = (
                f"Gradient clipping{location} runs after step() or before backward(), so it has no effect. "
                "Move it between backward() and step()."
            )
        return issue_type.create_issue(step, message, {**evidence, "fix": fix})
