"""Checks `input_unnormalized` at a model's first layer, so that scaling inside `forward` counts."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from torch import Tensor, nn

from wincore_nb._torch import private_api
from wincore_nb._torch.unwrapping import get_original_module
from wincore_nb._utils.serial_numbers import get_serial_number
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.data.fingerprints import subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import Array, HostCopy, HostCopyProbe, start_host_copy
from wincore_nb.diagnostics.probes.model_call_listener import find_batch_tensors, is_batch_tensor
from wincore_nb.diagnostics.probes.observed_calls import ModelCall
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.data_lines import find_scaling_line
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse, LoaderStacks, capture_loader_stacks

_CODE = "input_unnormalized"
_WEIGHTED_LAYERS = (nn.Linear, private_api.ConvNd, nn.RNNBase, nn.RNNCellBase)
_NORMALIZATION_LAYERS = (private_api.NormBase, nn.GroupNorm, nn.LayerNorm)
_MAX_BATCHES = 4
_MAX_RMS = 25.0  # 0 to 255 gives 80 for MNIST, and about 135 for photographs
_MAX_FEATURE_RMS = 100.0  # of one column of a table
_MAX_TINY_VALUE = 1.05 / 255
_MIN_IMAGE_STD = 0.008  # within a channel. Dividing by 255 twice, then normalizing, gives under 0.007.
_MIN_SMALL_ROW_COUNT = 4


class _LayerInput(NamedTuple):
    """The input of the first weighted layer of one model call.

    `is_scale_canceled` is whether a normalization layer receives the output of that layer.
    """

    copy: HostCopy
    is_image: bool
    is_scale_canceled: bool = False


class InputScaleProbe(HostCopyProbe):
    """Measures the input of the first linear, convolutional or recurrent layer in the first steps."""

    name = "input scale"
    needs_only_inspected_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._remaining_batches = _MAX_BATCHES
        self._is_searching = True
        self._layer_input: _LayerInput | None = None
        self._layer_output: ref[Tensor] | None = None  # of that layer, until the next one returns
        self._first_model_id: int | None = None
        self._is_normal = False
        self._loader: LoaderStacks | None = None
        self._lines: dict[str, SourceLine | None] = {}  # the line to edit, by cause
        context.checks.report_skip(_CODE, "No floating-point input of a model's first layer was observed.")

    def on_batch_fetched(self, batch: Any) -> None:
        if self._remaining_batches:
            self._loader = capture_loader_stacks()

    def on_layer_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._remaining_batches and self._is_searching and not module._modules:
            # A normalization or an embedding that comes first determines the scale by itself.
            self._is_searching = not (module._parameters or module._buffers)
            self._capture_input(module, args)
            self._layer_output = ref(output) if self._layer_input and isinstance(output, Tensor) else None
        elif self._layer_output and self._layer_input:
            layer_output, self._layer_output = self._layer_output(), None
            if isinstance(module, _NORMALIZATION_LAYERS) and args and args[0] is layer_output:
                self._layer_input = self._layer_input._replace(is_scale_canceled=True)

    def on_model_returned(self, call: ModelCall) -> None:
        if not self._remaining_batches or call.is_validation or not call.has_grad:
            return
        if self._is_searching:  # no layer of a compiled model is visible
            self._capture_input(_find_first_layer(call.module), call.args)
        layer_input, self._layer_input, self._is_searching = self._layer_input, None, True
        self._first_model_id = self._first_model_id or get_serial_number(call.module)
        if get_serial_number(call.module) != self._first_model_id:  # its input may be another model's output
            return
        self._remaining_batches -= 1
        if layer_input and find_batch_tensors((call.args, call.kwargs)):
            use = BatchUse(capture_stack(), self._loader)
            self.analyze_copy(layer_input.copy, partial(self._check_input, layer_input, use))

    def _capture_input(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if not (isinstance(layer, _WEIGHTED_LAYERS) and args and is_batch_tensor(tensor := args[0])):
            return
        if tensor.is_floating_point() and tensor.grad_fn is None:
            is_image = isinstance(layer, nn.Conv2d) and tensor.ndim == 4
            views = subsample_batch([tensor if tensor.ndim > 1 else tensor[None]], spread_rows=True)
            self._layer_input = _LayerInput(start_host_copy(views, self.context.readback), is_image)

    def _check_input(self, layer_input: _LayerInput, use: BatchUse, arrays: list[Array]) -> None:
        values = arrays[0].astype(np.float64)
        checks = self.context.checks
        if self._is_normal or not np.isfinite(values).all():
            return
        cause = _classify_scale(values, layer_input.is_image)
        if cause is None:  # one batch of normal scale outweighs an unusual one, such as a blank first state
            self._is_normal = True
            checks.retract_finding(_CODE)
            checks.report_pass(_CODE, "The first layer's input is near unit scale.")
            return
        statistics = {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": values.std()}
        rounded = {name: float(f"{value:.3g}") for name, value in statistics.items()}
        if cause not in self._lines:
            self._lines[cause] = find_scaling_line(use, cause == "scaled_twice")
        # Normalization cancels a factor that all features share, but not the differences between features.
        is_harmless = layer_input.is_scale_canceled and cause == "byte_range"
        checks.report_finding(
            _CODE, 0, use.line, "", self._lines[cause], cause=cause, is_harmless=is_harmless, **rounded
        )


def _find_first_layer(model: nn.Module) -> nn.Module:
    """Return the layer that receives the input of `model` unchanged, or else a module around it."""
    if (original := get_original_module(model)) is not None:
        return _find_first_layer(original)
    layers = (
        [layer for layer in model if type(layer) is not nn.Flatten] if type(model) is nn.Sequential else []
    )
    return _find_first_layer(layers[0]) if layers else model


def _classify_scale(values: Array, is_image: bool) -> str | None:
    """Return what is wrong with the scale of a batch, or None if nothing is."""
    squares = np.square(values)
    if squares.mean() > _MAX_RMS**2:
        is_byte_range = values.min() >= 0 and 200 <= values.max() <= 255 and values[0].size >= 32
        return "byte_range" if is_byte_range else "large"
    if values.ndim == 2 and squares.mean(axis=0).max() > _MAX_FEATURE_RMS**2:
        return "large"
    if len(values) < _MIN_SMALL_ROW_COUNT:
        return None
    if not values.any():
        return "all_zero" if is_image else None  # a decoder or a policy may start from a zero state
    if np.abs(values).max() <= _MAX_TINY_VALUE:
        return "scaled_twice" if values.min() >= 0 else "small"
    return "scaled_twice" if is_image and values.std(axis=(0, 2, 3)).max() < _MIN_IMAGE_STD else None
