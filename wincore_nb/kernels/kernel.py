"""Compiles a user's CUDA C++ or PTX into kernels that are called with tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb.kernels import compile_cache, driver, launch_validation, resources, signature, sources
from wincore_nb.kernels.compile_cache import Program
from wincore_nb.kernels.errors import CompileError, KernelError
from wincore_nb.kernels.launch_validation import Extent
from wincore_nb.results.formatting import DASH, format_size
from wincore_nb.results.result import Cell, Message, Result, ResultView, Table

_SIGNATURE_OPTION = "--pre-include=wincore/signature.cuh"
_REPORTED_BLOCK_SIZES = (64, 128, 256, 512, 1024)
_MAX_BLOCK_THREADS = 1024
_MISSING_HEADER_HINT = (
    "\nWith no CUDA headers installed, use wc::half and wc::bfloat16, which need no #include."
)


class Kernel(Result):
    """A compiled kernel. Call it with the kernel's arguments and `grid` to launch it.

    Attributes:
        name: The kernel's name in the source.
        architecture: The architecture that `resources` and `ptx` describe, such as "sm_86".
        parameters: The name and type of each parameter.
        resources: The register and memory usage, or None for PTX without a GPU.
        ptx: The PTX.
        warnings: The compiler's warnings.
    """

    def __init__(
        self, program: Program, name: str, architecture: str, kernel_names: Sequence[str] = ()
    ) -> None:
        self.name, self.architecture, self.program = name, architecture, program
        self._kernel_names = list(kernel_names) or [name]
        self._loaded: dict[int, tuple[driver.CudaFunction, int, int]] = {}
        self.resources: resources.KernelResources | None = None
        self.warnings = ""
        if sources.is_ptx(program.source):
            self.ptx = program.source
            self._read_launch_bounds(name)
            self.parameters = signature.parse_ptx_parameters(name, sources.find_ptx_entries(self.ptx)[name])
            if torch.cuda.is_available():  # only the driver assembles PTX
                get_attribute = self._load_function(torch.cuda.current_device())[0].get_attribute
                attributes = map(get_attribute, (driver.REGISTERS, driver.SHARED_BYTES, driver.LOCAL_BYTES))
                self.resources = resources.KernelResources(*attributes, None)  # type: ignore[call-arg]
            return
        _, mangled, mangled_signature, self.ptx, log = self._compile(architecture)
        self._read_launch_bounds(mangled)
        names = sources.find_functions(program.source).get(name.partition("<")[0], (None, []))[1]
        self.parameters = signature.parse_mangled_parameters(name, mangled_signature, names)
        self.resources = resources.parse_resources(log, mangled)
        self.warnings = re.sub(r"^(?:ptxas (?! *warning)|Remark: ).*\n?", "", log, flags=re.M).strip()

    def _read_launch_bounds(self, entry: str) -> None:
        """Read the launch bounds from the PTX, where macros and template arguments are resolved."""
        self._required_block = sources.find_block_directive(self.ptx, entry, "reqntid")
        bound = self._required_block or sources.find_block_directive(self.ptx, entry, "maxntid")
        self._max_threads = min(prod(bound), _MAX_BLOCK_THREADS) if bound else _MAX_BLOCK_THREADS

    def _compile(self, architecture: str) -> tuple[bytes, str, str, str, str]:
        """Return the image, the mangled kernel name, the mangled signature, the PTX and the log."""
        expressions = [
            text
            for name in self._kernel_names
            for text in (name, signature.format_signature_expression(name))
        ]
        try:
            output = compile_cache.compile_program(self.program, architecture, expressions)
        except CompileError as error:
            advice = _MISSING_HEADER_HINT if re.search(r'open source file "cuda_[fb]', str(error)) else ""
            raise CompileError(f"{error}{advice}") from None
        index = 2 * self._kernel_names.index(self.name)
        return output.image, output.mangled[index], output.mangled[index + 1], output.ptx, output.log

    def _load_function(self, device: int) -> tuple[driver.CudaFunction, int, int]:
        """Return the function on `device`, its maximum block size and its static shared bytes."""
        if device not in self._loaded:
            if sources.is_ptx(self.program.source):
                image = ("\n" * (self.program.first_line - 1) + self.ptx).encode()
                mangled = self.name
            else:
                image, mangled = self._compile(compile_cache.get_architecture(device, self.architecture))[:2]
            function = driver.CudaFunction(image, mangled, "".join(p.format for p in self.parameters), device)
            static_bytes = function.get_attribute(driver.SHARED_BYTES)
            function.set_max_dynamic_shared(driver.get_launch_limits(device).shared_bytes - static_bytes)
            self._loaded[device] = function, function.get_attribute(driver.MAX_THREADS), static_bytes
        return self._loaded[device]

    def __call__(
        self,
        *arguments: Any,
        grid: Extent,
        block: Extent = 256,
        shared: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """Validate the arguments, and enqueue the kernel on the GPU that holds the tensors.

        Args:
            *arguments: Tensors or None for pointer parameters, and numbers for the others.
            grid: The number of blocks, in one to three dimensions. An empty grid launches nothing.
            block: The threads per block, in one to three dimensions.
            shared: The dynamic shared memory per block, in bytes.
            stream: The CUDA stream. The default is torch's current stream.

        Raises:
            TypeError: The number or types of the arguments do not match the kernel.
            ValueError: A tensor is not contiguous, aligned or on the same GPU, or a launch limit is
                exceeded.
            OverflowError: An integer does not fit its parameter.
            KernelError: There is no NVIDIA GPU, or the launch failed.
        """
        __tracebackhide__ = True
        if len(arguments) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(
                f"{self.name}({names}) takes {len(self.parameters)} arguments, not {len(arguments)}."
            )
        pairs = list(zip(self.parameters, arguments, strict=True))
        values = [parameter.convert_argument(argument) for parameter, argument in pairs]
        tensors = [(parameter, value) for parameter, value in pairs if isinstance(value, Tensor)]
        device = self._resolve_device(tensors, stream)
        function, max_threads, static_bytes = self._load_function(device)
        geometry = launch_validation.validate_geometry(
            grid, block, shared, driver.get_launch_limits(device), max_threads, static_bytes
        )
        if 0 in geometry[:3]:
            return
        handle = private_api.get_current_raw_stream(device) if stream is None else stream.cuda_stream
        function.launch(geometry, handle, *values)
        for parameter, tensor in tensors:
            if stream is not None:  # otherwise the allocator could reuse its memory while the kernel runs
                tensor.record_stream(stream)
            if not parameter.is_const and not tensor.is_inference():  # autograd must know of the write
                torch.autograd.graph.increment_version(tensor)

    def _resolve_device(self, tensors: list[tuple[signature.KernelParameter, Tensor]], stream: Any) -> int:
        if not torch.cuda.is_available() or torch.version.hip:
            raise KernelError(f"{self.name} is compiled, but torch sees no NVIDIA GPU to run it on.")
        if stream is not None and not isinstance(stream, torch.cuda.Stream):
            raise TypeError(f"stream is a {type(stream).__name__}, but must be a torch.cuda.Stream.")
        devices_by_name = {parameter.name: tensor.device for parameter, tensor in tensors}
        if stream is not None:
            devices_by_name["the stream"] = stream.device
        devices = set(devices_by_name.values())
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            locations = ", ".join(f"{name} on {device}" for name, device in devices_by_name.items())
            raise ValueError(f"{self.name} got {locations}. All must be on one GPU.")
        return int(devices.pop().index if devices else torch.cuda.current_device())

    def occupancy(self, block: int = 256, shared: int = 0) -> resources.Occupancy | None:
        """Return the theoretical occupancy of one multiprocessor.

        Args:
            block: Threads in a block.
            shared: Dynamic shared memory of a block, in bytes.

        Returns:
            The occupancy, with 0 blocks if the kernel cannot be launched so. None for PTX with no GPU, or
            an unknown architecture.

        Raises:
            ValueError: `block` is less than 1, or `shared` is negative.
        """
        if block < 1 or shared < 0:
            raise ValueError(f"block is {block} and shared is {shared}, but they must be at least 1 and 0.")
        if block > self._max_threads or (self._required_block and block != self._max_threads):
            is_bounded = self._required_block or self._max_threads < _MAX_BLOCK_THREADS
            return resources.Occupancy(0, 0.0, "launch bounds" if is_bounded else "threads")
        capability = compile_cache.parse_capability(self.architecture)
        return self.resources and resources.compute_occupancy(self.resources, capability, block, shared)

    def build_view(self) -> ResultView:
        figures, messages, rows = [], [], []
        if usage := self.resources:
            spilled = DASH if usage.spilled_bytes is None else f"{usage.spilled_bytes:,} B"
            shared = format_size(usage.shared_bytes) if usage.shared_bytes else "0 B"
            figures = [(str(usage.registers), "registers"), (shared, "shared"), (spilled, "spilled")]
            if usage.local_bytes:
                cause = (
                    "Registers spill"
                    if usage.spilled_bytes
                    else "A local array or a function call needs a stack frame"
                )
                text = f"{cause}: each thread uses {usage.local_bytes:,} bytes of slow local memory."
                messages.append(Message("warning" if usage.spilled_bytes else "info", text))
        if self.warnings:
            messages.append(Message("warning", "Compiler warnings:", self.warnings))
        if self._required_block:
            messages.append(
                Message("info", f"The kernel requires a block of {self._required_block} threads.")
            )
        elif self._max_threads < _MAX_BLOCK_THREADS:
            messages.append(Message("info", f"Launch bounds limit a block to {self._max_threads:,} threads."))
        smaller_blocks = (
            []
            if self._required_block
            else [each for each in _REPORTED_BLOCK_SIZES if each < self._max_threads]
        )
        for block in (*smaller_blocks, self._max_threads):
            if occupancy := self.occupancy(block):
                meter = Cell(f"{occupancy.fraction:.0%}", fraction=occupancy.fraction)
                rows.append(
                    [
                        Cell(str(block)),
                        meter,
                        Cell(str(occupancy.blocks)),
                        Cell(occupancy.limit if occupancy.fraction < 1 else ""),
                    ]
                )
        return ResultView(
            f"{self.name}({', '.join(parameter.name for parameter in self.parameters)})",
            [*figures, (self.architecture, "architecture")] if self.architecture else figures,
            messages,
            [
                Table((), [[parameter.name, str(parameter)] for parameter in self.parameters]),
                Table(["Threads per block", "Occupancy", "Blocks per SM", "Limited by"], rows),
            ],
        )

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        usage = self.resources._asdict() if self.resources else {}
        return [{"name": self.name, "architecture": self.architecture, **usage}]


def compile_kernels(
    source: str,
    names: Sequence[str] | None = None,
    *,
    arch: str | None = None,
    defines: Mapping[str, object] | None = None,
    options: Sequence[str] = (),
    first_line: int = 1,
) -> dict[str, Kernel]:
    """Compile CUDA C++ or PTX that defines several kernels.

    Args:
        source: The code.
        names: The kernels or template instantiations to compile. The default is all non-template
            kernels.
        arch: The architecture to report on, such as "sm_86". It is required for C++ without a GPU.
        defines: Macros to define.
        options: NVRTC options.
        first_line: The line number that error messages give the first line of `source`.

    Returns:
        The kernels by name.

    Raises:
        TypeError: `names` or `options` is a str instead of a list.
        ValueError: There is no kernel to compile, or `arch` is required.
        CompileError: The source does not compile, or a parameter type is not supported.
        KernelError: NVRTC is not installed.
    """
    if isinstance(options, str) or isinstance(names, str):
        raise TypeError("names and options must be lists of str, such as options=['--use_fast_math'].")
    is_ptx = sources.is_ptx(source)
    if is_ptx:
        all_names = default_names = list(sources.find_ptx_entries(source))
        if unknown := [name for name in names or () if name not in all_names]:
            raise ValueError(f"The PTX has no entry {unknown[0]!r}. It has {all_names}.")
    else:
        qualifiers = {
            name: words
            for name, (words, _) in sources.find_functions(source).items()
            if "__global__" in words
        }
        all_names = list(qualifiers)
        default_names = [name for name, words in qualifiers.items() if "template" not in words]
    if torch.cuda.is_available() and (is_ptx or not arch):
        device = torch.cuda.current_device()
        arch = (
            f"sm_{driver.get_launch_limits(device).capability}"
            if is_ptx
            else compile_cache.get_architecture(device)
        )
    elif not (arch or is_ptx):
        raise ValueError(
            "No GPU is available. Specify the architecture to compile for, such as arch='sm_86'."
        )
    program = Program(
        source,
        tuple((defines or {}).items()),
        tuple(dict.fromkeys((_SIGNATURE_OPTION, *options))),
        first_line,
    )
    if not (names := names or default_names):
        if not is_ptx:
            compile_cache.compile_program(program, arch or "")  # raises if a syntax error is the cause
        example = (
            f"Specify an instantiation, such as '{all_names[0]}<float>'." if all_names else "Define one."
        )
        raise ValueError(
            f"The source has no {'.entry' if is_ptx else '__global__ function'} to run. {example}"
        )
    return {name: Kernel(program, name, arch or "", names) for name in names}


def compile_kernel(
    source: str,
    name: str | None = None,
    *,
    arch: str | None = None,
    defines: Mapping[str, object] | None = None,
    options: Sequence[str] = (),
) -> Kernel:
    """Compile CUDA C++ or PTX into a callable kernel.

    Args:
        source: The code.
        name: Selects one of several kernels, or a template instantiation such as "scale<float>".
        arch: The architecture to report on, such as "sm_86". It is required for C++ without a GPU.
        defines: Macros to define.
        options: NVRTC options.

    Returns:
        The kernel.

    Raises:
        TypeError: `options` is a str instead of a list.
        ValueError: The source has no kernel, or several and `name` is None; or `arch` is required.
        CompileError: The source does not compile, or a parameter type is not supported.
        KernelError: NVRTC is not installed.
    """
    kernels = compile_kernels(source, [name] if name else None, arch=arch, defines=defines, options=options)
    if len(kernels) > 1:
        raise ValueError(f"The source has the kernels {list(kernels)}. Choose one with name=.")
    return kernels.popitem()[1]
