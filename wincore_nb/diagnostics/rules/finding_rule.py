"""The base class of rules whose evidence a probe collects and publishes with a `CheckReporter`."""

from __future__ import annotations

from typing import Any

from wincore_nb.diagnostics.issue import Issue, get_check_fact_name
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope


class FindingRule(Rule):
    """Reports one issue for each finding of the checks in `issue_types`. Subclasses write the message."""

    scope = RuleScope.RUN
    table_kinds = ()

    def evaluate(self, context: RuleContext) -> list[Issue]:
        issues = []
        for issue_type in self.issue_types:
            fact = context.get_fact(get_check_fact_name(issue_type.code), {})
            for finding in fact.get("findings", {}).values():
                evidence = {name: value for name, value in finding.items() if name != "step"}
                if issue := self.build_issue(issue_type, finding["step"], evidence, context):
                    issues.append(issue)
        return issues

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue | None:
        """Return the issue for one finding, or None if the rest of the run shows that it is harmless."""
        raise NotImplementedError


def attach_fix(evidence: dict[str, Any], fix: str | None) -> dict[str, Any]:
    """Return `evidence` with the corrected statement `fix`, if there is one."""
    return {**evidence, "fix": fix} if fix else evidence
