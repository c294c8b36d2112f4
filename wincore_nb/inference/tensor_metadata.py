"""Summaries of the shapes, dtypes and devices of a call's tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wincore_nb.results.formatting import format_count, format_dtype, format_list


class GraphTensor(NamedTuple):
    """An input or output that an ONNX file declares."""

    name: str
    dtype: torch.dtype
    shape: Sequence[int | str | None]  # empty for a scalar, and also if the shape is unknown


def get_tensor_metadata(tensors: Iterable[Tensor]) -> Hashable:
    """Return a hashable tuple of each tensor's shape, dtype and device."""
    return tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors])


def format_tensor_types(tensors: Iterable[Tensor]) -> str:
    """Return the dtypes and shapes as text, such as "float32[1, 3], int64[1]"."""
    return ", ".join(f"{format_dtype(t.dtype)}{list(t.shape)}" for t in tensors)


def validate_graph_inputs(inputs: Sequence[GraphTensor], tensors: Sequence[Tensor]) -> None:
    """Raise `ValueError` unless `tensors` have the count, dtypes and shapes of `inputs`."""
    if len(tensors) != len(inputs):
        names = format_list("input", [graph_input.name for graph_input in inputs])
        raise ValueError(
            f"The call has {format_count(len(tensors), 'tensor')}, but the ONNX model takes {names}."
        )
    for (_, dtype, shape), tensor in zip(inputs, tensors, strict=True):
        mismatches = (isinstance(a, int) and a != b for a, b in zip(shape, tensor.shape, strict=False))
        if tensor.dtype != dtype or (shape and len(shape) != tensor.dim()) or any(mismatches):
            sizes = ", ".join(str(size) if isinstance(size, int) else "any" for size in shape)
            expected = f"{format_dtype(dtype)}[{sizes}]"
            raise ValueError(
                f"An input is {format_tensor_types([tensor])}, but the ONNX model takes {expected}."
            )
