"""A shader's buffer binding, and the validation of its argument."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from wincore_nb.kernels.webgpu.buffer import (
    HostValues,
    ShaderBuffer,
    check_binding_size,
    check_dense,
    convert_to_tensor,
)
from wincore_nb.kernels.webgpu.device import WebGpuDevice
from wincore_nb.kernels.webgpu.layout import WgslType, pack_value
from wincore_nb.results.formatting import format_dtype

BindingKind = Literal["uniform", "read-only-storage", "storage"]  # WebGPU's buffer binding types


@dataclass(frozen=True)
class ShaderBinding:
    """One parameter of a shader: a module-scope `var<storage>` or `var<uniform>`."""

    name: str
    group: int
    index: int
    kind: BindingKind
    type: WgslType

    @property
    def is_written(self) -> bool:
        return self.kind == "storage"

    def __str__(self) -> str:
        access = {"uniform": "uniform", "read-only-storage": "read", "storage": "written"}[self.kind]
        return f"{self.type.name}, {access}"

    def convert_argument(self, value: Any, device: WebGpuDevice) -> ShaderBuffer | Tensor:
        """Validate `value`. Return it if it is on the device, and otherwise a CPU tensor to upload."""
        if isinstance(value, Tensor):
            check_dense(self.name, value)
        is_host_values = isinstance(value, Tensor | np.ndarray)
        if isinstance(value, ShaderBuffer):
            if value.device != (shader_device := device.adapter.device):
                raise ValueError(f"{self.name} is on {value.device}, but the shader is on {shader_device}.")
        elif self._takes_python_values() and (self.type.format or not is_host_values):
            return torch.from_numpy(pack_value(self.name, value, self.type))
        elif not is_host_values:
            raise TypeError(
                f"{self.name} is {self}, so it must be a tensor, an array or a ShaderBuffer, "
                f"not a {type(value).__name__}."
            )
        elif self.is_written:
            self._check_writable(value)
        limit_name = f"max-{'uniform' if self.kind == 'uniform' else 'storage'}-buffer-binding-size"
        check_binding_size(self.name, value.nbytes, device.handle.limits[limit_name])
        converted = value if isinstance(value, ShaderBuffer) else convert_to_tensor(value)
        self._check_dtype(converted.dtype)
        if isinstance(value, np.ndarray) and value.dtype.fields:
            self._check_record_fields(value.dtype)
        self._check_size(value)
        return converted

    def _takes_python_values(self) -> bool:
        return not (self.is_written or self.type.find_runtime_array())

    def _check_dtype(self, dtype: torch.dtype) -> None:
        # Bytes, to which a structured array is converted, can hold any struct.
        if dtype != self.type.dtype and not (dtype == torch.uint8 and self.type.find_struct()):
            expected = self.type.dtype or "a structured one, or uint8 for its bytes"
            raise TypeError(f"{self.name} is {self.type.name}, so its dtype must be {expected}, not {dtype}.")

    def _check_record_fields(self, dtype: np.dtype[Any]) -> None:
        """Check a structured dtype's size, and those of its fields that are named like a member."""
        struct, fields = self.type.find_struct(), dtype.fields
        if not (struct and fields) or struct.find_runtime_array():
            return
        if dtype.itemsize != struct.size:
            raise ValueError(
                f"{self.name} has records of {dtype.itemsize} bytes, but {struct.name} has {struct.size}."
            )
        for name, offset, member_type in struct.members:
            if name in fields and member_type.dtype and not fields[name][0].base.fields:
                expected = f"{format_dtype(member_type.dtype)} at byte {offset}"
                if (actual := f"{fields[name][0].base.name} at byte {fields[name][1]}") != expected:
                    raise ValueError(f"The field {name} of {self.name} is {actual}, but must be {expected}.")

    def _check_writable(self, value: HostValues) -> None:
        strides = value.stride() if isinstance(value, Tensor) else value.strides
        is_expanded = any(stride == 0 and size > 1 for stride, size in zip(strides, value.shape, strict=True))
        if (is_expanded and 0 not in value.shape) or (
            isinstance(value, np.ndarray) and not value.flags.writeable
        ):
            raise ValueError(f"The shader writes {self.name}, but it is read-only or expanded. Pass a copy.")

    def _check_size(self, value: ShaderBuffer | HostValues) -> None:
        prefix, element = f"{self.name} is {self.type.name}", self.type.element
        if element and element.size < self.type.stride and tuple(value.shape[-1:]) == (3,):
            raise ValueError(f"{prefix}, in which a vec3 is padded. Pad the last dimension from 3 to 4.")
        if not (array := self.type.find_runtime_array()):
            if value.nbytes != self.type.size:
                raise ValueError(f"{prefix}, which takes {self.type.size:,} bytes, not {value.nbytes:,}.")
        elif value.nbytes and (
            value.nbytes < self.type.size or (value.nbytes - array.offset) % array.type.stride
        ):
            expected = f"a multiple of {array.type.stride} bytes"
            expected = f"{array.offset} bytes and then {expected}" if array.offset else expected
            raise ValueError(f"{prefix}, which takes {expected}, not {value.nbytes:,}.")
