"""Recognizes the Trainer of Hugging Face or Lightning, and expresses changes as its arguments."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from types import FrameType
from typing import Any

from wincore_nb.tune.recipe import RecipeChange


class Framework(Enum):
    """A library that runs the loop. The value names the constructor that takes its settings."""

    TRANSFORMERS = "TrainingArguments"
    LIGHTNING = "Trainer"


_FRAMEWORKS_BY_MODULE = {
    "transformers.trainer": Framework.TRANSFORMERS,
    "lightning.pytorch.trainer.trainer": Framework.LIGHTNING,
    "pytorch_lightning.trainer.trainer": Framework.LIGHTNING,
}
_ARGUMENTS_BY_KIND: dict[Framework, dict[str, dict[str, Any]]] = {
    Framework.TRANSFORMERS: {
        "tf32": {"tf32": True},
        "amp": {"bf16": True},
        "compile": {"torch_compile": True},
    },
    Framework.LIGHTNING: {"amp": {"precision": "bf16-mixed"}},
}
_FP16_ARGUMENTS: dict[Framework, dict[str, Any]] = {
    Framework.TRANSFORMERS: {"fp16": True},
    Framework.LIGHTNING: {"precision": "16-mixed"},
}


def detect_framework(frames: Iterable[FrameType]) -> Framework | None:
    """Return the framework whose Trainer is among `frames`, if any."""
    module_names = (str(frame.f_globals.get("__name__")) for frame in frames)
    return next(filter(None, map(_FRAMEWORKS_BY_MODULE.get, module_names)), None)


def convert_to_arguments(
    change: RecipeChange, framework: Framework, creates_optimizer: bool
) -> dict[str, Any]:
    """Return the arguments of `framework` that make `change`, or an empty dict if it has none.

    `creates_optimizer` is false if the user passes an optimizer to the Trainer.
    """
    if change.requires_code or "compile_blocks(" in change.code:
        return {}
    if change.kind == "amp" and "scale_losses(" in change.code:
        return _FP16_ARGUMENTS[framework]
    if framework is Framework.TRANSFORMERS:
        if change.loader_options:
            return {f"dataloader_{name}": value for name, value in change.loader_options.items()}
        if change.kind == "fused" and creates_optimizer:
            return {"optim": "adamw_torch_fused"}
        if "_checkpointing_enable(" in change.code:
            return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    return _ARGUMENTS_BY_KIND[framework].get(change.kind, {})


def find_framework_obstacle(change: RecipeChange, framework: Framework, optimizer_name: str) -> str | None:
    """Return why `framework` cannot make `change` to a loop with the named optimizer class, or None."""
    if change.kind in ("prefetch", "resident"):
        return "the Trainer moves each batch to the GPU itself"
    if change.kind == "optimizer_graph":
        return "the Trainer wraps the optimizer"
    if framework is Framework.TRANSFORMERS:
        if change.kind == "graphs":
            return "TrainingArguments has no option for it"
        if change.kind == "batch":
            return "use auto_find_batch_size=True in TrainingArguments"
        if change.kind == "fused" and optimizer_name != "AdamW":
            return f"TrainingArguments has no fused {optimizer_name}"
    return None
