"""Finds the dataset indices of a batch that the loop selects itself, as in `features[indices]`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wincore_nb.diagnostics.nan_guards.batch_tracker import BatchRows
from wincore_nb.diagnostics.nan_guards.guarded_calls import CallOutput, GuardedCall


def is_row_selection(source: Tensor, result: Tensor) -> bool:
    """Return whether `result`, which indexes `source`, may be a batch of its samples.

    A schedule, from which a diffusion loop selects by time step, has one element in each row.
    """
    return (
        not source.is_nested
        and source.ndim == result.ndim > 1
        and 0 < 2 * len(result) <= len(source) < source.numel()
    )


def find_batch_selections(calls: list[GuardedCall]) -> set[GuardedCall]:
    """Return the calls that select a model's first input, and other calls with the same index."""
    selections = [selection for call in calls if call.is_model and (selection := _find_selection(call))]
    return {
        call
        for call in calls
        for each in selections
        if call.is_data and call.function is each.function
        if call.spec == each.spec and call.inputs[1:] == each.inputs[1:]
    }


def _find_selection(call: GuardedCall) -> GuardedCall | None:
    while call.inputs and isinstance(source := call.inputs[0], CallOutput) and source.call.is_data:
        call = source.call
        if call.is_row_selection:
            return call
    return None


def describe_selected_rows(source: Tensor, index: Any, result: Tensor) -> BatchRows:
    """Return the rows of `source` that `result`, which is `source[index]`, contains."""
    rows = torch.arange(len(source), device=source.device)[index[0] if type(index) is tuple else index]
    return BatchRows(len(result), rows.tolist() if rows.shape == result.shape[:1] else None)
