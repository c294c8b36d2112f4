"""Records calls, and remembers which one produced each live tensor."""

from __future__ import annotations

import inspect
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from types import EllipsisType, FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from wincore_nb._torch import private_api
from wincore_nb._torch.rng_state import get_global_rng_state
from wincore_nb._torch.tensor_tree import TreeSpec, flatten_tree, list_tensors
from wincore_nb._utils.user_code import find_user_line
from wincore_nb.diagnostics.nan_guards.batch_selection import is_row_selection
from wincore_nb.diagnostics.nan_guards.batch_tracker import BatchTracker, TensorTable
from wincore_nb.diagnostics.nan_guards.guarded_calls import (
    CallInput,
    CallOutput,
    ConstantInput,
    GuardedCall,
)
from wincore_nb.diagnostics.nan_guards.module_state import LayoutCache, SavedState, get_torch_rng_state
from wincore_nb.diagnostics.probes.tensor_checks import is_plain_tensor

AUTOCAST_DEVICES = ("cpu", *([gpu.type] if (gpu := torch.accelerator.current_accelerator()) else []))
# A result is a constant after this many optimizer steps. A GAN's graph outlives its critic's step, and a
# prefetched batch outlives one step.
_MAX_GRAPH_AGE_STEPS, _MAX_DATA_AGE_STEPS = 4, 1
_MAX_DATA_CALLS, _MAX_DATA_FETCHES = 512, 4  # between steps, which bound the memory of a loop with no step
_MAX_IN_PLACE_DEPTH = 8  # each operation holds copies of its operands
_MAX_PRESERVED_BYTES = 2**20  # so that writing to a replay buffer does not copy it
_MAX_FUNCTION_FRAMES = 8  # from a torch call up to the `forward` of a custom autograd function
_RANDOM_PATTERN = re.compile(
    r"rand|normal|uniform|bernoulli|nomial|dropout|poisson|gamma|dirichlet|exponential|gumbel|attention|rrelu"
)
_IN_PLACE_PATTERN = re.compile(
    r"[^_]_$|^__setitem__$|^__i(add|sub|mul|truediv|div|floordiv|mod|pow|and|x?or)__$"
)
_OPTION_TYPES = frozenset({type(None), bool, int, float, str})
_TENSOR_TYPES = frozenset({Tensor, nn.Parameter})
_CONSTRUCTOR_NAMES = ("tensor", "as_tensor", "asarray", "new_tensor", "__deepcopy__", "tolist")

type _CallKind = Literal["constructor", "in_place", "other"]


class _DataOutput(NamedTuple):
    """A result that needs no gradient. Its `version` shows whether it has since been modified."""

    output: CallOutput
    version: int


@cache
def classify_function(name: str) -> tuple[_CallKind, bool]:
    """Return the kind of the torch function `name`, and whether it may draw random numbers."""
    is_random = bool(_RANDOM_PATTERN.search(name))
    if name in _CONSTRUCTOR_NAMES:
        return "constructor", is_random
    return "in_place" if _IN_PLACE_PATTERN.search(name) else "other", is_random


def has_real_values() -> bool:
    """Return whether torch is computing real values, outside `vmap`, tracing and a backward pass."""
    return not (
        private_api.are_functorch_transforms_active()
        or private_api.is_tracing()
        or private_api.get_current_graph_task_id() != -1
        or private_api.get_dispatch_mode(private_api.FAKE_MODE_KEY) is not None
    )


def _flatten_arguments(args: Any, keyword_items: Any) -> tuple[Sequence[Tensor], TreeSpec]:
    if not keyword_items and _TENSOR_TYPES.issuperset(map(type, args)):
        return args, _get_positional_spec(len(args))
    return flatten_tree((args, keyword_items))


@cache
def _get_positional_spec(tensor_count: int) -> TreeSpec:
    return flatten_tree(((...,) * tensor_count, ()), EllipsisType)[1]


def _apply_custom_function(function_class: Any, *args: Any) -> Any:
    return function_class.apply(*args)  # looked up late, because a replay replaces that of a checkpoint


