"""Converts state-dict keys to and from their form without torch.compile and data-parallel wrappers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from wincore_nb._torch.unwrapping import ORIGINAL_MODULE_ATTRIBUTE


def create_key_cleaner(model: nn.Module) -> Callable[[str], str]:
    """Return a function that removes the wrapper prefixes from a key or submodule name of `model`."""

    # The module tree is traversed because an ordinary submodule may also be named `module`.
    @cache
    def resolve_name(name: str) -> tuple[nn.Module | None, tuple[str, ...]]:
        if not name:
            return model, ()
        head, _, last = name.rpartition(".")
        parent, parts = resolve_name(head)
        is_wrapper = last == ORIGINAL_MODULE_ATTRIBUTE or (
            last == "module" and isinstance(parent, (DataParallel, DistributedDataParallel))
        )
        # A TorchScript module's container of children has no `get`.
        child = parent._modules[last] if parent is not None and last in parent._modules else None
        return child, parts if is_wrapper else (*parts, last)

    def clean_key(name: str) -> str:
        return ".".join(resolve_name(name)[1])

    return clean_key


def clean_state_dict(model: nn.Module) -> dict[str, Any]:
    """Get a model's state dict without the key prefixes of torch.compile, DDP and DataParallel.

    Args:
        model: A module, wrapped at any depth or not at all.

    Returns:
        A state dict that the unwrapped model loads. Its tensors are not copies.
    """
    model_state = model.state_dict()
    if not any(ORIGINAL_MODULE_ATTRIBUTE in key or "module" in key for key in model_state):
        return model_state
    clean_key = create_key_cleaner(model)
    state: Any = OrderedDict((clean_key(key), value) for key, value in model_state.items())
    state._metadata = OrderedDict(
        (clean_key(name), data) for name, data in get_version_metadata(model_state).items()
    )
    return state  # type: ignore[no-any-return]


def adapt_state_dict_keys(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the clean `state` with the wrapper prefixes that `model` uses. Unknown keys are unchanged."""
    model_state = model.state_dict()
    clean_key = create_key_cleaner(model)
    if model_state.keys() == state.keys():
        return state  # type: ignore[return-value]
    keys = {clean_key(key): key for key in model_state}
    saved_metadata = get_version_metadata(state)
    result: Any = OrderedDict((keys.get(key, key), value) for key, value in state.items())
    result._metadata = {
        name: saved_metadata[clean_key(name)]
        for name in get_version_metadata(model_state)
        if clean_key(name) in saved_metadata
    }
    return result  # type: ignore[no-any-return]


def get_version_metadata(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the version of each submodule that a module's state dict records."""
    return getattr(state, "_metadata", {})
