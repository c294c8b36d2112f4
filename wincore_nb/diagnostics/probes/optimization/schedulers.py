"""Finds the learning rate schedulers of each optimizer, and follows their progress."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer, lr_scheduler

from wincore_nb._utils.instances import find_instances
from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb._utils.user_code import SourceLine, find_user_line
from wincore_nb.diagnostics.probes.check_reporter import find_source
from wincore_nb.diagnostics.probes.optimization.observation import OptimizationProbe, get_max_lr
from wincore_nb.diagnostics.probes.optimization.schedule_diagnosis import ScheduleState, diagnose_schedule
from wincore_nb.diagnostics.probes.optimizers import OptimizerInfo, iter_parameters
from wincore_nb.diagnostics.probes.probe import ProbeContext
from wincore_nb.diagnostics.probes.provenance.call_stack import capture_stack
from wincore_nb.diagnostics.probes.provenance.loop_lines import find_interval_line
from wincore_nb.diagnostics.probes.provenance.searches import find_creation_line

_CODE = "scheduler_misconfigured"
_CLASSES: tuple[Any, ...] = (  # those that define their own `step`
    lr_scheduler.LRScheduler,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
    lr_scheduler.CosineAnnealingWarmRestarts,
)
_MAX_OBSERVED_CALLS = 16  # of `step`, after each new scheduler or optimizer
_MAX_OPTIMIZERS = 32
_POLL_GROWTH = 1.2
_HEAP_SEARCH_STEP = 8
_MIN_REBUILT_SCHEDULERS = 3


@dataclass
class _OptimizerSchedules:
    """The schedulers of one optimizer, as of its latest polled step, and the user's line that steps it."""

    step_line: SourceLine | None
    states: list[ScheduleState] = field(default_factory=list)
    next_poll_step: int = 0
    replaced_count: int = 0


