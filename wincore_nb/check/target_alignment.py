"""Finds the input sequence that a model is trained to predict, and by how many positions it is shifted.

The targets are read from the loss's gradient, which is negative at the target class. They are therefore found
wherever the loss is computed, and however it is written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wincore_nb.check.model_function import ModelFunction, ModelInput

_SHIFTS = (0, 1, 2, -1)
_MIN_COMPARED_POSITIONS = 8
_MIN_MATCH_FRACTION = 0.98


class TargetAlignment(NamedTuple):
    """Position `t` of an output predicts position `t + shift` of the input `sequence`.

    `reduce_mask` converts a mask of that output's elements to (sample, time), the shape of `is_scored`.
    """

    sequence: ModelInput
    time_dim: int
    shift: int
    output_index: int
    reduce_mask: Callable[[Tensor], Tensor]
    is_scored: Tensor


def list_target_alignments(function: ModelFunction) -> list[TargetAlignment]:
    return [*_iter_token_alignments(function), *_iter_series_alignments(function)]


def _read_tokens(value: Tensor) -> Tensor | None:
    """Return the token ids of a batch of sequences, which may be one-hot encoded."""
    if value.layout is not torch.strided:
        return None
    if (
        value.ndim == 3
        and value.shape[-1] > 2
        and (value == 1).sum() == value.count_nonzero() == value[..., 0].numel()
    ):
        return value.max(-1).indices
    return value if value.ndim == 2 and value.dtype in (torch.int32, torch.int64) else None


def _iter_token_alignments(function: ModelFunction) -> Iterator[TargetAlignment]:
    sequences = [
        (each, tokens) for each in function.inputs if (tokens := _read_tokens(each.value)) is not None
    ]
    for index, gradient in enumerate(_compute_output_gradients(function) if sequences else ()):
        if gradient is None or gradient.ndim not in (2, 3):
            continue
        for class_dim in range(1, gradient.ndim):
            lowest, targets = gradient.min(class_dim)
            for sequence, tokens in sequences:
                yield from _match_targets(sequence, tokens, index, class_dim, targets, lowest < 0)


def _compute_output_gradients(function: ModelFunction) -> list[Tensor | None]:
    program = function.program
    outputs = function.run_calls(values := program.copy_constants())
    for output in outputs:
        if output.requires_grad:
            output.retain_grad()
    for call in program.calls:
        if call.output_slots[0] not in values:
            call.run_function(values)
    values[program.loss_slot].backward()
    return [output.grad if output.requires_grad else None for output in outputs]


def _match_targets(
    sequence: ModelInput,
    token_ids: Tensor,
    output_index: int,
    class_dim: int,
    targets: Tensor,
    is_scored: Tensor,
) -> Iterator[TargetAlignment]:
    for time_dim, is_time_first in ((1, False), (0, True), (1, True), (0, False)):
        tokens = token_ids.movedim(time_dim, 1).to(targets.device)
        sample_count = len(tokens)
        if targets.numel() % sample_count or (
            targets.ndim == 2 and targets.size(int(is_time_first)) != sample_count
        ):
            continue

        def reshape_by_sample(
            values: Tensor, is_time_first: bool = is_time_first, count: int = sample_count
        ) -> Tensor:
            return values.reshape(-1, count).T if is_time_first else values.reshape(count, -1)

        def reduce_mask(
            mask: Tensor, reshape_by_sample: Callable[[Tensor], Tensor] = reshape_by_sample
        ) -> Tensor:
            return reshape_by_sample(mask.any(class_dim))

        sample_targets, sample_is_scored = reshape_by_sample(targets), reshape_by_sample(is_scored)
        for shift in _SHIFTS:
            if _are_shifted_tokens(sample_targets, sample_is_scored, tokens, shift):
                yield TargetAlignment(sequence, time_dim, shift, output_index, reduce_mask, sample_is_scored)


def _are_shifted_tokens(targets: Tensor, is_scored: Tensor, tokens: Tensor, shift: int) -> bool:
    """Return whether `targets[:, t]` is `tokens[:, t + shift]` wherever it is scored."""
    start, end = max(0, -shift), min(targets.size(1), tokens.size(1) - shift)
    if start >= end:
        return False
    # A run of equal tokens, such as padding, matches at every shift.
    is_compared = is_scored[:, start:end] & (tokens != tokens.roll(1, 1))[:, start + shift : end + shift]
    matches = (targets[:, start:end] == tokens[:, start + shift : end + shift])[is_compared]
    return len(matches) >= _MIN_COMPARED_POSITIONS and bool(matches.float().mean() >= _MIN_MATCH_FRACTION)


def _iter_series_alignments(function: ModelFunction) -> Iterator[TargetAlignment]:
    """Match a real-valued input with a constant that is one time step ahead of it."""
    for sequence in function.inputs:
        value = sequence.value
        is_series = value.is_floating_point() and value.ndim in (2, 3) and _read_tokens(value) is None
        # Consecutive windows in one batch are shifted along dimension 0 too, so that one is not tested.
        for time_dim in range(1, value.ndim if is_series else 0):
            if not _has_shifted_target(function, value, time_dim):
                continue
            for index, output in enumerate(function.compute_outputs()):
                dims = 0, time_dim
                if output.ndim > max(dims) and all(output.size(dim) == value.size(dim) for dim in dims):
                    is_scored = output.new_ones([value.size(dim) for dim in dims], dtype=torch.bool)
                    yield TargetAlignment(
                        sequence, time_dim, 1, index, partial(_reduce_to_dims, dims), is_scored
                    )


def _has_shifted_target(function: ModelFunction, series: Tensor, time_dim: int) -> bool:
    steps = series.movedim(time_dim, 0)
    if len(steps) < 3 or torch.equal(steps[1:], steps[:-1]):
        return False
    return any(
        each.shape == series.shape
        and each.device == series.device
        and torch.equal(each.movedim(time_dim, 0)[:-1], steps[1:])
        for each in function.program.constants.values()
    )


def _reduce_to_dims(dims: tuple[int, int], mask: Tensor) -> Tensor:
    mask = mask.movedim(dims, (0, 1))
    return mask.reshape(*mask.shape[:2], -1).any(2)
