"""Compares digests of data between data-parallel ranks through the job's store, so that no rank waits."""

from __future__ import annotations

from itertools import count, islice

import torch.distributed as dist
from torch import nn

from wincore_nb._torch import private_api

_MAX_POLLS = 8  # gradient synchronization keeps the ranks within a step of each other
_comparison_numbers = count()  # all ranks create their comparisons in the same order


def is_data_parallel(model: nn.Module) -> bool:
    """Return whether all ranks train `model` on different data. Model-parallel ranks share their data."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() < 2:
        return False
    for module in islice(model.modules(), 2):  # the first may be a `torch.compile` wrapper
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return bool(module.process_group.size() == dist.get_world_size())
    return False


class RankComparison:
    """Publishes this rank's digests, and compares them with those of the next rank."""

    def __init__(self) -> None:
        self._prefix = f"wincore/samples/{next(_comparison_numbers)}"
        self._rank = dist.get_rank()
        self._next_rank = (dist.get_rank() + 1) % dist.get_world_size()
        self._digests: dict[str, bytes] = {}  # those that have not been compared, by name
        self._remaining_polls = 0

    def publish_digest(self, name: str, digest: int) -> None:
        if dist.is_initialized():
            self._digests[name], self._remaining_polls = b"%d" % digest, _MAX_POLLS
            private_api.get_default_store().set(f"{self._prefix}/{name}/{self._rank}", self._digests[name])

    def find_equal_digest(self) -> bool:
        """Return whether a digest that the next rank has published since the last call equals this rank's."""
        if not self._digests or not self._remaining_polls or not dist.is_initialized():
            return False
        self._remaining_polls -= 1
        store, is_equal = private_api.get_default_store(), False
        for name in list(self._digests):
            if store.check([key := f"{self._prefix}/{name}/{self._next_rank}"]):
                is_equal |= store.get(key) == self._digests.pop(name)
        return is_equal
