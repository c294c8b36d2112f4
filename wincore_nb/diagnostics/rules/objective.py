"""Decides whether a run's loss is expected to decrease. In GANs and reinforcement learning, it is not."""

from __future__ import annotations

import re

from wincore_nb.record import Record
from wincore_nb.results.formatting import nan_to_none

REINFORCEMENT_LEARNING_FACT = "reinforcement_learning"
SCHEDULED_LOSS_WEIGHT_FACT = "scheduled_loss_weight"

_MAX_NONSTATIONARY_GROWTH_FACTOR = 1e6
# Preference training, such as DPO, logs "rewards/chosen", and its loss does decrease.
_REWARD_METRIC = re.compile(
    r"reward(?!s/(chosen|rejected|margins|accuracies))|ep_rew|episod\w*_return", re.IGNORECASE
)


def has_competing_optimizers(record: Record) -> bool:
    """Return whether interleaved optimizers minimize different losses, as in a GAN."""
    optimizers = (e for e in record.get_current_optimizers() if record.trials.is_in_last_trial(e.table.key))
    first_losses = {nan_to_none(series.get_first("loss")) for series in optimizers}
    return len(first_losses - {None}) > 1 or bool(record.start.get("adversarial"))


def describe_nonstationary_objective(record: Record) -> str | None:
    """Return why the function that the run minimizes changes as it trains, or None if it does not."""
    if record.facts.get(REINFORCEMENT_LEARNING_FACT) or any(
        map(_REWARD_METRIC.search, record.tables["metrics"])
    ):
        return "In reinforcement learning, the loss may rise as the policy improves."
    if record.facts.get(SCHEDULED_LOSS_WEIGHT_FACT):
        return "The weight of a loss term increases during the run, so the loss may rise."
    if has_competing_optimizers(record):
        return "Interleaved optimizers minimize different losses, as in a GAN, so these may rise."
    return None


def get_nonstationary_loss_limit(initial_loss: float) -> float:
    """Return the loss above which training has diverged, even if its objective is nonstationary."""
    return _MAX_NONSTATIONARY_GROWTH_FACTOR * max(1.0, abs(initial_loss))


def is_nonstationary(record: Record) -> bool:
    """Return whether a loss that rises or stays flat is normal for this run."""
    return describe_nonstationary_objective(record) is not None
