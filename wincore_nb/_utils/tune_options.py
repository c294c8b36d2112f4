"""The options that `%tune`, `%%tune` and `wincore-nb tune` share. Defining them does not import torch."""

from __future__ import annotations

from typing import Any

_KINDS = (
    "resident, workers, pinning, prefetch, queue, tf32, amp, channels_last, fused, attention, graphs, "
    "optimizer_graph, backward_thread, loss_prefetch, checkpointing, batch, cudnn, compile, chunked_loss, "
    "micro_batches"
)


def _parse_kinds(text: str) -> list[str]:
    return [kind.strip().replace("-", "_") for kind in text.split(",")]


_KIND_SETTINGS = {"type": _parse_kinds, "metavar": "KIND,KIND"}
# Flag -> the keyword arguments of `add_argument`.
TUNE_FLAGS: dict[str, dict[str, Any]] = {
    "--budget": {"type": float, "default": 60.0, "metavar": "SECONDS", "help": "time limit; 60 by default"},
    "--max-memory": {"metavar": "SIZE", "help": "find the fastest recipe that fits in SIZE, such as 8GiB"},
    "--only": {**_KIND_SETTINGS, "help": f"kinds of change to try, from: {_KINDS}"},
    "--skip": {**_KIND_SETTINGS, "default": (), "help": "kinds of change to exclude"},
}
