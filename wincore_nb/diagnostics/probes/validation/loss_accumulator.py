"""Averages the batch losses of a validation pass on their device."""

from __future__ import annotations

import torch
from torch import Tensor


class LossAccumulator:
    """The sample-weighted mean of one criterion's results in one pass.

    A batch is delimited by the model's calls. Only one of its results counts, since others are metrics: the
    first that is computed on the model's output itself, or else the first.

    Args:
        is_inside_model: Whether results precede the return of the model that they belong to.
        model_rows: The batch size of the model's latest call, or 0.
        factor: What the loop multiplies each result by, or None if that is unknown.

    Attributes:
        has_result: Whether the current batch has a result.
        has_repeats: Whether any batch had more than one result.
        result_count: The number of results.
    """

    def __init__(self, is_inside_model: bool, model_rows: int, factor: Tensor | float | None) -> None:
        self.has_repeats, self.result_count = False, 0
        self._factor = factor
        self._is_inside_model, self._model_rows = is_inside_model, model_rows
        self._pending: tuple[Tensor, int] | None = None  # the current batch's mean, and its prediction's rows
        self._total: Tensor | float = 0.0
        self._weight: Tensor | int = 0
        self.has_result = self._is_pending_direct = False

    def add_mean(self, loss: Tensor, row_count: int, is_direct: bool = False) -> None:
        """Add a batch's mean loss, or its unreduced losses.

        Args:
            loss: The result.
            row_count: The rows of its prediction, or 0 if that is unknown.
            is_direct: Whether the prediction is the model's output, or a view of it.
        """
        if self._accept_result() or (self._pending and is_direct and not self._is_pending_direct):
            self._pending = (copy_loss(loss).mean(), row_count)
            self._is_pending_direct = is_direct

    def add_sum(self, loss: Tensor, count: Tensor | int) -> None:
        """Add a batch's summed or unreduced losses, which cover `count` samples."""
        if self._accept_result():
            self._total, self._weight = copy_loss(loss).sum() + self._total, self._weight + count

    def end_model_call(self, model_rows: int) -> None:
        """Record that the model has returned from a batch of `model_rows` samples."""
        if self._is_inside_model:
            self._model_rows = model_rows
        self._fold_pending()
        self._model_rows, self.has_result = model_rows, False

    def compute_mean(self) -> Tensor | None:
        """Return the mean so far, or None if there is no result or the factor is unknown."""
        self._fold_pending()
        if isinstance(self._total, Tensor) and self._factor is not None:
            return self._factor * self._total / self._weight
        return None

    def _accept_result(self) -> bool:
        is_first, self.has_result = not self.has_result, True
        self.has_repeats |= not is_first
        self.result_count += 1
        return is_first

    def _fold_pending(self) -> None:
        if self._pending is None:
            return
        (mean, row_count), self._pending = self._pending, None
        # A sequence model's predictions are flattened to several rows for each sample.
        is_flattened = self._model_rows and not row_count % self._model_rows
        weight = self._model_rows if is_flattened else row_count or 1
        self._total, self._weight = mean * weight + self._total, self._weight + weight


def copy_loss(loss: Tensor) -> Tensor:
    """Return a copy, since the loop may modify the loss in place. Only some devices have float64."""
    return loss.detach().to(torch.float64 if loss.is_cpu or loss.is_cuda else torch.float32, copy=True)
