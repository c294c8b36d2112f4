"""Runs a function as CUDA graphs, with one graph per input shape."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb._torch.cuda_graph_capture import capture_graph, get_capture_stream, get_pool_bytes
from wincore_nb._torch.model_copy import get_attached_tensors
from wincore_nb._torch.tensor_tree import TreeSpec, flatten_tree, unflatten_tree
from wincore_nb.inference.errors import BackendError, format_error, format_error_location
from wincore_nb.inference.hook_state import find_hook_state
from wincore_nb.inference.tensor_metadata import get_tensor_metadata

MAX_GRAPHS = 8
_WARMUP_CALLS = 2


class GraphedFunction:
    """A callable that captures a CUDA graph for each new input shape and replays it.

    Outputs are copies, so later calls do not overwrite them. Once `MAX_GRAPHS` graphs exist, new shapes
    run without a graph. Calls from several threads or streams are serialized.
    """

    def __init__(self, function: Callable[..., Any], model: nn.Module, device: torch.device) -> None:
        self._function, self._model, self._device = function, model, device
        self._graphs: dict[Hashable, _StaticGraph] = {}
        self._lock = threading.Lock()
        self._stream = torch.cuda.current_stream(device)  # the stream of the previous call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors, spec = flatten_tree((args, kwargs))
        key = spec, get_tensor_metadata(tensors)
        with self._lock, torch.cuda.device(self._device):
            if (stream := torch.cuda.current_stream()) != self._stream:
                stream.wait_stream(self._stream)  # it may still be reading the static buffers
                self._stream = stream
            if (graph := self._graphs.get(key)) is None and len(self._graphs) < MAX_GRAPHS:
                graph = self._graphs[key] = _StaticGraph(self._function, tensors, spec, self._device)
                # The model may later replace a cached tensor, such as a position table, that the graph reads.
                graph.retained_tensors = get_attached_tensors(self._model)
                graph.retained_tensors += filter(torch.is_tensor, find_hook_state(self._model).arrays)
            return graph.replay(tensors) if graph else self._function(*args, **kwargs)

    def release_extra_graphs(self) -> None:
        """Free all graphs except the example's, because each has its own memory pool."""
        self._graphs = dict(list(self._graphs.items())[:1])

    def get_pool_bytes(self) -> int:
        """Return the total size of the graphs' memory pools."""
        return get_pool_bytes(graph.graph.pool() for graph in self._graphs.values())


class _StaticGraph:
    """One captured CUDA graph with its static input and output buffers."""

    retained_tensors: list[Tensor]  # keeps the memory that the graph reads allocated

    def __init__(
        self, function: Callable[..., Any], tensors: list[Tensor], spec: TreeSpec, device: torch.device
    ) -> None:
        if other_devices := [tensor.device for tensor in tensors if tensor.device != device]:
            raise BackendError(
                f"An input is on {other_devices[0]}, but a CUDA graph needs it on {device}. Move it there."
            )

        def call_function() -> Any:
            args, kwargs = unflatten_tree(spec, self._inputs)
            return function(*args, **kwargs)

        current_stream = torch.cuda.current_stream()
        capture_stream = get_capture_stream(device)
        with torch.inference_mode(False), torch.no_grad():  # buffers must stay writable outside that mode
            self._inputs = [tensor.clone() for tensor in tensors]
            capture_stream.wait_stream(current_stream)
            try:
                with torch.cuda.stream(capture_stream):
                    for _ in range(_WARMUP_CALLS):
                        call_function()
                    self.graph, output = _capture_call(call_function)
            finally:
                current_stream.wait_stream(capture_stream)
        self._outputs, self._output_spec = flatten_tree(output)
        if any(tensor.device != device for tensor in self._outputs):
            raise BackendError("An output is computed on the CPU, which a CUDA graph cannot replay.")

    def replay(self, tensors: list[Tensor]) -> Any:
        """Copy `tensors` into the input buffers, replay the graph, and return a copy of its output."""
        for buffer, tensor in zip(self._inputs, tensors, strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        return unflatten_tree(self._output_spec, [tensor.clone() for tensor in self._outputs])


def _capture_call(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Capture `call`, and return the graph and its static output."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    try:
        with capture_graph(graph, pool):
            return graph, call()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise BackendError(
                f"A CUDA graph cannot capture a synchronization{format_error_location(error)}."
            ) from error
        raise BackendError(
            f"CUDA graph capture failed{format_error_location(error)}. {format_error(error)}"
        ) from error
