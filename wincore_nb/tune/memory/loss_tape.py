"""Records what the user's code does with a model's output, so that it can be evaluated later, repeatedly."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from wincore_nb._torch.tensor_tree import flatten_tree, unflatten_tree
from wincore_nb.tune.memory.deferred_tensor import GradientContext, LazyValue, TensorCall, get_pending_value

_ARITHMETIC_NAMES = ("add", "sub", "mul", "div", "truediv", "pow", "matmul")
# Deterministic functions with no side effects, without leading or trailing underscores.
_RECORDABLE_NAMES = frozenset(
    {
        *_ARITHMETIC_NAMES,
        *(f"r{name}" for name in _ARITHMETIC_NAMES),
        *("neg", "abs", "exp", "log", "log1p", "sqrt", "square", "clamp", "clip", "where", "masked_fill"),
        *("sigmoid", "log_sigmoid", "tanh", "relu", "softplus", "softmax", "log_softmax", "normalize"),
        *(
            "sum",
            "mean",
            "norm",
            "logsumexp",
            "argmax",
            "eq",
            "ne",
            "gt",
            "ge",
            "lt",
            "le",
            "gather",
            "index_select",
        ),
        *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "getitem"),
        *("clamp_min", "clamp_max", "minimum", "maximum", "unflatten", "movedim", "type_as", "double"),
        *("float", "to", "contiguous", "clone", "detach", "cat", "stack", "pad", "interpolate"),
        *("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
        *("cosine_similarity", "pairwise_distance"),
    }
)
_OUT_OF_PLACE_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("add_", "__iadd__"), torch.add),
    **dict.fromkeys(("sub_", "__isub__"), torch.sub),
    **dict.fromkeys(("mul_", "__imul__"), torch.mul),
    **dict.fromkeys(("div_", "__idiv__", "__itruediv__"), torch.div),
}
type OutputGetter = Callable[[int], Tensor]  # returns a model's output tensor by its index


class PendingForward(Protocol):
    """A model call that has not finished."""

    def compute_outputs(self) -> OutputGetter:
        """Finish the call, with an ordinary autograd graph."""

    def run_backward(self, tensor: Tensor, loss: TapeValue, tape: LossTape) -> bool:
        """Finish the call and backpropagate `loss`, the value of `tensor`. Return False to decline."""


class LossTape:
    """The deferred outputs of one model call, and the values derived from them."""

    def __init__(self, forward: PendingForward) -> None:
        self.forward: PendingForward | None = forward
        self.values: list[weakref.ref[TapeValue]] = []

    def list_held_values(self) -> list[TapeValue]:
        """Return the values whose tensors the user's code still references, in order."""
        return [value for reference in self.values if (value := reference()) and value.has_tensor()]

    def resolve_values(self, get_output: OutputGetter) -> None:
        """Compute every value that is still referenced, in order, as the code would have without deferral."""
        values, self.values, self.forward = self.values, [], None
        for reference in values:
            if value := reference():
                value.value, value.inputs = value.evaluate(get_output, {}), []

    def resolve_held_values(self, get_output: OutputGetter, known: dict[TapeValue, Tensor]) -> None:
        """Compute only the result of `list_held_values`, without repeating the calls behind `known`."""
        values, self.values, self.forward = self.list_held_values(), [], None
        for value in values:
            value.value, value.inputs = value.evaluate(get_output, known), []


def list_dependencies(values: Iterable[TapeValue], known: Collection[TapeValue] = ()) -> list[TapeValue]:
    """Return `values` and those that are needed to compute them, given `known`, in order of creation."""
    pending = list(visited := set(values).difference(known))
    while pending:
        inputs = {each for each in pending.pop().inputs if isinstance(each, TapeValue)}.difference(
            visited, known
        )
        visited |= inputs
        pending += inputs
    return sorted(visited, key=lambda each: each.position)


def list_output_indices(values: Iterable[TapeValue], known: Collection[TapeValue]) -> set[int]:
    """Return the indices of the model outputs that are needed to compute `values`, given `known`."""
    return {x.output_index for x in list_dependencies(values, known) if x.output_index is not None}


