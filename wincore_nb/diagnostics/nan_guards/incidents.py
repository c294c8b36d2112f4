"""Decides which non-finite steps start a new incident, so that one problem is reported once."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from wincore_nb.diagnostics.nan_guards.findings import Finding

_MAX_ROUTINE_OVERFLOWS = 24  # consecutive; by then, a loss scale of 65,536 has fallen far below 1
_FIRST_REPLAYED_OVERFLOWS = 8  # after these, only those whose number is a power of two are replayed
_MAX_PROPAGATION_STEPS = 4  # from a NaN in one model to its effect on another
_REPLAY_LIMIT = 100  # after this many incidents, only one in this many is investigated
_ORIGIN_KEYS = ("code", "module", "operator", "source")


@dataclass(slots=True)
class _Incident:
    """A sequence of non-finite checks of one subject, and the origin that was found for it."""

    last_step: int
    origin: tuple[Any, ...] | None = None


class IncidentTracker:
    """Tracks each subject: an optimizer, or a model whose output is checked. A finite check re-arms it."""

    def __init__(self) -> None:
        self._incidents: weakref.WeakKeyDictionary[Any, _Incident] = weakref.WeakKeyDictionary()
        self._overflows: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._incident_count = self._overflow_count = 0
        self._has_finite_step = False  # until then, a GradScaler is searching for its scale
        self._has_failed_step = False  # until then, a finite step needs no update of the slow weak tables

    def update_state(self, subject: Any, is_nonfinite: bool, step: int) -> bool:
        """Store the result of a check, and return whether it starts an incident to investigate."""
        if not is_nonfinite:
            if self._incident_count:
                self._incidents.pop(subject, None)
            return False
        is_new = subject not in self._incidents
        self._incidents.setdefault(subject, _Incident(step)).last_step = step
        self._incident_count += is_new
        return is_new and (self._incident_count <= _REPLAY_LIMIT or self._incident_count % _REPLAY_LIMIT == 0)

    def update_step_state(self, optimizer: Any, is_nonfinite: bool, is_overflow: bool, step: int) -> bool:
        """Call `update_state` for a step, ignoring most of a GradScaler's overflows.

        Only a replay without the loss scale can tell a routine overflow from a NaN in the backward pass.
        `optimizer` is None if it is not yet known. The next optimizer then continues the incident.
        """
        self._has_failed_step |= is_nonfinite
        self._has_finite_step |= not is_nonfinite and optimizer is not None
        if not self._has_failed_step:
            return False
        subject = self if optimizer is None else optimizer
        if optimizer is not None and self in self._incidents:
            self._incidents[optimizer] = self._incidents.pop(self)
        if optimizer is not None:
            self._overflows[optimizer] = self._overflows.get(optimizer, 0) + 1 if is_overflow else 0
        is_ignored = is_overflow and not self._select_overflow(subject)
        return self.update_state(subject, is_nonfinite and not is_ignored, step)

    def _select_overflow(self, subject: Any) -> bool:
        """Return whether the subject's latest overflow starts or continues an incident."""
        consecutive_count = self._overflows.get(subject, 0)
        if consecutive_count == 1 and self._has_finite_step:
            self._overflow_count += 1
            return self._overflow_count <= _FIRST_REPLAYED_OVERFLOWS or self._overflow_count.bit_count() == 1
        incident = self._incidents.get(subject)
        return consecutive_count >= _MAX_ROUTINE_OVERFLOWS or bool(incident and incident.origin)

    def is_new_finding(self, subject: Any, finding: Finding) -> bool:
        """Store the origin of the subject's incident, and return False if another incident explains it."""
        incident = self._incidents[self if subject is None else subject]
        incident.origin = tuple(map(finding.get, _ORIGIN_KEYS))
        return not any(
            finding.get("preexisting") or other.origin == incident.origin
            for other in self._incidents.values()
            if other is not incident and incident.last_step - other.last_step <= _MAX_PROPAGATION_STEPS
        )
