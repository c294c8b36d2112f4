"""Selects the model input that a loss's labels must not be a copy of."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from wincore_nb.diagnostics.probes.async_readback import AsyncReadback
from wincore_nb.diagnostics.probes.data.host_copies import HostCopy, start_host_copy
from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import (
    follow_inputs,
    get_operation,
    iter_nodes,
    list_inputs,
)
from wincore_nb.diagnostics.probes.model_call_listener import find_batch_tensors, is_batch_tensor
from wincore_nb.diagnostics.probes.observed_calls import ModelCall

MAX_ELEMENTS = 2**15  # of one copied tensor
_MAX_EMBEDDINGS = 8
_SHIFT_OPERATIONS = ("Slice", "Select", "Roll", "ConstantPadNd", "Cat", "Unbind")
_POSITIONWISE_OPERATIONS = frozenset({"Add", "Mul", "NativeDropout", "Transpose", "Permute", "ToCopy"})


class LabelInputs:
    """Copies of the inputs of one forward pass.

    A model's arguments often include the labels, or a sequence that it shifts itself. So the tokens are
    read where an embedding layer receives them.
    """

    def __init__(self, readback: AsyncReadback) -> None:
        self._readback = readback
        self._tokens: dict[int, HostCopy | None] = {}  # the latest embedding input, by vocabulary size
        self._argument: HostCopy | None = None
        self._has_features = False  # whether that argument is floating-point

    def record_embedding_call(self, layer: nn.Embedding, args: tuple[Any, ...]) -> None:
        if args and is_batch_tensor(args[0]) and len(self._tokens) < _MAX_EMBEDDINGS:
            # One id per sample is a decoder's step, or the class that a generator is conditioned on.
            is_sequence = args[0].ndim == 2 and args[0].shape[1] > 1
            self._tokens[layer.num_embeddings] = self._copy_tensor(args[0]) if is_sequence else None

    def record_model_call(self, call: ModelCall) -> None:
        candidates = [
            tensor
            for name, tensor in find_batch_tensors((call.args, call.kwargs)).items()
            if tensor.ndim == 2 and (name.isdigit() or name.endswith("input_ids") or name in ("x", "idx"))
        ]
        if self._argument is None and len(candidates) == 1 and candidates[0].grad_fn is None:
            self._argument = self._copy_tensor(candidates[0])
            self._has_features = candidates[0].is_floating_point()

    def select_copy(self, class_count: int | None) -> HostCopy | None:
        """Return the input to compare with labels of `class_count` classes, or with other targets if None."""
        if self._has_features or not self._tokens or class_count is None:
            return self._argument
        return self._tokens[min(self._tokens, key=lambda size: abs(size - class_count))]

    def _copy_tensor(self, tensor: Tensor) -> HostCopy | None:
        return start_host_copy([tensor], self._readback) if tensor.numel() <= MAX_ELEMENTS else None


def hides_embedded_tokens(prediction: Tensor) -> bool:
    """Return whether the model shifts its embeddings, or decodes a repeated summary of them."""
    for node in iter_nodes([prediction.grad_fn]):
        if (operation := get_operation(node)) == "Repeat":
            return True
        if operation in _SHIFT_OPERATIONS and any(
            get_operation(follow_inputs(each, _POSITIONWISE_OPERATIONS)[0]) == "Embedding"
            for each in list_inputs(node)
        ):
            return True
    return False
