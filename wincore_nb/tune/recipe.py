"""Combinations of changes, stored as source code so that the reported code is what was timed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# A later wrapper of `forward` wraps an earlier one.
KINDS_IN_CODE_ORDER = (
    "tf32",
    "cudnn",
    "backward_thread",
    "channels_last",
    "fused",
    "optimizer_graph",
    "checkpointing",
    "compile",
    "attention",
    "amp",
    "graphs",
    "loss_prefetch",
    "batch",
    "workers",
    "pinning",
    "queue",
    "prefetch",
    "resident",
)
LOADER_KINDS = ("resident", "workers", "prefetch", "pinning", "queue")
# A substring of the code -> the import that it requires.
_IMPORTS = {
    "torch.": "import torch",
    "wc.": "import wincore_nb as wc",
}


def list_imports(template: str) -> list[str]:
    """Return the import statements that the code in `template` requires."""
    return [line for marker, line in _IMPORTS.items() if marker in template]


def assign_roles(models: Iterable[Any], optimizers: Iterable[Any]) -> dict[str, Any]:
    """Return `models` and `optimizers`, keyed by their fields in a template."""
    objects = {f"model{index or ''}": each for index, each in enumerate(models)}
    return objects | {f"optimizer{index}": each for index, each in enumerate(optimizers)}


@dataclass(frozen=True)
class RecipeChange:
    """One optimization, as code or as keyword arguments for `make_loader`.

    `code` is a format string with the fields {model}, {loader}, {optimizer0}, {optimizer1} and
    so on, and {model1} for a loop's second model. These roles are replaced with the user's variable
    names.
    """

    kind: str
    label: str
    code: str = ""
    loader_options: Mapping[str, Any] = field(default_factory=dict)
    requires_code: bool = False  # whether a Trainer's argument for this kind is not equivalent to `code`


Proposal = list[RecipeChange] | str  # the candidate changes, or the reason why none applies
IN_USE, NEEDS_CUDA = "already in use", "needs a CUDA GPU"


@dataclass(frozen=True)
class Recipe:
    """An immutable combination of changes, with at most one of each kind."""

    changes: tuple[RecipeChange, ...] = ()

    def __contains__(self, kind: str) -> bool:
        return any(change.kind == kind for change in self.changes)

    def with_change(self, change: RecipeChange) -> Recipe:
        """Return a recipe in which `change` replaces any change of the same kind."""
        changes = sorted(
            [*self.without_kind(change.kind).changes, change],
            key=lambda each: KINDS_IN_CODE_ORDER.index(each.kind),
        )
        return Recipe(tuple(changes))

    def without_kind(self, *kinds: str) -> Recipe:
        return Recipe(tuple(change for change in self.changes if change.kind not in kinds))

    def select_kinds(self, *kinds: str) -> Recipe:
        return Recipe(tuple(change for change in self.changes if change.kind in kinds))

    def merge_loader_options(self) -> dict[str, Any]:
        # A larger batch may need fewer workers, so its options take precedence.
        changes = sorted(self.changes, key=lambda change: change.kind == "batch")
        return {key: value for change in changes for key, value in change.loader_options.items()}

    def build_template(self) -> str:
        """Return the code without imports, as a format string whose fields are roles."""
        lines = [change.code for change in self.changes if change.code]
        if options := ", ".join(f"{key}={value!r}" for key, value in self.merge_loader_options().items()):
            loader_line = f"{{loader}} = wc.memory.make_loader({{loader}}, {options})"
            lines.insert(len(lines) - ("prefetch" in self or "resident" in self), loader_line)
        return "\n".join(lines)

    def execute_code(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Run the code on `objects`, which are keyed by role, and return its variables."""
        variables = dict(objects)
        exec(self.render_code({role: role for role in objects}), variables)
        return variables

    def render_code(self, names: Mapping[str, str], preamble: Iterable[str] = ()) -> str:
        """Return runnable code: imports, `preamble`, and the template filled in with `names`."""
        template = self.build_template()
        return (
            "\n".join([*list_imports(template), "", *preamble, template.format_map(names)])
            if template
            else ""
        )
