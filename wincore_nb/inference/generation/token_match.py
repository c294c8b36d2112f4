"""Compares a backend's greedy output with the baseline's, and measures any difference in logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wincore_nb.inference.generation.runners import GenerationRunner
from wincore_nb.inference.generation.workload import Tokens, Workload

_MIN_ROUNDING_ERROR = 1e-3


@dataclass(frozen=True)
class TokenMatch:
    """The comparison of a backend's greedy output with the baseline's.

    Attributes:
        token_index: The index of the first new token that differs, or None if the outputs are
            identical.
        prompt_index: The index of the prompt in which it differs, or None.
        max_logit_gap: The maximum difference between the highest logit and the generated token's logit,
            when the baseline scores the backend's output.
        is_within_rounding: Whether rounding in the model's dtype explains every such difference.
    """

    token_index: int | None = None
    prompt_index: int | None = None
    max_logit_gap: float = 0.0
    is_within_rounding: bool = True


class _ForcedTokenScorer:
    """A logits processor that forces the baseline to generate `tokens`, and records their logit gaps."""

    def __init__(self, tokens: Tokens, dtype: torch.dtype) -> None:
        self._tokens = tokens
        self._step = 0
        self._eps = torch.finfo(dtype).eps
        self.max_logit_gap, self.is_within_rounding = 0.0, True

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        forced = scores.clone()
        for row, tokens in enumerate(self._tokens):
            if self._step < len(tokens):
                best, token = float(scores[row].max()), tokens[self._step]
                logit_gap = best - float(scores[row, token])
                self.max_logit_gap = max(self.max_logit_gap, logit_gap)
                self.is_within_rounding &= logit_gap <= max(_MIN_ROUNDING_ERROR, 2 * self._eps * abs(best))
                forced[row, token] = torch.inf
        self._step += 1
        return forced


def match_tokens(
    actual: Tokens, expected: Tokens, baseline: GenerationRunner, workload: Workload, greedy_settings: Any
) -> TokenMatch:
    """Compare `actual` with `expected`, and score each batch that differs with `baseline`.

    Raises:
        RuntimeError: `actual` does not have the lengths that `workload` requests.
    """
    if [len(row) for row in actual] != workload.lengths:
        raise RuntimeError("the number of generated tokens differs from the requested number")
    mismatches = [
        (token_index, prompt_index)
        for prompt_index, rows in enumerate(zip(actual, expected, strict=True))
        for token_index, (actual_token, expected_token) in enumerate(zip(*rows, strict=True))
        if actual_token != expected_token
    ]
    if not mismatches:
        return TokenMatch()
    scorers = []
    for index, batch in enumerate(workload.iter_batches(workload.slots)):
        rows = slice(index * workload.slots, (index + 1) * workload.slots)
        if actual[rows] != expected[rows]:
            scorers.append(_ForcedTokenScorer(actual[rows], baseline.model.dtype))
            baseline.run(batch, greedy_settings, logits_processor=scorers[-1:])
    return TokenMatch(
        *min(mismatches),
        max(scorer.max_logit_gap for scorer in scorers),
        all(scorer.is_within_rounding for scorer in scorers),
    )
