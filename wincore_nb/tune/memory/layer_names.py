"""Names a loop's layers, such as "model.blocks.3", groups them into blocks, and writes them as code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from keyword import iskeyword

from torch import nn

from wincore_nb.tune.changes import find_repeated_blocks
from wincore_nb.tune.memory.peak_model import is_within_layer
from wincore_nb.tune.recipe import assign_roles

_MAX_BLOCK_FRACTION = 0.3  # of the activations; a module that stores more is divided into its children


def name_models(models: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """Return the models by their role in a recipe's code."""
    return assign_roles(models, ())


def name_layers(models: Sequence[nn.Module]) -> dict[nn.Module, str]:
    roles = name_models(models).items()
    return {
        layer: name for role, model in reversed(roles) for name, layer in model.named_modules(prefix=role)
    }


def find_blocks(
    models: Sequence[nn.Module], stored_bytes: Mapping[str, int], called_layers: Collection[str]
) -> dict[str, int]:
    """Return the disjoint composite layers that are worth checkpointing, with the bytes that each stores."""
    names, total_bytes = name_layers(models), sum(stored_bytes.values())

    def iter_blocks(module: nn.Module, repeated: Collection[nn.Module]) -> Iterator[tuple[str, int]]:
        for child in filter(_is_composite, module.children()):
            name = names[child]
            size_bytes = sum(size for layer, size in stored_bytes.items() if is_within_layer(layer, name))
            is_divisible = any(map(_is_composite, child.children())) and not (
                child in repeated and not find_repeated_blocks(child)
            )
            if name in called_layers and not (
                is_divisible and size_bytes > _MAX_BLOCK_FRACTION * total_bytes
            ):
                yield name, size_bytes
            else:
                yield from iter_blocks(child, repeated)

    blocks = (each for model in models for each in iter_blocks(model, set(find_repeated_blocks(model))))
    return {name: size_bytes for name, size_bytes in blocks if size_bytes}


def _is_composite(module: nn.Module) -> bool:
    """`nn.MultiheadAttention` tests its arguments for identity, which a recomputation may not preserve."""
    return bool(list(module.children())) and not isinstance(module, nn.MultiheadAttention)


def group_by_block(bytes_by_layer: Mapping[str, int], blocks: Collection[str]) -> dict[str, int]:
    """Add up the layers of each block. A layer outside every block stays as it is."""
    grouped: Counter[str] = Counter()
    for layer, size_bytes in bytes_by_layer.items():
        grouped[next((each for each in blocks if is_within_layer(layer, each)), layer)] += size_bytes
    return dict(grouped)


def format_layer_arguments(models: Sequence[nn.Module], names: Collection[str]) -> str:
    """Return a template of call arguments for the named layers, such as `*{model}.blocks[0:6]`."""
    layers = {name: layer for layer, name in name_layers(models).items()}
    expressions = []
    ordered = [name for name in layers if name in names]
    for parent, group in groupby(ordered, lambda name: name.rpartition(".")[0]):
        siblings = list(group)
        indices = [_get_index(layers, name) for name in siblings]
        first = indices[0]
        if len(indices) > 1 and first is not None and indices == list(range(first, first + len(indices))):
            expressions.append(f"*{_format_layer(layers, parent)}[{first}:{first + len(indices)}]")
        else:
            expressions += [_format_layer(layers, name) for name in siblings]
    return ", ".join(expressions)


def _get_index(layers: Mapping[str, nn.Module], name: str) -> int | None:
    """Return the index of a layer in a plain Sequential or ModuleList. A subclass may not support slices."""
    parent, _, key = name.rpartition(".")
    container = layers.get(parent)
    return list(container._modules).index(key) if type(container) in (nn.Sequential, nn.ModuleList) else None  # type: ignore[union-attr]


def _format_layer(layers: Mapping[str, nn.Module], name: str) -> str:
    parent, _, key = name.rpartition(".")
    if not parent:
        return f"{{{name}}}"
    if (index := _get_index(layers, name)) is not None:
        return f"{_format_layer(layers, parent)}[{index}]"
    if key.isidentifier() and not iskeyword(key):
        return f"{_format_layer(layers, parent)}.{key}"
    return f"{_format_layer(layers, parent)}.get_submodule({repr(key).replace('{', '{{').replace('}', '}}')})"
