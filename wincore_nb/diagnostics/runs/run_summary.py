"""The figures by which runs and trials are listed, filtered and ranked. A run's end event stores them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from math import ceil, isfinite
from typing import Any, NamedTuple

from wincore_nb.diagnostics.issue import SPEED_CODES, Issue, sort_root_causes
from wincore_nb.diagnostics.runs.status import Status
from wincore_nb.record import DownsampledSeries, Record
from wincore_nb.record.metric_extremes import MetricExtremes
from wincore_nb.record.metric_names import (
    MetricMode,
    find_primary_metric,
    find_validation_loss,
    infer_mode,
    is_validation_metric,
)
from wincore_nb.record.run_config import flatten_config, get_config
from wincore_nb.record.trials import Trial
from wincore_nb.results.formatting import nan_to_none

OBJECTIVE = "objective"  # the value that a trial returned to Optuna
LOSS = "loss"  # the smoothed final training loss
_VALIDATION_LOSS_ALIAS = re.compile(r"(loss.)?(val|valid|validation|eval|dev)(?(1)|.loss)", re.IGNORECASE)
_MAX_STORED_METRICS = 32
_MAX_STORED_CONFIG_KEYS = 256
_MIN_SMOOTHED_STEPS, _MAX_SMOOTHED_STEPS = 10, 200


class BestValue(NamedTuple):
    """The best `value` of a metric, whether that is its "min" or "max", and where it occurred if known."""

    value: float
    mode: MetricMode
    step: int | None = None
    epoch: float | None = None


@dataclass(frozen=True)
class RunListing:
    """One row of a `RunList`. A field is None if it is unknown.

    Attributes:
        loss: The mean training loss over the last tenth of the steps, but at most 200. It is NaN or infinite
            if the last loss was.
        verdict: "crashed", or the code of the worst correctness issue, or else the bottleneck.
        issues: The number of warnings and critical issues.
        trials: The number of trials of a sweep. `loss`, `config` and `best` are then those of its best trial.
        config: The hyperparameters, with nested keys joined by dots.
        best: The best value of each metric for which lower or higher is known to be better.
    """

    id: str
    state: str
    name: str | None = None
    started: datetime | None = None
    seconds: float | None = None
    steps: int | None = None
    loss: float | None = None
    step_s: float | None = None
    verdict: str | None = None
    issues: int | None = None
    trials: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    best: dict[str, BestValue] = field(default_factory=dict)

    def find_best(self, metric: str) -> BestValue | None:
        """Return the best value of `metric`. Any name of the validation loss finds this run's name for it."""
        if metric == LOSS:
            return BestValue(self.loss, "min") if self.loss is not None and isfinite(self.loss) else None
        if metric not in self.best and _VALIDATION_LOSS_ALIAS.fullmatch(metric):
            metric = find_validation_loss(self.best) or metric
        return self.best.get(metric)


def select_ranking_metric(listings: Sequence[RunListing]) -> str:
    """Return the metric by which to rank: Optuna's objective, a validation metric, or the training loss."""
    names = dict.fromkeys(name for listing in listings for name in listing.best)
    shared_names = [name for name in names if all(run.find_best(name) for run in listings if run.best)]
    # A trial that is pruned or still running has no objective, and should not decide the metric.
    completed = [run for run in listings if run.best and run.state == "finished"]
    if OBJECTIVE in names and all(OBJECTIVE in run.best for run in completed):
        return OBJECTIVE
    return find_primary_metric(shared_names) or find_primary_metric(names) or LOSS


def rank_listings(listings: Sequence[RunListing], metric: str) -> list[int]:
    """Return the indices of the listings that have `metric`, best first."""
    values = {index: best for index, run in enumerate(listings) if (best := run.find_best(metric))}
    return sorted(values, key=lambda i: values[i].value if values[i].mode == "min" else -values[i].value)


def build_listing(run_id: str, state: str, summary: Mapping[str, Any], **fields: Any) -> RunListing:
    """Convert the result of `summarize_run` to a listing. The summary of an older file has fewer keys."""
    loss = None if summary.get("loss") is None else float(summary["loss"])
    verdict = summary.get("verdict")
    if not summary.get("has_problem"):
        if state in ("failed", "unfinished"):
            verdict = "crashed"
        elif loss is not None and not isfinite(loss):
            verdict = "loss_nan_or_inf"
    return RunListing(
        id=run_id,
        state=state,
        loss=loss,
        verdict=verdict,
        config=summary.get("config", {}),
        best={name: BestValue(*values) for name, values in summary.get("best", {}).items()},
        **{key: summary.get(key) for key in ("steps", "step_s", "issues", "trials")},
        **fields,
    )


