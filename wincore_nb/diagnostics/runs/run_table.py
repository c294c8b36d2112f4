"""The table of several runs or trials, with the hyperparameters that differ and the best metric."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import fields
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from wincore_nb.diagnostics.runs.run_summary import LOSS, OBJECTIVE, BestValue, RunListing, rank_listings
from wincore_nb.results.formatting import DASH, format_duration, format_list, format_number, sanitize_text
from wincore_nb.results.result import Cell, Table

if TYPE_CHECKING:
    import pandas as pd

MAX_CONFIG_COLUMNS = 6
_MAX_NAMED_SETTINGS = 2  # after a trial's name in a sentence
# These follow from other settings or from the machine, so their columns come last.
_SECONDARY_PREFIXES = ("model.trainable", "seed", "version.", "git.", "device")
_TRIAL_NAME = re.compile(r"\btrial \d+$")


def find_differences(listings: Sequence[RunListing]) -> dict[str, list[Any]]:
    """Return each run's value, or None, for each hyperparameter that differs, the most informative first."""
    configs = [listing.config for listing in listings if listing.config]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    differing.sort(key=lambda key: (key.startswith(_SECONDARY_PREFIXES), sum(key not in c for c in configs)))
    return {key: [listing.config.get(key) for listing in listings] for key in differing}


def select_config_columns(listings: Sequence[RunListing]) -> dict[str, list[Any]]:
    """Return `find_differences` without the keys that follow from another.

    "optimizer.lr" may repeat "lr", and a constant "optimizer.betas" is only missing from other optimizers.
    """
    differences = find_differences(listings)
    columns = dict[tuple[Any, ...], str]()
    for key, values in differences.items():
        follows_class = f"{key.partition('.')[0]}.name" in differences.keys() - {key}
        if not (follows_class and len(set(values) - {None}) == 1):
            columns.setdefault(tuple(values), key)
    return {key: list(values) for values, key in columns.items()}


def format_config_value(value: object) -> str:
    if value is None:
        return DASH
    return f"{value:.4g}" if isinstance(value, float) else sanitize_text(str(value), 24)


def describe_metric(metric: str) -> str:
    """Return the noun phrase for the figure by which `metric` ranks a run."""
    return {LOSS: "final loss", OBJECTIVE: OBJECTIVE}.get(metric) or f"best {sanitize_text(metric, 40)}"


def format_best(best: BestValue | None) -> str:
    if best is None:
        return DASH
    if best.epoch is not None:
        return f"{best.value:.4g} (epoch {best.epoch:.4g})"
    return f"{best.value:.4g}" + ("" if best.step is None else f" (step {best.step:,})")


def _format_verdict(listing: RunListing) -> Cell:
    verdict = listing.verdict or DASH
    if "crashed" in verdict or "nan" in verdict:
        return Cell(verdict, level="critical")
    return Cell(verdict, level="warning" if listing.verdict and listing.issues else None)


def _format_state(listing: RunListing) -> str:
    state = "did not finish" if listing.state == "unfinished" else listing.state
    return f"{state}, {listing.trials:,} trials" if listing.trials else state


def build_run_table(listings: Sequence[RunListing], metric: str, is_ranked: bool = False) -> Table:
    """Build a table with a row for each listing, without the columns that are empty.

    Args:
        listings: The runs.
        metric: The metric whose best value is shown.
        is_ranked: Whether to put the best run first and to omit the start times and IDs.
    """
    ranking = rank_listings(listings, metric) if is_ranked else []
    configs = list(select_config_columns(listings).items())[:MAX_CONFIG_COLUMNS]
    columns: list[tuple[str, Sequence[str | Cell]]] = [
        ("Name", [sanitize_text(run.name or DASH, 80) for run in listings]),
        *((sanitize_text(key, 32), [format_config_value(v) for v in values]) for key, values in configs),
    ]
    if metric != LOSS:
        title = describe_metric(metric)
        columns.append((title[0].upper() + title[1:], [format_best(r.find_best(metric)) for r in listings]))
    columns += [
        ("Loss", [format_number(run.loss) for run in listings]),
        ("Verdict", [_format_verdict(run) for run in listings]),
        ("State", [_format_state(run) for run in listings]),
        ("Steps", [DASH if run.steps is None else f"{run.steps:,}" for run in listings]),
        ("Step time", [format_duration(run.step_s) for run in listings]),
    ]
    if not is_ranked:
        columns += [
            ("Issues", [format_number(run.issues) for run in listings]),
            ("Started", [f"{run.started:%Y-%m-%d %H:%M}" if run.started else DASH for run in listings]),
            ("Id", [run.id for run in listings]),
        ]
    columns = [(title, cells) for title, cells in columns if set(cells) - {DASH, Cell(DASH)}]
    order = dict.fromkeys([*ranking, *range(len(listings))])
    return Table([title for title, _ in columns], [[cells[i] for _, cells in columns] for i in order])


def describe_omitted_columns(listings: Sequence[RunListing]) -> list[str]:
    """Return a note that names the differences for which the table has no room, or []."""
    omitted = list(select_config_columns(listings))[MAX_CONFIG_COLUMNS:]
    return [f"The runs also differ in the {format_list('setting', omitted)}."] if omitted else []


def _describe_run(listing: RunListing, keys: Sequence[str]) -> str:
    """Return the name of `listing`. A trial has only a number, so its values of `keys` follow."""
    name = sanitize_text(listing.name or listing.id, 60)
    settings = [f"{sanitize_text(key, 32)} {format_config_value(listing.config.get(key))}" for key in keys]
    return f"{name} ({', '.join(settings)})" if settings and _TRIAL_NAME.search(name) else name


def describe_ranking(listings: Sequence[RunListing], metric: str) -> str:
    """Name the winner and the runner-up. For folds or seeds of one configuration, also give the spread."""
    ranked = [
        (run, best)
        for i in rank_listings(listings, metric)
        if (best := (run := listings[i]).find_best(metric))
    ]
    if len(ranked) < 2:
        return f"Fewer than two runs have a {describe_metric(metric)}, so none is ranked first."
    (winner, best), (runner_up, second_best) = ranked[:2]
    keys = list(select_config_columns(listings))
    names = [
        _describe_run(run, keys if len(keys) <= _MAX_NAMED_SETTINGS else []) for run in (winner, runner_up)
    ]
    if best.value == second_best.value:
        text = f"{names[0]} and {names[1]} tie on {describe_metric(metric)}, at {best.value:.4g}."
    else:
        text = (
            f"{names[0]} wins on {describe_metric(metric)}, with {format_best(best)}; "
            f"next is {names[1]}, with {second_best.value:.4g}."
        )
    if len(ranked) > 2 and winner.config and find_differences(listings).keys() <= {"seed"}:
        values = [best.value for _, best in ranked]
        text += (
            f" No recorded hyperparameter differs: the mean of the {len(values):,} is {fmean(values):.4g}, "
            f"with a standard deviation of {stdev(values):.2g}."
        )
    return text


def build_run_frame(listings: Sequence[RunListing]) -> pd.DataFrame:
    """Return a row per listing: its fields, the hyperparameters that differ, and "best_METRIC" columns."""
    import pandas as pd

    names = [field.name for field in fields(RunListing) if field.name not in ("config", "best")]
    columns = {name: [getattr(run, name) for run in listings] for name in names}
    columns |= {f"config.{k}" if k in names else k: v for k, v in find_differences(listings).items()}
    for metric in dict.fromkeys(name for run in listings for name in run.best):
        columns[f"best_{metric}"] = [
            run.best[metric].value if metric in run.best else None for run in listings
        ]
    return pd.DataFrame(columns)
