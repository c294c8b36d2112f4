"""One call of a model on a batch, whose micro-batches run during `backward`.

The call runs the first micro-batch and returns deferred outputs, which record the loss. If that is a function
of sums and means over samples, each micro-batch computes its share of these terms and is backpropagated at
once, with estimates for the terms' totals. The last pass has every true term, so it reveals a wrong estimate
or a function that is not linear, and the earlier micro-batches are then corrected.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from wincore_nb._torch.rng_state import preserve_rng_state, set_global_rng_state
from wincore_nb.diagnostics.probes.dispatch import hide_from_probes, mark_forward_pass
from wincore_nb.tune.memory.checkpointing import preserve_buffers
from wincore_nb.tune.memory.deferred_tensor import create_meta_tensor
from wincore_nb.tune.memory.loss_reductions import Denominator, estimate_total
from wincore_nb.tune.memory.loss_tape import (
    LossTape,
    OutputGetter,
    TapeValue,
    check_versions,
    list_output_indices,
    read_versions,
)
from wincore_nb.tune.memory.micro_batch_runner import MicroBatchResult, MicroBatchRunner, SplitModel
from wincore_nb.tune.memory.sample_loss import SampleLoss, analyze_loss

_MAX_GRADIENT_ERROR = 1e-4
type _PartGradients = dict[int, Tensor]  # of one micro-batch, by the index of a part


class SplitCall:
    """Implements `PendingForward` for the micro-batches of `runner`."""

    _sample_loss: SampleLoss

    def __init__(self, model: SplitModel, runner: MicroBatchRunner) -> None:
        self._model, self._runner = model, runner
        self._tensors = [*model.module.parameters(), *runner.arguments.tensors]
        self._versions = read_versions(self._tensors)
        self._held_indices: set[int] = set()  # of the outputs that the loop can still read
        self._whole_outputs: dict[int, Tensor] = {}  # by such an index

    def defer_outputs(self) -> Any:
        """Run the first micro-batch, and return outputs of the whole batch's shape."""
        __tracebackhide__ = True
        runner = self._runner
        runner.results = [first := runner.run_micro_batch(0)]
        layout, tape, outputs = runner.layout, LossTape(self), []
        for index, part in enumerate(first.parts[: layout.output_count]):
            meta = create_meta_tensor(part.shape, part.dtype, part.requires_grad)
            meta = layout.resize_output(index, meta, runner.counts[0], runner.arguments.batch_size)
            outputs.append(TapeValue(tape, meta, part.device, index).create_tensor())
        return layout.build_output(outputs)

    def compute_outputs(self) -> OutputGetter:
        __tracebackhide__ = True
        check_versions(self._tensors, self._versions)
        self._model.miss_count += 1
        return self._runner.compute_joined_outputs().__getitem__

    def run_backward(self, tensor: Tensor, loss: TapeValue, tape: LossTape) -> bool:
        __tracebackhide__ = True
        runner = self._runner
        sample_loss = analyze_loss(
            loss, runner.arguments.batch_size, runner.layout.list_batch_first_outputs()
        )
        if sample_loss is None:
            return False
        check_versions(self._tensors, self._versions)
        tape.forward = None  # an error below leaves partial gradients, so the call must not be finished again
        self._sample_loss, self._model.has_sample_loss, self._model.miss_count = sample_loss, True, 0
        held_indices = list_output_indices(tape.list_held_values(), sample_loss.reductions)
        self._held_indices = {index for index in held_indices if runner.results[0].parts[index].ndim}
        applied_gradients = self._run_remaining_micro_batches(loss)
        tape.resolve_held_values(self._get_output, self._join_reductions())
        error = self._compute_residuals(loss.get_value(), applied_gradients)
        torch.autograd.backward(tensor)  # observers recognize the very tensor that a GradScaler returned
        if not error.item() <= _MAX_GRADIENT_ERROR:  # it may be NaN
            self._correct_gradients(applied_gradients)
        return True

    def _run_remaining_micro_batches(self, loss: TapeValue) -> list[_PartGradients]:
        """Backpropagate every micro-batch but the last, and return the gradients of their terms."""
        __tracebackhide__ = True
        runner, result, reductions = self._runner, self._runner.results[0], self._sample_loss.reductions
        indices = {
            each
            for output in list_output_indices([loss], reductions)
            for each in runner.list_term_indices(output)
        }
        indices.update(range(len(result.parts), len(result.parts) + len(reductions)))
        with hide_from_probes():
            self._add_loss_terms(result)
        totals, applied_gradients = self._estimate_totals(), []
        for next_index in range(1, len(runner.counts)):
            self._release_outputs(result)
            applied_gradients.append(self._backpropagate_latest(loss, indices, totals))
            mark_forward_pass(self._model.module)
            runner.results.append(result := runner.run_micro_batch(next_index))
            with hide_from_probes() if next_index + 1 < len(runner.counts) else nullcontext():
                self._add_loss_terms(result)
        self._release_outputs(result)
        for index in set(result.denominators) - indices:
            result.parts[index] = _forbid_backward(result.parts[index], result.parts[index].requires_grad)
        return applied_gradients

    def _add_loss_terms(self, result: MicroBatchResult) -> None:
        def get_output(index: int) -> Tensor:
            return self._runner.layout.wrap_part(index, result.parts[index])

        result.add_terms(self._sample_loss.compute_terms(get_output, self._runner.get_samples(result.index)))

    def _estimate_totals(self) -> dict[int, Denominator]:
        """Return the `total` for `combine_terms` of each term, from the first micro-batch."""
        runner, first, known = self._runner, self._runner.results[0], self._sample_loss.totals
        totals = dict.fromkeys(first.denominators) | dict(enumerate(known, len(first.parts) - len(known)))
        return {
            index: estimate_total(first.get_term(index), runner.arguments, runner.counts[0])
            if total is None
            else total
            for index, total in totals.items()
        }

    def _release_outputs(self, result: MicroBatchResult) -> None:
        """Drop the outputs of a micro-batch, after copying those that the loop can still read."""
        layout, samples = self._runner.layout, self._runner.get_samples(result.index)
        batch_size = self._runner.arguments.batch_size
        for index in self._held_indices:
            part = result.parts[index]
            whole = layout.copy_part(index, part, self._whole_outputs.get(index), samples, batch_size)
            self._whole_outputs[index] = _forbid_backward(
                whole, part.requires_grad and samples.stop == batch_size
            )
        result.parts[: layout.output_count] = [torch.empty(0)] * layout.output_count

    def _get_output(self, index: int) -> Tensor:
        if index in self._whole_outputs:
            return self._runner.layout.wrap_part(index, self._whole_outputs[index])
        return self._runner.join_output(index)

    def _join_reductions(self, totals: dict[int, Denominator] | None = None) -> dict[TapeValue, Tensor]:
        first_index = len(self._runner.results[0].parts) - len(reductions := self._sample_loss.reductions)
        return {x: self._runner.join_term(index, totals) for index, x in enumerate(reductions, first_index)}

    def _backpropagate_latest(
        self, loss: TapeValue, indices: set[int], totals: dict[int, Denominator]
    ) -> _PartGradients:
        """Backpropagate the latest micro-batch, detach its terms, and return their gradients."""
        result = self._runner.results[-1]
        terms = {index: result.parts[index] for index in sorted(indices) if result.parts[index].requires_grad}
        result.parts = [x.detach().requires_grad_(index in terms) for index, x in enumerate(result.parts)]
        if not terms:  # the loss is differentiable only through another tensor
            return {}
        with hide_from_probes():
            value = loss.evaluate(
                partial(self._runner.join_output, totals=totals), self._join_reductions(totals)
            )
            gradients = torch.autograd.grad(value, [result.parts[x] for x in terms], materialize_grads=True)
        # An estimate may cause a NaN. A true one appears again in the last pass, and is applied then.
        gradients = tuple(each.nan_to_num(0, 0, 0) for each in gradients)
        _accumulate_gradients(list(terms.values()), list(gradients))
        return dict(zip(terms, gradients, strict=True))

    def _compute_residuals(self, loss: Tensor, applied_gradients: list[_PartGradients]) -> Tensor:
        """Replace each applied gradient with its residual, and return the largest relative error of a term.

        The `grad` of the terms would not do, since `scale_losses` scales every backward pass.
        """
        errors = [loss.new_zeros((), dtype=torch.float32)]
        for index in {index for each in applied_gradients for index in each}:
            pairs = [
                (x, y) for x, y in zip(applied_gradients, self._runner.results, strict=False) if index in x
            ]
            leaves = [result.parts[index] for _, result in pairs]
            with hide_from_probes():
                gradients = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
            for (applied, _), gradient in zip(pairs, gradients, strict=True):
                applied[index] = gradient - applied[index]
            error = _compute_norm(applied[index] for applied, _ in pairs)
            errors.append(torch.where(error == 0, 0, error / _compute_norm(gradients)).to(loss.device))
        return torch.stack(errors).max()

    def _correct_gradients(self, residuals: list[_PartGradients]) -> None:
        """Run each micro-batch again, since its terms turned out to have a different gradient."""
        with preserve_rng_state(), preserve_buffers(self._model.module), hide_from_probes():
            for index, gradients in enumerate(residuals):
                set_global_rng_state(self._runner.results[index].rng_state)
                self._add_loss_terms(result := self._runner.run_micro_batch(index))
                result.parts = [result.parts[each] for each in gradients]
                _accumulate_gradients(result.parts, list(gradients.values()))


class _ForbiddenBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            "backward() was called again for one call of a model, whose micro-batches split_batches has "
            "freed. Add the losses and call it once, or pass retain_graph=True to the earlier calls."
        )


def _forbid_backward(tensor: Tensor, requires_grad: bool) -> Tensor:
    """Return the values of `tensor`, through which a gradient would reach only some micro-batches."""
    return _ForbiddenBackward.apply(torch.empty(0, requires_grad=requires_grad), [tensor])  # type: ignore[no-any-return]


def _compute_norm(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([each.float().norm() for each in tensors]).norm()  # type: ignore[no-any-return]


def _accumulate_gradients(outputs: list[Tensor], gradients: list[Tensor]) -> None:
    """Backpropagate one micro-batch. A scalar is widened, or a watch would record it as the loss."""
    pairs = [
        (output.flatten().expand(2), gradient.flatten().expand(2) / 2)
        if output.numel() == 1
        else (output, gradient)
        for output, gradient in zip(outputs, gradients, strict=True)
    ]
    torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
