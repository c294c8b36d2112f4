"""Checks the size and direction of an optimizer's updates, from the "weight_updates" fact and the loss."""

from __future__ import annotations

from statistics import median
from typing import Any

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.objective import describe_nonstationary_objective
from wincore_nb.diagnostics.rules.optimization.loss_trend import LossTrend
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.source_location import format_location, format_origin, format_source
from wincore_nb.diagnostics.rules.trained_model import is_already_trained
from wincore_nb.results.formatting import format_number

UPDATE_UNDERFLOW = IssueType("update_underflow", "warning", label="updates that round away")
GRADIENT_ASCENT = IssueType("gradient_ascent", "critical")
LEARNING_RATE_TOO_LOW = IssueType(
    "learning_rate_too_low",
    "warning",
    label="negligible updates",
    suppressed_by=("update_underflow",),
)
LEARNING_RATE_TOO_HIGH = IssueType(
    "learning_rate_too_high",
    "warning",
    label="oversized updates",
    suppressed_by=("update_underflow", "gradient_ascent"),
)

type UpdateFact = dict[str, Any]

_MIN_STEPS = 16
_MIN_SAMPLES = 3
_MIN_LOST_FRACTION = 0.75
_TYPICAL_RATIO = 1e-3
# Fine-tuning a large model takes far smaller steps than training a small one.
MAX_LOW_RATIO, _MAX_LOW_RATIO_OF_LARGE_MODEL, _LARGE_MODEL_PARAMETERS = 3e-5, 1e-6, 20_000_000
_MAX_LOW_LR = 1.01e-4  # above it, a small update means a small gradient
_MIN_FINE_TUNING_LR = 1e-6  # the same holds above this, for a model that is already trained
MIN_HIGH_RATIO, _MIN_EXTREME_RATIO = 0.3, 3.0
# A step that outweighs the weights, and multiplies the loss, is worth a note even if the loss recovers.
_MIN_OVERWRITING_RATIO, _MIN_OVERWRITING_GROWTH, _MAX_CONVERGED_LOSS_FRACTION = 1.0, 3.0, 0.1
_PASS_REASONS = {
    UPDATE_UNDERFLOW.code: "Updates survive rounding to the weights' precision.",
    GRADIENT_ASCENT.code: "No step was found to maximize a standard loss.",
    LEARNING_RATE_TOO_LOW.code: "The weights move, or the loss falls.",
    LEARNING_RATE_TOO_HIGH.code: "No oversized update raised the loss permanently.",
}


class UpdateSizeRule(Rule):
    """Reports `update_underflow`, `gradient_ascent`, `learning_rate_too_low` and `learning_rate_too_high`."""

    scope = RuleScope.OPTIMIZER
    issue_types = (UPDATE_UNDERFLOW, GRADIENT_ASCENT, LEARNING_RATE_TOO_LOW, LEARNING_RATE_TOO_HIGH)
    requires = (LossTrend,)
    table_kinds = ()

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        record = context.record
        facts = record.facts.get("weight_updates", {}).values()
        if not any(len(fact["samples"]) >= _MIN_SAMPLES for fact in facts):
            return CheckResult(code, "skipped", f"It needs {_MIN_SAMPLES} measured weight updates.")
        if code != UPDATE_UNDERFLOW.code and (reason := describe_nonstationary_objective(record)):
            return CheckResult(code, "skipped", reason)
        return CheckResult(code, "passed", _PASS_REASONS[code])

    def evaluate(self, context: RuleContext) -> list[Issue]:
        fact = context.get_fact("weight_updates", {}).get(context.key)
        trend = context.get_observer(LossTrend)
        if not fact:
            return []
        # This fact is written as the run ends. Unlike the end event, it invalidates the cached issues.
        is_finished = context.get_fact("trailing_s") is not None
        issues = [_check_eps(fact, trend)]
        if fact["samples"] and trend.count:
            has_enough_steps = trend.count >= _MIN_STEPS or (
                is_finished and len(fact["samples"]) >= _MIN_SAMPLES
            )
            if has_enough_steps:
                issues.append(_check_zero_lr(fact, trend) or _check_rounding(fact, trend))
            if not context.is_nonstationary:
                issues.append(_check_ascent(fact, trend))
                if has_enough_steps and not any(issues):
                    issues.append(_check_low_lr(fact, trend, is_already_trained(context, trend.early[0])))
                if has_enough_steps or trend.has_nonfinite:
                    issues.append(_check_high_lr(fact, trend, bool(context.get_fact("loader"))))
        return [issue for issue in issues if issue]


