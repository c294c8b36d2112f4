"""Runs a model on the micro-batches of one call, and joins their outputs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wincore_nb._torch.rng_state import get_global_rng_state
from wincore_nb.diagnostics.probes.dispatch import hide_from_probes
from wincore_nb.tune.memory.batch_splitting import BatchArguments, OutputLayout, list_output_parts
from wincore_nb.tune.memory.checkpointing import preserve_buffers
from wincore_nb.tune.memory.chunked_loss import defer_small_logits
from wincore_nb.tune.memory.deferred_tensor import GradientContext
from wincore_nb.tune.memory.loss_reductions import (
    IGNORE_INDEX,
    Denominator,
    MicroBatchTerm,
    combine_terms,
)
from wincore_nb.tune.memory.scalar_formula import FormulaRecorder, ScalarFormula, ScalarRule

_LOSS_ADVICE = "Return the predictions, and compute the loss outside the model."


class LossWeightingError(RuntimeError):
    """The loss inside a model cannot be derived from those of its micro-batches."""


@dataclass
class SplitModel:
    """A model that runs on micro-batches, and what its calls have shown.

    Attributes:
        forward: Its original `forward`.
        miss_count: The number of consecutive calls whose outputs the loss needed whole.
        is_running: Whether a micro-batch is being computed, which may be after the model's call returned.
        has_sample_loss: Whether a loss has been computed for one micro-batch at a time.
    """

    module: nn.Module
    forward: Callable[..., Any]
    miss_count: int = 0
    is_running: bool = False
    has_sample_loss: bool = False


class SplitSettings(NamedTuple):
    """What is known about a model's outputs.

    Attributes:
        rule: How to interpret the scalars.
        allows_opaque_terms: Whether a scalar that compiled code computes may be a mean over samples.
        has_scalars: Whether some output may be a scalar.
        has_only_scalars: Whether every output is known to be one.
    """

    rule: ScalarRule = ScalarRule.COUNTED_DIVISORS
    allows_opaque_terms: bool = True
    has_scalars: bool = True
    has_only_scalars: bool = False


@dataclass
class MicroBatchResult:
    """The result of the micro-batch at `index`.

    Attributes:
        parts: The model's outputs, the terms of its scalar outputs, and then those of the loss.
        denominators: The denominator of each term, by its index in `parts`.
        rng_state: The state of the global generators before the forward pass.
        samples: The output, if it is a list of samples.
    """

    index: int
    parts: list[Tensor]
    denominators: dict[int, Denominator]
    rng_state: dict[str, Any]
    samples: list[Any] = field(default_factory=list)

    def add_terms(self, terms: list[MicroBatchTerm]) -> None:
        for each in terms:
            self.denominators[len(self.parts)] = each.denominator
            self.parts.append(each.value)

    def get_term(self, part_index: int) -> MicroBatchTerm:
        return MicroBatchTerm(self.parts[part_index], self.denominators[part_index])


class MicroBatchRunner:
    """Runs `model` on `size` samples of `arguments` at a time.

    Attributes:
        counts: The number of samples in each micro-batch.
        results: The results that are joined, in order.
        layout: The structure of the output, once a micro-batch has run.
        has_variable_count: Whether that attribute of a `FormulaRecorder` has been true.
    """

    layout: OutputLayout
    _formula: ScalarFormula

    def __init__(
        self, model: SplitModel, arguments: BatchArguments, size: int, settings: SplitSettings
    ) -> None:
        self.arguments = arguments
        self.counts = [min(size, arguments.batch_size - x) for x in range(0, arguments.batch_size, size)]
        self.results: list[MicroBatchResult] = []
        self._model, self._settings = model, settings
        self._anchor = next(model.module.parameters(), (*arguments.tensors, torch.empty(0))[0])
        self._context = GradientContext.read_current(self._anchor.device)
        self._has_run = self.has_variable_count = False

    def get_samples(self, index: int) -> range:
        """Return the indices of the samples in a micro-batch."""
        return range(start := index * self.counts[0], start + self.counts[index])

    def compute_output(self) -> Any:
        """Return the model's output for the whole batch, with an ordinary autograd graph."""
        __tracebackhide__ = True
        outputs = self.compute_joined_outputs()
        return outputs if self.layout.is_sample_list else self.layout.build_output(outputs)

    def compute_joined_outputs(self) -> list[Any]:
        """Return that output's tensors or samples. All but the last micro-batch are checkpointed."""
        __tracebackhide__ = True
        self.results = []
        for index in range(len(self.counts)):
            is_checkpointed = self._context.is_grad_enabled and index < len(self.counts) - 1
            self.results.append(self.run_micro_batch(index, is_checkpointed))
        try:
            if self.layout.is_sample_list:
                return [each for result in self.results for each in result.samples]
            with self._context._replace(autocast_dtype=None).restore_modes():
                return [self.join_output(index) for index in range(self.layout.output_count)]
        finally:
            self.results = []  # the checkpoints keep this runner alive

    def run_micro_batch(self, index: int, is_checkpointed: bool = False) -> MicroBatchResult:
        """Run the model on one micro-batch.

        Raises:
            LossWeightingError: It computes its scalar outputs in another way than for the first one.
        """
        __tracebackhide__ = True
        model, rng_state, count = self._model, get_global_rng_state(), self.counts[index]
        selected = self.arguments.select_arguments(self.get_samples(index).start, count)

        def run_model(_: Tensor) -> tuple[Any, FormulaRecorder]:
            __tracebackhide__ = True
            recorder = FormulaRecorder(selected.list_batched_tensors(), count, self._settings.rule)
            model.is_running = True
            try:
                with defer_small_logits(), recorder if self._settings.has_scalars else nullcontext():
                    return model.forward(*selected.args, **selected.kwargs), recorder
            finally:
                model.is_running = False

        def create_contexts() -> tuple[Any, Any]:
            return nullcontext(), preserve_buffers(model.module)

        # A watch would take the layers of a later micro-batch for models of their own.
        with self._context.restore_modes(), hide_from_probes() if self._has_run else nullcontext():
            if is_checkpointed:  # a checkpoint saves the RNG state of its argument's device
                output, recorder = checkpoint(
                    run_model, self._anchor, use_reentrant=False, context_fn=create_contexts
                )
            else:
                output, recorder = run_model(self._anchor)
            if not self._has_run:
                self.layout = OutputLayout(output, count, self.arguments.dim)
            result = MicroBatchResult(index, list_output_parts(output), {}, rng_state)
            result.samples = output if self.layout.is_sample_list else []
            result.add_terms(self._record_formula(recorder, result.parts))
        self._has_run = True
        return result

    def _record_formula(self, recorder: FormulaRecorder, outputs: list[Tensor]) -> list[MicroBatchTerm]:
        formula, terms = recorder.build_formula([] if self.layout.is_sample_list else outputs)
        self.has_variable_count |= recorder.has_variable_count
        if not self._has_run:
            self._formula = formula
            if recorder.has_opaque_term and not self._may_have_equal_weights():
                raise LossWeightingError(
                    "split_batches cannot weight the model's loss: compiled or custom code reduces it, and "
                    f"it is not a plain mean over samples, or some labels are ignored. {_LOSS_ADVICE}"
                )
        elif formula.signature != self._formula.signature:
            raise LossWeightingError(
                "split_batches cannot weight the model's loss, because its formula differs from one "
                f"micro-batch to another, as it does after a branch on the data. {_LOSS_ADVICE}"
            )
        return terms

    def _may_have_equal_weights(self) -> bool:
        labels = (each for each in self.arguments.list_batched_tensors() if each.dtype == torch.int64)
        return self._settings.allows_opaque_terms and not any((x == IGNORE_INDEX).any() for x in labels)

    def list_term_indices(self, output_index: int) -> list[int]:
        """Return the indices of the parts from which a scalar output is computed."""
        return [self.layout.output_count + each for each in self._formula.list_term_indices(output_index)]

    def join_term(self, part_index: int, totals: dict[int, Denominator] | None = None) -> Tensor:
        return combine_terms(
            [each.get_term(part_index) for each in self.results], (totals or {}).get(part_index)
        )

    def join_output(self, index: int, totals: dict[int, Denominator] | None = None) -> Tensor:
        """Return an output for the whole batch. `totals` is needed until every micro-batch has run."""
        if self._formula.has_output(index):
            return self._formula.compute_output(
                index, lambda x: self.join_term(self.layout.output_count + x, totals)
            )
        return self.layout.join_parts(index, [each.parts[index] for each in self.results])
