"""The base class of rules that check the curves of each model that a run trains."""

from __future__ import annotations

from abc import abstractmethod

from wincore_nb.diagnostics.issue import Issue
from wincore_nb.diagnostics.rules.objective import describe_nonstationary_objective
from wincore_nb.diagnostics.rules.rule import Rule, RuleContext, RuleScope
from wincore_nb.diagnostics.rules.validation.curves import ModelCurves, ValidationCurves, build_trial_curves
from wincore_nb.record.schema import CHECKPOINTS_FACT
from wincore_nb.record.trials import Trial


class ModelCurvesRule(Rule):
    """Checks each trial of a sweep, or else the latest model."""

    scope = RuleScope.RUN
    table_kinds = ()
    requires = (ValidationCurves,)

    def __init__(self) -> None:
        self._trial_issues: dict[tuple[object, ...], Issue | None] = {}  # a cache, by the state of a trial

    @abstractmethod
    def check_model(self, context: RuleContext, model: ModelCurves, trial: Trial | None) -> Issue | None:
        """Return the issue of `model`, if it has one. `trial` is None outside a sweep."""

    def evaluate(self, context: RuleContext) -> list[Issue]:
        record = context.record
        if describe_nonstationary_objective(record):
            return []
        if not (trials := record.trials.list_trials()):
            model = context.get_observer(ValidationCurves).get_current_curves(record)
            return [issue] if (issue := self.check_model(context, model, None)) else []
        cached, self._trial_issues = self._trial_issues, {}
        save_times = [each["time"] for each in context.get_fact(CHECKPOINTS_FACT, [])[-1:]]
        for trial in trials:
            all_series = [record.tables["steps"].get(key) for key in trial.optimizers]
            all_series += [metric.series for metric in trial.metrics.values()]
            row_counts = [0 if series is None else series.row_count for series in all_series]
            key = trial.name, trial.start_s, *row_counts, *save_times
            self._trial_issues[key] = (
                cached[key]
                if key in cached
                else self.check_model(context, build_trial_curves(record, trial), trial)
            )
        return [issue for issue in self._trial_issues.values() if issue]
