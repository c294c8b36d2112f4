"""Converts the user's hyperparameters to JSON values that are safe to store in a run file."""

from __future__ import annotations

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

_MAX_VALUES = 10_000
_MAX_DEPTH = 16
_MAX_LIST_LENGTH = 100  # a longer one is data, not a hyperparameter
_MAX_TEXT_LENGTH = 200
_REDACTED = "<redacted>"
_SECRET_KEY = re.compile(
    r"passw(or)?d|secret|credential|(api|access|private|wandb|license).?key|(^|[_.-])(key|auth|pwd)$"
    r"|authorization|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$",
    re.IGNORECASE,
)
_CREDENTIALS = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|(?<=\?)\S+=\S+"  # in a URL
    r"|\b(?:hf|gh[opsur])_[A-Za-z0-9]{30,}|\b(?:sk-|github_pat_|glpat-|xox[abp]-|wandb_v1_|eyJ)[\w.-]{20,}"
)


def convert_config(config: object) -> dict[str, Any]:
    """Return a copy of `config` that has only JSON values, and no passwords, tokens or keys.

    Args:
        config: A mapping, a dataclass, a named tuple, or an object or class whose attributes are settings.

    Raises:
        TypeError: `config` is none of these.
        ValueError: `config` has too many values.
    """
    items = _get_items(config, accepts_any_object=True)
    if items is None:
        raise TypeError(
            f"config must be a dict, a dataclass or an argparse.Namespace, got {type(config).__name__}."
        )
    value_count = 0

    def convert_value(key: str, value: Any, depth: int) -> Any:
        nonlocal value_count
        if (value_count := value_count + 1) > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(
                f"config must have at most {_MAX_VALUES:,} values in at most {_MAX_DEPTH} levels, and "
                f"exceeds that at {key!r}."
            )
        if (nested := _get_items(value)) is not None:
            is_secret = _SECRET_KEY.search(key)
            return {
                str(name): convert_value(key if is_secret else str(name), item, depth + 1)
                for name, item in nested.items()
            }
        if getattr(value, "shape", None) == ():  # a NumPy scalar or a 0-dimensional tensor
            value = value.item()
        if isinstance(value, Collection) and not isinstance(value, str | bytes | Enum):
            if hasattr(value, "shape") or len(value) > _MAX_LIST_LENGTH:
                return f"<{type(value).__name__}>"
            elements = sorted(value, key=str) if isinstance(value, set | frozenset) else value
            return [convert_value(key, element, depth + 1) for element in elements]
        scalar = _convert_scalar(value)
        return _REDACTED if isinstance(scalar, str) and _SECRET_KEY.search(key) else scalar

    return {str(key): convert_value(str(key), value, 1) for key, value in items.items()}


def parse_config_argument(text: str, evaluate: Callable[[str], object] | None = None) -> dict[str, Any]:
    """Parse one value of `--config`: KEY=VALUE, a .json or .toml file, or a JSON object.

    Args:
        text: The argument.
        evaluate: In a notebook, evaluates any other argument as a Python expression.

    Raises:
        ValueError: `text` has none of these forms.
        OSError: The file cannot be read.
    """
    config: object
    if match := re.fullmatch(r"([\w./-]+)=(.*)", text, re.DOTALL):
        try:
            config = {match[1]: json.loads(match[2])}
        except ValueError:
            config = {match[1]: {"True": True, "False": False, "None": None}.get(match[2], match[2])}
    elif text.lower().endswith((".json", ".toml")):
        content = Path(text).expanduser().read_text("utf-8-sig")
        config = json.loads(content) if text.lower().endswith(".json") else tomllib.loads(content)
    elif evaluate:
        config = evaluate(text)
    elif text.lstrip().startswith("{"):
        config = json.loads(text)
    else:
        raise ValueError(
            f"--config must be KEY=VALUE, a JSON object, or a .json or .toml file, got {text!r}."
        )
    try:
        return convert_config(config)
    except TypeError as error:
        raise ValueError(f"--{error}") from None


def _get_items(value: Any, accepts_any_object: bool = False) -> Mapping[Any, Any] | None:
    """Return the named settings in `value`, or None if it is not a group of settings."""
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {
            field.name: getattr(value, field.name) for field in fields(value) if hasattr(value, field.name)
        }
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    is_settings_object = accepts_any_object or re.search("Namespace|Config|Settings", type(value).__name__)
    if not is_settings_object or not hasattr(value, "__dict__"):
        return None
    attributes: dict[str, Any] = {}
    for owner in (*(value if isinstance(value, type) else type(value)).__mro__[::-1], value):
        attributes |= vars(owner)
    return {
        name: item
        for name, item in attributes.items()
        if not name.startswith("_") and not hasattr(type(item), "__get__")  # methods and properties
    }


def _convert_scalar(value: Any) -> bool | int | float | str | None:
    """Convert a single value. An unknown object becomes its class name, since its repr may hold anything."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, str | os.PathLike) or type(value).__name__ in ("dtype", "device"):
        return _CREDENTIALS.sub(_REDACTED, str(value)[: 10 * _MAX_TEXT_LENGTH])[:_MAX_TEXT_LENGTH]
    return str(getattr(value, "__name__", type(value).__name__))
