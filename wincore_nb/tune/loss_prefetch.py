"""Lets `loss.item()` return while the GPU still runs the backward pass and the update."""

from __future__ import annotations

import weakref
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wincore_nb._torch.patches import Patches, skip_dynamo


class _LossCopy(NamedTuple):
    """A copy of `loss` at `version`, which is valid once `event` has completed."""

    loss: weakref.ref[Tensor]
    version: int
    host_value: Tensor
    event: torch.cuda.Event


def prefetch_loss(enabled: bool = True) -> None:
    """Copy each loss to the host before its backward pass, and make `loss.item()` wait only for that copy.

    The loop then prepares its next step while the GPU finishes this one. This applies to the latest CUDA
    scalar passed to `backward`, unless it has since been modified in place. `loss.item()` no longer
    synchronizes the GPU, so call `torch.cuda.synchronize()` where you rely on that.

    Args:
        enabled: False restores torch's own `backward` and `item`.
    """
    _prefetcher.uninstall_patches()
    if enabled:
        _prefetcher.install_patches()


def is_loss_prefetched() -> bool:
    return _prefetcher.is_installed


def count_prefetched_reads() -> int:
    """Return how many calls of `item` have read a prefetched loss in this process."""
    return _prefetcher.read_count


class _LossPrefetcher:
    """Patches `torch.autograd.backward` and `Tensor.item` for the whole process."""

    def __init__(self) -> None:
        self.is_installed, self.read_count = False, 0
        self._latest: _LossCopy | None = None
        self._patches = Patches()

    def install_patches(self) -> None:
        backward, item = torch.autograd.backward, Tensor.item
        start_copy = torch.compiler.disable(self._start_copy)

        @wraps(backward)
        @skip_dynamo
        def copy_loss_and_run_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            start_copy(tensors)
            backward(tensors, *args, **kwargs)

        @wraps(item)
        @skip_dynamo
        def read_item(tensor: Tensor) -> Any:
            __tracebackhide__ = True
            if (copy := self._latest) and copy.loss() is tensor and copy.version == tensor._version:
                self.read_count += 1
                copy.event.synchronize()
                return item(copy.host_value)
            return item(tensor)

        self._patches.set_attribute(torch.autograd, "backward", copy_loss_and_run_backward)
        self._patches.set_attribute(Tensor, "item", read_item)
        self.is_installed = True

    def uninstall_patches(self) -> None:
        self._patches.undo()
        self.is_installed, self._latest = False, None

    def _start_copy(self, loss: Any) -> None:
        # A patch that another library has since wrapped stays in place after `uninstall_patches`.
        if self.is_installed and _is_cuda_scalar(loss):
            host_value = loss.detach().to("cpu", non_blocking=True)
            event = torch.cuda.current_stream(loss.device).record_event()
            self._latest = _LossCopy(weakref.ref(loss), loss._version, host_value, event)


def _is_cuda_scalar(loss: Any) -> bool:
    """Return whether `loss` is a plain CUDA tensor that has one element, outside graph capture."""
    is_scalar = type(loss) is Tensor and loss.is_cuda and loss.numel() == 1
    return is_scalar and not torch.cuda.is_current_stream_capturing()


_prefetcher = _LossPrefetcher()
