"""Computes the norm of each gradient in a few fused kernels, without waiting for the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from wincore_nb._torch import private_api
from wincore_nb.diagnostics.probes.tensor_checks import HALF_DTYPES


def compute_gradient_norms(
    parameters: Iterable[Tensor], use_local_shards: bool = False, may_wait: bool = False
) -> tuple[list[int], list[Tensor]]:
    """Compute the L2 norm of each parameter's gradient.

    Args:
        parameters: Those without a gradient are omitted.
        use_local_shards: Whether to use this rank's shard of a DTensor gradient.
        may_wait: Whether to synchronize with the GPU if a sparse gradient requires it.

    Returns:
        The parameters' ids, and their norms in that order, as one vector per device and dtype.

    Raises:
        NotImplementedError: A gradient is sharded or sparse, and the matching option is False.
    """
    grads = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            if type(grad) is not Tensor or grad.is_sparse:
                grad = _get_dense_values(grad, use_local_shards, may_wait)
            grads[id(parameter)] = grad
    return compute_norms(grads)


def compute_norms[Key](tensors: dict[Key, Tensor]) -> tuple[list[Key], list[Tensor]]:
    """Return the keys of `tensors`, and their L2 norms in that order, as one vector per device and dtype."""
    groups: defaultdict[tuple[int, torch.dtype], dict[Key, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        groups[tensor.get_device(), tensor.dtype][key] = tensor
    keys: list[Key] = []
    vectors = []
    with torch.no_grad():
        for (_, dtype), group in groups.items():
            keys += group
            # A sum of squares overflows fp16 at 256.
            norm_dtype = torch.float32 if dtype in HALF_DTYPES else None
            vectors.append(torch.stack(private_api.foreach_norm(list(group.values()), 2, dtype=norm_dtype)))
    return keys, vectors


def _get_dense_values(grad: Tensor, use_local_shards: bool, may_wait: bool) -> Tensor:
    if use_local_shards and hasattr(grad, "to_local"):
        grad = grad.to_local()
    if hasattr(grad, "placements"):
        raise NotImplementedError("the norm of a sharded gradient would need a collective")
    if grad.is_sparse and not grad.is_cpu and not may_wait:
        raise NotImplementedError("the norm of a sparse gradient would wait for the GPU")
    return grad.coalesce().values() if grad.is_sparse else grad


def iter_leaf_tensors(roots: Iterable[Any]) -> Iterator[Tensor]:
    """Iterate over the leaves of the autograd graph of `roots`, which are known before any optimizer is."""
    nodes = [node for root in roots if (node := getattr(root, "grad_fn", None)) is not None]
    visited = set(nodes)
    for node in nodes:
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable
        for next_node, _ in node.next_functions:
            if next_node is not None and next_node not in visited:
                visited.add(next_node)
                nodes.append(next_node)
