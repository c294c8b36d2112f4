"""The public pipeline functions, which validate their options and build a `PipelinePlan`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from wincore_nb.multigpu.pipeline.costs import PartCost, StageCosts, divide_cost, sum_costs
from wincore_nb.multigpu.pipeline.partitioning import optimize_partition, partition_layers
from wincore_nb.multigpu.pipeline.results import PipelineComparison, PipelineSchedule
from wincore_nb.multigpu.pipeline.schedules import (
    SCHEDULE_SPECS,
    ScheduleSpec,
    find_microbatch_error,
    get_schedule_spec,
)
from wincore_nb.multigpu.pipeline.simulation import PipelinePlan
from wincore_nb.multigpu.pipeline.stage_profiler import measure_stages
from wincore_nb.results.formatting import format_count

# One number for every stage, or a number for each stage or each chunk.
CostOption = float | Iterable[float] | None
_MAX_FORWARD_PASSES = 2**18
_MIN_FORWARD_TIME, _MAX_COST = 1e-30, 1e30  # so that no sum overflows and no quotient underflows
_DEFAULT_STAGES, _DEFAULT_CHUNKS = 4, 2


def _format_value(value: object) -> str:
    return " ".join(f"{value!r:.60}".split())


def _validate_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an int of 1 or more, not {_format_value(value)}.")
    return int(value)


def _validate_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= _MAX_COST:
        raise ValueError(f"{name} takes numbers from 0 to {_MAX_COST:g}, not {_format_value(value)}.")
    return float(value)


def _validate_numbers(name: str, value: Any) -> list[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_sequence = isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping, set))
    return [_validate_number(name, item) for item in (value if is_sequence else [value])]


def _build_costs(options: dict[str, list[float]], stages: int, chunks: int) -> list[PartCost]:
    """Return a cost for each stage, or for each chunk if one of `options` has a value for each chunk."""
    for name, values in options.items():
        if len(values) not in (1, stages, stages * chunks):
            or_chunks = f" or of the {stages * chunks:,} chunks" if chunks > 1 else ""
            raise ValueError(
                f"{name} has {format_count(len(values), 'value')}. "
                f"Pass one, or one for each of the {stages:,} stages{or_chunks}."
            )
    count = max([stages, *map(len, options.values())])
    if count > stages > 1 and any(len(values) == stages for values in options.values()):
        raise ValueError("Some cost lists are per stage and some per chunk. All must have the same length.")
    if "input_bytes" in options and "activation_bytes" not in options:
        raise ValueError("input_bytes is only a portion of a stage's memory. Pass activation_bytes too.")

    def get_value(name: str, index: int) -> float:
        if len(values := options[name]) > 1:
            return values[index]
        # A single number is for a whole stage, except for the input, which every chunk has.
        return values[0] if name == "input_bytes" else values[0] / (count // stages)

    costs = []
    for index in range(count):
        part = {name: get_value(name, index) for name in options}
        forward = part.get("forward", stages / count)
        backward = part.get("backward", 2 * forward)
        weight = part.get("weight", backward / 2)
        if forward < _MIN_FORWARD_TIME:
            raise ValueError(
                f"forward must be more than 0 (at least {_MIN_FORWARD_TIME:g}), not {forward:g}."
            )
        if weight > backward:
            raise ValueError(f"weight is a part of backward, so {weight:g} cannot be more than {backward:g}.")
        costs.append(
            PartCost(forward, backward, weight, part.get("activation_bytes"), part.get("input_bytes"))
        )
    return costs


def _create_parts(
    source: StageCosts | list[PartCost], stages: int, chunks: int
) -> tuple[list[PartCost], tuple[str, ...]]:
    """Merge or divide measured layers or given costs into `stages * chunks` parts. Also return any notes."""
    part_count = stages * chunks
    notes: tuple[str, ...] = ()
    if isinstance(source, StageCosts):
        if (layer_count := len(source.layers)) < stages:
            raise ValueError(
                f"{format_count(layer_count, 'layer')} cannot fill {stages:,} stages. Use fewer stages."
            )
        costs = partition_layers(source.layers, part_count if layer_count >= part_count else stages)
        if layer_count < part_count:
            notes = (
                f"{layer_count:,} layers cannot fill {part_count:,} chunks, so stages are split evenly.",
            )
    elif chunks == 1:  # a comparison gives per-chunk costs to the schedules without chunks too
        group_size = len(source) // stages
        costs = [sum_costs(source[first : first + group_size]) for first in range(0, len(source), group_size)]
    else:
        costs = source
    if len(costs) != part_count:
        costs = [divide_cost(cost, chunks) for cost in costs] * chunks
    return costs, notes


def _create_plans(
    specs: tuple[ScheduleSpec, ...],
    stages: int | None,
    microbatches: int | None,
    *,
    chunks: int | None = None,
    forward: CostOption = None,
    backward: CostOption = None,
    weight: CostOption = None,
    activation_bytes: CostOption = None,
    input_bytes: CostOption = None,
    transfer: float = 0.0,
    checkpointing: bool = False,
    model: Any = None,
    example: Any = None,
    costs: StageCosts | None = None,
) -> list[PipelinePlan]:
    """Validate the options of `pipeline_schedule`, and return a plan for each of `specs`."""
    named = {"forward": forward, "backward": backward, "weight": weight}
    named |= {"activation_bytes": activation_bytes, "input_bytes": input_bytes}
    cost_options = {
        name: _validate_numbers(name, value) for name, value in named.items() if value is not None
    }
    max_length = max(map(len, cost_options.values()), default=1)
    default_stages = max_length if max_length > 1 else _DEFAULT_STAGES
    stages = _validate_count("stages", default_stages if stages is None else stages)
    microbatches = _validate_count("microbatches", 2 * stages if microbatches is None else microbatches)
    has_chunks = any(spec.has_chunks for spec in specs)
    chunks = _validate_count("chunks", (_DEFAULT_CHUNKS if has_chunks else 1) if chunks is None else chunks)
    transfer = _validate_number("transfer", transfer)
    if chunks > 1 and not has_chunks:
        raise ValueError(f"chunks must be 1 for {specs[0].title}, not {chunks:,}. Use interleaved for more.")
    if (pass_count := stages * chunks * microbatches) > _MAX_FORWARD_PASSES:
        raise ValueError(
            f"stages x chunks x microbatches is {pass_count:,}, and the limit is {_MAX_FORWARD_PASSES:,}."
        )
    if len(specs) == 1 and (error := find_microbatch_error(specs[0], stages, microbatches)):
        raise ValueError(error)
    if bool(cost_options) + (model is not None) + (costs is not None) > 1:
        raise ValueError(
            "Numeric costs such as forward, model and costs are mutually exclusive; pass only one."
        )
    if (model is None) != (example is None):
        raise ValueError("Measuring needs both a model and an example, which is one microbatch of input.")
    if costs is not None and not isinstance(costs, StageCosts):
        raise ValueError(
            f"costs must come from measure_stages, not {_format_value(costs)}. Pass numbers as forward."
        )
    costs = costs if model is None else measure_stages(model, example)
    source, device = (costs, costs.device) if costs else (_build_costs(cost_options, stages, chunks), None)
    plans = []
    for spec in specs:
        chunk_count = chunks if spec.has_chunks else 1
        parts, notes = _create_parts(source, stages, chunk_count)
        plan = PipelinePlan(
            spec,
            stages,
            chunk_count,
            microbatches,
            tuple(parts),
            transfer,
            bool(checkpointing),
            device,
            notes,
        )
        if costs and len(costs.layers) > len(parts) and not find_microbatch_error(spec, stages, microbatches):
            plan = optimize_partition(plan, costs.layers)
        plans.append(plan)
    return plans


def pipeline_schedule(
    schedule: str = "1f1b",
    stages: int | None = None,
    microbatches: int | None = None,
    *,
    chunks: int | None = None,
    forward: CostOption = None,
    backward: CostOption = None,
    weight: CostOption = None,
    activation_bytes: CostOption = None,
    input_bytes: CostOption = None,
    transfer: float = 0.0,
    checkpointing: bool = False,
    model: Any = None,
    example: Any = None,
    costs: StageCosts | None = None,
) -> PipelineSchedule:
    """Simulate one training step under a pipeline-parallel schedule.

    The costs come from the numeric options, from `model` and `example`, or from `costs`. A numeric cost is
    for one microbatch: one number for every stage, or a list with a number for each stage or each chunk.

    Args:
        schedule: "gpipe", "1f1b", "interleaved" or "zero-bubble".
        stages: The number of devices. The default is the length of the longest cost list, or else 4.
        microbatches: The number of microbatches in a step. The default is twice `stages`.
        chunks: The model parts on each stage, for "interleaved" and "zero-bubble". The default is 2.
        forward: The time of the forward pass, in any unit. The default is 1.
        backward: The time of the whole backward pass. The default is twice `forward`.
        weight: The portion of `backward` that computes the weights' gradients. The default is half.
        activation_bytes: The memory that is saved for the backward pass, excluding the input.
        input_bytes: The size of a chunk's input, which is saved even with checkpointing.
        transfer: The time to send a microbatch between two stages.
        checkpointing: Whether each chunk recomputes its activations before its backward pass.
        model: A model to measure with `measure_stages`.
        example: One microbatch of input for `model`.
        costs: An earlier result of `measure_stages`.

    Returns:
        The simulated step, with its duration, bubble and peak activation memory.

    Raises:
        ValueError: An option is invalid or conflicts with another, or `model` cannot be measured.
    """
    (plan,) = _create_plans(
        (get_schedule_spec(schedule),),
        stages,
        microbatches,
        chunks=chunks,
        forward=forward,
        backward=backward,
        weight=weight,
        activation_bytes=activation_bytes,
        input_bytes=input_bytes,
        transfer=transfer,
        checkpointing=checkpointing,
        model=model,
        example=example,
        costs=costs,
    )
    return PipelineSchedule(plan)


def compare_pipelines(
    stages: int | None = None, microbatches: int | None = None, **options: Any
) -> PipelineComparison:
    """Simulate all four schedules with the same costs.

    Args:
        stages: As in `pipeline_schedule`.
        microbatches: As in `pipeline_schedule`.
        **options: The keyword-only options of `pipeline_schedule`.

    Returns:
        The schedules that are defined for this number of microbatches, and the reason for any other.

    Raises:
        ValueError: An option is invalid or conflicts with another, or the model cannot be measured.
    """
    schedules, errors = {}, {}
    for plan in _create_plans(SCHEDULE_SPECS, stages, microbatches, **options):
        if error := find_microbatch_error(plan.spec, plan.stages, plan.microbatches):
            errors[plan.spec.name] = error
        else:
            schedules[plan.spec.name] = PipelineSchedule(plan)
    return PipelineComparison(schedules, errors)
