"""Finds objects to which no reference is known."""

from __future__ import annotations

import gc
from typing import Any


def find_instances(*bases: type) -> list[Any]:
    """Return the live instances of the Python classes `bases`. This scans the heap, so call it rarely."""
    classes = list(bases)
    for cls in classes:
        classes += type.__subclasses__(cls)
    # `gc.get_referrers` compares every reference with every class, and `nn.Module` may have thousands.
    class_ids = set(map(id, classes))
    return [each for each in gc.get_objects() if id(type(each)) in class_ids]
