"""The vendor-independent `Gpu` interface and the values that it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

QueryResult = tuple[Any, str]  # (value, "") on success, or (None, reason) on failure
DEFAULT_PAUSE_THRESHOLD_C = 83.0


@dataclass
class HardwareSample:
    """One sample of a GPU or of the host. An unavailable field is None.

    Attributes:
        process_bytes: This process's resident RAM, or on a GPU the size of its tensors.
        reserved_bytes: `process_bytes` plus the cache of torch's allocator.
        utilization: A percentage.
        throttle_bits: NVML's bit mask of throttle reasons.
        missing: For each field whose query failed, the reason.
    """

    temperature_c: float | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    process_bytes: int | None = None
    reserved_bytes: int | None = None
    utilization: float | None = None
    power_w: float | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    throttle_bits: int | None = None
    missing: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_results(cls, results: Mapping[str, QueryResult]) -> HardwareSample:
        """Build a sample from the query result for each field name."""
        missing = {name: reason for name, (value, reason) in results.items() if value is None}
        return cls(**{name: value for name, (value, _) in results.items()}, missing=missing)

    @property
    def free_bytes(self) -> int | None:
        if self.total_bytes is None or self.used_bytes is None:
            return None
        return max(0, self.total_bytes - self.used_bytes)


class GpuLimits(NamedTuple):
    """The temperature at which a GPU throttles, its power limit and its maximum clock; None if unknown."""

    slowdown_c: float | None = None
    power_limit_w: float | None = None
    max_clock_mhz: float | None = None


class GpuProcess(NamedTuple):
    """A process that has a context on a GPU, and its memory usage there."""

    pid: int
    name: str | None
    used_bytes: int | None


class Gpu(ABC):
    """A GPU or a MIG instance. `key` identifies it in the vendor's tool, as in "gpu:2"."""

    vendor: str
    key: str
    name: str | None = None
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    unified_memory = False

    @abstractmethod
    def read(self) -> HardwareSample: ...

    def read_temperature(self) -> QueryResult:
        return None, "it has no readable temperature sensor"

    def read_limits(self) -> GpuLimits:
        return GpuLimits()

    def get_pause_threshold_c(self) -> float:
        """Return the temperature at which `ThermalGuard` pauses by default."""
        return DEFAULT_PAUSE_THRESHOLD_C

    def list_processes(self) -> list[GpuProcess] | None:
        """Return the processes that use this GPU, or None if the driver does not list them."""
        return None
