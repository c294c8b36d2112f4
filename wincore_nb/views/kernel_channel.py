"""Receives the page's messages while a cell is running, when ipykernel would queue them behind it.

ipykernel 7 reads shell messages on a thread that cells never block. While a live view is open, this module
replaces that thread's callback, and passes on every message that it does not handle.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from wincore_nb.views.frontend import get_kernel

type EventHandler = Callable[[dict[str, Any]], None]

_WIDGET_CONTROL_TARGET = "jupyter.widget.control"

_handlers_by_comm: WeakKeyDictionary[Any, EventHandler] = WeakKeyDictionary()
_connection_callbacks: list[Callable[[], None]] = []
_lock = threading.Lock()


def register_event_handler(widget: Any, handler: EventHandler) -> None:
    """Call `handler` with the content of each custom message of `widget` and its `buffers`, on any thread.

    While a cell runs, messages arrive only between `start_listening` and `stop_listening`.
    """
    widget.on_msg(lambda _, content, buffers: handler(content | {"buffers": buffers}))
    _handlers_by_comm[widget.comm] = handler


def close_widget(widget: Any) -> None:
    """Unregister the event handler of `widget`, and close it with its layout, which is a separate widget."""
    if widget.comm is not None:
        _handlers_by_comm.pop(widget.comm, None)
        widget.layout.close()
        widget.close()


def start_listening(on_connection: Callable[[], None]) -> bool:
    """Handle messages during cells, and call `on_connection` when a page connects to the kernel.

    Returns:
        Whether the kernel supports this.
    """
    kernel = get_kernel()
    if not (getattr(kernel, "shell_channel_thread", None) and hasattr(kernel, "shell_channel_thread_main")):
        return False
    with _lock:
        _connection_callbacks.append(on_connection)
        _set_shell_callback(kernel, partial(_receive_message, kernel))
    return True


def stop_listening(on_connection: Callable[[], None]) -> None:
    """Undo the `start_listening` call that received `on_connection`. This is idempotent."""
    with _lock:
        if on_connection in _connection_callbacks:
            _connection_callbacks.remove(on_connection)
            if not _connection_callbacks and (kernel := get_kernel()):
                _set_shell_callback(kernel, kernel.shell_channel_thread_main)


def _set_shell_callback(kernel: Any, callback: Callable[[list[Any]], Any]) -> None:
    stream = kernel.shell_stream
    stream.io_loop.add_callback(stream.on_recv, callback, copy=False)  # the stream is not thread-safe


def _receive_message(kernel: Any, frames: list[Any]) -> Any:
    try:
        if _handle_message(kernel, frames):
            return None
    except Exception:  # the kernel must receive the message whatever happens here
        logging.getLogger("wincore_nb").debug("Handling a shell message failed.", exc_info=True)
    return kernel.shell_channel_thread_main(frames)


def _handle_message(kernel: Any, frames: list[Any]) -> bool:
    """Handle a widget event or a connecting page's request, and return whether `frames` was one."""
    session = kernel.session
    identities, message_frames = session.feed_identities(frames, copy=False)
    message = session.deserialize(message_frames, content=False, copy=False)  # verifies the signature
    if message["msg_type"] in ("comm_open", "comm_msg", "comm_close"):
        message["content"] = session.unpack(message["content"])
        return _handle_widget_event(kernel, message) or _handle_restore_request(kernel, message)
    if message["msg_type"] != "kernel_info_request":
        return False
    for callback in list(_connection_callbacks):
        callback()
    if kernel.shell.displayhook.exec_result is None:  # no cell is running, so the kernel replies at once
        return False
    # A reloaded JupyterLab holds back its other messages until it has this reply and the status after it.
    reply = {"status": "ok", **kernel.kernel_info}
    session.send(kernel.shell_stream, "kernel_info_reply", reply, message, identities)
    session.send(kernel.iopub_socket, "status", {"execution_state": "idle"}, message)
    return True


def _handle_widget_event(kernel: Any, message: dict[str, Any]) -> bool:
    comm = kernel.comm_manager.comms.get(message["content"]["comm_id"])
    data = message["content"]["data"]
    if comm not in _handlers_by_comm or data.get("method") != "custom":
        return False
    _handlers_by_comm[comm](data["content"] | {"buffers": message["buffers"]})
    return True


def _handle_restore_request(kernel: Any, message: dict[str, Any]) -> bool:
    """Handle a message of the comm through which a reloaded page requests the state of all widgets."""
    manager, content = kernel.comm_manager, message["content"]
    comm = manager.comms.get(content["comm_id"])
    if (comm.target_name if comm else content.get("target_name")) != _WIDGET_CONTROL_TARGET:
        return False
    if message["msg_type"] == "comm_msg":
        comm._msg_callback(message)  # `manager.comm_msg` would also fire IPython's events, in mid-cell
    else:
        getattr(manager, message["msg_type"])(None, None, message)
    return True
