"""Recognizes each new model that a run trains, as in a sweep, a cross-validation or an Optuna study.

A new optimizer starts a trial unless it alternates with an earlier one, as in a GAN, or continues to train
the same weights, as in staged fine-tuning. Models of one architecture that take turns of several steps, as
folds may, are separate trials. Inside an Optuna objective, Optuna's trial decides.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from math import nan
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb.diagnostics.probes import optuna_trials
from wincore_nb.diagnostics.probes.deferred_reader import DeferredReader
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.record import Entry, Event
from wincore_nb.record.trials import TRIAL_FACT_PREFIX

_MAX_SAMPLED_PARAMETERS = 8
_SAMPLE_LENGTH = 256
MIN_TRIAL_STEPS = 2  # an optimizer that is replaced sooner is rebuilt by mistake, or is one of a round
_MAX_TRACKED_MODULES = 256
_MAX_RESET_CORRELATION = 0.5
_MAX_RESET_NORM_RATIO = 1.4


class _WeightSample(NamedTuple):
    """The first elements of a parameter before training, and a reference that does not keep it alive."""

    storage: weakref.ref[torch.UntypedStorage]
    offset: int
    values: Tensor | None


@dataclass
class _OptimizerStart:
    """The first step of an optimizer.

    Attributes:
        is_new_model: None while the comparison of its weights is being read from the device.
        earlier_counts: The optimizers before it, with their step counts at that time.
        is_replica: Whether it and the previous optimizer have different parameters of the same shapes.
    """

    info: OptimizerInfo
    start_s: float
    earlier_counts: list[tuple[OptimizerInfo, int]]
    optuna_trial: Any
    is_replica: bool
    is_new_model: bool | None = None
    optuna_fact: dict[str, Any] = field(default_factory=dict)


class TrialProbe(Probe):
    """Publishes one fact for each trial. `record.trials` reads them."""

    name = "trials"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._reader = DeferredReader(context.readback)
        self._first_forwards: dict[int, tuple[weakref.ref[nn.Module], float]] = {}
        self._samples: list[_WeightSample] = []
        self._starts: list[_OptimizerStart] = []
        self._known_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._recent_infos: deque[OptimizerInfo] = deque(maxlen=8)
        self._resumable_infos: set[OptimizerInfo] = set()  # those that a replica's trial has followed
        self._written_facts: dict[str, Any] = {}
        self._is_stale = False

    def _get_time_s(self) -> float:
        return time.perf_counter() - self.context.host.started_s

    def on_before_forward(self, module: nn.Module) -> None:
        known = self._first_forwards.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._first_forwards) >= _MAX_TRACKED_MODULES:
                del self._first_forwards[next(iter(self._first_forwards))]
            self._first_forwards[id(module)] = weakref.ref(module), self._get_time_s()

    def on_before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool) -> None:
        if optimizer not in self._known_optimizers:
            self._known_optimizers.add(optimizer)
            info = self.context.optimizers.get_info(optimizer)
            if info.table.key:
                self._add_optimizer(optimizer, info)

    def on_after_closure(self, optimizer: Optimizer) -> None:
        self.on_before_optimizer_step(optimizer, False)

    def _add_optimizer(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        previous = self._starts[-1] if self._starts else None
        earlier_counts = [(earlier, earlier.step_count) for earlier in self._recent_infos]
        self._recent_infos.append(info)
        is_replica = previous is not None and are_replicas(previous.info.optimizer(), optimizer)
        start = _OptimizerStart(
            info, self._get_time_s(), earlier_counts, optuna_trials.find_running_trial(), is_replica
        )
        trained = [parameter for parameter in iter_parameters(optimizer) if parameter.requires_grad]
        if start.optuna_trial:
            start.optuna_fact = optuna_trials.describe_trial(start.optuna_trial)
        if previous is None:
            start.is_new_model = True
        elif start.optuna_trial or previous.optuna_trial:
            start.is_new_model = start.optuna_trial is not previous.optuna_trial
            self._update_optuna_fact(previous)
        elif previous.info.step_count < MIN_TRIAL_STEPS:
            start.is_new_model = False
        model_parameters = list(trained)
        if previous and start.is_new_model is not False:
            trained_ids = set(map(id, trained))
            for reference, first_forward_s in list(self._first_forwards.values()):
                module = reference()
                if module is not None and not trained_ids.isdisjoint(map(id, module.parameters())):
                    model_parameters += module.parameters()
                    if first_forward_s > previous.start_s:  # it may have been validated before training
                        start.start_s = min(start.start_s, first_forward_s)
        if start.is_new_model is None:
            self._compare_weights(start, model_parameters)
        if previous is None or previous.info.step_count >= MIN_TRIAL_STEPS:
            self._samples = _sample_weights(trained)
        if previous and is_replica and start.is_new_model is not False:
            self._resumable_infos.add(previous.info)
            self.context.host.metrics.find_resumed_optimizer = self._find_resumed_optimizer
        self._starts.append(start)
        self._is_stale = True

    def _find_resumed_optimizer(self) -> float:
        latest = self.context.optimizers.latest
        return latest.order if latest and latest in self._resumable_infos else nan

    def _compare_weights(self, start: _OptimizerStart, parameters: list[Tensor]) -> None:
        """Set `start.is_new_model` unless `parameters` carry on from the previous optimizer's training."""
        by_storage = {_get_storage_key(p): p for p in parameters if p.layout == torch.strided}
        shared = [
            (sample.values, by_storage[key])
            for sample in self._samples
            if (key := (id(sample.storage()), sample.offset)) in by_storage
        ]
        pairs = [torch.stack([old, _copy_elements(p)]) for old, p in shared if old is not None]
        if pairs:
            values = torch.cat([pair for pair in pairs if pair.device == pairs[0].device], dim=1)
            self._reader.start_read(values, partial(self._check_weights, start))
        else:
            start.is_new_model = not shared

    def _check_weights(self, start: _OptimizerStart, values: list[float]) -> None:
        start.is_new_model = _were_weights_reset(*np.reshape(values, (2, -1)))
        self._is_stale = True

    def _update_optuna_fact(self, start: _OptimizerStart) -> None:
        if start.optuna_trial:
            start.optuna_fact = optuna_trials.describe_trial(start.optuna_trial, with_result=True)
            self._is_stale = True

    def collect_entries(self, final: bool) -> list[Entry]:
        self._reader.run_callbacks(wait=final)
        if final and self._starts:
            self._update_optuna_fact(self._starts[-1])
        if len(self._starts) < 2 and not self._is_stale:
            return []
        self._is_stale = False
        facts = self._build_facts()
        keys = {**self._written_facts, **facts}
        changed = {key: facts.get(key) for key in keys if facts.get(key) != self._written_facts.get(key)}
        self._written_facts = facts
        return [Event("fact", changed)] if changed else []

    def _build_facts(self) -> dict[str, Any]:
        """Group the optimizers. Two that turn out to alternate are merged, with all between them."""
        groups: list[list[_OptimizerStart]] = []
        for start in list(self._starts):
            if start.is_new_model is None:
                break
            still_stepping = [info.order for info, count in start.earlier_counts if info.step_count > count]
            if start.is_new_model and start.is_replica and still_stepping:
                # Each optimizer that alternates with it is a replica, unless one has been merged.
                resumed = (each for each in groups if each[-1].info.order >= min(still_stepping))
                still_stepping = still_stepping if any(len(each) > 1 for each in resumed) else []
            if start.is_new_model and not still_stepping:
                groups.append([])
            while still_stepping and groups[-1][0].info.order > min(still_stepping):
                groups[-2:] = [groups[-2] + groups[-1]]
            groups[-1].append(start)
        return {
            f"{TRIAL_FACT_PREFIX}{group[0].info.order}": {
                "optimizers": [start.info.table.key for start in group],
                "start_s": group[0].start_s,
                "thread": group[0].info.thread_index,
                **group[-1].optuna_fact,
            }
            for group in groups
        }


