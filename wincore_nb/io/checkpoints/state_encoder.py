"""Encodes training state as values that `torch.load(weights_only=True)` accepts.

A value of another type is stored as the closest plain value, and a `TypeTable` records its original
type.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wincore_nb._torch import rng_state
from wincore_nb._torch.tensor_layout import has_dense_layout
from wincore_nb.io.checkpoints.snapshot_buffers import SnapshotBuffers
from wincore_nb.io.checkpoints.state_dict_keys import clean_state_dict, get_version_metadata
from wincore_nb.io.checkpoints.type_codecs import StatePath, TypeTable, encode_type, format_key_path

_ATOMIC_TYPES = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
_BULK_COPY_TYPES = _ATOMIC_TYPES - {int}  # an int needs a size check
_MAX_DEPTH = 100
_MAX_INT_BITS = 2000  # the weights-only unpickler rejects much longer integers


def has_state(value: object) -> bool:
    """Return whether `value` is a random number generator, or has `state_dict` and `load_state_dict`."""
    return isinstance(value, rng_state.GENERATOR_TYPES) or all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


def get_parameters_by_index(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[int, Tensor]:
    """Return the optimizer's parameters, keyed by their indices in its state dict `state`."""
    pairs = zip(state.get("param_groups", ()), optimizer.param_groups, strict=False)
    return {
        index: parameter
        for saved, group in pairs
        for index, parameter in zip(saved["params"], group["params"], strict=False)
    }


def find_mixed_dtype_state(optimizer: Optimizer, state: Mapping[str, Any]) -> list[tuple[int, str]]:
    """Return the (parameter index, key) of each state tensor whose dtype differs from its parameter's."""
    return [
        (index, key)
        for index, parameter in get_parameters_by_index(optimizer, state).items()
        for key, value in state.get("state", {}).get(index, {}).items()
        if key != "step" and isinstance(value, Tensor) and value.dtype != parameter.dtype
    ]


class StateEncoder:
    """Creates plain copies of state.

    With `buffers`, the copied tensors are empty until `buffers.copy_reserved` is called.
    """

    def __init__(self, buffers: SnapshotBuffers | None = None) -> None:
        self.types: TypeTable = {}
        self.tensors: list[Tensor] = []
        self.weights: list[Tensor] = []  # those of `tensors` that training updates
        self.modules: dict[StatePath, nn.Module] = {}
        self._buffers = buffers

    def __call__(self, value: Any, key_path: StatePath, is_owned: bool = False) -> Any:
        """Return a plain copy of `value`, which is at `key_path` in the checkpoint.

        `is_owned` means that a module or optimizer moves these tensors to its own device when loading
        them.
        """
        cls = type(value)
        if cls in _ATOMIC_TYPES and not (cls is int and value.bit_length() > _MAX_INT_BITS):
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value, key_path, is_owned)
        if len(key_path) > _MAX_DEPTH:
            raise ValueError(
                f"{format_key_path(key_path)} contains itself, or is nested over {_MAX_DEPTH} levels deep. "
                "Flatten it."
            )
        if cls is dict or cls is OrderedDict or cls is Counter:
            return self._encode_mapping(cls, value, key_path, is_owned)
        if cls is list or cls is tuple or cls is set:
            item_types = set(map(type, value))
            if item_types <= _BULK_COPY_TYPES or (item_types == {int} and max(map(abs, value)) < 2**64):
                return cls(value)
            if cls is set:
                return {self._encode_key(item, key_path) for item in value}
            return cls([self(item, (*key_path, index), is_owned) for index, item in enumerate(value)])
        if has_state(value):
            return self._encode_stateful(value, key_path)
        name, detail, plain_value = encode_type(value, key_path)
        result = self(plain_value, key_path, is_owned)
        self.types[key_path] = name, detail
        return result

    def _encode_key(self, key: Any, key_path: StatePath) -> Any:
        key = key.item() if isinstance(key, np.generic) else key
        if type(key) is tuple:
            return tuple(self._encode_key(part, key_path) for part in key)
        if type(key) not in _ATOMIC_TYPES and not (type(key) is bytes and key):
            raise TypeError(
                f"{format_key_path(key_path)} has a key or member of type {type(key).__name__}, which a "
                "checkpoint cannot store. Use strings, numbers or tuples of them."
            )
        return key

    def _encode_mapping(self, cls: Any, value: Mapping[Any, Any], key_path: StatePath, is_owned: bool) -> Any:
        result = cls()
        for key, item in value.items():
            key = key if type(key) is str else self._encode_key(key, key_path)
            result[key] = self(item, (*key_path, key), is_owned)
        if cls is OrderedDict and get_version_metadata(value):
            result._metadata = StateEncoder()(get_version_metadata(value), key_path)
        return result

    def _encode_stateful(self, owner: Any, key_path: StatePath) -> Any:
        if isinstance(owner, rng_state.GENERATOR_TYPES):
            return self(rng_state.get_generator_state(owner), key_path)
        if isinstance(owner, nn.Module):
            # Its state_dict is a collective, in which rank 0 would wait for the other ranks indefinitely.
            if any("_fsdp_wrapped_module" in module._modules for module in owner.modules()):
                raise TypeError(
                    f"{format_key_path(key_path)} is sharded by FSDP. Use torch.distributed.checkpoint."
                )
            self.modules[key_path] = owner
            return self(clean_state_dict(owner), key_path, is_owned=True)
        state = owner.state_dict()
        if isinstance(owner, Optimizer):
            self.types[key_path] = "optimizer", find_mixed_dtype_state(owner, state)
            return {key: self(part, (*key_path, key), is_owned=key == "state") for key, part in state.items()}
        if isinstance(owner, LRScheduler):  # its functions come from its constructor, and are not saved
            state = {key: part for key, part in state.items() if not callable(part)}
        return self(state, key_path)

    def _encode_tensor(self, value: Tensor, key_path: StatePath, is_owned: bool) -> Tensor:
        if type(value) not in (Tensor, nn.Parameter) or value.is_meta:
            description = "meta tensor" if value.is_meta else type(value).__name__
            raise TypeError(
                f"{format_key_path(key_path)} is a {description}, but a checkpoint stores only plain tensors "
                "with data. Run a lazy model once first; for a sharded one, use torch.distributed.checkpoint."
            )
        if not is_owned and not value.is_cpu:
            # Each rank has its own GPU, so rank 0's device index would be incorrect for the others.
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            self.types[key_path] = "device", value.device.type if is_distributed else str(value.device)
        is_trainable = is_owned or (value.requires_grad and value.is_leaf)
        value = value.detach()
        if self._buffers and has_dense_layout(value) and value.numel():
            self.tensors.append(self._buffers.reserve_tensor(value))
            self.weights += self.tensors[-1:] * is_trainable
            return self.tensors[-1]
        return value.to("cpu", copy=True)
