"""The `batch_leakage` experiment: replace one sample, and compare the outputs of the others."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from wincore_nb._torch.private_api import BatchNormBase
from wincore_nb.check.model_function import ModelFunction, ModelInput
from wincore_nb.check.operation_trace import (
    OperationChanges,
    TracedOperation,
    find_changes,
    get_location_data,
    locate_constructor,
)
from wincore_nb.check.outcome import ExperimentOutcome, create_finding, create_pass, create_skip
from wincore_nb.diagnostics.probes.tensor_checks import is_dense_tensor

_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_RESHAPES = ("view", "reshape", "view_as", "reshape_as")


def check_batch_leakage(
    function: ModelFunction, batch_size: int | None, is_adversarial: bool
) -> ExperimentOutcome:
    """Pass if the samples are independent along any dimension that may be the batch.

    Args:
        function: The model.
        batch_size: That of the loader, if there is one.
        is_adversarial: Whether the model may be a discriminator, which may use batch statistics.
    """
    inputs = [each for each in function.inputs if each.value.ndim]
    if not inputs or batch_size == 1:
        return create_skip("The model does not receive a batch of several samples.")
    if _has_graph_input(function):
        return create_skip("The model receives a graph, whose nodes are meant to exchange information.")
    with function.use_eval_mode():
        if (expected := function.compute_repeatable_outputs()) is None:
            return create_skip("The output is NaN, or changes between identical calls.")
        leaks = []
        for dim in _list_batch_dims(function, inputs[0].value, batch_size):
            size = inputs[0].value.size(dim)
            replacements = _replace_middle_sample(inputs, dim, size)
            pairs = zip(expected, function.compute_outputs(replacements), strict=True)
            masks = [find_changes(*pair) for pair in pairs if _is_per_sample(pair[0], size, inputs[0].value)]
            masks = [each for each in masks if each.ndim > 1] or masks  # a vector may be a batch statistic
            if not all(_is_confined(mask, size) for mask in masks):
                leaks.append((size, replacements))
            elif any(mask.any() for mask in masks):
                return create_pass(
                    f"Replacing one of {size} samples changed only its own output in eval mode."
                )
        if not leaks:
            return create_skip("No output could be matched to the samples of the batch.")
        size, replacements = leaks[0]
        operation = _find_first_leak(function.trace_changes(replacements), size)
    origin = f" They first mix at {operation.describe_location()}." if operation else ""
    message = (
        f"Samples leak into each other: in eval mode, replacing one changes the output of others.{origin}"
    )
    is_batch_norm = operation and isinstance(operation.module, BatchNormBase)
    is_intended = (
        is_batch_norm
        or is_adversarial
        or (operation and operation.module is None and operation.name not in _RESHAPES)
    )
    advice = (
        "With `track_running_stats=False`, it always uses batch statistics."
        if is_batch_norm
        else _get_advice(operation)
    )
    creation, data = "", get_location_data(operation)
    if operation and (is_batch_norm or getattr(operation.module, "batch_first", None) is False):
        creation, data = locate_constructor(function.models, operation)
    return create_finding("info" if is_intended else "warning", f"{message}{creation} {advice}", **data)


def _get_advice(operation: TracedOperation | None) -> str:
    if operation and getattr(operation.module, "batch_first", True) is False:
        return "It takes dimension 0 as time: construct it with `batch_first=True`, or transpose its input."
    if operation and operation.name in _RESHAPES:
        return "A reshape does not reorder dimensions: use `permute` or `transpose`."
    return "Check the `dim` arguments and the reshapes there."


def _has_graph_input(function: ModelFunction) -> bool:
    """Return whether an argument or attribute is an edge list, a sparse matrix or an adjacency matrix."""
    first = next(each.value for each in function.inputs if each.value.ndim)
    attributes = [
        value
        for model in function.models
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor)
    ]
    others = [each.value for each in function.inputs if each.value is not first]
    if not all(map(is_dense_tensor, (first, *others, *attributes))):
        return True
    return first.ndim <= 2 and any(
        each.ndim == 2
        and each.shape != first.shape
        and (
            (len(each) == 2 != len(first) and each.dtype == torch.int64)
            or (first.is_floating_point() and each.shape == (len(first),) * 2)
        )
        for each in (*others, *attributes)
    )


def _list_batch_dims(function: ModelFunction, first_input: Tensor, batch_size: int | None) -> list[int]:
    has_time_dim = first_input.ndim == (3 if first_input.is_floating_point() else 2)
    dims = [0, 1] if has_time_dim else [0]
    if exact_dims := [dim for dim in dims if first_input.size(dim) == batch_size]:
        return exact_dims
    layers = (each for model in function.models for each in model.modules())
    is_sequence_model = any(isinstance(each, _SEQUENCE_LAYERS) for each in layers)
    is_vector = first_input.ndim == 1 and not first_input.is_floating_point()
    if is_vector or (
        is_sequence_model and ((first_input.ndim < 3 and not has_time_dim) or 1 in first_input.shape[:2])
    ):
        return []  # it may be one sequence
    return [dim for dim in dims if first_input.size(dim) > 1]


def _replace_middle_sample(inputs: list[ModelInput], dim: int, size: int) -> dict[int, Tensor]:
    """Overwrite the middle sample of the main inputs with values that are valid for them."""
    replacements = {}
    for each in inputs:
        value = each.value
        is_data = each is inputs[0] or (value.ndim > 1 and "mask" not in each.name)
        if is_data and value.ndim > dim and value.size(dim) == size:
            replacements[each.slot] = value.clone()
            sample = replacements[each.slot].select(dim, size // 2)
            sample.copy_(value.select(dim, size // 2 - 1))
            if each is inputs[0] and value.is_floating_point():  # the two samples may be equal
                sample.lerp_(value.amax().expand_as(sample), 0.25)
    return replacements


def _is_per_sample(output: Tensor, size: int, first_input: Tensor) -> bool:
    is_flattened = output.ndim == 2 and first_input.ndim > 1 and len(output) == first_input.shape[:2].numel()
    return output.is_floating_point() and (size in output.shape[:2] or is_flattened)


def _is_confined(mask: Tensor, size: int) -> bool:
    """Return whether, in some layout of `size` samples, only the middle one has changed elements."""
    is_other = torch.arange(size, device=mask.device) != size // 2
    other_indices = []  # per dimension, the layouts' masks of the other samples
    for dim, length in enumerate(mask.shape):
        if length and length % size == 0:
            repeat_count = length // size
            layouts = is_other.repeat(repeat_count), is_other.repeat_interleave(repeat_count)
            changed = mask.movedim(dim, 0).reshape(length, -1).any(1)
            if any(not changed[layout].any() for layout in layouts):
                return True
            other_indices.append(layouts[0])
    # A contrastive model returns the similarity of every pair.
    return mask.ndim == len(other_indices) == 2 and not mask[other_indices[0]][:, other_indices[1]].any()


def _find_first_leak(changes: OperationChanges, size: int) -> TracedOperation | None:
    leak_indices = (
        index
        for index, (_, mask) in enumerate(changes)
        if size in mask.shape and not _is_confined(mask, size)
    )
    if (index := next(leak_indices, None)) is None:
        return None
    # A reduction over the batch, and what follows it, has no batch dimension.
    while earlier := [
        each
        for each in changes[index][0].input_indices
        if changes[each][1].any()
        and size not in changes[each][1].shape
        and not _is_confined(changes[each][1], size)
    ]:
        index = earlier[0]
    return changes[index][0]
