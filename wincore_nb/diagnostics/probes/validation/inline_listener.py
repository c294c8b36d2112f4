"""Learns a loss that no call returns from the training loop, and reads it in the validation loop."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from sys import monitoring
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from wincore_nb._utils.frame_variables import iter_user_variables, read_frame_variable
from wincore_nb.diagnostics.probes.listening_probe import ListeningProbe
from wincore_nb.diagnostics.probes.provenance.call_stack import list_user_frames
from wincore_nb.diagnostics.probes.validation.criterion import Criterion, create_statement_criterion
from wincore_nb.diagnostics.probes.validation.inline_losses import InlineLosses
from wincore_nb.diagnostics.probes.validation.loss_expressions import (
    LossAssignment,
    LossStatement,
    find_loss_expressions,
    find_loss_statement,
)
from wincore_nb.diagnostics.probes.validation.term_sums import TermSum, find_term_sums

_MAX_LOOP_FRAMES = 3  # of the user's, above the model's first call in a pass


class InlineLossListener:
    """Adds instruction listeners to `probe` during validation passes.

    Attributes:
        losses: The candidates of the current pass.
        listened_codes: The code objects that have listeners. `probe` clears it when it removes them.
    """

    def __init__(self, probe: ListeningProbe) -> None:
        self.losses: InlineLosses | None = None
        self.listened_codes: set[CodeType] = set()
        self._probe = probe
        self._criterion: Criterion | None = None
        self._statement: LossStatement | None = None  # that assigns the training loss
        self._variables: frozenset[str] = frozenset()  # those that held the training loss
        self._assignment: LossAssignment | None = None  # the one that is executing

    def learn_training_loss(self, loss: Tensor, criteria: list[Criterion]) -> None:
        """Record how `loss` is computed, unless one of its `criteria` is a call that returns it."""
        criterion = next((each for each in criteria if each.is_inline), None)
        if criteria and criterion is None:
            return
        criterion = criterion or create_statement_criterion(loss)
        if criterion != self._criterion:
            names = frozenset(name for name, value in iter_user_variables() if value is loss)
            self._criterion, self._variables = criterion, self._variables | names
            statements = (find_loss_statement(frame, names) for frame in list_user_frames())
            self._statement = next(filter(None, statements), None)

    def begin_pass(self, has_loader: bool) -> InlineLosses | None:
        """Listen to the calling loop, and return the pass's candidates if training has an inline loss."""
        if self._criterion and (self._criterion.is_inline or self._statement):
            self.losses = InlineLosses(self._criterion, self._statement, self._variables, has_loader)
            loop_codes = {frame.f_code for frame in list_user_frames()[:_MAX_LOOP_FRAMES]}
            for code in loop_codes - self.listened_codes:
                self.listened_codes.add(code)
                self._listen_to_expressions(code)
                self._listen_to_term_sums(code, self._criterion.term_count)
        return self.losses

    def _listen_to_expressions(self, code: CodeType) -> None:
        assignments, conversions = find_loss_expressions(code, self._variables)
        if assignments or conversions:
            offsets = {*assignments, *(each.next_offset for each in assignments.values())}
            add_listener = partial(self._probe.add_instruction_listener, code)
            add_listener(
                monitoring.events.INSTRUCTION, offsets, partial(self._record_instruction, assignments)
            )
            add_listener(monitoring.events.CALL, conversions, self._record_conversion)

    def _listen_to_term_sums(self, code: CodeType, term_count: int) -> None:
        all_sums = find_term_sums(code) if term_count else {}
        if sums := {offset: each for offset, each in all_sums.items() if len(each.terms) == term_count}:
            conversions = {offset for each in sums.values() for offset in each.conversions}
            add_listener = partial(self._probe.add_instruction_listener, code)
            add_listener(monitoring.events.INSTRUCTION, sums, partial(self._record_term_sum, sums))
            add_listener(monitoring.events.CALL, conversions, self._record_term)

    def _record_instruction(
        self, assignments: Mapping[int, LossAssignment], frame: FrameType, offset: int, argument: None
    ) -> None:
        """Read a variable at the instruction after its assignment, unless a jump has led there."""
        assignment = self._assignment
        self._assignment = assignments.get(offset)
        if assignment and self.losses:
            self.losses.record_assignment(assignment, read_frame_variable(frame, assignment.name))

    def _record_conversion(self, frame: FrameType, offset: int, argument: Any) -> None:
        if self.losses:
            self.losses.record_conversion((frame.f_code, offset), argument)

    def _record_term(self, frame: FrameType, offset: int, argument: Any) -> None:
        if self.losses:
            self.losses.record_converted_term(offset, argument)

    def _record_term_sum(
        self, sums: Mapping[int, TermSum], frame: FrameType, offset: int, argument: None
    ) -> None:
        if self.losses:
            self.losses.record_term_sum((frame.f_code, offset), sums[offset], frame)
