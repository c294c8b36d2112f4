"""The interface between a `StepGuard` and the watch or the `NanGuard` for which it works."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch.optim import Optimizer

from wincore_nb.diagnostics.nan_guards.findings import Finding, ModelNamer
from wincore_nb.diagnostics.nan_guards.guarded_calls import GuardedCall
from wincore_nb.diagnostics.nan_guards.origins import ModelTest


@dataclass(frozen=True, kw_only=True)
class GuardOwner:
    """The options and callbacks of a `StepGuard`.

    Attributes:
        is_model: Identifies the guarded models.
        selects_call: Returns whether a call involves a guarded model.
        on_call: Receives each outermost call that does, as it starts.
        guards_one_model: Whether one model is guarded. Its output is then checked at each call, and other
            models' passes are ignored.
        can_defer_checks: Whether a non-finite gradient may be reported after its optimizer has stepped.
        get_step: Returns the index of the current step, given its optimizer if that is known.
        on_finding: Receives each finding, and whether its step has already ended. An exception that it
            raises propagates to the training loop.
        on_live_hooks: Receives the reason for falling back to live hooks.
        on_overhead: Receives the time in seconds that the guard has added to each step.
        on_error: Receives the exception that disabled the guard.
    """

    is_model: ModelTest
    name_model: ModelNamer
    selects_call: Callable[[GuardedCall], bool]
    on_call: Callable[[GuardedCall], object]
    guards_one_model: bool
    can_defer_checks: bool
    get_step: Callable[[Optimizer | None], int]
    on_finding: Callable[[Finding, bool], object]
    on_live_hooks: Callable[[str], object]
    on_overhead: Callable[[float], object]
    on_error: Callable[[Exception], object]
