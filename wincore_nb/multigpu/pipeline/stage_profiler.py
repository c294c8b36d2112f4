"""Measures the time and activation memory of each layer of a model, on a copy of the layer."""

from __future__ import annotations

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb._torch import rng_state
from wincore_nb._torch.model_copy import copy_model
from wincore_nb._torch.tensor_tree import list_tensors, map_tensors
from wincore_nb.benchmarking.timer import measure_wall_time
from wincore_nb.multigpu.pipeline.costs import PartCost, StageCosts
from wincore_nb.results.formatting import format_exception_line, sanitize_text
from wincore_nb.results.progress import create_progress_bar

_MAX_FULL_BUDGET_LAYERS = 60  # a model with more layers divides the time budget of this many among them


def _list_layer_tensors(layer: nn.Module) -> list[Tensor]:
    return [*layer.parameters(), *layer.buffers()]


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _list_named_layers(model: Any) -> list[tuple[str, nn.Module]]:
    layers: list[tuple[Any, Any]] = []
    if isinstance(model, (nn.Sequential, nn.ModuleList)):
        layers = list(model._modules.items())  # named_children would skip a layer that is used twice
    elif isinstance(model, (list, tuple)):
        layers = list(enumerate(model))
    if not layers or not all(isinstance(layer, nn.Module) for _, layer in layers):
        raise ValueError(
            f"Cannot determine the layers of model, which is a {type(model).__name__}. "
            "Pass an nn.Sequential, or a list of modules in which each takes the previous one's output."
        )
    return [(f"{name} ({type(layer).__name__})", layer) for name, layer in layers]


class _LayerProfiler:
    """Passes one microbatch through successive layers, and records their times and saved tensors.

    Args:
        example: The first layer's input.
        unpacks_tuples: Whether a tuple is passed to a layer as several arguments.
        budget_s: The time budget of each measurement.
    """

    def __init__(self, example: Any, unpacks_tuples: bool, budget_s: float) -> None:
        self.times_s: list[tuple[float, float, float]] = []  # forward, backward, and backward to inputs only
        self.activation_bytes: list[int] = []
        self.input_bytes: list[int] = []
        self._unpacks_tuples, self._budget_s = unpacks_tuples, budget_s
        self._value = map_tensors(Tensor.detach, example)  # the next layer's input
        # For each tensor of `_value`: the index of the layer that produced it, or None once it is counted.
        self._producers: list[int | None] = [None] * len(list_tensors(example))

    def measure_layer(self, layer: nn.Module, device: torch.device) -> None:
        """Measure the next layer, and keep its output as the input of the one after it."""
        saved_bytes: dict[int, int] = {}  # by storage address

        def call_layer(value: Any) -> Any:
            return layer(*value) if self._unpacks_tuples and isinstance(value, tuple) else layer(value)

        def copy_as_leaf(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

        def record_saved_tensor(tensor: Tensor) -> Tensor:
            if address := _get_storage_address(tensor):
                saved_bytes[address] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        leaf_input = map_tensors(copy_as_leaf, self._value)
        writable_input = map_tensors(Tensor.clone, leaf_input)  # a leaf cannot be written in place
        with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
            self._value = call_layer(writable_input)
        self._count_bytes(saved_bytes, list_tensors(writable_input), _list_layer_tensors(layer))

        inputs = [tensor for tensor in list_tensors(leaf_input) if tensor.requires_grad]
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        outputs = [tensor for tensor in list_tensors(self._value) if tensor.requires_grad]
        gradients = [torch.ones_like(tensor) for tensor in outputs]
        is_in_place = any(tensor._version for tensor in list_tensors(writable_input))

        def run_forward() -> object:
            return call_layer(map_tensors(Tensor.clone, leaf_input) if is_in_place else leaf_input)

        def measure_backward_s(targets: list[Tensor]) -> float:
            def run_backward() -> object:
                return torch.autograd.grad(outputs, targets, gradients, retain_graph=True, allow_unused=True)

            if not (outputs and targets):
                return 0.0
            return measure_wall_time(run_backward, device, self._budget_s).median_s

        backward_s = measure_backward_s([*inputs, *weights])
        input_backward_s = measure_backward_s(inputs) if weights else backward_s
        forward_s = measure_wall_time(run_forward, device, self._budget_s).median_s
        self.times_s.append((forward_s, backward_s, input_backward_s))
        self._value = map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad), self._value)

    def _count_bytes(self, saved_bytes: dict[int, int], inputs: list[Tensor], excluded: list[Tensor]) -> None:
        """Count each saved storage once, for the layer that produced it, even if several layers save it."""
        index = len(self.activation_bytes)
        producers = dict(zip(map(_get_storage_address, inputs), self._producers, strict=True))
        producers |= dict.fromkeys(map(_get_storage_address, excluded))
        self.activation_bytes.append(0)
        self.input_bytes.append(sum(tensor.numel() * tensor.element_size() for tensor in inputs))
        for address, size_bytes in saved_bytes.items():
            if (producer := producers.get(address, index)) is not None:
                self.activation_bytes[producer] += size_bytes
        self._producers = [
            None if address in saved_bytes else producers.get(address, index)
            for address in map(_get_storage_address, list_tensors(self._value))
        ]


