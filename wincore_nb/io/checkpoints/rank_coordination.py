"""Coordinates a checkpoint between distributed ranks.

Messages use the process group's key-value store instead of collectives. A `save` that only rank 0 calls
therefore cannot deadlock, and the writer thread does not interfere with the collectives of training.
"""

from __future__ import annotations

import io
import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from wincore_nb._torch import private_api
from wincore_nb._utils.polling import wait_until

# How long rank 0 waits for the other ranks' state. It is a tenth of this if one missed the previous save.
RANK_TIMEOUT_S = 10.0
_POLL_INTERVAL_S = 0.005
_save_counts: Counter[str] = Counter()  # by directory and step, because a step may be saved again
_last_rank_states: dict[str, tuple[str, list[Any]]] = {}  # by directory: the last step's key and states
_last_awaited_keys: dict[str, str] = {}  # by directory: rank 0's latest save that this rank has waited for


class RankCoordinator:
    """This rank's part in one save or wait. Without a process group, every method is a no-op."""

    def __init__(self, directory: Path) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        self._store: Any = private_api.get_default_store() if self.world_size > 1 else None
        self._key_prefix, self._save_key = f"wincore/{directory.name}", ""

    def begin_save(self, step: int, rank_state: dict[str, Any]) -> None:
        """On rank 0, publish that `step` is being written. On other ranks, send `rank_state` to rank 0."""
        if not self._store:
            return
        step_key = f"{self._key_prefix}/{step}"
        _save_counts[step_key] += 1
        self._save_key = f"{step_key}/{_save_counts[step_key]}"
        if self.rank:
            torch.save(rank_state, data := io.BytesIO())
            self._store.set(f"{self._save_key}/{self.rank}", data.getvalue())
        else:
            self._store.set(f"{self._key_prefix}/latest", self._save_key)

    def collect_rank_states(self) -> list[dict[str, Any] | None]:
        """On rank 0, return the states of ranks 1 and up, with None for each rank that sent none in time."""
        if not self._store:
            return []
        step_key = self._save_key.rpartition("/")[0]
        keys = [f"{self._save_key}/{rank}" for rank in range(1, self.world_size)]
        last_step_key, last_states = _last_rank_states.get(self._key_prefix, ("", []))
        # Rank 0 alone may save a step again, once it has a metric for it.
        states = (
            list(last_states)
            if last_step_key == step_key and len(last_states) == len(keys)
            else [None] * len(keys)
        )
        with suppress(RuntimeError):  # the store's host process has exited; still write the weights
            wait_until(
                lambda: self._store.check(keys),
                RANK_TIMEOUT_S / 10 if None in last_states else RANK_TIMEOUT_S,
                _POLL_INTERVAL_S,
            )
            for index, key in enumerate(keys):
                if self._store.check([key]):
                    states[index] = torch.load(
                        io.BytesIO(self._store.get(key)), weights_only=True, mmap=False
                    )
                    self._store.delete_key(key)
        _last_rank_states[self._key_prefix] = step_key, states
        return states

    def end_save(self, failure: str, report: dict[str, Any]) -> None:
        """On rank 0: publish the error message, if any, and a JSON `report` for `wait_for_writer`."""
        if self._store:
            with suppress(RuntimeError):
                self._store.set(f"{self._save_key}/ended", json.dumps([failure, report]))

    def wait_for_writer(self, last_save: RankCoordinator | None) -> tuple[str, list[dict[str, Any]]]:
        """On other ranks, wait until rank 0 has written `last_save` and any other save in progress.

        Returns:
            The error message of `last_save`, and the reports that this rank has not yet received,
            oldest first.
        """
        if not self._store or not self.rank:
            return "", []
        store, latest_key, failure, reports = self._store, f"{self._key_prefix}/latest", "", []
        with suppress(RuntimeError):  # the store closed when rank 0 exited, which is after its writes
            if last_save and last_save._save_key:
                failure, report = self._wait_for_outcome(last_save._save_key)
                reports.append(report)
            if store.check([latest_key]):
                latest = store.get(latest_key).decode()
                if latest != _last_awaited_keys.get(self._key_prefix):
                    reports.append(self._wait_for_outcome(latest)[1])
                    _last_awaited_keys[self._key_prefix] = latest
        return failure, reports

    def _wait_for_outcome(self, save_key: str) -> tuple[str, dict[str, Any]]:
        key = f"{save_key}/ended"
        timeout_s = self._store.timeout.total_seconds()
        if not wait_until(lambda: self._store.check([key]), timeout_s, _POLL_INTERVAL_S):
            raise TimeoutError(
                f"Rank 0 has not written step {save_key.split('/')[-2]} after {timeout_s:.0f} s. "
                "It must call save() whenever another rank does."
            )
        failure, report = json.loads(self._store.get(key))
        return failure, report
