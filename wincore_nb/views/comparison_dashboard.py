"""Builds the dashboard of a comparison of runs."""

from __future__ import annotations

import numpy as np

from wincore_nb.diagnostics import RunComparison
from wincore_nb.diagnostics.runs.run import TrialRun
from wincore_nb.diagnostics.runs.run_changes import CHANGES_HEADER
from wincore_nb.diagnostics.runs.run_summary import rank_listings
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.results.result import Table
from wincore_nb.views.assets import load_macros
from wincore_nb.views.dashboard import Dashboard
from wincore_nb.views.overlay_panels import (
    ChartedRun,
    build_overlay_panels,
    build_run_traces,
    get_run_color,
    select_charted_runs,
)
from wincore_nb.views.sweep_views import build_legend_labels, render_ranked_runs

_MAX_METRIC_CHARTS = 24


def build_comparison_dashboard(comparison: RunComparison, points: int) -> Dashboard:
    """Overlay the charts of the runs, above their ranked table and, for two runs, their differences."""
    listings, is_pair = comparison.table, len(comparison.runs) == 2
    names = [sanitize_text(listing.name or listing.id, 60) for listing in listings]
    charted = select_charted_runs(len(listings), rank_listings(listings, comparison.metric))
    labels = build_legend_labels(names, listings)
    traces_by_run = []
    for index, is_labeled in charted.items():
        with comparison.runs[index].lock_record() as (record, _), np.errstate(all="ignore"):
            steps = next(iter(record.get_current_optimizers()), None)
            run = ChartedRun(
                labels[index] * is_labeled, get_run_color(index), steps, record.tables["metrics"]
            )
            memory_column = "vram_bytes" if record.facts.get("gpus") else "ram_bytes"
            columns = ["loss", "grad_norm", "step_s", memory_column] if is_pair else ["loss"]
            traces_by_run.append(build_run_traces(run, points // min(len(charted), 8), columns))
    macros = load_macros("comparison.html")
    body = render_ranked_runs(listings, comparison.metric, len(listings))
    if rows := [change.format_cells() for change in comparison.changes.values()]:
        body += str(macros.render_heading("Change from A to B"))
        body += str(load_macros("components.html").render_table(Table(CHANGES_HEADER, rows)))
    noun = "trials" if all(isinstance(run, TrialRun) for run in comparison.runs) else "runs"
    header = macros.render_header(
        f"{len(listings):,} {noun}", names if is_pair else (), comparison.format_summary()
    )
    panels = build_overlay_panels(traces_by_run, comparison.metric, _MAX_METRIC_CHARTS)
    return Dashboard(str(header), panels, {noun.capitalize(): body}, body, comparison.__repr__)
