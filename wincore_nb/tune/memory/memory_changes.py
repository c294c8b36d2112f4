"""The changes that a search for a recipe that fits can make, as code."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from torch import nn

from wincore_nb.memory.fragmentation import is_fragmentation_reduced
from wincore_nb.memory.usage import uses_async_allocator
from wincore_nb.results.formatting import format_count
from wincore_nb.tune.candidates import CANDIDATE_GENERATORS
from wincore_nb.tune.memory.attention import list_convertible_layers
from wincore_nb.tune.memory.chunked_loss import find_logit_module
from wincore_nb.tune.memory.layer_names import format_layer_arguments, name_layers, name_models
from wincore_nb.tune.memory.peak_model import MemoryPlan, is_within_layer
from wincore_nb.tune.memory.planner import MemoryPlanner
from wincore_nb.tune.memory.reduced_loop import ReducedLoop
from wincore_nb.tune.recipe import Recipe, RecipeChange

MEMORY_KINDS = ("chunked_loss", "micro_batches")  # those that only this search tries
# A later wrapper of `forward` wraps an earlier one.
_KINDS_IN_CODE_ORDER = (
    *("allocator", "tf32", "channels_last", "fused", "kv_cache", "attention", "chunked_loss"),
    *("compile", "checkpointing", "amp", "micro_batches"),
)
_SHARED_KINDS = ("amp", "tf32", "fused", "channels_last")  # proposed as in a search for speed
_MIN_SAVING_FRACTION = 0.01  # of the peak, for the tensors that a change avoids
_MIN_CHUNK_COUNT, _MAX_CHUNK_COUNT = 4, 128
_MAX_CHUNK_FRACTION = 0.08  # of the memory left for activations; a chunk exists in about three copies


def build_recipe(changes: Iterable[RecipeChange]) -> Recipe:
    return Recipe(tuple(sorted(changes, key=lambda change: _KINDS_IN_CODE_ORDER.index(change.kind))))


def describe_changes(changes: Sequence[RecipeChange]) -> str:
    """Return the labels of `changes` as one phrase, with acronyms unchanged."""
    labels = [each.label for each in changes]
    text = ", ".join(each if each[1:2].isupper() else each[0].lower() + each[1:] for each in labels)
    return text[:1].upper() + text[1:] if text else "Unmodified"


def propose_base_changes(
    loop: ReducedLoop, kinds: Collection[str], baseline: MemoryPlanner | None, limit_bytes: int
) -> dict[str, RecipeChange]:
    """Return the applicable changes that are not part of a `MemoryPlan`, by kind."""
    changes = []
    for kind in _SHARED_KINDS:
        proposal = CANDIDATE_GENERATORS[kind][1](loop, Recipe())
        if not isinstance(proposal, str) and not loop.find_obstacle(proposal[0]):
            changes.append(proposal[0])
    changes += _propose_no_kv_cache(loop)
    if _estimate_stored_bytes(baseline, "_softmax", limit_bytes):
        code = "wc.tune.use_efficient_attention({})"
        changes += _propose_for_models(
            loop, "attention", "efficient attention", code, list_convertible_layers
        )
    if logit_bytes := _estimate_stored_bytes(baseline, "_log_softmax", limit_bytes):
        changes += propose_chunked_loss(loop, _choose_chunk_count(loop, logit_bytes, limit_bytes))
    # Checkpointing would fill the cache twice, so that change is never excluded.
    return {each.kind: each for each in changes if each.kind in kinds or each.kind == "kv_cache"}


def propose_allocator_change(loop: ReducedLoop) -> list[RecipeChange]:
    """Return the change for a recipe that ran out of memory although its tensors should fit, if any."""
    if loop.device.type != "cuda" or uses_async_allocator() or is_fragmentation_reduced():
        return []
    return [RecipeChange("allocator", "less fragmentation", "wc.memory.reduce_fragmentation()")]


def propose_chunked_loss(loop: ReducedLoop, chunk_count: int) -> list[RecipeChange]:
    code = f"wc.tune.chunk_cross_entropy({{}}, chunk_count={chunk_count})"
    return _propose_for_models(loop, "chunked_loss", "chunked cross-entropy", code, find_logit_module)


def _choose_chunk_count(loop: ReducedLoop, logit_bytes: int, limit_bytes: int) -> int:
    free_bytes = max(1, limit_bytes - loop.count_persistent_bytes())
    count = math.ceil(logit_bytes / (_MAX_CHUNK_FRACTION * free_bytes))
    return min(max(count, _MIN_CHUNK_COUNT), _MAX_CHUNK_COUNT)


def _estimate_stored_bytes(baseline: MemoryPlanner | None, operator: str, limit_bytes: int) -> int:
    """Return the size of the stored outputs of `operator`: 0 if negligible, and the limit if unknown."""
    if baseline is None:
        return limit_bytes
    stored_bytes = baseline.count_stored_bytes(operator)
    is_notable = stored_bytes > _MIN_SAVING_FRACTION * baseline.predict_peak(MemoryPlan()).total_bytes
    return stored_bytes if is_notable else 0


def _propose_for_models(
    loop: ReducedLoop, kind: str, label: str, template: str, applies: Callable[[nn.Module], object]
) -> list[RecipeChange]:
    """Return a change with a line for each model to which it applies, unless there is none."""
    lines = [template.format(f"{{{role}}}") for role, x in name_models(loop.models).items() if applies(x)]
    return [RecipeChange(kind, label, "\n".join(lines))] if lines else []


def _propose_no_kv_cache(loop: ReducedLoop) -> list[RecipeChange]:
    """A part of a model, such as the decoder of T5, may have its own copy of the configuration."""
    names: dict[int, str] = {}
    for layer, name in name_layers(loop.models).items():
        if _has_kv_cache(layer):
            names.setdefault(id(layer.config), name)
    lines = [f"{format_layer_arguments(loop.models, [x])}.config.use_cache = False" for x in names.values()]
    return [RecipeChange("kv_cache", "no KV cache", "\n".join(lines))] if lines else []


def _has_kv_cache(model: object) -> bool:
    """Return whether `model` is from transformers, and keeps every layer's keys and values while training."""
    return (
        hasattr(model, "can_generate") and getattr(getattr(model, "config", None), "use_cache", None) is True
    )


