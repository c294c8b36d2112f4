"""A tensor whose values are computed only when an operation needs them.

It lets unedited code run `loss_fn(model(x), y).backward()` without the full output ever existing at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb._torch.function_overrides import complete_kwargs
from wincore_nb._torch.tensor_tree import iter_leaves_with_paths, map_tensors
from wincore_nb.diagnostics.probes.dispatch import hide_from_probes

_METADATA_NAMES = frozenset(
    {
        *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "dtype", "element_size", "layout"),
        *("device", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized", "_version"),
        *("is_floating_point", "is_complex", "requires_grad", "is_leaf", "grad_fn"),
    }
)


class GradientContext(NamedTuple):
    """The grad mode and autocast state in which a deferred computation was requested."""

    is_grad_enabled: bool
    device_type: str
    autocast_dtype: torch.dtype | None

    @classmethod
    def read_current(cls, device: torch.device) -> GradientContext:
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return cls(torch.is_grad_enabled(), device.type, dtype)

    @contextmanager
    def restore_modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_grad_enabled and torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            stack.enter_context(
                torch.autocast(self.device_type, self.autocast_dtype, bool(self.autocast_dtype))
            )
            yield


class TensorCall(NamedTuple):
    """A call of a torch function or a tensor method."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "")
        return str(self.function.__self__.__name__ if name == "__get__" else name)  # type: ignore[attr-defined]

    def run_function(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_with(self, replace: Callable[[Any], Any], leaf_types: Any = Tensor) -> Any:
        """Call the function, with `replace` applied to each argument of `leaf_types`."""
        args, kwargs = map_tensors(replace, (self.args, self.kwargs), leaf_types)
        return self.function(*args, **kwargs)

    def infer_result(self, device: torch.device) -> Tensor | None:
        """Return the result as a meta tensor, or None unless it is one tensor of known shape on `device`."""

        def convert_to_meta(value: Tensor | torch.device) -> Tensor | torch.device:
            if isinstance(value, torch.device):
                return torch.device("meta") if value == device else value
            return create_meta_tensor(value.shape, value.dtype, value.requires_grad)

        try:
            with hide_from_probes():
                result = self.run_with(convert_to_meta, (Tensor, torch.device))
        except Exception:  # such as a shape that depends on values; the real call raises any true error
            return None
        return result if isinstance(result, Tensor) and result.is_meta else None


def create_meta_tensor(shape: Any, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


class LazyValue(ABC):
    """The computation behind a `DeferredTensor`.

    Attributes:
        meta: A meta tensor with the shape, dtype and `requires_grad` of the result.
        device: The device of the result.
        value: The result, once it has been computed.
    """

    def __init__(self, meta: Tensor, device: torch.device) -> None:
        self.meta, self.device = create_meta_tensor(meta.shape, meta.dtype, meta.requires_grad), device
        self.value: Tensor | None = None

    @abstractmethod
    def compute_value(self) -> Tensor:
        """Compute the result, with its autograd graph."""

    @abstractmethod
    def intercept_call(self, call: TensorCall) -> Any:
        """Return the result of `call` without computing this value, or NotImplemented."""

    def get_value(self) -> Tensor:
        if self.value is None:
            self.value = self.compute_value()
        return self.value

    def create_tensor(self) -> Tensor:
        if not self.meta.requires_grad:
            return DeferredTensor(self)
        with torch.enable_grad():
            tensor: Tensor = _DeferredGradient.apply(torch.empty(0, requires_grad=True), self)
        return tensor


class DeferredTensor(Tensor):
    """A tensor with no storage. An operation that its `lazy_value` cannot intercept uses the real values."""

    lazy_value: LazyValue

    @staticmethod
    def __new__(cls: Any, lazy_value: LazyValue) -> Any:
        meta = lazy_value.meta
        tensor = private_api.make_wrapper_subclass(
            cls, meta.shape, dtype=meta.dtype, device=lazy_value.device
        )
        tensor.lazy_value = lazy_value
        return tensor

    def __init__(self, lazy_value: LazyValue) -> None:
        """`__new__` does the work."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        call = TensorCall(function, args, kwargs := complete_kwargs(function, kwargs))
        operands = [each.lazy_value for _, each in iter_leaves_with_paths((args, kwargs), DeferredTensor)]
        if pending := next((each for each in operands if each.value is None), None):
            if call.name in _METADATA_NAMES:
                with private_api.DisableTorchFunction():
                    return function(*args, **call.kwargs)
            # Without grad mode this may be a custom autograd function, whose result must be a real tensor.
            can_defer = torch.is_grad_enabled() or not pending.meta.requires_grad or call.name == "argmax"
            if can_defer and (result := pending.intercept_call(call)) is not NotImplemented:
                return result
        return call.run_with(_get_real_tensor, DeferredTensor)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return TensorCall(operator, args, kwargs or {}).run_with(_get_real_tensor, DeferredTensor)


def get_pending_value(tensor: object) -> LazyValue | None:
    """Return the computation behind `tensor`, if it is deferred and has not been computed."""
    while isinstance(tensor, DeferredTensor):
        if tensor.lazy_value.value is None:
            return tensor.lazy_value
        tensor = tensor.lazy_value.value
    return None


def _get_real_tensor(tensor: DeferredTensor) -> Tensor:
    return tensor.lazy_value.get_value()


class _DeferredGradient(torch.autograd.Function):
    """Passes a gradient on to the real value. A custom autograd function bypasses `__torch_function__`."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, lazy_value: LazyValue) -> Tensor:
        context.lazy_value = lazy_value
        return DeferredTensor(lazy_value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        torch.autograd.backward(context.lazy_value.get_value(), gradient, retain_graph=True)
        return None, None
