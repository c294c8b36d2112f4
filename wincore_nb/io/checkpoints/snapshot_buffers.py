"""Host memory for a checkpoint snapshot, reused from one save to the next."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Hashable
from contextlib import suppress

import torch
from torch import Tensor

from wincore_nb._utils.integers import round_up

_ALIGNMENT_BYTES = 64
_HOST_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


class _HostMemoryBlock:
    """Exactly `size_bytes` of host memory, pinned if `gpu` is given.

    torch's pinned allocator is not used, because it rounds sizes up to a power of two and caches freed
    blocks.
    """

    def __init__(self, size_bytes: int, gpu: torch.device | None) -> None:
        # A shared mapping, so that forking DataLoader workers neither copies it nor makes writing it slow.
        self.memory = mmap.mmap(-1, size_bytes)
        self.pin_error_code = 0
        if gpu is None:
            return
        address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        with torch.cuda.device(gpu):
            self.pin_error_code = int(
                torch.cuda.cudart().cudaHostRegister(address, size_bytes, _HOST_REGISTER_PORTABLE)
            )
            if self.pin_error_code:
                with suppress(RuntimeError):  # the next kernel launch repeats the error; consume it here
                    torch.ones(1, device=gpu).add_(1)
            else:
                weakref.finalize(self, _unpin_memory, self.memory, address, gpu, os.getpid()).atexit = False


def _unpin_memory(_still_mapped: mmap.mmap, address: int, gpu: torch.device, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(address)


class SnapshotBuffers:
    """Copies tensors to reusable host memory.

    Call `reserve_tensor` for each tensor and then `copy_reserved`, which overwrites the previous
    snapshot.
    """

    def __init__(self) -> None:
        self._blocks: dict[bool, _HostMemoryBlock] = {}  # keyed by whether the sources are on a GPU
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

    @property
    def size_bytes(self) -> int:
        return sum(len(block.memory) for block in self._blocks.values())

    @property
    def description(self) -> str:
        """A sentence that says which kind of host memory is used, and why."""
        if True not in self._blocks:
            return "Snapshots use pageable memory, because no tensor is on a CUDA GPU."
        if code := self._blocks[True].pin_error_code:
            return (
                f"CUDA could not pin the snapshot's memory (error {code}), so copies from the GPU are slower."
            )
        return "Snapshots use pinned memory, for the fastest copies from the GPU."

    def reserve_tensor(self, source: Tensor) -> Tensor:
        """Return the tensor that `copy_reserved` will copy `source` into. Tied weights share one."""
        key = (
            (source.device, source.data_ptr(), source.dtype, source.shape, source.stride()),
            (source.is_conj(), source.is_neg()),
        )
        if key not in self._copies:
            self._copies[key] = source, torch.empty(0, dtype=source.dtype, device="cpu")
        return self._copies[key][1]

    def clear_reservations(self) -> None:
        """Drop the references to the reserved tensors and their sources."""
        self._copies.clear()

    def release_memory(self) -> None:
        self._blocks.clear()

    def copy_reserved(self) -> None:
        """Copy every reserved tensor to host memory, and wait for the copies."""
        gpus = {source.device for source, _ in self._copies.values() if source.is_cuda}
        for gpu in gpus:
            torch.cuda.synchronize(gpu)  # any stream may still be writing the weights
        try:
            for from_gpu in (True, False):  # the host's copies overlap the GPU's
                self._copy_tensors(
                    [pair for pair in self._copies.values() if pair[0].is_cuda == from_gpu], from_gpu
                )
        finally:
            for gpu in gpus:
                torch.cuda.synchronize(gpu)

    def _copy_tensors(self, pairs: list[tuple[Tensor, Tensor]], from_gpu: bool) -> None:
        sizes = [round_up(source.nbytes, _ALIGNMENT_BYTES) for source, _ in pairs]
        required_bytes = sum(sizes)
        if (
            from_gpu not in self._blocks
            or not required_bytes <= len(self._blocks[from_gpu].memory) <= 2 * required_bytes
        ):
            self._blocks.pop(from_gpu, None)  # free the old block before allocating
            if not required_bytes:
                return
            # Spare capacity, so that slowly growing state does not need a new block at each save.
            self._blocks[from_gpu] = _HostMemoryBlock(
                required_bytes + required_bytes // 128, pairs[0][0].device if from_gpu else None
            )
        memory, offset = self._blocks[from_gpu].memory, 0
        for (source, copy), size in zip(pairs, sizes, strict=True):
            # One storage per tensor, so that torch.save writes only its bytes. The memory format is kept.
            part = torch.frombuffer(memory, dtype=torch.uint8, count=source.nbytes, offset=offset)
            layout = source if source.is_contiguous() else torch.empty_like(source, device="meta")
            copy.set_(part.untyped_storage(), 0, source.shape, layout.stride())
            copy.copy_(source, non_blocking=from_gpu)
            offset += size
