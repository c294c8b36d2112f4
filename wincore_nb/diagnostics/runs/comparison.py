"""Compares any number of runs, or the trials of a sweep."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from wincore_nb.diagnostics.runs import run_table
from wincore_nb.diagnostics.runs.run import Run
from wincore_nb.diagnostics.runs.run_changes import (
    CHANGES_HEADER,
    MetricChange,
    compute_changes,
    describe_change,
)
from wincore_nb.diagnostics.runs.run_list import RunList, list_runs
from wincore_nb.diagnostics.runs.run_loader import load_run
from wincore_nb.diagnostics.runs.run_query import is_pattern
from wincore_nb.diagnostics.runs.run_summary import (
    LOSS,
    RunListing,
    build_listing,
    list_trial_listings,
    rank_listings,
    select_ranking_metric,
    summarize_issues,
    summarize_run,
)
from wincore_nb.record.metric_names import MetricMode
from wincore_nb.results.formatting import format_table, sanitize_text

if TYPE_CHECKING:
    import pandas as pd

type RunReference = Run | RunListing | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class RunComparison:
    """How several runs differ.

    Attributes:
        runs: The runs, in the order given. The first is the baseline.
        table: The figures and hyperparameters of each run, in the same order.
        metric: The metric by which the runs are ranked.
        changes: For two runs, the difference in each quantity that both measured, by name.
        loss_steps: For two runs, the first and last step of the loss comparison, if they share any steps.
    """

    runs: list[Run]
    table: RunList
    metric: str
    changes: dict[str, MetricChange] = field(default_factory=dict)
    loss_steps: tuple[int, int] | None = None

    @property
    def a(self) -> Run:
        """The first run, which is the baseline of `changes`."""
        return self.runs[0]

    @property
    def b(self) -> Run:
        """The second run."""
        return self.runs[1]

    @property
    def differences(self) -> dict[str, list[Any]]:
        """Each run's value of every hyperparameter that differs, or None where a run lacks it."""
        return run_table.find_differences(self.table)

    @property
    def winner(self) -> Run | None:
        """The run with the best `metric`.

        It is None if fewer than two runs have the metric, if the best two tie, or if two runs have only
        training losses and their difference is within noise.
        """
        if self._is_ranked_by_change():
            loss = self.changes["loss"]
            return self.runs[loss.change < 0] if loss.within_noise is False else None
        ranking = rank_listings(self.table, self.metric)[:2]
        values = {best.value for i in ranking if (best := self.table[i].find_best(self.metric))}
        return self.runs[ranking[0]] if len(values) == 2 else None

    def _is_ranked_by_change(self) -> bool:
        """Return whether the loss at the same steps decides, as it does for two runs with no other metric."""
        has_finite_losses = all(listing.find_best(LOSS) for listing in self.table)
        return self.metric == LOSS and "loss" in self.changes and has_finite_losses

    def format_summary(self) -> str:
        """Name the winner and, for two runs, describe the differences in step time and loss."""
        sentences = []
        if not self._is_ranked_by_change() and rank_listings(self.table, self.metric):
            sentences.append(run_table.describe_ranking(self.table, self.metric))
        if (time := self.changes.get("step time")) and time.a > 0 and time.b > 0:
            ratio = max(time.a / time.b, time.b / time.a)
            difference = f"B is {ratio:.2f} times as {'slow' if time.change > 0 else 'fast'} as A"
            sentences.append(describe_change(time, "step time", difference))
        if (loss := self.changes.get("loss")) and self.loss_steps:
            quantity = "loss over steps {:,} to {:,}".format(*self.loss_steps)
            difference = f"B's {quantity} is {'higher' if loss.change > 0 else 'lower'}"
            sentences.append(describe_change(loss, quantity, difference))
        for label, run in zip("AB", self.runs if self.changes else (), strict=False):
            if any(issue.code == "loss_nan_or_inf" for issue in run.issues):
                sentences.append(f"{label}'s loss became NaN or infinite, and those steps are excluded.")
        return " ".join(sentences) or "These runs have neither step times nor losses at the same steps."

    def to_frame(self) -> pd.DataFrame:
        """Convert the comparison to a DataFrame.

        Returns:
            For two runs, a row per quantity, with the fields of `MetricChange` as columns. For more, a row
            per run, as `table.to_frame()` has.
        """
        import pandas as pd

        if len(self.runs) > 2:
            return self.table.to_frame()
        return pd.DataFrame(map(asdict, self.changes.values()))

    def __repr__(self) -> str:
        lines = [self.format_summary(), str(run_table.build_run_table(self.table, self.metric, True))]
        lines += run_table.describe_omitted_columns(self.table)
        if len(self.runs) == 2:
            lines[:0] = (
                f"{x}: {sanitize_text(run.name, 80)}" for x, run in zip("AB", self.runs, strict=True)
            )
        if self.changes:
            lines += ["", format_table(CHANGES_HEADER, [c.format_cells() for c in self.changes.values()])]
        return "\n".join(lines)


