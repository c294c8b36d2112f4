"""Chooses the line to edit when an attention call has the wrong mask or dropout probability."""

from __future__ import annotations

import ast

from wincore_nb._utils.user_code import SourceLine
from wincore_nb.diagnostics.probes.provenance.call_stack import CallStack
from wincore_nb.diagnostics.probes.provenance.data_flow import trace_value
from wincore_nb.diagnostics.probes.provenance.definitions import ValuePart, find_definition, get_argument
from wincore_nb.diagnostics.probes.provenance.searches import find_only_line, is_call_of, is_discarded
from wincore_nb.diagnostics.probes.provenance.source_file import get_dotted_name, get_last_name
from wincore_nb.diagnostics.probes.provenance.user_program import CodeNode, UserProgram, find_function

# `tril` selects the visible positions, and `triu` the hidden ones.
_CAUSAL_DIAGONALS = {"tril": 0, "triu": 1}


def find_shifted_mask_line(stack: CallStack) -> SourceLine | None:
    """Return the line of a `tril` or `triu` whose diagonal leaves later positions visible."""
    program = UserProgram(stack)

    def is_shifted(code: CodeNode) -> bool:
        limit = _CAUSAL_DIAGONALS.get(get_last_name(code.node).removesuffix("_"))
        if limit is None or not isinstance(code.node, ast.Call):
            return False
        is_function = get_dotted_name(code.node.func).startswith(("torch.", "np."))
        steps = trace_value(program, get_argument(code, ["diagonal", "k"], int(is_function)))
        diagonal = getattr(steps[-1].code.node, "value", None) if steps else None
        return type(diagonal) is int and diagonal > limit and all(step.kind == "copy" for step in steps)

    return find_only_line(stack, is_shifted)


def find_discarded_mask_line(stack: CallStack) -> SourceLine | None:
    """Return the line of a `masked_fill` whose result is not used, in the innermost function of `stack`."""
    if not (call := UserProgram(stack).call) or not (function := find_function(call)):
        return None
    nodes = call.select_node(function).list_descendants()
    return next((each.line for each in nodes if is_call_of(each, "masked_fill") and is_discarded(each)), None)


def find_decoder_setting_line(stack: CallStack, config: object) -> SourceLine | None:
    """Return the line that sets `is_decoder` of a Hugging Face `config`, or else the one that creates it."""

    def is_setting(code: CodeNode) -> bool:
        is_assigned = code.is_assignment_target and get_last_name(code.node) == "is_decoder"
        return is_assigned or bool(get_argument(code, ["is_decoder"]))

    return find_only_line(stack, is_setting) or find_only_line(
        stack, lambda each: is_call_of(each, type(config).__name__)
    )


def find_dropout_probability_line(stack: CallStack) -> SourceLine | None:
    """Return the line that assigns a local variable which the call of `stack` passes as `dropout_p`."""
    program = UserProgram(stack)
    argument = get_argument(program.call, ["dropout_p"], 4)
    if not (argument and isinstance(argument.node, ast.Name)):
        return None
    definition = find_definition(program, ValuePart(argument))
    is_local = definition and find_function(definition.code) is find_function(argument)
    return definition.code.line if definition and is_local else None
