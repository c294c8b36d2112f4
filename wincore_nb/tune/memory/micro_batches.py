"""Runs a model on micro-batches, while the loop around it still sees one batch and one backward pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch import nn

from wincore_nb._torch.patches import skip_dynamo
from wincore_nb.tune.memory.batch_splitting import BatchArguments
from wincore_nb.tune.memory.micro_batch_runner import MicroBatchRunner, SplitModel, SplitSettings
from wincore_nb.tune.memory.offloading import has_other_saved_tensor_hooks
from wincore_nb.tune.memory.split_calibration import calibrate_split
from wincore_nb.tune.memory.split_call import SplitCall

_MAX_CONSECUTIVE_MISSES = 2  # after this many calls that deferral did not serve, it is no longer attempted


def split_batches(model: nn.Module, size: int, dim: int | None = 0, *, allow_mixing: bool = False) -> None:
    """Run a model on micro-batches, with the loss and gradient of the whole batch and no change to the loop.

    A loss that is not linear in its sums and means over samples, or whose value is read before `backward()`,
    costs a second forward pass. The model's first call in each mode tests the result on up to five samples,
    and raises a `ValueError` if the model mixes samples, as batch norm does.

    Args:
        model: The outermost module that the loop calls. It is modified in place.
        size: The maximum number of samples in a micro-batch.
        dim: The batch dimension of the model's inputs, or None if the samples are the items of lists.
        allow_mixing: Whether to accept a model that mixes samples, whose gradient will then differ.

    Raises:
        ValueError: `size` is below 1, or `dim` is negative.
    """
    if size < 1 or (dim or 0) < 0:
        raise ValueError(f"size must be at least 1 and dim at least 0, got size={size} and dim={dim}.")
    forward = model.forward.__wrapped__ if isinstance(model.forward, MicroBatchForward) else model.forward
    vars(model)["forward"] = MicroBatchForward(SplitModel(model, forward), size, dim, allow_mixing)


class MicroBatchForward:
    """A model's `forward`, split into micro-batches. The arguments are those of `split_batches`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, model: SplitModel, size: int, dim: int | None, allow_mixing: bool) -> None:
        update_wrapper(self, model.forward, assigned=("__name__",), updated=())
        self.model, self.size, self._dim, self._allow_mixing = model, size, dim, allow_mixing
        self._other_dims: dict[int, dict[int, int | None]] = {}  # as in `BatchArguments`
        self._settings: dict[tuple[object, ...], SplitSettings] = {}  # by mode and argument names

    @skip_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if kwargs.get("past_key_values") is not None:  # text generation updates its cache in place
            return self.__wrapped__(*args, **kwargs)
        arguments = BatchArguments(args, kwargs, self._dim, self._other_dims)
        if arguments.batch_size <= self.size:
            return self.__wrapped__(*args, **kwargs)
        if (key := (self.model.module.training, len(args), *kwargs)) not in self._settings:
            calibrate = torch.compiler.disable(calibrate_split)
            self._settings[key] = calibrate(self.model, arguments, self.size, self._allow_mixing)
        runner = MicroBatchRunner(self.model, arguments, self.size, settings := self._settings[key])
        # The shapes of a list's outputs cannot be predicted from its first samples.
        has_known_shapes = self._dim is not None or settings.has_only_scalars
        if has_known_shapes and self._can_defer(arguments):
            return SplitCall(self.model, runner).defer_outputs()
        return runner.compute_output()

    def _can_defer(self, arguments: BatchArguments) -> bool:
        # Data parallelism, an upstream graph and an enclosing checkpoint each allow only one backward pass.
        needs_one_pass = (
            (torch.distributed.is_available() and torch.distributed.is_initialized())
            or any(each.requires_grad for each in arguments.tensors)
            or has_other_saved_tensor_hooks()
        )
        return (
            torch.is_grad_enabled() and self.model.miss_count < _MAX_CONSECUTIVE_MISSES and not needs_one_pass
        )
