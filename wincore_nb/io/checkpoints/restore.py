"""Loads saved values into the user's objects in place, after validating all of them."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from wincore_nb._torch import rng_state
from wincore_nb.io.checkpoints.state_dict_keys import adapt_state_dict_keys, create_key_cleaner
from wincore_nb.io.checkpoints.state_encoder import StateEncoder, get_parameters_by_index, has_state
from wincore_nb.io.checkpoints.type_codecs import (
    StatePath,
    TypeTable,
    decode_types,
    format_key_path,
    get_field_names,
)
from wincore_nb.io.errors import CheckpointError
from wincore_nb.results.formatting import format_list


class StateMismatchError(Exception):
    """A saved value does not match the object that it is to be loaded into."""


def check_restorable(name: str, target: object) -> None:
    """Raise `TypeError` if `target` cannot be modified in place."""
    containers = (MutableMapping, list, deque, set, Tensor, np.ndarray)
    if not (
        target is None
        or isinstance(target, containers)
        or _requires_in_place_load(target)
        or _get_fields(target) is not None
    ):
        raise TypeError(
            f"{name} is of type {type(target).__name__}, which cannot be changed in place. Omit it, and "
            f"read saver.state[{name!r}] after restore()."
        )


def _get_fields(value: object) -> dict[str, Any] | None:
    names = get_field_names(value)
    return None if names is None else {name: getattr(value, name) for name in names}


def _requires_in_place_load(value: Any) -> bool:
    """Return whether other objects may reference `value`, so that it must be modified and not replaced."""
    if isinstance(value, tuple):
        return any(map(_requires_in_place_load, value))
    return has_state(value) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf)


class StateLoader:
    """Loads state in two phases: `plan_load` validates each target, and only `apply_plan` modifies them."""

    def __init__(self, types: TypeTable) -> None:
        self._mixed_dtype_keys = {
            key_path: detail for key_path, (name, detail) in types.items() if name == "optimizer"
        }
        self._actions: list[Callable[[], object]] = []
        self.modules: dict[StatePath, nn.Module] = {}

    def apply_plan(self) -> None:
        with torch.no_grad():
            for action in self._actions:
                action()

    def plan_load(self, target: Any, saved: Any, key_path: StatePath) -> Any:
        """Validate `saved` against `target`, and queue the actions that load it.

        Returns:
            The value for the parent container to hold at `key_path`: `target`, or else its replacement.

        Raises:
            StateMismatchError: `saved` does not match `target`.
        """
        is_top_level = len(key_path) == 1
        add_action = self._actions.append
        if isinstance(target, nn.Module):
            self.modules[key_path] = target
            add_action(partial(target.load_state_dict, _match_module_state(target, saved, key_path)))
        elif isinstance(target, Optimizer):
            _check_param_groups(target, saved, key_path)
            add_action(partial(load_optimizer_state, target, saved, self._mixed_dtype_keys.get(key_path, [])))
        elif isinstance(target, rng_state.GENERATOR_TYPES):
            add_action(partial(rng_state.set_generator_state, target, saved))
        elif has_state(target):
            # A disabled GradScaler saves an empty dict, which an enabled one rejects.
            if not (isinstance(target, torch.GradScaler) and saved == {}):
                add_action(partial(target.load_state_dict, saved))
        elif isinstance(target, (Tensor, np.ndarray)) and (is_top_level or _requires_in_place_load(target)):
            array_type = Tensor if isinstance(target, Tensor) else np.ndarray
            if not isinstance(saved, array_type) or saved.shape != target.shape:
                raise StateMismatchError(
                    f"{format_key_path(key_path)} has shape {tuple(target.shape)}, unlike the saved value"
                )
            add_action(partial(operator.setitem, target, ..., saved))
        elif isinstance(target, MutableMapping) and isinstance(saved, Mapping):
            add_action(
                partial(_replace_contents, target, target.update, self._plan_items(target, saved, key_path))
            )
        elif (attributes := _get_fields(target)) is not None and isinstance(
            _get_fields(saved) or saved, Mapping
        ):
            for name, value in self._plan_items(attributes, _get_fields(saved) or saved, key_path).items():
                add_action(partial(object.__setattr__, target, name, value))
        elif isinstance(target, (list, deque)) and isinstance(saved, (list, deque, tuple)):
            items = self._plan_items(dict(enumerate(target)), dict(enumerate(saved)), key_path)
            add_action(partial(_replace_contents, target, target.extend, list(items.values())))
        elif (
            isinstance(target, tuple) and _requires_in_place_load(target) and isinstance(saved, (list, tuple))
        ):
            items = self._plan_items(dict(enumerate(target)), dict(enumerate(saved)), key_path)
            return getattr(target, "_make", tuple)(items.values())
        elif isinstance(target, set) and isinstance(saved, (set, frozenset)):
            add_action(partial(_replace_contents, target, target.update, saved))
        elif is_top_level or _requires_in_place_load(target):
            raise StateMismatchError(
                f"{format_key_path(key_path)} is a {type(target).__name__}, "
                f"but a {type(saved).__name__} was saved"
            )
        else:
            return saved
        return target

    def _plan_items(
        self, target: Mapping[Any, Any], saved: Mapping[Any, Any], key_path: StatePath
    ) -> dict[Any, Any]:
        """Plan the load of each item of a container, and return the container's new contents."""
        for key in target.keys() - saved.keys():
            if _requires_in_place_load(target[key]):
                raise StateMismatchError(f"{format_key_path((*key_path, key))} was not saved")
        # A container that occurs under several keys, as in [[]] * 3, is loaded in place for only the first.
        seen_ids: set[int] = set()
        result = {}
        for key, value in saved.items():
            item = target.get(key)
            is_duplicate = id(item) in seen_ids and not _requires_in_place_load(item)
            result[key] = (
                value if item is None or is_duplicate else self.plan_load(item, value, (*key_path, key))
            )
            seen_ids.add(id(item))
        return result


