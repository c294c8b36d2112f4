"""Reports optimizers that lose their state, and schedulers that advance at the wrong rate."""

from __future__ import annotations

from math import inf
from statistics import median
from typing import Any

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.finding_rule import FindingRule, attach_fix
from wincore_nb.diagnostics.rules.objective import is_nonstationary
from wincore_nb.diagnostics.rules.rule import IssueType, RuleContext
from wincore_nb.diagnostics.rules.source_location import format_location, format_origin, format_source
from wincore_nb.diagnostics.rules.validation.curves import TrainingCurve, ValidationCurves
from wincore_nb.record import Record
from wincore_nb.record.metric_names import is_validation_loss
from wincore_nb.results.formatting import format_count, format_number, sanitize_text

OPTIMIZER_STATE_RESET = IssueType("optimizer_state_reset", "warning")
SCHEDULER_MISCONFIGURED = IssueType("scheduler_misconfigured", "warning")

_MIN_RESTART_FRACTION = 0.6  # of the previous optimizer's progress, lost when weights are initialized again
# How far a plateau scheduler's metric must worsen, by mode. An accuracy is bounded, so it moves less.
_MIN_WORSENING_FRACTIONS = {"min": 0.02, "max": 0.15}
_MIN_LOSS_DECREASE_FRACTION = 0.1


class OptimizerStateResetRule(FindingRule):
    """Reports `optimizer_state_reset`, unless the loss shows that training started over."""

    issue_types = (OPTIMIZER_STATE_RESET,)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue | None:
        location, cause = format_location(evidence), evidence["cause"]
        if cause == "rebuilt":
            if _classify_transition(context.record, *evidence["optimizers"][:2]) == "restarted":
                return None
            message = (
                f"A new optimizer is created repeatedly{location} for the same weights, which discards its "
                "momentum and moment estimates each time. Create it once, before the loop, and change the "
                "learning rate with a scheduler. For cross-validation, create a new model too."
            )
            return issue_type.create_issue(step, message, evidence)
        if cause == "resume" and _classify_transition(context.record, *evidence["optimizers"]) != "continued":
            return None
        if cause == "resume":
            reason = "continues from loaded weights without the previous optimizer's state"
        else:
            reason = "replaces the one into which the checkpoint was loaded"
        fix = 'optimizer.load_state_dict(checkpoint["optimizer"])'
        message = (
            f"The optimizer created{location} {reason}, so its momentum and moment estimates restart from "
            f"zero. To resume, save optimizer.state_dict() and call {fix} after creating it."
        )
        return issue_type.create_issue(step, message, {**evidence, "fix": fix})


def _classify_transition(record: Record, earlier_label: str, later_label: str) -> str | None:
    """Return whether the later optimizer "restarted" or "continued", or None if the loss does not show it."""
    earlier, later = (record.tables["steps"].get(label) for label in (earlier_label, later_label))
    if earlier is None or later is None:
        return None
    first_loss = earlier.get_first("loss")
    last_loss = float(earlier.get_recent_bucket(5).mean("loss")[0])
    progress = first_loss - last_loss
    if not progress > 0.2 * abs(first_loss):
        return None
    has_restarted = later.get_first("loss") - last_loss > _MIN_RESTART_FRACTION * progress
    return "restarted" if has_restarted else "continued"


class SchedulerRule(FindingRule):
    """Reports `scheduler_misconfigured`."""

    issue_types = (SCHEDULER_MISCONFIGURED,)
    requires = (ValidationCurves,)

    def build_issue(
        self, issue_type: IssueType, step: int, evidence: dict[str, Any], context: RuleContext
    ) -> Issue | None:
        name = sanitize_text(evidence["scheduler"], 60)
        location = format_location(evidence)
        lr, fix = format_number(evidence.get("lr")), None
        match evidence["cause"]:
            case "too_fast":
                message = _describe_fast_schedule(name, evidence)
            case "too_slow":
                message = _describe_slow_schedule(name, evidence)
            case "never_stepped":
                fix = "scheduler.step(val_loss)" if name == "ReduceLROnPlateau" else "scheduler.step()"
                message = (
                    f"{name}{format_location(evidence, 'created at')} is never stepped, so the learning rate "
                    f"stays at {lr}. Call {fix} in the training loop."
                )
            case "resume":
                fix = 'scheduler.load_state_dict(checkpoint["scheduler"])'
                message = (
                    "The optimizer was restored with a learning rate of "
                    f"{format_number(evidence['loaded_lr'])}, but "
                    f"{name}{format_location(evidence, 'created at')} starts its schedule again, at {lr}. "
                    f"Create the scheduler before loading the optimizer's state, then call {fix}."
                )
            case "wrong_mode":
                if not _is_mode_inverted(evidence["mode"], evidence["values"], context):
                    return None
                first, *_, last = map(format_number, evidence["values"])
                fix = 'mode="max"' if evidence["mode"] == "min" else 'mode="min"'
                message = (
                    f'{name}{location} has mode="{evidence["mode"]}", but its metric went from {first} to '
                    f"{last} as the loss fell. It counts that progress as a plateau, and lowers the learning "
                    f"rate too early. Set {fix}."
                )
            case "rebuilt":
                message = (
                    f"{name} is created repeatedly{location}, so its schedule never gets past the start. "
                    "Create it once, before the loop."
                )
            case _:
                message = (
                    f"{name}{location} belongs to an optimizer that never steps, so the learning rate of the "
                    "one in use does not change. Create the scheduler after the final optimizer."
                )
        return issue_type.create_issue(step, message, attach_fix(evidence, fix))