def convert_plan(loop: ReducedLoop, plan: MemoryPlan) -> list[RecipeChange]:
    """Return the changes that carry out `plan`."""
    changes = []
    if layers := plan.checkpointed_layers:
        code = _format_for_each_model("wc.tune.checkpoint_layers({})", loop, layers)
        changes.append(
            RecipeChange("checkpointing", f"{format_count(len(layers), 'layer')} checkpointed", code)
        )
    if size := plan.micro_batch_size:
        options = f"size={size}, dim={loop.reducer.dim}".removesuffix(", dim=0")
        options += ", allow_mixing=True" if plan.allows_mixing else ""
        code = "\n".join(f"wc.tune.split_batches({{{role}}}, {options})" for role in plan.split_models)
        changes.append(RecipeChange("micro_batches", f"micro-batches of {size}", code))
    return changes


def propose_block_compilation(loop: ReducedLoop, blocks: Collection[str]) -> RecipeChange:
    """Compile each block alone. Equal blocks share their code, and the other changes stay outside it."""
    template = (
        "for compiled_layer in [{}]:\n    compiled_layer.forward = wc.safe_compile(compiled_layer.forward)"
    )
    return RecipeChange("compile", "compiled blocks", _format_for_each_model(template, loop, blocks))


def _format_for_each_model(template: str, loop: ReducedLoop, layers: Collection[str]) -> str:
    """Return one statement for each model that has some of `layers`, so that it can run on its own."""
    groups = ([name for name in layers if is_within_layer(name, role)] for role in name_models(loop.models))
    return "\n".join(template.format(format_layer_arguments(loop.models, each)) for each in groups if each)
