"""The names that loggers use for the step, epoch, time, loss, gradient norm and learning rate.

A name matches only as a whole, so `max_grad_norm` is not the gradient norm.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from wincore_nb.record.metric_names import infer_mode, is_validation_metric

_MAX_NAME_LENGTH = 200
_TRAINING_WORDS = frozenset({"train", "training", "trainer", "tr", "trn"})

# In order of preference. W&B's own `_step` counts calls of `wandb.log`, so a global step precedes it.
_STEP_NAMES = (
    "global step", "global steps", "global iter", "step", "steps", "iteration", "iterations", "iter", "iters",
    "current steps", "current step", "num updates", "update", "time total timesteps", "total timesteps",
    "batch", "batch idx", "batch index",
)  # fmt: skip
_EPOCH_NAMES = ("epoch", "epochs", "current epoch", "epoch num", "epoch number", "epoch idx")
_TIME_NAMES = (
    "wall time", "walltime", "timestamp", "datetime", "runtime", "relative time process",
    "relative time wall", "elapsed", "elapsed s", "elapsed time", "time", "time s",
)  # fmt: skip
_SPLIT_NAMES = ("mode", "phase", "split", "stage")
_RUN_NAMES = ("run", "run id", "run name", "fold", "trial")
_TAG_NAMES = ("tag", "metric", "key")

_GRADIENT_NORM = re.compile(r"(grad|grads|gradient|gradients|g) ?norm")
_GRADIENT_NORM_QUALIFIER = re.compile(
    r"total|global|step|l2|2|0|optim|optimizer|stats|metrics|model|mean|avg|pre|before|clip|clipping|unclipped"
)
_LEARNING_RATE = re.compile(r"lr\d?|learning ?rate")
_LEARNING_RATE_QUALIFIER = re.compile(
    r"step|epoch|current|opt|optim|optimizer|scheduler|charts|stats|metrics|params?|hyperparameters|x|\d|"
    r"(pg|group)\d*|\w*adam\w*|w|sgd|rm|r?m?sprop|ada(grad|delta|factor)|lion|lamb|lars|muon"
)
_NON_LOSS_WORDS = frozenset({"scale", "weight", "coef", "best", "min", "max", "std"})
_TOTAL_LOSS_WORDS = _TRAINING_WORDS | {
    "loss", "losses", "step", "batch", "iter", "epoch", "total", "avg", "average", "mean",
}  # fmt: skip
# Ultralytics logs only the terms of its loss.
_LOSS_PART = re.compile(r"(train|val) (box|cls|dfl|obj|seg|sem|pose|kobj|rle|angle|giou|l1) loss")
_SMI_FIELD = re.compile(r"(utilization|memory|temperature|power|clocks\w*)\.\w+", re.I)


@lru_cache(8192)
def split_words(name: str) -> tuple[str, ...]:
    """Split a name in snake case, camel case or any other style into lowercase words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|loss)", " ", name[:_MAX_NAME_LENGTH])
    return tuple(re.findall(r"[^\W_]+", spaced.lower()))


def _remove_qualifiers(name: str, qualifier: re.Pattern[str] | None = None) -> str:
    words = (word for word in split_words(name) if word not in _TRAINING_WORDS)
    return " ".join(word for word in words if not (qualifier and qualifier.fullmatch(word)))


def _select_names(names: Iterable[str], known_names: tuple[str, ...]) -> list[str]:
    matches = [name for name in names if _remove_qualifiers(name) in known_names]
    return sorted(matches, key=lambda name: known_names.index(_remove_qualifiers(name)))


def list_step_names(names: Iterable[str]) -> list[str]:
    """Return those of `names` that count steps, in order of preference."""
    return _select_names(names, _STEP_NAMES)


def list_epoch_names(names: Iterable[str]) -> list[str]:
    return _select_names(names, _EPOCH_NAMES)


