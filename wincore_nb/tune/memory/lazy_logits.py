"""Logits kept as the factors of their product, whose cross-entropy is computed a chunk of rows at a time."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from wincore_nb.tune.memory.deferred_tensor import (
    GradientContext,
    LazyValue,
    TensorCall,
    create_meta_tensor,
    get_pending_value,
)

_ELEMENTWISE_NAMES = ("mul", "rmul", "div", "truediv", "tanh")  # for a temperature or a soft cap
_CAST_NAMES = ("float", "to", "contiguous")
_RESHAPE_NAMES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_TRANSPOSE_NAMES = ("transpose", "permute", "movedim", "swapaxes")
_LOSS_SIGNATURES = {
    each.__name__: inspect.signature(each) for each in (functional.cross_entropy, functional.nll_loss)
}


@dataclass(frozen=True)
class LogitFactors:
    """Logits as `linear(hidden, weight, bias).to(dtype).movedim(-1, class_dim)`, or their log-softmax.

    `transforms` are elementwise functions, which are applied after the cast.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    class_dim: int
    chunk_count: int
    transforms: tuple[Callable[[Tensor], Tensor], ...] = ()
    is_normalized: bool = False

    def compute_rows(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            logits = functional.linear(hidden, self.weight, self.bias).to(self.dtype)
            return reduce(lambda values, transform: transform(values), self.transforms, logits)

    def split_rows(self, tensor: Tensor) -> tuple[Tensor, ...]:
        count = max(1, min(self.chunk_count, len(tensor)))  # `Tensor.chunk` may return fewer
        size, remainder = divmod(len(tensor), count)
        return torch.split(tensor, [size + (index < remainder) for index in range(count)])


class LazyLogits(LazyValue):
    """Applies reshapes and slices to the hidden states, until a cross-entropy consumes them."""

    def __init__(self, factors: LogitFactors) -> None:
        self.factors = factors
        shape = list(factors.hidden.shape[:-1])
        shape.insert(factors.class_dim, len(factors.weight))
        requires_grad = factors.hidden.requires_grad or factors.weight.requires_grad
        super().__init__(create_meta_tensor(shape, factors.dtype, requires_grad), factors.hidden.device)

    def compute_value(self) -> Tensor:
        factors = self.factors
        with GradientContext(self.meta.requires_grad, self.device.type, None).restore_modes():
            logits = factors.compute_rows(factors.hidden)
            return (logits.log_softmax(-1) if factors.is_normalized else logits).movedim(
                -1, factors.class_dim
            )

    def intercept_call(self, call: TensorCall) -> Any:
        if not call.args or get_pending_value(call.args[0]) is not self:
            return NotImplemented
        if call.name in _LOSS_SIGNATURES and call.function is getattr(functional, call.name):
            return self._compute_loss(call)
        if call.name == "gather" and self.factors.is_normalized:
            return self._gather_log_probabilities(call)
        if call.name == "argmax" and self._reduces_classes(call):
            rows = self.factors.split_rows(self.factors.hidden.flatten(0, -2))
            with torch.no_grad():
                indices = torch.cat([self.factors.compute_rows(each).argmax(-1) for each in rows])
            return indices.view(self.factors.hidden.shape[:-1])
        factors = self._transform_factors(call)
        if factors and call.name == "detach":
            bias = None if factors.bias is None else factors.bias.detach()
            factors = replace(
                factors, hidden=factors.hidden.detach(), weight=factors.weight.detach(), bias=bias
            )
        if factors is self.factors:
            return call.args[0]
        return LazyLogits(factors).create_tensor() if factors else NotImplemented

    def _reduces_classes(self, call: TensorCall) -> bool:
        """Return whether the only argument of `call` is the class dimension."""
        options = {name: value for name, value in call.kwargs.items() if name != "_stacklevel"}
        arguments = [each for each in (*call.args[1:], *options.values()) if each is not None]
        return arguments in ([self.factors.class_dim], [self.factors.class_dim - self.meta.ndim])

    def _transform_factors(self, call: TensorCall) -> LogitFactors | None:
        """Return the factors of the result of `call`, or None if it needs the logits."""
        factors, name = self.factors, call.name
        hidden, is_class_last = factors.hidden, factors.class_dim == self.meta.ndim - 1
        if name == "detach":
            return factors
        if name == "log_softmax" and self._reduces_classes(call):
            return replace(factors, is_normalized=True)
        if name.strip("_") in _ELEMENTWISE_NAMES and name.endswith("__") == name.endswith("_"):
            function, numbers = call.function, call.args[1:]
            if factors.is_normalized or call.kwargs or not all(isinstance(x, int | float) for x in numbers):
                return None
            return replace(factors, transforms=(*factors.transforms, lambda x: function(x, *numbers)))
        if name == "__getitem__" and is_class_last and _keeps_last_dimension(call.args[1], hidden.ndim):
            hidden = hidden[call.args[1]]
            return replace(factors, hidden=hidden, class_dim=hidden.ndim - 1) if hidden.ndim > 1 else None
        is_supported = name in (*_CAST_NAMES, *_RESHAPE_NAMES, *_TRANSPOSE_NAMES)
        if not is_supported or call.kwargs.get("copy") or (result := call.infer_result(self.device)) is None:
            return None
        if name in _CAST_NAMES:
            if result.dtype == factors.dtype:
                return factors
            return replace(factors, dtype=result.dtype) if result.is_floating_point() else None
        if name in _TRANSPOSE_NAMES:
            # A size that no other dimension has shows where the class dimension moves.
            marker_shape = [2 if dim == factors.class_dim else 1 for dim in range(self.meta.ndim)]
            class_dim = call.function(torch.empty(marker_shape), *call.args[1:], **call.kwargs).shape.index(2)
            hidden = call.function(hidden.movedim(-1, factors.class_dim), *call.args[1:], **call.kwargs)
            return replace(factors, hidden=hidden.movedim(class_dim, -1), class_dim=class_dim)
        keeps_classes = result.ndim > 1 and result.shape[-1] == len(factors.weight)
        if is_class_last and keeps_classes and result.dtype == factors.dtype:
            hidden = hidden.reshape(*result.shape[:-1], hidden.shape[-1])
            return replace(factors, hidden=hidden, class_dim=hidden.ndim - 1)
        return None

    def _compute_loss(self, call: TensorCall) -> Any:
        factors = self.factors
        options = _LOSS_SIGNATURES[call.name].bind(*call.args, **call.kwargs).arguments
        del options["input"]
        target = options.pop("target")
        uses_legacy_options = any(options.pop(name, None) is not None for name in ("size_average", "reduce"))
        is_cross_entropy = call.name == "cross_entropy" or factors.is_normalized
        has_class_indices = target.dtype == torch.int64 and target.shape == factors.hidden.shape[:-1]
        if uses_legacy_options or not (is_cross_entropy and has_class_indices and factors.class_dim == 1):
            return NotImplemented
        return self._compute_cross_entropy(target, **options)

    def _gather_log_probabilities(self, call: TensorCall) -> Any:
        """Select one class in each row, as preference and policy losses do."""
        arguments, last_dim = (
            dict(zip(("dim", "index"), call.args[1:], strict=False)) | call.kwargs,
            self.meta.ndim - 1,
        )
        if arguments.keys() != {"dim", "index"} or arguments["dim"] not in (-1, last_dim):
            return NotImplemented
        if self.factors.class_dim != last_dim or arguments["index"].shape != (*self.meta.shape[:-1], 1):
            return NotImplemented
        return -self._compute_cross_entropy(arguments["index"].long(), reduction="none")

    def _compute_cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        is_autocast_enabled = torch.is_autocast_enabled(self.device.type)
        factors = replace(self.factors, hidden=self.factors.hidden.flatten(0, -2))
        with torch.autocast(self.device.type, enabled=False):
            loss = _compute_chunked_loss(factors, target.flatten(), **options)
        loss = loss.view(target.shape) if loss.ndim else loss
        return loss if is_autocast_enabled else loss.to(factors.dtype)


def _keeps_last_dimension(index: Any, ndim: int) -> bool:
    """Return whether `tensor[index]` selects all of the last dimension, and leaves it last."""
    items = index if isinstance(index, tuple) else (index,)
    if not items or not all(isinstance(each, int | slice | Tensor) or each is ... for each in items):
        return False
    if items[-1] is ... or (isinstance(items[-1], slice) and items[-1] == slice(None)):
        return items[-1] is not ... or _count_indexed_dimensions(items[:-1]) < ndim
    return all(each is not ... for each in items) and _count_indexed_dimensions(items) < ndim


def _count_indexed_dimensions(items: tuple[Any, ...]) -> int:
    return sum(each.ndim if isinstance(each, Tensor) and each.dtype == torch.bool else 1 for each in items)


def count_scored_labels(target: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    """Return the denominator of a mean cross-entropy on the class indices in `target`."""
    is_scored = target != ignore_index
    return is_scored.sum() if class_weights is None else (class_weights[target * is_scored] * is_scored).sum()


def _compute_chunked_loss(
    factors: LogitFactors,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return `cross_entropy` of the logits of two-dimensional `factors.hidden`, in at least fp32."""
    dtype = torch.promote_types(factors.dtype, torch.float32)
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": "none"}

    def compute_losses(hidden: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            logits = factors.compute_rows(hidden).to(dtype)
            return functional.cross_entropy(
                logits, labels, weight, label_smoothing=label_smoothing, **options
            )

    is_plain = weight is None and not label_smoothing and not factors.transforms
    if hasattr(functional, "linear_cross_entropy") and is_plain and len(target):
        chunk_size = math.ceil(len(target) / factors.chunk_count)
        options["options"] = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_size, chunking_method=None)
        losses = functional.linear_cross_entropy(
            factors.hidden, factors.weight, target, linear_bias=factors.bias, **options
        ).to(dtype)
    else:
        run_chunk = partial(checkpoint, compute_losses, use_reentrant=False, preserve_rng_state=False)
        chunks = zip(factors.split_rows(factors.hidden), factors.split_rows(target), strict=True)
        losses = torch.cat([run_chunk(hidden, labels) for hidden, labels in chunks])
    if reduction == "none":
        return losses
    total = torch.where(target != ignore_index, losses, 0).sum()  # with no labels, the gradient stays finite
    return total / (count_scored_labels(target, weight, ignore_index) if reduction == "mean" else 1)
