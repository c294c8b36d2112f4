"""Renders runs and results as self-contained HTML, which displays without a kernel."""

from __future__ import annotations

import secrets
from base64 import b64encode
from collections.abc import Callable
from datetime import datetime
from functools import partial

import numpy as np

from wincore_nb.diagnostics import BottleneckReport, Run, RunComparison
from wincore_nb.results.gantt import GanttChart
from wincore_nb.results.result import Result
from wincore_nb.views import frontend, result_views
from wincore_nb.views.assets import load_macros, read_static_file
from wincore_nb.views.comparison_dashboard import build_comparison_dashboard
from wincore_nb.views.dashboard import EXPANDED_POINTS, FINAL_POINTS, Dashboard, build_dashboard
from wincore_nb.views.panel import Axis, Panel
from wincore_nb.views.svg import render_svg


def _render_card(body: str, css_class: str = "") -> str:
    """Wrap the HTML `body` in the bordered container, together with its style sheet."""
    return str(
        load_macros("components.html").render_card(read_static_file("components.css"), body, css_class)
    )


def _encode_image(svg: str) -> str:
    return b64encode(svg.encode()).decode()


def _render_static_body(dashboard: Dashboard, panels: list[Panel]) -> str:
    """Render `dashboard` with images of those `panels` that are in the main grid or the Metrics tab."""
    images = [
        (panel, _encode_image(render_svg(panel, epoch_scale=dashboard.epoch_scale)))
        for panel in sorted(panels, key=lambda panel: panel.tab is not None)
        if panel.tab in (None, "Metrics")
    ]
    taken_at = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return str(load_macros("components.html").render_static_dashboard(dashboard, images, taken_at))


def render_static_dashboard(dashboard: Dashboard, token: str) -> str:
    """Render a live `dashboard` as text and SVG images, which the widget with the same `token` hides."""
    return _render_card(_render_static_body(dashboard, dashboard.panels), f"wc-snapshot wc-static-{token}")


def render_final_dashboard(dashboard: Dashboard, preview: Dashboard, token: str) -> str:
    """Render `dashboard` with static images of `preview`, which become interactive if the page has plotly."""
    body = _render_static_body(dashboard, preview.panels)
    frame = b64encode(dashboard.encode_frame()).decode()
    return str(
        load_macros("components.html").render_interactive_dashboard(
            read_static_file("components.css"), body, token, frame
        )
    )


def render_interactive_dashboard(build_at_resolution: Callable[[int], Dashboard], points: int) -> str:
    """Render a final dashboard. In a notebook, also send plotly to the page and serve its zoom requests.

    Args:
        build_at_resolution: Builds the dashboard for a given number of points per chart.
        points: The number of points in the interactive charts. The static images use `EXPANDED_POINTS`.
    """
    dashboard = build_at_resolution(points)
    token = secrets.token_hex(6)
    if (page_id := frontend.get_page_id()) and (widgets := frontend.import_widgets()):
        widgets.connect_page(page_id)
        if dashboard.get_step_index:
            widgets.serve_zoom_requests(page_id, token, dashboard.get_step_index())
    return render_final_dashboard(dashboard, build_at_resolution(EXPANDED_POINTS), token)


def render_run(run: Run) -> str:
    return render_interactive_dashboard(partial(build_dashboard, run), FINAL_POINTS)


def render_comparison(comparison: RunComparison) -> str:
    return render_interactive_dashboard(partial(build_comparison_dashboard, comparison), FINAL_POINTS)


def render_result(result: Result) -> str:
    """Render the `ResultView` of `result`."""
    view = result.build_view()
    images = [
        (panel, _encode_image(render_svg(panel)))
        for panel in map(result_views.build_curve_panel, view.curves)
    ]
    plots = [(plot, panel) for plot in view.plots if (panel := result_views.build_plot_panel(plot)).traces]
    for plot, panel in plots:
        svg = render_svg(panel, Axis(plot.x_label, plot.log_x), wide=len(plots) == 1)
        images.append((panel, _encode_image(svg)))
    bars = list(map(result_views.compute_bar_segments, view.stacked_bars))
    gantt_charts = [(chart, _count_zoom_slots(chart)) for chart in view.gantt_charts]
    return _render_card(str(load_macros("components.html").render_result(view, bars, images, gantt_charts)))


def _count_zoom_slots(chart: GanttChart) -> float:
    """Return how many of the shortest labelled blocks would fill the axis of the zoomed `chart`.

    The blocks that make up the shortest tenth of the busy time need no label, so that a small layer does not
    stretch the others over many screens.
    """
    durations = np.sort([block.end - block.start for _, blocks in chart.lanes for block in blocks])
    duration = durations[np.searchsorted(np.cumsum(durations), 0.1 * durations.sum())]
    return chart.span / (float(duration) or chart.span)


def render_bottleneck(report: BottleneckReport) -> str:
    return _render_card(result_views.render_bottleneck_body(report))
