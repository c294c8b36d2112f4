"""Simulates when each pass of a training step runs, and the peak memory of each stage.

A stage is one device. The model is cut into `stages * chunks` parts, and part `i` runs on stage `i % stages`
as its chunk `i // stages`. torch calls a part's index the stage index.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wincore_nb.multigpu.pipeline.costs import PartCost
from wincore_nb.multigpu.pipeline.schedules import PassKind, ScheduleSpec, iterate_passes


class PipelineAction(NamedTuple):
    """One pass of one microbatch through one chunk, with its start and end time."""

    kind: PassKind
    stage: int
    chunk: int
    microbatch: int
    start: float
    end: float


@dataclass(frozen=True)
class PipelinePlan:
    """The validated input of a simulation. The options are those of `pipeline_schedule`."""

    spec: ScheduleSpec
    stages: int
    chunks: int
    microbatches: int
    parts: tuple[PartCost, ...]  # in the model's order
    transfer: float
    checkpointing: bool
    measured_device: str | None  # None if the costs were given as numbers
    notes: tuple[str, ...]

    @property
    def is_lower_bound(self) -> bool:
        """Whether torch may be slower: its weight pass recomputes once for each layer that has weights."""
        return self.checkpointing and self.spec.splits_backward


def get_part_index(plan: PipelinePlan, action: PipelineAction) -> int:
    return action.chunk * plan.stages + action.stage


def get_recompute_time(plan: PipelinePlan, part: int, kind: PassKind) -> float:
    """Return the time for which a pass of `kind` repeats the forward pass of the part at index `part`."""
    cost = plan.parts[part]
    # The first part has no input gradient, so torch runs only one of its two backward passes.
    recomputes = kind == "backward" or (kind == "weight" and part > 0 and cost.weight > 0)
    return cost.forward if plan.checkpointing and recomputes else 0.0


def _compute_durations(plan: PipelinePlan, part: int) -> dict[PassKind, float]:
    cost = plan.parts[part]
    weight = cost.weight if plan.spec.splits_backward else 0.0
    return {
        "forward": cost.forward,
        "backward": get_recompute_time(plan, part, "backward") + (cost.backward - weight),
        "weight": get_recompute_time(plan, part, "weight") + weight,
    }


def simulate_step(plan: PipelinePlan) -> list[list[PipelineAction]]:
    """Return each stage's actions. A pass starts as soon as its stage is free and its input has arrived."""
    stages, last_part = plan.stages, len(plan.parts) - 1
    durations = [_compute_durations(plan, part) for part in range(len(plan.parts))]
    iterators = [iterate_passes(plan.spec, s, stages, plan.chunks, plan.microbatches) for s in range(stages)]
    next_passes = [next(iterator, None) for iterator in iterators]
    actions_by_stage: list[list[PipelineAction]] = [[] for _ in range(stages)]
    arrival_times: dict[tuple[PassKind, int, int], float] = {}
    transfer = plan.transfer if stages > 1 else 0.0
    ready_stages = {0}  # a stage is revisited only when it receives an input, which keeps the cost linear
    while ready_stages:
        stage = ready_stages.pop()
        actions = actions_by_stage[stage]
        while (next_pass := next_passes[stage]) is not None:
            kind, chunk, microbatch = next_pass
            part = chunk * stages + stage
            direction = 1 if kind == "forward" else -1
            start = actions[-1].end if actions else 0.0
            if kind != "weight" and 0 <= part - direction <= last_part:
                if (arrival_time := arrival_times.pop((kind, part, microbatch), None)) is None:
                    break
                start = max(start, arrival_time)
            end = start + durations[part][kind]
            actions.append(PipelineAction(kind, stage, chunk, microbatch, start, end))
            if kind != "weight" and 0 <= part + direction <= last_part:
                arrival_times[kind, part + direction, microbatch] = end + transfer
                ready_stages.add((stage + direction) % stages)
            next_passes[stage] = next(iterators[stage], None)
    assert not any(next_passes), "the schedule deadlocks"
    return actions_by_stage


def compute_peak_memory(
    plan: PipelinePlan, actions: Sequence[PipelineAction], sizes: Sequence[tuple[float, float]]
) -> float:
    """Return the peak memory during one stage's `actions`. `sizes` has each part's input and activations."""
    allocating_kind = "backward" if plan.checkpointing else "forward"
    freeing_kind = "weight" if plan.spec.splits_backward else "backward"
    allocated = peak = 0.0
    for action in actions:
        input_size, activation_size = sizes[get_part_index(plan, action)]
        is_forward = action.kind == "forward"
        allocated += input_size * is_forward + activation_size * (action.kind == allocating_kind)
        # A checkpointed forward pass still computes its activations, so count them while it runs.
        peak = max(peak, allocated + activation_size * (plan.checkpointing and is_forward))
        allocated -= (input_size + activation_size) * (action.kind == freeing_kind)
    return peak
