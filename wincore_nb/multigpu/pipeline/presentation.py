"""The text, tables and Gantt charts of the pipeline results."""

from __future__ import annotations

from collections.abc import Iterator

from wincore_nb.multigpu.pipeline.costs import PartCost, StageCosts, sum_costs
from wincore_nb.multigpu.pipeline.results import PipelineComparison, PipelineSchedule
from wincore_nb.multigpu.pipeline.simulation import (
    PipelineAction,
    PipelinePlan,
    get_part_index,
    get_recompute_time,
)
from wincore_nb.results.formatting import (
    format_count,
    format_number,
    format_precise_duration,
    format_size,
    sanitize_text,
)
from wincore_nb.results.gantt import GanttBlock, GanttChart
from wincore_nb.results.result import Cell, Message, ResultView, Table, register_view

_MAX_VISIBLE_STAGES = 32
_MAX_VISIBLE_LAYERS = 64
_MIN_IMBALANCE_RATIO = 1.15  # of the slowest stage's work to the mean, for a warning


def _format_time(plan: PipelinePlan, value: float) -> str:
    return format_precise_duration(value) if plan.measured_device else format_number(value)


def _get_peaks(schedule: PipelineSchedule) -> list[float]:
    """Return each stage's peak memory, in bytes if the sizes are known and otherwise in microbatches."""
    return schedule.peak_bytes or schedule.peak_activations


def _format_peak(schedule: PipelineSchedule, value: float | None = None) -> str:
    """Format `value`, by default the highest peak, in the unit of `_get_peaks`."""
    value = max(_get_peaks(schedule)) if value is None else value
    if schedule.peak_bytes:
        return format_size(value)
    return f"{round(value, 2):,g} microbatch{'' if value == 1 else 'es'}"


def _describe_plan(plan: PipelinePlan) -> str:
    batches = f"{plan.microbatches:,} microbatch{'' if plan.microbatches == 1 else 'es'}"
    return f"{format_count(plan.stages, 'stage')}, {batches}{', checkpointed' if plan.checkpointing else ''}"


def _select_visible_stages(plan: PipelinePlan) -> list[int]:
    """Return evenly spaced stages, including the first and the last."""
    count = min(plan.stages, _MAX_VISIBLE_STAGES)
    return [round(index * (plan.stages - 1) / max(1, count - 1)) for index in range(count)]


def _iterate_blocks(plan: PipelinePlan, actions: list[PipelineAction]) -> Iterator[GanttBlock]:
    for action in actions:
        start = action.start
        label = str(action.microbatch)
        is_marked = action.chunk % 2 == 1
        if recompute_time := get_recompute_time(plan, get_part_index(plan, action), action.kind):
            start += recompute_time
            yield GanttBlock("recompute", label, action.start, start, is_marked)
        if action.end > start:
            yield GanttBlock(action.kind, label, start, action.end, is_marked)


def _build_gantt_chart(schedule: PipelineSchedule, title: str, end_time: float) -> GanttChart:
    plan = schedule.plan
    lanes = [
        (f"Stage {stage}", list(_iterate_blocks(plan, schedule.actions[stage])))
        for stage in _select_visible_stages(plan)
    ]
    ticks = ["0", *(_format_time(plan, end_time * quarter / 4) for quarter in range(1, 5))]
    mark_label = {1: "", 2: "second chunk"}.get(plan.chunks, "every other chunk")
    return GanttChart(title, lanes, end_time, ticks, mark_label)


def _build_imbalance_warnings(plan: PipelinePlan) -> list[Message]:
    loads = [sum_costs(plan.parts[stage :: plan.stages]).total for stage in range(plan.stages)]
    if (ratio := max(loads) * plan.stages / sum(loads)) < _MIN_IMBALANCE_RATIO:
        return []
    text = (
        f"Stage {loads.index(max(loads))} has {ratio:.1f} times the mean stage's work, so the bubble stays "
        f"above {1 - 1 / ratio:.0%} with any number of microbatches. Move layers to other stages, or split a "
        "slow layer."
    )
    return [Message("warning", text)]


