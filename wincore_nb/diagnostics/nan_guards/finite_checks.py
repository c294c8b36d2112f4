"""Tests tensors for NaN and infinity."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, isfinite, nan
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb.diagnostics.probes.gradients import compute_norms
from wincore_nb.diagnostics.probes.tensor_checks import FLOAT_DTYPES

_MAX_NESTING = 6
_get_dtype = attrgetter("dtype")
# By device: the result flag of the kernel, still 0, and its scale of 1. They are removed while in use.
_idle_scalars: dict[torch.device, tuple[Tensor, ...]] = {}


def get_float_values(value: Any) -> Tensor | None:
    """Return a dense real tensor with the values of `value`, or None if it has no floating-point values."""
    if not isinstance(value, Tensor):
        return None
    tensor: Tensor = value.to_local() if hasattr(value, "to_local") else value
    if tensor.is_sparse:
        tensor = tensor._values()
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or not tensor.numel():
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in FLOAT_DTYPES else None


def list_named_floats(value: Any) -> list[tuple[str, Tensor]]:
    """Return the values of each floating-point tensor in `value` with its path, such as "0['mask']"."""
    if type(value) is Tensor:
        return [] if (values := get_float_values(value)) is None else [("", values)]
    # A KV cache is not a container. It is passed to every layer, so scanning it would take quadratic time.
    return [
        ("".join(f"[{key!r}]" if depth else str(key) for depth, key in enumerate(path)), values)
        for path, tensor in iter_leaves_with_paths(value, max_depth=_MAX_NESTING, containers_only=True)
        if (values := get_float_values(tensor)) is not None
    ]


def read_nonfinite_value(values: Tensor) -> float | None:
    """Return the first of NaN, +inf and -inf that `values` contains, or None. This waits for the GPU."""
    smallest, largest = torch.stack(torch.aminmax(values.detach())).tolist()
    if isfinite(smallest) and isfinite(largest):
        return None
    return inf if largest == inf else -inf if smallest == -inf else nan


def scan_tensors(tensors: Sequence[Tensor]) -> list[float]:
    """Return 0 for each finite tensor, and NaN or an infinity for each other one. This waits for the GPU."""
    flags = [0.0] * len(tensors)
    if not tensors or _is_known_finite(tensors):
        return flags
    floats = {
        index: values for index, each in enumerate(tensors) if (values := get_float_values(each)) is not None
    }
    indices, vectors = compute_norms(floats)
    # Called through the class, so that a watch does not attribute the wait to the user's line.
    norms = [norm for vector in vectors for norm in Tensor.tolist(vector)]
    for index, norm in zip(indices, norms, strict=True):
        if not isfinite(norm):  # the norm of finite values can overflow
            flags[index] = read_nonfinite_value(floats[index]) or 0.0
    return flags


def _is_known_finite(tensors: Sequence[Tensor]) -> bool:
    """Return True if the tensors are finite, and `_fits_fused_check` holds, which is the usual case."""
    if not _fits_fused_check(tensors):
        return False
    device = tensors[0].device
    scalars = _idle_scalars.pop(device, None) or _create_scalars(device)
    try:
        private_api.foreach_check_finite_(tensors, *scalars)
    except RuntimeError:  # a tensor is sparse, is on another device, or has elements that overlap
        return False
    if is_finite := not Tensor.item(scalars[0]):
        _idle_scalars[device] = scalars
    return is_finite


def queue_finite_check(tensors: Sequence[Tensor]) -> Tensor:
    """Return a tensor whose maximum is finite only if all `tensors` are. This does not wait for the GPU.

    Raises:
        RuntimeError: A tensor is empty, is on another device than the first, or has elements that overlap.
    """
    if not _fits_fused_check(tensors):
        return torch.stack(private_api.foreach_norm(tensors, inf))
    flag, scale = _create_scalars(tensors[0].device)
    private_api.foreach_check_finite_(tensors, flag, scale)
    return flag.masked_fill_(flag != 0, nan)


def _fits_fused_check(tensors: Sequence[Tensor]) -> bool:
    """Return whether GradScaler's kernel tests `tensors` in one call. With a scale of 1, it changes none."""
    return (
        set(map(type, tensors)) == {Tensor}
        and set(map(_get_dtype, tensors)) == {torch.float32}
        and (tensors[0].is_cuda or tensors[0].is_cpu)
    )


def _create_scalars(device: torch.device) -> tuple[Tensor, ...]:
    """Return the result flag and the scale for GradScaler's kernel."""
    with torch.inference_mode(False):
        return tuple(torch.full((), value, dtype=torch.float32, device=device) for value in (0, 1))


class DeferredMaximum:
    """The largest element of some tensors, which is copied to the host without waiting.

    It is NaN or +inf if an element is, and ignores the -inf of a mask.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies: list[Tensor] = []
        self._events: list[Any] = []
        for tensor in tensors:
            maximum = tensor.detach().max() if tensor.ndim or tensor.is_cpu else tensor.detach()
            self._copies.append(Tensor.to(maximum, "cpu", non_blocking=tensor.is_cuda))
            if tensor.is_cuda:
                self._events.append(torch.cuda.current_stream(tensor.device).record_event())

    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def read_nonfinite_value(self) -> float | None:
        """Wait for the copies, and return NaN or +inf if the maximum is one of them."""
        for event in self._events:
            event.synchronize()
        return next((value for copy in self._copies if not (value := copy.item()) < inf), None)
