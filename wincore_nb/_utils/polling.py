"""Waits for a condition that sends no notification, such as a file that another process writes."""

from __future__ import annotations

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], bool], timeout_s: float, poll_interval_s: float = 0.02) -> bool:
    """Poll until `condition()` is true or `timeout_s` has passed, and return its last result."""
    deadline = time.monotonic() + timeout_s
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(poll_interval_s)
    return is_met
