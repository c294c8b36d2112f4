"""Makes a model return deferred logits, so that its cross-entropy is computed in chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from wincore_nb._torch.function_overrides import complete_kwargs
from wincore_nb.tune.memory.deferred_tensor import (
    GradientContext,
)
from wincore_nb.tune.memory.lazy_logits import LazyLogits, LogitFactors

DEFAULT_CHUNK_COUNT = 8
_PRODUCT_FUNCTIONS = (functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_defers_small_logits = ContextVar("defers_small_logits", default=False)


def chunk_cross_entropy(model: nn.Module, chunk_count: int = DEFAULT_CHUNK_COUNT) -> None:
    """Compute the cross-entropy of a model's output layer in chunks, so that the logits never exist at once.

    The code that computes the loss stays as it is, inside or outside the model. Any use of the logits other
    than reshaping, slicing, scaling, `tanh`, `argmax` and a label's log-probability computes them in full.

    Args:
        model: A model whose widest `nn.Linear` produces the logits, or that layer, or a model that multiplies
            by the weights of its `nn.Embedding`. It is modified in place.
        chunk_count: The number of chunks.

    Raises:
        ValueError: `chunk_count` is below 1, or `model` has no such layer.
    """
    if chunk_count < 1:
        raise ValueError(f"chunk_count must be at least 1, got {chunk_count}.")
    module = model if isinstance(model, nn.Linear) else find_logit_module(model)
    if module is None:
        raise ValueError(
            f"model ({type(model).__name__}) has no nn.Embedding, and does not end in an nn.Linear with more "
            "outputs than inputs. Pass the layer that produces the logits."
        )
    if isinstance(module.forward, DeferredLinearForward | TiedLogitsForward):
        module.forward.chunk_count = chunk_count
    else:
        vars(module)["forward"] = create_deferring_forward(module, chunk_count)


def find_logit_module(model: nn.Module) -> nn.Module | None:
    """Return the output layer, or else `model` if it has an embedding that it may use as one."""
    has_embedding = any(isinstance(each, nn.Embedding) for each in model.modules())
    return find_output_layer(model) or (model if has_embedding else None)


def create_deferring_forward(module: nn.Module, chunk_count: int) -> Callable[..., Any]:
    """Return a `forward` that defers the logits, for a result of `find_logit_module`."""
    if isinstance(module, nn.Linear):
        return DeferredLinearForward(module, chunk_count)
    return TiedLogitsForward(module, chunk_count)


def find_output_layer(model: nn.Module) -> nn.Linear | None:
    """Return the plain `nn.Linear` that is wider than its input and than every other, or is the last one."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    max_width = max((each.out_features for each in layers), default=0)
    widest = [each for each in layers if each.out_features == max_width]
    embedding_sizes = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    for layer in (*(each for each in layers if each.out_features in embedding_sizes), *layers[-1:], *widest):
        is_output = layer is layers[-1] or widest == [layer]
        if is_output and layer.out_features > layer.in_features and type(layer).forward is nn.Linear.forward:
            return layer
    return None


class DeferredLinearForward:
    """The `forward` of an output layer, which returns deferred logits."""

    __wrapped__: Callable[..., Any]

    def __init__(self, layer: nn.Linear, chunk_count: int) -> None:
        update_wrapper(self, layer.forward, assigned=(), updated=())
        self._layer, self.chunk_count = layer, chunk_count

    def __call__(self, input: Tensor) -> Any:
        logits = _defer_logits(input, self._layer.weight, self._layer.bias, self.chunk_count)
        return self.__wrapped__(input) if logits is None else logits


class TiedLogitsForward:
    """The `forward` of a model, in which a product with an embedding's weights gives deferred logits."""

    __wrapped__: Callable[..., Any]

    def __init__(self, model: nn.Module, chunk_count: int) -> None:
        update_wrapper(self, model.forward, assigned=("__name__",), updated=())
        self._embeddings = [each for each in model.modules() if isinstance(each, nn.Embedding)]
        self.chunk_count = chunk_count

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _TiedProductMode([each.weight for each in self._embeddings], self.chunk_count):
            return self.__wrapped__(*args, **kwargs)


class _TiedProductMode(TorchFunctionMode):
    """Defers `F.linear(hidden, weight)` and `hidden @ weight.T` for each of `weights`."""

    def __init__(self, weights: list[Tensor], chunk_count: int) -> None:
        super().__init__()
        self._weights, self._chunk_count = weights, chunk_count

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logits, kwargs = None, complete_kwargs(function, kwargs)
        if function in _PRODUCT_FUNCTIONS and len(args) > 1 and not torch.compiler.is_compiling():
            is_linear = function is functional.linear
            weight = args[1] if is_linear else _get_transposed_base(args[1])
            if weight is not None and any(weight is each for each in self._weights):
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                logits = _defer_logits(args[0], weight, bias, self._chunk_count)
        return function(*args, **kwargs) if logits is None else logits


def _get_transposed_base(matrix: Tensor) -> Tensor | None:
    """Return the tensor of which `matrix` is the transpose, if any."""
    if (base := matrix._base) is None or base.requires_grad != matrix.requires_grad:
        return None
    return base if (base.shape[::-1], base.stride()[::-1]) == (matrix.shape, matrix.stride()) else None


@contextmanager
def defer_small_logits() -> Iterator[None]:
    """Defer logits of any size in the block, so that those of unequal micro-batches can be joined."""
    token = _defers_small_logits.set(True)
    try:
        yield
    finally:
        _defers_small_logits.reset(token)


def _defer_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk_count: int) -> Tensor | None:
    """Return `linear(hidden, weight, bias)` as a deferred tensor, or None if that is of no use."""
    # Text generation has few rows, for which copying the weights would cost more than the logits.
    is_small = not torch.is_grad_enabled() and math.prod(hidden.shape[:-1]) < weight.shape[1]
    if torch.compiler.is_compiling() or (is_small and not _defers_small_logits.get()) or hidden.ndim < 2:
        return None
    autocast_dtype = GradientContext.read_current(hidden.device).autocast_dtype
    dtype = autocast_dtype if autocast_dtype and hidden.dtype != torch.float64 else hidden.dtype
    # Copies, so that logits which are first read after `optimizer.step()` have their original values.
    weight, bias = weight.to(dtype, copy=True), None if bias is None else bias.to(dtype, copy=True)
    factors = LogitFactors(hidden.to(dtype), weight, bias, dtype, hidden.ndim - 1, chunk_count)
    return LazyLogits(factors).create_tensor()
