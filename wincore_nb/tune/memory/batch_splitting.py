"""Splits the arguments of a model call along the batch dimension, and joins its outputs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wincore_nb._torch.tensor_tree import flatten_tree, iter_leaves_with_paths, map_tensors, unflatten_tree
from wincore_nb.tune.memory.deferred_tensor import (
    get_pending_value,
)
from wincore_nb.tune.memory.lazy_logits import LazyLogits, LogitFactors


def slice_samples(batch: Any, batch_size: int, start: int, count: int) -> Any:
    """Select samples from each tensor that has `batch_size` rows, and each list that has that many items."""

    def slice_node(node: Any) -> Any:
        if isinstance(node, Tensor):
            return node.narrow(0, start, count) if node.shape[:1] == (batch_size,) else node
        if type(node) in (list, tuple) and is_sample_list(node, batch_size):
            return node[start : start + count]
        items = [slice_samples(each, batch_size, start, count) for each in node]
        return node._make(items) if hasattr(node, "_make") else type(node)(items)

    return map_tensors(slice_node, batch, (Tensor, list, tuple))


def is_sample_list(items: Sequence[Any], batch_size: int) -> bool:
    """Return whether `items` are samples, and not fields of a batch that happens to have as many."""
    sizes = (
        x.shape[:1] if isinstance(x, Tensor) else (len(x),) if type(x) in (list, tuple) else () for x in items
    )
    return len(items) == batch_size and any(size != (batch_size,) for size in sizes)


def find_sample_list(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any] | None:
    """Return the first list among the arguments of a call, unless a tensor precedes it."""
    leaves = iter_leaves_with_paths(dict(enumerate(args)) | kwargs, (Tensor, list, tuple))
    first = next((leaf for _, leaf in leaves), None)
    return first if isinstance(first, list | tuple) else None


class BatchArguments:
    """The arguments of a model call. The first tensor that has dimension `dim` gives the batch size.

    Args:
        dim: The batch dimension, or None if the first argument is a list of samples.
        other_dims: For each number of tensor arguments, those that lacked the batch size in `dim` in an
            earlier call, by index. The value is 0 if that dimension had it, as in a padding mask beside
            sequence-first inputs, or else None. It is updated, so that a mask is not split when its length
            equals the batch's.

    Attributes:
        tensors: Every tensor argument.
        batch_size: The number of samples, or 0 if no argument has any.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dim: int | None,
        other_dims: dict[int, dict[int, int | None]] | None = None,
    ) -> None:
        self.args, self.kwargs, self.dim = args, kwargs, dim
        self.tensors, self._spec = flatten_tree((args, kwargs))
        self.batch_size = (
            len(find_sample_list(args, kwargs) or ())
            if dim is None
            else next((each.shape[dim] for each in self.tensors if each.ndim > dim), 0)
        )
        lists = (each for each in (*args, *kwargs.values()) if type(each) is list and not dim)
        self._has_lists = dim is None or any(is_sample_list(each, self.batch_size) for each in lists)
        if dim is None or self._has_lists:
            self._dims: list[int | None] = [0 if each.ndim else None for each in self.tensors]
            return
        known_dims = ({} if other_dims is None else other_dims).setdefault(len(self.tensors), {})
        for index, each in enumerate(self.tensors):
            if each.shape[dim : dim + 1] != (self.batch_size,) or index in known_dims:
                is_first = each.shape[:1] == (self.batch_size,) and known_dims.get(index, 0) == 0
                known_dims[index] = 0 if is_first else None
        self._dims = [known_dims.get(index, dim) for index in range(len(self.tensors))]

    def list_batched_tensors(self) -> list[Tensor]:
        """Return the tensors that differ from one micro-batch to another."""
        return [each for each, dim in zip(self.tensors, self._dims, strict=True) if dim is not None]

    def list_integer_inputs(self) -> list[Tensor]:
        """Return the possible labels and masks, with the batch in dimension 0."""
        pairs = zip(self.tensors, self._dims, strict=True) if not self._has_lists else ()
        return [x.movedim(dim, 0) for x, dim in pairs if dim is not None and not x.is_floating_point()]

    def select_arguments(self, start: int, count: int) -> BatchArguments:
        """Return the arguments for `count` samples."""
        if self._has_lists:
            values = [
                _slice_list(each, self.batch_size, start, count)
                for each in (*self.args, *self.kwargs.values())
            ]
            kwargs = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
            return BatchArguments(tuple(values[: len(self.args)]), kwargs, self.dim)
        pairs = zip(self.tensors, self._dims, strict=True)
        selected = self._replace_tensors(
            [x if dim is None else x.narrow(dim, start, count) for x, dim in pairs]
        )
        selected.batch_size = count
        return selected

    def copy_tensors(self) -> BatchArguments:
        """Return arguments that a model can modify in place."""
        return self._replace_tensors([each.clone() for each in self.tensors])

    def _replace_tensors(self, tensors: list[Tensor]) -> BatchArguments:
        other = copy.copy(self)
        other.tensors, (other.args, other.kwargs) = tensors, unflatten_tree(self._spec, tensors)
        return other


