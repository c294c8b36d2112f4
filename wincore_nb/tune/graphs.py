"""CUDA graphs for an unmodified training loop.

Only the model's forward and backward passes are replayed. The loss, gradient clipping, optimizer,
scheduler and logging run eagerly, so their values are never frozen into the graph.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch import nn

from wincore_nb._torch.private_api import tree_flatten
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.tune.changes import find_devices
from wincore_nb.tune.global_reads import (
    SETTING_TYPES,
    VariableLocation,
    find_global_reads,
    freeze_setting,
    is_setting,
)
from wincore_nb.tune.graph_capture import SCALAR_TYPES, CapturedPasses

_RECAPTURE_AFTER_CALLS, _MAX_CAPTURES = 3, 8


class GraphFallbackWarning(RuntimeWarning):
    """The model cannot be captured in a CUDA graph, and runs eagerly from now on."""


def graphed(model: nn.Module) -> GraphedForward:
    """Create a `forward` that replays CUDA graphs during training: `model.forward = graphed(model)`.

    A call that differs from the captured one, such as an incomplete last batch, runs eagerly. Three
    such calls in a row with the same inputs replace the capture. If capture fails, the call emits
    `GraphFallbackWarning`.

    Args:
        model: The model to capture. Assign the result to its `forward`.

    Returns:
        A wrapper of `model.forward`, or `model.forward` itself if it is already such a wrapper.
    """
    if isinstance(model.forward, GraphedForward):
        return model.forward
    # Code that runs twice has since wrapped its first graph, which cannot replay during a capture.
    if earlier := find_graphed_forward(model):
        earlier.disable_graphs("an outer wrapper replays the graphs")
    return GraphedForward(model, model.forward)


def find_graphed_forward(model: nn.Module) -> GraphedForward | None:
    """Return the outermost result of `graphed` among the wrappers of the model's `forward`."""
    forward = inspect.unwrap(model.forward, stop=lambda each: isinstance(each, GraphedForward))
    return forward if isinstance(forward, GraphedForward) else None


class GraphedForward:
    """A `forward` that replays CUDA graphs when possible, and otherwise calls the original.

    Attributes:
        replays: The number of calls that replayed the graph.
        reason: Why the most recent eager call did not.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        update_wrapper(self, forward, assigned=(), updated=())
        self.replays, self.reason = 0, "the model's forward was not called"
        self._model = model
        self._layers: list[dict[str, Any]] = []
        self._is_multi_device = False
        self._settings: list[VariableLocation] = []
        self._capture: CapturedPasses | None = None
        self._captured_key = self._latest_key = None  # type: object
        self._capture_count = self._mismatch_streak = 0

    @property
    def pool(self) -> tuple[int, int] | None:
        """The id of the graph's memory pool."""
        return self._capture.forward_graph.pool() if self._capture else None

    def disable_graphs(self, reason: str) -> None:
        """Free the graphs, and run eagerly from now on."""
        self._capture = self._captured_key = None
        self._capture_count, self.reason = _MAX_CAPTURES + 1, reason

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy captures its own graph, unless graphs are disabled.
        state = {"_capture_count": self._capture_count, "reason": self.reason}
        return GraphedForward, (self._model, self.__wrapped__), state if self._is_disabled else None

    @property
    def _is_disabled(self) -> bool:
        return self._capture_count > _MAX_CAPTURES

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        leaves, input_spec = tree_flatten((args, kwargs))
        if (capture := self._get_or_create_capture(leaves, input_spec)) is None:
            return self.__wrapped__(*args, **kwargs)
        self.replays += 1
        return capture(leaves)

    def _get_or_create_capture(self, leaves: list[Any], input_spec: Any) -> CapturedPasses | None:
        """Return the graphs for these inputs, capturing them if needed, or None to run eagerly."""
        if self._is_disabled:
            return None
        if not self._layers or self._is_multi_device:  # the model may since have moved to one device
            self._inspect_model()
        if reason := self._find_obstacle(leaves):
            self.reason = reason
            return None
        if (key := self._build_key(leaves, input_spec)) == self._captured_key:
            self._mismatch_streak = 0
            return self._capture
        self._mismatch_streak = self._mismatch_streak + 1 if key == self._latest_key else 1
        self._latest_key = key
        if self._capture and self._mismatch_streak < _RECAPTURE_AFTER_CALLS:
            self.reason = "the inputs or the model's settings differ from the captured ones"
            return None
        self._capture = self._captured_key = None
        self._inspect_model()
        if self._is_multi_device:
            return None
        self._capture_count += 1
        try:
            if self._capture_count > _MAX_CAPTURES:
                raise RuntimeError("its inputs or settings keep changing")
            self._capture = CapturedPasses(self._model, self.__wrapped__, leaves, input_spec)
        except Exception as error:  # the eager call that follows re-raises an error in the user's code
            cause = str(error).strip().partition("\n")[0]
            is_sync = "synchronizing" in cause
            self.disable_graphs("it synchronizes with the GPU" if is_sync else sanitize_text(cause, 160))
            message = f"{type(self._model).__name__} runs without a CUDA graph: {self.reason}."
            warnings.warn(message, GraphFallbackWarning, stacklevel=2)
            return None
        self._inspect_model()
        self._captured_key = self._build_key(leaves, input_spec)
        return self._capture

    def _inspect_model(self) -> None:
        """Cache the layers, and the locations of the settings that `_build_key` reads."""
        self._is_multi_device = len(find_devices(self._model)) > 1
        self._layers = [vars(layer) for layer in self._model.modules()]
        self._settings = [
            (layer, name)
            for layer in self._layers
            for name, value in layer.items()
            if value is not None and isinstance(value, SETTING_TYPES)
        ]
        self._settings += [
            (namespace, name)
            for namespace, name in find_global_reads(self._model)
            if is_setting(namespace[name])
        ]

    def _find_obstacle(self, leaves: list[Any]) -> str | None:
        """Return why this call cannot use a graph, or None if it can."""
        tensors = [leaf for leaf in leaves if not isinstance(leaf, SCALAR_TYPES)]
        if not torch.is_grad_enabled():
            return "gradients are disabled"
        if not tensors or not all(torch.is_tensor(leaf) and leaf.is_cuda for leaf in tensors):
            return "the model's inputs are not all tensors on a CUDA GPU"
        if self._is_multi_device or len({tensor.device for tensor in tensors}) > 1:
            return "the model or its inputs are on several devices, and a graph captures only one"
        if self._capture and self._capture.is_backward_pending:
            return "the model is called again before its backward pass"
        if any(
            each["_forward_hooks"] or each["_forward_pre_hooks"] or each["_backward_hooks"]
            for each in self._layers[1:]  # the root module's hooks run outside `forward`
        ):
            return "a layer has hooks, which a replay would not call"
        return None

    def _build_key(self, leaves: list[Any], input_spec: Any) -> object:
        """Return the observable values that a graph freezes. A capture is valid only for its key."""
        settings = [namespace.get(name) for namespace, name in self._settings]
        return (
            input_spec,
            [(x.shape, x.stride(), x.dtype, x.requires_grad) if torch.is_tensor(x) else x for x in leaves],
            [x if type(x) in SCALAR_TYPES else freeze_setting(x) for x in settings],
            [id(child) for layer in self._layers for child in layer["_modules"].values()],
            [
                (tensor.data_ptr(), tensor.requires_grad)
                for layer in self._layers
                for tensor_dict in (layer["_parameters"], layer["_buffers"])
                for tensor in tensor_dict.values()
                if tensor is not None
            ],
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )
