"""Renders a run or a comparison as a single interactive HTML page that works offline."""

from __future__ import annotations

from base64 import b64encode
from functools import partial

from wincore_nb.diagnostics import Run, RunComparison
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.views.assets import load_macros, read_dashboard_script, read_gzipped_plotly
from wincore_nb.views.comparison_dashboard import build_comparison_dashboard
from wincore_nb.views.dashboard import EXPANDED_POINTS, build_dashboard
from wincore_nb.views.html import render_final_dashboard
from wincore_nb.views.zoom_tiles import render_embedded_tiles

_REPORT_POINTS = 2048


def render_report(run: Run | RunComparison) -> str:
    """Render `run` as a complete HTML document, with plotly.js embedded."""
    plotly_base64 = b64encode(read_gzipped_plotly()).decode()
    if isinstance(run, RunComparison):
        title = f"Comparison of {len(run.runs):,} runs"
        build = partial(build_comparison_dashboard, run)
    else:
        title, build = run.name, partial(build_dashboard, run)
    dashboard = build(_REPORT_POINTS)
    body = render_final_dashboard(dashboard, build(EXPANDED_POINTS), "report")
    page = load_macros("components.html").render_page(
        sanitize_text(title, 80),
        body + render_embedded_tiles(dashboard),
        plotly_base64,
        read_dashboard_script(),
    )
    return str(page)