def list_time_names(names: Iterable[str]) -> list[str]:
    return _select_names(names, _TIME_NAMES)


def list_split_names(names: Iterable[str]) -> list[str]:
    """Return the columns whose cells may say whether a row is from training or validation."""
    return _select_names(names, _SPLIT_NAMES)


def list_run_names(names: Iterable[str]) -> list[str]:
    """Return the columns whose cells say to which run or fold a row belongs."""
    return _select_names(names, _RUN_NAMES)


def list_tag_names(names: Iterable[str]) -> list[str]:
    """Return the columns whose cells name the metric in a "value" column."""
    return _select_names(names, _TAG_NAMES)


def is_label(name: str) -> bool:
    """Return whether the column `name` groups rows, and so is read as text."""
    return _remove_qualifiers(name) in (*_SPLIT_NAMES, *_RUN_NAMES, *_TAG_NAMES)


def is_split_name(name: str) -> bool:
    """Return whether `name` is only a word such as "train" or "validation"."""
    words = split_words(name)
    return len(words) == 1 and (words[0] in _TRAINING_WORDS or is_validation_metric(words[0]))


def is_loss(name: str) -> bool:
    words = split_words(name)
    return not {"loss", "losses"}.isdisjoint(words) and _NON_LOSS_WORDS.isdisjoint(words)


def is_training_loss(name: str) -> bool:
    return is_loss(name) and not is_validation_metric(" ".join(split_words(name)))


def is_total_loss(name: str) -> bool:
    """Return whether the training loss `name` has no word that makes it one term of several."""
    return _TOTAL_LOSS_WORDS.issuperset(split_words(name))


def list_implied_validation_names(names: Collection[str]) -> list[str]:
    """Return the task metrics that name no split, if only the losses do and training's says "train".

    Ultralytics' `metrics/mAP50` and the `Accuracy` of Trainer's table are measured on the validation set.
    Keras's `accuracy`, beside a plain `loss`, is not.
    """
    task_names = [name for name in names if infer_mode(name) and not is_loss(name)]
    losses = [name for name in names if is_training_loss(name)]
    if not losses or any(map(is_validation_metric, task_names)) or not all(map(_names_training, losses)):
        return []
    return [name for name in task_names if not _names_training(name)]


def _names_training(name: str) -> bool:
    return not _TRAINING_WORDS.isdisjoint(split_words(name))


def list_loss_parts(names: Iterable[str], split: str) -> list[str]:
    """Return the terms that add up to the loss of `split`, which is "train" or "val"."""
    matches = {name: _LOSS_PART.fullmatch(" ".join(split_words(name))) for name in names}
    return [name for name, match in matches.items() if match and match[1] == split]


def is_gradient_norm(name: str) -> bool:
    return bool(_GRADIENT_NORM.fullmatch(_remove_qualifiers(name, _GRADIENT_NORM_QUALIFIER)))


def is_learning_rate(name: str) -> bool:
    words = dict.fromkeys(_remove_qualifiers(name, _LEARNING_RATE_QUALIFIER).split())  # as in "lr/lr"
    return bool(_LEARNING_RATE.fullmatch(" ".join(words)))


def is_smi_field(name: str) -> bool:
    return bool(_SMI_FIELD.match(name))


def is_count(name: str) -> bool:
    """Return whether the column `name` holds integers, so that "1.000" in it may be one thousand."""
    return bool(list_step_names([name])) or name.lower().startswith(("memory.", "clocks."))


def is_required_numeric(name: str) -> bool:
    """Return whether text in the column `name` is an error, as opposed to a reason to skip the column."""
    return bool(list_step_names([name])) or is_loss(name) or is_gradient_norm(name) or is_learning_rate(name)


def is_known(name: str) -> bool:
    """Return whether a line with the cell `name` may be a log's header."""
    return is_required_numeric(name) or is_smi_field(name) or bool(list_epoch_names([name]))