class SchedulerProbe(OptimizationProbe):
    """Reports `scheduler_misconfigured`. It reads `last_epoch` at geometrically spaced steps."""

    name = "scheduler"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._interval_lines: dict[tuple[SourceLine | None, str | None], SourceLine | None] = {}
        self._states: WeakKeyDictionary[Any, ScheduleState] = WeakKeyDictionary()
        self._schedules: dict[OptimizerInfo, _OptimizerSchedules] = {}
        self._loaded_lrs: WeakKeyDictionary[Optimizer, float | None] = WeakKeyDictionary()
        self._remaining_calls = _MAX_OBSERVED_CALLS
        self._has_searched_heap = False
        self._creation = self.create_listener([cls.__init__ for cls in _CLASSES], self._record_creation)
        self._stepping = self.create_listener([cls.step for cls in _CLASSES], self._record_step)
        self._loading = self.create_listener([Optimizer.load_state_dict], self._record_loading)
        context.checks.report_skip(_CODE, "No optimizer with a torch.optim.lr_scheduler took enough steps.")

    def on_resume(self) -> None:
        self._creation.set_enabled(True)
        self._loading.set_enabled(True)
        self._observe_next_calls()

    def on_suspend(self) -> None:
        super().on_suspend()
        for info, schedules in list(self._schedules.items()):
            self._check_schedules(info, schedules, is_final=True)

    def on_after_optimizer_step(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        if not info.step_count and len(self._schedules) < _MAX_OPTIMIZERS:
            self._schedules[info] = _OptimizerSchedules(find_source())
            self._observe_next_calls()
        schedules, step = self._schedules.get(info), info.step_count
        if schedules is None or step < schedules.next_poll_step:
            return
        has_schedule = "initial_lr" in optimizer.param_groups[0] or bool(self._states)
        schedules.next_poll_step = max(step + 1, round(step * _POLL_GROWTH)) if has_schedule else 2 * step + 1
        if not has_schedule or (lr := get_max_lr(optimizer)) is None:
            return
        schedulers = self._find_schedulers(optimizer, step)
        states = [self._states[scheduler] for scheduler in schedulers]
        if self._has_replaced_schedule(schedules, states):
            line = states[-1].creation_line
            self._report_schedule(info, "rebuilt", line, cause="rebuilt", scheduler=states[-1].name)
        for scheduler, state in zip(schedulers, states, strict=True):
            state.observe_step(scheduler, step, lr, _get_steps_per_epoch(info))
        if optimizer in self._loaded_lrs:
            self._check_resume(optimizer, info, schedulers, lr)
        if step >= _HEAP_SEARCH_STEP:
            self._check_other_schedulers(optimizer, info, has_own=bool(schedulers))
        schedules.states = states
        self._check_schedules(info, schedules, is_final=False)

    def get_max_fast_path_steps(self, info: OptimizerInfo) -> int | None:
        schedules = self._schedules.get(info)
        return max(0, schedules.next_poll_step - info.step_count) if schedules and self._states else None

    def _observe_next_calls(self) -> None:
        self._remaining_calls = _MAX_OBSERVED_CALLS
        self._stepping.set_enabled(True)

    def _get_state(self, scheduler: Any) -> ScheduleState:
        return self._states.setdefault(scheduler, ScheduleState(type(scheduler).__name__))

    def _record_creation(self, frame: FrameType) -> None:
        self._get_state(frame.f_locals["self"]).creation_line = find_user_line(frame)
        self._poll_next_step()
        self._observe_next_calls()

    def _record_step(self, frame: FrameType) -> None:
        scheduler = frame.f_locals["self"]
        if scheduler not in self._states:
            self._poll_next_step()
        if getattr(scheduler, "last_epoch", 1) > 0:  # the constructor also steps
            self._get_state(scheduler).step_line = find_user_line(frame)
            self._remaining_calls -= 1
            self._stepping.set_enabled(self._remaining_calls > 0)

    def _record_loading(self, frame: FrameType) -> None:
        optimizer = frame.f_locals["self"]
        if optimizer.state and "initial_lr" in optimizer.param_groups[0]:
            self._loaded_lrs[optimizer] = get_max_lr(optimizer)

    def _poll_next_step(self) -> None:
        for schedules in self._schedules.values():
            schedules.next_poll_step = 0

    def _find_schedulers(self, optimizer: Optimizer, step: int) -> list[Any]:
        """Return the outermost schedulers of `optimizer`, oldest first."""
        schedulers = [each for each in self._states if _is_scheduler_of(each, optimizer)]
        if not schedulers and step >= _HEAP_SEARCH_STEP and not self._has_searched_heap:
            # One that was created before the run, and has not been stepped since, is in no observed call.
            self._has_searched_heap = True
            found = find_instances(lr_scheduler.LRScheduler)
            schedulers = [each for each in found if _is_scheduler_of(each, optimizer)]
            for scheduler in schedulers:
                self._get_state(scheduler)
        nested_ids = {id(child) for each in schedulers for child in getattr(each, "_schedulers", ())}
        return [each for each in schedulers if id(each) not in nested_ids and hasattr(each, "last_epoch")]

    def _has_replaced_schedule(self, schedules: _OptimizerSchedules, states: list[ScheduleState]) -> bool:
        """Count a scheduler that replaces one from the same line, which was stepped at most once."""
        if not (states and schedules.states) or states[-1].start is not None:
            return False
        old, new = schedules.states[-1], states[-1]
        if new.creation_line and new.creation_line == old.creation_line and old.call_count <= 1:
            schedules.replaced_count += 1
        return schedules.replaced_count + 1 == _MIN_REBUILT_SCHEDULERS

    def _check_resume(
        self, optimizer: Optimizer, info: OptimizerInfo, schedulers: list[Any], lr: float
    ) -> None:
        """Report a scheduler that is at its start, although the optimizer's state has been restored."""
        loaded_lr = self._loaded_lrs.pop(optimizer)
        if not info.step_count and schedulers and all(each.last_epoch <= 0 for each in schedulers):
            self._locate_creation(state := self._states[schedulers[-1]])
            evidence = {"cause": "resume", "scheduler": state.name, "lr": lr, "loaded_lr": loaded_lr}
            self._report_schedule(info, "resume", state.creation_line, **evidence)

    def _check_other_schedulers(self, optimizer: Optimizer, info: OptimizerInfo, has_own: bool) -> None:
        """Report a scheduler that is stepped, but belongs to an unused optimizer of the same parameters."""
        parameter_ids = set(map(id, iter_parameters(optimizer)))
        for scheduler, state in list(self._states.items()):
            owner = getattr(scheduler, "optimizer", None)
            if has_own or owner is None or parameter_ids.isdisjoint(map(id, iter_parameters(owner))):
                continue
            if self.context.optimizers.find_info(owner):
                self.context.checks.retract_finding(_CODE, f"{info.table.key} other_optimizer")
            elif state.step_line and get_max_lr(owner) != get_max_lr(optimizer):
                self._locate_creation(state)
                line = state.creation_line or state.step_line
                self._report_schedule(
                    info, "other_optimizer", line, cause="other_optimizer", scheduler=state.name
                )

    def _check_schedules(self, info: OptimizerInfo, schedules: _OptimizerSchedules, is_final: bool) -> None:
        # An idle scheduler beside an active one waits for a later stage, as SWALR does.
        active_states = [each for each in schedules.states if each.call_count or each.step_line]
        states = active_states or schedules.states[-1:]
        for state in states:
            final_steps = info.step_count - state.start[0] if is_final and state.start else None
            cause = diagnose_schedule(state, _get_steps_per_epoch(info), final_steps)
            was_stepped_since_poll = cause == "never_stepped" and state.step_line
            if cause and not was_stepped_since_poll:
                self._report_diagnosis(info, state, cause, schedules.step_line)
                return
        self.context.checks.retract_finding(_CODE, f"{info.table.key} pace")
        if any(state.call_count for state in states):
            self.context.checks.report_pass(_CODE, "The scheduler's length and step interval fit the run.")

    def _report_diagnosis(
        self, info: OptimizerInfo, state: ScheduleState, cause: str, optimizer_line: SourceLine | None
    ) -> None:
        """Report the `cause` from `diagnose_schedule`. `optimizer_line` is the line that steps `info`."""
        self._locate_creation(state)
        # One line that steps both the optimizer and the scheduler is a framework's `fit` or `train`.
        is_creation_line = bool(state.creation_line) and state.step_line in (None, optimizer_line)
        self._report_schedule(
            info,
            "pace",
            state.creation_line if is_creation_line else state.step_line,
            self._locate_interval(state, cause) if is_creation_line else None,
            scheduler=state.name,
            lr=state.lr,
            peak_lr=state.peak_lr,
            is_creation_line=is_creation_line,
            creation_source=state.creation_line and format_source_location(*state.creation_line),
            cause=cause,
            steps_per_epoch=_get_steps_per_epoch(info),
            calls=state.call_count,
            steps=state.step_count,
            horizon=state.horizon,
        )

    def _locate_creation(self, state: ScheduleState) -> None:
        """Search, once, for the line of a scheduler that was created before the run."""
        if not (state.creation_line or state.has_searched_creation):
            state.has_searched_creation = True
            scheduler = next((key for key, each in list(self._states.items()) if each is state), None)
            state.creation_line = None if scheduler is None else find_creation_line(scheduler)

    def _locate_interval(self, state: ScheduleState, cause: str) -> SourceLine | None:
        """Search, once, for the Lightning "interval" that explains `cause`."""
        interval = {"too_fast": "step", "too_slow": "epoch"}.get(cause)
        key = state.creation_line, interval
        if key not in self._interval_lines:
            self._interval_lines[key] = find_interval_line(capture_stack(), interval) if interval else None
        return self._interval_lines[key]

    def _report_schedule(
        self,
        info: OptimizerInfo,
        kind: str,
        line: SourceLine | None,
        origin: SourceLine | None = None,
        /,
        **evidence: object,
    ) -> None:
        label = info.table.key
        self.context.checks.report_finding(
            _CODE, 0, line, f"{label} {kind}", origin, optimizer=label, **evidence
        )


def _get_steps_per_epoch(info: OptimizerInfo) -> int | None:
    return info.steps_per_epoch if info.steps_per_epoch and info.steps_per_epoch > 1 else None


def _is_scheduler_of(scheduler: Any, optimizer: Optimizer) -> bool:
    """Compare the parameter groups, which a wrapper such as Accelerate's shares with its optimizer."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return bool(groups and groups[0] is optimizer.param_groups[0])
