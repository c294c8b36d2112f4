"""Writes a recipe as the code to insert into an unedited loop, or as the arguments of its Trainer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

from wincore_nb.tune.frameworks import Framework, convert_to_arguments
from wincore_nb.tune.insertion_points import CodePlacement, find_placement
from wincore_nb.tune.recipe import LOADER_KINDS, Recipe, list_imports
from wincore_nb.tune.recipe_formatter import CodeSection


class LoopFormatter:
    """A `RecipeFormatter` for a suspended loop. It keeps no reference to the loop's objects.

    Args:
        objects: The loop's objects, by role.
        frames: The stack of the loop, outermost first.
        framework: The framework that runs the loop, if any.
    """

    def __init__(
        self, objects: Mapping[str, Any], frames: list[FrameType], framework: Framework | None
    ) -> None:
        self._framework, self._roles = framework, list(objects)
        others = {role: value for role, value in objects.items() if role != "loader"}
        self._model_placement = find_placement(others, frames)
        # A Trainer's own optimizer and loader do not exist until it starts, so only a variable can name them.
        if framework:
            for role, name in list(self._model_placement.names.items()):
                if role.startswith("optimizer") and not name.isidentifier():
                    del self._model_placement.names[role]
        loaders = {} if objects["loader"] is None else {"loader": objects["loader"]}
        self._loader_placement = find_placement(
            loaders, frames, rebinds=True, max_depth=1 if framework else 3
        )

    def render_code(self, recipe: Recipe) -> str:
        return "\n\n".join(f"# {each.instruction}\n{each.code}" for each in self.build_sections(recipe))

    def render_lines(self, recipe: Recipe) -> str:
        lines = (line for each in self.build_sections(recipe) for line in each.code.splitlines())
        return "\n".join(line for line in lines if not line.startswith("import "))

    def build_sections(self, recipe: Recipe) -> list[CodeSection]:
        sections, model_placement, loader_placement = [], self._model_placement, self._loader_placement
        unnamed_optimizers = [
            role for role in self._roles if role.startswith("optimizer") and role not in model_placement.names
        ]
        if self._framework:
            arguments: dict[str, Any] = {}
            for change in recipe.changes:
                if converted := convert_to_arguments(change, self._framework, bool(unnamed_optimizers)):
                    arguments, recipe = arguments | converted, recipe.without_kind(change.kind)
            sections += _build_argument_sections(
                f"{self._framework.value}(...)", "trainer_options", arguments
            )
        if "fused" in recipe and unnamed_optimizers:
            sections += _build_argument_sections(
                "the optimizer's constructor", "optimizer_options", {"fused": True}
            )
            recipe = recipe.without_kind("fused")
        loader_recipe = Recipe(
            tuple(each for each in recipe.changes if each.kind in (*LOADER_KINDS, "batch"))
        )
        model_template = Recipe(
            tuple(each for each in recipe.changes if each not in loader_recipe.changes)
        ).build_template()
        for role in unnamed_optimizers:  # it does not exist yet, so it has no state to convert
            model_template = model_template.replace(f", {{{role}}}", "")
        if "loader" not in loader_placement.names and not any(each.code for each in loader_recipe.changes):
            options = loader_recipe.merge_loader_options()
            sections += _build_argument_sections("the training DataLoader(...)", "loader_options", options)
            loader_recipe = Recipe()
        loader_template = loader_recipe.build_template()
        if model_placement.point == loader_placement.point and "loader" in loader_placement.names:
            names = model_placement.names | loader_placement.names
            placement = CodePlacement(model_placement.point, names, model_placement.module_names)
            return sections + _build_code_sections(f"{model_template}\n{loader_template}".strip(), placement)
        return [
            *sections,
            *self._build_loader_sections(loader_template),
            *_build_code_sections(model_template, model_placement),
        ]

    def _build_loader_sections(self, template: str) -> list[CodeSection]:
        placement = self._loader_placement
        sections = _build_code_sections(template, placement)
        if "loader" not in placement.names:
            instruction = "Create the training DataLoader once, as `loader`, and before its first use insert:"
            return [replace(section, instruction=instruction) for section in sections]
        if placement.loop_depth > self._model_placement.loop_depth:
            remark = (
                ". If every epoch builds the same loader, move both out of the loop: start-up is not timed."
            )
            return [replace(section, instruction=section.instruction + remark) for section in sections]
        return sections


def _build_argument_sections(target: str, variable: str, arguments: Mapping[str, Any]) -> list[CodeSection]:
    """Return a section that lists keyword arguments for the call `target`, unless there are none."""
    text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return [CodeSection(f"Set these arguments in {target}:", f"{variable} = dict({text})")] if text else []


def _build_code_sections(template: str, placement: CodePlacement) -> list[CodeSection]:
    """Return a section with the statements in `template`, unless it is empty."""
    if not template:
        return []
    # An import inside a function would make the name local, and break its earlier uses there.
    imports = [line for line in list_imports(template) if line.split()[-1] not in placement.module_names]
    unnamed = [
        role for role in dict.fromkeys(re.findall(r"\{(\w+)\}", template)) if role not in placement.names
    ]
    code = "\n".join([*imports, template.format_map({role: role for role in unnamed} | placement.names)])
    if unnamed:
        variables = ", ".join(f"`{role}`" for role in unnamed)
        return [CodeSection(f"Insert before the loop, with your own objects in place of {variables}:", code)]
    if placement.point is None:
        return [CodeSection("Run before the training function:", code)]
    return [CodeSection(f"Insert before {placement.point.format_position()}", code, placement.point)]
