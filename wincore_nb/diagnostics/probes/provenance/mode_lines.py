"""Finds the line that set a mode, which may be in an earlier cell or an option of a trainer."""

from __future__ import annotations

import ast

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import find_step, trace_value
from wincore_nb.diagnostics.probes.provenance.definitions import find_callee, get_argument, resolve_alias
from wincore_nb.diagnostics.probes.provenance.searches import (
    find_creation,
    find_line,
    find_setting,
    get_line,
    is_call_of,
    is_discarded,
)
from wincore_nb.diagnostics.probes.provenance.source_file import get_last_name, get_start
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram, find_function


def find_anomaly_line(stack: CallStack) -> SourceLine | None:
    """Return the line that enables autograd's anomaly detection."""

    def is_switch(code: CodeNode) -> bool:
        is_setter = is_call_of(code, "set_detect_anomaly")
        flag = get_argument(code, ["mode"], 0) if is_setter else get_argument(code, ["detect_anomaly"])
        return is_call_of(code, "detect_anomaly") or bool(flag and getattr(flag.node, "value", True))

    program = UserProgram(stack)
    return program.call.line if program.call and is_switch(program.call) else find_line(stack, is_switch)


def find_launch_blocking_line(stack: CallStack) -> SourceLine | None:
    """Return the line that sets the environment variable CUDA_LAUNCH_BLOCKING."""
    return find_line(
        stack,
        lambda each: isinstance(each.node, ast.Constant) and "CUDA_LAUNCH_BLOCKING" in str(each.node.value),
    )


def find_earlier_eval_line(stack: CallStack, model: object, is_pretrained: bool) -> SourceLine | None:
    """Return the line of an earlier cell that left `model` in eval mode."""
    program = UserProgram(stack)
    if is_pretrained:
        return get_line(find_creation(program, model))

    def is_switch(code: CodeNode) -> bool:
        match code.node:
            case ast.Call(ast.Attribute(owner, "eval")):
                is_earlier = not program.call or code.file is not program.call.file
                return is_earlier and program.get_value(code.select_node(owner)) is model
        return False

    return get_line(next(reversed(program.find_nodes(is_switch)), None))


def find_mode_switch_line(stack: CallStack) -> SourceLine | None:
    """Return a wrong switch before the evaluation `stack`: `train()`, or `eval` that is named but not called.

    Only the statements between the last `backward` or `step` of each function and its call are candidates.
    """
    program = UserProgram(stack)
    for site in program.calls:
        scope = find_function(site)
        earlier = (
            site.select_node(node) for node in site.file.nodes if get_start(node) < get_start(site.node)
        )
        for code in reversed([each for each in earlier if find_function(each) is scope]):
            if not program.is_reachable(code):
                continue
            if is_call_of(code, "backward", "step", "eval") or find_callee(program, code):
                return None
            is_switch = is_call_of(code, "train") and "trainer" not in ast.unparse(code.node).lower()
            if is_switch or (get_last_name(code.node) == "eval" and is_discarded(code)):
                return code.line
    return None


def find_gradient_switch_line(stack: CallStack) -> SourceLine | None:
    """Return the line that gives its mode to a `with set_grad_enabled(mode)` around a call of `stack`."""
    program = UserProgram(stack)
    for site in program.calls:
        for ancestor in site.file.iter_ancestors(site.node):
            for item in ancestor.items if isinstance(ancestor, ast.With) else ():
                if is_call_of(context := site.select_node(item.context_expr), "set_grad_enabled"):
                    return resolve_alias(program, get_argument(context, ["mode"], 0) or context).line
    return None


def find_momentum_line(stack: CallStack, momentum: float) -> SourceLine | None:
    """Return the line that sets or computes the `momentum` of the normalization layers."""
    program = UserProgram(stack)
    if setting := find_setting(program, "mom", [momentum]):
        return setting.line

    def find_computation(code: CodeNode) -> CodeNode | None:
        match code.node:
            case ast.Assign([ast.Attribute(_, "momentum")], value):
                return find_step(trace_value(program, code.select_node(value)), "computation")
            case ast.Call() if "Norm" in get_last_name(code.node):
                return find_step(trace_value(program, get_argument(code, ["momentum"], 2)), "computation")
        return None

    return get_line(next(map(find_computation, program.find_nodes(find_computation)), None))
