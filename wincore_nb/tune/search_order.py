"""The order in which a search tries the kinds of change, and how the kinds relate to each other."""

from __future__ import annotations

from wincore_nb.tune.recipe import LOADER_KINDS, Recipe, RecipeChange

COMPUTE_KINDS = ("tf32", "amp", "channels_last", "attention")
_LAUNCH_KINDS = ("fused", "graphs")
_TRANSFER_KINDS = ("resident", "prefetch", "pinning")
_MEMORY_SAVING_KINDS = ("amp", "checkpointing", "attention")
_DEFAULT_ORDER = (*COMPUTE_KINDS, *_LAUNCH_KINDS, *LOADER_KINDS)
_FIRST_KINDS_BY_VERDICT = {
    "input-bound": LOADER_KINDS,
    "transfer-bound": _TRANSFER_KINDS,
    "launch-bound": _LAUNCH_KINDS,
    "vram-spill": _MEMORY_SAVING_KINDS,
}
# Most models on a GPU keep all of these, and the speed-up of each may appear only in combination.
INTERDEPENDENT_KINDS = ("amp", "channels_last", *_LAUNCH_KINDS)
# These shorten the host's part of a step, which matters once the kernels replay from a graph.
HOST_OVERHEAD_KINDS = ("optimizer_graph", "backward_thread")
GRAPH_KINDS = ("graphs", "optimizer_graph")
# Kind -> the kinds that it makes unnecessary.
SUPERSEDED_KINDS = {
    "amp": ("tf32",),
    "prefetch": ("pinning",),
    "resident": ("workers", "pinning", "prefetch", "queue"),
}


def list_kinds_in_order(verdict: str) -> list[str]:
    """Return the kinds of the search's first pass, starting with those that address `verdict`."""
    return list(dict.fromkeys([*_FIRST_KINDS_BY_VERDICT.get(verdict, ()), *_DEFAULT_ORDER]))


def add_change(recipe: Recipe, change: RecipeChange) -> Recipe:
    """Return `recipe` with `change`, and without the changes that it makes unnecessary."""
    return recipe.without_kind(*SUPERSEDED_KINDS.get(change.kind, ())).with_change(change)


def needs_prefetcher(change: RecipeChange) -> bool:
    """Return whether the benefit of `change` may appear only if batches are prefetched to the GPU.

    Without that, the training thread receives each batch of a worker, and its copy waits for the GPU.
    """
    return change.kind == "loss_prefetch" or bool(change.loader_options.get("num_workers"))


def find_superseding_change(recipe: Recipe, kind: str) -> RecipeChange | None:
    """Return the change of `recipe` that makes `kind` unnecessary, if there is one."""
    return next((each for each in recipe.changes if kind in SUPERSEDED_KINDS.get(each.kind, ())), None)
