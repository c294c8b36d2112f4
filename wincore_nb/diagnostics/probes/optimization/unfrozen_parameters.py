"""Finds parameters that are unfrozen during training, but belong to no optimizer."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes.optimization.observation import (
    AUDIT_STEP,
    OptimizationProbe,
    is_torch_optimizer,
)
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.searches import find_creation_line

_CODE = "parameters_not_updated"
_POLL_GROWTH = 1.1
_MAX_LAYER_NAMES = 200


@dataclass
class _FrozenParameter:
    """A parameter that was frozen. `version` is its version counter when it last had an unused gradient."""

    layer: str
    parameter: ref[Tensor]
    version: int | None = None


class UnfrozenParameterProbe(OptimizationProbe):
    """Lists the frozen parameters at `AUDIT_STEP`, and polls them at geometrically spaced steps."""

    name = "unfrozen parameters"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._info: OptimizerInfo | None = None  # the latest optimizer whose model has frozen parameters
        self._frozen: list[_FrozenParameter] = []
        self._next_poll_step = 0
        self._first_step: int | None = None  # of the current finding

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if info.step_count == AUDIT_STEP and is_torch_optimizer(optimizer):
            if frozen := self._list_frozen_parameters(optimizer):
                self._info, self._frozen, self._first_step = info, frozen, None
                self._next_poll_step = AUDIT_STEP + 1
        elif info is self._info and info.step_count >= self._next_poll_step:
            self._poll_parameters(optimizer, info)
        elif self._first_step and not info.step_count and self._info and (owner := self._info.optimizer()):
            self._poll_parameters(owner, self._info)  # the new optimizer may be the one that trains them

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        return max(0, self._next_poll_step - info.step_count) if info is self._info else None

    def _list_frozen_parameters(self, optimizer: Optimizer) -> list[_FrozenParameter]:
        """Return the frozen parameters of the trained models that `optimizer` lacks."""
        tracker = self.context.optimizers
        seen_ids = set(map(id, iter_parameters(optimizer)))
        frozen = []
        for model in tracker.list_trained_modules():
            for name, parameter in model.named_parameters():
                if not parameter.requires_grad and id(parameter) not in seen_ids:
                    seen_ids.add(id(parameter))
                    frozen.append(_FrozenParameter(name.rpartition(".")[0] or name, ref(parameter)))
        return frozen

    def _poll_parameters(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        """Report the parameters that had a gradient at two polls, and were not modified between them."""
        step, checks, key = info.step_count, self.context.checks, f"{info.table.key} unfrozen"
        self._next_poll_step = round(step * _POLL_GROWTH)
        unfrozen = [
            (each, parameter)
            for each in self._frozen
            if (parameter := each.parameter()) is not None and parameter.requires_grad
        ]
        if not unfrozen:
            return
        optimizers = self.context.optimizers.list_recent_optimizers()
        optimized_ids = {id(parameter) for each in optimizers for parameter in iter_parameters(each)}
        layers = []
        for each, parameter in unfrozen:
            if parameter.grad is None or id(parameter) in optimized_ids:
                continue
            if each.version is None:
                self._next_poll_step = step + 1
            elif each.version == parameter._version:
                layers.append(each.layer)
            each.version = parameter._version
        if not layers:
            self._first_step = None
            checks.retract_finding(_CODE, key)
            return
        self._first_step = self._first_step or step - 1
        names = list(dict.fromkeys(layers))[:_MAX_LAYER_NAMES]
        checks.report_finding(_CODE, self._first_step, find_creation_line(optimizer), key, unfrozen=names)
