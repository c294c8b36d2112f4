"""The part of a `LossProgram` that leads from the batch to a model's outputs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wincore_nb._torch.tensor_tree import iter_leaves_with_paths, list_tensors, unflatten_tree
from wincore_nb._torch.unwrapping import get_original_module
from wincore_nb.check.loss_program import LossProgram, RecordedCall, select_dependencies
from wincore_nb.check.operation_trace import (
    OperationChanges,
    compare_operations,
    find_changes,
)
from wincore_nb.diagnostics.probes.tensor_checks import is_dense_tensor

_MAX_FUNCTIONS = 4


class ModelInput(NamedTuple):
    """A tensor argument of a model. `is_nested` means that it is inside a container, such as a dict."""

    slot: int
    name: str
    value: Tensor
    is_nested: bool


class ModelFunction:
    """A model call whose result reaches no other model, with the calls that compute its arguments.

    Attributes:
        program: The program that contains the calls.
        models: The modules with parameters among them. The last one produces the outputs.
        inputs: The arguments of `models` that come from the batch.
    """

    def __init__(self, program: LossProgram, last_call: RecordedCall) -> None:
        self.program = program
        self._calls = select_dependencies(program.calls, last_call.output_slots)
        self._modules = [call.function for call in self._calls if isinstance(call.function, nn.Module)]
        self.models = [each for each in self._modules if next(each.parameters(), None) is not None]
        self.inputs = [each for call in self._calls if call.is_model for each in _list_inputs(program, call)]

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Put the modules in eval mode inside the block."""
        modes = {each: each.training for module in self._modules for each in module.modules()}
        try:
            for module in self._modules:
                module.eval()
            yield
        finally:
            for module in self._modules:
                module.train(modes[module])  # an override may do more, such as unmerging LoRA weights
            for module, is_training in modes.items():
                module.training = is_training

    def compute_outputs(
        self, replacements: Mapping[int, Tensor] | None = None, repeats_random_draws: bool = True
    ) -> list[Tensor]:
        """Return the last model's output tensors, given replacements for some slots of `inputs`."""
        with torch.no_grad():
            return self.run_calls(self.program.copy_constants(replacements), repeats_random_draws)

    def run_calls(self, values: dict[int, Tensor], repeats_random_draws: bool = True) -> list[Tensor]:
        """Replay the calls on `values`. If the model returns only scalars, add its last layer's output."""
        layer_output: list[Tensor] = []

        def store_output(module: nn.Module, args: Any, output: Any) -> None:
            layer_output[:] = list_tensors(output)[:1]

        with ExitStack() as stack:
            for layer in self.models[-1].modules():
                has_weights = next(layer.parameters(recurse=False), None) is not None
                if (
                    has_weights
                    and layer is not self.models[-1]
                    and not isinstance(layer, torch.jit.ScriptModule)
                ):
                    stack.enter_context(layer.register_forward_hook(store_output))
            for call in self._calls:
                outputs = call.run_function(values, repeats_random_draws)
        outputs += layer_output if all(each.numel() == 1 for each in outputs) else []
        return [each for each in outputs if is_dense_tensor(each)]

    def compute_repeatable_outputs(self) -> list[Tensor] | None:
        """Return the outputs, or None if they are not finite or the model keeps state between calls."""
        outputs, repeated = self.compute_outputs(), self.compute_outputs()
        has_changed = any(find_changes(*pair).any() for pair in zip(outputs, repeated, strict=True))
        return None if has_changed or any(each.isnan().any() for each in outputs) else outputs

    def trace_changes(self, replacements: Mapping[int, Tensor], is_exact: bool = False) -> OperationChanges:
        """Return the effect of `replacements` on every operation."""
        return compare_operations(
            self.models, self.compute_outputs, lambda: self.compute_outputs(replacements), is_exact
        )


def list_model_functions(programs: list[LossProgram]) -> list[ModelFunction]:
    """Return a function for each distinct chain of models in `programs`."""
    functions: dict[frozenset[nn.Module], ModelFunction] = {}
    for program in programs:
        consumed_slots: set[int] = set()  # those that reach a model
        for call in reversed(program.calls):
            is_consumed = not consumed_slots.isdisjoint(call.output_slots)
            if call.is_model and not is_consumed and len(functions) < _MAX_FUNCTIONS:
                function = ModelFunction(program, call)
                functions.setdefault(frozenset(function.models), function)
            if call.is_model or is_consumed:
                consumed_slots.update(call.input_slots)
    return list(functions.values())


def _list_inputs(program: LossProgram, call: RecordedCall) -> Iterator[ModelInput]:
    assert isinstance(call.function, nn.Module)
    placeholders = [torch.tensor(slot, device="cpu") for slot in call.input_slots]
    args, kwargs = unflatten_tree(call.spec, placeholders)
    names: list[str] = []
    with suppress(ValueError, TypeError):  # a TorchScript method may have no signature
        forward = (get_original_module(call.function) or call.function).forward
        parameters = inspect.signature(forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    for path, placeholder in iter_leaves_with_paths(dict(zip(names, args, strict=False)) | kwargs):
        value = program.constants.get(slot := int(placeholder))
        if value is not None and not isinstance(value, nn.Parameter):
            name = str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
            yield ModelInput(slot, name, value.detach(), len(path) > 1)
