"""Memory attribution, release and limits, and DataLoader helpers for notebooks."""

from wincore_nb.memory.fragmentation import reduce_fragmentation
from wincore_nb.memory.loaders import make_loader
from wincore_nb.memory.memory_holders import MemoryHolder, MemoryReport, holders
from wincore_nb.memory.prefetch import Prefetcher
from wincore_nb.memory.release import MemoryRelease, free
from wincore_nb.memory.tracking import MemoryTrack, track
from wincore_nb.memory.vram_limits import CacheCheck, CacheGuard, VramLimit, limit_vram
from wincore_nb.memory.worker_count import LoaderPlan, recommended_dataloader_kwargs

__all__ = [
    "CacheCheck",
    "CacheGuard",
    "LoaderPlan",
    "MemoryHolder",
    "MemoryRelease",
    "MemoryReport",
    "MemoryTrack",
    "Prefetcher",
    "VramLimit",
    "free",
    "holders",
    "limit_vram",
    "make_loader",
    "recommended_dataloader_kwargs",
    "reduce_fragmentation",
    "track",
]