def _slice_list(value: Any, batch_size: int, start: int, count: int) -> Any:
    is_list = type(value) in (list, tuple) and len(value) == batch_size
    return value[start : start + count] if is_list else slice_samples(value, batch_size, start, count)


class OutputLayout:
    """The structure of a model's output, taken from a call on `sample_count` samples.

    Deferred logits are represented by their hidden states, so that joining them computes no logits.

    Attributes:
        logit_factors: The factors of each output that is deferred logits, by its index.
        output_count: The number of tensors in the output.
        is_sample_list: Whether the input was a list of samples, and the output is one too.
    """

    def __init__(self, output: Any, sample_count: int, dim: int | None) -> None:
        leaves, self._spec = flatten_tree(output)
        self.logit_factors: dict[int, LogitFactors] = {
            index: replace(value.factors, hidden=torch.empty(0))
            for index, value in enumerate(map(get_pending_value, leaves))
            if isinstance(value, LazyLogits)
        }
        parts = list_output_parts(output)
        self._dims = [0 if dim is None else _find_batch_dim(each, sample_count, dim) for each in parts]
        self._has_rows = [each.ndim > 0 for each in parts]
        self.output_count = len(leaves)
        self.is_sample_list = dim is None and type(output) is list and len(output) == sample_count

    def list_batch_first_outputs(self) -> list[int]:
        return [index for index, dim in enumerate(self._dims) if dim == 0 and self._has_rows[index]]

    def join_parts(self, index: int, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate the parts of the output at `index`, which is not a scalar.

        Raises:
            ValueError: They differ in another dimension than the batch.
        """
        dim = self._dims[index]
        if len({each.shape[:dim] + each.shape[dim + 1 :] for each in parts}) > 1:
            raise ValueError(
                f"The model's outputs for the micro-batches have the shapes {[tuple(x.shape) for x in parts]}"
                ", which cannot be joined. Pad the samples before the model is called."
            )
        return self.wrap_part(index, torch.cat(list(parts), dim))

    def copy_part(
        self, index: int, part: Tensor, whole: Tensor | None, samples: range, batch_size: int
    ) -> Tensor:
        """Copy the part for `samples` into `whole`, which is created if it is None, and return that."""
        sample_length = part.shape[dim := self._dims[index]] // len(samples)
        if whole is None:
            whole = part.new_empty((*part.shape[:dim], sample_length * batch_size, *part.shape[dim + 1 :]))
        whole.narrow(dim, sample_length * samples.start, part.shape[dim]).copy_(part.detach())
        return whole

    def resize_output(self, index: int, part: Tensor, old_count: int, new_count: int) -> Tensor:
        """Return an output for `new_count` samples that repeats those of `part`, or a scalar as it is."""
        if not part.ndim:
            return part
        length = part.shape[dim := self._dims[index]]
        indices = torch.arange(length // old_count * new_count, device=part.device) % length
        return self.wrap_part(index, part.index_select(dim, indices))

    def wrap_part(self, index: int, part: Tensor) -> Tensor:
        factors = self.logit_factors.get(index)
        return LazyLogits(replace(factors, hidden=part)).create_tensor() if factors else part

    def build_output(self, tensors: Sequence[Tensor]) -> Any:
        return unflatten_tree(self._spec, tensors)


def list_output_parts(output: Any) -> list[Tensor]:
    """Return the tensors of a model's output, with hidden states in place of deferred logits."""
    leaves = flatten_tree(output)[0]
    values = map(get_pending_value, leaves)
    return [v.factors.hidden if isinstance(v, LazyLogits) else x for x, v in zip(leaves, values, strict=True)]


def _find_batch_dim(tensor: Tensor, sample_count: int, input_dim: int) -> int:
    """Return the dimension that has one entry per sample, or a multiple as in flattened logits."""
    dims = sorted(range(tensor.ndim), key=lambda dim: (dim != input_dim, dim))
    candidates = [dim for dim in dims[:1] if tensor.shape[dim] == sample_count]
    candidates += [0] if tensor.ndim in (1, 2) and tensor.shape[0] % sample_count == 0 else []
    candidates += [dim for dim in dims if tensor.shape[dim] == sample_count]
    if tensor.ndim and not candidates:
        raise ValueError(
            f"The model returns a tensor of shape {tuple(tensor.shape)} for {sample_count} samples, so its "
            "outputs cannot be joined. Return only scalars, and tensors that have a batch dimension. "
            "If the batch is a list of samples, pass dim=None to split_batches."
        )
    return candidates[0] if candidates else 0
