"""Detects the straggler of a distributed job: the rank that the others wait for.

Collectives make every rank's step equally long, so ranks are compared by their time outside collectives.
"""

from __future__ import annotations

import numpy as np

from wincore_nb.diagnostics.checks import CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.rule import IssueType, Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.time_breakdown import MIN_WARNING_WAIT_PER_STEP_S, MIN_WARNING_WAIT_S
from wincore_nb.record.ranks import RANK_PHASES, WAIT_INDEX, compute_own_seconds, compute_rank_quantile
from wincore_nb.record.schema import STEP_PHASES, Array
from wincore_nb.results.formatting import format_duration, format_list

RANK_STRAGGLER = IssueType("rank_straggler", "warning")

# A rank is late in an interval if its time outside collectives exceeds the median rank's by both of these.
_MIN_EXCESS_STEP_FRACTION = 0.2
_MIN_EXCESS_DEVIATIONS = 6.0  # median absolute deviations; among many ranks, some are slow by chance
_MIN_RANKS_FOR_STATISTICS = 5
# A straggler has a range of intervals in which late ones outnumber the others by this many.
_MIN_NET_LATE_INTERVALS = 6

_LABELS = {phase.name: phase.label for phase in STEP_PHASES} | {
    "validation": "validation",
    "checkpoint": "saving checkpoints",
}
_COMPUTE_ADVICE = "Check that rank for larger batches, a slower or hotter GPU, or another process on its GPU."
_ADVICE = {
    "data": "Check its data shard, its disk and its DataLoader workers.",
    "h2d": "Check its PCIe link with %topology and %doctor.",
    "other": "Check for logging or metrics that only this rank computes.",
    "validation": "Distribute validation over the ranks, or validate less often.",
    "checkpoint": "wc.io.Checkpointer writes in the background.",
}


class StragglerRule(Rule):
    """Reports `rank_straggler` for the rank that causes the most waiting, with its slow phase."""

    scope = RuleScope.JOB
    issue_types = (RANK_STRAGGLER,)

    @classmethod
    def assess_check(cls, code: str, context: RuleContext) -> CheckResult:
        if context.rank_times is None or context.record.start.get("world_size", 1) < 2:
            return CheckResult(code, "skipped", "It compares the ranks of a distributed job.")
        return CheckResult(code, "passed", "No rank was consistently slower than the others.")

    def evaluate(self, context: RuleContext) -> list[Issue]:
        rank_times = context.rank_times
        assert rank_times is not None
        phase_s = rank_times.get_interval_means()  # by rank, interval and phase
        excess_s, is_late = _find_late_intervals(phase_s)
        scores, starts, stops = _find_max_subarrays(np.where(np.isnan(excess_s), 0, np.where(is_late, 1, -1)))
        lost_s = np.where(is_late, excess_s, 0).sum(axis=1) * rank_times.interval_steps
        late_ranks = np.flatnonzero(scores >= _MIN_NET_LATE_INTERVALS).tolist()
        if not late_ranks:
            return []
        late_ranks.sort(key=lambda late_rank: -lost_s[late_rank])
        rank, *other_ranks = late_ranks
        intervals = slice(int(starts[rank]), int(stops[rank]))
        rank_phase_s = np.nanmean(phase_s[rank, intervals], axis=0)
        median_phase_s = np.nanmean(compute_rank_quantile(phase_s[:, intervals], 0.5), axis=0)
        phase_index = max(
            (index for index in range(len(RANK_PHASES)) if index != WAIT_INDEX),
            key=lambda index: rank_phase_s[index] - median_phase_s[index],
        )
        phase = RANK_PHASES[phase_index]
        delay_s = float(np.nanmean(excess_s[rank, intervals]))
        first_step = intervals.start * rank_times.interval_steps
        message = (
            f"Rank {rank} delays the other ranks by {format_duration(delay_s)} per step, from about step "
            f"{first_step:,}: {_LABELS[phase]} takes {format_duration(rank_phase_s[phase_index])}, compared "
            f"with a median of {format_duration(median_phase_s[phase_index])}. "
            f"{_ADVICE.get(phase, _COMPUTE_ADVICE)}"
        )
        if other_ranks:
            message += f" Also slow: {format_list('rank', other_ranks)}."
        data = {
            "rank": rank,
            "ranks": late_ranks,
            "phase": phase,
            "lost_seconds": float(lost_s[rank]),
            "last_step": intervals.stop * rank_times.interval_steps - 1,
        }
        is_warning = delay_s >= MIN_WARNING_WAIT_PER_STEP_S or lost_s[rank] >= MIN_WARNING_WAIT_S
        return [RANK_STRAGGLER.create_issue(first_step, message, data, "warning" if is_warning else "info")]


def get_straggler_rank(job_issues: list[Issue]) -> int | None:
    """Return the rank that the others wait for, or None."""
    return next((issue.data["rank"] for issue in job_issues if issue.code == RANK_STRAGGLER.code), None)


def _find_late_intervals(phase_s: Array) -> tuple[Array, np.ndarray]:
    """Return, by rank and interval, the seconds above the median rank and whether others waited for it."""
    own_s = compute_own_seconds(phase_s)
    excess_s = own_s - compute_rank_quantile(own_s, 0.5)
    has_many_ranks = len(own_s) >= _MIN_RANKS_FOR_STATISTICS
    min_excess_s = _MIN_EXCESS_STEP_FRACTION * compute_rank_quantile(phase_s.sum(axis=-1), 0.5)
    if has_many_ranks:
        deviation_s = compute_rank_quantile(np.abs(excess_s), 0.5)
        min_excess_s = np.maximum(min_excess_s, _MIN_EXCESS_DEVIATIONS * deviation_s)
    wait_s = compute_rank_quantile(phase_s[..., WAIT_INDEX], 0.75 if has_many_ranks else 1)
    return excess_s, (excess_s > min_excess_s) & (wait_s > excess_s / 2)


def _find_max_subarrays(scores: Array) -> tuple[Array, Array, Array]:
    """Return, for each row, the largest sum of consecutive columns and its start and stop indices."""
    prefix_sums = np.pad(scores.cumsum(axis=1), ((0, 0), (1, 0)))
    stops = (prefix_sums - np.minimum.accumulate(prefix_sums, axis=1)).argmax(axis=1)
    sums_before_stop = np.where(np.arange(prefix_sums.shape[1]) <= stops[:, None], prefix_sums, np.inf)
    starts = prefix_sums.shape[1] - 1 - sums_before_stop[:, ::-1].argmin(axis=1)
    rows = np.arange(len(prefix_sums))
    return prefix_sums[rows, stops] - prefix_sums[rows, starts], starts, stops
