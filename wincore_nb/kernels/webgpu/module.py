"""Compiles WGSL source on a device, and describes its entry points."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from wincore_nb.kernels.errors import CompileError
from wincore_nb.kernels.webgpu import source as wgsl
from wincore_nb.kernels.webgpu.binding import BindingKind, ShaderBinding
from wincore_nb.kernels.webgpu.device import ShaderDispatch, WebGpuDevice
from wincore_nb.kernels.webgpu.layout import WgslType, WgslTypeResolver

_ERROR_PREFIX = re.compile(r"\A.*?In wgpu\w+\s+(?:Shader .*?error: |Error matching[^\n]*\s+)?", re.S)
_ERROR_LOCATION = re.compile(r"^ *┌─ \w*:(\d+):\d+\n", re.M)
_EVALUATION_SOURCE = """
@group(0) @binding(0) var<storage, read_write> wincore_value: u32;
@compute @workgroup_size(1) fn wincore_evaluate() {{ wincore_value = u32({expression}); }}
"""


class WgslModule:
    """A compiled WGSL module.

    Args:
        source: The code.
        defines: The values of constants and type aliases.
        device: The device to compile for.
        first_line: The line number that error messages give the first line of `source`.

    Attributes:
        entry_points: The names of the `@compute` functions.

    Raises:
        CompileError: The source does not compile.
        ValueError: A define is invalid.
    """

    def __init__(
        self, source: str, defines: Mapping[str, object], device: WebGpuDevice, first_line: int
    ) -> None:
        self.source = source
        self.defines = dict(defines)
        self.device = device
        self.first_line = first_line
        self._code = "\n" * (first_line - 1) + wgsl.apply_defines(source, defines)
        self._declarations = wgsl.parse_declarations(self._code)
        self.entry_points = [
            name for name, each in self._declarations.items() if "compute" in each.attributes
        ]
        with self._convert_errors(next(iter(self.entry_points), None)):
            self._handle = device.handle.create_shader_module(code=self._code)
        self._integers: dict[str, int] = {}
        self._types = WgslTypeResolver(self._declarations, self._evaluate_integer)

    def create_error(self, name: str | None, message: str) -> CompileError:
        """Return an error at the line that declares `name`."""
        line = self._code.count("\n", 0, self._declarations[name].start) + 1 if name else self.first_line
        return CompileError(f"line {line}: error: {message}")

    @contextmanager
    def _convert_errors(self, entry_point: str | None) -> Iterator[None]:
        """Convert wgpu's errors. One without a location is attributed to the entry point that it names."""
        import wgpu

        try:
            yield
        except wgpu.GPUError as error:
            message = _ERROR_PREFIX.sub("", str(error)).split("\n\n\n")[0].strip()
            if location := _ERROR_LOCATION.search(message):
                raise CompileError(f"line {location[1]}: error: {message.replace(location[0], '')}") from None
            named = [name for name in self.entry_points if f"Entry point {name} " in message]
            raise self.create_error(named[0] if named else entry_point, message) from None

    def _evaluate_integer(self, expression: str) -> int:
        """Return the value of a constant expression. The compiler evaluates all but a decimal literal."""
        if literal := re.fullmatch(r"\s*(\d+)[iu]?\s*", expression):
            return int(literal[1])
        if (constant := self._declarations.get(expression.strip())) and constant.keyword == "const":
            return self._evaluate_integer(constant.text.partition("=")[2])
        if expression not in self._integers:
            handle, value = self.device.handle, np.zeros(1, np.uint32)
            module = handle.create_shader_module(
                code=self._code + _EVALUATION_SOURCE.format(expression=expression)
            )
            stage = {"module": module, "entry_point": "wincore_evaluate"}
            pipeline = handle.create_compute_pipeline(layout="auto", compute=stage)
            buffer = self.device.create_buffer(value.nbytes)
            entries = [{"binding": 0, "resource": {"buffer": buffer}}]
            group = handle.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
            self.device.submit_dispatches([ShaderDispatch(pipeline, [group], (1,))])
            self.device.read_buffer(buffer, value.view(np.uint8))
            self._integers[expression] = int(value[0])
        return self._integers[expression]

    def _list_variables(self, names: set[str]) -> list[wgsl.WgslDeclaration]:
        return [each for each in self._declarations.values() if each.keyword == "var" and each.name in names]

    def list_bindings(self, entry_point: str) -> list[ShaderBinding]:
        """Return the bindings in order: those that `entry_point` uses, or all if it is the only one."""
        is_only = self.entry_points == [entry_point]
        names = set(self._declarations) if is_only else wgsl.find_used_names(entry_point, self._declarations)
        bindings = [
            self._create_binding(variable)
            for variable in self._list_variables(names)
            if variable.template[:1] not in (["workgroup"], ["private"])
        ]
        return sorted(bindings, key=lambda binding: (binding.group, binding.index))

    def _resolve_variable_type(self, variable: wgsl.WgslDeclaration) -> WgslType:
        try:
            return self._types.resolve_type(variable.type_annotation)
        except TypeError as error:
            raise self.create_error(variable.name, f"{variable.name} is not supported: {error}.") from None

    def _create_binding(self, variable: wgsl.WgslDeclaration) -> ShaderBinding:
        name, space = variable.name, variable.template[:1]
        if space not in (["storage"], ["uniform"]):
            raise self.create_error(name, f"{name} cannot be passed. Use var<storage> or var<uniform>.")
        wgsl_type = self._resolve_variable_type(variable)
        storage_kind: BindingKind = "storage" if "read_write" in variable.template else "read-only-storage"
        group, index = (self._evaluate_integer(variable.attributes[key][0]) for key in ("group", "binding"))
        return ShaderBinding(
            name, group, index, "uniform" if space == ["uniform"] else storage_kind, wgsl_type
        )

    def get_workgroup_size(self, entry_point: str) -> tuple[int, ...]:
        """Return the three dimensions of the entry point's workgroup."""
        sizes = map(self._evaluate_integer, self._declarations[entry_point].attributes["workgroup_size"])
        return (*sizes, 1, 1)[:3]

    def count_workgroup_bytes(self, entry_point: str) -> int:
        """Return the size of the `var<workgroup>` variables that the entry point uses."""
        variables = self._list_variables(wgsl.find_used_names(entry_point, self._declarations))
        shared = [variable for variable in variables if variable.template == ["workgroup"]]
        return sum(self._resolve_variable_type(variable).size for variable in shared)

    def create_pipeline(self, entry_point: str, bindings: Sequence[ShaderBinding]) -> tuple[Any, list[Any]]:
        """Return the entry point's `wgpu.GPUComputePipeline`, and the layout of each bind group."""
        handle = self.device.handle
        with self._convert_errors(entry_point):
            layouts = [
                handle.create_bind_group_layout(
                    entries=[
                        {"binding": each.index, "visibility": "COMPUTE", "buffer": {"type": each.kind}}
                        for each in bindings
                        if each.group == group
                    ]
                )
                for group in range(max((each.group + 1 for each in bindings), default=0))
            ]
            pipeline = handle.create_compute_pipeline(
                layout=handle.create_pipeline_layout(bind_group_layouts=layouts),
                compute={"module": self._handle, "entry_point": entry_point},
            )
        return pipeline, layouts