class CallRecorder:
    """Links one thread's calls into a graph, which lives only as long as their results do.

    Two kinds of results are linked: those that require gradients, and preprocessed data. Anything else, such
    as the output of a frozen model, is a constant to the calls that receive it.

    Attributes:
        is_capturing: Whether a CUDA graph is being captured, which forbids copies and reading RNG state.
    """

    def __init__(self) -> None:
        self.batches, self.layouts = BatchTracker(), LayoutCache()
        self.is_capturing = False
        self.step = self._data_call_count = self._fetch_count = 0
        self._numbers = count()
        self._graph_outputs = TensorTable[CallOutput]()
        self._data_outputs = TensorTable[_DataOutput]()
        self._custom_functions = TensorTable[CallOutput]()  # by their autograd context
        self._constants = TensorTable[weakref.ref[ConstantInput]]()  # those that are not copies

    def create_call(
        self, function: Callable[..., Any], arguments: Any, frame: FrameType, copies_inputs: bool
    ) -> GuardedCall:
        """Record a call with `arguments`, `(args, kwargs)`. Set `copies_inputs` if it may modify them."""
        args, kwargs = arguments
        # A loss function passes all of its defaults as keywords, which are slow to flatten.
        options = kwargs if _OPTION_TYPES.issuperset(map(type, kwargs.values())) else {}
        tensors, spec = _flatten_arguments(args, () if options else tuple(kwargs.items()))
        inputs = [self.find_input(tensor, copies_inputs) for tensor in tensors]
        first_step = min([each.call.first_step for each in inputs if type(each) is CallOutput] or [self.step])
        dtypes = {
            device: torch.get_autocast_dtype(device)
            for device in AUTOCAST_DEVICES
            if torch.is_autocast_enabled(device)
        }
        number, line = next(self._numbers), find_user_line(frame)
        has_grad = torch.is_grad_enabled()
        return GuardedCall(function, spec, options, inputs, number, first_step, line, dtypes, has_grad)

    def create_outer_call(
        self, function: Callable[..., Any], arguments: Any, frame: FrameType
    ) -> GuardedCall:
        """Record the start of a call of a module or of a compiled function."""
        self.detect_custom_function(frame)
        call = self.create_call(function, arguments, frame, copies_inputs=True)
        if isinstance(function, nn.Module):
            layout = self.layouts.get_layout(function)
            call.layout = layout
            call.state = None if self.is_capturing else layout.save_state()
            if layout.has_parameters and not call.has_grad:  # or kept metrics would keep each batch's output
                self._unlink_data_calls(lambda each: not each.has_grad)
        else:
            call.is_compiled = True
            call.state = None if self.is_capturing else SavedState(get_global_rng_state())
        return call

    def save_rng_state(self) -> SavedState | None:
        return None if self.is_capturing else SavedState(get_torch_rng_state())

    def find_input(self, tensor: Tensor, needs_copy: bool = False) -> CallInput:
        """Return the call output that `tensor` is, or else make it a constant."""
        rows = self.batches.rows.get_value(tensor)
        if tensor.requires_grad:
            if output := self._graph_outputs.get_value(tensor):
                return output
            if tensor.is_leaf:
                return ConstantInput(tensor, None, rows)
            if function := self._custom_functions.get_value(tensor.grad_fn):
                return CallOutput(function.call, tensor.output_nr)
            tensor = tensor.detach()
        elif (data := self._data_outputs.get_value(tensor)) and data.version == tensor._version:
            return data.output
        if self.is_capturing:  # a static input, which the loop overwrites before each replay
            return ConstantInput(tensor, None, None)
        if needs_copy or tensor.is_inference():
            return ConstantInput(tensor.clone(), None, rows)
        constant = self._find_constant(tensor)
        if constant is None:
            constant = ConstantInput(tensor, tensor._version, rows)
            self._constants.set_value(tensor, weakref.ref(constant))
        return constant

    def _find_constant(self, tensor: Tensor) -> ConstantInput | None:
        """Return the constant through which recorded calls refer to the current value of `tensor`."""
        constant = (reference := self._constants.get_value(tensor)) and reference()
        return constant if constant and constant.version == tensor._version else None

    def preserve_constant(self, target: Tensor) -> None:
        """Give the calls that have read `target`, such as a running mean, a copy before it is modified."""
        for tensor in (target, target._base):
            constant = None if tensor is None or self.is_capturing else self._find_constant(tensor)
            if constant and is_plain_tensor(tensor) and tensor.nbytes <= _MAX_PRESERVED_BYTES:
                constant.tensor, constant.version = tensor.clone(), None

    def is_batch_data(self, value: Any) -> bool:
        """Return whether `value` is a tensor from a batch or from linked preprocessing."""
        return bool(self.batches.rows.get_value(value) or self._data_outputs.get_value(value))

    def create_in_place_data_call(self, function: Callable[..., Any], arguments: Any) -> GuardedCall | None:
        """Unlink the data that an in-place call may overwrite. Record the call if it modifies a batch."""
        target = arguments[0][0]
        is_recorded = self.is_batch_data(target) and target.ndim > 1 and target.is_floating_point()
        previous = self._data_outputs.get_value(target)
        depth = previous.output.call.in_place_depth if previous else 0
        self.unlink_data()
        if not is_recorded or self.is_capturing or depth >= _MAX_IN_PLACE_DEPTH:
            return None
        if previous and depth:  # it depends only on copies
            self._data_outputs.set_value(target, previous)
        call = self.create_call(function, arguments, sys._getframe(), copies_inputs=True)
        call.in_place_depth = depth + 1
        return call

    def record_outputs(self, call: GuardedCall, outputs: Sequence[Tensor]) -> None:
        """Link the `outputs` that require gradients to `call`."""
        for position, tensor in enumerate(outputs):
            if tensor.grad_fn is not None:
                self._graph_outputs.set_value(tensor, CallOutput(call, position))

    def record_torch_result(
        self, function: Callable[..., Any], arguments: Any, result: Any, state: SavedState | None
    ) -> None:
        """Record a torch call that has returned `result` and has left its `arguments` unchanged."""
        outputs = list_tensors(result)
        if not outputs or not arguments[0] or any(result is each for each in arguments[0]):
            return
        call = self.create_call(function, arguments, sys._getframe(), copies_inputs=False)
        call.state = state
        self.record_outputs(call, outputs)
        if call.inputs and not any(map(self._is_differentiable, call.inputs)):
            self.record_data_outputs(call, outputs)
            if function is Tensor.__getitem__ and not self.batches.has_loader:
                call.is_row_selection = is_row_selection(arguments[0][0], result)

    def _is_differentiable(self, source: CallInput) -> bool:
        return source.tensor.requires_grad if isinstance(source, ConstantInput) else not source.call.is_data

    def record_data_outputs(self, call: GuardedCall, outputs: Sequence[Tensor]) -> None:
        """Link the `outputs` of a call through which no gradient flows."""
        self._data_call_count += 1
        if self._data_call_count > _MAX_DATA_CALLS:
            self.unlink_data()
        elif not any(tensor.requires_grad or tensor.is_inference() for tensor in outputs):
            call.is_data = True
            for position, tensor in enumerate(outputs):
                self._data_outputs.set_value(tensor, _DataOutput(CallOutput(call, position), tensor._version))

    def record_alias(self, alias: Tensor, tensor: Tensor) -> None:
        """Make a replay use `tensor` in place of `alias`."""
        if isinstance(source := self.find_input(tensor), CallOutput):
            self._graph_outputs.set_value(alias, source)

    def detect_custom_function(self, frame: FrameType | None) -> None:
        """If `frame` is inside the `forward` of a custom autograd function, record the call of its `apply`.

        `apply` is native code, which neither a function mode nor `sys.monitoring` sees.
        """
        if (
            torch.is_grad_enabled()
            or private_api.is_forward_grad_enabled()
            or torch.is_inference_mode_enabled()
        ):
            return
        for _ in range(_MAX_FUNCTION_FRAMES):
            if frame is None:
                return
            if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
                names, rest_name, _, variables = inspect.getargvalues(frame)
                context, *args = [variables.get(name) for name in names]
                if isinstance(context, BackwardCFunction):
                    self._record_custom_function(context, (*args, *variables.get(rest_name or "", ())), frame)
                    return
            frame = frame.f_back

    def _record_custom_function(self, context: Any, args: tuple[Any, ...], frame: FrameType) -> None:
        if self._custom_functions.get_value(context) is None:
            function = partial(_apply_custom_function, context._forward_cls)
            call = self.create_call(function, (args, {}), frame.f_back or frame, False)
            call.has_grad, call.state = True, self.save_rng_state()
            self._custom_functions.set_value(context, CallOutput(call, 0))

    def advance_step(self) -> None:
        """Count an optimizer step, and unlink old results, which the user's code may keep indefinitely."""
        self.step += 1
        self._data_call_count = self._fetch_count = 0
        for table in (self._graph_outputs, self._custom_functions):
            for key, (_, output) in table.entries.copy().items():
                if self.step - output.call.first_step > _MAX_GRAPH_AGE_STEPS:
                    table.entries.pop(key, None)
        self._unlink_data_calls(lambda call: self.step - call.first_step > _MAX_DATA_AGE_STEPS)

    def record_fetch(self, iterator: Any, batch: Any) -> None:
        self.batches.record_batch(iterator, batch)
        self._fetch_count += 1
        if self._fetch_count % _MAX_DATA_FETCHES == 0:
            self.unlink_data()

    def _unlink_data_calls(self, predicate: Callable[[GuardedCall], bool]) -> None:
        for key, (_, data) in self._data_outputs.entries.copy().items():
            if predicate(data.output.call):
                self._data_outputs.entries.pop(key, None)

    def unlink_data(self) -> None:
        """Make every existing result of preprocessing a constant."""
        self._data_call_count = 0
        self._data_outputs.entries.clear()

    def unlink_results(self) -> None:
        """Make every existing tensor a constant."""
        for table in (self._graph_outputs, self._custom_functions, self._data_outputs):
            table.entries.clear()
