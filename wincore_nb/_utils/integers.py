"""Integer division and rounding that never go through a float."""

from __future__ import annotations


def ceil_div(count: int, divisor: int) -> int:
    """Return `count / divisor`, rounded up."""
    return -(-count // divisor)


def round_up(count: int, unit: int) -> int:
    """Return the smallest multiple of `unit` that is at least `count`."""
    return count + -count % unit