def _build_torch_usage_message(schedule: PipelineSchedule) -> Message:
    """Return the code that runs `schedule` in torch, or a warning if torch would reject it."""
    plan, name = schedule.plan, schedule.torch_class
    if schedule.name == "1f1b" and plan.microbatches < plan.stages:
        return Message(
            "warning", f"torch's {name} rejects fewer microbatches than stages. Use {plan.stages:,} or more."
        )
    argument = (
        f"list of {format_count(plan.chunks, 'PipelineStage')}" if plan.spec.has_chunks else "PipelineStage"
    )
    arguments = f"stage{'s' * plan.spec.has_chunks}, n_microbatches={plan.microbatches}, loss_fn=loss_fn"
    code = f"from torch.distributed.pipelining import {name}\nschedule = {name}({arguments})"
    return Message("neutral", f"In torch, this schedule is {name}, which takes the rank's {argument}.", code)


def _build_checkpointing_message(schedule: PipelineSchedule) -> Message:
    plain, checkpointed = schedule.with_checkpointing(False), schedule.with_checkpointing(True)
    before, after = _format_peak(plain), _format_peak(checkpointed)
    change = (
        f"leaves the peak at {before}" if before == after else f"changes the peak from {before} to {after}"
    )
    slowdown = checkpointed.step_time / plain.step_time - 1
    longer = _qualify_time(checkpointed.plan, f"{slowdown:.0%} longer")
    return Message("info", f"Activation checkpointing {change}, for a step {longer}.")


def _qualify_time(plan: PipelinePlan, text: str) -> str:
    return f"at least {text}" if plan.is_lower_bound else text


def _format_toggled_cell(schedule: PipelineSchedule) -> str:
    """Return the peak and the step time with the opposite checkpointing setting."""
    plan = schedule.plan
    toggled = schedule.with_checkpointing(not plan.checkpointing)
    if plan.is_lower_bound:  # a change relative to a bound would mislead
        return f"{_format_peak(toggled)}, step {_format_time(plan, toggled.step_time)}"
    change = _qualify_time(toggled.plan, f"{toggled.step_time / schedule.step_time - 1:+.0%}")
    return f"{_format_peak(toggled)}, step {change}"


def _build_notes(plan: PipelinePlan) -> list[str]:
    source = f"costs measured on {plan.measured_device}" if plan.measured_device else "given costs"
    transfers = f"{_format_time(plan, plan.transfer)} per transfer" if plan.transfer else "no transfer time"
    text = f"Simulated from {source}, with {transfers}."
    if plan.parts[0].input_bytes is None:
        text += " Peaks exclude the stages' inputs, which are saved even with checkpointing."
    if plan.spec.splits_backward:
        text += (
            " With checkpointing, zero bubble has only a lower bound and is not ranked: in a weight pass, "
            "torch recomputes once for each layer that has weights."
        )
    if plan.stages > _MAX_VISIBLE_STAGES:
        text += f" {_MAX_VISIBLE_STAGES} of the {plan.stages:,} stages are shown."
    return [text, *plan.notes]


def _format_layer_ranges(parts: tuple[PartCost, ...]) -> str:
    ranges = dict.fromkeys(part.layers for part in parts)
    return sanitize_text(
        ", ".join(f"{names[0]} to {names[-1]}" if names[1:] else names[0] for names in ranges), 160
    )


def _format_toggled_header(plan: PipelinePlan) -> str:
    """Return the header of the column that shows the opposite checkpointing setting."""
    return "Without checkpointing" if plan.checkpointing else "With checkpointing"


def _build_stage_table(schedule: PipelineSchedule) -> Table:
    plan = schedule.plan
    peak_columns = _get_peaks(schedule), _get_peaks(schedule.with_checkpointing(not plan.checkpointing))
    max_peak = max(map(max, peak_columns)) or 1
    rows: list[list[str | Cell]] = []
    for stage in _select_visible_stages(plan):
        cost = sum_costs(parts := plan.parts[stage :: plan.stages])
        peaks = [column[stage] for column in peak_columns]
        rows.append(
            [
                str(stage),
                _format_time(plan, cost.forward),
                _format_time(plan, cost.backward),
                f"{schedule.idle_fractions[stage]:.0%}",
                *(Cell(_format_peak(schedule, peak), fraction=peak / max_peak) for peak in peaks),
                *([_format_layer_ranges(parts)] if cost.layers else []),
            ]
        )
    header = ["Stage", "Forward", "Backward", "Idle", "Peak activations", _format_toggled_header(plan)]
    return Table([*header, "Layers"] if plan.parts[0].layers else header, rows)


