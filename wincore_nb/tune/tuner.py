"""Greedy search: tries each change on top of those kept so far, then times the final combination."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial, reduce

from wincore_nb.benchmarking.selection import is_significant_speedup
from wincore_nb.tune import tradeoff_candidates
from wincore_nb.tune.background_compiler import COMPILED_KINDS, BackgroundCompiler, has_spare_resources
from wincore_nb.tune.candidates import CANDIDATE_GENERATORS
from wincore_nb.tune.data_wait import waits_for_data
from wincore_nb.tune.deadline import DeadlineExceeded
from wincore_nb.tune.final_timer import FinalTimer
from wincore_nb.tune.loop_gains import LoopGainTracker
from wincore_nb.tune.recipe import IN_USE, LOADER_KINDS, Proposal, Recipe, RecipeChange
from wincore_nb.tune.recipe_inspection import find_early_rejection
from wincore_nb.tune.report import TuneTrial
from wincore_nb.tune.search_order import (
    COMPUTE_KINDS,
    GRAPH_KINDS,
    HOST_OVERHEAD_KINDS,
    INTERDEPENDENT_KINDS,
    SUPERSEDED_KINDS,
    add_change,
    find_superseding_change,
    list_kinds_in_order,
    needs_prefetcher,
)
from wincore_nb.tune.trial_evaluator import TrialEvaluator

_MIN_RETRY_SPEEDUP = 1.15  # a rejected change is retried once the step is this much faster
_MIN_COMPILE_S, _MIN_CACHE_LOAD_S, _CACHED_COMPILE_TRIAL_S = 8.0, 4.0, 12.0
_MIN_WHOLE_MODEL_COMPILE_S = 60.0  # for a model that has already been compiled by block
_TIMINGS_PER_GREEDY_SEARCH = 64


class RecipeTuner:
    """Searches for the fastest recipe made of the given `kinds` of change.

    Attributes:
        best: The changes kept so far.
        compiler: The subprocess that compiles during other trials. Close it after the search.
        trials: The latest trial of each change, by label.
        final_timer: The timings of the full loop with and without `best`.
        loop_gains: What each kept change gains in the full loop.
    """

    def __init__(
        self, evaluator: TrialEvaluator, kinds: Collection[str], report_status: Callable[[str], object]
    ) -> None:
        self.evaluator, self.runner, self.deadline = evaluator, evaluator.runner, evaluator.deadline
        self.baseline = self.best = Recipe()
        self.compiler = BackgroundCompiler(self.runner)
        self.trials: dict[str, TuneTrial] = {}
        self.final_timer = FinalTimer(evaluator)
        self.loop_gains = LoopGainTracker(evaluator, self.final_timer)
        self._kinds, self._report_status = kinds, report_status
        self._total_speedup, self._compilation_reserve_s = 1.0, 0.0
        # Label -> the change, and the total speed-up at the time of its trial.
        self._rejected: dict[str, tuple[RecipeChange, float]] = {}

    def search_recipes(self, verdict: str) -> None:
        """Try every kind, starting with those that address the bottleneck `verdict`."""
        order = list_kinds_in_order(verdict)
        # A graph's memory pool would make a spill worse, and would rule out checkpointing.
        combines_kinds = verdict != "vram-spill" and self._is_budget_short()
        combined_kinds = self._try_usual_combination() if combines_kinds else []
        for kind in order:
            if kind not in combined_kinds:
                self._try_kind(kind)
            if kind == max(INTERDEPENDENT_KINDS, key=order.index):
                self._retry_interdependent_changes()
        self._retry_rejected_changes(order)
        for kind in HOST_OVERHEAD_KINDS:
            if kind not in combined_kinds:
                self._try_kind(kind)
        self._try_kind("loss_prefetch")
        # The following trials rarely gain as much as compilation, so they leave time for it.
        self._compilation_reserve_s = _CACHED_COMPILE_TRIAL_S if self.compiler.recipe else 0.0
        for kind in ("amp", "channels_last"):
            if kind in combined_kinds:
                self._try_removal(kind)
        self._try_kind("cudnn")
        self._compilation_reserve_s = 0.0
        self._try_compilation()
        self._time_best_recipe()
        for kind in ("checkpointing", "batch"):
            if kind not in order:
                self._try_kind(kind)
        self._time_best_recipe()

    def start_background_compiler(self) -> None:
        """Start compiling under the changes that most models keep, if the machine has resources to spare."""
        peak_bytes = self.evaluator.measure_peak_bytes(self.baseline)
        if "compile" not in self._kinds or not has_spare_resources(self.runner, peak_bytes):
            return
        changes = self._list_first_changes(
            ("tf32", "amp", "channels_last", "compile", "graphs"), self.baseline
        )
        recipe = reduce(add_change, changes, self.baseline)
        if "compile" in recipe:
            self.compiler.start_compiling(recipe.without_kind("graphs"), expects_graphs="graphs" in recipe)

    def _is_budget_short(self) -> bool:
        """Return whether a separate trial of each change would leave too little time to compile for a GPU."""
        search_s = _TIMINGS_PER_GREEDY_SEARCH * self.evaluator.estimate_timing_cost_s(self.baseline, False)
        return self.runner.loop.device.type == "cuda" and search_s > self.deadline.get_remaining_s() / 3

    def _try_usual_combination(self) -> list[str]:
        """Try the kinds that most loops keep in one trial, and return the kinds that were kept."""
        changes = self._list_first_changes((*INTERDEPENDENT_KINDS, *HOST_OVERHEAD_KINDS), self.best)
        if len(changes) < 2:
            return []
        trial = self._try_changes(*changes)
        eager_changes = [change for change in changes if change.kind not in GRAPH_KINDS]
        if trial.outcome == "failed" and 1 < len(eager_changes) < len(changes):
            trial = self._try_changes(*eager_changes)  # the model may not be capturable
        self._record_kept_parts(trial, changes)
        return [change.kind for change in self.best.changes]

    def _record_kept_parts(self, trial: TuneTrial, changes: Iterable[RecipeChange]) -> None:
        """Add a row for each of `changes` that the combined `trial` kept."""
        for change in filter(self.best.changes.__contains__, changes):
            part = TuneTrial(change.kind, change.label, "kept", "timed only in combination")
            self.trials[change.label] = replace(part, drift=trial.drift, code=trial.code)

    def _try_removal(self, kind: str) -> None:
        """Try the best recipe without a change that was timed only in combination. TF32 stands in for AMP."""
        (change,), best = self.best.select_kinds(kind).changes, self.best
        substitutes = self._list_first_changes(SUPERSEDED_KINDS.get(kind, ()), best.without_kind(kind))
        candidate = reduce(add_change, substitutes, best.without_kind(kind))
        label = f"{substitutes[0].label} instead of {change.label}" if substitutes else f"No {change.label}"
        trial = TuneTrial(substitutes[0].kind if substitutes else "together", label, "no time")
        self._run_trial(
            trial,
            lambda: self._adopt_if_kept(self.evaluator.evaluate_trial(trial, best, candidate), candidate),
        )

    def _try_compilation(self) -> None:
        """Try compiling, from the subprocess's cache if it compiled under the changes that were kept."""
        recipe, is_cached = self.compiler.recipe, False
        if recipe and recipe.without_kind("compile") == self.best.select_kinds(*COMPILED_KINDS):
            self._report_status("compiling in the background")
            self.final_timer.reserve_time(self.best)
            self.compiler.wait_for_cache(_MIN_CACHE_LOAD_S)
            is_cached = self.compiler.has_succeeded
        self.compiler.close()
        if not is_cached:  # the workers of an aborted compilation keep running, and would add noise
            self._time_best_recipe()
        self._try_kind("compile", 0.0 if is_cached else _MIN_COMPILE_S)
        if "compile" in self.best and "graphs" not in self.best:
            self._try_kind("graphs")
            if "graphs" in self.best and "optimizer_graph" not in self.best:
                self._try_kind("optimizer_graph")
        if "compile" in self.best:
            self._retry_loading_changes()

    def _retry_loading_changes(self) -> None:
        """Retry the changes to data loading that were timed with a slower step."""
        for change, _ in list(self._rejected.values()):
            if change.kind in LOADER_KINDS and self._is_still_applicable(change):
                self._try_change(change)
        self._try_kind("loss_prefetch")

    def _try_change(self, change: RecipeChange, setup_s: float = 0.0) -> None:
        """Try `change`, first together with prefetching to the GPU if it may gain nothing without that."""
        kinds = ["prefetch"] if needs_prefetcher(change) and "prefetch" not in self.best else []
        if others := self._list_first_changes(kinds, add_change(self.best, change)):
            self._record_kept_parts(self._try_changes(change, *others), [change, *others])
        if change not in self.best.changes:
            self._try_changes(change, setup_s=setup_s)

    def _retry_interdependent_changes(self) -> None:
        """Retry rejected changes in combination.

        Launch overhead hides the benefit of faster kernels, and slow kernels hide the benefit of CUDA
        graphs.
        """
        rejected = [
            each
            for each in self._rejected.values()
            if each[0].kind in INTERDEPENDENT_KINDS and self._is_still_applicable(each[0])
        ]
        if "graphs" in self.best:
            for change, speedup_at_trial in rejected:
                if change.kind in COMPUTE_KINDS and speedup_at_trial < self._total_speedup:
                    self._try_changes(change)
            return
        changes = [change for change, _ in rejected if change.label in self.trials]
        if all(change.kind != "graphs" for change in changes):  # only graphs can offset a slower change
            changes = [change for change in changes if self.trials[change.label].outcome == "within noise"]
        if len(changes) > 1:
            self._try_changes(*changes)

    def _retry_rejected_changes(self, kinds: Collection[str]) -> None:
        """Retry changes rejected before the loop became faster, since the bottleneck may have moved."""
        for label in sorted(self._rejected, key=lambda label: self._rejected[label][0].kind != "graphs"):
            change, speedup_at_trial = self._rejected[label]
            # Any speed-up justifies retrying workers, which are timed only if the step waits for data.
            min_ratio = 1.0 if change.kind == "workers" else _MIN_RETRY_SPEEDUP
            is_faster = self._total_speedup > speedup_at_trial * min_ratio
            if change.kind in kinds and is_faster and self._is_still_applicable(change):
                self._try_change(change)
                if change.kind == "graphs" and "graphs" in self.best:
                    self._retry_interdependent_changes()

    def _is_still_applicable(self, change: RecipeChange) -> bool:
        """Return whether `change` is neither in the best recipe nor superseded by a change in it."""
        if find_superseding_change(self.best, change.kind):
            return False
        if change.kind == "workers":
            kept_count: int = self.best.merge_loader_options().get("num_workers", -1)
            return bool(change.loader_options["num_workers"] > kept_count)
        return change.kind not in self.best

    def _time_best_recipe(self) -> None:
        if self.best != self.final_timer.recipe:
            self._report_status("timing the combination")
            self.final_timer.time_recipe(self.best)

    def _propose_changes(self, kind: str, recipe: Recipe) -> Proposal:
        if superseding := find_superseding_change(recipe, kind):
            return f"it is unnecessary with {superseding.label}"
        loop = self.runner.loop
        self.runner.revert_recipe()
        changes = CANDIDATE_GENERATORS[kind][1](loop, recipe)
        return changes if isinstance(changes, str) else loop.find_obstacle(changes[0]) or changes

    def _list_first_changes(self, kinds: Iterable[str], recipe: Recipe) -> list[RecipeChange]:
        """Return the first proposal of each of `kinds` that applies to `recipe` and the earlier ones."""
        changes: list[RecipeChange] = []
        for kind in filter(self._kinds.__contains__, kinds):
            if not isinstance(
                proposal := self._propose_changes(kind, reduce(add_change, changes, recipe)), str
            ):
                changes.append(proposal[0])
        return changes

    def _try_kind(self, kind: str, setup_s: float = 0.0) -> None:
        if kind not in self._kinds:
            return
        if isinstance(changes := self._propose_changes(kind, self.best), str):
            label, is_in_use = CANDIDATE_GENERATORS[kind][0], changes == IN_USE
            self.trials[label] = TuneTrial(kind, label, "in use" if is_in_use else "not tried", changes)
            return
        for change in changes:
            if change not in self.best.changes and (kind != "workers" or self._is_still_applicable(change)):
                self._try_change(change, setup_s)
            if kind == "compile":
                setup_s = _MIN_WHOLE_MODEL_COMPILE_S

    def _try_changes(self, change: RecipeChange, *others: RecipeChange, setup_s: float = 0.0) -> TuneTrial:
        """Run one trial of the given changes on top of the best recipe."""
        label = " + ".join(each.label for each in (change, *others))
        kind = "together" if others else change.kind
        with_loading = change.kind in (*LOADER_KINDS, "loss_prefetch")  # which overlaps loading with the GPU
        candidate = reduce(add_change, (change, *others), self.best)
        trial = TuneTrial(kind, label, "no time", with_loading=with_loading)
        trial = self._run_trial(trial, partial(self._evaluate_change, trial, change, candidate), setup_s)
        if trial.outcome in ("within noise", "slower") or (with_loading and trial.outcome == "not tried"):
            self._rejected[change.label] = change, self._total_speedup
        return trial

    def _run_trial(
        self, trial: TuneTrial, evaluate: Callable[[], TuneTrial], setup_s: float = 0.0
    ) -> TuneTrial:
        """Record the result of `evaluate`, if there is time for `setup_s`, two timings and the final one."""
        self._report_status(label := trial.label)
        started_s = self.deadline.get_elapsed_s()
        self.final_timer.reserve_time(self.best)
        self.deadline.reserved_s += self._compilation_reserve_s
        needed_s = setup_s + 2 * self.evaluator.estimate_timing_cost_s(self.best, trial.with_loading)
        if self.deadline.get_remaining_s() < needed_s and not any(t.speedup for t in self.trials.values()):
            self.final_timer.release_time()  # without a measured change, it would have nothing to time
            needed_s = setup_s
        try:
            has_time = self.deadline.get_remaining_s() >= needed_s
            trial = evaluate() if has_time else replace(trial, reason="too little of the budget was left")
        except (Exception, DeadlineExceeded) as error:
            trial = self.evaluator.record_failure(trial, error)
        if label not in self.trials or trial.outcome != "no time":
            self.trials.pop(label, None)
            self.trials[label] = replace(trial, seconds=self.deadline.get_elapsed_s() - started_s)
        return trial

    def _evaluate_change(self, trial: TuneTrial, change: RecipeChange, candidate: Recipe) -> TuneTrial:
        """Complete `trial` for `candidate` (the best recipe plus `change`), and adopt it if faster."""
        kind = change.kind
        uses_workers = change.loader_options.get("num_workers", 1) > 0
        if kind in ("workers", "queue") and uses_workers and not waits_for_data(self.evaluator, self.best):
            return replace(trial, outcome="not tried", reason="the step does not wait for the loader")
        if rejection := find_early_rejection(self.runner, trial, change, self.best, candidate):
            return rejection
        # Trade-offs exclude graphs, whose memory an incomplete batch or a validation pass cannot reuse.
        eager_recipe = self.best.without_kind(*GRAPH_KINDS, "compile")
        if kind == "batch":
            return tradeoff_candidates.evaluate_largest_batch(self.evaluator, trial, eager_recipe)
        if kind == "checkpointing":
            trial = tradeoff_candidates.evaluate_checkpointing(self.evaluator, trial, eager_recipe, change)
            is_faster = trial.speedup and is_significant_speedup(trial.speedup) and eager_recipe == self.best
            return self._adopt_if_kept(replace(trial, outcome="kept"), candidate) if is_faster else trial
        result = self.evaluator.evaluate_trial(trial, self.best, candidate)
        if kind == "compile" and "graphs" in candidate and result.outcome in ("failed", "wrong", "slower"):
            without_graphs = candidate.without_kind(*GRAPH_KINDS)
            if (retrial := self.evaluator.evaluate_trial(trial, self.best, without_graphs)).outcome == "kept":
                result, candidate = retrial, without_graphs
        return self._adopt_if_kept(result, candidate)

    def _adopt_if_kept(self, trial: TuneTrial, recipe: Recipe) -> TuneTrial:
        if trial.outcome == "kept" and trial.speedup:
            for label in (change.label for change in self.best.changes if change not in recipe.changes):
                reason = f"replaced by {trial.label}"
                if label in self.trials:
                    self.trials[label] = replace(self.trials[label], outcome="replaced", reason=reason)
            self.loop_gains.record_change(trial, self.best, recipe)
            self.best, self._total_speedup = recipe, self._total_speedup * trial.speedup.ratio
        return trial
