"""Applies a recipe to the objects of a running loop before they are first used, for `%%tune --apply`.

A `LiveRecipe` changes them after the first step, which a loop that does not fit in memory cannot take.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wincore_nb._torch.mutable_state_walker import find_optimization_objects
from wincore_nb._torch.patches import Patches, skip_dynamo
from wincore_nb.tune.changes import find_fusion_obstacle, fuse
from wincore_nb.tune.live_recipe import LiveRecipe
from wincore_nb.tune.loss_scaling import scale_losses
from wincore_nb.tune.recipe import Recipe, RecipeChange

type ModelSignature = tuple[str, tuple[tuple[torch.Size, bool], ...]]


def get_model_signature(model: nn.Module) -> ModelSignature:
    """Return what identifies a model after the cell has built it again."""
    return type(model).__qualname__, tuple((each.shape, each.requires_grad) for each in model.parameters())


@dataclass(frozen=True, kw_only=True)
class FirstCallRecipe(LiveRecipe):
    """A recipe whose statements each name at most one model.

    Attributes:
        model_signatures: The result of `get_model_signature` for each role.
    """

    model_signatures: Mapping[str, ModelSignature]

    @contextmanager
    def apply_changes(self) -> Iterator[None]:
        """Change each model at its first call in the block, and each optimizer at its first step."""
        with ExitStack() as stack:
            stack.callback((patches := Patches()).undo)
            injector = _RecipeInjector(self, patches)
            hook = torch.compiler.disable(injector.prepare_optimizer)
            stack.enter_context(register_optimizer_step_pre_hook(hook))
            yield

    def change_model(self, role: str, model: nn.Module) -> None:
        """Run the statements that name `role`, and those that name no object."""
        template = re.sub(r", \{optimizer\d+\}", "", self.recipe.without_kind("fused").build_template())
        statements = re.split(r"\n(?=\S)", template)
        selected = [x for x in statements if f"{{{role}}}" in x or not re.search(r"\{(model|optimizer)", x)]
        Recipe((RecipeChange("statement", "", "\n".join(selected)),)).execute_code({role: model})
        # A loss must be scaled before its optimizer first steps.
        objects = find_optimization_objects(model) if "scale_losses(" in template else []
        if optimizers := [each for each in objects if isinstance(each, Optimizer)]:
            scale_losses(*optimizers)


class _RecipeInjector:
    """Wraps every module call until each model has been changed and an optimizer steps."""

    def __init__(self, recipe: FirstCallRecipe, patches: Patches) -> None:
        self._recipe, self._patches = recipe, patches
        self._pending_roles = list(recipe.model_signatures)
        self._seen: WeakSet[nn.Module | Optimizer] = WeakSet()
        call_module, prepare_module = nn.Module.__call__, torch.compiler.disable(self._prepare_module)

        @skip_dynamo
        def call_changed_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not torch.compiler.is_compiling():
                prepare_module(module)
            return call_module(module, *args, **kwargs)

        # A forward pre-hook would be too late, since the call has read `forward` by then.
        patches.set_attribute(nn.Module, "__call__", call_changed_module)

    def _prepare_module(self, module: nn.Module) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        signatures = self._recipe.model_signatures
        if all(name != type(module).__qualname__ for name, _ in signatures.values()):
            return
        signature = get_model_signature(module)
        # A copy, such as a moving average, may be called before the model that is trained.
        roles = [role for role in (*self._pending_roles, *signatures) if signatures[role] == signature]
        if roles:
            self._pending_roles = [role for role in self._pending_roles if role != roles[0]]
            self._recipe.change_model(roles[0], module)

    def prepare_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._pending_roles:
            self._patches.undo()
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            if "fused" in self._recipe.recipe and not find_fusion_obstacle(optimizer):
                fuse(optimizer)