@register_view(PipelineSchedule)
def build_schedule_view(schedule: PipelineSchedule) -> ResultView:
    plan = schedule.plan
    figures = [
        (f"{schedule.bubble_fraction:.1%}", "bubble"),
        (
            _qualify_time(plan, _format_time(plan, schedule.step_time)),
            "per step" if plan.measured_device else "time units per step",
        ),
        (_format_peak(schedule), "of activations at the peak"),
    ]
    chunks = f", {plan.chunks:,} chunks per stage" if plan.chunks > 1 else ""
    return ResultView(
        f"{plan.spec.title}: {_describe_plan(plan)}{chunks}",
        figures,
        [
            *_build_imbalance_warnings(plan),
            _build_checkpointing_message(schedule),
            _build_torch_usage_message(schedule),
        ],
        [_build_stage_table(schedule)],
        _build_notes(plan),
        gantt_charts=[_build_gantt_chart(schedule, "One step, by microbatch", schedule.step_time)],
    )


def _summarize_comparison(comparison: PipelineComparison) -> Message:
    schedules = comparison.schedules.values()
    best = comparison.best
    saving = 1 - best.step_time / comparison["gpipe"].step_time
    if saving >= 0.005:
        text = f"{best.plan.spec.title} is the fastest, with a step {saving:.0%} shorter than GPipe's."
    else:
        text = "No schedule is clearly faster than GPipe here."
    min_peak = _format_peak(min(schedules, key=lambda schedule: max(_get_peaks(schedule))))
    titles = [schedule.plan.spec.title for schedule in schedules if _format_peak(schedule) == min_peak]
    return Message("good", f"{text} The lowest peak is {min_peak}, under {' or '.join(titles)}.")


@register_view(PipelineComparison)
def build_comparison_view(comparison: PipelineComparison) -> ResultView:
    schedules = list(comparison.schedules.values())
    plan = comparison.best.plan
    end_time = max(schedule.step_time for schedule in schedules)
    rows: list[list[str | Cell]] = []
    charts = []
    for schedule in schedules:
        title, bubble = schedule.plan.spec.title, f"{schedule.bubble_fraction:.1%}"
        rows.append(
            [
                title,
                _qualify_time(schedule.plan, _format_time(plan, schedule.step_time)),
                Cell(bubble, fraction=schedule.bubble_fraction),
                _format_peak(schedule),
                _format_toggled_cell(schedule),
                schedule.torch_class,
            ]
        )
        charts.append(_build_gantt_chart(schedule, f"{title}, {bubble} idle", end_time))
    header = ["Schedule", "Step", "Bubble", "Peak activations", _format_toggled_header(plan)]
    return ResultView(
        f"Pipeline schedules: {_describe_plan(plan)}",
        messages=[
            _summarize_comparison(comparison),
            *_build_imbalance_warnings(plan),
            *(
                message
                for message in map(_build_torch_usage_message, schedules)
                if message.level == "warning"
            ),
            *(Message("warning", error) for error in comparison.errors.values()),
        ],
        tables=[Table([*header, "torch.distributed.pipelining"], rows)],
        notes=_build_notes(schedules[-1].plan),
        gantt_charts=charts,
    )


@register_view(StageCosts)
def build_costs_view(costs: StageCosts) -> ResultView:
    total = sum_costs(costs.layers)
    max_time = max(layer.total for layer in costs.layers)
    rows: list[list[str | Cell]] = [
        [
            sanitize_text(", ".join(layer.layers), 60),
            Cell(format_precise_duration(layer.total), fraction=layer.total / max_time),
            *map(format_precise_duration, (layer.forward, layer.backward, layer.weight)),
            format_size(layer.activation_bytes),
        ]
        for layer in costs.layers[:_MAX_VISIBLE_LAYERS]
    ]
    omitted_count = len(costs.layers) - len(rows)
    return ResultView(
        f"One microbatch through {format_count(len(costs.layers), 'layer')} on {costs.device}",
        [
            (format_precise_duration(total.forward), "forward"),
            (format_precise_duration(total.backward), "backward"),
            (format_size(total.activation_bytes), "activations"),
        ],
        tables=[Table(["Layer", "Time", "Forward", "Backward", "Weight gradients", "Activations"], rows)],
        notes=[f".to_frame() also has the other {omitted_count:,}."] if omitted_count else [],
    )
