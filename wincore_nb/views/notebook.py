"""Displays a live dashboard in a notebook cell, and replaces it with static HTML at the end."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from wincore_nb.views import frontend
from wincore_nb.views.cell_outputs import CellOutputs
from wincore_nb.views.dashboard import EXPANDED_POINTS, FINAL_POINTS, LIVE_POINTS, Dashboard
from wincore_nb.views.html import render_final_dashboard, render_static_dashboard

if TYPE_CHECKING:
    from wincore_nb.views.widgets import LiveDashboardWidget

_STATIC_INTERVAL_S = 1.5
# The hidden static HTML is seen only in a saved notebook. Its interval grows with the age of the view.
_MIN_HIDDEN_INTERVAL_S, _MAX_HIDDEN_INTERVAL_S = 15.0, 60.0
_DOCK_TIMEOUT_S = 1.5
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


class NotebookView:
    """A live dashboard with two outputs: a widget, and static HTML that the widget hides once it has drawn.

    The static HTML is the fallback where widgets do not work, and in a notebook saved during the run.

    Args:
        build_dashboard: Builds the current dashboard for a given number of points per chart.
        on_stop: Called by the Stop button. None omits that button.
        on_pause: Called with True by the Pause button and False by Resume. None omits that button.
    """

    def __init__(
        self,
        build_dashboard: Callable[[int], Dashboard],
        on_stop: Callable[[], None] | None,
        on_pause: Callable[[bool], None] | None = None,
    ) -> None:
        self._build_dashboard = build_dashboard
        self._token = secrets.token_hex(6)
        self._page_id = frontend.get_page_id()
        self._widget: LiveDashboardWidget | None = None
        self._created_s, self._last_static_update_s = monotonic(), 0.0
        dashboard = build_dashboard(LIVE_POINTS)
        if self._page_id and (widgets := frontend.import_widgets()):
            widgets.connect_page(self._page_id)
            self._widget = widgets.LiveDashboardWidget(
                self._token, dashboard, on_stop, on_pause, self._send_all_tabs
            )
        self._outputs = CellOutputs(self._handle_clear)
        self._show_outputs(dashboard)

    def _send_all_tabs(self) -> None:
        if self._widget:
            self._widget.update_dashboard(self._build_dashboard(EXPANDED_POINTS))

    def _handle_clear(self) -> None:
        if self._widget:
            self._widget.is_cleared = True

    def _show_outputs(self, dashboard: Dashboard) -> None:
        """Update the static HTML, and display each output that the cell lacks."""
        bundles: dict[str, dict[str, Any]] = {}
        if self._widget and not self._outputs.is_shown("widget"):
            view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
            bundles["widget"] = {_WIDGET_MIME_TYPE: view, "text/plain": ""}
        bundles["static"] = {
            "text/html": render_static_dashboard(dashboard, self._token),
            "text/plain": dashboard.format_text(),
        }
        self._outputs.show(bundles)

    def _is_static_due(self) -> bool:
        widget, now_s = self._widget, monotonic()
        if cleared_at_s := self._outputs.cleared_at_s:
            return not widget or (not widget.is_docked and now_s - cleared_at_s > _DOCK_TIMEOUT_S)
        interval_s = _STATIC_INTERVAL_S
        if widget and widget.has_drawn:
            age_s = self._last_static_update_s - self._created_s
            interval_s = min(max(age_s, _MIN_HIDDEN_INTERVAL_S), _MAX_HIDDEN_INTERVAL_S)
        return now_s - self._last_static_update_s > interval_s

    def _serve_zoom_requests(self, dashboard: Dashboard) -> None:
        if dashboard.get_step_index and self._page_id:
            frontend.import_widgets().serve_zoom_requests(
                self._page_id, self._token, dashboard.get_step_index()
            )

    def refresh(self) -> None:
        """Send a new frame to the widget, and update the static HTML if its interval has elapsed."""
        widget, is_static_due = self._widget, self._is_static_due()
        if not (widget or is_static_due):
            return
        # The other tabs need a larger frame. Until the page has reported, its selected tab is unknown.
        is_compact = widget and widget.has_drawn and not (widget.has_opened_tab or is_static_due)
        dashboard = self._build_dashboard(LIVE_POINTS if is_compact else EXPANDED_POINTS)
        if widget:
            widget.update_dashboard(dashboard)
            self._serve_zoom_requests(dashboard)
        if is_static_due:
            self._last_static_update_s = monotonic() if dashboard.panels else 0.0
            self._show_outputs(dashboard)
            if widget and not widget.has_drawn:
                widget.request_draw_report()

    def close(self) -> None:
        """Replace both outputs with the final HTML, so that the saved notebook has no widget state."""
        frame = None
        try:
            dashboard = self._build_dashboard(FINAL_POINTS)
            frame = dashboard.encode_frame()
            html = render_final_dashboard(dashboard, self._build_dashboard(EXPANDED_POINTS), self._token)
            self._outputs.show({"static": {"text/html": html, "text/plain": dashboard.format_text()}})
            if self._widget:
                self._serve_zoom_requests(dashboard)
        finally:
            self._outputs.close()
            if self._widget:
                if self._outputs.is_shown("widget"):
                    self._outputs.show({"widget": {"text/plain": ""}})
                self._widget.show_final_frame(frame)
