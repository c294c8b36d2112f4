"""Describes a `TrainingCheckReport` for display."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from wincore_nb.check.experiments import EXPERIMENT_CODES
from wincore_nb.check.learning_rate_range import LearningRateRange
from wincore_nb.check.report import TrainingCheckReport
from wincore_nb.diagnostics.checks import CheckList
from wincore_nb.diagnostics.issue import SPEED_CODES, sort_root_causes
from wincore_nb.results.formatting import format_count, format_duration, format_number, format_size
from wincore_nb.results.result import Message, Plot, PlotSeries, ResultView, register_view

_MAX_CHANCE_RATIO = 2.0
# These need a whole run, a GPU under sustained load, several ranks or `--guard`.
_LONG_RUN_CODES = (
    *("not_learning", "loss_plateau", "overfitting", "train_eval_gap", "memory_leak", "loss_scale_collapse"),
    *("gpu_launch_stall", "gpu_unused", "gpu_contention", "vram_spill", "thermal_throttle"),
    *(
        "ranks_diverged",
        "rank_straggler",
        "input_nan",
        "parameter_nan",
        "module_output_nan",
        "module_grad_nan",
    ),
)


@register_view(TrainingCheckReport)
def build_check_view(report: TrainingCheckReport) -> ResultView:
    figures = [(str(len(report.checks.select_status(each))), each) for each in ("failed", "passed")]
    skipped_codes = [each.code for each in report.checks.select_status("skipped")]
    long_run_count = sum(code in _LONG_RUN_CODES for code in skipped_codes)
    figures.append((str(len(skipped_codes) - long_run_count), "skipped"))
    figures.append((str(long_run_count), "left to %%watch"))
    if report.initial_loss is not None:
        chance = f" (chance {format_number(report.chance_loss)})" if report.chance_loss else ""
        figures.append((format_number(report.initial_loss), f"initial loss{chance}"))
    if report.peak_memory_bytes:
        figures.append(
            (format_size(report.peak_memory_bytes), "peak RAM" if report.device == "cpu" else "peak VRAM")
        )
    for seconds, label in ((report.step_time_s, "per step"), (report.epoch_time_s, "per epoch")):
        figures += [(format_duration(seconds), label)] if seconds else []
    shown_checks = CheckList(each for each in report.checks if each.code in EXPERIMENT_CODES)
    remainder = format_count(len(report.checks) - len(shown_checks), "more check")
    return ResultView(
        "Training check",
        figures,
        list(_iter_messages(report)),
        [shown_checks.build_table()],
        [
            *report.notes,
            f"The result's `checks` lists {remainder}. Weights, variables and files are unchanged.",
        ],
        plots=list(_iter_plots(report)),
    )


def _iter_messages(report: TrainingCheckReport) -> Iterator[Message]:
    causes = sort_root_causes(report.issues)
    if all(issue.severity == "info" or issue.code in SPEED_CODES for issue in causes):
        passed_count = len(report.checks.select_status("passed"))
        yield Message("good", f"No bug found by the {format_count(passed_count, 'check')} that could run.")
    for issue in causes:
        yield Message(issue.severity, f"{issue.message} [{issue.code}]", issue.data.get("fix") or "")
    if (
        report.initial_loss
        and report.chance_loss
        and report.initial_loss > _MAX_CHANCE_RATIO * report.chance_loss
    ):
        yield Message(
            "info",
            f"The initial loss is {report.initial_loss / report.chance_loss:.1f} times that of guessing, so "
            "the model starts confidently wrong. Normalize the inputs, or scale down the last layer's "
            "weights.",
        )
    if (rates := report.learning_rate_range) and rates.suggested:
        condition = " for a model that is already trained" if rates.is_fine_tuning else ""
        yield Message(
            "neutral",
            "The range test reached its lowest stable loss at a learning rate of "
            f"{rates.lowest_loss_rate:.1g}, which suggests about {rates.suggested:g}{condition}. "
            f"The loop uses {rates.current:.3g}.",
        )


def _iter_plots(report: TrainingCheckReport) -> Iterator[Plot]:
    if report.learning_rate_range:
        yield _build_range_plot(report.learning_rate_range)
    if len(report.overfit_losses) > 1:
        series = PlotSeries("", list(enumerate(report.overfit_losses)))
        yield Plot("One repeated batch", "step", "loss", [series])


def _build_range_plot(rates: LearningRateRange) -> Plot:
    marks = {"yours": rates.current, "suggested": rates.suggested}
    series = [PlotSeries("loss", rates.points)]
    tested_rates, losses = [each[0] for each in rates.points], [each[1] for each in rates.points]
    for name, rate in marks.items():
        if rate and rate <= max(tested_rates, default=0):
            loss = float(np.interp(np.log(rate), np.log(tested_rates), losses))
            series.append(PlotSeries(f"{name}: {rate:.3g}", [(rate, loss)], line=False))
    return Plot("Learning-rate range test", "learning rate", "loss", series, log_x=True)
