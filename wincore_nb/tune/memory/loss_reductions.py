"""The terms of a loss, which are sums or means over samples, and their values for a whole batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wincore_nb.tune.memory.batch_splitting import BatchArguments
from wincore_nb.tune.memory.deferred_tensor import TensorCall
from wincore_nb.tune.memory.lazy_logits import count_scored_labels

IGNORE_INDEX = -100
CLASS_LOSS_NAMES = ("cross_entropy", "nll_loss")
SUM_NAMES = ("sum", "nansum", "count_nonzero")
type Denominator = Tensor | float | None  # what a mean was divided by, or None for a sum


@dataclass(eq=False)
class MicroBatchTerm:
    """A sum or mean over the samples of one micro-batch."""

    value: Tensor
    denominator: Denominator


def compute_denominator(call: TensorCall) -> Denominator:
    """Return the denominator of a call of `sum`, `mean` or a loss function, up to a constant factor."""
    if (
        call.name in SUM_NAMES
        or call.kwargs.get("reduction") == "sum"
        or call.kwargs.get("size_average") is False
    ):
        return None
    if call.name in CLASS_LOSS_NAMES and not (labels := call.args[1]).is_floating_point():
        ignore_index = call.kwargs.get("ignore_index", IGNORE_INDEX)
        return count_scored_labels(labels, call.kwargs.get("weight"), ignore_index)
    if call.name in ("mse_loss", "l1_loss") and call.kwargs.get("weight") is not None:
        return call.kwargs["weight"].sum().detach()  # type: ignore[no-any-return]
    return float(call.args[0].numel())


def combine_terms(terms: Sequence[MicroBatchTerm], total: Denominator = None) -> Tensor:
    """Return the value that a term has for the whole batch.

    Args:
        terms: The term in each micro-batch. A mean over no labels is NaN, and is omitted.
        total: The result of `estimate_total`, if `terms` covers only some micro-batches.
    """
    values = torch.stack([each.value for each in terms])
    if terms[0].denominator is None or not values.is_floating_point():
        is_count = total is not None and not values.requires_grad
        return _convert_to_tensor(total, values.device).to(values.dtype) if is_count else values.sum(0)
    counts = torch.stack([_convert_to_tensor(each.denominator, values.device) for each in terms])
    counts = counts.view(-1, *[1] * (values.ndim - 1))
    weighted_sum = (torch.where(counts > 0, values, 0) * counts).sum(0)
    mean = weighted_sum / counts.sum()
    if total is not None:  # the value of the mean so far, with the gradient of its share of the batch
        mean = mean.detach() + (weighted_sum - weighted_sum.detach()) / total
    return mean.to(values.dtype)


def estimate_total(term: MicroBatchTerm, arguments: BatchArguments, size: int) -> Denominator:
    """Predict the whole batch's denominator of a mean, or value of a count, from the first `size` samples.

    Each integer argument is tried as labels, as a mask, and as either without its first position.
    """
    count = term.value if term.denominator is None else term.denominator
    if isinstance(count, Tensor) and (count.requires_grad or count.ndim):
        return None
    proportional = count * arguments.batch_size / size
    inputs = arguments.list_integer_inputs()
    masks = [*(each != IGNORE_INDEX for each in inputs), *(each != 0 for each in inputs if each.ndim > 1)]
    masks += [mask[:, 1:] for mask in masks if mask.ndim > 1]
    if not masks or not isinstance(count, Tensor):
        return proportional
    first, whole = torch.stack(
        [torch.stack([mask[:size].sum(), mask.sum()]).to(count.device) for mask in masks]
    ).T
    matches = first == count
    # A mask that excludes nothing also matches if the first samples have no padding, so prefer the smallest.
    return torch.where(matches.any(), whole.masked_fill(~matches, whole.max()).min(), proportional)


def _convert_to_tensor(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32)
    return torch.full((), value, dtype=torch.float32, device=device)  # `torch.tensor` would synchronize
