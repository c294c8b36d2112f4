"""Chooses the line to edit when an update has the wrong size or direction."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import find_step, iter_dependencies, trace_value
from wincore_nb.diagnostics.probes.provenance.definitions import get_argument
from wincore_nb.diagnostics.probes.provenance.searches import (
    find_only_line,
    find_setting,
    get_line,
    is_call_of,
    is_literal_of,
)
from wincore_nb.diagnostics.probes.provenance.source_file import (
    get_dotted_name,
    get_last_name,
    get_modified_variable,
)
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram

_LEARNING_RATE_NAME = r"(?<![a-z])(lrs?|eta|alpha|rates?)(?![a-z])|learning.?rate|step.?size"
_MEASURED_RATE_TOLERANCE = 0.25  # a small update is rounded to the precision of the weights
_HALF_NAMES = ("half", "bfloat16", "float16")


def find_learning_rate(
    program: UserProgram, constructor: CodeNode | None, lrs: Sequence[float]
) -> CodeNode | None:
    """Return the expression that sets the learning rate of an optimizer, which has been each of `lrs`."""
    steps = trace_value(program, get_argument(constructor, ["lr"], 1))
    origin = find_step(steps, "computation") or (steps[-1].code if steps else None)
    literals = origin.iter_descendants() if origin else ()
    if literal := next((each for each in literals if is_literal_of(each.node, lrs)), None):
        return literal
    if origin and isinstance(origin.node, ast.BinOp):
        return origin
    return (
        find_setting(program, _LEARNING_RATE_NAME, lrs)
        or _find_passed_rate(program, lrs)
        or _find_assigned_rate(program)
    )


def _find_passed_rate(program: UserProgram, lrs: Sequence[float]) -> CodeNode | None:
    """Return a literal that is one of `lrs`, and that reaches a keyword such as `learning_rate=`."""

    def find_literal(code: CodeNode) -> CodeNode | None:
        names = [each.arg or "" for each in getattr(code.node, "keywords", ())]
        rate_names = [name for name in names if re.search(_LEARNING_RATE_NAME, name, re.IGNORECASE)]
        steps = (step for name in rate_names for step in trace_value(program, get_argument(code, [name])))
        return next((step.code for step in steps if is_literal_of(step.code.node, lrs)), None)

    calls = program.find_nodes(find_literal)
    return find_literal(calls[-1]) if calls else None


def _find_assigned_rate(program: UserProgram) -> CodeNode | None:
    """Return the computation of a rate that is written to a parameter group, as in `group["lr"] = lr`."""

    def is_assignment(code: CodeNode) -> bool:
        match code.node:
            case ast.Assign([ast.Subscript(_, ast.Constant("lr"))]) | ast.AugAssign(
                ast.Subscript(_, ast.Constant("lr"))
            ):
                return True
        return False

    for code in program.find_nodes(is_assignment)[-1:]:
        value = code.select_node(getattr(code.node, "value", code.node))
        return find_step(trace_value(program, value), "computation") or code
    return None


def find_manual_update(program: UserProgram) -> CodeNode | None:
    """Return the statement that applies a gradient to a weight, in a loop that has no optimizer."""

    def is_update(code: CodeNode) -> bool:
        statement = code.node
        if not (get_modified_variable(statement) or _is_difference_assignment(statement)):
            return False
        operation = getattr(statement, "value", statement)
        operands, is_clipping = [operation], False
        if isinstance(statement, ast.Expr) and isinstance(operation, ast.Call):
            operands = list(operation.args)
            is_clipping = "clip" in get_last_name(operation)
        names = (get_last_name(node) for operand in operands for node in ast.walk(operand))
        return not is_clipping and any(re.search("^(?!requires_).*grad|^g$", name) for name in names)

    return next(iter(program.find_nodes(is_update)), None)


def _is_difference_assignment(statement: ast.AST) -> bool:
    """Return whether `statement` is like `w.data = w.data - lr * w.grad`."""
    match statement:
        case ast.Assign([target], ast.BinOp(left, ast.Sub() | ast.Add())):
            return ast.unparse(target).removesuffix(".data") == ast.unparse(left).removesuffix(".data")
    return False


def find_manual_learning_rate(program: UserProgram, lr: float) -> CodeNode | None:
    """Return the literal that a hand-written update multiplies the gradient by, or else the update."""
    update = find_manual_update(program)
    for node in ast.walk(update.node) if update else ():
        if update and isinstance(node, (ast.Name, ast.Attribute, ast.Constant)):
            origin = trace_value(program, update.select_node(node))[-1].code
            if is_literal_of(origin.node, [lr], _MEASURED_RATE_TOLERANCE):
                return origin
    return find_setting(program, _LEARNING_RATE_NAME, [lr]) or update


def find_manual_clearing_line(stack: CallStack) -> SourceLine | None:
    """Return the line that clears gradients by hand, as `p.grad = None` and `p.grad.zero_()` do."""

    def is_clearing(code: CodeNode) -> bool:
        is_simple = isinstance(code.node, (ast.Assign, ast.Expr))
        return is_simple and bool(re.search(r"\.grad( = None|(\.data)?\.zero_\()", ast.unparse(code.node)))

    return find_only_line(stack, is_clearing)


def find_half_cast(program: UserProgram, constructor: CodeNode | None) -> CodeNode | None:
    """Return the expression that makes the weights of an optimizer 16-bit."""
    parameters = get_argument(constructor, ["params"], 0)
    casts = [each for each in iter_dependencies(program, parameters) if _is_half_precision(each)]
    casts = casts or program.find_nodes(_is_half_precision)
    # The inputs are cast too.
    model_casts = [
        e for e in casts if re.search("model|net|precision", ast.unparse(e.statement), re.IGNORECASE)
    ]
    return next(iter(model_casts or casts), None)


def _is_half_precision(code: CodeNode) -> bool:
    if isinstance(code.node, ast.Constant):
        return code.node.value in ("bf16-true", "16-true", "bfloat16", "float16")
    is_autocast = any(get_last_name(each) == "autocast" for each in code.file.iter_ancestors(code.node))
    is_dtype = isinstance(code.node, ast.Attribute) and get_dotted_name(code.node.value) == "torch"
    is_cast = is_call_of(code, *_HALF_NAMES) or (is_dtype and get_last_name(code.node) in _HALF_NAMES)
    return is_cast and not is_autocast


def find_negation_line(stack: CallStack) -> SourceLine | None:
    """Return the line that gives its sign to the loss of the `backward` call of `stack`."""
    program = UserProgram(stack)
    call = program.call
    if not (call and isinstance(call.node, ast.Call) and is_call_of(call, "backward")):
        return None
    loss = get_argument(call, [], 0) or call.select_node(getattr(call.node.func, "value", call.node))
    unscaled_loss = get_argument(loss, [], 0) if is_call_of(loss, "scale") else loss
    steps = [step for step in trace_value(program, unscaled_loss) if step.kind == "computation"]
    negations = (step.code for step in steps if isinstance(getattr(step.code.node, "op", None), ast.USub))
    return get_line(next(negations, None) or find_step(steps, "computation"))