class TapeValue(LazyValue):
    """A model output, if `source` is its index, or else the result of a recorded call.

    Attributes:
        output_index: The index of the output, or None for a call.
        inputs: The tensor arguments of the call.
        context: The modes in which the call was made.
        position: The number of earlier values on the tape.
    """

    def __init__(self, tape: LossTape, meta: Tensor, device: torch.device, source: int | TensorCall) -> None:
        super().__init__(meta, device)
        self._tape, self.context, self.position = tape, GradientContext.read_current(device), len(tape.values)
        self.output_index = source if isinstance(source, int) else None
        self._function: Any = None if isinstance(source, int) else source.function
        tensors, self._spec = flatten_tree(() if isinstance(source, int) else (source.args, source.kwargs))
        self.inputs: list[Any] = [get_pending_value(each) or each for each in tensors]
        self._versions = read_versions(self.inputs)
        self._tensor: Callable[[], Tensor | None] = lambda: None
        tape.values.append(weakref.ref(self))

    def create_tensor(self) -> Tensor:
        self._tensor = weakref.ref(tensor := super().create_tensor())
        return tensor

    def has_tensor(self) -> bool:
        return getattr(self._tensor(), "lazy_value", None) is self

    def build_call(self, tensors: list[Tensor]) -> TensorCall:
        """Return the recorded call, with `tensors` in place of its inputs."""
        return TensorCall(self._function, *unflatten_tree(self._spec, tensors))

    def check_inputs(self, inputs: list[Any]) -> None:
        """Call `check_versions` on the original `inputs`."""
        check_versions(inputs, self._versions)

    def evaluate(self, get_output: OutputGetter, cache: dict[TapeValue, Tensor]) -> Tensor:
        """Return this value for the given model outputs."""
        if self.value is not None:
            return self.value
        if self not in cache:
            if self.output_index is not None:
                with self.context._replace(autocast_dtype=None).restore_modes():
                    cache[self] = get_output(self.output_index)
            else:
                self.check_inputs(self.inputs)
                inputs = [
                    x.evaluate(get_output, cache) if isinstance(x, TapeValue) else x for x in self.inputs
                ]
                with self.context.restore_modes():
                    cache[self] = self.build_call(inputs).run_function()
        return cache[self]

    def compute_value(self) -> Tensor:
        if self._tape.forward:
            self._tape.resolve_values(self._tape.forward.compute_outputs())
        if self.value is None:
            raise RuntimeError("The model's output is unavailable, because computing it raised an error.")
        return self.value

    def intercept_call(self, call: TensorCall) -> Any:
        __tracebackhide__ = True
        if call.name == "backward":
            has_options = any(each is not None and each is not False for each in call.kwargs.values())
            is_plain = self.meta.numel() == 1 and self.meta.requires_grad and not has_options
            forward = self._tape.forward
            has_run = is_plain and forward and forward.run_backward(call.args[0], self, self._tape)
            return None if has_run else NotImplemented
        if call.name in _OUT_OF_PLACE_FUNCTIONS and get_pending_value(call.args[0]) is self:
            return self._record_scalar_update(call)
        is_recordable = call.name.strip("_") in _RECORDABLE_NAMES or call.name.endswith("_loss")
        is_in_place = call.name.endswith("_") and not call.name.endswith("__")
        if not is_recordable or is_in_place or call.kwargs.get("inplace") or "out" in call.kwargs:
            return NotImplemented
        value = self._record_call(call)
        return NotImplemented if value is None else value.create_tensor()

    def _record_scalar_update(self, call: TensorCall) -> Any:
        """Record a statement such as `loss /= 4`. A larger tensor may have views, which would change too."""
        tensor, function = call.args[0], _OUT_OF_PLACE_FUNCTIONS[call.name]
        value = None if self.meta.ndim else self._record_call(call._replace(function=function))
        if value is None or value.meta.ndim or value.meta.requires_grad != self.meta.requires_grad:
            return NotImplemented
        tensor.lazy_value, value._tensor = value, weakref.ref(tensor)
        return tensor

    def _record_call(self, call: TensorCall) -> TapeValue | None:
        operands = filter(None, map(get_pending_value, flatten_tree((call.args, call.kwargs))[0]))
        if not all(isinstance(each, TapeValue) and each._tape is self._tape for each in operands):
            return None
        meta = call.infer_result(self.device)
        return None if meta is None else TapeValue(self._tape, meta, self.device, call)


def read_versions(values: list[Any]) -> list[int | None]:
    return [
        each._version if isinstance(each, Tensor) and not each.is_inference() else None for each in values
    ]


def check_versions(values: list[Any], versions: list[int | None]) -> None:
    """Raise a RuntimeError if a tensor was modified in place since `read_versions` returned `versions`."""
    if read_versions(values) != versions:
        raise RuntimeError(
            "A weight, input or label was modified in place between the model's call and the use of its "
            "output, which split_batches computes late. Modify it after backward(), or modify a copy."
        )
