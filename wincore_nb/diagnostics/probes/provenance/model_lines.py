"""Chooses the line to edit for a mistake in a model or in its loss."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import (
    find_step,
    iter_dependencies,
    trace_callee,
    trace_value,
)
from wincore_nb.diagnostics.probes.provenance.definitions import (
    find_live_definition,
    find_member,
    get_argument,
    list_results,
)
from wincore_nb.diagnostics.probes.provenance.searches import get_line, is_call_of
from wincore_nb.diagnostics.probes.provenance.source_file import get_dotted_name, get_last_name
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram, find_function

_DETACHING_FUNCTIONS = (
    *("detach", "numpy", "item", "tolist", "argmax", "sample", "long", "int"),
    *("tensor", "Tensor", "FloatTensor", "Variable"),
)
_WEIGHT_PATTERNS = (
    r"^(?!.*(bias|\bgrad\b))(?=.*(weight|init\.|param)).*\b((trunc_)?normal|uniform|constant|fill|mul)_\(",
    r"^\S*\.weight(\.data)? \S?= (?!.*\bgrad\b).*(rand|\d)",
    r"^(?=[wW]\d* =|.*(Parameter|requires_grad)).*\brandn?\((?!.*(\* 0\.|/))",  # not scaled down
)
# By the kind of a `dead_units` finding: the statements that can cause it, the most specific first.
_INITIALIZER_PATTERNS = {
    "constant_initialization": (
        r"^(?!.*(bias|\bgrad\b)).*\b(zeros|ones|constant|fill|zero)_\(",
        r"^(?!.*bias).*(weight|Parameter).*\b(zeros|ones|full)(_like)?\(",
    ),
    "dead": (r"^(?!.*\bgrad\b).*bias.*([(,=] ?-\d|-=)", *_WEIGHT_PATTERNS),
    "saturated": _WEIGHT_PATTERNS,
}
_LOSS_NAME = re.compile("loss|entropy|kl_div", re.IGNORECASE)
_MAX_CANDIDATES = 32


class MissingGradientCause(NamedTuple):
    """`cause` is "detached", "unused" if no method calls the layer, or "conditional" if it is optional."""

    cause: str
    line: SourceLine | None


def find_missing_gradient_cause(
    stacks: Sequence[CallStack], models: Sequence[nn.Module], unused: Mapping[int, Tensor]
) -> MissingGradientCause:
    """Explain why the parameters `unused`, by id, get no gradient.

    Args:
        stacks: The calls of `backward` and of the models in one step, the most relevant first.
        models: The trained models.
        unused: The parameters.
    """
    program = UserProgram(stacks[0] if stacks else ())
    owners = [module for model in models for module in model.modules() if _has_parameter(module, unused)]
    classes = [
        (definition, module)
        for module in {type(each): each for each in owners}.values()
        for cls in type(module).__mro__
        if (definition := find_live_definition(program, cls))
    ]
    names = {name for module in owners for name in _list_owning_attributes(module, unused)}
    is_owner = partial(_refers_to_owner, program, unused, names if classes else None)
    for root in _iter_loss_roots(program, stacks, [definition for definition, _ in classes]):
        detachments = list(filter(_is_detaching, iter_dependencies(program, root)))[:_MAX_CANDIDATES]
        # The one nearest to the model comes first in the forward pass.
        for detachment in reversed(detachments):
            if any(map(is_owner, iter_dependencies(program, detachment))):
                return MissingGradientCause("detached", detachment.line)
    for definition, module in reversed(classes):
        for name in _list_owning_attributes(module, unused):
            member = find_member(program, definition, name)
            uses = _list_attribute_uses(program, definition, name)
            if member and all(_is_switched_off(use, module) for use in uses):
                return MissingGradientCause("conditional" if uses else "unused", member.code.line)
    return MissingGradientCause("detached", None)


def _refers_to_owner(
    program: UserProgram, parameters: Mapping[int, Tensor], attributes: set[str] | None, code: CodeNode
) -> bool:
    """Return whether `code` is one of `parameters`, or names or calls a module that has one.

    `attributes` are the names of such members of `self`. They are None if `self` is not a trained model, as a
    LightningModule that only calls its layers is not, and then any call of a member counts.
    """
    name, callee = get_dotted_name(code.node), get_dotted_name(getattr(code.node, "func", ast.Pass()))
    if callee in ("self", "self.forward") or (attributes is None and callee.startswith("self.")):
        return True
    if name.startswith("self.") and name.split(".")[1] in (attributes or ()):
        return True
    return name != "self" and _has_parameter(program.get_value(code), parameters)


def _has_parameter(value: object, parameters: Mapping[int, Tensor]) -> bool:
    if issubclass(type(value), nn.Module):
        assert isinstance(value, nn.Module)
        return any(id(each) in parameters for each in value.parameters())
    return id(value) in parameters


def _list_owning_attributes(module: nn.Module, parameters: Mapping[int, Tensor]) -> list[str]:
    members = (*module.named_children(), *module.named_parameters(recurse=False))
    return [name for name, member in members if _has_parameter(member, parameters)]


def _iter_loss_roots(
    program: UserProgram, stacks: Sequence[CallStack], classes: Sequence[CodeNode]
) -> Iterator[CodeNode]:
    """Iterate over the results of `forward`, and the losses that `stacks` pass to `backward` or return."""
    for definition in reversed(classes):
        if method := find_member(program, definition, "forward"):
            yield from list_results(program, method.code)
    for call in filter(None, map(program.resolve_stack, stacks)):
        if is_call_of(call, "backward"):
            yield call
        elif function := find_function(call):
            yield from list_results(program, call.select_node(function))


def _is_detaching(code: CodeNode) -> bool:
    if not isinstance(code.node, ast.Call):
        return isinstance(code.node, ast.Attribute) and code.node.attr == "data"
    contexts = (
        context
        for ancestor in code.file.iter_ancestors(code.node)
        for context in (
            *(item.context_expr for item in getattr(ancestor, "items", ())),
            *getattr(ancestor, "decorator_list", ()),
        )
    )
    has_no_grad = any(get_last_name(each) in ("no_grad", "inference_mode") for each in contexts)
    return has_no_grad or is_call_of(code, *_DETACHING_FUNCTIONS)


def _list_attribute_uses(program: UserProgram, definition: CodeNode, name: str) -> list[CodeNode]:
    """Return the reads of the attribute `name` of a class, other than in a constructor."""
    reads = (
        CodeNode(node, file)
        for file in dict.fromkeys((definition.file, *program.iter_files()))
        for node in file.nodes
        if isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Load)
        # Another class may have an attribute of the same name.
        if file is definition.file or not file.find_class(node)
    )
    return [each for each in reads if getattr(find_function(each), "name", "") != "__init__"]


def _is_switched_off(code: CodeNode, module: nn.Module) -> bool:
    """Return whether `code` runs only under a condition on an attribute of `module`, which may be false."""
    for ancestor in code.file.iter_ancestors(code.node):
        if isinstance(ancestor, (ast.If, ast.IfExp)) and "self." in (test := ast.unparse(ancestor.test)):
            body = ancestor.body if isinstance(ancestor, ast.If) else [ancestor.body]
            is_in_body = any(code.node in ast.walk(each) for each in body)
            return not (is_in_body and vars(module).get(test.removeprefix("self.")) is True)
    return False


def find_criterion_line(stack: CallStack) -> tuple[SourceLine | None, bool]:
    """Return the line that chooses the loss function of a call, or None if the call names it itself.

    The flag is True if a script or cell passes the function to an imported module, which makes the call.
    """
    program = UserProgram(stack)
    call = program.call
    for code, _, _ in trace_callee(program):
        is_module_member = get_dotted_name(code.node).startswith(("F.", "torch.", "nn."))
        is_loss = (is_module_member or isinstance(code.node, ast.Call)) and _LOSS_NAME.search(
            get_last_name(code.node)
        )
        if call and is_loss and code.statement is not call.statement:
            return code.line, program.is_main_file(code.file) and not program.is_main_file(call.file)
    return None, False


def find_output_line(stack: CallStack) -> SourceLine | None:
    """Return the last line of the user's `forward` whose result is the input of the loss call `stack`."""
    program = UserProgram(stack)
    call = find_step(trace_value(program, get_argument(program.call, ["input"], 0)), "computation")
    if not (call and isinstance(call.node, ast.Call)):
        return None
    definition = find_live_definition(program, type(program.get_value(call.select_node(call.node.func))))
    method = definition and find_member(program, definition, "forward")
    results = list_results(program, method.code) if method else []
    return results[0].line if len(results) == 1 else None


