"""Runs compiled code, and distinguishes compiler failures from errors in the user's code.

torch compiles a frame just before running it. If compilation fails, the frame runs eagerly instead, so
the call continues and no side effect is repeated. If the call then raises, the error is in the user's
code or input. If it returns, the compiler failed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from threading import get_ident
from time import perf_counter
from types import CodeType
from typing import Any

from torch.compiler import is_dynamo_compiling

from wincore_nb.compile.report import (
    CompileFallback,
    CompileFallbackWarning,
    CompileReport,
    FallbackStage,
    listeners,
)
from wincore_nb.results.formatting import sanitize_text

_MAX_REASONS = 20
FallbackCallback = Callable[[Exception], object] | None


@dataclass
class _CompileAttempt:
    """The compiler's activity during one call. `reason` is the failed guard that caused a recompilation."""

    graph_count: int = 0
    reason: str | None = None
    error: Exception | None = None
    skipped_code: list[CodeType] = field(default_factory=list)


class FallbackCompiler:
    """Intercepts Dynamo's compilation of each frame, to catch its errors and update a `CompileReport`.

    torch's caches keep this object alive, so it must not reference the module.
    """

    def __init__(self, name: str, on_fallback: FallbackCallback, options: dict[str, Any]) -> None:
        self.report = CompileReport(sanitize_text(name, 60))
        self.on_fallback, self.options = on_fallback, options
        self.attempts: dict[int, _CompileAttempt] = {}  # by thread id
        self.is_first_call = True
        self._is_compiling = False
        self._decorator = None
        try:
            self._dynamo = import_module("wincore_nb._torch.dynamo")
            self._decorator = self._dynamo.create_compile_decorator(options, self._compile_frame)
        except (ImportError, OSError, UnicodeError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "not supported on Python" not in str(error):
                raise  # an unknown mode, option or backend
            self._fall_back(error, "set-up")
        self.exclude_from_compilation(
            CompiledCallable.call,
            FallbackCompiler.compile_function,
            FallbackCompiler.finish_call,
            FallbackCompiler.notify_listeners,
        )

    def exclude_from_compilation(self, *functions: Callable[..., Any]) -> None:
        """Make Dynamo skip `functions`, which it would compile after a graph break in a compiled caller."""
        for function in functions if self._decorator else ():
            self._dynamo.skip_code(function.__code__)

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` for lazy compilation, or return it unchanged if compilation is unavailable."""
        return self._dynamo.apply_decorator(self._decorator, function) if self._decorator else function

    def _compile_frame(self, compile_frame: Callable[..., Any], frame: Any, *args: Any) -> Any:
        """Compile one frame. On an error, record it and make this call's remaining frames run eagerly."""
        dynamo, code = self._dynamo, frame.f_code
        attempt = self.attempts.setdefault(get_ident(), _CompileAttempt())
        outcome = dynamo.RUN_EAGERLY
        if attempt.error is None:
            start_s = perf_counter()
            previous_failure_count = len(dynamo.list_guard_failures(code))
            self._is_compiling = True
            try:
                with dynamo.guard_backward_compilation(self._handle_backward_error):
                    outcome = compile_frame(frame, *args)
            except Exception as error:
                attempt.error = error
            finally:
                self._is_compiling = False
                self.report.compile_s += perf_counter() - start_s
            attempt.reason = attempt.reason or next(
                iter(dynamo.list_guard_failures(code)[previous_failure_count:]), None
            )
        if dynamo.is_compiled(outcome):
            attempt.graph_count += 1
        elif dynamo.is_at_limit(outcome):
            self.report.at_limit = True
        else:
            attempt.skipped_code.append(code)
        return outcome

    def finish_call(self, returned: bool) -> None:
        """Record the call that just ended on this thread. `returned` is False if it raised."""
        attempt = self.attempts.pop(get_ident(), _CompileAttempt())
        report = self.report
        is_first_call = self.is_first_call
        self.is_first_call = is_first_call and not (returned or attempt.graph_count)
        report.graphs += attempt.graph_count
        if attempt.graph_count and not is_first_call:
            report.recompiles += 1
            if attempt.reason:
                report.reasons = [*report.reasons, sanitize_text(attempt.reason, 160)][-_MAX_REASONS:]
        if attempt.error or not returned:
            # torch would never compile this code again, for valid input or with a different backend.
            for code in attempt.skipped_code:
                self._dynamo.unskip_code(code)
        if attempt.error and returned:
            self._fall_back(attempt.error, "first call" if is_first_call else "recompile")
        elif attempt.graph_count or report.at_limit:
            self.notify_listeners(compiled=attempt.graph_count > 0)

    def _handle_backward_error(self, error: Exception) -> None:
        if self._is_compiling:
            raise error  # torch is compiling ahead of time, and retries if a backward pass needs the graph
        self._fall_back(error, "backward")

    def _fall_back(self, error: Exception, stage: FallbackStage) -> None:
        """Switch to eager execution permanently, warn, and call `on_fallback`."""
        if self.report.fallback:
            return
        self.report.fallback = CompileFallback.from_error(error, stage)
        self.notify_listeners(compiled=True)
        # Without a warning registry, Python does not suppress the warning when the cell is rerun.
        warnings.warn_explicit(str(self.report.format_fallback()), CompileFallbackWarning, "safe_compile", 0)
        if self.on_fallback:
            self.on_fallback(error)

    def notify_listeners(self, compiled: bool) -> None:
        for listener in listeners:
            listener(self.report, compiled)


class CompiledCallable:
    """Calls the compiled version of `eager`, or `eager` itself after a fallback."""

    def __init__(self, eager: Callable[..., Any], compiler: FallbackCompiler) -> None:
        self.eager, self.compiler = eager, compiler
        # Created at the first call, because a module that is being unpickled is still empty here.
        self._compiled: Callable[..., Any] | None = None

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():  # inline into the caller's graph
            return self.eager(*args, **kwargs)
        compiler = self.compiler
        if compiler.report.fallback:
            compiler.notify_listeners(compiled=False)
            return self.eager(*args, **kwargs)
        if self._compiled is None:
            self._compiled = compiler.compile_function(self.eager)
        try:
            result = self._compiled(*args, **kwargs)
        except BaseException:
            compiler.finish_call(returned=False)
            raise
        if compiler.attempts or compiler.is_first_call:
            compiler.finish_call(returned=True)
        return result
