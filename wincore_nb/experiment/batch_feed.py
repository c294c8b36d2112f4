"""Finds the DataLoader that feeds a training loop, and substitutes its batches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb._torch.private_api import BaseDataLoaderIter


class BatchFeed:
    """Intercepts the DataLoader fetches of one loop.

    Args:
        is_in_loop: Returns whether the caller is the user's loop.
        run_fetch: Calls the function that it receives, which loads a batch.

    Attributes:
        loader: The loader of the latest batch that preceded a backward pass, or None.
        source: If set, the batches that `loader` yields instead of its own. Its epoch ends when they do.
        max_training_batches: If set, each epoch of `loader` ends after this many of its own batches.
        max_validation_batches: The same for the other loaders, once `loader` is known.
        on_batch: If set, receives each batch of `loader`, or of any loader while that is unknown.
        transform_batch: If set, receives each batch and its loader, and returns the batch for the loop.
        reader_modules: For each loader, the name of the module that last started iterating over it.
        fetch_count: The number of batches that `loader` has yielded.
        epoch_count: The number of iterators that the loop has created for `loader`, after the first.
    """

    def __init__(self, is_in_loop: Callable[[], bool], run_fetch: Callable[[Callable[[], Any]], Any]) -> None:
        self.loader: DataLoader[Any] | None = None
        self.source: Iterator[Any] | None = None
        self.max_training_batches: int | None = None
        self.max_validation_batches: int | None = None
        self.on_batch: Callable[[Any], object] | None = None
        self.transform_batch: Callable[[Any, DataLoader[Any]], Any] | None = None
        self.fetch_count = self.epoch_count = 0
        self.reader_modules: WeakKeyDictionary[DataLoader[Any], str] = WeakKeyDictionary()
        self._is_in_loop, self._run_fetch = is_in_loop, run_fetch
        self._loaders: WeakKeyDictionary[Any, DataLoader[Any]] = WeakKeyDictionary()  # by iterator
        self._candidate: DataLoader[Any] | None = None  # it is the training loader if a backward pass follows
        self._candidate_fetch_count = 0
        self._is_fetching = False

    def install(self, patches: Patches) -> None:
        """Patch torch's DataLoader until `patches` is undone."""
        create_iterator, fetch = DataLoader.__iter__, BaseDataLoaderIter.__next__

        @wraps(create_iterator)
        @skip_dynamo
        def create_tracked_iterator(loader: DataLoader[Any]) -> Any:
            iterator = create_iterator(loader)
            if self._is_in_loop() and not self._is_fetching:
                self._loaders[iterator] = loader
                self.reader_modules[loader] = str(sys._getframe(1).f_globals.get("__name__"))
                self.epoch_count += loader is self.loader
            return iterator

        @wraps(fetch)
        @skip_dynamo
        def fetch_or_substitute(iterator: Any) -> Any:
            __tracebackhide__ = True
            if self._is_fetching or not self._is_in_loop() or iterator not in self._loaders:
                return fetch(iterator)
            self._is_fetching = True  # a dataset, or `source`, may read another loader
            try:
                return self._run_fetch(lambda: self._get_batch(iterator, fetch))
            finally:
                self._is_fetching = False

        patches.set_attribute(DataLoader, "__iter__", create_tracked_iterator)
        patches.set_attribute(BaseDataLoaderIter, "__next__", fetch_or_substitute)

    def reset_loader(self) -> None:
        """Forget the loader and the substitute batches, before the loop runs again from its start."""
        self.loader = self.source = self._candidate = None
        self.fetch_count = self.epoch_count = self._candidate_fetch_count = 0

    def record_backward(self) -> None:
        """Classify the latest fetch as training data."""
        if self._candidate is not None:
            self.loader, self._candidate = self._candidate, None
            self.fetch_count += self._candidate_fetch_count

    def _get_batch(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        __tracebackhide__ = True
        loader = self._loaders[iterator]
        is_training = loader is self.loader and torch.is_grad_enabled()
        was_candidate, self._candidate = self._candidate is loader, None
        if is_training and self.source is not None:
            batch = next(self.source)
        else:
            max_batches = self.max_training_batches if is_training else self.max_validation_batches
            if self.loader is not None and max_batches is not None and iterator._num_yielded >= max_batches:
                raise StopIteration
            batch = fetch(iterator)
        if is_training:
            self.fetch_count += 1
        elif torch.is_grad_enabled():
            self._candidate = loader
            self._candidate_fetch_count = self._candidate_fetch_count + 1 if was_candidate else 1
        if self.on_batch and (is_training or (self.loader is None and self._candidate is not None)):
            self.on_batch(batch)
        return self.transform_batch(batch, loader) if self.transform_batch else batch
