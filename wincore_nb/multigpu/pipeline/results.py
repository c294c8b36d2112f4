"""A simulated training step, and the comparison of several schedules."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wincore_nb.multigpu.pipeline.schedules import get_schedule_spec
from wincore_nb.multigpu.pipeline.simulation import (
    PipelineAction,
    PipelinePlan,
    compute_peak_memory,
    simulate_step,
)
from wincore_nb.results.result import Result


@dataclass(frozen=True)
class PipelineSchedule(Result):
    """One simulated training step. Times are in the unit of the costs, which is seconds if measured."""

    plan: PipelinePlan

    @property
    def name(self) -> str:
        """The schedule's name, such as "1f1b"."""
        return self.plan.spec.name

    @property
    def torch_class(self) -> str:
        """The name of the class in `torch.distributed.pipelining` that runs this schedule."""
        return self.plan.spec.torch_class

    @cached_property
    def actions(self) -> list[list[PipelineAction]]:
        """Each stage's passes, in execution order."""
        return simulate_step(self.plan)

    @cached_property
    def step_time(self) -> float:
        """The duration of the step."""
        return max(actions[-1].end for actions in self.actions)

    @cached_property
    def idle_fractions(self) -> list[float]:
        """The fraction of the step for which each stage is idle."""
        fractions = []
        for actions in self.actions:
            gap_starts = [0.0, *(action.end for action in actions)]
            gap_ends = [*(action.start for action in actions), self.step_time]
            idle_time = sum(end - start for start, end in zip(gap_starts, gap_ends, strict=True))
            fractions.append(idle_time / self.step_time)
        return fractions

    @property
    def bubble_fraction(self) -> float:
        """The mean of `idle_fractions`. Recomputation counts as work."""
        return sum(self.idle_fractions) / self.plan.stages

    @cached_property
    def peak_activations(self) -> list[float]:
        """Each stage's peak activation memory, in microbatches. One chunk counts as `1 / chunks`."""
        sizes = [(0.0, 1.0)] * len(self.plan.parts)
        return [compute_peak_memory(self.plan, actions, sizes) / self.plan.chunks for actions in self.actions]

    @cached_property
    def peak_bytes(self) -> list[float] | None:
        """Each stage's peak memory for activations and inputs, or None if their sizes are unknown."""
        if self.plan.parts[0].activation_bytes is None:
            return None
        sizes = [(part.input_bytes or 0.0, part.activation_bytes or 0.0) for part in self.plan.parts]
        return [compute_peak_memory(self.plan, actions, sizes) for actions in self.actions]

    @property
    def layers(self) -> list[tuple[str, ...]]:
        """The measured layers in each part of the model. Part `i` runs on stage `i % stages`."""
        return [part.layers for part in self.plan.parts]

    @property
    def is_lower_bound(self) -> bool:
        """Whether `step_time` is only a lower bound, as for zero bubble with checkpointing."""
        return self.plan.is_lower_bound

    def with_checkpointing(self, on: bool = True) -> PipelineSchedule:
        """Simulate the same parts with or without activation checkpointing.

        Args:
            on: Whether every chunk is checkpointed.

        Returns:
            That schedule, which is this one if `on` is already its setting.
        """
        return self if on == self.plan.checkpointing else self._with_toggled_checkpointing

    @cached_property
    def _with_toggled_checkpointing(self) -> PipelineSchedule:
        return PipelineSchedule(replace(self.plan, checkpointing=not self.plan.checkpointing))

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        return [action._asdict() for actions in self.actions for action in actions]


@dataclass(frozen=True)
class PipelineComparison(Result):
    """The result of `compare_pipelines`. Index it by a schedule's name.

    Attributes:
        schedules: The simulated schedules, by name.
        errors: The reason for each schedule that is undefined for this number of microbatches.
    """

    schedules: dict[str, PipelineSchedule]
    errors: dict[str, str]

    def __getitem__(self, name: str) -> PipelineSchedule:
        name = get_schedule_spec(name).name
        if name in self.errors:
            raise ValueError(self.errors[name])
        return self.schedules[name]

    @property
    def best(self) -> PipelineSchedule:
        """The schedule with the shortest step. A tie is decided by the lowest peak memory.

        A schedule whose step time is only a lower bound is not ranked.
        """
        ranked = [schedule for schedule in self.schedules.values() if not schedule.is_lower_bound]
        # Simulated times have no noise, so `select_winner`'s significance test does not apply.
        min_time = min(schedule.step_time for schedule in ranked)
        tied = [schedule for schedule in ranked if schedule.step_time <= min_time * (1 + 1e-9)]
        return min(tied, key=lambda schedule: max(schedule.peak_bytes or schedule.peak_activations))

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        return [
            {
                "schedule": name,
                "step_time": schedule.step_time,
                "is_lower_bound": schedule.is_lower_bound,
                "bubble_fraction": schedule.bubble_fraction,
                "peak_activations": max(schedule.peak_activations),
                "peak_bytes": max(schedule.peak_bytes) if schedule.peak_bytes else None,
                "torch_class": schedule.torch_class,
            }
            for name, schedule in self.schedules.items()
        ]
