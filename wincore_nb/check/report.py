"""The result of `check_training`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wincore_nb.check.learning_rate_range import LearningRateRange
from wincore_nb.diagnostics.checks import CheckList, CheckResult
from wincore_nb.diagnostics.issue import Issue
from wincore_nb.results.result import Result


@dataclass(frozen=True)
class TrainingCheckReport(Result):
    """What `check_training` found. `to_frame()` has a row per check. An unknown value is None.

    Attributes:
        issues: The problems. `data["layer"]` is the first layer at fault, if an experiment found one.
        checks: The outcome of every experiment and passive check, with its reason.
        learning_rate_range: The result of the range test.
        overfit_losses: The loss at each step on one repeated batch, at the best learning rate.
        initial_loss: The loss of the first step; per label if `chance_loss` is known.
        chance_loss: The loss of a uniform prediction, for a single classification loss.
        device: The device of the model.
        peak_memory_bytes: The peak of the tensors on a CUDA GPU, or of the process's RAM on the CPU.
        step_time_s: The median duration of a step, including its data loading.
        epoch_time_s: The predicted duration of one pass over the training loader, without validation.
        notes: What was not measured, and why.
    """

    issues: list[Issue]
    checks: CheckList
    learning_rate_range: LearningRateRange | None
    overfit_losses: tuple[float, ...]
    initial_loss: float | None
    chance_loss: float | None
    device: str
    peak_memory_bytes: int | None
    step_time_s: float | None
    epoch_time_s: float | None
    notes: list[str]

    def _get_frame_rows(self) -> Sequence[CheckResult]:
        return self.checks
