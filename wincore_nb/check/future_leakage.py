"""The `future_leakage` experiment: change the token that a position predicts, and compare the output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb.check.label_lines import find_label_shift_line
from wincore_nb.check.model_function import ModelFunction
from wincore_nb.check.operation_trace import (
    OperationChanges,
    TracedOperation,
    describe_origin,
    find_changes,
    locate_constructor,
)
from wincore_nb.check.outcome import ExperimentOutcome, create_finding, create_pass, create_skip
from wincore_nb.check.target_alignment import TargetAlignment, list_target_alignments
from wincore_nb.diagnostics.issue import Severity
from wincore_nb.diagnostics.probes.provenance.attention_lines import (
    find_decoder_setting_line,
    find_discarded_mask_line,
    find_shifted_mask_line,
)

_MAX_TESTED_POSITIONS = 3
_NOT_NEXT_TOKEN_REASON = "The targets are not the input sequence, so this is not a next-token model."
_BACKWARD_SHIFT_MESSAGE = (
    "The labels are shifted the wrong way: each position is trained to predict the previous token, which it "
    "can copy. For next-token prediction, compare `logits[:, :-1]` with `tokens[:, 1:]`."
)
_MASKING_ADVICE = (
    " Pass `is_causal=True`, or set the scores of later positions to -inf before a softmax over the keys."
)
_LAYER_ADVICE = " Use no bidirectional layer, centered convolution or normalization over time."


def check_future_leakage(function: ModelFunction) -> ExperimentOutcome:
    """Skip a model whose targets are not its own input, such as a classifier or a masked encoder."""
    alignments = list_target_alignments(function)
    if not alignments:
        return create_skip(_NOT_NEXT_TOKEN_REASON)
    with function.use_eval_mode():
        if (expected := function.compute_repeatable_outputs()) is None:
            return create_skip("The output is NaN, or changes between identical calls.")
        if not (alignments := [each for each in alignments if _affects_output(function, expected, each)]):
            return create_skip(_NOT_NEXT_TOKEN_REASON)
        if all(each.shift < 0 for each in alignments):
            is_causal = _find_leaking_time(function, expected, alignments[0], 1) is None
            return _report_wrong_shift(
                function, "warning" if is_causal else "info", _BACKWARD_SHIFT_MESSAGE, -1
            )
        alignments = [each for each in alignments if each.shift >= 0]
        # An autoencoder's decoder has a shifted input, and its encoder rightly has an unshifted one.
        for alignment in [each for each in alignments if each.shift == 1] or alignments:
            if (time := _find_leaking_time(function, expected, alignment, alignment.shift)) is not None:
                return _describe_leak(function, expected, alignment, time)
    shifts = {each.shift for each in alignments}
    if 2 in shifts and 1 not in shifts:
        message = (
            "Each position is trained to predict the token after the next one, so the labels are "
            "shifted twice. "
            "Hugging Face models shift them in the loss: pass `labels=input_ids`."
        )
        return _report_wrong_shift(function, "warning", message, 2)
    return create_pass(
        "No prediction changed when the token that it predicts, and later ones, were replaced."
    )


def _affects_output(function: ModelFunction, expected: list[Tensor], alignment: TargetAlignment) -> bool:
    """Return False for an argument that only the model's loss reads, such as `labels`."""
    actual = function.compute_outputs(_replace_suffix(alignment, 0))[alignment.output_index]
    return bool(find_changes(expected[alignment.output_index], actual).any())


