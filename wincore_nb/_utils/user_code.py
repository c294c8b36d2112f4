"""Distinguishes the user's code from Python's, installed libraries' and this package's."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from types import FrameType, FunctionType

type SourceLine = tuple[str, int]  # file name and line number

CELL_FILENAME = "<cell>"  # of a cell that runs in a subprocess
# Matches installed and generated code by path alone, so it also applies to paths from another machine.
LIBRARY_PATH_PATTERN = re.compile(
    r"(site|dist)-packages|[/\\]lib[/\\]python3|torchinductor_|^<(?!ipython-|cell>|stdin>)"
)
# torch's Python tracer strips site-packages from a path, so only its first component identifies a library.
_KNOWN_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    *("IPython", "ipykernel", "ipykernel_launcher", "tornado", "traitlets", "tqdm", "wincore_nb"),
    *("PIL", "accelerate", "datasets", "lightning", "lightning_fabric", "numpy", "pytorch_lightning"),
    *("timm", "torch", "torchvision", "transformers", "triton"),
}


@cache
def _get_library_directories() -> tuple[str, ...]:
    """Return the directories of the standard library, torch and this package, which may be checkouts."""
    specs = [find_spec(name) for name in ("torch", "wincore_nb")]
    packages = [os.path.dirname(spec.origin) for spec in specs if spec and spec.origin]
    return tuple(os.path.join(directory, "") for directory in (sysconfig.get_path("stdlib"), *packages))


@lru_cache(2**14)
def is_user_file(file: str) -> bool:
    """Return whether `file`, the `co_filename` of code in this process, is a cell or a file of the user's."""
    return not (LIBRARY_PATH_PATTERN.search(file) or file.startswith(_get_library_directories()))


@lru_cache(2**12)
def is_user_module(module_name: str | None) -> bool:
    """Return whether the named module is a notebook, a script or part of a package of the user's."""
    package = str(module_name).partition(".")[0]
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        spec = None
    if spec is None or package in ("__main__", "__mp_main__"):
        return True
    if spec.has_location:
        if package in sys.stdlib_module_names:  # on Windows, its extension modules are outside "stdlib"
            return not os.path.normcase(str(spec.origin)).startswith(os.path.normcase(sys.base_prefix))
        return is_user_file(str(spec.origin))
    # Built-in and frozen modules have no directory. Namespace packages have one, but no origin.
    directory = next(iter(spec.submodule_search_locations or ()), "")
    return package not in sys.stdlib_module_names and is_user_file(directory)


def is_user_class(cls: type) -> bool:
    """Return whether `cls` was defined in the user's code."""
    if cls.__module__ == "builtins":  # also the module of a class that `exec` defined in a bare namespace
        return any(type(member) is FunctionType for member in vars(cls).values())
    return is_user_module(cls.__module__)


def has_user_source_file(module_name: str | None) -> bool:
    """Return whether the named module is already imported, and from a file of the user's.

    Unlike `is_user_module`, this is False for a notebook's `__main__` and for an unknown module.
    """
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return file is not None and is_user_file(file)


def is_user_trace_path(path: str) -> bool:
    """Return whether `path`, as recorded by torch's Python tracer on any machine, is a file of the user's."""
    package = re.split(r"[/\\]", path, maxsplit=1)[0].removesuffix(".py")
    return not LIBRARY_PATH_PATTERN.search(path) and package not in _KNOWN_LIBRARY_PACKAGES


def iter_stack_lines(frame: FrameType | None) -> Iterator[SourceLine]:
    """Yield the current line of `frame` and of each of its callers, innermost first."""
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno or 0
        frame = frame.f_back


def find_user_line(frame: FrameType | None) -> SourceLine | None:
    """Return the innermost line of the user's code in the stack that ends in `frame`, or None."""
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def register_source_lines(filename: str, lines: list[str]) -> None:
    """Make tracebacks show `lines` for code that was compiled with `filename`, which is not a file."""
    linecache.cache[filename] = 0, None, lines, filename
