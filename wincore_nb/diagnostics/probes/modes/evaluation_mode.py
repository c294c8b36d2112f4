"""Checks `eval_in_train_mode`: a model is evaluated while its dropout or batch norm still trains."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._torch import private_api
from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.call_observer import is_eager
from wincore_nb.diagnostics.probes.check_reporter import find_source
from wincore_nb.diagnostics.probes.data.fingerprints import hash_rows, subsample_batch
from wincore_nb.diagnostics.probes.data.host_copies import Array, HostCopyProbe, start_host_copy
from wincore_nb.diagnostics.probes.data.split_names import classify_tensor
from wincore_nb.diagnostics.probes.model_call_listener import ModelCallListener, find_batch_tensors
from wincore_nb.diagnostics.probes.modes.attention_dropout import (
    AttentionDropoutCandidate,
    find_attention_dropout,
)
from wincore_nb.diagnostics.probes.modes.mode_layers import (
    FunctionalDropoutListener,
    compute_optimized_fraction,
    count_mode_layers,
    get_optimized_ids,
    is_copy_of_model,
    is_recalibrating_batch_norm,
)
from wincore_nb.diagnostics.probes.observed_calls import ModelCall
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack, get_innermost_line
from wincore_nb.diagnostics.probes.provenance.mode_lines import find_mode_switch_line
from wincore_nb.diagnostics.probes.validation_tracker import ValidationPass

CODE = "eval_in_train_mode"
_MAX_EVALUATIONS = 8  # in each mode, of validation passes and of other passes without gradients
_MAX_OBSERVED_CALLS = 64  # per evaluation. More, with no loss and no DataLoader, are a rollout or sampling.
_MIN_REPLICAS = 4  # of each row within one batch, for Monte Carlo dropout


@dataclass(kw_only=True)
class _Evaluation:
    """Consecutive calls of one model between two backward passes.

    Attributes:
        validation: The validation pass that the calls belong to, if one was recognized.
        first_input: A weak reference to the first input tensor.
        has_repeated_input: Whether the first input recurred, as in Monte Carlo dropout.
        may_be_training_data: Whether nothing shows that its input is held out, and it is a copy of the
            trained model, such as a target network, or its input has the shape of a training mini-batch.
        is_training_mode: Whether the model itself was in training mode.
        dropout_source: The line that applied dropout to a model in eval mode.
    """

    model: weakref.ref[nn.Module]
    step: int
    stack: CallStack
    validation: ValidationPass | None
    is_training_mode: bool
    call_count: int = 0
    row_count: int = 0
    first_input: Callable[[], Tensor | None] = lambda: None
    first_hashes: Array | None = None
    may_be_training_data: bool = False
    has_repeated_input: bool = False
    dropout_source: SourceLine | None = None
    attention: AttentionDropoutCandidate | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


class EvaluationModeProbe(HostCopyProbe):
    """Follows the first evaluations of a trained model, and reports those that are not deterministic."""

    name = "evaluation mode"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._calls = ModelCallListener(self, self._record_call)
        self._dropout = FunctionalDropoutListener(self, self._record_dropout)
        self._validation: ValidationPass | None = None
        self._current: _Evaluation | None = None
        self._previous: _Evaluation | None = None
        self._unconfirmed: _Evaluation | None = None
        self._reported: _Evaluation | None = None
        self._evaluation_counts: Counter[tuple[bool, ...]] = Counter()  # by `_begin_evaluation`'s kind
        self._get_training_input: Callable[[], Tensor | None] | None = None
        self._mini_batch_shape: torch.Size | None = None
        self._has_fetched = False
        self._is_mid_step = False  # between a forward pass with gradients and its backward pass
        self._optimized_ids: set[int] = set()
        context.checks.report_skip(CODE, "No evaluation of a trained model was observed.")

    def on_suspend(self) -> None:
        super().on_suspend()
        self._end_evaluation()
        self._confirm_isolated_evaluation()

    def on_batch_fetched(self, batch: Any) -> None:
        self._has_fetched = True

    def on_before_forward(self, module: nn.Module) -> None:
        if torch.is_grad_enabled():
            self._is_mid_step = self._validation is None
        elif self._validation or not self._has_fetched:
            self._begin_evaluation(module)

    def on_model_returned(self, call: ModelCall) -> None:
        if call.is_validation and call.is_inspected:
            self._begin_evaluation(call.module)
        elif call.has_grad and not call.is_validation and self._mini_batch_shape is None:
            for tensor in list(find_batch_tensors((call.args, call.kwargs)).values())[:1]:
                if self._get_training_input and self._get_training_input() is not tensor:
                    self._mini_batch_shape = tensor.shape
                self._get_training_input = weakref.ref(tensor)

    def on_validation_begin(self, validation: ValidationPass) -> None:
        self._validation = validation
        if self._current and not self._current.validation:  # its loss call has revealed it
            self._current.validation = validation
        reported = self._reported and self._reported.validation
        is_repeated = reported and (reported.loader_id, reported.step_count) == (
            validation.loader_id,
            validation.step_count,
        )
        has_batch_norm = self._reported and self._reported.evidence.get("batch_norm_count")
        # Monte Carlo dropout over the whole loader
        if is_repeated and validation.loader_id is not None and not has_batch_norm:
            self.context.checks.retract_finding(CODE)

    def on_validation_end(self, validation: ValidationPass) -> None:
        self._validation, self._has_fetched = None, False
        self._end_evaluation()

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        self._has_fetched = self._is_mid_step = False
        if self._current:
            self._end_evaluation()
        elif self._unconfirmed and self.context.optimizers.latest_step_count > self._unconfirmed.step:
            self._confirm_isolated_evaluation()

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if not info.step_count:
            self._optimized_ids |= get_optimized_ids(optimizer)

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        return 0 if self._unconfirmed else super().get_max_fast_path_steps(info)

    def _begin_evaluation(self, model: nn.Module) -> None:
        is_validation, tracker = self._validation is not None, self.context.optimizers
        kind = is_validation, model.training, is_validation or tracker.is_trained(model)
        if self._reported or self._evaluation_counts[kind] >= _MAX_EVALUATIONS:
            return
        if self._current and not self._is_stage_in_training_mode(self._current, model):
            return
        if not tracker.latest or not is_eager(self.context.readback):
            return
        if not any(kind):
            return
        self._evaluation_counts[kind] += 1
        if not compute_optimized_fraction(model, self._optimized_ids):
            # An EMA or a reloaded checkpoint is validated. A copy that runs within a step is a teacher.
            trained_models = tracker.list_trained_modules()
            if self._is_mid_step or not any(is_copy_of_model(model, each) for each in trained_models):
                return
        if model.training and is_recalibrating_batch_norm(model):
            return
        self._current = _Evaluation(
            model=weakref.ref(model),
            step=self.context.optimizers.latest_step_count,
            stack=capture_stack(),
            validation=self._validation,
            is_training_mode=model.training,
            attention=None if model.training else find_attention_dropout(model),
        )
        self._calls.start(model)
        self._dropout.start()

    def _is_stage_in_training_mode(self, evaluation: _Evaluation, model: nn.Module) -> bool:
        """Return whether `model` is a trained stage of `evaluation`, such as a head, that eval() missed."""
        if not (model.training and evaluation.validation and evaluation.call_count == 1):
            return False
        if evaluation.is_training_mode or any(evaluation.evidence.values()) or self._is_mid_step:
            return False
        first_stage = evaluation.model()
        return (
            (first_stage is None or model not in first_stage.modules())
            and any(count_mode_layers(model, True, self._dropout.callers))
            and compute_optimized_fraction(model, self._optimized_ids) > 0
        )

    def _record_call(self, model: nn.Module, inputs: dict[str, Tensor]) -> None:
        if (evaluation := self._current) is None or (torch.is_grad_enabled() and not self._validation):
            return
        evaluation.call_count += 1
        if evaluation.call_count == 1 and evaluation.is_training_mode:
            evaluation.evidence = count_mode_layers(model, True, self._dropout.callers)._asdict()
        attention, evaluation.attention = evaluation.attention, None
        if attention and not evaluation.evidence and attention.has_drawn_random_numbers():
            evaluation.dropout_source, evaluation.evidence = attention.source, {"origin": "attention_dropout"}
        if (tensor := next(iter(inputs.values()), None)) is not None:
            if evaluation.call_count == 1:
                evaluation.first_input = weakref.ref(tensor)
                evaluation.row_count = len(tensor)
            if any(evaluation.evidence.values()) and not evaluation.has_repeated_input:
                self._inspect_input(evaluation, model, tensor)
        if evaluation.call_count > _MAX_OBSERVED_CALLS:
            self._calls.stop()
            self._dropout.stop()

    def _inspect_input(self, evaluation: _Evaluation, model: nn.Module, tensor: Tensor) -> None:
        """Look for signs that an evaluation with training behavior is deliberate."""
        if evaluation.call_count == 1 and evaluation.is_training_mode:
            is_copy = not (evaluation.validation or self.context.optimizers.is_trained(model))
            evaluation.may_be_training_data = (is_copy or tensor.shape == self._mini_batch_shape) and (
                classify_tensor(tensor) != "validation"
            )
        elif evaluation.call_count > 1 and evaluation.first_input() is tensor:
            evaluation.has_repeated_input = True
            return
        copy = start_host_copy(subsample_batch([tensor]), self.context.readback)
        self.analyze_copy(copy, partial(self._compare_input, evaluation))

    def _compare_input(self, evaluation: _Evaluation, fields: list[Array]) -> None:
        hashes = hash_rows(fields)
        if evaluation.first_hashes is None:
            evaluation.first_hashes = hashes
            counts = np.unique(hashes, return_counts=True)[1]
            is_repeated = bool(counts.max() == counts.min() >= _MIN_REPLICAS)
        else:
            is_repeated = np.array_equal(hashes, evaluation.first_hashes)
        evaluation.has_repeated_input |= is_repeated
        if is_repeated and not evaluation.evidence.get("batch_norm_count"):  # a GPU's copy may arrive late
            if self._reported is evaluation:
                self.context.checks.retract_finding(CODE)
            elif self._unconfirmed is evaluation:
                self._unconfirmed = None

    def _record_dropout(self, caller: nn.Module | None, is_active: bool) -> None:
        evaluation = self._current
        if not evaluation or not is_active or evaluation.call_count or evaluation.dropout_source:
            return
        if (model := evaluation.model()) is None or model.training:
            return
        # A submodule that was switched back to training mode is Monte Carlo dropout.
        if caller is None or not caller.training or caller not in model.modules():
            evaluation.dropout_source = find_source()
            is_layer = isinstance(caller, private_api.DropoutNd)
            evaluation.evidence = {"origin": "unregistered_dropout" if is_layer else "functional_dropout"}

    def _end_evaluation(self) -> None:
        self._calls.stop()
        self._dropout.stop()
        evaluation, self._current = self._current, None
        if evaluation is None or (evaluation.validation and evaluation.validation.is_training_data):
            return
        previous, self._previous, self._unconfirmed = self._previous, evaluation, None
        has_loader = evaluation.validation is not None and evaluation.validation.loader_id is not None
        if evaluation.may_be_training_data and not has_loader and evaluation.call_count == 1:
            return
        if evaluation.has_repeated_input:  # dropout is then deliberate, and batch norm is not
            is_harmful = evaluation.evidence.get("batch_norm_count") and evaluation.evidence["dropout_count"]
            evaluation.evidence = {**evaluation.evidence, "origin": "monte_carlo"} if is_harmful else {}
        if not any(evaluation.evidence.values()):
            if evaluation.validation:
                self.context.checks.report_pass(CODE, "Validation ran without training behavior left on.")
        elif evaluation.validation:
            self._report_evaluation(evaluation)
        elif evaluation.row_count > 1 and evaluation.call_count <= _MAX_OBSERVED_CALLS:
            # A pass in every step computes training targets, unless its input is always the same tensor.
            if previous is None or previous.step < evaluation.step - 1:
                self._unconfirmed = evaluation
            elif (tensor := evaluation.first_input()) is not None and previous.first_input() is tensor:
                self._report_evaluation(evaluation)
        if not evaluation.validation and any(
            self._evaluation_counts[False, True, is_trained] >= _MAX_EVALUATIONS
            for is_trained in (False, True)
        ):
            self._unconfirmed = None  # the next step's pass would not be observed

    def _confirm_isolated_evaluation(self) -> None:
        evaluation, self._unconfirmed = self._unconfirmed, None
        if evaluation:
            self._report_evaluation(evaluation)

    def _report_evaluation(self, evaluation: _Evaluation) -> None:
        tracker, model = self.context.optimizers, evaluation.model()
        has_loader = evaluation.validation is not None and evaluation.validation.loader_id is not None
        latest = tracker.latest
        if latest and latest.successor is not latest and not has_loader:
            return  # a GAN's generator is commonly sampled in training mode
        self._reported = evaluation
        self.context.checks.report_finding(
            CODE,
            evaluation.step,
            evaluation.dropout_source or get_innermost_line(evaluation.stack),
            created_at=find_mode_switch_line(evaluation.stack) if evaluation.is_training_mode else None,
            model="model" if model is None else tracker.get_model_label(model),
            **{"origin": "training_mode", **evaluation.evidence},
        )
