"""Reports `dead_units` for layers whose activations are zero or saturated for every sample."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.forward_pass.autograd_graph import (
    COMPILED_OPERATION,
    LINEAR_OPERATIONS,
    VIEW_OPERATIONS,
    GraphNode,
    follow_inputs,
    get_operation,
    get_saved_tensor,
    get_sequence_number,
    get_shape,
    iter_nodes,
    list_inputs,
    list_loss_nodes,
)
from wincore_nb.diagnostics.probes.forward_pass.graph_probe import GraphProbe
from wincore_nb.diagnostics.probes.forward_pass.source_locator import LineFinder
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack
from wincore_nb.diagnostics.probes.provenance.model_lines import find_initializer_line

_CODE = "dead_units"
_MEASURED_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid")
_ACTIVATIONS = (*_MEASURED_ACTIVATIONS, "Gelu", "Silu", "LeakyRelu", "Elu", "Hardswish", "Hardtanh", "Mish")
_CHANNEL_OPERATIONS = ("Convolution", "NativeBatchNorm", "CudnnBatchNorm", "NativeGroupNorm")
_LAYER_OPERATIONS = LINEAR_OPERATIONS | {*_CHANNEL_OPERATIONS, "NativeLayerNorm"}
_POOLING_OPERATIONS = frozenset({"MaxPool2DWithIndices", "AvgPool2D"})

_SKIPPED_STEPS = range(2, 7)  # the first steps differ too little to inspect them all
_MAX_LAYERS = 16
_MAX_SAMPLED_ELEMENTS = 2**20
_MIN_SAMPLES = 16
_MIN_UNITS = 8
_MIN_DEAD_FRACTION = 0.9
_MIN_SATURATED_FRACTION = 0.75  # of all activations, at initialization
_SATURATION_LEVEL = 0.97  # of tanh, where its derivative is 6% of the maximum


class _Layer(NamedTuple):
    """An activation that was measured. `activation_index` counts from the model's input."""

    activation_index: int
    activation: str
    unit_count: int
    sample_count: int
    is_output: bool
    find_line: LineFinder | None