def resolve_runs(references: Iterable[RunReference | Iterable[RunReference]], loss: str | None) -> list[Run]:
    """Load the runs that `references` name. A pattern matches names, oldest first, or else paths.

    Raises:
        FileNotFoundError: Nothing matches a reference.
        TypeError: A reference has none of the accepted types.
    """
    runs = []
    for reference in references:
        if isinstance(reference, Run):
            runs.append(reference)
        elif isinstance(reference, RunListing):
            runs.append(load_run(reference.id))
        elif isinstance(reference, str | os.PathLike):
            runs += [load_run(match, loss) for match in _expand_pattern(os.fspath(reference))]
        elif isinstance(reference, Iterable) and not isinstance(reference, bytes):
            runs += resolve_runs(reference, loss)
        else:
            raise TypeError(f"Expected a run, a name or a path, got {type(reference).__name__}.")
    return runs


def _expand_pattern(text: str) -> list[str]:
    if not is_pattern(text):
        return [text]
    listings = [run for run in list_runs(pattern=text, reverse=True) if run.state != "unreadable"]
    if any(listing.name == text for listing in listings):  # a name that contains a bracket
        return [text]
    if matches := [run.id for run in listings] or sorted(glob.glob(os.path.expanduser(text))):
        return matches
    raise FileNotFoundError(f"No run's name and no path matches {text!r}. %runs lists the saved runs.")


def _add_trial_verdict(listing: RunListing, trial: Run) -> RunListing:
    """Use the issues of the opened `trial`, since the whole run evaluates some rules only for its newest."""
    summary = summarize_issues(trial.issues, listing.state, None)
    return replace(listing, verdict=summary["verdict"] or listing.verdict, issues=summary["issues"])


def _summarize_runs(runs: list[Run], modes: dict[str, MetricMode]) -> tuple[list[Run], list[RunListing]]:
    """Return the runs to compare and their listings. A sweep stands for all its trials, or its best one."""
    selected_runs, listings = [], []
    for run in runs:
        with run.lock_record() as (record, status):
            trial_listings = list_trial_listings(record, status, record.trials.list_trials(), modes)
            summary = summarize_run(record, status, modes)
            listing = build_listing(record.start["id"], status.state, summary, name=status.name)
        if trial_listings and len(runs) == 1:
            trials = run.trials[: len(trial_listings)]
            return trials, list(map(_add_trial_verdict, trial_listings, trials))
        if trial_listings:
            index = next(iter(rank_listings(trial_listings, select_ranking_metric(trial_listings))), -1)
            run = run.trials[index]
            listing = replace(trial_listings[index], id=listing.id, name=f"{listing.name}, {run.name}")
            listing = _add_trial_verdict(listing, run)
        selected_runs.append(run)
        listings.append(listing)
    totals = Counter(listing.name for listing in listings)
    counts = Counter[str | None]()
    for index, listing in enumerate(listings):
        if totals[listing.name] > 1:
            counts[listing.name] += 1
            listings[index] = replace(listing, name=f"{listing.name} ({counts[listing.name]})")
    return selected_runs, listings


def compare(
    *runs: RunReference | Iterable[RunReference],
    metric: str | None = None,
    mode: MetricMode | None = None,
    loss: str | None = None,
) -> RunComparison:
    """Compare the hyperparameters, metrics and speed of runs, and rank them.

    Args:
        *runs: Two or more runs, or one that has several trials. Each is a run, a path, ID or name for
            `load_run`, a pattern such as "lr-*", or a list of these, such as the result of `list_runs`.
        metric: The metric whose best value ranks the runs. Defaults to Optuna's objective, the validation
            loss or another validation metric, or else "loss", the final training loss.
        mode: Whether the "min" or the "max" of `metric` is best. By default it is inferred from the name.
        loss: For other tools' logs, the column that is the training loss.

    Returns:
        The comparison. For two runs, it also has each difference `b - a` with a 99% confidence interval.

    Raises:
        FileNotFoundError: No run matches a name or pattern.
        RunFileError: A run's file cannot be read.
        TypeError: An argument has none of the accepted types.
        ValueError: There are fewer than two runs, no run has `metric`, or `mode` is invalid or needed.
    """
    if mode not in (None, "min", "max") or (mode and not metric):
        raise ValueError(f'mode must be "min" or "max", and requires metric, got {mode!r}.')
    selected_runs, listings = _summarize_runs(
        resolve_runs(runs, loss), {metric: mode} if metric and mode else {}
    )
    if len(selected_runs) < 2:
        raise ValueError(
            f"A comparison needs two or more runs, or one with several trials, got {len(selected_runs)}."
        )
    if metric and not rank_listings(listings, metric):
        names = dict.fromkeys([*(name for listing in listings for name in listing.best), LOSS])
        raise ValueError(
            f"No run has a best value of {metric!r}; choose from {', '.join(list(names)[:20])}. For a metric "
            'whose name does not show whether lower is better, also set the mode to "min" or "max".'
        )
    table = RunList(listings)
    table.metric = metric = metric or select_ranking_metric(listings)
    if len(selected_runs) > 2:
        return RunComparison(selected_runs, table, metric)
    return RunComparison(selected_runs, table, metric, *compute_changes(selected_runs))
