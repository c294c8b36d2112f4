"""Compiles a model block by block, which takes a fraction of the time that the whole model would."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch import nn

from wincore_nb.compile import safe_compile
from wincore_nb.tune.changes import require_repeated_blocks


def compile_blocks(model: nn.Module, **compile_kwargs: Any) -> None:
    """Compile each repeated block with `safe_compile`. Equal blocks share one compilation.

    In a causal language model of transformers, the loss is compiled too. A training pass then fills the KV
    cache only if it is called with `use_cache=True` or `past_key_values`.

    Args:
        model: A model with repeated blocks in a Sequential or ModuleList. It is modified in place.
        **compile_kwargs: Passed to `torch.compile`.

    Raises:
        ValueError: `model` has no repeated blocks.
    """
    blocks = require_repeated_blocks(model, "Use wc.safe_compile(model) instead.")
    for block in blocks:
        forward = block.forward.__wrapped__ if isinstance(block.forward, CachelessForward) else block.forward
        block.forward = safe_compile(forward, **compile_kwargs)
    for layer in model.modules():
        if getattr(layer, "loss_type", None) == "ForCausalLM":
            vars(layer)["_loss_function"] = safe_compile(layer.loss_function, **compile_kwargs)
    # Each block writes its own entry of the cache, and would be compiled separately. `use_cache=False` is no
    # substitute: in a CUDA graph, transformers then replaces causal attention with a slower explicit mask.
    if getattr(getattr(model, "config", None), "use_cache", False):
        model.forward = model_forward = CacheTrackingForward(model)
        for block in blocks:
            block.forward = CachelessForward(block.forward, model_forward)


class CacheTrackingForward:
    """The `forward` of a transformers model, which records whether the running call needs its KV cache."""

    __wrapped__: Callable[..., Any]

    def __init__(self, model: nn.Module) -> None:
        update_wrapper(self, model.forward, assigned=(), updated=())
        self.needs_cache, self._model = True, model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_requested = kwargs.get("use_cache") or any(map(_is_kv_cache, (*args, *kwargs.values())))
        self.needs_cache = bool(is_requested) or not (self._model.training and torch.is_grad_enabled())
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self.needs_cache = True


class CachelessForward:
    """The `forward` of a block, which receives None in place of a KV cache that the model does not need."""

    __wrapped__: Callable[..., Any]

    def __init__(self, forward: Callable[..., Any], model_forward: CacheTrackingForward) -> None:
        update_wrapper(self, forward, assigned=(), updated=())
        self._model_forward = model_forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._model_forward.needs_cache:
            args = tuple(None if _is_kv_cache(value) else value for value in args)
            kwargs = {name: None if _is_kv_cache(value) else value for name, value in kwargs.items()}
        return self.__wrapped__(*args, **kwargs)


def _is_kv_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")