class TargetBackup:
    """A host copy of the targets, since an object's own `load_state_dict` can fail after changing it."""

    def __init__(self, targets: Mapping[str, Any]) -> None:
        self._targets = targets
        self._copies: dict[str, tuple[Any, TypeTable]] = {}
        for name, target in targets.items():
            encoder = StateEncoder()
            with suppress(Exception):  # for example, a lazy module has no state before it is loaded
                self._copies[name] = encoder(target, (name,)), encoder.types

    def roll_back(self) -> list[str]:
        """Load the copies into the targets, and return the names of those for which that failed."""
        failed_names = []
        for name, target in self._targets.items():
            try:
                state, types = self._copies[name]
                loader = StateLoader(types)
                loader.plan_load(target, decode_types({name: state}, types)[name], (name,))
                loader.apply_plan()
            except (Exception, KeyboardInterrupt):  # the caller raises the first error
                failed_names.append(name)
        return failed_names


def _replace_contents(target: Any, add: Callable[[Any], object], items: Any) -> None:
    target.clear()
    add(items)


def _match_module_state(model: nn.Module, saved: Any, key_path: StatePath) -> dict[str, Any]:
    """Return `saved` with the keys that `model` uses, after checking its keys and parameter shapes."""
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        raise StateMismatchError(
            f"{format_key_path(key_path)} is a module, but the saved value is not a module state dict"
        )
    state = adapt_state_dict_keys(model, saved)
    model_state = model.state_dict(keep_vars=True)
    clean_key = create_key_cleaner(model)
    # Buffers are left to the module: a quantization observer resizes its own as it loads.
    resized = [
        f"{clean_key(key)} {tuple(value.shape)}, saved as {tuple(getattr(state[key], 'shape', ()))}"
        for key, value in model_state.items()
        if isinstance(value, nn.Parameter)
        and not is_lazy(value)
        and key in state
        and getattr(state[key], "shape", None) != value.shape
    ]
    mismatches = {
        "has the unsaved": [clean_key(key) for key in model_state if key not in state],
        "lacks the saved": [key for key in state if key not in model_state],
        "has resized": resized,
    }
    if descriptions := [f"{label} {format_list('key', keys)}" for label, keys in mismatches.items() if keys]:
        raise StateMismatchError(f"{format_key_path(key_path)} {'; '.join(descriptions)}")
    return state


def _check_param_groups(optimizer: Optimizer, saved: Any, key_path: StatePath) -> None:
    if not isinstance(saved, Mapping) or "param_groups" not in saved:
        raise StateMismatchError(
            f"{format_key_path(key_path)} is an optimizer, but the saved value is not an optimizer state"
        )
    actual_sizes, saved_sizes = (
        [len(group["params"]) for group in groups]
        for groups in (optimizer.param_groups, saved["param_groups"])
    )
    if actual_sizes != saved_sizes:
        raise StateMismatchError(
            f"{format_key_path(key_path)} has groups of {actual_sizes} parameters, "
            f"but the saved one had {saved_sizes}"
        )


def load_optimizer_state(
    optimizer: Optimizer, saved: dict[str, Any], mixed_dtype_keys: list[tuple[int, str]]
) -> None:
    """Load `saved`, casting each state tensor to its parameter's dtype.

    The (parameter index, key) pairs in `mixed_dtype_keys` keep their saved dtype, as the fp32 state of
    bf16 weights must.
    """
    # torch versions that have this context manager warn unless the casting behavior is set explicitly.
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):
        optimizer.load_state_dict(saved)
    parameters = get_parameters_by_index(optimizer, saved)
    for index, key in mixed_dtype_keys:
        state = optimizer.state[parameters[index]]
        state[key] = saved["state"][index][key].to(state[key].device)


def plan_restore(
    targets: dict[str, Any], entries: dict[str, Any], types: TypeTable, path: Path
) -> StateLoader:
    """Validate the `entries` of the checkpoint at `path` against `targets`, and change nothing.

    Raises:
        CheckpointError: They do not match.
    """
    loader = StateLoader(types)
    try:
        for name, target in targets.items():
            if name not in entries:
                raise StateMismatchError(f"it has no {name!r}, only the {format_list('name', list(entries))}")
            loader.plan_load(target, entries[name], (name,))
    except StateMismatchError as mismatch:
        raise CheckpointError(
            f"{path} does not match the targets: {mismatch}. Nothing was changed. Build the objects "
            "as they were when it was saved, or use another directory."
        ) from None
    return loader


def apply_or_roll_back(loader: StateLoader, backup: TargetBackup, path: Path) -> None:
    """Load the checkpoint into the targets. On failure, restore `backup` and raise."""
    try:
        loader.apply_plan()
    except BaseException as error:
        failed_names = backup.roll_back()
        if not isinstance(error, Exception):
            raise
        outcome = "Nothing was changed."
        if failed_names:
            outcome = f"The {format_list('target', failed_names)} may be partly loaded; no other was changed."
        raise CheckpointError(f"{path} could not be loaded: {str(error).rstrip('.')}. {outcome}") from error
