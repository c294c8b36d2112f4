"""Encodes and decodes the part of a checkpoint that differs between ranks."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from wincore_nb._torch import rng_state
from wincore_nb.io.checkpoints import training_position
from wincore_nb.io.checkpoints.file_format import CheckpointSnapshot
from wincore_nb.io.checkpoints.rank_coordination import RankCoordinator
from wincore_nb.io.checkpoints.resumable_loader import Resumable
from wincore_nb.io.checkpoints.state_encoder import StateEncoder
from wincore_nb.io.checkpoints.type_codecs import decode_types


def encode_rank_state(state: dict[str, Any]) -> dict[str, Any]:
    """Encode the state that differs between ranks: the global RNGs, generators and `Resumable` loaders."""
    encoder = StateEncoder()
    entries = {
        name: value
        for name, value in state.items()
        if isinstance(value, (Resumable, *rng_state.GENERATOR_TYPES))
    }
    rank_state: dict[str, Any] = {"random": rng_state.get_global_rng_state(), "entries": entries}
    if position := training_position.find_current_position(state.values()):
        rank_state["position"] = list(position)
    return {name: encoder(value, (name,)) for name, value in rank_state.items()} | {"types": encoder.types}


def decode_rank_state(
    snapshot: CheckpointSnapshot, coordinator: RankCoordinator, path: Path
) -> dict[str, Any] | None:
    """Return this rank's state in `snapshot`, or warn and return None if it has none."""
    rank_state = (
        snapshot.rank_states[coordinator.rank] if coordinator.rank < len(snapshot.rank_states) else None
    )
    if rank_state is None:
        warnings.warn(
            f"{path} has no random state for rank {coordinator.rank}, so this rank's dropout and "
            "shuffling will differ from an uninterrupted run's. To avoid that, call save() on every rank.",
            RuntimeWarning,
            stacklevel=3,
        )
        return None
    return decode_types(rank_state, rank_state.pop("types"))
