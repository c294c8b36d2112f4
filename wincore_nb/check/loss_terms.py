"""Finds the reductions that a loss is made of, and the weight of each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from wincore_nb._torch.function_overrides import complete_kwargs
from wincore_nb.check.loss_program import LossProgram
from wincore_nb.diagnostics.probes.forward_pass.loss_inputs import REGRESSION_LOSSES

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_REDUCTIONS = ("mean", "sum", "kl_div", *_CLASS_LOSSES, *_BINARY_LOSSES)
_MAX_DIVISOR_EPSILON = 0.01  # added to a count, against a division by zero


@dataclass
class LossTerm:
    """A scalar that a built-in loss, `mean` or `sum` computed.

    Attributes:
        name: The function's name.
        value: The scalar.
        is_mean: Whether it is a mean, as opposed to a sum.
        element_count: The number of reduced elements, without ignored labels.
        class_count: For a classification loss, the number of classes.
        can_reach_zero: Whether it is a built-in loss with targets that a model can match exactly.
        weight: The derivative of the loss with respect to the scalar.
    """

    name: str
    value: float
    is_mean: bool
    element_count: int
    class_count: int | None
    can_reach_zero: bool
    weight: float = 0.0

    @property
    def element_weight(self) -> float:
        """The derivative of the loss with respect to one element's loss."""
        return self.weight / max(1, self.element_count) if self.is_mean else self.weight


def measure_loss_terms(program: LossProgram, scale: float = 1.0) -> list[LossTerm]:
    """Replay `program` and the backward pass of `scale` times its loss, and return its terms in order."""
    with _TermCollector() as collector:
        loss = program.compute_loss()
    (scale * loss).backward()
    return [term for term in collector.terms if term.weight]


def _can_reach_zero(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _CLASS_LOSSES:
        is_contrastive = args[0].ndim == 2 and 0 <= len(args[0]) - args[0].size(1) <= 1  # a class per sample
        return not (is_contrastive or args[1].is_floating_point() or kwargs.get("label_smoothing"))
    if name in _BINARY_LOSSES:
        return not (args[1] * (1 - args[1])).any()
    return name in REGRESSION_LOSSES


class _Sum(NamedTuple):
    """A term that a later division may turn into a mean. `hook` measures its weight at `result`."""

    term: LossTerm
    summands: Tensor
    result: Tensor
    hook: RemovableHandle


def _track_weight(term: LossTerm, result: Tensor) -> RemovableHandle:
    hook: RemovableHandle = result.register_hook(lambda gradient: setattr(term, "weight", gradient.item()))
    return hook


def _convert_to_mean(summed: _Sum, divisor: Tensor | float, quotient: Tensor) -> None:
    """Make the term a mean if `divisor` counts its elements, as in `(losses * mask).sum() / mask.sum()`."""
    term, summands = summed.term, summed.summands
    if not (isinstance(divisor, Tensor) or term.class_count or summands.ndim == 1):
        return  # a constant may be the full batch's size, and equal the element count by coincidence
    divisor_value = divisor.item() if isinstance(divisor, Tensor) else divisor
    count = int(summands.count_nonzero()) if term.name == "sum" else term.element_count
    if not term.is_mean and abs(divisor_value - count) <= _MAX_DIVISOR_EPSILON:
        term.is_mean, term.element_count, term.value = True, count, quotient.item()
        summed.hook.remove()
        _track_weight(term, quotient)


class _TermCollector(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.terms: list[LossTerm] = []
        self._sums: dict[int, _Sum] = {}  # by the id of the result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = complete_kwargs(func, kwargs)
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        is_divided_sum = "div" in name and len(args) == 2 and id(args[0]) in self._sums
        if is_divided_sum and result.ndim == 0 and result.requires_grad:
            _convert_to_mean(self._sums[id(args[0])], args[1], result)
        is_reduction = name in _REDUCTIONS or name.endswith("_loss")
        if not (is_reduction and args and isinstance(result, Tensor) and result.requires_grad):
            return result
        if result.ndim == 0 and (args[0].ndim or name not in ("mean", "sum")):
            element_count, class_count = args[0].numel(), 2 if name in _BINARY_LOSSES else None
            if name in _CLASS_LOSSES:
                class_count = args[0].size(min(1, args[0].ndim - 1))
                is_scored = args[1] != kwargs.get("ignore_index", -100)
                element_count = (
                    element_count // class_count if args[1].is_floating_point() else int(is_scored.sum())
                )
            is_mean = kwargs.get("reduction", name) != "sum"
            self.terms.append(
                term := LossTerm(
                    name,
                    result.item(),
                    is_mean,
                    element_count,
                    class_count,
                    _can_reach_zero(name, args, kwargs),
                )
            )
            hook = _track_weight(term, result)
            if not is_mean:
                self._sums[id(result)] = _Sum(term, args[0], result, hook)
        return result
