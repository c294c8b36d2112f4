"""Measures how much a change alters one optimizer update, and whether rounding error explains it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wincore_nb._torch import private_api
from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb.tune.changes import list_parameters

MAX_CALLS_PER_UPDATE = 64
_SAMPLES_PER_TENSOR = 8192
_JITTER_CHUNK_COUNT = 8
# Drift below these always passes. Adam's first update is the sign of the gradient, which rounding flips
# wherever the gradient is near zero, so the update's tolerance is high.
_MIN_TOLERANCES = {"loss": 0.01, "gradient": 0.05, "update": 0.5, "buffers": 0.05, "last_layer": 0.5}
_ROUNDING_DRIFT_FACTOR = 4
_NORM_RATIO_RANGE = (0.5, 2.0)
UpdateSample = dict[str, Tensor | None]  # sampled elements for each field of `Drift`


@dataclass(frozen=True)
class Drift:
    """Relative L2 errors, ‖new − baseline‖ / ‖baseline‖, after one update. None means not measured.

    Attributes:
        loss: The error of the value that the step returns.
        gradient: The error of all gradients.
        update: The error of the change in the weights.
        buffers: The error of the change in floating-point buffers, such as batch-norm statistics.
        last_layer: The error of the last layer's gradient, which is stable even where others are
            chaotic.
    """

    loss: float | None
    gradient: float | None
    update: float | None
    buffers: float | None
    last_layer: float | None

    @classmethod
    def from_samples(cls, actual: UpdateSample, expected: UpdateSample) -> Drift:
        return cls(*(_compute_relative_error(actual[name], expected[name]) for name in _MIN_TOLERANCES))


def _compute_relative_error(actual: Tensor | None, expected: Tensor | None) -> float | None:
    if expected is None or not expected.isfinite().all():
        return None
    if actual is None or actual.shape != expected.shape or not actual.isfinite().all():
        return math.inf
    difference, norm = float((actual - expected).norm()), float(expected.norm())
    return difference / norm if norm else math.inf if difference else 0.0


def find_drift_error(
    actual: UpdateSample, expected: UpdateSample, rounding_drifts: list[Drift]
) -> str | None:
    """Return a message if `actual` differs from `expected` by more than rounding explains, or else None.

    `rounding_drifts` are drifts of the unmodified step with jittered weights and a different seed. A
    fixed tolerance would not work: an untrained deep network can amplify a last-bit error into an
    unrelated gradient.
    """
    for name, min_tolerance in _MIN_TOLERANCES.items():
        actual_values, expected_values = actual[name], expected[name]
        drift, rounding_drift = (
            _compute_relative_error(actual_values, expected_values),
            max(getattr(each, name) or 0.0 for each in rounding_drifts),
        )
        if drift is None or expected_values is None:
            continue
        exceeds_tolerance = drift > max(min_tolerance, _ROUNDING_DRIFT_FACTOR * rounding_drift)
        amount = f"by {drift:.0%}, and rounding explains {rounding_drift:.1%}"
        if name == "last_layer":  # finiteness and norm are checked on the full gradient
            if exceeds_tolerance and expected_values.any():
                return f"it changes the last layer's gradient {amount}"
            continue
        if actual_values is None or math.isinf(drift):
            return f"the {name} would be NaN, Inf or missing"
        if exceeds_tolerance:
            return f"it changes the {name} {amount}"
        if (
            name != "loss"
            and expected_values.any()
            and not _NORM_RATIO_RANGE[0]
            < actual_values.norm() / expected_values.norm()
            < _NORM_RATIO_RANGE[1]
        ):
            return f"it makes the {name} {actual_values.norm() / expected_values.norm():.2g} times as large"
    return None


def is_direction_unverifiable(rounding_drift: float) -> bool:
    """Return whether the tolerance is so wide that an orthogonal gradient of the same norm would pass."""
    return _ROUNDING_DRIFT_FACTOR * rounding_drift > math.sqrt(2)


@torch.no_grad()
def _sample_elements(tensors: list[Any]) -> Tensor | None:
    """Concatenate evenly spaced elements of each tensor, independent of its memory format."""
    parts = []
    for tensor in tensors:
        flat = (tensor.to_dense() if tensor.is_sparse else tensor).flatten()
        flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
        parts.append(flat[:: len(flat) // _SAMPLES_PER_TENSOR | 1].to(tensors[0].device, copy=True))
    return torch.cat(parts).cpu().double() if parts else None


@contextmanager
def observe_updates(listener: Callable[[Optimizer], object], with_gradients: bool = False) -> Iterator[None]:
    """Call `listener` with each optimizer that is about to update its weights.

    With `with_gradients`, an optimizer that takes a closure is reported after the closure computes the
    gradients.
    """

    def on_optimizer_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure = kwargs.get("closure", args[1] if args[1:] else None)

        def run_closure_and_notify() -> Any:
            loss = closure()
            listener(optimizer)
            return loss

        if with_gradients and callable(closure):
            return (
                ((args[0], run_closure_and_notify, *args[2:]), kwargs)
                if args[1:]
                else (args, kwargs | {"closure": run_closure_and_notify})
            )
        if not getattr(optimizer, "found_inf", False):  # a fused optimizer is called even for a skipped step
            listener(optimizer)
        return None

    with register_optimizer_step_pre_hook(torch.compiler.disable(skip_dynamo(on_optimizer_step))):
        yield


def sample_update(
    step: Callable[[], Any], model: nn.Module, weights: list[Tensor], optimizers: Sequence[Optimizer]
) -> UpdateSample:
    """Sample the loss, gradients, weight update and buffer change of one update.

    `step` is called until every optimizer has updated, which gradient accumulation or loss scaling may
    delay.
    """
    gradients: dict[Optimizer, UpdateSample] = {}

    def record_gradients(optimizer: Optimizer) -> None:
        if optimizer in gradients:  # a closure runs many times, and another optimizer may be slower to update
            return
        all_gradients = [p.grad for p in list_parameters(optimizer) if p.grad is not None]
        matrices = [gradient for gradient in all_gradients if gradient.ndim > 1]
        sample = {"gradient": _sample_elements(all_gradients), "last_layer": _sample_elements(matrices[-1:])}
        grad_scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if grad_scale is None else float(grad_scale)
        gradients[optimizer] = {name: None if part is None else part / scale for name, part in sample.items()}

    def concatenate_gradients(name: str) -> Tensor | None:
        samples = (gradients[optimizer][name] for optimizer in optimizers if optimizer in gradients)
        return torch.cat(parts) if (parts := [part for part in samples if part is not None]) else None

    def sample_buffers() -> Tensor | None:
        sample = _sample_elements([buffer for buffer in model.buffers() if buffer.is_floating_point()])
        return None if sample is None else sample.nan_to_num(0, 0, 0)

    def has_updated() -> bool:
        if optimizers:
            return gradients.keys() >= set(optimizers)
        return not torch.equal(old_weights, _sample_elements(weights))  # type: ignore[arg-type]

    old_weights, old_buffers = _sample_elements(weights), sample_buffers()
    assert old_weights is not None
    with observe_updates(record_gradients, with_gradients=True):
        loss = step()
        loss = loss.detach().mean().item() if isinstance(loss, Tensor) and loss.is_floating_point() else loss
        new_buffers = sample_buffers()
        for _ in range(MAX_CALLS_PER_UPDATE):
            if has_updated():
                break
            step()
    return {
        "loss": torch.tensor([loss], dtype=torch.float64) if isinstance(loss, float) else None,
        "gradient": concatenate_gradients("gradient"),
        "last_layer": concatenate_gradients("last_layer"),
        "update": _sample_elements(weights) - old_weights,  # type: ignore[operator]
        "buffers": new_buffers - old_buffers
        if old_buffers is not None and new_buffers is not None and old_buffers.shape == new_buffers.shape
        else None,
    }


@contextmanager
def disable_dropout(model: nn.Module) -> Iterator[None]:
    """Set dropout probabilities to 0 in the block.

    A different dtype or kernel draws different masks from the same seed, which would dominate the
    drift.
    """
    patches = Patches()
    try:
        for layer in model.modules():
            # Modules such as T5's attention and timm's DropPath keep a probability for a function call.
            has_p = isinstance(layer, private_api.DropoutNd) or type(layer).__name__ == "StochasticDepth"
            for name, value in list(vars(layer).items()):
                if type(value) is float and 0 < value <= 1 and (name == "p" if has_p else "drop" in name):
                    patches.set_attribute(layer, name, 0.0)
        yield
    finally:
        patches.undo()


@torch.no_grad()
def jitter_weights(weights: list[Tensor], fraction: float, draw_index: int) -> None:
    """Advance the RNGs by `draw_index` draws, then perturb each weight by up to `fraction`."""
    for device in {torch.device("cpu"), *(weight.device for weight in weights)}:
        for _ in range(draw_index):
            torch.rand(1, device=device)
    for weight in weights:
        # A copy of a large embedding may not fit on a full GPU.
        for part in weight.chunk(_JITTER_CHUNK_COUNT) if weight.numel() > _SAMPLES_PER_TENSOR else [weight]:
            part.mul_(torch.empty_like(part).uniform_(1 - fraction, 1 + fraction))
