"""Predicts DDP's step time on more ranks than were measured, from a link's latency and bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log2
from typing import TYPE_CHECKING, NamedTuple

from wincore_nb.multigpu.plan_result import DistributedPlan
from wincore_nb.results.result import Result

if TYPE_CHECKING:
    from torch import nn

ALGORITHMS = ("ring", "tree", "recursive halving")
_BACKWARD_FRACTION = 2 / 3  # of a step
_MAX_GRADIENT_BYTES = 2**42
_MAX_STEP_S = 1e6
_WORLD_SIZES = [2**power for power in range(1, 11)]


class LinkModel(NamedTuple):
    """A link on which a message takes `latency_s + size / bytes_per_s`."""

    latency_s: float
    bytes_per_s: float

    def estimate_all_reduce_s(self, size_bytes: float, world_size: int, algorithm: str = "ring") -> float:
        """Estimate the duration of an all-reduce.

        Args:
            size_bytes: The size of the tensor.
            world_size: The number of ranks.
            algorithm: One of `ALGORITHMS`. The tree is pipelined, so it sends the data once each way.

        Returns:
            The duration in seconds.
        """
        depth = ceil(log2(world_size))
        remote_fraction = (world_size - 1) / world_size
        hop_count, sent_fraction = {
            "ring": (world_size - 1, remote_fraction),
            "tree": (depth, 1.0),
            "recursive halving": (depth, remote_fraction),
        }[algorithm]
        return 2 * (hop_count * self.latency_s + sent_fraction * size_bytes / self.bytes_per_s)


@dataclass(frozen=True)
class ScalingPoint:
    """The prediction for one number of ranks."""

    ranks: int
    step_s: float
    exchange_s: float  # the total all-reduce time, part of which may overlap the backward pass
    speedup: float  # of throughput, relative to one rank
    efficiency: float  # `speedup / ranks`
    algorithm: str


@dataclass(frozen=True)
class ScalingPrediction(Result):
    """The result of `CollectiveReport.predict`.

    Attributes:
        gradient_bytes: The total size of the model's gradients.
        step_s: The duration of a step on one rank.
        overlaps_backward: Whether the all-reduce runs during the backward pass, as it does on GPUs.
        points: The prediction for each number of ranks.
    """

    gradient_bytes: int
    step_s: float
    overlaps_backward: bool
    points: list[ScalingPoint]

    def _get_frame_rows(self) -> Sequence[ScalingPoint]:
        return self.points


def predict_scaling(
    link: LinkModel, plan: DistributedPlan, model: nn.Module | int, step_s: float
) -> ScalingPrediction:
    """Implement `CollectiveReport.predict`."""
    from torch import nn

    if isinstance(model, nn.Module):
        gradient_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    else:
        gradient_bytes = model
    if not (isinstance(gradient_bytes, int) and 0 < gradient_bytes < _MAX_GRADIENT_BYTES):
        raise ValueError(
            "model must be a module with trainable parameters, or a gradient size between 0 and 4 TiB in "
            f"bytes, got a size of {gradient_bytes!r:.60}."
        )
    if not 0 < step_s < _MAX_STEP_S:
        raise ValueError(f"step_s must be above 0 and below {_MAX_STEP_S:,.0f} seconds, got {step_s}.")
    bucket_count = ceil(gradient_bytes / (plan.bucket_cap_mb * 2**20))
    overlaps_backward = plan.device_type == "cuda"
    # gloo always uses a ring. NCCL uses a tree where that is faster.
    algorithms = ("ring", "tree") if plan.backend == "nccl" else ("ring",)
    points = []
    for world_size in _WORLD_SIZES:
        bucket_s, algorithm = min(
            (link.estimate_all_reduce_s(gradient_bytes / bucket_count, world_size, name), name)
            for name in algorithms
        )
        # The last bucket is ready only when backward ends. The others overlap it, as far as they fit.
        overlap_s = (bucket_count - 1) * min(bucket_s, _BACKWARD_FRACTION * step_s / bucket_count)
        exchange_s = bucket_count * bucket_s
        total_s = step_s + exchange_s - (overlap_s if overlaps_backward else 0.0)
        speedup, efficiency = world_size * step_s / total_s, step_s / total_s
        points.append(ScalingPoint(world_size, total_s, exchange_s, speedup, efficiency, algorithm))
    return ScalingPrediction(gradient_bytes, step_s, overlaps_backward, points)
