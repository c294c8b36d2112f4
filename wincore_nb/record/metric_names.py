"""What a metric's name says about it: whether lower is better, and whether it comes from validation."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

type MetricMode = Literal["min", "max"]

VALIDATION_LOSS = "val_loss"
VALIDATION_METRICS_FACT = "validation_metrics"  # the names of those that do not say so

# "ValLoss" and "valloss" give (val, loss), "val/mAP50-95" gives (val, map), and "mIoU" and "f1" stay whole.
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[A-Za-z][a-z]{2})(?=[A-Z])|(?<=[a-z]{3})(?=loss)")
_WORD = re.compile(r"(?:f1|r2|l1|l2)(?![a-z\d])|[a-z]+")
_VALIDATION_WORD = re.compile("val|valid|validation|eval|evaluation|dev|test")
_LOSS_WORD = re.compile("loss|losses")
_MIN_WORD = re.compile(
    "loss|losses|error|err|r?mse|mae|s?mape|r?msle|nll|b?ce|xent|crossentropy|logloss|perplexity|ppl|bp[bcd]|"
    "[wce]er|[fk]id|lpips|ece|brier|cost|regret|epe|l[12]"
)
_MAX_WORD = re.compile(
    "accuracy|accuracies|acc|top|precision|recall|f1|fscore|fbeta|auc|auroc|aucroc|auprc|m?ap|m?iou|jaccard|"
    "dice|(sacre)?bleu|rouge(l|lsum)?|meteor|chrf|psnr|ssim|r2|mcc|matthews|kappa|pearsonr?|spearmanr?|ndcg|"
    "correlation|mrr|em|match|sensitivity|specificity|rewards?|rew|returns?|success|fitness|score"
)
# A spread, a duration or a coefficient is not a measure of quality, whatever else its name contains.
_NEUTRAL_WORD = re.compile("std|var|scale|weight|coef|runtime|time|second|lr")
_REWARD_WORD = re.compile("rewards?|rew|returns?")


@lru_cache(4096)
def _split_name(name: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", name).lower()))


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, _split_name(name)))


def infer_mode(name: str) -> MetricMode | None:
    """Return whether the best value of the metric `name` is its "min" or its "max", or None if unknown."""
    if _has_word(name, _NEUTRAL_WORD):
        return None
    # Tested first, because "dice_loss" and "top1_error" should fall.
    if _has_word(name, _MIN_WORD) or {"cross", "entropy"}.issubset(_split_name(name)):
        return "min"
    return "max" if _has_word(name, _MAX_WORD) else None


def is_validation_metric(name: str) -> bool:
    """Return whether `name` is that of a metric on held-out data, such as "val_acc" or "eval/loss"."""
    return _has_word(name, _VALIDATION_WORD)


@lru_cache(4096)
def is_validation_loss(name: str) -> bool:
    """Return whether `name` is that of a loss on held-out data."""
    return is_validation_metric(name) and _has_word(name, _LOSS_WORD) and infer_mode(name) == "min"


def _rank_name(name: str) -> tuple[bool, bool, int]:
    """Return a sort key that prefers validation to test data, and a total to its parts."""
    words = _split_name(name)
    return name != VALIDATION_LOSS, "test" in words, len(words) - ("epoch" in words or "total" in words)


def find_validation_loss(names: Iterable[str]) -> str | None:
    """Return the one of `names` that is the validation loss, or None."""
    return min(filter(is_validation_loss, names), key=_rank_name, default=None)


def find_primary_metric(names: Iterable[str]) -> str | None:
    """Return the one of `names` by which runs are ranked, or None.

    It is the validation loss, else another validation metric, else a reward or a task metric.
    """
    candidates = [name for name in names if infer_mode(name)]
    return (
        find_validation_loss(candidates)
        or min(filter(is_validation_metric, candidates), key=_rank_name, default=None)
        or next((name for name in candidates if _has_word(name, _REWARD_WORD)), None)
        or next((n for n in candidates if infer_mode(n) == "max" and "train" not in _split_name(n)), None)
    )
