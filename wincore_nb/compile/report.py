"""The compilation statistics of one module or function, and the fixes for known compiler errors."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from wincore_nb._utils.install_commands import format_pip_command, get_triton_requirement
from wincore_nb.results.formatting import format_count, format_duration, format_exception_line
from wincore_nb.results.result import Message, Result, ResultView, Table

FallbackStage = Literal["set-up", "first call", "recompile", "backward"]


class CompileFallbackWarning(RuntimeWarning):
    """The compiler failed, and the module or function runs eagerly from now on."""


@dataclass(frozen=True)
class CompileFallback:
    """The stage, cause and fix of a compiler failure.

    It stores only strings, because an exception would keep the tensors in its traceback's frames alive.
    """

    stage: FallbackStage
    cause: str
    fix: str

    @classmethod
    def from_error(cls, error: BaseException, stage: FallbackStage) -> CompileFallback:
        """Describe the compiler's exception `error`, which was raised at `stage`."""
        error = getattr(error, "inner_exception", error)
        fix = _suggest_fix(f"{type(error).__name__}: {error}", sys.platform == "win32")
        return cls(stage, format_exception_line(error, 200), fix)


def _suggest_fix(error_text: str, is_windows: bool) -> str:
    """Return the fix for the first known error pattern that matches `error_text`, or generic advice."""
    build_tools = (
        'Install Visual Studio Build Tools with "Desktop development with C++", and start Python or Jupyter '
        "from its x64 Native Tools prompt."
    )
    triton = "Run: " + format_pip_command(f"install {get_triton_requirement(torch.__version__, is_windows)}")
    fixes = {
        "GPUTooOldForTriton|too old to be supported": (
            "Triton needs compute capability 7.0. Try backend='cudagraphs', or run eagerly."
        ),
        "TritonMissing|working triton|No module named 'triton|from 'triton": triton,
        r"InvalidCxxCompiler|Compiler: \S+ is not found|find C compiler": (
            build_tools if is_windows else "Install g++, or name a compiler in the CC and CXX variables."
        ),
        r"Python\.h": "Install the Python headers (python3-dev on Debian and Ubuntu).",
        "^UnicodeDecodeError": "Set PYTHONUTF8=1 before Python starts.",
        "^(FailOn)?(Recompile|Cache)Limit": "Pass dynamic=True, or pad the inputs to a few fixed shapes.",
        "^(Unsupported|UserError)": "Remove fullgraph=True, or rewrite the line that cannot be traced.",
        "^OutOfMemoryError": "Compiling needs free GPU memory. Use a smaller batch, or the default mode.",
    }
    return next(
        (fix for pattern, fix in fixes.items() if re.search(pattern, error_text)),
        "Try a newer torch, or put @torch.compiler.disable on the code that fails. "
        "Plain torch.compile shows the whole error.",
    )


@dataclass(eq=False)
class CompileReport(Result):
    """The compilation statistics of one `safe_compile` wrapper.

    Attributes:
        name: The name of the module's class or of the function.
        graphs: The number of compiled graphs.
        recompiles: The number of calls after the first that triggered compilation.
        compile_s: The total time spent compiling.
        reasons: The failed guards that caused the most recent recompilations.
        at_limit: Whether torch's recompile limit was reached.
        fallback: The compiler failure, or None.
    """

    name: str
    graphs: int = 0
    recompiles: int = 0
    compile_s: float = 0.0
    reasons: list[str] = field(default_factory=list)
    at_limit: bool = False
    fallback: CompileFallback | None = None

    def format_fallback(self) -> str | None:
        """Describe the compiler failure. `record/redaction.py` matches this wording.

        Returns:
            The message, or None if there was no failure.
        """
        if self.fallback is None:
            return None
        stage = self.fallback.stage
        cause = self.fallback.cause.rstrip(".")
        fix = self.fallback.fix
        return f"{self.name} runs eagerly: torch.compile failed ({stage}). {cause}. {fix}"

    def format_recompiles(self) -> str | None:
        """Describe the recompilations. `record/redaction.py` matches this wording.

        Returns:
            The message, or None if there were none and the limit was not reached.
        """
        parts = []
        if self.recompiles:
            parts.append(f"{self.name} recompiled {format_count(self.recompiles, 'time')}.")
            parts += [f"Latest reason: {reason}." for reason in self.reasons[-1:]]
        if self.at_limit:
            parts.append(
                f"{self.name} is at torch's recompile limit, so inputs that need a new graph run eagerly. "
                "Pass dynamic=True, or pad the inputs to a few fixed shapes."
            )
        return " ".join(parts) or None

    def build_view(self) -> ResultView:
        messages = []
        if text := self.format_fallback():
            messages.append(Message("warning", text))
        if text := self.format_recompiles():
            messages.append(Message("warning" if self.at_limit else "info", text))
        return ResultView(
            f"safe_compile: {self.name}",
            figures=[
                (f"{self.graphs:,}", "compiled"),
                (f"{self.recompiles:,}", "recompiled"),
                (format_duration(self.compile_s), "in the compiler"),
            ],
            messages=messages,
            tables=[Table(["Recompilation reason"], [[reason] for reason in self.reasons])],
        )

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        return [{**vars(self), "fallback": self.format_fallback()}]


listeners: list[Callable[[CompileReport, bool], None]] = []
"""Called with `(report, True)` after compiling, and `(report, False)` after falling back to eager."""
