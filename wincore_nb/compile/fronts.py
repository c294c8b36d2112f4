"""`safe_compile`, and the wrappers that it returns for modules and functions.

Pickled models refer to `safe_compile` by this module's path, so the module must keep its name.
"""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import Callable
from functools import cache, partial, reduce, update_wrapper, wraps
from typing import Any

import torch
from torch import nn

from wincore_nb._torch.unwrapping import get_original_function, get_original_module
from wincore_nb.compile.report import CompileReport
from wincore_nb.compile.runner import CompiledCallable, FallbackCallback, FallbackCompiler


def safe_compile(module: Any = None, on_fallback: FallbackCallback = None, **compile_kwargs: Any) -> Any:
    """Compile a module or function, and fall back to eager execution if the compiler fails.

    A fallback emits one `CompileFallbackWarning`. Errors in the compiled code itself propagate
    unchanged.

    Args:
        module: The `nn.Module` or function. If omitted, the result is a decorator.
        on_fallback: Called with the compiler's exception at the fallback.
        **compile_kwargs: Passed to `torch.compile`.

    Returns:
        A wrapper with `fell_back`, `recompiles` and `compile_report`. A module's wrapper is an instance
        of the module's class, and shares its state.

    Raises:
        TypeError: `module` is a class, a ScriptModule or not callable, or `on_fallback` is not
            callable.
        RuntimeError: torch rejects the backend, mode or options.
    """
    if on_fallback is not None and not callable(on_fallback):
        raise TypeError(f"on_fallback is {on_fallback!r}, but must be a function that takes the error.")
    if module is None:
        return partial(safe_compile, on_fallback=on_fallback, **compile_kwargs)
    target = unwrap_compiled(module)
    if not callable(target) or isinstance(target, type | torch.jit.ScriptModule):
        raise TypeError(
            f"module is a {type(target).__name__}, but must be an eager nn.Module instance or a function."
        )
    compiler = FallbackCompiler(
        getattr(target, "__name__", type(target).__name__), on_fallback, compile_kwargs
    )
    if not isinstance(target, nn.Module):
        compiler.exclude_from_compilation(SafeFunction.__call__)
        return SafeFunction(target, compiler)
    module_class: type = type(target)
    wrapper: Any = object.__new__(_create_wrapper_class(module_class))
    compiler.exclude_from_compilation(wrapper._call_impl, type(wrapper).forward)
    state = {
        "__dict__": vars(target),
        "_safe_target": target,
        "_safe_call": CompiledCallable(target._call_impl, compiler),
        "_safe_forward": CompiledCallable(types.MethodType(type(target).forward, target), compiler),
    }
    for name, value in state.items():
        object.__setattr__(wrapper, name, value)
    return wrapper


def unwrap_compiled(target: Any) -> Any:
    """Return the object inside a `safe_compile` or `torch.compile` wrapper, or `target` if it is neither."""
    if isinstance(target, _SafeWrapper):
        return target._safe_target
    if isinstance(target, nn.Module) and (module := get_original_module(target)) is not None:
        return unwrap_compiled(module)
    if isinstance(target, types.FunctionType) and (function := get_original_function(target)) is not None:
        return function
    return target


class _SafeWrapper:
    """The properties and the copy and pickle support that module and function wrappers share."""

    __slots__ = ()
    _safe_target: Any
    _safe_call: CompiledCallable

    @property
    def compile_report(self) -> CompileReport:
        """The compilation statistics."""
        return self._safe_call.compiler.report

    @property
    def fell_back(self) -> bool:
        """Whether the compiler failed, so that calls run eagerly."""
        return self.compile_report.fallback is not None

    @property
    def recompiles(self) -> int:
        """The number of calls after the first that triggered compilation."""
        return self.compile_report.recompiles

    def _wrap_copy(self, target: Any) -> Any:
        """Wrap a copy of the target with the same options and fallback state."""
        compiler = self._safe_call.compiler
        wrapper = safe_compile(target, compiler.on_fallback, **compiler.options)
        wrapper.compile_report.fallback = compiler.report.fallback
        return wrapper

    def __copy__(self) -> Any:
        return self._wrap_copy(copy.copy(self._safe_target))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        target = copy.deepcopy(self._safe_target, memo)
        # If the module references this wrapper, copying the module has already copied the wrapper.
        return memo[id(self)] if id(self) in memo else self._wrap_copy(target)

    def __reduce_ex__(self, protocol: object) -> Any:
        # Omit the callback and the fallback state: compilation may succeed on another machine.
        return partial(safe_compile, **self._safe_call.compiler.options), (self._safe_target,)


class SafeFunction(_SafeWrapper):
    """The wrapper that `safe_compile` returns for a function. It binds as a method in a class body."""

    def __init__(self, function: Callable[..., Any], compiler: FallbackCompiler) -> None:
        update_wrapper(self, function, updated=())
        self._safe_target = function
        self._safe_call = CompiledCallable(function, compiler)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._safe_call.call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._safe_target, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce_ex__(self, protocol: object) -> Any:
        name = getattr(self, "__qualname__", "")
        defining_module: Any = sys.modules.get(self.__module__)
        if reduce(lambda owner, part: getattr(owner, part, None), name.split("."), defining_module) is self:
            return name  # as a decorator, this wrapper has replaced the function under its global name
        return super().__reduce_ex__(protocol)


@cache
def _create_wrapper_class(base: type[nn.Module]) -> type:
    """Create a subclass of `base` whose calls are compiled.

    An instance shares the module's `__dict__`, so the wrapper's own attributes are stored in slots.
    """

    def _call_impl(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._safe_call.call(*args, **kwargs)

    @wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._safe_forward.call(*args, **kwargs)

    members = {
        "__slots__": ("_safe_target", "_safe_call", "_safe_forward"),
        "__module__": __name__,
        # A slice of a Sequential, or `from_pretrained`, calls the class to build a separate, eager model.
        "__new__": lambda cls, *args, **kwargs: base(*args, **kwargs),
        "_replicate_for_data_parallel": lambda self: self._safe_target._replicate_for_data_parallel(),
        "_call_impl": _call_impl,
        "forward": forward,
    }
    return types.new_class(base.__name__, (_SafeWrapper, base), exec_body=lambda body: body.update(members))