def _build_data(
    fact: UpdateFact, key: str, observed_key: str = "source", **evidence: object
) -> dict[str, Any]:
    """Return `evidence`, with the location `key` of `fact` as the line to edit if it is known."""
    sources = dict.fromkeys(filter(None, (fact.get(key), fact.get(observed_key))))
    return evidence | dict(zip(("source", "observed_source"), sources, strict=False))


def _format_learning_rate(lr: float, fact: UpdateFact, data: dict[str, Any]) -> str:
    setting = format_source(data.get("source"), "set at" if fact.get("lr_source") else "used at")
    use = format_location(data, "and used at") if "observed_source" in data else ""
    return f"a learning rate of {format_number(lr)}{setting}{use}"


def _is_warming_up(fact: UpdateFact, trend: LossTrend) -> bool:
    """Return whether the learning rate has yet to reach a much higher value than any that was sampled."""
    lrs = [sample["lr"] or 0.0 for sample in fact["samples"]]
    is_rising = len(lrs) > 1 and lrs[-1] > max(lrs[:-1])
    return is_rising or max(trend.max_lr, fact["samples"][-1]["peak_lr"] or 0.0) > 2 * max(lrs)


def _check_eps(fact: UpdateFact, trend: LossTrend) -> Issue | None:
    if (eps := fact.get("underflowing_eps")) is None:
        return None
    message = (
        f"eps={eps:g} of the optimizer{format_location(fact, 'created at')} rounds to zero in float16 "
        "weights, so a small gradient is divided by zero. Keep the weights in float32 and use "
        "torch.autocast, or set eps=1e-4."
    )
    message += f" The weights are cast at {fact['dtype_source']}." if fact.get("dtype_source") else ""
    data = _build_data(fact, "source", eps=eps, fix="eps=1e-4")
    return UPDATE_UNDERFLOW.create_issue(0, message, data, "critical" if trend.has_nonfinite else None)


