"""Records steps of a started loop, and runs every experiment on them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import partial
from time import monotonic

import torch

from wincore_nb.check.accumulation import check_accumulation
from wincore_nb.check.batch_leakage import check_batch_leakage
from wincore_nb.check.batch_overfit import check_batch_overfit, create_adam_trainer
from wincore_nb.check.chance_level import compute_chance_comparison
from wincore_nb.check.eval_determinism import check_eval_determinism
from wincore_nb.check.future_leakage import check_future_leakage
from wincore_nb.check.ignored_inputs import check_ignored_inputs
from wincore_nb.check.learning_rate_range import LearningRateRange, measure_learning_rate_range
from wincore_nb.check.model_function import ModelFunction, list_model_functions
from wincore_nb.check.outcome import ExperimentOutcome, create_skip, select_worst_outcome
from wincore_nb.check.replay_trainer import list_trained_parameters
from wincore_nb.check.step_recorder import RecordedStep, record_step
from wincore_nb.check.step_timing import StepTimer
from wincore_nb.diagnostics.probes.modes.training_mode import is_pretrained
from wincore_nb.experiment.loop_driver import LoopDriver
from wincore_nb.record.redaction import describe_exception

EXPERIMENT_CODES = (
    *("batch_leakage", "future_leakage", "eval_nondeterministic"),
    *("input_ignored", "cannot_overfit_batch", "accumulation_mismatch"),
)
_MAX_RECORDED_STEPS, _MIN_STEPS = 8, 3
_MIN_RANGE_STEPS, _MAX_RANGE_STEPS = 15, 57
_BRIEF_STEPS, _BRIEF_LEARNING_RATE = 4, 1e-3
_STEPS_BUDGET_FRACTION, _OVERFIT_BUDGET_FRACTION, _RANGE_BUDGET_FRACTION = 0.07, 0.4, 0.3
_MAX_TRAINED_LOSS_FRACTION = 0.75  # of the loss at chance level
_MAX_REPLAY_ERROR = 0.01


class ExperimentSuite:
    """The experiments on one loop. The constructor starts the loop, records it and times it.

    Args:
        driver: The driver of the loop.
        budget_s: The approximate time for all experiments.

    Attributes:
        notes: What could not be measured, and why.
        step_time_s: The median duration of a step, or None if the loop ended first.
        epoch_time_s: That times the steps per epoch, or None if the loader's length is unknown.
    """

    def __init__(self, driver: LoopDriver, budget_s: float) -> None:
        __tracebackhide__ = True
        driver.start()
        self.notes: list[str] = []
        self._driver, self._budget_s = driver, budget_s
        self._parameters = list_trained_parameters(driver.optimizers)
        self._snapshot = driver.save_state()
        self._steps: list[RecordedStep] = []
        # The timed steps come between the recorded ones, so that a short loop has some of each.
        self._record_steps(_MIN_STEPS)
        self.step_time_s, self.epoch_time_s = self._predict_times()
        self._record_steps(_MAX_RECORDED_STEPS - _MIN_STEPS)
        self._programs = self._steps[0].programs if self._steps else []
        self._is_adversarial = len(driver.optimizers) > 1 and len(self._programs) > 1
        self._training_obstacle = self._run_isolated(self._find_training_obstacle, str)

    def run_experiment(self, code: str) -> ExperimentOutcome:
        """Run the experiment for one of `EXPERIMENT_CODES`."""
        loader = self._driver.feed.loader
        batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        model_experiments: dict[str, Callable[[ModelFunction], ExperimentOutcome]] = {
            "batch_leakage": partial(
                check_batch_leakage, batch_size=batch_size, is_adversarial=self._is_adversarial
            ),
            "future_leakage": check_future_leakage,
            "eval_nondeterministic": check_eval_determinism,
            "input_ignored": partial(check_ignored_inputs, train_briefly=self._train_briefly),
        }
        if experiment := model_experiments.get(code):
            functions = list_model_functions(self._programs)
            outcomes = [self._run_isolated(partial(experiment, each), create_skip) for each in functions]
            reason = "No `nn.Module` leads to the loss." if self._steps else self._training_obstacle
            return select_worst_outcome(outcomes or [create_skip(reason)])
        if self._training_obstacle:
            return create_skip(self._training_obstacle)
        if code == "accumulation_mismatch":
            return self._run_isolated(partial(check_accumulation, self._steps, self._parameters), create_skip)
        deadline_s = monotonic() + _OVERFIT_BUDGET_FRACTION * self._budget_s
        arguments = (
            self._programs[0],
            self._parameters,
            self._snapshot.restore_state,
            deadline_s,
            loader is not None,
        )
        return self._run_isolated(lambda: check_batch_overfit(*arguments), create_skip)

    def run_range_test(
        self, initial_loss: float | None, chance_loss: float | None
    ) -> LearningRateRange | None:
        """Run the learning-rate range test, or add a note and return None.

        The arguments are the results of `compare_initial_loss`, which show whether the model is trained.
        """

        def add_note(reason: str) -> None:
            self.notes.append(f"No learning-rate range test. {reason}")

        if self._training_obstacle:
            add_note(self._training_obstacle)
            return None
        affordable_steps = int(_RANGE_BUDGET_FRACTION * self._budget_s / (self.step_time_s or math.inf))
        step_count = min(max(affordable_steps, _MIN_RANGE_STEPS), _MAX_RANGE_STEPS)
        steps = [step for step in self._steps if step.programs]
        is_fine_tuning = any(is_pretrained(each) for model in self._driver.models for each in model.modules())
        is_fine_tuning |= bool(
            initial_loss and chance_loss and initial_loss < _MAX_TRAINED_LOSS_FRACTION * chance_loss
        )
        arguments = steps, self._driver.optimizers, step_count, is_fine_tuning
        return self._run_isolated(lambda: measure_learning_rate_range(*arguments), add_note)

    def compare_initial_loss(self) -> tuple[float | None, float | None]:
        """Return the loss of the loop's first step, and the loss at chance level."""
        losses = self._driver.first_steps[0].losses
        if not losses or self._is_adversarial:
            return None, None
        initial_loss = sum(loss.item() for loss in losses)
        compare = partial(compute_chance_comparison, self._programs, initial_loss)
        return self._run_isolated(compare, lambda _: None) or (initial_loss, None)

    def _record_steps(self, max_count: int) -> None:
        """Record steps until the loop or a small part of the budget ends."""
        __tracebackhide__ = True
        deadline_s = monotonic() + _STEPS_BUDGET_FRACTION * self._budget_s
        with self._driver.stop_at_loop_end(self.notes):
            for index in range(max_count):
                if index < _MIN_STEPS or monotonic() < deadline_s:
                    self._steps.append(record_step(self._driver, self._parameters))

    def _predict_times(self) -> tuple[float | None, float | None]:
        """Return the durations of a step and of an epoch."""
        __tracebackhide__ = True
        timer = StepTimer(self._driver, next(iter(self._parameters), torch.zeros(0)).device)
        step_s = timer.measure_step_time(_STEPS_BUDGET_FRACTION * self._budget_s, self.notes)
        if step_s is None:
            self.notes.append("No step or epoch time: the loop ended before it could be timed.")
        elif timer.epoch_step_count is None:
            self.notes.append("No epoch time: the loop has no DataLoader of known length.")
        return step_s, step_s and timer.epoch_step_count and step_s * timer.epoch_step_count

    def _find_training_obstacle(self) -> str:
        """Return why the recorded losses cannot be trained on, or "" if they can."""
        if not self._steps:
            return "The loop ended before its third step."
        if not self._parameters:
            return "The loop steps no optimizer."
        if self._is_adversarial:
            return "Several optimizers minimize different losses."
        if any(isinstance(each, torch.optim.LBFGS) for each in self._driver.optimizers):
            return "L-BFGS evaluates the loss at several points in each step."
        if not all(math.isfinite(program.loss) for program in self._programs):
            return "The loss is not finite."
        if not self._programs or not all(
            each.is_complete
            and math.isclose(each.compute_loss().item(), each.loss, rel_tol=_MAX_REPLAY_ERROR, abs_tol=1e-6)
            for each in self._programs
        ):
            return "The loss could not be reproduced outside the loop."
        return ""

    def _train_briefly(self) -> None:
        if self._parameters:
            trainer = create_adam_trainer(self._parameters)
            for _ in range(_BRIEF_STEPS):
                trainer.run_step(self._programs, _BRIEF_LEARNING_RATE)

    def _run_isolated[Value](self, function: Callable[[], Value], on_error: Callable[[str], Value]) -> Value:
        """Call `function` on the recorded weights. The model may raise for the mode or inputs it is given."""
        self._snapshot.restore_state()
        try:
            with torch.enable_grad():
                return function()
        except Exception as error:
            logging.getLogger("wincore_nb").debug("An experiment failed.", exc_info=error)
            return on_error(f"Replaying the step raised {describe_exception(error)}.")
