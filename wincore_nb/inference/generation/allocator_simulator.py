"""Simulates torch's CUDA caching allocator, to account for memory fragmentation."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

_MIB = 2**20
# Sizes from c10/core/AllocatorConfig.h. Requests of up to 1 MiB use a separate pool that hardly fragments.
MAX_SMALL_BYTES = _MIB
_MIN_LARGE_BYTES = 10 * _MIB
_SHARED_SEGMENT_BYTES = 20 * _MIB
_SEGMENT_STEP_BYTES = 2 * _MIB
_BLOCK_STEP_BYTES = 512
# A block is the int `size << _ADDRESS_BITS | address`, which sorts as torch's free list does. A plan replays
# millions of requests, and objects or tuples would take twice as long.
_ADDRESS_BITS = 60
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1


class AllocatorSimulator:
    """A caching allocator that may reserve `limit_bytes`, and raises `MemoryError` where torch runs out."""

    def __init__(self, limit_bytes: float) -> None:
        self._unreserved_bytes, self._lowest_address = limit_bytes, _ADDRESS_MASK
        self._segments: set[int] = set()  # each as one block
        self._free_blocks: list[int] = []  # sorted
        self._free_by_boundary: dict[int, int] = {}  # by the block's start address, and by its end address
        self._blocks: dict[int, int] = {}  # by allocation id; a small allocation is its negated size
        self._small_free_bytes = 0

    def replay_requests(self, requests: Iterable[tuple[int, int]]) -> None:
        """Apply pairs of allocation id and size. A size <= 0 releases the allocation with that id."""
        blocks, allocate_block, release_block = self._blocks, self._allocate_block, self._release_block
        for allocation_id, size in requests:
            if size <= 0:
                release_block(blocks.pop(allocation_id, 0))
            elif size > MAX_SMALL_BYTES:
                blocks[allocation_id] = allocate_block(size + -size % _BLOCK_STEP_BYTES)
            else:
                if size > self._small_free_bytes:
                    self._reserve_bytes(_SEGMENT_STEP_BYTES)
                    self._small_free_bytes += _SEGMENT_STEP_BYTES
                blocks[allocation_id] = -size
                self._small_free_bytes -= size

    def reassign_ids(self, old_ids: Sequence[int], new_ids: Sequence[int]) -> None:
        """Give the allocations `old_ids` the corresponding `new_ids`, and release any that remain."""
        blocks = [self._blocks.pop(allocation_id, 0) for allocation_id in old_ids]
        self._blocks.update(zip(new_ids, blocks, strict=False))
        for block in blocks[len(new_ids) :]:
            self._release_block(block)

    def _allocate_block(self, size: int) -> int:
        """Allocate from the smallest sufficient free block, or else from a new segment."""
        free_blocks, free_by_boundary = self._free_blocks, self._free_by_boundary
        size_bits = size << _ADDRESS_BITS
        index = bisect_left(free_blocks, size_bits)
        block = free_blocks.pop(index) if index < len(free_blocks) else self._create_segment(size)
        start = block & _ADDRESS_MASK
        free_by_boundary.pop(start, None)
        end = start + (block >> _ADDRESS_BITS)
        split = start + size
        if end - split <= MAX_SMALL_BYTES:
            free_by_boundary.pop(end, None)
            return block
        remainder = free_by_boundary[split] = free_by_boundary[end] = block - size_bits + size
        insort(free_blocks, remainder)
        return size_bits | start

    def _release_block(self, block: int) -> None:
        """Merge `block` with its free neighbors, and add it to the free list."""
        if block <= 0:
            self._small_free_bytes -= block
            return
        free_blocks, free_by_boundary = self._free_blocks, self._free_by_boundary
        start = block & _ADDRESS_MASK
        end = start + (block >> _ADDRESS_BITS)
        if next_block := free_by_boundary.pop(end, 0):
            del free_blocks[bisect_left(free_blocks, next_block)]
            end += next_block >> _ADDRESS_BITS
        if previous_block := free_by_boundary.pop(start, 0):
            del free_blocks[bisect_left(free_blocks, previous_block)]
            start = previous_block & _ADDRESS_MASK
        if next_block or previous_block:
            block = (end - start) << _ADDRESS_BITS | start
        free_by_boundary[start] = free_by_boundary[end] = block
        insort(free_blocks, block)

    def _create_segment(self, request_bytes: int) -> int:
        """Reserve a segment for a request, and return it as one block."""
        is_shared = request_bytes < _MIN_LARGE_BYTES
        size = _SHARED_SEGMENT_BYTES if is_shared else request_bytes + -request_bytes % _SEGMENT_STEP_BYTES
        self._reserve_bytes(size)
        start = self._lowest_address = self._lowest_address - size - 1  # the gap keeps segments from merging
        segment = size << _ADDRESS_BITS | start
        self._segments.add(segment)
        return segment

    def _reserve_bytes(self, size: int) -> None:
        """Reserve `size` bytes, first returning completely free segments to the device if necessary."""
        if size > self._unreserved_bytes:
            for segment in self._segments.intersection(self._free_blocks):
                start, segment_size = segment & _ADDRESS_MASK, segment >> _ADDRESS_BITS
                self._segments.remove(segment)
                del self._free_blocks[bisect_left(self._free_blocks, segment)]
                del self._free_by_boundary[start], self._free_by_boundary[start + segment_size]
                self._unreserved_bytes += segment_size
        if size > self._unreserved_bytes:
            raise MemoryError
        self._unreserved_bytes -= size