def find_layer_sequence_line(stack: CallStack) -> SourceLine | None:
    """Return the line that constructs the `nn.Sequential` that `stack` calls, or else the call's line."""
    program = UserProgram(stack)
    steps = trace_callee(program)
    return get_line(next((s.code for s in steps if is_call_of(s.code, "Sequential")), program.call))


def find_initializer_line(stack: CallStack, kind: str) -> SourceLine | None:
    """Return the statement that initializes the parameters of a layer whose units are of `kind`."""
    program = UserProgram(stack)

    def is_match(pattern: str, code: CodeNode) -> bool:
        is_simple = isinstance(code.node, (ast.Expr, ast.Assign, ast.AugAssign))
        return is_simple and bool(re.search(pattern, ast.unparse(code.node)))

    searches = (program.find_nodes(partial(is_match, pattern)) for pattern in _INITIALIZER_PATTERNS[kind])
    return next((codes[0].line for codes in searches if codes), None)


def find_accumulation_line(stack: CallStack, variable: str) -> SourceLine | None:
    """Return the line that adds a tensor to `variable`, or to a part of it, without detaching it."""

    def is_accumulation(code: CodeNode) -> bool:
        match code.node:
            case ast.AugAssign(target, _, value) | ast.Assign([target], ast.BinOp() as value):
                pass
            case ast.Expr(ast.Call(ast.Attribute(target, "append" | "update" | "extend"), [value, *_])):
                pass
            case _:
                return False
        names = {get_last_name(each) for each in ast.walk(target)}
        operands = [code.select_node(each) for each in ast.walk(value) if isinstance(each, ast.expr)]
        is_detached = any(
            is_call_of(each, "item", "detach", "float") and program.is_reachable(each) for each in operands
        )
        has_tensor = any(re.search("loss|cost|err", get_last_name(e.node), re.IGNORECASE) for e in operands)
        return variable in names and not is_detached and (has_tensor or variable != "self")

    program = UserProgram(stack)
    return get_line(next(iter(program.find_nodes(is_accumulation)), None))
