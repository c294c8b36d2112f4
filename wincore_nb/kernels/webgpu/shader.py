"""Compiles a user's WGSL into compute shaders that are called with tensors or arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from wincore_nb.kernels.launch_validation import Extent, parse_dim3
from wincore_nb.kernels.webgpu.buffer import ShaderBuffer, copy_to_host_values
from wincore_nb.kernels.webgpu.device import ShaderDispatch, get_device
from wincore_nb.kernels.webgpu.module import WgslModule
from wincore_nb.results.formatting import format_size
from wincore_nb.results.result import Message, Result, ResultView, Table


def _is_same_memory(first: Any, second: Any) -> bool:
    """Return whether two arguments are the same buffer, or start at the same host address."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and first.data_ptr() == second.data_ptr()
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.ctypes.data == second.ctypes.data
    return first is second


class Shader(Result):
    """A compiled compute shader. Call it with one argument for each binding, and `grid`, to run it.

    Attributes:
        name: The entry point's name.
        parameters: The bindings, in order of group and index, which is the order of the arguments.
        workgroup_size: The threads of a workgroup in each of three dimensions.
        workgroup_bytes: The `var<workgroup>` memory that it uses.
        adapter: The adapter that it runs on.
    """

    def __init__(self, module: WgslModule, name: str) -> None:
        self.module, self.name, self.adapter = module, name, module.device.adapter
        self.parameters = module.list_bindings(name)
        self.workgroup_size = module.get_workgroup_size(name)
        self.workgroup_bytes = module.count_workgroup_bytes(name)
        if self.workgroup_bytes > self.adapter.max_workgroup_bytes:  # wgpu leaves this to the driver
            raise module.create_error(
                name,
                f"{name} uses {self.workgroup_bytes:,} bytes of workgroup memory, "
                f"but this adapter has {self.adapter.max_workgroup_bytes:,}.",
            )
        self._pipeline, self._layouts = module.create_pipeline(name, self.parameters)

    def __call__(self, /, *arguments: Any, grid: Extent, **named_arguments: Any) -> None:
        """Validate the arguments and run the shader.

        Tensors and arrays are copied to the device, and those of `read_write` bindings are copied back before
        the call returns. If every written argument is a `ShaderBuffer`, the call does not wait.

        Args:
            *arguments: For a storage binding, a tensor, array or `ShaderBuffer`. For one of fixed size that
                is only read, also a number, a sequence, or a dict of a struct's members.
            grid: The number of workgroups, in one to three dimensions. An empty grid runs nothing.
            **named_arguments: Arguments by the name of their binding.

        Raises:
            TypeError: The number or types of the arguments do not match the bindings.
            ValueError: A size does not match its binding or exceeds a limit, or an output is passed twice.
            OverflowError: An integer does not fit its type.
            MemoryError: The device is out of memory.
        """
        __tracebackhide__ = True
        values = self._order_arguments(arguments, named_arguments)
        dispatch, buffers = self.prepare_dispatch(values, grid)
        if dispatch is None:
            return
        self.module.device.submit_dispatches([dispatch])
        for parameter, value, buffer in zip(self.parameters, values, buffers, strict=True):
            if parameter.is_written and value is not buffer:
                copy_to_host_values(value, buffer.read())

    def _order_arguments(self, arguments: Sequence[Any], named_arguments: Mapping[str, Any]) -> list[Any]:
        names = [parameter.name for parameter in self.parameters]
        remaining_names = names[len(arguments) :]
        if unexpected := [name for name in named_arguments if name not in remaining_names]:
            cause = "got multiple values for" if unexpected[0] in names else "has no"
            advice = " The source's @workgroup_size sets the block." if unexpected[0] == "block" else ""
            raise TypeError(f"{self._format_signature()} {cause} argument {unexpected[0]}.{advice}")
        if (count := len(arguments) + len(named_arguments)) != len(names):
            raise TypeError(f"{self._format_signature()} takes {len(names)} arguments, not {count}.")
        return [*arguments, *(named_arguments[name] for name in remaining_names)]

    def prepare_dispatch(
        self, values: Sequence[Any], grid: Extent
    ) -> tuple[ShaderDispatch | None, list[ShaderBuffer]]:
        """Validate and upload `values`. Return the dispatch, or None for an empty grid, and their buffers."""
        device = self.module.device
        workgroups = parse_dim3("grid", grid, 0, (self.adapter.max_workgroups,) * 3)
        pairs = list(zip(self.parameters, values, strict=True))
        converted = [parameter.convert_argument(value, device) for parameter, value in pairs]
        if 0 in workgroups:
            return None, []
        if empty := [
            each.name for each, value in zip(self.parameters, converted, strict=True) if not value.nbytes
        ]:
            raise ValueError(f"{empty[0]} is empty, but WebGPU cannot bind an empty buffer.")
        for (first, first_value), (second, second_value) in combinations(pairs, 2):
            # A host tensor is uploaded once for each binding, so it can be both an input and one output.
            min_writes = 1 if isinstance(first_value, ShaderBuffer) else 2
            if first.is_written + second.is_written >= min_writes and _is_same_memory(
                first_value, second_value
            ):
                raise ValueError(
                    f"{first.name} and {second.name} are the same memory, which the shader writes."
                )
        buffers = [
            value if isinstance(value, ShaderBuffer) else ShaderBuffer(value, self.adapter.device)
            for value in converted
        ]
        bind_groups = [
            device.handle.create_bind_group(
                layout=layout,
                entries=[
                    {"binding": parameter.index, "resource": {"buffer": buffer.handle}}
                    for parameter, buffer in zip(self.parameters, buffers, strict=True)
                    if parameter.group == group
                ],
            )
            for group, layout in enumerate(self._layouts)
        ]
        return ShaderDispatch(self._pipeline, bind_groups, workgroups), buffers

    def _format_signature(self) -> str:
        return f"{self.name}({', '.join(parameter.name for parameter in self.parameters)})"

    def build_view(self) -> ResultView:
        figures = [
            (" × ".join(map(str, self.workgroup_size)), "threads per workgroup"),
            (format_size(self.workgroup_bytes) if self.workgroup_bytes else "0 B", "workgroup memory"),
        ]
        software_text = "This is a software adapter: it runs on the CPU, so its times are not a GPU's."
        return ResultView(
            self._format_signature(),
            figures,
            [Message("info", software_text)] if self.adapter.is_software else [],
            [Table((), [[parameter.name, str(parameter)] for parameter in self.parameters])],
            [f"{self.adapter.device}: {self.adapter.label}"],
        )

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        names = ("name", "workgroup_size", "workgroup_bytes")
        return [{**{name: getattr(self, name) for name in names}, "adapter": self.adapter.label}]