def _check_rounding(fact: UpdateFact, trend: LossTrend) -> Issue | None:
    fractions = [sample["lost"] for sample in fact["samples"] if "lost" in sample]
    if not fractions or "underflowing_eps" in fact or _is_warming_up(fact, trend):
        return None
    # Updates shrink as training converges, so the best steps decide.
    lost = median(sorted(fractions)[: max(1, len(fractions) // 2)])
    if lost < _MIN_LOST_FRACTION:
        return None
    message = (
        f"{lost:.0%} of the weights that have a gradient do not change in a step, because the update of the "
        f"optimizer{format_location(fact, 'created at')} rounds away in {fact['half_dtype']}."
    )
    advice = "Keep the weights in float32, and run the forward pass under torch.autocast."
    data = _build_data(fact, "dtype_source", lost_fraction=lost)
    message += format_origin(data, "The weights are cast at")
    return UPDATE_UNDERFLOW.create_issue(
        0, message, data, "info" if trend.has_changed(-0.5) else None, advice
    )


def _check_ascent(fact: UpdateFact, trend: LossTrend) -> Issue | None:
    causes = [sample.get("ascent") for sample in fact["samples"][:8]]
    cause = causes[-1]
    if cause is None or causes.count(cause) < max(2, len(causes) - 1):
        return None
    if not trend.has_changed(-0.01 if cause == "loss" else 0.01):
        return None
    key = "sign_source" if cause == "loss" else "source"
    data = _build_data(fact, key, "source" if cause == "maximize" else "loss_source", cause=cause)
    location = format_location(data)
    if cause == "loss":
        mistake, advice = f"The loss passed to backward(){location} has its sign inverted", "Negate it."
    elif cause == "maximize":
        mistake, advice = f"The optimizer{location} has maximize=True", "Remove maximize=True."
    else:
        mistake = f"The update after backward(){location} adds the gradient to the weights"
        advice, data["fix"] = "Subtract it.", "p -= lr * p.grad"
    initial, recent = (format_number(median(window)) for window in trend.get_windows())
    message = f"{mistake}, so training increases the error: the loss has gone from {initial} to {recent}."
    message += format_origin(data, "The loss is computed at" if cause == "loss" else "The update is at")
    return GRADIENT_ASCENT.create_issue(0, message, data, advice=advice)


def _check_zero_lr(fact: UpdateFact, trend: LossTrend) -> Issue | None:
    if any(sample["lr"] != 0 for sample in fact["samples"]) or _is_warming_up(fact, trend):
        return None
    message = (
        f"The learning rate of the optimizer{format_location(fact, 'created at')} is exactly 0, so no weight "
        "changes."
    )
    data = _build_data(fact, "lr_source", lr=0.0, update_ratio=0.0)
    message += format_origin(data, "It is set at")
    return LEARNING_RATE_TOO_LOW.create_issue(0, message, data, "critical", "Set a positive learning rate.")


def _check_low_lr(fact: UpdateFact, trend: LossTrend, is_trained: bool) -> Issue | None:
    samples = fact["samples"]
    ratio, lr = max(sample["max_ratio"] for sample in samples), max(sample["lr"] or 0.0 for sample in samples)
    is_large = fact["parameter_count"] >= _LARGE_MODEL_PARAMETERS
    if ratio > (_MAX_LOW_RATIO_OF_LARGE_MODEL if is_large else MAX_LOW_RATIO) or lr > _MAX_LOW_LR:
        return None
    if _is_warming_up(fact, trend) or trend.has_changed(-0.1):
        return None
    if not lr:  # a hand-written update, whose rate is inferred from the gradient
        lr = max(sample["step_size"] for sample in samples)
        if lr > _MAX_LOW_LR:
            return None
    if is_trained and lr >= _MIN_FINE_TUNING_LR:
        return None
    data = _build_data(fact, "lr_source", lr=lr, update_ratio=ratio)
    message = (
        f"With {_format_learning_rate(lr, fact, data)}, a step changes the "
        f"weights by at most {format_number(ratio)} of their size, where {_TYPICAL_RATIO:g} is typical, and "
        "the loss hardly falls."
    )
    advice = "Raise the learning rate a hundredfold or more."
    return LEARNING_RATE_TOO_LOW.create_issue(0, message, data, None, advice)


def _check_high_lr(fact: UpdateFact, trend: LossTrend, has_loader: bool) -> Issue | None:
    largest = max(fact["samples"], key=lambda sample: sample["ratio"])
    ratio, first_loss = largest["ratio"], trend.early[0]
    if ratio < MIN_HIGH_RATIO or first_loss <= 0 or trend.min_loss < 0:
        return None
    growth = max(trend.early) / first_loss
    recent_loss = median(trend.get_windows()[1])
    # Without a loader, this may be reinforcement learning, whose loss grows with the episodes.
    has_jumped = growth >= 2 if has_loader else growth >= 100 or max(trend.early[:5]) >= 10 * first_loss
    is_extreme = ratio >= _MIN_EXTREME_RATIO
    has_recovered = not trend.has_nonfinite and recent_loss < (0.5 if is_extreme else 0.85) * first_loss
    if not (has_jumped or (is_extreme and (trend.has_nonfinite or trend.count >= 50))):
        return None
    is_overwritten = has_jumped and ratio >= _MIN_OVERWRITING_RATIO and growth >= _MIN_OVERWRITING_GROWTH
    if has_recovered and not (is_overwritten and recent_loss > _MAX_CONVERGED_LOSS_FRACTION * first_loss):
        return None
    lr = fact["samples"][0]["step_size"] if fact["is_manual"] else largest["lr"]
    outcome = "became NaN or infinite" if trend.has_nonfinite else f"is now {format_number(recent_loss)}"
    data = _build_data(fact, "lr_source", lr=lr, update_ratio=ratio)
    message = (
        f"With {_format_learning_rate(lr, fact, data)}, one step changed the "
        f"weights by {format_number(ratio)} times their size, where {_TYPICAL_RATIO:g} is typical. The loss "
        f"began at {format_number(first_loss)}, reached {format_number(max(trend.early))}, and {outcome}."
    )
    if has_recovered:
        advice = "The loss has recovered, but a lower learning rate or a warm-up will probably end lower."
        return LEARNING_RATE_TOO_HIGH.create_issue(0, message, data, "info", advice)
    advice = "Lower the learning rate tenfold or more, and check that inputs and targets are near unit scale."
    return LEARNING_RATE_TOO_HIGH.create_issue(0, message, data, None, advice)
