"""Lists and unwraps the members of a class."""

from __future__ import annotations

from functools import cached_property
from types import MemberDescriptorType
from typing import Any


def get_underlying_function(member: Any) -> Any:
    """Return the function inside a property, static method or class method, or else `member`."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.func if isinstance(member, cached_property) else member


def list_slots(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    """Return the name and descriptor of each slot of `cls`, in method resolution order."""
    return [
        (name, member)
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
