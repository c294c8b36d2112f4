"""Finds the loss of a uniform prediction, for a built-in cross-entropy or one that is written by hand."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.check.loss_program import LossProgram
from wincore_nb.check.loss_terms import measure_loss_terms

_LAYER_PATTERN = re.compile(r"linear|conv|mm$|matmul|einsum")
_PROBE_LOGITS = (1.0, 3.0)
_TOLERANCE = 0.03  # covers 16-bit arithmetic


class _CrossEntropy(NamedTuple):
    """`total_weight` is the sum of the labels' weights in the loss, which is 1 for a mean."""

    class_count: int
    total_weight: float


def compute_chance_comparison(programs: list[LossProgram], initial_loss: float) -> tuple[float, float] | None:
    """Return the initial loss per label, and that of a uniform prediction.

    Args:
        programs: Those of one step. The result is None unless each is a single cross-entropy.
        initial_loss: The sum of the losses of the loop's first step.
    """
    total_weight, loss = 0.0, None
    for program in programs:
        if not (loss := _find_builtin_loss(program) or _infer_cross_entropy(program)):
            return None
        total_weight += loss.total_weight
    return (initial_loss / total_weight, math.log(loss.class_count)) if loss and total_weight else None


def _find_builtin_loss(program: LossProgram) -> _CrossEntropy | None:
    terms = measure_loss_terms(program)
    if len(terms) != 1 or not terms[0].class_count:
        return None
    return _CrossEntropy(terms[0].class_count, terms[0].element_weight * terms[0].element_count)


def _infer_cross_entropy(program: LossProgram) -> _CrossEntropy | None:
    """Recognize a cross-entropy by its response to the output of the last layer.

    For any labels, the loss exceeds its tangent at zero logits by its total weight times a known function of
    the logits, and at zero it is that weight times the logarithm of the class count.
    """
    with _LogitReplacer() as counter:
        program.compute_loss()
    if (output := counter.last_output) is None:
        return None

    def compute_loss(logits: Tensor) -> Tensor:
        with _LogitReplacer(counter.layer_count, logits.to(output.dtype).expand(output.shape)):
            return program.compute_loss().float()

    zeros = torch.zeros(output.shape, device=output.device, requires_grad=True)
    uniform_loss = compute_loss(zeros)
    gradient = torch.autograd.grad(uniform_loss, zeros, materialize_grads=True)[0]
    class_dims = [dim for dim in (-1, 1)[: 1 + (output.ndim > 2)] if output.ndim and output.shape[dim] > 1]
    for dim in (*class_dims, None):
        class_count = 2 if dim is None else output.shape[dim]
        weight = uniform_loss.item() / math.log(class_count)
        probes = (_create_probe(output, dim, each) for each in _PROBE_LOGITS)
        if weight > 0 and all(
            math.isclose(
                (compute_loss(logits) - uniform_loss - (gradient * logits).sum()).item(),
                weight * excess,
                rel_tol=_TOLERANCE,
                abs_tol=_TOLERANCE * uniform_loss.item() / 4,
            )
            for logits, excess in probes
        ):
            return _CrossEntropy(class_count, weight)
    return None


def _create_probe(output: Tensor, class_dim: int | None, magnitude: float) -> tuple[Tensor, float]:
    """Return the same logits for every label, and the excess of a unit-weight loss over its tangent.

    Without `class_dim`, each element of `output` is the logit of a binary label.
    """
    if class_dim is None:
        return torch.tensor(magnitude, device=output.device), math.log(math.cosh(magnitude / 2))
    logits = magnitude * (1 - 2.0 * (torch.arange(output.shape[class_dim], device=output.device) % 2))
    excess = logits.logsumexp(0) - math.log(len(logits)) - logits.mean()
    return logits.view(-1, *[1] * (output.ndim - 1 - class_dim % output.ndim)), excess.item()


class _LogitReplacer(TorchFunctionMode):
    """Counts the products with a parameter, and replaces the result of number `last_count` with `logits`."""

    def __init__(self, last_count: int = 0, logits: Tensor | None = None) -> None:
        super().__init__()
        self.layer_count = 0
        self.last_output: Tensor | None = None
        self._last_count, self._logits = last_count, logits

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not _LAYER_PATTERN.search(getattr(function, "__name__", "")) or not isinstance(result, Tensor):
            return result
        operands = list_tensors((args, kwargs))
        if any(isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter) for x in operands):
            self.layer_count, self.last_output = self.layer_count + 1, result.detach()
            if self.layer_count == self._last_count and self._logits is not None:
                return self._logits.clone(memory_format=torch.contiguous_format)
        return result