def measure_stages(model: Any, example: Any, budget_s: float = 0.05) -> StageCosts:
    """Measure each layer's forward time, backward time and activation memory.

    The model, its gradients and the random number generators are left unchanged.

    Args:
        model: An `nn.Sequential`, or a list of modules in which each takes the previous one's output. In a
            list, a tuple output is passed as several arguments.
        example: One microbatch of input.
        budget_s: The approximate time for each of a layer's three measurements.

    Returns:
        The costs, for the `costs` option of `pipeline_schedule` and `compare_pipelines`.

    Raises:
        ValueError: An argument is invalid, a tensor is on the meta device, or a layer raised an exception.
    """
    layers = _list_named_layers(model)
    if not (isinstance(budget_s, (int, float)) and 0 < budget_s < math.inf):
        raise ValueError(f"budget_s must be a number of seconds above 0, not {budget_s!r:.60}.")
    if not (example_tensors := list_tensors(example)):
        raise ValueError(f"example must contain a tensor, and this {type(example).__name__} has none.")
    devices = [example_tensors[0].device]
    for _, layer in layers:  # a layer without tensors runs on the previous layer's device
        devices.append(next((tensor.device for tensor in _list_layer_tensors(layer)), devices[-1]))
    if torch.device("meta") in devices:
        raise ValueError("model and example cannot be timed on the meta device. Move them to a CPU or GPU.")
    pass_budget_s = budget_s / 2 * min(1, _MAX_FULL_BUDGET_LAYERS / len(layers))
    unpacks_tuples = not isinstance(model, nn.Sequential)
    bar = create_progress_bar(
        "Measuring", 2 * len(layers), "passes", len(layers) > _MAX_FULL_BUDGET_LAYERS / 4
    )
    with bar, rng_state.preserve_rng_state(), torch.inference_mode(False), torch.enable_grad():
        # Measure twice and keep the minimum: a cold device or thread pool slows the first layers.
        first, second = (_LayerProfiler(example, unpacks_tuples, pass_budget_s) for _ in range(2))
        for profiler, ((name, layer), device) in product(
            (first, second), zip(layers, devices[1:], strict=True)
        ):
            try:
                profiler.measure_layer(copy_model(layer), device)
            except Exception as error:  # the user's code may raise anything
                message = f"Layer {name} could not be measured: {format_exception_line(error)}"
                raise ValueError(sanitize_text(message, 300)) from error
            bar.update()
    costs = []
    for index, (name, _) in enumerate(layers):
        forward_s, backward_s, input_backward_s = map(min, first.times_s[index], second.times_s[index])
        sizes = first.activation_bytes[index], first.input_bytes[index]
        costs.append(
            PartCost(forward_s, backward_s, max(0.0, backward_s - input_backward_s), *sizes, (name,))
        )
    return StageCosts(tuple(costs), ", ".join(dict.fromkeys(map(str, devices[1:]))))
