"""The memory layout of WGSL types, and the packing of Python values into them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wincore_nb._utils.integers import round_up
from wincore_nb.kernels.signature import KernelParameter
from wincore_nb.kernels.webgpu.device import ByteArray
from wincore_nb.kernels.webgpu.source import WgslDeclaration, split_attributes, split_list

# The dtype of each scalar type, and the `struct` format of the number that `KernelParameter` gives for it.
_SCALARS = {
    "f16": (torch.float16, "H"),
    "f32": (torch.float32, "f"),
    "f64": (torch.float64, "d"),
    "i32": (torch.int32, "i"),
    "u32": (torch.uint32, "I"),
    "i64": (torch.int64, "q"),
    "u64": (torch.uint64, "Q"),
    "bool": (torch.uint32, "I"),  # only in workgroup memory
}
_SCALAR_BY_SUFFIX = {"f": "f32", "h": "f16", "i": "i32", "u": "u32"}


class WgslMember(NamedTuple):
    """A member of a struct, with its offset in bytes."""

    name: str
    offset: int
    type: WgslType


@dataclass(frozen=True)
class WgslType:
    """A scalar, a struct, or a sequence: a vector, a matrix of column vectors, or an array.

    Attributes:
        size: The size in bytes. An array of runtime size counts as one element, which is its minimum.
        dtype: The dtype of every scalar in it, or None if they differ.
        format: The `struct` format of a scalar.
        count: The length of a sequence, or None if it is set at run time.
        stride: The bytes between the elements of a sequence.
    """

    name: str
    size: int
    alignment: int
    dtype: torch.dtype | None
    format: str = ""
    element: WgslType | None = None
    count: int | None = None
    stride: int = 0
    members: tuple[WgslMember, ...] = ()

    @property
    def natural_alignment(self) -> int:
        """The alignment without the `@align` attributes of its members."""
        if self.members:
            return max(member.type.natural_alignment for member in self.members)
        return (
            self.element.natural_alignment
            if self.name.startswith("array") and self.element
            else self.alignment
        )

    def find_struct(self) -> WgslType | None:
        """Return the struct that this type is or is an array of, if there is one."""
        return self if self.members else self.element and self.element.find_struct()

    def find_runtime_array(self) -> WgslMember | None:
        """Return the array of runtime size that this type is or ends with, if there is one."""
        last = self.members[-1] if self.members else WgslMember("", 0, self)
        return last if last.type.element and last.type.count is None else None


def _create_sequence_type(name: str, element: WgslType, count: int | None) -> WgslType:
    stride = round_up(element.size, element.alignment)
    return WgslType(name, (count or 1) * stride, element.alignment, element.dtype, "", element, count, stride)


def _create_vector_type(name: str, element: WgslType, count: int) -> WgslType:
    return replace(_create_sequence_type(name, element, count), alignment=element.size * round_up(count, 2))


class WgslTypeResolver:
    """Computes the layout of the types in a valid WGSL module.

    Args:
        declarations: The module's declarations.
        evaluate_integer: Returns the value of a constant expression in the module.
    """

    def __init__(
        self, declarations: Mapping[str, WgslDeclaration], evaluate_integer: Callable[[str], int]
    ) -> None:
        self._declarations, self._evaluate_integer = declarations, evaluate_integer
        self._structs: dict[str, WgslType] = {}

    def resolve_type(self, text: str) -> WgslType:
        """Return the layout of the type `text`, or raise `TypeError` if it cannot be in a buffer."""
        text = " ".join(text.split())
        name, _, template = (part.strip() for part in text.removesuffix(">").partition("<"))
        if declaration := self._declarations.get(name):
            if declaration.keyword == "alias":
                return self.resolve_type(declaration.text.partition("=")[2])
            if name not in self._structs:
                self._structs[name] = self._resolve_struct(declaration)
            return self._structs[name]
        if name in _SCALARS:
            dtype, code = _SCALARS[name]
            return WgslType(name, dtype.itemsize, dtype.itemsize, dtype, code)
        arguments = split_list(template)
        if name == "atomic":
            return self.resolve_type(arguments[0])
        if name == "array":
            count = self._evaluate_integer(arguments[1]) if arguments[1:] else None
            return _create_sequence_type(text, self.resolve_type(arguments[0]), count)
        if match := re.fullmatch(r"(?:vec|mat(\d)x)(\d)([fhiu]?)", name):
            scalar = self.resolve_type(_SCALAR_BY_SUFFIX.get(match[3]) or arguments[0])
            vector = _create_vector_type(f"vec{match[2]}<{scalar.name}>", scalar, int(match[2]))
            return _create_sequence_type(text, vector, int(match[1])) if match[1] else vector
        raise TypeError(f"{text} cannot be stored in a buffer")

    def _resolve_struct(self, declaration: WgslDeclaration) -> WgslType:
        """Lay out a struct. Raise `TypeError` if wgpu would lay it out otherwise than WGSL specifies."""
        members, end, struct_alignment = [], 0, 1
        for member_text in split_list(declaration.text.strip()[1:-1]):
            attributes, member_text = split_attributes(member_text)
            name, _, type_text = (part.strip() for part in member_text.partition(":"))
            member_type = self.resolve_type(type_text)
            alignment, size = (
                self._evaluate_integer(attributes[key][0]) if key in attributes else default
                for key, default in (("align", member_type.alignment), ("size", member_type.size))
            )
            # wgpu ignores the @align attributes inside a nested struct when it places that struct.
            if "align" not in attributes and alignment != member_type.natural_alignment:
                raise TypeError(
                    f"{declaration.name}.{name} needs @align({alignment}), since its type has that"
                )
            members.append(WgslMember(name, offset := round_up(end, alignment), member_type))
            end = offset + size
            struct_alignment = max(struct_alignment, alignment)
        dtypes = {member.type.dtype for member in members}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        size = round_up(end, struct_alignment)
        return WgslType(declaration.name, size, struct_alignment, dtype, members=tuple(members))


def pack_value(name: str, value: Any, wgsl_type: WgslType) -> ByteArray:
    """Validate a Python value and return its bytes.

    Args:
        name: The value's name in error messages.
        value: A number for a scalar, or a sequence for a vector, matrix or array. For a struct, a mapping,
            named tuple or dataclass by member name, or a sequence in member order.
        wgsl_type: A type of fixed size.

    Raises:
        TypeError: The value's structure or a number's type does not match.
        OverflowError: An integer does not fit its type.
    """
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    if wgsl_type.format:
        number = KernelParameter(name, wgsl_type.dtype, wgsl_type.format).convert_argument(value)
        return np.array([number], wgsl_type.format).view(np.uint8)
    members = wgsl_type.members
    if wgsl_type.element:
        indices = range(wgsl_type.count or 0)
        members = tuple(WgslMember(f"[{i}]", i * wgsl_type.stride, wgsl_type.element) for i in indices)
    data = np.zeros(wgsl_type.size, np.uint8)
    for member, item in zip(members, _list_member_values(name, value, wgsl_type), strict=True):
        path = f"{name}{'' if wgsl_type.element else '.'}{member.name}"
        data[member.offset : member.offset + member.type.size] = pack_value(path, item, member.type)
    return data


def _list_member_values(name: str, value: Any, wgsl_type: WgslType) -> list[Any]:
    names = [member.name for member in wgsl_type.members]
    if names and is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif names and hasattr(value, "_asdict"):
        value = value._asdict()
    if names and isinstance(value, Mapping):
        if value.keys() != set(names):
            raise TypeError(f"{name} is a {wgsl_type.name} with the members {names}, got {list(value)}.")
        return [value[member_name] for member_name in names]
    count = len(names) or wgsl_type.count
    if not isinstance(value, list | tuple) or len(value) != count:
        expected = f"a dict with the keys {names}" if names else f"a sequence of {count} values"
        actual = f"{len(value)} values" if isinstance(value, list | tuple) else f"a {type(value).__name__}"
        raise TypeError(f"{name} is a {wgsl_type.name}, so it must be {expected}, not {actual}.")
    return list(value)
