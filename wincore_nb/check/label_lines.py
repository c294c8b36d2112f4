"""Chooses the line to edit when the labels of a next-token model have the wrong shift."""

from __future__ import annotations

import ast
import re
from itertools import takewhile

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.check.model_function import ModelFunction
from wincore_nb.check.operation_trace import trace_operations
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import (
    FlowStep,
    find_step,
    iter_dependencies,
    trace_value,
)
from wincore_nb.diagnostics.probes.provenance.definitions import get_argument
from wincore_nb.diagnostics.probes.provenance.sample_flow import (
    BatchUse,
    LoaderStacks,
    trace_inputs,
    trace_labels,
)
from wincore_nb.diagnostics.probes.provenance.searches import is_call_of
from wincore_nb.diagnostics.probes.provenance.user_program import UserProgram

_LABEL_USE_PATTERN = re.compile(r"cross_entropy|_loss$|gather|take_along_dim")


def find_label_shift_line(function: ModelFunction) -> SourceLine | None:
    """Return the line that selects or pairs the labels or, if they are the input itself, that of the loss."""
    label_stack = _find_label_stack(function)
    loss_use = BatchUse(label_stack or function.program.loss_stack)
    program = UserProgram(loss_use.stack)
    model_stack = next(call.stack for call in function.program.calls if call.is_model)
    loader = _find_trainer_stacks(program, model_stack)
    input_parts = {(x.code.node, x.path) for x in trace_inputs(program, BatchUse(model_stack, loader))}
    steps = (
        trace_labels(program, loss_use._replace(loader=loader)) if label_stack else _trace_one_hot(program)
    )
    own_steps = list(takewhile(lambda step: (step.code.node, step.path) not in input_parts, steps))
    rotations = (step.code for step in own_steps if is_call_of(step.code, "roll"))
    code = next(rotations, None) or find_step(own_steps, "selection", "computation")
    if not code and own_steps and find_step(own_steps, "loader", "dataset"):
        code = own_steps[-1].code
    return code.line if code else loss_use.line


def _find_label_stack(function: ModelFunction) -> CallStack:
    """Return the stack of the call that compares the predictions with the labels, if one is known."""
    operations = trace_operations(function.models, function.program.compute_loss, keeps_outputs=False)
    stacks = (each.stack for each in reversed(operations) if _LABEL_USE_PATTERN.search(each.name))
    return next(stacks, ())


def _trace_one_hot(program: UserProgram) -> list[FlowStep]:
    """Return the flow of the labels that a hand-written loss encodes."""
    calls = (each for each in iter_dependencies(program, program.call) if is_call_of(each, "one_hot"))
    return trace_value(program, get_argument(next(calls, None), ["tensor"], 0))


def _find_trainer_stacks(program: UserProgram, stack: CallStack) -> LoaderStacks | None:
    """Return the call of `trainer.train` or `trainer.fit` in `stack`, which iterates over the loader."""
    for index in range(len(stack)):
        call = program.resolve_stack(stack[index:])
        if (
            call
            and is_call_of(call, "train", "fit")
            and isinstance(getattr(call.node, "func", None), ast.Attribute)
        ):
            return LoaderStacks((), stack[index:])
    return None
