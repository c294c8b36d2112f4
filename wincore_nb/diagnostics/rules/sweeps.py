"""Downgrades the issues of one trial of a sweep, which tries poor hyperparameters on purpose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.root_causes import INSTABILITY_CODES
from wincore_nb.record.trials import Trial

_HYPERPARAMETER_CODES = frozenset(
    {
        *INSTABILITY_CODES,
        "dead_units",
        "grad_norm_vanishing",
        "learning_rate_too_high",
        "learning_rate_too_low",
        "loss_plateau",
        "not_learning",
    }
)


def find_issue_trial(issue: Issue, trials: Sequence[Trial]) -> Trial | None:
    """Return the trial of the issue's optimizer, or the one that ran at its `time_s`, or else None."""
    if "time_s" in issue.data:
        started = [each for each in trials if each.start_s <= issue.data["time_s"] and each.optimizers]
        return started[-1] if started and not started[-1].is_concurrent else None
    return next((each for each in trials if issue.data.get("optimizer") in each.optimizers), None)


def downgrade_trial_issues(issues: list[Issue]) -> list[Issue]:
    """Return one optimizer's `issues` with those that poor hyperparameters explain as "info"."""
    return [
        replace(issue, severity="info", message=f"{issue.message} Another trial of the sweep did learn.")
        if issue.code in _HYPERPARAMETER_CODES and issue.severity != "info"
        else issue
        for issue in issues
    ]
