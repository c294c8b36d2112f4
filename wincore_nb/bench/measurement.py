"""Times a case at increasing sizes while time and memory allow, and verifies the largest."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, isfinite, nan
from time import monotonic
from typing import Any, Literal

import torch
from torch import Tensor

from wincore_nb.bench.case import BenchCase, BenchJob
from wincore_nb.bench.checks import Verification
from wincore_nb.bench.schema import Measurement, Status
from wincore_nb.benchmarking.timer import Timing, measure_device_time, measure_wall_time
from wincore_nb.precision.devices import DeviceFacts
from wincore_nb.results.formatting import format_exception_line, format_size

_UNSUPPORTED_PATTERN = re.compile(
    r"not (currently )?(support|implement)|NOT_SUPPORTED|unsupported|only supported", re.I
)
_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|ALLOC_FAILED|can't allocate|not enough memory", re.I)
_MAX_GROWTH = 8
_CALLS_PER_SIZE = 10  # to warm up, time and check
_SATURATING_CALL_S = 1e-3  # a longer call saturates any device
_MIN_RECORDED_BYTES = 2**26


class CheckTimeEstimator:
    """Predicts the CPU time to verify a result from its case's memory use, by a moving average."""

    def __init__(self) -> None:
        self._seconds, self._bytes = 0.05, 2.0**28

    def record_check(self, seconds: float, needed_bytes: float) -> None:
        if needed_bytes >= _MIN_RECORDED_BYTES:
            self._seconds, self._bytes = self._seconds / 2 + seconds, self._bytes / 2 + needed_bytes

    def estimate_seconds(self, needed_bytes: float) -> float:
        return needed_bytes * self._seconds / self._bytes


@dataclass(frozen=True)
class ResourceBudget:
    """The device, and the memory and time that one case may use.

    `max_call_s` limits one call, and `case_budget_s` the whole case. The smallest size ignores both.
    """

    device: torch.device
    capabilities: DeviceFacts
    memory_bytes: int
    max_call_s: float
    case_budget_s: float = inf
    check_time: CheckTimeEstimator = field(default_factory=CheckTimeEstimator)


def create_unmeasured(case: BenchCase, status: Status, reason: str | None) -> Measurement:
    return Measurement(case.name, case.group, case.unit, status, reason)


def convert_error(case: BenchCase, error: Exception) -> Measurement:
    """Classify a case's exception as "skipped" (out of memory), "lacking" or "failed"."""
    message = format_exception_line(error, 200)
    if is_out_of_memory(error):
        return create_unmeasured(case, "skipped", "out of memory")
    lacking = isinstance(error, NotImplementedError) or _UNSUPPORTED_PATTERN.search(message)
    return create_unmeasured(case, "lacking" if lacking else "failed", message)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def check_requirements(case: BenchCase, budget: ResourceBudget) -> Measurement | None:
    """Return a "lacking" or "skipped" result if the case cannot run, and otherwise None."""
    if reason := case.get_unsupported_reason(budget.capabilities):
        return create_unmeasured(case, "lacking", reason)
    if (needed_bytes := case.estimate_bytes(case.sizes[0])) > budget.memory_bytes:
        return create_unmeasured(case, "skipped", f"it needs {format_size(needed_bytes)} of memory")
    return None


def set_precision_flags(device: torch.device, tf32: bool) -> None:
    """Enable TF32 only if `tf32` is true, and require accumulation in at least fp32."""
    if device.type == "cuda":
        matmul = torch.backends.cuda.matmul
        matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False


def measure_case(case: BenchCase, budget: ResourceBudget) -> Measurement:
    """Measure `case` at the largest size that fits `budget`, using a smaller one if memory runs out."""
    if unmet := check_requirements(case, budget):
        return unmet
    set_precision_flags(budget.device, case.tf32)
    sizes = [each for each in case.sizes if case.estimate_bytes(each) <= budget.memory_bytes]
    while True:
        tried: list[int] = []
        try:
            return _measure_sizes(case, budget, sizes, tried)
        except Exception as error:  # each vendor's library raises its own exception types
            sizes = tried[:-1]
            if not (sizes and is_out_of_memory(error)):
                return convert_error(case, error)


def _measure_sizes(
    case: BenchCase, budget: ResourceBudget, sizes: list[int], tried: list[int]
) -> Measurement:
    """Time each size until a limit is reached, and verify the last. Each is appended to `tried`."""
    by_size = {}
    previous_s = 0.0
    deadline = monotonic() + budget.case_budget_s
    held_by: Literal["time", "memory"] | None
    while True:
        tried.append(size := sizes[len(tried)])
        job = case.create_job(size, budget.device)
        timing = _time_job(case, job, budget)
        by_size[job.label] = job.compute_value(timing.median_s)
        growth = min(_MAX_GROWTH, 2 * max(1, timing.median_s / previous_s)) if previous_s else _MAX_GROWTH
        next_s, previous_s = growth * timing.median_s, timing.median_s
        if size == sizes[-1] or next_s > budget.max_call_s:
            held_by = "memory" if size == sizes[-1] != case.sizes[-1] else None
        elif monotonic() + _estimate_size_s(case, budget, sizes[len(tried)], next_s) > deadline:
            held_by = "time"
        else:
            del job  # free its memory before the next is allocated
            continue
        start_time = monotonic()
        measurement = create_measurement(case, job, verify_job(job), timing, by_size)
        budget.check_time.record_check(monotonic() - start_time, case.estimate_bytes(size))
        return replace(measurement, held_by=held_by if timing.median_s < _SATURATING_CALL_S else None)


def _estimate_size_s(case: BenchCase, budget: ResourceBudget, size: int, call_s: float) -> float:
    """Return the time to measure and verify `size`, at which one call takes `call_s`."""
    return _CALLS_PER_SIZE * call_s + budget.check_time.estimate_seconds(case.estimate_bytes(size))


def create_measurement(
    case: BenchCase, job: BenchJob, verification: Verification, timing: Timing, by_size: dict[str, float]
) -> Measurement:
    """Combine a job's verification and timing into its result."""
    create = partial(Measurement, case.name, case.group, case.unit, size=job.label)
    if verification.mismatch:  # an incorrect result gets no rate
        return create(
            "wrong", verification.mismatch, error=verification.error if isfinite(verification.error) else None
        )
    return create(
        "right",
        value=job.compute_value(timing.median_s),
        seconds=timing.median_s,
        spread=(timing.high_s - timing.low_s) / timing.median_s,
        error=verification.error,
        flops=job.flops,
        moved_bytes=job.moved_bytes,
        by_size=by_size,
    )


def _time_job(case: BenchCase, job: BenchJob, budget: ResourceBudget) -> Timing:
    max_budget_s = 0.05 if case.uses_wall_time else 0.02
    budget_s = max(0.002, min(budget.max_call_s, budget.case_budget_s / 10, max_budget_s))
    if job.measure_time:
        return job.measure_time(budget_s)
    timer = (
        measure_device_time if budget.device.type == "cuda" and not case.uses_wall_time else measure_wall_time
    )
    return timer(job, budget.device, budget_s)


def verify_job(job: BenchJob) -> Verification:
    """Run `job` and verify its output.

    A first output is poisoned, because the next call reuses its memory, where an unwritten element
    would otherwise still hold the correct value.
    """
    _poison_result(job())
    return job.verify_output(job())


def _poison_result(result: Any) -> None:
    for part in [result] if isinstance(result, Tensor) else result:
        part.fill_(nan if part.is_floating_point() or part.is_complex() else -1)
