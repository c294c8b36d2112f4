"""Records the means of completed validation passes, or explains in a note why there is no `val_loss`."""

from __future__ import annotations

import sys
from collections import Counter
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.trials import MIN_TRIAL_STEPS, are_replicas
from wincore_nb.diagnostics.probes.validation.loss_names import ValidationLossNames
from wincore_nb.diagnostics.probes.validation.pass_losses import TRAINING_SAMPLES, PassLosses, SetLoss
from wincore_nb.diagnostics.probes.validation.validation_sets import EvaluatedSetIndex
from wincore_nb.record.metric_names import VALIDATION_LOSS

_MAX_PENDING_PASSES = 8
_UNIDENTIFIED_SET = (
    "neither the evaluated samples nor a name such as val_loader or x_val show that they are held out, "
    "so their mean is recorded as dataset1_loss"
)


class _PendingPass(NamedTuple):
    losses: PassLosses
    names: ValidationLossNames  # of its model


class _Replica(NamedTuple):
    """A model whose trial a model of the same architecture has followed. It may be evaluated again."""

    info: OptimizerInfo
    names: ValidationLossNames


class PassResults:
    """The completed passes. They are recorded when training resumes, so that `run.log` can replace them.

    Attributes:
        pending: Those that have not been recorded.
    """

    def __init__(self, context: ProbeContext, sets: EvaluatedSetIndex) -> None:
        self.pending: list[_PendingPass] = []
        self._context, self._sets = context, sets
        self._names = ValidationLossNames()
        self._replicas: WeakKeyDictionary[nn.Module, _Replica] = WeakKeyDictionary()
        self._failure_counts: Counter[str] = Counter()
        self._has_recorded = False

    def begin_model(self, optimizer: Optimizer) -> None:
        """Start naming sets anew after the first step of `optimizer`, since each trial has its own."""
        self.record_passes(is_final=False)
        optimizers = self._context.optimizers
        previous = optimizers.latest
        if previous and previous.step_count < MIN_TRIAL_STEPS:  # they alternate within one trial
            return
        previous_optimizer = previous.optimizer() if previous else None
        if previous and previous_optimizer and are_replicas(previous_optimizer, optimizer):
            parameter_ids = set(map(id, iter_parameters(previous_optimizer)))
            for module in optimizers.list_trained_modules():
                if not parameter_ids.isdisjoint(map(id, module.parameters())):
                    self._replicas[module] = _Replica(previous, self._names)
        else:
            self._replicas.clear()
        self._names = ValidationLossNames()

    def add_pass(self, losses: PassLosses) -> None:
        model = losses.latest_model() if losses.latest_model else None
        replica = self._replicas.get(model) if self._replicas and model is not None else None
        if replica:
            info = replica.info
            losses.position = losses.position._replace(
                step=info.first_step + info.step_count - 1,
                epoch=losses.position.epoch if info.epoch is None else info.epoch,
                optimizer_index=info.order,
            )
        self.pending.append(_PendingPass(losses, replica.names if replica else self._names))
        if len(self.pending) > _MAX_PENDING_PASSES:  # an evaluation loop with no training in between
            self.record_passes(is_final=False)

    def add_failure(self, reason: str) -> None:
        """Count an evaluation whose loss cannot be determined."""
        self._failure_counts[reason] += 1

    def record_passes(self, is_final: bool) -> None:
        """Record the pending passes, unless a comparison of hashes is incomplete. `is_final` ends it."""
        if not all(each.losses.read_hashes(wait=is_final) for each in self.pending):
            return
        passes, self.pending = self.pending, []
        for losses, _ in passes:
            losses.evaluated = self._sets.compare_fingerprints(losses.evaluated)
        results = [(each, result) for each in passes for result in each.losses.compute_losses()]
        for _, same_step in groupby(results, lambda pair: (pair[0].names, pair[0].losses.position.step)):
            for (losses, names), result in sorted(same_step, key=lambda pair: pair[1].evaluated.priority):
                if not (is_final and losses is passes[-1].losses and _is_interrupted(names, result)):
                    self._record_result(losses, names, result)
        # By now, the user's own `run.log` would have been seen, but maybe not a pass over the validation set.
        if is_final or self._failure_counts.total() - self._failure_counts[TRAINING_SAMPLES] > 1:
            self._explain_failure()

    def _record_result(self, losses: PassLosses, names: ValidationLossNames, result: SetLoss) -> None:
        if not isinstance(result.mean_or_reason, Tensor):
            self.add_failure(result.mean_or_reason)
        elif self._should_record(losses) and (
            name := names.choose_name(losses.position.step, result.evaluated, result.sample_count)
        ):
            self._context.host.metrics.add_value(name, result.mean_or_reason, losses.position)
            if name.startswith(VALIDATION_LOSS):
                self._has_recorded = True
            else:
                self.add_failure(_UNIDENTIFIED_SET)

    def _should_record(self, losses: PassLosses) -> bool:
        """Return False if a logged loss replaces the pass's, or it preceded the first step of its model."""
        model = losses.untrained_model() if losses.untrained_model else None
        is_baseline = model is not None and self._context.optimizers.is_trained(model)
        return not (is_baseline or self._context.host.metrics.replaces_validation_loss)

    def _explain_failure(self) -> None:
        host, counts = self._context.host, self._failure_counts
        if counts and not (self._has_recorded or host.metrics.has_logged_validation_loss):
            reason = max(counts, key=lambda reason: (reason != TRAINING_SAMPLES, counts[reason]))
            host.add_note(
                "validation loss",
                f"val_loss could not be determined: {reason}. To record it, add run.log(val_loss=value) "
                "after each validation, where run is from `%%watch --as run` or `with wc.watch() as run`.",
            )


def _is_interrupted(names: ValidationLossNames, result: SetLoss) -> bool:
    """Return whether the last pass of a run has ended early, as after Stop or an error."""
    samples, expected_count = result.evaluated.samples, names.find_min_sample_count(result.evaluated)
    has_error = not isinstance(sys.exception(), (SystemExit, type(None)))
    if expected_count is None and has_error and samples and samples.indices is not None:
        expected_count = len(samples.indices)
    return result.sample_count < (expected_count or 0)
