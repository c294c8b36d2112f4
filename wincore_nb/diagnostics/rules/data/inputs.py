"""Reports inputs that are far from unit scale, or are scaled differently in training and validation."""

from __future__ import annotations

from typing import Any

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.finding_rule import FindingRule, attach_fix
from wincore_nb.diagnostics.rules.objective import REINFORCEMENT_LEARNING_FACT, has_competing_optimizers
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.source_location import format_location, format_origin

INPUT_UNNORMALIZED = IssueType("input_unnormalized", "warning")
PREPROCESSING_MISMATCH = IssueType("preprocessing_mismatch", "warning", cause_start="any")

_STANDARDIZATION = "x = (x - x_train.mean(0)) / x_train.std(0)"
# By cause: the explanation, and the corrected statement if there is one.
_SCALE_DESCRIPTIONS = {
    "byte_range": ("These look like raw pixel values. Scale them: {fix}.", "x = x / 255"),
    "large": ("Inputs this large make training unstable. Standardize them: {fix}.", _STANDARDIZATION),
    "small": ("Inputs this small barely affect the output. Standardize them: {fix}.", _STANDARDIZATION),
    "scaled_twice": (
        "They were probably divided by 255 twice. ToTensor() already scales to [0, 1], so remove the other "
        "division, or give Normalize a mean and std in that range.",
        None,
    ),
    "all_zero": ("Look for a cast to an integer type after scaling, or a load that failed.", None),
}


class InputScaleRule(FindingRule):
    """Reports `input_unnormalized` and `preprocessing_mismatch`."""

    issue_types = (INPUT_UNNORMALIZED, PREPROCESSING_MISMATCH)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue | None:
        location = format_location(evidence)
        if issue_type is PREPROCESSING_MISMATCH:
            if context.get_fact(REINFORCEMENT_LEARNING_FACT) or has_competing_optimizers(context.record):
                return None  # these evaluate a model on inputs that it is not trained on
            message = (
                f"The validation inputs{location} have mean {evidence['validation_mean']:g} and std "
                f"{evidence['validation_std']:g}, but the training inputs have mean "
                f"{evidence['training_mean']:g} and std {evidence['training_std']:g}. Apply the same scaling "
                "and normalization to both, with the statistics of the training set."
                f"{format_origin(evidence, 'The validation inputs are prepared at')}"
            )
            return issue_type.create_issue(step, message, evidence)
        explanation, fix = _SCALE_DESCRIPTIONS[evidence["cause"]]
        message = (
            f"The inputs of the model called{location} range from {evidence['min']:g} to {evidence['max']:g} "
            f"at its first layer (mean {evidence['mean']:g}, std {evidence['std']:g}). "
            f"{explanation.format(fix=fix)}{format_origin(evidence, 'The inputs are prepared at')}"
        )
        data = attach_fix(evidence, fix)
        if evidence.get("is_harmless"):
            message += " The normalization layer after the first layer cancels most of the effect."
            return issue_type.create_issue(step, message, data, "info")
        return issue_type.create_issue(step, message, data)
