"""The NaN guard of `%%watch --guard`, which covers every model that the thread calls."""

from __future__ import annotations

import gc
import weakref
from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from wincore_nb._utils.user_code import is_user_class
from wincore_nb.diagnostics.probes.probe import Probe, ProbeContext
from wincore_nb.record import Entry, Event

if TYPE_CHECKING:
    from wincore_nb.diagnostics.nan_guards.findings import Finding
    from wincore_nb.diagnostics.nan_guards.guarded_calls import GuardedCall
    from wincore_nb.diagnostics.nan_guards.step_guard import StepGuard
    from wincore_nb.diagnostics.probes.probe_host import ProbeHost
    from wincore_nb.diagnostics.watch_options import WatchOptions


class NanGuardProbe(Probe):
    """Connects a `StepGuard` to a watch, and stores its findings as `finding` events.

    The guard observes the loop by itself, so finite steps stay on the fast path.
    """

    name = "NaN guard"

    @classmethod
    def is_enabled(cls, options: WatchOptions, host: ProbeHost) -> bool:
        return options.guard

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._guard: StepGuard | None = None
        self._first_model: weakref.ref[object] | None = None
        self._findings: list[Finding] = []
        self._open_findings: list[Finding] = []  # whose optimizer has yet to step
        self._is_disabled = False
        self._predict_step_safely = context.boundary(self.name, self._predict_step, any_thread=True)
        self.on_resume()  # the first module call starts before the watch resumes its probes

    def on_resume(self) -> None:
        # Imported here so that a watch without a guard does not load the replay.
        from wincore_nb.diagnostics.nan_guards.guard_owner import GuardOwner
        from wincore_nb.diagnostics.nan_guards.step_guard import StepGuard

        if self._guard is None and not self._is_disabled:
            owner = GuardOwner(
                is_model=_has_parameters,
                name_model=self._name_model,
                selects_call=lambda call: True,
                on_call=self._record_call,
                guards_one_model=False,
                can_defer_checks=True,
                get_step=self._get_step,
                on_finding=self._add_finding,
                on_live_hooks=self._add_live_hooks_note,
                on_overhead=self.context.host.guard_overheads_s.append,
                on_error=self._report_error,
            )
            self._guard = StepGuard(owner)

    def on_suspend(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            guard.close()
            guard.flush_findings()

    def on_step_end(self) -> None:
        if self._open_findings and (latest := self.context.optimizers.latest):
            with self.context.readback.lock:
                for finding in self._open_findings:
                    finding["step"] = latest.step_count - 1
                self._close_findings()

    def collect_entries(self, final: bool) -> list[Entry]:
        with self.context.readback.lock:
            if final or len(self.context.optimizers.recent) <= 1:  # the predicted step is correct
                self._close_findings()
            findings, self._findings = self._findings, []
            return [Event("finding", finding) for finding in findings]

    def _close_findings(self) -> None:
        self._findings += self._open_findings
        self._open_findings = []

    def _get_step(self, optimizer: Optimizer | None) -> int:
        if optimizer and (info := self.context.optimizers.find_info(optimizer)):
            return info.step_count
        return self._predict_step_safely() or 0  # this ends the fast path, so that `on_step_end` is called

    def _predict_step(self) -> int:
        """Return the index of the next step. It is corrected if another optimizer takes that step."""
        latest = self.context.optimizers.latest
        return latest.successor.step_count if latest else 0

    def _add_finding(self, finding: Finding, has_step_ended: bool) -> None:
        with self.context.readback.lock:
            (self._findings if has_step_ended else self._open_findings).append(finding)

    def _add_live_hooks_note(self, reason: str) -> None:
        self.context.host.add_note(
            "guard",
            f"The guard has fallen back from replay to live hooks on every layer, because {reason}. They are "
            "slower, and name the layer of a NaN but not its operator.",
        )

    def _report_error(self, error: Exception) -> None:
        self._is_disabled = True
        self.context.host.report_error(self.name, error)

    def _record_call(self, call: GuardedCall) -> None:
        if self._first_model is None and call.is_model:
            self._first_model = weakref.ref(call.function)

    def _name_model(self, model: nn.Module) -> str:
        """Return the attribute that holds `model` in a module of the user's, or else its variable name.

        The first model has no name, since it is usually the only one.
        """
        for each in gc.get_objects():  # such as a LightningModule, whose `training_step` calls its parts
            is_owner = (
                issubclass(type(each), nn.Module) and "_modules" in vars(each) and is_user_class(type(each))
            )
            for name, child in each.named_modules() if is_owner else ():
                if name and child is model:
                    return str(name)
        is_first = self._first_model is None or self._first_model() is model
        return "" if is_first else self.context.optimizers.get_model_label(model)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
