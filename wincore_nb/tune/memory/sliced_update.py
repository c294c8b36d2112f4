"""Makes optimizer steps allocate almost nothing, with the same result, for trials that would not fit."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wincore_nb._torch import private_api
from wincore_nb._torch.patches import Patches

_SLICE_COUNT = 32  # a slice is at most about this fraction of the weights


def install_sliced_updates(patches: Patches) -> None:
    """Update one parameter at a time until `patches` is undone. Adam also divides large parameters."""
    types = private_api.foreach_supported_types
    patches.add_undo_callback(partial(types.__setitem__, slice(None), list(types)))
    types.clear()
    module = sys.modules[torch.optim.Adam.__module__]
    patches.set_attribute(module, "adam", partial(_run_adam_in_slices, module.adam))


def _run_adam_in_slices(run_adam: Callable[..., None], /, *lists: list[Tensor], **options: Any) -> None:
    """`lists` has the weights, the gradients, three kinds of moment and, last, the step counters."""
    if options.get("fused") or len(lists) != 6:
        return run_adam(*lists, **options)
    weights, steps = lists[0], lists[-1]
    max_length = 1 + sum(each.numel() for each in weights) // _SLICE_COUNT
    sliced: list[list[Tensor]] = [[] for _ in lists]
    for index, weight in enumerate(weights):
        count = weight.numel() // max_length + 1
        for source, target in zip(lists[:-1], sliced, strict=False):
            if source:  # only AMSGrad has the third moment
                target += source[index].tensor_split(count) if count > 1 else [source[index]]
        sliced[-1] += [steps[index], *(steps[index].clone() for _ in range(count - 1))]
    return run_adam(*sliced, **options | {"foreach": False})


def estimate_temporary_bytes(optimizers: Iterable[Optimizer]) -> int:
    """Return what an unfused adaptive optimizer allocates: a copy of its largest group's second moments."""
    sizes = (
        sum(weight.nbytes for weight in group["params"] if weight in optimizer.state)
        for optimizer in optimizers
        for group in optimizer.param_groups
        if "eps" in group and not group.get("fused")
    )
    return max(sizes, default=0)
