"""Reads the structure of an autograd graph, which records the operations of a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from wincore_nb.diagnostics.probes.tensor_checks import has_local_values

type GraphNode = Any  # `torch.autograd.graph.Node`, whose saved values are dynamic attributes

VIEW_OPERATIONS = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias"}
)
PERMUTE_OPERATIONS = frozenset({"Permute", "Transpose", "T"})
# Each element of their output is an element of their input, or a weighted mean of several.
COPY_OPERATIONS = (
    VIEW_OPERATIONS
    | PERMUTE_OPERATIONS
    | {"Slice", "Select", "Index", "IndexSelect", "MaskedSelect", "Expand"}
    | {"UpsampleBilinear2D", "UpsampleNearest2D", "UpsampleTrilinear3D"}
)
LINEAR_OPERATIONS = frozenset({"Addmm", "Mm", "Mv", "Bmm", "Linear", "Convolution"})
COMPILED_OPERATION = "CompiledFunction"

_MAX_NODES = 20_000
_MAX_CHAIN_LENGTH = 32


def get_operation(node: GraphNode) -> str:
    """Return a node's operation, such as "Softmax" for `SoftmaxBackward0`, or "" for None."""
    return "" if node is None else type(node).__name__.partition("Backward")[0]


def get_shape(node: GraphNode) -> tuple[int, ...]:
    """Return the shape of the operation's only output, or () if it has several or is nested."""
    outputs = node._input_metadata
    return tuple(outputs[0].shape) if len(outputs) == 1 and not outputs[0].is_nested_tensor else ()


def get_sequence_number(node: GraphNode) -> int:
    """Return the node's index among those that its thread has created."""
    return int(node._sequence_nr())


def get_softmax_dim(node: GraphNode) -> int:
    """Return the non-negative `dim` of a Softmax or LogSoftmax node."""
    dim = int(node._saved_dim)
    signed_dim = dim - 2**64 if dim >= 2**63 else dim  # torch exposes it as an unsigned integer
    return signed_dim % max(1, len(get_shape(node)))


def get_saved_tensor(node: GraphNode, name: str) -> Tensor | None:
    """Return a tensor that the node saved for backward, or None if it cannot be read without side effects."""
    try:
        # Activation checkpointing and offloading install hooks that would recompute or copy the tensor.
        if getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
            return None
        tensor = getattr(node, f"_saved_{name}")
    except (AttributeError, RuntimeError):  # it was freed, or modified in place
        return None
    return tensor.detach() if has_local_values(tensor) else None


def list_inputs(node: GraphNode) -> list[GraphNode]:
    """Return the nodes that produced the operation's differentiable inputs."""
    return [each for each, _ in node.next_functions if each is not None]


def follow_inputs(node: GraphNode, operations: frozenset[str]) -> tuple[GraphNode, set[str]]:
    """Follow first inputs from `node` while their operation is in `operations`.

    Returns:
        The first other node, which is None if `node` is, and the operations that were skipped.
    """
    skipped: set[str] = set()
    for _ in range(_MAX_CHAIN_LENGTH):
        if (operation := get_operation(node)) not in operations or not (inputs := list_inputs(node)):
            break
        skipped.add(operation)
        node = inputs[0]
    return node, skipped


def find_producer(node: GraphNode, max_depth: int = 2) -> GraphNode:
    """Return the operation that computed the values of `node`, skipping those that only rearrange them.

    A concatenation is skipped if its parts all come from the same kind of operation.
    """
    node, _ = follow_inputs(node, COPY_OPERATIONS)
    if get_operation(node) not in ("Cat", "Stack") or not max_depth:
        return node
    parts = [find_producer(part, max_depth - 1) for part, _ in node.next_functions[:_MAX_CHAIN_LENGTH]]
    return parts[0] if len(set(map(get_operation, parts))) == 1 else node


def iter_nodes(
    roots: Iterable[GraphNode], is_excluded: Callable[[GraphNode], bool] | None = None
) -> Iterator[GraphNode]:
    """Iterate breadth-first over a bounded number of nodes, without passing through an excluded one."""
    nodes = [root for root in roots if root is not None]
    visited = set(nodes)
    for node in nodes:
        if is_excluded and is_excluded(node):
            continue
        yield node
        for each, _ in node.next_functions:
            if each is not None and each not in visited and len(nodes) < _MAX_NODES:
                visited.add(each)
                nodes.append(each)


def list_loss_nodes(roots: Iterable[Tensor]) -> list[GraphNode]:
    """Return the nodes between the model's last linear layers and the losses `roots`."""
    return list(iter_nodes((root.grad_fn for root in roots), _is_model_node))


def _is_model_node(node: GraphNode) -> bool:
    operation = get_operation(node)
    return operation in LINEAR_OPERATIONS or operation in (COMPILED_OPERATION, "AccumulateGrad")
