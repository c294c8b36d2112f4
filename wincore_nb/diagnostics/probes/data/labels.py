"""Copies the targets of built-in losses, which `LabelHistory` checks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from wincore_nb._utils.integers import ceil_div
from wincore_nb.diagnostics.probes.data.host_copies import HostCopy, HostCopyProbe, start_host_copy
from wincore_nb.diagnostics.probes.data.label_history import MIN_BATCHES, LabelHistory, LossTarget
from wincore_nb.diagnostics.probes.data.label_inputs import MAX_ELEMENTS, LabelInputs, hides_embedded_tokens
from wincore_nb.diagnostics.probes.data.loader_details import LoaderDetails, describe_fetched_loader
from wincore_nb.diagnostics.probes.forward_pass.loss_inputs import CLASS_LOSSES, REGRESSION_LOSSES
from wincore_nb.diagnostics.probes.model_call_listener import find_batch_tensors, is_batch_tensor
from wincore_nb.diagnostics.probes.observed_calls import LossCall, ModelCall
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.sample_flow import BatchUse

_BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")

_MAX_BATCHES = 160
_MAX_INPUT_COMPARISONS = 3

# Autograd nodes between a layer and a loss, and the nodes of layers.
_TRANSPARENT_NODES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Slice", "Select"),
    *("Clone", "ToCopy", "Softmax", "LogSoftmax", "Sigmoid", "Relu", "Tanh", "Upsample", "Mean", "_DDPSink"),
)
_LAYER_NODES = ("Addmm", "AddBackward", "MmBackward", "Convolution", "Linear", "CompiledFunction")
_MAX_NODE_DEPTH = 8


class LabelProbe(HostCopyProbe):
    """Collects the targets of the inspected steps."""

    name = "labels"
    needs_only_inspected_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        # Since the last backward pass:
        self._targets: list[LossTarget] = []
        self._inputs = LabelInputs(context.readback)
        self._is_head_frozen = self._has_scalar_head = False  # of the latest linear layer
        self._loader: LoaderDetails | None = None
        self._batch_has_targets = False

        self._batch_count = 0
        self._history = LabelHistory(context)

    def on_batch_fetched(self, batch: Any) -> None:
        if self._is_collecting():
            self._loader = describe_fetched_loader()
            self._batch_has_targets = len(find_batch_tensors(batch)) > 1

    def on_validation_end(self, validation: Any) -> None:
        if not validation.is_training_data:
            self._loader = None

    def on_layer_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(module, nn.Linear):
            self._is_head_frozen = not any(p.requires_grad for p in module.parameters())
            self._has_scalar_head = module.out_features == 1
        elif isinstance(module, nn.Embedding) and self._is_comparing_inputs():
            self._inputs.record_embedding_call(module, args)

    def on_model_returned(self, call: ModelCall) -> None:
        if not call.is_validation and call.has_grad and self._is_comparing_inputs():
            self._inputs.record_model_call(call)
            self._history.model_use = self._history.model_use or self._describe_call()

    def on_loss_computed(self, call: LossCall) -> None:
        target = call.target
        if call.is_validation or not call.result.requires_grad or not self._is_collecting():
            return
        if target is None or not is_batch_tensor(target) or target.requires_grad:
            return
        is_multiclass = call.name in CLASS_LOSSES and not target.is_floating_point()
        is_regression = call.name in REGRESSION_LOSSES
        identity = target.data_ptr(), target.numel()
        if not (is_multiclass or is_regression or call.name in _BINARY_LOSSES) or any(
            other.identity == identity for other in self._targets
        ):
            return
        is_view = target._base is not None and target._base.numel() > target.numel()
        class_count = call.prediction.shape[:2][-1] if is_multiclass else None
        # A ranking loss has its positive candidate at a fixed index. A frozen model scores a learned input.
        is_ranking = self._has_scalar_head and (class_count or 0) > 1
        is_data = (
            _is_layer_output(call.prediction)
            and not (is_ranking or self._is_head_frozen)
            and (not is_regression or is_view or bool(self._loader and self._batch_has_targets))
        )
        may_copy_input = self._is_comparing_inputs() and not (
            is_multiclass and hides_embedded_tokens(call.prediction)
        )
        if is_data:
            self._history.search_dataset(target, self._loader)
        labels = target.reshape(-1)[:: ceil_div(target.numel(), MAX_ELEMENTS)]
        self._targets.append(
            LossTarget(
                copy=start_host_copy([labels], self.context.readback),
                identity=identity,
                use=self._describe_call(),
                ignore_index=call.options.get("ignore_index"),
                is_multiclass=is_multiclass,
                is_binary=not is_multiclass or call.prediction.shape[1:2] == (2,),
                is_categorical=not is_regression and target.numel() == len(target),
                is_data=is_data,
                is_view=is_view,
                class_count=class_count,
                may_copy_input=may_copy_input,
            )
        )

    def on_before_backward(self, losses: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        targets, inputs, loader = self._targets, self._inputs, self._loader
        self._reset_batch()
        if not targets:
            return
        self._batch_count += 1
        self._history.record_loss_calls(targets, loader)
        input_copy = inputs.select_copy(targets[0].class_count) if targets[0].may_copy_input else None
        copies = [targets[0].copy, *filter(None, [input_copy])]
        copy = HostCopy(
            [event for each in copies for event in each.events],
            lambda: [array for each in copies for array in each.read()],
        )
        self.analyze_copy(copy, partial(self._history.add_batch, targets[0], self.context.inspection.step))

    def on_suspend(self) -> None:
        super().on_suspend()
        self._reset_batch()
        if 1 < self._batch_count < MIN_BATCHES:
            self._history.check_sequence()

    def _reset_batch(self) -> None:
        self._targets, self._inputs, self._loader = [], LabelInputs(self.context.readback), None
        self._is_head_frozen = self._has_scalar_head = False

    def _describe_call(self) -> BatchUse:
        return BatchUse(capture_stack(), self._loader.stacks if self._loader else None)

    def _is_comparing_inputs(self) -> bool:
        return self._batch_count < _MAX_INPUT_COMPARISONS

    def _is_collecting(self) -> bool:
        return self.context.inspection.is_step_inspected and self._batch_count < _MAX_BATCHES


def _is_layer_output(prediction: Tensor) -> bool:
    """Return whether `prediction` comes from a layer. A contrastive loss builds its logits differently."""
    node: Any = prediction.grad_fn
    for _ in range(_MAX_NODE_DEPTH):
        if not type(node).__name__.startswith(_TRANSPARENT_NODES):
            break
        node = node.next_functions[0][0]
    return type(node).__name__.startswith(_LAYER_NODES)
