"""Reports `dead_units` for layers whose units are identical, because their weights began as one constant."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from weakref import ref

import torch
from torch import Tensor

from wincore_nb._torch.unwrapping import strip_compile_wrappers
from wincore_nb.diagnostics.probes.deferred_read_probe import DeferredReadProbe
from wincore_nb.diagnostics.probes.gradients import iter_leaf_tensors
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack
from wincore_nb.diagnostics.probes.provenance.model_lines import find_initializer_line
from wincore_nb.diagnostics.probes.tensor_checks import has_local_values

_SYMMETRY_STEP = 7  # by then, a deliberately zero layer such as LoRA's has units with different gradients
_MAX_WEIGHTS = 64
_SAMPLED_UNIT_COUNT = 64


class InitializationProbe(DeferredReadProbe):
    """Checks whether all weights are constant at step 0, and any layer's units identical at step 7."""

    name = "initialization"
    needs_only_inspected_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._weights: list[ref[Tensor]] = []
        self._checked_step: int | None = None
        self._has_finding = False

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        inspection = self.context.inspection
        if inspection.step in (0, _SYMMETRY_STEP) and inspection.step != self._checked_step:
            self._checked_step = inspection.step
            weights = (each for each in iter_leaf_tensors(roots) if has_local_values(each) and each.ndim > 1)
            self._weights = [ref(weight) for weight in weights]

    def on_after_backward(self) -> None:
        if not self._weights:
            return
        weights = [weight for reference in self._weights if (weight := reference()) is not None]
        # FSDP frees the storage of its gathered weights during the backward pass.
        weights = [weight for weight in weights if weight.untyped_storage().nbytes()]
        self._weights, step = [], self.context.inspection.step
        names = {
            id(parameter): strip_compile_wrappers(name).removesuffix(".weight")
            for model in self.context.optimizers.list_trained_modules()
            for name, parameter in model.named_parameters()
        }
        if step:  # in a layer of a module, dimension 0 indexes the units
            weights = [w for w in weights if id(w) in names and len(w) > 1 and has_local_values(w.grad)]
        weights = [
            w for w in weights[:: -(len(weights) // _MAX_WEIGHTS + 1)] if w.device == weights[0].device
        ]
        if len(weights) < 2 or self._has_finding:  # a single layer may start at zero
            return
        with torch.no_grad():
            flags = torch.stack([_is_symmetric(w) if step else _is_constant(w) for w in weights])
        layer_names = [names.get(id(weight), str(tuple(weight.shape))) for weight in weights]
        self.reader.start_read(flags, partial(self._check_weights, step, layer_names, capture_stack()))

    def _check_weights(self, step: int, names: list[str], stack: CallStack, flags: list[float]) -> None:
        if not self._has_finding and (any(flags) if step else all(flags)):
            self._has_finding = True
            layers = [name for name, flag in zip(names, flags, strict=True) if flag]
            line = find_initializer_line(stack, "constant_initialization")
            self.context.checks.report_finding(
                "dead_units", 0, line, "initialization", kind="constant_initialization", layers=layers
            )


def _is_constant(weight: Tensor) -> Tensor:
    minimum, maximum = weight[:_SAMPLED_UNIT_COUNT].aminmax()
    return minimum == maximum


def _is_symmetric(weight: Tensor) -> Tensor:
    """Return whether the units have equal weights and equal gradients, so that they will remain equal."""
    units = weight[:_SAMPLED_UNIT_COUNT]
    gradients = units if weight.grad is None else weight.grad[:_SAMPLED_UNIT_COUNT]
    # The gradient must be nonzero: a zero gradient is normal for an unused adapter or expert.
    return torch.isclose(units, units[:1], rtol=1e-4, atol=1e-9).all() & (
        (gradients - gradients[:1]).abs().max() < 1e-4 * gradients.abs().max()
    )
