"""CUDA graph capture that leaves CUDA usable if the code is not capturable."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch


@cache
def get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream for captures on `device`.

    All captures share it, because cuBLAS allocates a workspace for every stream that it runs on.
    """
    return torch.cuda.Stream(device)


def get_pool_bytes(pools: Iterable[Any], unused_only: bool = False) -> int:
    """Return the size of the given graph memory pools, or only the part that holds no tensor."""
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        return 0  # this allocator has no private pools, and memory_snapshot raises
    pool_ids = set(map(tuple, pools))
    segments = torch.cuda.memory_snapshot()
    pool_segments = [segment for segment in segments if tuple(segment["segment_pool_id"]) in pool_ids]
    return sum(segment["total_size"] - unused_only * segment["allocated_size"] for segment in pool_segments)


@contextmanager
def capture_graph(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capture the `with` block into `graph` on the current stream, allocating from `pool`.

    Unlike `torch.cuda.graph`, it leaves CUDA usable after a failed capture.
    """
    torch.cuda.synchronize()
    sync_debug_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(), _pause_garbage_collector():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's thread may pin memory
        try:
            torch.cuda.set_sync_debug_mode("error")  # a sync then raises before it invalidates the capture
            yield
        except BaseException:
            with suppress(RuntimeError):
                _end_capture(graph, pool, sync_debug_mode)
            raise
        _end_capture(graph, pool, sync_debug_mode)


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Keep another graph from being destroyed during a capture, which would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any, sync_debug_mode: int) -> None:
    torch.cuda.set_sync_debug_mode(sync_debug_mode)
    try:
        graph.capture_end()
    except RuntimeError:
        _recover_from_failed_capture(pool)
        raise


def _recover_from_failed_capture(pool: Any) -> None:
    """Take the allocator and the CUDA generator out of capture mode after an invalid capture."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
    with suppress(RuntimeError):  # the next launch reports the error once more
        torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()  # only a successful capture resets the generator
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    graph.capture_end()
