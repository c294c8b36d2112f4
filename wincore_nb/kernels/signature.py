"""Parses a kernel's parameter types, and validates and converts arguments for them."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wincore_nb.kernels.errors import CompileError
from wincore_nb.results.formatting import format_dtype

# The (kind, size) from kernels/signature.cuh -> the dtype and its `struct` format.
_ELEMENT_TYPES = {
    (1, 1): (torch.bool, "?"),
    (2, 1): (torch.int8, "b"),
    (2, 2): (torch.int16, "h"),
    (2, 4): (torch.int32, "i"),
    (2, 8): (torch.int64, "q"),
    (3, 1): (torch.uint8, "B"),
    (3, 2): (torch.uint16, "H"),
    (3, 4): (torch.uint32, "I"),
    (3, 8): (torch.uint64, "Q"),
    (4, 2): (torch.float16, "H"),
    (4, 4): (torch.float32, "f"),
    (4, 8): (torch.float64, "d"),
    (5, 2): (torch.bfloat16, "H"),
    (6, 1): (torch.float8_e4m3fn, "B"),
    (7, 1): (torch.float8_e5m2, "B"),
}
_PTX_PARAMETER = re.compile(r"\.param\s+\.([subf])(8|16|32|64)\b.*?([\w$]+)$", re.S)


@dataclass(frozen=True)
class KernelParameter:
    """One parameter of a kernel."""

    name: str
    dtype: torch.dtype | None  # None for `void*` and pointers to other types
    format: str  # for `struct`
    alignment: int = 0  # in bytes for a pointer, and 0 for a value
    is_const: bool = True
    untyped: bool = False  # PTX declares only an integer's width, and a pointer as an integer

    def __str__(self) -> str:
        element = "any" if self.dtype is None else format_dtype(self.dtype)
        if self.untyped:
            return f"{element.removeprefix('uint')}-bit integer{' or tensor' * self.takes_tensor}"
        return f"{element} tensor{', written' * (not self.is_const)}" if self.alignment else element

    @property
    def takes_tensor(self) -> bool:
        return self.alignment > 0

    def convert_argument(self, value: Any) -> Any:
        """Validate `value`, and return the number to pack with `format`. The caller checks devices."""
        if self.takes_tensor and (value is None or isinstance(value, Tensor)):
            return 0 if value is None else self._get_pointer(value)
        if (
            self.dtype is None
            or (self.takes_tensor and not self.untyped)
            or not isinstance(value, Real | np.bool_)
        ):
            advice = " Pass value.item()." if isinstance(value, Tensor) else ""
            raise TypeError(f"{self.name} must be {self}, not a {type(value).__name__}.{advice}")
        if not self.dtype.is_floating_point:
            return self._convert_integer(value, self.dtype)
        if self.format in "fd":
            with np.errstate(over="ignore"):
                return float(np.float32(value) if self.format == "f" else value)
        narrow = torch.tensor(float(value), device="cpu").to(self.dtype)
        return narrow.view(torch.uint16 if self.format == "H" else torch.uint8).item()

    def _convert_integer(self, value: Any, dtype: torch.dtype) -> int:
        if not hasattr(value, "__index__") and not isinstance(value, np.bool_):
            raise TypeError(f"{self.name} must be {self}, not {value!r}.")
        integer = operator.index(int(value))
        bits = 1 if dtype == torch.bool else 8 * dtype.itemsize
        minimum = -(2 ** (bits - 1)) if dtype.is_signed or self.untyped else 0
        if not minimum <= integer < 2 ** (bits - dtype.is_signed):
            raise OverflowError(f"{self.name} is {integer:,}, which does not fit {self}. Use a wider type.")
        return integer % 2**bits if self.untyped else integer

    def _get_pointer(self, tensor: Tensor) -> int:
        if self.dtype not in (None, tensor.dtype) and not self.untyped:
            raise TypeError(f"{self.name} points to {self.dtype}, but the tensor is {tensor.dtype}.")
        if (
            tensor.layout != torch.strided
            or not tensor.is_contiguous()
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise ValueError(
                f"{self.name} is not contiguous, or is a conjugated or negated view. "
                "Pass a .contiguous() tensor."
            )
        if (address := tensor.data_ptr()) % self.alignment:
            raise ValueError(
                f"{self.name} must start on a multiple of {self.alignment} bytes. Pass a .clone()."
            )
        return address


def format_signature_expression(name: str) -> str:
    """Return the C++ expression whose mangled name encodes the parameter types of kernel `name`."""
    return f"&wincore_described<decltype(wincore_describe(&{name}))>"


def parse_mangled_parameters(kernel: str, mangled: str, names: list[str]) -> list[KernelParameter]:
    """Decode the mangled form of `format_signature_expression`. See kernels/signature.cuh."""
    numbers = [int(text) for text in re.findall(r"Li(\d+)E", mangled)]
    codes = [numbers[start : start + 4] for start in range(0, len(numbers), 4)]
    parameters = []
    for index, (kind, size, alignment, is_const) in enumerate(codes):
        name = (len(names) == len(codes) and names[index]) or f"argument {index + 1}"
        dtype, code = _ELEMENT_TYPES.get((kind, size), (None, ""))
        if not (alignment or dtype):
            raise CompileError(f"{kernel} takes {name} as a struct. Pass its fields as separate parameters.")
        parameters.append(KernelParameter(name, dtype, "P" if alignment else code, alignment, bool(is_const)))
    return parameters


def parse_ptx_parameters(kernel: str, declarations: list[str]) -> list[KernelParameter]:
    """Parse the `.param` declarations of a PTX entry."""
    parameters = []
    for text in declarations:
        match = _PTX_PARAMETER.match(text)
        if not match or (match[1] == "f" and match[2] == "8"):
            raise CompileError(f"{kernel} takes `{text}`, but only numbers and pointers can be passed.")
        is_float, size = match[1] == "f", int(match[2]) // 8
        dtype, code = _ELEMENT_TYPES[4 if is_float else 3, size]
        may_be_pointer = not is_float and size == 8
        parameters.append(
            KernelParameter(match[3], dtype, code, int(may_be_pointer), not may_be_pointer, not is_float)
        )
    return parameters
