"""The dispatch mode of a replay, which follows each non-finite value back to its first operator."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, replace
from math import inf, isfinite, isnan
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from wincore_nb._torch import private_api
from wincore_nb._torch.private_api import TorchDispatchMode
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb._utils.user_code import SourceLine, is_user_file
from wincore_nb.diagnostics.nan_guards import operators
from wincore_nb.diagnostics.nan_guards.batch_tracker import REORDERING_NAMES, BatchRows
from wincore_nb.diagnostics.nan_guards.finite_checks import (
    get_float_values,
    list_named_floats,
    read_nonfinite_value,
)
from wincore_nb.diagnostics.nan_guards.origins import (
    ModelTest,
    NanOrigin,
    describe_argument,
    find_nonfinite_rows,
)

_MODULE_CALL_CODE: CodeType = private_api.module_call_impl.__code__
_ATTENTION_PATTERN = re.compile(r"softmax|attention|logsumexp")


class _OperatorStack(NamedTuple):
    """The Python stack of an operator: its module calls, and the innermost line of the user's."""

    module_frames: list[FrameType]
    line: SourceLine | None
    is_recomputation: bool


@dataclass(slots=True)
class _ForwardOperation:
    """An operator call. It describes the origin of a NaN in its output, or in its autograd node's output.

    Attributes:
        operands: Those to show. They are kept for the backward pass only if it is singular.
        batch: The samples that its output's rows belong to.
    """

    name: str
    modules: tuple[nn.Module, ...]
    line: SourceLine | None
    operands: list[Any]
    batch: BatchRows | None
    shape: tuple[int, ...]


