"""`check_training`: runs the passive checks and the experiments, and merges their issues."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from wincore_nb.check.experiments import EXPERIMENT_CODES, ExperimentSuite
from wincore_nb.check.outcome import ExperimentOutcome, create_skip
from wincore_nb.check.passive_run import run_passive_checks
from wincore_nb.check.report import TrainingCheckReport
from wincore_nb.diagnostics.checks import CheckList, CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.watch_options import parse_issue_codes
from wincore_nb.experiment.errors import ExperimentError
from wincore_nb.experiment.session import open_experiment
from wincore_nb.results.progress import create_progress_bar

_PASSIVE_BUDGET_FRACTION = 0.35
_NO_PROGRESS_CAUSES = ("input_ignored", "cannot_overfit_batch", "batch_leakage")
# The codes that explain each code, if one of the two is an experiment's. The first that is present is chosen.
_CAUSES_BY_SYMPTOM = {
    "cannot_overfit_batch": (
        "input_ignored",
        "gradient_ascent",
        "loss_broadcast",
        "loss_input_mismatch",
        "labels_degenerate",
        "parameters_not_updated",
    ),
    "accumulation_mismatch": ("zero_grad_missing", "gradients_cleared_before_step"),
    "parameters_not_updated": ("input_ignored",),
    "labels_degenerate": ("future_leakage",),
    "eval_nondeterministic": ("eval_in_train_mode",),
    **dict.fromkeys(
        ("not_learning", "loss_plateau", "grad_norm_vanishing", "learning_rate_too_low"), _NO_PROGRESS_CAUSES
    ),
}


def check_training(
    train_fn: Callable[[], object],
    budget_s: float = 10.0,
    *,
    ignore: str | Iterable[str] | None = None,
    also: Iterable[Any] = (),
    quiet: bool = False,
) -> TrainingCheckReport:
    """Look for bugs in a training loop by running a few of its steps, and then undo their effects.

    `train_fn` is started twice, and compiled models run eagerly. Its own exceptions propagate.

    Args:
        train_fn: A function with no arguments that contains the whole loop. It may build its own model,
            optimizer and loader.
        budget_s: The approximate time limit, apart from the set-up in `train_fn`. A slow model exceeds it,
            because each check has a minimum number of steps.
        ignore: The issue codes not to report, for patterns that are intended.
        also: Additional objects to restore, which `train_fn` reaches only through a library's object.
        quiet: Whether to show no progress bar.

    Returns:
        The issues, the outcome of every check, the range test, and the predicted memory and time.

    Raises:
        TypeError: `train_fn` is not callable.
        ExperimentError: `budget_s` is not positive, `ignore` has an unknown code, or `train_fn` takes fewer
            than two steps or has a side effect that cannot be contained. It is a `ValueError`.
    """
    __tracebackhide__ = True
    if not callable(train_fn) or isinstance(train_fn, torch.nn.Module):
        raise TypeError(
            f"train_fn must be a function that contains the training loop, got {type(train_fn).__name__}."
        )
    if not 0 < budget_s < math.inf:
        raise ExperimentError(f"budget_s must be a positive number of seconds, got {budget_s!r}.")
    try:
        ignored_codes = parse_issue_codes(ignore or [], EXPERIMENT_CODES)
    except ValueError as error:
        raise ExperimentError(str(error)) from None
    outcomes: dict[str, ExperimentOutcome] = {}
    with (
        create_progress_bar("Checking", len(EXPERIMENT_CODES) + 2, "stages", enabled=not quiet) as progress,
        open_experiment(train_fn, also) as driver,
        torch.compiler.set_stance("force_eager"),
    ):
        passive = run_passive_checks(
            driver,
            _PASSIVE_BUDGET_FRACTION * budget_s,
            [each for each in ignored_codes if each not in EXPERIMENT_CODES],
        )
        progress.update()
        suite = ExperimentSuite(driver, (1 - _PASSIVE_BUDGET_FRACTION) * budget_s)
        for code in EXPERIMENT_CODES:
            outcomes[code] = (
                create_skip("It is ignored.") if code in ignored_codes else suite.run_experiment(code)
            )
            progress.update()
        initial_loss, chance_loss = suite.compare_initial_loss()
        learning_rate_range = suite.run_range_test(initial_loss, chance_loss)
    issues = [
        Issue(0, code, each.severity, each.text, each.data or {})
        for code, each in outcomes.items()
        if each.severity
    ]
    checks = [
        CheckResult(code, each.status, _get_first_sentence(each.text) if each.severity else each.text)
        for code, each in outcomes.items()
    ]
    return TrainingCheckReport(
        _attach_symptoms([*issues, *passive.status.issues]),
        CheckList([*checks, *passive.status.checks]),
        learning_rate_range,
        outcomes["cannot_overfit_batch"].losses,
        initial_loss,
        chance_loss,
        str(passive.device),
        passive.peak_bytes,
        suite.step_time_s,
        suite.epoch_time_s,
        list(dict.fromkeys([*passive.notes, *suite.notes])),
    )


def _get_first_sentence(text: str) -> str:
    return text.partition(". ")[0].removesuffix(".") + "."


def _list_softmax_causes(issue: Issue, issues: list[Issue]) -> list[str]:
    """Return the code of the passive issue that names the same softmax over the batch as `issue`, if any."""
    if issue.code != "batch_leakage" or "softmax" not in issue.data.get("operation", ""):
        return []
    return [
        each.code
        for each in issues
        if each.code == "loss_input_mismatch" and each.data.get("source") == issue.data.get("source")
    ]


def _attach_symptoms(issues: list[Issue]) -> list[Issue]:
    """Lower each issue that a warning explains to "info", and name that cause in `data["follows"]`."""
    warning_codes = {
        issue.code for issue in issues if issue.severity != "info" and "follows" not in issue.data
    }
    attached = []
    for issue in issues:
        causes = [*_CAUSES_BY_SYMPTOM.get(issue.code, ()), *_list_softmax_causes(issue, issues)]
        cause = next((code for code in causes if code in warning_codes), None)
        is_symptom = cause and "follows" not in issue.data
        attached.append(
            replace(issue, severity="info", data={**issue.data, "follows": cause}) if is_symptom else issue
        )
    return attached
