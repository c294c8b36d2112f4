"""Follows a batch back from a model or a loss, through its DataLoader, to the code that prepared the data."""

from __future__ import annotations

import ast
from typing import NamedTuple

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.loaders import get_fetched_iterator
from wincore_nb.diagnostics.probes.provenance.call_stack import (
    CallStack,
    capture_stack,
    get_creation_stack,
    get_innermost_line,
)
from wincore_nb.diagnostics.probes.provenance.data_flow import (
    INPUT_FIELD,
    LABEL_FIELD,
    FlowStep,
    find_callable_result,
    find_step,
    trace_value,
)
from wincore_nb.diagnostics.probes.provenance.definitions import get_argument
from wincore_nb.diagnostics.probes.provenance.searches import is_call_of
from wincore_nb.diagnostics.probes.provenance.source_file import FieldPath
from wincore_nb.diagnostics.probes.provenance.user_program import UserProgram

_TRAINER_METHODS = ("train", "evaluate", "fit", "validate", "test")


class LoaderStacks(NamedTuple):
    """The user's calls when a DataLoader was created, if that was observed, and when it was iterated."""

    creation: CallStack
    iteration: CallStack


def capture_loader_stacks() -> LoaderStacks:
    """Return the stacks of the loader that has just produced a batch. Valid in `Probe.on_batch_fetched`."""
    return LoaderStacks(get_creation_stack(get_fetched_iterator()._index_sampler), capture_stack())


class BatchUse(NamedTuple):
    """A call of a model or of a loss, and the loader of its batch if there is one."""

    stack: CallStack
    loader: LoaderStacks | None = None
    is_validation: bool = False

    @property
    def line(self) -> SourceLine | None:
        return get_innermost_line(self.stack)


def trace_inputs(program: UserProgram, use: BatchUse) -> list[FlowStep]:
    """Return the flow of the first argument of the model call `use`."""
    call, steps = program.resolve_stack(use.stack), []
    if call and isinstance(call.node, ast.Call) and not is_call_of(call, *_TRAINER_METHODS):
        arguments = [*call.node.args, *(each.value for each in call.node.keywords)]
        is_unpacked = not call.node.args and any(each.arg is None for each in call.node.keywords[:1])
        for argument in arguments[:1]:
            is_batch = is_unpacked or isinstance(argument, ast.Starred)
            steps = trace_value(
                program, call.select_node(argument), INPUT_FIELD if is_batch else (), use.is_validation
            )
    return _continue_through_loader(program, steps, use, INPUT_FIELD)


def trace_labels(program: UserProgram, use: BatchUse) -> list[FlowStep]:
    """Return the flow of the target of the loss call `use`, which may be made inside a library's model."""
    call = program.resolve_stack(use.stack)
    is_trainer = call and is_call_of(call, *_TRAINER_METHODS)
    target = None if is_trainer else get_argument(call, ["target", "targets", "labels"], 1)
    steps = trace_value(program, target)
    keywords = getattr(call.node, "keywords", ()) if call and not (target or is_trainer) else ()
    if call and keywords and keywords[-1].arg is None:
        steps = trace_value(program, call.select_node(keywords[-1].value), ("labels",))  # `model(**batch)`
    return _continue_through_loader(program, steps, use, LABEL_FIELD)


def trace_loader(program: UserProgram, use: BatchUse, path: FieldPath) -> list[FlowStep]:
    """Return the flow of the field `path` of the batches, from the construction of their loader on."""
    if use.loader is None:
        return []
    creation, iteration = map(program.resolve_stack, use.loader)
    if creation and is_call_of(creation, "DataLoader"):
        return trace_value(program, creation, path, use.is_validation)
    if not iteration or not is_call_of(iteration, *_TRAINER_METHODS):
        return trace_value(program, iteration, path, use.is_validation)
    if is_call_of(iteration, "fit", "validate", "test"):  # Lightning
        is_second = use.is_validation and is_call_of(iteration, "fit")
        names = ["val_dataloaders" if is_second else "train_dataloaders", "dataloaders"]
        return trace_value(program, get_argument(iteration, names, 1 + is_second), path)
    receiver = getattr(getattr(iteration.node, "func", None), "value", iteration.node)  # Hugging Face
    trainer = find_step(trace_value(program, iteration.select_node(receiver)), "computation")
    collated = find_callable_result(program, get_argument(trainer, ["data_collator"], 2))
    name, index = ("eval_dataset", 4) if use.is_validation else ("train_dataset", 3)
    dataset = get_argument(trainer, [name], index)
    return trace_value(program, collated, path) + trace_value(program, dataset, path)


def _continue_through_loader(
    program: UserProgram, steps: list[FlowStep], use: BatchUse, field: FieldPath
) -> list[FlowStep]:
    """Extend a flow that ends at a framework's argument, and insert the steps of the user's collator."""
    if not find_step(steps, "loader"):
        steps = steps + trace_loader(program, use, (steps[-1].path if steps else ()) or field)
    for index, step in enumerate(steps, 1):
        if step.kind == "loader":
            collated = find_callable_result(program, get_argument(step.code, ["collate_fn"]))
            return steps[:index] + trace_value(program, collated, step.path) + steps[index:]
    return steps
