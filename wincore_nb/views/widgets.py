"""The widgets of a dashboard: the live card, the page's connection to the kernel, and the plotly loader."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets

from wincore_nb.views import frontend, kernel_channel
from wincore_nb.views.assets import read_dashboard_script, read_gzipped_plotly, read_static_file
from wincore_nb.views.kernel_channel import close_widget, register_event_handler

if TYPE_CHECKING:
    from wincore_nb.record.step_index import StepIndex
    from wincore_nb.views.dashboard import Dashboard

_MAX_ZOOMABLE_CARDS = 16  # an older card keeps its overview, which bounds the memory of the indices
_CELL_PREFIX_LENGTH = 500
_ZOOM_SWITCH_INTERVAL_S = 0.0002
_switch_interval_lock = threading.Lock()


@contextmanager
def _shorten_switch_interval() -> Iterator[None]:
    """Regain the GIL quickly. Each block that is read releases it, and a Python loop keeps it for 5 ms."""
    with _switch_interval_lock:
        previous_s = sys.getswitchinterval()
        sys.setswitchinterval(min(previous_s, _ZOOM_SWITCH_INTERVAL_S))
        try:
            yield
        finally:
            sys.setswitchinterval(previous_s)


class _PlotlyLoaderWidget(anywidget.AnyWidget):
    """An invisible widget that delivers gzipped plotly.js to the page."""

    _esm = read_dashboard_script() + read_static_file("loader.js")
    library = traitlets.Bytes().tag(sync=True)


class _PageWidget(anywidget.AnyWidget):
    """An invisible widget through which a page requests plotly after a reload, and detail after a zoom."""

    _esm = read_static_file("page.js")

    def __init__(self) -> None:
        super().__init__()
        self.page_ids: set[str] = set()
        self.indices: dict[str, StepIndex] = {}  # by the token of the card
        register_event_handler(self, self._handle_event)

    def _handle_event(self, event: dict[str, Any]) -> None:
        if event["event"] == "plotly_missing":
            _send_plotly()
        elif index := self.indices.get(event["token"]):
            # The calling thread also receives the kernel's other messages, so it must not wait for the disk.
            threading.Thread(
                target=self._send_tiles, args=(index, event), name="wincore-zoom", daemon=True
            ).start()

    def _send_tiles(self, index: StepIndex, request: dict[str, Any]) -> None:
        from wincore_nb.views.zoom_tiles import (
            read_range_tiles,  # loads NumPy, which `%load_ext` does not need
        )

        try:
            with _shorten_switch_interval():
                tiles = read_range_tiles(index, request["tables"], *request["range"])
        except (OSError, ValueError):  # the run was deleted, so the chart keeps its overview
            tiles = []
        self.send({"id": request["id"], "tiles": [tile.header for tile in tiles]}, [t.data for t in tiles])


_page_widget: _PageWidget | None = None


def _send_plotly() -> None:
    loader = _PlotlyLoaderWidget(library=read_gzipped_plotly())
    register_event_handler(loader, lambda event: close_widget(loader))


def connect_page(page_id: str) -> _PageWidget:
    """Send plotly.js to the page, once per `page_id`, and return the widget that serves its requests.

    The kernel pushes plotly because some kernels would not answer a request until the cell ended.
    """
    global _page_widget
    if _page_widget is None or _page_widget.comm is None:
        _page_widget = _PageWidget()
    if page_id not in _page_widget.page_ids:
        _page_widget.page_ids.add(page_id)
        _send_plotly()
    return _page_widget


def serve_zoom_requests(page_id: str, token: str, index: StepIndex) -> None:
    """Answer the zoom requests of the card with `token` from `index`."""
    indices = connect_page(page_id).indices
    indices[token] = index
    if len(indices) > _MAX_ZOOMABLE_CARDS:
        del indices[next(iter(indices))]


def disconnect_pages() -> None:
    """Close the widget that `connect_page` opened, and release the indices."""
    global _page_widget
    widget, _page_widget = _page_widget, None
    if widget:
        widget.indices.clear()
        close_widget(widget)


class LiveDashboardWidget(anywidget.AnyWidget):
    """Draws each new frame with Pause and Stop buttons, and hides the static HTML that has the same `token`.

    The buttons appear only after a message from the page has arrived, which proves that clicks will too.
    static/live.js describes how the card survives a page reload and `clear_output`.

    Attributes:
        has_drawn: Whether the page that connected last has drawn the card.
        is_docked: Whether the page shows the card outside the cell's outputs.
        has_opened_tab: Whether the user has selected a tab.
    """

    _esm = read_static_file("live.js")
    _css = read_static_file("components.css")
    token = traitlets.Unicode().tag(sync=True)
    cell_prefix = traitlets.Unicode().tag(sync=True)
    frame = traitlets.Bytes().tag(sync=True)
    buttons = traitlets.List(traitlets.Unicode()).tag(sync=True)
    is_stopping = traitlets.Bool().tag(sync=True)
    is_cleared = traitlets.Bool().tag(sync=True)

    def __init__(
        self,
        token: str,
        dashboard: Dashboard,
        on_stop: Callable[[], None] | None,
        on_pause: Callable[[bool], None] | None,
        on_tab: Callable[[], None],
    ) -> None:
        cell_prefix = frontend.get_cell_source()[:_CELL_PREFIX_LENGTH]
        super().__init__(token=token, cell_prefix=cell_prefix, frame=dashboard.encode_frame())
        self.has_drawn = self.is_docked = self.has_opened_tab = False
        self._on_stop, self._on_pause, self._on_tab = on_stop, on_pause, on_tab
        self._receives_clicks = self._can_pause = self._is_paused = False
        register_event_handler(self, self._handle_event)
        kernel_channel.start_listening(self._handle_connection)

    def _handle_connection(self) -> None:
        self.has_drawn = False

    def _handle_event(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "drawn":
                self.has_drawn = self._receives_clicks = True
                self.is_docked = event["isDocked"]
            case "tab" if not self.has_opened_tab:
                self.has_opened_tab = True
                self._on_tab()
            case "Pause" | "Resume" if self._on_pause:
                self._is_paused = event["event"] == "Pause"
                self._on_pause(self._is_paused)
            case "Stop" if self._on_stop:
                self.is_stopping = True
                self._on_stop()
        self._update_buttons()

    def _update_buttons(self) -> None:
        buttons = ["Resume" if self._is_paused else "Pause"] if self._on_pause else []
        buttons += ["Stop"] if self._on_stop else []
        self.buttons = buttons if self._receives_clicks and (self._can_pause or not self._on_pause) else []

    def update_dashboard(self, dashboard: Dashboard) -> None:
        """Send `dashboard` to the page, and update the buttons."""
        self.frame = dashboard.encode_frame()
        self._can_pause, self._is_paused = dashboard.can_pause, dashboard.is_paused
        self._update_buttons()

    def request_draw_report(self) -> None:
        """Ask every page that shows the card to report it again."""
        self.send({"event": "report"})

    def show_final_frame(self, final_frame: bytes | None) -> None:
        """Close the widget. A reloaded page receives no output updates, so it shows `final_frame` instead."""
        kernel_channel.stop_listening(self._handle_connection)
        if final_frame:
            self.send({"event": "final"}, [final_frame])
        close_widget(self)
