"""Compiles CUDA source with NVRTC, and caches the output in memory and on disk."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from wincore_nb._utils.cache_directory import get_cache_directory
from wincore_nb.cache import DiskCache
from wincore_nb.kernels import driver, nvrtc
from wincore_nb.kernels.errors import CompileError

_MAX_CACHE_BYTES = 512 * 2**20
_STANDARD_HEADERS = ("stdint.h", "cstdint", "stdio.h", "cstdio", "math.h", "cmath", "float.h", "cfloat")
_INCLUDE_OPTION = re.compile(r"[-/]I|--include-path|--?(?:pre-)?include(?!=wincore/)")


@dataclass(frozen=True)
class Program:
    """CUDA source with its macros and compiler options.

    `first_line` is the line number that error messages give the first line of `source`. The `repr` of
    this class is part of the autotuner's cache key, so renaming it or a field discards stored winners.
    """

    source: str
    defines: tuple[tuple[str, object], ...] = ()
    options: tuple[str, ...] = ()
    first_line: int = 1

    def render_source(self) -> str:
        """Return the source, preceded by its `#define` and `#line` directives."""
        lines = [f"#define {name} {int(v) if isinstance(v, bool) else v}\n" for name, v in self.defines]
        return f'{"".join(lines)}#line {self.first_line} "source"\n{self.source}\n'


@cache
def read_kernel_source(name: str) -> str:
    """Read a file from `kernels/`, which is inside the package in a wheel and next to it in a checkout."""
    package_directory = Path(__file__).parent
    directory = (
        package_directory / "cuda"
        if (package_directory / "cuda").is_dir()
        else package_directory.parents[1] / "kernels"
    )
    return (directory / name).read_text("utf-8")


def _get_builtin_headers() -> Mapping[str, str]:
    """Return the contents of the headers that any source can include, by include path."""
    headers = {
        f"wincore/{name}": read_kernel_source(name)
        for name in ("numbers.cuh", "signature.cuh", "standard.cuh")
    }
    return headers | dict.fromkeys((*_STANDARD_HEADERS, "cuda_runtime.h"), "#include <wincore/standard.cuh>")


def get_architecture(device: int, requested: str = "") -> str:
    """Return the architecture to compile for, such as "sm_86".

    For a GPU that NVRTC does not know, this is the nearest older virtual architecture, whose PTX the
    driver compiles. `requested` is used only if it is a variant of the GPU's architecture, as sm_90a is
    of sm_90.
    """
    capability = driver.get_launch_limits(device).capability
    supported = nvrtc.find_compiler().architectures
    if capability > min(supported) and capability not in supported:
        return f"compute_{max(each for each in supported if each < capability)}"
    return requested if requested[:-1] == f"sm_{capability}" else f"sm_{capability}"


def parse_capability(architecture: str) -> int:
    """Return the compute capability, such as 86 for "sm_86", or 0 for an invalid `architecture`."""
    return int(match[1]) if (match := re.fullmatch(r"(?:sm|compute)_(\d+)[af]?", architecture)) else 0


def includes_user_files(source: str, options: Sequence[str]) -> bool:
    """Return whether the source may include a file whose contents are not in the cache key."""
    return bool(re.search(r'#\s*include\s*"', source)) or any(map(_INCLUDE_OPTION.match, options))


def compile_program(
    program: Program, architecture: str, expressions: Sequence[str] = (), major: int | None = None
) -> nvrtc.CompilerOutput:
    """Compile `program`, or load it from the cache.

    Args:
        program: The source, macros and options.
        architecture: The target, such as "sm_86".
        expressions: C++ names whose mangled forms are needed.
        major: The major version of NVRTC. The default is torch's.
    """
    compiler = nvrtc.find_compiler(major)
    text = program.render_source()
    if parse_capability(architecture) not in compiler.architectures:
        supported = ", ".join(f"sm_{each}" for each in compiler.architectures)
        raise CompileError(f"{compiler} cannot compile for {architecture!r}. It supports {supported}.")
    options = (
        f"-arch={architecture}",
        "-std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        *program.options,
    )
    options += tuple(f"-I{directory}" for directory in compiler.include_directories)
    if includes_user_files(text, program.options):
        # Such a file may have changed.
        return compiler.compile(text, _get_builtin_headers(), options, expressions)
    return _compile_cached(compiler, text, options, tuple(expressions), get_cache_directory() / "kernels")


@lru_cache(maxsize=256)
def _compile_cached(
    compiler: nvrtc.Nvrtc, text: str, options: tuple[str, ...], expressions: tuple[str, ...], directory: Path
) -> nvrtc.CompilerOutput:
    headers = _get_builtin_headers()
    try:
        disk_cache = DiskCache(directory, _MAX_CACHE_BYTES, version=compiler.identity)
    except (OSError, ValueError) as error:
        advice = "Set WINCORE_CACHE to a writable directory."
        warnings.warn(f"Compiled kernels cannot be cached: {error}. {advice}", RuntimeWarning, stacklevel=1)
        return compiler.compile(text, headers, options, expressions)
    with disk_cache:
        key = text, headers, options, expressions
        return nvrtc.CompilerOutput._make(
            disk_cache.get_or_compute(key, lambda: tuple(compiler.compile(*key)))
        )