def _format_schedule_phrases(name: str, evidence: dict[str, Any]) -> tuple[str, str, str]:
    """Return the scheduler with its creation line, the line that steps it, and any advice for Lightning."""
    if not evidence.get("is_creation_line"):
        return (
            name + format_source(evidence.get("creation_source"), "created at"),
            format_location(evidence),
            "",
        )
    advice = (
        format_origin(evidence, 'Its "interval" is set at')
        or ' In Lightning, set the scheduler\'s "interval".'
    )
    return name + format_location(evidence, "created at"), "", advice


def _describe_fast_schedule(name: str, evidence: dict[str, Any]) -> str:
    subject, step_location, framework_advice = _format_schedule_phrases(name, evidence)
    epoch = f", {count:,} times an epoch" if (count := evidence["steps_per_epoch"]) else ""
    length = f" Its schedule lasts {evidence['horizon']:,} calls." if evidence["horizon"] else ""
    return (
        f"{subject} is stepped after every batch{step_location}{epoch}, so its schedule ends long before the "
        f"training does.{length} After {format_count(evidence['steps'], 'step')}, the learning rate has gone "
        f"from {format_number(evidence['peak_lr'])} to {format_number(evidence['lr'])}. Call "
        f"scheduler.step() once per epoch, or give the schedule's length in optimizer steps."
        f"{framework_advice}"
    )


def _describe_slow_schedule(name: str, evidence: dict[str, Any]) -> str:
    subject, step_location, framework_advice = _format_schedule_phrases(name, evidence)
    horizon = evidence["horizon"]
    length = f"is configured for {horizon:,} calls" if horizon else "has a warm-up that counts batches"
    return (
        f"{subject} {length}, but was stepped{step_location} only {format_count(evidence['calls'], 'time')} "
        f"in {format_count(evidence['steps'], 'step')}, so the learning rate is still "
        f"{format_number(evidence['lr'])}. Call scheduler.step() after every optimizer.step()."
        f"{framework_advice}"
    )


def _is_mode_inverted(mode: str, values: list[float], context: RuleContext) -> bool:
    """Return whether the model improved while `values` worsened according to `mode`.

    The metric of a model that overfits from the start also worsens, and so does its validation loss.
    """
    record, middle = context.record, len(values) // 2
    change = abs(median(values[middle:]) - values[0])
    if is_nonstationary(record) or change <= _MIN_WORSENING_FRACTIONS[mode] * abs(values[0]):
        return False
    curves, training_steps = context.get_observer(ValidationCurves).get_current_curves(record)
    losses = [curve.get_points()[1] for name, curve in curves.items() if is_validation_loss(name)]
    if losses and len(losses[0]) >= len(values):
        # A validation before training has no counterpart among `values`.
        first_loss = losses[0][min(1, len(losses[0]) - len(values))]
        last_loss = losses[0][-1]
    else:
        # An accuracy levels off, whereas the loss of an overfitting model keeps rising.
        if mode == "min" and values[-1] - values[middle] > 0.25 * (values[middle] - values[0]):
            return False
        training = TrainingCurve(training_steps)
        first_loss = training.initial_loss
        last_loss = training.get_loss_before(inf, 0)
    return bool(last_loss < first_loss - _MIN_LOSS_DECREASE_FRACTION * abs(first_loss))
