"""Publishes checksums of a rank's weights, so that the ranks can be compared without any communication."""

from __future__ import annotations

from functools import partial
from math import isfinite
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb.diagnostics.probes.optimization.observation import OptimizationProbe, get_max_lr
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.searches import find_creation_line
from wincore_nb.diagnostics.probes.tensor_samples import get_leading_rows, select_tensors

if TYPE_CHECKING:
    from wincore_nb.diagnostics.probes.probe_host import ProbeHost
    from wincore_nb.diagnostics.watch_options import WatchOptions

_MAX_SAMPLED_TENSORS = 8
_MAX_OPTIMIZERS = 4
_MAX_CHECKSUMS = 32  # per optimizer; the oldest after the initial one is then dropped


class RankChecksumProbe(OptimizationProbe):
    """Publishes the `weight_checksums` fact: by optimizer, the sums of a few weights after inspected steps.

    The sums of step -1 are those before the first step.
    """

    name = "weight checksums"

    @classmethod
    def is_enabled(cls, options: WatchOptions, host: ProbeHost) -> bool:
        return host.is_distributed

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._initial_sums: Tensor | None = None
        self._entries: dict[str, dict[str, Any]] = {}

    def on_before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool) -> None:
        info = self.context.optimizers.find_info(optimizer)
        if not (info and info.step_count):
            self._initial_sums = _compute_sums(optimizer)

    def on_after_closure(self, optimizer: Optimizer) -> None:
        if self._initial_sums is None:
            self.on_before_optimizer_step(optimizer, is_scaled=False)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        initial_sums, self._initial_sums = self._initial_sums, None
        label = info.table.key
        if info.order >= _MAX_OPTIMIZERS or not self.is_inspected(info.step_count):
            return
        if "LocalSGD" in type(optimizer).__name__ or (sums := _compute_sums(optimizer)) is None:
            return
        if label not in self._entries:
            self._entries[label] = self._describe_optimizer(optimizer)
        if initial_sums is not None:
            self.reader.start_read(initial_sums, partial(self._publish_sums, label, -1))
        self.reader.start_read(sums, partial(self._publish_sums, label, info.step_count))

    def _describe_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        tracker = self.context.optimizers
        parameters = list(iter_parameters(optimizer))
        parameter_ids = set(map(id, parameters))
        wrappers = (
            module
            for model in tracker.list_models()
            for module in model.modules()
            if isinstance(module, nn.parallel.DistributedDataParallel)
        )
        line = find_creation_line(optimizer)
        return {
            "is_wrapped": any(parameter_ids <= set(map(id, each.parameters())) for each in wrappers),
            "parameter_count": sum(parameter.numel() for parameter in parameters),
            "lr": get_max_lr(optimizer),
            "source": line and format_source_location(*line),
            "sums": [],
        }

    def _publish_sums(self, label: str, step: int, values: list[float]) -> None:
        entry = self._entries[label]
        if all(map(isfinite, values)):
            entry["sums"].append([step, values])
            del entry["sums"][1:-_MAX_CHECKSUMS]
            self.context.update_fact("weight_checksums", {label: entry})


def _compute_sums(optimizer: Optimizer) -> Tensor | None:
    parameters = select_tensors(
        (p for p in iter_parameters(optimizer) if p.requires_grad), _MAX_SAMPLED_TENSORS
    )
    # The gradients of a softmax layer sum to zero, so a plain sum would not change.
    sums = [get_leading_rows(parameter).float().square().sum() for parameter in parameters]
    return torch.stack(sums) if sums else None
