"""NaN guards on one model, without a watch."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from wincore_nb._torch.code_monitor import add_start_listener
from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.nan_guards.call_recorder import has_real_values
from wincore_nb.diagnostics.nan_guards.findings import Finding, iter_named_modules
from wincore_nb.diagnostics.nan_guards.guard_owner import GuardOwner
from wincore_nb.diagnostics.nan_guards.guarded_calls import GuardedCall
from wincore_nb.diagnostics.nan_guards.step_guard import StepGuard
from wincore_nb.diagnostics.probes import scalers
from wincore_nb.diagnostics.probes.call_observer import MODULE_CALL_CODE
from wincore_nb.diagnostics.probes.optimizers import iter_parameters
from wincore_nb.diagnostics.rules.nan_origin import build_nan_origin_issue
from wincore_nb.record.redaction import describe_exception

_MAX_ISSUES = 1000


class _GuardedThread(threading.local):
    is_guarded = False


class NanGuard:
    """The guards that `attach_nan_guards` has attached. As a context manager, it detaches them on exit.

    Args:
        model: The model to guard.
        on_issue: Called with each new issue. An exception that it raises propagates to the training
            loop.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
    """

    def __init__(self, model: nn.Module, on_issue: Callable[[Issue], object] | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        self._on_issue = on_issue
        self._issues: list[Issue] = []
        self._step = 0
        self._has_new_pass = self._is_trained = False
        self._parameter_ids = set(map(id, model.parameters()))
        self._patches = Patches()
        self._module_names = {id(module): name for name, module in reversed([*iter_named_modules(model)])}
        self._selections: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._guards: list[StepGuard] = []  # one for each thread
        self._thread = _GuardedThread()
        self._model = model  # keeps the ids in `_module_names` valid
        self._add_thread()
        add_start_listener([MODULE_CALL_CODE], self._detect_thread, lambda *_: None, self._patches)

        @skip_dynamo
        def on_after_step(optimizer: Optimizer, *_: Any) -> None:
            if not is_dynamo_compiling():
                self._record_optimizer_step(optimizer)

        scalers.add_scaler_listener(
            scalers.ScalerListener(lambda *_: None, on_after_step=on_after_step), self._patches
        )
        self._patches.add_undo_callback(register_optimizer_step_post_hook(on_after_step).remove)

    def _record_optimizer_step(self, optimizer: Optimizer) -> None:
        """Count the steps of the model's own optimizer.

        Until that has stepped, any optimizer counts, since a frozen model has none.
        """
        if not self._parameter_ids.isdisjoint(map(id, iter_parameters(optimizer))):
            if not self._is_trained:
                self._is_trained, self._has_new_pass, self._step = True, True, 0
            self._end_step()
        elif not self._is_trained:
            self._end_step()

    def _end_step(self) -> None:
        # Count once per pass: two optimizers may share a pass, and a scaled step is reported twice.
        self._step += self._has_new_pass
        self._has_new_pass = False

    def _add_thread(self) -> None:
        owner = GuardOwner(
            is_model=lambda module: id(module) in self._module_names,
            name_model=lambda module: self._module_names[id(module)],
            selects_call=self._select_call,
            on_call=self._count_call,
            guards_one_model=True,
            can_defer_checks=self._on_issue is None,  # it may raise in order to keep the weights finite
            get_step=lambda optimizer: self._step,
            on_finding=lambda finding, has_step_ended: self._report_finding(finding),
            on_live_hooks=lambda reason: None,  # each issue gives the reason
            on_overhead=lambda overhead_s: None,
            on_error=_warn_disabled,
        )
        self._thread.is_guarded = True
        self._guards.append(guard := StepGuard(owner))
        self._patches.add_undo_callback(guard.close)

    def _detect_thread(self, frame: FrameType) -> None:
        """Guard the calling thread too, once it calls the model."""
        if (
            not self._thread.is_guarded
            and id(frame.f_locals["self"]) in self._module_names
            and has_real_values()
        ):
            self._add_thread()

    def _select_call(self, call: GuardedCall) -> bool:
        """Return whether the call is of the model, a part of it, a module with it, or compiled code."""
        module = call.function
        if isinstance(module, nn.Module) and module not in self._selections:
            self._selections[module] = not self._module_names.keys().isdisjoint(map(id, module.modules()))
        return self._selections[module] if isinstance(module, nn.Module) else call.is_compiled

    def _count_call(self, call: GuardedCall) -> None:
        self._has_new_pass = True

    def _report_finding(self, finding: Finding) -> None:
        issue = build_nan_origin_issue(finding)
        if len(self._issues) < _MAX_ISSUES:
            self._issues.append(issue)
        if self._on_issue:
            self._on_issue(issue)

    def _report_queued_passes(self) -> None:
        for guard in self._guards:
            guard.flush_findings()

    @property
    def issues(self) -> list[Issue]:
        """The issues found so far, up to 1,000. On a GPU, reading this waits for the queued passes."""
        self._report_queued_passes()
        return list(self._issues)

    def detach(self) -> None:
        """Stop checking the model, and report the issues of any passes that are still queued."""
        self._patches.undo()
        self._report_queued_passes()

    def __enter__(self) -> NanGuard:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()


def _warn_disabled(error: Exception) -> None:
    message = f"The NaN guards failed and are disabled; training continues. {describe_exception(error)}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
