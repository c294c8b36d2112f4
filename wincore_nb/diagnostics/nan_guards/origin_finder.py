"""Finds the origin of a non-finite value by replay, and falls back to live hooks."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from wincore_nb._torch.patches import Patches
from wincore_nb.diagnostics.nan_guards.findings import Finding, build_finding, build_unknown_finding
from wincore_nb.diagnostics.nan_guards.guard_owner import GuardOwner
from wincore_nb.diagnostics.nan_guards.guarded_calls import GuardedCall, GuardedPass
from wincore_nb.diagnostics.nan_guards.live_hooks import LiveHooks
from wincore_nb.diagnostics.nan_guards.origins import NanOrigin
from wincore_nb.diagnostics.nan_guards.replay_isolation import ReplayError
from wincore_nb.diagnostics.nan_guards.step_replay import replay_pass

_NAN_MESSAGE_PATTERN = re.compile(r"(?i)\b(is)?(nans?|infs?)\b|finite|invalid values|between 0 and 1")


def may_report_nan(error: BaseException) -> bool:
    """Return whether `error` may come from a test for NaN. A replay after any other error would be wasted."""
    if isinstance(error, (AssertionError, FloatingPointError)):
        return True
    messages = (each for each in error.args if isinstance(each, str))
    return isinstance(error, Exception) and any(map(_NAN_MESSAGE_PATTERN.search, messages))


class OriginFinder:
    """Investigates the passes of one `StepGuard`, whose `patches` hold the live hooks.

    Attributes:
        live_hooks: None until a replay has failed.
    """

    def __init__(self, owner: GuardOwner, on_error: Callable[[Exception], None], patches: Patches) -> None:
        self.live_hooks: LiveHooks | None = None
        self._owner, self._on_error, self._patches = owner, on_error, patches
        self._is_closed = False
        patches.add_undo_callback(lambda: setattr(self, "_is_closed", True))

    def find_origin(
        self, passes: list[GuardedPass], value: float, is_gradient: bool = False, is_overflow: bool = False
    ) -> Finding | None:
        """Find the origin of the non-finite `value`, or return None if it is not this guard's concern."""
        owner = self._owner
        if owner.guards_one_model:
            passes = [each for each in passes if any(map(owner.selects_call, each.list_calls()))]
            if not passes:
                return None
        origin, reason = self._replay_passes(passes)
        if origin:
            return self._describe_origin(origin)
        if is_overflow or (is_gradient and reason is None and _is_distributed()):
            return None  # the loss scale or another rank made the gradients non-finite
        reason = reason or "the replay was finite"
        if self.live_hooks and (origin := self.live_hooks.find_origin(None if is_gradient else value)):
            return self._describe_origin(origin) | {"replay_failure": reason}
        if not self.live_hooks and not self._is_closed:
            self.start_live_hooks(reason)
        return build_unknown_finding(value, is_gradient, reason)

    def find_error_origin(self, call: GuardedCall) -> Finding | None:
        """Find the origin of the last NaN that `call` computed before it raised, if there was one."""
        origin, _ = self._replay_passes([GuardedPass(last_call=call, has_raised=True)])
        return self._describe_origin(origin) if origin else None

    def start_live_hooks(self, reason: str) -> LiveHooks:
        self.live_hooks = LiveHooks(self._owner.is_model, self._on_error, self._patches)
        self._owner.on_live_hooks(reason)
        return self.live_hooks

    def _describe_origin(self, origin: NanOrigin) -> Finding:
        model = next(filter(self._owner.is_model, origin.modules), None)
        return build_finding(origin, model, self._owner.name_model)

    def _replay_passes(self, passes: list[GuardedPass]) -> tuple[NanOrigin | None, str | None]:
        """Return the first origin that a replay finds, or else the reason why a pass cannot be replayed."""
        reason = None if passes else "its backward pass was not recorded"
        for each in passes:
            try:
                if origin := replay_pass(each, self._owner.is_model):
                    return origin, None
            except ReplayError as error:
                reason = str(error)
        return None, reason


def _is_distributed() -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )
