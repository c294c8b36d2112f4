"""Adapts an ONNX session, which takes and returns lists of tensors, to the arguments that users pass."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from wincore_nb._torch.tensor_tree import flatten_tree, list_tensors, unflatten_tree
from wincore_nb.inference.errors import BackendError
from wincore_nb.inference.inputs import CallArguments, get_signature
from wincore_nb.inference.output_error import compute_output_error
from wincore_nb.inference.tensor_metadata import GraphTensor, format_tensor_types, get_tensor_metadata
from wincore_nb.results.formatting import format_count, format_list, format_number

_MIN_TOLERANCE = 1e-3  # a new shape is rejected for a different computation, not for rounding


class TensorSession(Protocol):
    """An ONNX session, in this process or in the browser."""

    inputs: list[GraphTensor]
    outputs: list[GraphTensor]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]: ...


class OnnxFileAdapter:
    """Runs the session of an ONNX file that has no corresponding model.

    It takes inputs in the file's order or by the file's input names. It returns one tensor on `device`, or
    a tuple if the file has several outputs.
    """

    def __init__(self, session: TensorSession, device: torch.device) -> None:
        self._session, self._device = session, device
        self._names = [graph_input.name for graph_input in session.inputs]

    def get_session_inputs(self, call: CallArguments) -> list[Tensor]:
        """Return the tensors of `call` in the order of the session's inputs."""
        positional = list_tensors(call.args)
        keywords = self._names[len(positional) :] if call.kwargs else []
        if set(call.kwargs) != set(keywords):
            raise ValueError(
                f"The call has {format_list('keyword', list(call.kwargs))}, but the file takes {self._names}."
            )
        return [*positional, *(call.kwargs[name] for name in keywords)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self.get_session_inputs(CallArguments(args, kwargs))
        outputs = [tensor.to(self._device) for tensor in self._session(tensors)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class OnnxModelAdapter:
    """Gives an ONNX session the arguments and output structure of the original model.

    An export records only one side of each branch on a tensor's size, so the first call with each new
    shape is verified against the eager model. With `by_name`, which is for a user's file, arguments are
    matched to the session's inputs by name if all names correspond.
    """

    def __init__(
        self,
        session: TensorSession,
        eager: nn.Module,
        example: CallArguments,
        output: Any,
        tolerance: float,
        by_name: bool,
    ) -> None:
        self._session = session
        self._eager = eager
        self._tolerance = max(tolerance, _MIN_TOLERANCE)
        self._signature = get_signature(eager.forward)
        self._by_name = by_name
        tensors, self._input_spec = flatten_tree(example)
        self._positional_count = len(example.args)
        self._keywords = list(example.kwargs)
        self._names = self._list_argument_names(example)
        self._verified_metadata: set[Hashable] = {get_tensor_metadata(tensors)}
        outputs, self._output_spec = flatten_tree(output)
        self._output_types = [(tensor.device, tensor.dtype) for tensor in outputs]
        if len(session.outputs) != len(outputs):
            raise BackendError(
                f"The ONNX file has {format_count(len(session.outputs), 'output')}, but the model has "
                f"{len(outputs)}. Wrap the model in a module that returns the same tensors."
            )

    def _list_argument_names(self, call: CallArguments) -> list[str]:
        """Return the parameter name of each argument of `call`, in order."""
        return [*list(self._signature.parameters)[: len(call.args)], *call.kwargs]

    def _normalize_call(self, call: CallArguments) -> CallArguments:
        """Return `call` with each argument passed by position or by keyword, as in the example."""
        if len(call.args) == self._positional_count and list(call.kwargs) == self._keywords:
            return call
        arguments = dict(
            zip(self._list_argument_names(call), (*call.args, *call.kwargs.values()), strict=False)
        )
        if arguments.keys() != set(self._names) or len(arguments) != len(call.args) + len(call.kwargs):
            return call
        return CallArguments(
            tuple(arguments[n] for n in self._names[: self._positional_count]),
            {n: arguments[n] for n in self._keywords},
        )

    def get_session_inputs(self, call: CallArguments) -> list[Tensor]:
        """Return the tensors of `call` in the order of the session's inputs."""
        tensors, spec = flatten_tree(call)
        if spec != self._input_spec:
            raise ValueError(
                f"The ONNX model takes {format_list('argument', self._names)} with the example's structure, "
                "and only their tensors may differ. Compare again with this call as the example."
            )
        input_names = [graph_input.name for graph_input in self._session.inputs]
        if self._by_name and len(tensors) == len(self._names) and set(input_names) <= set(self._names):
            return [tensors[self._names.index(name)] for name in input_names]
        return tensors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._normalize_call(CallArguments(args, kwargs))
        tensors = self.get_session_inputs(call)
        pairs = zip(self._session(tensors), self._output_types, strict=True)
        output = unflatten_tree(self._output_spec, [tensor.to(*output_type) for tensor, output_type in pairs])
        if (metadata := get_tensor_metadata(call.list_tensors())) not in self._verified_metadata:
            with torch.no_grad():
                error = compute_output_error(output, call.clone_tensors().pass_to(self._eager))
            if error > self._tolerance:
                raise ValueError(
                    f"For {format_tensor_types(tensors)} the ONNX model has an error of "
                    f"{format_number(error)}, because the export records only the branches taken at the "
                    "example's shapes. Compare again with this call as the example."
                )
            self._verified_metadata.add(metadata)
        return output
