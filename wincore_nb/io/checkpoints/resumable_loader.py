"""`Resumable`: a data loader wrapper whose position within an epoch can be saved and restored."""

from __future__ import annotations

import dis
import random
import re
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from types import FrameType
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from wincore_nb._torch import rng_state
from wincore_nb._utils.integers import ceil_div

_FOR_ITER = dis.opmap["FOR_ITER"]
_BATCH_LIMIT_NAME = re.compile(r"max_\w+|\w+_per_batch")  # as in max_tokens


@dataclass(frozen=True)
class _EpochCursor:
    """How far the current epoch has advanced, and what is needed to replay it.

    The field names are keys of `Resumable.state_dict`, and so are stored in checkpoints.
    """

    position: int = 0
    start: dict[str, Any] | None = None  # the random state when the epoch began
    layout: dict[str, Any] | None = None  # the loader's settings then; an older checkpoint has none


class Resumable[Batch]:
    """A loader that resumes within an epoch, with the same sample order and the same augmentations.

    To resume, it restarts the epoch from its initial RNG state, and loads and discards the finished batches.
    A batch that is only inspected with `next(iter(batches))` is not counted.

    Args:
        loader: A DataLoader, or another iterable that can be iterated again.

    Attributes:
        epoch: The number of finished epochs.

    Raises:
        TypeError: `loader` is an iterator.
        ValueError: `loader` has persistent workers.
    """

    def __init__(self, loader: Iterable[Batch]) -> None:
        if isinstance(loader, Iterator):
            raise TypeError("loader is an iterator, which cannot restart. Pass the loader, not iter(loader).")
        self.loader = loader
        if getattr(self._unwrap_loader(), "persistent_workers", False):
            raise ValueError(
                "loader has persistent workers, whose RNG state continues across epochs and cannot be saved. "
                "Create it with persistent_workers=False."
            )
        self.epoch = 0
        self._cursor = _EpochCursor()
        # The cursor after a single next() call, which counts once that iterator advances again or is saved.
        self._peek_cursor: _EpochCursor | None = None
        self._is_restored = False  # whether the cursor came from a checkpoint

    @property
    def position(self) -> int:
        """The number of batches yielded in the current epoch."""
        return self._cursor.position

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        self._peek_cursor = None
        cursor, batches = self._open_epoch()
        first_position = cursor.position + 1
        for position, batch in enumerate(batches, first_position):
            cursor = replace(cursor, position=position)
            if position == first_position and not _is_for_loop(sys._getframe().f_back):
                self._peek_cursor = cursor
                try:
                    yield batch
                finally:
                    if self._peek_cursor is cursor:
                        self._peek_cursor = None
            else:
                self._cursor, self._peek_cursor, self._is_restored = cursor, None, False
                yield batch
        self.epoch, self._cursor = self.epoch + 1, _EpochCursor()

    def state_dict(self) -> dict[str, Any]:
        """Get the state that `load_state_dict` resumes from.

        Returns:
            The epoch, the position, the RNG state and loader settings at the start of the epoch, and
            the current states of the loader's generators.
        """
        cursor = self._peek_cursor or self._cursor
        return {"epoch": self.epoch, **vars(cursor), **self._get_generator_states()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the position and the loader's generators.

        Args:
            state: The result of `state_dict`.

        Raises:
            ValueError: The loader differs from the saved one in a way that would skip or repeat samples.
        """
        cursor = self._convert_cursor(_EpochCursor(state["position"], state["start"], state.get("layout")))
        self._set_generator_states(state)
        self.epoch, self._cursor, self._peek_cursor, self._is_restored = state["epoch"], cursor, None, True

    def _open_epoch(self) -> tuple[_EpochCursor, Iterator[Batch]]:
        """Return the cursor to continue from, and an iterator over the batches after it."""
        cursor = self._convert_cursor(self._cursor)
        layout = self._get_layout()
        if cursor.position and cursor.layout and cursor.layout["sampler epoch"] != layout["sampler epoch"]:
            if self._is_restored:
                raise ValueError(
                    f"The sampler's epoch is {layout['sampler epoch']}, but the restored position is in its "
                    f"epoch {cursor.layout['sampler epoch']}, which has another order. Call "
                    f"sampler.set_epoch({cursor.layout['sampler epoch']}) before iterating."
                )
            # set_epoch after a break requests a new order, of which no batch has been yielded.
            cursor = _EpochCursor()
        if not (cursor.position and cursor.start):
            # Such a dataset may shuffle as it goes, with draws that interleave with the model's.
            is_streaming = layout["iterable dataset workers"] == 0
            start = self._get_random_state() | {
                "private": rng_state.spawn_host_rng_state() if is_streaming else None
            }
            return _EpochCursor(0, start, layout), self._iterate_loader(start)
        current_state = self._get_random_state()
        try:
            self._set_random_state(cursor.start)
            batches = self._iterate_loader(cursor.start)
            for _ in islice(batches, cursor.position):
                pass
        finally:
            self._set_random_state(current_state)
        return cursor, batches

    def _iterate_loader(self, start: dict[str, Any]) -> Iterator[Batch]:
        """Return an iterator over the loader, with a separate RNG stream if `start` has one."""
        private_state = start.get("private")
        return (
            rng_state.iterate_with_host_rng_state(self.loader, private_state)
            if private_state
            else iter(self.loader)
        )

    def _get_layout(self) -> dict[str, Any]:
        """Return the loader's settings that decide which samples are in which batch."""
        loader = self._unwrap_loader()
        dataset, batch_sampler = getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
        sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
        is_iterable = isinstance(dataset, IterableDataset)
        is_custom = batch_sampler is not None and type(batch_sampler) is not BatchSampler
        layout = {
            "batch_size": getattr(loader if batch_sampler is None else batch_sampler, "batch_size", None),
            # A custom batch sampler's length may be random, or depend on an epoch that is not set yet.
            "batch count": None if is_iterable or is_custom else _get_length(loader),
            "dataset length": _get_length(dataset),
            "sampler": None if sampler is None or is_iterable else type(sampler).__name__,
            "sampler length": _get_length(sampler),
            "iterable dataset workers": getattr(loader, "num_workers", 0) if is_iterable else None,
        }
        for name in ("epoch", "seed", "shuffle", "num_replicas"):  # as in a DistributedSampler
            value = getattr(sampler, name, None)
            layout[f"sampler {name}"] = int(value) if isinstance(value, Integral) else None
        for name, value in getattr(batch_sampler, "__dict__", {}).items():
            if is_custom and isinstance(value, int) and _BATCH_LIMIT_NAME.fullmatch(name):
                layout[f"batch_sampler.{name}"] = value
        return layout

    def _convert_cursor(self, cursor: _EpochCursor) -> _EpochCursor:
        """Return `cursor` for the present loader: after the same samples, whatever the batch size."""
        if not cursor.position or cursor.layout is None:
            return cursor
        saved = cursor.layout
        current = self._get_layout() | {"sampler epoch": cursor.layout["sampler epoch"]}
        changed = [name for name in current if current[name] != saved.get(name)]
        if not changed:
            return cursor
        remedy = "Build the loader as it was, or restart the epoch with a new Resumable that is not restored."
        # Only torch's own BatchSampler is known to split one sample order at any batch size.
        batch_sampler = getattr(self._unwrap_loader(), "batch_sampler", None)
        is_rebatchable = type(batch_sampler) is BatchSampler and not current["iterable dataset workers"]
        if is_rebatchable and saved["batch_size"] and set(changed) <= {"batch_size", "batch count"}:
            sample_count = cursor.position * saved["batch_size"]
            if sample_count % current["batch_size"] == 0 or sample_count >= (
                current["sampler length"] or sys.maxsize
            ):
                return _EpochCursor(ceil_div(sample_count, current["batch_size"]), cursor.start, current)
            remedy = (
                f"Use a batch_size that divides the {sample_count:,} samples already loaded, or restart "
                "the epoch with a new Resumable that is not restored."
            )
        raise ValueError(
            f"The loader's {changed[0]} is {current[changed[0]]!r}, but was {saved.get(changed[0])!r} when "
            f"this epoch began, so continuing after batch {cursor.position:,} would skip or repeat samples. "
            f"{remedy}"
        )

    def _unwrap_loader(self) -> Any:
        loader: Any = self.loader
        while isinstance(getattr(loader, "loader", None), Iterable):  # as inside a prefetcher
            loader = loader.loader
        return loader

    def _list_generators(self) -> list[Any]:
        """Return the distinct `generator` attributes of the loader and its samplers."""
        loader = self._unwrap_loader()
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
        candidates = (getattr(owner, "generator", None) for owner in (loader, batch_sampler, *samplers))
        return list(
            dict.fromkeys(
                generator for generator in candidates if isinstance(generator, rng_state.GENERATOR_TYPES)
            )
        )

    def _find_attribute_generators(self) -> dict[str, Any]:
        """Return the generators that the loader, its dataset or its samplers hold under any name."""
        loader = self._unwrap_loader()
        owners = {name: getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")}
        owners |= {
            "loader": loader,
            "batch_sampler.sampler": getattr(owners["batch_sampler"], "sampler", None),
        }
        return {
            f"{owner_name}.{name}": value
            for owner_name, owner in owners.items()
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, rng_state.GENERATOR_TYPES)
            and not isinstance(value, random.SystemRandom)  # it has no state
            and value not in self._list_generators()
        }

    def _get_generator_states(self) -> dict[str, Any]:
        return {
            "own": [rng_state.get_generator_state(generator) for generator in self._list_generators()],
            "attributes": {
                name: rng_state.get_generator_state(attribute)
                for name, attribute in self._find_attribute_generators().items()
            },
        }

    def _set_generator_states(self, states: dict[str, Any]) -> None:
        generators = self._list_generators()
        if len(generators) != len(states["own"]):
            raise ValueError(
                f"The loader has {len(generators)} generators, but the saved one had "
                f"{len(states['own'])}. Create it with the same generator= arguments."
            )
        for generator, state in zip(generators, states["own"], strict=True):
            rng_state.set_generator_state(generator, state)
        for name, generator in self._find_attribute_generators().items():
            if name in states.get("attributes", {}):
                rng_state.set_generator_state(generator, states["attributes"][name])

    def _get_random_state(self) -> dict[str, Any]:
        return {"global": rng_state.get_global_rng_state(), **self._get_generator_states()}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        rng_state.set_global_rng_state(state["global"])
        self._set_generator_states(state)


def _is_for_loop(frame: FrameType | None) -> bool:
    """Whether `frame` is advancing an iterator in a for statement, and not through a call of next().

    Nothing else distinguishes `next(iter(batches))` from a loop that trains on one batch and breaks.
    """
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == _FOR_ITER


def _get_length(value: object) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a DataLoader's dataset may have no length
        if isinstance(value, Sized):
            return len(value)
    return None
