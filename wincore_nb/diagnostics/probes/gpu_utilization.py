"""Measures the GPU's kernel time in a block. Two CUDA events around it would also count idle gaps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from wincore_nb._torch import private_api
from wincore_nb._torch.used_devices import synchronize_used_devices


def get_unavailable_reason() -> str | None:
    """Return why kernel time cannot be measured now, or None if it can."""
    if not torch.cuda.is_initialized():
        return "nothing has run on a CUDA GPU"
    return "another profiler is running" if private_api.is_profiler_enabled() else None


@contextmanager
def measure_kernel_time(on_result: Callable[[float, float], None]) -> Iterator[None]:
    """Profile the block, synchronizing on entry and exit, then call `on_result(busy_s, span_s)`."""
    synchronize_used_devices()
    with profile(use_cpu=False, use_device="cuda", use_kineto=True) as profiler:
        started_s = perf_counter()
        yield
        synchronize_used_devices()
        span_s = perf_counter() - started_s
    events = (event for event in profiler.kineto_results.events() if event.device_type() == DeviceType.CUDA)
    busy_ns = covered_until_ns = 0
    for start_ns, end_ns in sorted((event.start_ns(), event.end_ns()) for event in events):  # streams overlap
        busy_ns += max(0, end_ns - max(start_ns, covered_until_ns))
        covered_until_ns = max(covered_until_ns, end_ns)
    on_result(min(busy_ns / 1e9, span_s), span_s)
