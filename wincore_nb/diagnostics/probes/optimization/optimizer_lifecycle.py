"""Follows the creation of optimizers, and finds state that is lost when one replaces another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from weakref import WeakSet, ref

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from wincore_nb._utils.user_code import SourceLine, find_user_line
from wincore_nb.diagnostics.probes.optimization.observation import OptimizationProbe, get_max_lr
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import record_creation

_CODE = "optimizer_state_reset"
_MIN_OPTIMIZERS = 3
_MIN_OPTIMIZERS_WITH_NEW_RATES = 5  # a few stages with their own learning rates are deliberate
_MAX_LINEAGES = 16


@dataclass
class _Lineage:
    """Consecutive optimizers that have trained the same weights.

    Attributes:
        signature: The optimizer's class and its parameters' shapes.
        version: The version counter of `weight` after the last observed step, `step_count`.
        versions_per_step: How much a step advances it. Any other advance means that it was overwritten.
    """

    info: OptimizerInfo
    signature: tuple[object, ...]
    weight: ref[Tensor]
    line: SourceLine | None
    lrs: list[float | None] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    has_state: bool = False
    version: int = 0
    step_count: int = 0
    versions_per_step: int = 0


class OptimizerLifecycleProbe(OptimizationProbe):
    """Reports `optimizer_state_reset`, and fills `OptimizerTracker.creation_lines`."""

    name = "optimizer lifecycle"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._lineages: list[_Lineage] = []
        self._starting_id = 0
        self._loaded_optimizers: WeakSet[Optimizer] = WeakSet()
        self._loaded_models: WeakSet[nn.Module] = WeakSet()
        self._resume_count = 0
        self._creation = self.create_listener([Optimizer.__init__], self._record_creation)
        self._loading = self.create_listener(
            [Optimizer.load_state_dict, nn.Module.load_state_dict], self._record_loading
        )
        context.checks.report_skip(_CODE, "No optimizer stepped.")

    def on_resume(self) -> None:
        self._creation.set_enabled(True)
        self._loading.set_enabled(True)

    def on_before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool) -> None:
        if self._starting_id != id(optimizer) and self.context.optimizers.find_info(optimizer) is None:
            self._starting_id = id(optimizer)
            if (weight := _get_trained_weight(optimizer)) is not None:
                self._start_optimizer(optimizer, weight)

    def on_after_closure(self, optimizer: Optimizer) -> None:
        self.on_before_optimizer_step(optimizer, is_scaled=False)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        self._starting_id = 0
        if info.step_count > 1:
            return
        lineage = next((each for each in self._lineages if each.info is info), None)
        if lineage and (weight := lineage.weight()) is not None:
            # A step count alone, or the history of L-BFGS, is not worth keeping.
            lineage.has_state = not isinstance(optimizer, LBFGS) and any(
                isinstance(value, Tensor) and key != "step"
                for key, value in optimizer.state.get(weight, {}).items()
            )
            lineage.versions_per_step = weight._version - lineage.version
            lineage.version, lineage.step_count = weight._version, info.step_count + 1

    def _record_creation(self, frame: FrameType) -> None:
        record_creation(frame.f_locals["self"])
        if line := find_user_line(frame):
            self.context.optimizers.creation_lines[frame.f_locals["self"]] = line

    def _record_loading(self, frame: FrameType) -> None:
        owner = frame.f_locals["self"]
        if isinstance(owner, nn.Module):
            self._loaded_models.add(owner)
        elif owner.state:
            self._loaded_optimizers.add(owner)

    def _start_optimizer(self, optimizer: Optimizer, weight: Tensor) -> None:
        """Compare an optimizer that is about to take its first step with those before it."""
        tracker, checks = self.context.optimizers, self.context.checks
        info = tracker.get_info(optimizer)
        line = tracker.creation_lines.get(optimizer)
        signature = (type(optimizer), *(p.shape for p in iter_parameters(optimizer) if p.requires_grad))
        lineage = _Lineage(info, signature, ref(weight), line, version=weight._version)
        candidates = [each for each in self._lineages if each.signature == signature and each.has_state]
        previous = next((each for each in reversed(candidates) if each.weight() is weight), None)
        checks.report_pass(_CODE, "No optimizer was replaced by one that lacks its state.")
        if optimizer.state:
            pass
        elif previous and _is_continued(previous, weight) and previous.line == line:
            lineage.lrs, lineage.labels = previous.lrs, previous.labels
            self._lineages.remove(previous)
        elif any(_contains_weight(iter_parameters(other), weight) for other in self._loaded_optimizers):
            checks.report_finding(_CODE, 0, line, "replaced", cause="replaced", optimizer=info.table.key)
        elif candidates and any(
            _contains_weight(model.parameters(), weight) for model in self._loaded_models
        ):
            self._report_resume(candidates[-1], optimizer, info, line)
        self._loaded_models.clear()
        lineage.lrs.append(get_max_lr(optimizer))
        lineage.labels.append(info.table.key)
        self._lineages = [*self._lineages[1 - _MAX_LINEAGES :], lineage]
        count = len(lineage.labels)
        if count == _MIN_OPTIMIZERS_WITH_NEW_RATES or (
            count == _MIN_OPTIMIZERS and len(set(lineage.lrs)) == 1
        ):
            checks.report_finding(_CODE, 0, line, f"{line}", cause="rebuilt", optimizers=lineage.labels)

    def _report_resume(
        self, previous: _Lineage, optimizer: Optimizer, info: OptimizerInfo, line: SourceLine | None
    ) -> None:
        """Report a new optimizer, configured like the previous one, for weights that were just loaded."""
        self._resume_count += 1
        if self._resume_count > 1:  # as in federated averaging, or in a sweep from one checkpoint
            self.context.checks.retract_finding(_CODE, "resume")
        elif previous.lrs[-1] == get_max_lr(optimizer):
            labels = [previous.labels[-1], info.table.key]
            self.context.checks.report_finding(_CODE, 0, line, "resume", cause="resume", optimizers=labels)


def _get_trained_weight(optimizer: Optimizer) -> Tensor | None:
    return next((parameter for parameter in iter_parameters(optimizer) if parameter.grad is not None), None)


def _contains_weight(parameters: Iterable[Tensor], weight: Tensor) -> bool:
    return any(parameter is weight for parameter in parameters)


def _is_continued(lineage: _Lineage, weight: Tensor) -> bool:
    """Return whether nothing but the steps of `lineage` has written to `weight`."""
    later_step_count = lineage.info.step_count - lineage.step_count
    return weight._version <= lineage.version + later_step_count * lineage.versions_per_step
