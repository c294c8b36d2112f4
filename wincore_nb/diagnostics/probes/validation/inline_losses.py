"""Averages a loss that the validation loop computes itself, as in `loss = reconstruction + beta * kl`."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from wincore_nb.diagnostics.probes.validation.criterion import Criterion, is_scalar
from wincore_nb.diagnostics.probes.validation.loss_accumulator import copy_loss
from wincore_nb.diagnostics.probes.validation.loss_expressions import LossAssignment, LossStatement
from wincore_nb.diagnostics.probes.validation.term_sums import TermSum

_MAX_BUILTIN_RESULTS = 16


@dataclass
class _Candidate:
    """The values of one variable or expression: those of earlier batches in total, and the latest."""

    total: Tensor | float = 0.0
    row_count: int = 0
    value_count: int = 0
    latest: tuple[Tensor, int] | None = None  # with its batch size
    assigned_at: tuple[int, int] | None = None  # the counts of fetches and of model calls

    def fold_latest(self, is_sum: bool) -> None:
        if self.latest:
            (value, row_count), self.latest = self.latest, None
            self.total = (value if is_sum else value * row_count) + self.total
            self.row_count += row_count
            self.value_count += 1


class InlineLosses:
    """The values that may be the loss in one validation pass.

    A value counts only if it is completed like the training loss, once for each batch. That excludes a
    running total, and a sum that is computed after the loop.

    Args:
        criterion: The training loss, whose key is a `Reduction` or `STATEMENT`.
        statement: The statement that assigns it, if one does.
        training_names: The variables that held it.
        has_loader: Whether fetches delimit the batches. Otherwise the model's calls do.
    """

    def __init__(
        self,
        criterion: Criterion,
        statement: LossStatement | None,
        training_names: frozenset[str],
        has_loader: bool,
    ) -> None:
        self._criterion, self._training_names, self._has_loader = criterion, training_names, has_loader
        self._statement = statement
        self._candidates: dict[object, _Candidate] = {}
        self._term_sums: set[object] = set()  # the keys of the candidates that are computed from their terms
        self._converted_terms: dict[int, Tensor] = {}  # by the offset of the call
        self._builtin_results: deque[weakref.ref[Tensor]] = deque(maxlen=_MAX_BUILTIN_RESULTS)
        self._builtin_offsets: set[int] = set()  # of the calls that have converted one
        self._missing_terms = set(criterion.terms)
        self._fetch_count = self._call_count = self._batch_count = self._model_rows = 0
        self._is_new_batch = True

    def record_fetch(self) -> None:
        self._fetch_count += 1
        self._is_new_batch = True

    def record_model_call(self, row_count: int) -> None:
        self._call_count += 1
        self._batch_count += self._is_new_batch
        self._model_rows, self._is_new_batch = row_count, False

    def record_builtin_loss(self, name: str, reduction: str, result: Tensor) -> None:
        self._missing_terms.discard((name, reduction))
        self._builtin_results.append(weakref.ref(result))

    def record_converted_term(self, offset: int, value: Any) -> None:
        """Record a `value` that the call at `offset` converts to a number, which is then added to others."""
        self._converted_terms.pop(offset, None)
        if is_scalar(value):
            self._converted_terms[offset] = copy_loss(value)
            if self._is_builtin_result(value):
                self._builtin_offsets.add(offset)

    def record_term_sum(self, site: object, term_sum: TermSum, frame: FrameType) -> None:
        """Record the sum that `frame` is about to compute, if its terms correspond to the training loss's."""
        terms = term_sum.evaluate_terms(frame, self._converted_terms)
        if not terms or not all(is_scalar(tensor) for _, tensor in terms):
            return
        has_builtin = not self._builtin_offsets.isdisjoint(term_sum.conversions) or any(
            self._is_builtin_result(tensor) for _, tensor in terms
        )
        if has_builtin or not self._criterion.terms:
            first, *others = (weight * copy_loss(tensor) for weight, tensor in terms)
            self._term_sums.add(site)
            self._set_value(self._begin_value(site), sum(others, first))

    def record_conversion(self, site: object, value: Any) -> None:
        """Record a sum that the call at `site` converts to a number."""
        if self._criterion.key == "sum of terms" and is_scalar(value):
            self._set_value(self._begin_value(site), value)

    def record_assignment(self, assignment: LossAssignment, value: Any) -> None:
        """Record the `value` that a variable has after `assignment`."""
        if not assignment.is_update:
            candidate = self._begin_value(assignment.name)
        elif (current := self._candidates.get(assignment.name)) and self._is_same_batch(current):
            candidate = current
        elif (
            self._has_loader
            and not (current or self._fetch_count)
            and assignment.name in self._training_names
        ):
            candidate = self._begin_value(assignment.name)  # it was initialized before the pass began
        else:
            return
        is_repeated = self._statement and self._statement.is_repeated_by(assignment.statement)
        if (is_repeated or assignment.operation == self._criterion.key) and is_scalar(value):
            self._set_value(candidate, value)

    def compute_mean(self) -> Tensor | None:
        """Return the sample-weighted mean, or None unless exactly one candidate is the loss."""
        complete = {}
        for key, candidate in self._candidates.items():
            candidate.fold_latest(self._criterion.is_sum)
            if candidate.value_count >= self._batch_count and isinstance(candidate.total, Tensor):
                complete[key] = candidate.total / candidate.row_count
        means = (
            [complete[name] for name in self._training_names if name in complete]
            or [mean for key, mean in complete.items() if key not in self._term_sums]
            or [*complete.values()]
        )
        return means[0] if len(means) == 1 and not self._missing_terms else None

    def _is_builtin_result(self, tensor: Tensor) -> bool:
        return any(each() is tensor for each in self._builtin_results)

    def _is_same_batch(self, candidate: _Candidate) -> bool:
        fetch_count, call_count = candidate.assigned_at or (None, None)
        return fetch_count == self._fetch_count if self._has_loader else call_count == self._call_count

    def _begin_value(self, key: object) -> _Candidate:
        candidate = self._candidates.setdefault(key, _Candidate())
        position = self._fetch_count, self._call_count
        if candidate.assigned_at != position:
            candidate.fold_latest(self._criterion.is_sum)
        candidate.latest, candidate.assigned_at = None, position
        return candidate

    def _set_value(self, candidate: _Candidate, value: Tensor) -> None:
        if self._model_rows:
            candidate.latest = copy_loss(value), self._model_rows