def are_replicas(first: Optimizer | None, second: Optimizer) -> bool:
    """Return whether two optimizers have different parameters of the same shapes."""
    pairs = zip_longest(iter_parameters(first), iter_parameters(second)) if first else [(None, None)]
    return all(a is not None and b is not None and a is not b and a.shape == b.shape for a, b in pairs)


def _get_storage_key(parameter: Tensor) -> tuple[int, int]:
    return id(parameter.untyped_storage()), int(parameter.storage_offset())


def _copy_elements(parameter: Tensor) -> Tensor:
    return parameter.detach().flatten()[:_SAMPLE_LENGTH].to(torch.float32, copy=True)


def _sample_weights(parameters: list[Tensor]) -> list[_WeightSample]:
    """Sample the first and last weight matrices, which staged fine-tuning trains last and first."""
    dense = [parameter for parameter in parameters if parameter.layout == torch.strided]
    matrices, half = [p for p in dense if p.dim() > 1] or dense, _MAX_SAMPLED_PARAMETERS // 2
    samples = []
    for parameter in (*matrices[:half], *matrices[half:][-half:]):
        # Indexing a sharded tensor would communicate with other ranks.
        is_plain = type(parameter) in (nn.Parameter, Tensor) and parameter.is_floating_point()
        storage, offset = weakref.ref(parameter.untyped_storage()), int(parameter.storage_offset())
        samples.append(_WeightSample(storage, offset, _copy_elements(parameter) if is_plain else None))
    return samples


def _were_weights_reset(initial: np.ndarray, current: np.ndarray) -> bool:
    """Return whether `current` is `initial` restored, or a new draw at its scale. Trained weights are not."""
    if np.array_equal(initial, current):
        return True
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(initial), np.linalg.norm(current)
        correlation = initial @ current / (norms[0] * norms[1])
        return bool(correlation < _MAX_RESET_CORRELATION and max(norms) < _MAX_RESET_NORM_RATIO * min(norms))