class DeadUnitsProbe(GraphProbe):
    """Reads the activations that autograd has saved, so it sees functional calls as well as modules."""

    name = "dead units"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._first_steps: dict[str, int] = {}  # by the key of each finding
        self._lines: dict[tuple[str, int], SourceLine | None] = {}  # by that key and the layer's index
        self._stack: CallStack = ()
        self._needs_line = False

    def inspect_graph(self, roots: Sequence[Tensor]) -> None:
        step = self.context.inspection.step
        if step in _SKIPPED_STEPS and not self._needs_line:
            return
        nodes = list(iter_nodes(root.grad_fn for root in roots))
        activations = [node for node in nodes if get_operation(node) in _ACTIVATIONS]
        activations.sort(key=get_sequence_number)
        candidates = [
            (index, node, layer)
            for index, node in enumerate(activations)
            if get_operation(node) in _MEASURED_ACTIVATIONS and (layer := _find_layer(node))
        ]
        loss_nodes = set(list_loss_nodes(roots))
        layers, fractions = [], []
        for index, node, layer in candidates[:: len(candidates) // (_MAX_LAYERS + 1) + 1]:
            activation, is_output = get_operation(node), node in loss_nodes
            result = get_saved_tensor(node, "result")
            if result is None or result.ndim < 2 or (is_output and activation != "Relu"):
                continue
            unit_dim = 1 if get_operation(layer) in _CHANNEL_OPERATIONS else result.ndim - 1
            unit_count = result.size(unit_dim)
            if unit_count >= _MIN_UNITS or is_output:
                line = self.locator.locate_node(node)
                layers.append(
                    _Layer(index, activation, unit_count, result.numel() // unit_count, is_output, line)
                )
                fractions.append(_measure_fractions(result, activation, unit_dim))
        if not layers:
            is_compiled = any(get_operation(node) == COMPILED_OPERATION for node in nodes)
            reason = (
                "The model is compiled." if is_compiled else "No ReLU, tanh or sigmoid layer was observed."
            )
            self.context.checks.report_skip(_CODE, reason)
            return
        self._stack = self._stack or capture_stack()
        # The graphs of different losses, such as those of a GAN, are checked separately.
        key = ",".join(f"{layer.activation}{layer.unit_count}" for layer in layers)
        coverage = len(candidates) / len(activations)
        values = torch.stack([each.to(fractions[0].device, non_blocking=True) for each in fractions])
        time_s = self.context.host.metrics.get_position().time_s  # identifies the trial of a sweep
        self.reader.start_read(values, partial(self._check_layers, key, step, time_s, layers, coverage))

    def _check_layers(
        self, key: str, step: int, time_s: float, layers: list[_Layer], coverage: float, values: list[float]
    ) -> None:
        checks = self.context.checks
        affected = [
            (layer, *problem)
            for layer, dead, saturated in zip(layers, values[::2], values[1::2], strict=True)
            if (
                problem := _classify_layer(
                    layer, dead, saturated, step < _SKIPPED_STEPS.stop, key in self._first_steps
                )
            )
        ]
        self._needs_line = False
        if not affected:
            if any(layer.sample_count >= _MIN_SAMPLES for layer in layers):
                checks.report_pass(_CODE, "No layer was inactive or saturated for every sample.")
            else:
                checks.report_skip(_CODE, f"It needs batches of at least {_MIN_SAMPLES} samples.")
            checks.retract_finding(_CODE, key)
            self._first_steps.pop(key, None)
            return
        layer, kind, fraction = affected[0]
        first_step = self._first_steps.setdefault(key, step)
        line = self._lines.get((key, layer.activation_index))
        if not line and first_step == 0 and not layer.is_output:
            line = find_initializer_line(self._stack, kind)
        line = line or (layer.find_line() if layer.find_line else None)
        self._lines[key, layer.activation_index] = line
        if not line:
            self._needs_line = True
            self.locator.request_trace()
        checks.report_finding(
            _CODE,
            first_step,
            line,
            key,
            kind=kind,
            time_s=time_s,
            activation=layer.activation,
            activation_index=layer.activation_index,
            unit_count=layer.unit_count,
            fraction=fraction,
            layer_fraction=1.0 if layer.is_output else coverage * len(affected) / len(layers),
        )


def _find_layer(activation: GraphNode) -> GraphNode:
    """Return the layer that feeds `activation`, or None, as for a hinge loss or an LSTM gate."""
    node, _ = follow_inputs(list_inputs(activation)[0], VIEW_OPERATIONS | _POOLING_OPERATIONS)
    if get_operation(node) == "Add":  # a bias or a residual connection
        operands = [follow_inputs(each, VIEW_OPERATIONS)[0] for each in list_inputs(node)]
        if len(operands) < 2:
            return None
        node = next((each for each in operands if get_operation(each) in _LAYER_OPERATIONS), None)
    return node if get_operation(node) in _LAYER_OPERATIONS and len(get_shape(node)) > 1 else None


def _measure_fractions(result: Tensor, activation: str, unit_dim: int) -> Tensor:
    """Return the fraction of units that are constant for all samples, and that of saturated activations."""
    row_count = max(_MIN_SAMPLES, result.size(0) * _MAX_SAMPLED_ELEMENTS // result.numel())
    result = result[:: max(1, result.size(0) // row_count)]
    sample_dims = [dim for dim in range(result.ndim) if dim != unit_dim]
    if activation == "Relu":
        return (result.amax(sample_dims) == 0).float().mean().expand(2)
    centered = result if activation == "Tanh" else 2 * result - 1
    is_constant = (centered.amin(sample_dims) > _SATURATION_LEVEL) | (
        centered.amax(sample_dims) < -_SATURATION_LEVEL
    )
    return torch.stack([is_constant.float().mean(), (centered.abs() > _SATURATION_LEVEL).float().mean()])


def _classify_layer(
    layer: _Layer, dead_fraction: float, saturated_fraction: float, is_initial: bool, is_reported: bool
) -> tuple[str, float] | None:
    """Return the kind of problem and the fraction of the layer that it affects, or None."""
    if layer.is_output:
        return ("output", 1.0) if dead_fraction == 1 and layer.sample_count >= _MIN_SAMPLES else None
    if layer.activation != "Relu" and (is_initial or is_reported):
        return ("saturated", saturated_fraction) if saturated_fraction >= _MIN_SATURATED_FRACTION else None
    # A few samples leave many units of a healthy layer inactive, but not all of them.
    min_fraction = _MIN_DEAD_FRACTION if layer.sample_count >= _MIN_SAMPLES else 1
    if dead_fraction >= min_fraction:
        is_conclusive = layer.sample_count >= _MIN_SAMPLES or layer.unit_count >= 4 * _MIN_UNITS
        return (
            ("dead" if layer.activation == "Relu" else "saturated", dead_fraction) if is_conclusive else None
        )
    return None
