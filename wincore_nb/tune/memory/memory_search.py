"""Times the recipes that are predicted to fit, and keeps the fastest whose gradient is right."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from wincore_nb._torch import private_api
from wincore_nb.benchmarking.selection import is_significant_speedup
from wincore_nb.benchmarking.timer import Speedup, Timing
from wincore_nb.memory.oom_snapshot import is_out_of_memory_error
from wincore_nb.results.formatting import format_size
from wincore_nb.tune.deadline import DeadlineExceeded
from wincore_nb.tune.memory import memory_changes
from wincore_nb.tune.memory.memory_profiler import MemoryProfiler, release_error
from wincore_nb.tune.memory.peak_model import MemoryPlan
from wincore_nb.tune.memory.planner import MemoryPlanner, PlanBisection, Strategy
from wincore_nb.tune.memory.report import MemoryTrial
from wincore_nb.tune.memory.verification import choose_sample_count, find_mixing_reason
from wincore_nb.tune.recipe import RecipeChange
from wincore_nb.tune.trial_evaluator import TrialEvaluator

USABLE_FRACTION = 0.92  # of the limit; the rest is for fragmentation and the prediction's error
_MAX_PREDICTION_ERROR = 0.1
_MIN_OUTPUT_FRACTION = 0.002  # of the limit; how the loss treats smaller outputs hardly affects the peak
_MIN_COMPILE_S = 15.0


@dataclass
class MemoryCandidate:
    """A recipe: `changes`, which `planner` has traced, and a `plan` on top of them."""

    changes: list[RecipeChange]
    planner: MemoryPlanner
    plan: MemoryPlan
    trial: MemoryTrial
    timing: Timing | None
    is_too_large: bool


class MemorySearch:
    """Searches for the fastest recipe of the given `kinds` whose peak is at most `limit_bytes`.

    The budget applies only once a recipe fits, since any answer is better than none.

    Attributes:
        baseline: The planner of the unmodified code, or None if it could not be traced.
        planners: Each traced set of changes, with its planner.
        candidates: Every recipe that was tried.
        failures: The single changes that broke the code.
        trace_failure: Why the latest trace that failed did so.
        mixing_reason: Why micro-batches would change the mathematics, or None.
    """

    def __init__(
        self,
        profiler: MemoryProfiler,
        kinds: Collection[str],
        limit_bytes: int,
        report_status: Callable[[str], object],
    ) -> None:
        self.profiler, self.loop, self.limit_bytes = profiler, profiler.loop, limit_bytes
        self.baseline: MemoryPlanner | None = None
        self.planners: list[tuple[list[RecipeChange], MemoryPlanner]] = []
        self.candidates: list[MemoryCandidate] = []
        self.failures: list[MemoryTrial] = []
        self.mixing_reason: str | None = None
        self.trace_failure = ""
        self._kinds, self._report_status = kinds, report_status
        self._deadline, self._evaluator = profiler.runner.deadline, TrialEvaluator(profiler.runner)
        self._can_split: bool | None = None
        self._allocator_changes: list[RecipeChange] = []

    def find_best(self) -> MemoryCandidate | None:
        self.baseline = self._trace_changes([])
        if self.baseline and self.baseline.predict_peak(MemoryPlan()).total_bytes <= self.limit_bytes:
            self._try_candidate([], self.baseline, MemoryPlan())
        best = None
        for changes in self._iter_change_sets():
            uses_fp32 = all(each.kind != "amp" for each in changes)
            if best and (not self._has_time() or (uses_fp32 and self._prefers_amp(best))):
                break
            if traced := self._trace_working_changes(changes):
                self._try_plans(*traced, is_optional=best is not None)
                best = self._select_best()
        if (best := self._select_best()) and best.trial.code:
            self._try_variants(best)
        return self._select_best()

    def _has_time(self, needed_s: float = 0.0) -> bool:
        return self._deadline.budget_s - self._deadline.get_elapsed_s() > needed_s

    def _prefers_amp(self, best: MemoryCandidate) -> bool:
        """Return whether fp32 need not be tried. On a CPU, 16-bit arithmetic may be slower."""
        return self.loop.device.type != "cpu" and any(each.kind == "amp" for each in best.changes)

    def _iter_change_sets(self) -> Iterator[list[RecipeChange]]:
        """Yield the changes with and without mixed precision, each with and without the chunked loss."""
        changes = memory_changes.propose_base_changes(self.loop, self._kinds, self.baseline, self.limit_bytes)
        precisions = [{"tf32"}] * ("amp" in changes) + [{"amp", "channels_last"}]
        for excluded in precisions:
            for also_excluded in [set(), {"chunked_loss"}][: 1 + ("chunked_loss" in changes)]:
                yield [change for kind, change in changes.items() if kind not in excluded | also_excluded]

    def _trace_working_changes(
        self, changes: list[RecipeChange]
    ) -> tuple[list[RecipeChange], MemoryPlanner] | None:
        """Trace `changes` without those that break the code, unless that repeats an earlier trace."""
        planner, working = self._trace_changes(changes, records_failure=False), changes
        if planner is None:
            planner, working = self.baseline, []
            for change in changes:
                if extended := self._trace_changes([*working, change]):
                    planner, working = extended, [*working, change]
        if planner is None or any(working == earlier for earlier, _ in self.planners):
            return None
        if chunking := self._find_ineffective_chunking(working, planner):
            reason = "the logits come from another kind of layer, or some operation needs all of them"
            self._add_failure(chunking, reason)
            return None  # the next set of changes omits it
        self.planners.append((working, planner))
        return working, planner

    def _find_ineffective_chunking(
        self, changes: list[RecipeChange], planner: MemoryPlanner
    ) -> RecipeChange | None:
        """Return the chunked loss among `changes`, if the step still stores its log-probabilities."""
        if self.baseline and 2 * planner.count_stored_bytes(
            "_log_softmax"
        ) > self.baseline.count_stored_bytes("_log_softmax"):
            return next((each for each in changes if each.kind == "chunked_loss"), None)
        return None

    def _trace_changes(
        self, changes: list[RecipeChange], records_failure: bool = True
    ) -> MemoryPlanner | None:
        if not changes and self.baseline:
            return self.baseline
        self._report_status("predicting memory")
        with self._record_failure(changes[-1] if changes and records_failure else None):
            return self.profiler.build_planner(memory_changes.build_recipe(changes), self._kinds)
        return None

    @contextmanager
    def _record_failure(self, change: RecipeChange | None) -> Iterator[None]:
        """End the block at an error, since a change may break the user's step in any way."""
        try:
            yield
        except Exception as error:
            release_error(error)
            self.trace_failure = self._describe_failure(MemoryTrial("", "", "failed"), error).reason
            if change:
                self._add_failure(change, self.trace_failure)

    def _add_failure(self, change: RecipeChange, reason: str) -> None:
        if all(each.kind != change.kind for each in self.failures):
            label = memory_changes.describe_changes([change])
            self.failures.append(MemoryTrial(change.kind, label, "failed", reason))

    def _describe_failure(self, trial: MemoryTrial, error: BaseException) -> MemoryTrial:
        failure = self._evaluator.record_failure(trial, error)
        return replace(trial, outcome=failure.outcome, reason=failure.reason)

    def restrict_planner(self, changes: list[RecipeChange], planner: MemoryPlanner) -> MemoryPlanner:
        """Return `planner` without micro-batches, unless they leave the mathematics unchanged."""
        if self._can_split is None and planner.split_models and planner.batch_size > 1:
            self._can_split = False
            with self._record_failure(RecipeChange("micro_batches", "micro-batches")):
                self._report_status("checking micro-batches")
                self.mixing_reason = find_mixing_reason(self.profiler, planner, self.baseline)
                self._can_split = self.mixing_reason is None
        if not self._can_split:
            return replace(planner, split_models=())
        peak_model = planner.peak_model
        output_fraction = peak_model.count_output_bytes(planner.batch_size) / self.limit_bytes
        if peak_model.has_sample_loss is None and output_fraction > _MIN_OUTPUT_FRACTION:
            peak_model.has_sample_loss = False
            with self._record_failure(None):
                peak_model.has_sample_loss = self.profiler.detect_sample_loss(changes, planner.split_models)
        return planner

    def _try_plans(self, changes: list[RecipeChange], planner: MemoryPlanner, is_optional: bool) -> None:
        """Try each strategy, and then the smallest plan if no other fits."""
        max_bytes = USABLE_FRACTION * self.limit_bytes
        if planner.predict_peak(MemoryPlan()).total_bytes <= max_bytes and (
            not self._try_plan(changes, planner, MemoryPlan()).is_too_large
        ):
            return
        planner, has_fitted = self.restrict_planner(changes, planner), is_optional
        for strategy in planner.rank_strategies(max_bytes):
            has_fitted = self._try_strategy(changes, planner, strategy, has_fitted)
        smallest, max_bytes = planner.create_smallest_plan(), (1 + _MAX_PREDICTION_ERROR) * self.limit_bytes
        if not has_fitted and planner.predict_peak(smallest).total_bytes <= max_bytes:
            self._try_plan(changes, planner, smallest)

    def _try_strategy(
        self, changes: list[RecipeChange], planner: MemoryPlanner, strategy: Strategy, has_fitted: bool
    ) -> bool:
        """Look for the cheapest plan of `strategy` that fits. Return whether any recipe has fitted so far."""
        bisection = PlanBisection(planner, strategy, USABLE_FRACTION * self.limit_bytes)
        while (not has_fitted or self._has_time()) and (plan := bisection.propose_plan()) is not None:
            candidate = self._try_plan(changes, planner, plan)
            if candidate.timing:
                bisection.record_fit(plan)
                has_fitted = True
            elif candidate.is_too_large:
                bisection.record_failure(plan, max(0, (candidate.trial.peak_bytes or 0) - self.limit_bytes))
            else:
                break
        return has_fitted

    def _try_plan(
        self, changes: list[RecipeChange], planner: MemoryPlanner, plan: MemoryPlan
    ) -> MemoryCandidate:
        """Try a plan. From the first one that runs out of memory, recipes also reduce fragmentation."""
        candidate = self._try_candidate([*changes, *self._allocator_changes], planner, plan)
        if candidate.is_too_large and not self._allocator_changes:
            self._allocator_changes = memory_changes.propose_allocator_change(self.loop)
            return self._try_candidate([*changes, *self._allocator_changes], planner, plan)
        return candidate

    def _try_variants(self, best: MemoryCandidate) -> None:
        """Try the changes that mainly affect speed, with the plan of `best`."""
        others = [each for each in best.changes if each.kind != "channels_last"]
        if others != best.changes and self._has_time():
            self._try_candidate(others, best.planner, best.plan)
        best = self._select_best() or best
        is_compiled = any(isinstance(each, private_api.OptimizedModule) for each in self.loop.models)
        if (
            "compile" in self._kinds
            and best.planner.blocks
            and not is_compiled
            and self._has_time(_MIN_COMPILE_S)
        ):
            change = memory_changes.propose_block_compilation(self.loop, best.planner.blocks)
            self._deadline.reserved_s = 0.0
            try:
                self._try_candidate([*best.changes, change], best.planner, best.plan)
                self._select_best()  # its verification may compile again, so the budget applies to that too
            finally:
                self._deadline.reserved_s = -math.inf

    def _try_candidate(
        self, changes: list[RecipeChange], planner: MemoryPlanner, plan: MemoryPlan
    ) -> MemoryCandidate:
        """Measure the peak and the time of a recipe under the limit, once."""
        for earlier in self.candidates:
            if (earlier.changes, earlier.plan) == (changes, plan):
                return earlier
        recipe = memory_changes.build_recipe([*changes, *memory_changes.convert_plan(self.loop, plan)])
        self._report_status(label := memory_changes.describe_changes(recipe.changes))
        code, predicted = self.profiler.runner.formatter.render_code(recipe), planner.predict_peak(plan)
        trial = MemoryTrial("memory", label, "slower", code=code, predicted_bytes=predicted.total_bytes)
        started_s, timing, is_too_large = self._deadline.get_elapsed_s(), None, False
        try:
            with self.profiler.open_trial(self.limit_bytes):
                trial = replace(trial, peak_bytes=(peak_bytes := self.profiler.measure_peak_bytes(recipe)))
                if peak_bytes > self.limit_bytes:
                    reason = f"it needs {format_size(peak_bytes - self.limit_bytes)} more"
                    trial, is_too_large = replace(trial, outcome="failed", reason=reason), True
                else:
                    timing = self.profiler.runner.time_recipe(recipe, with_loading=False)
        except (Exception, DeadlineExceeded) as error:
            release_error(error)
            trial, is_too_large = self._describe_failure(trial, error), is_out_of_memory_error(error)
        seconds = self._deadline.get_elapsed_s() - started_s
        trial = replace(trial, step_s=timing.median_s if timing else None, seconds=seconds)
        self.candidates.append(MemoryCandidate(changes, planner, plan, trial, timing, is_too_large))
        return self.candidates[-1]

    def get_unmodified_candidate(self) -> MemoryCandidate | None:
        return next((each for each in self.candidates if each.timing and not each.trial.code), None)

    def _select_best(self) -> MemoryCandidate | None:
        """Return the fastest timed candidate that passes its verification."""
        unmodified = self.get_unmodified_candidate()
        for candidate in sorted(self.candidates, key=lambda each: each.trial.step_s or math.inf):
            if candidate is unmodified or candidate.timing is None:
                break
            if unmodified and unmodified.timing:
                speedup = Speedup.from_timings([unmodified.timing], [candidate.timing])
                candidate.trial = replace(candidate.trial, speedup=speedup)
                if not is_significant_speedup(speedup):
                    candidate.trial = replace(candidate.trial, outcome="within noise")
                    continue
            if candidate.trial.outcome == "slower" and candidate.trial.drift is None:
                self._verify_candidate(candidate)
            if candidate.trial.outcome == "slower":
                return candidate
        return unmodified

    def _verify_candidate(self, candidate: MemoryCandidate) -> None:
        """Compare with the unmodified code, on as many samples as that can hold without the limit."""
        self._report_status("verifying the gradient")
        sample_count = choose_sample_count(self.baseline, self.profiler.available_bytes)
        try:
            result = self.profiler.verify_update(candidate.changes, candidate.plan, sample_count)
        except (Exception, DeadlineExceeded) as error:
            release_error(error)
            failure = self._describe_failure(candidate.trial, error)
            candidate.trial = replace(failure, reason=f"the gradient could not be verified: {failure.reason}")
            return
        candidate.trial = replace(
            candidate.trial,
            outcome="wrong" if result.error else "slower",
            reason=result.error or "",
            drift=result.drift,
            rounding_drift=result.rounding_drift,
            verified_samples=result.sample_count,
        )
