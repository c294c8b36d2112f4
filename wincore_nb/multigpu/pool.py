"""Selects a device, and shares several devices among threads and processes."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from wincore_nb import hardware
from wincore_nb.multigpu.balance import DeviceCapacity, list_usable_gpus, read_gpu_capacity
from wincore_nb.multigpu.lease_files import acquire_lease, count_leases
from wincore_nb.results.formatting import format_size
from wincore_nb.results.result import Result

if TYPE_CHECKING:
    import torch

Strategy = Literal["free_memory", "load", "round_robin"]
# Other processes free memory and leases without notice, and a long wait cannot be interrupted on Windows.
_POLL_INTERVAL_S = 0.1


def _get_sort_key(capacity: DeviceCapacity, strategy: Strategy) -> tuple[float, ...]:
    """Return a key that sorts the best device first, and unknown values last."""
    memory = math.inf if capacity.free_bytes is None else -capacity.free_bytes
    load = math.inf if capacity.utilization is None else capacity.utilization
    return {"free_memory": (memory, load), "load": (load, memory), "round_robin": ()}[strategy]


@dataclass(frozen=True)
class DeviceChoice(Result):
    """The device that `choose_device` selected, and the reason."""

    device: torch.device
    reason: str


def choose_device() -> DeviceChoice:
    """Select the same device as `best_device`, and explain the choice.

    Returns:
        The device and the reason.
    """
    import torch

    gpus, error = hardware.list_gpus(start=True)
    capacities = [read_gpu_capacity(gpu) for gpu in gpus if gpu.device]
    lease_counts = {gpu.label: count_leases(gpu) for gpu in gpus if gpu.device}
    if not capacities and torch.cuda.is_available():
        return DeviceChoice(torch.device("cuda:0"), f"It is the first GPU; none could be queried ({error}).")
    if not capacities:
        return DeviceChoice(torch.device("cpu"), f"torch can use no GPU: {error or gpus[0].reason}.")
    best = min(capacities, key=lambda item: (lease_counts[item.device], _get_sort_key(item, "free_memory")))
    reason = "has the most free memory" if len(capacities) > 1 else "is the only GPU. Free memory"
    if len(set(lease_counts.values())) > 1:
        reason += " of the GPUs with the fewest leases"
    return DeviceChoice(torch.device(best.device), f"{best.name} {reason}: {format_size(best.free_bytes)}.")


def best_device() -> torch.device:
    """Select the GPU with the most free memory, among those with the fewest `DevicePool` leases.

    Returns:
        That GPU, or the CPU if torch can use none.
    """
    return choose_device().device


class DevicePool(Result):
    """Leases devices to threads, in the order of their requests.

    The leases of a GPU are shared by every pool and process of this user, and end when their process does.
    Leases of the CPU count only within one pool.

    Args:
        devices: Devices, device names or CUDA indices. The default is every usable GPU, or else the CPU.
        strategy: How to select among the devices with the fewest leases: "free_memory" takes the most free
            memory, "load" the lowest utilization, and "round_robin" the least recently leased.
        per_device: The maximum number of simultaneous leases of one device.

    Raises:
        ValueError: `strategy` is unknown, `per_device` is below 1, or a device is not usable.
    """

    def __init__(
        self,
        devices: Sequence[torch.device | str | int] | None = None,
        strategy: Strategy = "free_memory",
        per_device: int = 1,
    ) -> None:
        import torch

        if strategy not in get_args(Strategy):
            raise ValueError(f"strategy must be one of {get_args(Strategy)}, got {strategy!r}.")
        if per_device < 1:
            raise ValueError(f"per_device must be 1 or more, got {per_device}.")
        self._gpus = {gpu.label: gpu for gpu in list_usable_gpus()}
        names = list(self._gpus) or [str(best_device())]
        if devices is not None:
            usable_names = {*names, "cpu"}
            requested = (torch.device(f"cuda:{item}" if isinstance(item, int) else item) for item in devices)
            names = ["cpu" if item.type == "cpu" else f"{item.type}:{item.index or 0}" for item in requested]
            if not names or not set(names) <= usable_names:
                raise ValueError(f"devices must be some of {sorted(usable_names)}, got {names}.")
        self.strategy, self.per_device = strategy, per_device
        self._names = list(dict.fromkeys(names))
        self._own_lease_counts = dict.fromkeys(names, 0)  # the least recently leased device is first
        self._requests: deque[object] = deque()
        self._condition = threading.Condition()

    @property
    def waiting_count(self) -> int:
        """The number of threads that are waiting for a lease."""
        return len(self._requests)

    def _read_capacity(self, name: str) -> DeviceCapacity:
        if gpu := self._gpus.get(name):
            return read_gpu_capacity(gpu)
        used_bytes, total_bytes = hardware.get_ram_bytes()
        return DeviceCapacity(name, None, total_bytes - used_bytes, total_bytes, None)

    def _count_leases(self) -> dict[str, int]:
        return {
            name: count_leases(self._gpus[name]) if name in self._gpus else own_count
            for name, own_count in self._own_lease_counts.items()
        }

    def _try_lease(self, min_free_bytes: int) -> tuple[str, Callable[[], object]] | None:
        """Lease the best available device, and return it with the function that releases its lock."""
        counts = self._count_leases()
        capacities = [self._read_capacity(name) for name, count in counts.items() if count < self.per_device]
        eligible = [
            item for item in capacities if item.free_bytes is None or item.free_bytes >= min_free_bytes
        ]
        # A new lease has not allocated yet, so the strategy alone would send every thread to one GPU.
        for item in sorted(
            eligible, key=lambda item: (counts[item.device], _get_sort_key(item, self.strategy))
        ):
            if item.device not in self._gpus:
                return item.device, lambda: None
            # Another process may have acquired the lease in the meantime.
            if lock := acquire_lease(self._gpus[item.device], self.per_device):
                return item.device, lock.release
        return None

    def _acquire_device(
        self, timeout_s: float | None, min_free_bytes: int
    ) -> tuple[str, Callable[[], object]]:
        totals = [self._read_capacity(name).total_bytes for name in self._names if min_free_bytes]
        if totals and all(total is not None and total < min_free_bytes for total in totals):
            raise ValueError(
                f"min_free_bytes is {format_size(min_free_bytes)}, but no device of this pool has that much "
                "memory, even when it is empty."
            )
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        request = object()
        with self._condition:
            self._requests.append(request)
            try:
                while self._requests[0] is not request or (lease := self._try_lease(min_free_bytes)) is None:
                    if (remaining_s := deadline - time.monotonic()) <= 0:
                        requirement = f" with {format_size(min_free_bytes)} free" if min_free_bytes else ""
                        raise TimeoutError(
                            f"No device{requirement} became available within timeout_s={timeout_s}. "
                            f"Active leases: {self._count_leases()}."
                        )
                    self._condition.wait(min(remaining_s, _POLL_INTERVAL_S))
                self._own_lease_counts[lease[0]] = self._own_lease_counts.pop(lease[0]) + 1
                return lease
            finally:
                self._requests.remove(request)
                self._condition.notify_all()

    @contextmanager
    def lease(self, timeout_s: float | None = None, min_free_bytes: int = 0) -> Iterator[torch.device]:
        """Lease a device for the duration of a `with` block.

        Args:
            timeout_s: How long to wait for a device, or None for no limit.
            min_free_bytes: Wait until a device has at least this much free memory.

        Returns:
            A context manager that yields the device.

        Raises:
            TimeoutError: No device became available within `timeout_s`.
            ValueError: `min_free_bytes` exceeds the total memory of every device.
        """
        import torch

        name, release_lock = self._acquire_device(timeout_s, min_free_bytes)
        try:
            yield torch.device(name)
        finally:
            with self._condition:
                release_lock()
                self._own_lease_counts[name] -= 1
                self._condition.notify_all()

    def _get_frame_rows(self) -> list[dict[str, Any]]:
        with self._condition:
            counts = self._count_leases()
            return [{**vars(self._read_capacity(name)), "leases": counts[name]} for name in self._names]
