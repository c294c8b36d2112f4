"""Computes `val_loss` from the losses that the user's validation loop computes."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from inspect import CO_GENERATOR, CO_OPTIMIZED
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wincore_nb._torch.compiled_calls import find_compile_wrapper_code, read_compiled_call
from wincore_nb._torch.tensor_tree import iter_leaves_with_paths
from wincore_nb._utils.frame_variables import read_frame_variable
from wincore_nb._utils.user_code import is_user_file
from wincore_nb.diagnostics.probes.call_observer import is_eager
from wincore_nb.diagnostics.probes.data.split_names import classify_tensor
from wincore_nb.diagnostics.probes.forward_tracker import get_call_arguments
from wincore_nb.diagnostics.probes.listening_probe import ListeningProbe
from wincore_nb.diagnostics.probes.loaders import get_fetched_iterator, get_loader_id, infer_batch_size
from wincore_nb.diagnostics.probes.model_call_listener import is_batch_tensor
from wincore_nb.diagnostics.probes.observed_calls import LossCall, ModelCall
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack, capture_stack, list_user_frames
from wincore_nb.diagnostics.probes.validation.criterion import (
    MODEL_LOSS,
    Criterion,
    CriterionKey,
    find_criteria,
    get_model_loss,
    is_scalar,
    tag_result,
)
from wincore_nb.diagnostics.probes.validation.evaluation_sites import EvaluationSites
from wincore_nb.diagnostics.probes.validation.inline_listener import InlineLossListener
from wincore_nb.diagnostics.probes.validation.input_fingerprints import InputFingerprints
from wincore_nb.diagnostics.probes.validation.loader_samples import count_first_batch
from wincore_nb.diagnostics.probes.validation.loss_expressions import list_called_functions
from wincore_nb.diagnostics.probes.validation.loss_factors import LossFactors
from wincore_nb.diagnostics.probes.validation.pass_losses import FIRST_BATCH_MISSED, PassLosses
from wincore_nb.diagnostics.probes.validation.pass_results import PassResults
from wincore_nb.diagnostics.probes.validation.tensor_splits import TensorSplits
from wincore_nb.diagnostics.probes.validation.validation_sets import EvaluatedSetIndex
from wincore_nb.diagnostics.probes.validation_tracker import ValidationPass

_UNTRAINED_MODEL = "without a DataLoader, only the validation of the trained model itself is observed"
_MAX_FUNCTIONS = 8
_MAX_CRITERION_FRAMES = 2  # of the user's, above a built-in loss
_TAGGED_CALL_STEPS = 3  # in which the result of each compiled or called function is tagged


class ValidationLossProbe(ListeningProbe):
    """Learns the criterion in the inspected steps, and averages its results over each validation pass."""

    name = "validation loss"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._criteria: dict[CriterionKey, Criterion] = {}
        self._inline = InlineLossListener(self)
        self._called_functions: list[CodeType] | None = None  # those that may return a hand-written loss
        self._compiled_functions: set[CodeType] = set()
        self._listened_codes: set[CodeType] = set()  # those with a listener for their return
        self._splits, self._factors = TensorSplits(), LossFactors()
        self._sets = EvaluatedSetIndex(context.readback)
        self._inputs = InputFingerprints(context.readback)
        self._loader_id: int | None = None  # of the latest pass over any DataLoader
        self._first_batch_size: int | None = None  # of that pass
        self._pass: PassLosses | None = None
        self._is_compiled_pass = False  # whether the model is called only inside a compiled function
        self._pass_stack: CallStack = ()  # at the start of the latest pass whose inputs may be hashed
        self._results = PassResults(context, self._sets)
        self._untrained_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those already examined
        self._is_suspended = False

    def on_resume(self) -> None:
        self._is_suspended = False
        self._listen_to_compiled_calls()

    def remove_listeners(self) -> None:
        super().remove_listeners()
        self._listened_codes.clear()
        self._inline.listened_codes.clear()

    def on_suspend(self) -> None:
        super().on_suspend()
        self._is_suspended = True
        self._end_compiled_pass()
        self._results.record_passes(is_final=True)

    def on_batch_fetched(self, batch: Any) -> None:
        iterator = get_fetched_iterator()
        if iterator._num_yielded == 1:
            self._end_compiled_pass()
            self._loader_id = get_loader_id(iterator)
            self._first_batch_size = count_first_batch(iterator)
            self._sets.add_first_batch(self._loader_id, batch)
            if not self._compiled_functions.isdisjoint(self._criteria):
                self._listen_to_compiled_calls()
            return
        if self._sets.recording_loaders:
            self._sets.add_batch(batch)
        if self._pass:
            self._pass.add_fetch()

    def on_before_forward(self, module: nn.Module) -> None:
        """Observe a call without gradients that has begun no pass."""
        optimizers = self.context.optimizers
        if (
            self._pass
            or torch.is_grad_enabled()
            or not optimizers.latest
            or not is_eager(self.context.readback)
        ):
            return
        if optimizers.is_trained(module):
            if (
                self._inputs.needs_unclassified_calls
                and (inputs := _find_tensor(get_call_arguments())) is not None
            ):
                self._inputs.add_unclassified_call(optimizers.latest_step_count, inputs)
        elif module not in self._untrained_models:  # such as an EMA copy
            self._untrained_models.add(module)
            if _is_named_for_validation(_find_tensor(get_call_arguments())):
                self._results.add_failure(_UNTRAINED_MODEL)

    def on_loss_computed(self, call: LossCall) -> None:
        reduction = str(call.options.get("reduction", "mean"))
        data = call.prediction if call.target is None else call.target
        if call.is_validation:
            if self._pass:
                self._pass.add_builtin_loss(call, reduction, data)
        elif call.result.requires_grad:
            tag_result(call.result, call.name, reduction)
            self._factors.add_training_call(capture_stack())
            self._splits.training_batches.add_batch(data)
            self._inputs.add_training_prediction(self.context.inspection.step, call.prediction)
            if self.context.inspection.step == 1 and _is_named_for_validation(data):
                self._results.add_failure(FIRST_BATCH_MISSED)  # later ones would be on the fast path
            for code in islice(_iter_user_codes(), _MAX_CRITERION_FRAMES):  # they may add other terms to it
                if code.co_flags & CO_OPTIMIZED and not code.co_flags & CO_GENERATOR:
                    self._listen_to_function(code)

    def on_layer_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Treat a module of the user's or a library's that returns a scalar as a possible criterion."""
        if not is_scalar(output) or type(module).__module__.startswith("torch."):
            return
        if code := getattr(type(module).forward, "__code__", None):
            tag_result(output, code)

    def on_model_returned(self, call: ModelCall) -> None:
        loss = get_model_loss(call.output)
        inputs = _find_tensor((call.args, call.kwargs))
        if not call.is_validation:
            if loss is not None and loss.requires_grad:
                tag_result(loss, MODEL_LOSS)
            if call.has_grad and inputs is not None:
                self._splits.training_batches.add_batch(inputs)
                self._inputs.add_training_call(self.context.inspection.step, inputs, call.output)
        elif losses := self._pass:
            losses.add_model_tensors(call.module, inputs, call.output)
            if loss is not None:
                losses.add_model_loss(loss, inputs)
            losses.add_model_call(losses.count_samples((call.args, call.kwargs), inputs), inputs)
            losses.is_incomplete |= losses.validation.has_grad and call.module.training
            if not self.context.optimizers.is_trained(call.module):
                losses.untrained_model = weakref.ref(call.module)

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        if self.context.inspection.is_step_inspected:
            for root in roots:
                if root.grad_fn and root.numel() == 1:
                    self._add_criteria(root, losses[0] if len(losses) == len(roots) == 1 else root)
        if self._is_compiled_pass:
            self._end_compiled_pass()
        if self._results.pending:
            self._results.record_passes(is_final=False)

    def _add_criteria(self, root: Tensor, loss: Tensor) -> None:
        """Learn the criteria of `root`, which is `loss` times a `GradScaler`'s factor."""
        criteria = find_criteria(root)
        self._splits.training_stack = capture_stack()
        self._factors.learn_training_loss(loss, self._splits.training_stack)
        self._criteria.update((each.key, each) for each in criteria)
        self._inline.learn_training_loss(loss, criteria)
        if self._called_functions is None and all(each.is_inline for each in criteria):
            frames = list_user_frames()[:_MAX_CRITERION_FRAMES]
            self._called_functions = [code for frame in frames for code in list_called_functions(frame)]

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if self._listened_codes or self._inline.listened_codes:  # so that other steps pay nothing for them
            self.remove_listeners()
        if info.step_count < _TAGGED_CALL_STEPS - 1:
            self._listen_to_compiled_calls()
            for code in self._called_functions or ():
                self._listen_to_function(code)
        if not info.step_count:
            self._results.begin_model(optimizer)
            self._inputs.begin_model()

    def on_validation_begin(self, validation: ValidationPass) -> None:
        self._end_compiled_pass()
        if not (latest := self.context.optimizers.latest):  # the criterion is unknown before training
            return
        self._factors.accumulation_count = latest.backward_count
        self._pass = losses = self._create_pass(validation)
        for key in self._criteria:
            if key in self._compiled_functions:
                self._listen_to_compiled_calls()
            if isinstance(key, CodeType):
                self._listen_to_function(key)
        if not validation.is_training_data:
            losses.inline_losses = self._inline.begin_pass(has_loader=validation.loader_id is not None)

    def _create_pass(self, validation: ValidationPass) -> PassLosses:
        training = self.context.get_training_pass()
        evaluated = self._sets.describe_pass(validation, training.loader_id if training else None)
        position = self.context.host.metrics.get_position()
        losses = PassLosses(validation, position, evaluated, self._criteria, self._factors)
        losses.first_batch_size = None if validation.loader_id is None else self._first_batch_size
        if validation.loader_id is None or (training is None and evaluated.is_unidentified):
            losses.fingerprints = self._inputs
            self._pass_stack = capture_stack()
            self._inputs.begin_pass(self._pass_stack, validation.step_count)
        if validation.loader_id is None:
            losses.sites = EvaluationSites(self._splits, self._inputs, validation.is_inspected)
        elif evaluated.is_unidentified and not validation.is_training_data:
            losses.result_split = self._splits.name_result(capture_stack())
        return losses

    def on_validation_end(self, validation: ValidationPass) -> None:
        losses, self._pass, self._is_compiled_pass = self._pass, None, False
        self._inline.losses = None
        if losses is None or validation.is_training_data:
            return
        losses.assign_loader_inputs(self._pass_stack)
        self._results.add_pass(losses)
        if self._is_suspended:
            self._results.record_passes(is_final=True)

    def _listen_to_function(self, code: CodeType) -> None:
        if code not in self._listened_codes and len(self._listened_codes) < _MAX_FUNCTIONS:
            self._listened_codes.add(code)
            self.add_listener([code], self._record_function_return)

    def _record_function_return(self, frame: FrameType, result: Any) -> None:
        if (loss := self._select_loss(result)) is None:
            return
        code = frame.f_code
        if self._pass is None:
            tag_result(loss, code)
        elif code in self._criteria:
            arguments = [read_frame_variable(frame, name) for name in code.co_varnames[: code.co_argcount]]
            self._pass.add_function_loss(code, loss, _select_batch_tensors(arguments))

    def _select_loss(self, result: Any) -> Tensor | None:
        """Return the scalar that a function has returned, unless it is being captured or traced."""
        loss = result.get("loss") if type(result) is dict else result
        if type(result) is tuple:
            loss = next(filter(is_scalar, result), None)
        is_real = is_scalar(loss) and not (
            self.context.readback.capture_count or torch.compiler.is_compiling()
        )
        return loss if is_real else None

    def _listen_to_compiled_calls(self) -> None:
        if (code := find_compile_wrapper_code()) and code not in self._listened_codes:
            self._listened_codes.add(code)
            self.add_listener([code], self._record_compiled_return)

    def _record_compiled_return(self, frame: FrameType, result: Any) -> None:
        if (loss := self._select_loss(result)) is None or not (call := read_compiled_call(frame)):
            return
        code, arguments = call
        if self._pass is None and loss.requires_grad:
            # The graph of compiled code does not reveal whether the loss is a sum over the batch.
            if "sum" not in code.co_consts and len(self._compiled_functions) < _MAX_FUNCTIONS:
                self._compiled_functions.add(code)
                tag_result(loss, code)
            return
        if self._pass is None and code in self._criteria:
            self._begin_compiled_pass()
        if losses := self._pass:
            if self._is_compiled_pass:
                losses.add_model_call(infer_batch_size(arguments), None)
            losses.add_function_loss(code, loss, _select_batch_tensors(arguments))

    def _begin_compiled_pass(self) -> None:
        training = self.context.get_training_pass()
        latest = self.context.optimizers.latest
        if latest and training and self._loader_id != training.loader_id:
            validation = ValidationPass(
                step_count=latest.step_count,
                loader_id=self._loader_id,
                has_grad=False,
                is_inspected=False,
                is_training_data=False,
            )
            self._pass = self._create_pass(validation)
            self._is_compiled_pass = True

    def _end_compiled_pass(self) -> None:
        if self._is_compiled_pass and self._pass:
            self.on_validation_end(self._pass.validation)


def _iter_user_codes() -> Iterator[CodeType]:
    """Yield the code of each of the user's frames on this stack, innermost first."""
    return (
        frame.f_code for frame, _ in walk_stack(sys._getframe()) if is_user_file(frame.f_code.co_filename)
    )


def _is_named_for_validation(tensor: Tensor | None) -> bool:
    return is_batch_tensor(tensor) and classify_tensor(tensor) == "validation"


def _select_batch_tensors(arguments: Sequence[Any]) -> list[Tensor]:
    return [each for each in arguments if isinstance(each, Tensor) and each.ndim]


def _find_tensor(arguments: Any) -> Tensor | None:
    return next((tensor for _, tensor in iter_leaves_with_paths(arguments, max_depth=4)), None)
