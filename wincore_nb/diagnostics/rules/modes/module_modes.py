"""Reports training in eval mode, and evaluation in training mode or with gradients."""

from __future__ import annotations

from typing import Any

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.finding_rule import FindingRule
from wincore_nb.diagnostics.rules.objective import REINFORCEMENT_LEARNING_FACT
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.source_location import format_location, format_origin, format_source
from wincore_nb.results.formatting import format_count

TRAIN_IN_EVAL_MODE = IssueType("train_in_eval_mode", "warning")
EVAL_IN_TRAIN_MODE = IssueType("eval_in_train_mode", "warning")
EVAL_WITH_GRAD = IssueType("eval_with_grad", "warning")

_MIN_COSTLY_ROW_COUNT = 64  # one smaller prediction with gradients wastes too little for a warning
_DROPOUT_FIXES = {
    "functional_dropout": "F.dropout(x, p, training=self.training)",
    "attention_dropout": "dropout_p=p if self.training else 0.0",
}


class ModuleModeRule(FindingRule):
    """Reports `train_in_eval_mode`, `eval_in_train_mode` and `eval_with_grad`."""

    issue_types = (TRAIN_IN_EVAL_MODE, EVAL_IN_TRAIN_MODE, EVAL_WITH_GRAD)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue:
        location = format_location(evidence)
        if issue_type is TRAIN_IN_EVAL_MODE:
            return _build_training_issue(step, evidence, location)
        if issue_type is EVAL_IN_TRAIN_MODE:
            return _build_evaluation_issue(step, evidence, location)
        if evidence.get("has_switch"):
            switch_location = format_source(evidence["source"])
            fix = "with torch.set_grad_enabled(is_training):"
            advice = f"The mode of set_grad_enabled(), chosen{switch_location}, must be False in evaluation."
        else:
            fix = "with torch.no_grad():"
            advice = f"Put it in a `{fix}` block; eval() does not disable gradients."
            advice += format_origin(evidence, "There is no `with` before the no_grad() at")
        message = (
            f"The evaluation{location} builds an autograd graph that no backward pass uses, which costs "
            f"memory and time. {advice}"
        )
        is_costly = evidence["is_repeated"] or evidence["row_count"] >= _MIN_COSTLY_ROW_COUNT
        is_acting = context.get_fact(REINFORCEMENT_LEARNING_FACT)
        data = {**evidence, "fix": fix}
        return issue_type.create_issue(step, message, data, None if is_costly and not is_acting else "info")


def _get_variable_name(evidence: dict[str, Any]) -> str:
    """Return the model's variable name, or "model" if its label is a class name."""
    return "model" if evidence["model"][:1].isupper() else str(evidence["model"])


def _describe_layers(evidence: dict[str, Any], dropout_effect: str, batch_norm_effect: str) -> str:
    effects = ((evidence["dropout_count"], dropout_effect), (evidence["batch_norm_count"], batch_norm_effect))
    return " and ".join(f"{effect} ({format_count(count, 'layer')})" for count, effect in effects if count)


def _build_training_issue(step: int, evidence: dict[str, Any], location: str) -> Issue:
    name = _get_variable_name(evidence)
    cause = {
        "eval": f"{name}.eval(){location} is not undone before training continues.",
        "from_pretrained": f"from_pretrained{location} returns a model in eval mode, and it was left so.",
        "unknown": f"It was already in eval mode, for example from an earlier cell{location}.",
    }[evidence["origin"]]
    effects = _describe_layers(evidence, "dropout is off", "batch norm's statistics are frozen")
    timing = "after each validation" if evidence["follows_evaluation"] else "before the training loop"
    message = (
        f"{evidence['model']} trains in eval mode from step {step:,}, so {effects}. {cause} "
        f"Call {name}.train() {timing}."
    )
    # Calling eval() with no evaluation after it is a common way to freeze batch norm for fine-tuning.
    is_deliberate = evidence["origin"] == "eval" and not (
        evidence["follows_evaluation"] or evidence["dropout_count"]
    )
    data = {**evidence, "fix": f"{name}.train()"}
    return TRAIN_IN_EVAL_MODE.create_issue(step, message, data, "info" if is_deliberate else None)


def _build_evaluation_issue(step: int, evidence: dict[str, Any], location: str) -> Issue:
    name = _get_variable_name(evidence)
    if evidence["origin"] == "training_mode":
        effects = _describe_layers(
            evidence, "dropout makes the results noisy", "batch norm learns from the evaluation data"
        )
        fix = f"{name}.eval()"
        message = (
            f"{evidence['model']} is evaluated in training mode{location}, so {effects}. "
            f"Call {fix} before the evaluation and {name}.train() after it."
        )
    elif evidence["origin"] == "monte_carlo":
        fix = f"{name}.eval(); [m.train() for m in {name}.modules() if isinstance(m, nn.Dropout)]"
        message = (
            f"{evidence['model']} is sampled repeatedly in training mode{location}, so batch norm learns "
            f"from the evaluation data ({format_count(evidence['batch_norm_count'], 'layer')}). For Monte "
            f"Carlo dropout, enable only the dropout layers: {fix}."
        )
    elif fix := _DROPOUT_FIXES.get(evidence["origin"], ""):
        message = (
            f"The dropout call{location} stays active in eval mode, so evaluation results are noisy. "
            f"Functional dropout ignores eval() unless it is given the mode: {fix}."
        )
    else:
        fix = "self.dropout = nn.Dropout(p)"
        message = (
            f"The dropout layer called{location} stays active in eval mode, because it is not a submodule "
            f"of {evidence['model']} and eval() does not reach it. Create it in __init__: {fix}."
        )
    message += format_origin(evidence, "Its mode is set at")
    return EVAL_IN_TRAIN_MODE.create_issue(step, message, {**evidence, "fix": fix})