def summarize_run(
    record: Record, status: Status, modes: Mapping[str, MetricMode] | None = None
) -> dict[str, Any]:
    """Return the JSON form of a run's listing. `modes` replaces the modes inferred from metrics' names."""
    summary = {
        "steps": status.steps,
        "step_s": status.step_s,
        **summarize_issues(status.issues, status.state, status.bottleneck.verdict),
    }
    if trials := record.trials.list_trials():
        listings = list_trial_listings(record, status, trials, modes)
        index = next(iter(rank_listings(listings, select_ranking_metric(listings))), -1)
        return summary | _summarize_trial(record, trials[index], modes) | {"trials": len(trials)}
    primary = next(iter(record.get_current_optimizers()), None)
    return summary | _summarize_training(primary, get_config(record), record.metric_extremes, modes)


def list_trial_listings(
    record: Record, status: Status, trials: Sequence[Trial], modes: Mapping[str, MetricMode] | None = None
) -> list[RunListing]:
    """Return a listing for each of the `trials` of a run."""
    listings = []
    for trial in trials:
        state = get_trial_state(trial, trials, status.state)
        issues = [
            issue
            for issue in status.issues
            if issue.data.get("optimizer") in trial.optimizers or issue.data.get("trial") == trial.name
        ]
        summary = _summarize_trial(record, trial, modes) | summarize_issues(issues, state, None)
        if series := get_trial_steps(record, trial):
            step_s = nan_to_none(series.get_recent_bucket(max(1, series.row_count - 2)).mean("step_s")[0])
            is_imported = status.state == "imported"  # a log may have a row only every few steps
            summary |= {"steps": int(series.get_last("step")) if is_imported else series.row_count}
            summary |= {"step_s": step_s}
        listings.append(build_listing(trial.name, state, summary, name=trial.name))
    return listings


def get_trial_state(trial: Trial, trials: Sequence[Trial], run_state: str) -> str:
    """Return Optuna's state, or else "finished" for every trial but the last, which has the run's state."""
    has_run_state = trial is trials[-1] or run_state == "imported"
    return trial.state or (run_state if has_run_state else "finished")


def get_trial_steps(record: Record, trial: Trial) -> DownsampledSeries | None:
    """Return the steps of the first optimizer of `trial`, or None if none has been read yet."""
    return record.tables["steps"].get(trial.optimizers[0])


def _summarize_trial(record: Record, trial: Trial, modes: Mapping[str, MetricMode] | None) -> dict[str, Any]:
    config = {**trial.config, **get_config(record, trial.optimizers[0]), **trial.config}
    extremes = {name: metric.extremes for name, metric in trial.metrics.items()}
    summary = _summarize_training(get_trial_steps(record, trial), config, extremes, modes)
    if trial.objective:
        summary["best"] = {OBJECTIVE: [trial.objective["value"], trial.objective["mode"]], **summary["best"]}
    return summary


def summarize_issues(issues: Iterable[Issue], state: str, bottleneck: str | None) -> dict[str, Any]:
    """Return the issue count and the verdict, which is `bottleneck` if no correctness issue was found."""
    problems = [issue for issue in sort_root_causes(issues) if issue.severity != "info"]
    code = next((issue.code for issue in problems if issue.code not in SPEED_CODES), None)
    verdict = f"crashed, {code}" if code and state in ("failed", "unfinished") else code
    return {"verdict": verdict or bottleneck, "has_problem": bool(code), "issues": len(problems)}


def _summarize_training(
    steps: DownsampledSeries | None,
    config: Mapping[str, Any],
    extremes: Mapping[str, MetricExtremes],
    modes: Mapping[str, MetricMode] | None,
) -> dict[str, Any]:
    modes = modes or {}
    best: dict[str, list[Any]] = {}
    for name in sorted(extremes, key=lambda name: (name not in modes, not is_validation_metric(name))):
        mode = modes.get(name) or infer_mode(name)
        if mode and len(best) < _MAX_STORED_METRICS and (point := extremes[name].get_best(mode)):
            epoch = point.epoch if extremes[name].last.is_past_first_epoch else None
            best[name] = [point.value, mode, point.step, epoch]
    loss = None if steps is None else compute_final_loss(steps)
    return {
        "loss": None if loss is None else repr(loss),  # JSON has no NaN
        "config": dict(list(_flatten_config(config).items())[:_MAX_STORED_CONFIG_KEYS]),
        "best": best,
    }


def count_smoothed_steps(step_count: int) -> int:
    """Return the number of last steps whose mean is the final loss."""
    return min(_MAX_SMOOTHED_STEPS, max(step_count // 10, min(_MIN_SMOOTHED_STEPS, ceil(step_count / 2))))


def compute_final_loss(steps: DownsampledSeries) -> float | None:
    if steps.get_last("loss_nonfinite"):
        return steps.get_last("loss")
    return nan_to_none(steps.get_recent_bucket(count_smoothed_steps(steps.row_count)).mean("loss")[0])


def _flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Join nested keys with dots, and convert containers to text, so that every value is hashable."""
    return {
        key: json.dumps(value)[:200] if isinstance(value, list | tuple | dict) else value
        for key, value in flatten_config(config).items()
    }
