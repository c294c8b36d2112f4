"""Replays a recorded pass eagerly, and returns the origin of its non-finite loss, output or gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from wincore_nb._torch.tensor_tree import list_tensors, unflatten_tree
from wincore_nb.diagnostics.nan_guards.batch_selection import describe_selected_rows, find_batch_selections
from wincore_nb.diagnostics.nan_guards.batch_tracker import BatchRows
from wincore_nb.diagnostics.nan_guards.finite_checks import list_named_floats
from wincore_nb.diagnostics.nan_guards.guarded_calls import CallInput, CallOutput, GuardedCall, GuardedPass
from wincore_nb.diagnostics.nan_guards.operators import get_storage
from wincore_nb.diagnostics.nan_guards.origin_tracer import OriginTracer
from wincore_nb.diagnostics.nan_guards.origins import ModelTest, NanOrigin
from wincore_nb.diagnostics.nan_guards.replay_isolation import (
    ReplayError,
    isolate_replay,
    remove_graphed_forwards,
)
from wincore_nb.diagnostics.probes.gradients import iter_leaf_tensors
from wincore_nb.record.redaction import describe_exception


class _ReplayFinished(BaseException):
    """Ends a call that ran the backward pass itself. The user's `except Exception` does not catch it."""


def replay_pass(guarded_pass: GuardedPass, is_model: ModelTest) -> NanOrigin | None:
    """Repeat the pass, and return the origin of its non-finite result, or None if it is finite this time.

    Raises:
        ReplayError: The pass cannot be repeated.
    """
    calls = guarded_pass.list_calls()
    if reason := next((call.replay_blocker for call in calls if call.replay_blocker), None):
        raise ReplayError(reason)
    if not calls:
        raise ReplayError("the calls that computed it were not recorded")
    replay = _PassReplay(guarded_pass, is_model)
    roots, state = [(call.function, call.spec) for call in calls], guarded_pass.state
    try:
        with isolate_replay(roots, replay.intercept_backward, (state and state.global_scalars) or {}):
            replay.run_calls(calls)
    except _ReplayFinished:
        pass
    except ReplayError:
        raise
    except Exception as error:
        if not guarded_pass.has_raised:
            raise ReplayError(f"the replay raised {describe_exception(error)}") from None
        replay.origin = replay.tracer.latest_origin
    if origin := replay.origin:
        origin.uses_float16 = replay.tracer.uses_float16
        origin.is_compiled = any(call.is_compiled for call in calls)
    return origin


class _PassReplay:
    """Holds the tensors of one replay."""

    def __init__(self, guarded_pass: GuardedPass, is_model: ModelTest) -> None:
        self.origin: NanOrigin | None = None
        self.tracer = OriginTracer(is_model, _PassReplay.run_calls.__code__, guarded_pass.has_raised)
        self._pass = guarded_pass
        self._outputs: dict[CallOutput, Tensor] = {}
        self._constants: dict[int, Tensor] = {}  # by the id of the recorded tensor
        self._remaining_uses: Counter[CallOutput] = Counter()
        self._backward_count = 0

    def run_calls(self, calls: list[GuardedCall]) -> None:
        guarded_pass = self._pass
        sources = [source for call in calls for source in call.inputs]
        sources += filter(None, guarded_pass.roots + guarded_pass.root_gradients)
        self._remaining_uses.update(each for each in sources if isinstance(each, CallOutput))
        if guarded_pass.state:
            guarded_pass.state.load_state()
        selections = find_batch_selections(calls)
        for call in calls:
            result = None  # releases the previous one
            if call in selections:
                self._select_batch(call)
            else:
                result = self._run_call(call)
        if guarded_pass.roots:
            roots = [self._take_input(each) for each in guarded_pass.roots]
            self._run_backward(
                roots, [each and self._take_input(each) for each in guarded_pass.root_gradients]
            )
        else:
            outputs = [values for _, values in list_named_floats(result)]
            self.origin = self.tracer.find_origin(outputs, ignores_masks=True)

    def intercept_backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **options: Any) -> None:
        """Replace a backward pass that the replayed code starts itself."""
        if not self._pass.backward_number:
            raise ReplayError("a custom autograd function or a module starts its own backward pass")
        self._backward_count += 1
        if self._backward_count == self._pass.backward_number:
            self.tracer.__exit__(None, None, None)
            try:
                self._run_backward(list_tensors(tensors), grad_tensors)
            finally:
                self.tracer.__enter__()
            raise _ReplayFinished

    def _select_batch(self, call: GuardedCall) -> None:
        """Repeat the indexing untraced, so that a NaN in its result belongs to the batch."""
        (source, index), _ = unflatten_tree(call.spec, [self._take_input(each) for each in call.inputs])
        self._outputs[CallOutput(call, 0)] = batch = source[index].clone()
        self.tracer.add_batch_tensor(batch, describe_selected_rows(source, index, batch))

    def _run_call(self, call: GuardedCall) -> Any:
        inputs = [self._take_input(each) for each in call.inputs]
        args, keyword_items = unflatten_tree(call.spec, inputs)
        batch = next((each for each in inputs if each.ndim > 1 and not each.is_nested and len(each)), None)
        if call.is_model and batch is not None:
            self.tracer.add_batch_tensor(batch, BatchRows(len(batch)))
        if call.state:
            call.state.load_state()
        remove_graphed_forwards(call.function)
        self.tracer.default_line = call.line
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call.has_grad))
            for device, dtype in call.autocast_dtypes.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            with self.tracer:
                result = call.function(*args, **dict(keyword_items), **call.options)
        is_assignment = getattr(call.function, "__name__", "") == "__setitem__"
        for position, tensor in enumerate(args[:1] if is_assignment else list_tensors(result)):
            if self._remaining_uses[output := CallOutput(call, position)]:
                self._outputs[output] = tensor
        return result

    def _take_input(self, source: CallInput) -> Tensor:
        """Return the tensor for `source`. An output is released after its last use, as it was in the loop."""
        if isinstance(source, CallOutput):
            self._remaining_uses[source] -= 1
            return self._outputs[source] if self._remaining_uses[source] else self._outputs.pop(source)
        tensor = source.tensor
        if id(tensor) not in self._constants:
            if (
                source.version is not None
                and source.version != tensor._version
                and not self._is_restored(tensor)
            ):
                raise ReplayError("one of its inputs was modified in place after it was used")
            alias = (
                tensor
                if tensor.requires_grad
                else tensor.clone()
                if tensor.is_inference()
                else tensor.detach()
            )
            self._constants[id(tensor)] = alias
            if rows := self._pass.static_rows.get(id(tensor), source.rows):
                self.tracer.add_batch_tensor(alias, rows)
        return self._constants[id(tensor)]

    def _is_restored(self, tensor: Tensor) -> bool:
        """Return whether the pass's saved state has restored `tensor`, as it does for a detached weight."""
        storage, state = get_storage(tensor), self._pass.state
        return state is not None and any(get_storage(each) is storage for each, _ in state.tensors)

    def _run_backward(self, roots: list[Tensor], gradients: Sequence[Any] | Tensor | None) -> None:
        self.origin = self.tracer.find_origin(roots)
        if self.origin or not (leaves := list(iter_leaf_tensors(roots))):
            return
        with self.tracer:  # the graph is retained, since it may extend into a tensor of the user's
            results = torch.autograd.grad(roots, leaves, gradients, retain_graph=True, allow_unused=True)
        self.origin = self.tracer.find_origin(list(results))
