"""Explains an out-of-memory error: what used the memory, and what to change."""

from __future__ import annotations

from typing import Any

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.results.formatting import format_size, sanitize_text

OUT_OF_MEMORY = IssueType("out_of_memory", "critical")

_MIN_OTHER_PROCESS_FRACTION = 0.15  # of the device's memory, to recommend stopping other processes


class OutOfMemoryRule(Rule):
    """Reports `out_of_memory` from the fact of the same name."""

    scope = RuleScope.RUN
    issue_types = (OUT_OF_MEMORY,)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        if context.record.start.get("source"):
            return CheckResult(code, "skipped", "An imported log does not record exceptions.")
        return CheckResult(code, "passed", "No out-of-memory error ended the run.")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        fact = context.get_fact("out_of_memory")
        if not fact:
            return []
        batch_size = (context.get_fact("loader") or {}).get("batch_size")
        message = (
            f"{_describe_usage(fact)} {_recommend_change(fact, batch_size)} %vram --free releases the "
            "tensors that the failed step still references."
        )
        return [OUT_OF_MEMORY.create_issue(fact["step"], message, fact)]


def _describe_usage(fact: dict[str, Any]) -> str:
    text = f"Out of memory on {fact['device']}"
    if fact["wanted_bytes"]:
        text += f", asking for {format_size(fact['wanted_bytes'])}"
    usages = [
        f"{format_size(size_bytes)} in {sanitize_text(name, 60)}" for name, size_bytes in fact["holders"]
    ]
    if fact["cached_bytes"]:
        usages.append(f"{format_size(fact['cached_bytes'])} in torch's cache")
    if fact["other_bytes"]:
        usages.append(f"{format_size(fact['other_bytes'])} in other processes and the driver")
    if fact["total_bytes"] and usages:
        text += f". Of its {format_size(fact['total_bytes'])}: {', '.join(usages)}"
    return f"{text}."


def _recommend_change(fact: dict[str, Any], batch_size: int | None) -> str:
    requested_bytes, total_bytes = fact["wanted_bytes"] or 0, fact["total_bytes"]
    if total_bytes and requested_bytes > total_bytes:
        return "That one tensor is larger than the total memory, so check the shapes on the failing line."
    if fact["limit_bytes"]:
        limit = format_size(fact["limit_bytes"])
        return f"This process is capped at {limit}: raise the limit. {_format_tune_advice(batch_size)}"
    if requested_bytes and (fact["cached_bytes"] or 0) > requested_bytes:
        return (
            "The cache has enough memory, but is fragmented: call wc.memory.reduce_fragmentation() before "
            "the first step, which enables expandable_segments on Linux, or give every batch the "
            f"same shape. {_format_tune_advice(batch_size)}"
        )
    other_bytes = fact["other_bytes"] or 0
    if total_bytes and other_bytes > max(requested_bytes, _MIN_OTHER_PROCESS_FRACTION * total_bytes):
        return f"Stop the other processes; %gpu lists them. {_format_tune_advice(batch_size)}"
    return _format_tune_advice(batch_size)


def _format_tune_advice(batch_size: int | None) -> str:
    batch = f"batch of {batch_size}" if batch_size else "batch"
    return f"%%tune on this cell finds the fastest recipe that fits with the same {batch}."
