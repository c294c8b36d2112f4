"""The outcome of one experiment."""

from __future__ import annotations

from typing import Any, NamedTuple

from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.checks import CheckState
from wincore_nb.diagnostics.issue import Severity


class ExperimentOutcome(NamedTuple):
    """`text` is the reason for a pass or a skip, or the message of an issue if `severity` is set.

    `losses` has the loss of each step, for an experiment that trains.
    """

    status: CheckState
    text: str
    severity: Severity | None = None
    data: dict[str, Any] | None = None
    losses: tuple[float, ...] = ()


def create_pass(reason: str) -> ExperimentOutcome:
    return ExperimentOutcome("passed", reason)


def create_skip(reason: str) -> ExperimentOutcome:
    return ExperimentOutcome("skipped", reason)


def create_finding(
    severity: Severity, message: str, line: SourceLine | None = None, **data: Any
) -> ExperimentOutcome:
    """Return an outcome with an issue. One of severity "info" may be intended, so its check is skipped."""
    data |= {"source": format_source_location(*line)} if line else {}
    return ExperimentOutcome("skipped" if severity == "info" else "failed", message, severity, data)


def select_worst_outcome(outcomes: list[ExperimentOutcome]) -> ExperimentOutcome:
    """Return the first failure, else the first issue, else the first pass, else the first skip."""
    return min(
        outcomes, key=lambda each: (each.status != "failed", not each.severity, each.status != "passed")
    )