def compile_shaders(
    source: str,
    names: Sequence[str] | None = None,
    *,
    device: str = "webgpu",
    defines: Mapping[str, object] | None = None,
    first_line: int = 1,
) -> dict[str, Shader]:
    """Compile WGSL that has several `@compute` entry points. Each takes the bindings that it uses.

    Args:
        source: The code.
        names: The entry points to compile. The default is all.
        device: "webgpu" for the first adapter, or a name that `%spec` lists, such as "webgpu:1".
        defines: Values for a `const`, `override` or `alias`. A name that the source lacks is declared.
        first_line: The line number that error messages give the first line of `source`.

    Returns:
        The shaders by name.

    Raises:
        TypeError: `names` is a str instead of a list.
        ValueError: There is no such entry point or device, or a define is invalid.
        CompileError: The source does not compile, or has a binding that is not a buffer.
        ImportError: wgpu is not installed.
        KernelError: There is no adapter.
    """
    if isinstance(names, str):
        raise TypeError(f"names must be a list of str, such as [{names!r}].")
    module = WgslModule(source, defines or {}, get_device(device), first_line)
    if not module.entry_points:
        raise ValueError("The source has no @compute function to run. Define one.")
    if unknown := [name for name in names or () if name not in module.entry_points]:
        raise ValueError(f"The source has no @compute function {unknown[0]!r}. It has {module.entry_points}.")
    return {name: Shader(module, name) for name in names or module.entry_points}


def compile_shader(
    source: str,
    name: str | None = None,
    *,
    device: str = "webgpu",
    defines: Mapping[str, object] | None = None,
) -> Shader:
    """Compile a WGSL compute shader, for a GPU of any vendor.

    Args:
        source: The code.
        name: Selects one of several entry points.
        device: "webgpu" for the first adapter, or a name that `%spec` lists, such as "webgpu:1".
        defines: Values for a `const`, `override` or `alias`. A name that the source lacks is declared.

    Returns:
        The shader.

    Raises:
        ValueError: The source has no entry point, or several and `name` is None; `device` does not exist; or
            a define is invalid.
        CompileError: The source does not compile, or has a binding that is not a buffer.
        ImportError: wgpu is not installed.
        KernelError: There is no adapter.
    """
    shaders = compile_shaders(source, [name] if name else None, device=device, defines=defines)
    if len(shaders) > 1:
        raise ValueError(f"The source has the entry points {list(shaders)}. Choose one with name=.")
    return shaders.popitem()[1]
