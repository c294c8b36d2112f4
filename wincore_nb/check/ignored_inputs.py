"""The `input_ignored` experiment: change each argument of the model, and compare the outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import product

import torch
from torch import Tensor

from wincore_nb._utils.ipython_shell import format_source_location
from wincore_nb._utils.user_code import is_user_file
from wincore_nb.check.model_function import ModelFunction, ModelInput
from wincore_nb.check.operation_trace import find_changes, get_location_data
from wincore_nb.check.outcome import ExperimentOutcome, create_finding, create_pass, create_skip
from wincore_nb.diagnostics.probes.tensor_checks import is_dense_tensor


def check_ignored_inputs(function: ModelFunction, train_briefly: Callable[[], object]) -> ExperimentOutcome:
    """Report the first argument that has no effect in either mode.

    Args:
        function: The model.
        train_briefly: Takes a few optimizer steps, since a layer initialized to zero blocks its input.
    """
    tested_names = []
    for each in sorted(function.inputs, key=lambda each: each.is_nested):
        if not _is_expected_to_matter(function, each):
            continue
        variations = [{each.slot: value} for value in _list_variations(each)]
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):  # it validates the argument
            if variations and not _has_effect(function, variations):
                train_briefly()
                if not _has_effect(function, variations):
                    return _describe_ignored_input(function, each, variations[0])
            tested_names += [f"`{each.name}`"] if variations else []
    if outcome := _check_padding(function):
        return outcome
    if not tested_names:
        return create_skip("The model has no tensor argument that can be varied.")
    return create_pass(f"The output depends on {', '.join(dict.fromkeys(tested_names))}.")


def _is_mask(model_input: ModelInput) -> bool:
    return "mask" in model_input.name.lower()


def _is_expected_to_matter(function: ModelFunction, model_input: ModelInput) -> bool:
    value = model_input.value
    if not is_dense_tensor(value) or value.numel() < 2 or value.is_complex():
        return False
    if _is_mask(model_input):  # attention ignores a causal mask if it is also told `is_causal=True`
        is_square = value.ndim == 2 and value.size(0) == value.size(1)
        return not (is_square and torch.equal(value != 0, torch.ones_like(value, dtype=torch.bool).triu(1)))
    if model_input.is_nested:  # a batch that is passed whole also holds labels and ids
        is_used_twice = any(
            slot != model_input.slot
            and each.shape == value.shape
            and each.device == value.device
            and torch.equal(each, value)
            for slot, each in function.program.constants.items()
        )
        return value.ndim > 1 and not is_used_twice
    # A decoder may receive the targets only for their length, or for teacher forcing in some steps.
    is_target = any(word in model_input.name.lower() for word in ("target", "trg", "label"))
    return not is_target or model_input is function.inputs[0] or value.ndim == 1


def _list_variations(model_input: ModelInput) -> list[Tensor]:
    """Return other values that are valid for the argument."""
    value = model_input.value
    candidates = [value.roll(1, 0), value.flatten().roll(1).view(value.shape)]
    if _is_mask(model_input):  # the model may use only the number of unmasked positions
        candidates.append(toggled := value.clone())
        toggled[..., -1] = value[..., -1] == 0
    elif value.is_floating_point():
        candidates.append(value + 0.5)
    return [each for each in candidates if not torch.equal(each, value)]


def _has_effect(function: ModelFunction, variations: list[dict[int, Tensor]]) -> bool:
    for is_eval, replacements in product((True, False), variations):
        with function.use_eval_mode() if is_eval else nullcontext():
            pairs = zip(function.compute_outputs(), function.compute_outputs(replacements), strict=True)
            if any(find_changes(old, new, is_exact=True).any() or old.isnan().any() for old, new in pairs):
                return True
    return False


def _describe_ignored_input(
    function: ModelFunction, model_input: ModelInput, replacements: dict[int, Tensor]
) -> ExperimentOutcome:
    with function.use_eval_mode():
        changes = function.trace_changes(replacements, is_exact=True)
    message = (
        f"The {'mask' if _is_mask(model_input) else 'input'} `{model_input.name}` has no effect on "
        "the output."
    )
    last_index = max((index for index, (_, mask) in enumerate(changes) if mask.any()), default=None)
    operation = next((each for each, _ in changes if last_index in each.input_indices), None)
    data = get_location_data(operation)
    if operation:
        message += f" Its effect is erased by {operation.describe_location()}."
    elif last_index is not None:
        operation = changes[last_index][0]
        data = get_location_data(operation)
        message += f" It last reaches {operation.describe_location()}, whose result is never used."
    else:
        model_class, location = type(function.models[-1]), ""
        code = getattr(inspect.unwrap(model_class.forward), "__code__", None)
        if code and is_user_file(code.co_filename):
            data["line"] = code.co_filename, code.co_firstlineno
            location = f" at {format_source_location(*data['line'])}"
        message += (
            f" `{model_class.__name__}.forward`{location} never reads its values, or multiplies them by "
            "weights that are all zero. Use the input, or remove it."
        )
    may_be_metadata = model_input.is_nested and not _is_mask(model_input) and last_index is None
    return create_finding(
        "info" if may_be_metadata else "warning",
        message,
        input=model_input.name,
        **data,
    )


def _check_padding(function: ModelFunction) -> ExperimentOutcome | None:
    """Report padding that reaches the output in spite of a mask, which may be inverted or applied in part."""
    tokens = function.inputs[0].value if function.inputs else torch.zeros(0)
    masks = [each for each in function.inputs[1:] if _is_mask(each) and each.value.shape == tokens.shape]
    # The classifiers of transformers find the last token by the padding's id.
    is_library_model = any(
        type(each).__module__.startswith("transformers.")
        for model in function.models
        for each in model.modules()
    )
    if tokens.ndim != 2 or tokens.is_floating_point() or not masks or is_library_model:
        return None
    is_padding = masks[0].value != masks[0].value[0, 0]
    is_suffix = torch.equal(is_padding, is_padding.cumsum(1) > 0)
    if not is_suffix or len(tokens[is_padding].unique()) != 1:
        return None
    replacements = {function.inputs[0].slot: torch.where(is_padding, tokens[0, 0], tokens)}
    with function.use_eval_mode():
        if (expected := function.compute_repeatable_outputs()) is None:
            return None
        changed = find_changes(expected[0], function.compute_outputs(replacements)[0])
    if changed.shape[:2] == tokens.shape:
        changed = changed[~is_padding]
    elif changed.ndim > 2 or changed.shape[:1] != tokens.shape[:1]:
        return None
    message = (
        f"Padded positions affect the output in spite of `{masks[0].name}`, so a prediction depends on the "
        "padding of its batch. Check that the mask is not inverted, and that pooling applies it too."
    )
    return create_finding("info", message, input=masks[0].name) if changed.any() else None
