"""Selects the model calls whose inputs are hashed: those of the first epoch and first validation pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb.diagnostics.probes.data.evaluated_samples import EvaluatedSamples
from wincore_nb.diagnostics.probes.data.fingerprints import subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import HostCopy, HostCopyProbe, start_host_copy
from wincore_nb.diagnostics.probes.data.loader_details import describe_fetched_loader
from wincore_nb.diagnostics.probes.data.split_comparison import SampleSet
from wincore_nb.diagnostics.probes.data.split_names import classify_tensor
from wincore_nb.diagnostics.probes.data.training_samples import (
    MIN_BATCHES,
    FetchedBatch,
    TrainingCall,
    TrainingSamples,
)
from wincore_nb.diagnostics.probes.loaders import get_fetched_iterator
from wincore_nb.diagnostics.probes.model_call_listener import ModelCallListener, find_batch_tensors
from wincore_nb.diagnostics.probes.observed_calls import LossCall, ModelCall
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.validation_tracker import ValidationPass

_TIME_BUDGET_S = 0.2  # for training, and again for validation. The first batches are hashed in any case.
_MAX_BATCHES = 128  # of training, and again of validation
_MAX_CALLS_PER_BATCH = 4  # more are a recurrent cell or a rollout
_MAX_UNTRACKED_CALLS = 16  # without gradients, outside any recognized validation pass


class SampleProbe(HostCopyProbe):
    """Checks `duplicate_samples` across steps and ranks, `train_eval_overlap` and `preprocessing_mismatch`.

    It follows the first model that runs with gradients. Hashes stay in memory, and none is stored in the run.
    """

    name = "sample hashes"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._calls = ModelCallListener(self, self._record_training_call)
        self._untracked_calls = ModelCallListener(self, self._record_untracked_call)
        self._untracked_call_count = 0
        self._get_model: Callable[[], nn.Module | None] = lambda: None
        self._get_last_input: Callable[[], Tensor | None] = lambda: None
        self._is_hashing_training = self._is_hashing_validation = True
        self._elapsed_s = {"training": 0.0, "validation": 0.0}
        self._fetch: FetchedBatch | None = None
        self._call: TrainingCall | None = None
        self._call_count = self._backward_count = self._validation_call_count = 0
        self._validation: ValidationPass | None = None
        self._latest_evaluated: SampleSet | None = None
        self._training = TrainingSamples(self)
        self._evaluated = EvaluatedSamples(self)

    def on_batch_fetched(self, batch: Any) -> None:
        if self._is_hashing_training:
            shapes = [tensor.shape for tensor in find_batch_tensors(batch).values()]
            self._fetch = FetchedBatch(describe_fetched_loader(), shapes)
        elif self._is_hashing_validation and get_fetched_iterator()._num_yielded == 1:
            self._fetch = FetchedBatch(describe_fetched_loader(), [])

    def on_before_forward(self, module: nn.Module) -> None:
        if self._is_hashing_training and self._get_model() is None and torch.is_grad_enabled():
            self._get_model = weakref.ref(module)
            self._calls.start(module)
            self._training.set_model(module)
        elif (
            self._is_hashing_validation
            and self._untracked_call_count < _MAX_UNTRACKED_CALLS
            and not (torch.is_grad_enabled() or self._validation)
            and module is self._get_model()
        ):
            self._untracked_call_count += 1
            self._untracked_calls.start(module)

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        call, fetch, call_count = self._call, self._fetch, self._call_count
        self._call, self._fetch, self._call_count = None, None, 0
        if self._evaluated.sets:  # a later pass may belong to another fold
            self._is_hashing_validation = False
        self._training.compare_ranks()
        if not self._is_hashing_training:
            return
        self._backward_count += 1
        if call:
            with self._charge_time("training"):
                self._training.add_call(call, fetch, call_count)
        if self._backward_count >= MIN_BATCHES and (
            self._training.is_epoch_complete
            or self._training.samples is None
            or (
                self._backward_count == MIN_BATCHES and fetch is None and self._training.has_all_samples(call)
            )
            or self._backward_count >= _MAX_BATCHES
            or self._elapsed_s["training"] > _TIME_BUDGET_S
        ):
            self._stop_training_hashes()

    def on_after_optimizer_step(self, optimizer: Any, info: OptimizerInfo) -> None:
        if not info.step_count and (latest := self.context.optimizers.latest) and latest.step_count > 1:
            self._is_hashing_validation = False  # the next fold or trial has begun
            self._stop_training_hashes()

    def on_validation_begin(self, validation: ValidationPass) -> None:
        self._validation = validation

    def on_validation_end(self, validation: ValidationPass) -> None:
        self._validation = None
        if validation.is_training_data:
            self._evaluated.sets.pop(validation.loader_id, None)
            return
        self._call, self._fetch, self._call_count = None, None, 0
        if self._is_hashing_validation and self._evaluated.sets:
            self._queue_comparison()

    def on_model_returned(self, call: ModelCall) -> None:
        validation, self._latest_evaluated = self._validation, None
        if (
            not (self._is_hashing_validation and validation and self._training.samples)
            or validation.is_training_data
        ):
            return
        if self._validation_call_count >= MIN_BATCHES and (
            self._validation_call_count >= _MAX_BATCHES or self._elapsed_s["validation"] > _TIME_BUDGET_S
        ):
            return
        self._validation_call_count += 1
        with self._charge_time("validation"):
            inputs = _select_sample_inputs(find_batch_tensors((call.args, call.kwargs)))
            if inputs and _share_first_parameter(call.module, self._get_model()):
                self._add_validation_call(inputs, validation.step_count, validation.loader_id)

    def on_loss_computed(self, call: LossCall) -> None:
        if self._latest_evaluated and call.is_validation:
            self._latest_evaluated.has_loss = True

    def on_suspend(self) -> None:
        self._fetch = None
        self._untracked_calls.stop()
        self._calls.stop()  # even if the model has been freed
        if self._get_model() is not None:
            self._stop_training_hashes()
        super().on_suspend()

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        return 0 if self._is_hashing_training else super().get_max_fast_path_steps(info)

    @contextmanager
    def _charge_time(self, budget_name: str) -> Iterator[None]:
        started_s = perf_counter()
        yield
        self._elapsed_s[budget_name] += perf_counter() - started_s

    def _stop_training_hashes(self) -> None:
        if self._is_hashing_training:
            self._is_hashing_training, self._call = False, None
            self._calls.stop()
            self._queue_comparison()

    def _record_training_call(self, model: nn.Module, named_inputs: dict[str, Tensor]) -> None:
        inputs = _select_sample_inputs(named_inputs)
        if not torch.is_grad_enabled() or not inputs or (self._validation and not model.training):
            return
        self._call_count += 1
        self._call = None
        if self._call_count > _MAX_BATCHES:
            self._stop_training_hashes()
        if self._call_count > _MAX_CALLS_PER_BATCH:
            return
        with self._charge_time("training"):
            copy = start_host_copy(subsample_batch(inputs, spread_rows=True), self.context.readback)
            self._call = TrainingCall(
                copy, inputs[0].shape, capture_stack(), self._get_last_input() is inputs[0]
            )
            if not self._backward_count and self._call_count == len(inputs) == 1 and self._fetch is None:
                self._training.hash_variables(inputs[0])
            self._get_last_input = weakref.ref(inputs[0])

    def _record_untracked_call(self, model: nn.Module, named_inputs: dict[str, Tensor]) -> None:
        """Hash an evaluation that calls no `eval()` and has no DataLoader, if its input's name reveals it."""
        self._untracked_calls.stop()
        inputs = _select_sample_inputs(named_inputs)
        latest = self.context.optimizers.latest
        if self._validation or torch.is_grad_enabled() or not (inputs and latest and self._training.samples):
            return
        if classify_tensor(inputs[0]) == "validation":
            self._add_validation_call(inputs, latest.step_count, None)
            self._queue_comparison()

    def _add_validation_call(self, inputs: list[Tensor], step: int, loader_id: int | None) -> None:
        loader = self._fetch.loader if self._fetch and loader_id is not None else None
        self._latest_evaluated = self._evaluated.add_call(
            inputs, step, loader_id, loader, self._validation_call_count
        )

    def _queue_comparison(self) -> None:
        """Compare the splits once all pending copies have been hashed."""
        self.analyze_copy(HostCopy([], list), lambda arrays: self._evaluated.compare_with(self._training))


def _select_sample_inputs(inputs: dict[str, Tensor]) -> list[Tensor]:
    """Return the inputs that identify a sample: no masks, labels or recurrent states."""
    return [
        tensor
        for name, tensor in inputs.items()
        if tensor.grad_fn is None and "mask" not in name and not name.startswith(("label", "target"))
    ]


def _share_first_parameter(model: nn.Module, other: nn.Module | None) -> bool:
    """Return whether two modules are the same model, or one of them wraps the other."""
    return other is not None and next(model.parameters(), model) is next(other.parameters(), other)
