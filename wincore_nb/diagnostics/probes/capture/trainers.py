"""Reads the state of the Hugging Face or Lightning trainer that is running on the calling thread."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from wincore_nb.io.checkpoints.training_position import TrainingPosition

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRANSFORMERS_MODULE = "transformers.trainer"
_LIGHTNING_MODULES = tuple(f"{package}.trainer.trainer" for package in LIGHTNING_PACKAGES)
# Its other arguments are mostly paths, credentials and logging options.
_TRAINING_ARGUMENTS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "warmup_ratio",
    "num_train_epochs",
    "max_steps",
    "max_grad_norm",
    "label_smoothing_factor",
    "gradient_checkpointing",
)
_EVALUATION_LOOPS = ("Trainer.evaluation_loop", "_EvaluationLoop.run")
_LIGHTNING_ARGUMENTS = ("max_epochs", "max_steps", "gradient_clip_val")


class TrainerSnapshot(NamedTuple):
    """A trainer's state during an optimizer step.

    Attributes:
        position: The progress before that step.
        settings: The trainer's arguments that affect the result.
        hparams: The hyperparameters that a LightningModule has saved.
        model: The model that the trainer was given.
    """

    position: TrainingPosition
    settings: dict[str, Any]
    hparams: Mapping[str, Any]
    model: Any


def find_trainer() -> TrainerSnapshot | None:
    """Return the state of the innermost trainer on the stack, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        # Only these outer frames are read: on Python 3.12, `f_locals` keeps a frame's tensors alive.
        module_name = frame.f_globals.get("__name__")
        function_name = frame.f_code.co_qualname
        if module_name == _TRANSFORMERS_MODULE and function_name == "Trainer.train":
            return _read_transformers_trainer(frame.f_locals["self"])
        if module_name in _LIGHTNING_MODULES and function_name == "Trainer.fit":
            return _read_lightning_trainer(frame.f_locals["self"])
        frame = frame.f_back
    return None


def is_trainer_evaluating() -> bool:
    """Return whether the evaluation loop of Hugging Face's or Lightning's trainer is on the stack."""
    return any(frame.f_code.co_qualname in _EVALUATION_LOOPS for frame, _ in walk_stack(sys._getframe()))


def _read_transformers_trainer(trainer: Any) -> TrainerSnapshot:
    position = TrainingPosition(trainer.state.global_step, int(trainer.state.epoch or 0))
    settings = {name: getattr(trainer.args, name, None) for name in _TRAINING_ARGUMENTS}
    settings["lr_scheduler_type"] = getattr(settings["lr_scheduler_type"], "value", None)
    return TrainerSnapshot(position, settings, {}, trainer.model)


def _read_lightning_trainer(trainer: Any) -> TrainerSnapshot:
    # `global_step` is the total of all optimizers.
    position = TrainingPosition(trainer.global_step // max(1, len(trainer.optimizers)), trainer.current_epoch)
    settings = {name: getattr(trainer, name, None) for name in _LIGHTNING_ARGUMENTS}
    return TrainerSnapshot(position, settings, trainer.lightning_module.hparams, trainer.lightning_module)
