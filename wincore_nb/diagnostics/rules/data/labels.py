"""Reports labels that cannot teach the model anything, and batches that are not shuffled."""

from __future__ import annotations

from typing import Any

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.finding_rule import FindingRule, attach_fix
from wincore_nb.diagnostics.rules.objective import REINFORCEMENT_LEARNING_FACT
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.source_location import format_location, format_origin

LABELS_DEGENERATE = IssueType("labels_degenerate", "warning")
BATCHES_NOT_SHUFFLED = IssueType("batches_not_shuffled", "warning")


class LabelRule(FindingRule):
    """Reports `labels_degenerate` and `batches_not_shuffled`."""

    issue_types = (LABELS_DEGENERATE, BATCHES_NOT_SHUFFLED)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue | None:
        if context.get_fact(REINFORCEMENT_LEARNING_FACT) and evidence["cause"] in ("constant", "sorted"):
            return None  # its targets are actions and returns, which depend on the current policy
        message, fix = _describe_finding(evidence)
        subject = "features" if evidence["cause"] == "equal_to_feature" else "labels"
        message += format_origin(evidence, f"The {subject} are computed at")
        return issue_type.create_issue(step, message, attach_fix(evidence, fix))


def _describe_finding(evidence: dict[str, Any]) -> tuple[str, str | None]:
    """Return the message, and the corrected statement if there is one."""
    location = format_location(evidence)
    match evidence["cause"]:
        case "constant":
            return (
                f"All {evidence['label_count']:,} inspected labels of the loss{location} are "
                f"{'0' if evidence['is_zero'] else 'equal'}, so the model can only learn a constant. "
                "Check how they are built: a cast to an integer after scaling does this, as does argmax "
                "over one column."
            ), None
        case "all_ignored":
            return (
                f"Every label of the loss{location} equals its ignore_index, {evidence['ignore_index']}, so "
                "there is nothing to learn from. Check the label mask, and whether truncation removes the "
                "labeled part."
            ), None
        case "equal_to_tokens":
            fix = "inputs, targets = tokens[:, :-1], tokens[:, 1:]"
            return (
                f"Each label of the loss{location} equals the input token at the same position, so the model "
                f"only learns to copy. To predict the next token, shift the labels: {fix}."
            ), fix
        case "equal_to_feature":
            return (
                f"The target of the loss{location} is a copy of input column {evidence['column']}, so the "
                "model reads the answer from its input. Remove that column from the features."
            ), None
        case "set_epoch_missing":
            fix = "sampler.set_epoch(epoch)"
            return (
                f"The DistributedSampler of the loop{location} repeats the previous epoch's order, so every "
                f"epoch has the same batches. Call {fix} before each epoch."
            ), fix
    if evidence["has_loader"]:
        subject, fix = "The DataLoader", "DataLoader(dataset, batch_size, shuffle=True)"
    else:
        subject, fix = "The loop", "order = torch.randperm(len(x)); x, y = x[order], y[order]"
    return (
        f"{subject}{location} reads data that is sorted by class, without shuffling it. Each batch holds few "
        f"classes, and the model forgets the others. Shuffle it: {fix}."
    ), fix
