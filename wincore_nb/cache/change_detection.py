"""Detects, in microseconds, that an object included in a fingerprint has changed."""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from operator import is_
from typing import Any

from wincore_nb._utils.ipython_shell import get_ipython_shell

_MAX_WEAK_ENTRIES, _MAX_STRONG_ENTRIES = 1024, 32


class ChangeDetector:
    """Compares registered collections and getters with a baseline snapshot.

    Register them, call `set_baseline`, and then call `is_unchanged` as often as needed.
    """

    def __init__(self) -> None:
        self.collections: list[Collection[Any]] = []  # items compared by identity
        self.identity_getters: list[Callable[[], Iterable[Any]]] = []  # compared by identity
        self.value_getters: list[Callable[[], Any]] = []  # compared by equality
        self._baseline: tuple[list[Any], list[Any]] = [], []

    def add_collection(self, items: object) -> None:
        """Monitor the contents of `items` if it is a mutable built-in collection."""
        if isinstance(items, dict):
            self.collections += items.keys(), items.values()
        elif isinstance(items, list | set | deque):
            self.collections.append(items)

    def add_execution_count(self) -> None:
        """Report a change whenever IPython runs another cell."""
        shell = get_ipython_shell()
        if shell is not None:
            self.value_getters.append(lambda: shell.execution_count)

    def set_baseline(self) -> None:
        self._baseline = self._take_snapshot()

    def is_unchanged(self) -> bool:
        (objects, values) = self._take_snapshot()
        (old_objects, old_values) = self._baseline
        return values == old_values and all(map(is_, objects, old_objects))

    def _take_snapshot(self) -> tuple[list[Any], list[Any]]:
        """Return the objects to compare by identity and the values to compare by equality."""
        objects: list[Any] = []
        values: list[Any] = []
        try:
            if self.collections:
                objects += chain.from_iterable(self.collections)
                values += map(len, self.collections)
            for getter in self.identity_getters:
                objects += getter()
            for getter in self.value_getters:
                values.append(getter())
        except (ValueError, RuntimeError):  # a variable was deleted, or another thread is resizing a dict
            values.append(object())
        values.append(len(objects))
        return objects, values


class IdentityCache[Entry]:
    """An LRU cache keyed by object ids, whose entries are removed when their objects are collected."""

    def __init__(self) -> None:
        self._weak_entries: OrderedDict[Hashable, tuple[Entry, list[Any]]] = OrderedDict()
        # A list or dict has no weak reference, so it is kept alive to prevent reuse of its id.
        self._strong_entries = self._weak_entries.copy()

    def get_entry(self, key: Hashable) -> Entry | None:
        pool = self._weak_entries if key in self._weak_entries else self._strong_entries
        try:
            pool.move_to_end(key)
            return pool[key][0]
        except KeyError:
            return None

    def set_entry(self, key: Hashable, objects: Sequence[Any], entry: Entry) -> None:
        """Store `entry` under `key`, which contains the ids of `objects`."""
        weak_self, references = weakref.ref(self), []

        def remove_entry(_: object) -> None:
            if cache := weak_self():
                cache._weak_entries.pop(key, None)
                cache._strong_entries.pop(key, None)

        pool, max_entries = self._weak_entries, _MAX_WEAK_ENTRIES
        for item in objects:
            try:
                references.append(weakref.ref(item, remove_entry))
            except TypeError:
                references.append(item)
                pool, max_entries = self._strong_entries, _MAX_STRONG_ENTRIES
        pool[key] = entry, references
        with suppress(KeyError):  # another thread evicted it first
            while len(pool) > max_entries:
                pool.popitem(last=False)
