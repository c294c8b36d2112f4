"""Builds the ranked table of several runs, and the parts of a sweep's dashboard that show its trials."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from wincore_nb.diagnostics import Status
from wincore_nb.diagnostics.runs import run_table
from wincore_nb.diagnostics.runs.run_summary import (
    RunListing,
    get_trial_steps,
    list_trial_listings,
    rank_listings,
    select_ranking_metric,
)
from wincore_nb.record import Record
from wincore_nb.views.assets import load_macros
from wincore_nb.views.overlay_panels import (
    MAX_LABEL_LENGTH,
    ChartedRun,
    build_overlay_panels,
    build_run_traces,
    get_run_color,
    select_charted_runs,
)
from wincore_nb.views.panel import Panel
from wincore_nb.views.parallel_coordinates import render_parallel_coordinates

_POINTS_PER_TABLE_ROW = 16  # a frame with few points has few rows, which bounds its size
_POINTS_PER_METRIC_CHART = 64


class SweepContent(NamedTuple):
    """A title, a sentence that names the best trial, the charts, and the trials' table and plot as HTML."""

    title: str
    summary: str
    panels: list[Panel]
    trials_html: str


def render_ranked_runs(listings: Sequence[RunListing], metric: str, max_row_count: int) -> str:
    """Render the parallel coordinates of `listings`, and their table with the best first."""
    macros = load_macros("components.html")
    table = run_table.build_run_table(listings, metric, is_ranked=True)
    notes = run_table.describe_omitted_columns(listings)
    if len(listings) > max_row_count:
        notes.append(f"Showing the best {max_row_count} of {len(listings):,}. %compare RUN lists them all.")
    table_html = macros.render_table(replace(table, rows=table.rows[:max_row_count]))
    return f"{render_parallel_coordinates(listings, metric)}{table_html}{macros.render_notes(notes)}"


def build_legend_labels(names: Sequence[str], listings: Sequence[RunListing]) -> list[str]:
    """Return `names`, each with its value if exactly one hyperparameter of `listings` differs."""
    columns = run_table.select_config_columns(listings)
    if len(columns) != 1:
        return list(names)
    ((key, values),) = columns.items()
    labels = []
    for name, value in zip(names, map(run_table.format_config_value, values), strict=True):
        label = f"{name} ({key.rpartition('.')[2]} {value})"
        labels.append(label if len(label) <= MAX_LABEL_LENGTH else name)
    return labels


def build_sweep_content(record: Record, status: Status, points: int) -> SweepContent:
    """Describe the trials of a run for which `record.trials.is_sweep` is true. Lock the record first."""
    trials = record.trials.list_trials()
    listings = list_trial_listings(record, status, trials)
    metric = select_ranking_metric(listings)
    charted = select_charted_runs(len(trials), rank_listings(listings, metric))
    labels = build_legend_labels([trial.name for trial in trials], listings)
    traces_by_run = []
    for index, is_labeled in charted.items():
        trial = trials[index]
        series = {name: trial_metric.series for name, trial_metric in trial.metrics.items()}
        run = ChartedRun(
            labels[index] * is_labeled, get_run_color(index), get_trial_steps(record, trial), series
        )
        traces_by_run.append(build_run_traces(run, points // len(charted), ["loss"], is_zoomable=True))
    return SweepContent(
        f"Sweep of {len(trials):,} trials",
        run_table.describe_ranking(listings, metric),
        build_overlay_panels(traces_by_run, metric, max(1, points // _POINTS_PER_METRIC_CHART)),
        render_ranked_runs(listings, metric, max(2, points // _POINTS_PER_TABLE_ROW)),
    )
