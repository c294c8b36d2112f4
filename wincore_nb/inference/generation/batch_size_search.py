"""Models the memory usage of generation at one length, and finds the maximum batch size for a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np

from wincore_nb.inference.generation.allocation_tracer import AllocationEvents, AllocationTracer
from wincore_nb.inference.generation.allocator_simulator import MAX_SMALL_BYTES, AllocatorSimulator

_INITIAL_TOKENS = 2  # the prefill, and the step that trims the cache to the sliding window
_USABLE_FRACTION = 0.97  # leaves a margin for variation between runs, such as the weights' addresses
MAX_SEQUENCES = 10**7
_SEARCH_STRIDE = 4
_MAX_REPLAYED_EVENTS, _MIN_REPLAYED_STEPS = 100_000, 32  # longer intervals replay evenly spaced steps


class _DecodeInterval:
    """Consecutive decoding steps that allocate the same tensors, whose sizes grow linearly.

    Args:
        previous: The events of the second to last step.
        last: The events of the last step.
        steps: The number of steps in the interval.
    """

    def __init__(self, previous: AllocationEvents, last: AllocationEvents, steps: int) -> None:
        self.steps, self._ids, self._sizes = steps, last[:, 0], last[:, 1:]
        self._growth = self._sizes - previous[:, 1:] if len(previous) == len(last) else 0 * self._sizes
        # A step releases tensors that survived the previous step. They are matched by allocation order.
        self._inherited_ids, self._surviving_ids = _find_unpaired_ids(last)

    def replay_steps(
        self, allocator: AllocatorSimulator, sequences: int, surviving_ids: list[int]
    ) -> list[int]:
        """Replay the steps on `allocator`, reusing the same allocation ids in every step.

        `surviving_ids` are the allocations that outlive the step before the interval. The result is the
        ids that outlive the interval's last step.
        """
        sizes, growth = self._sizes @ [1, sequences], self._growth @ [1, sequences]
        large = np.abs(sizes) > MAX_SMALL_BYTES
        large |= np.isin(self._ids, [*self._inherited_ids, *self._surviving_ids])
        ids = self._ids[large].tolist()
        sizes = sizes[large]
        growth = growth[large]
        count = min(self.steps, max(_MIN_REPLAYED_STEPS, _MAX_REPLAYED_EVENTS // len(ids)))
        for steps_from_end in (
            np.linspace(self.steps - 1, 0, count).round().astype(int) if growth.any() else [0, 0]
        ):
            allocator.reassign_ids(surviving_ids, self._inherited_ids)
            allocator.replay_requests(zip(ids, (sizes - steps_from_end * growth).tolist(), strict=True))
            surviving_ids = self._surviving_ids
        return surviving_ids


class MemoryModel:
    """The memory usage of one `generate` call as a function of the batch size.

    Only the first steps, and the last steps of each interval between sliding window sizes, are traced.
    The other steps are extrapolated.

    Args:
        tracer: Traces the model's allocations.
        fixed_sizes: The sizes of the weights and workspaces, in bytes.
        prompt_length: The number of prompt tokens per sequence.
        new_tokens: The number of generated tokens per sequence.
        static: Whether the KV cache is static.
        padded: Whether the attention mask contains padding.
    """

    def __init__(
        self,
        tracer: AllocationTracer,
        fixed_sizes: Sequence[int],
        prompt_length: int,
        new_tokens: int,
        static: bool,
        padded: bool,
    ) -> None:
        length = prompt_length + new_tokens
        capacity = length - 1 if static else None  # the last token is never fed back
        is_short = new_tokens < _INITIAL_TOKENS + 2
        last = first = tracer.trace_generation(
            prompt_length, new_tokens if is_short else _INITIAL_TOKENS, capacity, padded
        )
        self._fixed_sizes = fixed_sizes
        self._initial_events = np.concatenate(first.stages)
        self._surviving_ids = _find_unpaired_ids(first.stages[-1])[1]
        usage = [self._initial_events[:, 1:].cumsum(0)]
        self._intervals: list[_DecodeInterval] = []
        start = prompt_length + _INITIAL_TOKENS
        ends = [] if is_short else [*(w for w in tracer.window_sizes if start + 2 <= w <= length - 2), length]
        for begin, end in pairwise([start, *ends]):
            last = tracer.trace_generation(end - _INITIAL_TOKENS - 2, _INITIAL_TOKENS + 2, capacity, padded)
            self._intervals.append(_DecodeInterval(last.stages[-2], last.stages[-1], end - begin))
            usage.append(np.concatenate(last.stages)[:, 1:].cumsum(0)[-len(last.stages[-1]) :])
        self.cache_bytes, self.attention_kernel = last.cache_bytes, first.attention_kernel
        self._usage = np.concatenate(usage).astype(np.float64) + np.array([sum(fixed_sizes), 0])

    def compute_peak_bytes(self, sequences: int) -> int:
        """Return the peak tensor memory, as `torch.cuda.max_memory_allocated` counts it."""
        return int((self._usage @ [1, sequences]).max())

    def find_max_sequences(self, budget_bytes: int, on_gpu: bool, estimate: int | None = None) -> int:
        """Return the maximum batch size within `budget_bytes`, allowing for fragmentation if `on_gpu`.

        The search for a size that fits despite fragmentation starts at `estimate`, if given.
        """
        limit_bytes, (fixed_bytes, sequence_bytes) = budget_bytes * _USABLE_FRACTION, self._usage.T
        count = min(
            MAX_SEQUENCES,
            int(((limit_bytes - fixed_bytes[sequence_bytes > 0]) / sequence_bytes[sequence_bytes > 0]).min()),
        )
        if not on_gpu:
            return max(0, count)
        fits = cache(partial(self._fits_in_allocator, limit_bytes=limit_bytes))
        return _find_largest_fit(list(_iter_descending_counts(count)), fits, estimate)

    def _fits_in_allocator(self, sequences: int, limit_bytes: float) -> bool:
        allocator = AllocatorSimulator(limit_bytes)
        surviving_ids = self._surviving_ids
        ids, fixed_bytes, sequence_bytes = self._initial_events.T
        try:
            allocator.replay_requests((-1 - index, size) for index, size in enumerate(self._fixed_sizes))
            allocator.replay_requests(
                zip(ids.tolist(), (fixed_bytes + sequence_bytes * sequences).tolist(), strict=True)
            )
            for interval in self._intervals:
                surviving_ids = interval.replay_steps(allocator, sequences, surviving_ids)
        except MemoryError:
            return False
        return True


def _find_largest_fit(candidates: list[int], fits: Callable[[int], bool], estimate: int | None) -> int:
    """Return the first of the descending `candidates` that fits, or 0, searching from any `estimate`.

    Fragmentation is not monotonic in the batch size, so the next smaller candidate must also fit.
    """
    if estimate is None:
        # This can skip a few isolated sizes that fit, which would depend on the exact block addresses.
        index = 0
        while index + _SEARCH_STRIDE < len(candidates) and not fits(candidates[index + _SEARCH_STRIDE - 1]):
            index += _SEARCH_STRIDE
    else:
        index = sum(candidate > estimate for candidate in candidates)
        while index and fits(candidates[index - 1]):
            index -= 1
    while index < len(candidates):
        # The smaller of a pair is tested first, because its failure also excludes the next pair.
        if index + 1 < len(candidates) and not fits(candidates[index + 1]):
            index += 2
        elif fits(candidates[index]):
            return candidates[index]
        else:
            index += 1
    return 0


def _iter_descending_counts(count: int) -> Iterator[int]:
    """Yield `count` and smaller positive counts, in steps of about 2%."""
    while count > 0:
        yield count
        count -= max(1, count // 50)


def _find_unpaired_ids(events: AllocationEvents) -> tuple[list[int], list[int]]:
    """Return the ids that `events` only release and those that they only allocate, in allocation order."""
    is_allocation = events[:, 1:].sum(1) > 0
    allocated, released = events[is_allocation, 0], events[~is_allocation, 0]
    return np.setdiff1d(released, allocated).tolist(), np.setdiff1d(allocated, released).tolist()