class OriginTracer(TorchDispatchMode):
    """Checks the output of every operator, and stores the origin of each storage with a non-finite value.

    A value that is masked out has no effect, since only the origin of the loss or a gradient is reported.

    Args:
        is_model: Identifies the guarded models.
        root_code: The code of the replay's own frame, at which stack walks end.
        checks_operands: Whether to check the operands too, since the code may raise on reading a NaN.

    Attributes:
        default_line: The line of an operator that has no code of the user's on its stack.
        latest_origin: With `checks_operands`, that of the last NaN or +inf that an operator has received.
    """

    def __init__(self, is_model: ModelTest, root_code: CodeType, checks_operands: bool) -> None:
        super().__init__()
        self.default_line: SourceLine | None = None
        self.uses_float16 = False
        self.latest_origin: NanOrigin | None = None
        self._is_model, self._root_code, self._checks_operands = is_model, root_code, checks_operands
        self._origins = WeakIdKeyDictionary()  # by storage, as are the next two
        self._batches = WeakIdKeyDictionary()
        self._batch_tensors = WeakIdKeyDictionary()
        self._ranks: dict[NanOrigin, int] = {}
        self._operations: dict[int, _ForwardOperation] = {}  # by the sequence number of the autograd node

    def add_batch_tensor(self, tensor: Tensor, batch: BatchRows) -> None:
        """Declare that the rows of `tensor` are the samples of `batch`, unless they are already known."""
        if (storage := operators.get_storage(tensor)) is not None and storage not in self._batches:
            self._batches[storage], self._batch_tensors[storage] = batch, tensor

    def find_origin(self, tensors: list[Any], ignores_masks: bool = False) -> NanOrigin | None:
        """Return the earliest origin of a non-finite value in `tensors`, or None if there is none."""
        sources = [pair for pair in self._list_sources(tensors) if not (ignores_masks and pair[1] == -inf)]
        return min((origin for origin, _ in sources), key=self._ranks.__getitem__, default=None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operators.get_name(func)
        if func.is_view or "empty" in name:
            return func(*args, **kwargs)
        operands = operators.list_operands(func, args, kwargs)
        if self._checks_operands:
            self._check_operands(name, operands)
        # An in-place operator overwrites the evidence.
        sources = self._list_sources(operands) if func._schema.is_mutable else None
        saved_operands = operators.copy_operands(operands) if func._schema.is_mutable else operands
        result = func(*args, **kwargs)
        outputs = list_tensors(result) or operators.list_written_tensors(func, args, kwargs)
        if not outputs:
            return result
        site = self._read_call_site()
        node = None if site.is_recomputation else private_api.get_current_autograd_node()
        shown_operands = operators.select_shown_operands(func, saved_operands)
        operation = self._describe_operation(name, site, node, operands, shown_operands, outputs[0])
        for output in outputs:
            if (values := get_float_values(output)) is None:
                continue
            self.uses_float16 |= values.dtype is torch.float16
            if (value := read_nonfinite_value(values)) is not None:
                sources = self._list_sources(operands) if sources is None else sources
                origin = self._select_source(name, value, sources, node is not None)
                origin = origin or self._create_origin(operation, operands, values, value, node is not None)
                self._complete_origin(origin, operation, site)
                self._origins[operators.get_storage(values)] = origin
        if node is None:
            self._keep_operation(operation, outputs[0])
        return result

    def _check_operands(self, name: str, operands: list[Any]) -> None:
        for origin, value in self._list_sources(operands):
            if value != -inf:
                site, self.latest_origin = self._read_call_site(), origin
                tensor = next(each for each in operands if isinstance(each, Tensor))
                self._complete_origin(
                    origin, self._describe_operation(name, site, None, [], [], tensor), site
                )

    def _read_call_site(self) -> _OperatorStack:
        module_frames, line, is_recomputation = [], None, False
        frame: FrameType | None = sys._getframe(1)
        while frame and (code := frame.f_code) is not self._root_code:
            if code is _MODULE_CALL_CODE:
                module_frames.append(frame)
            elif line is None and is_user_file(code.co_filename):
                line = code.co_filename, frame.f_lineno
            is_recomputation |= code.co_name == "recompute_fn"  # of torch.utils.checkpoint
            frame = frame.f_back
        return _OperatorStack(module_frames[::-1], line, is_recomputation)

    def _describe_operation(
        self,
        name: str,
        site: _OperatorStack,
        node: Any,
        operands: list[Any],
        saved: list[Any],
        output: Tensor,
    ) -> _ForwardOperation:
        """Describe the current operator or, in a backward pass, the one whose gradient it computes."""
        forward = self._operations.get(node._sequence_nr()) if node else None
        if forward and site.line and hasattr(node, "_forward_cls"):  # the user's own `backward`
            return replace(forward, name=name, line=site.line, operands=saved)
        if forward:
            self._operations.setdefault(private_api.get_sequence_number() - 1, forward)  # double backward
            return forward
        modules = tuple(each.f_locals["self"] for each in site.module_frames)
        batch = None if name in REORDERING_NAMES else self._find_batch(operands, output)
        shape = () if output.is_nested else tuple(output.shape)
        return _ForwardOperation(name, modules, site.line or self.default_line, saved, batch, shape)

    def _find_batch(self, operands: list[Any], output: Tensor) -> BatchRows | None:
        """Return the batch of the first operand whose rows are in order, and are also those of `output`."""
        for operand in operands:
            storage = operators.get_storage(operand)
            batch: BatchRows | None = None if storage is None else self._batches.get(storage)
            is_ordered = batch and operators.has_batch_rows(operand, batch.size)
            if is_ordered and operators.get_storage(output) and output.shape[:1] == operand.shape[:1]:
                return batch
        return None

    def _keep_operation(self, operation: _ForwardOperation, output: Tensor) -> None:
        if operation.batch:
            self._batches[operators.get_storage(output)] = operation.batch
        if not operators.is_singular(operation.name):
            operation = replace(operation, operands=[])
        # Autograd creates an operator's node just before it calls the operator.
        self._operations.setdefault(private_api.get_sequence_number() - 1, operation)

    def _list_sources(self, operands: list[Any]) -> list[tuple[NanOrigin, float]]:
        """Return the origin and the non-finite value of each operand that has one."""
        sources = []
        for operand in operands:
            values = get_float_values(operand)
            if values is not None and (value := read_nonfinite_value(values)) is not None:
                storage = operators.get_storage(values)
                if storage not in self._origins:
                    self._origins[storage] = self._create_stored_origin(values, value)
                sources.append((self._origins[storage], value))
        return sources

    def _create_stored_origin(self, values: Tensor, value: float) -> NanOrigin:
        origin = NanOrigin(value, stored_tensor=values)
        storage = operators.get_storage(values)
        if (tensor := get_float_values(self._batch_tensors.get(storage))) is not None:
            origin.batch = batch = self._batches[storage]
            origin.rows = find_nonfinite_rows(tensor, value, batch.size)
        self._ranks[origin] = -2 if origin.batch else -1
        return origin

    def _select_source(
        self, name: str, value: float, sources: list[tuple[NanOrigin, float]], is_backward: bool
    ) -> NanOrigin | None:
        """Return the origin that explains the operator's `value`, or None if the operator is the origin."""

        def is_cause(origin: NanOrigin, source_value: float) -> bool:
            if is_backward:  # the loss is finite, so a saved activation's NaN was masked out
                return origin.is_backward or (origin.stored_tensor is not None and isnan(source_value))
            is_stored_mask = origin.stored_tensor is not None and source_value == -inf
            is_mask = origin.is_mask or (is_stored_mask and _ATTENTION_PATTERN.search(name))
            return not (is_mask and isnan(value))

        causes = [pair for pair in sources if is_cause(*pair)]
        key = lambda pair: (not isnan(pair[1]), pair[0].is_mask, self._ranks[pair[0]])  # noqa: E731
        return min(causes, key=key)[0] if causes else None

    def _create_origin(
        self,
        operation: _ForwardOperation,
        operands: list[Any],
        values: Tensor,
        value: float,
        is_backward: bool,
    ) -> NanOrigin:
        origin = NanOrigin(value, operation.modules, operation.name, operation.line, is_backward=is_backward)
        self._ranks[origin] = len(self._ranks)
        origin.operands = operators.read_operands(operation.operands, values, value)
        if not is_backward and not isnan(value):
            origin.is_mask = any(type(each) is float and not isfinite(each) for each in operands)
            is_pole = operators.is_singular(operation.name) and 0 in origin.operands
            origin.is_overflow = values.dtype is torch.float16 and not (origin.is_mask or is_pole)
        if (batch := operation.batch) and values.shape == operation.shape:
            rows = find_nonfinite_rows(values, value, batch.size)
            if len(rows) < batch.size or batch.size == 1:  # otherwise no sample is at fault
                origin.batch, origin.rows = batch, rows
        return origin

    def _complete_origin(self, origin: NanOrigin, operation: _ForwardOperation, site: _OperatorStack) -> None:
        """Add the operator that first read a stored value, and the argument in which it entered a model."""
        is_stored = origin.stored_tensor is not None
        if is_stored and origin.operator is None:
            origin.operator, origin.modules, origin.line = operation.name, operation.modules, operation.line
        if (
            origin.argument
            or origin.is_backward
            or (not is_stored and any(map(self._is_model, origin.modules)))
        ):
            return
        calls = (frame.f_locals for frame in site.module_frames)
        if call := next((each for each in calls if self._is_model(each["self"])), None):
            for path, values in list_named_floats(call["args"]) + list_named_floats(call["kwargs"]):
                if self._origins.get(operators.get_storage(values)) is origin:
                    origin.argument = describe_argument(call["self"], path, values, origin.value)
                    return
