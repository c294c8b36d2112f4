"""Links symptoms to their causes, so that one problem raises one warning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import inf

from wincore_nb.diagnostics.issue import SEVERITIES, Issue
from wincore_nb.diagnostics.rules.nan_origin import NAN_ORIGIN_CODES, OVERFLOW_CODES
from wincore_nb.diagnostics.rules.root_causes import INSTABILITY_CODES, NONFINITE_CODES, SYMPTOMS_BY_CAUSE
from wincore_nb.diagnostics.rules.rule import IssueType
from wincore_nb.results.formatting import format_count

MAX_SYMPTOM_DELAY_STEPS = 10  # from the end of a cause to the start of its symptom


def remove_suppressed_issues(issues: list[Issue], issue_types: Mapping[str, IssueType]) -> list[Issue]:
    """Drop each issue whose `suppressed_by` names the code of another in `issues`, from the same trial."""
    keys = {(issue.code, issue.data.get("trial")) for issue in issues}
    return [
        issue
        for issue in issues
        if keys.isdisjoint((code, issue.data.get("trial")) for code in issue_types[issue.code].suppressed_by)
    ]


def correlate_issues(issues: list[Issue], issue_types: Mapping[str, IssueType]) -> list[Issue]:
    """Return `issues` ordered by step, with each symptom linked to its root cause.

    A symptom gets the code of that cause in `data["follows"]`, and loses its advice. The cause gets the
    higher of the two severities, and mentions the symptom in its message.
    """
    issues = sorted(issues, key=lambda issue: (issue.step, not issue_types[issue.code].is_nan_origin))
    indices_by_code: dict[str, list[int]] = {}
    for index, issue in enumerate(issues):
        if issue.severity != "info":  # which is never a cause
            indices_by_code.setdefault(issue.code, []).append(index)
    cause_indices: dict[int, int] = {}  # by the index of the symptom

    def find_root_index(index: int) -> int:
        while index in cause_indices:
            index = cause_indices[index]
        return index

    for symptom_index, symptom in enumerate(issues):
        for code, is_causal in _list_cause_tests(symptom, issue_types):
            for index in indices_by_code.get(code, ()):
                if find_root_index(index) != symptom_index and is_causal(issues[index]):
                    cause_indices.setdefault(symptom_index, index)
    for symptom_index in cause_indices:
        root_index = find_root_index(symptom_index)
        symptom = issues[symptom_index]
        symptom_type, cause = issue_types[symptom.code], issues[root_index]
        is_nan_cause = cause.code in (*NAN_ORIGIN_CODES, *NONFINITE_CODES)
        issues[root_index] = _mention_symptom(cause, symptom, symptom_type.label or symptom.code)
        issues[symptom_index] = replace(
            symptom,
            message=f"{symptom.message.replace(symptom.advice, '').rstrip()} This follows from {cause.code}.",
            advice="",
            severity=symptom.severity if symptom_type.keeps_severity and is_nan_cause else "info",
            data={**symptom.data, "follows": cause.code},
        )
    return issues


def _mention_symptom(cause: Issue, symptom: Issue, label: str) -> Issue:
    message = cause.message
    if symptom.severity != "info" and f"symptom: {label}," not in message:
        message += f" Related symptom: {label}, from step {symptom.step:,}"
        skipped_count = 0 if cause.data.get("skipped") else symptom.data.get("skipped")
        message += f", with {format_count(skipped_count, 'step')} skipped." if skipped_count else "."
    return replace(
        cause, severity=max(cause.severity, symptom.severity, key=SEVERITIES.index), message=message
    )


def _list_cause_tests(
    symptom: Issue, issue_types: Mapping[str, IssueType]
) -> list[tuple[str, Callable[[Issue], bool]]]:
    """Return the possible causes of `symptom`, most likely first: a code, and a test for its issues."""
    # A NaN that ends a divergence has the causes of a divergence, and its origin is wherever it overflowed.
    codes = {symptom.code, "loss_diverging"} if symptom.data.get("diverged") else {symptom.code}
    tests: list[tuple[str, Callable[[Issue], bool]]] = []
    divergence_tests = [
        (code, lambda cause: bool(cause.data.get("diverged")) and _do_overlap(cause, symptom))
        for code in ("grad_nan_or_inf", "loss_nan_or_inf")
    ]
    if symptom.code in OVERFLOW_CODES:
        tests += divergence_tests
    declared_codes = issue_types[symptom.code].caused_by
    has_timing = partial(_has_causal_timing, symptom=symptom, issue_types=issue_types)
    tests += [(code, has_timing) for code in declared_codes if code in NAN_ORIGIN_CODES]
    tests += [
        (code, partial(_do_overlap, symptom=symptom))
        for code, symptom_codes in SYMPTOMS_BY_CAUSE.items()
        if not codes.isdisjoint(symptom_codes)
    ]
    if symptom.code in INSTABILITY_CODES:
        tests += divergence_tests
    return tests + [(code, has_timing) for code in declared_codes]


def _do_overlap(cause: Issue, symptom: Issue) -> bool:
    return (
        max(cause.step, symptom.step) <= min(map(_get_last_step, (cause, symptom))) + MAX_SYMPTOM_DELAY_STEPS
    )


def _has_causal_timing(cause: Issue, symptom: Issue, issue_types: Mapping[str, IssueType]) -> bool:
    cause_type = issue_types[cause.code]
    if cause_type.cause_start == "any" or issue_types[symptom.code].follows_later_causes:
        return _do_overlap(cause, symptom)
    # The step of a sampled symptom is only a lower bound, which can precede the exact origin.
    symptom_step: int = (
        symptom.data.get("seen_at", symptom.step) if cause_type.is_nan_origin else symptom.step
    )
    latest_cause_step = symptom_step - 1 if cause_type.cause_start == "earlier" else symptom_step
    return cause.step <= latest_cause_step and symptom_step <= _get_last_step(cause) + MAX_SYMPTOM_DELAY_STEPS


def _get_last_step(issue: Issue) -> float:
    """Return the last step of `issue`, or infinity if it has not ended."""
    last_step: int | None = issue.data.get("last_step")
    return inf if last_step is None or issue.data.get("recovered") is False else max(last_step, issue.step)
