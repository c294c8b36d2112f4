"""Identifies objects by numbers that, unlike `id`, are never given to a later object."""

from __future__ import annotations

import itertools
import weakref
from collections import deque

_MAX_RETAINED_OBJECTS = 32

_counter = itertools.count(1)
_numbers: dict[int, tuple[int, weakref.ref[object] | None]] = {}  # by id, while the object is alive
# Objects that have no weak references are kept alive, so that their ids are not reused.
_retained: deque[object] = deque()


def get_serial_number(value: object) -> int:
    """Return the positive number of `value`, which need not be hashable.

    Of the objects that cannot be weakly referenced, such as lists, the latest 32 are kept alive.
    """
    key, numbers = id(value), _numbers
    if key not in numbers:
        try:
            reference = weakref.ref(value, lambda _: numbers.pop(key, None))
        except TypeError:
            reference = None
            _retained.append(value)
            if len(_retained) > _MAX_RETAINED_OBJECTS:
                numbers.pop(id(_retained.popleft()), None)
        numbers.setdefault(key, (next(_counter), reference))
    return numbers[key][0]
