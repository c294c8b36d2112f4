"""Turns off the checkpoints and CSV logs of the Hugging Face and Lightning Trainers during an experiment.

Saving is slow, and safetensors writes from native code, which the write guard would have to refuse.
"""

from __future__ import annotations

import sys
from functools import partial

from wincore_nb._torch.patches import Patches
from wincore_nb.experiment.open_handles import discard_call, replace_in_scope
from wincore_nb.experiment.write_scope import WriteScope

# Module -> a class in it, and the methods of that class to disable.
_SAVE_METHODS_BY_MODULE = {
    "transformers.trainer": ("Trainer", "save_model", "_save_checkpoint", "_load_best_model"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "save_checkpoint"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "save_checkpoint"),
    # Once its state is restored, a CSVLogger fails on the columns that a trial has added to its file.
    "lightning.fabric.loggers.csv_logs": ("_ExperimentWriter", "save"),
    "lightning_fabric.loggers.csv_logs": ("_ExperimentWriter", "save"),
}


def disable_trainer_checkpoints(scope: WriteScope, patches: Patches) -> None:
    """Make each Trainer's methods that save or reload a checkpoint do nothing in `scope`."""

    def discard_saves(module_name: str) -> None:
        class_name, *method_names = _SAVE_METHODS_BY_MODULE[module_name]
        owner = getattr(sys.modules[module_name], class_name, None)
        for name in method_names:
            if hasattr(owner, name):
                replace_in_scope(owner, name, discard_call, scope, patches)

    for module_name in _SAVE_METHODS_BY_MODULE:
        patches.call_after_import(module_name, partial(discard_saves, module_name))