def _describe_leak(
    function: ModelFunction, expected: list[Tensor], alignment: TargetAlignment, time: int
) -> ExperimentOutcome:
    name = alignment.sequence.name
    if alignment.shift == 0:
        is_causal = _find_leaking_time(function, expected, alignment, 1) is None
        message = (
            f"The labels are not shifted: each position is trained to predict its own token of `{name}`, "
            "which it can copy. For next-token prediction, compare `logits[:, :-1]` with `tokens[:, 1:]`."
        )
        severity: Severity = "warning" if is_causal else "info"  # else an autoencoder
        return _report_wrong_shift(function, severity, message, 0)
    start = time + alignment.shift
    changes = function.trace_changes(_replace_suffix(alignment, start))
    operation = _find_first_leak(changes, alignment.sequence.value.size(alignment.time_dim), start)
    origin = f" The future first reaches the past at {operation.describe_location()}." if operation else ""
    cause, data = _locate_cause(function.models, operation) if operation else ("", {})
    message = (
        f"The prediction at position {time} changes with `{name}` from position {start} on, which includes "
        f"its target. The loss will fall, and generation will fail.{origin}{cause}"
    )
    return create_finding("warning", message, shift=alignment.shift, **data)


def _report_wrong_shift(
    function: ModelFunction, severity: Severity, message: str, shift: int
) -> ExperimentOutcome:
    line = find_label_shift_line(function)
    location = f" The labels are chosen at {format_source_location(*line)}." if line else ""
    return create_finding(severity, message + location, line, shift=shift)


def _locate_cause(models: list[nn.Module], operation: TracedOperation) -> tuple[str, dict[str, Any]]:
    """Return advice and finding arguments that name the setting which lets `operation` see the future."""
    if isinstance(operation.module, (nn.RNNBase, nn.Conv1d)):  # bidirectional, or padded
        origin, data = locate_constructor(models, operation)
        return origin + _LAYER_ADVICE, data
    if getattr(operation.module, "is_decoder", None) is False:
        line = find_decoder_setting_line(operation.stack, getattr(operation.module, "config", None))
        origin, data = describe_origin(operation, line, "Set it at")
        return f" The model's configuration needs `is_decoder=True`.{origin}", data
    if line := find_discarded_mask_line(operation.stack):
        return describe_origin(operation, line, "The result of `masked_fill` is discarded at")
    line = find_shifted_mask_line(operation.stack)
    origin, data = describe_origin(operation, line, "The mask's `diagonal` is too large at")
    return origin or _MASKING_ADVICE + _LAYER_ADVICE, data


def _find_leaking_time(
    function: ModelFunction, expected: list[Tensor], alignment: TargetAlignment, offset: int
) -> int | None:
    """Return a scored position whose output depends on the input from `offset` positions later."""
    length = alignment.sequence.value.size(alignment.time_dim)
    times = [time for time in alignment.is_scored.any(0).nonzero()[:, 0].tolist() if time + offset < length]
    for time in times[:: max(1, len(times) // _MAX_TESTED_POSITIONS)]:
        index = alignment.output_index
        actual = function.compute_outputs(_replace_suffix(alignment, time + offset))[index]
        changed = alignment.reduce_mask(find_changes(expected[index], actual))
        if (changed & alignment.is_scored)[:, time].any():
            return int(time)
    return None


def _replace_suffix(alignment: TargetAlignment, start: int) -> dict[int, Tensor]:
    value = alignment.sequence.value
    replacement = value.clone()
    suffix = replacement.movedim(alignment.time_dim, 0)[start:]
    if value.is_floating_point():
        suffix.add_(value.std())
    else:
        tokens = value.unique()  # these are known to be in the vocabulary; the lowest is often padding
        suffix.copy_(
            torch.where(suffix == tokens[-1], tokens[len(tokens) // 2 - 1 + (len(tokens) > 2)], tokens[-1])
        )
    return {alignment.sequence.slot: replacement}


def _find_first_leak(changes: OperationChanges, length: int, start: int) -> TracedOperation | None:
    for operation, mask in changes:
        time_dims = [dim for dim, size in enumerate(mask.shape) if size == length]
        is_score_matrix = mask.shape[-2:] == (length, length)  # it may be masked later
        if time_dims and not is_score_matrix and all(mask.narrow(dim, 0, start).any() for dim in time_dims):
            return operation
    return None
