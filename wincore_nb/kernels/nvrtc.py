"""Finds and calls NVRTC, NVIDIA's runtime compiler. It ships with torch and needs no GPU or toolkit.

It is called through ctypes because torch installs `cuda-bindings` on Linux only.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from wincore_nb._utils.install_commands import format_pip_command
from wincore_nb.kernels.errors import CompileError, KernelError

_SUPPORTED_MAJORS = (13, 12)
_INVALID_OPTION, _COMPILATION_ERROR, _INVALID_NAME_EXPRESSION = 5, 6, 10  # nvrtcResult values


class CompilerOutput(NamedTuple):
    """The result of one compilation."""

    image: bytes  # a cubin, or PTX for a virtual architecture
    ptx: str
    log: str
    mangled: list[str]  # for each name expression


class Nvrtc:
    """One loaded NVRTC library."""

    def __init__(self, file: Path) -> None:
        # Preload these: NVRTC opens them by file name, and a wheel's directory is not on the search path.
        self._builtins = [
            ctypes.CDLL(str(path)) for path in file.parent.glob("*nvrtc-builtins*") if _is_library(path)
        ]
        self._library = ctypes.CDLL(str(file))
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        self._call("nvrtcGetSupportedArchs", architectures := (c_int * count.value)())
        self.version = (major.value, minor.value)
        self.architectures = list(architectures)
        self.identity = *self.version, file.stat().st_size  # the size stands for the patch version
        self.include_directories = [str(directory) for directory in _find_include_directories(file)]

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def compile(
        self, source: str, headers: Mapping[str, str], options: Sequence[str], expressions: Sequence[str]
    ) -> CompilerOutput:
        """Compile `source`. `headers` maps include paths to contents; `expressions` are names to mangle."""
        program = c_void_p()
        texts = _to_c_strings(list(headers.values()))
        names = _to_c_strings(list(headers))
        self._call(
            "nvrtcCreateProgram", byref(program), source.encode(), b"source", len(headers), texts, names
        )
        try:
            for expression in expressions:
                self._call("nvrtcAddNameExpression", program, expression.encode())
            # A hit in NVRTC's own cache would omit the ptxas resource report from the log.
            options = [*options, "--no-cache"] if self.version >= (12, 9) else options
            # NVRTC 12.4 leaves its thread in the "C" locale, after which Python opens text files as ASCII.
            with ThreadPoolExecutor(1) as executor:
                run_compiler = partial(
                    self._library.nvrtcCompileProgram, program, len(options), _to_c_strings(options)
                )
                status = executor.submit(run_compiler).result()
            log = self._read_output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            if status in (_INVALID_OPTION, _COMPILATION_ERROR, _INVALID_NAME_EXPRESSION):
                raise CompileError(log)
            self._check_status("nvrtcCompileProgram", status, log)
            ptx = self._read_output(program, "PTX")
            mangled = [self._get_mangled_name(program, expression) for expression in expressions]
            return CompilerOutput(
                self._read_output(program, "CUBIN") or ptx, ptx.rstrip(b"\0").decode(), log, mangled
            )
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _get_mangled_name(self, program: c_void_p, expression: str) -> str:
        self._call("nvrtcGetLoweredName", program, expression.encode(), byref(name := c_char_p()))
        return (name.value or b"").decode()

    def _read_output(self, program: c_void_p, part: str) -> bytes:
        self._call(f"nvrtcGet{part}Size", program, byref(length := c_size_t()))
        buffer = ctypes.create_string_buffer(length.value)
        if length.value:
            self._call(f"nvrtcGet{part}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        self._check_status(name, getattr(self._library, name)(*arguments))

    def _check_status(self, name: str, status: int, log: str = "") -> None:
        if status:
            raise KernelError(f"{name} failed: {self._library.nvrtcGetErrorString(status).decode()} {log}")


def _to_c_strings(texts: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def _is_library(path: Path) -> bool:
    return ".alt" not in path.name and (path.suffix == ".dll" or ".so." in path.name)


def _list_toolkit_roots() -> list[Path]:
    return [Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))]


def _list_library_directories(major: int) -> Iterator[Path]:
    yield Path(torch.__file__).parent / "lib"
    wheels = [Path(site, "nvidia", name) for site in sys.path for name in (f"cu{major}", "cuda_nvrtc")]
    for root in (*wheels, Path(sys.prefix), Path(sys.prefix, "Library"), *_list_toolkit_roots()):
        yield from (root / subdirectory for subdirectory in ("lib", "lib64", "bin", "bin/x86_64", "bin/x64"))


def _find_include_directories(library: Path) -> list[Path]:
    """Return the directory of the CUDA headers, such as cuda_fp16.h, if they are installed."""
    roots = (*library.parents[1:3], library.parents[1].parent / "cuda_runtime", *_list_toolkit_roots())
    return [root / "include" for root in roots if (root / "include/cuda_fp16.h").exists()][:1]


@cache
def find_compiler(major: int | None = None) -> Nvrtc:
    """Load NVRTC of version `major`, or raise `KernelError`.

    The default is torch's CUDA version, whose output the installed driver is certain to support.
    """
    torch_major = torch.version.cuda and int(torch.version.cuda.partition(".")[0])
    majors = (major,) if major else (torch_major,) if torch_major else _SUPPORTED_MAJORS
    for candidate in majors:
        name = f"nvrtc64_{candidate}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{candidate}"
        for directory in _list_library_directories(candidate) if candidate in _SUPPORTED_MAJORS else ():
            with suppress(OSError):
                if (directory / name).exists():
                    return Nvrtc(directory / name)
    if majors[0] not in _SUPPORTED_MAJORS:
        raise KernelError(f"Kernels need a torch built for CUDA 12 or 13, and this is for CUDA {majors[0]}.")
    package = "nvidia-cuda-nvrtc-cu12" if majors[0] == 12 else '"nvidia-cuda-nvrtc<14"'
    raise KernelError(
        f"NVRTC {majors[0]} was not found. It comes with a CUDA build of torch. To install it separately: "
        + format_pip_command(f"install {package}")
    )
