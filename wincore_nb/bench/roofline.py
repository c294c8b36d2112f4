"""The roofline model: compares operators with a device's measured memory and compute ceilings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from wincore_nb.bench.schema import Measurement
from wincore_nb.results.result import Result

if TYPE_CHECKING:
    from wincore_nb.trace import OperatorStats

_PRECISIONS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
Bound = Literal["memory", "compute"]


@dataclass(frozen=True)
class Ceilings:
    """The peak measured memory bandwidth, and the peak FLOP/s by precision."""

    bytes_per_s: float | None
    flops: dict[str, float]

    @classmethod
    def from_measurements(cls, rows: Sequence[Measurement]) -> Ceilings:
        """Take the ceilings from the memory and gemm tests in `rows`."""
        memory = max((row.value for row in rows if row.group == "memory" and row.value), default=None)
        gemms = {
            row.name.removeprefix("gemm "): row.value for row in rows if row.group == "gemm" and row.value
        }
        return cls(memory, gemms)

    def find_bound(
        self, flops: float, moved_bytes: float, precision: str | None
    ) -> tuple[Bound | None, float]:
        """Return the ceiling that limits this work, and the minimum time in seconds that it implies.

        The result is `(None, 0.0)` if a required ceiling was not measured.
        """
        if not self.bytes_per_s or (flops and precision not in self.flops):
            return None, 0.0
        memory_s = moved_bytes / self.bytes_per_s
        compute_s = flops and flops / self.flops[str(precision)]
        return "compute" if compute_s > memory_s else "memory", max(compute_s, memory_s)


@dataclass(frozen=True)
class Placement:
    """One operator's position on the roofline.

    `share` is its rate as a fraction of the ceiling that bounds it. If that is None, `reason` says why.
    """

    name: str
    calls: int
    seconds: float
    precision: str | None = None
    flops_per_byte: float | None = None
    flops_per_s: float | None = None
    bound: Bound | None = None
    share: float | None = None
    reason: str | None = None


def _get_precision(operator: OperatorStats, ceilings: Ceilings) -> str | None:
    dtype = operator.dtype or ""
    precision = "fp8" if dtype.startswith("float8") else _PRECISIONS.get(dtype, dtype or None)
    # The dtype does not reveal TF32. Attention also uses Tensor Cores, but in several passes that preserve
    # fp32 accuracy.
    uses_tf32 = operator.tensor_cores and "attention" not in operator.name and "tf32" in ceilings.flops
    return "tf32" if precision == "fp32" and uses_tf32 else precision


def compute_placement(operator: OperatorStats, ceilings: Ceilings) -> Placement:
    """Compute the operator's arithmetic intensity, bound and fraction of that ceiling."""
    name, calls, seconds = operator.name, operator.calls, operator.seconds
    flops = operator.flops
    moved_bytes = operator.moved_bytes
    precision = _get_precision(operator, ceilings)
    if not (seconds > 0 and moved_bytes and ceilings.bytes_per_s):
        reason = "the trace does not give its FLOPs and bytes" if seconds > 0 else "it took no time"
        return Placement(name, calls, seconds, precision, reason=reason)
    bound, min_s = ceilings.find_bound(flops or 0, moved_bytes, precision)
    intensity, rate = (flops / moved_bytes, flops / seconds) if flops else (None, None)
    missing_reason = None if bound else f"no ceiling was measured for {precision or 'its dtype'}"
    return Placement(
        name, calls, seconds, precision, intensity, rate, bound, min_s / seconds or None, missing_reason
    )


@dataclass(frozen=True)
class Roofline(Result):
    """A model's operators compared with a device's ceilings, in descending order of time."""

    device: str
    ceilings: Ceilings
    placements: list[Placement]
    warning: str | None = None

    @classmethod
    def from_operators(
        cls, device: str, ceilings: Ceilings, operators: Iterable[OperatorStats], warning: str | None
    ) -> Roofline:
        """Compare each of `operators` with `ceilings`. `warning` says why those may not apply."""
        placements = [compute_placement(operator, ceilings) for operator in operators]
        return cls(device, ceilings, sorted(placements, key=lambda each: -each.seconds), warning)

    def _get_frame_rows(self) -> list[Placement]:
        return self.placements
