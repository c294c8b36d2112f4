"""Configures torch's CUDA allocator so that its cache fragments less."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wincore_nb._torch import private_api
from wincore_nb._torch.environment_variables import VARIABLE_NAMES

# Only Linux builds have expandable segments. Elsewhere, a large block that is never split can be released.
_SETTING = "expandable_segments:True" if sys.platform == "linux" else "max_split_size_mb:32"
_added_settings: list[str] = []  # torch 2.11 cannot report its settings


def reduce_fragmentation() -> None:
    """Make more of torch's CUDA cache reusable, for a step whose tensors fit but which runs out of memory.

    It adds `expandable_segments:True` to the settings in `PYTORCH_ALLOC_CONF`, or on Windows
    `max_split_size_mb:32`. It needs no restart, and applies to the memory that is allocated afterwards.
    """
    _apply_settings([_SETTING])


def is_fragmentation_reduced() -> bool:
    """Return whether `reduce_fragmentation` or the environment has made that setting."""
    return _SETTING in (*_added_settings, *_get_environment_settings().replace(" ", "").split(","))


@contextmanager
def preserve_allocator_settings() -> Iterator[None]:
    """Revert a call of `reduce_fragmentation` in the block."""
    previous = list(_added_settings)
    try:
        yield
    finally:
        if _added_settings != previous:
            _apply_settings(previous)


def _get_environment_settings() -> str:
    names = (name for name in VARIABLE_NAMES if name.endswith("ALLOC_CONF"))
    return next((os.environ[name] for name in names if name in os.environ), "")


def _apply_settings(added_settings: list[str]) -> None:
    # An omitted setting returns to its default, except for the first. A later one overrides an earlier one.
    settings = ("expandable_segments:False", _get_environment_settings(), *added_settings)
    private_api.set_allocator_settings(",".join(filter(None, settings)))
    _added_settings[:] = added_settings
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
