"""Chooses the line to edit when a loop has a `zero_grad` or `step` call that does not do its job."""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import Literal, NamedTuple

from torch import nn
from torch.optim import Optimizer

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import iter_dependencies, trace_value
from wincore_nb.diagnostics.probes.provenance.definitions import get_argument
from wincore_nb.diagnostics.probes.provenance.searches import find_only_line, find_uncalled_method, is_call_of
from wincore_nb.diagnostics.probes.provenance.source_file import get_start
from wincore_nb.diagnostics.probes.provenance.user_program import (
    UNKNOWN,
    CodeNode,
    UserProgram,
    find_function,
)

_LOOP_NODES = (ast.For, ast.While)


class IneffectiveCall(NamedTuple):
    """Why the call at `line` has no effect. Both fields are None if there is no such call."""

    defect: Literal["uncalled", "outside_loop", "conditional", "other_parameters"] | None = None
    line: SourceLine | None = None


def find_ineffective_clearing(step_stack: CallStack, parameter_ids: Collection[int]) -> IneffectiveCall:
    """Return the `zero_grad` that was meant for the parameters, which the call of `step_stack` updates."""
    if line := find_uncalled_method(step_stack, "zero_grad"):
        return IneffectiveCall("uncalled", line)
    program = UserProgram(step_stack)
    site, loop = next(((each, loop) for each in program.calls if (loop := _find_loop(each))), (None, None))
    if site is None or loop is None:
        return IneffectiveCall()
    calls = _list_calls(program, site, "zero_grad")
    own_calls = [e for e in calls if not _get_parameter_ids(program, e).isdisjoint(parameter_ids)]
    for call in (each for each in own_calls if _is_within(each, loop)):
        condition = _find_condition(call, site, loop)
        return IneffectiveCall("conditional", call.line) if condition else IneffectiveCall()
    if own_calls:
        return IneffectiveCall("outside_loop", _select_preceding(own_calls, site).line)
    calls = [each for each in calls if _is_within(each, loop)]
    steps = [e for e in _list_calls(program, site, "step") if _is_within(e, loop)]
    surplus = [each for each in calls if _is_surplus(program, each, calls, steps)]
    if surplus and is_call_of(site, "step"):
        return IneffectiveCall("other_parameters", _select_preceding(surplus, site).line)
    return IneffectiveCall()


def find_ineffective_step(backward_stack: CallStack) -> IneffectiveCall:
    """Return the line that keeps an optimizer's `step` from running after the call of `backward_stack`."""
    if line := find_uncalled_method(backward_stack, "step"):
        return IneffectiveCall("uncalled", line)
    program = UserProgram(backward_stack)
    for site in program.calls:
        loop = _find_loop(site)
        for call in _list_calls(program, site, "step"):
            # The variables of a function that has returned are unknown, which leaves only their names.
            is_optimizer = _get_parameter_ids(program, call) or "opt" in ast.unparse(call.node).lower()
            if is_optimizer and (condition := _find_condition(call, site, loop)):
                # A remainder that the loop assigns to a variable is part of the condition.
                remainders = (
                    each
                    for each in iter_dependencies(program, condition)
                    if isinstance(getattr(each.node, "op", None), ast.Mod) and _is_within(each, loop)
                )
                return IneffectiveCall("conditional", next(remainders, condition).line)
    return IneffectiveCall()


def find_interval_line(stack: CallStack, interval: str) -> SourceLine | None:
    """Return the line of a Lightning scheduler configuration that sets "interval" to `interval`."""
    program = UserProgram(stack)

    def is_setting(code: CodeNode) -> bool:
        match next(code.file.iter_ancestors(code.node), None):
            case ast.Dict(keys, values) if code.node in values:
                key = getattr(keys[values.index(code.node)], "value", None)
            case ast.keyword(key):
                pass
            case _:
                return False
        origin = trace_value(program, code)[-1].code.node if key == "interval" else None
        return isinstance(origin, ast.Constant) and origin.value == interval

    return find_only_line(stack, is_setting)


def _list_calls(program: UserProgram, site: CodeNode, name: str) -> list[CodeNode]:
    """Return the reachable calls of the method `name` in the same function or module as `site`."""
    scope = find_function(site)
    codes = map(site.select_node, site.file.nodes)
    return [e for e in codes if is_call_of(e, name) and find_function(e) is scope and program.is_reachable(e)]


def _find_loop(code: CodeNode) -> ast.AST | None:
    return next((each for each in code.file.iter_ancestors(code.node) if isinstance(each, _LOOP_NODES)), None)


def _is_within(code: CodeNode, ancestor: ast.AST | None) -> bool:
    return any(each is ancestor for each in code.file.iter_ancestors(code.node))


def _find_condition(call: CodeNode, site: CodeNode, loop: ast.AST | None) -> CodeNode | None:
    """Return the test of the innermost `if` in `loop`, or in a function, around `call` and not `site`."""
    if loop and not _is_within(call, loop):
        return None
    branches = (each for each in call.file.iter_ancestors(call.node) if isinstance(each, ast.If))
    return next((call.select_node(each.test) for each in branches if not _is_within(site, each)), None)


def _select_preceding(calls: list[CodeNode], site: CodeNode) -> CodeNode:
    """Return the last of `calls` before `site`, or else the first after it."""
    return next((e for e in reversed(calls) if get_start(e.node) < get_start(site.node)), calls[0])


def _get_target(program: UserProgram, call: CodeNode) -> object:
    """Return the object of a method call or, as in `scaler.step(optimizer)`, its optimizer argument."""
    argument = get_argument(call, ["optimizer"], 0)
    if argument and issubclass(type(optimizer := program.get_value(argument)), Optimizer):
        return optimizer
    owner = getattr(getattr(call.node, "func", None), "value", None)
    steps = trace_value(program, call.select_node(owner))[:2] if owner else []
    values = (program.get_value(step.code) for step in steps if not step.path)
    return next((each for each in values if each is not UNKNOWN), UNKNOWN)


def _get_parameter_ids(program: UserProgram, call: CodeNode) -> set[int]:
    """Return the ids of the parameters of the optimizer or module that `call` acts on, if it is known."""
    target = _get_target(program, call)
    if isinstance(target, Optimizer):
        return {id(parameter) for group in target.param_groups for parameter in group["params"]}
    return set(map(id, target.parameters())) if isinstance(target, nn.Module) else set()


def _is_surplus(program: UserProgram, call: CodeNode, calls: list[CodeNode], steps: list[CodeNode]) -> bool:
    """Return whether more of `calls` clear the parameters of `call` than `steps` can update them."""
    ids = _get_parameter_ids(program, call)
    clearing_count = sum(not ids.isdisjoint(_get_parameter_ids(program, each)) for each in calls)
    step_count = sum(
        _get_target(program, each) is UNKNOWN or not ids.isdisjoint(_get_parameter_ids(program, each))
        for each in steps
    )
    return clearing_count > step_count
