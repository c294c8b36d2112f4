"""Captures a forward and a backward pass as two CUDA graphs, and replays them as one autograd node.

`torch.cuda.make_graphed_callables` is not a substitute. It accepts only positional tensor arguments,
its warm-up advances batch-norm statistics and the RNG, and it returns outputs and gradients that the
next replay overwrites.

Arguments and outputs are flattened with pytree, not `tensor_tree`, because an unregistered object must
stay a leaf. `forward` may mutate such an argument (a KV cache, for example), so `GraphedForward` runs
that call eagerly.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb._torch import private_api, rng_state
from wincore_nb._torch.cuda_graph_capture import capture_graph, get_capture_stream
from wincore_nb._torch.patches import Patches
from wincore_nb._torch.private_api import tree_flatten, tree_unflatten
from wincore_nb.memory.worker_setup import read_host_rng_state
from wincore_nb.tune.changes import swap_tensors
from wincore_nb.tune.global_reads import find_global_reads
from wincore_nb.tune.step_inspection import iter_autograd_nodes

SCALAR_TYPES = (bool, int, float, str, type(None))


class CapturedPasses:
    """The CUDA graphs of one call of `forward`. Calling an instance with new leaves replays them.

    Capturing changes no weight, buffer, gradient or RNG state. `leaves` and `input_spec` are the
    flattened `(args, kwargs)`.
    """

    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], leaves: list[Any], input_spec: Any
    ) -> None:
        static_leaves = [
            x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in leaves
        ]
        self.inputs = [leaf for leaf in static_leaves if torch.is_tensor(leaf)]
        self.weights = [p for p in model.parameters() if p.requires_grad]
        self._pending_backward: Callable[[], object] = lambda: None
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Capture on aliases of the weights. The originals' autograd nodes may belong to another stream,
        # and waiting for that stream would invalidate the capture.
        aliases: dict[Tensor, Tensor] = {p: nn.Parameter(p.detach()) for p in self.weights}
        sources = [*self.inputs, *aliases.values()]

        def run_forward() -> Any:
            args, kwargs = tree_unflatten(static_leaves, input_spec)
            return forward(*args, **kwargs)

        device = self.inputs[0].device
        parameter_dicts = [layer._parameters for layer in model.modules()]
        saved_attributes = [
            (each, dict(each)) for layer in model.modules() for each in (vars(layer), layer._buffers)
        ]
        uses_autocast = torch.is_autocast_enabled("cuda")
        try:
            with (
                rng_state.preserve_rng_state(),
                torch.cuda.device(device),
                swap_tensors(parameter_dicts, lambda p: aliases.get(p, p)),
                _keep_rnn_storage(model, aliases),
                torch.autocast("cuda", torch.get_autocast_dtype("cuda"), uses_autocast, cache_enabled=False),
                _use_side_stream(get_capture_stream(device)),
            ):
                _run_warmup(model, run_forward, sources)
                before, pool = _read_python_state(model), torch.cuda.graph_pool_handle()
                torch.cuda.empty_cache()  # the graph's pool cannot use what the warm-up has cached
                with capture_graph(self.forward_graph, pool):
                    self.output_leaves, self.output_spec = tree_flatten(run_forward())
                if (after := _read_python_state(model)) != before:
                    changed = next(name for name in after if after[name] != before.get(name))
                    raise RuntimeError(f"its forward changes {changed}, which a replay would not repeat")
                self.outputs = [leaf for leaf in self.output_leaves if torch.is_tensor(leaf)]
                self._dropout_states = _list_rnn_dropout_states(self.outputs)
                self.grad_outputs = [
                    torch.zeros_like(out) if out.requires_grad else None for out in self.outputs
                ]
                with capture_graph(self.backward_graph, pool):
                    gradients = _compute_gradients(self.outputs, self.grad_outputs, sources)
                if any(weight.data_ptr() != alias.data_ptr() for weight, alias in aliases.items()):
                    raise RuntimeError("its forward reallocates a weight")
                self.gradients = _StaticGradients(gradients, sources, pool)
        except BaseException:
            for namespace, contents in saved_attributes:
                namespace.clear()
                namespace.update(contents)
            raise
        self.outputs = [output.detach() for output in self.outputs]
        # The class marks the positions of tensors, since None is a valid leaf.
        self.output_leaves = [
            _GraphReplayFunction if torch.is_tensor(leaf) else leaf for leaf in self.output_leaves
        ]

    @property
    def is_backward_pending(self) -> bool:
        """Whether a backward pass may still need the activations of the last replay."""
        return self._pending_backward() is not None

    def __call__(self, leaves: list[Any]) -> Any:
        outputs = iter(_GraphReplayFunction.apply(self, *filter(torch.is_tensor, leaves), *self.weights))
        return tree_unflatten(
            [next(outputs) if leaf is _GraphReplayFunction else leaf for leaf in self.output_leaves],
            self.output_spec,
        )


class _StaticGradients:
    """The gradients that a backward graph writes, and buffers at constant addresses for their copies.

    Args:
        gradients: The gradient of each of `sources`, or None where it has none.
        sources: The inputs and weights.
        pool: The memory pool of the backward graph.
    """

    def __init__(self, gradients: list[Tensor | None], sources: list[Tensor], pool: Any) -> None:
        self._is_defined = [each is not None for each in gradients]
        self._gradients = [each for each in gradients if each is not None]
        # With the strides of its weight, a buffer becomes the weight's `.grad` without another copy.
        self._buffers = [torch.empty_like(source) for source in compress(sources, self._is_defined)]
        self._storages = [buffer.untyped_storage() for buffer in self._buffers]
        self._idle_use_counts = self._count_uses()
        self._copy_graph = torch.cuda.CUDAGraph()
        # One pair that differs in strides or dtype would make the fused copy launch a kernel per tensor.
        groups: dict[object, list[tuple[Tensor, Tensor]]] = {}
        for buffer, gradient in zip(self._buffers, self._gradients, strict=True):
            key = buffer.dtype, buffer.stride() == gradient.stride()
            groups.setdefault(key, []).append((buffer, gradient))
        with capture_graph(self._copy_graph, pool):
            for pairs in groups.values():
                private_api.foreach_copy_(*zip(*pairs, strict=True))

    def copy_gradients(self) -> list[Tensor | None]:
        """Return a copy of each gradient, in the buffers unless a tensor still refers to one of those."""
        if self._count_uses() == self._idle_use_counts:
            self._copy_graph.replay()
            copies = map(Tensor.detach, self._buffers)
        else:
            copies = iter(private_api.foreach_mul(self._gradients, 1))
        return [next(copies) if is_defined else None for is_defined in self._is_defined]

    def _count_uses(self) -> list[int]:
        get_use_count = private_api.get_storage_use_count
        return [get_use_count(storage._cdata) for storage in self._storages]


class _PendingBackward:
    """A token owned by a replay's autograd node. It is freed once that node's backward pass cannot run."""


class _GraphReplayFunction(torch.autograd.Function):
    """Replays the graphs, and copies outputs and gradients, which the next replay overwrites."""

    @staticmethod
    def forward(ctx: Any, capture: CapturedPasses, *sources: Tensor) -> tuple[Tensor, ...]:
        for static, source in zip(capture.inputs, sources, strict=False):
            static.copy_(source)
        capture.forward_graph.replay()
        ctx.capture, ctx.token = capture, _PendingBackward()
        capture._pending_backward = weakref.ref(ctx.token)
        outputs = tuple(output.clone() for output in capture.outputs)
        ctx.mark_non_differentiable(
            *(o for o, grad_output in zip(outputs, capture.grad_outputs, strict=True) if grad_output is None)
        )
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        capture, ctx.capture, ctx.token = ctx.capture, None, None
        if capture is None or torch.is_grad_enabled():
            raise RuntimeError("A graphed model allows one first-order backward pass for each forward pass.")
        for static, grad_output in zip(capture.grad_outputs, grad_outputs, strict=True):
            if static is not None:
                static.zero_() if grad_output is None else static.copy_(grad_output)
        capture.backward_graph.replay()
        return None, *capture.gradients.copy_gradients()


@contextmanager
def _keep_rnn_storage(model: nn.Module, aliases: dict[Tensor, Tensor]) -> Iterator[None]:
    """Make recurrent layers use `aliases` without moving them to a new flat buffer, away from the weights."""
    patches = Patches()
    try:
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                weights = [aliases.get(weight, weight) for weight in layer._flat_weights]  # type: ignore[arg-type]
                patches.set_attribute(layer, "_flat_weights", weights)
                for name in ("flatten_parameters", "_update_flat_weights"):
                    patches.set_attribute(layer, name, lambda: None)
        yield
    finally:
        patches.undo()


def _list_rnn_dropout_states(outputs: list[Tensor]) -> list[Tensor]:
    """Return the buffers of cuDNN's random generator that `outputs` used, which must outlive the graphs.

    torch frees such a buffer at the first eager call after the RNG state has been set.
    """
    nodes = iter_autograd_nodes(outputs)
    return [node._saved_dropout_state for node in nodes if node.name().startswith("CudnnRnnBackward")]


@contextmanager
def simulate_capture() -> Iterator[None]:
    """Make transformers build the attention masks that it builds during a capture.

    A compiled block would otherwise receive other arguments in the capture, where it cannot be recompiled.
    """
    patches = Patches()
    if hasattr(module := sys.modules.get("transformers.utils.import_utils"), "is_cuda_stream_capturing"):
        patches.set_attribute(module, "is_cuda_stream_capturing", lambda: True)
    try:
        yield
    finally:
        patches.undo()


def _compute_gradients(
    outputs: list[Tensor], grad_outputs: list[Any], sources: list[Tensor]
) -> list[Tensor | None]:
    """Return the gradient of each of `sources`, or None where it has none."""
    with torch.autocast("cuda", enabled=False):
        gradients = iter(
            torch.autograd.grad(
                [output for output in outputs if output.requires_grad],
                [source for source in sources if source.requires_grad],
                [grad_output for grad_output in grad_outputs if grad_output is not None],
                allow_unused=True,
            )
        )
    return [next(gradients) if source.requires_grad else None for source in sources]


def _run_warmup(model: nn.Module, run_forward: Callable[[], Any], sources: list[Tensor]) -> None:
    """Run one forward and backward pass without changing the model's buffers.

    Library initialization, compilation and lazily filled caches must happen before the capture.
    """
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with simulate_capture():
            outputs = [leaf for leaf in tree_flatten(run_forward())[0] if torch.is_tensor(leaf)]
        _compute_gradients(
            outputs, [torch.zeros_like(out) if out.requires_grad else None for out in outputs], sources
        )
    finally:
        for buffer, value in buffers:
            if 0 not in buffer.stride():  # an expanded tensor is not writable, so it is unchanged
                buffer.data.copy_(value)


def _read_python_state(model: nn.Module) -> dict[str, object]:
    """Return the scalar attributes and variables, list lengths, tensor identities and host RNG state.

    A replay cannot update these.
    """
    state: dict[str, object] = {
        f"{path}.{name}".lstrip("."): value if isinstance(value, SCALAR_TYPES) else id(value)
        for path, layer in model.named_modules()
        for name, value in (vars(layer) | layer._buffers).items()
        if isinstance(value, (*SCALAR_TYPES, Tensor))
    }
    scalars_by_name: dict[str, list[object]] = {}
    for namespace, name in find_global_reads(model):
        if isinstance(value := namespace[name], int | float | list):
            scalars_by_name.setdefault(name, []).append(len(value) if isinstance(value, list) else value)
    state |= {f"the variable {name}": values for name, values in scalars_by_name.items()}
    return state | {"a random state on the CPU": read_host_rng_state()}


@contextmanager
def _use_side_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Make `stream` current, synchronizing its device on entry and exit."""
    torch.cuda.synchronize(stream.device)
    torch.cuda.empty_cache()  # cached blocks cannot be reused by another stream
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.synchronize(stream.device)
