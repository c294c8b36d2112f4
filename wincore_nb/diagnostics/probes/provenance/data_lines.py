"""Chooses, along the flow of a batch, the line to edit for each mistake in the data."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, takewhile

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.data_flow import (
    INPUT_FIELD,
    FlowStep,
    find_step,
    iter_dependencies,
    trace_value,
)
from wincore_nb.diagnostics.probes.provenance.definitions import (
    ValuePart,
    find_callee,
    find_definition,
    find_member,
    get_argument,
    resolve_alias,
)
from wincore_nb.diagnostics.probes.provenance.sample_flow import (
    BatchUse,
    trace_inputs,
    trace_labels,
    trace_loader,
)
from wincore_nb.diagnostics.probes.provenance.searches import get_line, is_call_of, is_literal_of
from wincore_nb.diagnostics.probes.provenance.source_file import get_dotted_name, get_last_name
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram

_SCALING_FUNCTIONS = ("transform", "fit_transform", "normalize", "scale")
_TRANSFORM_NAMES = ("transform", "transforms", "tfms", "augmentations")
_SHUFFLING_FUNCTIONS = ("permutation", "shuffle")
_INDEX_FUNCTIONS = (*_SHUFFLING_FUNCTIONS, "randperm", "randint", "choice", "sample")


def find_label_line(use: BatchUse, cause: str) -> SourceLine | None:
    """Return the line that last computes the labels or, for a copy of the inputs, that selects them."""
    steps = trace_labels(UserProgram(use.stack), use)
    if cause == "equal_to_tokens":
        return get_line(find_step(steps, "selection", "computation") or _find_pairing(steps))
    return get_line(find_step(steps, "computation"))


def find_feature_line(use: BatchUse) -> SourceLine | None:
    """Return the line that last computes the inputs of the model call `use`, or selects their columns."""
    steps = trace_inputs(UserProgram(use.stack), use)
    return get_line(
        next((s.code for s in steps if s.kind == "computation" or _is_column_selection(s.code.node)), None)
    )


def find_target_shape_line(use: BatchUse) -> SourceLine | None:
    """Return the line at which a script or cell passes the targets to a loss call in an imported module."""
    program = UserProgram(use.stack)
    if not program.call or program.is_main_file(program.call.file):
        return None
    steps = trace_labels(program, use)
    return get_line(next((s.code for s in steps if not s.path and program.is_main_file(s.code.file)), None))


def find_scaling_line(use: BatchUse, is_scaled_twice: bool) -> SourceLine | None:
    """Return the line that should scale the inputs, or that scales them a second time."""
    program = UserProgram(use.stack)
    steps = _drop_imported_source(program, trace_inputs(program, use))
    if is_scaled_twice:
        transforms = list(iter_dependencies(program, _find_transform(program, steps)))
        operands = [
            each for step in steps for each in step.code.iter_descendants() if step.kind == "computation"
        ]
        literals = [each for each in (*operands, *transforms) if is_literal_of(each.node, [255])]
        if literals := literals or program.find_nodes(lambda each: is_literal_of(each.node, [255])):
            return literals[0].line
    return get_line(_find_unscaled_use(program, steps) or _find_preprocessing(program, steps))


def find_preprocessing_line(training: BatchUse, validation: BatchUse) -> SourceLine | None:
    """Return the last preprocessing step that validation does not share with training."""
    program = UserProgram(validation.stack)
    training_steps = trace_inputs(program, training)
    shared_nodes = {step.code.node for step in training_steps}
    shared_transform = _find_transform(program, training_steps)
    steps = _drop_imported_source(program, trace_inputs(program, validation))
    if (transform := _find_transform(program, steps, is_validation=True)) and transform != shared_transform:
        return transform.line
    own_steps = [step for step in steps if step.code.node not in shared_nodes]
    code = _find_unscaled_use(program, own_steps) or find_step(own_steps, "computation", "dataset")
    conversions = (step.code for step in own_steps if _is_float_conversion(step.code))
    return get_line(code or next(conversions, None) or _find_pairing(own_steps))


def find_loader_line(use: BatchUse, option: str | None = None) -> SourceLine | None:
    """Return the line that constructs the DataLoader or, if a helper does, that passes it `option`."""
    program = UserProgram(use.stack)
    loader = find_step(trace_loader(program, use, INPUT_FIELD), "loader")
    if option and loader and (argument := get_argument(loader, [option])):
        value = resolve_alias(program, argument)
        is_default = isinstance(next(value.file.iter_ancestors(value.node)), ast.arguments)
        return (value.callers[0] if is_default and value.callers else value).line
    return get_line(loader)


def find_batching_line(use: BatchUse, are_labels: bool) -> SourceLine | None:
    """Return the line that takes a batch from the data, by slicing it or with `next`."""
    steps = (trace_labels if are_labels else trace_inputs)(UserProgram(use.stack), use)
    steps = list(takewhile(lambda step: step.kind != "loader", steps))
    return get_line(
        next((s.code for s in steps if s.kind == "selection" or is_call_of(s.code, "next")), None)
    )


def find_misalignment_line(model_use: BatchUse, loss_use: BatchUse) -> SourceLine | None:
    """Return a line that reorders the inputs or the labels alone, or None if both are reordered alike."""
    program = UserProgram(loss_use.stack)
    input_steps = trace_inputs(program, model_use)
    label_steps = trace_labels(program, loss_use)
    inputs, labels = _list_shuffles(program, input_steps), _list_shuffles(program, label_steps)
    if own_labels := [code for shuffle, code in labels.items() if shuffle not in inputs]:
        return own_labels[0].line
    if not (own_inputs := [code for shuffle, code in inputs.items() if shuffle not in labels]):
        return None
    has_loader = find_step(input_steps, "loader")
    is_batching = own_inputs[0] == find_step(input_steps, "selection") and not has_loader
    return get_line((is_batching and find_step(label_steps, "selection")) or own_inputs[0])


def _list_shuffles(program: UserProgram, steps: Iterable[FlowStep]) -> dict[CodeNode, CodeNode]:
    """Return the steps that reorder the rows randomly, by the call that draws the order."""
    shuffles: dict[CodeNode, CodeNode] = {}
    for code, _, kind in steps:
        if kind == "selection" and isinstance(code.node, ast.Subscript):
            index_steps = trace_value(program, code.select_node(code.node.slice))
            shuffle = next((s.code for s in index_steps if _calls_function(s.code, _INDEX_FUNCTIONS)), None)
            if shuffle:
                shuffles.setdefault(shuffle, code)
        elif _calls_function(code, _SHUFFLING_FUNCTIONS):
            shuffles[code] = code
    return shuffles


def _calls_function(code: CodeNode, names: Sequence[str]) -> bool:
    call = code.node.value if isinstance(code.node, ast.Expr) else code.node
    return is_call_of(code.select_node(call), *names)


def _find_pairing(steps: Sequence[FlowStep]) -> CodeNode | None:
    """Return the expression that is put into the dataset, the sample or the collated batch."""
    later_steps = dropwhile(lambda step: not step.path, steps)
    return next((step.code for step in later_steps if not step.path), None)


def _is_column_selection(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, (ast.Tuple, ast.List))


def _drop_imported_source(program: UserProgram, steps: list[FlowStep]) -> list[FlowStep]:
    """Remove the end of a flow that enters an imported function which only returns the raw data."""
    last_index = max((i for i, step in enumerate(steps) if program.is_main_file(step.code.file)), default=-1)
    remainder = steps[last_index + 1 :]
    return steps if last_index < 0 or find_step(remainder, "loader", "dataset") else steps[: last_index + 1]


def _find_transform(
    program: UserProgram, steps: Iterable[FlowStep], is_validation: bool = False
) -> CodeNode | None:
    """Return the definition of the transform that a dataset of the flow applies to its inputs."""
    for code, _, kind in steps:
        if kind != "dataset":
            continue
        owner = find_callee(program, code)
        members = (find_member(program, owner, name) for name in _TRANSFORM_NAMES) if owner else ()
        transform, path = next(filter(None, members), (get_argument(code, _TRANSFORM_NAMES), ()))
        path_steps = trace_value(program, transform, path, is_validation)
        definition = find_step(path_steps, "computation") or (path_steps[-1].code if path_steps else None)
        if definition and not isinstance(definition.node, ast.Constant):
            return definition
    return None


def _find_preprocessing(program: UserProgram, steps: Sequence[FlowStep]) -> CodeNode | None:
    """Return the transform, else the last computation or conversion to floats, else the dataset."""
    conversions = (s.code for s in steps if s.kind == "computation" or _is_float_conversion(s.code))
    return _find_transform(program, steps) or next(conversions, None) or _find_pairing(steps)


def _is_float_conversion(code: CodeNode) -> bool:
    if not isinstance(code.node, ast.Call):
        return False
    arguments = (*code.node.args, *(each.value for each in code.node.keywords))
    return any(re.match("float", get_last_name(each), re.IGNORECASE) for each in (code.node, *arguments))


def _find_unscaled_use(program: UserProgram, steps: Sequence[FlowStep]) -> CodeNode | None:
    """Return a variable of the flow from which a scaled copy is made, and then not used."""
    statements = {step.code.statement for step in steps}
    for code, _, _ in takewhile(lambda step: step.kind != "computation", steps):
        for scaling in _iter_scalings(program, code):
            if scaling.statement not in statements:
                return scaling if isinstance(scaling.statement, ast.Expr) else code
    return None


def _iter_scalings(program: UserProgram, variable: CodeNode) -> Iterator[CodeNode]:
    """Iterate over the expressions that scale the same value as `variable` has."""
    name = get_dotted_name(variable.node)
    definition = find_definition(program, ValuePart(variable)) if name else None
    for file in dict.fromkeys((variable.file, definition.code.file)) if definition else ():
        for scaling in (CodeNode(node, file) for node in file.nodes if _scales_variable(node, name)):
            operand = next(each for each in scaling.iter_descendants() if get_dotted_name(each.node) == name)
            if program.is_reachable(scaling) and find_definition(program, ValuePart(operand)) == definition:
                yield scaling


def _scales_variable(node: ast.AST, name: str) -> bool:
    match node:
        case ast.BinOp(ast.BinOp(ast.Name(operand), ast.Sub()) | ast.Name(operand), ast.Div()):
            return operand == name
        case ast.Call(_, [ast.Name(operand), *_]):
            return operand == name and get_last_name(node) in _SCALING_FUNCTIONS
    return False
