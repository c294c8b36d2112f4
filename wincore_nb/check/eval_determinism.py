"""The `eval_nondeterministic` experiment: two passes in eval mode, with different random draws."""

from __future__ import annotations

import re
from functools import partial

from wincore_nb.check.model_function import ModelFunction
from wincore_nb.check.operation_trace import (
    TracedOperation,
    compare_operations,
    describe_origin,
    find_changes,
    get_location_data,
)
from wincore_nb.check.outcome import ExperimentOutcome, create_finding, create_pass, create_skip
from wincore_nb.diagnostics.probes.provenance.attention_lines import find_dropout_probability_line

_DROPOUT_PATTERN = re.compile(r"dropout|attention|bernoulli|rrelu|^(lstm|gru|rnn_)")
_DROPOUT_LAYER_PATTERN = re.compile(r"drop|stochastic_?depth", re.IGNORECASE)
_MONTE_CARLO_PATTERN = re.compile(r"MC|Monte|Bayes")
_MASK_CHAIN_PATTERN = re.compile(
    r"rand(_like)? (r?add )?(gt|ge|lt|le|floor) ((float|to|type_as|div) )*r?mul "
)
_REPEAT_COUNT = 3  # stochastic depth may drop the same blocks twice


def check_eval_determinism(function: ModelFunction) -> ExperimentOutcome:
    """Report a warning for dropout, and "info" for explicit sampling or state, which may be intended."""
    run_pass = partial(function.compute_outputs, repeats_random_draws=False)
    with function.use_eval_mode():
        expected = run_pass()
        if not any(
            find_changes(*pair).any()
            for _ in range(_REPEAT_COUNT)
            for pair in zip(expected, run_pass(), strict=True)
        ):
            return create_pass("Repeated passes in eval mode gave the same output.")
        changes = compare_operations(function.models, run_pass, run_pass)
    operation = next((each for each, mask in changes if mask.any()), None)
    if operation and operation.module is None:
        return create_skip(
            f"`{operation.name}` is random and runs outside the model, so eval() cannot reach it."
        )
    data = get_location_data(operation)
    origin = f", first at {operation.describe_location()}" if operation else ""
    message = f"Two passes over the same batch differ in eval mode{origin}."
    class_names = " ".join(type(each).__name__ for each in (*function.models, operation and operation.module))
    is_dropout = operation and (
        _DROPOUT_PATTERN.search(operation.name)
        or _DROPOUT_LAYER_PATTERN.search(type(operation.module).__name__)
        or _is_multiplied_as_mask(operation, [each for each, _ in changes])
    )
    if not operation or not is_dropout or _MONTE_CARLO_PATTERN.search(class_names):
        advice = "Unless the model is meant to sample or keep state there, do so only `if self.training`."
        return create_finding("info", f"{message} {advice}", **data)
    if "attention" in operation.name:
        line = find_dropout_probability_line(operation.stack)
        origin, data = describe_origin(operation, line, "The probability is chosen at")
        advice = f"Pass `dropout_p=p if self.training else 0.0`.{origin}"
    else:
        advice = (
            "Create dropout layers in `__init__`, as attributes or in an `nn.ModuleList`, and pass "
            "`training=self.training` to functional dropout, or apply a mask only `if self.training`."
        )
    return create_finding(
        "warning", f"{message} Dropout stays on, so every prediction is noisy. {advice}", **data
    )


def _is_multiplied_as_mask(source: TracedOperation, operations: list[TracedOperation]) -> bool:
    """Return whether `source` draws the mask of a hand-written dropout, as in `x * (rand_like(x) > p)`."""
    names, last_index = f"{source.name} ", next(i for i, each in enumerate(operations) if each is source)
    for index, each in enumerate(operations):
        # A denoising model masks its raw input, which no operation has produced.
        if last_index in each.input_indices and ("mul" not in each.name or len(each.input_indices) > 1):
            names, last_index = f"{names}{each.name} ", index
    return bool(_MASK_CHAIN_PATTERN.match(names)) and source.output.numel() > 1
